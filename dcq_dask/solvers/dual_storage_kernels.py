"""The dense arrays for W, S and Λ, and the kernels that initialize W."""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.linalg.jit import kernel, subroutine, uint
from dcq_dask.linalg.simd import (
    STRIP,
    abs_lanes,
    load_vector,
    mask_greater,
    store_vector,
)


class DualStorage(NamedTuple):
    """The dual iterate W and its constraints |W_ja - S_ja| <= Λ_ja, on `size` variables.

    The rows of the matrices are padded to whole strips, as by `allocate_padded`.
    """

    dual: Floats  # W
    covariance: Floats  # S
    weights: Floats  # Λ_ja = scales[j] * weights[j, a], or scales[j] * weights[0, a] if it has one row.
    scales: Floats
    size: int


@subroutine
def get_weight(storage: DualStorage, j: int, a: int) -> float:
    """Return Λ_ja in float64."""
    weight_row = min(j, len(storage.weights) - 1)
    return float(np.float64(storage.scales[uint(j)]) * storage.weights[uint(weight_row), uint(a)])


@subroutine
def load_weight_strip(storage: DualStorage, j: int, column: int):  # type: ignore[no-untyped-def]
    """Return the strip of row j of Λ that starts at `column`."""
    weight_row = min(j, len(storage.weights) - 1)
    return load_vector(storage.weights, (weight_row, column), STRIP) * storage.scales[uint(j)]


@subroutine
def _load_shift_strip(storage: DualStorage, factors: Floats, j: int, column: int):  # type: ignore[no-untyped-def]
    """Return a strip of row j of B - S, where B_ja = factors[j] W_ja factors[a]."""
    dual = load_vector(storage.dual, (j, column), STRIP)
    scaled_dual = dual * (load_vector(factors, column, STRIP) * factors[j])
    return scaled_dual - load_vector(storage.covariance, (j, column), STRIP)


@kernel
def compute_feasible_fraction(storage: DualStorage, factors: Floats, start: int, stop: int) -> float:
    """Return the largest t <= 1 for which rows `start:stop` of S + t (B - S) are in the dual box.

    B_ja = factors[j] W_ja factors[a]. Only entries left of the diagonal count.
    """
    fraction = 1.0
    for j in range(start, stop):
        for column in range(0, j, STRIP):
            distances = abs_lanes(_load_shift_strip(storage, factors, j, column))
            if mask_greater(distances * fraction - load_weight_strip(storage, j, column), 0):
                for a in range(column, min(column + STRIP, j)):
                    distance = abs(storage.dual[j, a] * (factors[a] * factors[j]) - storage.covariance[j, a])
                    if fraction * distance > get_weight(storage, j, a):
                        fraction = get_weight(storage, j, a) / distance
    return fraction


@kernel
def blend_with_covariance(
    storage: DualStorage, factors: Floats, start: int, stop: int, fraction: float
) -> None:
    """Replace rows `start:stop` of W by S + fraction (B - S), where B_ja = factors[j] W_ja factors[a]."""
    for j in range(start, stop):
        for column in range(0, storage.size, STRIP):
            covariance = load_vector(storage.covariance, (j, column), STRIP)
            blended = covariance + _load_shift_strip(storage, factors, j, column) * fraction
            store_vector(storage.dual, (j, column), blended)
        storage.dual[j, j] = 1
