"""Represent a cluster by a Gram factor, and compute how adding or removing a row changes its trace norm.

A Gram factor has orthogonal rows, and the same Gram matrix G = XᵀX as the cluster's rows X. Because
s = ∫ log(1 + s²/t²) dt / π over t > 0, a row x adds ∫ log(1 + xᵀ(G + t²)⁻¹x) dt / π to the trace norm, which
needs no new decomposition.
"""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices

QUADRATURE_STEP = 0.7  # In log t.
QUADRATURE_MARGIN = 16  # In log t: how far the nodes extend below and above the scales of the data.


def _compute_smaller_gram(rows: Floats) -> Floats:
    """Return the smaller of XXᵀ and XᵀX, which have the same nonzero eigenvalues."""
    return rows @ rows.T if len(rows) <= rows.shape[1] else rows.T @ rows


def _is_above_rounding(eigenvalues: Floats) -> Indices:
    """Return the mask of the `eigenvalues` that exceed the rounding error of the largest."""
    return eigenvalues > 8 * np.spacing(eigenvalues.max(initial=0))


def compute_gram_factor(rows: Floats) -> Floats:
    """Return a matrix F of shape (rank, d) with orthogonal rows and FᵀF = XᵀX, where X is `rows`."""
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_smaller_gram(rows))
    if len(rows) <= rows.shape[1]:
        factor = eigenvectors.T @ rows
    else:
        factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
    return factor[_is_above_rounding(eigenvalues)]


def compute_trace_norm(*row_blocks: Floats) -> float:
    """Return the sum of the singular values of `row_blocks`, stacked vertically."""
    eigenvalues = np.linalg.eigvalsh(_compute_smaller_gram(np.concatenate(row_blocks)))
    return float(np.sqrt(eigenvalues[_is_above_rounding(eigenvalues)]).sum())


def compute_norm_increments(factor: Floats, rows: Floats, signs: Floats | float = 1.0) -> Floats:
    """Return the change in the trace norm of the cluster with the Gram factor `factor`, for each of `rows`.

    A row is added to the cluster if its entry of `signs` is 1, and removed from it if that is -1.
    """
    eigenvalues = np.einsum("ij,ij->i", factor, factor)
    squared_lengths = np.einsum("ij,ij->i", rows, rows)
    min_squared_scale = squared_lengths.mean() or 1
    max_squared_scale = squared_lengths.max(initial=0) + eigenvalues.sum() or 1
    min_log_scale, max_log_scale = np.log([min_squared_scale, max_squared_scale]) / 2
    log_nodes = np.arange(
        min_log_scale - QUADRATURE_MARGIN, max_log_scale + QUADRATURE_MARGIN, QUADRATURE_STEP
    )
    nodes = np.exp(log_nodes)
    squared_projections = (rows @ factor.T) ** 2 / eigenvalues
    # A row that is removed lies in the factor's row space, so its residual is only rounding error.
    squared_residuals = (squared_lengths - squared_projections.sum(axis=1)).clip(0) * (np.asarray(signs) > 0)
    # xᵀ(G + t²)⁻¹x, by row and node.
    quadratic_forms = squared_projections @ (1 / (eigenvalues[:, None] + nodes**2))
    quadratic_forms += squared_residuals[:, None] / nodes**2
    integrands = np.log1p((np.reshape(signs, (-1, 1)) * quadratic_forms).clip(np.spacing(1) - 1))
    return integrands @ nodes * QUADRATURE_STEP / np.pi
