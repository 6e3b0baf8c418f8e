"""Regularization paths, and the rules that select alpha: degree, EBIC, cross-validation and StARS."""

import numpy as np
import pandas as pd
import pytest
from dask.utils import key_split
from distributed import get_task_stream
from scipy import stats
from sklearn.model_selection import TimeSeriesSplit

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.conftest import run_command
from tests.store.test_store import assert_same
from workflows import truths

ALPHAS = [0.9, 0.7, 0.5, 0.3, 0.28, 0.1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "quic"},
        {"levels": 1},
        {"penalize_diagonal": True},
        {"prior": [(0, 9)], "forbidden": [(0, 1)]},
    ],
)
def test_each_point_of_a_path_is_optimal(samples, options):
    path = dcq.path(samples, ALPHAS[::-1], **options)
    assert path.alphas.tolist() == path.table().alpha.tolist() == ALPHAS
    for result in path:
        weights = oracle.make_weights(result.alpha, 40, "penalize_diagonal" in options)
        if "prior" in options:
            weights[[0, 9, 0, 1], [9, 0, 1, 0]] = 0, 0, np.inf, np.inf
        oracle.assert_optimal(result, oracle.compute_covariance(samples), weights)


def test_cluster_path_matches_cold_start_fits_in_fewer_sweeps(client):
    samples = datasets.smooth_field(80, 2000)
    path = dcq.path(samples, [0.8, 0.6, 0.5, 0.45, 0.4], client=client)
    for result in path:
        cold_start_result = dcq.fit(samples, result.alpha)
        assert (
            abs(result.objective - cold_start_result.objective)
            <= max(result.gap, cold_start_result.gap)
            <= 2000e-6
        )
    assert len(result.history) < len(cold_start_result.history)


def test_path_stops_at_max_degree_and_skips_failed_alphas(samples):
    path = dcq.path(datasets.chain(60, 40), 12, max_degree=3)
    assert 1 < len(path) < 12
    assert 0 < path[0].mean_degree < path[-1].mean_degree <= 3
    assert "max_degree=3" in path.stopped
    with pytest.warns(dcq.ConvergenceWarning, match="Alpha 0 failed"):
        path = dcq.path(samples[:20], [0.5, 0, 0.2])
    assert (path.alphas.tolist(), list(path.failures)) == ([0.5, 0.2], [0])


def test_path_is_stored_incrementally_and_resumes(samples, tmp_path):
    def raise_interrupt(event):
        if event.iteration == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.path(samples, ALPHAS, store=tmp_path, progress=raise_interrupt)
    partial_path = dcq.open_path(tmp_path)
    assert (len(partial_path), partial_path.stopped) == (3, "it is unfinished")
    with pytest.raises(dcq.InputError, match="differs from this one in: alpha"):
        dcq.path(samples, ALPHAS[1:], store=tmp_path)
    path = dcq.path(samples, ALPHAS, store=tmp_path)
    assert path[2].history == partial_path[2].history
    for result, stored in zip(path, dcq.open_path(tmp_path), strict=True):
        assert_same(result, stored)
    assert dcq.open_result(tmp_path / "points" / "5").alpha == 0.1
    assert "mean_degree" in run_command("show", tmp_path).stdout


@pytest.mark.parametrize(("gamma", "sample_size"), [(None, 60), (0, 25)])
@pytest.mark.filterwarnings("ignore:.*smallest alpha of its grid")
def test_ebic_matches_dense_calculation(samples, gamma, sample_size):
    covariance = oracle.compute_covariance(samples)
    result = dcq.fit(samples * 7, "ebic", ebic_gamma=gamma, n_effective=sample_size, tol=1e-12)
    curve = result.selection.curve
    assert result.alpha == curve.alpha[curve.score.idxmin()]
    for alpha, score in curve[["alpha", "score"]].values[1::5]:
        theta = oracle.solve_admm(covariance, oracle.make_weights(alpha, 40), 1e-13)[0]
        cost_per_edge = np.log(sample_size) + 4 * (0.5 if gamma is None else 0) * np.log(40)
        expected = sample_size * ((covariance * theta).sum() - np.linalg.slogdet(theta)[1])
        assert score == pytest.approx(
            expected + np.count_nonzero(np.triu(theta, 1)) * cost_per_edge, abs=0.01
        )


