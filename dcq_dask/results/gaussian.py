"""A zero-mean Gaussian whose precision is a sparse matrix minus an optional low-rank term."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled
from dcq_dask.linalg.cholesky import Cholesky, factorize_sparse


def compute_squared_distances(precision: sparse.csr_array, rows: Floats) -> Floats:
    """Return the squared Mahalanobis distance xᵀΘx of each row x of an (n, p) array."""
    return np.einsum("ij,ji->i", rows, precision @ rows.T)


class Gaussian:
    """The distribution N(0, K⁻¹) with K = A - UUᵀ, for a sparse `precision` A and (p, rank) `loadings` U.

    By the Woodbury identity, the covariance is A⁻¹ + BBᵀ with B = A⁻¹UL⁻ᵀ, where L is the Cholesky factor
    of the capacitance matrix I - UᵀA⁻¹U. Neither K nor the covariance is formed as a dense matrix.
    """

    def __init__(self, precision: sparse.csr_array, loadings: Floats, factor: Cholesky) -> None:
        """Take the Cholesky `factor` of `precision`. Raise `LinAlgError` unless K is positive definite."""
        self.precision = precision
        self.loadings = loadings
        self._factor = factor
        self._solved_loadings = factor.solve(loadings) if loadings.size else loadings
        capacitance = np.eye(loadings.shape[1]) - loadings.T @ self._solved_loadings
        self._capacitance_factor = np.linalg.cholesky(capacitance)
        self.log_det = factor.log_det + 2 * float(np.log(self._capacitance_factor.diagonal()).sum())

    @staticmethod
    def from_precision(precision: sparse.csr_array, loadings: Floats) -> "Gaussian | None":
        """Factorize `precision` and return the distribution, or None if K is not positive definite."""
        factor = factorize_sparse(precision)
        if not factor:
            return None
        try:
            return Gaussian(precision, loadings, factor)
        except np.linalg.LinAlgError:
            return None

    @cached_property
    def patterns(self) -> Floats:
        """B, of shape (p, rank): the covariance of each variable with each hidden factor."""
        return np.linalg.solve(self._capacitance_factor, self._solved_loadings.T).T

    def compute_covariance_columns(self, indices: Indices) -> Floats:
        """Return the columns of the covariance at `indices`, with shape (p, len(indices))."""
        columns = np.zeros((len(self.loadings), len(indices)))
        self._factor.write_inverse(indices, columns)
        if self.loadings.size:
            columns += self.patterns @ self.patterns[indices].T
        return columns

    def solve(self, columns: Floats) -> Floats:
        """Return K⁻¹ `columns`, which is the covariance times a (p, k) array."""
        return self._factor.solve(columns) + self.patterns @ (self.patterns.T @ columns)

    @cached_property
    def variances(self) -> Floats:
        """The diagonal of the covariance, of shape (p,)."""
        return self._factor.compute_inverse_diagonal() + (self.patterns**2).sum(axis=1)

    def compute_log_density(
        self, rows: Floats, on_conditional: Callable[["Conditional"], None] | None = None
    ) -> Floats:
        """Return the log-density of the observed values of each row, marginalizing over missing values (NaN).

        Let m index the missing values of a row x, and r = (Kx)_m with those values set to 0. Marginalizing
        divides det K by det K_mm, and subtracts rᵀ K_mm⁻¹ r from the squared distance xᵀKx.

        `on_conditional` is called with the conditional distribution for each pattern of missing values.
        """
        missing_mask = np.isnan(rows)
        zero_filled = np.where(missing_mask, 0, rows)
        distances = compute_squared_distances(self.precision, zero_filled)
        distances = distances - ((zero_filled @ self.loadings) ** 2).sum(axis=1)
        observed_counts = (~missing_mask).sum(axis=1)
        twice_log_densities = self.log_det - distances - observed_counts * np.log(2 * np.pi)
        for conditional in iter_conditionals(self.precision, self.loadings, rows):
            quadratic_terms = (conditional.information_vectors * conditional.means).sum(axis=0)
            corrections = quadratic_terms - conditional.error_distribution.log_det
            twice_log_densities[conditional.row_indices] += corrections
            if on_conditional:
                on_conditional(conditional)
        return twice_log_densities / 2

    def draw_samples(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` random samples as the columns of a (p, count) array."""
        variable_count, rank = self.loadings.shape
        sparse_component = self._factor.color_noise(rng.standard_normal((variable_count, count)))
        return sparse_component + self.patterns @ rng.standard_normal((rank, count))


