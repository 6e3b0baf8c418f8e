"""Sweeps that update one row of W at a time, on one thread. They suit a W that fits in the cache."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import ThreadPool
from dcq_dask.problems.base import Problem
from dcq_dask.solvers.block_descent.descent import BlockDescent
from dcq_dask.solvers.block_descent.extrapolation import (
    ExtrapolationSchedule,
    Extrapolator,
)
from dcq_dask.solvers.block_descent.regressions import (
    build_precision_rows,
    concatenate_regressions,
    get_entry_rows,
    make_regressions,
    symmetrize_by_sign,
    take_regressions,
)
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions, update_rows
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.lasso_kernels import allocate_workspace
from dcq_dask.solvers.loop import SingleTaskSolver

BAND_SIZE = 128
# Late in a solve, a few bands hold most of the residual. Both thresholds are multiples of the mean residual.
SKIP_THRESHOLD = 0.25  # A band below this is skipped, for at most `MAX_CONSECUTIVE_SKIPS` sweeps.
MAX_CONSECUTIVE_SKIPS = 3
OSCILLATION_THRESHOLD = 2.5  # A band above this is probably oscillating, so its ω is at most `DAMPED_OMEGA`.
DAMPED_OMEGA = 1.65
# Bands are skipped or damped only above this ω. A solve with a lower ω is short, and they only delay it.
MIN_SCHEDULING_OMEGA = 1.8


@dataclass
class Band:
    """A range of consecutive variables, with their lasso solutions and their scheduling state."""

    first_row: int
    regressions: Regressions
    residual: float = 0.0  # The band's term of |ΘW - I|², as measured by its last update.
    skip_count: int = 0  # Consecutive sweeps in which it was skipped.


class SequentialDescent(BlockDescent):
    """Sweeps over bands of the `regressions`, whose supports are among `column_count` variables."""

    def __init__(self, size: int, omega: float, regressions: Regressions, column_count: int) -> None:
        BlockDescent.__init__(self, size, omega)
        self._column_count = column_count
        rows = np.arange(len(regressions.diagonal))
        self._bands = [
            Band(start, take_regressions(regressions, rows[start : start + BAND_SIZE]))
            for start in range(0, len(rows), BAND_SIZE)
        ]
        max_entry_count = min(BAND_SIZE, len(rows)) * column_count
        self._support_buffer = np.empty(max_entry_count, np.int32)
        self._beta_buffer = np.empty((max_entry_count, *regressions.beta.shape[1:]))

    @abstractmethod
    def _update_rows(
        self, first_row: int, old: Regressions, new: Regressions, omega: float, tolerance: float
    ) -> float:
        """Update a band's rows of W from the solutions `old`, and write `new`. Return the band's residual."""

    @property
    def edge_count(self) -> int:
        return sum(int(np.count_nonzero(band.regressions.beta)) for band in self._bands) // 2

    def get_regressions(self) -> Regressions:
        return concatenate_regressions([band.regressions for band in self._bands])

    def _update_band(self, band: Band, omega: float, tolerance: float) -> None:
        old = band.regressions
        new = old._replace(
            row_offsets=np.zeros_like(old.row_offsets),
            support=self._support_buffer,
            beta=self._beta_buffer,
            diagonal=np.empty_like(old.diagonal),
        )
        band.residual = self._update_rows(band.first_row, old, new, omega, tolerance)
        entries = slice(0, new.row_offsets[-1])
        band.regressions = new._replace(support=new.support[entries].copy(), beta=new.beta[entries].copy())

    def _sweep(self, omega: float, tolerance: float, should_stop: Callable[[], bool]) -> float:
        last_residual = self._relaxation.last_residual
        should_schedule = last_residual < np.inf and omega > MIN_SCHEDULING_OMEGA
        for band in self._bands:
            if should_stop():
                break
            mean_residual = last_residual * len(band.regressions.diagonal) / self._column_count
            is_nearly_converged = should_schedule and band.residual < SKIP_THRESHOLD * mean_residual
            if is_nearly_converged and band.skip_count < MAX_CONSECUTIVE_SKIPS:
                band.skip_count += 1
                continue
            band.skip_count = 0
            is_oscillating = should_schedule and band.residual > OSCILLATION_THRESHOLD * mean_residual
            self._update_band(band, min(omega, DAMPED_OMEGA) if is_oscillating else omega, tolerance)
        return sum(band.residual for band in self._bands)


class SequentialSolver(SequentialDescent, SingleTaskSolver[Problem]):
    """Block coordinate descent on a W that `storage` holds in this process. Θ is derived from the lassos.

    If the precision `start` has rows for only the first variables, W is held fixed among the remaining ones.
    """

    def __init__(
        self,
        problem: Problem,
        storage: DualStorage,
        start: sparse.csr_array | None,
        pool: ThreadPool,
        omega: float = 1.0,
    ) -> None:
        free_count = storage.size if start is None else start.shape[0]
        regressions = make_regressions(start, range(free_count))
        SequentialDescent.__init__(self, storage.size, omega, regressions, storage.size)
        SingleTaskSolver.__init__(self, problem, pool)
        self._storage = storage
        self._workspace = allocate_workspace(storage.size, storage.dual.dtype)
        self._extrapolator = Extrapolator(storage.dual, pool)
        if problem.should_extrapolate:
            self._schedule = ExtrapolationSchedule()

    def _sweep(self, omega: float, tolerance: float, should_stop: Callable[[], bool]) -> float:
        self._extrapolator.apply_step(self._extrapolation_step)
        return super()._sweep(omega, tolerance, should_stop)

    def _update_rows(
        self, first_row: int, old: Regressions, new: Regressions, omega: float, tolerance: float
    ) -> float:
        return update_rows(self._storage, self._workspace, first_row, old, new, omega, tolerance)

    def get_dual(self) -> Floats:
        return self._storage.dual

    def get_precision_rows(self) -> sparse.csr_array:
        """Return the free variables' rows of Θ, each from its own lasso and not symmetrized."""
        return build_precision_rows(self.get_regressions(), 0, self._storage.size)

    def get_precision(self) -> sparse.csr_array:
        # This equals `symmetrize_rows(self.get_precision_rows())`, which takes twice as long on a small fit.
        regressions = self.get_regressions()
        rows = get_entry_rows(regressions)
        values = -regressions.beta * regressions.diagonal[rows]
        return symmetrize_by_sign(rows, regressions.support, values, regressions.diagonal)
