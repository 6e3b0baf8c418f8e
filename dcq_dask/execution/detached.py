"""Launching a driver that outlives its caller, as a task on a cluster or as a separate process."""

import copy
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import distributed

from dcq_dask.execution.cluster import submit_with_data, translate_cluster_errors
from dcq_dask.execution.worker import is_closing

# Runs a job, given a `distributed.Client` or False. It must record its errors, as no caller receives them.
Driver = Callable[[Any], None]


def _run_driver_on_worker(driver: Driver) -> None:
    """Run `driver` with a new client. If the worker is shutting down, have the task rescheduled."""
    worker = distributed.get_worker()
    # Workers rarely have a client certificate, so the client uses the worker's.
    security: Any = copy.copy(worker.security)
    security.tls_client_cert = security.tls_worker_cert
    security.tls_client_key = security.tls_worker_key
    with distributed.Client(worker.scheduler.address, security=security, set_as_default=False) as client:
        driver(client)
    if is_closing(worker):
        raise distributed.Reschedule


def _count_task_references(dask_scheduler: Any, key: str) -> int:
    """Return the number of clients that hold a reference to the task `key`. This runs on the scheduler."""
    if key not in dask_scheduler.tasks:
        return 0
    return len(dask_scheduler.tasks[key].who_wants or ())


def _launch_process(driver: Driver) -> None:
    """Run this module in a new session, and send it the pickled `driver` on standard input."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    assert process.stdin
    with process.stdin as pipe:
        cloudpickle.dump(driver, pipe)


def launch_driver(driver: Driver, client: Any, job_id: str) -> None:
    """Start `driver` on the cluster of `client`, or in a new local process if `client` is False.

    If the driver's worker is lost, the scheduler reruns the driver on another worker.
    """
    if not client:
        _launch_process(driver)
        return
    with translate_cluster_errors(client):
        run_driver = partial(_run_driver_on_worker, driver)
        future = submit_with_data(client, run_driver, f"drive-fit-{job_id}", priority=100)
        # The scheduler drops a fire-and-forget request that arrives before the task, or after the client has
        # disconnected. So repeat it until the scheduler counts it as a second reference.
        while not future.done():
            reference_count = client.run_on_scheduler(_count_task_references, key=future.key)
            if reference_count >= 2:
                break
            if reference_count:
                distributed.fire_and_forget(future)
            time.sleep(0.02)


if __name__ == "__main__":
    pickle.load(sys.stdin.buffer)(False)
