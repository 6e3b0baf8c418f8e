"""The executor interface. The same task graph runs serially, on local threads or on a Dask cluster.

The driver is the thread that builds the task graph and collects its results.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from dcq_dask.core.errors import OutOfTimeError
from dcq_dask.core.events import Event, Message, Stage
from dcq_dask.core.resources import Capacity

# A reference to a task's result: the value itself, a `Delayed` or a `Future`, depending on the executor.
Handle: TypeAlias = Any
# A proxy for an actor. `peer(method_name, *arguments)` starts the call and returns a function that waits
# for its result.
Peer: TypeAlias = Callable[..., Callable[[], Any]]

MIN_GRACE_SECONDS = 4.0
GRACE_FRACTION = 0.25  # The grace period as a fraction of the time limit.


@dataclass
class Clock:
    """The elapsed time of a job, and its time limit."""

    limit: float | None  # In seconds. None means no limit.
    start_time: float = field(default_factory=time.time)  # Wall-clock time, so that it is valid on workers.

    def get_elapsed_seconds(self) -> float:
        return time.time() - self.start_time

    def is_expired(self) -> bool:
        return self.limit is not None and self.get_elapsed_seconds() >= self.limit

    def check_deadline(self) -> bool:
        """Return True once `limit` seconds have elapsed.

        Raise `OutOfTimeError` after a further max(4 s, `limit` / 4), the grace period in which a step can
        finish cleanly.
        """
        if self.limit is not None:
            grace_seconds = max(MIN_GRACE_SECONDS, GRACE_FRACTION * self.limit)
            if self.get_elapsed_seconds() > self.limit + grace_seconds:
                raise OutOfTimeError(
                    "time_limit was reached before there was a model to return. Increase time_limit."
                )
        return self.is_expired()

    @contextmanager
    def limit_remaining_time(self, fraction: float) -> Iterator[None]:
        """Reduce the remaining time to `fraction` of its current value, until the context exits."""
        original_limit = self.limit
        elapsed = self.get_elapsed_seconds()
        if original_limit is not None:
            self.limit = min(elapsed + fraction * (original_limit - elapsed), original_limit)
        try:
            yield
        finally:
            self.limit = original_limit


class TaskContext(Protocol):
    """The services available to a running task: its clock, its resources and messages to the driver."""

    @property
    def clock(self) -> Clock: ...

    @property
    def local_capacity(self) -> Capacity:
        """The memory limit and thread count of the process that runs the task."""

    def publish(self, message: Message, is_large: bool = False) -> None:
        """Send `message` to the executor's listeners.

        A message with `is_large` may be dropped if the same task publishes a newer large one.
        """

    def should_stop(self) -> bool:
        """Return True once the time limit is reached. Raise after the grace period, or on cancellation."""


class ActorGroup(Protocol):
    """Stateful objects, one per worker, that tasks mutate in place. Losing one raises `WorkerLostError`."""

    def get_worker_name(self, actor_index: int) -> str:
        """Return the name of the worker that holds actor `actor_index`."""
        return str(actor_index)

    def create_task(
        self, name: str, actor_index: int, function: Callable[..., Any], *inputs: Handle
    ) -> Handle:
        """Create a task that calls `function(actor, peers, *inputs)` on the worker of actor `actor_index`.

        `peers` has one `Peer` for each actor in the group, including that one.
        """

    def close(self) -> None:
        """Release the actors and their memory."""


class Executor(Protocol):
    """Creates and runs the tasks of one job. Task names appear in Dask's dashboard."""

    listeners: list[Callable[[Message], None]]  # Each is called with every published message.
    is_remote: bool  # Whether task inputs and results are sent over a network.

    @property
    def context(self) -> TaskContext: ...

    @property
    def capacity(self) -> Capacity:
        """The current workers' resources, which change when a cluster grows or shrinks."""

    def publish(self, message: Message, is_large: bool = False) -> None:
        """Send `message` from the driver to every listener."""
        for listener in self.listeners:
            listener(message)

    def report_progress(self, stage: Stage, detail: str = "", step_fraction: float = 0.0) -> None:
        """Publish the start of a stage or a notice, at the current time."""
        if self.listeners:
            seconds = self.context.clock.get_elapsed_seconds()
            self.publish(Event(stage, seconds=seconds, step_fraction=step_fraction, detail=detail))

    def report_step(
        self, noun: str, number: int, total: int, subject: str = "", *, is_bound: bool = False
    ) -> None:
        """Publish a notice such as "Fit 7 of 10: alpha 0.3". With `is_bound`, there may be fewer steps."""
        detail = f"{noun} {number:,} of {'at most ' if is_bound else ''}{total:,}"
        self.report_progress("step", f"{detail}: {subject}" if subject else detail, number / total)

    def request_workers(self, count: int) -> bool:
        """Ask an adaptive cluster for `count` workers until the job ends. Return whether it has that many."""
        return self.capacity.worker_count >= count

    def reserve_memory(self, worker_count: int, array_bytes: float) -> AbstractContextManager[None]:
        """Wait until other jobs leave `array_bytes` free on each worker, and hold that on `worker_count`."""
        return nullcontext()

    def can_access_files(self, files: Sequence[str]) -> bool:
        """Return whether tasks find the same files as the driver does at these local paths."""

    def broadcast(self, value: Any) -> Handle:
        """Send `value` once, and return a handle that any number of tasks can take as input."""

    def create_task(
        self, name: str, function: Callable[..., Any], *inputs: Handle, spread: bool = False
    ) -> Handle:
        """Create a task that calls `function` on the values of `inputs`.

        With `spread`, tasks of the same `name` are assigned to the workers round-robin.
        """

    def create_actors(
        self, name: str, factories: Sequence[Callable[..., Any]], *inputs: Handle
    ) -> ActorGroup:
        """Create one actor per factory, as `factory(*inputs)`. Each needs a separate worker."""

    def persist(self, *handles: Handle) -> list[Handle]:
        """Compute `handles`, and return handles to the results, which stay on the workers."""

    def fetch(self, *handles: Handle, on_result: Callable[[Any], None] | None = None) -> tuple[Any, ...]:
        """Compute `handles` and return their values. `on_result` receives each one as soon as it is ready."""

    def run_task(self, name: str, function: Callable[..., Any], *inputs: Handle) -> Any:
        """Create one task, wait for it and return its value."""
        return self.fetch(self.create_task(name, function, *inputs))[0]

    def abort(self, error: BaseException) -> None:
        """Make the driver raise `error`. Call this from another thread."""

    def close(self) -> None:
        """Cancel any tasks that are still running."""
