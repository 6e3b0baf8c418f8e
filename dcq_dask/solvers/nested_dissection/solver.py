"""The nested dissection solver. Every iterate is positive definite, and the objective never increases."""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from dcq_dask.execution.executor import Executor, Handle
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.residual_kernels import compute_gap_bound
from dcq_dask.solvers.loop import Solver
from dcq_dask.solvers.nested_dissection.candidates import CandidatePairs, PatternMatrix
from dcq_dask.solvers.nested_dissection.task_graph import PassResult, PassRunner

MAX_STALLED_SWEEPS = 10  # The solver has stalled after this many sweeps without a new minimum residual.
MIN_CONVERGENCE_RATE = 0.2  # The gap estimate assumes that a sweep leaves at least this fraction of it.


class NestedDissectionSolver(Solver):
    """Refines one component by block descent on Θ over patches of candidate pairs. It runs in the driver."""

    def __init__(self, candidates: Handle, start: sparse.csr_array, seed: int, executor: Executor) -> None:
        self._runner = PassRunner(candidates, seed, executor)
        self._candidates: CandidatePairs = executor.fetch(candidates)[0]
        self._is_warm = start.nnz > start.shape[0]
        if self._is_warm:
            self._theta = self._candidates.make_warm_start(start)
        else:
            self._theta = self._candidates.make_cold_start()
        self._residual_history: list[float] = []  # Per sweep, about ν² / 2 before its steps.

    @property
    def edge_count(self) -> int:
        return int(np.count_nonzero(self._theta.values))

    def get_precision(self) -> sparse.csr_array:
        return self._theta.to_csr(self._candidates.endpoints)

    def _assemble_residual(self, result: PassResult) -> PatternMatrix:
        """Combine the patches' residuals into R, the sparse change that makes Θ⁻¹ dual feasible."""
        residual = PatternMatrix(*map(np.zeros_like, self._theta))
        for patch in result.patch_results:
            residual.values[patch.pairs] = patch.residuals.values
            residual.diagonal[patch.variables] = patch.residuals.diagonal
        return residual

    def _apply_updates(self, result: PassResult) -> None:
        """Replace Θ by a copy with a sweep's updates applied, and set `objective`."""
        theta = PatternMatrix(*map(np.copy, self._theta))
        for patch in result.patch_results:
            theta.values[patch.pairs] = patch.update.values
            theta.diagonal[patch.variables] += patch.update.diagonal
        self._theta = theta
        self.objective = self._candidates.compute_linear_terms(theta) - result.log_det

    def _estimate_residual(self, result: PassResult) -> float:
        """Approximate ν² / 2 = tr((ΘR)²) / 2, using only the diagonal of Θ."""
        residual = self._assemble_residual(result)
        diagonal = self._theta.diagonal
        row_diagonal, column_diagonal = diagonal[self._candidates.endpoints]
        pair_terms = residual.values**2 @ (row_diagonal * column_diagonal)
        return pair_terms + residual.diagonal**2 @ diagonal**2 / 2

    def advance(self, should_stop: Callable[[], bool]) -> float:
        """Run one sweep over the patches, and return an estimate of the duality gap after it."""
        result = self._runner.run_pass(self._theta, optimize=True)
        if not result and self._is_warm and not should_stop():
            # The warm start was not positive definite, or was too far from the optimum.
            self._theta = self._candidates.make_cold_start()
            self._is_warm = False
            self.objective = np.inf
            result = self._runner.run_pass(self._theta, optimize=True)
        if not result:
            self.termination_status = "time_limit" if should_stop() else "stalled"
            return np.inf
        self._apply_updates(result)

        history = self._residual_history
        residual = self._estimate_residual(result)
        rate = np.clip(residual / history[-1], MIN_CONVERGENCE_RATE, 1) if history and history[-1] else 1.0
        history.append(residual)
        if np.argmin(history) < len(history) - MAX_STALLED_SWEEPS:
            self.termination_status = "stalled"
        # Approximate `compute_gap_bound` by ν² / 2 * (1 + ν), with ν extrapolated to the end of the sweep.
        nu = math.sqrt(2 * rate * residual)
        return float(rate * residual * (1 + min(nu, 1)))

    def _is_current_iterate(self, precision: sparse.csr_array) -> bool:
        """Return whether `precision` equals Θ. This solver cannot evaluate or certify any other matrix."""
        return not (precision != self.get_precision()).nnz

    def evaluate_objective(self, precision: sparse.csr_array) -> Solution:
        if not self._is_current_iterate(precision):
            return Solution(precision)
        if self.objective == np.inf:  # No sweep has completed.
            linear_terms = self._candidates.compute_linear_terms(self._theta)
            self.objective = linear_terms - self._runner.compute_log_det(self._theta)
        return Solution(precision, Certificate(self.objective))

    def certify_target(self, precision: sparse.csr_array, target: float) -> Solution:
        return self.certify_any_gap(precision, target)  # There is no cheaper test to run first.

    def certify_any_gap(self, precision: sparse.csr_array, target: float) -> Solution:
        """Certify `precision` with the dual point Θ⁻¹ + R, where the sparse R makes that point feasible."""
        if not self._is_current_iterate(precision):
            return Solution(precision)
        result = self._runner.run_pass(self._theta, optimize=False)
        if not result:
            return self.evaluate_objective(precision)
        objective = self._candidates.compute_linear_terms(self._theta) - result.log_det
        residual = self._assemble_residual(result).to_csr(self._candidates.endpoints)
        nu = math.sqrt(self._runner.compute_squared_residual(precision, residual))
        gap = compute_gap_bound(nu)
        estimate = nu * nu / 2 if gap == np.inf else gap
        return Solution(precision, Certificate(objective, gap, estimate))
