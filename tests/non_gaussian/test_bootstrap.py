"""`bootstrap_edges` and `dcq bootstrap`."""

import numpy as np
import pandas as pd
import pytest

import dcq_dask as dcq
from dcq_dask.inference.bootstrap import Network, Resample, compare_networks
from tests import oracle
from tests.conftest import parse_summary, run_command
from workflows import non_gaussian, truths

CHAIN = truths.make_ar1_precision(8, 0.5)
SAMPLES = truths.draw_samples(CHAIN, 300)


def compute_oracle_partial_correlations(samples, alpha):
    precision = oracle.solve_admm(oracle.compute_covariance(samples), oracle.make_weights(alpha, 8))[0]
    return -precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))


def test_intervals_are_quantiles_of_independent_refits():
    edges = dcq.bootstrap_edges(dcq.fit(SAMPLES, 0.1), SAMPLES, 20, level=0.8).edges
    resamples = (SAMPLES[Resample(number, 0).draw_rows(300, 1, 0)] for number in range(20))
    refits = np.array([compute_oracle_partial_correlations(rows, 0.1) for rows in resamples])
    values = refits[:, edges.source, edges.target]
    lower, medians, upper = np.quantile(values[:, :7], [0.1, 0.5, 0.9], axis=0)  # The chain's edges.
    biases = medians - edges.partial_correlation[:7]
    np.testing.assert_allclose(edges.lower[:7], np.minimum(lower, lower - biases), atol=2e-3)
    np.testing.assert_allclose(edges.upper[:7], np.maximum(upper, upper - biases), atol=2e-3)
    assert edges.partial_correlation.between(edges.lower, edges.upper).all()
    np.testing.assert_allclose(edges.frequency, (np.abs(values) > 1e-5).mean(axis=0), atol=0.051)


def test_intervals_cover_the_population_fit():
    precision = truths.make_random_precision(20)
    assert (
        np.mean([non_gaussian.measure_bootstrap_coverage(precision, 500, seed, 150) for seed in range(4)])
        > 0.9
    )


def test_network_correlations_match_dense_formulas():
    results = [dcq.fit(rows, 0.08) for rows in (SAMPLES, SAMPLES[:60])]
    matrices = [result.partial_correlation().toarray() - np.eye(8) for result in results]
    measures = [
        (matrix[np.triu_indices(8, 1)], np.abs(matrix).sum(axis=0), matrix.sum(axis=0)) for matrix in matrices
    ]
    expected = [np.corrcoef(pair)[0, 1] for pair in zip(*measures, strict=True)]
    np.testing.assert_allclose(compare_networks(*map(Network.from_result, results), 8, 8), expected)
    np.testing.assert_allclose(results[0].nodes().expected_influence, measures[0][2])


def test_noise_is_less_stable_than_a_graph(rng):
    noise = rng.normal(size=(300, 8))
    signal, null = (dcq.bootstrap_edges(dcq.fit(rows, 0.05), rows, 200) for rows in (SAMPLES, noise))
    assert signal.stability_coefficients["edges"] == 0.75
    assert null.stability_coefficients["edges"] <= 0.35
    assert signal.stability.edges.is_monotonic_decreasing


def test_time_series_are_resampled_in_blocks():
    series = truths.add_autocorrelation(truths.draw_samples(CHAIN, 1500), 0.8)
    result = dcq.fit(series, 0.05)
    blocked, single = (dcq.bootstrap_edges(result, series, 100, blocks=blocks) for blocks in (None, 1))
    assert blocked.block_length > 10
    blocked_width, single_width = (
        (run.edges.upper - run.edges.lower)[:7].mean() for run in (blocked, single)
    )
    assert blocked_width > 1.6 * single_width


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (SAMPLES, {"weighting": "correlation"}),
        (SAMPLES, {"adaptive": True}),
        (SAMPLES, {"latent": 1.0}),
        (SAMPLES, {"forbidden": [(0, 2)], "halflife": 200}),
        (np.exp(SAMPLES.cumsum(axis=0) / 100), {"log_returns": True, "detrend": True}),
        (np.digitize(SAMPLES, [-1, 0, 1]), {"correlation": "polychoric"}),
        (np.floor(10 * np.exp(SAMPLES)), {"log1p": True}),
        (np.where(np.eye(300, 8), np.nan, SAMPLES), {"missing": "em"}),
        (np.where(np.eye(300, 8), np.nan, SAMPLES), {"missing": "drop"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_stored_fit_is_repeated_with_its_options(samples, options, tmp_path):
    dcq.fit(samples, 0.1, store=tmp_path / "s.zarr", **options)
    edges = dcq.bootstrap_edges(tmp_path / "s.zarr", samples, 30).edges
    strongest = edges[:5]
    assert strongest.partial_correlation.between(strongest.lower, strongest.upper).all()
    if "forbidden" in options:
        assert edges.query("source == 0 and target == 2").empty


def test_cluster_gives_the_same_result_and_reports_progress(client):
    result = dcq.fit(SAMPLES, 0.1)
    events = []
    remote = dcq.bootstrap_edges(result, SAMPLES, 20, client=client, progress=events.append)
    pd.testing.assert_frame_equal(remote.edges, dcq.bootstrap_edges(result, SAMPLES, 20).edges, atol=1e-3)
    assert str(events[-1]) == "Resample 90 of 90"


def test_unsuitable_arguments_are_refused():
    result = dcq.fit(SAMPLES, 0.1)
    for arguments, message in [
        ((result, SAMPLES[:100]), "fitted to 300"),
        ((result, SAMPLES, 5), "n_resamples"),
        ((dcq.refit(result, SAMPLES), SAMPLES), "fixed graph"),
        ((dcq.fit(covariance=np.eye(8), alpha=0.1), SAMPLES), "covariance"),
    ]:
        with pytest.raises(dcq.InputError, match=message):
            dcq.bootstrap_edges(*arguments)


def test_command_writes_tables_that_the_report_accepts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(SAMPLES, columns=list("äbcdefgh")).to_csv("data.csv", index=False)
    dcq.fit("data.csv", 0.1, store="s.zarr")
    arguments = "bootstrap", "s.zarr", "data.csv", "--n-resamples", 20, "--out"
    assert run_command(*arguments, "data.csv", "--overwrite").exit_code == 2
    assert parse_summary(run_command(*arguments, "edges.csv").stdout)["Resamples"] == "20, of single samples"
    assert len(pd.read_csv("edges.stability.csv")) == 7
    assert run_command("report", "s.zarr", "--out", "r.html", "--intervals", "edges.csv").exit_code == 0
    with pytest.raises(dcq.InputError, match="other partial correlations"):
        dcq.report(dcq.fit("data.csv", 0.2), "other.html", intervals="edges.csv")
