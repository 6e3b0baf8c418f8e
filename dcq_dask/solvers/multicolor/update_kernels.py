"""The kernels that apply one color's row updates to the panels of W. `row_update` gives the mathematics.

`dual` holds a shard's panels of W, starting at panel `first_panel`. `color_panels` are those of its panels
that have the color. `k` counts the color's panels over all shards, `r` is a row within a tile, and `e`
indexes an entry of a support. Each kernel runs on all threads, which take its work items from `queue`.
"""

import math
from typing import NamedTuple

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, signed, subroutine, uint
from dcq_dask.linalg.panel_kernels import transpose_square
from dcq_dask.linalg.simd import (
    PANEL_WIDTH,
    PREFETCH_DISTANCE,
    abs_lanes,
    claim_item,
    convert_vector,
    load_vector,
    make_zero_vector,
    max_lanes,
    max_of_lanes,
    prefetch,
    store_vector,
)

INCREMENT_BITS = 14  # With a step of less than 2, an increment then fits in int16.
MIN_INCREMENT = 1e-24  # A lower bound on a tile's largest increment, which avoids subnormal scales.
MIN_PREFETCHED_READS = 1.5  # A whole panel is prefetched if a color's products read each row this often.
# A thread prefetches its next panel if both fit in the cache. Otherwise it reads ahead in the current one.
MAX_PREFETCHED_PANEL_BYTES = 2**21
PREFETCH_LEAD_ROWS = 1500


class RowUpdates(NamedTuple):
    """The updates W_j += step_j (β_jᵀW - W_j) for all variables j of one color, in CSR format."""

    color: int
    color_count: int
    row_offsets: Indices
    support: Indices  # Followed by `PREFETCH_DISTANCE` valid indices.
    beta: Floats
    step_sizes: Floats
    diagonal: Floats  # Θ_jj
    fitted: Floats  # β_jᵀW on the support, where the constraints are active.
    is_new: Indices  # False for a row whose increments for this β are stored already.


class Increments(NamedTuple):
    """The changes of a color's rows of W. Tile (k, t) is `values[k, t] * scales[k, t]`.

    The scales are powers of two. So the product is exact, and adding it to an entry and to its transposed
    entry gives the same result on any processor.
    """

    values: Indices  # int16, of shape (color's panels, shard's panels, PANEL_WIDTH, PANEL_WIDTH).
    scales: Floats


@subroutine
def get_first_row(updates: RowUpdates, k: int) -> int:
    """Return the first variable of the color's k-th panel."""
    return (updates.color + k * updates.color_count) * PANEL_WIDTH


@subroutine
def _compute_change_tile(
    panel: Floats, panel_index: int, updates: RowUpdates, k: int, tile: Floats, upcoming: Floats
) -> None:
    """Write β_jᵀW - W_j to `tile`, for the color's k-th panel of rows. The diagonal of W does not change.

    The calls for all k together prefetch the `upcoming` rows, if there are any. A sequential read is faster
    than the product's scattered reads.
    """
    first_row = get_first_row(updates, k)
    prefetch_count = updates.color_count if len(upcoming) else 0
    for r in range(PANEL_WIDTH):
        row = k * PANEL_WIDTH + r
        prefetch(panel, (get_first_row(updates, k + 1) + r, 0), PANEL_WIDTH)
        for next_row in range(row * prefetch_count, (row + 1) * prefetch_count):
            prefetch(upcoming, (next_row, 0), PANEL_WIDTH)
        fitted = make_zero_vector(panel, PANEL_WIDTH)
        for e in range(uint(updates.row_offsets[row]), uint(updates.row_offsets[row + 1])):
            prefetch(panel, (uint(updates.support[e + uint(PREFETCH_DISTANCE)]), 0), PANEL_WIDTH)
            fitted = fitted + load_vector(panel, (uint(updates.support[e]), 0), PANEL_WIDTH) * updates.beta[e]
        store_vector(tile, (r, 0), fitted - load_vector(panel, (first_row + r, 0), PANEL_WIDTH))
        if first_row == panel_index * PANEL_WIDTH:
            tile[r, r] = 0


