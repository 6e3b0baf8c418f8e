"""Dense matrix products and log-determinants, parallelized on a thread pool."""

from functools import partial

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import SERIAL, ThreadPool, make_slices
from dcq_dask.linalg import lapack

PANEL = 384  # Rows per panel.
TILE = 1024  # The approximate number of columns per work item of the factorization.


def multiply_dense(matrix: Floats, columns: Floats, pool: ThreadPool) -> Floats:
    """Return `matrix @ columns` as float64, computed in the dtype of `matrix`."""
    converted = np.ascontiguousarray(columns, matrix.dtype)
    panels = pool.map(lambda rows: matrix[rows] @ converted, make_slices(len(matrix), PANEL))
    return np.concatenate(panels, dtype=np.float64)


def compute_log_det_in_place(matrix: Floats, pool: ThreadPool) -> float:
    """Return log det of the symmetric matrix in the upper triangle, or -inf unless it is positive definite.

    A left-looking blocked Cholesky factorization overwrites the upper triangle. The entries below the
    diagonal are neither used nor changed.
    """
    size = len(matrix)
    log_det = 0.0

    def eliminate_tile(rows: slice, pivot: Floats, columns: slice) -> None:
        factor_rows = matrix[: rows.start]
        tile = matrix[rows, columns] - factor_rows[:, rows].T @ factor_rows[:, columns]
        lapack.solve_triangular(pivot, tile, transposed=True)
        matrix[rows, columns] = tile

    for rows in make_slices(size, PANEL):
        factor_block = matrix[: rows.start, rows]
        pivot = np.triu(matrix[rows, rows]) - factor_block.T @ factor_block
        if not lapack.factorize_cholesky(pivot) or not np.isfinite(pivot.trace()):
            return -np.inf
        log_det += 2 * float(np.log(pivot.diagonal()).sum())
        remaining_columns = size - rows.stop
        tiles_per_thread = max(round(remaining_columns / TILE / pool.size), 1)
        tile_width = max(-(-remaining_columns // (pool.size * tiles_per_thread)), 1)
        pool.map(partial(eliminate_tile, rows, pivot), make_slices(size, tile_width, rows.stop))
    return log_det


def compute_log_det(matrix: Floats) -> float:
    """Return log det of a symmetric matrix, or -inf unless it is positive definite."""
    return compute_log_det_in_place(matrix.astype(np.float64), SERIAL)
