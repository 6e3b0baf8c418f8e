"""Representations of a covariance matrix S that compute its tiles on demand."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.threads import make_slices
from dcq_dask.linalg.matrix_kernels import compute_row_products, gather_scaled
from dcq_dask.linalg.sparse import get_row_indices


class Covariance(Protocol):
    """A symmetric float64 matrix S that need not be stored as an array."""

    @property
    def nbytes(self) -> int:
        """The memory of this object, of the data that it was built from, and of its copies during a solve."""

    @property
    def copy_bytes(self) -> int:
        """The part of `nbytes` that is for the copies during a solve."""
        return 0

    def compute_tile(self, rows: slice, columns: slice) -> Floats:
        """Return S[rows, columns] as a new C-ordered array."""

    def take(self, variables: Indices) -> "Covariance":
        """Return the covariance of the variables with these indices, in that order."""

    def rescale(self, factors: Floats) -> "Covariance":
        """Return D S D for D = diag(factors)."""

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        """Return S[rows[k], columns[k]] for each k."""

    def compute_trace(self, matrix: sparse.csr_array) -> float:
        """Return tr(S @ matrix)."""
        return float(self.compute_entries(get_row_indices(matrix), matrix.indices) @ matrix.data)

    def multiply(self, columns: Floats) -> Floats:
        """Return S @ columns. The diagonal of S is the data's, without any penalty on the diagonal."""

    def to_low_precision(self) -> tuple["Covariance", float]:
        """Return a version with cheaper tiles if there is one, and a bound on its correlations' error."""


@dataclass(frozen=True)
class SampleCovariance(Sized, Covariance):
    """The covariance S = Z Zᵀ, computed from centered and scaled samples Z."""

    scores: Floats  # Z, of shape (p, n).

    @property
    def nbytes(self) -> int:
        return 3 * self.scores.nbytes + self.copy_bytes

    @property
    def copy_bytes(self) -> int:
        return 2 * self.scores.nbytes

    def compute_tile(self, rows: slice, columns: slice) -> Floats:
        return self.scores[rows] @ self.scores[columns].T

    def take(self, variables: Indices) -> "SampleCovariance":
        return SampleCovariance(self.scores[variables])

    def rescale(self, factors: Floats) -> "SampleCovariance":
        return SampleCovariance(self.scores * factors[:, None])

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        products = np.empty(len(rows))
        compute_row_products(self.scores, np.asarray(rows, np.int32), np.asarray(columns, np.int32), products)
        return products

    def multiply(self, columns: Floats) -> Floats:
        return self.scores @ (self.scores.T @ columns)

    def to_low_precision(self) -> tuple["SampleCovariance", float]:
        max_error = (self.scores.shape[1] + 2) * float(np.finfo(np.float32).eps)
        return SampleCovariance(self.scores.astype(np.float32)), max_error


@dataclass(frozen=True)
class ScaledMatrix(Sized, Covariance):
    """A lazy view D M[variables][:, variables] D, for D = diag(factors). It never copies the matrix M."""

    matrix: Floats
    variables: Indices
    factors: Floats

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def compute_tile(self, rows: slice, columns: slice) -> Floats:
        row_indices = self.variables[rows]
        column_indices = self.variables[columns]
        tile = np.empty((len(row_indices), len(column_indices)))
        gather_scaled(
            self.matrix, row_indices, column_indices, self.factors[rows], self.factors[columns], tile
        )
        return tile

    def take(self, variables: Indices) -> "ScaledMatrix":
        return replace(self, variables=self.variables[variables], factors=self.factors[variables])

    def rescale(self, factors: Floats) -> "ScaledMatrix":
        return replace(self, factors=self.factors * factors)

    def compute_entries(self, rows: Indices, columns: Indices) -> Floats:
        values = self.matrix[self.variables[rows], self.variables[columns]]
        return values * self.factors[rows] * self.factors[columns]

    def multiply(self, columns: Floats) -> Floats:
        size = len(self.variables)
        panels = [self.compute_tile(rows, slice(0, size)) @ columns for rows in make_slices(size, 256)]
        return np.concatenate(panels)

    def to_low_precision(self) -> tuple["ScaledMatrix", float]:
        return self, 0.0
