"""Fits on clusters that scale adaptively, restart workers at the same address, or run two jobs at once."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Client

import dcq_dask as dcq
from dcq_dask.execution.factory import open_executor
from tests.execution.test_hangs import open_local_cluster
from workflows.processes import DASK, Processes, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("elastic")]
SAMPLES = dcq.datasets.chain(200, 11_000)
ALPHA = 0.3
# With this limit, W fits on three workers but not on two.
ELASTIC_OPTIONS = {"processes": True, "threads_per_worker": 1, "memory_limit": "850MB"}
SMALL_SAMPLES = dcq.datasets.smooth_field(200, 400)


def make_killing_listener(client, events):
    """Return a listener that records `events`, and kills one worker after the second sweep."""

    def record_and_kill(event):
        is_first_match = not any(earlier.stage == "refine" and earlier.iteration == 2 for earlier in events)
        events.append(event)
        if event.stage == "refine" and event.iteration == 2 and is_first_match:
            os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)

    return record_and_kill


@pytest.mark.parametrize("kills_worker", [False, True])
def test_adaptive_cluster_grows_to_the_plan_and_then_shrinks(kills_worker):
    with open_local_cluster(0, **ELASTIC_OPTIONS) as (cluster, client):
        cluster.adapt(minimum=0, maximum=8, interval="200ms")
        events = []
        listener = make_killing_listener(client, events) if kills_worker else events.append
        result = dcq.fit(SAMPLES, ALPHA, refine="spread", client=client, progress=listener)
        assert result.converged
        assert "Waiting for 3 workers" in map(str, events)
        assert any(event.stage == "worker_lost" for event in events) == kills_worker
        wait_until(lambda: not client.nthreads())


def test_request_above_the_adaptive_maximum_ends_at_the_timeout():
    with open_local_cluster(0, threads_per_worker=1) as (cluster, client):
        cluster.adapt(minimum=0, maximum=2, interval="100ms")
        with dask.config.set({"dcq.worker-timeout": 2}), open_executor(client) as executor:
            assert not executor.request_workers(3)
            assert executor.request_workers(2)
            time.sleep(1)  # The idle workers would be closed after three intervals.
            assert len(client.nthreads()) == 2
        wait_until(lambda: not client.nthreads())


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_worker_that_restarts_at_the_same_address_is_a_lost_worker(tmp_path):
    with Processes(tmp_path) as processes:
        processes.start_scheduler()
        ports = [find_free_port() for _ in range(3)]
        workers = [processes.start_worker((*DASK, "worker", "--worker-port", port)) for port in ports]
        with Client(processes.address, set_as_default=False) as client:
            client.wait_for_workers(3)
            addresses = client.nthreads().keys()
            events = []

            def restart_worker(event):
                events.append(event)
                if (event.stage, event.iteration) == ("refine", 2):
                    workers[0].kill()
                    wait_until(lambda: len(client.nthreads()) == 2)
                    processes.start_worker((*DASK, "worker", "--worker-port", ports[0]))
                    client.wait_for_workers(3)

            result = dcq.fit(SMALL_SAMPLES, 0.4, refine="spread", client=client, progress=restart_worker)
            assert client.nthreads().keys() == addresses
    assert result.converged
    assert result.objective == pytest.approx(dcq.fit(SMALL_SAMPLES, 0.4).objective, abs=result.target)
    assert [event.stage for event in events if "worker" in event.stage] == ["worker_lost", "worker_added"]


def test_jobs_take_turns_only_if_both_do_not_fit():
    with open_local_cluster(1, memory_limit="4GB") as (_, client), ThreadPoolExecutor(1) as pool:
        has_waited = threading.Event()

        def reserve_memory(array_bytes):
            with open_executor(client) as executor:
                executor.listeners.append(lambda event: has_waited.set())
                with executor.reserve_memory(1, array_bytes):
                    return True

        with open_executor(client) as executor:
            with executor.reserve_memory(1, 2e9):
                assert pool.submit(reserve_memory, 5e8).result(10)
                assert not has_waited.is_set()
                pending = pool.submit(reserve_memory, 2e9)
                assert has_waited.wait(10)
                assert not pending.done()
            assert pending.result(10)


def test_spread_fit_waits_for_the_memory_of_another_job(client):
    events = []
    with ThreadPoolExecutor(1) as pool:
        with open_executor(client) as executor, executor.reserve_memory(2, 1.34e9):
            pending = pool.submit(
                dcq.fit, SMALL_SAMPLES, 0.4, refine="spread", client=client, progress=events.append
            )
            wait_until(lambda: "Waiting for another job to release memory" in map(str, events))
            assert not any(event.block for event in events)
        assert pending.result(120).converged


def test_job_that_waits_for_a_worker_can_be_cancelled(samples, tmp_path):
    with open_local_cluster(0) as (_, client), ThreadPoolExecutor(1) as pool:
        events = []
        pending = pool.submit(
            dcq.fit, samples, 0.3, client=client, store=tmp_path / "run", progress=events.append
        )
        wait_until(lambda: events)
        assert str(events[0]) == "Waiting for a worker"
        assert dcq.cancel(tmp_path / "run")
        with pytest.raises(dcq.JobError, match="cancelled"):
            pending.result(20)
