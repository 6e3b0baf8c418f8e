"""The debiased estimate 2Θ - ΘSΘ and its standard errors, computed one panel of rows at a time."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.covariance.estimate import Estimate
from dcq_dask.inference.pair_variance import VarianceFactors

MAX_PANEL_ENTRIES = 2**21
MAX_PANEL_ROWS = 256


class PairEstimates(NamedTuple):
    """The debiased estimates of some entries Θ_ij with i <= j. Each field has one value per pair."""

    keys: Indices  # i * p + j
    estimates: Floats
    standard_errors: Floats  # sqrt((Θ_ii Θ_jj + Θ_ij²) / n)
    effective_sample_sizes: Floats  # The n of each pair's standard error.

    @property
    def z_scores(self) -> Floats:
        """The absolute z-scores."""
        return np.abs(self.estimates) / self.standard_errors

    def take(self, indices: Indices) -> "PairEstimates":
        return PairEstimates(*(values[indices] for values in self))

    @staticmethod
    def concatenate(parts: list["PairEstimates"]) -> "PairEstimates":
        return PairEstimates(*map(np.concatenate, zip(*parts, strict=True)))

    def select_top_k(self, count: int) -> "PairEstimates":
        """Return the `count` pairs with the largest z-scores, in no particular order."""
        if len(self.keys) <= count:
            return self
        return self.take(np.argpartition(-self.z_scores, count)[:count])


class PairRequest(NamedTuple):
    """Which of the p (p - 1) / 2 pairs `compute_debiased_pairs` returns."""

    keys: Indices  # Sorted. These pairs are returned whatever their z-scores.
    top_k: int  # This many pairs with the largest z-scores are returned too.


@np.errstate(divide="ignore", invalid="ignore")  # An untestable pair has a sample size of 0.
def compute_debiased_pairs(
    sample_size: float,
    shard_index: int,
    shard_count: int,
    estimate: Estimate,
    precision: sparse.csr_array,
    factors: VarianceFactors | None,
    request: PairRequest,
) -> tuple[PairEstimates, PairEstimates]:
    """Debias one shard of the row panels. Return its pairs in `request.keys`, and its top `request.top_k`.

    A pair's effective sample size is `sample_size` divided by its entry of `factors`.
    """
    size = precision.shape[0]
    diagonal_roots = np.sqrt(precision.diagonal())
    residuals = None if estimate.is_gram else precision @ estimate.scatter.T  # ΘXᵀ, of shape (p, n).
    no_pairs = PairEstimates(np.empty(0, np.int64), *np.empty((3, 0)))
    requested_parts = [no_pairs]
    top_pairs = no_pairs
    min_z_score = 0.0  # A pair must exceed this to enter `top_pairs`.
    rows_per_panel = max(min(MAX_PANEL_ENTRIES // size, MAX_PANEL_ROWS), 1)
    for rows in make_slices(size, rows_per_panel)[shard_index::shard_count]:
        check_cancelled()
        precision_rows = precision[rows]
        if residuals is None:
            product = (precision @ (precision_rows @ estimate.scatter).T).T
        else:
            product = residuals[rows] @ residuals.T
        theta = precision_rows.toarray()
        estimates = 2 * theta - product / estimate.divisor
        deviations = np.hypot(np.outer(diagonal_roots[rows], diagonal_roots), theta)
        sample_sizes = np.full(theta.shape, float(sample_size))
        if factors is not None:
            sample_sizes /= factors.compute_panel(
                rows, estimates / deviations * np.sqrt(sample_size), theta != 0
            )
        standard_errors = deviations / np.sqrt(sample_sizes)

        first_key = rows.start * size
        panel_fields = (estimates.ravel(), standard_errors.ravel(), sample_sizes.ravel())
        start, stop = np.searchsorted(request.keys, [first_key, rows.stop * size])
        keys = request.keys[start:stop]
        requested_parts.append(PairEstimates(keys, *(values[keys - first_key] for values in panel_fields)))

        offsets = np.flatnonzero(np.triu(np.abs(estimates) > min_z_score * standard_errors, rows.start + 1))
        candidates = PairEstimates(offsets + first_key, *(values[offsets] for values in panel_fields))
        top_pairs = PairEstimates.concatenate([top_pairs, candidates]).select_top_k(request.top_k)
        if len(top_pairs.keys) == request.top_k:
            min_z_score = float(top_pairs.z_scores.min())
    return PairEstimates.concatenate(requested_parts), top_pairs