@subroutine
def _add_to_row(panel: Floats, row: int, increment) -> None:  # type: ignore[no-untyped-def]
    store_vector(panel, (row, 0), load_vector(panel, (row, 0), PANEL_WIDTH) + increment)


@kernel
def compute_increments(
    dual: Floats,
    first_panel: int,
    updates: RowUpdates,
    should_apply: bool,
    increments: Increments,
    tile: Floats,
    queue: Indices,
) -> None:
    """Write the increments of the color's rows in each panel.

    With `should_apply`, they are also added to the rows, except in the color's own panels. For a row that is
    not new, the support is ignored, and `increments` must hold its change with a step size of 1.
    """
    reads_most_rows = updates.row_offsets[-1] > MIN_PREFETCHED_READS * dual.shape[1]
    is_panel_small = dual.shape[1] * PANEL_WIDTH * dual.itemsize <= MAX_PREFETCHED_PANEL_BYTES
    next_index = claim_item(queue)
    while next_index >= 0:
        t = next_index
        next_index = claim_item(queue)
        panel = dual[t]
        upcoming = dual[next_index] if is_panel_small and next_index >= 0 else panel[PREFETCH_LEAD_ROWS:]
        upcoming = upcoming[: len(upcoming) if reads_most_rows else 0]
        is_applied = should_apply and (first_panel + t) % updates.color_count != updates.color
        for k in range(len(increments.scales)):
            _compute_change_tile(panel, first_panel + t, updates, k, tile, upcoming)
            magnitudes = make_zero_vector(panel, PANEL_WIDTH)
            for r in range(PANEL_WIDTH):
                if not updates.is_new[k * PANEL_WIDTH + r]:
                    stored = convert_vector(load_vector(increments.values, (k, t, r, 0), PANEL_WIDTH), panel)
                    store_vector(tile, (r, 0), stored * increments.scales[k, t])
                magnitudes = max_lanes(magnitudes, abs_lanes(load_vector(tile, (r, 0), PANEL_WIDTH)))
            _, exponent = math.frexp(max(max_of_lanes(magnitudes), MIN_INCREMENT))
            scale = math.ldexp(1.0, exponent - INCREMENT_BITS)
            inverse_scale = 1 / scale
            increments.scales[k, t] = scale
            for r in range(PANEL_WIDTH):
                factor = updates.step_sizes[k * PANEL_WIDTH + r] * inverse_scale
                quantized = convert_vector(load_vector(tile, (r, 0), PANEL_WIDTH) * factor, increments.values)
                store_vector(increments.values, (k, t, r, 0), quantized)
                if is_applied:
                    _add_to_row(
                        panel, get_first_row(updates, k) + r, convert_vector(quantized, panel) * scale
                    )


@subroutine
def _is_computed_tile(row_index: int, column_index: int) -> bool:
    """Return whether a tile between two of a color's panels is computed, or else copied from its transpose.

    The two kinds alternate like the squares of a checkerboard, so that all panels have the same load.
    """
    return row_index == column_index or (row_index > column_index) == ((row_index + column_index) % 2 == 0)


