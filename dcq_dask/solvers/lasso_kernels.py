"""The lasso of variable j: minimize ½ βᵀWβ - βᵀs + Σ Λ_ja |β_a| over β with β_j = 0, where s is row j of S.

An active-set method solves it exactly, with a Cholesky factor that is updated as the support changes.
If the support is so large that factorizing costs many passes of coordinate descent, that is tried first.
"""

from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import jitable, signed, subroutine, uint
from dcq_dask.linalg.simd import (
    STRIP,
    TILE,
    abs_lanes,
    allocate_padded,
    count_trailing_zeros,
    load_vector,
    make_zero_vector,
    mask_greater,
    store_vector,
)
from dcq_dask.solvers.dual_storage_kernels import DualStorage, get_weight, load_weight_strip

MAX_CANDIDATES = 32  # The number of violators that one scan of a row collects. They fill one `LONG_VECTOR`.
MAX_FACTOR_SIZE = 1024  # Larger supports are solved by coordinate descent alone.
MAX_ROW_STREAMS = 16  # The number of rows read concurrently. The hardware prefetcher tracks no more.
# The lane counts of the float64 vectors that operate on the Cholesky factor.
SHORT_VECTOR = 8
LONG_VECTOR = 32


class LassoWorkspace(NamedTuple):
    """The working arrays of `solve_lasso`.

    The support is `support[:support_size]`, and functions pass `support_size` separately. The fields from
    `beta` to `forward_solution` are indexed by position in the support.
    """

    support: Indices
    beta: Floats
    signs: Floats
    right_hand_side: Floats  # s_a - Λ_ja sign(β_a), which Wβ equals on the support.
    factor: Floats  # The upper triangular U with UᵀU = W on the support.
    inverse_pivots: Floats  # 1 / U_ii
    forward_solution: Floats  # U⁻ᵀ right_hand_side
    scratch: Floats
    candidates: Indices  # The worst violators outside the support,
    violations: Floats  # and their distances from the dual box, in descending order.
    candidate_columns: Floats  # U⁻ᵀ W[support, candidates]
    dense_beta: Floats  # β indexed by variable during coordinate descent, and all zeros between calls.
    fitted: Floats  # w = Wβ, as one padded row.


@jitable
def allocate_workspace(size: int, dtype: np.dtype[Any]) -> LassoWorkspace:
    """Allocate the working arrays for lassos on `size` variables, whose W is stored as `dtype`."""
    capacity = min(size + MAX_CANDIDATES + 1, MAX_FACTOR_SIZE)
    # In compiled code, unpacking the rows of a matrix would lose their contiguous type.
    vectors = [np.zeros(size + MAX_CANDIDATES + 2 * STRIP) for _ in range(8)]
    beta, signs, right_hand_side, inverse_pivots, forward_solution, scratch, violations, dense_beta = vectors
    support = np.zeros(size + 1, np.int32)
    candidates = np.zeros(MAX_CANDIDATES, np.int32)
    factor = allocate_padded(capacity, capacity + LONG_VECTOR, np.float64)
    fitted = allocate_padded(1, size, dtype)
    candidate_columns = np.zeros((capacity, LONG_VECTOR))
    return LassoWorkspace(
        support,
        beta,
        signs,
        right_hand_side,
        factor,
        inverse_pivots,
        forward_solution,
        scratch,
        candidates,
        violations,
        candidate_columns,
        dense_beta,
        fitted,
    )


@subroutine
def refresh_row(dual: Floats, a: int, j: int) -> None:
    """Bring row a of W up to date with the rows that precede row j in j's tile.

    An updated row is mirrored to its column only once all `TILE` rows of its tile are updated. Until then,
    rows outside the tile hold stale values in those columns.
    """
    tile_start = j - j % TILE
    if not tile_start <= a < tile_start + TILE:
        for updated_row in range(tile_start, j):
            dual[uint(a), uint(updated_row)] = dual[uint(updated_row), uint(a)]


