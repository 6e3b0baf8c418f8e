"""The multicolor sweep in a single task. `test_spread` runs it on several workers."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.linalg.simd import PANEL_WIDTH, allocate_padded
from dcq_dask.planning import planner
from dcq_dask.planning.coloring import compute_color_order
from dcq_dask.solvers.multicolor.coloring import Color
from dcq_dask.solvers.multicolor.row_update import RowUpdater, concatenate_updates
from dcq_dask.solvers.multicolor.update_kernels import RowUpdates
from tests import oracle
from workflows.scaling.in_process import simulate_workers

SIZE = 1050  # With two panels for each of 16 colors, and padding in the last one.


@pytest.fixture(autouse=True)
def _use_multicolor_sweeps_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(planner, "MIN_MULTICOLOR_SIZES", (1024, 1024))


def assert_nearly_optimal(result, samples, alpha):
    assert result.converged
    assert oracle.compute_kkt_violation(result, oracle.compute_covariance(samples), alpha) < 1e-3


def force_storage(monkeypatch, storage):
    """Make the planner choose this way to hold S, as it does when memory is short."""
    if storage != "dense":
        monkeypatch.setattr(planner, "_choose_covariance_storage", lambda *_: (storage, 7.0))


def test_update_of_uncoupled_color_equals_sequential_row_updates(rng):
    size = 16 * PANEL_WIDTH
    expected = np.corrcoef(rng.normal(size=(size, 2 * size)))
    padded = allocate_padded(size, size, np.float32)
    padded[:, :size] = (expected + expected.T) / 2
    dual = PanelMatrix.from_padded(padded, size)
    color = Color(dual, 3, 8)
    others = np.setdiff1d(np.arange(size), color.variables)
    supports = np.array([rng.choice(others, 5, replace=False) for _ in color.variables], np.int32)
    beta = rng.normal(0, 0.2, supports.shape).astype(np.float32)
    steps = rng.uniform(1, 1.8, len(beta)).astype(np.float32)
    offsets = 5 * np.arange(len(beta) + 1)
    fields = supports.ravel(), beta.ravel(), steps, np.ones_like(steps), beta.ravel(), steps > 0
    updates = concatenate_updates([RowUpdates(color.index, color.count, offsets, *fields)])
    with ThreadPool(2) as pool:
        RowUpdater(dual, 8, pool).apply_updates(dual, color, updates)

    for j, support, coefficients, step in zip(color.variables, supports, beta, steps, strict=True):
        row = expected[j] + step * (coefficients @ expected[support] - expected[j])
        row[j] = 1
        expected[j] = expected[:, j] = row
    assert np.array_equal(padded[:, :size], padded[:, :size].T)
    np.testing.assert_allclose(padded[:, :size], expected, atol=3e-4)


@pytest.mark.parametrize("color_count", [8, 16])
def test_color_order_separates_grid_neighbors_and_stays_local(color_count):
    path = sparse.diags_array([np.ones(39), np.ones(39)], offsets=[1, -1])
    grid = sparse.csr_array(sparse.kronsum(path, path))
    order = compute_color_order(grid)
    assert np.array_equal(np.sort(order), np.arange(1600))
    assert np.array_equal(order // 512, np.arange(1600) // 512)
    colors = np.argsort(order) // PANEL_WIDTH % color_count
    rows, columns = grid.nonzero()
    assert np.mean(colors[rows] == colors[columns]) < 0.01


@pytest.mark.parametrize(("dataset", "alpha"), [("smooth_field", 0.4), ("factor_model", 0.3)])
def test_thread_count_does_not_change_result(dataset, alpha):
    samples = getattr(datasets, dataset)(100, SIZE)
    serial, *others = (
        dcq.fit(samples, alpha, tol=1e-8, solver="sweep", n_threads=count) for count in (1, 2, 3, 16)
    )
    assert dcq.dry_run(samples, alpha).color_orders
    assert_nearly_optimal(serial, samples, alpha)
    assert all((serial.precision != result.precision).nnz == 0 for result in others)


@pytest.mark.parametrize("tol", [1e-8, pytest.param(1e-13, marks=pytest.mark.slow)])
@pytest.mark.parametrize("storage", ["quantized", "recomputed"])
def test_compact_storage_reaches_optimum(monkeypatch, storage, tol):
    force_storage(monkeypatch, storage)
    samples = datasets.smooth_field(100, SIZE) * np.linspace(1, 1.1, SIZE)
    assert_nearly_optimal(dcq.fit(samples, 0.4, tol=tol, solver="sweep"), samples, 0.4)


@pytest.mark.slow
def test_compact_storage_reduces_peak_memory(monkeypatch):
    samples = datasets.chain(520, 6000)  # With fewer samples, S is never stored exactly.
    peak_bytes_per_entry = {}
    for storage in ["dense", "quantized", "recomputed"]:
        force_storage(monkeypatch, storage)
        dcq.fit(samples[:, :SIZE], 0.3, screen=False)  # This loads the kernels.
        tracemalloc.start()
        is_converged = dcq.fit(samples, 0.3, screen=False).converged
        peak_bytes_per_entry[storage] = tracemalloc.get_traced_memory()[1] / 6000**2
        tracemalloc.stop()
        assert is_converged
    assert peak_bytes_per_entry["quantized"] < peak_bytes_per_entry["dense"] - 1.8
    assert peak_bytes_per_entry["recomputed"] < peak_bytes_per_entry["quantized"] - 1.8


def test_planner_stores_less_of_covariance_as_memory_shrinks(monkeypatch):
    samples = datasets.chain(60, 8000)
    storages = []
    for limit in (4e9, 1.4e9, 1.15e9):
        monkeypatch.setattr("dcq_dask.core.resources.get_memory_limit", lambda limit=limit: limit)
        plan = dcq.dry_run(samples, 0.6, screen=False)
        plan.require_memory()
        storages.append(plan.covariance_storage)
    assert storages == ["dense", "quantized", "recomputed"]


@pytest.mark.parametrize(("alpha", "needs_verification"), [(0.4, False), (0.01, True)])
@pytest.mark.slow
def test_only_an_ill_conditioned_problem_is_verified(monkeypatch, alpha, needs_verification):
    calls = []
    compute_fitted = RowUpdater.compute_fitted
    monkeypatch.setattr(
        RowUpdater, "compute_fitted", lambda *arguments: calls.append(1) or compute_fitted(*arguments)
    )
    samples = datasets.smooth_field(40, SIZE)
    result = dcq.fit(samples, alpha, tol=1e-13, solver="sweep")
    assert bool(calls) == needs_verification
    oracle.assert_tightly_optimal(
        result, oracle.compute_covariance(samples), oracle.make_weights(alpha, SIZE)
    )


def test_path_from_cached_dual_matches_cold_fits():
    samples = datasets.smooth_field(100, SIZE)
    for result in dcq.path(samples, [0.5, 0.42, 0.3], tol=1e-8):
        assert_nearly_optimal(result, samples, result.alpha)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit",
    [
        lambda samples: dcq.fit(samples, 0.3, latent=8.0, solver="sweep", n_threads=3),
        lambda samples: dcq.fit_joint(samples, groups=np.arange(120) % 2, alpha=0.35, beta=0.1, n_threads=4),
        lambda samples: dcq.fit_joint(
            samples, groups=np.arange(120) % 3, alpha=0.4, beta=0.1, penalty="fused", n_threads=4
        ),
    ],
    ids=["latent", "group", "fused"],
)
def test_latent_and_joint_fits_match_sequential_sweeps(monkeypatch, fit):
    samples = datasets.smooth_field(120, SIZE)
    monkeypatch.setattr(planner, "MIN_MULTICOLOR_SIZES", (np.inf, np.inf))
    sequential = fit(samples)
    monkeypatch.setattr(planner, "MIN_MULTICOLOR_SIZES", (SIZE // 2, SIZE // 2))
    multicolor = fit(samples)
    assert multicolor.converged
    assert multicolor.objective != sequential.objective
    if isinstance(multicolor, dcq.Result):
        np.testing.assert_allclose(
            multicolor.log_likelihood(samples), sequential.log_likelihood(samples), rtol=1e-3
        )
    assert abs(multicolor.objective - sequential.objective) <= max(multicolor.gap, sequential.gap)


def test_large_component_is_partitioned_by_default_only_for_several_workers():
    samples = datasets.smooth_field(100, 4100)
    assert not dcq.dry_run(samples, 0.3).components[0].children
    assert dcq.dry_run(samples, 0.3, levels=1).components[0].children
    with simulate_workers(2):
        assert dcq.dry_run(samples, 0.3).components[0].children
