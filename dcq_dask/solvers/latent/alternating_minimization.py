"""Solving the latent-variable problem by alternating sweeps with a generalized eigenproblem.

The model's covariance is Σ + BBᵀ, where Σ is the inverse of the sparse precision A, and the columns of B are
the factor patterns. For a fixed B, Σ solves the graphical lasso on S - BBᵀ. For a fixed Σ, B comes from the
eigenpairs of (S - M) x = λ Σ x with λ > 1, where the diagonal matrix M weights the trace penalty.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool, make_slices
from dcq_dask.linalg.dense import multiply_dense
from dcq_dask.linalg.eigen import MatrixProduct, compute_leading_eigenpairs
from dcq_dask.linalg.sparse import get_row_indices, scale_symmetric
from dcq_dask.problems.latent import LatentDual, LatentProblem
from dcq_dask.problems.penalty import WeightTile
from dcq_dask.solvers.dual_storage import (
    allocate_storage,
    estimate_bytes_per_entry,
    fill_storage,
    select_covariance_source,
)
from dcq_dask.solvers.entry import SolverEntry
from dcq_dask.solvers.latent.anderson import AndersonAccelerator
from dcq_dask.solvers.loop import SingleTaskSolver
from dcq_dask.solvers.sweep_entry import build_dense_sweep_solver

EXTRA_EIGENVECTORS = 4  # Eigenvectors that are tracked beyond the rank, so that a new factor is detected.
WARM_EIGENSOLVER_STEPS = 3
COLD_EIGENSOLVER_STEPS = 8  # Used if more than two vectors start from random values.
SWEEP_ERROR_REDUCTION = 0.1  # Sweeps for one B end once their error has fallen by this factor.
MAX_SWEEPS_PER_STEP = 8
MIN_VARIANCE_FRACTION = 0.2  # An update of B must leave this fraction of each variance in Σ.
MAX_ERROR_GROWTH = 30  # A step that multiplies the error by more than this is rejected.
MAX_EXTRAPOLATION_ERROR = 0.05  # Per variable. Above this, an increasing error resets the acceleration.
GAP_OVERESTIMATE_FACTOR = 10  # A certificate costs as much as many steps, so the gap estimate is kept high.
MAX_STALLED_STEPS = 50  # Consecutive steps that do not halve the error.
MIN_STEP_SIZE = 0.02  # A smaller step size of the accelerator counts as a stall.


def _compute_gram_entries(factor: Floats, rows: Indices, columns: Indices) -> Floats:
    """Return `(factor @ factor.T)[rows, columns]`, in batches that bound the memory."""
    batches = make_slices(len(rows), 8192)
    return np.concatenate(
        [np.einsum("ij,ij->i", factor[rows[batch]], factor[columns[batch]]) for batch in batches]
    )


class AlternatingSolver(SingleTaskSolver[LatentProblem]):
    """Alternating minimization over Σ and B, with Anderson acceleration of B.

    Its storage holds the graphical lasso on S - BBᵀ, rescaled to a unit diagonal. B starts from Σ = I, and so
    as large as it can be. From a small B, A would absorb the factors and release them only slowly.
    """

    def __init__(
        self, problem: LatentProblem, dtype: np.dtype[Any], start: sparse.csr_array | None, pool: ThreadPool
    ) -> None:
        super().__init__(problem, pool)
        self._storage = allocate_storage(problem, dtype)
        self._start = start
        self._rng = np.random.default_rng(0)
        self._accelerator = AndersonAccelerator()
        self._trace_weights = problem.trace_weights[:, None]
        self._eigenvectors = np.empty((problem.size, 0))
        self._patterns = np.empty((problem.size, 0))  # The B from the last eigenproblem.
        self._standard_deviations = np.ones(problem.size)  # The square roots of Σ's diagonal.
        self._error = np.inf  # The estimated gap after the last step.
        self._min_error = np.inf
        self._stalled_step_count = 0
        self._update_patterns(lambda columns: columns)
        self._apply_patterns(self._patterns, reset_dual=True)

    @property
    def _is_stalled(self) -> bool:
        return (
            self._stalled_step_count >= MAX_STALLED_STEPS
            or self._accelerator.step_size < MIN_STEP_SIZE
            or self._error > MAX_ERROR_GROWTH**2 * max(self._min_error, 1e-4 * self._storage.size)
        )

    @property
    def edge_count(self) -> int:
        return self._sweep_solver.edge_count

    def get_precision(self) -> sparse.csr_array:
        return scale_symmetric(self._sweep_solver.get_precision(), 1 / self._standard_deviations)

    def get_dual(self) -> LatentDual:
        return LatentDual(self._compute_dual_tile, self._eigenvectors)

    def _compute_dual_tile(self, rows: slice, columns: slice) -> Floats:
        """Return a tile of the dual iterate W = Σ + BBᵀ."""
        deviations = self._standard_deviations
        sigma = self._storage.dual[rows, columns] * np.outer(deviations[rows], deviations[columns])
        return sigma + self._patterns[rows] @ self._patterns[columns].T

    def _multiply_sigma(self, columns: Floats) -> Floats:
        """Return Σ @ `columns`."""
        size = self._storage.size
        deviations = self._standard_deviations[:, None]
        return deviations * multiply_dense(self._storage.dual[:size, :size], deviations * columns, self._pool)

    def _compute_shifted_diagonals(self, eigenvalues: Floats) -> Floats:
        """Return the diagonal of max(λ, 1) Σ + M, as one column for each λ in `eigenvalues`."""
        return self._trace_weights + np.outer(self._standard_deviations**2, eigenvalues.clip(1))

    def _update_patterns(self, multiply_sigma: MatrixProduct) -> None:
        """Set B from the eigenpairs of (S - M) x = λ Σ x with λ > 1, starting from the last eigenvectors.

        The number of eigenvectors doubles until the smallest λ is at most 1.
        """
        size = self._storage.size
        rank = self._patterns.shape[1]
        vector_count = min(rank + EXTRA_EIGENVECTORS + rank // 4, size)
        step_count = WARM_EIGENSOLVER_STEPS
        while True:
            missing_count = vector_count - self._eigenvectors.shape[1]
            if missing_count > 0:
                noise = self._problem.covariance.multiply(self._rng.standard_normal((size, missing_count)))
                noise += 1e-3 * np.abs(noise).mean() * self._rng.standard_normal(noise.shape)
                self._eigenvectors = np.hstack([self._eigenvectors, noise])
                step_count = COLD_EIGENSOLVER_STEPS if missing_count > 2 else WARM_EIGENSOLVER_STEPS
            eigenvalues, self._eigenvectors, images = compute_leading_eigenpairs(
                self._problem.multiply_shifted_covariance,
                self._eigenvectors[:, :vector_count],
                step_count,
                multiply_sigma,
                self._compute_shifted_diagonals,
            )
            if eigenvalues[-1] <= 1 or vector_count == size:
                break
            vector_count = min(2 * vector_count, size)
        is_factor = eigenvalues > 1
        self._eigenvalues = eigenvalues[is_factor]
        self._patterns = images[:, is_factor] * (np.sqrt(self._eigenvalues - 1) / self._eigenvalues)

    def _apply_patterns(self, patterns: Floats, reset_dual: bool) -> None:
        """Fill the storage with the problem on S - BBᵀ for B = `patterns`.

        Rows of B are scaled down where they would leave too little variance in Σ. If `reset_dual`, the
        correlation matrix of Σ restarts from the identity. Otherwise it is retained, so Σ stays positive
        definite, and later sweeps make it feasible.
        """
        storage = self._storage
        problem = self._problem
        dtype = storage.dual.dtype
        factor_variances = np.einsum("ij,ij->i", patterns, patterns)
        min_variances = 0 if reset_dual else MIN_VARIANCE_FRACTION * self._standard_deviations**2
        capped_variances = np.minimum(factor_variances, 1 - min_variances - 1e-9)
        row_scales = np.sqrt(capped_variances / factor_variances.clip(1e-300))
        self._applied_patterns = patterns * row_scales[:, None]
        self._standard_deviations = np.sqrt(1 - capped_variances)
        source = select_covariance_source(problem, dtype)
        factors = (1 / self._standard_deviations).astype(dtype)
        applied_patterns = self._applied_patterns.astype(dtype)

        def read_covariance(rows: slice, columns: slice) -> Floats:
            tile = source.compute_tile(rows, columns)
            tile -= applied_patterns[rows] @ applied_patterns[columns].T
            tile *= factors[rows, None] * factors[columns]
            return tile

        def read_weights(rows: slice, columns: slice) -> WeightTile:
            scales, table = problem.penalty.compute_tile(rows, columns)
            return WeightTile(scales * factors[rows], table * factors[columns])

        fill_storage(storage, read_covariance, read_weights, self._pool)
        if reset_dual:
            storage.dual[:] = 0
            np.fill_diagonal(storage.dual[: storage.size], 1)
            self._sweep_solver = build_dense_sweep_solver(problem, storage, self._start, self._pool)
        else:
            self._sweep_solver.restart()

    def _damp_patterns(self) -> tuple[Floats, float]:
        """Return the next B, and an estimate of the gap that is due to its difference from the applied B.

        If B explains more of a variable's variance, Σ shrinks there, and the next B explains far less. That
        feedback overshoots, but it is mostly local, so a separate Newton step for each variable corrects it.
        """
        precision = self.get_precision()
        patterns = self._patterns
        rows = get_row_indices(precision)
        columns = precision.indices
        new_entries = _compute_gram_entries(patterns, rows, columns)
        old_entries = _compute_gram_entries(self._applied_patterns, rows, columns)
        new_variances = new_entries[rows == columns]
        old_variances = old_entries[rows == columns]

        cosines = new_entries / np.sqrt(new_variances[rows] * new_variances[columns]).clip(1e-300)
        cosine_matrix = sparse.csr_array((cosines, columns, precision.indptr), precision.shape)
        neighbor_sums = cosine_matrix @ self._eigenvectors[:, : len(self._eigenvalues)]
        shifted_diagonals = self._compute_shifted_diagonals(self._eigenvalues)
        response = np.sqrt(self._eigenvalues) * neighbor_sums * self._trace_weights / shifted_diagonals
        damping = 1 / (1 + 2 * np.abs(patterns * response).sum(axis=1))

        scales = precision.diagonal() * damping
        pattern_error = float((new_entries - old_entries) ** 2 @ (scales[rows] * scales[columns])) / 2
        damped_variances = old_variances + damping * (new_variances - old_variances)
        row_scales = np.sqrt(damped_variances / new_variances.clip(1e-300))
        return patterns * row_scales[:, None], pattern_error

    def _run_sweeps(self, should_stop: Callable[[], bool]) -> float:
        """Sweep Σ for the applied B, and return the estimated gap of that subproblem.

        Return infinity if the error is so large that this B allows no positive definite Σ, or barely one.
        """
        max_error = MAX_ERROR_GROWTH * max(self._error, 0.01 * self._storage.size)
        error = self._sweep_solver.advance(should_stop)
        target_error = SWEEP_ERROR_REDUCTION * min(error, self._error)
        sweep_count = 1
        while target_error < error < max_error and sweep_count < MAX_SWEEPS_PER_STEP and not should_stop():
            error = self._sweep_solver.advance(should_stop)
            sweep_count += 1
        return error if error < max_error else np.inf

    def _run_step(self, should_stop: Callable[[], bool]) -> tuple[Floats, float]:
        """Update Σ, then return the next B and the estimated gap, which is infinite if Σ is near singular."""
        sweep_error = self._run_sweeps(should_stop)
        if sweep_error < np.inf:
            with suppress(np.linalg.LinAlgError):
                self._update_patterns(self._multiply_sigma)
                next_patterns, pattern_error = self._damp_patterns()
                error = sweep_error + pattern_error if pattern_error < np.inf else np.inf
                return next_patterns, error
        return self._applied_patterns, np.inf

    def advance(self, should_stop: Callable[[], bool]) -> float:
        size = self._storage.size
        is_first_step = self._error == np.inf
        if not is_first_step and (self._patterns.size or self._applied_patterns.size):
            self._apply_patterns(self._accelerator.compute_next_iterate(), reset_dual=False)
        next_patterns, error = self._run_step(should_stop)
        max_error = MAX_ERROR_GROWTH * max(self._error, 1e-3 * size)
        while error > max_error and not (self._is_stalled or should_stop()):
            self._accelerator.backtrack()
            self._apply_patterns(self._accelerator.compute_next_iterate(), reset_dual=error == np.inf)
            next_patterns, error = self._run_step(should_stop)
        if error == np.inf:
            self.termination_status = "stalled"
            return np.inf
        self._accelerator.record(self._applied_patterns, next_patterns, self._eigenvectors)
        # Far from the optimum, the iteration is too nonlinear to extrapolate.
        if error > max(self._error, MAX_EXTRAPOLATION_ERROR * size):
            self._accelerator.backtrack()
        self._error = max(error, 1e-300)
        if error < self._min_error / 2:
            self._min_error = error
            self._stalled_step_count = 0
        else:
            self._stalled_step_count += 1
        self.termination_status = "stalled" if self._is_stalled else None
        return GAP_OVERESTIMATE_FACTOR * error


ALTERNATING_MINIMIZATION = SolverEntry(
    name="sweep",
    supports=lambda problem: isinstance(problem, LatentProblem),
    estimate_memory=estimate_bytes_per_entry,
    build=lambda request: AlternatingSolver(
        request.problem, request.dtype, request.initial_precision, request.pool
    ),
    is_automatic=True,
    retries_in_float64=False,
)
