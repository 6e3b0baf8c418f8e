"""Pearson's correlation, of the values or of their normal scores."""

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import ThreadPool
from dcq_dask.covariance.estimator import CovarianceEstimator
from dcq_dask.covariance.pairwise import compute_pairwise_correlations


class Pearson(CovarianceEstimator):
    """The sample covariance."""

    name = "pearson"
    is_semidefinite = True

    def compute_correlations(self, samples: Floats, pool: ThreadPool) -> Floats:
        return compute_pairwise_correlations(samples, pool)

    def compute_standard_errors(self, correlations: Floats, sample_counts: Floats | float) -> Floats:
        return (1 - correlations**2) / np.sqrt(sample_counts)


class NormalScoresPearson(Pearson):
    """The sample covariance of the normal scores, which is asymptotically efficient for Gaussian data."""

    name = "normal-scores"
    uses_normal_scores = True
