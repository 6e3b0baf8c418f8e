"""The block coordinate descent solvers for a `JointProblem`. `joint_kernels` has their row problems."""

import threading
from collections.abc import Callable

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool, make_slices
from dcq_dask.linalg.sparse import make_identity
from dcq_dask.problems.graphical_lasso import to_symmetric_panels
from dcq_dask.problems.joint.problem import JointProblem, split_precision, stack_precisions
from dcq_dask.solvers.block_descent.descent import BlockDescent, choose_initial_omega
from dcq_dask.solvers.block_descent.regressions import (
    concatenate_regressions,
    get_entry_rows,
    make_offsets,
    symmetrize_by_sign,
    take_regressions,
)
from dcq_dask.solvers.block_descent.sequential import SequentialDescent
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions
from dcq_dask.solvers.dual_storage import estimate_bytes_per_entry
from dcq_dask.solvers.entry import SolverEntry, SolverRequest
from dcq_dask.solvers.joint.joint_kernels import JointStorage, RowSteps, solve_rows
from dcq_dask.solvers.joint.storage import allocate_joint_workspace, build_joint_storage
from dcq_dask.solvers.loop import SingleTaskSolver
from dcq_dask.solvers.multicolor.coloring import MAX_COLOR_COUNT, Color, ColoredRegressions
from dcq_dask.solvers.multicolor.lasso_kernels import damp_step
from dcq_dask.solvers.multicolor.row_update import RowUpdater, concatenate_updates
from dcq_dask.solvers.multicolor.update_kernels import RowUpdates

# Scales the tolerance of a single-group lasso, because here each further digit takes many passes.
TOLERANCE_FACTOR = 4.0
ROWS_PER_TASK = 16
NO_STEPS = RowSteps(np.empty((0, 0)), np.empty((0, 0)))


def _make_joint_regressions(
    problem: JointProblem, precisions: list[sparse.csr_array], row_count: int
) -> Regressions:
    """Return the groups' `precisions` as `row_count` rows, with one column of x and τ per group."""
    row_indices, columns, x = problem.collect_edges(precisions)
    row_offsets = np.searchsorted(row_indices, np.arange(row_count + 1))
    diagonal = np.ones((row_count, len(precisions)))
    diagonal[: precisions[0].shape[0]] = np.column_stack([precision.diagonal() for precision in precisions])
    return Regressions(row_offsets, columns.astype(np.int32), x, diagonal, np.zeros(row_count, np.int8))


def _compute_precision_entries(problem: JointProblem, regressions: Regressions, rows: Indices) -> Floats:
    """Return θ for each entry of `regressions` and each group. `rows` has each entry's variable."""
    return regressions.beta * problem.groups.compute_pair_scales(rows, regressions.support)


