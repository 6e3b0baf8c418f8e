"""The partition function Z(m, n): the integral of exp(-‖X‖_*) over all m x n matrices.

For m ≤ n the singular values have a density proportional to Π s^(n - m) e^(-s) Π |s_i² - s_j²|. By de
Bruijn's formula its integral is the Pfaffian of A_ij = ∬ sign(y - x) f_i(x) f_j(y), where f_i(x) is
x^(n - m) e^(-x) times any monic polynomial of degree i in x². Monomials give incomplete beta functions, and a
matrix that is too ill-conditioned for float64. The polynomials that make the f_i orthogonal give a
well-conditioned one.
"""

from functools import lru_cache

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.interpolate import make_interp_spline
from scipy.special import gammaln, multigammaln, sici

from dcq_dask.core.arrays import Floats

MIN_QUADRATURE_STEP = 0.4  # Used for nearly square matrices, whose singular values are closest together.
KNOT_GROWTH_FACTOR = 1.2  # The distances between the spline's knots grow geometrically by this factor.
MIN_EXPONENT = -200  # Exponents are clipped here, because arithmetic on subnormal numbers is slow.


def _build_quadrature(m: int, n: int) -> tuple[Floats, Floats]:
    """Return nodes and weights that cover the singular values of an m x n matrix, for m ≤ n.

    The nodes are evenly spaced in t, where x = log(1 + e^t), so that the integrand has no boundary at x = 0.
    """
    half_width = 3 * np.sqrt(m * n) + 12 * np.sqrt(n)
    t_min = n - half_width if n > half_width else -36.0
    step_factor = np.sqrt((n - m) / m) / 2 if t_min > 0 else 1
    step = MIN_QUADRATURE_STEP * max(1, step_factor)
    node_count = next_fast_len(int((n + half_width + 40 - t_min) / step), real=True)
    t = t_min + step * np.arange(node_count)
    return np.logaddexp(0, t), step * np.exp(-np.logaddexp(0, -t))


def _build_orthonormal_basis(m: int, n: int, nodes: Floats, weights: Floats) -> tuple[Floats, float]:
    """Return the orthonormal f_i times sqrt(weights), of shape (m, len(nodes)), and Σ log ‖monic f_i‖.

    The functions come from Stieltjes's three-term recurrence. Each node keeps a separate exponent, because
    e^(-x) underflows.
    """
    exponents = (n - m) * np.log(nodes) - nodes + np.log(weights) / 2
    log_norm = float(exponents.max())
    exponents -= log_norm
    basis = np.empty((m, len(nodes)))
    previous = np.zeros(len(nodes))
    current = np.ones(len(nodes))
    log_norm_sum = 0.0
    for degree in range(m):
        if degree % 4 == 0:  # Move the growth of the polynomials into the exponents.
            magnitudes = np.abs(previous) + np.abs(current)
            previous = previous / magnitudes
            current = current / magnitudes
            exponents = exponents + np.log(magnitudes)
            scales = np.exp(exponents.clip(MIN_EXPONENT))
        values = current * scales
        norm = float(np.linalg.norm(values))
        basis[degree] = values / norm
        current = current / norm
        log_norm += np.log(norm)
        log_norm_sum += log_norm
        mean_square = basis[degree] ** 2 @ nodes**2
        previous, current = current, (nodes**2 - mean_square) * current - norm * previous
    return basis, log_norm_sum


@lru_cache(4096)
def compute_log_partition(row_count: int, column_count: int) -> float:
    """Return log Z(row_count, column_count), as the Pfaffian that the module's docstring describes."""
    m, n = sorted((row_count, column_count))
    if not m:
        return 0.0
    nodes, weights = _build_quadrature(m, n)
    basis, log_norm_sum = _build_orthonormal_basis(m, n, nodes, weights)
    basis *= np.sqrt(weights)
    # For samples of smooth functions, convolution with sign(x) has the discrete kernel 2 Si(π k) / π.
    node_count = len(nodes)
    sign_kernel = 2 / np.pi * sici(np.pi * np.r_[:node_count, -node_count:0])[0]
    convolved = irfft(rfft(basis, 2 * node_count) * rfft(sign_kernel))[:, :node_count]
    matrix = basis @ convolved.T
    if m % 2:  # A Pfaffian needs an even order, so de Bruijn's formula borders the matrix with the ∫ f_i.
        border = basis.sum(axis=1, keepdims=True)
        matrix = np.block([[matrix, border], [-border.T, np.zeros((1, 1))]])
    log_singular_vector_volume = (
        m * np.log(2) + m * (m + n) / 2 * np.log(np.pi) - multigammaln(m / 2, m) - multigammaln(n / 2, m)
    )
    log_pfaffian = np.linalg.slogdet(matrix)[1] / 2
    return float(log_singular_vector_volume + log_norm_sum + log_pfaffian)


def _approximate_log_partition(row_counts: Floats, column_count: int) -> Floats:
    """Return log Z for each of `row_counts`, as if all singular values of a matrix were equal.

    The error is small, and is smooth in the row count on either side of `column_count`.
    """
    entry_counts = row_counts * column_count
    log_ball_volumes = entry_counts / 2 * np.log(np.pi) - gammaln(entry_counts / 2 + 1)
    ranks = np.minimum(row_counts, column_count)
    return log_ball_volumes + gammaln(entry_counts + 1) - entry_counts / 2 * np.log(ranks)


def compute_log_partition_table(max_row_count: int, column_count: int) -> Floats:
    """Return log Z(n, column_count) for each n from 0 to `max_row_count`.

    Exact values are computed at knots, which are densest near n = 1 and n = `column_count`. Between them, a
    quintic spline on each side of `column_count` interpolates the error of `_approximate_log_partition`.
    """
    table = np.zeros(max_row_count + 1)
    offsets = np.unique(np.rint(KNOT_GROWTH_FACTOR ** np.arange(200)).astype(int)) - 1
    for first, last in ((1, min(max_row_count, column_count)), (column_count, max_row_count)):
        row_counts = np.arange(first, last + 1)
        end_knots = last - offsets[offsets > last // 16]
        knots = np.concatenate(
            [1 + offsets, column_count - offsets, column_count + offsets, end_knots, [last]]
        )
        knots = np.unique(knots)
        knots = knots[(knots >= first) & (knots <= last)]
        exact_values = np.array([compute_log_partition(int(knot), column_count) for knot in knots])
        if len(knots) < len(row_counts):
            errors = exact_values - _approximate_log_partition(knots, column_count)
            spline = make_interp_spline(knots, errors, 5)
            table[row_counts] = spline(row_counts) + _approximate_log_partition(row_counts, column_count)
        table[knots] = exact_values
    return table
