"""The proximal operator and the dual constraint of the joint penalty ψ on one pair of variables.

The pair has one entry x_k in each group k:

    ψ(x) = alpha Σ |x_k| + beta |x|₂                  group penalty
    ψ(x) = alpha Σ |x_k| + beta Σ |x_k+1 - x_k|       fused penalty

Let g_k be the product of the pair's standard deviations, divided by its multiplier from `weighting`. Let w_k
be the weight of group k. Then x_k = Θ_k / g_k, and the dual constraint is that the vector
U_k = w_k g_k (W_k - S_k) lies in the dual ball of ψ.

The proximal operator minimizes Σ (a_k x_k² / 2 - h_k x_k) + ψ(x), where a is `curvatures` and h is `linear`.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.linalg.jit import kernel, subroutine
from dcq_dask.linalg.simd import STRIP, abs_lanes, load_vector, make_zero_vector, max_lanes, store_vector

# This curvature forces an entry to zero. It is used in a group that lacks one of the pair's variables.
FIXED_ZERO_CURVATURE = 1e200


class Coupling(NamedTuple):
    """The parameters of the penalty ψ, and the weights w of the groups."""

    alpha: float
    beta: float
    is_fused: bool
    weights: Floats


@subroutine
def _apply_group_prox(coupling: Coupling, linear: Floats, curvatures: Floats, x: Floats, tol: float) -> None:
    """Set x_k = soft(h_k, alpha) r / (a_k r + beta), the minimizer for the group penalty.

    Newton's method finds r = |x|₂ to the relative tolerance `tol`, starting from the norm of the current x.
    """
    linear_squares = 0.0
    x_squares = 0.0
    for k in range(len(x)):
        linear[k] = np.copysign(max(abs(linear[k]) - coupling.alpha, 0.0), linear[k])
        linear_squares += linear[k] ** 2
        x_squares += x[k] ** 2
    if linear_squares <= coupling.beta**2:
        for k in range(len(x)):
            x[k] = 0
        return
    norm = np.sqrt(x_squares) if coupling.beta else 1.0  # If beta is 0, r cancels.
    for _ in range(50 if coupling.beta else 0):
        squares = 0.0
        slope = 0.0
        for k in range(len(x)):
            inverse = 1 / (curvatures[k] * norm + coupling.beta)
            term = (linear[k] * inverse) ** 2
            squares += term
            slope += term * curvatures[k] * inverse
        step = squares * (np.sqrt(squares) - 1) / slope
        norm = max(norm + step, 0.0)
        if abs(step) <= tol * norm:
            break
    for k in range(len(x)):
        x[k] = linear[k] * norm / (curvatures[k] * norm + coupling.beta)


@subroutine
def _apply_fused_prox(coupling: Coupling, linear: Floats, curvatures: Floats, x: Floats, sign: float) -> None:
    """Set those entries of the fused penalty's minimizer that have this `sign`, by the taut-string method.

    For entries of one sign, alpha only shifts h. A segment of equal entries is extended while some value in
    [lower, upper] keeps all partial sums of h - a x within ±beta. Once that interval is empty, the segment
    ends at the index that set the violated bound, and its partial sum ±beta carries over to the next one.
    """
    start = 0
    carry = 0.0
    while start < len(x):
        lower = -np.inf
        upper = np.inf
        lower_index = start
        upper_index = start
        linear_sum = carry
        curvature_sum = 0.0
        jumps_up = False
        for k in range(start, len(x)):
            linear_sum += sign * linear[k] - coupling.alpha
            curvature_sum += curvatures[k]
            bound = coupling.beta if k + 1 < len(x) else 0.0
            min_value = (linear_sum - bound) / curvature_sum
            max_value = (linear_sum + bound) / curvature_sum
            jumps_up = min_value > upper
            if jumps_up or max_value < lower:
                break
            if min_value >= lower:
                lower = min_value
                lower_index = k
            if max_value <= upper:
                upper = max_value
                upper_index = k
        value = upper if jumps_up else lower
        last = upper_index if jumps_up else lower_index
        if value > FIXED_ZERO_CURVATURE**-0.75:  # Anything smaller is not positive, or is forced to zero.
            for k in range(start, last + 1):
                x[k] = sign * value
        start = last + 1
        carry = -coupling.beta if jumps_up else coupling.beta


@subroutine
def apply_prox(coupling: Coupling, linear: Floats, curvatures: Floats, x: Floats, tol: float) -> None:
    """Set x to the minimizer of Σ (a_k x_k² / 2 - h_k x_k) + ψ(x). `linear`, or h, may be overwritten."""
    if not coupling.is_fused:
        _apply_group_prox(coupling, linear, curvatures, x, tol)
        return
    max_linear = 0.0
    min_linear = 0.0
    for k in range(len(x)):
        max_linear = max(max_linear, linear[k])
        min_linear = min(min_linear, linear[k])
        x[k] = 0
    if max_linear > coupling.alpha:
        _apply_fused_prox(coupling, linear, curvatures, x, 1.0)
    if min_linear < -coupling.alpha:
        _apply_fused_prox(coupling, linear, curvatures, x, -1.0)


@kernel
def apply_prox_to_rows(coupling: Coupling, linear: Floats, curvatures: Floats, x: Floats) -> None:
    """Call `apply_prox` on each row of arrays of shape (n_pairs, n_groups), to full accuracy."""
    for row in range(len(x)):
        apply_prox(coupling, linear[row], curvatures[row], x[row], 1e-9)


@subroutine
def compute_dual_violation(  # type: ignore[no-untyped-def]
    coupling: Coupling,
    row_scales: Floats,
    column_scales: Floats,
    differences: Floats,
    r: int,
    c: int,
    threshold: float,
):
    """Return a vector that is positive for those of STRIP pairs whose U is outside the dual ball.

    The pairs are `differences[:, r, c : c + STRIP]`, which holds W_k - S_k for each group k. Each difference
    is allowed an error of `threshold`. `row_scales[k]` is w_k times the standard deviation of the row's
    variable, and `column_scales[k]` holds the standard deviations of the columns' variables.
    """
    zero = make_zero_vector(differences, STRIP)
    group_count = len(differences)
    violation = zero
    positive_sum = zero
    negative_sum = zero
    for k in range(group_count):
        difference = load_vector(differences, (k, r, c), STRIP)
        scale = load_vector(column_scales, (k, c), STRIP) * row_scales[k]
        if coupling.is_fused:
            # Over any range of groups, |Σ U_k| may be at most alpha per group, plus beta for each end of the
            # range that has a neighbor. The two sums track the worst range that ends at k, for each sign.
            positive_sum = positive_sum + (difference - threshold) * scale - coupling.alpha
            negative_sum = negative_sum - (difference + threshold) * scale - coupling.alpha
            end_allowance = coupling.beta if k + 1 < group_count else 0.0
            violation = max_lanes(violation, max_lanes(positive_sum, negative_sum) - end_allowance)
            positive_sum = max_lanes(positive_sum, -coupling.beta)
            negative_sum = max_lanes(negative_sum, -coupling.beta)
        else:
            # The dual ball is |soft(U, alpha)|₂ <= beta.
            excess = max_lanes((abs_lanes(difference) - threshold) * scale - coupling.alpha, zero)
            violation = violation + excess * excess
    return violation if coupling.is_fused else violation - coupling.beta**2


@kernel
def compute_violation_tile(
    coupling: Coupling,
    row_scales: Floats,
    column_scales: Floats,
    differences: Floats,
    threshold: float,
    tile: Floats,
) -> None:
    """Fill `tile` with `compute_dual_violation`. `row_scales` has the shape (n_rows, n_groups)."""
    for r in range(len(tile)):
        for c in range(0, tile.shape[1], STRIP):
            strip = compute_dual_violation(
                coupling, row_scales[r], column_scales, differences, r, c, threshold
            )
            store_vector(tile, (r, c), strip)
