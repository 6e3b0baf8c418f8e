"""Kernels for QUIC's quadratic model: products with its Hessian W ⊗ W, coordinate descent, preconditioners.

D is the Newton step. Like other symmetric matrices here, it is a vector over the entries of a `FreeSet`.
"""

from typing import NamedTuple

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, signed, subroutine, uint
from dcq_dask.linalg.simd import (
    STRIP,
    TILE,
    load_vector,
    make_zero_vector,
    prefetch,
    store_vector,
    sum_lanes,
    transpose_tile,
)
from dcq_dask.linalg.sparse import CsrArrays
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.lasso_kernels import LassoWorkspace, factorize_support, find_violators


class FreeSet(NamedTuple):
    """The entries of Θ that a Newton step may change, as a symmetric CSR pattern with sorted columns."""

    row_offsets: Indices
    columns: Indices
    transpose_indices: Indices  # For each entry (j, i), the index of the entry (i, j).
    theta: Floats  # Θ
    gradient: Floats  # S - W
    weights: Floats  # Λ, with zeros on the diagonal.


@kernel
def find_entering_entries(
    storage: DualStorage, theta: CsrArrays, workspace: LassoWorkspace, entering_columns: Indices
) -> None:
    """Write to `entering_columns[j]` the zeros in row j of Θ whose gradients most exceed their weights.

    The remainder of each row of `entering_columns` is left unchanged.
    """
    for j in range(len(entering_columns)):
        support_size = theta.indptr[j + 1] - theta.indptr[j]
        for i in range(support_size):
            workspace.support[i] = theta.columns[theta.indptr[j] + i]
        for column in range(0, storage.size, STRIP):
            store_vector(workspace.fitted, (0, column), load_vector(storage.dual, (j, column), STRIP))
        candidate_count = find_violators(storage, workspace, support_size, j, 0.0)
        for i in range(candidate_count):
            entering_columns[j, i] = workspace.candidates[i]


@subroutine
def _multiply_strip(
    free_set: FreeSet, step: Floats, storage: DualStorage, first_row: int, tile: Floats, out: Floats
) -> None:
    """Write `STRIP` rows of WD, from `first_row` on, to `out`. They are computed as columns of DW."""
    for tile_start in range(0, storage.size, TILE):
        for row in range(tile_start, tile_start + TILE):
            prefetch(storage.dual, (row + 8 * TILE, first_row), STRIP)
            product = make_zero_vector(storage.dual, STRIP)
            if row < storage.size:
                for entry in range(uint(free_set.row_offsets[row]), uint(free_set.row_offsets[row + 1])):
                    if step[entry] != 0:
                        source = load_vector(storage.dual, (free_set.columns[entry], first_row), STRIP)
                        product = product + source * step[entry]
            store_vector(tile, (row - tile_start, 0), product)
        for column in range(0, STRIP, TILE):
            transpose_tile(tile, (0, column), out, (column, tile_start))


@subroutine
def _multiply_rows(storage: DualStorage, i: int, strip: Floats, strip_row: int) -> float:
    """Return the dot product of row i of W with `strip[strip_row]`."""
    sums = make_zero_vector(storage.dual, STRIP)
    for column in range(0, storage.size, STRIP):
        dual = load_vector(storage.dual, (i, column), STRIP)
        sums = sums + dual * load_vector(strip, (strip_row, column), STRIP)
    return sum_lanes(sums)


@kernel
def multiply_hessian_strip(
    free_set: FreeSet,
    step: Floats,
    is_requested: Indices,
    storage: DualStorage,
    first_row: int,
    tile: Floats,
    strip: Floats,
    out: Floats,
) -> None:
    """Write entries of WDW to `out`, for `STRIP` rows from `first_row` on.

    It computes the entries up to the diagonal where `is_requested`, and copies each to its transpose.
    `tile` and `strip` are scratch arrays.
    """
    _multiply_strip(free_set, step, storage, first_row, tile, strip)
    for j in range(first_row, min(first_row + STRIP, storage.size)):
        for entry in range(free_set.row_offsets[j], free_set.row_offsets[j + 1]):
            if free_set.columns[entry] <= j and is_requested[entry]:
                value = _multiply_rows(storage, signed(free_set.columns[entry]), strip, j - first_row)
                out[entry] = value
                out[free_set.transpose_indices[entry]] = value


