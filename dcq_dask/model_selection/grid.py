"""The noise floor, and the grid of alphas that a search descends."""

import math

import numpy as np

from dcq_dask.covariance.estimate import Summary

NOISE_FLOOR_DESCRIPTION = "the noise floor, sqrt(log p / n)"
MIN_ALPHA_RATIO = 1e-3  # No search goes below this fraction of alpha_max.
INITIAL_LOG_ODDS = 3.9  # Of (alpha / alpha_max)², at the first alpha below alpha_max.
LOG_ODDS_STEP = 0.65


def compute_noise_floor(summary: Summary) -> float:
    """Return sqrt(log p / n) times the median variance, or 0 if the effective sample size n is unknown.

    That is the order of a variable's largest sample covariance with p independent variables.
    """
    sample_size = summary.effective_sample_size
    if not sample_size:
        return 0.0
    return summary.median_variance * math.sqrt(math.log(max(summary.size, 1)) / sample_size)


def build_alpha_grid(alpha_max: float, alpha_min: float) -> list[float]:
    """Return alphas from `alpha_max` down to `alpha_min`, evenly spaced in logit((alpha / alpha_max)²).

    The steps are short near `alpha_max`, where a smooth field gains its edges, and tend to a ratio of 0.72.
    `alpha_min` is raised to at least `MIN_ALPHA_RATIO * alpha_max`.
    """
    alpha_min = max(alpha_min, MIN_ALPHA_RATIO * alpha_max)
    negative_log_odds = np.arange(-INITIAL_LOG_ODDS, -2 * math.log(MIN_ALPHA_RATIO), LOG_ODDS_STEP)
    alphas = alpha_max / np.sqrt(1 + np.exp(negative_log_odds))
    interior_alphas = alphas[alphas > 1.03 * alpha_min].tolist()
    return [alpha_max, *interior_alphas, alpha_min] if alpha_min < alpha_max else [alpha_min]


MAX_GRID_SIZE = len(build_alpha_grid(1.0, 0.0))
