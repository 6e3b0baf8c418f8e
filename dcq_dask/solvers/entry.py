"""The interface between a single-task solver and the code that plans and runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.threads import ThreadPool
from dcq_dask.problems.base import Problem
from dcq_dask.solvers.dual_storage import CovarianceStorage, DualCache, build_storage
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.loop import ProblemType, Solver

CompactEstimator = Callable[[Problem, np.dtype[Any], CovarianceStorage], float | None]


class InitialIterate(NamedTuple):
    """The Θ from which a solve starts."""

    precision: sparse.csr_array  # Positive definite.
    # False if `precision` is block-diagonal. It then lacks the long-range dependence on which sweeps
    # converge slowly, so sweeps use only its support.
    is_global: bool


@dataclass(frozen=True)
class SolverRequest(Generic[ProblemType]):
    """The argument of `SolverEntry.build`."""

    problem: ProblemType
    dtype: np.dtype[Any]  # For the solver's dense arrays.
    start: InitialIterate | None
    target_gap: float  # The duality gap to certify.
    pool: ThreadPool
    dual_cache: DualCache | None  # Set on a regularization path.
    covariance_storage: CovarianceStorage  # "dense", unless the plan used `estimate_compact_memory`.

    @property
    def initial_precision(self) -> sparse.csr_array | None:
        """The precision of `start`, or None if there is no start or it has no edges."""
        start = self.start
        return start.precision if start and start.precision.nnz > self.problem.size else None

    @property
    def warm_start(self) -> sparse.csr_array | None:
        """`initial_precision`, or None if it only approximates the optimum block by block."""
        return self.initial_precision if self.start and self.start.is_global else None

    def acquire_storage(self) -> tuple[DualStorage, bool]:
        """Return dense S, Λ and W, and whether W comes from the previous solve on the path or is zero."""
        cache = self.dual_cache
        cached_storage = cache.take(self.problem, self.dtype, self.pool) if cache else None
        storage = cached_storage or build_storage(self.problem, self.dtype, self.pool)
        if cache:
            cache.put(storage, self.problem)
        return storage, cached_storage is not None


@dataclass(frozen=True, kw_only=True)
class SolverEntry:
    """A single-task solver in the registry. Only the first four fields are required."""

    # The value of the option `solver` that selects this entry, or None if only "auto" does. Entries that
    # support different problem types may share a name.
    name: str | None
    supports: Callable[[Problem], bool]
    # Returns the peak memory of a solve with this dtype, in bytes per entry of the p x p matrix.
    estimate_memory: Callable[[Problem, np.dtype[Any]], float]
    # Returns None if the solver has no feasible starting point.
    build: Callable[[SolverRequest[Any]], Solver | None]

    # Whether solver="auto" tries this entry, in registration order.
    is_automatic: bool = False
    # Whether every iterate is a positive definite Θ with a known objective, as in Newton's method. The
    # solver then restarts from uncertified iterates, and the planner gives it smaller blocks.
    is_primal: bool = False
    # Whether the planner may replace this solver with a refinement in many tasks.
    allows_many_tasks: bool = False
    # Whether to run this solver again in float64 after it stalls in float32.
    retries_in_float64: bool = True
    # Like `estimate_memory`, for a mode without a dense S. Returns None if the problem rules that mode out.
    estimate_compact_memory: CompactEstimator = lambda *_: None
    # The message of the `NoSolutionError` to raise if this solver, run alone, stalls with no finite gap.
    infeasible_message: str | None = None