class Conditional(NamedTuple):
    """The conditional distribution of the unknown variables, for rows with the same missing values."""

    row_indices: Indices
    unknown_indices: Indices  # The variables that are missing.
    error_distribution: Gaussian  # The distribution of the unknown variables minus `means`.
    information_vectors: Floats  # The precision of `error_distribution` times `means`.
    means: Floats  # Shape (len(unknown_indices), len(row_indices)).


def group_equal_rows(values: Floats) -> list[Indices]:
    """Return one array of row indices for each distinct row of `values`."""
    groups = defaultdict(list)
    for row_index, row in enumerate(values):
        groups[row.tobytes()].append(row_index)
    return [np.array(row_indices) for row_indices in groups.values()]


def group_by_missing_pattern(missing_mask: Indices) -> list[Indices]:
    """Return one array of row indices for each distinct row of the (n, p) boolean `missing_mask`."""
    return group_equal_rows(np.packbits(missing_mask, axis=1))


class Conditioner:
    """The factorization with which samples are conditioned on their observed values.

    A variable is unknown if its entry of `noise_variances` is positive, which is inf if it is missing. Let u
    index the unknown variables and o the others, and let D be the diagonal of 1 / `noise_variances` on u. For
    K = `precision` - UUᵀ, the unknown variables have the precision K_uu + D and the mean
    (K_uu + D)⁻¹ (D x_u - K_uo x_o).
    """

    def __init__(self, precision: sparse.csr_array, loadings: Floats, noise_variances: Floats) -> None:
        check_cancelled()
        self.unknown_indices = np.flatnonzero(noise_variances)
        self._loadings = loadings
        self._noise_precisions = 1 / noise_variances[self.unknown_indices]
        self._unknown_rows = precision[self.unknown_indices]
        conditional_precision = self._unknown_rows[:, self.unknown_indices]
        if self._noise_precisions.any():
            conditional_precision = conditional_precision + sparse.diags_array(self._noise_precisions)
        distribution = Gaussian.from_precision(conditional_precision.tocsr(), loadings[self.unknown_indices])
        assert distribution  # A principal submatrix of a positive definite matrix is positive definite.
        self.error_distribution = distribution

    def compute_information_vectors(self, rows: Floats) -> Floats:
        """Return D x_u - K_uo x_o as a column for each of the finite `rows`."""
        unknown = self.unknown_indices
        observed = rows.T.copy()
        information_vectors = self._noise_precisions[:, None] * observed[unknown]
        observed[unknown] = 0
        low_rank_term = self._loadings[unknown] @ (self._loadings.T @ observed)
        return information_vectors + low_rank_term - self._unknown_rows @ observed


def iter_conditionals(precision: sparse.csr_array, loadings: Floats, rows: Floats) -> Iterator[Conditional]:
    """Yield the conditional distribution for each pattern of missing values (NaN) in the centered `rows`."""
    missing_mask = np.isnan(rows)
    if not missing_mask.any():
        return
    for row_indices in group_by_missing_pattern(missing_mask):
        is_missing = missing_mask[row_indices[0]]
        if is_missing.any():
            conditioner = Conditioner(precision, loadings, np.where(is_missing, np.inf, 0))
            distribution = conditioner.error_distribution
            vectors = conditioner.compute_information_vectors(np.where(is_missing, 0, rows[row_indices]))
            yield Conditional(
                row_indices, conditioner.unknown_indices, distribution, vectors, distribution.solve(vectors)
            )
