"""The variance of a debiased estimate if S is computed pairwise, for any pattern of missing values."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.linalg.sparse import scale_symmetric


@dataclass(frozen=True)
class IncompleteSamples(Sized):
    """Standardized samples with missing values, and the precision matrix on their scale."""

    scores: Floats  # Of shape (p, n), with 0 for missing values.
    observed: Floats  # Of shape (p, n), with 1 for observed values.
    variance_weights: Floats  # The weight of each sample's squared influence.
    precision: sparse.csr_array
    min_overlap: int

    @staticmethod
    def from_samples(
        samples: Floats, variance_weights: Floats, precision: sparse.csr_array, min_overlap: int
    ) -> "IncompleteSamples":
        """Standardize the (n, p) `samples`, which have NaN for missing values."""
        observed = np.ascontiguousarray(~np.isnan(samples.T), np.float32)
        counts = observed.sum(axis=1, keepdims=True).clip(1)
        scores = np.nan_to_num(samples.T - np.nansum(samples.T, axis=1, keepdims=True) / counts).copy("C")
        stds = np.sqrt((scores**2).sum(axis=1, keepdims=True) / counts)
        scores /= np.where(stds > 0, stds, 1)
        scaled_precision = scale_symmetric(precision, stds.ravel())
        return IncompleteSamples(scores, observed, variance_weights, scaled_precision, min_overlap)

    def compute_overlap_factors(self, rows: slice, overlaps: Floats) -> Floats:
        """Return each pair's expected overlap for independent missing values, divided by its overlap.

        It is infinite if the overlap is below `min_overlap`.
        """
        counts = self.observed.sum(axis=1, dtype=float)
        expected = np.outer(counts[rows], counts) / self.observed.shape[1]
        return np.where(overlaps >= self.min_overlap, expected / overlaps.clip(1), np.inf)

    def _get_row(self, index: int) -> tuple[Indices, Floats]:
        entries = slice(*self.precision.indptr[index : index + 2])
        return self.precision.indices[entries], self.precision.data[entries]

    def compute_variance_factor(self, j: int, k: int) -> float:
        """Return the variance of (ΘSΘ)_jk, relative to that for complete Gaussian samples.

        That entry sums Θ_ja S_ab Θ_kb over the neighbors a of j and b of k. A sample's influence on a
        correlation r is x_a x_b - r (x_a² + x_b²) / 2 if it has both values. A correlation with too small an
        overlap counts as having an error of 1.
        """
        (left_indices, left_row), (right_indices, right_row) = self._get_row(j), self._get_row(k)
        left, right = self.scores[left_indices], self.scores[right_indices]
        left_mask, right_mask = self.observed[left_indices], self.observed[right_indices]
        left_squares, right_squares = left**2, right**2
        sample_count = left.shape[1]
        overlaps = left_mask @ right_mask.T
        is_known = overlaps >= self.min_overlap
        square_sums = left_squares @ right_mask.T + left_mask @ right_squares.T
        correlations = 2 * (left @ right.T) / square_sums.clip(1e-300)
        products = np.outer(left_row, right_row)
        coefficients = products * is_known * sample_count / overlaps.clip(1)
        halves = coefficients * correlations / 2
        influences = (left * (coefficients @ right) - left_squares * (halves @ right_mask)).sum(axis=0)
        influences -= (right_squares * (halves.T @ left_mask)).sum(axis=0)

        # Each variance in S is that of all the variable's observed values.
        shares = products * correlations * sample_count / 2
        influences += shares.sum(axis=1) / left_mask.sum(axis=1) @ (left_squares - left_mask)
        influences += shares.sum(axis=0) / right_mask.sum(axis=1) @ (right_squares - right_mask)
        variance = (
            self.variance_weights @ influences**2 + sample_count * np.abs(products[~is_known]).sum() ** 2
        )
        diagonal_product = left_row[left_indices == j].sum() * right_row[right_indices == k].sum()
        return float(variance / (diagonal_product + left_row[left_indices == k].sum() ** 2))
