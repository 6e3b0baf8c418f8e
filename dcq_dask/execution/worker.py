"""The task's side of execution on a `distributed` cluster. The `cluster` module has the driver's side."""

import math
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import distributed
from distributed.core import Status

import dcq_dask
from dcq_dask.core.events import Message
from dcq_dask.core.resources import Capacity
from dcq_dask.execution.executor import Clock
from dcq_dask.execution.local import execute_task
from dcq_dask.execution.versions import make_version_error

POLL_SECONDS = 0.2
# All jobs share one topic in Dask's event log, because the scheduler never deletes a topic.
EVENT_TOPIC = "dcq-tasks"

# The latest large message of each running task, by (job ID, thread ID), until the driver fetches it.
_large_messages: dict[tuple[str, int], Any] = {}
_thread_state = threading.local()


def is_closing(worker: Any) -> bool:
    return worker.status in (Status.closing, Status.closed)


@dataclass(frozen=True)
class WorkerContext:
    """The `TaskContext` of a task on a cluster. The driver creates it and sends it with every task."""

    job_id: str
    n_threads: int | None
    clock: Clock
    version: str = field(default_factory=lambda: dcq_dask.__version__)  # The driver's version.

    def publish(self, message: Message, is_large: bool = False) -> None:
        """Send `message` to the driver through Dask's event log.

        The scheduler retains logged events, so a large message stays on the worker, and the event only tells
        the driver where to fetch it.
        """
        event: dict[str, Any] = {"job": self.job_id}
        if is_large:
            _large_messages[self.job_id, threading.get_ident()] = message
            event["thread"] = threading.get_ident()
        else:
            event["pickled"] = pickle.dumps(message)
        distributed.get_worker().log_event(EVENT_TOPIC, event)

    def should_stop(self) -> bool:
        """Return True once the time limit is reached. Raise `Reschedule` if the task has been cancelled.

        Dask cannot interrupt a running task, so the task polls its state, at most every `POLL_SECONDS`.
        """
        if time.monotonic() > getattr(_thread_state, "last_poll_time", 0) + POLL_SECONDS:
            _thread_state.last_poll_time = time.monotonic()
            worker = distributed.get_worker()
            task = worker.state.tasks.get(worker.get_current_task())
            if task is None or task.state == "cancelled" or is_closing(worker):
                # Returning a partial solve would be wrong if the task were requested again.
                raise distributed.Reschedule
        return self.clock.check_deadline()

    @property
    def local_capacity(self) -> Capacity:
        worker = distributed.get_worker()
        memory_limit = worker.memory_manager.memory_limit or math.inf
        return Capacity(memory_limit, self.n_threads or worker.state.nthreads)


def pop_large_message(job_id: str, thread_id: int) -> Any:
    """Remove and return the pending large message of a task on this worker, or None if there is none."""
    return _large_messages.pop((job_id, thread_id), None)


def run_on_worker(context: WorkerContext, function: Callable[..., Any], *inputs: Any) -> Any:
    """Run `function(*inputs)` as a task, after checking that this worker runs the driver's version."""
    if context.version != dcq_dask.__version__:  # This worker joined after the driver's last check.
        raise make_version_error(context.version, {distributed.get_worker().address: dcq_dask.__version__})
    try:
        return execute_task(context, function, *inputs)
    except BaseException as error:
        # The frames would keep the task's arrays alive until the next garbage collection, while the next
        # task allocates new ones.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        pop_large_message(context.job_id, threading.get_ident())
