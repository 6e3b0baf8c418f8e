"""The hard inputs that reach a solver, at a size for the multicolor sweep, on several threads or workers."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.planning import planner
from dcq_dask.planning.plan import Plan
from dcq_dask.solvers.block_descent.sequential import SequentialDescent
from tests import oracle
from workflows.scaling.in_process import simulate_workers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")]

SIZE = 520
LAYOUTS = {
    "1 thread": (1, 1),
    "2 threads": (2, 1),
    "3 threads": (3, 1),
    "16 threads": (16, 1),
    "2 workers": (1, 2),
    "3 workers": (1, 3),
}


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS.keys())
def fit(request, monkeypatch):
    """`dcq.fit` with multicolor sweeps only: neither QUIC nor a sequential sweep can take over."""
    thread_count, worker_count = request.param
    monkeypatch.setattr(planner, "MIN_MULTICOLOR_SIZES", (2, 2))
    monkeypatch.setattr("dcq_dask.planning.plan.LARGE_BLOCK_SIZE", 2)
    monkeypatch.delattr(SequentialDescent, "_update_band")
    if worker_count > 1:
        monkeypatch.setattr(Plan, "with_single_task_refinement", lambda *_: None)
    refine = "spread" if worker_count > 1 else "single"
    with simulate_workers(worker_count) if worker_count > 1 else nullcontext():
        yield partial(dcq.fit, solver="sweep", refine=refine, screen=False, levels=0, n_threads=thread_count)


@pytest.fixture(scope="module")
def field():
    return datasets.smooth_field(60, SIZE)


def assert_certified(result, covariance, alpha):
    """Check the objective with the oracle, and its distance from the oracle's lower bound."""
    weights = oracle.make_weights(alpha, len(covariance))
    precision = result.precision.toarray() * np.outer(result.scales, result.scales)
    assert result.converged
    assert result.objective == pytest.approx(oracle.compute_objective(precision, covariance, weights))
    oracle.assert_tightly_optimal(result, covariance, weights)


def test_weighted_penalty_is_solved(fit, field):
    covariance = oracle.compute_covariance(field)
    result = fit(field, 0.3, weighting="correlation", min_weight=0.1, tol=1e-10)
    assert_certified(result, covariance, 0.3 * oracle.make_multipliers(covariance**2, 0.3, 0.1))


def assert_solves(fit, samples, alpha, tol=1e-10, **options):
    result = fit(samples, alpha, tol=tol, **options)
    assert_certified(result, oracle.compute_covariance(samples), alpha)
    return result


def test_alpha_above_every_covariance_gives_diagonal_precision(fit, field):
    assert assert_solves(fit, field, 1.0).n_edges == 0


@pytest.mark.parametrize(("n_samples", "size"), [(3, SIZE), (5, SIZE), (3, 800)])
def test_fit_is_optimal_with_very_few_samples(fit, n_samples, size):
    assert_solves(fit, datasets.factor_model(n_samples, size), 0.2, tol=1e-13)


def test_fit_is_optimal_on_low_rank_covariance_with_small_alpha(fit):
    assert_solves(fit, datasets.factor_model(10, SIZE), 9e-3, tol=1e-13)


def test_fit_is_optimal_with_identical_and_negated_columns(fit, field):
    duplicates = np.repeat(field[:, :1], 144, axis=1) * np.resize([1, -1], 144)
    assert_solves(fit, np.hstack([field, duplicates]), 0.5)


def test_mixed_units_and_large_means_give_same_graph(fit, field):
    expected = assert_solves(fit, field, 0.3)
    result = fit(field * np.logspace(-12, 12, SIZE) + 1e8 * (np.arange(SIZE) > SIZE / 2), 0.3, tol=1e-10)
    assert result.converged
    np.testing.assert_allclose(
        result.partial_correlation().toarray(), expected.partial_correlation().toarray(), atol=1e-4
    )


def test_fit_is_optimal_with_variances_of_different_magnitude(fit, field):
    covariance = oracle.compute_covariance(field * np.logspace(-0.5, 0.5, SIZE), standardize=False)
    assert_certified(fit(covariance=covariance, alpha=0.4, tol=1e-10), covariance, 0.4)


def test_indefinite_covariance_with_minimum_is_solved(fit, field, rng):
    noise = np.triu(rng.uniform(-0.03, 0.03, (SIZE, SIZE)), 1)
    covariance = 0.97 * oracle.compute_covariance(field) + 0.03 * np.eye(SIZE) + noise + noise.T
    assert np.linalg.eigvalsh(covariance)[0] < -0.2
    assert_certified(fit(covariance=covariance, alpha=0.4, tol=1e-10), covariance, 0.4)


def test_fit_is_optimal_with_weights_with_forbidden_edges(fit, field, rng):
    weights = np.triu(
        np.where(rng.random((SIZE, SIZE)) < 0.2, np.inf, rng.uniform(0.2, 0.4, (SIZE, SIZE))), 1
    )
    assert_solves(fit, field, weights + weights.T)


def test_fit_reaches_very_tight_tolerance(fit, field):
    assert 0 <= assert_solves(fit, field, 0.2, tol=1e-12).gap <= 1e-12 * SIZE


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_iter": 3}, {"time_limit": 1e-9}])
def test_limits_return_definite_precision_with_valid_gap(fit, field, limit):
    with pytest.warns(dcq.ConvergenceWarning, match=f"{next(iter(limit))}.*gap reached") as caught:
        result = fit(field, 0.2, **limit)
    assert len(caught) == 1
    assert not result.converged
    assert np.linalg.eigvalsh(result.precision.toarray())[0] > 0
    assert 0 < result.objective - fit(field, 0.2).objective <= result.gap


@pytest.mark.parametrize("initial_alpha", [0.02, 0.95])
def test_fit_is_optimal_from_distant_warm_start(fit, field, initial_alpha):
    assert_solves(fit, field, 0.3, init=fit(field, initial_alpha))


def test_fit_is_optimal_from_warm_start_from_other_data(fit, field):
    assert_solves(fit, field, 0.3, init=fit(datasets.scale_free(100, SIZE), 0.3))


def test_fit_is_optimal_with_hub_joined_to_nearly_every_variable(fit, rng):
    samples = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 1300)) * (np.arange(1300) > 0)
    assert np.diff(assert_solves(fit, samples, 0.55).precision.indptr)[0] > 1250


def test_fit_is_optimal_when_precision_is_dense(fit):
    assert assert_solves(fit, datasets.factor_model(400, 260), 0.005).precision.nnz > 0.7 * 260**2
