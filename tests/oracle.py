"""Slow reference solvers and optimality checks that share no code with the package.

`weights` is the p x p penalty matrix Λ, except in the joint functions, where it has one weight per group.
"""

import numpy as np


def compute_covariance(samples, standardize=True):
    """Return the sample covariance with the divisor n, or the correlation matrix if `standardize`."""
    centered = samples - samples.mean(axis=0)
    if standardize:
        centered = centered / centered.std(axis=0)
    return centered.T @ centered / len(centered)


def make_weights(alpha, size, penalize_diagonal=False):
    """Return the penalty matrix Λ for a scalar or matrix `alpha`."""
    if np.ndim(alpha):
        return np.asarray(alpha, float)
    weights = np.full((size, size), float(alpha))
    if not penalize_diagonal:
        np.fill_diagonal(weights, 0)
    return weights


def make_multipliers(squared_correlations, alpha, min_weight, distance_ratios=1.0):
    """Return the factors on alpha of a weighted fit, with a zero diagonal."""
    multipliers = (1 - squared_correlations) / (1 - alpha**2) * np.minimum(distance_ratios, 1)
    return np.maximum(multipliers, min_weight) * (1 - np.eye(len(multipliers)))


def _compute_log_det(matrix):
    """Return log det of `matrix`. Raise `LinAlgError` unless it is positive definite."""
    return 2 * np.log(np.linalg.cholesky(matrix).diagonal()).sum()


def _soft_threshold(values, thresholds):
    return np.sign(values) * np.maximum(np.abs(values) - thresholds, 0)


def _get_scaled_precision(result):
    """Return the dense precision of `result` on the scale that was solved."""
    return result.precision.toarray() * np.outer(result.scales, result.scales)


def compute_objective(precision, covariance, weights):
    """Return the graphical lasso objective. Raise unless `precision` is exactly symmetric and definite."""
    assert np.array_equal(precision, precision.T)
    support = precision != 0
    penalty = weights[support] @ np.abs(precision[support])
    return -_compute_log_det(precision) + (covariance * precision).sum() + penalty


def solve_admm(covariance, weights, gap=1e-11):
    """Return the optimal precision and its objective, by ADMM, to a duality gap of `gap` per variable."""
    size = len(covariance)
    deviations = np.sqrt(covariance.diagonal() + weights.diagonal())
    scale = np.outer(deviations, deviations)
    scaled_covariance = covariance / scale
    scaled_weights = weights / scale
    sparse = np.eye(size)
    multiplier = np.zeros((size, size))
    rho = 1.0
    for step in range(1, 200_000):
        values, vectors = np.linalg.eigh(rho * sparse - multiplier - scaled_covariance)
        dense = (vectors * (values + np.sqrt(values**2 + 4 * rho)) / (2 * rho)) @ vectors.T
        prox_input = (dense + dense.T) / 2 + multiplier / rho
        previous_sparse = sparse
        sparse = _soft_threshold(prox_input, scaled_weights / rho)
        multiplier = rho * (prox_input - sparse)
        if step % 20:
            continue
        dual_eigenvalues = np.linalg.eigvalsh(scaled_covariance + multiplier)
        if dual_eigenvalues[0] > 0 and np.linalg.eigvalsh(sparse)[0] > 0:
            objective = compute_objective(sparse, scaled_covariance, scaled_weights)
            if objective - np.log(dual_eigenvalues).sum() - size <= gap * size:
                return sparse / scale, objective + 2 * np.log(deviations).sum()
        primal_residual = np.linalg.norm(dense - sparse) / np.linalg.norm(sparse)
        dual_residual = rho * np.linalg.norm(sparse - previous_sparse) / (np.linalg.norm(multiplier) + 1e-9)
        if step < 5000:
            if primal_residual > 5 * dual_residual:
                rho *= 2
            elif dual_residual > 5 * primal_residual:
                rho *= 0.5
    raise AssertionError("The oracle did not converge.")


def assert_optimal(result, covariance, weights, tol=1e-6):
    """Assert that `result.gap` bounds the distance from the oracle's minimum, and is at most `tol` * p."""
    objective = compute_objective(_get_scaled_precision(result), covariance, weights)
    _, minimum = solve_admm(covariance, weights)
    assert result.converged
    assert abs(result.objective - objective) <= 1e-9 * max(1, abs(objective))
    assert objective - minimum - 1e-10 <= result.gap <= tol * len(covariance)
    assert result.gap >= 0


def assert_tightly_optimal(result, covariance, weights):
    """Assert a duality gap below 1e-4, for a fit with a small `tol` that is too large for `solve_admm`."""
    precision = _get_scaled_precision(result)
    assert result.converged
    objective = compute_objective(precision, covariance, weights)
    assert objective - compute_lower_bound(precision, covariance, weights) < 1e-4


def compute_kkt_violation(result, covariance, alpha):
    """Return the largest violation of the KKT conditions, for problems too large for `solve_admm`."""
    precision = _get_scaled_precision(result)
    difference = np.linalg.inv(precision) - covariance
    weights = make_weights(alpha, len(covariance))
    support = precision != 0
    support_violations = np.abs(difference[support] - weights[support] * np.sign(precision[support]))
    return max(support_violations.max(), (np.abs(difference) - weights).max())


