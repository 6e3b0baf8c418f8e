"""The joint graphical lasso: minimize Σ_k w_k (-log det Θ_k + tr S_kΘ_k) + Σ_{i≠j} ψ(x_ij) over K groups.

`coupling_kernels` defines the penalty ψ, the entries x and the dual variables U. The pipeline sees one
stacked problem, in which variable i of group k has the index K i + k. Its Θ has no edges between groups.

For any W_k whose U is in the dual ball, the duality gap is Σ_k w_k Σ (x - log(1 + x)) over the eigenvalues x
of Θ_k W_k - I, as in `graphical_lasso`, plus the complementary slackness Σ (ψ(x_ij) - U_ijᵀx_ij).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import SERIAL, ThreadPool, make_slices
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.linalg.simd import round_up_to_strips
from dcq_dask.linalg.sparse import assemble_blocks, compute_support_union, extract_submatrix
from dcq_dask.problems.base import PANEL, TILE_COLUMNS, Problem
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.covariance import Covariance
from dcq_dask.problems.graphical_lasso import (
    GraphicalLassoProblem,
    bound_corrected_nu,
    certify_gap,
    compute_squared_residual,
    to_symmetric_panels,
)
from dcq_dask.problems.joint.coupling_kernels import (
    FIXED_ZERO_CURVATURE,
    Coupling,
    apply_prox_to_rows,
    compute_violation_tile,
)
from dcq_dask.problems.penalty import UniformPenalty
from dcq_dask.problems.residual_kernels import EPS, DualCorrections, compute_gap_bound
from dcq_dask.problems.weighted_penalty import (
    WeightedPenalty,
    compute_multiplier_entries,
    compute_multiplier_tile,
)
from dcq_dask.problems.weighting_kernels import Weighting


def get_stacked_indices(variables: Indices, group_count: int) -> Indices:
    """Return the indices of `variables` in the stacked problem: all groups of each variable in turn."""
    return (group_count * variables[:, None] + np.arange(group_count)).ravel()


def split_precision(precision: sparse.csr_array, group_count: int) -> list[sparse.csr_array]:
    """Split a stacked precision matrix into one per group."""
    size = precision.shape[0]
    return [extract_submatrix(precision, np.arange(k, size, group_count)) for k in range(group_count)]


def stack_precisions(precisions: Sequence[sparse.csr_array]) -> sparse.csr_array:
    """Interleave the groups' precision matrices into the stacked one."""
    group_count = len(precisions)
    size = group_count * precisions[0].shape[0]
    blocks = [(np.arange(k, size, group_count), precision) for k, precision in enumerate(precisions)]
    return assemble_blocks(blocks, size)


def compute_coupling_terms(entries: Floats, is_fused: bool) -> Floats:
    """Return the term of ψ that beta multiplies, for each row of `entries` of shape (n_pairs, n_groups)."""
    return np.abs(np.diff(entries)).sum(axis=1) if is_fused else np.linalg.norm(entries, axis=1)


def compute_prox(coupling: Coupling, linear: Floats, curvatures: Floats) -> Floats:
    """Return the result of `apply_prox` for each row, without changing the arguments."""
    x = np.zeros(linear.shape)
    apply_prox_to_rows(coupling, np.array(linear, order="C"), np.ascontiguousarray(curvatures), x)
    return x


