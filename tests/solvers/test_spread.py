"""Distributed block descent (`refine="spread"`)."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core.resources import Network
from dcq_dask.execution.factory import choose_client
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.pipeline import stages
from dcq_dask.solvers.distributed_descent import solver
from dcq_dask.solvers.multicolor import gather
from tests import oracle
from tests.execution.test_hangs import open_local_cluster
from tests.solvers.test_divided import assert_matches_dense_reference
from workflows.processes import wait_until
from workflows.scaling.in_process import simulate_workers


@pytest.fixture
def shards(monkeypatch):
    """Split W into up to three in-process shards, and return the list that records them."""
    instances = []

    class RecordingShard(solver.Shard):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            instances.append(self)

    monkeypatch.setattr(solver, "Shard", RecordingShard)
    with simulate_workers(3):
        yield instances


def get_duals(shards):
    return sorted((shard.sweeper.dual for shard in shards), key=lambda dual: dual.first_panel)


def assemble_dual(shards):
    duals = get_duals(shards)
    size = duals[0].size
    return np.hstack([panel for dual in duals for panel in dual.panels])[:size, :size]


@pytest.mark.parametrize(
    ("make_samples", "size", "alpha", "tol"),
    [
        (datasets.smooth_field, 1000, 0.4, 1e-6),
        pytest.param(datasets.smooth_field, 643, 0.4, 1e-11, marks=pytest.mark.slow),
        (datasets.scale_free, 777, 0.2, 1e-9),
        (datasets.factor_model, 900, 0.3, 1e-6),
        pytest.param(datasets.smooth_field, 130, 0.3, 1e-6, marks=pytest.mark.slow),
        pytest.param(datasets.smooth_field, 9, 0.3, 1e-6, marks=pytest.mark.slow),
    ],
)
def test_spread_fit_matches_dense_reference_on_each_graph_type(shards, make_samples, size, alpha, tol):
    samples = make_samples(200, size)
    result = dcq.fit(samples, alpha, refine="spread", tol=tol, screen=False, n_clusters=2)
    assert_matches_dense_reference(result, samples, alpha, tol)
    assert len(shards) == min(3, -(-size // 32))
    assert np.array_equal(assemble_dual(shards), assemble_dual(shards).T)
    assert result.history[-2].proven
    assert [event.iteration for event in result.history if event.stage == "refine"].count(0) == 1


@pytest.mark.parametrize("storage", ["quantized", "recomputed"])
def test_small_gather_batches_and_compact_storage_reach_optimum(shards, monkeypatch, storage):
    monkeypatch.setattr(gather, "MAX_BATCH_ENTRIES", 20_000)
    monkeypatch.setattr(solver.DistributedDescentStrategy, "choose_storage", lambda *_: storage)
    samples = datasets.factor_model(60, 1100)
    result = dcq.fit(samples, 0.55, refine="spread", screen=False)
    assert_matches_dense_reference(result, samples, 0.55, 1e-6)
    assert np.array_equal(assemble_dual(shards), assemble_dual(shards).T)


@pytest.mark.parametrize("storage", ["dense", "recomputed"])
def test_spread_fit_with_a_weight_matrix_matches_oracle(shards, monkeypatch, storage):
    monkeypatch.setattr(solver.DistributedDescentStrategy, "choose_storage", lambda *_: storage)
    samples = datasets.smooth_field(40, 400)
    rng = np.random.default_rng(0)
    weights = np.triu(np.where(rng.random((400, 400)) < 0.2, np.inf, rng.uniform(0.2, 0.4, (400, 400))), 1)
    result = dcq.fit(samples, weights + weights.T, refine="spread", tol=1e-10)
    assert len(shards) == 3
    oracle.assert_tightly_optimal(result, oracle.compute_covariance(samples), weights + weights.T)


@pytest.mark.parametrize("size", [160, 700, 1500, 20_000])
@pytest.mark.parametrize("shard_count", [1, 2, 5])
def test_each_pair_of_panels_is_assigned_to_exactly_one_shard(size, shard_count):
    panel_count = -(-size // 32)
    is_assigned = np.zeros((panel_count, panel_count), int)
    for rank in range(shard_count):
        matrix = PanelMatrix(np.empty(0), size, SimpleNamespace(rank=rank, size=shard_count))
        for pair in matrix.get_assigned_pairs():
            assert matrix.boundaries[rank] <= pair.columns.start < matrix.boundaries[rank + 1]
            is_assigned[np.ix_(pair.rows, pair.columns)] += 1
            if not pair.is_diagonal:
                is_assigned[np.ix_(pair.columns, pair.rows)] += 1
    assert (is_assigned == 1).all()


@pytest.mark.parametrize(
    ("network", "options", "is_spread"),
    [
        (Network(0.002, 1e9), {}, True),
        (Network(0.002, 1e7), {}, False),
        (Network(0.1, 1e9), {}, False),
        (Network(0.002, 1e9), {"solver": "quic"}, False),
    ],
)
def test_auto_spreads_only_on_a_fast_network(monkeypatch, network, options, is_spread):
    monkeypatch.setattr(stages, "measure_network", lambda _: network)
    with simulate_workers(4):
        plan = dcq.dry_run(datasets.chain(60, 9000), 0.6, screen=False, levels=0, n_threads=1, **options)
    assert ("spread over the workers" in str(plan)) == is_spread


def test_plan_on_a_cluster_has_measured_network(client):
    network = dcq.dry_run(datasets.chain(60, 4100), 0.6, client=client).capacity.network
    assert network.latency > 0
    assert network.bandwidth > 0
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.actors)).values()))


@pytest.mark.slow
def test_concurrent_spread_fits_do_not_deadlock(client):
    samples = datasets.smooth_field(100, 1100)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(
            lambda alpha: dcq.fit(samples, alpha, refine="spread", client=client), [0.3, 0.4, 0.5]
        )
    assert all(result.converged for result in results)


@pytest.mark.parametrize("corrupted_matrix", ["precision", "dual"])
def test_certificate_rejects_a_corrupted_matrix(shards, monkeypatch, corrupted_matrix):
    certify_target = solver.DistributedDescentSolver.certify_target
    gaps = []

    def certify_after_corruption(self, precision, target_gap):
        solution = certify_target(self, precision, target_gap)
        if solution.certificate.gap <= target_gap:
            precision = precision.copy()
            first_dual, _, last_dual = get_duals(shards)
            if corrupted_matrix == "dual":
                first_dual.panels[0, last_dual.padded_columns[5], 7] += 0.1
                last_dual.panels[0, 7, 5] += 0.1
            else:
                precision[300, 300] *= 1.1
            gaps.append(certify_target(self, precision, target_gap).certificate.gap)
        return solution

    monkeypatch.setattr(solver.DistributedDescentSolver, "certify_target", certify_after_corruption)
    dcq.fit(datasets.smooth_field(100, 600), 0.4, refine="spread")
    assert gaps == [np.inf]


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_iter": 8, "tol": 1e-13}, {"time_limit": 0}])
def test_iteration_and_time_limits_return_a_definite_matrix_and_a_valid_gap(shards, limit):
    samples = datasets.smooth_field(60, 600)
    with pytest.warns(dcq.ConvergenceWarning, match=next(iter(limit))):
        result = dcq.fit(samples, 0.3, refine="spread", **limit)
    assert np.linalg.eigvalsh(result.precision.toarray())[0] > 0
    assert result.objective - dcq.fit(samples, 0.3, tol=1e-12).objective <= result.gap
    assert (result.gap < np.inf) == ("tol" in limit)


@pytest.mark.slow
def test_each_sweep_on_a_cluster_is_reported_and_checkpointed(client, tmp_path):
    samples = datasets.smooth_field(100, 2100)
    path = tmp_path / "s"
    saved_iterations = {}

    def record_checkpoint(event):
        if event.stage == "refine" and event.iteration:
            checkpoint = path / "job" / "checkpoint-0.npz"
            saved_iterations[event.iteration] = np.load(checkpoint)["iteration"] if checkpoint.exists() else 0

    with get_task_stream(client) as stream:
        dcq.fit(samples, 0.4, refine="spread", client=client, store=path, progress=record_checkpoint)
    assert_matches_dense_reference(dcq.open_result(path), samples, 0.4, 1e-6)
    assert len(saved_iterations) > 2
    assert all(saved == iteration - 1 for iteration, saved in saved_iterations.items())
    assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "sweep-shard"}) == 2
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.actors)).values()))


def test_fit_converges_after_a_worker_is_lost():
    samples = datasets.smooth_field(100, 900)
    with open_local_cluster(3, threads_per_worker=1) as (cluster, client):

        def close_worker(event):
            if event.stage == "refine" and event.iteration == 3:
                cluster.sync(cluster.workers[1].close)

        result = dcq.fit(samples, 0.4, refine="spread", client=client, progress=close_worker)
        assert len(client.nthreads()) == 2
        assert choose_client(None) is False
    assert_matches_dense_reference(result, samples, 0.4, 1e-6)
