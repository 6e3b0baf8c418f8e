"""Domain decomposition (`refine="divided"`), and the choice of a refinement strategy."""

import re

import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core.resources import Capacity
from dcq_dask.solvers.distributed_descent.solver import DistributedDescentStrategy
from dcq_dask.solvers.domain_decomposition import domains, solver
from dcq_dask.solvers.domain_decomposition.cost_model import DecompositionStrategy
from dcq_dask.solvers.domain_decomposition.kkt_scan import find_far_violations
from dcq_dask.solvers.nested_dissection.cost_model import DissectionStrategy
from tests import oracle


def make_field_with_long_edges(p):
    """Return samples of a field with long edges that are weaker than each cell's 24 strongest edges."""
    samples = datasets.smooth_field(300, p)
    rng = np.random.default_rng(1)
    for _ in range(6):
        samples[:, rng.choice(p, 2, replace=False)] += 0.9 * rng.normal(size=(300, 1))
    return samples


def assert_matches_dense_reference(result, samples, alpha, tol):
    """Check the objective and the certified gap of `result` against a tightly solved single-task fit."""
    covariance = oracle.compute_covariance(samples)
    size = samples.shape[1]
    precision = result.precision.toarray() * np.outer(result.scales, result.scales)
    objective = oracle.compute_objective(precision, covariance, oracle.make_weights(alpha, size))
    reference = dcq.fit(samples, alpha, tol=1e-12, refine="single")
    assert oracle.compute_kkt_violation(reference, covariance, alpha) < 1e-4
    assert result.converged
    assert result.objective == pytest.approx(objective, abs=1e-8)
    assert objective - reference.objective - 1e-9 <= result.gap <= tol * size


@pytest.mark.slow
@pytest.mark.parametrize("tol", [1e-6, 1e-9])
@pytest.mark.parametrize(
    ("make_samples", "alpha"),
    [
        (datasets.chain, 0.4),
        (datasets.smooth_field, 0.4),
        (datasets.scale_free, 0.3),
        (datasets.factor_model, 0.3),
    ],
)
def test_divided_fit_matches_dense_reference_on_each_graph_type(make_samples, alpha, tol):
    samples = make_samples(200, 900)
    assert_matches_dense_reference(dcq.fit(samples, alpha, refine="divided", tol=tol), samples, alpha, tol)


@pytest.mark.parametrize("options", [{"levels": 0}, {"levels": 2}, {"init": np.eye(60)}, {"n_threads": 1}])
def test_small_weighted_problem_matches_oracle(options):
    samples = datasets.smooth_field(40, 60)
    rng = np.random.default_rng(0)
    weights = np.triu(np.where(rng.random((60, 60)) < 0.2, np.inf, rng.uniform(0.2, 0.4, (60, 60))), 1)
    result = dcq.fit(samples, weights + weights.T, refine="divided", **options)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), weights + weights.T)


@pytest.mark.slow
def test_long_edges_are_found_and_every_variable_leaves_the_separator(monkeypatch):
    partitions = []
    domain_sizes = []
    build_partition = solver.build_partition
    build_storage = domains.build_storage

    def record_partition(*arguments):
        partitions.append(build_partition(*arguments))
        return partitions[-1]

    def record_domain_size(problem, *arguments):
        domain_sizes.append(problem.size)
        return build_storage(problem, *arguments)

    monkeypatch.setattr(solver, "build_partition", record_partition)
    monkeypatch.setattr(domains, "build_storage", record_domain_size)
    samples = make_field_with_long_edges(3000)
    result = dcq.fit(samples, 0.25, refine="divided")
    assert_matches_dense_reference(result, samples, 0.25, 1e-6)
    edges = result.edges()
    row_distances = abs(edges.source // 77 - edges.target // 77)
    assert ((row_distances > 10) & (row_distances < 29) & (edges.partial_correlation > 0.01)).any()
    assert not np.all([partition.domain_labels == -1 for partition in partitions], axis=0).any()
    assert max(domain_sizes) < 1500


@pytest.mark.slow
def test_each_round_on_a_cluster_is_reported_and_checkpointed(client, tmp_path):
    samples = datasets.smooth_field(100, 2500)
    path = tmp_path / "s"
    saved_iterations = {}

    def record_checkpoint(event):
        if event.stage == "refine" and event.iteration:
            checkpoint = path / "job" / "checkpoint-0.npz"
            saved_iterations[event.iteration] = np.load(checkpoint)["iteration"] if checkpoint.exists() else 0

    with get_task_stream(client) as stream:
        result = dcq.fit(
            samples, 0.4, refine="divided", client=client, store=path, progress=record_checkpoint
        )
    assert_matches_dense_reference(dcq.open_result(path), samples, 0.4, 1e-6)
    assert len(saved_iterations) > 2
    assert all(saved == iteration - 1 for iteration, saved in saved_iterations.items())
    assert result.history[-2].proven
    assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "solve-domain"}) == 2