def _build_joint_precision(problem: JointProblem, regressions: Regressions) -> sparse.csr_array:
    """Return the stacked Θ of all groups."""
    rows = get_entry_rows(regressions)
    columns = regressions.support
    precisions = []
    for k, values in enumerate(_compute_precision_entries(problem, regressions, rows).T):
        is_edge = regressions.beta[:, k] != 0
        diagonal = regressions.diagonal[: problem.size // problem.n_groups, k]
        precisions.append(symmetrize_by_sign(rows[is_edge], columns[is_edge], values[is_edge], diagonal))
    return stack_precisions(precisions)


class SequentialJointSolver(SequentialDescent, SingleTaskSolver[JointProblem]):
    """Sweeps that update one row of every group's W at a time, starting from the groups' `precisions`."""

    def __init__(
        self,
        problem: JointProblem,
        storage: JointStorage,
        precisions: list[sparse.csr_array],
        pool: ThreadPool,
        omega: float,
    ) -> None:
        regressions = _make_joint_regressions(problem, precisions, storage.size)
        SequentialDescent.__init__(self, problem.size, omega, regressions, storage.size)
        SingleTaskSolver.__init__(self, problem, pool)
        self._storage = storage
        self._workspace = allocate_joint_workspace(problem.n_groups, storage.size, storage.duals.dtype)

    def _update_rows(
        self, first_row: int, old: Regressions, new: Regressions, omega: float, tolerance: float
    ) -> float:
        variables = first_row + np.arange(len(old.diagonal))
        tolerance *= TOLERANCE_FACTOR
        return solve_rows(
            self._storage, self._workspace, variables, old, new, NO_STEPS, omega, tolerance, True
        )

    def get_precision(self) -> sparse.csr_array:
        return _build_joint_precision(self._problem, self.get_regressions())

    def get_dual(self) -> Floats:
        return self._storage.duals


class MulticolorJointSolver(BlockDescent, SingleTaskSolver[JointProblem]):
    """Multicolor sweeps on every group's W, starting from the groups' `precisions`.

    Each row's problem is solved on all columns of W, so it needs no verification.
    """

    def __init__(
        self,
        problem: JointProblem,
        storage: JointStorage,
        precisions: list[sparse.csr_array],
        pool: ThreadPool,
        omega: float,
    ) -> None:
        BlockDescent.__init__(self, problem.size, omega)
        SingleTaskSolver.__init__(self, problem, pool)
        self._storage = storage
        self._duals = [to_symmetric_panels(dual, storage.size, pool) for dual in storage.duals]
        layout = self._duals[0]
        regressions = _make_joint_regressions(problem, precisions, len(layout.padded_columns))
        self._regressions = ColoredRegressions(layout, MAX_COLOR_COUNT, regressions)
        self._updater = RowUpdater(layout, MAX_COLOR_COUNT, pool)
        self._thread_state = threading.local()

    @property
    def edge_count(self) -> int:
        return self._regressions.entry_count // 2

    def _solve_rows(
        self, variables: Indices, old: Regressions, omega: float, tolerance: float
    ) -> tuple[Regressions, RowSteps]:
        """Solve the problems of `variables` from `old`, without changing W. Any padding keeps β = 0."""
        storage = self._storage
        group_count = len(storage.duals)
        state = self._thread_state
        if not vars(state):
            state.workspace = allocate_joint_workspace(group_count, storage.size, storage.duals.dtype)
            state.support = np.empty(ROWS_PER_TASK * storage.size, np.int32)
            state.x, state.fitted = np.empty((2, len(state.support), group_count))
        new = Regressions(
            np.zeros_like(old.row_offsets), state.support, state.x, old.diagonal.copy(), old.ill_conditioned
        )
        steps = RowSteps(np.zeros_like(old.diagonal), state.fitted)
        variables = variables[variables < storage.size]
        solve_rows(
            storage, state.workspace, variables, old, new, steps, omega, TOLERANCE_FACTOR * tolerance, False
        )
        entry_count = new.row_offsets[len(variables)]
        new.row_offsets[len(variables) :] = entry_count
        solution = new._replace(support=new.support[:entry_count].copy(), beta=new.beta[:entry_count].copy())
        return solution, steps._replace(fitted=steps.fitted[:entry_count].copy())

    def _build_updates(
        self, color: Color, solution: Regressions, theta: Floats, steps: RowSteps, k: int
    ) -> RowUpdates:
        """Return the row updates of group k, whose coefficients are β = -θ / τ."""
        entries = np.flatnonzero(solution.beta[:, k])
        rows = get_entry_rows(solution)[entries]
        support = solution.support[entries]
        diagonal = solution.diagonal[:, k]
        beta = -theta[entries, k] / diagonal[rows]
        coupling = np.bincount(rows, np.abs(beta) * color.contains(support), len(diagonal))
        dtype = self._storage.duals.dtype
        updates = RowUpdates(
            color=color.index,
            color_count=color.count,
            row_offsets=make_offsets(np.bincount(rows, minlength=len(diagonal))),
            support=support,
            beta=beta.astype(dtype),
            step_sizes=damp_step(steps.sizes[:, k], coupling).astype(dtype),
            diagonal=diagonal.astype(dtype),
            fitted=steps.fitted[entries, k].astype(dtype),
            is_new=np.ones(len(diagonal), bool),
        )
        return concatenate_updates([updates])

    def _update_color(self, color: Color, omega: float, tolerance: float) -> float:
        """Update the color's rows and columns in every group's W, and return their residual."""
        start = self._regressions.by_color[color.index]
        variables = color.variables
        rows = np.arange(len(variables))

        def solve_part(part: slice) -> tuple[Regressions, RowSteps]:
            return self._solve_rows(variables[part], take_regressions(start, rows[part]), omega, tolerance)

        solutions, all_steps = zip(
            *self._pool.map(solve_part, make_slices(len(rows), ROWS_PER_TASK)), strict=True
        )
        solution = concatenate_regressions(solutions)
        steps = RowSteps(*map(np.concatenate, zip(*all_steps, strict=True)))
        self._regressions.by_color[color.index] = solution
        theta = _compute_precision_entries(self._problem, solution, variables[get_entry_rows(solution)])
        return sum(
            self._updater.apply_updates(
                dual, color, self._build_updates(color, solution, theta, steps, k)
            ).sum()
            for k, dual in enumerate(self._duals)
        )

    def _sweep(self, omega: float, tolerance: float, should_stop: Callable[[], bool]) -> float:
        colors = self._regressions.colors
        return sum(self._update_color(color, omega, tolerance) for color in colors if not should_stop())

    def get_precision(self) -> sparse.csr_array:
        return _build_joint_precision(self._problem, self._regressions.merge())

    def get_dual(self) -> Floats:
        return self._storage.duals


def _build_joint_solver(request: SolverRequest[JointProblem]) -> BlockDescent:
    """Return a solver that starts from the request's Θ. Its inverse initializes W only if it is global."""
    problem = request.problem
    start = request.initial_precision
    precisions = split_precision(make_identity(problem.size) if start is None else start, problem.n_groups)
    warm_starts = None if request.warm_start is None else precisions
    storage = build_joint_storage(problem, request.dtype, warm_starts, request.pool)
    solver_type = SequentialJointSolver if problem.sweep_mode == "sequential" else MulticolorJointSolver
    return solver_type(problem, storage, precisions, request.pool, choose_initial_omega(start))


JOINT_SWEEP = SolverEntry(
    name="sweep",
    supports=lambda problem: isinstance(problem, JointProblem),
    estimate_memory=estimate_bytes_per_entry,
    build=_build_joint_solver,
    is_automatic=True,
)
