"""Solving one problem in one task, with each selected solver taking over when the previous one stalls."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import NoSolutionError
from dcq_dask.core.events import Status
from dcq_dask.core.resources import Capacity
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.cholesky import factorize_sparse
from dcq_dask.linalg.simd import allocate_padded, round_up_to_strips
from dcq_dask.problems.base import Problem
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.solvers.dual_storage import (
    CovarianceStorage,
    DualCache,
    build_storage,
    choose_storage_dtype,
    estimate_bytes_per_entry,
    factor_if_well_conditioned,
    write_inverse,
)
from dcq_dask.solvers.duplicate_reduction import has_many_duplicates, solve_via_group_means
from dcq_dask.solvers.entry import InitialIterate, SolverEntry, SolverRequest
from dcq_dask.solvers.loop import (
    SolveControl,
    Solver,
    make_identity_solution,
    run_solver,
    select_best_solution,
)
from dcq_dask.solvers.registry import select_solvers

FLOAT64 = np.dtype(np.float64)


class _Attempt(NamedTuple):
    """A solver, the dtype of its arrays, and the problem as that solver should see it."""

    entry: SolverEntry
    dtype: np.dtype[Any]
    problem: Problem
    is_after_divergence: bool = False  # If true, it is skipped after an attempt that certified any gap.


@dataclass(frozen=True)
class FallbackSolver:
    """A solve in one task, which tries each solver that the option `solver` selects until one converges."""

    problem: Problem
    solver: str  # The value of the option `solver`.
    control: SolveControl
    pool: ThreadPool
    capacity: Capacity
    dual_cache: DualCache | None = None  # Set on a regularization path.
    covariance_storage: CovarianceStorage = "dense"

    @cached_property
    def _entries(self) -> list[SolverEntry]:
        return select_solvers(self.problem, self.solver)

    def _has_memory(self, bytes_per_entry: float) -> bool:
        return self.capacity.fits_in_memory(bytes_per_entry * self.problem.size**2)

    def _iter_attempts(self) -> Iterator[_Attempt]:
        """Yield the first solver with the narrowest adequate dtype, then each with the widest that fits."""
        problem = self.problem
        primary, *fallbacks = self._entries
        narrowest = choose_storage_dtype(problem.min_penalty, self.control.target_gap / problem.size)
        yield _Attempt(primary, narrowest, problem)
        is_multicolor = problem.sweep_mode == "multicolor" and not primary.is_primal
        if is_multicolor:
            yield _Attempt(
                primary, narrowest, replace(problem, sweep_mode="verified"), is_after_divergence=True
            )
        widest = FLOAT64 if self._has_memory(primary.estimate_memory(problem, FLOAT64)) else narrowest
        if widest != narrowest and primary.retries_in_float64:
            yield _Attempt(primary, widest, problem)
        # The first attempt has shown that this much memory is available, unless it ran without a dense S.
        available_bytes = (
            primary.estimate_memory(problem, narrowest) if self.covariance_storage == "dense" else 0
        )
        if (is_multicolor or problem.should_extrapolate) and available_bytes and not primary.is_primal:
            # Only sequential sweeps without extrapolation provably keep W positive definite.
            plain_problem = replace(problem, sweep_mode="sequential", should_extrapolate=False)
            yield _Attempt(primary, widest, plain_problem, is_after_divergence=True)
        for entry in fallbacks:
            required_bytes = entry.estimate_memory(problem, widest)
            if required_bytes <= available_bytes or self._has_memory(required_bytes):
                yield _Attempt(entry, widest, problem)

    def _build_solver(self, attempt: _Attempt, start: InitialIterate | None) -> Solver | None:
        """Build the solver of `attempt`, or return None if it has no feasible starting point."""
        request = SolverRequest(
            attempt.problem,
            attempt.dtype,
            start,
            self.control.target_gap,
            self.pool,
            self.dual_cache,
            self.covariance_storage,
        )
        return attempt.entry.build(request)

    def _certify_solution(self, precision: sparse.csr_array, dual: Any) -> Solution:
        """Return `precision` with the gap that `dual` certifies. It is "stalled" above the target gap."""
        solution = self.problem.certify_any_gap(precision, dual, self.control.target_gap, self.pool)
        return solution if self.control.accept_solution(solution) else solution._replace(status="stalled")

    def _invert_covariance(self) -> Solution:
        """Return Θ = S⁻¹, the optimum without a penalty. Raise `NoSolutionError` unless S is definite."""
        size = self.problem.size
        storage = build_storage(self.problem, FLOAT64, self.pool)
        factor = factor_if_well_conditioned(storage.covariance[:size, :size])
        if not factor:
            raise NoSolutionError(
                "With alpha=0 the precision is the inverse of the covariance, but the covariance is "
                "singular or indefinite. This happens if n_samples <= n_variables, or if a variable is a "
                "linear combination of others. Use a positive alpha."
            )
        write_inverse(storage.dual, factor, size, self.pool)
        solution = self._certify_solution(sparse.csr_array(storage.dual[:size, :size]), storage.covariance)
        return select_best_solution([solution], solution.status)

    def _solve_with_duplicates(self) -> Solution:
        """Solve the reduced problem on the means of duplicate variables, and certify the full problem."""
        control = self.control
        size = self.problem.size

        def solve_means(means_problem: Problem) -> sparse.csr_array:
            # The certificate uses W = Θ⁻¹, which magnifies any error in the reduced solution.
            target_gap = max(1e-6 * control.target_gap, 1e-14 * means_problem.size)
            means_control = SolveControl(target_gap, control.remaining_iterations, control.should_stop)
            solver = replace(self, problem=means_problem, control=means_control, dual_cache=None)
            return solver.run(None).precision

        precision = solve_via_group_means(self.problem, solve_means)
        control.check_memory(precision.nnz // 2)
        factor = factorize_sparse(precision, self.pool)
        if not factor:
            return make_identity_solution(size)
        dual = allocate_padded(round_up_to_strips(size), size, FLOAT64)
        write_inverse(dual, factor, size, self.pool)
        return self._certify_solution(precision, dual)

    def run(self, start: InitialIterate | None) -> Solution:
        """Return a solution within the target gap, or else the best positive definite iterate.

        The solution's status tells which. Raise `NoSolutionError` if the problem has no minimum, or if the
        only selected solver finds no feasible point.
        """
        problem = self.problem
        if problem.has_closed_form:
            return self._invert_covariance()
        solutions = [make_identity_solution(problem.size)]
        if (
            problem.is_separable
            and has_many_duplicates(problem)
            and self._has_memory(estimate_bytes_per_entry(problem, FLOAT64))
        ):
            solutions.append(self._solve_with_duplicates())
        status: Status = "converged" if solutions[-1].status == "converged" else "stalled"
        primary, *fallbacks = self._entries
        for attempt in self._iter_attempts():
            if status != "stalled":
                break
            if attempt.is_after_divergence and solutions[-1].certificate.gap < np.inf:
                continue
            if self.control.should_stop():
                status = "time_limit"
                break
            restart_points = [
                solution.precision
                for solution in solutions[1:]
                if solution.certificate.gap < np.inf or primary.is_primal
            ]
            attempt_start = InitialIterate(restart_points[-1], is_global=True) if restart_points else start
            solver = self._build_solver(attempt, attempt_start)
            if solver:
                solutions.append(run_solver(solver, self.control))
                status = solutions[-1].status
            del solver  # Free its arrays before the next solver allocates its own.
            if self.dual_cache and status != "converged":
                self.dual_cache.clear()
        if status == "converged":
            return solutions[-1]
        has_no_certificate = all(solution.certificate.gap == np.inf for solution in solutions)
        if status == "stalled" and has_no_certificate and primary.infeasible_message and not fallbacks:
            raise NoSolutionError(primary.infeasible_message)
        if start:
            start_objective = problem.compute_objective(start.precision)
            solutions.append(Solution(start.precision, Certificate(start_objective)))
        return select_best_solution(solutions, status)
