"""The kernels that choose each lasso's working set, and gather W on it.

The working set of variable j consists of j, its previous support, and the candidates: the variables that have
j in their support, and then those whose constraints with j are violated or nearest to their bounds.

`index` counts a color's panels within one shard, `c` is a column of a panel, and so a variable, and `row` is
that variable's position in the color.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, signed, subroutine, uint
from dcq_dask.linalg.simd import (
    PANEL_WIDTH,
    abs_lanes,
    claim_item,
    convert_vector,
    count_trailing_zeros,
    load_vector,
    mask_greater,
    prefetch,
    store_vector,
)
from dcq_dask.problems.weighting_kernels import Weighting, compute_multiplier_lanes
from dcq_dask.solvers.multicolor.update_kernels import RowUpdates, get_first_row


class WorkingSets(NamedTuple):
    """The working sets of a color's variables in one shard. `offsets` has each row's first slot."""

    offsets: Indices
    counts: Indices  # The number of slots in use. The others repeat the row's own variable.
    members: Indices  # The row's own variable, its support, and its candidates.
    is_support: Indices
    scores: Floats  # During the scan, the keys of each row's min-heap of candidates.
    violations: Floats  # For each row, the largest distance from the dual box outside its support.


class Supports(NamedTuple):
    """What the working sets must include, for a color's panels in one shard."""

    panel_indices: Indices
    row_offsets: Indices  # The supports, in CSR format.
    support: Indices
    reverse_edges: Indices  # Bit c of `reverse_edges[index, a]` is set if a has variable c in its support.
    reverse_edge_priority: float  # Added to the scores of those variables.
    size: int  # The number of variables.


class ScanWorkspace(NamedTuple):
    """One thread's working arrays for scanning a panel."""

    excluded: Indices  # Bit c of `excluded[a]` is set if a cannot be a candidate for variable c.
    thresholds: Floats  # By column, the score that a new candidate must exceed.
    scores: Floats  # By column, the scores in the current row of the panel.


class ConstraintPanels(NamedTuple):
    """S and Λ on some panels. Λ_aj = scales[a] * weights[index, a, c] * m_aj. A single row is broadcast."""

    covariance: Floats
    unit: float  # `covariance` is multiplied by this, because it may be quantized.
    error: float  # A bound on the quantization error.
    weights: Floats
    scales: Floats
    weighting: Weighting  # Gives m_aj. It is padded.


class RemoteEntries(NamedTuple):
    """The entries of W between two members of a working set that are both in other shards.

    The entries of such a member with each later one are consecutive in `values`.
    """

    offsets: Indices  # By slot. Empty if there is only one shard.
    values: Floats


@subroutine
def _initialize_heaps(sets: WorkingSets, supports: Supports, index: int, workspace: ScanWorkspace) -> None:
    """Write each variable of a panel and its support to its working set, and leave an empty heap."""
    for a in range(len(workspace.excluded)):
        workspace.excluded[a] = 0
    for c in range(PANEL_WIDTH):
        row = index * PANEL_WIDTH + c
        j = supports.panel_indices[index] * PANEL_WIDTH + c
        for slot in range(sets.offsets[row], sets.offsets[row + 1]):
            sets.members[slot] = min(j, supports.size - 1)
            sets.is_support[slot] = False
            sets.scores[slot] = -np.inf
        slot = sets.offsets[row] + 1
        for e in range(supports.row_offsets[row], supports.row_offsets[row + 1]):
            sets.members[slot] = supports.support[e]
            sets.is_support[slot] = True
            workspace.excluded[supports.support[e]] |= 1 << c
            slot += 1
        sets.counts[row] = slot - sets.offsets[row]
        sets.violations[row] = 0
        workspace.excluded[j] |= 1 << c
        workspace.thresholds[c] = -np.inf if j < supports.size else np.inf


@subroutine
def _replace_heap_root(keys: Floats, items: Indices, start: int, stop: int, key: float, item: int) -> None:
    """Replace the smallest element of the min-heap in the slots `start:stop` by `key` and `item`."""
    parent = uint(start)
    child = uint(start + 1)
    while child < uint(stop):
        if child + uint(1) < uint(stop) and keys[child + uint(1)] < keys[child]:
            child += uint(1)
        if keys[child] >= key:
            break
        keys[parent] = keys[child]
        items[parent] = items[child]
        parent = child
        child = uint(2) * parent - uint(start) + uint(1)
    keys[parent] = key
    items[parent] = item


@subroutine
def _push_candidates(  # type: ignore[no-untyped-def]
    sets: WorkingSets, supports: Supports, index: int, workspace: ScanWorkspace, a: int, scores, eligible: int
) -> None:
    """Push variable a onto the heaps of the columns in the bit mask `eligible`, with the vector of `scores`.

    A score is the signed distance from the dual box, which is positive for a violated constraint.
    """
    reverse_edges = signed(supports.reverse_edges[uint(index), uint(a)])
    mask = eligible & mask_greater(scores, load_vector(workspace.thresholds, 0, PANEL_WIDTH))
    mask = (mask | reverse_edges) & ~signed(workspace.excluded[uint(a)])
    if mask:
        store_vector(workspace.scores, 0, scores)
    while mask:
        c = count_trailing_zeros(mask)
        mask &= mask - 1
        row = index * PANEL_WIDTH + c
        score = workspace.scores[c]
        sets.violations[row] = max(sets.violations[row], score)
        key = score + supports.reverse_edge_priority * ((reverse_edges >> c) & 1)
        root = sets.offsets[row] + sets.counts[row]
        if key > sets.scores[root]:
            _replace_heap_root(sets.scores, sets.members, root, sets.offsets[row + 1], key, a)
            workspace.thresholds[c] = sets.scores[root]


