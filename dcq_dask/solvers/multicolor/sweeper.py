"""One shard's part of a multicolor sweep. Each color takes these steps:

      ┌─→ scan the constraints, to choose the working sets
      │   solve the lassos on the working sets, and send them to all shards
      └── if verifying: compute Wβ in full, and repeat with that in place of W
          update the color's rows and columns of W

Without verification, a lasso can miss a constraint that its own update violates. The next sweep corrects
that, at no cost in sweeps on most problems. An ill-conditioned problem would cycle or diverge.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.solvers.block_descent.extrapolation import ExtrapolationStep, Extrapolator
from dcq_dask.solvers.block_descent.regressions import build_precision_rows, make_regressions
from dcq_dask.solvers.multicolor.coloring import (
    MAX_COLOR_COUNT,
    MIN_COLOR_COUNT,
    Color,
    ColoredRegressions,
)
from dcq_dask.solvers.multicolor.constraints import Constraints
from dcq_dask.solvers.multicolor.lassos import LassoSolver
from dcq_dask.solvers.multicolor.row_schedule import RowSchedule
from dcq_dask.solvers.multicolor.row_update import RowUpdater, concatenate_updates
from dcq_dask.solvers.multicolor.update_kernels import RowUpdates
from dcq_dask.solvers.multicolor.working_sets import WorkingSetSelector

# The margin for candidates shrinks with the root mean square of the entries' changes in the last sweep.
MARGIN_PER_CHANGE = 40
MAX_MARGIN = 0.15
# A row's violation is Θ_jj times its largest distance from the dual box. Θ_jj itself measures the
# conditioning. The following limits are for the medians over a color.
MAX_UNVERIFIED_RISK = 1.0  # For the violation times Θ_jj. Above this, all further sweeps verify.
MAX_UNVERIFIED_DIAGONAL = 8.0  # For Θ_jj. Above this, a color is verified in the first sweep.
MAX_VERIFIED_VIOLATION = 0.05  # Above this, a verified color is verified once more.
DIVERGENT_VIOLATION = 1e3  # Above this, W is no longer positive definite.
MAX_VERIFICATIONS = 20  # Per color and sweep.
# A high ω indicates a smooth field, on which coupling within a color slows the long range. Above this mean
# coupling per variable, more colors save more sweeps than they cost.
MIN_SMOOTH_OMEGA = 1.72
MAX_SMOOTH_COUPLING = 0.03


class SweepParameters(NamedTuple):
    """The settings of one sweep, which are the same for all shards."""

    omega: float  # The over-relaxation factor.
    tolerance: float  # The lassos' KKT tolerance.
    should_verify: bool
    extrapolation_step: ExtrapolationStep | None = None


class SweepReport(NamedTuple):
    """The result of a sweep, which is the same for all shards."""

    residual: float  # |ΘW - I|², or infinity if the sweep has diverged.
    is_verifying: bool  # Whether it ended with verification on.


class _SolvedLassos(NamedTuple):
    """The lassos of one color, in one shard or in all of them."""

    updates: RowUpdates
    violations: Floats  # By row, as found by the scan that preceded the lassos.
    should_stop: bool

    @property
    def violation(self) -> float:
        return float(np.median(self.violations))

    @property
    def conditioning(self) -> float:
        return float(np.median(self.updates.diagonal))

    @property
    def is_risky(self) -> bool:
        """Whether the problem needs verification."""
        return self.violation * self.conditioning > MAX_UNVERIFIED_RISK

    @property
    def has_diverged(self) -> bool:
        return not self.violation < DIVERGENT_VIOLATION


class MulticolorSweeper:
    """The lasso solutions of one shard's variables, and the sweep that updates them and the shard of `dual`.

    The lassos start from the rows of the precision `start`, if there is one.
    """

    def __init__(
        self, dual: PanelMatrix, constraints: Constraints, start: sparse.csr_array | None, pool: ThreadPool
    ) -> None:
        self.dual = dual
        self.pool = pool
        self._constraints = constraints
        color_count = MAX_COLOR_COUNT if constraints.is_recomputed else MIN_COLOR_COUNT
        self._regressions = ColoredRegressions(
            dual, color_count, make_regressions(start, dual.padded_columns)
        )
        self._selector = WorkingSetSelector(dual, pool)
        self._lasso_solver = LassoSolver(dual, constraints, pool)
        self._updater = RowUpdater(dual, color_count, pool)
        self._schedule = RowSchedule(len(dual.padded_columns))
        self._extrapolator = Extrapolator(dual.panels, pool, dual.communicator)

    @property
    def entry_count(self) -> int:
        """The number of nonzero coefficients in this shard's lassos."""
        return self._regressions.entry_count

    def get_precision_rows(self) -> sparse.csr_array:
        """Return this shard's rows of Θ, each from its own lasso and not symmetrized."""
        return build_precision_rows(self._regressions.merge(), self.dual.padded_columns.start, self.dual.size)

    def _needs_more_colors(self, parameters: SweepParameters) -> bool:
        if self._regressions.colors[0].count == MAX_COLOR_COUNT:
            return False
        if parameters.should_verify or parameters.omega < MIN_SMOOTH_OMEGA:
            return parameters.should_verify
        coupling = sum(self.dual.communicator.gather_all(self._regressions.sum_couplings()))
        return coupling > MAX_SMOOTH_COUPLING * self.dual.size

    def _choose_margin(self) -> float:
        """Return how far inside its bound a candidate may be, as a fraction of Λ."""
        if self._schedule.is_first_sweep:
            return 1.0
        typical_change = (self._schedule.mean_residual / self.dual.size) ** 0.5
        return float(min(MARGIN_PER_CHANGE * typical_change, MAX_MARGIN))

    def _solve_color(
        self, color: Color, omegas: Floats, parameters: SweepParameters, should_stop: Callable[[], bool]
    ) -> _SolvedLassos:
        """Solve the color's lassos in all shards, and verify them if necessary."""
        by_color = self._regressions.by_color
        margin = self._choose_margin()
        constraints = self._constraints.get_panels(color, self.pool)
        shard_updates = None

        def solve_on_candidates(panels: Floats) -> _SolvedLassos:
            nonlocal shard_updates
            sets = self._selector.select(
                color, by_color[color.index], panels, constraints, margin, shard_updates is None
            )
            by_color[color.index], shard_updates = self._lasso_solver.solve(
                color, sets, by_color[color.index], shard_updates, omegas, parameters.tolerance
            )
            message = _SolvedLassos(shard_updates, sets.violations * shard_updates.diagonal, should_stop())
            updates, violations, stop_flags = zip(*self.dual.communicator.gather_all(message), strict=True)
            return _SolvedLassos(concatenate_updates(updates), np.concatenate(violations), any(stop_flags))

        def verify_lassos(solved: _SolvedLassos) -> _SolvedLassos:
            return solve_on_candidates(self._updater.compute_fitted(self.dual, color, solved.updates))

        solved = solve_on_candidates(self.dual.panels[color.local_panels])
        if not parameters.should_verify:
            is_probe = self._schedule.is_first_sweep and solved.conditioning > MAX_UNVERIFIED_DIAGONAL
            return verify_lassos(solved) if is_probe and not solved.is_risky else solved
        for _ in range(MAX_VERIFICATIONS):
            solved = verify_lassos(solved)
            if solved.should_stop or solved.has_diverged or solved.violation <= MAX_VERIFIED_VIOLATION:
                break
        return solved

    @np.errstate(over="ignore", invalid="ignore")  # A diverging sweep reports that through its residual.
    def sweep(self, parameters: SweepParameters, should_stop: Callable[[], bool]) -> SweepReport:
        """Update each color, until `should_stop()` in any shard.

        If the problem turns out to need verification, the sweep starts again with it.
        """
        if not self._constraints.is_recomputed:  # Otherwise there is no memory for a copy of W.
            self._extrapolator.apply_step(parameters.extrapolation_step)
        if self._needs_more_colors(parameters):
            self._regressions = ColoredRegressions(self.dual, MAX_COLOR_COUNT, self._regressions.merge())
        for color in self._regressions.colors:
            rows = color.variables - self.dual.padded_columns.start
            omegas = self._schedule.choose_omegas(rows, parameters.omega)
            solved = self._solve_color(color, omegas, parameters, should_stop)
            if solved.has_diverged:
                return SweepReport(np.inf, parameters.should_verify)
            if solved.is_risky and not parameters.should_verify:
                return self.sweep(
                    parameters._replace(should_verify=True, extrapolation_step=None), should_stop
                )
            residuals = self._updater.apply_updates(self.dual, color, solved.updates)
            self._schedule.record_updates(rows, residuals, self._regressions.by_color[color.index].diagonal)
            self._selector.record_supports(color, solved.updates)
            if solved.should_stop:
                break
        residual = sum(self.dual.communicator.gather_all(float(self._schedule.residuals.sum())))
        self._schedule.mean_residual = residual / self.dual.size
        return SweepReport(residual, parameters.should_verify)
