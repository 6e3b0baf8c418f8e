"""The preprocessing step of `normalization="depth"` and `"clr"`, which removes each sample's size."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.options import Settings
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.closure import CLOSURE_SHARES_PATH
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata, UnselectedColumns
from dcq_dask.preprocessing.size_model import SampleSizes, SizeModel, fit_size_model
from dcq_dask.preprocessing.step import IncrementalStep, State

# The model is fitted to evenly spaced rows: at most this many, or this multiple of √n if that is more. The
# error that this adds to a correlation is then small beside its standard error.
MAX_FITTED_ROWS = 4096
FITTED_ROWS_PER_ROOT = 16
MAX_CLOSURE_VARIABLES = 300  # The closure is measured on the variables with the largest leverages.
MAX_CLOSURE_SHARE = 0.75


class _FittedRows(NamedTuple):
    """The rows whose index is a multiple of `stride`, among the first `row_count`."""

    indices: Indices
    values: Floats
    maximums: Floats  # By variable, over all rows.
    row_count: int
    stride: int


class _Scalars(NamedTuple):
    """The fitted values that are stored as attributes."""

    median_size: float
    unit_fraction: float  # For "clr", the median of one count over the total, among samples with zeros.
    unselected_count: int  # The number of unselected columns that the sizes depend on.
    unselected_coefficients: list[float]  # Of the line from their log level to the log size.


def _compute_minimums(values: Floats, unselected: UnselectedColumns | None) -> Floats:
    """Return each sample's smallest positive value, or 1 if it has none."""
    minimums = values.min(axis=1, where=values > 0, initial=np.inf)
    if unselected:
        minimums = np.minimum(minimums, unselected.minimums)
    return np.where(np.isfinite(minimums), minimums, 1)


def _estimate_closure_shares(residuals: Floats, leverages: Floats) -> Floats:
    """Return the share h_j of each variable's variance that was removed along with the sizes.

    That removal lowers the correlation of two variables by about sqrt(h_j h_k), where h is proportional to
    the leverages. In a sparse graph most pairs are uncorrelated, so the factor is the one that makes the
    weighted median correlation 0.
    """
    columns = np.argsort(-leverages, kind="stable")[:MAX_CLOSURE_VARIABLES]
    columns = columns[leverages[columns] > 0]
    centered = np.nan_to_num(residuals[:, columns] - np.nanmean(residuals[:, columns], axis=0))
    centered /= np.linalg.norm(centered, axis=0).clip(1e-300)
    odds = leverages / (1 - leverages)
    pairs = np.triu_indices(len(columns), 1)
    expected = np.sqrt(np.outer(odds[columns], odds[columns])[pairs])
    if not len(expected):
        return 0 * leverages
    ratios = -(centered.T @ centered)[pairs] / expected
    odds *= max(np.quantile(ratios, 0.5, weights=expected, method="inverted_cdf"), 0)
    return (odds / (1 + odds)).clip(max=MAX_CLOSURE_SHARE)


