"""`FactorAnalysis`, its objective functions, and `GaussianClassifier`."""

import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from dask.utils import key_split
from distributed import get_task_stream
from scipy import linalg, optimize, special, stats
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

import dcq_dask as dcq
from dcq_dask.factor_analysis.fixed_rank import ProfileObjective
from dcq_dask.factor_analysis.likelihood import FactorModel, SampleStatistics
from dcq_dask.factor_analysis.trace_norm import PenalizedObjective
from workflows import digits


def make_factor_samples(sample_count, variable_count, rank, seed=0):
    """Return samples from a random factor model with mean 4, and its loadings."""
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(variable_count, rank))
    signal = rng.normal(size=(sample_count, rank)) @ loadings.T
    noise = rng.normal(size=(sample_count, variable_count)) * rng.uniform(0.5, 1.5, variable_count)
    return signal + noise + 4, loadings


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(1)
    values = make_factor_samples(30, 8, 2)[0]
    statistics = SampleStatistics.from_centered(values - values.mean(axis=0), 0.1, 2.0)
    penalized = PenalizedObjective(
        statistics, FactorModel(rng.normal(size=(8, 3)), rng.uniform(0.5, 2, 8)), 0.3
    )
    for function, start in [
        (penalized, penalized.initial_point),
        (ProfileObjective(statistics, 2, 0), np.zeros(8)),
    ]:
        point = start + rng.normal(size=len(start)) / 10
        numerical = optimize.approx_fprime(point, lambda x, f=function: f(x)[0], 1e-7)
        np.testing.assert_allclose(function(point)[1], numerical, atol=2e-5)


def test_penalized_objective_matches_dense_formula():
    values = make_factor_samples(30, 8, 2)[0]
    centered = values - values.mean(axis=0)
    loadings = np.linalg.qr(values[:8, :2])[0] * [3, 2]
    penalized = PenalizedObjective(
        SampleStatistics.from_centered(centered, 0.1), FactorModel(loadings, np.full(8, 2.0)), 0.3
    )
    density = stats.multivariate_normal(cov=loadings @ loadings.T + 2 * np.eye(8)).logpdf(centered).mean()
    expected = -density - 4 * np.log(2 * np.pi) + 0.3 * np.linalg.norm(loadings, "nuc") + 8 * 0.1 / 2 / 2
    assert penalized(penalized.initial_point)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sample_count", "variable_count", "rank"), [(500, 20, 3), (40, 300, 4), (400, 300, 2)]
)
def test_fixed_rank_reaches_scikit_learn_likelihood(sample_count, variable_count, rank):
    values = make_factor_samples(sample_count, variable_count, rank)[0]
    expected = decomposition.FactorAnalysis(rank, svd_method="lapack", tol=1e-7).fit(values)
    actual = dcq.FactorAnalysis(rank, noise_prior=0).fit(values)
    assert actual.score(values) >= expected.score(values) - 1e-5
    np.testing.assert_allclose(actual.noise_variance_, expected.noise_variance_, rtol=0.01)
    np.testing.assert_allclose(
        np.abs(actual.transform(values)), np.abs(expected.transform(values)), atol=0.02
    )
    density = stats.multivariate_normal(actual.mean_, actual.get_covariance())
    np.testing.assert_allclose(actual.score_samples(values[:5]), density.logpdf(values[:5]))
    np.testing.assert_allclose(
        actual.get_precision() @ actual.get_covariance(), np.eye(variable_count), atol=1e-9
    )


@pytest.mark.slow
def test_cross_validation_finds_a_planted_subspace_despite_a_constant(client):
    values, loadings = make_factor_samples(300, 40, 4)
    values[:, 0] = 7
    loadings[0] = 0
    with get_task_stream(client) as stream:
        fitted = dcq.FactorAnalysis(trace_norm="cv", cv=3, client=client).fit(values)
    assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "fit-factors"}) == 2
    assert fitted.n_components_ == 4
    assert linalg.subspace_angles(fitted.components_.T, loadings).max() < 0.12
    assert fitted.noise_variance_[0] == pytest.approx(1e-4 * np.median(values.var(axis=0)[1:]), rel=0.01)
    assert np.isfinite(fitted.score_samples(values + 1)).all()


