"""Choosing the working sets of a color's lassos. `working_set_kernels` defines them."""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.solvers.block_descent.regressions import make_offsets
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions
from dcq_dask.solvers.multicolor.coloring import Color
from dcq_dask.solvers.multicolor.update_kernels import RowUpdates
from dcq_dask.solvers.multicolor.working_set_kernels import (
    ConstraintPanels,
    ScanWorkspace,
    Supports,
    WorkingSets,
    record_reverse_edges,
    scan_constraints,
)

REVERSE_EDGE_PRIORITY = 1e6
MIN_CANDIDATE_COUNT = 32  # A row also gets at least half as many candidates as its support has variables.


class WorkingSetSelector:
    """Chooses the working sets for one shard of `dual`, and tracks which lassos include its variables."""

    def __init__(self, dual: PanelMatrix, pool: ThreadPool) -> None:
        self._dual = dual
        self._pool = pool
        self._reverse_edges = np.zeros(dual.panels.shape[:2], np.uint32)
        # The number of candidates that each row may have.
        self._capacities = np.full(len(dual.padded_columns), MIN_CANDIDATE_COUNT)

    def record_supports(self, color: Color, updates: RowUpdates) -> None:
        """Make each of the color's variables a candidate for the variables in its new support.

        If only one endpoint of an edge had the other in its working set, their updates would undo each other.
        """
        arguments = self._reverse_edges, self._dual.first_panel, updates
        self._pool.run_queue(record_reverse_edges, color.boundaries[-1], *arguments)

    def select(
        self,
        color: Color,
        regressions: Regressions,
        panels: Floats,
        constraints: ConstraintPanels,
        margin: float,
        prefers_reverse_edges: bool,
    ) -> WorkingSets:
        """Return the working sets of the color's `regressions`, given its `panels` of W or of Wβ.

        A candidate must be within `margin` * Λ of its bound, or beyond it. With `prefers_reverse_edges`,
        the variables that have the row's own variable in their support come before all others.
        """
        support_sizes = np.diff(regressions.row_offsets)
        rows = color.variables - self._dual.padded_columns.start
        capacities = np.maximum(self._capacities[rows], support_sizes // 2)
        offsets = make_offsets(1 + support_sizes + capacities)
        sets = WorkingSets(
            offsets=offsets,
            counts=np.empty(len(support_sizes), np.int64),
            members=np.empty(offsets[-1], np.int32),
            is_support=np.empty(offsets[-1], bool),
            scores=np.empty(offsets[-1]),
            violations=np.empty(len(support_sizes)),
        )
        supports = Supports(
            panel_indices=color.panel_indices,
            row_offsets=regressions.row_offsets,
            support=regressions.support,
            reverse_edges=self._reverse_edges[color.local_panels],
            reverse_edge_priority=REVERSE_EDGE_PRIORITY if prefers_reverse_edges else 0.0,
            size=self._dual.size,
        )

        def scan_panels(queue: Indices) -> None:
            thresholds, scores = np.empty((2, PANEL_WIDTH), panels.dtype)
            workspace = ScanWorkspace(np.empty(panels.shape[1], np.uint32), thresholds, scores)
            scan_constraints(panels, constraints, margin, sets, supports, workspace, queue)

        self._pool.run_queue(scan_panels, len(panels))
        # A row had too few candidates if even the last one is a violator or a reverse edge.
        is_saturated = sets.scores[offsets[:-1] + 1 + support_sizes] > 0
        next_capacities = np.where(is_saturated, 2 * capacities, capacities * 3 // 4)
        self._capacities[rows] = next_capacities.clip(
            MIN_CANDIDATE_COUNT, max(self._dual.size, MIN_CANDIDATE_COUNT)
        )
        return sets
