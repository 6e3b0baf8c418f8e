"""QUIC: a proximal Newton method on Θ, from any positive definite start (Hsieh et al., NIPS 2011)."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import NoSolutionError
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.cholesky import Cholesky, SymbolicAnalysis, analyze_sparsity, factorize_sparse
from dcq_dask.linalg.sparse import build_csr, get_csr_arrays, get_row_indices, make_identity
from dcq_dask.problems.base import Problem
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem
from dcq_dask.solvers.dual_storage import estimate_bytes_per_entry, write_inverse
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.entry import SolverEntry, SolverRequest
from dcq_dask.solvers.lasso_kernels import MAX_CANDIDATES, allocate_workspace
from dcq_dask.solvers.loop import SingleTaskSolver
from dcq_dask.solvers.quic.direction import QuadraticModel
from dcq_dask.solvers.quic.quic_kernels import FreeSet, find_entering_entries

ARMIJO_FRACTION = 1e-3  # A step must achieve this fraction of the model's linear decrease.
BACKTRACKING_FACTOR = 0.75
MAX_BACKTRACKING_STEPS = 80
MAX_STALLED_STEPS = 5  # Consecutive steps that decrease neither the objective nor the error.
MAX_DIAGONAL = 1e7  # With a larger Θ_jj, the Hessian W ⊗ W is numerically singular in float64.


class QuicSolver(SingleTaskSolver[Problem]):
    """Newton steps with an Armijo line search. Every iterate Θ is positive definite, and W = Θ⁻¹."""

    def __init__(
        self,
        problem: Problem,
        storage: DualStorage,
        start: sparse.csr_array | None,
        target_gap: float,
        pool: ThreadPool,
    ) -> None:
        super().__init__(problem, pool)
        self._storage = storage
        self._sufficient_error = target_gap / 4  # The model need not be minimized beyond this error.
        self._workspace = allocate_workspace(storage.size, storage.dual.dtype)
        self._stalled_step_count = 0
        self._min_error = np.inf
        identity_objective = storage.size
        if start is None or not self._try_iterate(start, identity_objective):
            self._try_iterate(make_identity(storage.size), np.inf)

    @property
    def edge_count(self) -> int:
        return (self._theta.nnz - self._storage.size) // 2

    def get_precision(self) -> sparse.csr_array:
        return self._theta.copy()

    def get_dual(self) -> Floats:
        return self._storage.dual

    def advance(self, should_stop: Callable[[], bool]) -> float:
        old_objective = self.objective
        forcing_term = np.clip((self._error / self._storage.size) ** 0.5, 1e-4, 0.05)
        target_error = max(forcing_term * self._error, min(self._sufficient_error, self._error / 10))
        step = self._model.minimize(target_error, should_stop)
        rounding_error = 1e-14 * (abs(old_objective) + self._theta.trace())
        if not self._run_line_search(step, rounding_error):
            self._stalled_step_count = MAX_STALLED_STEPS
        elif self._error < 0.7 * self._min_error or old_objective - self.objective > 1e5 * rounding_error:
            self._stalled_step_count = 0
        else:
            self._stalled_step_count += 1
        self._min_error = min(self._min_error, self._error)
        self.termination_status = "stalled" if self._stalled_step_count >= MAX_STALLED_STEPS else None
        return self._error / 2

    def _run_line_search(self, step: Floats, rounding_error: float) -> bool:
        """Move along `step` by the longest length that meets the Armijo condition. Return False if none does.

        The condition is relaxed by the objective's `rounding_error`.
        """
        free_set = self._model.free_set
        decrease = self._model.compute_linear_decrease(step)
        analysis = analyze_sparsity(self._add_step(free_set, step / 2))
        if not decrease < 0:
            return False
        for length in self._choose_step_lengths(free_set, step, analysis):
            max_objective = self.objective + ARMIJO_FRACTION * length * decrease + rounding_error
            if self._try_iterate(self._add_step(free_set, length * step), max_objective, analysis):
                return True
        return False

    def _choose_step_lengths(self, free_set: FreeSet, step: Floats, analysis: SymbolicAnalysis) -> Floats:
        """Return the decreasing step lengths to try, which keep Θ well inside the positive definite cone.

        Among thousands of eigenvalues, one that nearly vanishes barely affects the objective, but Newton's
        method can then only double it in each step. So while the error is large, a length qualifies only if
        the next longer one also gives a positive definite Θ.
        """
        lengths = BACKTRACKING_FACTOR ** np.arange(-1, MAX_BACKTRACKING_STEPS)
        if self._error > 0.1:
            for index, length in enumerate(lengths):
                if factorize_sparse(self._add_step(free_set, length * step), self._pool, analysis):
                    return lengths[index + 1 :]
            return lengths[:0]
        return lengths[1:]

    def _add_step(self, free_set: FreeSet, step: Floats) -> sparse.csr_array:
        """Return Θ + `step` as a new matrix without explicit zeros."""
        theta = sparse.csr_array(
            (free_set.theta + step, free_set.columns.copy(), free_set.row_offsets.copy()), self._theta.shape
        )
        theta.eliminate_zeros()
        return theta

    def _try_iterate(
        self, theta: sparse.csr_array, max_objective: float, analysis: SymbolicAnalysis | None = None
    ) -> bool:
        """Move to `theta` if it is positive definite with an objective below `max_objective`.

        Return whether it is. Raise `NoSolutionError` if `theta` shows that no minimum can be reached.
        """
        factor = factorize_sparse(theta, self._pool, analysis)
        if not factor:
            return False
        linear_terms = self._problem.compute_linear_terms(theta)
        objective = linear_terms - factor.log_det
        if not objective < max_objective:
            return False
        # If a positive definite Θ has tr(SΘ) + Σ Λ |Θ| <= 0, the objective of tΘ is unbounded as t grows.
        is_unbounded = linear_terms <= 0
        if is_unbounded or theta.diagonal().max() > MAX_DIAGONAL:
            qualifier = "" if is_unbounded else " within float64 precision"
            raise NoSolutionError(
                f"The problem has no minimum{qualifier}: the covariance is too indefinite for this alpha, or "
                "singular on variables whose weights are zero or nearly zero. Use a larger alpha, and "
                "positive weights."
            )
        self._theta = theta
        self.objective = objective
        self._build_model(factor)
        return True

    def _build_model(self, factor: Cholesky) -> None:
        """Set W = Θ⁻¹ from the `factor` of Θ, select the free set, and build the quadratic model on it."""
        self._storage.dual[:] = 0
        write_inverse(self._storage.dual, factor, self._storage.size, self._pool)
        free_set = self._select_free_set()
        self._model = QuadraticModel(self._storage, self._theta, free_set, self._workspace, self._pool)
        zero_step = np.zeros_like(free_set.theta)
        self._error = self._model.compute_error(zero_step, zero_step)

    def _select_free_set(self) -> FreeSet:
        """Return the nonzero entries of Θ, each row's worst violators, and the transposes of those.

        Leaving out the other violators keeps the first steps from a cold start sparse.
        """
        storage = self._storage
        size = storage.size
        theta = get_csr_arrays(self._theta)
        entering_columns = np.full((size, MAX_CANDIDATES), -1, np.int32)
        find_entering_entries(storage, theta, self._workspace, entering_columns)
        i = np.nonzero(entering_columns >= 0)[0]
        j = entering_columns[entering_columns >= 0].astype(np.int64)
        flat_indices = np.unique(np.concatenate([i * size + j, j * size + i]))
        pattern = build_csr(
            np.concatenate([get_row_indices(self._theta), flat_indices // size]),
            np.concatenate([theta.columns, flat_indices % size]),
            np.concatenate([theta.values, np.zeros(len(flat_indices))]),
            size,
        )
        rows = get_row_indices(pattern)
        row_offsets, columns, values = get_csr_arrays(pattern)
        transpose_indices = np.argsort(columns, kind="stable")
        gradient = storage.covariance[rows, columns].astype(np.float64) - storage.dual[rows, columns]
        weights = np.where(rows == columns, 0, self._problem.penalty.compute_entries(rows, columns))
        return FreeSet(row_offsets, columns, transpose_indices, values, gradient, weights)


def _build_quic_solver(request: SolverRequest[GraphicalLassoProblem]) -> QuicSolver:
    storage, _ = request.acquire_storage()
    return QuicSolver(request.problem, storage, request.initial_precision, request.target_gap, request.pool)


QUIC = SolverEntry(
    name="quic",
    supports=lambda problem: isinstance(problem, GraphicalLassoProblem),
    estimate_memory=estimate_bytes_per_entry,
    build=_build_quic_solver,
    is_automatic=True,
    is_primal=True,
)
