"""Computing Dask collections, such as a lazy query's output, while reporting the finished tasks."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dask
import distributed
from dask.callbacks import Callback

REPORT_INTERVAL_SECONDS = 1.0
_PENDING_STATES = ("waiting", "queued", "no-worker", "processing")


def _count_tasks(dask_scheduler: Any, keys: list[Any]) -> tuple[int, int]:
    """Return the numbers of finished tasks and of all tasks that `keys` need. This runs on the scheduler."""
    tasks = {dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks}
    frontier = tasks
    while frontier:
        frontier = {dependency for task in frontier for dependency in task.dependencies} - tasks
        tasks |= frontier
    return sum(task.state not in _PENDING_STATES for task in tasks), len(tasks)


def compute_with_progress(collections: list[Any], scheduler: Any, report: Callable[[int, int], None]) -> Any:
    """Return the values of `collections`, and periodically call `report(finished_count, task_count)`.

    `scheduler` is a `distributed.Client`, or the name of a local scheduler.
    """
    if isinstance(scheduler, str):
        last_report_time = 0.0

        def report_task(_key: Any, _result: Any, _graph: Any, state: dict[str, Any], _worker: Any) -> None:
            nonlocal last_report_time
            if time.monotonic() > last_report_time + REPORT_INTERVAL_SECONDS:
                last_report_time = time.monotonic()
                task_count = sum(len(state[name]) for name in ("ready", "waiting", "running", "finished"))
                report(len(state["finished"]), task_count)

        with Callback(posttask=report_task):
            return dask.compute(*collections, scheduler=scheduler)
    outputs = scheduler.compute(collections)
    futures = distributed.futures_of(outputs)
    while True:
        with suppress(TimeoutError):
            distributed.wait(futures, REPORT_INTERVAL_SECONDS)
            return scheduler.gather(outputs)
        report(*scheduler.run_on_scheduler(_count_tasks, keys=[future.key for future in futures]))
