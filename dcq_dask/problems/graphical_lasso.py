"""The graphical lasso problem, and the certificate that bounds the duality gap of an iterate.

Let Θ be positive definite. Let W lie in the box |W - S| <= Λ, and on its face S + Λ sign(Θ) wherever Θ is
nonzero. The duality gap is then Σ (x - log(1 + x)) over the eigenvalues x of ΘW - I. If their squares sum to
ν² < 1, then W is positive definite too, and the gap is at most -ν - log(1 - ν).

Throughout, `dual` is the solver's W. If it is sharded, all shards call the same functions and get the same
bound.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import SERIAL, ThreadPool, make_slices
from dcq_dask.linalg.cholesky import analyze_sparsity, factorize_sparse
from dcq_dask.linalg.definiteness import certify_definite
from dcq_dask.linalg.dense import compute_log_det_in_place
from dcq_dask.linalg.matrix_kernels import mirror_lower_triangle
from dcq_dask.linalg.panels import BlockPair, PanelMatrix
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.linalg.sparse import get_csr_arrays, is_symmetric
from dcq_dask.problems.base import PANEL, Problem
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.penalty import UniformPenalty
from dcq_dask.problems.residual_kernels import (
    EPS,
    MAX_CERTIFIABLE_GAP,
    DualCorrections,
    bound_nu,
    bound_product_trace,
    compute_gap_bound,
    compute_residual_block,
    find_corrections,
    project_corrections,
    swap_corrections,
)

SAMPLING_STRIDE = 11  # An estimate of ν² reads one panel in this many. It is coprime to the number of colors.
MIN_SAMPLED_SIZE = 4096  # An estimate from fewer variables is unreliable.
PROJECTION_GROWTH = 1.5  # The typical growth of ν² from projecting W onto the faces, which estimates skip.
DENSE_FRACTION = 1 / 3  # Above this density of Θ, a dense factorization of W is cheaper than ΘW.
MIN_FACTOR_FREE_SIZE = 2048  # With fewer variables, even a dense factorization of Θ is cheap.
SMALL_FACTOR_ENTRIES = 1e6  # A sparse Cholesky factor up to this size counts as cheap.
# The products with Θ in `certify_definite` may cost this multiple of p², about a few sweeps.
DEFINITENESS_BUDGET = 25
MAX_DENSE_FALLBACK_SIZE = 2048  # Up to this size, log det W gives a gap if ν is too large to give one.


def compute_squared_residual(
    dual: PanelMatrix, precision: sparse.csr_array, pool: ThreadPool, stride: int = 1
) -> float:
    """Return a bound on ν² = tr((ΘW - I)²) or, if `stride` > 1, an estimate from every `stride`-th panel."""
    theta = get_csr_arrays(precision)

    def compute_block(row_panels: Indices, column_panels: Indices) -> Floats:
        block = np.empty((len(column_panels), len(row_panels), PANEL_WIDTH, PANEL_WIDTH), np.float32)
        compute_residual_block(theta, dual.panels, dual.first_panel, row_panels, column_panels, block)
        return block

    def select_panels(pair: BlockPair) -> tuple[Indices, Indices]:
        column_panels = np.array(pair.columns)
        return np.array(pair.rows), column_panels[column_panels % stride == stride // 2]

    def compute_term(pair: BlockPair, block: Floats) -> float:
        row_panels, column_panels = select_panels(pair)
        mirror_block = block if pair.is_diagonal and stride == 1 else compute_block(column_panels, row_panels)
        trace = bound_product_trace(block, mirror_block, np.empty((PANEL_WIDTH, PANEL_WIDTH), np.float32))
        return trace if pair.is_diagonal else 2 * trace

    terms = dual.map_pairs(lambda pair: compute_block(*select_panels(pair)), compute_term, pool)
    return stride * abs(sum(dual.communicator.gather_all(sum(terms))))


def compute_dual_corrections(
    problem: Problem, dual: PanelMatrix, precision: sparse.csr_array, pool: ThreadPool
) -> DualCorrections:
    """Return the entries, one for each pair, that put W in the box and on the faces of Θ's signs.

    The values come from the problem's S and Λ in float64, and not from the solver's rounded copies.
    """
    theta = get_csr_arrays(precision)
    low_precision_covariance, max_error = problem.covariance.to_low_precision()

    def correct_block(pair: BlockPair) -> list[DualCorrections]:
        all_rows, all_columns = map(dual.get_variables, pair)
        capacity = min(all_rows.stop - all_rows.start, PANEL) * (all_columns.stop - all_columns.start)
        buffer = DualCorrections(
            np.empty(capacity, np.int32), np.empty(capacity, np.int32), np.empty(capacity)
        )
        block_corrections = []
        for rows in make_slices(all_rows.stop, PANEL, all_rows.start):
            columns = slice(all_columns.start, rows.stop) if pair.is_diagonal else all_columns
            tile = low_precision_covariance.compute_tile(rows, columns)
            weights = problem.penalty.compute_tile(rows, columns)
            corner = (rows.start, columns.start)
            count = find_corrections(
                dual.panels, dual.first_panel, theta, tile, max_error, weights, corner, buffer
            )
            corrections = DualCorrections(*(array[:count].copy() for array in buffer))
            covariances = problem.covariance.compute_entries(corrections.rows, corrections.columns)
            bounds = problem.penalty.compute_entries(corrections.rows, corrections.columns)
            project_corrections(dual.panels, dual.first_panel, corrections, covariances, bounds)
            block_corrections.append(corrections)
        return block_corrections

    diagonal = np.arange(dual.size, dtype=np.int32)
    unit_diagonal = DualCorrections(diagonal, diagonal, np.ones(len(diagonal)))
    shard_corrections = chain.from_iterable(pool.map(correct_block, dual.get_assigned_pairs()))
    by_shard = dual.communicator.gather_all(concatenate_corrections(list(shard_corrections)))
    return concatenate_corrections([unit_diagonal, *by_shard])


def concatenate_corrections(corrections: Sequence[DualCorrections]) -> DualCorrections:
    """Join several sets of corrections into one, in order."""
    return DualCorrections(*map(np.concatenate, zip(*corrections, strict=True)))


def to_symmetric_panels(dual: Floats | PanelMatrix, size: int, pool: ThreadPool) -> PanelMatrix:
    """Return W as a `PanelMatrix`. The lower triangle of a row-major array is mirrored first."""
    if isinstance(dual, PanelMatrix):
        return dual
    pool.map(lambda rows: mirror_lower_triangle(dual, rows.start, rows.stop), make_slices(size, PANEL)[::-1])
    return PanelMatrix.from_padded(dual, size)


def bound_corrected_nu(
    corrections: DualCorrections, dual: PanelMatrix, precision: sparse.csr_array, pool: ThreadPool
) -> float:
    """Return a bound on ν for W with `corrections` applied. W is restored afterward."""

    def swap_part(part: slice) -> float:
        return swap_corrections(
            dual.panels, dual.first_panel, DualCorrections(*(array[part] for array in corrections))
        )

    parts = pool.split_range(len(corrections.values))
    squared_error = sum(pool.map(swap_part, parts))
    squared_residual = compute_squared_residual(dual, precision, pool)
    pool.map(swap_part, parts)
    squared_error = sum(dual.communicator.gather_all(squared_error))
    return bound_nu(get_csr_arrays(precision), squared_residual, squared_error)


def compute_nu(problem: Problem, dual: PanelMatrix, precision: sparse.csr_array, pool: ThreadPool) -> float:
    """Return a bound on ν for the feasible projection of W."""
    return bound_corrected_nu(compute_dual_corrections(problem, dual, precision, pool), dual, precision, pool)


def certify_gap(
    size: int,
    max_gap: float,
    estimate_squared_residual: Callable[[int], float],
    compute_nu_bound: Callable[[], float],
    evaluate_primal: Callable[[], Certificate],
) -> Certificate:
    """Return a certificate with a gap of at most `max_gap`, or else one that has only an estimate.

    The callbacks make this independent of how W is stored. They run in order of cost, until one fails:
    `estimate_squared_residual(stride)` samples ν², `compute_nu_bound` bounds ν, and `evaluate_primal` checks
    that Θ is positive definite.
    """
    if size > MIN_SAMPLED_SIZE:
        estimate = PROJECTION_GROWTH * estimate_squared_residual(SAMPLING_STRIDE) / 2
        if estimate > min(max_gap, MAX_CERTIFIABLE_GAP):
            return Certificate(estimate=estimate)
    nu = compute_nu_bound()
    gap = compute_gap_bound(nu)
    if not gap <= max_gap:
        return Certificate(estimate=gap if gap < np.inf else nu * nu / 2)
    certificate = evaluate_primal()
    if certificate.objective < np.inf:
        return certificate._replace(gap=gap)
    return Certificate(estimate=2 * max_gap)


@dataclass(frozen=True, kw_only=True)
class GraphicalLassoProblem(Problem):
    """Minimize -log det Θ + tr(SΘ) + Σ_{i≠j} Λ_ij |Θ_ij| over positive definite Θ."""

    is_separable = True
    certificate_bytes = 0

    @property
    def has_closed_form(self) -> bool:
        return isinstance(self.penalty, UniformPenalty) and self.penalty.alpha == 0

    def compute_objective(
        self, precision: sparse.csr_array, loadings: Floats | None = None, pool: ThreadPool = SERIAL
    ) -> float:
        factor = factorize_sparse(precision, pool) if is_symmetric(precision) else None
        return self.compute_linear_terms(precision, pool) - factor.log_det if factor else np.inf

    def _compute_dense_gap(
        self, objective: float, dual: PanelMatrix, precision: sparse.csr_array | None, pool: ThreadPool
    ) -> float:
        """Return `objective` minus the lower bound log det W + p, for W projected by `project_dual`."""
        feasible_dual = self.project_dual(dual.read_tile, precision, pool)
        lower_bound = compute_log_det_in_place(feasible_dual, pool) + self.size
        return max(objective - lower_bound, 0) + EPS * abs(objective)

    def _compute_gap(
        self, objective: float, dual: PanelMatrix, precision: sparse.csr_array, pool: ThreadPool
    ) -> float:
        """Return a certified gap from ν, or from log det W where that is cheaper or ν is too large."""
        if self.size > MAX_DENSE_FALLBACK_SIZE and precision.nnz > DENSE_FRACTION * self.size**2:
            return self._compute_dense_gap(objective, dual, precision, pool)
        gap = compute_gap_bound(compute_nu(self, dual, precision, pool))
        if gap > 1 and self.size <= MAX_DENSE_FALLBACK_SIZE:
            return min(gap, self._compute_dense_gap(objective, dual, None, pool))
        return gap

    def evaluate_primal(
        self, precision: sparse.csr_array, pool: ThreadPool, max_factor_entries: float = np.inf
    ) -> Certificate:
        """Check that Θ is symmetric and positive definite, and return its objective.

        If the Cholesky factor would be expensive, `certify_definite` is tried first, and the objective then
        omits log det Θ. A factor with more than `max_factor_entries` is never computed. The objective is
        infinite if neither method confirms definiteness.
        """
        if not is_symmetric(precision):
            return Certificate()
        is_large = self.size >= MIN_FACTOR_FREE_SIZE
        analysis = analyze_sparsity(precision) if self.max_fill or not is_large else None
        max_cheap_entries = min(max(self.max_fill * self.size**2, SMALL_FACTOR_ENTRIES), max_factor_entries)
        if not analysis or (is_large and analysis.entry_count > max_cheap_entries):
            max_products = int(DEFINITENESS_BUDGET * self.size**2 / precision.nnz)
            if certify_definite(precision, max_products, pool):
                return Certificate(self.compute_linear_terms(precision, pool), lacks_log_det=True)
        analysis = analysis or analyze_sparsity(precision)
        factor = analysis.entry_count <= max_factor_entries and factorize_sparse(precision, pool, analysis)
        return Certificate(self.compute_linear_terms(precision, pool) - factor.log_det if factor else np.inf)

    def certify_any_gap(
        self, precision: sparse.csr_array, dual: Floats | PanelMatrix, target: float, pool: ThreadPool
    ) -> Solution:
        objective = self.compute_objective(precision, pool=pool)
        if objective == np.inf:
            return Solution(precision)
        gap = self._compute_gap(objective, to_symmetric_panels(dual, self.size, pool), precision, pool)
        return Solution(precision, Certificate(objective, gap))

    def certify_target(
        self, precision: sparse.csr_array, dual: Floats | PanelMatrix, target: float, pool: ThreadPool
    ) -> Solution:
        dual = to_symmetric_panels(dual, self.size, pool)
        certificate = certify_gap(
            self.size,
            target,
            partial(compute_squared_residual, dual, precision, pool),
            partial(compute_nu, self, dual, precision, pool),
            partial(self.evaluate_primal, precision, pool),
        )
        return Solution(precision, certificate)
