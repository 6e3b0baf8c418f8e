"""Coordinate descent on the Newton model of one patch.

W is the inverse of the patch's Schur complement, and D is the Newton direction for Θ. Changing the entry of
the pair (a, b) by δ changes D by -s δ v vᵀ, where v = e_a - s e_b and s = sign(W_ab). The `subproblem` module
gives the reason for these coordinates.
"""

import math
from typing import NamedTuple

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, uint


class NewtonModel(NamedTuple):
    """The quadratic model on the free pairs, with one element per pair. Equal `rows` are consecutive."""

    rows: Indices
    columns: Indices
    signs: Floats  # s = sign(W_ab)
    gradients: Floats  # Half the derivative of the smooth part of f along the pair's coordinate, at D = 0.
    curvatures: Floats  # Half the second derivative, (vᵀWv)² / 2.
    weights: Floats  # Λ_ab


@kernel
def run_coordinate_descent(
    model: NewtonModel, dual: Floats, values: Floats, product: Floats, diagonal: Floats, column: Floats
) -> None:
    """Run one pass of soft-thresholded coordinate descent on `values`, the free entries of Θ + D.

    `dual` is W. The pass maintains `product` = -DW and `diagonal` = diag(-WDW), from which the model's
    gradient along the coordinate of (a, b) is

        gradients[e] + s (diagonal[a] + diagonal[b]) / 2 - (W @ product)[b, a]

    `column` is a buffer that caches `product[:, a]` contiguously.
    """
    size = len(dual)
    cached_row = -1
    scalar_type = dual.dtype.type
    for e in range(len(values)):
        a = uint(model.rows[e])
        b = uint(model.columns[e])
        sign = scalar_type(model.signs[e])
        if model.rows[e] != cached_row:
            cached_row = model.rows[e]
            for k in range(size):
                column[k] = product[k, a]
        off_diagonal = scalar_type(0)
        for k in range(size):
            off_diagonal += dual[b, k] * column[k]
        gradient = model.gradients[e] + sign * (diagonal[a] + diagonal[b]) / 2 - off_diagonal
        unpenalized = values[e] - gradient / model.curvatures[e]
        magnitude = max(abs(unpenalized) - model.weights[e] / model.curvatures[e], 0.0)
        value = math.copysign(magnitude, unpenalized)
        change = sign * scalar_type(value - values[e])
        values[e] = value
        if change != 0:
            for k in range(size):
                response = dual[a, k] - sign * dual[b, k]  # (Wv)[k]
                product[a, k] += change * response
                product[b, k] -= sign * change * response
                diagonal[k] += change * response * response
            column[a] = product[a, a]
            column[b] = product[b, a]


@kernel
def apply_diagonal_change(changes: Floats, dual: Floats, product: Floats) -> None:
    """Update `product` = -DW for the change D += diag(`changes`), where `dual` is W."""
    for r in range(len(dual)):
        for k in range(len(dual)):
            product[r, k] -= changes[r] * dual[r, k]
