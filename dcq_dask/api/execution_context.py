"""Context managers for the resources of a running job: its store lock, its executor and its listeners."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from dcq_dask.core.arrays import is_lazy
from dcq_dask.core.events import Event, JobStarted, Listener
from dcq_dask.core.location import Location
from dcq_dask.core.options import ExecutionOptions
from dcq_dask.execution.executor import Clock, Executor
from dcq_dask.execution.factory import choose_client, open_executor
from dcq_dask.pipeline.checkpoints import SolveRecord
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.store.writer import Store, claim_store
from dcq_dask.viz.monitoring import filter_messages, open_listeners
from dcq_dask.viz.progress import LargestComponentFilter

MAX_TINY_VARIABLES = 64  # Up to this size BLAS starts no threads, so its thread count needs no limit.
MAX_SMALL_VARIABLES = 1500  # Up to this size, tasks are too short to be worth scheduling.


def lock_store(options: ExecutionOptions) -> AbstractContextManager[Store | None]:
    """Claim `options["store"]` for a new job, and return a context manager that yields it, or else None."""
    if options.get("store") is None:
        return nullcontext()
    location = Location(options["store"])
    overwrite = options.get("overwrite", False)
    claim = claim_store(location, overwrite, uuid.uuid4().hex, "running")
    return Store(location, overwrite, claim)


def _is_small_job(job: Job) -> bool:
    """Return whether scheduling the tasks of `job` on threads would cost more time than it saves."""
    variable_count = job.variables.count
    settings = job.settings
    has_blocks = settings.levels or (settings.solver == "quic" and variable_count > MAX_SMALL_VARIABLES / 4)
    has_many_fits = job.is_multi_group or (job.search and job.search.rule in ("default", "cv", "stars"))
    has_many_large_fits = has_many_fits and variable_count > MAX_SMALL_VARIABLES / 10
    is_parallel = has_blocks or has_many_large_fits or is_lazy(job.values)
    return variable_count <= MAX_SMALL_VARIABLES and not is_parallel


def make_start_event(job: Job, location: Location | None, ends_with_solve: bool) -> JobStarted:
    """Return the event that lists `job`, with the last component of its store's `location`."""
    return JobStarted(job.title, str(location).rpartition("/")[2] if location else "", "", ends_with_solve)


@contextmanager
def open_monitored_executor(
    job: Job,
    client: Any,
    progress: bool | Listener | None,
    store: Store | None = None,
    ends_with_solve: bool = False,
) -> Iterator[Executor]:
    """Yield an executor for `job` that reports to the progress display, the store and the dashboard.

    The dashboard estimates the remaining time only with `ends_with_solve`.
    """
    client = choose_client(client)
    clock = Clock(job.settings.time_limit)
    start_event = make_start_event(job, store.location if store else None, ends_with_solve)
    is_tiny = job.variables.count <= MAX_TINY_VARIABLES and job.values.size <= 4 * MAX_TINY_VARIABLES**2

    def attach_listeners(executor: Executor) -> None:
        executor.listeners += listeners
        if store:
            store.lease.on_loss = executor.abort
            executor.listeners += [
                filter_messages(Event, LargestComponentFilter(store.lease.record_progress)),
                filter_messages(SolveRecord, lambda record: store.write_record(*record)),
            ]

    with (
        open_listeners(client, progress, start_event, store.lease.claim.job if store else None) as listeners,
        open_executor(
            client, job.settings.n_threads, clock, _is_small_job(job), is_tiny, attach_listeners
        ) as executor,
    ):
        yield executor


@contextmanager
def open_pipeline(
    job: Job,
    client: Any,
    progress: bool | Listener | None,
    store: Store | None = None,
    ends_with_solve: bool = False,
    **pipeline_options: bool,
) -> Iterator[FitPipeline]:
    """Yield the pipeline of `job` with its input read. `pipeline_options` go to `FitPipeline.from_job`."""
    with open_monitored_executor(job, client, progress, store, ends_with_solve) as executor:
        yield FitPipeline.from_job(job, executor, store, **pipeline_options)