def test_rank_decreases_with_penalty_and_can_exceed_initial_rank():
    values = make_factor_samples(400, 130, 55)[0]
    ranks = [
        dcq.FactorAnalysis(trace_norm=penalty, tol=1e-4).fit(values).n_components_ for penalty in (0.3, 300)
    ]
    assert ranks == [55, 0]


@pytest.mark.parametrize("trace_norm", [0, 5])
def test_fit_allocates_no_square_matrix(trace_norm):
    values = make_factor_samples(30, 8000, 3)[0]
    estimator = dcq.FactorAnalysis(3, trace_norm=trace_norm)
    tracemalloc.start()
    estimator.fit(values).score(values)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8000**2


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_estimator",
    [
        lambda: dcq.FactorAnalysis(),
        lambda: dcq.FactorAnalysis(trace_norm=0.1),
        lambda: dcq.GaussianClassifier(regularization=1, noise_prior=[0.1, 0.01], cv=2),
        lambda: dcq.GaussianClassifier("sparse", regularization=0.1, noise_prior=0.1),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_estimators_pass_scikit_learn_checks(make_estimator):
    check_estimator(make_estimator())


@pytest.mark.parametrize(("model", "regularization"), [("sparse", 0), ("diagonal", None)])
def test_classifier_probabilities_match_gaussian_densities(model, regularization):
    rng = np.random.default_rng(0)
    labels = np.repeat(["a", "b"], 50)
    values = np.vstack([rng.normal(size=(50, 3)) @ rng.normal(size=(3, 3)) for _ in "ab"])
    values[:50, 0] = 0
    fitted = dcq.GaussianClassifier(
        model, regularization=regularization, noise_prior=0.2, pooling=1, priors=[3, 1]
    ).fit(values, labels)
    groups = values[:50], values[50:]
    floor = 0.2 * np.median(np.mean([group.var(axis=0) for group in groups], axis=0))
    covariance_factors = np.eye(3) / 2 if model == "diagonal" else 1
    densities = [
        stats.multivariate_normal(
            group.mean(axis=0), covariance_factors * np.cov(group.T, ddof=0) + floor * np.eye(3)
        )
        for group in groups
    ]
    log_joint = np.column_stack([density.logpdf(values) for density in densities]) + np.log([3, 1])
    np.testing.assert_allclose(fitted.predict_proba(values), special.softmax(log_joint, axis=1), atol=1e-6)


def test_classifier_runs_one_task_per_class_fold_and_setting(client):
    values, labels = load_digits(n_class=3, return_X_y=True)
    with get_task_stream(client) as stream:
        fitted = dcq.GaussianClassifier(regularization=[0, 4], noise_prior=0.3, cv=2, client=client).fit(
            values, labels
        )
    assert sum(key_split(task["key"]) == "fit-class-fold" for task in stream.data) == 3 * 2 * 4
    assert (
        fitted.regularization_ == fitted.cv_results_["regularization"][fitted.cv_results_["error"].argmin()]
    )


@pytest.mark.slow
def test_digits_workflow_reports_low_error_for_every_model(tmp_path):
    values, labels = load_digits(n_class=2, return_X_y=True)
    np.savez(tmp_path / "usps_train.npz", X=values[:60, 16:32], labels=labels[:60])
    np.savetxt(tmp_path / "zip.test.gz", np.column_stack([labels, values[:, 16:32]])[60:])
    rows = CliRunner().invoke(digits.main, [str(tmp_path)], catch_exceptions=False).stdout.splitlines()[2:]
    assert [float(row.split("|")[5].strip(" %")) < 10 for row in rows] == [True] * 4


@pytest.mark.parametrize("trace_norm", [0, 0.1])
def test_failed_line_search_is_not_reported_as_convergence(monkeypatch, trace_norm):
    def minimize_with_negated_gradient(function, *arguments, **options):
        return optimize.minimize(lambda x: (function(x)[0], -function(x)[1]), *arguments, **options)

    monkeypatch.setattr("dcq_dask.factor_analysis.fixed_rank.minimize", minimize_with_negated_gradient)
    with pytest.warns(ConvergenceWarning, match="line search failed"):
        dcq.FactorAnalysis(4, trace_norm=trace_norm).fit(make_factor_samples(60, 20, 6)[0])
