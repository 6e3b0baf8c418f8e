"""Detection of variables that are duplicates of one another, up to sign and scale."""

import numpy as np

from dcq_dask.core.arrays import Indices
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.estimate import Estimate

RELATIVE_TOLERANCE = 1e-5  # For comparing the projections, means and standard deviations of duplicates.
MIN_DUPLICATE_CORRELATION = 1 - 1e-13  # In absolute value.
MAX_COLOCATED_DISTANCE = 1e-6  # In Earth radii, which is about six meters.


def _find_duplicates(estimate: Estimate) -> Indices:
    """Return one row (duplicate, original) per duplicate, where the original is its group's lowest index.

    Sorting the variables by their absolute correlation with one fixed pseudo-random linear combination makes
    duplicates adjacent. So only adjacent pairs are compared.
    """
    summary = estimate.summary
    modeled_indices = summary.modeled_indices
    factors = np.zeros(len(summary.means))
    factors[modeled_indices] = summary.variances[modeled_indices] ** -0.5
    coefficients = np.cos(np.arange(len(factors)) ** 2.0)
    projections = np.abs(estimate.multiply_scaled(factors, coefficients)[modeled_indices])
    order = np.argsort(projections, kind="stable")
    candidates = np.flatnonzero(np.diff(projections[order]) <= RELATIVE_TOLERANCE * projections.mean())
    sorted_indices = modeled_indices[order]
    correlations = estimate.compute_correlations(sorted_indices[candidates], sorted_indices[candidates + 1])
    matches_previous = np.zeros(len(order), bool)
    matches_previous[candidates + 1] = np.abs(correlations) >= MIN_DUPLICATE_CORRELATION
    if not matches_previous.any():
        return np.empty((0, 2), np.int64)
    group_starts = np.flatnonzero(~matches_previous)
    group_ids = np.cumsum(~matches_previous) - 1
    originals = np.minimum.reduceat(sorted_indices, group_starts)[group_ids]
    pairs = np.column_stack([sorted_indices, originals])[sorted_indices != originals]
    return pairs[np.argsort(pairs[:, 0])]


def _find_colocated_pairs(estimate: Estimate, pairs: Indices, variables: Variables) -> Indices:
    """Return a mask of the duplicate `pairs` with equal values at the same location, such as at a pole."""
    summary = estimate.summary
    points = variables.compute_unit_vectors()
    duplicates, originals = pairs.T
    deviations = np.sqrt(summary.variances[originals])
    tolerances = RELATIVE_TOLERANCE * deviations
    return (
        (np.linalg.norm(points[duplicates] - points[originals], axis=1) < MAX_COLOCATED_DISTANCE)
        & (estimate.compute_correlations(duplicates, originals) > 0)
        & (np.abs(summary.means[duplicates] - summary.means[originals]) <= tolerances)
        & (np.abs(np.sqrt(summary.variances[duplicates]) - deviations) <= tolerances)
    )


def record_duplicates(estimate: Estimate, variables: Variables, merge_colocated: bool) -> Estimate:
    """Return `estimate` with its duplicate variables listed in `summary.copies`.

    With `merge_colocated`, a geographic location that occurs several times in the grid is modeled only once,
    and its duplicates are added to `summary.excluded`.
    """
    if estimate.summary.size < 2:
        return estimate
    pairs = _find_duplicates(estimate)
    if not len(pairs):
        return estimate
    merged_indices = np.empty(0, int)
    if merge_colocated and variables.geographic:
        merged_indices = pairs[_find_colocated_pairs(estimate, pairs, variables), 0]
    excluded = np.union1d(estimate.summary.excluded, merged_indices).astype(int)
    return estimate.with_summary(copies=pairs, excluded=excluded)
