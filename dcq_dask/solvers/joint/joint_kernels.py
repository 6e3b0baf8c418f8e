"""The row updates of a sweep for the joint problem.

Let k index the groups, with weights w_k. Let θ_k be variable j's off-diagonal column of Θ_k, τ_k its diagonal
entry, and ψ the penalty on the standardized entries x_a of one pair (see `problems.joint.coupling_kernels`).
A row update minimizes the convex function

    Σ_k w_k [θ_kᵀW_kθ_k / (2 τ_k) + s_kᵀθ_k + (τ_k - log τ_k) / 2] + Σ_a ψ(x_a)

and then moves row j of each W_k toward -W_kθ_k / τ_k, as a sweep for a single group does.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, signed, subroutine, uint
from dcq_dask.linalg.simd import (
    PANEL_WIDTH,
    STRIP,
    TILE,
    count_trailing_zeros,
    load_vector,
    make_zero_vector,
    mask_greater,
    store_vector,
)
from dcq_dask.problems.joint.coupling_kernels import (
    FIXED_ZERO_CURVATURE,
    Coupling,
    apply_prox,
    compute_dual_violation,
)
from dcq_dask.problems.weighting_kernels import Weighting, compute_multiplier, compute_multiplier_lanes
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions, compute_safe_step, relax_row
from dcq_dask.solvers.lasso_kernels import MAX_CANDIDATES, MAX_ROW_STREAMS, insert_candidate, refresh_row

MAX_PASSES = 300  # Of coordinate descent on one working set. The next sweep reduces any remaining error.


class JointStorage(NamedTuple):
    """The dense arrays of a joint problem on `size` variables. The first axis of each array is the group."""

    coupling: Coupling
    duals: Floats  # W_k
    covariances: Floats  # S_k
    standard_deviations: Floats
    padded_deviations: Floats  # `standard_deviations`, padded to whole strips and in the dtype of W.
    weighting: Weighting
    padded_weighting: Weighting
    size: int


class RowSteps(NamedTuple):
    """What a multicolor sweep needs to update the solved rows later. Both have one column per group."""

    sizes: Floats  # By row.
    fitted: Floats  # By support entry, the new value of W_k.


class JointWorkspace(NamedTuple):
    """The working arrays for updating the row of one variable j.

    The working set is `members[:member_count]`, and functions pass `member_count` separately.
    """

    members: Indices
    order: Indices  # The order in which a pass visits the members.
    is_member: Indices  # Indexed by variable.

    # Indexed by member and group:
    x: Floats
    scales: Floats  # g, so that θ = x * scales.
    covariances: Floats  # s
    is_gathered: Indices  # Whether `gram` holds the member's row.

    # Indexed by group first:
    gram: Floats  # W on the working set, flattened, with each row padded to a multiple of `TILE`.
    products: Floats  # Wθ on the working set.
    diagonal: Floats  # τ
    row_scales: Floats  # w times the standard deviation of variable j.
    step_sizes: Floats  # 1 / τ during coordinate descent, and afterward the relaxation factor.
    fitted: Floats  # -Wθ / τ, as one padded row.
    shifts: Floats  # `fitted` minus row j of S.

    pair_scratch: Floats  # Shape (3, n_groups): one pair's linear terms, curvatures and previous x.
    violations: Floats  # One padded row, positive for the pairs outside the dual ball.
    candidates: Indices
    candidate_violations: Floats


@subroutine
def _update_products(
    storage: JointStorage, workspace: JointWorkspace, member_count: int, k: int, i: int, change: float
) -> None:
    """Update W_kθ_k after member i's entry of θ_k has changed by `change`.

    Member i's row of W_k is gathered on first use.
    """
    start = i * -(-member_count // TILE) * TILE
    if not workspace.is_gathered[i, k]:
        workspace.is_gathered[i, k] = 1
        a = uint(workspace.members[i])
        for position in range(uint(member_count)):
            value = storage.duals[uint(k), a, uint(workspace.members[position])]
            workspace.gram[uint(k), uint(start) + position] = value
    for column in range(0, member_count, TILE):
        increment = load_vector(workspace.gram, (k, start + column), TILE) * change
        updated = load_vector(workspace.products, (k, column), TILE) + increment
        store_vector(workspace.products, (k, column), updated)


@subroutine
def _optimize_diagonal(workspace: JointWorkspace, member_count: int) -> float:
    """Set each τ_k to its optimum for θ_k, the positive root of τ² - τ = θᵀWθ. Return the largest change."""
    max_change = 0.0
    for k in range(len(workspace.diagonal)):
        quadratic_form = 0.0
        for i in range(uint(member_count)):
            theta = workspace.x[i, uint(k)] * workspace.scales[i, uint(k)]
            quadratic_form += theta * workspace.products[uint(k), i]
        optimum = (1 + np.sqrt(1 + 4 * max(quadratic_form, 0.0))) / 2
        max_change = max(max_change, abs(optimum - workspace.diagonal[k]))
        workspace.diagonal[k] = optimum
    return max_change


@subroutine
def _run_coordinate_descent(
    storage: JointStorage, workspace: JointWorkspace, member_count: int, j: int, tolerance: float
) -> None:
    """Minimize over the working set, one pair at a time, until no θ or τ changes by more than `tolerance`.

    Each pass visits the members in a random order that is seeded by j, because a fixed order needs about
    member_count² passes when all members are similar.
    """
    group_count = len(workspace.diagonal)
    x = workspace.x
    order = workspace.order
    weights = storage.coupling.weights
    inverse_diagonal = workspace.step_sizes
    linear_terms = workspace.pair_scratch[0]
    curvatures = workspace.pair_scratch[1]
    old_x = workspace.pair_scratch[2]
    for k in range(group_count):
        workspace.products[k, : member_count + TILE] = 0
        for i in range(member_count):
            workspace.is_gathered[i, k] = 0
            if x[i, k]:
                _update_products(storage, workspace, member_count, k, i, x[i, k] * workspace.scales[i, k])
    for i in range(member_count):
        order[i] = i
    random_state = uint(j + 1)
    for _ in range(MAX_PASSES):
        max_change = _optimize_diagonal(workspace, member_count)
        for k in range(group_count):
            inverse_diagonal[k] = 1 / workspace.diagonal[k]
        for position in range(member_count):
            # One step of a Fisher-Yates shuffle, with a linear congruential generator.
            random_state = random_state * uint(6364136223846793005) + uint(1442695040888963407)
            random_offset = ((random_state >> uint(32)) * uint(member_count - position)) >> uint(32)
            swap_position = position + signed(random_offset)
            i = order[swap_position]
            order[swap_position] = order[position]
            order[position] = i
            for k in range(group_count):
                scale = workspace.scales[uint(i), k]
                old_x[k] = x[uint(i), k]
                product = workspace.products[k, uint(i)]
                gradient = product * inverse_diagonal[k] + workspace.covariances[uint(i), k]
                if scale:
                    curvatures[k] = weights[k] * scale * scale * inverse_diagonal[k]
                else:
                    curvatures[k] = FIXED_ZERO_CURVATURE
                linear_terms[k] = curvatures[k] * old_x[k] - weights[k] * scale * gradient
            apply_prox(storage.coupling, linear_terms, curvatures, x[uint(i)], 1e-2)
            for k in range(group_count):
                change = (x[uint(i), k] - old_x[k]) * workspace.scales[uint(i), k]
                if change:
                    max_change = max(max_change, abs(change))
                    _update_products(storage, workspace, member_count, k, i, change)
        if max_change <= tolerance:
            break


@subroutine
def _divide_shifts_by_multipliers(storage: JointStorage, shifts: Floats, j: int, first_column: int) -> None:
    """Divide one strip of each group's W - S by the multipliers of `weighting` in row j."""
    group_count = len(shifts)
    for column in range(first_column, first_column + STRIP, PANEL_WIDTH):
        squares = make_zero_vector(shifts, PANEL_WIDTH)
        for k in range(group_count):
            covariance = load_vector(storage.covariances, (k, j, column), PANEL_WIDTH)
            squares = squares + covariance * covariance
        multipliers = compute_multiplier_lanes(storage.padded_weighting, squares / group_count, j, column)
        for k in range(group_count):
            store_vector(
                shifts, (k, 0, column), load_vector(shifts, (k, 0, column), PANEL_WIDTH) / multipliers
            )


