"""Solve a small problem in one task, without a plan. Searches and `fit_many` run many such fits."""

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.options import Settings
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.linalg.sparse import build_csr
from dcq_dask.pipeline.block_scheduler import AssembledSolution
from dcq_dask.pipeline.job import Job
from dcq_dask.planning.plan import NO_CUT, PACKED_BLOCK_SIZE
from dcq_dask.problems.base import Problem
from dcq_dask.problems.scaling import ProblemScaling
from dcq_dask.solvers.block_descent.dense import solve_if_small
from dcq_dask.solvers.registry import AUTO
from dcq_dask.solvers.sweep_entry import SWEEP

MAX_NONUNIFORM_SIZE = 64  # Larger weighted problems can need the extrapolation that only a planned solve has.


def has_uniform_penalty(job: Job) -> bool:
    """Return whether every pair has the same penalty."""
    settings = job.settings
    has_penalty_rule = settings.distance_scale or settings.max_distance or settings.min_overlap
    return not (np.ndim(job.alpha) or job.edge_weights or settings.is_weighted or has_penalty_rule)


def can_use_fast_path(job: Job, summary: Summary, is_assessed: bool) -> bool:
    """Return whether `job` is small, and requests no particular solution method.

    If the result `is_assessed`, the penalty must also be uniform.
    """
    settings = job.settings
    is_partitioned = settings.levels or settings.n_clusters or settings.needs_many_tasks
    needs_other_solver = settings.latent or settings.solver not in (AUTO, SWEEP.name)
    if is_partitioned or needs_other_solver or not settings.screen:
        return False
    if has_uniform_penalty(job):
        return summary.size <= PACKED_BLOCK_SIZE
    return summary.size <= MAX_NONUNIFORM_SIZE and not is_assessed


def solve_fast_path(
    alpha: float | Floats,
    settings: Settings,
    scaling: ProblemScaling,
    estimate: Estimate,
    problem: Problem | None,
) -> tuple[AssembledSolution, int, float] | None:
    """Return the solution, the iteration count and the volume, or None if the solve does not converge.

    The volume is Σ max(|S_ij| - Λ_ij, 0)² over i ≠ j, on the solvers' scale. `problem` supplies a
    penalty that is not uniform, and is otherwise None.
    """
    modeled_indices = scaling.modeled_indices
    full_range = slice(0, len(modeled_indices))
    factors = 1 / estimate.summary.scales[modeled_indices]
    covariance = estimate.make_scaled_covariance(modeled_indices, factors).compute_tile(
        full_range, full_range
    )
    np.fill_diagonal(covariance, scaling.diagonal)
    if problem:
        roots = np.sqrt(scaling.diagonal)
        alpha = problem.penalty.compute_tile(full_range, full_range).to_dense() * np.outer(roots, roots)
        np.fill_diagonal(alpha, 1)
    dense_solution = solve_if_small(covariance, alpha, settings.tol, settings.max_iter)
    if not dense_solution:
        return None
    rows, columns = np.divmod(np.flatnonzero(dense_solution.precision != 0), len(modeled_indices))
    values = dense_solution.precision[rows, columns] * (factors[rows] * factors[columns])
    precision = build_csr(modeled_indices[rows], modeled_indices[columns], values, scaling.n_variables)
    excess = np.maximum(np.abs(covariance) - alpha, 0)
    np.fill_diagonal(excess, 0)
    volume = float(excess**2 @ (1 / scaling.diagonal) @ (1 / scaling.diagonal))
    solution = AssembledSolution(
        precision=precision,
        block_precision=precision.copy(),
        labels=scaling.scatter_rows(dense_solution.labels, -1),
        cut=NO_CUT,
        known_objective=dense_solution.objective,
        unfactored=modeled_indices[:0],
        gap=dense_solution.gap,
        status="converged",
        loadings=np.empty((scaling.n_variables, 0)),
    )
    return (solution, dense_solution.n_iter, volume) if np.isfinite(values).all() else None
