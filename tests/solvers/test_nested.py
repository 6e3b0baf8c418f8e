"""Nested dissection (`refine="divided"` with a short `max_distance`)."""

import numpy as np
import pytest
import xarray as xr
from dask.utils import key_split
from distributed import get_task_stream
from hypothesis import given, settings
from hypothesis import strategies as st

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.linalg.radius_neighbors import find_neighbor_pairs
from dcq_dask.solvers.nested_dissection import dissection, schur, solver
from dcq_dask.solvers.nested_dissection.candidates import CandidatePairs
from tests import oracle
from tests.execution.test_hangs import open_local_cluster
from tests.solvers.test_max_distance import assert_optimal_on_pairs, compute_distances_km, load_wind_region

DISSECTION_OPTIONS = {"max_distance": 600, "refine": "divided"}


@pytest.fixture(autouse=True)
def _reduce_patch_size(monkeypatch):
    """Shrink the patches, so that a few hundred variables give a tree with several levels."""
    monkeypatch.setattr(dissection, "PATCH_SIZE", 60)


def compute_suboptimality(result, field, distance=600, alpha=0.3):
    """Return the objective of `result` minus the optimum, which a tight single-task solve provides."""
    reference = dcq.fit(field, alpha, max_distance=distance, refine="single", tol=1e-12)
    assert_optimal_on_pairs(reference, field, compute_distances_km(field) <= distance, alpha)
    samples = field.values.reshape(len(field), -1).astype(float)
    theta = result.precision.toarray() * np.outer(result.scales, result.scales)
    assert np.linalg.eigvalsh(theta)[0] > 0
    objective = np.vdot(oracle.compute_covariance(samples), theta) - np.linalg.slogdet(theta)[1]
    objective += alpha * (np.abs(theta).sum() - theta.trace())
    assert result.objective == pytest.approx(objective, abs=1e-7)
    return objective - reference.objective


@settings(max_examples=25)
@given(st.integers(1, 400), st.integers(1, 3), st.floats(0.02, 0.3), st.booleans())
def test_tree_assigns_each_pair_and_each_variable_to_a_single_node(
    size, n_axes, radius, has_coincident_points
):
    points = np.random.default_rng(size).random((size, n_axes))
    if has_coincident_points:
        points = points.round(1)
    endpoints = find_neighbor_pairs(points, radius)
    nodes = list(dissection.build_dissection_tree(points, endpoints, size).iter_nodes())
    assert sorted(np.concatenate([node.pairs for node in nodes])) == list(range(endpoints.shape[1]))
    interior_variables = np.concatenate([node.variables[: node.n_interior] for node in nodes])
    assert sorted(interior_variables) == list(np.unique(endpoints))
    for node in nodes:
        assert node.children or np.array_equal(node.variables[node.endpoints], endpoints[:, node.pairs])
        for child in node.children:
            assert np.array_equal(node.variables[child.parent_indices], child.variables[child.n_interior :])


@pytest.mark.parametrize("field_type", ["smooth", "flipped", "small alpha", "noise"])
def test_objective_decreases_to_the_optimum_on_each_field_type(field_type, rng):
    field = load_wind_region(12, 30)
    alpha = {"small alpha": 0.03, "noise": 0.1}.get(field_type, 0.3)
    if field_type == "smooth":  # Interpolation makes the optimum nearly singular.
        field = field[:, :6, :12].interp(lat=np.linspace(*field.lat.values[[0, 5]], 16)).isel(lon=slice(12))
    elif field_type != "small alpha":
        field = field * rng.choice([-1, 1], field.shape if field_type == "noise" else field.shape[1:])
    result = dcq.fit(field, alpha, tol=1e-10, **DISSECTION_OPTIONS)
    assert_optimal_on_pairs(result, field, compute_distances_km(field) <= 600, alpha)
    objectives = [event.objective for event in result.history if event.stage == "refine" and event.iteration]
    assert (np.diff(objectives) < 1e-8).all()


def test_no_frontal_matrix_spans_all_separators(monkeypatch):
    front_sizes = []
    eliminate_front = schur.eliminate_front

    def record_front_size(pivot, coupling, *arguments):
        front_sizes.append(sum(coupling.shape))
        return eliminate_front(pivot, coupling, *arguments)

    monkeypatch.setattr(schur, "eliminate_front", record_front_size)
    monkeypatch.setattr("dcq_dask.problems.graphical_lasso.factorize_sparse", None)
    field = xr.DataArray(datasets.wind_anomalies().values[:, 15:55, :60], dims=("time", "y", "x"))
    assert dcq.fit(field, 0.3, max_distance=1.5, refine="divided").converged
    assert max(front_sizes) < 150


@pytest.mark.parametrize("limit", [{}, {"max_iter": 1}, {"max_iter": 4, "tol": 1e-13}])
def test_certified_gap_bounds_the_suboptimality(limit, recwarn):
    field = load_wind_region(12, 30)
    result = dcq.fit(field, 0.3, **DISSECTION_OPTIONS, **limit)
    assert result.converged == (not limit)
    assert -1e-9 < compute_suboptimality(result, field) <= result.gap
    assert result.gap < np.inf or limit == {"max_iter": 1}


