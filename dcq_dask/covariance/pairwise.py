"""Pearson correlations of samples with missing values, each pair over the samples that have both."""

from collections.abc import Callable

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import ThreadPool, make_slices
from dcq_dask.covariance.moments import PANEL

MIN_PAIR_SAMPLES = 3
MIN_VARIANCE = 1e-12  # A standardized variable with less variance over a pair's samples is constant.


def assemble_correlations(
    size: int, compute_tile: Callable[[slice, slice], Floats], pool: ThreadPool
) -> Floats:
    """Return the symmetric matrix with these lower tiles and a unit diagonal. NaN becomes 0."""
    matrix = np.empty((size, size))

    def fill_panel(rows: slice) -> None:
        columns = slice(0, rows.stop)
        with np.errstate(all="ignore"):
            tile = np.nan_to_num(compute_tile(rows, columns), posinf=0, neginf=0).clip(-1, 1)
        tile[:, rows] = np.tril(tile[:, rows]) + np.tril(tile[:, rows], -1).T
        matrix[rows, columns] = tile
        matrix[columns, rows] = tile.T

    pool.map(fill_panel, make_slices(size, PANEL)[::-1])
    np.fill_diagonal(matrix, 1)
    return matrix


@np.errstate(all="ignore")
def _standardize_observed(samples: Floats, observed_mask: Floats) -> Floats:
    """Return the samples with mean 0 and variance 1 over their observed values, and 0 where missing."""
    counts = observed_mask.sum(axis=0)
    shifted = samples - np.fmin.reduce(samples)  # A large mean would otherwise be rounded.
    shifted -= np.nansum(shifted, axis=0) / counts
    centered = np.nan_to_num(shifted, copy=False)
    centered /= np.sqrt(np.einsum("ij,ij->j", centered, centered) / counts)
    return np.nan_to_num(centered, copy=False, posinf=0, neginf=0)


def compute_pairwise_correlations(samples: Floats, pool: ThreadPool) -> Floats:
    """Return the p x p correlations. A pair with fewer than `MIN_PAIR_SAMPLES` common samples gets 0."""
    observed_mask = (~np.isnan(samples)).astype(float)
    values = _standardize_observed(samples, observed_mask)
    squares = values**2

    def compute_incomplete_tile(rows: slice, columns: slice) -> Floats:
        counts = observed_mask[:, rows].T @ observed_mask[:, columns]
        row_sums = values[:, rows].T @ observed_mask[:, columns]
        column_sums = observed_mask[:, rows].T @ values[:, columns]
        row_squares = squares[:, rows].T @ observed_mask[:, columns] - row_sums**2 / counts
        column_squares = observed_mask[:, rows].T @ squares[:, columns] - column_sums**2 / counts
        products = values[:, rows].T @ values[:, columns] - row_sums * column_sums / counts
        has_variance = np.minimum(row_squares, column_squares) > MIN_VARIANCE * counts
        return np.where(
            (counts >= MIN_PAIR_SAMPLES) & has_variance, products / np.sqrt(row_squares * column_squares), 0
        )

    def compute_complete_tile(rows: slice, columns: slice) -> Floats:
        return values[:, rows].T @ values[:, columns] / len(values)

    is_complete = observed_mask[:, observed_mask.any(axis=0)].all()
    compute_tile = compute_complete_tile if is_complete else compute_incomplete_tile
    return assemble_correlations(samples.shape[1], compute_tile, pool)
