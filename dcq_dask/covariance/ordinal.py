"""Ordinal variables, which are modeled as standard normal latent variables that are cut at thresholds."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from dcq_dask.core.arrays import Floats, Indices, as_floats
from dcq_dask.core.threads import make_slices
from dcq_dask.covariance.moments import CHUNK_ENTRIES
from dcq_dask.covariance.polychoric_kernels import encode_levels

MAX_LEVELS = 10
SCREENED_ROWS = 24  # So few rows already rule out most continuous variables.
MIN_SAMPLES_PER_LEVEL = 2  # On average. With fewer, the values may be those of a continuous variable.


class OrdinalLevels(NamedTuple):
    """The categories of each variable, with shape (MAX_LEVELS, p). Both arrays are padded with NaN.

    A variable that is not ordinal has only NaN.
    """

    values: Floats  # In ascending order.
    proportions: Floats

    @property
    def is_ordinal(self) -> Indices:
        return ~np.isnan(self.values[0])

    def compute_thresholds(self) -> Floats:
        """Return the latent value at the top of each category. It is infinite for the last, or NaN."""
        return ndtri(self.proportions.cumsum(axis=0).round(12))

    def compute_densities(self) -> Floats:
        """Return the standard normal density at each threshold."""
        return np.exp(-(self.compute_thresholds() ** 2) / 2) / np.sqrt(2 * np.pi)

    def compute_scores(self) -> Floats:
        """Return the mean of the latent variable in each category."""
        return -np.diff(self.compute_densities(), axis=0, prepend=0) / self.proportions

    def compute_reliabilities(self) -> Floats:
        """Return the share of each latent variance that the categories explain, or 1 if it is not ordinal."""
        return np.where(self.is_ordinal, np.nansum(self.proportions * self.compute_scores() ** 2, axis=0), 1)


def encode_ordinal_variables(samples: Any) -> tuple[OrdinalLevels, Indices]:
    """Find the columns of the (n, p) `samples` that have 2 to `MAX_LEVELS` distinct values, other than NaN.

    Also return the category index of each of their values, with one row per ordinal variable. A missing value
    has the index `MAX_LEVELS`.
    """
    values, proportions = np.full((2, MAX_LEVELS, samples.shape[1]), np.nan)
    first_rows = np.sort(as_floats(samples[:SCREENED_ROWS]), axis=0)
    candidates = np.flatnonzero((first_rows[1:] > first_rows[:-1]).sum(axis=0) < MAX_LEVELS)
    codes = np.zeros((len(candidates), len(samples)), np.uint8)
    if not len(candidates):
        return OrdinalLevels(values, proportions), codes
    levels = np.zeros((len(candidates), MAX_LEVELS))
    counts = np.zeros(levels.shape, np.int64)
    for batch in make_slices(len(candidates), max(CHUNK_ENTRIES // len(samples), 1)):
        columns = np.ascontiguousarray(as_floats(samples.T[candidates[batch]]))
        encode_levels(columns, levels[batch], counts[batch], codes[batch])
    level_counts = np.count_nonzero(counts, axis=1)
    has_repeats = counts.sum(axis=1) >= MIN_SAMPLES_PER_LEVEL * level_counts
    is_ordinal = (level_counts >= 2) & has_repeats & np.isfinite(levels).all(axis=1)
    counts = np.where(counts > 0, counts, np.nan)[is_ordinal].T
    values[:, candidates[is_ordinal]] = levels[is_ordinal].T + 0 * counts
    proportions[:, candidates[is_ordinal]] = counts / np.nansum(counts, axis=0)
    return OrdinalLevels(values, proportions), codes[is_ordinal]