@kernel
def run_coordinate_descent_strip(
    free_set: FreeSet, step: Floats, storage: DualStorage, first_row: int, tile: Floats, strip: Floats
) -> None:
    """Minimize the model along each free entry, up to the diagonal, of `STRIP` rows from `first_row` on.

    With the curvature h = W_ii W_jj + W_ij² (W_ii² on the diagonal) and the slope g = (S - W + WDW)_ij, it
    updates `step` in place so that (Θ + D)_ij = soft_threshold((Θ + D)_ij - g / h, Λ_ij / h).
    `tile` and `strip` are scratch arrays. `strip` holds the rows of WD, and is updated with D.
    """
    dual = storage.dual
    stop = min(first_row + STRIP, storage.size)
    _multiply_strip(free_set, step, storage, first_row, tile, strip)
    for j in range(first_row, stop):
        for entry in range(free_set.row_offsets[j], free_set.row_offsets[j + 1]):
            i = signed(free_set.columns[entry])
            if i > j:
                break
            curvature = dual[i, i] * dual[j, j] + (dual[j, i] ** 2 if i != j else 0.0)
            slope = free_set.gradient[entry] + _multiply_rows(storage, i, strip, j - first_row)
            unpenalized = free_set.theta[entry] + step[entry] - slope / curvature
            magnitude = max(abs(unpenalized) - free_set.weights[entry] / curvature, 0.0)
            new_step = (magnitude if unpenalized > 0 else -magnitude) - free_set.theta[entry]
            change = new_step - step[entry]
            step[entry] = new_step
            step[free_set.transpose_indices[entry]] = new_step
            if change != 0:
                for row in range(j, stop):
                    strip[row - first_row, i] += change * dual[j, row]
                    strip[row - first_row, j] += change * dual[i, row] if i != j else 0.0


@kernel
def apply_inverse_hessian(
    free_set: FreeSet, theta: CsrArrays, residual: Floats, scratch: Floats, out: Floats
) -> None:
    """Write ΘRΘ on the free set to `out`, where R is `residual`. `scratch` must hold p zeros.

    This is the exact inverse of the Hessian W ⊗ W if every entry is free.
    """
    for j in range(len(scratch)):
        for theta_entry in range(uint(theta.indptr[j]), uint(theta.indptr[j + 1])):
            a = theta.columns[theta_entry]
            for entry in range(uint(free_set.row_offsets[a]), uint(free_set.row_offsets[a + 1])):
                scratch[uint(free_set.columns[entry])] += theta.values[theta_entry] * residual[entry]
        for entry in range(free_set.row_offsets[j], free_set.row_offsets[j + 1]):
            i = free_set.columns[entry]
            if i > j:
                break
            value = 0.0
            for theta_entry in range(uint(theta.indptr[i]), uint(theta.indptr[i + 1])):
                value += theta.values[theta_entry] * scratch[uint(theta.columns[theta_entry])]
            out[entry] = value
            out[free_set.transpose_indices[entry]] = value
        scratch[:] = 0


class RowBlockFactors(NamedTuple):
    """A block Jacobi preconditioner: for each row, the Cholesky factor of W on the row's active columns."""

    row_offsets: Indices  # Into `entries`.
    entries: Indices  # The active entries, as indices into the free set.
    factor_offsets: Indices  # Into `factors`. A row with an empty range has the identity as its factor.
    factors: Floats  # Upper triangles, packed by rows, with reciprocals on the diagonal.


@kernel
def factor_row_blocks(
    storage: DualStorage, free_set: FreeSet, blocks: RowBlockFactors, workspace: LassoWorkspace
) -> None:
    """Fill `blocks.factors`. A block that is not positive definite gets the identity."""
    for j in range(storage.size):
        offset = blocks.factor_offsets[j]
        block_size = blocks.row_offsets[j + 1] - blocks.row_offsets[j]
        if blocks.factor_offsets[j + 1] > offset:
            for i in range(block_size):
                workspace.support[i] = free_set.columns[blocks.entries[blocks.row_offsets[j] + i]]
            is_definite = factorize_support(storage.dual, workspace, block_size)
            for i in range(block_size):
                blocks.factors[offset] = workspace.inverse_pivots[i] if is_definite else 1.0
                for column in range(i + 1, block_size):
                    value = workspace.factor[uint(i), uint(column)] if is_definite else 0.0
                    blocks.factors[uint(offset + column - i)] = value
                offset += block_size - i


@kernel
def solve_row_blocks(
    blocks: RowBlockFactors, scales: Floats, residual: Floats, scratch: Floats, out: Floats
) -> None:
    """Write scales[j] W[N, N]⁻¹ residual[j, N] to `out` for each row j, where N is its active columns."""
    factors = blocks.factors
    for j in range(len(scales)):
        start = blocks.row_offsets[j]
        block_size = blocks.row_offsets[j + 1] - start
        offset = blocks.factor_offsets[j]
        for i in range(block_size):
            scratch[uint(i)] = residual[uint(blocks.entries[uint(start + i)])]
        if blocks.factor_offsets[j + 1] > offset:
            for i in range(block_size):  # Forward substitution.
                value = scratch[uint(i)] * factors[uint(offset)]
                scratch[uint(i)] = value
                for distance in range(uint(1), uint(block_size - i)):
                    scratch[uint(i) + distance] -= factors[uint(offset) + distance] * value
                offset += block_size - i
            for i in range(block_size - 1, -1, -1):  # Back substitution.
                offset -= block_size - i
                value = scratch[uint(i)]
                for distance in range(uint(1), uint(block_size - i)):
                    value -= factors[uint(offset) + distance] * scratch[uint(i) + distance]
                scratch[uint(i)] = value * factors[uint(offset)]
        for i in range(block_size):
            out[uint(blocks.entries[uint(start + i)])] = scales[j] * scratch[uint(i)]
