"""The scheduler's record of the workers and the memory that running jobs need.

Dask has no public way to ask an adaptive cluster for workers, so the plugin wraps the scheduler's handler
`adaptive_target`, which such a cluster polls.
"""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from distributed import SchedulerPlugin

from dcq_dask.execution.versions import require_same_version

FIRST_POLL_TIMEOUT_SECONDS = 5.0  # An adaptive cluster polls the scheduler every second by default.
POLL_TIMEOUT_SECONDS = 120.0  # It does not poll while it starts workers.


@dataclass
class Demand:
    """What one job asks of the cluster."""

    client_id: str
    worker_count: int = 1
    memory_fraction: float = 0.0  # Of each worker's usable memory.


class ClusterStatus(NamedTuple):
    """The scheduler's reply to a job's `Demand`."""

    workers: dict[str, Any]  # By address. `join_number` differs between two workers at the same address.
    has_memory: bool  # Whether the job's `memory_fraction` is granted.
    may_be_adaptive: bool  # False once no cluster manager has polled within the timeout.


class ReservationPlugin(SchedulerPlugin):
    """Raises the adaptive target to the jobs' demands, keeps their workers, and grants memory in order."""

    name = "dcq-reservations"
    idempotent = True

    def start(self, scheduler: Any) -> None:  # type: ignore[override]  # Dask also accepts a plain method.
        self._scheduler = scheduler
        self._demands: dict[str, Demand] = {}  # By job ID.
        self._memory_queue: dict[str, float] = {}  # The memory fractions by job ID, oldest request first.
        self._counter = itertools.count()
        self._join_numbers = {address: next(self._counter) for address in scheduler.workers}
        self._poll_deadline = time.monotonic() + FIRST_POLL_TIMEOUT_SECONDS
        self._get_dask_target: Callable[..., int] = scheduler.handlers["adaptive_target"]
        scheduler.handlers.update(
            adaptive_target=self._get_adaptive_target, dcq_reserve=self._reserve, dcq_release=self._release
        )

    def _get_demanded_worker_count(self) -> int:
        return max((demand.worker_count for demand in self._demands.values()), default=0)

    def _get_adaptive_target(self, target_duration: float | None = None) -> int:
        self._poll_deadline = time.monotonic() + POLL_TIMEOUT_SECONDS
        return max(self._get_dask_target(target_duration=target_duration), self._get_demanded_worker_count())

    def _reserve(self, job_id: str, demand: dict[str, Any]) -> list[Any]:
        """Record a job's demand, and return the fields of a `ClusterStatus`."""
        self._demands[job_id] = Demand(**demand)
        if fraction := self._demands[job_id].memory_fraction:
            self._memory_queue[job_id] = fraction
        else:
            self._memory_queue.pop(job_id, None)
        earlier_ids = itertools.takewhile(job_id.__ne__, self._memory_queue)
        earlier_fraction = math.fsum(self._memory_queue[earlier_id] for earlier_id in earlier_ids)
        workers = {
            address: worker.identity() | {"join_number": self._join_numbers.get(address)}
            for address, worker in self._scheduler.workers.items()
            if address in self._join_numbers
        }
        has_memory = not earlier_fraction or earlier_fraction + fraction <= 1
        return [workers, has_memory, time.monotonic() < self._poll_deadline]

    def _release(self, job_id: str) -> None:
        self._demands.pop(job_id, None)
        self._memory_queue.pop(job_id, None)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._join_numbers[worker] = next(self._counter)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._join_numbers.pop(worker, None)

    def remove_client(self, scheduler: Any, client: str) -> None:
        for job_id, demand in list(self._demands.items()):
            if demand.client_id == client:
                self._release(job_id)

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """Return the workers that may be closed: those without actors, beyond the demanded number."""
        if not self._demands:
            return workers
        ranked = sorted(scheduler.workers.values(), key=lambda worker: (not worker.actors, -worker.nbytes))
        surplus = ranked[self._get_demanded_worker_count() :]
        return [worker for worker in workers if worker in surplus and not worker.actors]


class Reservation:
    """One job's side of the plugin. Changes to `demand` take effect at the next `get_status`."""

    def __init__(self, client: Any, job_id: str) -> None:
        self._client = client
        self._job_id = job_id
        self.demand = Demand(client.id)
        try:
            client.register_plugin(ReservationPlugin())
        except ImportError:
            require_same_version(client)
            raise

    def get_status(self) -> ClusterStatus:
        """Send `demand`, and return the reply. Raise `CancelledError` if the scheduler is lost."""
        client = self._client
        if client.status == "running":
            with suppress(OSError):
                reply = client.sync(
                    client.scheduler.dcq_reserve, job_id=self._job_id, demand=vars(self.demand)
                )
                return ClusterStatus(*reply)
        raise CancelledError

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError, RuntimeError):  # The scheduler may have failed.
                self._client.sync(self._client.scheduler.dcq_release, job_id=self._job_id)
