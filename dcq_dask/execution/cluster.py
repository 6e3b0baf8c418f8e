"""The driver's side of execution on a `distributed` cluster. The `worker` module has the task's side."""

import itertools
import math
import os
import pickle
import queue
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import dask
from dask.utils import key_split
from distributed import KilledWorker
from distributed.comm import CommClosedError

from dcq_dask.core.errors import JobError, TooLargeError, WorkerLostError
from dcq_dask.core.events import ACTIVITY_INTERVAL_SECONDS, Message
from dcq_dask.core.resources import Capacity
from dcq_dask.execution.actors import ClusterActors
from dcq_dask.execution.executor import ActorGroup, Clock, Executor, Handle
from dcq_dask.execution.local import ConstantTask, make_delayed
from dcq_dask.execution.worker import (
    EVENT_TOPIC,
    WorkerContext,
    pop_large_message,
    run_on_worker,
)
from dcq_dask.execution.worker_pool import WorkerPool

EventHandler = Callable[[dict[str, Any]], None]

PAUSE_TIMEOUT_SECONDS = 10  # Dask frees what it can of a paused worker's memory well within this time.
RESUME_HINT = "If the fit has a store, completed work is saved there, and rerunning the fit resumes from it."


@contextmanager
def translate_cluster_errors(client: Any) -> Iterator[None]:
    """Convert killed workers, a lost scheduler and cancelled tasks to `JobError`. Other errors propagate."""
    try:
        yield
    except KilledWorker as error:
        raise JobError(
            f"{error.allowed_failures + 1} workers died while running {error.task}, most likely because "
            f"they ran out of memory: see their logs. {RESUME_HINT}"
        ) from None
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise JobError(f"The scheduler was lost, or it cancelled the job's tasks. {RESUME_HINT}") from None


def submit_with_data(client: Any, function: Callable[[], Any], key: str, **options: Any) -> Any:
    """Submit a `function` that embeds its data, without Dask's warning about large graphs.

    Unlike scattered data, the scheduler can recompute the result if its worker is lost.
    """
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        return client.submit(function, key=key, **options)


def _get_file_signatures(files: Sequence[str]) -> list[Any]:
    """Return [size, modification time] for each file, or False if it does not exist."""
    return [os.path.exists(file) and [os.path.getsize(file), int(os.path.getmtime(file))] for file in files]


def can_workers_access(client: Any, files: Sequence[str]) -> bool:
    """Return whether every worker finds `files` with the same sizes and modification times as the client."""
    if not files:
        return True
    with translate_cluster_errors(client):
        replies = client.run(_get_file_signatures, files, on_error="return")
    return bool(replies) and all(reply == _get_file_signatures(files) for reply in replies.values())


@contextmanager
def _release_on_worker_loss(futures: list[Any]) -> Iterator[None]:
    """Release `futures` on `WorkerLostError`.

    Tasks that wait for a lost actor would otherwise occupy their threads until the connection times out.
    """
    try:
        yield
    except WorkerLostError:
        for future in futures:
            future.release()
        raise


def _make_paused_worker_error(worker: dict[str, Any]) -> TooLargeError:
    used_gb = worker["metrics"]["memory"] / 1e9
    limit_gb = worker["memory_limit"] / 1e9
    return TooLargeError(
        f"Dask has paused a worker that uses {used_gb:.2f} GB of its {limit_gb:.2f} GB memory limit, and no "
        "task can run. Provide more memory, or restart the workers if other jobs have filled them. "
        f"{RESUME_HINT}"
    )


class _Subscription:
    """One job's subscription to `EVENT_TOPIC`.

    A client allows one handler per topic, so its jobs share a handler that dispatches by job ID.
    """

    _lock = threading.Lock()
    _handlers_by_client: ClassVar[WeakKeyDictionary[Any, dict[str, EventHandler]]] = WeakKeyDictionary()

    def __init__(self, client: Any, job_id: str, handler: EventHandler) -> None:
        self._client = client
        self._job_id = job_id
        with self._lock:
            handlers = self._handlers_by_client.setdefault(client, {})
            if not handlers:
                client.subscribe_topic(EVENT_TOPIC, partial(self._dispatch_event, handlers))
            handlers[job_id] = handler

    @staticmethod
    def _dispatch_event(handlers: dict[str, EventHandler], log_entry: tuple[float, dict[str, Any]]) -> None:
        _, event = log_entry
        if handler := handlers.get(event["job"]):
            handler(event)

    def close(self) -> None:
        with self._lock, suppress(OSError, RuntimeError):  # The scheduler may have failed.
            handlers = self._handlers_by_client[self._client]
            del handlers[self._job_id]
            if not handlers and self._client.status == "running":
                self._client.unsubscribe_topic(EVENT_TOPIC)


