"""Solving the lassos of a color's variables in one shard, on all threads."""

import threading

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.linalg.simd import allocate_padded, round_up_to_strips
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.lasso_kernels import allocate_workspace
from dcq_dask.solvers.multicolor.coloring import Color
from dcq_dask.solvers.multicolor.constraints import Constraints
from dcq_dask.solvers.multicolor.gather import iter_lasso_batches
from dcq_dask.solvers.multicolor.lasso_kernels import ColorLassos, GatherWorkspace, solve_lassos
from dcq_dask.solvers.multicolor.update_kernels import RowUpdates
from dcq_dask.solvers.multicolor.working_set_kernels import RemoteEntries, WorkingSets

# A verified lasso is solved again if a violation exceeds its tolerance by this factor.
REPEAT_TOLERANCE_FACTOR = 5


class LassoSolver:
    """Solves lassos on their working sets, from one shard of `dual` and entries that the others send."""

    def __init__(self, dual: PanelMatrix, constraints: Constraints, pool: ThreadPool) -> None:
        self._dual = dual
        self._constraints = constraints
        self._pool = pool
        self._thread_state = threading.local()

    def _get_workspace(self, size: int) -> GatherWorkspace:
        """Return the calling thread's arrays for working sets of up to `size` variables."""
        workspace: GatherWorkspace | None = getattr(self._thread_state, "workspace", None)
        if workspace is None or len(workspace.slots) < size:
            dtype = self._dual.dtype
            capacity = round_up_to_strips(size + size // 4)
            submatrix, covariances, weights = (
                allocate_padded(rows, capacity, dtype) for rows in (capacity, 1, 1)
            )
            workspace = GatherWorkspace(
                slots=np.empty(capacity, np.int64),
                members=np.empty(capacity, np.int32),
                storage=DualStorage(submatrix, covariances, weights, np.ones(1, dtype), capacity),
                lasso=allocate_workspace(capacity, dtype),
            )
            self._thread_state.workspace = workspace
        return workspace

    def _build_lassos(
        self,
        sets: WorkingSets,
        start: Regressions,
        previous: RowUpdates | None,
        omegas: Floats,
        tolerance: float,
    ) -> ColorLassos:
        """Return the lassos on `sets`, with their entries of S and Λ and the warm start `start`."""
        covariances, weights, beta, fitted = np.zeros((4, len(sets.members)))
        beta[sets.is_support] = start.beta
        step_sizes = omegas.copy()
        is_selected = np.ones(len(sets.counts), bool)
        if previous:
            is_selected = sets.violations * start.diagonal > REPEAT_TOLERANCE_FACTOR * tolerance
            step_sizes[~is_selected] = previous.step_sizes[~is_selected]
            fitted[sets.is_support] = previous.fitted
        slot_counts = np.diff(sets.offsets)
        row_variables = np.repeat(sets.members[sets.offsets[:-1]], slot_counts)

        # Unused slots repeat the row's own variable.
        needed_slots = np.flatnonzero(np.repeat(is_selected, slot_counts) & (sets.members != row_variables))

        def fill_entries(part: slice) -> None:
            slots = needed_slots[part]
            entries = self._constraints.compute_entries(sets.members[slots], row_variables[slots])
            covariances[slots], weights[slots] = entries

        self._pool.map(fill_entries, self._pool.split_range(len(needed_slots)))
        return ColorLassos(
            covariances, weights, beta, fitted, start.diagonal, step_sizes, start.ill_conditioned, is_selected
        )

    def solve(
        self,
        color: Color,
        sets: WorkingSets,
        start: Regressions,
        previous: RowUpdates | None,
        omegas: Floats,
        tolerance: float,
    ) -> tuple[Regressions, RowUpdates]:
        """Solve the lassos from `start`, which is overwritten. Return the solutions and their row updates.

        If `previous` holds the updates of `start` for the current W, only lassos with a violation are solved.
        """
        dual = self._dual
        lassos = self._build_lassos(sets, start, previous, omegas, tolerance)
        max_size = int(sets.counts.max(initial=1))

        def solve_batch(first_row: int, remote: RemoteEntries, queue: Indices) -> None:
            workspace = self._get_workspace(max_size)
            solve_lassos(
                dual.panels,
                dual.first_panel,
                sets,
                remote,
                lassos,
                color.count,
                tolerance,
                first_row,
                workspace,
                queue,
            )

        for rows, remote in iter_lasso_batches(dual, sets, lassos.is_selected, self._pool):
            self._pool.run_queue(solve_batch, len(rows), rows.start, remote)
        slots = np.flatnonzero(lassos.beta != 0)
        row_offsets = np.searchsorted(slots, sets.offsets)
        solution = start._replace(
            row_offsets=row_offsets, support=sets.members[slots], beta=lassos.beta[slots]
        )
        updates = RowUpdates(
            color=color.index,
            color_count=color.count,
            row_offsets=row_offsets,
            support=solution.support,
            beta=solution.beta.astype(dual.dtype),
            step_sizes=lassos.step_sizes.astype(dual.dtype),
            diagonal=solution.diagonal.astype(dual.dtype),
            fitted=lassos.fitted[slots].astype(dual.dtype),
            is_new=lassos.is_selected,
        )
        return solution, updates