@subroutine
def factorize_support(dual: Floats, workspace: LassoWorkspace, support_size: int) -> bool:
    """Compute `factor`, `inverse_pivots` and `forward_solution`. Return False if W is not definite there.

    The right-hand side is appended to W[support, support] as one more column, so the factorization also
    performs the forward substitution.
    """
    factor = workspace.factor
    support = workspace.support
    for i in range(support_size):
        a = uint(support[i])
        for position in range(uint(i), uint(support_size)):
            factor[uint(i), position] = dual[a, uint(support[position])]
        factor[i, support_size] = workspace.right_hand_side[i]
    for i in range(support_size):
        aligned_start = i - i % SHORT_VECTOR
        for column in range(aligned_start, support_size + 1, LONG_VECTOR):
            values = load_vector(factor, (i, column), LONG_VECTOR)
            for row in range(i):
                values = values - load_vector(factor, (row, column), LONG_VECTOR) * factor[uint(row), uint(i)]
            if column == aligned_start:
                store_vector(workspace.scratch, 0, values)
                squared_pivot = workspace.scratch[i - aligned_start]
                if not squared_pivot > 0:
                    return False
                workspace.inverse_pivots[i] = 1 / np.sqrt(squared_pivot)
            store_vector(factor, (i, column), values * workspace.inverse_pivots[i])
        workspace.forward_solution[i] = factor[i, support_size]
    return True


@subroutine
def _remove_from_support(workspace: LassoWorkspace, support_size: int, position: int) -> int:
    """Remove the variable at `position` from the support, and return the new support size.

    This deletes its column of the factor, and restores the triangular form by Givens rotations.
    """
    factor = workspace.factor
    forward_solution = workspace.forward_solution
    for row in range(support_size):
        for column in range(max(position, row - 1), support_size - 1, SHORT_VECTOR):
            store_vector(factor, (row, column), load_vector(factor, (row, column + 1), SHORT_VECTOR))
    for i in range(position, support_size - 1):
        workspace.support[i] = workspace.support[i + 1]
        workspace.beta[i] = workspace.beta[i + 1]
        workspace.signs[i] = workspace.signs[i + 1]
        upper = factor[i, i]
        lower = factor[i + 1, i]
        workspace.inverse_pivots[i] = 1 / np.sqrt(upper * upper + lower * lower)
        cos = upper * workspace.inverse_pivots[i]
        sin = lower * workspace.inverse_pivots[i]
        for column in range(i - i % SHORT_VECTOR, support_size - 1, SHORT_VECTOR):
            upper_row = load_vector(factor, (i, column), SHORT_VECTOR)
            lower_row = load_vector(factor, (i + 1, column), SHORT_VECTOR)
            store_vector(factor, (i, column), upper_row * cos + lower_row * sin)
            store_vector(factor, (i + 1, column), lower_row * cos - upper_row * sin)
        upper = forward_solution[i]
        lower = forward_solution[i + 1]
        forward_solution[i] = upper * cos + lower * sin
        forward_solution[i + 1] = lower * cos - upper * sin
    return support_size - 1


@subroutine
def _solve_on_support(workspace: LassoWorkspace, support_size: int) -> int:
    """Minimize over β with fixed signs, and return the new support size.

    β moves toward the solution of Wβ = right_hand_side on the support. If an entry reaches zero first, it
    leaves the support and the system is solved again.
    """
    beta = workspace.beta
    solution = workspace.scratch
    while True:
        step = 1.0
        blocking_position = signed(-1)
        for i in range(support_size - 1, -1, -1):
            remainder = workspace.forward_solution[uint(i)]
            for column in range(uint(i + 1), uint(support_size)):
                remainder -= workspace.factor[uint(i), column] * solution[column]
            solution[uint(i)] = remainder * workspace.inverse_pivots[uint(i)]
        for i in range(support_size):
            if solution[i] * workspace.signs[i] < 0:
                step_to_zero = beta[i] / (beta[i] - solution[i])
                if step_to_zero <= step:
                    step = step_to_zero
                    blocking_position = i
        for i in range(support_size):
            beta[i] += step * (solution[i] - beta[i])
        if blocking_position < 0:
            return support_size
        support_size = _remove_from_support(workspace, support_size, blocking_position)


