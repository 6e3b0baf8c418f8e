"""Autocorrelation estimates, from which the effective sample size of a time series is computed.

By Bartlett's formula, autocorrelation multiplies the variance of the sample covariance of two independent
series by 1 + 2 Σ_k ρ_i(k) ρ_j(k), where ρ_i(k) is the autocorrelation of series i at lag k. The effective
sample size is the number of samples divided by this variance inflation factor.
"""

import numpy as np
from scipy import fft

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import make_slices

MAX_LAGS = 500
SIGNIFICANCE_RATIO = 3  # A lag is significant if its mean ρ² is this multiple of that of independent samples.
RANDOM_WALK_THRESHOLD = 0.95  # Only a random walk, a trend or a cycle has a higher lag-1 autocorrelation.


def _correlate_lags(values: Floats, n_lags: int) -> Floats:
    """Return Σ_t x_t x_{t+k} / Σ_t x_t² for each lag k from 1 to `n_lags`, along axis 0."""
    length = fft.next_fast_len(len(values) + n_lags, real=True)
    products = fft.irfft(np.abs(fft.rfft(values, length, axis=0)) ** 2, length, axis=0)[: n_lags + 1]
    return products[1:] / products[0].clip(1e-300)


def _compute_sample_autocorrelations(values: Floats, n_lags: int) -> Floats:
    """Return the biased autocorrelations, of shape (n_lags, p). Missing values are replaced by the mean."""
    observed_mask = np.isfinite(values)
    zero_filled = np.where(observed_mask, values, 0)
    means = zero_filled.sum(axis=0) / observed_mask.sum(axis=0).clip(1)
    centered = (zero_filled - means) * observed_mask
    centered /= np.abs(centered).max(axis=0).clip(1e-300)  # Prevents overflow in the squares.
    return _correlate_lags(centered, n_lags)


def _count_varying_variables(by_lag: Floats) -> int:
    """Return the number of columns with a nonzero autocorrelation, or 1 if there is none."""
    return max(int(np.count_nonzero(by_lag.any(axis=0))), 1)


def _drop_insignificant_lags(by_lag: Floats, sample_count: float) -> Floats:
    """Return the rows of `by_lag` up to the last whose mean square exceeds the sampling noise."""
    mean_squares = (by_lag**2).sum(axis=1) / _count_varying_variables(by_lag)
    significant_rows = np.flatnonzero(mean_squares > SIGNIFICANCE_RATIO / sample_count)
    return by_lag[: significant_rows.max(initial=-1) + 1]


def _correct_centering_bias(by_lag: Floats, sample_count: float) -> Floats:
    """Add back the variance of the sample mean, by which centering lowers each autocorrelation."""
    # For an AR(1) series of unit variance, the mean has the variance (1 + ρ) / (1 - ρ) / n.
    mean_variances = ((1 + by_lag[:1]) / (1 - by_lag[:1]).clip(1e-9) / sample_count).clip(0, 0.5)
    return (by_lag + mean_variances * (1 - by_lag) * by_lag.any(axis=0)).clip(-1, 1)


def estimate_autocorrelations(values: Floats) -> Floats:
    """Return bias-corrected autocorrelations of the (n, p) `values`, with shape (n_lags, p).

    The rows are the lags from 1 to the last significant one, so independent samples usually give no rows.
    """
    sample_count, variable_count = values.shape
    n_lags = min(sample_count // 4, MAX_LAGS)
    column_slices = make_slices(variable_count, 256)
    by_lag = np.hstack(
        [_compute_sample_autocorrelations(values[:, columns], n_lags) for columns in column_slices]
    )
    by_lag = _drop_insignificant_lags(by_lag, sample_count)
    by_lag /= 1 - np.arange(1, len(by_lag) + 1)[:, None] / sample_count  # Lag k has only n - k products.
    return _correct_centering_bias(by_lag, sample_count)


def estimate_weighted_autocorrelations(centered: Floats, weights: Floats) -> Floats:
    """Return the autocorrelations that `compute_variance_inflation` needs for a weighted covariance.

    With weights, lag k enters Bartlett's formula with the factor c_k = Σ w_t w_{t+k} / Σ w_t², so row k is
    ρ(k) sqrt(c_k). `centered` must be finite, with a weighted mean of 0 in each column.
    """
    n_lags = min(len(centered) // 4, MAX_LAGS)
    root_weights = np.sqrt(weights)[:, None]
    by_lag = np.hstack(
        [
            _correlate_lags(root_weights * centered[:, columns], n_lags)
            for columns in make_slices(centered.shape[1], 256)
        ]
    )
    by_lag /= _correlate_lags(root_weights, n_lags).clip(1e-9)
    by_lag *= np.sqrt(_correlate_lags(weights[:, None], n_lags).clip(0))
    effective_size = weights.sum() ** 2 / (weights @ weights)
    return _correct_centering_bias(_drop_insignificant_lags(by_lag, effective_size), effective_size)


def compute_variance_inflation(row_autocorrelations: Floats, column_autocorrelations: Floats) -> Floats:
    """Return Bartlett's factor, clipped below at 1, for each pair of variables from two sets.

    Arguments of shapes (n_lags, a) and (n_lags, b) give shape (a, b).
    """
    return np.maximum(1 + 2 * row_autocorrelations.T @ column_autocorrelations, 1)


def estimate_typical_inflation(values: Floats) -> float:
    """Return Bartlett's factor for the mean autocorrelation of the nonconstant columns of `values`."""
    by_lag = estimate_autocorrelations(values)
    mean_by_lag = by_lag.sum(axis=1) / _count_varying_variables(by_lag)
    return float(1 + 2 * mean_by_lag @ mean_by_lag)


def is_price_like(values: Floats) -> bool:
    """Return whether `values` has 50 or more rows, is positive, and has a random walk's autocorrelation."""
    if len(values) < 50 or (values <= 0).any():
        return False
    median_autocorrelation = np.median(_compute_sample_autocorrelations(values, 1))
    # The sample autocorrelation of a random walk is biased downward by about 5 / n.
    return bool(median_autocorrelation > RANDOM_WALK_THRESHOLD - 5 / len(values))
