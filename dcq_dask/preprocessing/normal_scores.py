"""The preprocessing step of every rank-based correlation: map each variable to normal scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from dcq_dask.core.arrays import Floats
from dcq_dask.core.options import Settings
from dcq_dask.covariance.registry import get_estimator
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.step import State, Step, make_missing_state_error

MAX_QUANTILES = 2000
MAX_LOG_SLOPE = 3.0  # The tail of a bounded variable would otherwise be almost vertical.


def compute_quantiles(values: Floats) -> Floats:
    """Return each column's sorted values followed by NaN, or `MAX_QUANTILES` evenly spaced ones."""
    sorted_values = np.sort(values, axis=0)
    if len(values) <= MAX_QUANTILES:
        return sorted_values
    observed_counts = np.count_nonzero(~np.isnan(values), axis=0)
    strides = np.maximum((observed_counts + 1) / (MAX_QUANTILES + 1), 1)
    ranks = np.rint(np.arange(1, MAX_QUANTILES + 1)[:, None] * strides).astype(int)
    return np.take_along_axis(sorted_values, ranks - 1, axis=0)


@np.errstate(all="ignore")
def _compute_stds(values: Floats, weights: Floats) -> Floats:
    """Return the weighted standard deviation of each column's observed values."""
    total_weights = weights @ ~np.isnan(values)
    deviations = values - weights @ np.nan_to_num(values) / total_weights
    return np.sqrt(weights @ np.nan_to_num(deviations) ** 2 / total_weights)


class _LogNormalTail(NamedTuple):
    """The map from an excess over a variable's largest training value to an excess over its largest score.

    It is `log_slope` log(1 + excess / `scale`), which is exact for a log-normal tail. An outlier therefore
    gets a moderate score, which hardly depends on the variable's skewness.
    """

    scale: float
    log_slope: float

    @staticmethod
    def from_knots(values: Floats, scores: Floats, is_tied: bool, quantiles: Floats) -> "_LogNormalTail":
        """Fit the tail to the values at the score 0, at half the largest score, and at that score."""
        median, midpoint = np.interp([0, scores[-1] / 2], scores, values)
        if is_tied or not median < midpoint < values[-1]:  # Tied extremes show no shape.
            return _LogNormalTail(float(quantiles.std()), 1.0)
        scale = float(values[-1] - median)
        log_slope = scores[-1] / 2 / np.log(scale / (midpoint - median))
        return _LogNormalTail(scale, float(min(log_slope, MAX_LOG_SLOPE)))

    def to_scores(self, excess: Floats) -> Floats:
        return self.log_slope * np.log1p(np.maximum(excess, 0) / self.scale)

    def to_values(self, excess: Floats) -> Floats:
        return self.scale * np.expm1(np.maximum(excess, 0) / self.log_slope)


class _LinearTail(NamedTuple):
    """A tail that gains one score per standard deviation.

    Imputation uses it, because after one training outlier the inverse of a `_LogNormalTail` grows so fast
    that it dominates the imputed variances.
    """

    std: float

    def to_scores(self, excess: Floats) -> Floats:
        return np.maximum(excess, 0) / self.std

    def to_values(self, excess: Floats) -> Floats:
        return np.maximum(excess, 0) * self.std