@subroutine
def _extend_factor_row(storage: DualStorage, workspace: LassoWorkspace, i: int, candidate_count: int) -> None:
    """Compute row i of `candidate_columns`, and subtract its term from the candidates' residuals.

    The residuals s - Wβ are in `workspace.violations`.
    """
    columns = workspace.candidate_columns
    store_vector(columns, (i, 0), make_zero_vector(columns, LONG_VECTOR))
    for rank in range(candidate_count):
        candidate = uint(workspace.candidates[rank])
        columns[uint(i), uint(rank)] = storage.dual[uint(workspace.support[i]), candidate]
    values = load_vector(columns, (i, 0), LONG_VECTOR)
    for row in range(i):
        values = values - load_vector(columns, (row, 0), LONG_VECTOR) * workspace.factor[uint(row), uint(i)]
    values = values * workspace.inverse_pivots[i]
    store_vector(columns, (i, 0), values)
    residuals = load_vector(workspace.violations, 0, LONG_VECTOR)
    store_vector(workspace.violations, 0, residuals - values * workspace.forward_solution[i])


@subroutine
def _add_candidates(
    storage: DualStorage,
    workspace: LassoWorkspace,
    support_size: int,
    j: int,
    candidate_count: int,
    tolerance: float,
) -> int:
    """Append violating candidates to the support with β_a = 0, worst first. Return the new support size.

    Each candidate's violation is evaluated at the minimum over the variables already in the support, because
    a correlated variable that has just entered often removes it. This needs no new β: it is a pivoted
    Cholesky factorization with the residuals s - Wβ as one more row.
    """
    factor = workspace.factor
    candidates = workspace.candidates
    residuals = workspace.violations
    bounds = workspace.scratch
    for rank in range(candidate_count):
        residuals[rank] = storage.covariance[j, uint(candidates[rank])]
        bounds[rank] = get_weight(storage, j, candidates[rank])
    for i in range(support_size):
        _extend_factor_row(storage, workspace, i, candidate_count)
    for _ in range(candidate_count):
        max_violation = tolerance
        selected = -1
        for rank in range(candidate_count):
            violation = abs(residuals[rank]) - bounds[rank]
            if violation > max_violation:
                max_violation = violation
                selected = rank
        if selected < 0:
            break
        a = candidates[selected]
        sign = 1.0 if residuals[selected] > 0 else -1.0
        squared_pivot = 1.0
        for i in range(support_size):
            entry = workspace.candidate_columns[uint(i), uint(selected)]
            factor[uint(i), uint(support_size)] = entry
            squared_pivot -= entry * entry
        if squared_pivot > 0:
            position = support_size
            refresh_row(storage.dual, a, j)
            factor[position, position] = np.sqrt(squared_pivot)
            workspace.inverse_pivots[position] = 1 / factor[position, position]
            workspace.forward_solution[position] = sign * max_violation * workspace.inverse_pivots[position]
            workspace.support[position] = a
            workspace.beta[position] = 0.0
            workspace.signs[position] = sign
            _extend_factor_row(storage, workspace, position, candidate_count)
            support_size += 1
        bounds[selected] = np.inf
    return support_size


@subroutine
def _mask_violators(
    storage: DualStorage, workspace: LassoWorkspace, j: int, column: int, threshold: float
) -> int:
    """Return a bit mask of the entries, in a strip of w, that are over `threshold` outside the dual box."""
    fitted = load_vector(workspace.fitted, (0, column), STRIP)
    shift = fitted - load_vector(storage.covariance, (j, column), STRIP)
    return mask_greater(abs_lanes(shift) - load_weight_strip(storage, j, column), threshold)


