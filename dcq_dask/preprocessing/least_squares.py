"""Weighted least squares of each variable on seasons, time and confounds, from sums over chunks of rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core import limits
from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.preprocessing.metadata import SampleMetadata
from dcq_dask.preprocessing.seasonal_cycle import HarmonicSmoother

COLLINEARITY_TOLERANCE = 1e-10  # Combinations of regressors with less variance than this are ignored.


@dataclass(frozen=True)
class RegressionSums(Sized):
    """Weighted sums over the observed values, after subtracting each variable's `origin`.

    A sample has the weight w, the value x and the regressors r.

    The last axis is the variables. It has length 1 in the sums of weights and regressors if no value is
    missing.
    """

    counts: Floats  # Σ w, by season.
    sums: Floats  # Σ w x, by season.
    regressor_sums: Floats  # Σ w r, by regressor and season.
    regressor_squares: Floats  # Σ w r r', by pair of regressors.
    products: Floats  # Σ w r x, by regressor.
    minimums: Floats
    maximums: Floats

    @property
    def origin(self) -> Floats:
        """The value that is subtracted before summing, so that a large mean costs no precision."""
        return np.where(np.isfinite(self.minimums), self.minimums, 0)

    def __add__(self, other: "RegressionSums") -> "RegressionSums":
        combined = replace(
            self,
            minimums=np.fmin(self.minimums, other.minimums),
            maximums=np.fmax(self.maximums, other.maximums),
        )
        self_sums, self_products = self._shift_origin(combined.origin)
        other_sums, other_products = other._shift_origin(combined.origin)
        return replace(
            combined,
            counts=self.counts + other.counts,
            sums=self_sums + other_sums,
            regressor_sums=self.regressor_sums + other.regressor_sums,
            regressor_squares=self.regressor_squares + other.regressor_squares,
            products=self_products + other_products,
        )

    def expand_seasons(self, indices: Indices, season_count: int) -> "RegressionSums":
        """Return the sums for `season_count` seasons, which are empty except for these at `indices`."""
        expanded = {}
        for name in ("counts", "sums", "regressor_sums"):
            array = getattr(self, name)
            expanded[name] = np.zeros((*array.shape[:-2], season_count, array.shape[-1]))
            expanded[name][..., indices, :] = array
        return replace(self, **expanded)

    def _shift_origin(self, new_origin: Floats) -> tuple[Floats, Floats]:
        """Return `sums` and `products` for values that are measured from `new_origin`."""
        shift = self.origin - new_origin
        return self.sums + self.counts * shift, self.products + self.regressor_sums.sum(axis=1) * shift


def compute_regression_sums(values: Floats, metadata: SampleMetadata) -> RegressionSums:
    """Return the sums of one chunk. Infinite values count as missing; a later stage rejects them."""
    row_count = len(values)
    regressors = metadata.regressors
    weights = metadata.sample_weights
    by_season = sparse.csr_array(
        (weights, (metadata.seasons, np.arange(row_count))), (metadata.n_seasons, row_count)
    )
    minimums = np.fmin.reduce(values)
    maximums = np.fmax.reduce(values)
    values = values - np.where(np.isfinite(minimums), minimums, 0)
    observed_mask = np.ones((row_count, 1))
    if not np.isfinite(values.sum()):
        limits.DENSE_VALUES.check_size(
            regressors.shape[1] ** 2 * len(minimums), "With missing values, the regression on confounds"
        )
        is_finite = np.isfinite(values)
        observed_mask = is_finite.astype(float)
        values = np.where(is_finite, values, 0)
    weighted_regressors = regressors.T * weights
    return RegressionSums(
        counts=by_season @ observed_mask,
        sums=by_season @ values,
        regressor_sums=np.array([(by_season * column) @ observed_mask for column in regressors.T]),
        regressor_squares=np.array(
            [(weighted_regressors * column) @ observed_mask for column in regressors.T]
        ),
        products=weighted_regressors @ values,
        minimums=minimums,
        maximums=maximums,
    )


def _solve_normal_equations(squares: Floats, products: Floats, counts: Floats) -> tuple[Floats, int]:
    """Return each variable's minimum-norm solution, and the largest rank of the equations."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(squares.T))
    is_used = eigenvalues > COLLINEARITY_TOLERANCE * counts[:, None]
    projections = np.nan_to_num(products.T)[:, None] @ eigenvectors
    coefficients = projections / np.where(is_used, eigenvalues, np.inf)[:, None]
    return (coefficients @ eigenvectors.mT)[:, 0].T, int(is_used.sum(axis=1).max())


class Coefficients(NamedTuple):
    """The fitted coefficients. `means` and `intercepts` are relative to `RegressionSums.origin`."""

    means: Floats  # NaN for a variable with no observed value.
    intercepts: Floats  # By season and variable.
    slopes: Floats  # By regressor and variable.
    rank: int  # The rank of the trend and the confounds together.


def solve_regression(
    sums: RegressionSums, has_trend: bool, smoother: HarmonicSmoother | None = None
) -> Coefficients:
    """Solve for each variable's seasonal intercepts and slopes.

    Without confounds, the trend is that of the anomalies. With confounds, or with a `smoother` that makes
    the intercepts harmonics, all terms are one regression.
    """
    counts = sums.counts.sum(axis=0)
    means = sums.sums.sum(axis=0) / counts
    is_observed = smoother.is_observed if smoother else sums.counts > 0
    compute_means = smoother.compute_means if smoother else lambda by_season: by_season / sums.counts
    seasonal_means = np.where(is_observed, compute_means(sums.sums), means)
    regressor_sums = sums.regressor_sums
    has_confounds = len(regressor_sums) > 1
    regressor_means = np.where(
        is_observed & (has_confounds or bool(smoother)),
        compute_means(regressor_sums),
        regressor_sums.sum(axis=1, keepdims=True) / counts,
    )
    squares = sums.regressor_squares - np.einsum("isv,jsv->ijv", regressor_sums, regressor_means)
    products = sums.products - (seasonal_means * regressor_sums).sum(axis=1)
    slopes = np.zeros_like(products)
    rank = 0
    if has_trend or has_confounds:
        used = slice(0 if has_trend else 1, None)
        slopes[used], rank = _solve_normal_equations(squares[used, used], products[used], counts)
    intercepts = np.nan_to_num(seasonal_means - np.einsum("iv,isv->sv", slopes, regressor_means))
    return Coefficients(means, intercepts, slopes, rank)
