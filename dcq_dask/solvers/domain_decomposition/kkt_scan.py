"""Checking the constraints |W_ij - S_ij| <= Λ_ij on the pairs where W is implicit.

These far pairs join two interiors, or an interior and the part of Γ outside its halo. They are nearly all of
the p² pairs, but W is tiny between distant variables. So an upper bound on |W| is first compared with a
coarse map of the slack Λ - |S|, and W and S are computed only where the bound exceeds the slack.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.problems.base import Problem
from dcq_dask.solvers.domain_decomposition.completion import Partition

CELL_SIZE = 64  # Consecutive variables per cell of the slack map. The plan's order makes them neighbors.
ACTIVE_TOLERANCE = 2e-3  # Pairs within this fraction of their Λ_ij are reported with the violations.
MAX_PAIRS_PER_VARIABLE = 3


class Violations(NamedTuple):
    """Pairs whose constraint is violated or nearly active."""

    rows: Indices
    columns: Indices
    excesses: Floats  # |W - S| - Λ, which is negative for a nearly active constraint.


def compute_slack_map(n_shards: int, shard: int, problem: Problem) -> Floats:
    """Return a lower bound on (1 - `ACTIVE_TOLERANCE`) Λ - |S| for each pair of cells.

    The result has shape (n_cells, n_cells). Entries that belong to other shards are infinite.
    """
    n_cells = -(-problem.size // CELL_SIZE)
    slack_map = np.full((n_cells, n_cells), np.inf, np.float32)
    covariance, error = problem.covariance.to_low_precision()
    for rows in make_slices(problem.size, 4 * CELL_SIZE)[shard::n_shards]:
        for columns in make_slices(rows.stop, 16 * CELL_SIZE):
            check_cancelled()
            magnitudes = np.abs(covariance.compute_tile(rows, columns))
            weights = problem.penalty.compute_tile(rows, columns)
            for cell in make_slices(len(magnitudes), CELL_SIZE):
                scales = (1 - ACTIVE_TOLERANCE) * weights.scales[cell]
                if problem.penalty.is_rank_one:
                    column_slacks = scales.min() * weights.table[0] - magnitudes[cell].max(axis=0)
                else:
                    column_slacks = (scales[:, None] * weights.table[cell] - magnitudes[cell]).min(axis=0)
                cell_starts = np.arange(0, len(column_slacks), CELL_SIZE)
                cell_slacks = np.minimum.reduceat(np.minimum(column_slacks, 2), cell_starts)
                map_row = (rows.start + cell.start) // CELL_SIZE
                map_column = columns.start // CELL_SIZE
                slack_map[map_row, map_column : map_column + len(cell_slacks)] = cell_slacks - error - 1e-6
    return np.minimum(slack_map, slack_map.T)


def merge_slack_maps(*slack_maps: Floats) -> Floats:
    return np.minimum.reduce(slack_maps)


def select_worst_violations(batches: list[Violations]) -> Violations:
    """Merge `batches`, keeping the `MAX_PAIRS_PER_VARIABLE` largest excesses of each row and each column."""
    empty = Violations(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))
    rows, columns, excesses = (np.concatenate(arrays) for arrays in zip(empty, *batches, strict=True))
    is_selected = np.zeros(len(rows), bool)
    for variables in (rows, columns):
        order = np.lexsort((-excesses, variables))
        sorted_variables = variables[order]
        ranks = np.arange(len(order)) - np.searchsorted(sorted_variables, sorted_variables)
        is_selected[order[ranks < MAX_PAIRS_PER_VARIABLE]] = True
    return Violations(rows[is_selected], columns[is_selected], excesses[is_selected])


def _check_tile(problem: Problem, rows: Indices, columns: Indices, dual: Floats) -> Violations:
    """Return the worst violations in `dual`, which is W on `rows` x `columns`."""
    subproblem = problem.take(np.concatenate([rows, columns]))
    tile = slice(0, len(rows)), slice(len(rows), subproblem.size)
    deviations = np.abs(subproblem.covariance.compute_tile(*tile) - dual)
    weights = subproblem.penalty.compute_tile(*tile).to_dense()
    i, j = np.nonzero(deviations > (1 - ACTIVE_TOLERANCE) * weights)
    return select_worst_violations([Violations(rows[i], columns[j], deviations[i, j] - weights[i, j])])


def _get_assigned_domains(domain_index: int, n_domains: int) -> list[int]:
    """Return the next half of the domains in cyclic order, so that each pair of domains is scanned once."""
    return [
        (domain_index + step) % n_domains
        for step in range(1, n_domains // 2 + 1)
        if 2 * step < n_domains or 2 * domain_index < n_domains
    ]


def find_far_violations(
    problem: Problem,
    partition: Partition,
    domain_index: int,
    extensions: list[Floats],
    separator_dual: Floats,
    slack_map: Floats,
) -> Violations:
    """Scan the pairs between one interior and the separator, and between it and half of the other interiors.

    `extensions` holds M for every domain. For y in another interior with halo H, the bound on |W| is

        |W[x, y]| <= max_h |W[x, h]| Σ_h |M[y, h]|,  over h in H
    """
    interior = partition.interiors[domain_index]
    separator = partition.separator
    halos = [partition.local_indices[halo] for halo in partition.halos]  # As indices in the separator.
    is_outside_halo = np.ones(len(separator), bool)
    is_outside_halo[halos[domain_index]] = False
    other_domains = _get_assigned_domains(domain_index, len(extensions))
    row_norms = {other: np.abs(extensions[other]).sum(axis=1) for other in other_domains}

    cross_dual = extensions[domain_index] @ separator_dual[halos[domain_index]]  # W[I, Γ]
    cells, starts = np.unique(interior // CELL_SIZE, return_index=True)
    rows_by_cell = np.split(interior, starts[1:])
    duals_by_cell = np.split(cross_dual, starts[1:])
    batches = []
    for cell, rows, cell_dual in zip(cells, rows_by_cell, duals_by_cell, strict=True):
        check_cancelled()
        slacks = slack_map[cell].repeat(CELL_SIZE)
        max_magnitudes = np.abs(cell_dual).max(axis=0)
        is_suspect = is_outside_halo & (max_magnitudes >= slacks[separator])
        columns = [separator[is_suspect]]
        duals = [cell_dual[:, is_suspect]]
        for other in other_domains:
            other_interior = partition.interiors[other]
            bounds = max_magnitudes[halos[other]].max(initial=0) * row_norms[other]
            candidates = np.flatnonzero(bounds >= slacks[other_interior])
            if len(candidates):
                dual = cell_dual.take(halos[other], axis=1) @ extensions[other][candidates].T
                is_suspect = np.abs(dual).max(axis=0) >= slacks[other_interior[candidates]]
                columns.append(other_interior[candidates[is_suspect]])
                duals.append(dual[:, is_suspect])
        batches.append(_check_tile(problem, rows, np.concatenate(columns), np.hstack(duals)))
    return select_worst_violations(batches)