@subroutine
def _compute_fitted(
    storage: JointStorage, workspace: JointWorkspace, member_count: int, j: int, tolerance: float
) -> None:
    """Compute `fitted`, `shifts` and `violations`."""
    columns = range(0, storage.size, STRIP)
    for k in range(len(workspace.diagonal)):
        for column in columns:
            store_vector(workspace.fitted, (k, 0, column), make_zero_vector(workspace.fitted, STRIP))
        multiplier = -1 / workspace.diagonal[k]
        start = 0
        while start < member_count:
            stop = start
            stream_count = 0
            while stop < member_count and stream_count < MAX_ROW_STREAMS:
                stream_count += workspace.x[stop, k] != 0
                stop += 1
            for column in columns:
                fitted = load_vector(workspace.fitted, (k, 0, column), STRIP)
                for i in range(uint(start), uint(stop)):
                    if workspace.x[i, k]:
                        a = uint(workspace.members[i])
                        source = load_vector(storage.duals, (k, a, uint(column)), STRIP)
                        fitted = fitted + source * (workspace.x[i, k] * workspace.scales[i, k] * multiplier)
                store_vector(workspace.fitted, (k, 0, column), fitted)
            start = stop
    for column in columns:
        for k in range(len(workspace.diagonal)):
            fitted = load_vector(workspace.fitted, (k, 0, column), STRIP)
            shift = fitted - load_vector(storage.covariances, (k, j, column), STRIP)
            store_vector(workspace.shifts, (k, 0, column), shift)
        if storage.weighting.slope:
            _divide_shifts_by_multipliers(storage, workspace.shifts, j, column)
        violations = compute_dual_violation(
            storage.coupling,
            workspace.row_scales,
            storage.padded_deviations,
            workspace.shifts,
            signed(0),
            column,
            tolerance,
        )
        store_vector(workspace.violations, (0, column), violations)


