"""Solving the lassos of a color, each on a copy of W restricted to its working set."""

from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import jitable, kernel, signed, subroutine, uint
from dcq_dask.linalg.simd import PANEL_WIDTH, TILE, claim_item, round_up_to_strips, transpose_tile
from dcq_dask.solvers.block_descent.sweep_kernels import compute_safe_step
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.lasso_kernels import LassoWorkspace, solve_lasso
from dcq_dask.solvers.multicolor.working_set_kernels import (
    RemoteEntries,
    WorkingSets,
    gather_submatrix,
    order_members,
)


@jitable
def damp_step(step_size: Any, coupling: Any) -> Any:
    """Reduce `step_size` for a row with `coupling` = Σ |β_a| over the variables a of its own color.

    Those are updated at the same time, so their differences grow unless step * (1 + coupling) < 2. Dividing
    by 1 + coupling would ensure that, but would slow the long range where the coupling is weak.
    """
    return step_size / (1 + 0.7 * coupling + 0.6 * coupling**2)


class ColorLassos(NamedTuple):
    """The data and the solutions of a color's lassos in one shard."""

    # By slot of the `WorkingSets`:
    covariances: Floats
    weights: Floats
    beta: Floats  # The warm start, which the solution replaces.
    fitted: Floats  # Wβ
    # By row:
    diagonal: Floats  # Θ_jj
    step_sizes: Floats  # ω, which is replaced by the step size.
    ill_conditioned: Indices
    is_selected: Indices  # False for a row that keeps its warm start.


class GatherWorkspace(NamedTuple):
    """One thread's arrays for the lasso on a working set. The row's own variable has the index 0."""

    slots: Indices
    members: Indices
    storage: DualStorage  # Its S and Λ have one row.
    lasso: LassoWorkspace


@subroutine
def _mirror_submatrix(matrix: Floats, size: int) -> None:
    """Copy the upper triangle of `matrix` to the lower one, and zero the padding of its `size` rows."""
    for start in range(0, size, TILE):
        for row in range(start, min(start + TILE, size)):
            for column in range(uint(start), uint(row)):
                matrix[uint(row), column] = matrix[column, uint(row)]
            for column in range(uint(size), uint(round_up_to_strips(size))):
                matrix[uint(row), column] = 0
        for column in range(start + TILE, size, TILE):
            transpose_tile(matrix, (start, column), matrix, (column, start))


@subroutine
def _is_same_color(a: int, j: int, color_count: int) -> bool:
    return (a // PANEL_WIDTH - j // PANEL_WIDTH) % color_count == 0


@kernel
def solve_lassos(
    dual: Floats,
    first_panel: int,
    sets: WorkingSets,
    remote: RemoteEntries,
    lassos: ColorLassos,
    color_count: int,
    tolerance: float,
    first_row: int,
    gathered: GatherWorkspace,
    queue: Indices,
) -> None:
    """Solve the lasso of the row `first_row + item` for each item of `queue`.

    The step size keeps W positive definite. It is then reduced by `damp_step`.
    """
    workspace = gathered.lasso
    submatrix, covariances, weights, scales, _ = gathered.storage
    min_tolerance = 2.0 * np.finfo(dual.dtype).eps
    while True:
        item = claim_item(queue)
        if item < 0:
            return
        row = first_row + item
        if not lassos.is_selected[row]:
            continue
        size = signed(sets.counts[row])
        slots = gathered.slots
        members = gathered.members[:size]
        local_count = order_members(sets, row, first_panel, len(dual), slots, members)
        gather_submatrix(dual, first_panel, remote, slots, members, local_count, submatrix)
        _mirror_submatrix(submatrix, size)

        support_size = signed(0)
        for i in range(1, size):
            slot = slots[i]
            covariances[0, i] = lassos.covariances[slot]
            weights[0, i] = lassos.weights[slot]
            if lassos.beta[slot] and weights[0, i] < np.inf:  # A warm start may hold forbidden edges.
                workspace.support[support_size] = i
                workspace.beta[support_size] = lassos.beta[slot]
                support_size += 1
            lassos.beta[slot] = 0
        storage = DualStorage(submatrix, covariances, weights, scales, size)
        row_tolerance = max(tolerance / lassos.diagonal[row], min_tolerance)
        support_size = solve_lasso(
            storage, workspace, support_size, signed(0), lassos.ill_conditioned[row:], row_tolerance
        )

        explained_variance = 0.0
        coupling = 0.0
        for position in range(support_size):
            i = workspace.support[position]
            lassos.beta[slots[i]] = workspace.beta[position]
            lassos.fitted[slots[i]] = workspace.fitted[0, i]
            explained_variance += workspace.beta[position] * workspace.fitted[0, i]
            if _is_same_color(members[i], members[0], color_count):
                coupling += abs(workspace.beta[position])
        overshoot = workspace.fitted[0, 0] - explained_variance
        step_size = compute_safe_step(lassos.step_sizes[row], 1 - explained_variance, overshoot)
        lassos.step_sizes[row] = damp_step(step_size, coupling)
        if explained_variance < 1:
            lassos.diagonal[row] = 1 / (1 - explained_variance)
