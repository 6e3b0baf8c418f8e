"""An implicit representation of the dual iterate W, for problems too large to store it as an array.

A vertex separator Γ splits the variables into interiors with no edge of Θ between them. A domain is an
interior I together with its halo H, the variables of Γ that are adjacent to I. W is stored on each domain and
on Γ x Γ. The other entries are those of the maximum-determinant completion, in which I is conditionally
independent of all other variables given H:

    W[I, x] = M W[H, x] for x outside I,  where M = W[I, H] W[H, H]⁻¹

M is the domain's extension operator. A region is either a domain, identified by its index, or `SEPARATOR`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.linalg.matrix_kernels import gather_tile, scatter_symmetric
from dcq_dask.problems.base import Problem

SEPARATOR = -1
TILE_ROWS = 256
# The rows, columns and values of a block of a symmetric matrix. It also defines the transposed block.
Tile: TypeAlias = tuple[Indices, Indices, Floats]


class Partition(NamedTuple):
    """A split of the variables into interiors and a separator."""

    domain_labels: Indices  # For each variable, the index of its interior, or `SEPARATOR`.
    local_indices: Indices  # For each variable, its index within that interior or within the separator.
    interiors: list[Indices]
    halos: list[Indices]
    separator: Indices

    def get_variables(self, region: int) -> Indices:
        """Return the variables of the separator, or of a domain with its interior first."""
        if region == SEPARATOR:
            return self.separator
        return np.concatenate([self.interiors[region], self.halos[region]])


class DomainSummary(NamedTuple):
    """The parts of a solved domain's W that the next round needs."""

    extension: Floats  # M, of shape (|I|, |H|).
    overlap_blocks: dict[int, Floats]  # By region of the next round, W on its intersection with I.


def gather_submatrix(matrix: Floats, rows: Indices, columns: Indices) -> Floats:
    """Return a copy of `matrix[np.ix_(rows, columns)]`."""
    submatrix = np.empty((len(rows), len(columns)), matrix.dtype)
    gather_tile(matrix, rows, columns, submatrix)
    return submatrix


def scatter_tiles(tiles: Iterator[Tile], matrix: Floats) -> None:
    """Write each tile and its transpose into `matrix`."""
    for rows, columns, values in tiles:
        check_cancelled()
        scatter_symmetric(np.ascontiguousarray(values, matrix.dtype), rows, columns, matrix)


@dataclass(frozen=True)
class InitialDual:
    """The starting point W = (1 - t) S + t I, with t the minimum penalty. It is feasible, as |S_ij| <= 1."""

    problem: Problem

    def iter_tiles(
        self, partition: Partition, region: int, shard: int = 0, n_shards: int = 1
    ) -> Iterator[Tile]:
        """Yield one of `n_shards` subsets of the tiles of W on `region`, indexed within that region."""
        subproblem = self.problem.take(partition.get_variables(region))
        indices = np.arange(subproblem.size)
        blend_fraction = max(1 - subproblem.min_penalty, 0)
        for rows in make_slices(subproblem.size, TILE_ROWS)[shard::n_shards]:
            check_cancelled()
            tile = subproblem.covariance.compute_tile(rows, slice(0, rows.stop)) * blend_fraction
            np.fill_diagonal(tile[:, rows], 1)
            yield indices[rows], indices[: rows.stop], tile


class _Group(NamedTuple):
    """The variables of a region that lay in one interior, or in the separator, in the previous round."""

    label: int  # That interior's index, or `SEPARATOR`.
    indices: Indices  # Their indices within the region.
    extension: Floats | None  # Their rows of M. None for the separator, where M is the identity.
    separator_indices: Indices  # The indices in Γ that the columns of M correspond to.


@dataclass(frozen=True)
class MaxDeterminantCompletion:
    """The W that a round leaves, from which the next round reads its regions."""

    partition: Partition
    summaries: tuple[DomainSummary, ...]
    separator_dual: Floats  # W on Γ x Γ.

    def _make_group(self, label: int, indices: Indices, variables: Indices) -> _Group:
        local_indices = self.partition.local_indices[variables[indices]]
        if label == SEPARATOR:
            return _Group(label, indices, None, local_indices)
        halo_indices = self.partition.local_indices[self.partition.halos[label]]
        return _Group(label, indices, self.summaries[label].extension[local_indices], halo_indices)

    def iter_tiles(
        self, partition: Partition, region: int, shard: int = 0, n_shards: int = 1
    ) -> Iterator[Tile]:
        """Yield one of `n_shards` subsets of the tiles of W on `region`, indexed within that region.

        `partition` is the next round's. Between two of this round's interiors a and b, the tile is
        M_a W[H_a, H_b] M_bᵀ.
        """
        variables = partition.get_variables(region)
        labels = self.partition.domain_labels[variables]
        groups = [
            self._make_group(label, np.flatnonzero(labels == label), variables)
            for label in np.unique(labels).tolist()
        ]
        for index in range(shard, len(groups), n_shards):
            group = groups[index]
            if group.extension is None:  # The separator's group is the first, so it has only this tile.
                block = gather_submatrix(
                    self.separator_dual, group.separator_indices, group.separator_indices
                )
                yield group.indices, group.indices, block
                continue
            yield group.indices, group.indices, self.summaries[group.label].overlap_blocks[region]
            for other in groups[:index]:
                check_cancelled()
                block = gather_submatrix(
                    self.separator_dual, group.separator_indices, other.separator_indices
                )
                if other.extension is None:
                    yield group.indices, other.indices, group.extension @ block
                else:
                    factors = [group.extension, block, other.extension.T]
                    yield group.indices, other.indices, np.linalg.multi_dot(factors)
