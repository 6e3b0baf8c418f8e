"""Tests of `infer`, `refit` and `adaptive`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.conftest import SHARED_DIRECTORY, run_command
from tests.store.test_store import assert_same
from workflows import calibration, truths


@pytest.mark.slow
@pytest.mark.parametrize("on_cluster", [False, True])
def test_infer_matches_dense_calculation(client, on_cluster):
    samples = pd.DataFrame(datasets.chain(150, 300) * np.linspace(1, 9, 300)).add_prefix("v")
    covariance = samples.cov(ddof=0)  # Without the samples, the standard errors are the Gaussian ones.
    result = dcq.fit(covariance=covariance, alpha=0.6, n_samples=150, n_effective=100)
    noise_floor = np.sqrt(np.log(300) / 100)
    initial_fit = dcq.adaptive(dcq.fit(samples, noise_floor), samples, alpha=noise_floor / 2)
    options = {"client": on_cluster and client, "level": 0.9}
    table = dcq.infer(result, covariance, pairs="all", **options)
    theta = initial_fit.precision.toarray()
    pair_indices = table.source, table.target
    estimate = (2 * theta - theta @ np.cov(samples.T, ddof=0) @ theta)[pair_indices]
    error = np.sqrt((np.outer(theta.diagonal(), theta.diagonal()) + theta**2) / 100)[pair_indices]
    p_values = 2 * stats.norm.sf(np.abs(estimate) / error)
    expected = [
        estimate,
        error,
        estimate + stats.norm.ppf(0.95) * error,
        p_values,
        stats.false_discovery_control(p_values),
    ]
    np.testing.assert_allclose(
        table[["estimate", "standard_error", "upper", "p_value", "q_value"]].T, expected, atol=1e-10
    )
    default_table = dcq.infer(result, covariance, **options)
    assert len(default_table) == ((table.precision != 0) | table.discovery).sum()
    assert 0 < default_table.discovery.sum() == table.discovery.sum()
    assert dcq.infer(result, covariance, pairs=[("v9", "v2")]).target_name.tolist() == ["v9"]


@pytest.mark.parametrize(
    "truth", [truths.make_chain_precision(200), truths.make_random_precision(200)], ids=["chain", "random"]
)
def test_infer_has_nominal_coverage_and_false_discovery_rate(truth):
    is_covered = []
    is_edge_covered = []
    false_discovery_rates = []
    for seed in range(8):
        samples = truths.draw_samples(truth, 1000, seed)
        table = dcq.infer(dcq.fit(samples, np.sqrt(np.log(200) / 1000)), samples, pairs="all")
        true_values = truth[table.source, table.target]
        is_covered.append((table.lower <= true_values) & (true_values <= table.upper))
        is_edge_covered.append(is_covered[-1][true_values != 0])
        false_discovery_rates.append((true_values[table.discovery] == 0).mean())
    assert 0.92 <= np.mean(is_covered) <= 0.98
    assert 0.92 <= np.mean(is_edge_covered) <= 0.98
    assert np.mean(false_discovery_rates) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "sample_count", "autocorrelation"),
    [
        (truths.make_ar1_precision(200), 1000, 0),
        (truths.make_lattice_precision(20), 5000, 0),
        (truths.make_ar1_precision(200), 1000, 0.68),
    ],
    ids=["chain", "lattice", "autocorrelated chain"],
)
def test_infer_is_calibrated_on_strong_correlations_for_any_alpha(truth, sample_count, autocorrelation):
    rates = []
    for seed, alpha in enumerate([None, 0.97, 0.5, 0.01]):
        samples = truths.add_autocorrelation(truths.draw_samples(truth, sample_count, seed), autocorrelation)
        rates.append(
            truths.compute_inference_rates(dcq.infer(dcq.fit(samples, alpha), samples, pairs="all"), truth)
        )
    false_discovery_rates, coverages, powers = np.transpose(rates)
    assert false_discovery_rates.mean() <= 0.08
    assert coverages.min() >= 0.9
    assert powers.min() == 1


def test_infer_estimates_effective_sample_size_per_pair():
    autocorrelations = np.repeat([0.68, 0], [150, 50])
    samples = truths.add_autocorrelation(
        np.random.default_rng(1).standard_normal((1000, 200)), autocorrelations
    )
    result = dcq.fit(samples, 0.2)
    table = dcq.infer(result, samples, pairs="all")
    assert not table.discovery.any()
    assert table.n_effective[table.target < 150].median() == pytest.approx(1000 / 2.72, rel=0.05)
    assert table.n_effective[table.target >= 150].median() > 950
    assert dcq.infer(result, samples, n_effective=1000).discovery.sum() > 20


@pytest.mark.parametrize("autocorrelation", [0, 0.6])
@pytest.mark.parametrize("case", calibration.WEIGHT_CASES)
def test_weighted_noise_rarely_gives_a_discovery(case, autocorrelation):
    assert calibration.measure_discovery_rate(case, autocorrelation, 5) <= 0.2


def test_weighted_inference_finds_planted_edges():
    truth = truths.make_chain_precision(60)
    table = calibration.infer_with_weights("halflife", truth, 0, seed=0)
    false_fraction, coverage, power = truths.compute_inference_rates(table, truth)
    assert false_fraction <= 0.1
    assert coverage >= 0.85
    assert power >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("on_cluster", [False, True])
def test_effective_size_combines_weights_and_autocorrelation(client, on_cluster):
    samples = truths.add_autocorrelation(np.random.default_rng(0).standard_normal((4000, 30)), 0.6)
    options = {"pairs": "all", "client": on_cluster and client}
    result = dcq.fit(samples, 0.2, halflife=300)
    kish_size = 2 * 300 / np.log(2)
    bartlett_factor = (1 + 0.6**2) / (1 - 0.6**2)
    sizes = dcq.infer(result, samples, **options).n_effective
    assert sizes.median() == pytest.approx(kish_size / bartlett_factor, rel=0.1)
    np.testing.assert_allclose(dcq.infer(result, samples, n_effective=100, **options).n_effective, 100)
    # Every second sample has a lag-one autocorrelation of 0.6², and the others must not matter.
    weights = np.arange(4000) % 2
    samples[weights == 0] = 1e6
    result = dcq.fit(samples, 0.2, sample_weight=weights)
    sizes = dcq.infer(result, samples, sample_weight=weights, **options).n_effective
    assert sizes.median() == pytest.approx(2000 * (1 - 0.6**4) / (1 + 0.6**4), rel=0.05)


def test_effective_size_excludes_weights_of_dropped_rows():
    samples = np.random.default_rng(0).standard_normal((2000, 10))
    samples[1::2, 0] = np.nan
    result = dcq.fit(samples, 0.2, halflife=200, missing="drop")
    sizes = dcq.infer(result, samples, pairs="all").n_effective
    assert sizes.median() == pytest.approx(200 / np.log(2), rel=0.1)


def test_infer_rejects_too_dense_graph(monkeypatch):
    samples = datasets.chain(400, 60)
    monkeypatch.setattr("dcq_dask.api.infer.RANKED_PAIRS_PER_VARIABLE", 0.5)
    with pytest.raises(dcq.InputError, match="over 1 discoveries for each variable"):
        dcq.infer(dcq.fit(samples, 0.5), samples)


@pytest.mark.parametrize("n", [30, 300])
def test_refit_matches_sample_covariance_on_its_edges(n, tmp_path):
    samples = datasets.chain(n, 40)
    first_fit = dcq.fit(samples, 0.5)
    result = dcq.refit(first_fit, samples, tol=1e-11, store=tmp_path)
    is_edge = first_fit.precision.toarray() != 0
    assert np.array_equal(result.precision.toarray() != 0, is_edge)
    np.testing.assert_allclose(result.covariance()[is_edge], np.cov(samples.T, ddof=0)[is_edge], atol=1e-3)
    assert dcq.check(tmp_path, samples).gap < 1e-8


def test_adaptive_lasso_prunes_false_edges():
    truth = truths.make_chain_precision(30)
    samples = truths.draw_samples(truth, 400)
    first_fit = dcq.fit(samples, 0.07)
    result = dcq.adaptive(first_fit, samples, alpha=0.07)
    with np.errstate(divide="ignore"):
        weights = 0.07**2 / np.abs(
            first_fit.precision.toarray() * np.outer(first_fit.scales, first_fit.scales)
        )
    np.fill_diagonal(weights, 0)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), weights)
    assert truths.compute_recall_precision(first_fit.precision, truth)[1] < 0.6
    assert min(truths.compute_recall_precision(result.precision, truth)) > 0.85
    assert dcq.adaptive(first_fit, samples, alpha="ebic").selection.rule == "ebic"


def test_refit_rejects_different_variables(samples):
    table = pd.DataFrame(samples)
    for other_data in (table.rename(columns={3: 99}), samples[:, 1:]):
        with pytest.raises(dcq.InputError, match="variables"):
            dcq.refit(dcq.fit(table, 0.5), other_data)


@pytest.mark.slow
def test_refit_of_smooth_field_converges(reference):
    file = SHARED_DIRECTORY / "data" / "climate_pacific_sst.nc"
    region = (-9, 9, 160, 270)
    result = dcq.refit(dcq.fit(file, "degree:10", region=region), file)
    assert (result.converged, result.alpha) == (True, 0)


@pytest.mark.parametrize("function", [dcq.refit, dcq.adaptive])
def test_second_fits_apply_prior_forbidden_and_init(function):
    samples = datasets.chain(200, 12)
    first_fit = dcq.fit(samples, 0.3, prior=[(0, 5)])
    result = function(first_fit, samples, prior=[(1, 9)], forbidden=[(2, 3)])
    assert [bool(result.precision[pair]) for pair in [(0, 5), (1, 9), (2, 3), (3, 4)]] == [1, 1, 0, 1]
    assert dcq.check(result, samples).proven
    with pytest.raises(dcq.InputError, match="init must be"):
        function(first_fit, samples, init=-np.eye(12))
    with pytest.warns(dcq.ConvergenceWarning):
        timed_out_result = function(first_fit, samples, init=np.eye(12) / 1e3, time_limit=0)
    assert timed_out_result.n_edges == 0


@pytest.mark.parametrize("on_cluster", [False, True])
def test_adaptive_option_matches_oracle_and_adaptive_function(client, on_cluster, tmp_path):
    samples = datasets.factor_model(60, 30)
    result = dcq.fit(samples, 0.25, adaptive=True, client=on_cluster and client, store=tmp_path)
    first_fit = dcq.fit(samples, 0.25)
    second_alpha = result.selection.second_alpha
    with np.errstate(divide="ignore"):
        magnitudes = np.abs(first_fit.precision.toarray() * np.outer(first_fit.scales, first_fit.scales))
        weights = 0.25 * second_alpha / magnitudes + 0.25 * (1 - second_alpha / 0.25) ** 4
    np.fill_diagonal(weights, 0)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), weights)
    assert second_alpha < result.alpha == 0.25
    assert 0 < result.n_edges < first_fit.n_edges
    assert_same(result, dcq.open_result(tmp_path))
    assert dcq.check(tmp_path, samples).proven
    assert dcq.adaptive(first_fit, samples).objective == pytest.approx(result.objective, abs=1e-4)
    covariance_result = dcq.fit(covariance=oracle.compute_covariance(samples), alpha=0.25, adaptive=True)
    assert 0 < covariance_result.n_edges < first_fit.n_edges


def test_adaptive_fit_resumes_after_its_first_fit(tmp_path):
    samples = datasets.factor_model(100, 60)
    events = []
    np.save(tmp_path / "x.npy", samples)

    def interrupt_second_fit(event):
        events.append(event)
        if sum(event.stage == "blocks" and not event.block for event in events) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.fit(samples, adaptive=True, store=tmp_path / "s", progress=interrupt_second_fit)
    completed = run_command("fit", tmp_path / "x.npy", "--adaptive", "--out", tmp_path / "s")
    assert "then adaptive" in completed.stdout
    assert completed.stderr.count("Thresholding") == 1
    uninterrupted = dcq.fit(samples, adaptive=True)
    assert dcq.open_result(tmp_path / "s").objective == pytest.approx(uninterrupted.objective, abs=1e-4)