def test_plan_divides_a_component_that_fits_no_worker(client):
    samples = datasets.smooth_field(100, 17_500)
    plan = dcq.dry_run(samples, 0.5, client=client)
    assert "a divided refinement" in str(plan)
    plan.require_memory()
    assert "single task" in str(dcq.dry_run(samples[:, :5000], 0.5, client=client))


def test_graph_without_small_separators_is_rejected_before_any_solve(client):
    with get_task_stream(client) as stream, pytest.raises(dcq.TooLargeError, match=r"needs \d+\.\d GB"):
        dcq.fit(datasets.factor_model(30, 16_000), 0.5, client=client, refine="divided")
    assert not [task for task in stream.data if key_split(task["key"]).startswith("solve")]


@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"time_limit": 0}])
def test_iteration_and_time_limits_return_a_definite_matrix(limit):
    with pytest.warns(dcq.ConvergenceWarning, match=next(iter(limit))):
        result = dcq.fit(datasets.smooth_field(60, 600), 0.2, refine="divided", **limit)
    assert np.linalg.eigvalsh(result.precision.toarray())[0] > 0


def test_unconverged_fit_has_a_valid_finite_gap():
    samples = datasets.smooth_field(60, 600)
    with pytest.warns(dcq.ConvergenceWarning):
        result = dcq.fit(samples, 0.3, refine="divided", max_iter=5, tol=1e-13)
    assert result.objective - dcq.fit(samples, 0.3, tol=1e-12).objective <= result.gap < np.inf


def test_divided_refinement_rejects_the_quic_solver(samples):
    with pytest.raises(ValueError, match="refine='single'"):
        dcq.fit(samples, 0.3, refine="divided", solver="quic")


def test_constraint_scan_matches_a_dense_completion(monkeypatch):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return find_far_violations(*arguments)

    monkeypatch.setattr(domains, "find_far_violations", record_call)
    dcq.fit(make_field_with_long_edges(1200), 0.2, refine="divided", n_threads=1)
    problem, partition, _, extensions, separator_dual, slack_map = calls[0]
    full_extension = np.zeros((1200, len(separator_dual)))
    full_extension[partition.separator] = np.eye(len(separator_dual))
    is_stored = np.zeros((1200, 1200), bool)
    is_stored[np.ix_(partition.separator, partition.separator)] = True
    for domain, extension in enumerate(extensions):
        halo_indices = partition.local_indices[partition.halos[domain]]
        full_extension[np.ix_(partition.interiors[domain], halo_indices)] = extension
        is_stored[np.ix_(partition.get_variables(domain), partition.get_variables(domain))] = True
    covariance = problem.covariance.compute_tile(slice(None), slice(None))
    completion = full_extension @ separator_dual @ full_extension.T
    expected_excesses = np.where(is_stored, -1, np.abs(completion - covariance) - 0.2)
    max_excesses = np.full(1200, -1.0)
    for domain in range(len(extensions)):
        rows, columns, excesses = find_far_violations(
            problem, partition, domain, extensions, separator_dual, slack_map
        )
        np.maximum.at(max_excesses, np.concatenate([rows, columns]), np.tile(excesses, 2))
    assert (max_excesses > 0).sum() > 10
    np.testing.assert_allclose(max_excesses.clip(0), expected_excesses.max(axis=1).clip(0), atol=1e-5)


