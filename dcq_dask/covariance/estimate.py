"""The estimated covariance S that a fit uses, and the summary statistics of its input."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.variables import select_merged_duplicates
from dcq_dask.covariance.mode import Mode, compute_leading_mode
from dcq_dask.linalg.sparse import extract_submatrix
from dcq_dask.problems.covariance import Covariance, SampleCovariance, ScaledMatrix


@dataclass(frozen=True)
class Summary(Sized):
    """The statistics of the input that a result reports. Per-variable arrays include excluded variables."""

    excluded: Indices  # The indices of variables that are constant, entirely missing or merged.
    means: Floats
    scales: Floats  # The divisors of the variables: their standard deviations if standardized, and else 1.
    variances: Floats
    n_samples: int | None
    fingerprint: str | None  # The SHA-256 hash of the input, if it was computed.
    n_effective: float | None = None  # The effective sample size before the regressions, if not `n_samples`.
    preprocessing_state: dict[str, Any] = field(default_factory=dict)
    confound_rank: int = 0  # The degrees of freedom that the confounds used.
    time_rank: int = 0  # The degrees of freedom that the seasonal cycle and the trend used.
    observed: Indices | None = None  # With missing="pairwise", one row of packed bits per variable.
    copies: Indices | None = None  # One row (duplicate, original) per identical or negated variable.
    autocorrelations: Floats | None = None  # Of the preprocessed samples, at lag 1.
    inflation_terms: Floats | None = None  # See `compute_variance_inflation_terms`.

    @property
    def size(self) -> int:
        """The number of modeled variables."""
        return len(self.means) - len(self.excluded)

    @property
    def modeled_indices(self) -> Indices:
        """The indices of the variables that are not excluded, in ascending order."""
        all_indices = np.arange(len(self.means))
        return np.delete(all_indices, self.excluded) if len(self.excluded) else all_indices

    @property
    def merged(self) -> Indices:
        """The rows of `copies` whose duplicate is excluded, and so is modeled by its original."""
        return select_merged_duplicates(self.copies, self.excluded)

    @property
    def median_variance(self) -> float:
        """The median variance of the modeled variables after division by `scales`, or 1 if there are none."""
        if not self.size:
            return 1.0
        return float(np.median((self.variances / self.scales**2)[self.modeled_indices]))

    def _discount_sample_size(self, regression_rank: int) -> float | None:
        """Return the effective sample size, reduced by the fraction `regression_rank` / `n_samples`."""
        sample_size = self.n_effective or self.n_samples
        if regression_rank and sample_size and self.n_samples:
            return sample_size * max(self.n_samples - regression_rank, 1) / self.n_samples
        return sample_size

    @property
    def effective_sample_size(self) -> float | None:
        """The equivalent number of independent samples, after regressing out the confounds."""
        return self._discount_sample_size(self.confound_rank)

    @property
    def degrees_of_freedom(self) -> float | None:
        """The equivalent number of independent samples, after regressing out confounds, seasons and trend."""
        return self._discount_sample_size(self.time_rank + self.confound_rank)


@dataclass(frozen=True)
class Estimate(Sized):
    """A covariance S of all input variables, stored as a p x p matrix or as the centered samples.

    S is `scatter / divisor` if `is_gram`, and otherwise `scatter.T @ scatter / divisor`.
    """

    scatter: Floats
    is_gram: bool
    divisor: int
    summary: Summary
    is_semidefinite: bool = True  # Whether S is known to be positive semidefinite.

    def with_summary(self, **changes: Any) -> "Estimate":
        """Return a copy in which these fields of `summary` are replaced."""
        return replace(self, summary=replace(self.summary, **changes))

    def make_scaled_covariance(self, variables: Indices, factors: Floats) -> Covariance:
        """Return D S[variables][:, variables] D for D = diag(factors), in the form that solvers read."""
        factors = factors / np.sqrt(self.divisor)
        if self.is_gram:
            return ScaledMatrix(self.scatter, variables, factors)
        scores = np.ascontiguousarray(self.scatter.T[variables])
        scores *= factors[:, None]
        return SampleCovariance(scores)

    def compute_trace(self, precision: sparse.csr_array, loadings: Floats) -> float:
        """Return tr(S (precision - loadings loadingsᵀ)), where both are in the data's units."""
        modeled_indices = np.flatnonzero(precision.diagonal())
        covariance = self.make_scaled_covariance(modeled_indices, np.ones(len(modeled_indices)))
        loadings = loadings[modeled_indices]
        low_rank_term = float(np.vdot(loadings, covariance.multiply(loadings))) if loadings.size else 0.0
        return covariance.compute_trace(extract_submatrix(precision, modeled_indices)) - low_rank_term

    def multiply_scaled(self, factors: Floats, vector: Floats) -> Floats:
        """Return D S D @ vector for D = diag(factors). `factors` must be 0 at the excluded variables."""
        factors = factors / np.sqrt(self.divisor)
        product = self.scatter @ (factors * vector)
        if not self.is_gram:
            product = product @ self.scatter
        return factors * product

    def compute_correlations(self, rows: Indices, columns: Indices) -> Floats:
        """Return the correlation of each pair of variables (rows[k], columns[k])."""
        norms = np.sqrt(self.summary.variances * self.divisor)
        if self.is_gram:
            products = self.scatter[rows, columns]
        else:
            products = np.einsum("ij,ij->j", self.scatter[:, rows], self.scatter[:, columns])
        return products / norms[rows] / norms[columns]

    def compute_leading_mode(self) -> Mode:
        """Return the leading principal component of the modeled variables, after division by `scales`."""
        summary = self.summary
        factors = 1 / summary.scales
        factors[summary.excluded] = 0
        variances = summary.variances / summary.scales**2
        variances[summary.excluded] = 0
        return compute_leading_mode(partial(self.multiply_scaled, factors), variances)
