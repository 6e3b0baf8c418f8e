"""Imputation and sampling, from the conditional distribution of missing values given the observed ones."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, as_floats, is_instance, is_lazy
from dcq_dask.core.errors import DataWarning, InputError, emit_warning
from dcq_dask.core.resources import LOCAL_CAPACITY
from dcq_dask.execution.executor import Executor
from dcq_dask.execution.factory import map_in_batches
from dcq_dask.io.feature_selection import make_unique_names
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.preprocessing.pipeline import PreprocessingPipeline
from dcq_dask.results.model import Model
from dcq_dask.results.queries.chunks import map_chunks
from dcq_dask.results.queries.labels import align_weights
from dcq_dask.results.queries.measurement_noise import align_noise, compute_noise_variances
from dcq_dask.results.queries.posterior import Moments, Observations, Posterior
from dcq_dask.results.queries.query import Query

QUADRATURE_NODE_COUNT = 40  # For the moments of a normal variable after a nonlinear inverse transform.
MIN_CALIBRATION_SAMPLES = 10


class _MeanAndStd(NamedTuple):
    mean: Any
    std: Any


class Imputed(_MeanAndStd):
    """The conditional moments that `Result.impute` returns, in the data's units and labeled like the data.

    It unpacks as the pair (`mean`, `std`).

    Attributes
    ----------
    mean : ndarray, Series, DataFrame, DataArray or dict
        The conditional mean of each value. An observation without noise is unchanged.
    std : ndarray, Series, DataFrame, DataArray or dict
        The conditional standard deviation of each value. It is 0 for an observation without noise.
    aggregate_mean, aggregate_std : dict
        The same for each of the `aggregates`, by its name, with one value for each sample.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
    >>> mean, std = result.impute([1.0, float("nan")])
    >>> mean.round(2).tolist(), std.round(2).tolist()
    ([1.0, 0.6], [0.0, 0.8])
    """

    aggregate_mean: Mapping[Any, Any] = MappingProxyType({})
    aggregate_std: Mapping[Any, Any] = MappingProxyType({})


class ImputationOptions(NamedTuple):
    """The arguments of `Result.impute` that define the posterior."""

    noise: Any = 0.0
    aggregates: Mapping[Any, Any] | None = None
    calibration: Any = None
    parameter_uncertainty: bool | None = None


def _get_inflation_terms(model: Model, is_requested: bool | None) -> Floats:
    """Return the model's `inflation_terms`, or those that change nothing if they do not apply."""
    if is_requested and model.inflation_terms is None:
        raise InputError(
            "parameter_uncertainty needs statistics of the samples, which this result lacks. Fit it again."
        )
    if is_requested is None:
        is_requested = bool(model.climatology or (model.selection and model.selection.rule != "given"))
    if is_requested and model.inflation_terms is not None:
        return model.inflation_terms
    return np.outer([1, 0], np.ones(model.variables.count))


def _align_aggregates(model: Model, aggregates: Mapping[Any, Any]) -> Floats:
    """Return the weights with shape (p, n_aggregates), and 0 for variables that the fit never observed."""
    if not isinstance(aggregates, Mapping):
        raise InputError("aggregates must be a dict of weights by name, such as {'nino34': weights}.")
    if aggregates and not model.preprocessing.is_translation:
        raise InputError(
            "aggregates have no exact distribution in a model of ranks, logarithms or categories. Compute "
            "them from the draws of sample(given=)."
        )
    weights = np.zeros((model.variables.count, len(aggregates)))
    is_unobserved = np.isnan(model.means)
    for column, (name, labeled_weights) in zip(weights.T, aggregates.items(), strict=True):
        column[:] = align_weights(model.variables, labeled_weights)
        if lost_weight := np.abs(column[is_unobserved]).sum():
            emit_warning(
                f"{lost_weight / np.abs(column).sum():.0%} of the weight of {name!r} is on variables that "
                "the fit never observed. The sum omits them, and the other weights are not rescaled.",
                DataWarning,
            )
    weights[is_unobserved] = 0
    return weights


def _read_calibration(posterior: Posterior, source: Any) -> Observations:
    """Return the complete samples in `source`."""
    batch = Query.from_raw(posterior.model, source, {}).load_batch()
    preprocessed = posterior.model.preprocessing.with_linear_tails().transform(batch)
    observations = posterior.make_observations(preprocessed, np.zeros(1))
    complete_rows = np.flatnonzero(~observations.noise_variances.any(axis=1))
    if len(complete_rows) < MIN_CALIBRATION_SAMPLES:
        raise InputError(
            f"calibration needs {MIN_CALIBRATION_SAMPLES} samples without missing values, but has "
            f"{len(complete_rows)}."
        )
    return observations.take(complete_rows)


