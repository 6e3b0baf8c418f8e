"""Updating all rows and columns of one color C of a sharded W at once.

With D_j = step_j (β_jᵀW - W_j), the update has three phases, and the shards exchange data between them:

           C                 1. Each panel computes its part of D, and adds it to the rows C outside C x C.
      ┌───┬───┬───────┐      2. The panels of C add the transposed D to all their rows. Then they apply the
      │   │ 2 │       │         row updates to C x C, which so receives both first-order terms and the
    C │ 1 │2,3│   1   │         second-order term.
      │   │ 2 │       │      3. C x C is made symmetric, and the edges within it are set to their bounds.
      └───┴───┴───────┘

If no edge joins two variables of C, this equals updating them one after another. W stays exactly symmetric.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix, allocate_panels
from dcq_dask.linalg.simd import PANEL_WIDTH, PREFETCH_DISTANCE, allocate_aligned
from dcq_dask.solvers.block_descent.regressions import concatenate_offsets, make_offsets
from dcq_dask.solvers.multicolor.coloring import Color
from dcq_dask.solvers.multicolor.update_kernels import (
    Increments,
    RowUpdates,
    collect_color_tiles,
    compute_increments,
    set_edges_to_bounds,
    store_color_tiles,
    update_columns,
)


def _pad_support(parts: Sequence[Indices]) -> Indices:
    """Concatenate `parts`, followed by the valid indices that the kernels read when they prefetch."""
    return np.concatenate([*parts, np.zeros(PREFETCH_DISTANCE, np.int32)])


def concatenate_updates(parts: Sequence[RowUpdates]) -> RowUpdates:
    """Join a color's updates from consecutive shards, and add the padding that the kernels need."""
    colors, color_counts, row_offsets, supports, *fields = zip(*parts, strict=True)
    support = _pad_support(supports)
    values = map(np.concatenate, fields)
    return RowUpdates(colors[0], color_counts[0], concatenate_offsets(row_offsets), support, *values)


def _drop_old_supports(updates: RowUpdates) -> RowUpdates:
    """Return `updates` with empty supports for the rows that are not new, which need no product."""
    if updates.is_new.all():
        return updates
    support_sizes = np.diff(updates.row_offsets)
    entries = np.flatnonzero(np.repeat(updates.is_new, support_sizes))
    return updates._replace(
        row_offsets=make_offsets(support_sizes * updates.is_new),
        support=_pad_support([updates.support[entries]]),
        beta=updates.beta[entries],
    )


def _allocate_tile(dtype: Any) -> Floats:
    return allocate_aligned((PANEL_WIDTH, PANEL_WIDTH), dtype)


class RowUpdater:
    """Applies `RowUpdates` to shards shaped like `dual`. Its buffers suit `color_count` or more colors."""

    def __init__(self, dual: PanelMatrix, color_count: int, pool: ThreadPool) -> None:
        self._pool = pool
        max_panel_count = -(-int(dual.boundaries[-1]) // color_count)
        shape = max_panel_count, len(dual.panels)
        self._increments = Increments(
            allocate_aligned((*shape, PANEL_WIDTH, PANEL_WIDTH), np.int16), np.zeros(shape, dual.dtype)
        )

    def _exchange_increments(
        self, dual: PanelMatrix, color: Color, updates: RowUpdates, should_apply: bool
    ) -> list[Increments]:
        """Run phase 1. Return each shard's increments for this shard's rows."""
        panel_count = color.boundaries[-1]
        increments = Increments(*(array[:panel_count] for array in self._increments))
        updates = _drop_old_supports(updates)

        def compute_panels(queue: Indices) -> None:
            tile = _allocate_tile(dual.dtype)
            compute_increments(dual.panels, dual.first_panel, updates, should_apply, increments, tile, queue)

        self._pool.run_queue(compute_panels, len(dual.panels))
        messages = list(map(Increments, *map(color.split_by_shard, increments)))
        return dual.communicator.exchange(messages)

    def _update_columns(
        self,
        panels: Floats,
        dual: PanelMatrix,
        color: Color,
        updates: RowUpdates,
        received: Sequence[Increments],
        should_update_rows: bool,
    ) -> Floats:
        """Run phase 2 on `panels`, which are the color's panels of `dual` or a copy of them.

        Return the squared norm of each column's increment.
        """
        squared_norms = np.zeros(len(panels) * PANEL_WIDTH, dual.dtype)

        def update_panels(rank: int, queue: Indices) -> None:
            update_columns(
                panels,
                color.first_index,
                received[rank],
                dual.boundaries[rank],
                updates,
                should_update_rows and rank == len(received) - 1,
                squared_norms,
                _allocate_tile(dual.dtype),
                _allocate_tile(np.int16),
                queue,
            )

        for rank in range(len(received)):
            self._pool.run_queue(update_panels, len(panels), rank)
        return squared_norms

    def _symmetrize_color(self, dual: PanelMatrix, color: Color, updates: RowUpdates) -> None:
        """Run phase 3."""
        panels = dual.panels[color.local_panels]
        arguments = panels, color.first_index, updates
        tiles = np.zeros((color.boundaries[-1], len(panels), PANEL_WIDTH, PANEL_WIDTH), dual.dtype)
        self._pool.run_queue(collect_color_tiles, len(panels), *arguments, tiles)
        received = dual.communicator.exchange(color.split_by_shard(tiles))
        for source_tiles, source_index in zip(received, color.boundaries, strict=False):
            self._pool.run_queue(store_color_tiles, len(panels), *arguments, source_tiles, source_index)
        set_edges_to_bounds(dual.panels, dual.first_panel, updates)

    def apply_updates(self, dual: PanelMatrix, color: Color, updates: RowUpdates) -> Floats:
        """Update the color's rows and columns. Return |Θ_jj (β_jᵀW - W_j)|² for its j in this shard.

        These are the terms of the residual |ΘW - I|². A row whose step size is 0 counts as 1.
        """
        received = self._exchange_increments(dual, color, updates, should_apply=True)
        squared_norms = self._update_columns(
            dual.panels[color.local_panels], dual, color, updates, received, True
        )
        self._symmetrize_color(dual, color, updates)
        first_row = color.first_index * PANEL_WIDTH
        rows = slice(first_row, first_row + len(squared_norms))
        squared_steps = updates.step_sizes[rows].astype(float) ** 2
        residuals = squared_norms * updates.diagonal[rows].astype(float) ** 2
        is_stuck = (squared_steps == 0) & (color.variables < dual.size)
        return np.divide(residuals, squared_steps, out=is_stuck.astype(float), where=squared_steps > 0)

    def compute_fitted(self, dual: PanelMatrix, color: Color, updates: RowUpdates) -> Floats:
        """Return Wβ_j for the color's variables j in this shard, as panels. W does not change."""
        full_steps = updates._replace(step_sizes=np.ones_like(updates.step_sizes))
        received = self._exchange_increments(dual, color, full_steps, should_apply=False)
        source = dual.panels[color.local_panels]
        fitted = allocate_panels(len(source), source.shape[1], dual.dtype)
        self._pool.map(lambda index: np.copyto(fitted[index], source[index]), range(len(source)))
        self._update_columns(fitted, dual, color, full_steps, received, False)
        dual.communicator.gather_all(None)  # The increments must arrive before their buffer is reused.
        return fitted
