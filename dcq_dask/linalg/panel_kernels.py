"""numba kernels that copy between panels and other layouts. See `panels` for the layout."""

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import allocating_kernel, kernel, subroutine, uint
from dcq_dask.linalg.simd import (
    PANEL_WIDTH,
    TILE,
    allocate_aligned,
    convert_vector,
    load_vector,
    store_vector,
    transpose_tile,
)


@subroutine
def transpose_square(source: Floats, first_row: int, first_column: int, target: Floats) -> None:
    """Write the transpose of the tile-sized square at this corner of `source` to `target`."""
    for row in range(0, PANEL_WIDTH, TILE):
        for column in range(0, PANEL_WIDTH, TILE):
            transpose_tile(source, (first_row + row, first_column + column), target, (column, row))


@allocating_kernel
def write_block(
    block: Floats, is_transposed: bool, factor: float, panels: Floats, first_row: int, first_panel: int
) -> None:
    """Write `factor` times the row-major `block`, or its transpose, to `panels` from this row and panel on.

    Both dimensions of `block` must be multiples of `PANEL_WIDTH`.
    """
    square = allocate_aligned((PANEL_WIDTH, PANEL_WIDTH), block.dtype)
    row_count, column_count = block.shape[::-1] if is_transposed else block.shape
    for row in range(0, row_count, PANEL_WIDTH):
        for column in range(0, column_count, PANEL_WIDTH):
            if is_transposed:
                transpose_square(block, column, row, square)
            for r in range(PANEL_WIDTH):
                if is_transposed:
                    values = load_vector(square, (r, 0), PANEL_WIDTH)
                else:
                    values = load_vector(block, (row + r, column), PANEL_WIDTH)
                index = first_panel + column // PANEL_WIDTH, first_row + row + r, 0
                store_vector(panels, index, convert_vector(values * factor, panels))


@kernel
def read_entries(panels: Floats, first_panel: int, rows: Indices, columns: Indices, values: Floats) -> None:
    """Set `values[k]` to the entry (`rows[k]`, `columns[k]`) of a shard that starts at `first_panel`."""
    for k in range(len(values)):
        panel = columns[k] // PANEL_WIDTH - first_panel
        values[k] = panels[uint(panel), uint(rows[k]), uint(columns[k] % PANEL_WIDTH)]