@subroutine
def _add_member(storage: JointStorage, workspace: JointWorkspace, position: int, j: int, a: int) -> None:
    """Put variable a at `position` in the working set of row j, with x = 0 in every group."""
    workspace.members[position] = a
    workspace.is_member[a] = 1
    group_count = len(workspace.diagonal)
    mean_square = 0.0
    for k in range(group_count):
        refresh_row(storage.duals[k], a, j)
        workspace.x[position, k] = 0
        workspace.covariances[position, k] = storage.covariances[k, j, a]
        mean_square += workspace.covariances[position, k] ** 2 / group_count
    multiplier = compute_multiplier(storage.weighting, mean_square, j, a)
    deviations = storage.standard_deviations
    for k in range(group_count):
        workspace.scales[position, k] = deviations[k, j] * deviations[k, a] / multiplier


@subroutine
def _find_violators(storage: JointStorage, workspace: JointWorkspace) -> int:
    """Write the worst violators outside the working set to `candidates`. Return their count."""
    violations = workspace.violations
    candidate_count = signed(0)
    threshold = 0.0
    for column in range(0, storage.size, STRIP):
        mask = mask_greater(load_vector(violations, (0, column), STRIP), threshold)
        while mask:
            a = column + count_trailing_zeros(mask)
            mask &= mask - 1
            if a < storage.size and not workspace.is_member[a] and violations[0, a] > threshold:
                candidate_count = insert_candidate(
                    workspace.candidates, workspace.candidate_violations, candidate_count, a, violations[0, a]
                )
                if candidate_count == MAX_CANDIDATES:
                    threshold = workspace.candidate_violations[candidate_count - 1]
    return candidate_count


