"""Executors that run tasks in the current process, serially or on threads."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from dcq_dask.core.arrays import get_if_imported
from dcq_dask.core.errors import JobError
from dcq_dask.core.resources import Capacity
from dcq_dask.core.threads import acquire_solve_lock, limit_blas_threads, set_cancellation_check
from dcq_dask.execution.executor import ActorGroup, Clock, Executor, Handle, TaskContext


def get_current_worker() -> Any:
    """Return the Dask worker that runs the calling task, or None outside a task."""
    if get_worker := get_if_imported("distributed", "get_worker"):
        with suppress(ValueError):
            return get_worker()
    return None


def execute_task(context: TaskContext, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function(*inputs)` with single-threaded BLAS and with the cancellation check of `context`."""
    with limit_blas_threads(), set_cancellation_check(context.should_stop):
        return function(*inputs)


def start_local_call(actor: Any, method_name: str, *arguments: Any) -> Callable[[], Any]:
    """Implement `Peer` for an actor in this process. The method runs when the returned function is called."""
    return partial(getattr(actor, method_name), *arguments)


class _LocalActors(ActorGroup):
    """An `ActorGroup` of ordinary objects in this process."""

    def __init__(self, executor: Executor, actors: Sequence[Any]) -> None:
        self._executor = executor
        self._actors = list(actors)

    def create_task(
        self, name: str, actor_index: int, function: Callable[..., Any], *inputs: Handle
    ) -> Handle:
        peers = [partial(start_local_call, actor) for actor in self._actors]
        return self._executor.create_task(name, partial(function, self._actors[actor_index], peers), *inputs)

    def close(self) -> None:
        self._actors.clear()


class SerialExecutor(Executor):
    """Runs each task as soon as it is created, which spares small problems a scheduler's overhead.

    Its handles are the values themselves, and it serves as the `TaskContext` of its tasks.
    """

    is_remote = False

    def __init__(self, n_threads: int | None, clock: Clock) -> None:
        from dask.system import CPU_COUNT

        # Inside a user's Dask task, the job is entitled to one thread, under the worker's memory limit.
        worker = get_current_worker()
        memory_limit = worker and worker.memory_manager.memory_limit
        default_threads = 1 if worker else CPU_COUNT
        self.local_capacity = Capacity(memory_limit or None, n_threads or default_threads)
        self.clock = clock
        self.listeners = []
        self._abort_error: BaseException | None = None
        self._task_counter = itertools.count()

    @property
    def context(self) -> TaskContext:
        return self

    @property
    def capacity(self) -> Capacity:
        return self.local_capacity

    def should_stop(self) -> bool:
        if self._abort_error:
            raise self._abort_error
        return self.clock.check_deadline()

    def can_access_files(self, files: Sequence[str]) -> bool:
        return True

    def broadcast(self, value: Any) -> Handle:
        return value

    def create_task(
        self, name: str, function: Callable[..., Any], *inputs: Handle, spread: bool = False
    ) -> Handle:
        return function(*inputs)

    def create_actors(
        self, name: str, factories: Sequence[Callable[..., Any]], *inputs: Handle
    ) -> ActorGroup:
        tasks = (self.create_task(name, factory, *inputs) for factory in factories)
        return _LocalActors(self, self.fetch(*tasks))

    def persist(self, *handles: Handle) -> list[Handle]:
        return list(handles)

    def fetch(self, *handles: Handle, on_result: Callable[[Any], None] | None = None) -> tuple[Any, ...]:
        if on_result:
            for value in handles:
                on_result(value)
        return handles

    def abort(self, error: BaseException) -> None:
        self._abort_error = error

    def close(self) -> None:
        self.abort(JobError("The fit has ended, so its executor is closed."))


class InTaskExecutor(SerialExecutor):
    """A serial executor for fits that run inside a task, with that task's clock and cancellation check."""

    def __init__(self, parent_context: TaskContext, n_threads: int) -> None:
        super().__init__(n_threads, parent_context.clock)
        self._parent_context = parent_context
        self.local_capacity = Capacity(parent_context.local_capacity.worker_memory_limit, n_threads)

    def should_stop(self) -> bool:
        return self._parent_context.should_stop() or self.clock.check_deadline()


@contextmanager
def open_in_task_executor(context: TaskContext, is_large: bool) -> Iterator[InTaskExecutor]:
    """Yield an executor for fits inside the task of `context`.

    With `is_large`, it holds the process's solve lock and uses all of the worker's threads and memory.
    Otherwise it uses one thread.
    """
    with acquire_solve_lock() if is_large else nullcontext():
        yield InTaskExecutor(context, context.local_capacity.threads_per_worker if is_large else 1)


def _report_result(on_result: Callable[[Any], None], value: Any) -> Any:
    """Call `on_result(value)` and return `value` unchanged."""
    on_result(value)
    return value


class ConstantTask:
    """A callable that returns `value`, which it hides from Dask's traversal, hashing and printing."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value


def make_delayed(key: tuple[str, int], function: Callable[..., Any], *inputs: Handle) -> Handle:
    """Return a `Delayed` for `function(*inputs)` whose Dask key is `key`, a (name, number) pair."""
    from dask import delayed

    return delayed(function, name=key[0], traverse=False)(*inputs, dask_key_name=key)


class ThreadedExecutor(SerialExecutor):
    """Runs tasks with Dask's threaded scheduler, on a private pool: Dask's global pool is not fork-safe."""

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.capacity.slot_count, "task")

    def close(self) -> None:
        super().close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def broadcast(self, value: Any) -> Handle:
        return self.create_task("input", ConstantTask(value))

    def create_task(
        self, name: str, function: Callable[..., Any], *inputs: Handle, spread: bool = False
    ) -> Handle:
        key = name, next(self._task_counter)
        return make_delayed(key, partial(execute_task, self, function), *inputs)

    def persist(self, *handles: Handle) -> list[Handle]:
        return [self.broadcast(value) for value in self.fetch(*handles)]

    def fetch(self, *handles: Handle, on_result: Callable[[Any], None] | None = None) -> tuple[Any, ...]:
        from dask import compute

        if on_result:
            report_result = partial(_report_result, on_result)
            handles = tuple(self.create_task("pass", report_result, handle) for handle in handles)
        return tuple(compute(*handles, scheduler="threads", pool=self._pool))