@subroutine
def _compact_candidates(sets: WorkingSets, index: int) -> None:
    """Move the candidates in each heap of a panel before its empty slots, and count them."""
    for row in range(index * PANEL_WIDTH, (index + 1) * PANEL_WIDTH):
        start = sets.offsets[row]
        for slot in range(start + sets.counts[row], sets.offsets[row + 1]):
            if sets.scores[slot] > -np.inf:
                candidate = sets.members[slot]
                sets.members[slot] = sets.members[start]
                sets.members[start + sets.counts[row]] = candidate
                sets.counts[row] += 1


@kernel
def scan_constraints(
    dual: Floats,
    constraints: ConstraintPanels,
    margin: float,
    sets: WorkingSets,
    supports: Supports,
    workspace: ScanWorkspace,
    queue: Indices,
) -> None:
    """Fill `sets` for the panels `dual`, from the entries within `margin` * Λ of their bounds or beyond."""
    last_weight_row = constraints.weights.shape[1] - 1
    weighting = constraints.weighting
    while True:
        index = claim_item(queue)
        if index < 0:
            return
        _initialize_heaps(sets, supports, index, workspace)
        first_column = supports.panel_indices[index] * PANEL_WIDTH
        for a in range(supports.size):
            stored = load_vector(constraints.covariance, (index, a, 0), PANEL_WIDTH)
            covariance = convert_vector(stored, dual) * constraints.unit
            table = load_vector(constraints.weights, (index, min(a, last_weight_row), 0), PANEL_WIDTH)
            weights = table * constraints.scales[a]
            if weighting.slope:
                weights = weights * compute_multiplier_lanes(
                    weighting, covariance * covariance, a, first_column
                )
            scores = abs_lanes(load_vector(dual, (index, a, 0), PANEL_WIDTH) - covariance) - weights
            eligible = mask_greater(scores + weights * margin, -constraints.error)
            _push_candidates(sets, supports, index, workspace, a, scores, eligible)
        _compact_candidates(sets, index)


@kernel
def record_reverse_edges(
    reverse_edges: Indices, first_panel: int, updates: RowUpdates, queue: Indices
) -> None:
    """Replace the color's columns of a shard's `reverse_edges` by the supports in `updates`."""
    while True:
        k = claim_item(queue)
        if k < 0:
            return
        first_row = get_first_row(updates, k)
        for t in range(len(reverse_edges)):
            for r in range(PANEL_WIDTH):
                reverse_edges[uint(t), uint(first_row + r)] = 0
        for r in range(PANEL_WIDTH):
            row = k * PANEL_WIDTH + r
            for e in range(updates.row_offsets[row], updates.row_offsets[row + 1]):
                t = updates.support[e] // PANEL_WIDTH - first_panel
                if 0 <= t < len(reverse_edges):
                    reverse_edges[t, first_row + r] |= 1 << (updates.support[e] % PANEL_WIDTH)


@subroutine
def _gather_column(
    dual: Floats, first_panel: int, column: int, next_column: int, rows: Indices, target: Floats
) -> None:
    """Set `target[i] = W[rows[i], column]`, and prefetch the same rows of `next_column`."""
    panel = uint(column // PANEL_WIDTH - first_panel)
    lane = uint(column) % uint(PANEL_WIDTH)
    next_panel = next_column // PANEL_WIDTH - first_panel
    next_lane = uint(next_column) % uint(PANEL_WIDTH)
    for i in range(len(rows)):
        prefetch(dual, (next_panel, uint(rows[i]), next_lane), 1)
        target[i] = dual[panel, uint(rows[i]), lane]


@kernel
def gather_segments(
    dual: Floats, first_panel: int, members: Indices, positions: Indices, offsets: Indices, values: Floats
) -> None:
    """Write W between the member at `positions[i]` and the following ones from `values[offsets[i]]` on."""
    for i in range(len(positions)):
        position = positions[i]
        rows = members[position + 1 : position + 1 + offsets[i + 1] - offsets[i]]
        next_column = members[positions[min(i + 1, len(positions) - 1)]]
        _gather_column(dual, first_panel, members[position], next_column, rows, values[offsets[i] :])


@subroutine
def order_members(
    sets: WorkingSets, row: int, first_panel: int, panel_count: int, slots: Indices, members: Indices
) -> int:
    """Write a working set's `slots` and `members`, with those in this shard first. Return their number."""
    position = 0
    local_count = 0
    for is_remote_pass in (False, True):
        local_count = position
        for slot in range(sets.offsets[row], sets.offsets[row] + sets.counts[row]):
            is_local = 0 <= sets.members[slot] // PANEL_WIDTH - first_panel < panel_count
            if is_local != is_remote_pass:
                slots[position] = slot
                members[position] = sets.members[slot]
                position += 1
    return local_count


@subroutine
def gather_submatrix(
    dual: Floats,
    first_panel: int,
    remote: RemoteEntries,
    slots: Indices,
    members: Indices,
    local_count: int,
    target: Floats,
) -> None:
    """Write W on `members`, as ordered by `order_members`, to the upper triangle of `target`."""
    size = len(members)
    for i in range(size):
        target[i, i] = 1
        if i < local_count:
            next_column = members[min(i + 1, local_count - 1)]
            _gather_column(dual, first_panel, members[i], next_column, members[i + 1 :], target[i, i + 1 :])
        else:
            offset = remote.offsets[slots[i]]
            for k in range(size - i - 1):
                target[i, uint(i + 1 + k)] = remote.values[uint(offset + k)]
