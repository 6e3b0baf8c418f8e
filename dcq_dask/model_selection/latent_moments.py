"""Held-out scores of polychoric fits, from the polychoric correlations of the held-out samples.

The scores of the categories correlate less than their latent variables do. Their own log-density would
therefore favor a model that shrinks every edge too much.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.options import Settings
from dcq_dask.core.threads import ThreadPool
from dcq_dask.covariance.registry import get_estimator
from dcq_dask.results.gaussian import Gaussian


class LatentMoments(NamedTuple):
    """The covariance of the latent variables of some samples."""

    covariance: Floats
    information_ratio: float  # The number of Gaussian samples that one of the samples is equivalent to.

    def compute_log_density(self, model: Gaussian) -> float:
        """Return the mean log-density of the latent variables under `model`."""
        low_rank_term = np.vdot(model.loadings, self.covariance @ model.loadings)
        trace = model.precision.multiply(self.covariance).sum() - low_rank_term
        return float(model.log_det - trace - len(self.covariance) * np.log(2 * np.pi)) / 2


def estimate_latent_moments(settings: Settings, samples: Floats, variances: Floats) -> LatentMoments | None:
    """Return the moments of preprocessed `samples` at these `variances`, or None if no fit is polychoric."""
    estimator = get_estimator(settings)
    if not estimator.uses_ordinal_scores:
        return None
    deviations = np.sqrt(variances)
    covariance = estimator.compute_correlations(samples, ThreadPool(1)) * np.outer(deviations, deviations)
    return LatentMoments(covariance, float(estimator.compute_reliabilities(samples).mean() ** 2))
