"""The distribution of preprocessed samples given their observed values, and of weighted sums of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.results.gaussian import Conditioner, group_equal_rows
from dcq_dask.results.model import Model

# A sample's inflation lowers the relative weight of its noise. For that purpose the trend's part is rounded
# to a power of this factor, so that many samples share a factorization.
INFLATION_STEP = 2.0


class Observations(NamedTuple):
    """Centered samples. Merged variables are combined into their representatives, and excluded ones are 0."""

    values: Floats  # Of shape (n, p). Missing values are 0.
    noise_variances: Floats  # Relative to the inflated model. They are inf for missing values.
    squared_times: Floats  # Of shape (n, 1), from the origin of the trend. They are 0 without a trend.

    def take(self, rows: Indices) -> "Observations":
        return Observations(*(array[rows] for array in self))

    def group_rows(self) -> list[Indices]:
        """Return the indices of each set of rows that have the same missing values and noise."""
        return group_equal_rows(self.noise_variances)


class Moments(NamedTuple):
    """Conditional moments, with one row per sample."""

    means: Floats
    variances: Floats
    aggregate_variances: Floats


def _combine_merged(model: Model, values: Floats, noise_variances: Floats) -> None:
    """Combine each representative's observation with those of its duplicates, by precision and in place."""
    for duplicate, representative in model.merged:
        pair = [representative, duplicate]
        first, second = noise_variances[:, pair].T
        with np.errstate(all="ignore"):
            shares = np.where((first == 0) | np.isinf(second), 0, 1 / (1 + second / first))
            noise_variances[:, representative] = 1 / (1 / first + 1 / second)
        values[:, representative] += shares * (values[:, duplicate] - values[:, representative])


@dataclass(frozen=True, eq=False)
class Posterior:
    """A model, with the arguments of a query that apply to all samples."""

    model: Model
    inflation_terms: Floats  # See `compute_variance_inflation_terms`.
    aggregate_weights: Floats  # Of shape (p, n_aggregates).
    calibration: Observations | None = None  # Complete samples that the fit has not seen.
    # The latest conditioner, by its noise variances. Consecutive chunks often have the same missing values.
    _cache: dict[bytes, Conditioner] = field(default_factory=dict, init=False)

    def compute_inflations(self, squared_times: Floats) -> Floats:
        """Return the factor on each sample's variances."""
        constants, slopes = self.inflation_terms
        return constants + squared_times * slopes if slopes.any() else constants[None]

    def make_observations(self, batch: SampleBatch, noise_variances: Floats) -> Observations:
        """Return the observations for a preprocessed `batch`, whose values have these `noise_variances`."""
        model = self.model
        values = batch.values - model.means
        model.reject_infinite_values(values)
        noise_variances = np.where(np.isnan(values), np.inf, noise_variances)
        values = np.nan_to_num(values, copy=False)
        _combine_merged(model, values, noise_variances)
        values[:, model.excluded] = 0
        noise_variances[:, model.excluded] = 0
        offsets = batch.metadata.trend_offsets if batch.metadata else None
        squared_times = np.zeros((len(values), 1)) if offsets is None else offsets[:, None] ** 2
        constant, slope = self.inflation_terms[:, model.labels >= 0].mean(axis=1)
        exponents = np.round(np.log1p(slope / constant * squared_times) / np.log(INFLATION_STEP))
        noise_variances /= constant * INFLATION_STEP**exponents
        return Observations(values, noise_variances, squared_times)

    def _get_conditioner(self, noise_variances: Floats) -> Conditioner:
        key = noise_variances.tobytes()
        conditioner = self._cache.get(key)
        if conditioner is None:
            self._cache.clear()
            conditioner = Conditioner(self.model.padded_precision, self.model.loadings, noise_variances)
            self._cache[key] = conditioner
        return conditioner

    def _compute_uncalibrated(self, conditioner: Conditioner, observations: Observations) -> Moments:
        unknown = conditioner.unknown_indices
        errors = conditioner.error_distribution
        means = observations.values.copy()
        means[:, unknown] = errors.solve(conditioner.compute_information_vectors(observations.values)).T
        variances = np.zeros(means.shape[1])
        variances[unknown] = errors.variances
        # The constant term and the trend's term of the inflation are independent errors.
        aggregate_terms = np.zeros((2, self.aggregate_weights.shape[1]))
        for terms, factors in zip(aggregate_terms, self.inflation_terms, strict=True):
            weights = (np.sqrt(factors)[:, None] * self.aggregate_weights)[unknown]
            if weights.any():
                terms[:] = (weights * errors.solve(weights)).sum(axis=0)
        return Moments(
            means,
            variances * self.compute_inflations(observations.squared_times),
            aggregate_terms[0] + observations.squared_times * aggregate_terms[1],
        )

    def _compute_calibration_ratios(
        self, conditioner: Conditioner, noise_variances: Floats
    ) -> tuple[float, Floats]:
        """Impute the calibration samples from the same variables, with the same noise.

        Return the mean squared z-score of the unknown variables, and that of each aggregate.
        """
        assert self.calibration
        truth = self.calibration.values
        inflation = self.compute_inflations(self.calibration.squared_times)[:, self.model.labels >= 0].mean()
        stds = np.sqrt(inflation * np.where(np.isinf(noise_variances), 0, noise_variances))
        noise = stds * np.random.default_rng(0).standard_normal(truth.shape)
        moments = self._compute_uncalibrated(conditioner, self.calibration._replace(values=truth + noise))
        errors = moments.means - truth
        unknown = conditioner.unknown_indices
        aggregate_squares = (errors @ self.aggregate_weights) ** 2 / moments.aggregate_variances.clip(1e-300)
        return float(
            np.mean(errors[:, unknown] ** 2 / moments.variances[:, unknown])
        ), aggregate_squares.mean(axis=0)

    def compute_moments(self, observations: Observations) -> Moments:
        """Return the moments of samples that all have the same missing values and noise."""
        noise_variances = observations.noise_variances[0]
        if not noise_variances.any():
            return Moments(observations.values, np.zeros((1, 1)), np.zeros((1, 1)))
        conditioner = self._get_conditioner(noise_variances)
        means, variances, aggregate_variances = self._compute_uncalibrated(conditioner, observations)
        if not self.calibration:
            return Moments(means, variances, aggregate_variances)
        ratio, aggregate_ratios = self._compute_calibration_ratios(conditioner, noise_variances)
        return Moments(means, ratio * variances, aggregate_ratios * aggregate_variances)

    def draw_samples(self, observations: Observations, count: int, rng: np.random.Generator) -> Floats:
        """Return draws of shape (count, n, p), for samples with the same missing values and noise."""
        draws = np.tile(observations.values, (count, 1, 1))
        if not observations.noise_variances[0].any():
            return draws
        conditioner = self._get_conditioner(observations.noise_variances[0])
        unknown = conditioner.unknown_indices
        errors = conditioner.error_distribution
        draws[..., unknown] = errors.solve(conditioner.compute_information_vectors(observations.values)).T
        constants, slopes = self.inflation_terms[:, unknown]
        for factors in (constants, observations.squared_times * slopes):
            if factors.any():
                deviations = errors.draw_samples(count * draws.shape[1], rng).T
                draws[..., unknown] += np.sqrt(factors) * deviations.reshape(count, -1, len(unknown))
        return draws
