"""The preprocessing step that removes the seasonal cycle, the trend and the confounds' effects.

It learns each variable's mean on the way, so it also fills or drops the training samples' missing values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.options import Settings
from dcq_dask.preprocessing.confounds import Confounding, Term
from dcq_dask.preprocessing.least_squares import (
    COLLINEARITY_TOLERANCE,
    RegressionSums,
    compute_regression_sums,
    solve_regression,
)
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.seasonal_cycle import (
    PARAMETER_COUNT,
    HarmonicSmoother,
    has_smooth_cycle,
    list_calendar_days,
)
from dcq_dask.preprocessing.step import IncrementalStep, State, make_missing_state_error
from dcq_dask.preprocessing.trend_anchor import TrendAnchor, select_probes

MIN_HARMONIC_YEARS = 0.9
ROUNDING_TOLERANCE = 1e-13  # A residual below this fraction of its variable's range is rounding error.


class UnlocatedTrendError(InputError):
    """The samples' positions on the fitted trend are unknown."""


class Climatology(NamedTuple):
    """The seasonal cycle and the linear trend that a fit removed.

    Attributes
    ----------
    codes : ndarray of shape (n_seasons,)
        Each season as 32 * month, plus the day for daily and harmonic anomalies.
    levels : ndarray of shape (n_seasons, p)
        The value that is subtracted in each season at the time `origin`.
    slopes : ndarray of shape (p,)
        The increase of the subtracted value per second, or per row if `origin` is NaN.
    origin : float
        The reference time of the trend, in seconds since 1970. NaN if the samples had no dates.
    """

    codes: Indices
    levels: Floats
    slopes: Floats
    origin: float

    def get_seasonal_levels(self, metadata: SampleMetadata) -> Floats:
        """Return the level of each sample, or one row for all if there is one season."""
        distances = np.abs(metadata.codes[:, None] - self.codes)
        is_unseen = distances.min(axis=1) > 1  # 29 February may take the level of the 28th.
        if is_unseen.any():
            months = format_list(np.unique(metadata.codes[is_unseen] // 32))
            raise InputError(f"The fit has no seasonal mean for some of these dates, in month {months}.")
        if len(self.codes) <= 1:
            return self.levels
        nearest_seasons = distances.argmin(axis=1)
        return self.levels[nearest_seasons[metadata.seasons]]


class TrainingSummary(NamedTuple):
    """Statistics of the training samples, for each variable. They are not stored."""

    # `origin` + `intercepts` is the fitted mean of each season. Subtracting the two in turn loses no digits.
    origin: Floats
    intercepts: Floats
    residual_means: Floats  # 0 for anomalies, and NaN for a variable with no observed value.
    rounding_errors: Floats  # The largest deviation from that mean that rounding alone can leave.
    observed_weights: Floats  # The total weight of the samples that have the variable.
    season_count: int  # The number of parameters of the seasonal cycle, including the mean.

    def find_constant_residuals(self, minimums: Floats, maximums: Floats) -> Indices:
        """Return which variables' residuals are only rounding error, which standardizing would amplify."""
        return np.maximum(-minimums, maximums) <= self.rounding_errors


def read_climatology(state: State) -> Climatology | None:
    """Return the seasonal cycle and trend in a pipeline's `state`, or None if it has none."""
    if "climatology" not in state:
        return None
    codes, levels, slopes, origin = (state[f"climatology/{name}"] for name in Climatology._fields)
    return Climatology(codes, levels, slopes, float(origin[0]))


def read_confounding(state: State) -> Confounding | None:
    """Return the confounds' effects in a pipeline's `state`, or None if it has none."""
    if "confounding" not in state:
        return None
    terms = tuple(Term(*term) for term in state["confounding"]["terms"])
    return Confounding(terms, state["confounding/effects"], state["confounding"]["rank"])


@dataclass(frozen=True)
class Regression(IncrementalStep):
    """Subtract the fitted seasons, trend and confounds. Without anomalies, each variable keeps its mean."""

    climatology: Climatology | None = None
    confounding: Confounding | None = None
    anchor: TrendAnchor | None = None  # For a trend without dates.
    training: TrainingSummary | None = None

    is_translation = True
    stored_arrays = (
        *(f"climatology/{name}" for name in Climatology._fields),
        "confounding/effects",
        "trend_anchor/row_offsets",
        "trend_anchor/probes",
    )

    @classmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        return bool(metadata or settings.anomalies or settings.detrend)

    def accumulate(
        self, statistics: tuple[RegressionSums, Floats | None] | None, batch: SampleBatch
    ) -> tuple[RegressionSums, Floats | None]:
        """Return the sums so far, and the first chunk's probes if the trend has no dates."""
        metadata = batch.metadata
        assert metadata
        sums = compute_regression_sums(batch.values, metadata)
        if statistics:
            previous_sums, probes = statistics
            return previous_sums + sums, probes
        if self.settings.detrend and np.isnan(metadata.origin):
            return sums, select_probes(batch.values, metadata.unit * metadata.elapsed)
        return sums, None

    def finalize(
        self, statistics: tuple[RegressionSums, Floats | None], metadata: SampleMetadata | None
    ) -> Self:
        assert metadata
        sums, probes = statistics
        settings = self.settings
        if settings.anomalies == "harmonic":
            if metadata.year_count < MIN_HARMONIC_YEARS:
                raise InputError("harmonic anomalies need samples that span a year.")
        elif settings.anomalies and sums.counts.max() < 2:
            raise InputError(f"{settings.anomalies} anomalies need samples from at least two years.")
        codes = metadata.codes
        season_count = len(codes)
        smoother = None
        if has_smooth_cycle(settings, metadata):
            season_count = min(season_count, PARAMETER_COUNT)
            codes = list_calendar_days(codes)
            sums = sums.expand_seasons(np.searchsorted(codes, metadata.codes), len(codes))
            smoother = HarmonicSmoother.from_counts(codes, sums.counts)
        means, intercepts, slopes, rank = solve_regression(sums, settings.detrend, smoother)
        residual_means = 0 * means if settings.anomalies else sums.origin + means
        # A log return has the rounding error of a ratio near 1.
        magnitudes = np.maximum(np.abs(sums.minimums), np.abs(sums.maximums)) + settings.log_returns
        tolerance = COLLINEARITY_TOLERANCE if metadata.terms else ROUNDING_TOLERANCE
        rounding_errors = 4 * np.spacing(magnitudes) + tolerance * (sums.maximums - sums.minimums)
        climatology = confounding = None
        if settings.anomalies or settings.detrend or metadata.terms:
            levels = sums.origin - np.nan_to_num(residual_means) + intercepts
            climatology = Climatology(codes, levels, slopes[0] / metadata.unit, metadata.origin)
        if metadata.terms:
            confounding = Confounding(metadata.terms, slopes[1:], rank - settings.detrend)
        return replace(
            self,
            climatology=climatology,
            confounding=confounding,
            anchor=None if probes is None else TrendAnchor.from_metadata(metadata, probes),
            training=TrainingSummary(
                sums.origin,
                intercepts,
                residual_means,
                rounding_errors,
                sums.counts.sum(axis=0),
                season_count,
            ),
        )

    def _locate(self, metadata: SampleMetadata, get_values: Callable[[SampleMetadata], Floats]) -> Floats:
        """Return each sample's offset from the trend's origin.

        `get_values` returns the untransformed values, given the metadata with candidate offsets.
        """
        assert self.climatology
        if metadata.is_fit_input:
            return metadata.unit * metadata.elapsed
        origin_shift = metadata.origin - self.climatology.origin
        if np.isfinite(origin_shift):
            return origin_shift + metadata.unit * metadata.elapsed
        if np.isfinite(self.climatology.origin):
            raise UnlocatedTrendError(
                "The trend cannot be evaluated: it was fitted against dates, and these samples have none. "
                "Give them a date index."
            )
        if not self.anchor:
            raise UnlocatedTrendError(
                "The trend cannot be evaluated: it was fitted against the row number, and this result's "
                "store identifies only the complete training input. Fit it again."
            )
        labeled_offsets = self.anchor.get_labeled_offsets(metadata)
        if labeled_offsets is not None:
            return labeled_offsets
        for offsets in self.anchor.list_candidate_offsets(metadata):
            if self.anchor.matches_probes(get_values(metadata._replace(trend_offsets=offsets)), offsets):
                return offsets
        raise UnlocatedTrendError(
            "The trend cannot be evaluated: it was fitted against the row number, and these are not the "
            "training rows. Give both the training samples and these a date index, or one evenly spaced "
            "numeric index that runs through both."
        )

    def _with_offsets(
        self, batch: SampleBatch, get_values: Callable[[SampleMetadata], Floats]
    ) -> SampleBatch:
        """Return the batch with `trend_offsets`, if there is a trend."""
        if not self.climatology and (self.settings.anomalies or self.settings.detrend):
            raise make_missing_state_error("the fit's seasonal cycle and trend")
        metadata = batch.metadata
        if not (self.settings.detrend and metadata) or metadata.trend_offsets is not None:
            return batch
        return batch._replace(metadata=metadata._replace(trend_offsets=self._locate(metadata, get_values)))

    def _predict(self, metadata: SampleMetadata | None) -> Floats:
        """Return the values that `transform` subtracts. Without a design, the confounds are average."""
        assert self.climatology
        assert metadata
        predicted = self.climatology.get_seasonal_levels(metadata)
        if metadata.trend_offsets is not None:
            predicted = np.outer(metadata.trend_offsets, self.climatology.slopes) + predicted
        if self.confounding and metadata.design is not None:
            predicted = metadata.design @ self.confounding.effects + predicted
        return predicted

    def transform(self, batch: SampleBatch) -> SampleBatch:
        values = batch.values
        batch = self._with_offsets(batch, lambda _: values)
        return batch.with_values(values - self._predict(batch.metadata)) if self.climatology else batch

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        residuals = batch.values
        batch = self._with_offsets(batch, lambda metadata: residuals + self._predict(metadata))
        return batch.with_values(residuals + self._predict(batch.metadata)) if self.climatology else batch

    def transform_training(self, batch: SampleBatch) -> SampleBatch:
        """Also withhold the means, treat missing values by `settings.missing`, and drop zero weights."""
        assert self.training
        assert batch.metadata
        means = self.training.residual_means
        is_used = batch.metadata.sample_weights > 0
        residuals = batch.values - self.training.origin
        if self.climatology:
            centering = replace(self, climatology=self.climatology._replace(levels=self.training.intercepts))
            residuals = centering.transform(batch.with_values(residuals)).values
        else:
            residuals -= self.training.intercepts
        if self.settings.missing in ("drop", "mean", "em"):
            is_missing = np.isnan(residuals) & ~np.isnan(means)
            if self.settings.missing == "drop":
                is_used &= ~is_missing.any(axis=1)
            else:
                residuals[is_missing] = 0
        batch = batch._replace(values=residuals, withheld_means=means)
        return batch if is_used.all() else batch.take(is_used)

    def fit_transform(self, batch: SampleBatch) -> tuple[Self, SampleBatch]:
        """Also make exactly constant each variable that the regression explains in full."""
        fitted, batch = super().fit_transform(batch)
        assert fitted.training
        values = batch.values
        is_constant = fitted.training.find_constant_residuals(
            np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
        )
        values[:, is_constant] *= 0  # NaN stays NaN.
        return fitted, batch

    def get_state(self) -> State:
        state: State = {}
        if self.climatology:
            state["climatology"] = {}
            for name, values in self.climatology._asdict().items():
                state[f"climatology/{name}"] = np.atleast_1d(values)
        if self.confounding:
            state["confounding"] = {"terms": self.confounding.terms, "rank": self.confounding.rank}
            state["confounding/effects"] = self.confounding.effects
        if self.anchor:
            attributes = self.anchor._asdict()
            state |= {f"trend_anchor/{name}": attributes.pop(name) for name in ("row_offsets", "probes")}
            state["trend_anchor"] = attributes
        return state

    def with_state(self, state: State) -> Self:
        anchor = None
        if "trend_anchor" in state:
            arrays = state["trend_anchor/row_offsets"], state["trend_anchor/probes"]
            anchor = TrendAnchor(*arrays, **state["trend_anchor"])
        return replace(
            self, climatology=read_climatology(state), confounding=read_confounding(state), anchor=anchor
        )
