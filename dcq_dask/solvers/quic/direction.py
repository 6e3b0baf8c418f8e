"""QUIC's Newton direction: the D that minimizes tr(GD) + ½ tr(WDWD) + Σ Λ |Θ + D| on the free set.

G = S - W is the gradient. Coordinate descent always decreases this model and identifies its zeros, but
converges slowly on correlated data. So between its passes, conjugate gradients (CG) minimize the model with
the signs of Θ + D fixed.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool, check_cancelled, make_slices
from dcq_dask.linalg import lapack
from dcq_dask.linalg.simd import STRIP, TILE, allocate_padded
from dcq_dask.linalg.sparse import get_csr_arrays
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.lasso_kernels import LassoWorkspace
from dcq_dask.solvers.quic.quic_kernels import (
    FreeSet,
    RowBlockFactors,
    apply_inverse_hessian,
    factor_row_blocks,
    multiply_hessian_strip,
    run_coordinate_descent_strip,
    solve_row_blocks,
)

MAX_ROUNDS = 6  # A round is one pass of coordinate descent followed by CG.
MAX_CG_RESTARTS = 5  # CG runs per round. Each one excludes the entries that changed sign in the last.
MAX_CG_STEPS = 150
# The block preconditioner is used up to this median block size. Blocks over twice this size are skipped.
MAX_MEDIAN_BLOCK_SIZE = 100
# In a refit, a direct solve follows if CG leaves more than this fraction of its error,
SLOW_CG_ERROR_FRACTION = 1e-2
MAX_DIRECT_UNKNOWNS = 12_000  # provided that there are at most this many unknowns.


class QuadraticModel:
    """The second-order model of the objective at `theta`, whose inverse W is in `storage`.

    Steps, residuals and masks are vectors over the entries of `free_set`.
    """

    def __init__(
        self,
        storage: DualStorage,
        theta: sparse.csr_array,
        free_set: FreeSet,
        workspace: LassoWorkspace,
        pool: ThreadPool,
    ) -> None:
        self.free_set = free_set
        self._storage = storage
        self._workspace = workspace
        self._pool = pool
        self._theta = get_csr_arrays(theta)
        self._diagonal = theta.diagonal()
        self._all_entries = np.ones(len(free_set.theta), bool)
        dtype = storage.dual.dtype
        self._thread_buffers = [
            (allocate_padded(TILE, STRIP, dtype), allocate_padded(STRIP, storage.size, dtype))
            for _ in range(pool.size)
        ]

    def _multiply_hessian(self, step: Floats, is_requested: Indices) -> Floats:
        """Return WDW for D = `step` where `is_requested`, and zero elsewhere."""
        product = np.zeros_like(step)
        first_rows = iter(range(0, self._storage.size, STRIP))  # The threads share this iterator.

        def multiply_strips(buffers: tuple[Floats, Floats]) -> None:
            for first_row in first_rows:
                multiply_hessian_strip(
                    self.free_set, step, is_requested, self._storage, first_row, *buffers, product
                )

        self._pool.map(multiply_strips, self._thread_buffers)
        return product

    def _apply_inverse_hessian(self, residual: Floats) -> Floats:
        """Return ΘRΘ on the free set, for R = `residual`."""
        product = np.empty_like(residual)
        apply_inverse_hessian(self.free_set, self._theta, residual, np.zeros(self._storage.size), product)
        return product

    def _build_preconditioner(self, is_active: Indices) -> Callable[[Floats], Floats]:
        """Return a function that approximates the inverse of the Hessian on the active entries.

        Solving each row's own block of W needs the fewest CG steps. If most rows are too long for that,
        nearly all entries are active, and Θ ⊗ Θ is nearly exact.
        """
        entries = np.flatnonzero(is_active)
        row_offsets = np.searchsorted(entries, self.free_set.row_offsets)
        block_sizes = np.diff(row_offsets)
        if np.median(block_sizes) > MAX_MEDIAN_BLOCK_SIZE:
            return lambda residual: self._apply_inverse_hessian(residual) * is_active
        is_factorized = block_sizes <= 2 * MAX_MEDIAN_BLOCK_SIZE
        factor_sizes = block_sizes * (block_sizes + 1) // 2 * is_factorized
        factor_offsets = np.concatenate([[0], np.cumsum(factor_sizes)])
        blocks = RowBlockFactors(row_offsets, entries, factor_offsets, np.empty(factor_offsets[-1]))
        factor_row_blocks(self._storage, self.free_set, blocks, self._workspace)

        def apply_blocks(residual: Floats) -> Floats:
            solution = np.zeros_like(residual)
            solve_row_blocks(blocks, self._diagonal, residual, self._workspace.scratch, solution)
            return (solution + solution[self.free_set.transpose_indices]) / 2

        return apply_blocks

    def compute_linear_decrease(self, step: Floats) -> float:
        """Return tr(GD) + Σ Λ (|Θ + D| - |Θ|) for D = `step`. It is negative for a descent direction."""
        free_set = self.free_set
        magnitude_changes = np.abs(free_set.theta + step) - np.abs(free_set.theta)
        return float(free_set.gradient @ step + free_set.weights @ magnitude_changes)

    def _evaluate_model(self, step: Floats, hessian_product: Floats) -> float:
        """Return the model's value at `step`, relative to D = 0. `hessian_product` is WDW."""
        return self.compute_linear_decrease(step) + step @ hessian_product / 2

    def compute_error(self, step: Floats, hessian_product: Floats) -> float:
        """Return tr((ΘR)²) for the model's minimum-norm subgradient R at `step`. `hessian_product` is WDW."""
        weights = self.free_set.weights
        slope = self.free_set.gradient + hessian_product
        signs = np.sign(self.free_set.theta + step)
        subgradient = np.where(signs, slope + signs * weights, slope - np.clip(slope, -weights, weights))
        return abs(float(subgradient @ self._apply_inverse_hessian(subgradient)))

    def _run_conjugate_gradients(
        self, residual: Floats, is_active: Indices, target_error: float, should_stop: Callable[[], bool]
    ) -> Floats:
        """Solve WXW = `residual` for X on the active entries, to a preconditioned error of `target_error`."""
        solution = np.zeros_like(residual)
        direction = np.zeros_like(residual)
        previous_error = np.inf
        apply_preconditioner = self._build_preconditioner(is_active)
        initial_error = float(residual @ apply_preconditioner(residual))
        is_refit = not self.free_set.weights.any()
        if is_refit:
            # `target_error` derives from `compute_error`, which is far too high when no entry can enter.
            target_error = min(target_error, 1e-3 * initial_error)
        for _ in range(MAX_CG_STEPS):
            preconditioned = apply_preconditioner(residual)
            error = float(residual @ preconditioned)
            if error <= target_error or should_stop():
                break
            direction = preconditioned + error / previous_error * direction
            previous_error = error
            hessian_product = self._multiply_hessian(direction, is_active)
            curvature = direction @ hessian_product
            if not curvature > 0:
                break
            step_length = error / curvature
            solution += step_length * direction
            residual = residual - step_length * hessian_product
        else:
            is_small = np.count_nonzero(is_active) + self._storage.size <= 2 * MAX_DIRECT_UNKNOWNS
            if is_refit and is_small and error > SLOW_CG_ERROR_FRACTION * initial_error:
                solution += self._solve_directly(residual, is_active)
        return solution

    def _solve_directly(self, residual: Floats, is_active: Indices) -> Floats:
        """Solve WXW = `residual` on the active entries by a dense Cholesky factor. Return 0 if that fails.

        Unlike CG, this is not slowed by an ill-conditioned Hessian.
        """
        free_set = self.free_set
        dual = self._storage.dual
        solution = np.zeros_like(residual)
        rows = np.repeat(np.arange(self._storage.size), np.diff(free_set.row_offsets))
        entries = np.flatnonzero(is_active & (rows <= free_set.columns))
        i = rows[entries]
        j = free_set.columns[entries]
        hessian = np.empty((len(entries), len(entries)))
        for panel in make_slices(len(entries), 64):
            # The Hessian between the entries (i, j) and (a, b) is W_ia W_jb + W_ib W_ja.
            w_i = dual[i[panel]].astype(np.float64)
            w_j = dual[j[panel]].astype(np.float64)
            a = i[panel.start :]
            b = j[panel.start :]
            hessian[panel, panel.start :] = w_i[:, a] * w_j[:, b] + w_i[:, b] * w_j[:, a]
        check_cancelled()
        if lapack.factorize_cholesky(hessian):
            values = residual[entries, None]
            lapack.solve_triangular(hessian, values, transposed=True)
            lapack.solve_triangular(hessian, values, transposed=False)
            solution[entries] = values[:, 0]
            solution[free_set.transpose_indices[entries]] += values[:, 0]
        return solution

    def _find_sign_changes(self, step: Floats, signs: Floats) -> Indices:
        """Return a mask of the penalized entries at which Θ + `step` has the opposite sign to `signs`."""
        return ((self.free_set.theta + step) * signs < 0) & (self.free_set.weights > 0)

    def _minimize_on_orthant(
        self, step: Floats, hessian_product: Floats, target_error: float, should_stop: Callable[[], bool]
    ) -> Floats:
        """Return a step no worse than `step`, in which each penalized entry has the same sign or is zero."""
        free_set = self.free_set
        initial_step = step
        signs = np.sign(free_set.theta + step)
        best_step = step
        best_value = self._evaluate_model(step, hessian_product)
        for restart in range(MAX_CG_RESTARTS):
            is_active = (free_set.theta + step != 0) | (free_set.weights == 0)
            residual = -(free_set.gradient + hessian_product + signs * free_set.weights) * is_active
            step = step + self._run_conjugate_gradients(residual, is_active, target_error, should_stop)
            if restart == 0:
                first_update = step - initial_step
            has_changed_sign = self._find_sign_changes(step, signs)
            step = np.where(has_changed_sign, -free_set.theta, step)
            hessian_product = self._multiply_hessian(step, self._all_entries)
            value = self._evaluate_model(step, hessian_product)
            if value < best_value:
                best_step = step
                best_value = value
            if not has_changed_sign.any():
                break
        if best_step is not initial_step:
            return best_step
        # Zeroing entries can cancel the decrease, but a small enough fraction of the first update decreases.
        for fraction in 0.25 ** np.arange(1, 6):
            step = initial_step + fraction * first_update
            step = np.where(self._find_sign_changes(step, signs), -free_set.theta, step)
            if self._evaluate_model(step, self._multiply_hessian(step, self._all_entries)) < best_value:
                return step
        return initial_step

    def minimize(self, target_error: float, should_stop: Callable[[], bool]) -> Floats:
        """Return a descent step, with `compute_error` at most `target_error` if `MAX_ROUNDS` suffice."""
        step = np.zeros_like(self.free_set.theta)
        tile, strip = self._thread_buffers[0]
        for _ in range(MAX_ROUNDS):
            for first_row in range(0, self._storage.size, STRIP):
                run_coordinate_descent_strip(self.free_set, step, self._storage, first_row, tile, strip)
            hessian_product = self._multiply_hessian(step, self._all_entries)
            if self.compute_error(step, hessian_product) <= target_error or should_stop():
                break
            step = self._minimize_on_orthant(step, hessian_product, target_error / 4, should_stop)
        return step
