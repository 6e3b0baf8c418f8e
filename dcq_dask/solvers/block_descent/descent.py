"""The outer iteration that all sweeps share: it adapts ω and estimates the duality gap."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
from scipy import sparse

from dcq_dask.problems.graphical_lasso import MIN_SAMPLED_SIZE
from dcq_dask.solvers.block_descent.extrapolation import (
    ExtrapolationSchedule,
    ExtrapolationStep,
    compute_max_omega,
)
from dcq_dask.solvers.block_descent.relaxation_kernels import (
    RESIDUAL_PER_GAP,
    WARM_START_OMEGA,
    RelaxationState,
    compute_lasso_tolerance,
    update_relaxation,
)
from dcq_dask.solvers.loop import Solver

# On large fields and gene sets, |ΘW - I|² / gap is about `RESIDUAL_PER_GAP_SCALE` / (2 - ω), in this range.
RESIDUAL_PER_GAP_RANGE = 330, 700
RESIDUAL_PER_GAP_SCALE = 55
MAX_RESTART_OMEGA = 1.7  # The highest ω that is carried over after the constraints change.


def choose_initial_omega(start: sparse.csr_array | None) -> float:
    """Return the first sweep's relaxation factor, which is 1 without a `start`."""
    return 1.0 if start is None else WARM_START_OMEGA


class BlockDescent(Solver):
    """The base of solvers whose iteration is a sweep over a positive definite W, with an adaptive ω."""

    _schedule: ExtrapolationSchedule | None = None  # Set by a subclass that extrapolates.
    _extrapolation_step: ExtrapolationStep | None = None  # What `_sweep` must then do first.

    def __init__(self, size: int, omega: float) -> None:
        self._size = size
        self._relaxation = RelaxationState(omega)
        self._residual = np.inf

    @abstractmethod
    def _sweep(self, omega: float, tolerance: float, should_stop: Callable[[], bool]) -> float:
        """Run one sweep with the lasso `tolerance`, and return |ΘW - I|²."""

    def _plan_extrapolation(self, schedule: ExtrapolationSchedule) -> None:
        """Choose the step that precedes the next sweep, and adapt the relaxation to it."""
        mean_residual = self._residual / self._size
        self._extrapolation_step = schedule.choose_step(mean_residual)
        omega = min(self._relaxation.omega, compute_max_omega(mean_residual))
        self._relaxation = self._relaxation._replace(omega=omega)
        if self._extrapolation_step == "extrapolate":  # The residual rises at first, which is not a stall.
            self._relaxation = self._relaxation._replace(min_residual=np.inf)

    def advance(self, should_stop: Callable[[], bool]) -> float:
        if self._schedule:
            self._plan_extrapolation(self._schedule)
        tolerance = compute_lasso_tolerance(self._residual, self._size)
        self._residual = self._sweep(self._relaxation.omega, tolerance, should_stop)
        self._relaxation = update_relaxation(self._relaxation, self._residual)
        self.termination_status = "stalled" if self._relaxation.is_stalled else None
        if self._size <= MIN_SAMPLED_SIZE:
            return self._residual / RESIDUAL_PER_GAP
        # At this size a premature certificate fails cheaply on a sample, so the estimate can be lower.
        residual_per_gap = RESIDUAL_PER_GAP_SCALE / (2 - self._relaxation.omega)
        return self._residual / float(np.clip(residual_per_gap, *RESIDUAL_PER_GAP_RANGE))

    def restart(self) -> None:
        """Discard the residual history, which is meaningless once S, Λ or W has changed between sweeps."""
        self._relaxation = RelaxationState(min(self._relaxation.omega, MAX_RESTART_OMEGA))
        self._schedule = self._schedule and ExtrapolationSchedule()