class GroupCovariances(NamedTuple):
    """The covariances of all groups at unit variances, and the penalty that couples them.

    Planning uses it in place of a `Covariance`. Its tiles are then the violation of the dual constraint by a
    graph without edges, so they are positive for the pairs that screening must connect.
    """

    coupling: Coupling  # Its weights have a mean of 1.
    covariances: tuple[Covariance, ...]
    # Standard deviations on the scale of the penalty, of shape (K, p). 0 where a group lacks the variable.
    deviations: Floats
    weighting: Weighting  # It multiplies each pair's ψ, and uses the mean of the groups' S_ij².
    max_error: float = 8 * EPS  # A bound on the error of the tiles of `covariances`.

    @property
    def nbytes(self) -> int:
        return sum(covariance.nbytes for covariance in self.covariances)

    def take(self, variables: Indices) -> "GroupCovariances":
        """Return the data of the variables with these unstacked indices."""
        covariances = tuple(covariance.take(variables) for covariance in self.covariances)
        return self._replace(
            covariances=covariances,
            deviations=self.deviations[:, variables],
            weighting=self.weighting.take(variables),
        )

    def compute_pair_scales(self, rows: Indices, columns: Indices) -> Floats:
        """Return g for these pairs, of shape (n_pairs, n_groups). See `coupling_kernels`."""
        deviations = self.deviations.T
        scales = deviations[rows] * deviations[columns]
        if self.weighting.slope:
            correlations = (covariance.compute_entries(rows, columns) for covariance in self.covariances)
            scales /= compute_multiplier_entries(self.weighting, correlations, rows, columns)[:, None]
        return scales

    def to_low_precision(self) -> tuple["GroupCovariances", float]:
        """Return a version with cheaper tiles, and an error bound of 0, as its tiles allow for the error."""
        covariances, errors = zip(
            *(covariance.to_low_precision() for covariance in self.covariances), strict=True
        )
        return self._replace(covariances=covariances, max_error=max(self.max_error, *errors)), 0.0

    def compute_tile(self, rows: slice, columns: slice, duals: Floats | None = None) -> Floats:
        """Return a tile that is positive wherever W - S may be outside the dual ball, and otherwise 0.

        `duals` has a padded W for each group. By default, W is 0 off the diagonal.
        """
        size = self.deviations.shape[1]
        row_scales = np.ascontiguousarray(self.deviations[:, rows].T * self.coupling.weights)
        column_scales = self.deviations[:, columns]
        width = column_scales.shape[1]
        padded_width = round_up_to_strips(width)
        column_scales = np.ascontiguousarray(np.pad(column_scales, ((0, 0), (0, padded_width - width))))
        differences = np.zeros((len(self.covariances), len(row_scales), padded_width))
        correlations = [covariance.compute_tile(rows, columns) for covariance in self.covariances]
        for k, correlation in enumerate(correlations):
            dual = 0 if duals is None else duals[k, rows, :size][:, columns]
            np.subtract(dual, correlation, out=differences[k, :, :width], dtype=float)
        error = self.max_error
        if self.weighting.slope:
            # Subtracting the multipliers' error can only add violations.
            multipliers = compute_multiplier_tile(self.weighting, correlations, rows, columns)
            multipliers = (multipliers - 3 * self.weighting.slope * error).clip(self.weighting.min_weight)
            differences[:, :, :width] /= multipliers
            error /= self.weighting.min_weight
        tile = np.empty(differences.shape[1:])
        compute_violation_tile(self.coupling, row_scales, column_scales, differences, -error, tile)
        return np.maximum(tile[:, :width], 0)

    def compute_dual_radius(self, is_inner: bool) -> float:
        """Return the half-width of a cube inside the dual ball if `is_inner`, or else of one around it."""
        alpha, beta, is_fused, weights = self.coupling
        if not is_inner:
            return alpha + 2 * beta if is_fused else alpha + beta
        if is_fused:
            return alpha or beta
        return alpha + beta / len(weights) ** 0.5


