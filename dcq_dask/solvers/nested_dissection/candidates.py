"""The problem restricted to its candidate pairs, which `max_distance` and the penalty allow to be edges."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.linalg.radius_neighbors import find_neighbor_pairs
from dcq_dask.linalg.sparse import build_csr
from dcq_dask.problems.base import Problem

# In the cold start, an edge's magnitude scales with this power of its excess |S_ij| - Λ_ij.
EDGE_EXPONENT = 4
# Each row of the cold start is diagonally dominant by (1 - its largest excess) to this power.
DOMINANCE_EXPONENT = 16


class PatternMatrix(NamedTuple):
    """A symmetric matrix, such as Θ, whose off-diagonal entries are confined to a list of pairs."""

    values: Floats  # One per pair.
    diagonal: Floats

    def to_csr(self, endpoints: Indices) -> sparse.csr_array:
        """Return the matrix, without zero pairs. `endpoints` has shape (2, n_pairs)."""
        is_nonzero = self.values != 0
        rows, columns = endpoints[:, is_nonzero]
        values = self.values[is_nonzero]
        size = len(self.diagonal)
        indices = np.arange(size, dtype=endpoints.dtype)
        return build_csr(
            np.r_[rows, columns, indices],
            np.r_[columns, rows, indices],
            np.r_[values, values, self.diagonal],
            size,
        )


@dataclass(frozen=True)
class CandidatePairs(Sized):
    """The candidate pairs of one component, with S and Λ on each."""

    points: Floats  # (p, n_axes) The variables' coordinates.
    endpoints: Indices  # (2, n_pairs) Sorted by the first row.
    covariances: Floats  # S_ij
    weights: Floats  # Λ_ij

    @staticmethod
    def from_problem(variables: Indices, problem: Problem) -> "CandidatePairs":
        """List the pairs of `variables` that are within the maximum distance and have a finite penalty."""
        constraint = problem.distance_constraint
        assert constraint
        points = constraint.points[variables]
        endpoints = find_neighbor_pairs(points, constraint.radius)
        global_endpoints = variables.astype(np.int32)[endpoints]
        covariances = problem.covariance.compute_entries(*global_endpoints)
        weights = constraint.base.compute_entries(*global_endpoints)
        is_allowed = weights < np.inf
        return CandidatePairs(
            points, endpoints.compress(is_allowed, axis=1), covariances[is_allowed], weights[is_allowed]
        )

    def _sum_by_variable(self, values: Floats) -> Floats:
        """Return, for each variable, the sum of `values` over its pairs."""
        rows, columns = self.endpoints
        size = len(self.points)
        return np.bincount(rows, values, size) + np.bincount(columns, values, size)

    def compute_linear_terms(self, theta: PatternMatrix) -> float:
        """Return tr(SΘ) + Σ Λ_ij |Θ_ij|."""
        off_diagonal = self.covariances @ theta.values + self.weights @ np.abs(theta.values)
        return float(theta.diagonal.sum() + 2 * off_diagonal)

    def make_cold_start(self) -> PatternMatrix:
        """Return a signed graph Laplacian plus a small diagonal, as a starting point for Θ.

        Its conditional variances are about those that each variable's strongest pair allows. Where that pair
        is strong the matrix is barely definite, so that the marginal variances are not too small. Otherwise
        each patch would increase its variances in turn, driving those of earlier patches toward infinity.
        """
        size = len(self.points)
        excesses = np.clip(np.abs(self.covariances) - self.weights, 0, 0.999)
        max_excesses = np.zeros(size)
        for variables in self.endpoints:
            np.maximum.at(max_excesses, variables, excesses)
        magnitudes = excesses**EDGE_EXPONENT
        scales = np.sqrt(max_excesses / (1 - max_excesses) / (self._sum_by_variable(magnitudes) + 1e-300))
        magnitudes *= scales[self.endpoints[0]] * scales[self.endpoints[1]]
        dominance = np.maximum((1 - max_excesses) ** DOMINANCE_EXPONENT, min(2 / size, 1))
        diagonal = self._sum_by_variable(magnitudes) + dominance
        return PatternMatrix(-np.sign(self.covariances) * magnitudes, diagonal)

    def make_warm_start(self, precision: sparse.csr_array) -> PatternMatrix:
        """Restrict `precision` to the candidate pairs.

        The magnitude of each dropped entry is added to the diagonal, which preserves positive definiteness.
        A variable without candidates gets its optimal diagonal entry, 1.
        """
        values = precision[self.endpoints[0], self.endpoints[1]] if len(self.covariances) else np.zeros(0)
        diagonal = abs(precision).sum(axis=1) - self._sum_by_variable(np.abs(values))
        has_candidates = self._sum_by_variable(np.ones(len(values))) > 0
        return PatternMatrix(values, np.where(has_candidates, diagonal, 1))
