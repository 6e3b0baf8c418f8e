"""How much more new samples vary than the training residuals, because the fit's parameters are estimates.

A new sample's deviation from the estimated mean, seasonal cycle and trend includes their error. And the
training residuals understate the variance, because those terms were fitted to them. Both effects grow with
the autocorrelation, for which each variable is taken to be an AR(1) series.
"""

import numpy as np

from dcq_dask.core.arrays import Floats

MAX_LEVERAGE = 0.5


def compute_variance_inflation_terms(
    autocorrelations: Floats,
    sample_sizes: Floats | float,
    season_count: int = 1,
    year_count: float = 1.0,
    confound_rank: int = 0,
    time_variance: float | None = None,
) -> Floats:
    """Return the rows a and b of the factor a + b t² for a sample at the time t from the trend's origin.

    `autocorrelations` are each variable's at lag 1. `season_count` is the number of parameters of the
    seasonal cycle, and `time_variance` is the variance of the training times, or None without a trend.
    """
    sizes = np.maximum(sample_sizes, 2)
    # Centering lowers a sample autocorrelation by (1 + 3 ρ) / n.
    rho = (autocorrelations + (1 + 3 * autocorrelations) / sizes).clip(0, (sizes - 1) / (sizes + 1))
    mean_variances = (1 + rho) / (1 - rho) / sizes
    # Within a year, a season's parameter averages consecutive samples, which count as at least one.
    seasonal_variances = np.minimum(season_count * mean_variances, 1 / year_count)
    level_variances = np.maximum(mean_variances, np.maximum(seasonal_variances, season_count / sizes))
    level_variances += confound_rank / sizes
    trend_variances = mean_variances * (time_variance is not None)
    leverages = (level_variances + trend_variances).clip(max=MAX_LEVERAGE)
    student_factors = 1 + (2 * (1 + rho**2) / (1 - rho**2) / sizes).clip(max=1)
    return (
        np.array([1 + level_variances, trend_variances / (time_variance or 1)])
        * student_factors
        / (1 - leverages)
    )