@dataclass(frozen=True, kw_only=True)
class JointProblem(Problem):
    """The stacked problem of all groups. A solver's `dual` has one padded W per group."""

    groups: GroupCovariances

    is_separable = True
    certificate_bytes = 0

    @staticmethod
    def from_groups(groups: GroupCovariances) -> "JointProblem":
        """Build the stacked problem for `groups`."""
        group_count, variable_count = groups.deviations.shape
        max_scale = float((groups.coupling.weights * groups.deviations.max(axis=1) ** 2).max())
        min_radius = groups.compute_dual_radius(is_inner=True) * groups.weighting.min_weight
        return JointProblem(
            size=group_count * variable_count,
            n_groups=group_count,
            covariance=groups,  # type: ignore[arg-type]  # Planning uses only its tiles.
            penalty=UniformPenalty(0.0, np.ones(variable_count)),
            min_penalty=min_radius / max_scale if max_scale else 1.0,
            groups=groups,
        )

    def take(self, variables: Indices) -> Self:
        """Return the subproblem on `variables`, which must be a result of `get_stacked_indices`."""
        groups = self.groups.take(variables[:: self.n_groups] // self.n_groups)
        penalty = UniformPenalty(0.0, np.ones(groups.deviations.shape[1]))
        return replace(self, size=len(variables), covariance=groups, penalty=penalty, groups=groups)  # type: ignore[arg-type]

    def make_pooled_problem(self) -> GraphicalLassoProblem:
        """Return a problem on the unstacked variables with the same connected components, for planning."""
        size = self.size // self.n_groups
        return GraphicalLassoProblem(
            size=size, covariance=self.covariance, penalty=self.penalty, min_penalty=0.0
        )

    def make_group_problem(self, k: int, alpha: float) -> GraphicalLassoProblem:
        """Return the uncoupled graphical lasso of group k, with the penalty `alpha` / w_k."""
        deviations = self.groups.deviations[k]
        factors = 1 / np.where(deviations > 0, deviations, 1)
        penalty = UniformPenalty(alpha / self.groups.coupling.weights[k], factors)
        weighting = self.groups.weighting
        return GraphicalLassoProblem(
            size=len(factors),
            covariance=self.groups.covariances[k],
            penalty=WeightedPenalty(penalty, weighting, self.groups.covariances)
            if weighting.slope
            else penalty,
            min_penalty=penalty.alpha * float(factors.min()) ** 2 * weighting.min_weight,
            max_fill=self.max_fill,
        )

    def collect_edges(self, precisions: Sequence[sparse.csr_array]) -> tuple[Indices, Indices, Floats]:
        """Return the rows, columns and entries x of the edges of any group, in both directions.

        x has the shape (n_edges, n_groups).
        """
        rows, columns, values = compute_support_union(precisions)
        scales = self.groups.compute_pair_scales(rows, columns)
        return rows, columns, np.divide(values, scales, out=np.zeros_like(values), where=scales > 0)

    def split_linear_terms(self, precision: sparse.csr_array) -> tuple[list[float], float]:
        """Return each group's tr(SΘ) plus ℓ₁ term, and the term that beta multiplies, for a stacked Θ.

        The first excludes the group's placeholder variables.
        """
        coupling = self.groups.coupling
        precisions = split_precision(precision, self.n_groups)
        placeholder_counts = np.count_nonzero(self.groups.deviations == 0, axis=1)
        linear_terms = [
            self.make_group_problem(k, coupling.alpha).compute_linear_terms(matrix) - placeholder_counts[k]
            for k, matrix in enumerate(precisions)
        ]
        _, _, entries = self.collect_edges(precisions)
        return linear_terms, float(compute_coupling_terms(entries, coupling.is_fused).sum())

    def evaluate_primal(self, precisions: Sequence[sparse.csr_array], pool: ThreadPool) -> Certificate:
        """Return the joint objective, from `GraphicalLassoProblem.evaluate_primal` for each group."""
        alpha, beta, is_fused, weights = self.groups.coupling
        certificates = [
            self.make_group_problem(k, alpha).evaluate_primal(precision, pool)
            for k, precision in enumerate(precisions)
        ]
        objective = weights @ [certificate.objective for certificate in certificates]
        _, _, entries = self.collect_edges(precisions)
        objective += beta * compute_coupling_terms(entries, is_fused).sum()
        lacks_log_det = any(certificate.lacks_log_det for certificate in certificates)
        return Certificate(float(objective), lacks_log_det=lacks_log_det)

    def compute_objective(
        self, precision: sparse.csr_array, loadings: Floats | None = None, pool: ThreadPool = SERIAL
    ) -> float:
        precisions = split_precision(precision, self.n_groups)
        return replace(self, max_fill=1.0).evaluate_primal(precisions, pool).objective

    def _find_violating_pairs(self, duals: Floats, pool: ThreadPool) -> Indices:
        """Return the pairs below the diagonal that may violate the dual constraint, as p * row + column."""
        groups, _ = self.groups.to_low_precision()
        size = self.size // self.n_groups

        def scan_panel(rows: slice) -> Indices:
            keys = []
            for columns in make_slices(rows.stop, TILE_COLUMNS):
                tile = groups.compute_tile(rows, columns, duals)
                tile_rows, tile_columns = np.divmod(np.flatnonzero(tile > 0), tile.shape[1])
                i = tile_rows + rows.start
                j = tile_columns + columns.start
                keys.append((size * i + j)[i > j])
            return np.concatenate(keys)

        return np.concatenate(pool.map(scan_panel, make_slices(size, PANEL // 4)[::-1]))

    def _compute_dual_corrections(
        self, precisions: Sequence[sparse.csr_array], duals: Floats, pool: ThreadPool
    ) -> tuple[list[DualCorrections], float]:
        """Return the corrections that make each group's W feasible, and the complementary slackness.

        A proximal step from x gives a U in the dual ball, for which both are small.
        """
        coupling = self.groups.coupling
        size = self.size // self.n_groups

        # The pairs to correct are the edges of any group, and the pairs that violate the constraint.
        rows, columns, entries = self.collect_edges(precisions)
        edge_keys = (np.int64(size) * rows + columns)[rows > columns]
        entries = entries[rows > columns]
        keys = np.union1d(edge_keys, self._find_violating_pairs(duals, pool))
        x = np.zeros((len(keys), self.n_groups))
        x[np.searchsorted(keys, edge_keys)] = entries
        rows, columns = (indices.astype(np.int32) for indices in np.divmod(keys, size))

        covariances = np.column_stack(
            pool.map(lambda covariance: covariance.compute_entries(rows, columns), self.groups.covariances)
        )
        scales = self.groups.compute_pair_scales(rows, columns)
        diagonals = np.column_stack([precision.diagonal() for precision in precisions])
        subgradients = coupling.weights * scales * (duals[:, rows, columns].T - covariances)  # U
        curvatures = coupling.weights * scales**2 / np.abs(diagonals[rows] * diagonals[columns])
        curvatures[scales == 0] = FIXED_ZERO_CURVATURE
        subgradients += curvatures * (x - compute_prox(coupling, subgradients + curvatures * x, curvatures))

        l1_term = coupling.alpha * np.abs(x).sum()
        penalty = l1_term + coupling.beta * compute_coupling_terms(x, coupling.is_fused).sum()
        slack = 2 * (max(penalty - np.vdot(subgradients, x), 0) + 8 * EPS * penalty)  # For both triangles.

        # W = S + U / (w g), with a unit diagonal.
        values = covariances + np.divide(
            subgradients, coupling.weights * scales, out=subgradients, where=scales > 0
        )
        diagonal = np.arange(size, dtype=np.int32)
        all_rows = np.concatenate([rows, diagonal])
        all_columns = np.concatenate([columns, diagonal])
        corrections = [
            DualCorrections(all_rows, all_columns, np.concatenate([group_values, np.ones(size)]))
            for group_values in values.T
        ]
        return corrections, float(slack)

    def _compute_nu(self, precisions: Sequence[sparse.csr_array], duals: Floats, pool: ThreadPool) -> float:
        """Return one ν for all groups, such that `compute_gap_bound(ν)` bounds the joint duality gap.

        It is valid because that bound is convex in ν², and so superadditive. Each W is symmetrized in place.
        """
        matrices = [to_symmetric_panels(dual, self.size // self.n_groups, pool) for dual in duals]
        corrections, slack = self._compute_dual_corrections(precisions, duals, pool)
        group_nus = np.array(
            [
                bound_corrected_nu(*group, pool)
                for group in zip(corrections, matrices, precisions, strict=True)
            ]
        )
        return float(np.sqrt(np.maximum(self.groups.coupling.weights, 1) @ group_nus**2 + 2 * slack))

    def certify_any_gap(
        self, precision: sparse.csr_array, dual: Floats, target: float, pool: ThreadPool
    ) -> Solution:
        objective = self.compute_objective(precision, pool=pool)
        gap = np.inf
        if objective < np.inf:
            gap = compute_gap_bound(self._compute_nu(split_precision(precision, self.n_groups), dual, pool))
        return Solution(precision, Certificate(objective, gap))

    def certify_target(
        self, precision: sparse.csr_array, dual: Floats, target: float, pool: ThreadPool
    ) -> Solution:
        precisions = split_precision(precision, self.n_groups)

        def estimate_squared_residual(stride: int) -> float:
            matrices = [PanelMatrix.from_padded(matrix, self.size // self.n_groups) for matrix in dual]
            groups = zip(matrices, precisions, strict=True)
            return sum(compute_squared_residual(*group, pool, stride) for group in groups)

        certificate = certify_gap(
            self.size // self.n_groups,
            target,
            estimate_squared_residual,
            partial(self._compute_nu, precisions, dual, pool),
            partial(self.evaluate_primal, precisions, pool),
        )
        return Solution(precision, certificate)
