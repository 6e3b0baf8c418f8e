"""The exactness results for block solutions in docs/method.md, the diagnostics, and solver fallback."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle

both_solvers = pytest.mark.parametrize("solver", ["sweep", "quic"])


@both_solvers
def test_blocks_are_the_optimum_when_no_entry_between_them_exceeds_alpha(solver):
    blocks = [oracle.compute_covariance(datasets.smooth_field(60, 15, seed=seed)) for seed in range(3)]
    covariance = 0.85 * block_diag(*blocks) + 0.15 * oracle.compute_covariance(datasets.factor_model(60, 45))
    options = {"screen": False, "n_clusters": 3, "block_tol": 1e-13, "solver": solver}
    result = dcq.fit(covariance=covariance, alpha=0.16, **options)
    is_between_blocks = result.labels[:, None] != result.labels
    assert 0.05 < np.abs(covariance[is_between_blocks]).max() <= 0.16
    optimum = oracle.solve_admm(covariance, oracle.make_weights(0.16, 45), 1e-13)[0]
    np.testing.assert_allclose(result.block_precision.toarray(), optimum, atol=1e-5)
    assert result.diagnostics()["excess_norm"] < 1e-5


@both_solvers
@pytest.mark.parametrize("levels", [1, 2])
def test_blocks_are_the_optimum_under_raised_weights(samples, solver, levels):
    covariance = oracle.compute_covariance(samples)
    weights = oracle.make_weights(0.2, 40)
    options = {"levels": levels, "n_clusters": 3, "block_tol": 1e-13, "solver": solver}
    result = dcq.fit(covariance=covariance, alpha=0.2, **options)
    is_between_blocks = result.labels[:, None] != result.labels
    raised_weights = np.where(is_between_blocks, np.maximum(np.abs(covariance), 0.2), weights)
    optimum = oracle.solve_admm(covariance, raised_weights, 1e-13)[0]
    np.testing.assert_allclose(result.block_precision.toarray(), optimum, atol=1e-5)
    assert abs(result.block_precision - result.precision).max() > 0.05
    loose_result = dcq.fit(covariance=covariance, alpha=0.2, **options | {"block_tol": 1e-2})
    assert abs(loose_result.block_precision - result.block_precision).max() > 1e-4


def test_diagnostics_match_dense_calculation():
    samples = 3 * datasets.smooth_field(60, 700)
    result = dcq.fit(samples, 0.3, levels=2, n_clusters=3)
    diagnostics = result.diagnostics()
    is_within_block = result.labels[:, None] == result.labels
    is_off_diagonal = ~np.eye(700, dtype=bool)
    graph = np.maximum(np.abs(oracle.compute_covariance(samples)) - 0.3, 0) ** 2 * is_off_diagonal
    scales = np.outer(samples.std(axis=0), samples.std(axis=0))
    precision = result.precision.toarray() * scales
    block_precision = result.block_precision.toarray() * scales
    block_masks = [result.labels == label for label in range(3)]
    assert diagnostics["block_sizes"].tolist() == [mask.sum() for mask in block_masks]
    assert diagnostics["normalized_cut"] == pytest.approx(
        sum(graph[mask][:, ~mask].sum() / graph[mask].sum() for mask in block_masks)
    )
    assert diagnostics["excess_norm"] == pytest.approx(np.sqrt(graph[~is_within_block].sum()))
    assert diagnostics["within_cluster_ratio"] == pytest.approx(
        (precision[is_within_block & is_off_diagonal] ** 2).sum() / (precision[is_off_diagonal] ** 2).sum()
    )
    assert diagnostics["block_distance"] == pytest.approx(np.linalg.norm(precision - block_precision))
    assert list(diagnostics["seconds"]) == ["prepare", "plan", "blocks", "refine"]
    assert sum(diagnostics["seconds"].values()) == pytest.approx(
        result.history[-1].seconds - result.history[0].seconds
    )


def test_quic_decreases_objective_at_every_step(samples):
    history = dcq.fit(samples, 0.1, solver="quic").history
    objectives = [event.objective for event in history if event.iteration]
    assert len(objectives) > 3
    assert (np.diff(objectives) < 0).all()


def test_auto_falls_back_to_quic_when_sweeps_stall(samples, monkeypatch):
    monkeypatch.setattr(
        "dcq_dask.solvers.block_descent.descent.update_relaxation",
        lambda state, _: state._replace(is_stalled=True),
    )
    result = dcq.fit(samples, 0.1)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), oracle.make_weights(0.1, 40))


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "quic"])
def test_unpenalized_edges_on_singular_covariance_need_quic(solver):
    samples = datasets.chain(5, 30)
    weights = oracle.make_weights(0.3, 30)
    weights[np.abs(np.subtract.outer(range(30), range(30))) == 1] = 0
    result = dcq.fit(samples, weights, solver=solver)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), weights)
    with pytest.raises(dcq.NoSolutionError, match="solver='auto'"):
        dcq.fit(samples, weights, solver="sweep")


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "quic"])
def test_indefinite_pairwise_correlations_are_solved_unless_alpha_is_too_small(solver):
    samples = datasets.factor_model(25, 60)
    incomplete_samples = np.where(np.random.default_rng(0).random(samples.shape) < 0.35, np.nan, samples)
    covariance = pd.DataFrame(incomplete_samples).corr().to_numpy()
    assert np.linalg.eigvalsh(covariance)[0] < -1
    for alpha in (0.5, 0.4):
        result = dcq.fit(covariance=covariance, alpha=alpha, solver=solver)
        oracle.assert_optimal(result, covariance, oracle.make_weights(alpha, 60))
    with pytest.raises(dcq.NoSolutionError, match="no minimum"):
        dcq.fit(covariance=covariance, alpha=0.02, solver=solver)
