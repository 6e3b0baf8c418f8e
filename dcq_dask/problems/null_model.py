"""Expected statistics of a fit to independent Gaussian noise, as a baseline for counting false edges."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from dcq_dask.core.arrays import Floats, Indices

SAMPLED_PAIR_COUNT = 512
DEGREE_SATURATION = 2.6  # As alpha decreases, the mean degree on noise saturates near this multiple of n.
_PAIR_INDICES = np.arange(SAMPLED_PAIR_COUNT)
_GOLDEN_RATIO_SEQUENCE = _PAIR_INDICES * (np.sqrt(5) - 1) / 2 % 1  # Low-discrepancy points in [0, 1).


class PenaltySample(NamedTuple):
    """The weights Λ_ij at the pairs of `sample_pairs`, on the correlation scale."""

    weights: Floats
    allowed_fraction: float = 1.0  # The fraction of all pairs that they represent. The others are forbidden.


@lru_cache(1)
def sample_pairs(size: int) -> tuple[Indices, Indices]:
    """Return the rows and columns of off-diagonal entries that cover a matrix of `size` >= 2 evenly."""
    rows = _PAIR_INDICES * size // SAMPLED_PAIR_COUNT
    offsets = (_GOLDEN_RATIO_SEQUENCE * (size - 1)).astype(int)
    return rows, (rows + 1 + offsets) % size


def _compute_z_scores(correlations: Floats, sample_count: float) -> Floats:
    """Return the standard normal values with the same tail probability as these sample correlations."""
    squares = np.minimum(correlations, 1 - 1e-16) ** 2
    return np.where(correlations < 1, np.sqrt(-max(sample_count - 2.5, 0.25) * np.log1p(-squares)), 40.0)


def estimate_null_edge_count(sample: PenaltySample, size: int, sample_count: float) -> float:
    """Return the expected number of edges in a fit of `size` independent variables.

    In a sparse graph, each correlation above its weight is an edge. In a denser one, edges explain part of
    the other correlations, so the mean degree saturates at DEGREE_SATURATION * `sample_count`.
    """
    tail_probability = float(ndtr(-_compute_z_scores(sample.weights, sample_count)).mean())
    threshold_degree = (size - 1) * sample.allowed_fraction * 2 * tail_probability
    return size / 2 * threshold_degree / (1 + threshold_degree / (DEGREE_SATURATION * sample_count))


def estimate_null_volume(sample: PenaltySample, size: int, sample_count: float) -> float:
    """Return the expectation of Σ_{i≠j} max(|S_ij| - Λ_ij, 0)² for `size` independent variables."""
    z = _compute_z_scores(sample.weights, sample_count)
    tail_moments = (1 + z**2) * ndtr(-z) - z * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)  # E max(Z - z, 0)²
    slopes = 1 - np.minimum(sample.weights, 1) ** 2  # sqrt(n) times the derivative of the correlation by z.
    mean_moment = float((tail_moments * slopes**2).mean())
    return size * (size - 1) * sample.allowed_fraction * 2 * mean_moment / sample_count


def estimate_null_max_eigenvalue(size: int, sample_count: float) -> float:
    """Return the Marchenko-Pastur edge: the top eigenvalue of the sample correlation of independent noise."""
    return (1 + (size / sample_count) ** 0.5) ** 2
