"""Samples, and the dates, confounds and weights that belong to them."""

from typing import Literal, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.variables import Variables
from dcq_dask.preprocessing.confounds import Term
from dcq_dask.preprocessing.size_model import SampleSizes

# "explicit": numeric row labels. "default": pandas' 0, 1, 2, ... "none": the row numbers of an array.
IndexKind = Literal["explicit", "default", "none"]
_ROW_FIELDS = ("seasons", "elapsed", "row_index", "design", "weights", "trend_offsets")


class UnselectedColumns(NamedTuple):
    """Each sample's statistics over the positive values that `columns` and `most_variable` left out."""

    log_levels: Floats  # Of a geometric mean that allows for zeros. It is proportional to the sample's scale.
    nonzero_counts: Floats
    minimums: Floats
    column_count: int

    def take(self, rows: slice | Indices) -> "UnselectedColumns":
        """Return the statistics of the given rows."""
        return UnselectedColumns(
            self.log_levels[rows], self.nonzero_counts[rows], self.minimums[rows], self.column_count
        )


class SampleMetadata(NamedTuple):
    """The season, time, confounds and weight of each sample.

    The rows are those that remain after any step that drops leading rows, such as log returns.
    """

    seasons: Indices  # Each sample's index into `codes`. All 0 without anomalies.
    codes: Indices  # Each season as 32 * month, plus the day for daily anomalies.
    elapsed: Floats  # Each sample's time or row number, standardized.
    origin: float  # The time at which `elapsed` is 0, in seconds since 1970. NaN without dates.
    unit: float  # The number of seconds, or else of rows, in one unit of `elapsed`.
    row_index: Floats
    index_kind: IndexKind
    is_fit_input: bool  # Whether `elapsed` is on the time axis that the fit itself used.
    year_count: float = 0.0  # From the first date of the whole input to the last. 0 if dates are not used.
    terms: tuple[Term, ...] = ()
    design: Floats | None = None  # The confounds, with one column for each of `terms`.
    weights: Floats | None = None  # Scaled so that their sum is the effective sample size.
    trend_offsets: Floats | None = None  # Each sample's time from the fitted trend's origin, once known.
    unselected: UnselectedColumns | None = None  # Set if a normalization depends on unselected columns.

    @property
    def n_seasons(self) -> int:
        return len(self.codes)

    def take(self, rows: slice | Indices) -> "SampleMetadata":
        """Return the metadata of the given rows."""
        columns = {name: getattr(self, name) for name in _ROW_FIELDS}
        selected = {name: column[rows] for name, column in columns.items() if column is not None}
        return self._replace(**selected, unselected=self.unselected and self.unselected.take(rows))

    def drop_unused_seasons(self) -> "SampleMetadata":
        """Return the metadata with only the seasons that some sample has."""
        used_seasons, seasons = np.unique(self.seasons, return_inverse=True)
        return self._replace(seasons=seasons, codes=self.codes[used_seasons])

    @property
    def regressors(self) -> Floats:
        """The time in column 0, followed by the confounds."""
        columns = [self.elapsed] if self.design is None else [self.elapsed, self.design]
        return np.column_stack(columns)

    @property
    def sample_weights(self) -> Floats:
        """`weights`, or ones if there are none."""
        return np.ones(len(self.elapsed)) if self.weights is None else self.weights

    @property
    def strata(self) -> Indices:
        """An integer for each sample, which identifies its combination of the confounds' categories."""
        is_indicator = [False, *(term.level is not None for term in self.terms)]
        indicators = self.regressors[:, is_indicator]
        if not indicators.size:
            return np.zeros(len(indicators), int)
        return np.unique(indicators, axis=0, return_inverse=True)[1].ravel()


class SampleBatch(NamedTuple):
    """The input and output of every preprocessing step."""

    values: Floats  # Samples by variables. Steps never write to it.
    metadata: SampleMetadata | None  # None if no step needs dates, confounds or weights.
    variables: Variables | None = None  # For error messages.
    # Each variable's mean, if it is held apart from `values` so that a large mean causes no rounding. Only
    # training output has it: the pipeline adds it back before any later step.
    withheld_means: Floats | None = None
    sizes: SampleSizes | None = None  # Those that a normalization has removed, for its inverse.

    def restore_means(self) -> "SampleBatch":
        """Return the batch with any `withheld_means` added to its values."""
        if self.withheld_means is None:
            return self
        return self._replace(values=self.values + self.withheld_means, withheld_means=None)

    def take(self, rows: slice | Indices) -> "SampleBatch":
        """Return the given rows."""
        return self._replace(
            values=self.values[rows],
            metadata=self.metadata and self.metadata.take(rows),
            sizes=self.sizes and self.sizes.take(rows),
        )

    def with_values(self, values: Floats) -> "SampleBatch":
        return self._replace(values=values)
