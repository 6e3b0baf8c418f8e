"""Detection of samples that are copies of one another, as in a bootstrap resample or a table joined twice."""

from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, SparseRows, as_floats
from dcq_dask.covariance.moments import make_row_chunks

SCREENED_COLUMNS = 16
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Discrete samples also match by chance, but then far more of them match on half of the variables. Matches are
# copies if half of the variables give at most this multiple of the matching pairs.
MAX_PARTIAL_MATCH_RATIO = 1.5


def _hash_rows(values: Floats) -> Indices:
    """Return a 64-bit hash of each row, in which NaN equals NaN."""
    multipliers = np.random.default_rng(0).integers(2**63, size=values.shape[1], dtype=np.uint64) * 2 + 1
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    bits ^= bits >> 32  # The low bits of a whole number are 0.
    return bits @ multipliers


def _count_matching_pairs(hashes: Indices) -> int:
    counts = np.unique(hashes, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def find_original_rows(samples: Any) -> Indices | None:
    """Return, for each row, the index of the first row that equals it. Return None if there are no copies.

    Rows whose values are all equal, such as empty cells or market holidays, are not copies of one another.
    Neither are rows of discrete data that match by chance.
    """
    if not isinstance(samples, SparseRows):
        screened = as_floats(samples[:, :: -(-samples.shape[1] // SCREENED_COLUMNS)])
        if not _count_matching_pairs(_hash_rows(screened)):
            return None
    half_hashes = np.empty((2, len(samples)), np.uint64)  # Of the even columns, and of the odd ones.
    is_varying = np.empty(len(samples), bool)
    for rows in make_row_chunks(samples):
        values = as_floats(samples[rows])
        half_hashes[:, rows] = _hash_rows(values[:, ::2]), _hash_rows(values[:, 1::2])
        is_varying[rows] = np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
    varying_rows = np.flatnonzero(is_varying)
    half_hashes = half_hashes[:, varying_rows]
    hashes = half_hashes[0] + HASH_MULTIPLIER * half_hashes[1]
    pair_count = _count_matching_pairs(hashes)
    if not pair_count or min(map(_count_matching_pairs, half_hashes)) > MAX_PARTIAL_MATCH_RATIO * pair_count:
        return None
    _, first_indices, labels = np.unique(hashes, return_index=True, return_inverse=True)
    originals = np.arange(len(samples))
    originals[varying_rows] = varying_rows[first_indices[labels]]
    return originals