@subroutine
def _compute_fitted(storage: DualStorage, workspace: LassoWorkspace, support_size: int) -> None:
    """Write w = Wβ to `workspace.fitted`."""
    for start in range(0, max(support_size, 1), MAX_ROW_STREAMS):
        for column in range(0, storage.size, STRIP):
            if start:
                fitted = load_vector(workspace.fitted, (0, column), STRIP)
            else:
                fitted = make_zero_vector(storage.dual, STRIP)
            for i in range(uint(start), uint(min(start + MAX_ROW_STREAMS, support_size))):
                source = load_vector(storage.dual, (uint(workspace.support[i]), uint(column)), STRIP)
                fitted = fitted + source * workspace.beta[i]
            store_vector(workspace.fitted, (0, column), fitted)


@subroutine
def insert_candidate(
    candidates: Indices, violations: Floats, candidate_count: int, a: int, violation: float
) -> int:
    """Insert variable a into `candidates`, in descending order of `violations`. Return the new count.

    If there are `MAX_CANDIDATES` already, the last one is dropped.
    """
    rank = min(candidate_count, MAX_CANDIDATES - 1)
    while rank > 0 and violations[rank - 1] < violation:
        candidates[rank] = candidates[rank - 1]
        violations[rank] = violations[rank - 1]
        rank -= 1
    candidates[rank] = a
    violations[rank] = violation
    return min(candidate_count + 1, MAX_CANDIDATES)


@subroutine
def find_violators(
    storage: DualStorage, workspace: LassoWorkspace, support_size: int, j: int, tolerance: float
) -> int:
    """Write the worst violators of `fitted` outside the support to `candidates`. Return their count."""
    candidates = workspace.candidates
    violations = workspace.violations
    is_excluded = workspace.dense_beta
    is_excluded[j] = 1
    for i in range(support_size):
        is_excluded[uint(workspace.support[i])] = 1
    candidate_count = signed(0)
    threshold = tolerance
    for column in range(0, storage.size, STRIP):
        mask = _mask_violators(storage, workspace, j, column, threshold)
        while mask:
            a = column + count_trailing_zeros(mask)
            mask &= mask - 1
            distance = abs(workspace.fitted[0, a] - storage.covariance[j, a])
            violation = distance - get_weight(storage, j, a)
            if a >= storage.size or is_excluded[a] or violation <= threshold:
                continue
            candidate_count = insert_candidate(candidates, violations, candidate_count, a, violation)
            if candidate_count == MAX_CANDIDATES:
                threshold = violations[candidate_count - 1]
    is_excluded[j] = 0
    for i in range(support_size):
        is_excluded[uint(workspace.support[i])] = 0
    return candidate_count


@subroutine
def _run_coordinate_descent(
    storage: DualStorage,
    workspace: LassoWorkspace,
    support_size: int,
    j: int,
    max_passes: int,
    tolerance: float,
) -> tuple[int, bool]:
    """Run cyclic coordinate descent on all variables. Return the new support size, and whether it converged.

    Each update is β_a = soft_threshold(β_a + s_a - w_a, Λ_ja). Changes of up to `tolerance` are skipped.
    """
    beta = workspace.dense_beta
    fitted = workspace.fitted
    _compute_fitted(storage, workspace, support_size)
    for i in range(support_size):
        beta[workspace.support[i]] = workspace.beta[i]
    has_changed = True
    remaining_passes = max_passes
    while has_changed and remaining_passes > 0:
        has_changed = False
        remaining_passes -= 1
        for a in range(storage.size):
            covariance = storage.covariance[uint(j), uint(a)]
            unpenalized = beta[a] + covariance - fitted[0, uint(a)]
            magnitude = max(abs(unpenalized) - get_weight(storage, j, a), 0.0)
            change = (magnitude if unpenalized > 0 else -magnitude) - beta[a]
            if abs(change) > tolerance and a != j:
                if beta[a] == 0:
                    refresh_row(storage.dual, a, j)
                beta[a] += change
                has_changed = True
                for column in range(0, storage.size, STRIP):
                    source = load_vector(storage.dual, (a, column), STRIP)
                    updated = load_vector(fitted, (0, column), STRIP) + source * change
                    store_vector(fitted, (0, column), updated)
    support_size = 0
    for a in range(storage.size):
        if beta[a] != 0:
            workspace.support[support_size] = a
            workspace.beta[support_size] = beta[a]
            beta[a] = 0
            support_size += 1
    return support_size, not has_changed


