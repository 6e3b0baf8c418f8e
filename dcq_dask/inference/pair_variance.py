"""The factors by which real samples raise the variance of each debiased estimate over its Gaussian value.

To first order, the estimate of Θ_jk varies like the mean of e_j e_k, where e = Θx are the residuals. For n
independent Gaussian samples its variance is (Θ_jj Θ_kk + Θ_jk²) / n. These effects multiply it:

- Autocorrelation, by Bartlett's formula.
- Sample weights and duplicate rows.
- Heavy tails, sparse counts and common volatility, by the observed variance of e_j e_k.
- Missing values and ordinal categories, which measure a variable with a reliability below 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.threads import make_slices
from dcq_dask.inference.incomplete_samples import IncompleteSamples
from dcq_dask.preprocessing.autocorrelation import (
    compute_variance_inflation,
    estimate_autocorrelations,
    estimate_weighted_autocorrelations,
)

# The observed variance is noisy, and so costs power. It is used only where a test rejects normality at this
# z-score: for either variable's skewness or kurtosis, or for the mean correlation of all squared residuals.
NORMALITY_Z_SCORE = 3.0
MIN_COMMON_VOLATILITY = 0.01  # A smaller relative increase of all variances is ignored.
MIN_EXACT_Z_SCORE = 2.0  # With missing values, pairs above this approximate z-score get their exact variance.
MAX_BATCH_ENTRIES = 2**20
TINY = 1e-300


class SampleDesign(NamedTuple):
    """How the rows of the input enter S."""

    weights: Floats | None
    copy_counts: Indices | None  # For each row, the number of rows that equal it.
    min_overlap: int  # With missing="pairwise". 0 if incomplete rows are dropped.
    effective_size: float | None  # The user's `n_effective`, if it is a number.


@dataclass(frozen=True)
class VarianceFactors(Sized):
    """The statistics from which `compute_panel` gives the factor of any pair."""

    autocorrelations: Floats | None  # By lag and variable. None if `min_factor` replaces them.
    min_factor: float
    weight_factors: Floats  # By variable. All are 1 without weights and duplicate rows.
    noise_factors: Floats  # By variable: the residual's variance over Θ_jj if reliabilities are below 1.
    is_non_gaussian: Indices  # By variable.
    squares: Floats | None  # Of shape (p, n). The product of two rows is the observed variance of a non-edge.
    edge_factors: sparse.csr_array  # The observed variance of each edge, relative to its Gaussian value.
    incomplete_samples: IncompleteSamples | None  # None unless S is pairwise and values are missing.
    is_ordinal: bool  # Whether any reliability is below 1.

    def compute_panel(self, rows: slice, gaussian_z_scores: Floats, is_edge: Indices) -> Floats:
        """Return the factor of each pair of a variable in `rows` and a later one. It is inf if untestable.

        With missing values, the factor is an approximation for pairs that are far from significant.
        """
        gaussian_factors = np.maximum.outer(self.weight_factors[rows], self.weight_factors)
        factors = gaussian_factors.copy()
        if self.squares is not None:
            observed_factors = (self.squares[rows] @ self.squares.T).astype(float)
            edges = self.edge_factors[rows].tocoo()
            observed_factors[edges.coords] = edges.data
            is_used = np.logical_or.outer(self.is_non_gaussian[rows], self.is_non_gaussian)
            np.maximum(factors, observed_factors, out=factors, where=is_used)
        samples = self.incomplete_samples
        if samples:
            overlaps = samples.observed[rows] @ samples.observed.T
            factors = np.maximum(factors * samples.compute_overlap_factors(rows, overlaps), gaussian_factors)
        factors *= np.outer(self.noise_factors[rows], self.noise_factors)
        if samples:
            is_candidate = (is_edge | (gaussian_z_scores**2 > MIN_EXACT_Z_SCORE**2 * factors)) & (
                factors < np.inf
            )
            # The approximation is far too large for a strong edge, whose errors in S mostly cancel.
            edge_minimums = gaussian_factors * samples.observed.shape[1] / overlaps.clip(1)
            min_factors = factors if self.is_ordinal else np.where(is_edge, edge_minimums, factors)
            for row, column in np.argwhere(np.triu(is_candidate, rows.start + 1)):
                exact_factor = samples.compute_variance_factor(rows.start + row, column)
                factors[row, column] = max(exact_factor, min_factors[row, column])
        if self.autocorrelations is None:
            return factors * self.min_factor
        factors *= compute_variance_inflation(self.autocorrelations[:, rows], self.autocorrelations)
        return np.maximum(factors, self.min_factor)


def _find_non_gaussian(scores: Floats, weights: Floats, precision: sparse.csr_array) -> Indices:
    """Return the mask of the variables whose pairs need the observed variance. `scores` are standardized."""
    is_modeled = precision.diagonal() > 0
    size = int(is_modeled.sum())
    sample_size = 1 / (weights @ weights)
    squares = scores**2
    kurtoses = np.einsum("i,ij,ij->j", weights, squares, squares)
    skewnesses = np.einsum("i,ij,ij->j", weights, squares, scores)

    inverse_diagonal = is_modeled / precision.diagonal().clip(TINY)
    squared_correlations = inverse_diagonal @ precision.power(2) @ inverse_diagonal - size
    pair_count = max(size * (size - 1), 1)
    cross_moments = weights @ squares.sum(axis=1) ** 2 - kurtoses.sum()
    common_volatility = (cross_moments - 2 * squared_correlations) / pair_count - 1
    standard_error = np.sqrt(8 / sample_size / pair_count)
    if common_volatility > max(NORMALITY_Z_SCORE * standard_error, MIN_COMMON_VOLATILITY):
        return is_modeled
    z_scores = np.maximum(np.abs(skewnesses) / np.sqrt(6), (kurtoses - 3) / np.sqrt(24)) * np.sqrt(
        sample_size
    )
    return is_modeled & (z_scores > NORMALITY_Z_SCORE)


def _compute_product_variances(
    first: Floats, second: Floats, weights: Floats, variance_weights: Floats
) -> Floats:
    """Return the variance of each pair of centered columns' mean product, relative to its Gaussian value."""
    products = first * second
    products /= (np.sqrt(weights @ first**2) * np.sqrt(weights @ second**2)).clip(TINY)
    correlations = weights @ products
    return variance_weights @ (products - correlations) ** 2 / (1 + correlations**2)


