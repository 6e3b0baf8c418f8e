"""Means and scatter matrices of samples, accumulated in one pass over chunks of rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, Sized, as_floats
from dcq_dask.core.threads import ThreadPool, make_slices

PANEL = 128  # Rows of a p x p matrix per work item of the thread pool.
CHUNK_ENTRIES = 2**23  # The target number of values in a chunk of samples.


@dataclass(frozen=True)
class Moments(Sized):
    """The sufficient statistics of some samples. All arrays but `scatter` have one value per variable."""

    sample_count: int
    weight_sum: float
    # The means are stored as a sum of two terms, so that a large mean causes no loss of precision.
    origin: Floats  # An approximation of the means.
    offsets: Floats  # The means minus `origin`.
    minima: Floats
    maxima: Floats
    missing_counts: Indices  # NaN values. The means and `scatter` treat these as zeros.
    infinite_counts: Indices  # Infinite values, which are also treated as zeros.
    # Let C be the centered samples, each multiplied by the square root of its weight. This is C from
    # `compute_moments`, and CᵀC from `accumulate_moments`.
    scatter: Floats
    lag_products: Floats  # The sum of the products of consecutive rows of C, within each chunk.
    squared_weight_sum: float = 0.0  # 0 if the samples have no weights.

    @property
    def means(self) -> Floats:
        return self.origin + self.offsets


def compute_moments(chunk: Any, weights: Floats | None = None) -> Moments:
    """Return the moments of one chunk of shape (n, p), with the centered and weighted chunk as `scatter`."""
    values = as_floats(chunk)
    minima = values.min(axis=0)
    maxima = values.max(axis=0)
    missing_counts = np.zeros(len(minima), int)
    infinite_counts = np.zeros(len(minima), int)
    if not (np.isfinite(minima).all() and np.isfinite(maxima).all()):
        missing_counts = np.isnan(values).sum(axis=0)
        infinite_counts = np.isinf(values).sum(axis=0)
        values = np.where(np.isfinite(values), values, 0)
    weight_sum = float(len(values) if weights is None else weights.sum())

    def compute_means(rows: Floats) -> Floats:
        return (rows.sum(axis=0) if weights is None else weights @ rows) / weight_sum

    origin = compute_means(values)
    centered = values - origin
    offsets = compute_means(centered)
    centered -= offsets
    if weights is not None:
        centered *= np.sqrt(weights)[:, None]
    return Moments(
        sample_count=len(values),
        weight_sum=weight_sum,
        origin=origin,
        offsets=offsets,
        minima=minima,
        maxima=maxima,
        missing_counts=missing_counts,
        infinite_counts=infinite_counts,
        scatter=centered,
        lag_products=np.einsum("ij,ij->j", centered[1:], centered[:-1]),
        squared_weight_sum=0.0 if weights is None else float(weights @ weights),
    )


def _compute_gram(centered: Floats, pool: ThreadPool) -> Floats:
    """Return `centered.T @ centered`, exactly symmetric, by panels of its lower triangle."""
    size = centered.shape[1]
    gram = np.empty((size, size))

    def fill_panel(rows: slice) -> None:
        panel = centered[:, rows]
        gram[rows, rows] = panel.T @ panel
        if rows.start:
            columns = slice(0, rows.start)
            np.matmul(panel.T, centered[:, columns], out=gram[rows, columns])
            gram[columns, rows] = gram[rows, columns].T

    pool.map(fill_panel, make_slices(size, PANEL)[::-1])
    return gram


def make_row_chunks(samples: Any) -> list[slice]:
    """Return slices of rows with about CHUNK_ENTRIES values each, but 2,048 rows if that is more."""
    return make_slices(len(samples), max(CHUNK_ENTRIES // samples.shape[1], 2048))


def accumulate_moments(
    total: Moments | None, samples: Any, pool: ThreadPool, weights: Floats | None = None
) -> Moments | None:
    """Return the moments of `total` and `samples` combined, with the p x p matrix CᵀC as `scatter`.

    None stands for no samples.
    """
    for rows in make_row_chunks(samples):
        chunk = compute_moments(samples[rows], None if weights is None else weights[rows])
        if total is None:
            total = replace(chunk, scatter=_compute_gram(chunk.scatter, pool))
            continue
        # The difference between the two means contributes to the scatter matrix like one more sample.
        weight_sum = total.weight_sum + chunk.weight_sum
        mean_difference = (chunk.origin - total.origin) + (chunk.offsets - total.offsets)
        correction_row = mean_difference * np.sqrt(total.weight_sum * chunk.weight_sum / weight_sum)
        scatter = _compute_gram(np.vstack([chunk.scatter, correction_row]), pool)
        scatter += total.scatter
        total = Moments(
            sample_count=total.sample_count + chunk.sample_count,
            weight_sum=weight_sum,
            origin=total.origin,
            offsets=total.offsets + mean_difference * (chunk.weight_sum / weight_sum),
            minima=np.minimum(total.minima, chunk.minima),
            maxima=np.maximum(total.maxima, chunk.maxima),
            missing_counts=total.missing_counts + chunk.missing_counts,
            infinite_counts=total.infinite_counts + chunk.infinite_counts,
            scatter=scatter,
            lag_products=total.lag_products + chunk.lag_products,
            squared_weight_sum=total.squared_weight_sum + chunk.squared_weight_sum,
        )
    return total
