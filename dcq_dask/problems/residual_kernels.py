"""numba kernels that make the dual W feasible and compute ν² = tr((ΘW - I)²), which bounds the duality gap.

`graphical_lasso` derives the bound. `theta` is the precision Θ, and `dual` holds the panels of W from
`first_panel` on, in float32 or float64. `e` indexes a stored entry of Θ, and `r` and `c` are the row and
column within a tile.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import jitable, kernel, uint
from dcq_dask.linalg.panel_kernels import transpose_square
from dcq_dask.linalg.simd import (
    PANEL_WIDTH,
    PREFETCH_DISTANCE,
    abs_lanes,
    convert_vector,
    load_vector,
    make_zero_vector,
    mask_greater,
    prefetch,
    store_vector,
    sum_lanes,
)
from dcq_dask.linalg.sparse import CsrArrays
from dcq_dask.problems.penalty import WeightTile

EPS = float(np.finfo(np.float64).eps)
MAX_CERTIFIABLE_GAP = 0.3  # The bound needs ν < 1, so ν² / 2 must be about this small.
# A bound on the relative error of a sum of 1,024 products of two values that were rounded to float32.
PRODUCT_ERROR = 40 * float(np.finfo(np.float32).eps)


class DualCorrections(NamedTuple):
    """Entries of W in coordinate form, with the replacement values that make W feasible."""

    rows: Indices
    columns: Indices
    values: Floats


@kernel
def find_corrections(
    dual: Floats,
    first_panel: int,
    theta: CsrArrays,
    tile: Floats,
    max_error: float,
    weights: WeightTile,
    corner: tuple[int, int],
    corrections: DualCorrections,
) -> int:
    """Find the entries of a tile that are edges of Θ or may violate |W - S| <= Λ.

    `corner` is the tile's first row and column, which must start a panel. A row that crosses the diagonal
    ends before it. `tile` holds S with an error of at most `max_error`, and is overwritten. The entries are
    written to `corrections`, with sign(Θ_ij) as their value. Return their number.
    """
    count = 0
    scales = weights.scales
    table = weights.table
    row_start, column_start = corner
    for r in range(len(tile)):
        i = row_start + r
        table_row = min(r, len(table) - 1)
        width = i - column_start if 0 <= i - column_start < tile.shape[1] else tile.shape[1]
        for e in range(theta.indptr[i], theta.indptr[i + 1]):
            tile_column = theta.columns[e] - column_start
            if 0 <= tile_column < width and theta.values[e] != 0:
                corrections.rows[count] = i
                corrections.columns[count] = column_start + tile_column
                corrections.values[count] = 1.0 if theta.values[e] > 0 else -1.0
                count += 1
                tile[r, tile_column] = np.nan  # Comparisons with NaN are false, so the scan skips this entry.
        for start in range(0, width, PANEL_WIDTH):
            values = dual[uint((column_start + start) // PANEL_WIDTH - first_panel), uint(i)]
            if start + PANEL_WIDTH <= width:
                covariance = convert_vector(load_vector(tile, (r, start), PANEL_WIDTH), table)
                distances = abs_lanes(convert_vector(load_vector(values, 0, PANEL_WIDTH), table) - covariance)
                bounds = load_vector(table, (table_row, start), PANEL_WIDTH) * scales[r]
                if not mask_greater(distances + max_error, bounds):
                    continue
            for c in range(start, min(start + PANEL_WIDTH, width)):
                if (
                    abs(np.float64(values[c - start]) - tile[r, c]) + max_error
                    > scales[r] * table[table_row, c]
                ):
                    corrections.rows[count] = i
                    corrections.columns[count] = column_start + c
                    corrections.values[count] = 0.0
                    count += 1
    return count


@jitable
def project_dual_entry(value: float, covariance: float, weight: float, sign: float) -> float:
    """Return the face S_ij + sign * Λ_ij of the box or, if `sign` is 0, `value` clipped to the box."""
    if sign:
        return covariance + sign * weight
    return min(max(value, covariance - weight), covariance + weight)


@kernel
def project_corrections(
    dual: Floats, first_panel: int, corrections: DualCorrections, covariances: Floats, weights: Floats
) -> None:
    """Replace the signs from `find_corrections` by feasible values, given S and Λ at those entries."""
    for k in range(len(covariances)):
        j = corrections.columns[k]
        value = np.float64(dual[j // PANEL_WIDTH - first_panel, corrections.rows[k], j % PANEL_WIDTH])
        corrections.values[k] = project_dual_entry(value, covariances[k], weights[k], corrections.values[k])


@kernel
def swap_corrections(dual: Floats, first_panel: int, corrections: DualCorrections) -> float:
    """Swap the values of `corrections` with those in W, so that a second call undoes the first.

    Each entry and its transposed entry are written if they are in `dual`. Return a bound on the squared
    Frobenius distance between the stored W and the exact values, which its dtype may not represent.
    """
    squared_error = 0.0
    for k in range(len(corrections.values)):
        i = corrections.rows[k]
        j = corrections.columns[k]
        value = corrections.values[k]
        for is_transposed in range(1 if i == j else 2):
            row, column = (j, i) if is_transposed else (i, j)
            panel = column // PANEL_WIDTH - first_panel
            if 0 <= panel < len(dual):
                corrections.values[k] = dual[panel, row, column % PANEL_WIDTH]
                dual[panel, row, column % PANEL_WIDTH] = value
                error = abs(value - dual[panel, row, column % PANEL_WIDTH]) + 2 * EPS * (abs(value) + 1)
                squared_error += error**2
    return squared_error


@kernel
def bound_nu(theta: CsrArrays, squared_residual: float, squared_error: float) -> float:
    """Return an upper bound on ν, from ν² for a W whose squared Frobenius error is at most `squared_error`.

    ν is a norm of W - Θ⁻¹, in which a perturbation C has a size of at most |Θ|₂ |C|_F. |Θ|₂ is bounded by
    both the largest absolute row sum and the Frobenius norm.
    """
    max_row_sum = 0.0
    squared_norm = 0.0
    for i in range(len(theta.indptr) - 1):
        row_sum = 0.0
        for e in range(theta.indptr[i], theta.indptr[i + 1]):
            row_sum += abs(theta.values[e])
            squared_norm += theta.values[e] ** 2
        max_row_sum = max(max_row_sum, row_sum)
    return float(
        np.sqrt(abs(squared_residual)) + min(max_row_sum, np.sqrt(squared_norm)) * np.sqrt(squared_error)
    )


@jitable
def compute_gap_bound(nu: float) -> float:
    """Return the bound -ν - log(1 - ν) on the duality gap for a definite Θ, or infinity unless ν < 1."""
    return float(max(-nu - np.log1p(-nu), nu**2 / 2)) if nu < 1 else np.inf


@kernel
def compute_residual_block(
    theta: CsrArrays,
    dual: Floats,
    first_panel: int,
    row_panels: Indices,
    column_panels: Indices,
    block: Floats,
) -> None:
    """Write the tile of ΘW - I in `row_panels[k]` and `column_panels[t]` to `block[t, k]`, for all k and t.

    The sums are in float64, and only the results are rounded to the dtype of `block`.
    """
    size = len(theta.indptr) - 1
    last_entry = uint(theta.indptr[size] - 1)
    for t in range(len(column_panels)):
        panel = dual[column_panels[t] - first_panel]
        for k in range(len(row_panels)):
            for r in range(PANEL_WIDTH):
                i = row_panels[k] * PANEL_WIDTH + r
                product = make_zero_vector(theta.values, PANEL_WIDTH)
                for e in range(uint(theta.indptr[min(i, size)]), uint(theta.indptr[min(i + 1, size)])):
                    next_row = theta.columns[min(e + uint(PREFETCH_DISTANCE), last_entry)]
                    prefetch(panel, (uint(next_row), 0), PANEL_WIDTH)
                    source = load_vector(panel, (uint(theta.columns[e]), 0), PANEL_WIDTH)
                    product = product + convert_vector(source, theta.values) * theta.values[e]
                store_vector(block, (t, k, r, 0), convert_vector(product, block))
                if row_panels[k] == column_panels[t] and i < size:
                    diagonal = -1.0
                    for entry in range(theta.indptr[i], theta.indptr[i + 1]):
                        diagonal += theta.values[entry] * panel[theta.columns[entry], r]
                    block[t, k, r, r] = diagonal


@kernel
def bound_product_trace(first: Floats, second: Floats, transposed: Floats) -> float:
    """Return an upper bound on tr(AB), for blocks A and B from `compute_residual_block` in float32.

    `transposed` is a workspace of one tile.
    """
    total = 0.0
    for t in range(first.shape[0]):
        for k in range(first.shape[1]):
            transpose_square(second[k, t], 0, 0, transposed)
            sums = make_zero_vector(first, PANEL_WIDTH)
            magnitudes = make_zero_vector(first, PANEL_WIDTH)
            for r in range(PANEL_WIDTH):
                products = load_vector(first, (t, k, r, 0), PANEL_WIDTH) * load_vector(
                    transposed, (r, 0), PANEL_WIDTH
                )
                sums = sums + products
                magnitudes = magnitudes + abs_lanes(products)
            total += sum_lanes(sums) + PRODUCT_ERROR * sum_lanes(magnitudes)
    return total
