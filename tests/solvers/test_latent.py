"""The latent-variable model, whose precision is a sparse matrix minus a low-rank one."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import io, stats

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.dense import compute_log_det_in_place
from tests import oracle
from tests.conftest import run_command
from tests.store.test_store import assert_same
from workflows import truths


def compute_precision_terms(result):
    """Return the sparse and the low-rank term of the precision, as dense arrays on the solver's scale."""
    sparse_term = result.precision.toarray() * np.outer(result.scales, result.scales)
    loadings = result.loadings * result.scales[:, None]
    return sparse_term, loadings @ loadings.T


def assert_optimal(result, covariance, weights, mu, tol=1e-6):
    objective = oracle.compute_latent_objective(*compute_precision_terms(result), covariance, weights, mu)
    assert result.converged
    assert result.objective == pytest.approx(objective, abs=1e-8)
    assert -1e-7 <= objective - oracle.compute_latent_minimum(covariance, weights, mu) <= result.gap + 1e-9
    assert result.gap <= tol * len(covariance)


@pytest.mark.parametrize("tol", [1e-6, 1e-10])
@pytest.mark.parametrize(
    "options", [{}, {"standardize": False}, {"penalize_diagonal": True}, {"forbidden": [(0, 1)]}]
)
def test_latent_fit_matches_oracle(options, tol):
    samples = datasets.factor_model(100, 30) + datasets.chain(100, 30) / 2
    result = dcq.fit(samples, 0.15, latent=1, tol=tol, solver="sweep", **options)
    weights = oracle.make_weights(0.15, 30, "penalize_diagonal" in options)
    if "forbidden" in options:
        weights[0, 1] = weights[1, 0] = np.inf
    assert result.rank > 1
    assert result.n_edges > 0
    assert_optimal(result, oracle.compute_covariance(samples, "standardize" not in options), weights, 1, tol)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "alpha", "mu"),
    [
        (datasets.smooth_field(15, 20, seed=95), 0.02, 8),
        (datasets.many_components(4, 30), 0.05, 0.5),
        (datasets.chain(50, 2), 0.9, 0.1),
        (datasets.chain(50, 1), 0.1, 0.1),
        (datasets.chain(50, 8), np.inf, 0.01),
        (datasets.chain(50, 8), 0, 0.01),
    ],
)
def test_latent_fit_matches_oracle_on_degenerate_problems(samples, alpha, mu):
    weights = oracle.make_weights(alpha, samples.shape[1])
    assert_optimal(dcq.fit(samples, alpha, latent=mu), oracle.compute_covariance(samples), weights, mu)


@pytest.mark.parametrize("max_iter", [1, 3])
def test_early_stop_returns_definite_precision_with_valid_gap(max_iter):
    samples = datasets.factor_model(100, 30)
    with pytest.warns(dcq.ConvergenceWarning):
        result = dcq.fit(samples, 0.1, latent=1, max_iter=max_iter)
    problem = oracle.compute_covariance(samples), oracle.make_weights(0.1, 30), 1
    objective = oracle.compute_latent_objective(*compute_precision_terms(result), *problem)
    assert 0 < objective - oracle.compute_latent_minimum(*problem) <= result.gap < np.inf


def test_large_mu_gives_fit_without_factors(samples):
    result = dcq.fit(samples, 0.3, latent=100)
    assert result.loadings.shape == (40, 0)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), oracle.make_weights(0.3, 40))


def test_in_place_log_det_preserves_lower_triangle():
    matrix = np.cov(datasets.chain(2000, 900).T)
    overwritten = matrix.copy()
    with ThreadPool(2) as pool:
        assert compute_log_det_in_place(overwritten, pool) == pytest.approx(np.linalg.slogdet(matrix)[1])
        assert np.array_equal(np.tril(overwritten, -1), np.tril(matrix, -1))
        indefinite = matrix - np.eye(900) * 1.001 * np.linalg.eigvalsh(matrix)[0]
        assert compute_log_det_in_place(indefinite, pool) == -np.inf


def test_planted_graph_is_recovered_despite_three_factors():
    truth = truths.make_chain_precision(100)
    samples = truths.draw_confounded_samples(truth, 3, 2000)
    result = dcq.fit(samples, 0.18, latent=1.5)
    assert result.rank == 3
    assert min(truths.compute_recall_precision(result.precision, truth)) > 0.9
    for fit_without_factors in dcq.path(samples, 20):
        assert min(truths.compute_recall_precision(fit_without_factors.precision, truth)) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.1, None, "ebic", "cv", "stars"])
@pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")
def test_each_selection_rule_chooses_mu(alpha):
    truth = truths.make_chain_precision(40)
    fast_options = {"cv": {"cv": 2, "refinements": 0}, "stars": {"n_subsamples": 4}}.get(alpha, {})
    result = dcq.fit(truths.draw_confounded_samples(truth, 2, 800), alpha, latent="auto", **fast_options)
    assert result.settings.latent == result.selection.latent in dict(result.selection.latent_curve)
    assert 2 <= result.rank <= (2 if alpha in (0.1, "ebic") else 12)
    assert truths.compute_recall_precision(result.precision, truth)[0] > 0.85


def test_auto_selects_rank_zero_on_data_without_factors():
    assert dcq.fit(truths.draw_samples(truths.make_chain_precision(40), 800), 0.1, latent="auto").rank == 0


def test_latent_result_works_with_store_queries_cli_and_exports(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = 3 * datasets.factor_model(90, 48) + 5
    values[:, 0] = np.nan
    coordinates = {"time": range(90), "lat": np.arange(6) * 5.0, "lon": np.arange(8) * 5.0}
    xr.DataArray(values.reshape(90, 6, 8), coordinates).to_netcdf("f.nc")
    with pytest.warns(dcq.DataWarning):
        result = dcq.fit("f.nc", 0.15, latent=2, client=client, store="s")
    assert_same(result, dcq.open_result("s"))
    covariance = np.linalg.inv((result.precision - result.loadings @ result.loadings.T)[1:, 1:])
    np.testing.assert_allclose(result.covariance()[1:, 1:], covariance)
    np.testing.assert_allclose(result.solve(np.ones(48))[1:], covariance.sum(axis=1))
    expected = stats.multivariate_normal(result.means[1:], covariance).logpdf(values[:3, 1:])
    np.testing.assert_allclose(result.log_likelihood(values[:3]), expected)
    draws = result.sample(40_000, 0).values.reshape(40_000, -1)[:, 1:]
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.8)

    assert run_command("check", "s", "f.nc").exit_code == 0
    outcome = run_command("fit", "f.nc", "--alpha", 0.15, "--latent", 2, "--out", "t")
    assert f"Factors     {result.rank}, at mu 2" in outcome.stdout
    for suffix in ("nc", "csv", "mtx", "npz", "graphml"):
        dcq.export(result, f"out.{suffix}")
    np.testing.assert_allclose(
        xr.load_dataset("out.nc").loadings[0].values.ravel()[1:], result.loadings[1:, 0]
    )
    np.testing.assert_allclose(pd.read_csv("out.factors.csv").pattern_1[1:], result.patterns[1:, 0])
    assert np.array_equal(io.mmread("out.factors.mtx"), np.load("out.factors.npz")["loadings"])
    dcq.report(result, "r.html")
    assert "Hidden factors" in (tmp_path / "r.html").read_text()


def test_report_shows_factor_maps(tmp_path, browser_page):
    coordinates = {"time": range(90), "lat": np.arange(6) * 5.0, "lon": np.arange(8) * 5.0}
    field = xr.DataArray(datasets.factor_model(90, 48).reshape(90, 6, 8), coordinates)
    field[:, 0, 0] = np.nan
    with pytest.warns(dcq.DataWarning):
        dcq.report(dcq.fit(field, 0.15, latent=2), tmp_path / "r.html")
    browser_page.goto((tmp_path / "r.html").as_uri())
    browser_page.get_by_role("heading", name="Hidden factors").wait_for()
    browser_page.get_by_label("Map of").select_option("Factor 1")
    browser_page.locator("#map-1 .key", has_text="Factor 1").wait_for()


@pytest.mark.parametrize(
    "options",
    [{"latent": 0}, {"latent": "ebic"}, {"latent": 1, "levels": 1}, {"latent": 1, "solver": "quic"}],
)
def test_invalid_latent_options_are_rejected(samples, options):
    with pytest.raises(dcq.InputError, match="latent"):
        dcq.fit(samples, 0.3, **options)


def test_problem_without_minimum_is_rejected():
    with pytest.raises(dcq.NoSolutionError):
        dcq.fit(covariance=np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]), alpha=0.01, latent=1)
