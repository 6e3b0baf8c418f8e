"""The sequence of every fit: resume, select, solve, finish, store and publish."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dcq_dask.core.events import Event, JobFinished
from dcq_dask.model_selection.search import SearchResult
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.store import Store

# The search may use this fraction of what remains of `time_limit`. The rest is reserved for the final fit.
SEARCH_TIME_FRACTION = 0.7

OutputT = TypeVar("OutputT")


class Driver(ABC, Generic[OutputT]):
    """The steps of `run_driver` that depend on the type of fit."""

    pipeline: FitPipeline  # Supplies the job's executor, store and history.

    @abstractmethod
    def build_identity(self) -> dict[str, Any]:
        """Return the inputs and settings that an unfinished store must match in order to be resumed."""

    def get_search(self) -> Callable[[], SearchResult] | None:
        """Return the function that selects the penalties, or None if there is nothing to select."""
        return None

    @abstractmethod
    def solve(self, search_result: SearchResult | None) -> OutputT:
        """Fit the model. `search_result` is new or restored from the store, or None without a search."""

    def attach_history(self, output: OutputT, history: tuple[Event, ...]) -> OutputT:
        """Return `output` with the job's complete history, if its type records one."""
        return output

    @abstractmethod
    def write_output(self, store: Store, output: OutputT) -> None:
        """Write `output` and mark the store as finished."""

    @abstractmethod
    def summarize_output(self, output: OutputT) -> JobFinished:
        """Return the final status that the dashboard shows."""


def _restore_or_search(pipeline: FitPipeline, search: Callable[[], SearchResult]) -> SearchResult:
    """Return the selection in the store if it has one, and otherwise run `search`."""
    pipeline.record_event("select")
    if pipeline.store and (selection := pipeline.store.read_selection()):
        return SearchResult(selection, None)
    with pipeline.clock.limit_remaining_time(SEARCH_TIME_FRACTION):
        return search()


def run_driver(driver: Driver[OutputT]) -> OutputT:
    """Run a fit to its end, resuming from its store if that holds an unfinished run of the same fit."""
    pipeline = driver.pipeline
    store = pipeline.store
    executor = pipeline.executor
    if store:
        store.resume(driver.build_identity(), executor.capacity.slot_count)
    search = driver.get_search()
    search_result = _restore_or_search(pipeline, search) if search else None
    output = driver.solve(search_result)
    pipeline.record_event("done")
    output = driver.attach_history(output, tuple(pipeline.history))
    if store:
        driver.write_output(store, output)
    if executor.is_remote:  # Only a cluster has a dashboard.
        executor.publish(driver.summarize_output(output))
    return output