@dataclass(frozen=True)
class Normalization(IncrementalStep):
    """Replace counts or the parts of a composition by their residuals in a `SizeModel`.

    With "depth", one count has the value 1. With "clr", a sample's scale is arbitrary, so one count is its
    smallest positive value if it has zeros. If no sample has zeros, the residuals are weighted centered
    log-ratios.
    """

    model: SizeModel | None = None
    scalars: _Scalars | None = None
    closure_shares: Floats | None = None

    stored_arrays = (*(f"normalization/{name}" for name in SizeModel._fields[:3]), CLOSURE_SHARES_PATH)

    @classmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        return settings.is_normalized

    def _reject_invalid_values(self, batch: SampleBatch) -> None:
        values = batch.values
        is_invalid = (np.fmin.reduce(values, initial=0) < 0) | np.isinf(np.fmax.reduce(values, initial=0))
        (batch.variables or Variables(values.shape[1])).raise_if_any(
            is_invalid,
            "There are negative or infinite values",
            f"normalization={self.settings.normalization!r} needs counts or proportions. For other data, "
            "pass normalization='none'.",
        )

    def accumulate(self, statistics: _FittedRows | None, batch: SampleBatch) -> _FittedRows:
        """Return evenly spaced rows of all chunks so far. They do not depend on the chunks' boundaries."""
        self._reject_invalid_values(batch)
        no_rows = _FittedRows(np.empty(0, int), batch.values[:0], np.array(np.nan), 0, 1)
        indices, values, maximums, start, stride = statistics or no_rows
        row_count = start + len(batch.values)
        while row_count / stride > max(MAX_FITTED_ROWS, FITTED_ROWS_PER_ROOT * math.sqrt(row_count)):
            stride *= 2
        is_retained = indices % stride == 0
        new_rows = np.arange(-start % stride, len(batch.values), stride)
        return _FittedRows(
            np.append(indices[is_retained], start + new_rows),
            np.concatenate([values[is_retained], batch.values[new_rows]]),
            np.fmax(maximums, np.fmax.reduce(batch.values)),
            row_count,
            stride,
        )

    def _compute_units(self, values: Floats, minimums: Floats, unit_fraction: float) -> Floats:
        """Return the value of one count in each sample."""
        if self.settings.normalization == "depth":
            return np.ones(len(values))
        totals = np.nansum(values, axis=1)
        has_zeros = (values == 0).any(axis=1) | (totals == 0)
        return np.where(has_zeros, minimums, np.minimum(minimums, unit_fraction * totals))

    def _get_log_references(self, minimums: Floats) -> Floats:
        """Return the logarithm of each sample's arbitrary scale, on which no fitted parameter may depend."""
        return np.log(minimums) * (self.settings.normalization == "clr")

    @np.errstate(all="ignore")
    def finalize(self, statistics: _FittedRows, metadata: SampleMetadata | None) -> Self:
        values = statistics.values
        metadata = metadata and metadata.take(statistics.indices)
        unselected = metadata.unselected if metadata else None
        minimums = _compute_minimums(values, unselected)
        totals = np.nansum(values, axis=1)
        unit_fractions = (minimums / totals)[(values == 0).any(axis=1) & (totals > 0)]
        unit_fraction = float(np.median(unit_fractions)) if len(unit_fractions) else 0.0
        units = self._compute_units(values, minimums, unit_fraction)
        model, leverages = fit_size_model(values, units, statistics.maximums)
        samples = model.estimate_sizes(values, units)
        scalars = _Scalars(float(np.median(samples.sizes)), unit_fraction, 0, [])
        if unselected and (is_usable := (unselected.nonzero_counts > 0) & (totals > 0)).sum() > 2:
            references = self._get_log_references(minimums)
            design = np.vander(unselected.log_levels - references, 2)[is_usable]
            coefficients = np.linalg.lstsq(design, (np.log(samples.sizes) - references)[is_usable])[0]
            scalars = scalars._replace(
                unselected_count=unselected.column_count, unselected_coefficients=coefficients.tolist()
            )
        fitted = replace(self, model=model, scalars=scalars)
        if scalars.unselected_count:
            samples = fitted._estimate_sizes(SampleBatch(values, metadata))
        residuals = model.compute_residuals(values, samples)
        return replace(fitted, closure_shares=_estimate_closure_shares(residuals, leverages))

    def _estimate_sizes(self, batch: SampleBatch) -> SampleSizes:
        """Return the samples' sizes. Unselected columns count in proportion to their nonzero values."""
        assert self.model
        assert self.scalars
        values = batch.values
        unselected = batch.metadata.unselected if batch.metadata else None
        if unselected and unselected.column_count != self.scalars.unselected_count:
            unselected = None
        minimums = _compute_minimums(values, unselected)
        units = self._compute_units(values, minimums, self.scalars.unit_fraction)
        samples = self.model.estimate_sizes(values, units)
        if not unselected:
            return samples
        references = self._get_log_references(minimums)
        predicted = np.polyval(self.scalars.unselected_coefficients, unselected.log_levels - references)
        shares = unselected.nonzero_counts / (unselected.nonzero_counts + (values > 0).sum(axis=1)).clip(1)
        log_sizes = (1 - shares) * np.log(samples.sizes) + shares * (predicted + references)
        return samples._replace(sizes=np.exp(log_sizes))

    @np.errstate(all="ignore")
    def transform(self, batch: SampleBatch) -> SampleBatch:
        assert self.model
        self._reject_invalid_values(batch)
        samples = self._estimate_sizes(batch)
        return batch._replace(values=self.model.compute_residuals(batch.values, samples), sizes=samples)

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        """Return values at the sizes that `transform` found, or else at the median size."""
        assert self.model
        assert self.scalars
        size = self.scalars.median_size
        unit = size / self.model.median_depth if self.model.median_depth else 0.0
        samples = batch.sizes or SampleSizes(np.array([size]), np.array([unit]))
        return batch.with_values(self.model.compute_values(batch.values, samples))

    def get_state(self) -> State:
        assert self.model
        assert self.scalars
        *arrays, median_depth = self.model
        state = dict(zip(self.stored_arrays, (*arrays, self.closure_shares), strict=True))
        return state | {"normalization": self.scalars._asdict() | {"median_depth": median_depth}}

    def with_state(self, state: State) -> Self:
        abundances, dispersions, weights, closure_shares = (state[path] for path in self.stored_arrays)
        attributes = dict(state["normalization"])
        model = SizeModel(abundances, dispersions, weights, attributes.pop("median_depth"))
        return replace(self, model=model, scalars=_Scalars(**attributes), closure_shares=closure_shares)