@subroutine
def _solve_row(
    storage: JointStorage,
    workspace: JointWorkspace,
    j: int,
    old: Regressions,
    row: int,
    omega: float,
    tolerance: float,
) -> int:
    """Solve variable j's problem from `row` of `old`, and return the size of its working set.

    `workspace` receives x, τ, the new row of each W_k in `fitted`, and the step sizes.
    """
    group_count = len(workspace.diagonal)
    member_count = signed(0)
    for entry in range(old.row_offsets[row], old.row_offsets[row + 1]):
        _add_member(storage, workspace, member_count, j, signed(old.support[entry]))
        for k in range(group_count):
            workspace.x[member_count, k] = old.beta[entry, k]
        member_count += 1
    max_diagonal = 1.0
    for k in range(group_count):
        workspace.diagonal[k] = old.diagonal[row, k]
        workspace.row_scales[k] = storage.coupling.weights[k] * storage.standard_deviations[k, j]
        max_diagonal = max(max_diagonal, workspace.diagonal[k])

    # Grow the working set until no other pair violates its constraint.
    row_tolerance = max(tolerance / max_diagonal, 4.0 * np.finfo(storage.duals.dtype).eps)
    workspace.is_member[j] = 1
    candidate_count = 1
    while candidate_count:
        _run_coordinate_descent(storage, workspace, member_count, j, row_tolerance * max_diagonal)
        _compute_fitted(storage, workspace, member_count, j, row_tolerance)
        candidate_count = _find_violators(storage, workspace)
        for rank in range(candidate_count):
            _add_member(storage, workspace, member_count, j, signed(workspace.candidates[rank]))
            member_count += 1
    workspace.is_member[j] = 0
    for i in range(member_count):
        workspace.is_member[workspace.members[i]] = 0

    for k in range(group_count):
        explained_variance = 0.0
        for i in range(member_count):
            theta = workspace.x[i, k] * workspace.scales[i, k]
            fitted = workspace.fitted[k, 0, workspace.members[i]]
            explained_variance -= theta * fitted / workspace.diagonal[k]
        overshoot = workspace.fitted[k, 0, j] - explained_variance
        workspace.step_sizes[k] = compute_safe_step(omega, 1 - explained_variance, overshoot)
        workspace.fitted[k, 0, j] = 1
    return member_count


@kernel
def solve_rows(
    storage: JointStorage,
    workspace: JointWorkspace,
    variables: Indices,
    old: Regressions,
    new: Regressions,
    steps: RowSteps,
    omega: float,
    tolerance: float,
    should_update: bool,
) -> float:
    """Solve the problems of `variables` in turn, from the rows of `old`, and write them to `new` and `steps`.

    In `old` and `new`, `beta` holds x and `diagonal` holds τ, with one column per group. With
    `should_update`, each row of every W_k is updated before the next is solved, and their residual is
    returned.
    """
    group_count = len(workspace.diagonal)
    residual = 0.0
    for row, j in enumerate(variables):
        member_count = _solve_row(storage, workspace, j, old, row, omega, tolerance)
        offset = new.row_offsets[row]
        for i in range(member_count):
            new.support[offset] = workspace.members[i]
            is_edge = False
            for k in range(group_count):
                new.beta[offset, k] = workspace.x[i, k]
                is_edge |= workspace.x[i, k] != 0
                if not should_update:
                    steps.fitted[offset, k] = workspace.fitted[k, 0, workspace.members[i]]
            offset += is_edge  # Only the members that are nonzero in some group are stored.
        new.row_offsets[row + 1] = offset
        for k in range(group_count):
            new.diagonal[row, k] = workspace.diagonal[k]
            step_size = workspace.step_sizes[k]
            if should_update:
                is_last = row + 1 == len(variables)
                change = relax_row(storage.duals[k], storage.size, j, workspace.fitted[k], step_size, is_last)
                residual += change * workspace.diagonal[k] ** 2
            else:
                steps.sizes[row, k] = step_size
    return residual
