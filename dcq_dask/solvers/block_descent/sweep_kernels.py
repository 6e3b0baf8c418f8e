"""The row updates W_j += ω (Wβ - W_j) of a sequential sweep, which solves one lasso at a time."""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, signed, subroutine
from dcq_dask.linalg.simd import (
    STRIP,
    TILE,
    load_vector,
    make_zero_vector,
    store_vector,
    sum_lanes,
    transpose_tile,
)
from dcq_dask.solvers.dual_storage_kernels import DualStorage, get_weight
from dcq_dask.solvers.lasso_kernels import (
    LassoWorkspace,
    refresh_row,
    solve_lasso,
)


class Regressions(NamedTuple):
    """The lasso solutions of some variables. The first three fields are in CSR format."""

    row_offsets: Indices
    support: Indices
    beta: Floats
    diagonal: Floats  # Θ_jj for each row.
    ill_conditioned: Indices  # 1 for each row on which coordinate descent has failed to converge.


@subroutine
def compute_safe_step(omega: float, schur: float, overshoot: float) -> float:
    """Return the relaxation factor nearest to `omega` that keeps W well inside the positive definite cone.

    With q = `schur` = W_jj - βᵀw and c = `overshoot` = βᵀ(w_old - w), a step ω leaves a Schur complement
    of at least ω ((2 - ω) q + 2 (ω - 1) c).
    """
    if schur > 0:
        if overshoot < 0:
            return min(omega, 1 + 0.9 * schur / (schur - 2 * overshoot))
        return omega
    if schur > overshoot:
        return min(1.0, (schur - overshoot) / (schur - 2 * overshoot))
    return 0.0


@subroutine
def relax_row(dual: Floats, size: int, j: int, fitted: Floats, step: float, is_last: bool) -> float:
    """Apply W_j += step (fitted - W_j) to row and column j. Return |fitted - W_j|² for the old row.

    Outside the diagonal tile, the columns are written only once a whole tile of rows is updated, or after the
    row that `is_last` in its band. See `refresh_row`.
    """
    squares = make_zero_vector(dual, STRIP)
    for column in range(0, size, STRIP):
        old_values = load_vector(dual, (j, column), STRIP)
        change = load_vector(fitted, (0, column), STRIP) - old_values
        store_vector(dual, (j, column), old_values + change * step)
        squares = squares + change * change
    tile_start = j - j % TILE
    for row in range(tile_start, tile_start + TILE):
        dual[row, j] = dual[j, row]
    if j + 1 == tile_start + TILE:
        for column in range(0, size, TILE):
            if column != tile_start:
                transpose_tile(dual, (tile_start, column), dual, (column, tile_start))
    elif is_last:
        for a in range(size):
            refresh_row(dual, a, j + 1)
    return float(sum_lanes(squares))


@kernel
def update_rows(
    storage: DualStorage,
    workspace: LassoWorkspace,
    first_row: int,
    old: Regressions,
    new: Regressions,
    omega: float,
    tolerance: float,
) -> float:
    """Solve the lasso and update the row of W for each variable of the band that starts at `first_row`.

    The lassos start from `old`, and their solutions are written to `new`.
    Return the band's residual, Σ_j |Θ_jj (w - w_old)|².
    """
    dual = storage.dual
    fitted = workspace.fitted
    row_count = len(old.diagonal)
    min_tolerance = 2.0 * np.finfo(dual.dtype).eps
    residual = 0.0
    for row in range(row_count):
        j = first_row + row
        support_size = 0
        for entry in range(old.row_offsets[row], old.row_offsets[row + 1]):
            if get_weight(storage, j, old.support[entry]) < np.inf:  # A warm start may hold forbidden edges.
                workspace.support[support_size] = old.support[entry]
                workspace.beta[support_size] = old.beta[entry]
                support_size += 1
        row_tolerance = max(tolerance / old.diagonal[row], min_tolerance)
        support_size = solve_lasso(
            storage, workspace, signed(support_size), j, new.ill_conditioned[row:], row_tolerance
        )

        explained_variance = 0.0
        offset = new.row_offsets[row]
        for i in range(support_size):
            new.support[offset + i] = workspace.support[i]
            new.beta[offset + i] = workspace.beta[i]
            explained_variance += workspace.beta[i] * fitted[0, workspace.support[i]]
        new.row_offsets[row + 1] = offset + support_size
        overshoot = fitted[0, j] - explained_variance
        step_size = compute_safe_step(omega, 1 - explained_variance, overshoot)
        new.diagonal[row] = 1 / (1 - explained_variance) if explained_variance < 1 else old.diagonal[row]

        fitted[0, j] = 1
        squared_change = relax_row(dual, storage.size, j, fitted, step_size, row + 1 == row_count)
        residual += squared_change * new.diagonal[row] ** 2
    return residual
