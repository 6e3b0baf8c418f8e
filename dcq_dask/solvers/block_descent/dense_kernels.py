"""A complete solve in one compiled call, for problems so small that Python overhead would dominate.

It uses the same row updates and the same certificate as a large solve, but has no fallbacks. On invalid input
or a stall it returns an infinite objective, and the caller runs the general pipeline instead.
"""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import allocating_kernel, jitable, signed, subroutine, uint
from dcq_dask.linalg.matrix_kernels import gather_scaled
from dcq_dask.linalg.panels import view_as_panels
from dcq_dask.linalg.simd import PANEL_WIDTH, allocate_padded, load_vector, round_up_to_strips, store_vector
from dcq_dask.linalg.sparse import CsrArrays
from dcq_dask.problems.penalty import WeightTile
from dcq_dask.problems.residual_kernels import (
    MAX_CERTIFIABLE_GAP,
    DualCorrections,
    bound_nu,
    bound_product_trace,
    compute_gap_bound,
    compute_residual_block,
    find_corrections,
    project_dual_entry,
    swap_corrections,
)
from dcq_dask.solvers.block_descent.relaxation_kernels import (
    MAX_OMEGA,
    RESIDUAL_PER_GAP,
    RelaxationState,
    compute_lasso_tolerance,
    update_relaxation,
)
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions, update_rows
from dcq_dask.solvers.dual_storage_kernels import (
    DualStorage,
    blend_with_covariance,
    compute_feasible_fraction,
)
from dcq_dask.solvers.lasso_kernels import SHORT_VECTOR, allocate_workspace

MAX_SMALL_SIZE = 1000  # The most variables that `solve_small` is used for.
MIN_BATCH_SIZE = 32  # Components are collected into one batch until it has more variables than this.
# The limit on a batch's support entries times its variables, summed over the sweeps. This is about a second,
# during which the call cannot be interrupted.
MAX_WORK = 2e9
SYMMETRY_TOLERANCE = 1e-12  # At unit variances. Rounding errors are smaller.


@subroutine
def _validate_covariance(covariance: Floats, factors: Floats) -> bool:
    """Return whether `covariance` is finite and symmetric, with variances between 1e-100 and 1e100.

    Within that range, squares cannot overflow or underflow. It also sets factors[i] = 1 / √covariance[i, i].
    """
    is_valid = True
    for i in range(len(covariance)):
        is_valid &= 1e-100 < covariance[i, i] < 1e100
        factors[i] = 1 / np.sqrt(covariance[i, i])
        for j in range(uint(i)):
            asymmetry = abs(covariance[uint(i), j] - covariance[j, uint(i)])
            is_valid &= asymmetry * factors[i] * factors[j] <= SYMMETRY_TOLERANCE
    return is_valid


@subroutine
def _label_component(
    covariance: Floats, penalties: Floats, labels: Indices, queue: Indices, start: int
) -> int:
    """Search the graph |covariance| > `penalties` breadth-first, from the labeled variable `queue[start]`.

    Each variable that is reached gets the same label and is appended to `queue`. Return the queue's new end.
    """
    head = start
    stop = start + 1
    while head < stop < len(queue):
        i = uint(queue[head])
        head += 1
        row = uint(min(queue[head - 1], len(penalties) - 1))
        has_new_neighbor = False
        for a in range(uint(len(queue))):  # This loop has no branch, so it vectorizes.
            has_new_neighbor |= (labels[a] == 0) & (abs(covariance[i, a]) > penalties[row, a])
        if not has_new_neighbor:
            continue
        for j in range(len(queue)):
            if not labels[j] and abs(covariance[i, j]) > penalties[row, j]:
                queue[stop] = j
                labels[j] = labels[i]
                stop += 1
    return stop


@jitable
def _make_empty_regressions(size: int, beta_buffer: Floats) -> Regressions:
    """Return regressions with empty supports for `size` variables, which store β in `beta_buffer`."""
    row_offsets = np.zeros(size + 1, np.int64)
    support = np.empty(len(beta_buffer), np.int32)
    ill_conditioned = np.zeros(size, np.int8)
    return Regressions(row_offsets, support, beta_buffer, np.ones(size), ill_conditioned)


@subroutine
def _symmetrize_by_sign(regressions: Regressions, scratch: Floats, theta: CsrArrays) -> None:
    """Write Θ to `theta`, with the mean of Θ_ja and Θ_aj wherever the lassos of j and a agree on the sign."""
    size = len(regressions.diagonal)
    row_offsets = regressions.row_offsets
    for j in range(size):
        for entry in range(row_offsets[j], row_offsets[j + 1]):
            scratch[regressions.support[entry], j] = 0
    for j in range(size):
        for entry in range(row_offsets[j], row_offsets[j + 1]):
            scratch[j, regressions.support[entry]] = -regressions.beta[entry] * regressions.diagonal[j]
    entry_count = 0
    for j in range(size):
        theta.columns[entry_count] = j
        theta.values[entry_count] = regressions.diagonal[j]
        entry_count += 1
        for entry in range(row_offsets[j], row_offsets[j + 1]):
            a = regressions.support[entry]
            if scratch[j, a] * scratch[a, j] > 0:
                theta.columns[entry_count] = a
                theta.values[entry_count] = (scratch[j, a] + scratch[a, j]) / 2
                entry_count += 1
        theta.indptr[j + 1] = entry_count