def _make_batches(pair_count: int, sample_count: int) -> list[slice]:
    return make_slices(pair_count, max(MAX_BATCH_ENTRIES // sample_count, 1))


def _compute_edge_factors(
    residuals: Floats, weights: Floats, variance_weights: Floats, precision: sparse.csr_array
) -> sparse.csr_array:
    """Return the observed variance of each edge, from the residuals of its two variables on all others.

    The residuals Θx would understate it, since a fitted edge absorbs the very outlier that caused it.
    """
    edges = sparse.triu(precision, 1).tocoo()
    diagonal = precision.diagonal()
    factors = np.empty(edges.nnz)
    for batch in _make_batches(edges.nnz, len(residuals)):
        rows = edges.row[batch]
        columns = edges.col[batch]
        first = residuals[:, rows] - residuals[:, columns] * (edges.data[batch] / diagonal[columns])
        second = residuals[:, columns] - residuals[:, rows] * (edges.data[batch] / diagonal[rows])
        factors[batch] = _compute_product_variances(first, second, weights, variance_weights)
    return sparse.csr_array((factors, edges.coords), precision.shape)


def _compute_proxies(samples: Floats, weights: Floats, reliabilities: Floats) -> Floats:
    """Return centered values whose products are nearly unbiased for S_jk. They are 0 where missing."""
    is_observed = ~np.isnan(samples)
    observed_fractions = (weights @ is_observed).clip(TINY)
    proxies = np.where(is_observed, samples, 0)
    proxies -= weights @ proxies / observed_fractions
    proxies *= is_observed
    proxies /= observed_fractions * reliabilities
    return proxies


def compute_tail_factors(samples: Floats, weights: Floats, pairs: Indices) -> Floats:
    """Return the factor by which outliers raise the variance of S_jk, for each of the (m, 2) `pairs`."""
    weights = weights / weights.sum()
    proxies = np.asfortranarray(_compute_proxies(samples, weights, np.ones(1)))
    factors = np.empty(len(pairs))
    for batch in _make_batches(len(pairs), len(samples)):
        rows, columns = pairs[batch].T
        factors[batch] = _compute_product_variances(proxies[:, rows], proxies[:, columns], weights, weights)
    return factors


def estimate_variance_factors(
    samples: Floats,
    reliabilities: Floats,
    design: SampleDesign,
    precision: sparse.csr_array,
    sample_count: int,
) -> VarianceFactors:
    """Estimate the factors relative to `sample_count` independent Gaussian samples of equal weight.

    `samples` are preprocessed and in their original rows, with NaN for missing values.

    Given residual x, the variance of Σ w x y is proportional to Σ w² x². Kish's effective sample size uses
    the expectation of that sum, which is too small where a sample with a large weight has a large x. Each
    variable gets the larger of the two. A row with m copies counts like one row with m times the weight.
    """
    is_modeled = precision.diagonal() > 0
    is_missing = np.isnan(samples) & is_modeled
    is_used = is_missing.sum(axis=1) < (is_modeled.sum() if design.min_overlap else 1)
    weights = is_used * (1.0 if design.weights is None else design.weights)
    weights /= weights.sum()
    variance_weights = sample_count * weights**2 * (1 if design.copy_counts is None else design.copy_counts)
    residuals = (precision @ _compute_proxies(samples, weights, reliabilities).T).T
    residuals[weights == 0] = 0
    variances = np.einsum("i,ij,ij->j", weights, residuals, residuals).clip(TINY)

    autocorrelations = None
    if design.weights is not None:
        autocorrelations = estimate_weighted_autocorrelations(residuals, weights)
    elif not design.effective_size:
        autocorrelations = estimate_autocorrelations(residuals)
    is_pairwise = bool(is_missing[is_used].any())
    noise_factors = np.ones(len(variances))
    is_ordinal = bool((reliabilities < 1).any())
    incomplete_samples = None
    if is_pairwise:
        incomplete_samples = IncompleteSamples.from_samples(
            samples[is_used], variance_weights[is_used], precision, design.min_overlap
        )
    if is_pairwise or is_ordinal:
        noise_factors = np.maximum(variances / precision.diagonal().clip(TINY), 1)

    scores = residuals / np.sqrt(variances)
    is_non_gaussian = _find_non_gaussian(scores, weights, precision)
    squares = np.square(scores, out=scores)
    weight_factors = np.maximum(variance_weights @ squares, variance_weights.sum())
    weighted_squares = None
    edge_factors = sparse.csr_array(precision.shape)
    if is_non_gaussian.any():
        weighted_squares = np.multiply(squares.T, np.sqrt(variance_weights), dtype=np.float32, order="C")
        edge_factors = _compute_edge_factors(residuals, weights, variance_weights, precision)
    return VarianceFactors(
        autocorrelations,
        sample_count / design.effective_size if design.effective_size else 1.0,
        weight_factors,
        noise_factors,
        is_non_gaussian,
        weighted_squares,
        edge_factors,
        incomplete_samples,
        is_ordinal,
    )