@pytest.mark.parametrize("cv", [3, TimeSeriesSplit(2)])
def test_cross_validation_fits_preprocessing_to_training_rows_only(cv):
    table = pd.DataFrame(3 * datasets.chain(144, 8) + 10, pd.date_range("2000", periods=144, freq="MS"))
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.02)
    options = {"anomalies": "monthly", "missing": "mean", "tol": 1e-12, "refinements": 0}
    curve = dcq.fit(table, "cv", cv=cv, alphas=[0.5, 0.04, 0], **options).selection.curve
    test_sets = np.array_split(np.arange(144), 3)
    splits = [(np.setdiff1d(range(144), test), test) for test in test_sets] if cv == 3 else cv.split(table)
    for split_index, (training, test) in enumerate(splits):
        cycle = table.iloc[training].groupby(lambda date: date.month).mean()
        anomalies = (table - cycle.loc[table.index.month].values).values
        filled = np.nan_to_num(anomalies[training])
        scales = np.nanstd(anomalies[training], axis=0)
        theta = oracle.solve_admm(oracle.compute_covariance(filled), oracle.make_weights(0.04, 8), 1e-13)[0]
        covariance = np.linalg.inv(theta) * np.outer(scales, scales)
        densities = [
            stats.multivariate_normal(cov=covariance[np.ix_(is_observed, is_observed)]).logpdf(
                row[is_observed]
            )
            for row, is_observed in zip(anomalies[test], ~np.isnan(anomalies[test]), strict=True)
        ]
        assert curve[f"split{split_index}"][1] == pytest.approx(np.mean(densities), abs=1e-5)
    assert curve.score[1] == pytest.approx(curve.filter(like="split").iloc[1].mean())


def test_missing_values_do_not_change_cross_validated_alpha():
    samples = datasets.smooth_field(300, 30)
    incomplete = np.where(np.random.default_rng(0).random(samples.shape) < 0.1, np.nan, samples)
    options = {"missing": "pairwise", "alphas": [0.2, 0.1, 0.05, 0.025], "refinements": 0}
    with pytest.warns(dcq.DataWarning, match="smallest value in alphas"):
        assert dcq.fit(incomplete, "cv", **options).alpha == dcq.fit(samples, "cv", **options).alpha


def test_rank_cross_validation_selects_same_graph_after_monotone_transform():
    samples = datasets.chain(100, 10)
    original, transformed = (
        dcq.fit(values, "cv", correlation="normal-scores") for values in (samples, np.exp(4 * samples))
    )
    # Held-out values are interpolated between training values, which can move alpha by one search step.
    assert original.alpha == pytest.approx(transformed.alpha, rel=0.05)
    assert np.array_equal(original.precision.toarray() != 0, transformed.precision.toarray() != 0)
    assert original.alpha == pytest.approx(dcq.fit(samples, "cv").alpha, rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["ebic", "stars"])
@pytest.mark.parametrize(
    "truth", [truths.make_chain_precision(200), truths.make_random_precision(200)], ids=["chain", "random"]
)
def test_known_graphs_are_recovered(rule, truth):
    result = dcq.fit(truths.draw_samples(truth, 1000), rule)
    recall, precision = truths.compute_recall_precision(result.precision, truth)
    assert recall >= 0.9
    assert precision >= 0.5


@pytest.mark.parametrize("rule", ["ebic", "stars", "cv"])
def test_default_coarse_and_fine_grids_agree(rule):
    samples = truths.draw_samples(truths.make_chain_precision(30), 400)
    default, coarse, fine = (
        dcq.fit(samples, rule, alphas=grid_size and np.geomspace(0.6, 0.02, grid_size)).alpha
        for grid_size in (None, 5, 40)
    )
    assert (default, coarse) == pytest.approx((fine, fine), rel=0.2)


def test_stars_runs_on_cluster_and_stores_edge_frequencies(client, tmp_path):
    samples = truths.draw_samples(truths.make_chain_precision(30), 300)
    with get_task_stream(client) as stream:
        result = dcq.fit(samples, "stars", n_subsamples=6, instability=0.04, client=client, store=tmp_path)
    assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "fit-subsample"}) == 2
    stored = dcq.open_result(tmp_path)
    frequencies = result.selection.frequencies.toarray()
    pd.testing.assert_frame_equal(stored.selection.curve, result.selection.curve)
    score = result.selection.curve.set_index("alpha").score[result.alpha]
    assert 0.02 < score == pytest.approx((2 * frequencies * (1 - frequencies))[np.triu_indices(30, 1)].mean())
    assert score <= 0.04
    edges = stored.edges()
    assert (edges.frequency[edges.target - edges.source == 1] == 1).all()


