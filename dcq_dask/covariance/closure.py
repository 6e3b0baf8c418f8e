"""Undo the negative correlation that closure induces: the division of each sample by its own size."""

from dataclasses import replace

import numpy as np

from dcq_dask.core.threads import make_slices
from dcq_dask.covariance.estimate import Estimate
from dcq_dask.covariance.moments import PANEL

CLOSURE_SHARES_PATH = "normalization/closure_shares"  # In the state of the preprocessing.


def correct_closure(estimate: Estimate) -> Estimate:
    """Return `estimate` with the correlations sqrt((1 - h_j) (1 - h_k)) R_jk + sqrt(h_j h_k).

    h is the share of each variance that a normalization removed along with the sizes. This returns that share
    to the variables as one common factor, which preserves the variances and semidefiniteness. An estimate
    without a normalization is returned unchanged.
    """
    shares = estimate.summary.preprocessing_state.get(CLOSURE_SHARES_PATH)
    if shares is None:
        return estimate
    factors = np.sqrt(1 - shares)
    loadings = np.nan_to_num(np.sqrt(shares * estimate.summary.variances * estimate.divisor))
    if not estimate.is_gram:
        return replace(estimate, scatter=np.vstack([estimate.scatter * factors, loadings]))
    scatter = np.empty_like(estimate.scatter)
    for rows in make_slices(len(scatter), PANEL):
        scatter[rows] = estimate.scatter[rows] * np.outer(factors[rows], factors)
        scatter[rows] += np.outer(loadings[rows], loadings)
    return replace(estimate, scatter=scatter)
