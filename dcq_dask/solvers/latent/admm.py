"""ADMM for the latent-variable problem, as the fallback for when alternating minimization stalls.

That happens if a small alpha leaves the inverse of the sparse precision nearly singular. ADMM needs no
feasible start, but each step costs two eigendecompositions of a p x p matrix.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import NoSolutionError
from dcq_dask.core.threads import ThreadPool
from dcq_dask.problems.base import make_tile_reader
from dcq_dask.problems.latent import LatentDual, LatentProblem
from dcq_dask.solvers.entry import SolverEntry
from dcq_dask.solvers.latent.alternating_minimization import EXTRA_EIGENVECTORS
from dcq_dask.solvers.loop import SingleTaskSolver

MAX_VARIABLES = 3000
PEAK_ARRAY_COUNT = 16  # The most p x p float64 arrays that exist at once.
STEPS_PER_ITERATION = 20  # ADMM steps between updates of the penalty parameter ρ.
OVER_RELAXATION = 1.5
TARGET_RESIDUAL_RATIO = 5  # ρ is adapted toward this ratio of the primal residual to the dual residual.


class AdmmSolver(SingleTaskSolver[LatentProblem]):
    """ADMM on the splitting R = A - L, with R positive definite, A sparse and L of low rank.

    Each step minimizes over R, A and L in turn. The multiplier of the constraint is W - S.
    """

    def __init__(self, problem: LatentProblem, pool: ThreadPool) -> None:
        super().__init__(problem, pool)
        size = problem.size
        variables = slice(0, size)
        self._covariance = problem.covariance.compute_tile(variables, variables)
        self._weights = problem.penalty.compute_tile(variables, variables).to_dense()
        self._trace_weights = np.diag(problem.trace_weights + 1 - self._covariance.diagonal())
        np.fill_diagonal(self._covariance, 1)
        np.fill_diagonal(self._weights, 0)
        self._sparse_term = np.eye(size)
        self._low_rank_term = np.zeros((size, size))
        self._multiplier = np.zeros((size, size))
        self._eigenvectors = np.eye(size, 1)  # They span L, and a few more directions.
        self._rho = 1.0
        self._iteration_count = 0

    @property
    def edge_count(self) -> int:
        return (int(np.count_nonzero(self._sparse_term)) - len(self._sparse_term)) // 2

    def get_precision(self) -> sparse.csr_array:
        return sparse.csr_array(self._sparse_term)

    def get_dual(self) -> LatentDual:
        return LatentDual(make_tile_reader(self._covariance + self._multiplier), self._eigenvectors)

    def _run_step(self) -> tuple[float, float]:
        """Update R, A, L and the multiplier. Return the Frobenius norms of R - A + L and of |ΔA| + |ΔL|."""
        rho = self._rho
        old_sparse = self._sparse_term
        old_low_rank = self._low_rank_term

        # R is the proximal point of -log det.
        eigenvalues, eigenvectors = np.linalg.eigh(
            old_sparse - old_low_rank - (self._covariance + self._multiplier) / rho
        )
        factor = eigenvectors * np.sqrt((eigenvalues + np.sqrt(eigenvalues**2 + 4 / rho)) / 2)
        definite = factor @ factor.T
        is_nonzero = definite != 0
        penalty = self._weights[is_nonzero] @ np.abs(definite[is_nonzero])
        if np.vdot(self._covariance, definite) + penalty <= 0:
            # R is positive definite, so the objective of tR is unbounded as t grows.
            raise NoSolutionError(
                "The problem has no minimum: the covariance is too indefinite for this alpha. "
                "Use a larger alpha."
            )
        target = (
            OVER_RELAXATION * definite
            + (1 - OVER_RELAXATION) * (old_sparse - old_low_rank)
            + self._multiplier / rho
        )

        # A is a soft threshold.
        unpenalized = target + old_low_rank
        self._sparse_term = np.sign(unpenalized) * np.maximum(np.abs(unpenalized) - self._weights / rho, 0)

        # L is a projection onto the positive semidefinite cone.
        eigenvalues, eigenvectors = np.linalg.eigh(self._sparse_term - target - self._trace_weights / rho)
        factor = eigenvectors[:, eigenvalues > 0] * np.sqrt(eigenvalues[eigenvalues > 0])
        self._low_rank_term = factor @ factor.T
        self._eigenvectors = eigenvectors[:, ::-1][:, : factor.shape[1] + EXTRA_EIGENVECTORS]

        self._multiplier = rho * (target - self._sparse_term + self._low_rank_term)
        residual_norm = np.linalg.norm(definite - self._sparse_term + self._low_rank_term)
        change = np.abs(self._sparse_term - old_sparse) + np.abs(self._low_rank_term - old_low_rank)
        return float(residual_norm), float(np.linalg.norm(change))

    def advance(self, should_stop: Callable[[], bool]) -> float:
        for _ in range(STEPS_PER_ITERATION):
            residual_norm, change_norm = self._run_step()
            if should_stop():
                break
        # The residuals are relative to the norms of A and W.
        primal_residual = residual_norm / np.linalg.norm(self._sparse_term)
        dual_residual = self._rho * change_norm / np.linalg.norm(self._covariance + self._multiplier)
        self._iteration_count += 1
        imbalance = primal_residual / max(TARGET_RESIDUAL_RATIO * dual_residual, 1e-300)
        if not 0.5 < imbalance < 2:
            decaying_exponent = 1 / (1 + self._iteration_count / 50)
            self._rho *= float(np.clip(np.sqrt(imbalance), 0.5, 2)) ** decaying_exponent
        return float(primal_residual**2 + dual_residual**2) * len(self._sparse_term)


ADMM = SolverEntry(
    name=None,
    supports=lambda problem: isinstance(problem, LatentProblem) and problem.size <= MAX_VARIABLES,
    estimate_memory=lambda problem, dtype: 8 * PEAK_ARRAY_COUNT,
    build=lambda request: AdmmSolver(request.problem, request.pool),
    is_automatic=True,
)
