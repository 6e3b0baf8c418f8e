"""A job's view of a cluster's workers: waiting for them, asking for more, and reporting their changes."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import dask

from dcq_dask.core.errors import JobError
from dcq_dask.core.events import Stage
from dcq_dask.core.validation import make_positive_check
from dcq_dask.execution.executor import Clock
from dcq_dask.execution.reservations import ClusterStatus, Reservation
from dcq_dask.execution.versions import require_same_version
from dcq_dask.execution.worker import POLL_SECONDS

DEFAULT_WORKER_TIMEOUT_SECONDS = 300.0


def _get_worker_timeout() -> float:
    """Return how long to wait for an adaptive cluster's next worker: Dask's setting `dcq.worker-timeout`."""
    timeout = dask.config.get("dcq.worker-timeout", DEFAULT_WORKER_TIMEOUT_SECONDS)
    return float(make_positive_check(0.0)("dcq.worker-timeout", timeout))


def _get_names(workers: dict[str, Any]) -> dict[int, str]:
    return {info["join_number"]: str(info["name"]) for info in workers.values()}


class WorkerPool:
    """The workers that one job can use. `report(stage, detail)` publishes a progress event."""

    def __init__(self, client: Any, job_id: str, clock: Clock, report: Callable[[Stage, str], None]) -> None:
        self._client = client
        self._clock = clock
        self._report = report
        self._reservation = Reservation(client, job_id)
        self._status: ClusterStatus | None = None
        self._last_refresh_time = -math.inf
        self._max_worker_count = math.inf  # What the cluster had when it last failed to grow.
        self.abort_error: BaseException | None = None  # Another thread sets this to end any wait.

    def refresh_status(self) -> ClusterStatus:
        """Query the scheduler. Report workers that have left or joined, and check the new ones' version."""
        status = self._reservation.get_status()
        names = _get_names(status.workers)
        previous_names = _get_names(self._status.workers) if self._status else {}
        if names.keys() - previous_names.keys():
            require_same_version(self._client)
        if self._status:
            for number in sorted(previous_names.keys() - names.keys()):
                self._report("worker_lost", f"Worker {previous_names[number]} has left")
            for number in sorted(names.keys() - previous_names.keys()):
                self._report("worker_added", f"Worker {names[number]} has joined")
        self._status = status
        self._last_refresh_time = time.monotonic()
        return status

    def _poll_status(self, reason: str) -> Iterator[ClusterStatus]:
        """Yield the status every `POLL_SECONDS`. Report `reason` if the caller needs more than the first."""
        yield self.refresh_status()
        self._report("wait", reason)
        while True:
            if self.abort_error:
                raise self.abort_error
            time.sleep(POLL_SECONDS)
            yield self.refresh_status()

    def get_workers(self) -> dict[str, Any]:
        """Return the workers by address, cached for `POLL_SECONDS`. Wait until there is at least one."""
        if (
            self._status
            and self._status.workers
            and time.monotonic() < self._last_refresh_time + POLL_SECONDS
        ):
            return self._status.workers
        statuses = self._poll_status("Waiting for a worker")
        probe = None
        while not (workers := next(statuses).workers):
            # Some adaptive clusters do not poll the scheduler, and start a worker only for a pending task.
            probe = probe or self._client.submit(int, pure=False)
            if self._clock.is_expired():
                raise JobError("time_limit was reached while the cluster had no worker.")
        return workers

    def request_workers(self, count: int) -> bool:
        """Ask for `count` workers until the job ends, wait for them, and return whether they have arrived.

        The wait ends if the cluster is not adaptive, or if it has not grown for `dcq.worker-timeout` seconds.
        """
        if count > self._max_worker_count:
            return False
        demand = self._reservation.demand
        previous_count = demand.worker_count
        demand.worker_count = max(count, previous_count)
        max_count = -1
        deadline = math.inf
        for status in self._poll_status(f"Waiting for {count} workers"):
            if len(status.workers) >= count:
                return True
            if len(status.workers) > max_count:
                max_count = len(status.workers)
                deadline = time.monotonic() + _get_worker_timeout()
            if not status.may_be_adaptive or time.monotonic() > deadline or self._clock.is_expired():
                break
        self._max_worker_count = max_count
        demand.worker_count = max(previous_count, max_count)
        return False

    @contextmanager
    def reserve_memory(self, worker_count: int, fraction: float) -> Iterator[None]:
        """Keep `worker_count` workers, and wait until earlier jobs leave `fraction` of their memory free."""
        demand = self._reservation.demand
        demand.worker_count = max(worker_count, demand.worker_count)
        demand.memory_fraction = fraction
        try:
            for status in self._poll_status("Waiting for another job to release memory"):
                if status.has_memory:
                    break
                self._clock.check_deadline()
            yield
        finally:
            demand.memory_fraction = 0.0
            with suppress(CancelledError):  # The job's next request reports a lost scheduler.
                self._reservation.get_status()

    def close(self) -> None:
        self._reservation.close()
