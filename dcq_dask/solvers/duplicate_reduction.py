"""Solving a problem with many identical or negated variables by reducing each group of them to its mean.

By symmetry, W has one off-diagonal value w within a group g of m duplicates. The group's mean then has the
variance (1 + (m - 1) w) / m, and the means form an ordinary problem whose optimal precision is T. The
differences within a group add (m - 1) log(1 - w) to the dual objective. So w is at its lower bound in the
dual box, unless 1 - w would then exceed m / T_gg.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.sparse import scale_symmetric
from dcq_dask.problems.base import Problem
from dcq_dask.problems.penalty import UniformPenalty

MIN_GROUP_SIZE = 200  # Sweeps converge fast enough if all groups are smaller.
MAX_NEWTON_STEPS = 12


def _find_groups(group_ids: Indices) -> tuple[Indices, Indices, Indices]:
    """Return each group's first variable, each variable's group index, and each group's size."""
    _, first_variables, group_indices, group_sizes = np.unique(
        group_ids, return_index=True, return_inverse=True, return_counts=True
    )
    return first_variables, group_indices, group_sizes


def has_many_duplicates(problem: Problem) -> bool:
    """Return whether a group has `MIN_GROUP_SIZE` duplicates, and all duplicates are interchangeable.

    They are interchangeable only if they also have equal penalty weights.
    """
    penalty = problem.penalty
    if problem.duplicate_group_ids is None or not isinstance(penalty, UniformPenalty):
        return False
    first_variables, group_indices, group_sizes = _find_groups(problem.duplicate_group_ids)
    if group_sizes.max() < MIN_GROUP_SIZE:
        return False
    return np.allclose(penalty.factors, penalty.factors[first_variables][group_indices], rtol=1e-9, atol=0)


def _build_means_problem(representatives: Problem, variances: Floats) -> Problem:
    """Return the problem on the group means, which have these `variances`, scaled to a unit diagonal.

    `representatives` is the original problem restricted to one variable of each group.
    """
    assert isinstance(representatives.penalty, UniformPenalty)
    factors = variances**-0.5
    penalty = replace(representatives.penalty, factors=representatives.penalty.factors * factors)
    covariance = representatives.covariance.rescale(factors)
    return replace(representatives, covariance=covariance, penalty=penalty, duplicate_group_ids=None)


def solve_via_group_means(problem: Problem, solve: Callable[[Problem], sparse.csr_array]) -> sparse.csr_array:
    """Return the optimal Θ of `problem`, without a certificate.

    `solve` must return the optimal Θ of a problem without duplicates.
    """
    assert problem.duplicate_group_ids is not None
    first_variables, group_indices, group_sizes = _find_groups(problem.duplicate_group_ids)
    has_duplicates = group_sizes > 1
    variables = np.arange(problem.size)
    last_variables = np.zeros_like(first_variables)
    np.maximum.at(last_variables, group_indices, variables)
    covariances = problem.covariance.compute_entries(first_variables, last_variables)
    weights = problem.penalty.compute_entries(first_variables, last_variables)
    min_w = np.where(has_duplicates, np.abs(covariances) - weights, 0).clip(-0.5 / group_sizes)

    next_w = min_w
    for _ in range(MAX_NEWTON_STEPS):
        w = next_w
        variances = (1 + (group_sizes - 1) * w) / group_sizes
        means_precision = solve(_build_means_problem(problem.take(first_variables), variances))
        means_precision = scale_symmetric(means_precision, variances**-0.5)
        # A Newton step on 1 - w = m / T_gg, in which 1 / T_gg has slope 1 in the variance of the mean.
        next_w = np.maximum(variances - 1 / means_precision.diagonal(), min_w) * has_duplicates
        if np.abs((next_w - w) * group_sizes).max() < 1e-7:
            break

    # Θ = E C Eᵀ + D, where E is `expansion`, C is `group_terms`, and D holds the `diagonal_terms`.
    diagonal_terms = np.where(has_duplicates, 1 / (1 - w), means_precision.diagonal())
    group_terms = scale_symmetric(means_precision, 1 / group_sizes)
    has_internal_edges = has_duplicates & (w == min_w)
    internal_edge_values = group_terms.diagonal() - diagonal_terms / group_sizes
    group_terms.setdiag(np.where(has_internal_edges, internal_edge_values, 0))
    group_terms.eliminate_zeros()
    signs = np.sign(problem.covariance.compute_entries(variables, first_variables[group_indices]))
    expansion = sparse.csr_array((signs, (variables, group_indices)))
    precision = expansion @ group_terms @ expansion.T + sparse.diags_array(diagonal_terms[group_indices])
    return precision.tocsr().sorted_indices()
