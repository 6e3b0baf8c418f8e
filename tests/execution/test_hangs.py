"""Execution after a fork, in nested tasks, on resizing clusters, and under time and memory limits."""

import gc
import multiprocessing
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import joblib
import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed import Client, LocalCluster, get_client
from sklearn.model_selection import GridSearchCV
from threadpoolctl import ThreadpoolController

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core import resources, threads
from dcq_dask.covariance.moments import compute_moments
from dcq_dask.execution.cluster import can_workers_access
from dcq_dask.execution.executor import Clock
from dcq_dask.execution.factory import open_executor
from tests import oracle
from workflows.processes import wait_until


@contextmanager
def open_local_cluster(n_workers, **options):
    """Yield an in-process cluster on the loopback interface, and a client of it."""
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp://"}
    with (
        LocalCluster(
            n_workers=n_workers, worker_dashboard_address="127.0.0.1:0", **loopback | options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield cluster, client


def count_fitted_edges(seed):
    return dcq.fit(datasets.chain(50, 1600, seed=seed), 0.6).n_edges


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="fork is unavailable.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fit_works_in_a_forked_child():
    expected = count_fitted_edges(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_fitted_edges, [0]).get(60) == expected


@pytest.mark.slow
def test_fits_inside_dask_tasks_do_not_deadlock(samples):
    with open_local_cluster(1, threads_per_worker=2) as (_, client):
        with joblib.parallel_config("dask", client=client):
            search = GridSearchCV(dcq.GraphicalLasso(), {"alpha": [0.1, 0.3, 9]}, cv=2, n_jobs=-1)
            assert ThreadPoolExecutor(1).submit(search.fit, samples).result(60).best_index_ == 0
        futures = client.map(
            lambda alpha: dcq.fit(samples, alpha, client=get_client()).converged, [0.2, 0.3, 0.4]
        )
        assert all(future.result(60) for future in futures)


def test_fit_waits_for_an_empty_cluster_and_plans_for_added_workers(samples, tmp_path):
    with open_local_cluster(0, threads_per_worker=1) as (cluster, client), ThreadPoolExecutor(1) as pool:
        assert not can_workers_access(client, [__file__])
        with pytest.raises(dcq.JobError, match="no worker"):
            dcq.fit(samples, 0.3, client=client, time_limit=0.1)
        pending_submission = pool.submit(dcq.submit, samples, 0.3, client=client, store=tmp_path / "queued")
        cluster.scale(1)
        assert pending_submission.result(60).result(60).converged

        def scale_up(event):
            if event.stage == "prepare":
                cluster.scale(3)
                client.wait_for_workers(3)
                time.sleep(0.3)

        dcq.fit(samples, 0.3, client=client, progress=scale_up, store=tmp_path / "grown")
        assert '"slots": 3' in (tmp_path / "grown" / "zarr.json").read_text()


def test_late_worker_without_store_access_is_detected(samples, tmp_path, monkeypatch):
    monkeypatch.setattr("dcq_dask.core.location.Location.read", lambda *_: b"{}")
    with open_local_cluster(0) as (cluster, client), ThreadPoolExecutor(1) as pool:
        pending_submission = pool.submit(dcq.submit, samples, 0.3, client=client, store=tmp_path / "s")
        cluster.scale(1)
        with pytest.raises(dcq.InputError, match="cannot reach"):
            pending_submission.result(60)


def test_repeated_fits_create_no_new_event_topics(client, samples):
    dcq.fit(samples, 0.3, client=client)
    topics = client.get_events().keys()
    dcq.fit(samples, 0.4, client=client)
    assert client.get_events().keys() == topics
    wait_until(lambda: not client.who_has())


def test_dask_sizeof_counts_the_arrays_of_a_task_result():
    assert sizeof([compute_moments(np.ones((1000, 1000)))]) > 8e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"levels": 1}, {"refine": "divided"}, {"alpha": None}, {"adaptive": True}]
)
@pytest.mark.filterwarnings("ignore:.*time_limit was reached")
def test_timeout_at_any_point_returns_a_consistent_result(monkeypatch, options):
    """The clock jumps far past the time limit after a chosen number of deadline checks."""
    samples = datasets.smooth_field(60, 300)
    covariance = oracle.compute_covariance(samples)
    options = {"alpha": 0.4, "n_threads": 1, "time_limit": 1e6} | options
    deadline_checks = []
    check_deadline = Clock.check_deadline

    def record_deadline_check(clock):
        deadline_checks.append(0)
        return check_deadline(clock)

    monkeypatch.setattr(Clock, "get_elapsed_seconds", lambda _: 1e9 * (len(deadline_checks) > expiry_count))
    monkeypatch.setattr(Clock, "check_deadline", record_deadline_check)
    expiry_count = np.inf
    assert dcq.fit(samples, **options).converged
    for expiry_count in np.linspace(6, len(deadline_checks) - 5, 7):
        deadline_checks.clear()
        with pytest.warns(dcq.ConvergenceWarning):
            result = dcq.fit(samples, **options)
        theta = result.precision.toarray() * np.outer(result.scales, result.scales)
        assert result.status == "time_limit"
        assert len(deadline_checks) < expiry_count + 30
        if not result.edge_weights:
            weights = oracle.make_weights(result.alpha, 300)
            assert result.objective == pytest.approx(oracle.compute_objective(theta, covariance, weights))