def test_late_memory_overflow_returns_the_last_iterate(monkeypatch):
    estimates = iter([0, 0, 1e15])
    monkeypatch.setattr(
        "dcq_dask.solvers.domain_decomposition.solver.estimate_round_bytes", lambda *_: next(estimates)
    )
    samples = datasets.smooth_field(60, 600)
    with pytest.warns(dcq.ConvergenceWarning, match="outgrew the memory"):
        result = dcq.fit(samples, 0.4, refine="divided")
    assert 0 < result.objective - dcq.fit(samples, 0.4).objective < 10


@pytest.fixture
def set_worker_capacity(monkeypatch):
    """Return a function that simulates `n_workers` workers, each with memory for `array_bytes` of arrays."""

    def set_capacity(array_bytes, n_workers):
        capacity = Capacity(Capacity(np.inf).compute_required_limit(array_bytes), 1, n_workers)
        monkeypatch.setattr("dcq_dask.execution.local.SerialExecutor.capacity", property(lambda _: capacity))

    return set_capacity


def get_strategy_types(plan):
    return [type(strategy) for strategy in plan.distributed_refinements.values()]


def test_auto_divides_local_graphs_and_spreads_others(set_worker_capacity):
    local_samples = datasets.smooth_field(300, 9000)
    long_range_samples = local_samples + 0.25 * np.roll(
        local_samples, 4500, axis=1
    )  # Too weak to be among the strongest edges.
    set_worker_capacity(400e6, 4)
    assert get_strategy_types(dcq.dry_run(local_samples, 0.5)) == [DecompositionStrategy]
    assert get_strategy_types(dcq.dry_run(long_range_samples, 0.5)) == [DistributedDescentStrategy]


def test_auto_selects_nested_dissection_only_for_a_short_max_distance():
    field = datasets.wind_anomalies()[:, 12:-12]
    assert get_strategy_types(dcq.dry_run(field, 0.265, max_distance=500)) == [DissectionStrategy]
    assert get_strategy_types(dcq.dry_run(field, 0.265, max_distance=1800)) == []
    assert get_strategy_types(dcq.dry_run(field[:, :20], 0.265, max_distance=500)) == []


def test_memory_error_suggests_a_sufficient_worker_count_and_max_distance(set_worker_capacity):
    field = datasets.wind_anomalies()[:, 1:-1]
    set_worker_capacity(400e6, 1)
    with pytest.raises(dcq.TooLargeError) as error:
        dcq.fit(field, 0.265)
    suggested_workers, distance = re.search(
        r"use (\d+) workers.*max_distance=(\d+)", str(error.value)
    ).groups()
    dcq.dry_run(field, 0.265, max_distance=float(distance)).require_memory()
    for workers in (int(suggested_workers) - 1, int(suggested_workers)):
        set_worker_capacity(400e6, workers)
        assert ("does not fit" in str(dcq.dry_run(field, 0.265, refine="spread"))) == (
            workers < int(suggested_workers)
        )


@pytest.mark.parametrize("single_task_fits", [True, False])
def test_auto_falls_back_when_domain_decomposition_is_slow(monkeypatch, single_task_fits):
    monkeypatch.setattr("dcq_dask.planning.strategy_selection.MIN_DECOMPOSITION_SIZE", 0)
    monkeypatch.setattr("dcq_dask.planning.strategy_selection.StrategySelector._is_local", lambda _: True)
    if not single_task_fits:
        monkeypatch.setattr("dcq_dask.planning.plan.Plan.with_single_task_refinement", lambda *_: None)
    calls = []
    solve_domain = domains.solve_domain

    def record_call(*arguments):
        calls.append(arguments)
        return solve_domain(*arguments)

    monkeypatch.setattr(domains, "solve_domain", record_call)
    samples = datasets.factor_model(100, 600)
    assert get_strategy_types(dcq.dry_run(samples, 0.3)) == [DecompositionStrategy]
    assert_matches_dense_reference(dcq.fit(samples, 0.3), samples, 0.3, 1e-6)
    assert len(calls) <= 8
