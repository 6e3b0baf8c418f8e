"""Threading for the kernels: a small pool per task, cooperative cancellation, and single-threaded BLAS."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

MIN_SLICE_LENGTH = 4096  # For entries that take nanoseconds each.

Item = TypeVar("Item")
Value = TypeVar("Value")

_cancellation_check: ContextVar[Callable[[], object]] = ContextVar("cancellation", default=lambda: None)


@contextmanager
def set_cancellation_check(check: Callable[[], object]) -> Iterator[None]:
    """Within the context, make `check_cancelled` call `check` in this thread. `check` raises to cancel."""
    token = _cancellation_check.set(check)
    try:
        yield
    finally:
        _cancellation_check.reset(token)


def check_cancelled() -> None:
    """Raise if this thread's task was cancelled or has timed out. Long loops call it periodically."""
    _cancellation_check.get()()


class ThreadPool:
    """A pool of `size` threads: the calling thread, and `size - 1` background threads that start lazily."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor: ThreadPoolExecutor | None = None

    def _start(self, function: Callable[[], Any], count: int) -> list[Future[Any]]:
        """Start `function` on up to `count` background threads, and return the futures."""
        count = min(count, self.size - 1)
        if count > 0 and self._executor is None:
            self._executor = ThreadPoolExecutor(self.size - 1, "dcq", _limit_thread_local_blas)
        return [self._executor.submit(function) for _ in range(count)] if self._executor else []

    @staticmethod
    def _join(futures: list[Future[Any]]) -> None:
        """Wait for the `futures` that have started. The work is done, so the others are cancelled."""
        for future in futures:
            if not future.cancel():
                future.result()

    def run_queue(self, function: Callable[..., Any], item_count: int, *arguments: Any) -> None:
        """Process the work items `range(item_count)` by calling `function(*arguments, queue)` on each thread.

        `function` runs a kernel that takes items with `claim_item(queue)`, so items need not hold the GIL.
        """
        if item_count:
            process_items = partial(function, *arguments, np.array([0, item_count], np.int64))
            futures = self._start(process_items, item_count - 1)
            process_items()
            self._join(futures)

    def split_range(self, stop: int) -> list[slice]:
        """Split `range(stop)` into one slice for each thread, or fewer if they would be short."""
        return make_slices(stop, max(-(-stop // self.size), MIN_SLICE_LENGTH))

    def map(self, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        """Return `[function(item) for item in items]`. Each idle thread takes the next item."""
        values: list[Any] = [None] * len(items)
        pending_indices = iter(range(len(items)))

        def process_items() -> None:
            for index in pending_indices:
                values[index] = function(items[index])
                check_cancelled()

        futures = self._start(process_items, len(items) - 1)
        try:
            process_items()
        finally:
            # Exhaust the iterator, so that no thread starts an item after an error.
            deque(pending_indices, 0)
        self._join(futures)
        return values

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor:
            self._executor.shutdown()


SERIAL = ThreadPool(1)


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Return a controller for all BLAS libraries of NumPy and SciPy."""
    import scipy.linalg  # noqa: F401  SciPy bundles a separate BLAS, which is detected only once it is loaded.

    return ThreadpoolController().select(user_api="blas")


@cache
def _get_thread_local_blas() -> ThreadpoolController:
    """Return a controller for the BLAS libraries whose thread limit is thread-local: MKL and OpenMP builds.

    The other libraries have one limit for the process.
    """
    paths = [
        library["filepath"]
        for library in _get_blas_controller().info()
        if library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp"
    ]
    return _get_blas_controller().select(filepath=paths)


def _limit_thread_local_blas() -> Any:
    """Set the thread-local BLAS limits to 1. Return a context manager that restores them on exit."""
    libraries = _get_thread_local_blas()
    return libraries.limit(limits=1) if len(libraries) else nullcontext()


class _ProcessBlasLimit:
    """A reference-counted context that limits BLAS to one thread while any task is inside it.

    Only the thread that set the limit can restore it, and the first task to enter is seldom the last to
    exit. So a dedicated thread sets and restores the limit.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0

    @staticmethod
    def _limit_until_released(controller: ThreadpoolController, barrier: threading.Barrier) -> None:
        with controller.limit(limits=1):
            barrier.wait()  # Signal to the first `__enter__` that the limit is set.
            barrier.wait()  # Wait for the last `__exit__`.

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._barrier = threading.Barrier(2)
                self._thread = threading.Thread(
                    target=self._limit_until_released,
                    args=(_get_blas_controller(), self._barrier),
                    daemon=True,
                )
                self._thread.start()
                self._barrier.wait()
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._barrier.wait()
                self._thread.join()


_process_blas_limit = _ProcessBlasLimit()
_solve_lock = threading.RLock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the context, so that it does not oversubscribe a `ThreadPool`."""
    with _process_blas_limit, _limit_thread_local_blas():
        yield


@contextmanager
def acquire_solve_lock() -> Iterator[None]:
    """Hold a process-wide lock, so that two large solves, even of different jobs, do not compete for memory.

    The lock is reentrant, and the wait for it can be cancelled.
    """
    lock = _solve_lock
    while not lock.acquire(timeout=0.2):
        check_cancelled()
    try:
        yield
    finally:
        lock.release()


def _reset_locks_after_fork() -> None:
    """Replace the locks in a forked child, which inherits them without the threads that hold them."""
    global _solve_lock
    _solve_lock = threading.RLock()
    _process_blas_limit.reset()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_reset_locks_after_fork)


def make_slices(stop: int, width: int, start: int = 0) -> list[slice]:
    """Return consecutive slices of at most `width` elements that cover `range(start, stop)`."""
    return [slice(offset, min(offset + width, stop)) for offset in range(start, stop, width)]
