"""The regression of every present variable on all past ones: the coefficients of a vector autoregression.

With many samples per coefficient it is least squares. Otherwise least squares is noisy, and biased because
the past contains earlier residuals. A sparse regression is then debiased with a sparse precision matrix of
the past variables.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError
from dcq_dask.preprocessing.autocorrelation import compute_variance_inflation, estimate_autocorrelations

# The limits of least squares on q past variables and n samples. Its bias in standard errors grows as q / √n.
MIN_SAMPLES_PER_COEFFICIENT = 4
MAX_COEFFICIENTS_PER_ROOT = 2.5
MIN_UNEXPLAINED_FRACTION = 1e-10  # Of a past variable's variance, given the earlier ones in the design.
SELECTION_ROUNDS = 5
MIN_SELECTED_Z_SCORE = 3.0
MAX_SELECTED_FRACTION = 0.25  # A sparse regression has at most this many coefficients per sample.


class LaggedCoefficients(NamedTuple):
    """The estimates and their standard errors, of shape (n_past, n_present)."""

    estimates: Floats
    standard_errors: Floats
    degrees_of_freedom: Floats  # Of each present variable's residuals.


class _Regression(NamedTuple):
    """A regression whose errors are `influences @ innovations`."""

    estimates: Floats
    influences: Floats  # Of shape (n_past, n_samples).
    residuals: Floats
    leverages: Floats  # They broadcast to the shape of `residuals`.


def _solve_least_squares(past: Floats, present: Floats) -> _Regression:
    basis, triangle = linalg.qr(past, mode="economic")
    if (triangle.diagonal() ** 2 <= MIN_UNEXPLAINED_FRACTION * (past**2).sum(axis=0)).any():
        raise InputError(
            "Some variables are linear combinations of others, so their separate effects are undefined. "
            "Remove the duplicates and the totals."
        )
    influences = linalg.solve_triangular(triangle, basis.T)
    residuals = present - basis @ (basis.T @ present)
    return _Regression(influences @ present, influences, residuals, (basis**2).sum(axis=1, keepdims=True))


def _debias_sparse_regression(past: Floats, present: Floats, past_precision: sparse.csr_array) -> _Regression:
    """Alternate between debiasing all coefficients, and least squares on the significant ones."""
    influences = past_precision @ past.T
    influences /= np.einsum("ij,ji->i", influences, past)[:, None]
    influence_norms = np.linalg.norm(influences, axis=1)
    max_selected_count = int(MAX_SELECTED_FRACTION * len(past))
    estimates = influences @ present
    residuals = present.copy()
    leverages = np.zeros(present.shape)
    for _ in range(SELECTION_ROUNDS):
        for target, column in enumerate(estimates.T):
            z_scores = np.abs(column) / influence_norms / residuals[:, target].std().clip(1e-300)
            selected = np.flatnonzero(z_scores > MIN_SELECTED_Z_SCORE)
            selected = selected[np.argsort(-z_scores[selected])[:max_selected_count]]
            design = past[:, selected]
            inverse = np.linalg.pinv(design.T @ design, hermitian=True) @ design.T
            column[:] = 0
            column[selected] = inverse @ present[:, target]
            residuals[:, target] = present[:, target] - design @ column[selected]
            leverages[:, target] = np.einsum("ij,ji->i", design, inverse)
        estimates += influences @ residuals
    return _Regression(estimates, influences, residuals, leverages)


def regress_on_past(
    past: Floats,
    present: Floats,
    weights: Floats,
    removed_rank: int,
    fit_precision: Callable[[Floats], sparse.csr_array],
) -> LaggedCoefficients:
    """Return the weighted regression of `present` on `past` and an intercept. Rows are in order of time.

    `removed_rank` is the number of degrees of freedom that the preprocessing used. `fit_precision` returns a
    sparse precision matrix for some samples.

    Each variance is the larger of the classical one and the heteroskedasticity-consistent one (HC2). It grows
    by Bartlett's factor if too few lags leave the residuals autocorrelated.
    """
    roots = np.sqrt(weights)[:, None]
    past, present = (roots * (values - weights @ values / weights.sum()) for values in (past, present))
    sample_count = len(past) - removed_rank
    if past.shape[1] <= min(
        sample_count / MIN_SAMPLES_PER_COEFFICIENT, MAX_COEFFICIENTS_PER_ROOT * np.sqrt(sample_count)
    ):
        estimates, influences, residuals, leverages = _solve_least_squares(past, present)
    else:
        estimates, influences, residuals, leverages = _debias_sparse_regression(
            past, present, fit_precision(past)
        )
    squares = residuals**2 / (1 - leverages).clip(1e-9)
    squared_influences = influences**2
    variances = np.outer(squared_influences @ weights, squares.sum(axis=0) / weights.sum())
    np.maximum(variances, squared_influences @ squares, out=variances)
    residual_counts = len(past) - leverages.sum(axis=0)
    degrees_of_freedom = (residual_counts - 1 - removed_rank).clip(1)
    variances *= residual_counts / degrees_of_freedom

    by_residual = estimate_autocorrelations(residuals)
    by_influence = estimate_autocorrelations(influences.T)
    lag_count = min(len(by_residual), len(by_influence))
    variances *= compute_variance_inflation(by_influence[:lag_count], by_residual[:lag_count])
    return LaggedCoefficients(estimates, np.sqrt(variances), degrees_of_freedom)