@pytest.mark.slow
def test_dense_solution_is_rejected_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr("dcq_dask.core.resources.get_memory_limit", lambda: 0.76e9)
    noise = np.random.default_rng(0).standard_normal((3000, 1200))
    with pytest.raises(dcq.TooLargeError, match="fewer edges"):
        dcq.dry_run(noise, 0.005).require_memory()
    with pytest.raises(dcq.TooLargeError, match=r"A solution with [\d,]+ edges"):
        dcq.fit(covariance=np.corrcoef(noise.T), alpha=0.005)


def test_permanently_paused_worker_raises_too_large_error(samples, monkeypatch):
    """The test process already uses more memory than the in-process worker's limit."""
    monkeypatch.setattr("dcq_dask.execution.cluster.PAUSE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("dcq_dask.core.resources.BASELINE_BYTES", 0)
    with open_local_cluster(1, memory_limit="50MB") as (_, client):
        wait_until(lambda: "paused" in str(client.scheduler_info()))
        with pytest.raises(dcq.TooLargeError, match="paused a worker"):
            dcq.fit(samples, 0.3, client=client)


def test_dense_outputs_above_the_memory_limit_are_rejected(monkeypatch):
    result = dcq.fit(datasets.chain(20, 6000), 0.99)
    monkeypatch.setattr("dcq_dask.core.resources.get_memory_limit", lambda: 0.81e9)
    for compute_dense_output in (result.covariance, lambda: result.sample(10_000)):
        with pytest.raises(dcq.TooLargeError, match=r"fewer columns|smaller n"):
            compute_dense_output()
    assert result.covariance([0, 1]).shape == (6000, 2)


def test_stalled_divided_refinement_falls_back_to_a_single_task(monkeypatch):
    monkeypatch.setattr("dcq_dask.solvers.domain_decomposition.solver.MAX_STALLED_ROUNDS", -1)
    samples = datasets.smooth_field(40, 60)
    result = dcq.fit(samples, 0.3, refine="divided")
    oracle.assert_optimal(result, oracle.compute_covariance(samples), oracle.make_weights(0.3, 60))


def test_nested_cgroup_memory_limit_is_detected(tmp_path):
    (tmp_path / "slurm" / "job" / "step").mkdir(parents=True)
    (tmp_path / "slurm" / "job" / "memory.max").write_text("123456\n")
    (tmp_path / "slurm" / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/slurm/job/step\n")
    assert list(resources._iter_cgroup_limits(tmp_path / "cgroup", tmp_path)) == [123456]


def test_thread_local_blas_is_limited_in_every_thread(monkeypatch):
    limited_thread_names = set()

    class RecordingController(ThreadpoolController):
        def limit(self, limits):
            limited_thread_names.add(threads.threading.current_thread().name.partition("_")[0])
            return super().limit(limits=limits)

    monkeypatch.setattr(threads, "_get_thread_local_blas", RecordingController)
    dcq.fit(datasets.smooth_field(50, 1600), 0.5, n_threads=2)
    assert limited_thread_names >= {threads.threading.current_thread().name, "task", "dcq"}


LIVE_ARRAYS = weakref.WeakValueDictionary()


def raise_with_reference_cycle():
    """Raise from a frame that references its own exception, as a wait for a lost worker does."""
    shard = np.zeros(10)
    LIVE_ARRAYS["shard"] = shard
    error = OSError(f"No answer for {len(shard)} columns.")
    raise error


def test_failed_task_frees_its_arrays_without_garbage_collection(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with open_local_cluster(1) as (_, client), open_executor(client) as executor:
        with pytest.raises(OSError, match="No answer"):
            executor.run_task("fail", raise_with_reference_cycle)
        assert not LIVE_ARRAYS
