"""A randomized certificate that a sparse matrix is positive definite, without a factorization.

The fill-in of a Cholesky factor can make it cost O(p³). Instead, let q be the Chebyshev polynomial of degree
k with |q| <= 1 on [a, c], for any 0 < a < c. Below a, q increases monotonically as its argument decreases.
So if A has an eigenvalue of 0 or less, with unit eigenvector v, then for any block of vectors X

    |q(A) X| >= q(0) |vᵀX|

For LANES Gaussian vectors, |vᵀX| < PROJECTION_THRESHOLD has a probability below 1e-15. Therefore
|q(A) X| < q(0) PROJECTION_THRESHOLD certifies definiteness, with that probability of error. The choice of a
and c affects only the degree k that is needed.
"""

from functools import partial

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import ThreadPool, check_cancelled, make_slices
from dcq_dask.linalg.matrix_kernels import LANES, apply_chebyshev_step
from dcq_dask.linalg.sparse import get_csr_arrays, scale_symmetric

PROJECTION_THRESHOLD = 0.025  # P(χ² with 8 degrees of freedom < t²) <= t⁸ / 384
INITIAL_INTERVAL_RATIO = 1e-2  # a / c in the first attempt.
NORM_CHECK_INTERVAL = 25  # Chebyshev steps between two evaluations of |q(A) X|.
PANEL = 4096  # Rows per work item of the thread pool.


def _bound_spectral_radius(matrix: sparse.csr_array) -> float:
    """Return the Collatz-Wielandt upper bound on the spectral radius of |A|, and therefore of A."""
    magnitudes = abs(matrix)
    vector = np.ones(matrix.shape[0])
    for _ in range(6):
        vector = magnitudes @ vector
    return float((magnitudes @ vector / vector).max())


def _apply_chebyshev_filter(
    matrix: sparse.csr_array, lower: float, upper: float, max_degree: int, pool: ThreadPool
) -> tuple[Floats | None, int]:
    """Compute q(A) X for the interval [`lower`, `upper`], at increasing degrees up to `max_degree`.

    Return None and the degree once definiteness is certified. Otherwise return q(A) X and the degree, early
    if its norm has grown 1,000-fold, which indicates an eigenvalue below `lower`.
    """
    size = matrix.shape[0]
    arrays = get_csr_arrays(matrix)
    current = np.random.default_rng(size).standard_normal((size, LANES))
    previous = np.zeros_like(current)
    initial_norm = float(np.linalg.norm(current))
    # x -> shift - scale * x maps the interval to [-1, 1].
    shift = (upper + lower) / (upper - lower)
    scale = 2 / (upper - lower)

    def advance_panel(factor: float, source: Floats, target: Floats, panel: slice) -> None:
        apply_chebyshev_step(*arrays, factor * shift, factor * scale, source, target, panel.start, panel.stop)

    for degree in range(1, max_degree + 1):
        factor = min(degree, 2.0)  # T_1 = x T_0, and then T_k+1 = 2 x T_k - T_k-1.
        pool.map(partial(advance_panel, factor, current, previous), make_slices(size, PANEL))
        current, previous = previous, current
        if degree % NORM_CHECK_INTERVAL == 0:
            check_cancelled()
            norm = float(np.linalg.norm(current))
            value_at_zero = np.cosh(degree * np.arccosh(shift))
            if norm < PROJECTION_THRESHOLD * value_at_zero:
                return None, degree
            if not norm < 1e3 * initial_norm:
                return current, degree
    return current, max_degree


def certify_definite(matrix: sparse.csr_array, max_products: int, pool: ThreadPool) -> bool:
    """Return True if the symmetric `matrix` is certified to be positive definite.

    False means that it is not definite, or too ill-conditioned for `max_products` matrix products.
    """
    diagonal = matrix.diagonal()
    if not ((diagonal > 0).all() and np.isfinite(matrix.data).all()):
        return False
    matrix = scale_symmetric(matrix, diagonal**-0.5)
    upper = 1.001 * _bound_spectral_radius(matrix)
    lower = INITIAL_INTERVAL_RATIO * upper
    remaining_products = max_products
    while 0 < lower < upper and remaining_products > 0:
        filtered, degree = _apply_chebyshev_filter(matrix, lower, upper, remaining_products, pool)
        if filtered is None:
            return True
        # The filter has amplified the eigenvectors of the smallest eigenvalues, so this estimates those.
        rayleigh_quotient = float(np.vdot(filtered, matrix @ filtered) / np.vdot(filtered, filtered))
        lower = 0.7 * rayleigh_quotient
        remaining_products -= degree
    return False