def _make_posterior(model: Model, options: ImputationOptions, weights: Floats) -> Posterior:
    """Return the posterior for `options`, whose aggregates have these aligned `weights`."""
    if model.settings.log_returns:
        raise InputError(
            "Prices cannot be imputed with log_returns=True, because a missing price affects two returns. "
            "Fit the returns directly, and impute those."
        )
    merged_weights = np.zeros_like(weights)
    np.add.at(merged_weights, model.representatives, weights)
    posterior = Posterior(
        model.without_caches(), _get_inflation_terms(model, options.parameter_uncertainty), merged_weights
    )
    if options.calibration is None:
        return posterior
    return replace(posterior, calibration=_read_calibration(posterior, options.calibration))


def _convert_moments_to_data_units(
    preprocessing: PreprocessingPipeline, batch: SampleBatch, means: Floats, stds: Floats
) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of N(`means`, `stds`²) after the inverse of the preprocessing.

    For normal scores and logarithms that inverse is nonlinear, so this uses Gauss-Hermite quadrature.
    """

    def invert_preprocessing(values: Floats) -> Floats:
        return preprocessing.inverse_transform(batch.with_values(values)).values

    medians = invert_preprocessing(means)
    if preprocessing.is_translation:
        return medians, stds
    nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODE_COUNT)
    # Moments about the median avoid cancellation in the variance.
    first_moments, second_moments = np.zeros((2, *means.shape))
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        deviations = invert_preprocessing(means + node * stds) - medians
        first_moments += weight * deviations
        second_moments += weight * deviations**2
    return medians + first_moments, np.sqrt(np.maximum(second_moments - first_moments**2, 0))


def _restore_unmodeled_columns(table: Any, imputed: Imputed) -> Imputed:
    """Insert the `imputed` columns into the full `table`, whose other columns keep their values."""
    import pandas as pd

    frame = pd.DataFrame(table)
    names = pd.Index(make_unique_names(frame)).astype(str)
    column_indices = names.get_indexer(imputed.mean.columns.astype(str))
    if (column_indices < 0).any():  # The table lacks some of the model's variables.
        return imputed
    means = frame.copy()
    stds = pd.DataFrame(np.where(frame.isna(), np.nan, 0), frame.index, frame.columns)
    means.isetitem(column_indices, imputed.mean.to_numpy())
    stds.isetitem(column_indices, imputed.std.to_numpy())
    if isinstance(table, np.ndarray):
        return Imputed(means.to_numpy(), stds.to_numpy())
    return Imputed(means, stds)


def _compute_group_moments(observations: Observations, posterior: Posterior) -> Moments:
    return posterior.compute_moments(observations)


def _compute_groups_as_tasks(
    executor: Executor, posterior: Posterior, groups: list[Observations]
) -> list[Moments]:
    """Return the moments of each of `groups`, and publish the number that have finished."""
    report = partial(executor.report_step, "Pattern of missing values", total=len(groups))
    return map_in_batches(executor, "impute", _compute_group_moments, groups, posterior, on_progress=report)


def _impute_batch(
    posterior: Posterior,
    weights: Floats,
    raw_batch: SampleBatch,
    noise: Floats,
    compute_groups: Callable[[list[Observations]], list[Moments]] | None = None,
) -> Floats:
    """Return the means, the standard deviations, and both for the aggregates with `weights`, side by side.

    `compute_groups` replaces a loop of `posterior.compute_moments`.
    """
    model = posterior.model
    observed = raw_batch.values
    noise_variances = compute_noise_variances(model, observed, noise)
    is_exact = noise_variances == 0
    preprocessing = model.preprocessing.with_linear_tails()
    batch = preprocessing.transform(raw_batch)
    observations = posterior.make_observations(batch, noise_variances)
    row_groups = observations.group_rows()
    groups = [observations.take(rows) for rows in row_groups]
    del observations, noise_variances
    moments_by_group = compute_groups(groups) if compute_groups else map(posterior.compute_moments, groups)

    output = np.empty((len(observed), 2 * sum(weights.shape)))
    means, stds, aggregate_means, aggregate_stds = _split_output(output, weights)
    for rows, moments in zip(row_groups, moments_by_group, strict=True):
        means[rows] = moments.means
        stds[rows] = np.sqrt(moments.variances)
        aggregate_stds[rows] = np.sqrt(moments.aggregate_variances)
    duplicates, representatives = model.merged.T
    means[:, duplicates] = means[:, representatives]
    stds[:, duplicates] = stds[:, representatives]
    means += model.means
    stds += 0 * model.means  # This gives NaN for the variables that the fit never observed.
    means[:], stds[:] = _convert_moments_to_data_units(preprocessing, batch, means, stds)
    np.copyto(means, observed, where=is_exact)
    stds[is_exact] = 0
    is_weighted = weights.any(axis=1)
    aggregate_means[:] = means[:, is_weighted] @ weights[is_weighted]
    return output


def _split_output(output: Any, weights: Floats) -> list[Any]:
    """Return the four parts of the output of `_impute_batch`, as views."""
    variable_count, aggregate_count = weights.shape
    boundaries = np.cumsum([0, variable_count, variable_count, aggregate_count, aggregate_count])
    return [output[:, start:stop] for start, stop in pairwise(boundaries)]


def impute_missing_values(
    query: Query,
    options: ImputationOptions,
    executor_context: AbstractContextManager[Executor],
) -> Imputed:
    """Return the conditional moments of every value of the query, as `Result.impute` describes them.

    Samples with the same missing values and noise share one Cholesky factorization. In memory, such groups
    are independent tasks. A lazy query has one task for each chunk instead. It does not enter
    `executor_context`, so it does not wait for a worker.
    """
    model = query.model
    aggregates = {} if options.aggregates is None else options.aggregates
    weights = _align_aggregates(model, aggregates)
    posterior = _make_posterior(model, options, weights)
    noise = align_noise(query, options.noise)
    impute_batch = partial(_impute_batch, posterior, weights)
    width = 2 * sum(weights.shape)
    if not is_lazy(query.batch.values):
        with executor_context as executor:
            output = impute_batch(query.batch, noise, partial(_compute_groups_as_tasks, executor, posterior))
    elif len(noise) == 1:
        output = map_chunks("impute", partial(impute_batch, noise=noise), query.batch, width)
    else:
        output = map_chunks("impute", impute_batch, query.batch, width, noise)

    means, stds, aggregate_means, aggregate_stds = _split_output(output, weights)
    imputed = Imputed(query.aligned.unflatten(means), query.aligned.unflatten(stds))
    table = query.full_table
    is_matrix = isinstance(table, np.ndarray) and table.ndim == 2
    if is_matrix or is_instance(table, "pandas", "DataFrame"):
        imputed = _restore_unmodeled_columns(table, imputed)
    imputed.aggregate_mean, imputed.aggregate_std = (
        {name: query.aligned.label_samples(columns[:, index], name) for index, name in enumerate(aggregates)}
        for columns in (aggregate_means, aggregate_stds)
    )
    return imputed


def draw_samples(model: Model, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` preprocessed samples, with shape (count, p).

    Constant variables keep their value, and entirely missing variables are NaN.
    """
    LOCAL_CAPACITY.require_memory(32 * count * model.variables.count, "Sampling", "use a smaller n")
    draws = model.gaussian.draw_samples(count, rng)
    draws[model.excluded] = 0
    return draws[model.representatives].T + model.means


def draw_conditional_samples(
    query: Query, options: ImputationOptions, count: int, rng: np.random.Generator
) -> Any:
    """Return `count` labeled copies of the query's samples, with missing and noisy values drawn anew."""
    model = query.model
    posterior = _make_posterior(model, options, np.zeros((model.variables.count, 0)))
    LOCAL_CAPACITY.require_memory(48 * count * query.batch.values.size, "Sampling", "use a smaller n")
    raw_batch = query.load_batch()
    noise_variances = compute_noise_variances(
        model, raw_batch.values, as_floats(align_noise(query, options.noise))
    )
    preprocessing = model.preprocessing.with_linear_tails()
    batch = preprocessing.transform(raw_batch)
    observations = posterior.make_observations(batch, noise_variances)
    draws = np.empty((count, *batch.values.shape))
    for rows in observations.group_rows():
        draws[:, rows] = posterior.draw_samples(observations.take(rows), count, rng)
    restored = preprocessing.inverse_transform(
        batch.with_values(draws[..., model.representatives] + model.means)
    )
    return query.aligned.unflatten(np.where(noise_variances == 0, raw_batch.values, restored.values))
