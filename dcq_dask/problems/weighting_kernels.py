"""Kernels for the multiplier m_ij that the option `weighting` applies to the penalty on each pair:

    m_ij = max(min_weight, slope (1 - S_ij²) min(1, d_ij))

The standard error of a correlation is proportional to 1 - S_ij². d_ij is the Euclidean distance between the
variables, in units of `weighting_distance`.
"""

from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, subroutine, uint
from dcq_dask.linalg.simd import (
    PANEL_WIDTH,
    allocate_padded,
    load_vector,
    make_zero_vector,
    max_lanes,
    min_lanes,
    sqrt_lanes,
)


class Weighting(NamedTuple):
    """The parameters of m_ij."""

    min_weight: float
    slope: float
    coordinates: Floats  # Of shape (n_axes, p). Without axes, d_ij is 1.

    def take(self, variables: Indices) -> "Weighting":
        """Return the weighting of the variables with these indices, in that order."""
        return self._replace(coordinates=np.ascontiguousarray(self.coordinates[:, variables]))

    def to_padded(self, dtype: np.dtype[Any]) -> "Weighting":
        """Return a copy for `compute_multiplier_lanes` on vectors of `dtype`."""
        axis_count, size = self.coordinates.shape
        coordinates = allocate_padded(axis_count, size, dtype)
        coordinates[:, :size] = self.coordinates
        return self._replace(coordinates=coordinates)


def make_uniform_weighting(size: int) -> Weighting:
    """Return the weighting with m_ij = 1 for all pairs of `size` variables."""
    return Weighting(1.0, 0.0, np.empty((0, size)))


@subroutine
def compute_multiplier(weighting: Weighting, squared_correlation: float, i: int, j: int) -> float:
    """Return m_ij."""
    multiplier = weighting.slope * (1 - squared_correlation)
    coordinates = weighting.coordinates
    if len(coordinates):
        squared_distance = 0.0
        for axis in range(len(coordinates)):
            squared_distance += (coordinates[axis, uint(i)] - coordinates[axis, uint(j)]) ** 2
        multiplier *= min(np.sqrt(squared_distance), 1.0)
    return max(multiplier, weighting.min_weight)


@subroutine
def compute_multiplier_lanes(weighting: Weighting, squared_correlations, i: int, first_column: int):  # type: ignore[no-untyped-def]
    """Return the vector of m_ij for the `PANEL_WIDTH` variables j from `first_column` on."""
    multipliers = (squared_correlations - 1) * -weighting.slope
    coordinates = weighting.coordinates
    if len(coordinates):
        squared_distances = make_zero_vector(coordinates, PANEL_WIDTH)
        for axis in range(len(coordinates)):
            offsets = load_vector(coordinates, (axis, first_column), PANEL_WIDTH) - coordinates[axis, uint(i)]
            squared_distances = squared_distances + offsets * offsets
        multipliers = multipliers * min_lanes(sqrt_lanes(squared_distances), 1.0)
    return max_lanes(multipliers, weighting.min_weight)


@kernel
def convert_tile_to_multipliers(
    weighting: Weighting, first_row: int, first_column: int, tile: Floats
) -> None:
    """Replace each S_ij² in `tile` by m_ij."""
    for r in range(len(tile)):
        for c in range(tile.shape[1]):
            tile[r, c] = compute_multiplier(weighting, tile[r, c], first_row + r, first_column + c)


@kernel
def convert_entries_to_multipliers(
    weighting: Weighting, rows: Indices, columns: Indices, entries: Floats
) -> None:
    """Replace each S_ij² in `entries` by m_ij, for i in `rows` and j in `columns`."""
    for k in range(len(entries)):
        entries[k] = compute_multiplier(weighting, entries[k], rows[k], columns[k])