def compute_latent_objective(sparse, low_rank, covariance, weights, mu):
    """Return the latent-variable objective. Raise unless `sparse - low_rank` is positive definite."""
    support = sparse != 0
    penalty = weights[support] @ np.abs(sparse[support]) + mu * low_rank.trace()
    return -_compute_log_det(sparse - low_rank) + (covariance * (sparse - low_rank)).sum() + penalty


def compute_latent_minimum(covariance, weights, mu, steps=20_000):
    """Return an upper bound on the latent-variable minimum, by ADMM on the precision and its two terms."""
    sparse = np.eye(len(covariance))
    low_rank = 0 * covariance
    multiplier = 0 * covariance
    for _ in range(steps):
        previous_sparse = sparse
        previous_low_rank = low_rank
        values, vectors = np.linalg.eigh(sparse - low_rank - multiplier - covariance)
        precision = (vectors * (values + np.sqrt(values**2 + 4)) / 2) @ vectors.T
        sparse = _soft_threshold(precision + low_rank + multiplier, weights)
        values, vectors = np.linalg.eigh(sparse - precision - multiplier)
        low_rank = (vectors * np.maximum(values - mu, 0)) @ vectors.T
        residual = precision - sparse + low_rank
        multiplier = multiplier + residual
        changes = (residual, sparse - previous_sparse, low_rank - previous_low_rank)
        if max(np.abs(change).max() for change in changes) < 1e-11:
            break
    return compute_latent_objective(sparse, low_rank, covariance, weights, mu)


def compute_lower_bound(precision, covariance, weights):
    """Return a lower bound on the minimum, from a feasible dual near the inverse of a good `precision`."""
    difference = np.clip(np.linalg.inv(precision) - covariance, -weights, weights)
    support = precision != 0
    difference[support] = weights[support] * np.sign(precision[support])
    return _compute_log_det(covariance + difference) + len(covariance)


def compute_joint_objective(precisions, covariances, alpha, beta, penalty, weights, pair_weights=1.0):
    """Return the joint graphical lasso objective, for the `penalty` "group" or "fused"."""
    stack = np.array(precisions)
    off_diagonal = pair_weights * (1 - np.eye(len(precisions[0])))
    coupling = np.sqrt((stack**2).sum(axis=0)) if penalty == "group" else np.abs(stack[1:] - stack[:-1])
    losses = [
        compute_objective(precision, covariance, 0 * off_diagonal)
        for precision, covariance in zip(stack, covariances, strict=True)
    ]
    l1_norm = (np.abs(stack) * off_diagonal).sum()
    return np.dot(weights, losses) + alpha * l1_norm + beta * (coupling * off_diagonal).sum()


def compute_joint_minimum(covariances, alpha, beta, penalty, weights, allowed=True, pair_weights=1.0):
    """Return an upper bound on the joint minimum, by consensus ADMM with one copy for each of three terms.

    `allowed` is a mask of the entries that may be nonzero, and `pair_weights` scales each pair's penalty.
    """
    group_count, size, _ = np.shape(covariances)
    weights = np.array(weights, float)[:, None, None]
    operator = np.eye(group_count) if penalty == "group" else np.diff(np.eye(group_count), axis=0)
    consensus_inverse = np.linalg.inv(2 * np.eye(group_count) + operator.T @ operator)
    off_diagonal = pair_weights * (1 - np.eye(size))
    thresholds = np.where(allowed, alpha * off_diagonal, np.inf)
    thresholds = np.where(off_diagonal > 0, thresholds, 0)
    stack = np.array([np.eye(size)] * group_count)
    multipliers = [0 * stack, 0 * stack, np.zeros((len(operator), size, size))]
    for _ in range(50_000):
        values, vectors = np.linalg.eigh(stack - multipliers[0] - weights * covariances)
        roots = (values + np.sqrt(values**2 + 4 * weights[:, 0])) / 2
        dense = (vectors * roots[:, None]) @ vectors.transpose(0, 2, 1)

        l1_input = stack - multipliers[1]
        sparse = l1_input - l1_input.clip(-thresholds, thresholds)

        coupling_input = np.tensordot(operator, stack, 1) - multipliers[2]
        norms = np.sqrt((coupling_input**2).sum(axis=0)) if penalty == "group" else np.abs(coupling_input)
        coupled = coupling_input * np.maximum(1 - beta * off_diagonal / (norms + 1e-300), 0)

        targets = [dense + multipliers[0], sparse + multipliers[1], coupled + multipliers[2]]
        previous_stack = stack
        rhs = targets[0] + targets[1] + np.tensordot(operator.T, targets[2], 1)
        stack = np.tensordot(consensus_inverse, rhs, 1)
        multipliers = [targets[0] - stack, targets[1] - stack, targets[2] - np.tensordot(operator, stack, 1)]
        if max(np.abs(stack - other).max() for other in (previous_stack, dense, sparse)) < 1e-10:
            symmetric = (sparse + sparse.transpose(0, 2, 1)) / 2
            return compute_joint_objective(
                symmetric, covariances, alpha, beta, penalty, weights.ravel(), pair_weights
            )
    raise AssertionError("The oracle did not converge.")