@jitable
def _certify_gap(
    storage: DualStorage, theta: CsrArrays, covariance: Floats, weights: WeightTile, buffer: Floats
) -> float:
    """Return a bound on the duality gap, which holds if Θ is positive definite.

    W is projected onto the dual box for the computation, and then restored. `covariance`, which is S in
    float64, and `buffer` are overwritten.
    """
    rows = np.empty(len(buffer), np.int32)
    columns = np.empty(len(buffer), np.int32)
    corrections = DualCorrections(rows, columns, buffer)
    zero = signed(0)
    panels = view_as_panels(storage.dual, storage.size)
    count = find_corrections(panels, zero, theta, covariance, 0.0, weights, (zero, zero), corrections)
    corrections = DualCorrections(rows[:count], columns[:count], buffer[:count])
    for index in range(count):
        i = rows[index]
        j = columns[index]
        value = np.float64(storage.dual[i, j])
        weight = weights.scales[i] * weights.table[min(i, len(weights.table) - 1), j]
        # `find_corrections` has overwritten only the lower triangle of `covariance`.
        buffer[index] = project_dual_entry(value, covariance[j, i], weight, buffer[index])
    squared_error = swap_corrections(panels, zero, corrections)
    indices = np.arange(len(panels))
    residual = np.empty((len(panels), len(panels), PANEL_WIDTH, PANEL_WIDTH), np.float32)
    compute_residual_block(theta, panels, zero, indices, indices, residual)
    squared_residual = bound_product_trace(
        residual, residual, np.empty((PANEL_WIDTH, PANEL_WIDTH), np.float32)
    )
    swap_corrections(panels, zero, corrections)
    return compute_gap_bound(bound_nu(theta, squared_residual, squared_error))


@subroutine
def _compute_log_det(theta: CsrArrays, scratch: Floats) -> float:
    """Return log det Θ by Gaussian elimination in `scratch`, or -inf if Θ is not positive definite.

    The variables are in breadth-first order, so eliminating them in reverse causes little fill-in.
    """
    log_det = 0.0
    for i in range(len(scratch)):
        for column in range(i):
            scratch[i, column] = 0
        for entry in range(theta.indptr[i], theta.indptr[i + 1]):
            scratch[i, theta.columns[entry]] = theta.values[entry]
    for i in range(len(scratch) - 1, -1, -1):
        if not scratch[i, i] > 0:
            return -np.inf
        log_det += np.log(scratch[i, i])
        for row in range(i):
            if scratch[i, row]:
                multiplier = scratch[i, row] / scratch[i, i]
                for column in range(0, row + 1, SHORT_VECTOR):  # Values right of the diagonal are never read.
                    values = load_vector(scratch, (row, column), SHORT_VECTOR)
                    pivot_values = load_vector(scratch, (i, column), SHORT_VECTOR)
                    store_vector(scratch, (row, column), values - pivot_values * multiplier)
    return log_det


@jitable
def _solve_batch(
    covariance: Floats,
    variables: Indices,
    weights: WeightTile,
    tol: float,
    max_iter: int,
    dtype_template: Floats,
) -> tuple[Floats, CsrArrays, float, float, int]:
    """Solve the problem on `variables`, scaled to unit variances by the factors `weights.scales`.

    Return W, Θ, log det Θ, the gap and the number of sweeps. On failure, log det Θ is -inf.
    """
    size = len(variables)
    factors = weights.scales
    dtype = dtype_template.dtype
    zero = signed(0)
    # The allocator reuses one large block in the next call, whereas it would return several to the system.
    buffers = np.empty((4, size * (size + SHORT_VECTOR)))
    scratch = buffers[0].reshape(size, size + SHORT_VECTOR)
    dual = allocate_padded(round_up_to_strips(size), size, dtype)
    ones = allocate_padded(1, size, dtype)[0]
    storage = DualStorage(
        dual,
        allocate_padded(size, size, dtype),
        allocate_padded(len(weights.table), size, dtype),
        np.empty(size, dtype),
        size,
    )
    gather_scaled(covariance, variables, variables, factors, factors, storage.covariance)
    for j in range(size):
        dual[j, j] = 1
        storage.covariance[j, j] = 1
        ones[j] = 1
        storage.scales[j] = weights.scales[j]
        for row in range(len(weights.table)):
            storage.weights[row, j] = weights.table[row, j]
    fraction = compute_feasible_fraction(storage, ones, zero, size)
    blend_with_covariance(storage, ones, zero, size, fraction)

    workspace = allocate_workspace(size, dtype)
    old = _make_empty_regressions(size, buffers[1])
    new = _make_empty_regressions(size, buffers[2])
    relaxation = RelaxationState(1.0, MAX_OMEGA, np.inf, np.inf, 0, False)
    indptr = np.zeros(size + 1, np.int64)
    target_gap = tol * size
    gap_per_residual = 1 / RESIDUAL_PER_GAP
    work = 0.0
    for sweep_count in range(1, max_iter + 1):
        tolerance = compute_lasso_tolerance(relaxation.last_residual, size)
        residual = update_rows(storage, workspace, zero, old, new, relaxation.omega, tolerance)
        relaxation = update_relaxation(relaxation, residual)
        old, new = new, old
        work += old.row_offsets[size] * size
        if relaxation.is_stalled or work > MAX_WORK:
            break
        if residual * gap_per_residual <= min(target_gap, MAX_CERTIFIABLE_GAP):
            theta = CsrArrays(indptr, new.support, new.beta)  # `new` is free until the next sweep.
            _symmetrize_by_sign(old, scratch, theta)
            gather_scaled(covariance, variables, variables, factors, factors, scratch)
            gap = _certify_gap(storage, theta, scratch, weights, buffers[3])
            if gap <= target_gap:
                return dual, theta, _compute_log_det(theta, scratch), gap, sweep_count
            gap_per_residual = min(gap, 10 * MAX_CERTIFIABLE_GAP) / residual
    return dual, CsrArrays(indptr, new.support, new.beta), -np.inf, np.inf, 0