@pytest.mark.parametrize("n_sweeps", [0, 2])
def test_timeout_returns_the_last_complete_sweep(monkeypatch, n_sweeps):
    field = load_wind_region(12, 30)
    advance = solver.NestedDissectionSolver.advance
    objectives = []

    def advance_until_timeout(self, should_stop):
        if len(objectives) == n_sweeps:
            clock = should_stop.__self__
            clock.limit = clock.get_elapsed_seconds()
        estimate = advance(self, should_stop)
        objectives.append(self.objective)
        return estimate

    monkeypatch.setattr(solver.NestedDissectionSolver, "advance", advance_until_timeout)
    with pytest.warns(dcq.ConvergenceWarning, match="time_limit"):
        result = dcq.fit(field, 0.3, time_limit=1000, **DISSECTION_OPTIONS)
    monkeypatch.undo()
    assert result.n_edges > 0
    assert objectives[n_sweeps - 1 : -1] == pytest.approx([result.objective] if n_sweeps else [])
    assert 0 < compute_suboptimality(result, field) < (1 if n_sweeps else np.inf)


def count_sweeps(result):
    return max(event.iteration for event in result.history)


def test_warm_start_is_used_even_if_it_has_long_edges():
    field = load_wind_region(12, 30)
    cold = dcq.fit(field, 0.3, **DISSECTION_OPTIONS)
    assert (
        count_sweeps(dcq.fit(field, 0.3, init=cold.precision, **DISSECTION_OPTIONS)) == 1 < count_sweeps(cold)
    )
    result = dcq.fit(field, 0.3, init=dcq.fit(field, 0.2).precision, **DISSECTION_OPTIONS)
    assert compute_suboptimality(result, field) <= result.gap < 1e-3


def test_indefinite_warm_start_falls_back_to_a_cold_start(monkeypatch):
    field = load_wind_region(12, 30)
    cold = dcq.fit(field, 0.3, **DISSECTION_OPTIONS)
    make_warm_start = CandidatePairs.make_warm_start

    def make_indefinite_start(candidates, precision):
        start = make_warm_start(candidates, precision)
        return start._replace(diagonal=start.diagonal / 2)

    monkeypatch.setattr(CandidatePairs, "make_warm_start", make_indefinite_start)
    result = dcq.fit(field, 0.3, init=cold.precision, **DISSECTION_OPTIONS)
    assert result.converged
    assert count_sweeps(result) > 1
    assert result.objective == pytest.approx(cold.objective, abs=result.gap + cold.gap)


def test_fit_handles_isolated_variables_and_forbidden_pairs(rng):
    coordinates = np.r_[np.arange(150.0), 1000 + 10 * np.arange(50)]
    stations = xr.DataArray(datasets.smooth_field(60, 200), {"x": ("site", coordinates)}, ("time", "site"))
    weights = np.triu(np.where(rng.random((200, 200)) < 0.3, np.inf, 0.2), 1)
    options = {"refine": "divided", "screen": False, "tol": 1e-10}
    for distance in (4, 0.5):
        result = dcq.fit(stations, weights + weights.T, max_distance=distance, **options)
        assert_optimal_on_pairs(
            result, stations, np.abs(coordinates[:, None] - coordinates) <= distance, weights + weights.T
        )


@pytest.mark.slow
def test_fit_on_a_cluster_resumes_from_its_last_sweep(client, tmp_path):
    field = load_wind_region(24, 60)
    options = {"client": client, "store": tmp_path / "s", **DISSECTION_OPTIONS}
    objectives = []

    def raise_interrupt(event):
        objectives.append(event.objective)
        if event.stage == "refine" and event.iteration == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.fit(field, 0.3, progress=raise_interrupt, **options)
    with get_task_stream(client) as stream:
        resumed = dcq.fit(field, 0.3, **options)
    reference = dcq.fit(field, 0.3, max_distance=600, refine="single", tol=1e-9)
    assert resumed.objective - reference.objective <= resumed.gap <= 1e-6 * resumed.n_modelled
    first_sweep = next(event for event in resumed.history if event.stage == "refine" and event.iteration)
    assert first_sweep.objective < objectives[-2]
    assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "factor-domain"}) == 2


@pytest.mark.slow
def test_worker_loss_does_not_change_the_result():
    field = load_wind_region(12, 30)
    with open_local_cluster(3, threads_per_worker=1) as (cluster, client):

        def close_worker(event):
            if event.stage == "refine" and event.iteration == 2:
                cluster.sync(cluster.workers[1].close)

        result = dcq.fit(field, 0.3, client=client, progress=close_worker, **DISSECTION_OPTIONS)
        assert len(client.nthreads()) == 2
    assert result.converged
    assert result.objective == pytest.approx(dcq.fit(field, 0.3, **DISSECTION_OPTIONS).objective, abs=1e-9)
