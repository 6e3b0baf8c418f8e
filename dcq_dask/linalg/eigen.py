"""A matrix-free block Davidson solver for a few leading eigenpairs, meant for warm starts.

SciPy's LOBPCG warns whenever it stops before convergence, which is the normal use here.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from dcq_dask.core.arrays import Floats

MatrixProduct = Callable[[Floats], Floats]  # Multiplies a block of columns by a matrix.


class Eigenpairs(NamedTuple):
    """Approximate solutions of the generalized eigenproblem AX = BXΛ."""

    values: Floats  # In descending order.
    vectors: Floats  # X, with XᵀBX = I.
    products: Floats  # AX


def _orthonormalize_against(candidates: Floats, basis: Floats) -> Floats:
    """Return an orthonormal basis for the part of `candidates` that is orthogonal to the orthonormal `basis`.

    Numerically dependent directions are dropped, so the result may have fewer columns, or none.
    """
    candidates = candidates / np.linalg.norm(candidates, axis=0).clip(1e-300)
    for min_eigenvalue in (1e-13, 0.1):  # The second pass corrects the rounding error of the first.
        candidates = candidates - basis @ (basis.T @ candidates)
        eigenvalues, rotation = np.linalg.eigh(candidates.T @ candidates)
        is_independent = eigenvalues > min_eigenvalue
        candidates = candidates @ (rotation[:, is_independent] / np.sqrt(eigenvalues[is_independent]))
    return candidates


def compute_leading_eigenpairs(
    multiply_a: MatrixProduct,
    initial_vectors: Floats,
    max_steps: int,
    multiply_b: MatrixProduct = lambda columns: columns,
    preconditioner: Callable[[Floats], Floats] | None = None,
    has_converged: Callable[[Floats, Floats], bool] | None = None,
) -> Eigenpairs:
    """Approximate the largest eigenpairs of AX = BXΛ, one per independent column of `initial_vectors`.

    Each step extends the search subspace by the residuals. `preconditioner(values)` approximates the diagonal
    of λB - A, with one column per eigenvalue λ. The iteration stops before `max_steps` once
    `has_converged(values, residual_norms)` is true.
    """
    basis = _orthonormalize_against(initial_vectors, initial_vectors[:, :0])
    pair_count = basis.shape[1]
    a_basis = multiply_a(basis)
    b_basis = multiply_b(basis)
    for step in range(max_steps + 1):
        values, coefficients = eigh(basis.T @ a_basis, basis.T @ b_basis, check_finite=False)
        values = values[::-1][:pair_count]
        coefficients = np.ascontiguousarray(coefficients[:, ::-1])
        products = a_basis @ coefficients[:, :pair_count]
        residuals = products - b_basis @ (coefficients[:, :pair_count] * values)
        if step == max_steps:
            break
        if has_converged and has_converged(values, np.linalg.norm(residuals, axis=0)):
            break
        if preconditioner:
            residuals = residuals / preconditioner(values)
        directions = _orthonormalize_against(residuals, basis)
        if not directions.size:
            break
        if basis.shape[1] > 3 * pair_count:  # Restart from the leading Ritz vectors.
            rotation = np.linalg.qr(coefficients[:, : 2 * pair_count])[0]
            basis = basis @ rotation
            a_basis = a_basis @ rotation
            b_basis = b_basis @ rotation
        basis = np.hstack([basis, directions])
        a_basis = np.hstack([a_basis, multiply_a(directions)])
        b_basis = np.hstack([b_basis, multiply_b(directions)])
    return Eigenpairs(values, basis @ coefficients[:, :pair_count], products)