@subroutine
def _estimate_passes_per_factorization(support_size: int, size: int) -> int:
    """Return how many passes of coordinate descent cost as much as one exact solve, from cycle counts."""
    return (support_size * support_size // 40 + 12 * support_size) // (size // 8 + 30)


@subroutine
def _get_support_signature(workspace: LassoWorkspace, support_size: int) -> tuple[int, int]:
    """Return the support's size and last variable, which change whenever an appended variable remains."""
    return support_size, workspace.support[max(support_size - 1, 0)]


@subroutine
def solve_lasso(
    storage: DualStorage,
    workspace: LassoWorkspace,
    support_size: int,
    j: int,
    ill_conditioned: Indices,
    tolerance: float,
) -> int:
    """Solve variable j's lasso from the warm start in `workspace`, and return the new support size.

    It leaves w = Wβ in `workspace.fitted`. KKT violations of up to `tolerance` are allowed.

        factorize_support ─→ _solve_on_support ─→ _compute_fitted ─→ find_violators ─→ none: done
                                     ↑                                      │
                                     └─────────── _add_candidates ←─────────┘

    `_compute_fitted` and `find_violators` are the only steps that read whole rows, so each scan collects
    many violators.

    A large support is passed to coordinate descent first. If that does not converge in the time that a
    factorization would take, `ill_conditioned[0]` is set, and later sweeps factorize at once.
    """
    for i in range(support_size):
        refresh_row(storage.dual, workspace.support[i], j)
    is_factorized = False
    # With a literal, numba would compile `_add_candidates` a second time for that one value.
    candidate_count = signed(0)
    for _ in range(storage.size + 8):
        pass_count = _estimate_passes_per_factorization(support_size, storage.size)
        exceeds_capacity = support_size + MAX_CANDIDATES >= len(workspace.factor)
        if exceeds_capacity or (pass_count >= 8 and not ill_conditioned[0]):
            support_size, has_converged = _run_coordinate_descent(
                storage, workspace, support_size, j, max(pass_count, 8), tolerance
            )
            if has_converged or support_size + MAX_CANDIDATES >= len(workspace.factor):
                return support_size
            ill_conditioned[0] = 1
            is_factorized = False
            candidate_count = signed(0)
        if not is_factorized:
            for i in range(support_size):
                a = workspace.support[i]
                workspace.signs[i] = 1.0 if workspace.beta[i] > 0 else -1.0
                covariance = storage.covariance[j, a]
                workspace.right_hand_side[i] = covariance - workspace.signs[i] * get_weight(storage, j, a)
            if factorize_support(storage.dual, workspace, support_size):
                support_size = _solve_on_support(workspace, support_size)
            else:
                support_size = signed(0)
            is_factorized = True
        old_signature = _get_support_signature(workspace, support_size)
        while candidate_count:
            support_size = _add_candidates(storage, workspace, support_size, j, candidate_count, tolerance)
            support_size = _solve_on_support(workspace, support_size)
            if candidate_count == 1 or _get_support_signature(workspace, support_size) != old_signature:
                break
            # Candidates that enter together can all be dropped again, but the worst one alone remains.
            candidate_count = signed(1)
        _compute_fitted(storage, workspace, support_size)
        if candidate_count and _get_support_signature(workspace, support_size) == old_signature:
            break  # The remaining violations are rounding errors in w.
        candidate_count = find_violators(storage, workspace, support_size, j, tolerance)
        if candidate_count == 0:
            break
    return support_size