class ClusterExecutor(Executor):
    """Runs tasks on the cluster of a `distributed.Client`.

    Dask reports events and finished futures on other threads. Those only enqueue callbacks, which `fetch`
    runs, so listeners always run on the driver's thread.
    """

    is_remote = True

    def __init__(self, client: Any, n_threads: int | None, clock: Clock) -> None:
        self.listeners = []
        self._client = client
        self._job_id = uuid.uuid4().hex
        self._context = WorkerContext(self._job_id, n_threads, clock)
        self._callbacks: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._futures: WeakSet[Any] = WeakSet()
        self._actor_groups: list[ClusterActors] = []
        self._task_counter = itertools.count()
        self._round_robin_counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._last_activity_time = time.monotonic()
        with translate_cluster_errors(client):
            self._pool = WorkerPool(client, self._job_id, clock, self.report_progress)
            self._subscription = _Subscription(client, self._job_id, self._enqueue_event)

    def wait_for_workers(self) -> dict[str, Any]:
        """Wait until the cluster has a worker, and return the scheduler's information by worker address."""
        with translate_cluster_errors(self._client):
            return self._pool.get_workers()

    def request_workers(self, count: int) -> bool:
        with translate_cluster_errors(self._client):
            return self._pool.request_workers(count)

    @contextmanager
    def reserve_memory(self, worker_count: int, array_bytes: float) -> Iterator[None]:
        fraction = array_bytes / max(self.capacity.compute_free_bytes(0), 1)
        with translate_cluster_errors(self._client), self._pool.reserve_memory(worker_count, fraction):
            yield

    @property
    def context(self) -> WorkerContext:
        return self._context

    @property
    def capacity(self) -> Capacity:
        workers = self.wait_for_workers().values()
        memory, threads = min((info["memory_limit"] or math.inf, info["nthreads"]) for info in workers)
        return Capacity(memory, threads, len(workers))

    def _choose_worker(self, name: str) -> str:
        """Return the address for the next task called `name`, round-robin over all worker threads."""
        slots_by_worker = [[address] * info["nthreads"] for address, info in self.wait_for_workers().items()]
        slots = [address for row in itertools.zip_longest(*slots_by_worker) for address in row if address]
        return slots[next(self._round_robin_counters[name]) % len(slots)]

    def _enqueue_event(self, event: dict[str, Any]) -> None:
        self._callbacks.put(partial(self._forward_event, event))

    def _forward_event(self, event: dict[str, Any]) -> None:
        """Publish the message in a task's `event`. A large message is first fetched from its worker."""
        if "pickled" in event:
            self.publish(pickle.loads(event["pickled"]))
            return
        replies = self._client.run(
            pop_large_message, self._job_id, event["thread"], workers=[event["worker"]], on_error="ignore"
        )
        for message in filter(None, replies.values()):
            self.publish(message)

    def can_access_files(self, files: Sequence[str]) -> bool:
        return can_workers_access(self._client, files)

    def broadcast(self, value: Any) -> Handle:
        if value is None or isinstance(value, float):
            return value
        with translate_cluster_errors(self._client):
            future = submit_with_data(self._client, ConstantTask(value), f"send-data-{uuid.uuid4().hex}")
        self._futures.add(future)
        return future

    def create_task(
        self, name: str, function: Callable[..., Any], *inputs: Handle, spread: bool = False
    ) -> Handle:
        # By default, the scheduler queues short tasks on the one worker that holds their input.
        placement = {"workers": [self._choose_worker(name)], "allow_other_workers": True} if spread else {}
        with dask.annotate(**placement):
            return self._make_delayed(name, function, *inputs)

    def _create_pinned_task(
        self, address: str, name: str, function: Callable[..., Any], *inputs: Handle
    ) -> Handle:
        """Create a task that only the worker at `address` may run."""
        with dask.annotate(workers=[address]):
            return self._make_delayed(name, function, *inputs)

    def _make_delayed(self, name: str, function: Callable[..., Any], *inputs: Handle) -> Handle:
        key = f"{name}-{self._job_id}", next(self._task_counter)
        return make_delayed(key, partial(run_on_worker, self.context, function), *inputs)

    def create_actors(
        self, name: str, factories: Sequence[Callable[..., Any]], *inputs: Handle
    ) -> ActorGroup:
        workers = dict(itertools.islice(self.wait_for_workers().items(), len(factories)))
        if len(workers) < len(factories):
            raise WorkerLostError(
                f"The cluster has shrunk to {len(workers)} workers, but {len(factories)} are required."
            )
        with translate_cluster_errors(self._client):
            actors = ClusterActors(self._client, workers, self._create_pinned_task)
            self._actor_groups.append(actors)
        try:
            self.fetch(*actors.wrappers)
            initialization_tasks = (
                actors.create_initialization_task(name, index, factory, *inputs)
                for index, factory in enumerate(factories)
            )
            self.fetch(*initialization_tasks)
        except WorkerLostError:
            actors.close()
            raise
        return actors

    def persist(self, *handles: Handle) -> list[Handle]:
        with translate_cluster_errors(self._client):
            futures = self._client.compute(list(handles), optimize_graph=False)
        self._futures.update(futures)
        return list(futures)

    def fetch(self, *handles: Handle, on_result: Callable[[Any], None] | None = None) -> tuple[Any, ...]:
        futures = self.persist(*handles)
        pending_keys = {future.key for future in futures}
        completed: list[Any] = []  # Futures that are done, but not yet gathered.
        values = {}
        for future in futures:
            future.add_done_callback(lambda done: self._callbacks.put(partial(completed.append, done)))
        with translate_cluster_errors(self._client), _release_on_worker_loss(futures):
            while pending_keys:
                self._wait_for_callback()()
                pending_keys -= {future.key for future in completed}
                if completed:
                    self._report_tasks(futures, len(pending_keys))
                has_failed = any(future.status != "finished" for future in completed)
                if has_failed:
                    self._check_actor_workers()
                if on_result or not pending_keys or has_failed:
                    for future, value in zip(completed, self._client.gather(completed), strict=True):
                        values[future.key] = value
                        if on_result:
                            on_result(value)
                    completed.clear()
        return tuple(values[future.key] for future in futures)

    def _check_actor_workers(self) -> dict[str, Any]:
        """Raise `WorkerLostError` if an actor's worker has left. Return fresh information on all workers."""
        workers = self._pool.refresh_status().workers
        if any(actors.has_lost_worker(workers) for actors in self._actor_groups):
            raise WorkerLostError(f"A worker has left the cluster. {RESUME_HINT}")
        return workers

    def _report_tasks(self, futures: list[Any], pending_count: int) -> None:
        """Publish how many of `futures` are done, if there has been no event for a while."""
        if time.monotonic() > self._last_activity_time + ACTIVITY_INTERVAL_SECONDS:
            name = key_split(futures[0].key)
            self.report_progress(
                "activity", f"Task {len(futures) - pending_count:,} of {len(futures):,}: {name}"
            )

    def publish(self, message: Message, is_large: bool = False) -> None:
        self._last_activity_time = time.monotonic()
        super().publish(message, is_large)

    def _wait_for_callback(self) -> Callable[[], Any]:
        """Return the next queued callback, checking the cluster's health once a second while waiting.

        Normally tasks enforce the time limit. While none can run, this method does, and it raises
        `TooLargeError` if a worker stays paused on an idle cluster for `PAUSE_TIMEOUT_SECONDS`.
        """
        last_unblocked_time = time.monotonic()
        while True:
            with suppress(queue.Empty):
                return self._callbacks.get(timeout=1)
            workers = self._check_actor_workers()
            is_idle = not any(info["metrics"]["task_counts"].get("executing") for info in workers.values())
            paused_workers = [info for info in workers.values() if info["status"] == "paused"]
            is_blocked = is_idle and bool(paused_workers)
            if not workers or is_blocked:
                self.context.clock.check_deadline()
            if not is_blocked:
                last_unblocked_time = time.monotonic()
            elif time.monotonic() > last_unblocked_time + PAUSE_TIMEOUT_SECONDS:
                raise _make_paused_worker_error(paused_workers[0])

    def abort(self, error: BaseException) -> None:
        def raise_error() -> None:
            raise error

        self._pool.abort_error = error
        self._callbacks.put(raise_error)

    def close(self) -> None:
        self._subscription.close()
        for future in list(self._futures):  # A traceback could otherwise keep them alive.
            future.release()
        for actors in self._actor_groups:
            actors.close()
        self._pool.close()
