"""Spearman's and Kendall's correlations, transformed to estimate the correlation of latent Gaussians."""

import numpy as np
from scipy.special import ndtr

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import TooLargeError
from dcq_dask.core.threads import ThreadPool, make_slices
from dcq_dask.covariance.estimator import CovarianceEstimator
from dcq_dask.covariance.moments import CHUNK_ENTRIES, PANEL
from dcq_dask.covariance.pairwise import assemble_correlations, compute_pairwise_correlations

MAX_KENDALL_OPERATIONS = 3e13  # The limit on n² p (p + 400), which takes a few minutes.


class Spearman(CovarianceEstimator):
    """2 sin(πρ / 6), where ρ is the Pearson correlation of the ranks."""

    name = "spearman"
    uses_normal_scores = True

    def compute_correlations(self, samples: Floats, pool: ThreadPool) -> Floats:
        matrix = compute_pairwise_correlations(ndtr(samples), pool)
        matrix *= np.pi / 6
        np.sin(matrix, out=matrix)
        matrix *= 2
        return matrix

    def compute_standard_errors(self, correlations: Floats, sample_counts: Floats | float) -> Floats:
        """Use the first terms of the series in ρ², which is accurate to about 2%."""
        squares = correlations**2
        return np.pi / 3 * (1 - squares) * (1 + 0.083 * squares) / np.sqrt(sample_counts)


def _compute_tau(scores: Floats, pool: ThreadPool) -> Floats:
    """Return Kendall's τ-b, from products of the signs of all differences between two samples.

    The signs and their sums over one batch of lags are exact in float32.
    """
    sample_count, variable_count = scores.shape
    is_missing = np.isnan(scores)
    has_missing_values = is_missing[:, ~is_missing.all(axis=0)].any()
    values = scores.astype(np.float32)
    concordance = np.zeros((variable_count, variable_count))
    # The number of untied differences of the row's variable, among those that the column's variable has.
    untied_counts = np.zeros((variable_count, variable_count if has_missing_values else 1))
    for lags in make_slices(sample_count - 1, max(4 * CHUNK_ENTRIES // scores.size, 1)):
        differences = np.concatenate(
            [values[lag + 1 :] - values[: -lag - 1] for lag in range(lags.start, lags.stop)]
        )
        is_observed = np.isfinite(differences) if has_missing_values else np.ones((len(differences), 1))
        observed_mask = is_observed.astype(np.float32)
        signs = (differences > 0).astype(np.float32) - (differences < 0)

        def add_panel(rows: slice, signs: Floats = signs, observed_mask: Floats = observed_mask) -> None:
            concordance[rows, : rows.stop] += signs[:, rows].T @ signs[:, : rows.stop]
            untied_counts[rows] += np.abs(signs[:, rows]).T @ observed_mask

        pool.map(add_panel, make_slices(variable_count, 2 * PANEL)[::-1])
    untied_counts = np.broadcast_to(untied_counts, concordance.shape)

    def compute_tile(rows: slice, columns: slice) -> Floats:
        return concordance[rows, columns] / np.sqrt(
            untied_counts[rows, columns] * untied_counts[columns, rows].T
        )

    return assemble_correlations(variable_count, compute_tile, pool)


class Kendall(CovarianceEstimator):
    """sin(πτ / 2), where τ is Kendall's τ-b."""

    name = "kendall"
    uses_normal_scores = True

    def check_shape(self, sample_count: int, variable_count: int) -> None:
        if sample_count**2 * variable_count * (variable_count + 400) > MAX_KENDALL_OPERATIONS:
            raise TooLargeError(
                f"Kendall's correlation compares every two samples, which is too much for {sample_count:,} "
                f"samples of {variable_count:,} variables. Use correlation='spearman', which estimates the "
                "same matrix."
            )

    def count_matrices(self, has_missing_values: bool) -> int:
        return 2 + has_missing_values

    def compute_correlations(self, samples: Floats, pool: ThreadPool) -> Floats:
        matrix = _compute_tau(samples, pool)
        matrix *= np.pi / 2
        return np.sin(matrix, out=matrix)

    def compute_standard_errors(self, correlations: Floats, sample_counts: Floats | float) -> Floats:
        variance_factor = np.pi**2 / 9 - 4 * np.arcsin(correlations / 2) ** 2
        return np.sqrt((1 - correlations**2) * variance_factor.clip(0) / sample_counts)
