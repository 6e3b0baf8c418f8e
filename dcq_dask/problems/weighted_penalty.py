"""The penalty of the option `weighting`, which is computed from S wherever it is needed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.problems.covariance import Covariance
from dcq_dask.problems.penalty import (
    MaxDistancePenalty,
    OverlapPenalty,
    Penalty,
    StructuredPenalty,
    UniformPenalty,
    WeightTile,
)
from dcq_dask.problems.weighting_kernels import (
    Weighting,
    convert_entries_to_multipliers,
    convert_tile_to_multipliers,
    make_uniform_weighting,
)


def _compute_mean_square(correlations: Iterable[Floats], shape: tuple[int, ...]) -> Floats:
    """Return the elementwise mean of the squared `correlations`, or zeros of `shape` if there are none."""
    squares = [np.square(array, dtype=float) for array in correlations]
    if len(squares) == 1:
        return squares[0]
    return np.mean(squares, axis=0) if squares else np.zeros(shape)


def compute_multiplier_tile(
    weighting: Weighting, correlations: Iterable[Floats], rows: slice, columns: slice
) -> Floats:
    """Return m[rows, columns], given that tile of S for each group of samples."""
    variables = range(weighting.coordinates.shape[1])
    tile = _compute_mean_square(correlations, (len(variables[rows]), len(variables[columns])))
    convert_tile_to_multipliers(weighting, variables[rows].start, variables[columns].start, tile)
    return tile


def compute_multiplier_entries(
    weighting: Weighting, correlations: Iterable[Floats], rows: Indices, columns: Indices
) -> Floats:
    """Return m[rows[k], columns[k]] for each k, given those entries of S for each group of samples."""
    entries = _compute_mean_square(correlations, (len(rows),))
    convert_entries_to_multipliers(weighting, np.array(rows, np.int32), np.array(columns, np.int32), entries)
    return entries


@dataclass(frozen=True)
class WeightedPenalty(Sized):
    """The penalty `base`, times the multipliers of `weighting`. See `weighting_kernels`.

    S_ij² is the mean over `covariances`, which has the problem's S, or that of each group in a joint fit.
    """

    base: UniformPenalty
    weighting: Weighting
    covariances: tuple[Covariance, ...]
    is_rank_one = False

    @property
    def nbytes(self) -> int:
        return sum(covariance.copy_bytes for covariance in self.covariances)

    def compute_tile(self, rows: slice, columns: slice) -> WeightTile:
        correlations = (covariance.compute_tile(rows, columns) for covariance in self.covariances)
        scales, column_factors = self.base.compute_tile(rows, columns)
        table = compute_multiplier_tile(self.weighting, correlations, rows, columns)
        table *= column_factors
        return WeightTile(scales, table)

    def take(self, variables: Indices) -> "WeightedPenalty":
        covariances = tuple(covariance.take(variables) for covariance in self.covariances)
        return WeightedPenalty(self.base.take(variables), self.weighting.take(variables), covariances)

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        correlations = (covariance.compute_entries(rows, columns) for covariance in self.covariances)
        multipliers = compute_multiplier_entries(self.weighting, correlations, rows, columns)
        return self.base.compute_entries(rows, columns) * multipliers


def is_computed_in_scan(penalty: Penalty) -> bool:
    """Return whether a multicolor sweep computes Λ from O(p) values and S, and so needs no array for it."""
    return penalty.is_rank_one or isinstance(penalty, WeightedPenalty)


def split_weighting(penalty: Penalty, size: int) -> tuple[Penalty, Weighting]:
    """Return two factors whose product is `penalty`, which applies to `size` variables."""
    if isinstance(penalty, WeightedPenalty):
        return penalty.base, penalty.weighting
    return penalty, make_uniform_weighting(size)


def remove_correlation_weighting(penalty: Penalty) -> Penalty:
    """Return `penalty` without the factor slope (1 - S_ij²), in any `WeightedPenalty` that it is based on.

    That factor is 1 where |S_ij| equals alpha. So the result is the threshold at which a pair gets an edge.
    """
    if isinstance(penalty, WeightedPenalty):
        return WeightedPenalty(penalty.base, penalty.weighting._replace(slope=1.0), ())
    if isinstance(penalty, StructuredPenalty | OverlapPenalty | MaxDistancePenalty):
        return replace(penalty, base=remove_correlation_weighting(penalty.base))
    return penalty