class _ScoreMap(NamedTuple):
    """One variable's increasing map to normal scores: linear between training values, with two tails."""

    values: Floats  # The distinct training values.
    scores: Floats
    lower_tail: _LogNormalTail | _LinearTail
    upper_tail: _LogNormalTail | _LinearTail

    @staticmethod
    def from_quantiles(quantiles: Floats, has_linear_tails: bool) -> "_ScoreMap":
        observed = quantiles[~np.isnan(quantiles)]
        values, counts = np.unique(observed, return_counts=True)
        if len(values) < 2:
            tail = _LinearTail(1.0) if has_linear_tails else _LogNormalTail(1.0, 1.0)
            return _ScoreMap(np.append(values, np.nan)[:1], np.zeros(1), tail, tail)
        mean_ranks = counts.cumsum() - (counts - 1) / 2
        scores = ndtri(mean_ranks / (len(observed) + 1))
        if has_linear_tails:
            tail = _LinearTail(float(observed.std()))
            return _ScoreMap(values, scores, tail, tail)
        lower_tail = _LogNormalTail.from_knots(-values[::-1], -scores[::-1], counts[0] > 1, observed)
        upper_tail = _LogNormalTail.from_knots(values, scores, counts[-1] > 1, observed)
        return _ScoreMap(values, scores, lower_tail, upper_tail)

    def to_scores(self, values: Floats) -> Floats:
        scores = np.interp(values, self.values, self.scores)
        scores += self.upper_tail.to_scores(values - self.values[-1])
        return scores - self.lower_tail.to_scores(self.values[0] - values)

    def to_values(self, scores: Floats) -> Floats:
        values = np.interp(scores, self.scores, self.values)
        values += self.upper_tail.to_values(scores - self.scores[-1])
        return values - self.lower_tail.to_values(self.scores[0] - scores)


@dataclass(frozen=True)
class NormalScores(Step):
    """Replace each value by Φ⁻¹(rank / (n + 1)), with its rank among its variable's training values."""

    quantiles: Floats | None = None
    stds: Floats | None = None  # Of the training values. None for a store that lacks them.
    has_linear_tails: bool = False

    stored_arrays = ("quantiles", "marginal_stds")

    @classmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        return get_estimator(settings).uses_normal_scores

    def fit(self, batch: SampleBatch) -> Self:
        weights = batch.metadata.sample_weights if batch.metadata else np.ones(len(batch.values))
        return replace(
            self, quantiles=compute_quantiles(batch.values), stds=_compute_stds(batch.values, weights)
        )

    def _require_quantiles(self) -> Floats:
        if self.quantiles is None:
            raise make_missing_state_error("the training quantiles of a rank-based correlation")
        return self.quantiles

    def get_stds(self) -> Floats:
        """Return the standard deviation of each variable's training values, or else of its quantiles."""
        quantiles = self._require_quantiles()
        return _compute_stds(quantiles, np.ones(len(quantiles))) if self.stds is None else self.stds

    def _apply(self, batch: SampleBatch, convert: Callable[[_ScoreMap, Floats], Floats]) -> SampleBatch:
        """Apply `convert` to each variable, with its `_ScoreMap`."""
        mapped = np.empty_like(batch.values)
        for column, quantiles in enumerate(self._require_quantiles().T):
            score_map = _ScoreMap.from_quantiles(quantiles, self.has_linear_tails)
            mapped[..., column] = convert(score_map, batch.values[..., column])
        return batch.with_values(mapped)

    def transform(self, batch: SampleBatch) -> SampleBatch:
        return self._apply(batch, _ScoreMap.to_scores)

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        return self._apply(batch, _ScoreMap.to_values)

    def with_linear_tails(self) -> Self:
        return replace(self, has_linear_tails=True)

    def transform_training(self, batch: SampleBatch) -> SampleBatch:
        """Use the exact ranks, which `transform` reproduces for up to `MAX_QUANTILES` training samples."""
        from scipy.stats import rankdata

        is_finite = np.isfinite(batch.values)
        ranks = rankdata(np.where(is_finite, batch.values, np.inf), axis=0)
        scores = ndtri(np.where(is_finite, ranks / (is_finite.sum(axis=0) + 1), 0.5))
        return batch.with_values(np.where(is_finite, scores, batch.values))

    def get_state(self) -> State:
        return {"quantiles": self.quantiles, "marginal_stds": self.stds}

    def with_state(self, state: State) -> Self:
        return replace(self, quantiles=state.get("quantiles"), stds=state.get("marginal_stds"))
