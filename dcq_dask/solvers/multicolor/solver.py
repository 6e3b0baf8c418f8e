"""The outer iteration of multicolor sweeps, and the solver that runs them in a single task."""

from abc import abstractmethod
from collections.abc import Callable

from scipy import sparse

from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.problems.base import Problem
from dcq_dask.solvers.block_descent.descent import BlockDescent
from dcq_dask.solvers.block_descent.extrapolation import ExtrapolationSchedule
from dcq_dask.solvers.block_descent.regressions import symmetrize_rows
from dcq_dask.solvers.block_descent.relaxation_kernels import update_relaxation
from dcq_dask.solvers.loop import SingleTaskSolver
from dcq_dask.solvers.multicolor.sweeper import MulticolorSweeper, SweepParameters, SweepReport

MAX_UNVERIFIED_STALLS = 2  # Verification starts after this many sweeps without a new minimum of the residual.


class MulticolorDescent(BlockDescent):
    """Block coordinate descent by multicolor sweeps, which start to verify their lassos if they stagnate."""

    _is_verifying = False

    @abstractmethod
    def _sweep_colors(self, parameters: SweepParameters, should_stop: Callable[[], bool]) -> SweepReport:
        """Run one sweep on all shards, and return their total residual."""

    def _sweep(self, omega: float, tolerance: float, should_stop: Callable[[], bool]) -> float:
        parameters = SweepParameters(omega, tolerance, self._is_verifying, self._extrapolation_step)
        report = self._sweep_colors(parameters, should_stop)
        is_stagnant = (
            update_relaxation(self._relaxation, report.residual).stalled_sweep_count >= MAX_UNVERIFIED_STALLS
        )
        if not self._is_verifying and (report.is_verifying or is_stagnant):
            self._is_verifying = True
            self.restart()
        return report.residual


class MulticolorSolver(MulticolorDescent, SingleTaskSolver[Problem]):
    """Multicolor sweeps on all threads of one process."""

    def __init__(self, problem: Problem, sweeper: MulticolorSweeper, omega: float) -> None:
        BlockDescent.__init__(self, problem.size, omega)
        SingleTaskSolver.__init__(self, problem, sweeper.pool)
        self._sweeper = sweeper
        self._is_verifying = problem.sweep_mode == "verified"
        if problem.should_extrapolate:
            self._schedule = ExtrapolationSchedule()

    @property
    def edge_count(self) -> int:
        return self._sweeper.entry_count // 2

    def _sweep_colors(self, parameters: SweepParameters, should_stop: Callable[[], bool]) -> SweepReport:
        return self._sweeper.sweep(parameters, should_stop)

    def get_dual(self) -> PanelMatrix:
        return self._sweeper.dual

    def get_precision(self) -> sparse.csr_array:
        return symmetrize_rows(self._sweeper.get_precision_rows())
