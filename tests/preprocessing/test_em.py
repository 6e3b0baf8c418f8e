"""missing="em", checked against a dense implementation of the EM algorithm."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import stats

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.results.test_queries import compute_conditional_moments, mask_values

SAMPLES = datasets.smooth_field(70, 9) * np.linspace(1, 4, 9) + 50
INCOMPLETE_SAMPLES = mask_values(SAMPLES, 0.3)


def get_objectives(result):
    return [event.objective for event in result.history if event.stage == "refine"]


def compute_dense_e_step(rows, mean, precision):
    """Return the expected mean and covariance of `rows` under the model."""
    moments = [
        compute_conditional_moments(np.linalg.inv(precision), row - mean, np.zeros(len(mean))) for row in rows
    ]
    means, errors = map(np.array, zip(*moments, strict=True))
    return mean + means.mean(axis=0), np.cov(means.T, ddof=0) + errors.mean(axis=0)


def test_em_converges_to_fixed_point_of_dense_step():
    result = dcq.fit(INCOMPLETE_SAMPLES, 0.1, missing="em", tol=1e-12)
    scales = np.nanstd(INCOMPLETE_SAMPLES, axis=0)
    precision = result.precision.toarray()
    scale_products = np.outer(scales, scales)
    mean, covariance = compute_dense_e_step(INCOMPLETE_SAMPLES, result.means, precision)
    assert result.converged
    np.testing.assert_allclose(mean, result.means, atol=1e-3)
    optimum = oracle.solve_admm(covariance / scale_products, oracle.make_weights(0.1, 9))[0]
    np.testing.assert_allclose(precision * scale_products, optimum, atol=1e-3)

    inverse = np.linalg.inv(precision)
    log_likelihood = 0
    for row in INCOMPLETE_SAMPLES - result.means:
        is_observed = ~np.isnan(row)
        log_likelihood += stats.multivariate_normal(cov=inverse[np.ix_(is_observed, is_observed)]).logpdf(
            row[is_observed]
        )
    penalty = (oracle.make_weights(0.1, 9) * np.abs(precision * scale_products)).sum()
    assert get_objectives(result)[-1] == pytest.approx(
        penalty - 2 * log_likelihood / len(INCOMPLETE_SAMPLES), abs=1e-8
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"latent": 0.4}, {"standardize": False}, {"detrend": True}, {"alpha": None}]
)
@pytest.mark.filterwarnings("ignore:Excluded")
def test_em_objective_decreases_monotonically_to_its_limit(options, tmp_path):
    incomplete = np.c_[INCOMPLETE_SAMPLES, np.ones(70)]
    options = {"alpha": 0.1, "missing": "em"} | options
    result = dcq.fit(incomplete, **options, store=tmp_path)
    assert result.converged
    assert len(get_objectives(result)) > 3
    assert (np.diff(get_objectives(result)) <= 0).all()
    assert get_objectives(result)[-1] - get_objectives(dcq.fit(incomplete, **options, tol=1e-10))[-1] < 1e-2
    assert dcq.check(tmp_path, incomplete).proven


def test_em_matches_standard_fit_on_complete_data_and_local_fit_on_cluster(client):
    assert dcq.fit(SAMPLES, 0.1, missing="em").objective == pytest.approx(
        dcq.fit(SAMPLES, 0.1).objective, abs=1e-5
    )
    local_result = dcq.fit(INCOMPLETE_SAMPLES, 0.1, missing="em", client=False)
    cluster_result = dcq.fit(INCOMPLETE_SAMPLES, 0.1, missing="em", client=client)
    np.testing.assert_allclose(get_objectives(local_result), get_objectives(cluster_result), atol=1e-5)


@pytest.mark.slow
def test_em_has_higher_held_out_gain_than_other_methods():
    samples = datasets.smooth_field(400, 64)
    incomplete = mask_values(samples[:150], 0.4)
    gains = dict.fromkeys(("em", "pairwise", "mean"), -np.inf)
    for method in gains:
        with suppress(dcq.NoSolutionError):
            for alpha in (0.2, 0.1, 0.05, 0.02, 0.01):
                result = dcq.fit(incomplete, alpha, missing=method, tol=1e-5)
                gains[method] = max(gains[method], result.validate(samples[150:]).gain)
    assert gains["em"] > max(gains["pairwise"], gains["mean"])


def test_a_variable_with_few_values_does_not_become_a_hidden_factor(monkeypatch):
    monkeypatch.setattr("dcq_dask.pipeline.em.MAX_VARIANCE_INFLATION", 1.7)
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(100, 1)) + 0.3 * rng.normal(size=(100, 20))
    samples[30:, 0] = np.nan
    with pytest.warns(dcq.ConvergenceWarning, match="inflate the variance"):
        result = dcq.fit(samples, 0.1, missing="em", tol=1e-9)
    assert 1.6 < result.variance()[0] / np.nanvar(samples[:, 0]) <= 1.7


def test_em_respects_max_iter_and_rejects_unsupported_options():
    with pytest.warns(dcq.ConvergenceWarning, match="max_iter"):
        result = dcq.fit(mask_values(SAMPLES, 0.7), 0.1, missing="em", max_iter=12, tol=1e-8)
    assert len(get_objectives(result)) == 13
    with pytest.raises(dcq.InputError, match="missing='em'"):
        dcq.fit(INCOMPLETE_SAMPLES, 0.1)
    for options in ({"alpha": "cv"}, {"adaptive": True}, {"correlation": "spearman"}):
        with pytest.raises(dcq.InputError, match="use missing='pairwise'"):
            dcq.fit(INCOMPLETE_SAMPLES, missing="em", **options)
    with pytest.raises(dcq.InputError, match="Use missing='pairwise'"):
        dcq.path(INCOMPLETE_SAMPLES, missing="em")
