"""Running a fit as if it had several workers, on threads of this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from dcq_dask.execution import factory
from dcq_dask.execution.local import ThreadedExecutor


class InProcessCluster(ThreadedExecutor):
    """An executor that reports `worker_count` workers, whose actors are objects in this process."""

    worker_count = 1

    @property
    def capacity(self):
        return replace(self.local_capacity, worker_count=self.worker_count)


@contextmanager
def simulate_workers(worker_count: int, executor_class: type = InProcessCluster) -> Iterator[None]:
    """Within the context, run local fits on an `executor_class` with `worker_count` workers."""
    with (
        mock.patch.object(executor_class, "worker_count", worker_count),
        mock.patch.multiple(factory, ThreadedExecutor=executor_class, SerialExecutor=executor_class),
    ):
        yield
