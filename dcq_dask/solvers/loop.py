"""The `Solver` interface, and the loop that iterates any solver until its duality gap is certified."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.core.errors import OutOfTimeError
from dcq_dask.core.events import Status
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.sparse import get_row_indices, make_identity
from dcq_dask.problems.base import Problem
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.residual_kernels import MAX_CERTIFIABLE_GAP

NO_PAIRS = np.empty((0, 2), np.int32)
SHRINK_FACTORS = (1.0, 0.97, 0.8, 0.4)  # For the off-diagonal entries of an indefinite iterate.

ProblemType = TypeVar("ProblemType", bound=Problem)


class Solver(ABC):
    """An iterative solver that `run_solver` drives.

    An iteration may be a sweep in this task, a Newton step, or a round of many tasks.
    """

    objective: float = np.inf  # The objective of `get_precision()`, if the solver tracks it.
    termination_status: Status | None = None  # Set once further iterations cannot make progress.
    must_link_pairs: Indices = NO_PAIRS  # Pairs of variables that a checkpoint stores in addition to Θ.

    @property
    @abstractmethod
    def edge_count(self) -> int:
        """The number of edges in the current iterate."""

    @abstractmethod
    def advance(self, should_stop: Callable[[], bool]) -> float:
        """Run one iteration, or until `should_stop()`. Return a residual roughly proportional to the gap."""

    @abstractmethod
    def get_precision(self) -> sparse.csr_array:
        """Return the current Θ, which is symmetric but need not be positive definite yet."""

    @abstractmethod
    def evaluate_objective(self, precision: sparse.csr_array) -> Solution:
        """Return `precision` with its objective and no gap."""

    @abstractmethod
    def certify_any_gap(self, precision: sparse.csr_array, target: float) -> Solution:
        """Return `precision` with its objective and a certified gap, even one above `target`."""

    @abstractmethod
    def certify_target(self, precision: sparse.csr_array, target: float) -> Solution:
        """Return `precision` with a certified gap, or only an estimate once the gap exceeds `target`."""

    def close(self) -> None:  # noqa: B027
        """Release any parts of W that workers hold."""


class SingleTaskSolver(Solver, Generic[ProblemType]):
    """A solver whose dual iterate is in this process, so that its `Problem` can certify it."""

    def __init__(self, problem: ProblemType, pool: ThreadPool) -> None:
        self._problem = problem
        self._pool = pool

    @abstractmethod
    def get_dual(self) -> Any:
        """Return the dual iterate, in the form that the problem's `certify_target` takes."""

    def evaluate_objective(self, precision: sparse.csr_array) -> Solution:
        return self._problem.evaluate_objective(precision, self.get_dual(), self._pool)

    def certify_any_gap(self, precision: sparse.csr_array, target: float) -> Solution:
        return self._problem.certify_any_gap(precision, self.get_dual(), target, self._pool)

    def certify_target(self, precision: sparse.csr_array, target: float) -> Solution:
        return self._problem.certify_target(precision, self.get_dual(), target, self._pool)


@dataclass
class SolveControl:
    """The termination criteria and the callbacks of a solve."""

    target_gap: float  # The duality gap to certify.
    remaining_iterations: int  # `run_solver` decrements this, so successive solvers share one budget.
    should_stop: Callable[[], bool]
    report: Callable[[Certificate, int], None] = lambda certificate, edge_count: None
    checkpoint: Callable[[Solver], None] = lambda solver: None
    # Raises an error if a Θ with this many edges would not fit in memory.
    check_memory: Callable[[int], None] = lambda edge_count: None

    def accept_solution(self, solution: Solution) -> bool:
        """Return whether the certified gap of `solution` is within `target_gap`. If so, report it."""
        is_converged = solution.certificate.gap <= self.target_gap
        if is_converged:
            edge_count = (solution.precision.nnz - solution.precision.shape[0]) // 2
            self.report(solution.certificate, edge_count)
        return is_converged


def iter_shrunk_precisions(precision: sparse.csr_array) -> Iterator[sparse.csr_array]:
    """Yield `precision` with its off-diagonal entries scaled by each of `SHRINK_FACTORS`.

    An early iterate is often slightly indefinite, and shrinking its edges restores definiteness. Nothing is
    yielded if `precision` has a non-finite entry.
    """
    if not np.isfinite(precision.data).all():
        return
    is_off_diagonal = get_row_indices(precision) != precision.indices
    for factor in SHRINK_FACTORS:
        values = np.where(is_off_diagonal, factor, 1) * precision.data
        yield sparse.csr_array((values, precision.indices, precision.indptr), precision.shape)


def _finalize_iterate(solver: Solver, control: SolveControl, status: Status) -> Solution:
    """Return the solver's Θ, shrunk until it is positive definite, with any gap that time allows to certify.

    The solution has the given `status`, unless that gap is within the target after all.
    """
    solution = Solution(solver.get_precision())
    for precision in iter_shrunk_precisions(solution.precision):
        solution = solver.evaluate_objective(precision)
        if solution.certificate.objective < np.inf:
            with suppress(OutOfTimeError):
                solution = solver.certify_any_gap(precision, control.target_gap)
            break
    return solution if control.accept_solution(solution) else solution._replace(status=status)


def run_solver(solver: Solver, control: SolveControl) -> Solution:
    """Iterate until `control.target_gap` is certified, the solver terminates, or a limit is reached.

    A certificate is expensive, so it is attempted only once the gap estimated from the residual is small.
    """
    certification_threshold = min(control.target_gap, MAX_CERTIFIABLE_GAP)
    gap_per_residual = 1.0
    while control.remaining_iterations > 0:
        residual = solver.advance(control.should_stop)
        control.remaining_iterations -= 1
        control.check_memory(solver.edge_count)
        if control.should_stop() or solver.termination_status:
            return _finalize_iterate(solver, control, solver.termination_status or "time_limit")
        gap_estimate = residual * gap_per_residual
        if gap_estimate <= certification_threshold:
            solution = solver.certify_target(solver.get_precision(), control.target_gap)
            if control.accept_solution(solution):
                return solution
            # Calibrate later estimates with the gap that the failed certificate measured.
            measured_gap = min(solution.certificate.gap, solution.certificate.estimate)
            if measured_gap < np.inf:
                gap_estimate = max(measured_gap, certification_threshold)
            else:
                gap_estimate = 10 * certification_threshold
            gap_per_residual = gap_estimate / residual if residual > 0 else 1.0
        control.report(Certificate(solver.objective, estimate=gap_estimate), solver.edge_count)
        control.checkpoint(solver)
    return _finalize_iterate(solver, control, "max_iter")


def make_identity_solution(size: int) -> Solution:
    """Return Θ = I, whose objective is `size`, with no certified gap and the status "time_limit"."""
    return Solution(make_identity(size), Certificate(float(size)), status="time_limit")


def select_best_solution(solutions: list[Solution], status: Status) -> Solution:
    """Return the solution with the lowest objective among `solutions` and Θ = I, with the given `status`.

    It gets the smallest of their gaps, because a gap that holds for a higher objective holds for it too.
    """
    solutions = [*solutions, make_identity_solution(solutions[0].precision.shape[0])]
    best_solution = min(solutions, key=lambda solution: solution.certificate.objective)
    min_gap = min(solution.certificate.gap for solution in solutions)
    certificate = best_solution.certificate._replace(gap=min_gap)
    return best_solution._replace(certificate=certificate, status=status)
