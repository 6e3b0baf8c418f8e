"""Representations of the penalty weights Λ that compute their tiles on demand.

Their diagonal entries are meaningless, because a `Problem` adds any penalty on the diagonal to the variances.
An infinite weight forbids an edge.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.variables import convert_chord_to_angle, count_overlaps
from dcq_dask.linalg.matrix_kernels import mask_distant_pairs
from dcq_dask.linalg.sparse import extract_submatrix, get_row_indices
from dcq_dask.problems.covariance import ScaledMatrix


class WeightTile(NamedTuple):
    """A tile of Λ, as Λ_ij = scales[i] * table[i, j]. A table with one row is broadcast to all rows."""

    scales: Floats
    table: Floats

    def to_dense(self) -> Floats:
        """Return the tile as a new array."""
        return self.scales[:, None] * self.table


class Penalty(Protocol):
    """A symmetric matrix Λ of non-negative weights that need not be stored as an array."""

    @property
    def is_rank_one(self) -> bool:
        """Whether each tile's table has one row, so that a solver needs no p x p array for Λ."""

    @property
    def nbytes(self) -> int:
        """The memory of the arrays that are larger than O(p)."""

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        """Return Λ[rows, columns]."""

    def take(self, variables: Indices) -> "Penalty":
        """Return the penalty on the variables with these indices, in that order."""

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        """Return Λ[rows[k], columns[k]] for each k."""


@dataclass(frozen=True)
class UniformPenalty:
    """A scalar alpha on rescaled variables: Λ_ij = alpha * factors[i] * factors[j]."""

    alpha: float
    factors: Floats
    is_rank_one = True
    nbytes = 0

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        return WeightTile(self.alpha * self.factors[rows], np.array([self.factors[columns]]))

    def take(self, variables: Indices) -> "UniformPenalty":
        return UniformPenalty(self.alpha, self.factors[variables])

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        return self.alpha * self.factors[rows] * self.factors[columns]


@dataclass(frozen=True)
class MatrixPenalty(Sized):
    """Weights from a dense p x p matrix."""

    weights: ScaledMatrix
    is_rank_one = False

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        table = self.weights.compute_tile(rows, columns)
        return WeightTile(np.ones(len(table)), table)

    def take(self, variables: Indices) -> "MatrixPenalty":
        return MatrixPenalty(self.weights.take(variables))

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        return self.weights.compute_entries(rows, columns)


@dataclass(frozen=True)
class StructuredPenalty(Sized):
    """The penalty `base` times a multiplier for each pair.

    The multiplier is the entry of `pair_multipliers` if one is stored. Otherwise it is infinite if
    `forbids_unlisted`, and else 1 + `angle_slope` * (the angle between the pair's points).
    """

    base: Penalty
    pair_multipliers: sparse.csr_array  # An explicitly stored zero is a multiplier of 0.
    points: Floats  # On the unit sphere, of shape (p, 3).
    angle_slope: float  # Per radian.
    forbids_unlisted: bool
    is_rank_one = False

    @property
    def nbytes(self) -> int:
        return self.base.nbytes

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        table = self.base.compute_tile(rows, columns).to_dense()
        multipliers = self.pair_multipliers[rows, columns].tocoo()
        explicit_weights = _apply_multipliers(table[multipliers.coords], multipliers.data)
        if self.forbids_unlisted:
            table[:] = np.inf
        elif self.angle_slope:
            from scipy.spatial.distance import cdist

            table *= 1 + self.angle_slope * convert_chord_to_angle(
                cdist(self.points[rows], self.points[columns])
            )
        table[multipliers.coords] = explicit_weights
        return WeightTile(np.ones(len(table)), table)

    def take(self, variables: Indices) -> "StructuredPenalty":
        return replace(
            self,
            base=self.base.take(variables),
            pair_multipliers=extract_submatrix(self.pair_multipliers, variables),
            points=self.points[variables],
        )

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        chords = np.linalg.norm(self.points[rows] - self.points[columns], axis=1)
        multipliers = 1 + self.angle_slope * convert_chord_to_angle(chords)
        if self.forbids_unlisted:
            multipliers[:] = np.inf
        # Search the stored pairs by flat index. The sentinel size² keeps every search result in bounds.
        size = np.int64(len(self.points))
        stored = self.pair_multipliers
        stored_keys = np.append(get_row_indices(stored) * size + stored.indices, size**2)
        requested_keys = rows * size + columns
        slots = np.searchsorted(stored_keys, requested_keys)
        is_stored = stored_keys[slots] == requested_keys
        multipliers[is_stored] = stored.data[slots[is_stored]]
        return _apply_multipliers(self.base.compute_entries(rows, columns), multipliers)


@dataclass(frozen=True)
class OverlapPenalty(Sized):
    """A penalty for pairwise correlations of samples with missing values.

    The standard error of a correlation over m common samples is proportional to 1 / sqrt(m), so its weight is
    multiplied by sqrt(`n_samples` / m). A pair with m < `min_overlap` is forbidden.
    """

    base: Penalty
    observed: Indices  # One row of packed bits per variable, with one bit per sample.
    n_samples: int
    min_overlap: int
    is_rank_one = False

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + self.observed.nbytes

    def _scale_by_overlap(self, weights: Floats, overlaps: Floats) -> Floats:
        return np.where(
            overlaps < self.min_overlap, np.inf, weights * np.sqrt(self.n_samples / overlaps.clip(1))
        )

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        row_masks = np.unpackbits(self.observed[rows], axis=1).astype(np.float32)
        column_masks = np.unpackbits(self.observed[columns], axis=1).astype(np.float32)
        weights = self.base.compute_tile(rows, columns).to_dense()
        overlaps = (row_masks @ column_masks.T).astype(float)
        table = self._scale_by_overlap(weights, overlaps)
        return WeightTile(np.ones(len(table)), table)

    def take(self, variables: Indices) -> "OverlapPenalty":
        return replace(self, base=self.base.take(variables), observed=self.observed[variables])

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        weights = self.base.compute_entries(rows, columns)
        return self._scale_by_overlap(weights, count_overlaps(self.observed, rows, columns))


@dataclass(frozen=True)
class MaxDistancePenalty(Sized):
    """The penalty `base`, with all pairs forbidden whose `points` are more than `radius` apart."""

    base: Penalty
    points: Floats
    radius: float  # A Euclidean distance. See `Positions.to_euclidean_radius`.
    is_rank_one = False

    @property
    def nbytes(self) -> int:
        return self.base.nbytes

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        table = self.base.compute_tile(rows, columns).to_dense()
        mask_distant_pairs(self.points[rows], self.points[columns], self.radius, table)
        return WeightTile(np.ones(len(table)), table)

    def take(self, variables: Indices) -> "MaxDistancePenalty":
        return MaxDistancePenalty(self.base.take(variables), self.points[variables], self.radius)

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        is_allowed = np.linalg.norm(self.points[rows] - self.points[columns], axis=1) <= self.radius
        return np.where(is_allowed, self.base.compute_entries(rows, columns), np.inf)


def _apply_multipliers(weights: Floats, multipliers: Floats) -> Floats:
    """Return `weights * multipliers`, except that a multiplier of 0 or infinity overrides its weight."""
    is_regular = (multipliers > 0) & (multipliers < np.inf)
    return np.multiply(weights, multipliers, out=multipliers.copy(), where=is_regular)
