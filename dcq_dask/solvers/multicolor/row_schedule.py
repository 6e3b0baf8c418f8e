"""Damping the rows that oscillate, which could otherwise sustain a limit cycle at a high ω."""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices

# A row oscillates unless its Θ_jj has kept its direction for this many sweeps. If its residual is above the
# mean, its ω is then at most `UNDAMPED_OMEGA`, less `DAMPING_PER_OCTAVE` for each factor of two.
MIN_MONOTONE_SWEEPS = 2
UNDAMPED_OMEGA = 2.0
DAMPING_PER_OCTAVE = 0.15


class RowSchedule:
    """The residual history of a shard's `row_count` rows."""

    def __init__(self, row_count: int) -> None:
        self.residuals = np.zeros(row_count)  # Each row's term of |ΘW - I|², as of its last update.
        self.mean_residual = np.inf  # Over all shards, after the last sweep.
        self._diagonal = np.ones(row_count)
        self._diagonal_changes = np.zeros(row_count)
        self._monotone_counts = np.zeros(row_count, np.int64)

    @property
    def is_first_sweep(self) -> bool:
        return self.mean_residual == np.inf

    def choose_omegas(self, rows: Indices, omega: float) -> Floats:
        """Return the relaxation factors of `rows` in a sweep with the factor `omega`."""
        if self.is_first_sweep:
            return np.full(len(rows), omega)
        ratios = self.residuals[rows] / max(self.mean_residual, 1e-300)
        omegas = np.clip(UNDAMPED_OMEGA - DAMPING_PER_OCTAVE * np.log2(np.fmax(ratios, 1)), 1, omega)
        return np.where(self._monotone_counts[rows] < MIN_MONOTONE_SWEEPS, omegas, omega)

    def record_updates(self, rows: Indices, residuals: Floats, diagonal: Floats) -> None:
        """Store the `residuals` and the new Θ_jj of `rows`."""
        changes = diagonal - self._diagonal[rows]
        is_monotone = changes * self._diagonal_changes[rows] > 0
        self._monotone_counts[rows] = (self._monotone_counts[rows] + 1) * is_monotone
        self._diagonal_changes[rows] = changes
        self._diagonal[rows] = diagonal
        self.residuals[rows] = residuals
