"""The interface of a covariance estimator, which the option `correlation` selects."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import ThreadPool


class CovarianceEstimator(ABC):
    """A rule that computes S from preprocessed samples. Solvers read S by tiles, through `Estimate`."""

    name: ClassVar[str]
    """The value of `correlation` that selects the estimator."""
    uses_normal_scores: ClassVar[bool] = False
    """Whether the last preprocessing step replaces each variable by its normal scores."""
    uses_ordinal_scores: ClassVar[bool] = False
    """Whether the last preprocessing step replaces each category by the mean of a latent normal variable."""
    is_semidefinite: ClassVar[bool] = False
    """Whether S is XᵀX / n for centered, complete samples X.

    Such an S is computed by tiles from X or accumulated over chunks of rows, and it supports weights. Any
    other S comes from `compute_correlations`, is stored as a dense matrix, and may be indefinite.
    """

    def check_shape(self, sample_count: int, variable_count: int) -> None:  # noqa: B027
        """Raise `TooLargeError` if an input of this shape would take too long."""

    def count_matrices(self, has_missing_values: bool) -> int:
        """Return the number of p x p float64 arrays that `compute_correlations` holds at once."""
        return 1

    @abstractmethod
    def compute_correlations(self, samples: Floats, pool: ThreadPool) -> Floats:
        """Return the p x p correlations of n x p samples, each pair over the rows where neither is NaN.

        The samples are normal scores if `uses_normal_scores` is set. The diagonal must be 1, and a constant
        or entirely missing variable must have correlations of 0.
        """

    def compute_reliabilities(self, samples: Floats) -> Floats:
        """Return the share of each modeled variable's variance that its column of `samples` explains."""
        return np.ones(samples.shape[1])

    @abstractmethod
    def compute_standard_errors(self, correlations: Floats, sample_counts: Floats | float) -> Floats:
        """Return the asymptotic standard error of each correlation, for independent Gaussian samples."""
