"""A KKT check of a large result on sampled columns, with no factorization and none of the solvers' code."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

SAMPLED_COLUMN_COUNT = 16


def compute_max_violation(result, samples: np.ndarray, max_distance: float | None) -> float:
    """Return the largest violation of the optimality conditions in random columns of W = Θ⁻¹.

    With the penalties λ, the conditions are W_ij - S_ij = λ_ij sign(Θ_ij) where Θ_ij ≠ 0, and
    |W_ij - S_ij| ≤ λ_ij elsewhere. Each column of W is computed by conjugate gradients. If those do not
    converge, the result is infinite.
    """
    modeled = np.flatnonzero(result.labels >= 0)
    scaling = sparse.diags_array(result.scales[modeled])
    theta = (scaling @ result.precision[modeled][:, modeled] @ scaling).tocsr()
    standardized = (samples[:, modeled] - result.means[modeled]) / result.scales[modeled]
    columns_with_edges = np.flatnonzero(np.diff(theta.indptr) > 1)
    max_violation = 0.0
    for column in np.random.default_rng(0).choice(columns_with_edges, SAMPLED_COLUMN_COUNT):
        unit_vector = np.zeros(len(modeled))
        unit_vector[column] = 1
        preconditioner = sparse.diags_array(1 / theta.diagonal())
        inverse_column, error_code = cg(theta, unit_vector, rtol=1e-7, M=preconditioner)
        residuals = inverse_column - standardized.T @ standardized[:, column] / len(standardized)
        penalties = result.alpha * (1 - unit_vector)
        if max_distance:
            positions = result.variables.compute_positions().take(modeled)
            distances = np.linalg.norm(positions.points - positions.points[column], axis=1)
            penalties[distances > positions.to_euclidean_radius(max_distance) * (1 + 1e-7)] = np.inf
        signs = np.sign(theta @ unit_vector)
        support = signs != 0
        violations = np.abs(residuals) - penalties
        violations[support] = np.abs(residuals[support] - penalties[support] * signs[support])
        max_violation = max(max_violation, np.inf if error_code else violations.max())
    return float(max_violation)
