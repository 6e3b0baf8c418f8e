"""Scoring of a fitted model on held-out samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, as_floats, is_lazy
from dcq_dask.core.errors import InputError, ModelWarning, emit_warning
from dcq_dask.core.options import Settings
from dcq_dask.covariance.mode import compute_leading_eigenpair
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.preprocessing.regression import Regression, UnlocatedTrendError
from dcq_dask.results.model import Model
from dcq_dask.results.quality import Validation
from dcq_dask.results.queries.query import Query

# Above this mean squared z-score, the samples do not have the model's means and variances.
MAX_VARIANCE_RATIO = 2.0
MAX_MODE_ENTRIES = (
    2**22
)  # The leading mode of lazy samples comes from evenly spaced rows with so many values.


@dataclass(frozen=True)
class _RefittedTrendRegression(Regression):
    """A `Regression` that refits the trend to the query's samples, and centers the residuals on `centers`."""

    centers: Floats | float = 0.0

    @np.errstate(all="ignore")
    def transform(self, batch: SampleBatch) -> SampleBatch:
        assert batch.metadata
        metadata = batch.metadata._replace(is_fit_input=True)
        without_trend = batch._replace(metadata=metadata._replace(trend_offsets=0 * metadata.elapsed))
        single_season = metadata._replace(design=None, seasons=0 * metadata.seasons, codes=np.zeros(1, int))
        residuals = SampleBatch(super().transform(without_trend).values, single_season)
        _, detrended = Regression(Settings(detrend=True)).fit_transform(residuals)
        return batch.with_values(detrended.values + self.centers)


def _preprocess_batch(model: Model, batch: SampleBatch) -> Floats:
    """Apply the fitted pipeline. If the samples cannot be located on its trend, detrend them separately."""
    try:
        return model.preprocessing.transform(batch).values
    except UnlocatedTrendError:
        centers = model.means if model.quantiles is None else np.nanmedian(model.quantiles, axis=0)
        step = _RefittedTrendRegression(model.settings, model.climatology, model.confounding, centers=centers)
        return model.preprocessing.with_step(step).transform(batch).values


def compute_independent_log_density(centered: Floats, variances: Floats) -> Floats:
    """Return the log-density of each row's observed values under independent normals with `variances`."""
    return -np.nansum(centered**2 / variances + np.log(2 * np.pi * variances), axis=1) / 2


def _compute_leading_mode(scores: Floats) -> tuple[Floats, float]:
    """Return the first principal component of the (n, p) `scores`, and the mean square along it.

    Missing values are 0 for the eigenvector. A row's amplitude along it is the least-squares fit to its
    observed values, and rows with fewer of those get less weight.
    """
    observed_mask = ~np.isnan(scores)
    zero_filled = np.where(observed_mask, scores, 0)
    if not zero_filled.any():
        raise InputError("Every observed value equals the model's mean, so the samples cannot validate it.")
    _, pattern = compute_leading_eigenpair(
        lambda vector: zero_filled.T @ (zero_filled @ vector), np.count_nonzero(zero_filled, axis=0) > 0, 1e-8
    )
    observed_fractions = observed_mask @ pattern**2
    is_informative = observed_fractions > 0
    observed_fractions = observed_fractions[is_informative]
    amplitudes = (zero_filled @ pattern)[is_informative] / observed_fractions
    return pattern, float(np.average(amplitudes**2, weights=observed_fractions**2))


def _score_samples(model: Model, batch: SampleBatch) -> Floats:
    """Return four columns: each sample's log-density, gain, Σ z², and number of observed values."""
    values = _preprocess_batch(model, batch)
    is_modeled = model.labels >= 0
    centered = (values - model.means)[:, is_modeled]
    observed_counts = np.count_nonzero(~np.isnan(centered), axis=1)
    log_densities = np.zeros(len(values))
    log_densities[observed_counts > 0] = model.compute_log_density(values[observed_counts > 0])
    # A store of format 1 lacks the training variances, and the model's variances replace them.
    variances = (model.compute_model_variances() if model.variances is None else model.variances)[is_modeled]
    gains = log_densities - compute_independent_log_density(centered, variances)
    return np.column_stack(
        [log_densities, gains, np.nansum(centered**2 / variances, axis=1), observed_counts]
    )


def validate_model(result: Model, source: Any, options: dict[str, Any]) -> Validation:
    """Read raw samples from `source` and score the model on them, as `Result.validate` describes."""
    query = Query.from_raw(result, source, options)
    metadata = query.batch.metadata
    if result.settings.detrend and metadata and np.isnan(metadata.origin):  # Their own trend needs all rows.
        query = replace(query, batch=query.load_batch())
    scores = as_floats(query.map_samples("validate", _score_samples, 4))
    scored_rows = np.flatnonzero(scores[:, -1])
    if not len(scored_rows):
        raise InputError("data has no observed value of any modeled variable.")
    log_density, gain, squared_z_score, observed_count = scores.sum(axis=0)
    gain /= observed_count
    # Samples far from the model's means cost the independent baseline more than they cost the model, so the
    # difference alone would reward them.
    variance_ratio = squared_z_score / observed_count
    if variance_ratio > MAX_VARIANCE_RATIO:
        gain -= variance_ratio - MAX_VARIANCE_RATIO
        emit_warning(
            f"The samples' mean squared distance from the model's means is {variance_ratio:.3g} times its "
            "variances, so the model does not describe them. Check their units and their means.",
            ModelWarning,
        )

    batch = query.batch
    if is_lazy(batch.values):
        stride = -(-len(scored_rows) * result.variables.count // MAX_MODE_ENTRIES)
        batch = replace(query, batch=batch.take(scored_rows[::stride])).load_batch()
    is_modeled = result.labels >= 0
    centered = (_preprocess_batch(result, batch) - result.means)[:, is_modeled]
    pattern = np.zeros(result.variables.count)
    pattern[is_modeled], leading_variance = _compute_leading_mode(centered / result.scales[is_modeled])
    leading_variance_ratio = result.compute_sum_variance(pattern / result.scales) / leading_variance
    return Validation(
        float(gain), leading_variance_ratio, float(log_density / len(scored_rows)), len(scored_rows)
    )