@subroutine
def _scatter_dual(batch_dual: Floats, variables: Indices, factors: Floats, dual: Floats) -> None:
    """Write `batch_dual` to `dual[variables, variables]`, and undo its scaling to unit variances."""
    for row in range(len(variables)):
        for column in range(len(variables)):
            value = batch_dual[row, column] / (factors[row] * factors[column])
            dual[uint(variables[row]), uint(variables[column])] = value


@subroutine
def _scatter_precision(
    theta: CsrArrays,
    variables: Indices,
    factors: Floats,
    covariance: Floats,
    penalties: Floats,
    precision: Floats,
) -> float:
    """Write `theta` to `precision[variables, variables]`, and undo its scaling to unit variances.

    Return the batch's objective without the term -log det `theta`.
    """
    objective = 0.0
    for row, i in enumerate(variables):
        for entry in range(theta.indptr[row], theta.indptr[row + 1]):
            column = theta.columns[entry]
            j = variables[column]
            precision[i, j] = theta.values[entry] * (factors[row] * factors[column])
            objective += covariance[i, j] * precision[i, j]
            penalty = penalties[min(i, len(penalties) - 1), j]
            objective += np.log(covariance[i, i]) if i == j else penalty * abs(precision[i, j])
    return objective


@allocating_kernel
def solve_small(
    covariance: Floats,
    penalties: Floats,
    tol: float,
    max_iter: int,
    dtype_template: Floats,
    dual: Floats,
    precision: Floats,
    labels: Indices,
) -> tuple[float, float, int]:
    """Solve the graphical lasso on `covariance`, in batches of connected components.

    `penalties` is Λ, or one row that stands for all rows if alpha is a scalar.

    It writes W to `dual`, Θ to `precision`, and each variable's component, counted from 1, to `labels`. All
    three must hold zeros on entry. During the sweeps, W has the dtype of `dtype_template`.

    Return the objective, which is infinite on failure, the gap, and the largest sweep count of any batch.
    """
    size = len(covariance)
    factors = np.empty(size)
    queue = np.empty(size, np.int64)
    if not _validate_covariance(covariance, factors):
        return np.inf, np.inf, 0
    objective = 0.0
    gap = 0.0
    max_sweep_count = 0
    batch_start = signed(0)
    batch_stop = signed(0)
    component_count = signed(0)
    for root in range(size):
        if not labels[root]:
            component_count += 1
            component_start = batch_stop
            queue[component_start] = root
            labels[root] = component_count
            batch_stop = _label_component(covariance, penalties, labels, queue, component_start)
            if batch_stop == component_start + 1:  # An isolated variable has a closed-form solution.
                dual[root, root] = covariance[root, root]
                precision[root, root] = factors[root] ** 2
                objective += 1 + np.log(covariance[root, root])
                batch_stop = component_start
        batch_size = batch_stop - batch_start
        if batch_size > MIN_BATCH_SIZE or (batch_size > 0 and root == size - 1):
            variables = queue[batch_start:batch_stop]
            batch_start = batch_stop
            weights = WeightTile(
                np.empty(len(variables)), np.empty((min(len(penalties), batch_size), batch_size))
            )
            for column, j in enumerate(variables):
                weights.scales[column] = factors[j]
                for row in range(len(weights.table)):
                    weights.table[row, column] = (
                        penalties[min(variables[row], len(penalties) - 1), j] * factors[j]
                    )
            batch_dual, theta, log_det, batch_gap, sweep_count = _solve_batch(
                covariance, variables, weights, tol, max_iter, dtype_template
            )
            if log_det == -np.inf:
                return np.inf, np.inf, 0
            batch_factors = weights.scales
            _scatter_dual(batch_dual, variables, batch_factors, dual)
            linear_terms = _scatter_precision(
                theta, variables, batch_factors, covariance, penalties, precision
            )
            objective += linear_terms - log_det
            gap += batch_gap
            max_sweep_count = max(max_sweep_count, sweep_count)
    return objective, gap, max_sweep_count
