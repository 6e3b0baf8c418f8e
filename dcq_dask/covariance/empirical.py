"""Construction of an `Estimate` from samples, from their accumulated moments, or from a covariance matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, as_floats
from dcq_dask.core.errors import InputError
from dcq_dask.core.fingerprint import combine_digests, compute_row_digests
from dcq_dask.core.options import Settings
from dcq_dask.core.threads import ThreadPool
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.covariance.moments import Moments, accumulate_moments, compute_moments
from dcq_dask.covariance.registry import get_estimator, is_sample_product
from dcq_dask.covariance.symmetry import check_symmetric

# What each value of the option `missing` does, for error messages.
MISSING_OPTIONS = {
    "em": "fits the observed values",
    "pairwise": "correlates each pair over the samples that have both",
    "mean": "imputes the mean",
    "drop": "drops the incomplete samples",
}


class EstimationContext(NamedTuple):
    """The settings and metadata that an estimate needs in addition to the samples."""

    settings: Settings
    variables: Variables
    missing_options: tuple[str, ...]  # The values of `missing` that the caller could use instead of "error".


def _check_variance_range(variances: Floats, is_excluded: Indices, variables: Variables) -> None:
    """Raise `InputError` unless each variance and its precision, a few times its inverse, fit in float64."""
    is_extreme = ~is_excluded & ~((variances > 1e-302) & (variances < 1e305))
    variables.raise_if_any(is_extreme, "The variance is beyond the range of float64", "Rescale them.")


def _format_missing_hint(options: Sequence[str]) -> str:
    """Return a sentence that suggests these values of `missing`."""
    suggestions = [f"missing={name!r}, which {MISSING_OPTIONS[name]}" for name in options]
    return f"Pass {', or '.join(suggestions)}."


def estimate_from_moments(
    moments: Moments | None, digests: bytes, is_gram: bool, context: EstimationContext
) -> Estimate:
    """Validate the samples that `moments` describes, and return their covariance.

    `is_gram` tells whether `moments.scatter` is p x p, and `digests` holds the samples' row digests.
    Variables that are constant or entirely missing are excluded.
    """
    settings, variables, missing_options = context
    if moments is None or moments.sample_count < 2:
        alternatives = [name for name in missing_options if name != "drop"]
        hint = "Remove the variables with the most missing values."
        if alternatives:
            hint = _format_missing_hint(alternatives)
        raise InputError(f"Fewer than two samples have no missing value. {hint}")
    sample_count = moments.sample_count
    is_all_missing = moments.missing_counts == sample_count
    variables.raise_if_any(
        moments.infinite_counts > 0,
        "The data has infinite values",
        "Make them finite, or make them NaN and choose a missing= option.",
    )
    if settings.missing == "error":
        variables.raise_if_any(
            (moments.missing_counts > 0) & ~is_all_missing,
            "The data has missing values (NaN)",
            _format_missing_hint(missing_options),
        )

    scatter = moments.scatter
    weight_scale = sample_count / moments.weight_sum
    if weight_scale != 1:  # Normalize the weights to a mean of 1.
        scatter = scatter * (weight_scale if is_gram else np.sqrt(weight_scale))
    squares = scatter.diagonal() if is_gram else np.einsum("ij,ij->j", scatter, scatter)
    variances = squares / sample_count
    magnitudes = np.maximum(np.abs(moments.minima), np.abs(moments.maxima))
    is_constant = moments.maxima - moments.minima <= 4 * np.spacing(magnitudes)
    is_excluded = is_all_missing | is_constant
    _check_variance_range(variances, is_excluded, variables)
    n_effective = None
    if moments.squared_weight_sum:  # Kish's effective sample size.
        n_effective = min(moments.weight_sum**2 / moments.squared_weight_sum, float(sample_count))
    summary = Summary(
        excluded=np.flatnonzero(is_excluded),
        means=np.where(is_all_missing, np.nan, moments.means),
        scales=np.sqrt(np.where(~is_excluded & bool(settings.standardize), variances, 1)),
        variances=variances,
        n_samples=sample_count,
        fingerprint=combine_digests(digests),
        n_effective=n_effective,
        autocorrelations=np.where(
            is_excluded, 0, weight_scale * moments.lag_products / np.where(is_excluded, 1, squares)
        ),
    )
    return Estimate(scatter, is_gram, sample_count, summary)


def _estimate_dense_matrix(
    values: Floats, imputed: Estimate, settings: Settings, pool: ThreadPool
) -> Estimate:
    """Return an estimate from pairwise or rank correlations, whose S is stored as a dense matrix.

    `imputed` is the sample covariance of `values` with the missing values set to the mean.
    """
    estimator = get_estimator(settings)
    summary = imputed.summary
    is_missing = np.isnan(values)
    matrix = estimator.compute_correlations(values, pool)
    if estimator.uses_normal_scores and not estimator.is_semidefinite:
        # The correlation of latent variables with mean 0 and variance 1.
        deviations = np.ones(len(matrix))
        summary = replace(summary, means=0 * summary.means)
    else:  # A covariance, in which each variance is that of the observed values.
        observed_variances = summary.variances * imputed.divisor / (~is_missing).sum(axis=0)
        deviations = np.sqrt(observed_variances / estimator.compute_reliabilities(values))
        deviations[summary.excluded] = 1
        for row, deviation in zip(matrix, deviations, strict=True):
            row *= deviation * deviations
    has_missing_values = settings.missing == "pairwise" and is_missing[:, summary.modeled_indices].any()
    summary = replace(
        summary,
        scales=deviations if settings.standardize else np.ones(len(matrix)),
        variances=deviations**2,
        observed=np.packbits(~is_missing.T, axis=1) if has_missing_values else None,
    )
    return Estimate(matrix, is_gram=True, divisor=1, summary=summary, is_semidefinite=False)


def estimate_from_samples(
    values: Floats,
    weights: Floats | None,
    digests: bytes,
    use_gram: bool,
    context: EstimationContext,
    pool: ThreadPool,
) -> Estimate:
    """Return the covariance of preprocessed samples of shape (n, p), by the estimator in the settings.

    With `use_gram`, a sample covariance is stored as a p x p matrix, and otherwise as the centered samples.
    """
    settings = context.settings
    is_product = is_sample_product(settings)
    is_gram = use_gram and is_product
    imputed = values
    if settings.missing == "pairwise":
        is_missing = np.isnan(values)
        means = np.nansum(values, axis=0) / (~is_missing).sum(axis=0)
        # Without the clipping, the rounding error of its mean would make a constant variable vary.
        means = means.clip(np.fmin.reduce(values), np.fmax.reduce(values))
        imputed = np.where(is_missing, means, values)
    if is_gram or not len(values):
        moments = accumulate_moments(None, imputed, pool, weights)
    else:
        moments = compute_moments(imputed, weights)
    estimate = estimate_from_moments(moments, digests, is_gram, context)
    return estimate if is_product else _estimate_dense_matrix(values, estimate, settings, pool)


def estimate_from_covariance(
    values: Any, n_samples: int | None, variables: Variables, standardize: bool, compute_fingerprint: bool
) -> Estimate:
    """Validate and wrap a user's covariance matrix. Variables with a variance of 0 or NaN are excluded."""
    values = as_floats(values)
    variances = values.diagonal()
    hint = "Check how the covariance was computed."
    variables.raise_if_any(variances < 0, "covariance has a negative diagonal", hint)
    # NaN is allowed for excluded variables: it is the correlation of a constant or entirely missing one.
    is_excluded = ~(variances > 0)
    tolerances = 1e-8 * np.nan_to_num(variances) ** 0.5
    is_inconsistent = is_excluded.copy()
    is_inconsistent[is_excluded] = (np.abs(values[is_excluded]) > tolerances).any(axis=1)
    variables.raise_if_any(is_inconsistent, "covariance has covariances without a variance", hint)
    row_sums = values.sum(axis=1, where=~is_excluded) if is_excluded.any() else values.sum(axis=1)
    variables.raise_if_any(~np.isfinite(row_sums) & ~is_excluded, "covariance has NaN or infinity", hint)
    _check_variance_range(variances, is_excluded, variables)
    matrix = np.nan_to_num(values) if np.isnan(values[is_excluded]).any() else values

    summary = Summary(
        excluded=np.flatnonzero(is_excluded),
        means=np.zeros(len(matrix)),
        scales=np.sqrt(np.where(~is_excluded & standardize, variances, 1)),
        variances=variances.copy(),
        n_samples=n_samples,
        fingerprint=combine_digests(compute_row_digests(values)) if compute_fingerprint else None,
    )
    matrix = check_symmetric(matrix, "covariance", variables)
    return Estimate(matrix, is_gram=True, divisor=1, summary=summary, is_semidefinite=False)