def test_degree_rule_selects_largest_alpha_that_reaches_target():
    samples = datasets.factor_model(200, 400)
    result = dcq.fit(samples, "degree:10")
    assert 10 <= result.mean_degree <= 10.5
    assert dcq.fit(samples, 1.02 * result.alpha).mean_degree < 10
    assert 5 <= dcq.fit(samples, "degree:5").mean_degree <= 5.3
    default_result = dcq.fit(samples, n_effective=20)
    assert default_result.alpha == pytest.approx(np.sqrt(np.log(400) / 20))
    assert "noise floor" in default_result.selection.reason
    scaled = dcq.fit(covariance=100 * np.corrcoef(samples.T), alpha="degree:10")
    assert scaled.alpha == pytest.approx(100 * result.alpha)


@pytest.mark.parametrize("rule", [None, "ebic", "cv", "stars"])
@pytest.mark.parametrize("shape", [(30, 1), (30, 2), (5, 30)])
@pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")
def test_every_rule_converges_on_tiny_inputs(rule, shape):
    assert dcq.fit(datasets.chain(*shape), rule).converged


def test_search_limits_and_excluded_variables_are_reported(samples):
    with pytest.warns(dcq.DataWarning, match="smallest value in alphas"):
        assert dcq.fit(samples, "cv", alphas=[0.9, 0.8]).selection.at_limit
    with pytest.warns(dcq.DataWarning, match="max_degree=3"):
        assert dcq.fit(samples, "cv", max_degree=3).mean_degree < 4
    samples = datasets.chain(60, 10)
    samples[:, 7] = np.arange(60) == 0
    with pytest.warns(dcq.DataWarning, match="constant or missing in them: 7"):
        dcq.fit(samples, "cv")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"alpha": "bic"}, "'ebic', 'cv'"),
        ({"alpha": 0.3, "cv": 3}, "only if alpha is cv"),
        ({"alpha": "cv", "cv": 1}, "at least 2"),
        ({"alpha": "cv", "cv": [([0, 1], [99])]}, "pairs of training"),
        ({"alpha": "ebic", "alphas": [-1]}, "none negative"),
        ({"n_effective": 61}, "n_effective"),
        ({"alpha": "stars", "data": None, "covariance": np.eye(3)}, "needs the samples"),
        ({"alpha": "ebic", "data": None, "covariance": np.eye(3)}, "needs n_samples"),
    ],
)
def test_invalid_selection_options_raise_specific_errors(samples, arguments, pattern):
    with pytest.raises(dcq.InputError, match=pattern):
        dcq.fit(**{"data": samples} | arguments)


def test_fit_command_prints_selected_alpha_and_reason(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", samples)
    invocation = run_command("fit", "x.npy", "--out", "s")
    assert "the noise floor" in invocation.stdout
    assert "gives a mean degree" in invocation.stderr
    assert (
        run_command("check", "s", "x.npy").exit_code
        == run_command("report", "s", "--out", "r.html").exit_code
        == 0
    )
    assert run_command("path", "x.npy", "--alphas", "0.5,0.3", "--out", "p").exit_code == 0
    assert run_command("export", "p/points/1", "e.csv").exit_code == 0


def test_report_marks_selected_alpha(samples, tmp_path, browser_page):
    result = dcq.fit(samples, store=tmp_path / "s")
    dcq.report(tmp_path / "s", tmp_path / "r.html")
    browser_page.goto((tmp_path / "r.html").as_uri())
    browser_page.locator("#alpha .key", has_text=f"chosen: {result.alpha:g}").wait_for()


def test_resumed_fit_does_not_repeat_search(tmp_path):
    samples = datasets.chain(60, 10)

    def raise_interrupt(event):
        if event.stage == "blocks":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.fit(samples, "cv", store=tmp_path, progress=raise_interrupt)
    events = []
    result = dcq.fit(samples, "cv", store=tmp_path, progress=events.append)
    assert not any(event.alpha for event in events)
    assert result.alpha == dcq.fit(samples, "cv").alpha


@pytest.mark.parametrize("rule", [None, "cv"])
def test_timed_out_search_warns_and_sets_at_limit(samples, tmp_path, rule):
    with pytest.warns(dcq.ConvergenceWarning), pytest.warns(dcq.DataWarning, match="time_limit"):
        dcq.fit(samples, rule, time_limit=0, store=tmp_path)
    assert dcq.open_result(tmp_path).selection.at_limit
