"""The base class of all problems: minimize -log det Θ + tr(SΘ) + Σ_{i≠j} Λ_ij |Θ_ij| + ..., with S_ii = 1.

Any input can be brought into this form. A penalty on the diagonal is equivalent to adding it to the variance,
and rescaling the variables only rescales Λ and Θ. `ProblemScaling` converts back to the input's units.

The dual variable W is feasible if it lies in the box |W_ij - S_ij| <= Λ_ij. At the optimum, W = Θ⁻¹.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.threads import SERIAL, ThreadPool, make_slices
from dcq_dask.core.variables import Positions
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.problems import null_model
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.covariance import Covariance
from dcq_dask.problems.penalty import MaxDistancePenalty, Penalty
from dcq_dask.problems.weighted_penalty import is_computed_in_scan, remove_correlation_weighting

TileReader = Callable[[slice, slice], Floats]  # Returns matrix[rows, columns].

# "multicolor" requires the variables in a color order. "verified" also verifies its lassos from the first
# sweep.
SweepMode = Literal["sequential", "multicolor", "verified"]

# The shape of a tile in passes over a dense matrix.
PANEL = 256
TILE_COLUMNS = 1024
EDGES_PER_TASK = 16384
MAX_ENUMERATED_CANDIDATES = 400  # Up to this many allowed neighbors per variable, the pairs are enumerated.


@dataclass(frozen=True, kw_only=True)
class Problem(Sized, ABC):
    """The data of a problem at unit variances, with its objective and its certificates."""

    size: int  # The number of variables, p.
    n_groups: int = 1  # In a joint problem, `size` counts each variable once per group.
    covariance: Covariance  # S off the diagonal.
    penalty: Penalty  # Λ off the diagonal.
    min_penalty: float  # A lower bound on Λ off the diagonal.
    n_samples: float | None = None  # The effective sample size of S, if it is known.
    is_semidefinite: bool = False  # Whether S is known to be positive semidefinite.
    # A label per variable, shared by variables that are identical up to sign. None if there are no such.
    duplicate_group_ids: Indices | None = None
    positions: Positions | None = None
    n_candidates: float | None = None  # With a `MaxDistancePenalty`, the mean number of allowed neighbors.
    # A certificate may omit log det Θ if the Cholesky factor would exceed this fraction of p² entries.
    max_fill: float = 1.0
    sweep_mode: SweepMode = "sequential"
    should_extrapolate: bool = False  # Whether sweeps accelerate their convergence, with a copy of W.

    is_separable: ClassVar[bool]  # Whether the components of {|S_ij| > Λ_ij} are independent problems.
    certificate_bytes: ClassVar[int]  # The extra memory of the certificate, for each of the p² entries.

    @property
    def has_closed_form(self) -> bool:
        """Whether the optimum is S⁻¹, so that no iterative solver is needed."""
        return False

    @abstractmethod
    def compute_objective(
        self, precision: sparse.csr_array, loadings: Floats | None = None, pool: ThreadPool = SERIAL
    ) -> float:
        """Return the objective, or infinity unless the model's precision is symmetric positive definite."""

    def evaluate_objective(self, precision: sparse.csr_array, dual: Any, pool: ThreadPool) -> Solution:
        """Return `precision` with its objective and no gap. `dual` is the solver's dual iterate."""
        return Solution(precision, Certificate(self.compute_objective(precision, pool=pool)))

    @abstractmethod
    def certify_any_gap(
        self, precision: sparse.csr_array, dual: Any, target: float, pool: ThreadPool
    ) -> Solution:
        """Return `precision` with its objective and the gap that `dual` certifies, even above `target`."""

    @abstractmethod
    def certify_target(
        self, precision: sparse.csr_array, dual: Any, target: float, pool: ThreadPool
    ) -> Solution:
        """Return `precision` with a certified gap, or only an estimate once the gap exceeds `target`."""

    @property
    def nbytes(self) -> int:
        """The memory of the covariance and the penalty."""
        return self.covariance.nbytes + self.penalty.nbytes

    def take(self, variables: Indices) -> Self:
        """Return the subproblem on the variables with these indices, in that order."""
        group_ids = self.duplicate_group_ids
        return replace(
            self,
            size=len(variables),
            sweep_mode="sequential",
            covariance=self.covariance.take(variables),
            penalty=self.penalty.take(variables),
            duplicate_group_ids=None if group_ids is None else group_ids[variables],
            positions=self.positions and self.positions.take(variables),
        )

    @property
    def distance_constraint(self) -> MaxDistancePenalty | None:
        """The penalty, if it limits the edge length so that the allowed pairs are few enough to enumerate."""
        is_enumerable = (self.n_candidates or 0) <= MAX_ENUMERATED_CANDIDATES
        return self.penalty if isinstance(self.penalty, MaxDistancePenalty) and is_enumerable else None

    def sample_penalty_weights(self) -> null_model.PenaltySample:
        """Return Λ at a fixed sample of pairs, and the fraction of pairs that `max_distance` allows."""
        if not isinstance(self.penalty, MaxDistancePenalty):
            return sample_penalty(self.penalty, self.size)
        allowed_fraction = min((self.n_candidates or 0) / max(self.size - 1, 1), 1.0)
        return sample_penalty(self.penalty.base, self.size)._replace(allowed_fraction=allowed_fraction)

    def estimate_null_edge_count(self, size: int) -> float:
        """Return the expected number of false edges among `size` independent variables.

        It is 0 if `n_samples` is unknown.
        """
        if not self.n_samples:
            return 0.0
        return null_model.estimate_null_edge_count(self.sample_penalty_weights(), size, self.n_samples)

    @property
    def duplicate_entry_count(self) -> int:
        """The number of nonzeros of Θ within groups of duplicates, which a scalar alpha below 1 connects."""
        if self.duplicate_group_ids is None or not is_computed_in_scan(self.penalty) or self.min_penalty >= 1:
            return 0
        return int((np.bincount(self.duplicate_group_ids) ** 2).sum())

    def compute_linear_terms(self, precision: sparse.csr_array, pool: ThreadPool = SERIAL) -> float:
        """Return tr(SΘ) + Σ_{i≠j} Λ_ij |Θ_ij| for a symmetric `precision`."""
        rows = get_row_indices(precision)
        edges = np.flatnonzero((rows < precision.indices) & (precision.data != 0))

        def sum_edges(part: slice) -> float:
            indices = rows[edges[part]], precision.indices[edges[part]]
            values = precision.data[edges[part]]
            trace = self.covariance.compute_entries(*indices) @ values
            return float(trace + self.penalty.compute_entries(*indices) @ np.abs(values))

        edge_terms = sum(pool.map(sum_edges, make_slices(len(edges), EDGES_PER_TASK)))
        return float(precision.diagonal().sum() + 2 * edge_terms)

    def project_dual(
        self,
        read_tile: TileReader,
        precision: sparse.csr_array | None,
        pool: ThreadPool = SERIAL,
        out: Floats | None = None,
    ) -> Floats:
        """Return the W of `read_tile` clipped to the box, as a symmetric float64 array with a unit diagonal.

        Where `precision` has a nonzero Θ_ij, W_ij is set to the face S_ij + Λ_ij sign(Θ_ij) instead.
        """
        projected = np.empty((self.size, self.size)) if out is None else out

        def project_panel(rows: slice) -> None:
            for columns in make_slices(rows.stop, TILE_COLUMNS):
                covariance = self.covariance.compute_tile(rows, columns)
                weights = self.penalty.compute_tile(rows, columns).to_dense()
                tile = np.clip(read_tile(rows, columns), covariance - weights, covariance + weights)
                if precision is not None:
                    edges = precision[rows, columns].tocoo()
                    tile[edges.coords] = covariance[edges.coords] + weights[edges.coords] * np.sign(
                        edges.data
                    )
                projected[rows, columns] = tile
                projected[columns, rows] = tile.T

        pool.map(project_panel, make_slices(self.size, PANEL)[::-1])
        np.fill_diagonal(projected, 1)
        return projected


def sample_penalty(penalty: Penalty, size: int) -> null_model.PenaltySample:
    """Return the threshold of `penalty` for an edge, at a fixed sample of pairs of `size` variables."""
    penalty = remove_correlation_weighting(penalty)
    weights = penalty.compute_entries(*null_model.sample_pairs(size)) if size > 1 else np.ones(1)
    return null_model.PenaltySample(weights)


def make_tile_reader(matrix: Floats) -> TileReader:
    """Return a `TileReader` that returns views of `matrix`."""
    return lambda rows, columns: matrix[rows, columns]
