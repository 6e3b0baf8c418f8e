"""Choosing and opening the executor for a job, and helpers that map functions over an executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

from dcq_dask.core.arrays import get_if_imported, is_instance
from dcq_dask.core.errors import InputError
from dcq_dask.core.threads import limit_blas_threads, make_slices, set_cancellation_check
from dcq_dask.execution.executor import Clock, Executor
from dcq_dask.execution.local import SerialExecutor, ThreadedExecutor, get_current_worker

TASKS_PER_SLOT = 4
MAX_BATCH_SIZE = 64


def choose_client(client: Any) -> Any:
    """Resolve the `client` keyword to a `distributed.Client`, or to False for local execution.

    None selects Dask's default client, if there is one. Inside a task it selects local execution, because
    the default client there belongs to the worker and not to the user.
    """
    default_client = get_if_imported("distributed", "default_client")
    if client is None and default_client and not get_current_worker():
        with suppress(ValueError):
            return default_client()
    if client not in (None, False) and not is_instance(client, "distributed", "Client"):
        raise InputError(f"client must be a distributed.Client, None or False, not {client!r}.")
    return client or False


@contextmanager
def open_executor(
    client: Any,
    n_threads: int | None = None,
    clock: Clock | None = None,
    is_small: bool = False,
    is_tiny: bool = False,
    attach: Callable[[Executor], None] = lambda _: None,
) -> Iterator[Executor]:
    """Yield a cluster executor if `client` resolves to a client, and a local executor otherwise.

    Locally, `is_small` selects serial execution, for jobs in which the threaded scheduler's overhead would
    dominate. `is_tiny` also skips the limit on BLAS threads, as BLAS starts none for such small matrices.
    `attach` receives the executor before it waits for a worker, so that it can add listeners.
    """
    clock = clock or Clock(None)
    client = choose_client(client)
    with ExitStack() as stack:
        if client:
            from distributed import worker_client

            from dcq_dask.execution.cluster import ClusterExecutor

            if get_current_worker():  # A task that waits for other tasks must release its thread to them.
                stack.enter_context(worker_client())
            cluster_executor = stack.enter_context(closing(ClusterExecutor(client, n_threads, clock)))
            attach(cluster_executor)
            cluster_executor.wait_for_workers()
            yield cluster_executor
        else:
            executor_class = SerialExecutor if is_small else ThreadedExecutor
            executor = stack.enter_context(closing(executor_class(n_threads, clock)))
            attach(executor)
            blas_limit = nullcontext() if is_tiny else limit_blas_threads()
            with blas_limit, set_cancellation_check(executor.should_stop):
                yield executor


def run_functions(
    client: Any, name: str, functions: Sequence[Callable[..., Any]], *shared: Any
) -> tuple[Any, ...]:
    """Return `function(*shared)` for each of `functions`, run as tasks. `shared` is broadcast once."""
    with open_executor(client) as executor:
        inputs = list(map(executor.broadcast, shared))
        tasks = (executor.create_task(name, function, *inputs, spread=True) for function in functions)
        return executor.fetch(*tasks)


def _run_batch(function: Callable[..., Any], items: list[Any], *shared: Any) -> list[Any]:
    return [function(item, *shared) for item in items]


def map_in_batches(
    executor: Executor,
    name: str,
    function: Callable[..., Any],
    items: list[Any],
    *shared: Any,
    on_progress: Callable[[int], Any] = lambda _: None,
    max_batch_size: int = MAX_BATCH_SIZE,
) -> list[Any]:
    """Return `function(item, *shared)` for each of `items`, in order, with a batch of items per task.

    `on_progress` is called with the number of finished items as each batch ends.
    """
    target_task_count = TASKS_PER_SLOT * executor.capacity.slot_count
    batch_size = min(-(-len(items) // target_task_count), max_batch_size) or 1
    run_batch = partial(_run_batch, function)
    inputs = list(map(executor.broadcast, shared))
    tasks = (
        executor.create_task(name, run_batch, executor.broadcast(items[batch]), *inputs, spread=True)
        for batch in make_slices(len(items), batch_size)
    )
    finished_count = 0

    def report_batch(results: list[Any]) -> None:
        nonlocal finished_count
        finished_count += len(results)
        on_progress(finished_count)

    batch_results = executor.fetch(*tasks, on_result=report_batch)
    return list(chain.from_iterable(batch_results))
