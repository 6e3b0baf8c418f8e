"""Aitken extrapolation of W, for the ill-conditioned problems of a weighted penalty.

Their error is soon dominated by a few smooth modes, which shrink by a nearly constant ratio r in each
interval of sweeps. The remaining change is then r / (1 - r) times the change in the last interval:

    sweeps:   │ oscillation decays │ first change │ second change │
    step:                       "sample"        "copy"      "extrapolate"
"""

from typing import Literal

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.communicator import SINGLE_PROCESS, Communicator
from dcq_dask.core.threads import ThreadPool, make_slices

ExtrapolationStep = Literal["sample", "copy", "extrapolate"]

STEPS: tuple[ExtrapolationStep, ...] = "sample", "copy", "extrapolate"
INTERVAL_SWEEPS = 5
MAX_INITIAL_RESIDUAL = 0.4  # Per variable. Above this, the supports still change too much.
# The limit on ω at these residuals per variable. Early on, W is nearly singular, and a higher ω can make it
# indefinite. Later, a higher ω makes the oscillation outlast an interval.
MAX_OMEGA_BY_RESIDUAL = {0.1: 1.8, 3.0: 1.6}
MAX_RATIO = 0.89  # An upper limit on r.
SAMPLING_STRIDE = 11  # r is estimated from one row or panel of W in this many.
ENTRIES_PER_TASK = 2**17


def compute_max_omega(mean_residual: float) -> float:
    """Return the limit on ω after a sweep with this residual per variable."""
    residuals, omegas = zip(*MAX_OMEGA_BY_RESIDUAL.items(), strict=True)
    return float(np.interp(np.log(max(mean_residual, residuals[0])), np.log(residuals), omegas))


class ExtrapolationSchedule:
    """Decides which step precedes each sweep. It ends once a whole cycle fails to lower the residual."""

    def __init__(self) -> None:
        self._sweep_count = 0  # Since the residual first fell below `MAX_INITIAL_RESIDUAL`.
        self._last_cycle_residual = np.inf
        self._has_failed = False

    def choose_step(self, mean_residual: float) -> ExtrapolationStep | None:
        """Return the step for the next sweep, given the last sweep's residual per variable."""
        if self._has_failed or not (self._sweep_count or mean_residual < MAX_INITIAL_RESIDUAL):
            return None
        self._sweep_count += 1
        interval_count, remainder = divmod(self._sweep_count, INTERVAL_SWEEPS)
        if remainder:
            return None
        step = STEPS[(interval_count - 1) % len(STEPS)]
        if step == "extrapolate":
            self._has_failed = mean_residual >= self._last_cycle_residual
            self._last_cycle_residual = mean_residual
        return None if self._has_failed else step


class Extrapolator:
    """Applies the steps to `dual`, which holds the rows of W, or the panels of one shard."""

    def __init__(self, dual: Floats, pool: ThreadPool, communicator: Communicator = SINGLE_PROCESS) -> None:
        self._dual = dual
        self._pool = pool
        self._communicator = communicator
        self._parts = make_slices(len(dual), max(ENTRIES_PER_TASK // dual[0].size, 1))
        self._sample: Floats = np.empty(0)
        self._copy: Floats = np.empty(0)

    def _estimate_ratio(self) -> float:
        """Return r, from the projection of the second change on the first. All shards get the same value."""
        first_change = self._copy[::SAMPLING_STRIDE] - self._sample
        second_change = self._dual[::SAMPLING_STRIDE] - self._copy[::SAMPLING_STRIDE]
        products = np.vdot(first_change, second_change), np.vdot(first_change, first_change)
        projection, squared_norm = np.sum(self._communicator.gather_all(products), axis=0, dtype=float)
        return float(np.clip(projection / (squared_norm or np.inf), 0, MAX_RATIO))

    def _extrapolate(self) -> None:
        ratio = self._estimate_ratio()

        def extrapolate_part(part: slice) -> None:
            self._dual[part] += ratio / (1 - ratio) * (self._dual[part] - self._copy[part])

        self._pool.map(extrapolate_part, self._parts)
        self._copy = np.empty(0)

    def apply_step(self, step: ExtrapolationStep | None) -> None:
        if step == "sample":
            self._sample = self._dual[::SAMPLING_STRIDE].copy()
        elif step == "copy":
            self._copy = np.empty(self._dual.shape, self._dual.dtype)
            self._pool.map(lambda part: np.copyto(self._copy[part], self._dual[part]), self._parts)
        elif step == "extrapolate":
            self._extrapolate()
