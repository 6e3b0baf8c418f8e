"""The interface between a refinement in many tasks and the code that plans and runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from typing import Any, Protocol

from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.execution.executor import Executor, Handle
from dcq_dask.solvers.loop import Solver


@dataclass(frozen=True)
class RefinementRequest:
    """The first argument of `RefinementEntry.build`. Successive refinements of one component share it."""

    executor: Executor
    full_problem: Handle
    variables: Indices  # The component's indices in `full_problem`.
    target_gap: float  # The duality gap to certify.
    seed: int

    def persist_task(self, name: str, function: Callable[..., Any]) -> Handle:
        """Run `function` on `full_problem` as the task `name`, and persist its value on the workers."""
        return self.executor.persist(self.executor.create_task(name, function, self.full_problem))[0]

    @cached_property
    def component_problem(self) -> Handle:
        """`full_problem` restricted to `variables`."""
        return self.persist_task("take-part", methodcaller("take", self.variables))


class RefinementEntry(Protocol):
    """The planned parameters of one component's refinement in many tasks."""

    @property
    def requires_definite_start(self) -> bool:
        """Whether a checkpoint must be made positive definite before it is passed to `build`."""

    @property
    def falls_back_to_spread(self) -> bool:
        """Whether distributed descent (refine="spread") may continue after this one stalls."""

    def estimate_memory(self, n_workers: int) -> int:
        """Return the peak bytes per worker, excluding the problem and Θ."""

    def build(self, request: RefinementRequest, start: sparse.csr_array) -> Solver:
        """Return a solver that runs in the driver and starts from the precision `start`."""