@kernel
def update_columns(
    color_panels: Floats,
    first_index: int,
    increments: Increments,
    source_panel: int,
    updates: RowUpdates,
    should_update_rows: bool,
    squared_norms: Floats,
    tile: Floats,
    transposed: Indices,
    queue: Indices,
) -> None:
    """Add to each of `color_panels` the transposed `increments` from the shard that starts at `source_panel`.

    `first_index` is k for `color_panels[0]`. Each column's squared increments are added to `squared_norms`.
    With `should_update_rows`, the row updates are then applied to the computed tiles of these panels.
    """
    panel_count = len(updates.diagonal) // PANEL_WIDTH
    while True:
        index = claim_item(queue)
        if index < 0:
            return
        panel = color_panels[index]
        squares = load_vector(squared_norms, index * PANEL_WIDTH, PANEL_WIDTH)
        for t in range(increments.scales.shape[1]):
            transpose_square(increments.values[index, t], 0, 0, transposed)
            for r in range(PANEL_WIDTH):
                quantized = load_vector(transposed, (r, 0), PANEL_WIDTH)
                increment = convert_vector(quantized, panel) * increments.scales[index, t]
                _add_to_row(panel, (source_panel + t) * PANEL_WIDTH + r, increment)
                squares = squares + increment * increment
        store_vector(squared_norms, index * PANEL_WIDTH, squares)
        if not should_update_rows:
            continue
        panel_index = get_first_row(updates, first_index + index) // PANEL_WIDTH
        for k in range(panel_count):
            if _is_computed_tile(k, first_index + index):
                _compute_change_tile(panel, panel_index, updates, k, tile, panel[:0])
                for r in range(PANEL_WIDTH):
                    increment = (
                        load_vector(tile, (r, 0), PANEL_WIDTH) * updates.step_sizes[k * PANEL_WIDTH + r]
                    )
                    _add_to_row(panel, get_first_row(updates, k) + r, increment)


@kernel
def collect_color_tiles(
    color_panels: Floats, first_index: int, updates: RowUpdates, tiles: Floats, queue: Indices
) -> None:
    """Write each computed tile (k, index) of `color_panels`, transposed, to `tiles[k, index]`.

    The tiles on the diagonal are made symmetric first.
    """
    panel_count = len(updates.diagonal) // PANEL_WIDTH
    while True:
        index = claim_item(queue)
        if index < 0:
            return
        panel = color_panels[index]
        diagonal_row = get_first_row(updates, first_index + index)
        for r in range(PANEL_WIDTH):
            for c in range(r):
                panel[diagonal_row + c, r] = panel[diagonal_row + r, c]
        for k in range(panel_count):
            if _is_computed_tile(k, first_index + index):
                transpose_square(panel, get_first_row(updates, k), 0, tiles[k, index])


@kernel
def store_color_tiles(
    color_panels: Floats,
    first_index: int,
    updates: RowUpdates,
    tiles: Floats,
    source_index: int,
    queue: Indices,
) -> None:
    """Fill the copied tiles of `color_panels` from a shard's `tiles`, whose k starts at `source_index`."""
    while True:
        index = claim_item(queue)
        if index < 0:
            return
        for offset in range(tiles.shape[1]):
            if not _is_computed_tile(source_index + offset, first_index + index):
                first_row = get_first_row(updates, source_index + offset)
                for r in range(PANEL_WIDTH):
                    values = load_vector(tiles, (index, offset, r, 0), PANEL_WIDTH)
                    store_vector(color_panels, (index, first_row + r, 0), values)


@kernel
def set_edges_to_bounds(dual: Floats, first_panel: int, updates: RowUpdates) -> None:
    """Set W to its bound on each edge between two variables of the color, wherever this shard has it.

    An edge that is relaxed from both endpoints at once would oscillate. `color_count` must be a power of two.
    """
    for row in range(len(updates.diagonal)):
        j = get_first_row(updates, row // PANEL_WIDTH) + row % PANEL_WIDTH
        for e in range(uint(updates.row_offsets[row]), uint(updates.row_offsets[row + 1])):
            a = signed(updates.support[e])
            if (a // PANEL_WIDTH) & (updates.color_count - 1) == updates.color:
                for i, column in ((a, j), (j, a)):
                    panel = column // PANEL_WIDTH - first_panel
                    if 0 <= panel < len(dual):
                        dual[panel, i, column % PANEL_WIDTH] = updates.fitted[e]
