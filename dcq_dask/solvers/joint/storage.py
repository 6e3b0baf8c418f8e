"""The dense arrays and the working arrays of a joint solve."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.cholesky import analyze_sparsity
from dcq_dask.linalg.simd import TILE, allocate_padded, round_up_to_strips
from dcq_dask.problems.joint.problem import JointProblem
from dcq_dask.problems.weighting_kernels import make_uniform_weighting
from dcq_dask.solvers.dual_storage import (
    MAX_FILL_RATIO,
    fill_storage,
    initialize_dual,
    select_covariance_source,
)
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.joint.joint_kernels import JointStorage, JointWorkspace
from dcq_dask.solvers.lasso_kernels import MAX_CANDIDATES

MIN_DUAL_RADIUS = 1e-3  # Used if there is no penalty, so that the initial W still includes some identity.


def _allocate_stacked(group_count: int, row_count: int, column_count: int, dtype: np.dtype[Any]) -> Any:
    """Return zeros of shape (`group_count`, `row_count`, padded `column_count`)."""
    return allocate_padded(group_count * row_count, column_count, dtype).reshape(group_count, row_count, -1)


def build_joint_storage(
    problem: JointProblem, dtype: np.dtype[Any], warm_starts: list[sparse.csr_array] | None, pool: ThreadPool
) -> JointStorage:
    """Return storage with each group's S, and with its W set by `initialize_dual`.

    From the inverses of the precisions `warm_starts`, W starts near the dual ball. Without them, or if any is
    too expensive to invert, it starts inside the ball.
    """
    groups = problem.groups
    group_count, size = groups.deviations.shape
    duals = _allocate_stacked(group_count, round_up_to_strips(size), size, dtype)
    covariances = _allocate_stacked(group_count, round_up_to_strips(size), size, dtype)
    if warm_starts and any(
        analyze_sparsity(precision).entry_count > MAX_FILL_RATIO * precision.nnz for precision in warm_starts
    ):
        warm_starts = None
    radius = groups.compute_dual_radius(is_inner=warm_starts is None) or MIN_DUAL_RADIUS
    if warm_starts is None:
        radius *= groups.weighting.min_weight
    uniform_problem = replace(problem, groups=groups._replace(weighting=make_uniform_weighting(size)))
    for k in range(group_count):
        group_problem = uniform_problem.make_group_problem(k, radius)
        weights = allocate_padded(1, size, dtype)
        storage = DualStorage(duals[k], covariances[k], weights, np.empty(size, dtype), size)
        source = select_covariance_source(group_problem, dtype)
        fill_storage(storage, source.compute_tile, group_problem.penalty.compute_tile, pool)
        del source  # It may hold a float32 copy of the samples.
        initialize_dual(group_problem, storage, warm_starts[k] if warm_starts else None, pool)
    deviations = np.ascontiguousarray(groups.deviations)
    padded_deviations = allocate_padded(group_count, size, dtype)
    padded_deviations[:, :size] = deviations
    weightings = groups.weighting, groups.weighting.to_padded(dtype)
    return JointStorage(groups.coupling, duals, covariances, deviations, padded_deviations, *weightings, size)


def allocate_joint_workspace(group_count: int, size: int, dtype: np.dtype[Any]) -> JointWorkspace:
    """Allocate working arrays for a working set of all `size` variables. Untouched pages take no memory."""
    members, order, is_member = np.zeros((3, size), np.int32)
    x, scales, covariances = np.zeros((3, size, group_count))
    diagonal, row_scales, step_sizes = np.zeros((3, group_count))
    return JointWorkspace(
        members=members,
        order=order,
        is_member=is_member,
        x=x,
        scales=scales,
        covariances=covariances,
        is_gathered=np.zeros((size, group_count), np.int8),
        gram=allocate_padded(group_count, size * (size + TILE), dtype),
        products=allocate_padded(group_count, size, dtype),
        diagonal=diagonal,
        row_scales=row_scales,
        step_sizes=step_sizes,
        fitted=_allocate_stacked(group_count, 1, size, dtype),
        shifts=_allocate_stacked(group_count, 1, size, dtype),
        pair_scratch=np.zeros((3, group_count)),
        violations=allocate_padded(1, size, dtype),
        candidates=np.zeros(MAX_CANDIDATES, np.int32),
        candidate_violations=np.zeros(MAX_CANDIDATES),
    )
