"""The stored fields of a fitted model, and the unlabeled linear algebra that queries build on."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.events import Event, Status
from dcq_dask.core.options import Settings
from dcq_dask.core.resources import LOCAL_CAPACITY
from dcq_dask.core.threads import ThreadPool, limit_blas_threads
from dcq_dask.core.variables import AsRead, EdgeWeights, Variables, select_merged_duplicates
from dcq_dask.linalg.cholesky import factorize_sparse
from dcq_dask.linalg.sparse import (
    compute_inverse_quadratic_form,
    extract_submatrix,
    get_row_indices,
    scale_symmetric,
)
from dcq_dask.preprocessing.confounds import Confounding
from dcq_dask.preprocessing.normal_scores import NormalScores
from dcq_dask.preprocessing.pipeline import PreprocessingPipeline
from dcq_dask.preprocessing.regression import Climatology, read_climatology, read_confounding
from dcq_dask.preprocessing.step import State
from dcq_dask.results.gaussian import Gaussian
from dcq_dask.results.graphs.communities import find_communities
from dcq_dask.results.quality import Cut, Quality
from dcq_dask.results.selection import Selection


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """The base class of `Result`, whose docstring describes every field.

    Its methods take and return unlabeled arrays, in the units of `precision` and the input's variable order.
    """

    precision: sparse.csr_array
    loadings: Floats
    block_precision: sparse.csr_array
    labels: Indices
    cut: Cut
    known_objective: float
    unfactored: Indices
    gap: float
    status: Status
    alpha: float | Floats
    selection: Selection | None
    quality: Quality | None
    excluded: Indices
    copies: Indices | None
    variables: Variables
    means: Floats
    scales: Floats
    variances: Floats | None
    n_samples: int | None
    n_effective: float | None
    preprocessing_state: State
    observed: Indices | None
    settings: Settings
    fingerprint: str | None
    history: tuple[Event, ...]
    edge_weights: EdgeWeights | None
    reading: dict[str, Any]
    as_read: AsRead
    sources: tuple[str, ...]
    from_covariance: bool
    inflation_terms: Floats | None

    @cached_property
    def objective(self) -> float:
        """The value of -log det Θ + tr(SΘ) + the penalty, on the scale that was solved.

        If `unfactored` is not empty, the first access computes a sparse Cholesky factorization.
        """
        if not len(self.unfactored):
            return self.known_objective
        thread_count = self.settings.n_threads or os.cpu_count() or 1
        with limit_blas_threads(), ThreadPool(thread_count) as pool:
            factor = factorize_sparse(extract_submatrix(self.precision, self.unfactored), pool)
        return self.known_objective - factor.log_det if factor else np.inf

    @cached_property
    def preprocessing(self) -> PreprocessingPipeline:
        """The fitted preprocessing pipeline, which queries apply to raw data."""
        return PreprocessingPipeline.from_state(self.settings, self.preprocessing_state)

    @property
    def climatology(self) -> Climatology | None:
        """The seasonal cycle and the trend that preprocessing subtracted, or None."""
        return read_climatology(self.preprocessing_state)

    @property
    def confounding(self) -> Confounding | None:
        """The effects of the confounds that preprocessing subtracted, or None."""
        return read_confounding(self.preprocessing_state)

    @property
    def quantiles(self) -> Floats | None:
        """Each variable's sorted training values, of shape (n_quantiles, p). None unless ranks were used."""
        return self.preprocessing_state.get("quantiles")

    @cached_property
    def unit_factors(self) -> Floats:
        """Each variable's factor from the units of `precision` to the data's, which is 1 without ranks.

        After ranks, it is the standard deviation of the values divided by that of their normal scores.
        """
        factors = np.ones(self.variables.count)
        if normal_scores := self.preprocessing.get_step(NormalScores):
            stds = normal_scores.get_stds()
            assert self.variances is not None
            is_modeled = self.labels >= 0
            factors[is_modeled] = stds[is_modeled] / np.sqrt(self.variances[is_modeled])
        return factors[self.representatives]

    @property
    def converged(self) -> bool:
        """Whether `status` is "converged", which certifies that `gap` is at most `target`."""
        return self.status == "converged"

    @property
    def target(self) -> float:
        """The duality gap that convergence requires: `tol` times `n_modelled`."""
        return float(self.settings.tol * self.n_modelled)

    @property
    def n_modelled(self) -> int:
        """The number of variables that are not `excluded`."""
        return self.variables.count - len(self.excluded)

    @property
    def n_edges(self) -> int:
        """The number of nonzero entries above the diagonal of `precision`."""
        return int(self.precision.nnz - self.n_modelled) // 2

    @property
    def mean_degree(self) -> float:
        """The mean number of edges per modeled variable."""
        return 2 * self.n_edges / self.n_modelled

    @property
    def distinct_degree(self) -> float:
        """The mean degree without the duplicate variables in `copies`, which form cliques."""
        if self.copies is None:
            return self.mean_degree
        distinct_indices = np.setdiff1d(np.flatnonzero(self.labels >= 0), self.copies[:, 0])
        entry_count = extract_submatrix(self.precision, distinct_indices).nnz
        return float(entry_count / len(distinct_indices) - 1)

    @property
    def merged(self) -> Indices:
        """The rows of `copies` whose two variables have the same location, such as a pole of a grid.

        The variable in column 0 is excluded, and the variable in column 1 represents it in queries.
        """
        return select_merged_duplicates(self.copies, self.excluded)

    @cached_property
    def representatives(self) -> Indices:
        """The index of the variable that represents each variable: its own, unless it is `merged`."""
        indices = np.arange(self.variables.count)
        indices[self.merged[:, 0]] = self.merged[:, 1]
        return indices

    @property
    def rank(self) -> int:
        """The number of hidden factors, which is 0 for a fit without `latent`."""
        return int(self.loadings.shape[1])

    def __repr__(self) -> str:
        alpha = "matrix" if np.ndim(self.alpha) else f"{self.alpha:g}"
        return (
            f"<Result: {self.variables.count:,} variables, {self.n_edges:,} edges, alpha={alpha}, "
            f"gap={self.gap:.2g}, status={self.status}>"
        )

    def without_caches(self) -> Self:
        """Return a copy that is cheap to send to a worker: without factorizations, or a separate Θ̄."""
        return replace(self, block_precision=self.precision, history=())

    @cached_property
    def padded_precision(self) -> sparse.csr_array:
        """`precision` with a diagonal of 1 for the excluded variables, which makes it positive definite."""
        padding = (self.precision.diagonal() == 0).astype(float)
        return (self.precision + sparse.diags_array(padding)).tocsr()

    @cached_property
    def gaussian(self) -> Gaussian:
        """The distribution of the centered variables. The first access factorizes `padded_precision`."""
        distribution = Gaussian.from_precision(self.padded_precision, self.loadings)
        if not distribution:
            raise InputError("This result's precision has been modified, and is not positive definite.")
        return distribution

    @property
    def log_det(self) -> float:
        """The log-determinant of `precision` - UUᵀ over the modeled variables, where U is `loadings`."""
        return self.gaussian.log_det

    @property
    def patterns(self) -> Floats:
        """The matrix B of shape (p, rank) for which the covariance is inv(`precision`) + BBᵀ."""
        return self.gaussian.patterns

    def partial_correlation(self) -> sparse.csr_array:
        """Return the correlation of each pair, conditional on all other variables and any hidden factors.

        Returns
        -------
        csr_array of shape (p, p)
            -Θ_ij / sqrt(Θ_ii Θ_jj), with a unit diagonal and the sparsity pattern of `precision`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.partial_correlation().toarray().round(2).tolist()
        [[1.0, 0.6], [0.6, 1.0]]
        """
        correlations = -scale_symmetric(self.precision, self.padded_precision.diagonal() ** -0.5)
        is_diagonal = get_row_indices(correlations) == correlations.indices
        correlations.data[is_diagonal] = 1
        return correlations

    @cached_property
    def community_labels(self) -> Indices:
        """The Louvain community of each variable, or -1 if it is excluded. `communities` labels these."""
        return find_communities(self.partial_correlation(), self.labels >= 0, self.settings.random_state)

    def compute_dense_covariance(self, indices: Indices | None = None) -> Floats:
        """Return columns of the model's covariance. This is the unlabeled form of `covariance`.

        Parameters
        ----------
        indices : ndarray of shape (k,), optional
            The columns to compute. By default, all p.

        Returns
        -------
        ndarray of shape (p, k)
            The rows and columns of constant and entirely missing variables are 0.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.compute_dense_covariance().round(2).tolist()
        [[1.0, 0.6], [0.6, 1.0]]
        """
        variable_count = self.variables.count
        if indices is None:
            indices = np.arange(variable_count)
        required_bytes = 16 * variable_count * len(indices)
        LOCAL_CAPACITY.require_memory(required_bytes, "The dense covariance", "request fewer columns")
        columns = self.gaussian.compute_covariance_columns(self.representatives[indices])
        columns[self.excluded] = 0
        columns[self.merged[:, 0]] = columns[self.merged[:, 1]]
        return columns

    def multiply_by_covariance(self, columns: Floats) -> Floats:
        """Multiply by the model's covariance. This is the unlabeled form of `solve`.

        Parameters
        ----------
        columns : ndarray of shape (p, k)
            The rows of excluded variables are treated as 0.

        Returns
        -------
        ndarray of shape (p, k)

        Examples
        --------
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.multiply_by_covariance(np.ones((2, 1))).round(2).tolist()
        [[1.6], [1.6]]
        """
        return self.gaussian.solve(np.where(self.labels[:, None] >= 0, columns, 0))

    def multiply_by_precision(self, columns: Floats) -> Floats:
        """Multiply by `precision` - UUᵀ. This is the unlabeled form of `apply_precision`.

        Parameters
        ----------
        columns : ndarray of shape (p, k)
            The rows of excluded variables are treated as 0.

        Returns
        -------
        ndarray of shape (p, k)

        Examples
        --------
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.multiply_by_precision(np.full((2, 1), 1.6)).round(2).tolist()
        [[1.0], [1.0]]
        """
        columns = np.where(self.labels[:, None] >= 0, columns, 0)
        return self.precision @ columns - self.loadings @ (self.loadings.T @ columns)

    def compute_model_variances(self) -> Floats:
        """Return the diagonal of the model's covariance. This is the unlabeled form of `variance`.

        Returns
        -------
        ndarray of shape (p,)
            0 for a constant variable, and NaN for an entirely missing one.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[4.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.compute_model_variances().round(1).tolist()
        [4.0, 1.0]
        """
        excluded_variances = 0 * self.means  # NaN where the variable has no observed value.
        variances = np.where(self.labels >= 0, self.gaussian.variances, excluded_variances)
        return variances[self.representatives]

    def compute_sum_variance(self, weights: Floats, tol: float = 1e-7) -> float:
        """Return the variance of a weighted sum. This is the unlabeled form of `variance_of`.

        Parameters
        ----------
        weights : ndarray of shape (p,)
            The weights w. The weight of a `merged` variable is added to that of its representative.
        tol : float, default 1e-7
            The relative tolerance of the conjugate gradient method.

        Returns
        -------
        float
            wᵀΣw, where Σ is the model's covariance.

        Examples
        --------
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> round(result.compute_sum_variance(np.array([0.5, 0.5])), 2)
        0.8
        """
        if len(self.excluded):
            merged_weights = np.bincount(self.representatives, weights, len(weights))
            weights = np.where(self.labels >= 0, merged_weights, 0)
        if self.rank:
            return float(weights @ self.multiply_by_covariance(weights[:, None])[:, 0])
        return compute_inverse_quadratic_form(self.precision, weights, tol)

    def center_samples(self, preprocessed: Floats) -> Floats:
        """Subtract `means` from preprocessed samples, and set the excluded variables to 0.

        Parameters
        ----------
        preprocessed : ndarray of shape (n, p)
            NaN marks a missing value. An infinite value raises `InputError`.

        Returns
        -------
        ndarray of shape (n, p)
            Where a representative is missing, it takes the value of a `merged` duplicate that is observed.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4) + 10
        >>> centered = dcq.fit(samples, alpha=0.45).center_samples(samples)
        >>> abs(centered.mean(axis=0)).round(6).tolist()
        [0.0, 0.0, 0.0, 0.0]
        """
        centered = preprocessed - self.means
        duplicates, representatives = self.merged.T
        is_fillable = np.isnan(centered[:, representatives]) & ~np.isnan(centered[:, duplicates])
        rows, pairs = np.nonzero(is_fillable)
        centered[rows, representatives[pairs]] = centered[rows, duplicates[pairs]]
        centered[:, self.excluded] = 0
        self.reject_infinite_values(centered)
        return centered

    def reject_infinite_values(self, values: Floats) -> None:
        """Raise `InputError` if the (n, p) `values` are infinite for a modeled variable."""
        is_infinite = np.isinf(values).any(axis=0) & (self.labels[self.representatives] >= 0)
        self.variables.raise_if_any(is_infinite, "There are infinite values", "Replace them with NaN.")

    def compute_log_density(self, preprocessed: Floats) -> Floats:
        """Return the log-density of preprocessed samples. This is the unlabeled form of `log_likelihood`.

        Parameters
        ----------
        preprocessed : ndarray of shape (n, p)
            Missing values (NaN) are marginalized out, and excluded variables are ignored.

        Returns
        -------
        ndarray of shape (n,)
            In nats.

        Examples
        --------
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.compute_log_density(np.array([[0.0, np.nan]])).round(2).tolist()
        [-0.92]
        """
        log_densities = self.gaussian.compute_log_density(self.center_samples(preprocessed))
        # In `gaussian`, each excluded variable is a standard normal at 0. This cancels its density.
        return log_densities + len(self.excluded) * np.log(2 * np.pi) / 2
