"""A smooth seasonal cycle: the least-squares fit of a few annual harmonics to the calendar days.

A season's code is 32 * month + day.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.options import Settings
from dcq_dask.preprocessing.metadata import SampleMetadata

HARMONIC_COUNT = 4
PARAMETER_COUNT = 2 * HARMONIC_COUNT + 1
# Means of N years inflate the variance of other years' anomalies by (N + 1) / (N - 1), which is 7% for 30.
MIN_YEARS_FOR_DAILY_MEANS = 29.5
MAX_UNSMOOTHED_DAYS = 48  # With so few calendar days, the samples are not daily.
RANK_TOLERANCE = 1e-6  # Part of a year does not determine every combination of harmonics.
_MONTH_STARTS = np.cumsum([0, 0, 31, 28.25, 31, 30, 31, 30, 31, 31, 30, 31, 30])


def has_smooth_cycle(settings: Settings, metadata: SampleMetadata) -> bool:
    """Return whether the seasonal cycle of these samples consists of harmonics."""
    if settings.anomalies != "daily":
        return bool(settings.anomalies == "harmonic")
    return metadata.n_seasons > MAX_UNSMOOTHED_DAYS and metadata.year_count < MIN_YEARS_FOR_DAILY_MEANS


def list_calendar_days(codes: Indices) -> Indices:
    """Return the codes of 31 days in each month that occurs in `codes`."""
    return np.add.outer(32 * np.unique(codes // 32), np.arange(1, 32)).ravel()


class HarmonicSmoother(NamedTuple):
    """The projection of sums by calendar day onto the harmonics, with each variable's own counts."""

    basis: Floats  # Of shape (n_days, PARAMETER_COUNT).
    inverses: Floats  # Of the normal equations, for each variable or once for all.
    is_observed: Indices  # By day and variable, whether the variable has a value in that day's month.

    @staticmethod
    def from_counts(codes: Indices, counts: Floats) -> "HarmonicSmoother":
        """`codes` come from `list_calendar_days`, and `counts` has the weight of each day and variable."""
        phases = 2 * np.pi * (_MONTH_STARTS[codes // 32] + codes % 32 - 0.5) / 365.25
        angles = np.outer(phases, np.arange(1, HARMONIC_COUNT + 1))
        basis = np.column_stack([np.ones(len(codes)), np.cos(angles), np.sin(angles)])
        squares = np.tensordot(counts.T, basis[:, :, None] * basis[:, None, :], 1)
        is_observed = counts.reshape(-1, 31, counts.shape[1]).any(axis=1).repeat(31, axis=0)
        return HarmonicSmoother(basis, np.linalg.pinv(squares, RANK_TOLERANCE, hermitian=True), is_observed)

    def compute_means(self, sums: Floats) -> Floats:
        """Return the fitted mean of each day, for `sums` whose last two axes are days and variables."""
        coefficients = self.inverses @ (sums.mT @ self.basis)[..., None]
        return self.basis @ coefficients[..., 0].mT
