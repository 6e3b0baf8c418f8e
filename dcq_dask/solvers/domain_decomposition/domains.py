"""The task functions of a round of domain decomposition and of its certificate.

The `completion` module defines interiors I, halos H, the separator Γ and the extension operator M.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import SERIAL, check_cancelled
from dcq_dask.linalg.cholesky import factorize_dense
from dcq_dask.linalg.dense import compute_log_det
from dcq_dask.problems.base import Problem, make_tile_reader
from dcq_dask.solvers.block_descent.sequential import SequentialSolver
from dcq_dask.solvers.domain_decomposition.completion import (
    SEPARATOR,
    DomainSummary,
    InitialDual,
    MaxDeterminantCompletion,
    Partition,
    Tile,
    gather_submatrix,
    scatter_tiles,
)
from dcq_dask.solvers.domain_decomposition.kkt_scan import Violations, find_far_violations
from dcq_dask.solvers.dual_storage import build_storage

INITIAL_OMEGA = 1.6  # The over-relaxation of a domain's first sweep.
# A domain's solve stops at this fraction of its first residual. More is wasted while the halo is inexact.
RESIDUAL_REDUCTION = 1e-2
MAX_SWEEPS = 8


class RoundInput(NamedTuple):
    """The sparse state that the driver broadcasts for one round."""

    previous_partition: Partition | None  # None in the first round.
    partition: Partition
    precision_rows: sparse.csr_array  # The rows of Θ that warm-start the lassos.
    dtype: np.dtype[Any]


class DomainReport(NamedTuple):
    """The part of a solved domain that is sent to the driver."""

    precision_rows: sparse.csr_array  # (|I|, p) The interior's rows of Θ from its lassos, not symmetrized.
    residual: float  # Roughly proportional to the domain's share of the duality gap before the round.


class SolvedDomain(NamedTuple):
    """The result of `solve_domain`, which stays on its worker."""

    domain_index: int
    dual: Floats  # W on the domain, with the interior first.
    extension: Floats  # M
    report: DomainReport


class CertificateTerm(NamedTuple):
    """One domain's contribution to a W that is exactly feasible wherever it is stored."""

    log_det: float  # log det W[domain, domain] - log det W[H, H]
    extension: Floats  # M


def _compute_extension(dual: Floats, n_interior: int) -> Floats:
    """Return M = W[I, H] W[H, H]⁻¹ from a domain's `dual`, or NaNs if W[H, H] is not positive definite."""
    halo_block = dual[n_interior:, n_interior:]
    cross_block = dual[n_interior:, :n_interior]
    factor = factorize_dense(halo_block.astype(np.float64, order="C")) if len(halo_block) else None
    if not factor:
        return np.full(cross_block.T.shape, np.nan)
    return linalg.cho_solve((factor.fronts[0].pivot.T, True), cross_block, check_finite=False).T


def _build_previous_dual(
    problem: Problem, round_input: RoundInput, separator_dual: Floats, summaries: tuple[DomainSummary, ...]
) -> InitialDual | MaxDeterminantCompletion:
    """Return the implicit W that a round starts from, given the previous round's results."""
    if round_input.previous_partition is None:
        return InitialDual(problem)
    return MaxDeterminantCompletion(round_input.previous_partition, summaries, separator_dual)


def summarize_domain(solved: SolvedDomain, round_input: RoundInput) -> DomainSummary:
    """Extract what the round of `round_input` needs from a domain `solved` in the previous round."""
    previous_partition = round_input.previous_partition
    assert previous_partition
    overlap_blocks = {}
    for region in range(SEPARATOR, len(round_input.partition.interiors)):
        variables = round_input.partition.get_variables(region)
        overlap = variables[previous_partition.domain_labels[variables] == solved.domain_index]
        if len(overlap):
            indices = previous_partition.local_indices[overlap]
            overlap_blocks[region] = gather_submatrix(solved.dual, indices, indices)
    return DomainSummary(solved.extension, overlap_blocks)


def compute_separator_tiles(
    n_shards: int,
    shard: int,
    problem: Problem,
    round_input: RoundInput,
    previous_separator_dual: Floats,
    *summaries: DomainSummary,
) -> list[Tile]:
    """Return one of `n_shards` subsets of the tiles of W on this round's separator."""
    previous_dual = _build_previous_dual(problem, round_input, previous_separator_dual, summaries)
    tiles = previous_dual.iter_tiles(round_input.partition, SEPARATOR, shard, n_shards)
    return [(rows, columns, values.astype(round_input.dtype, copy=False)) for rows, columns, values in tiles]


def assemble_separator_dual(round_input: RoundInput, *shards: list[Tile]) -> Floats:
    """Return W on Γ x Γ, from the results of `compute_separator_tiles`."""
    size = len(round_input.partition.separator)
    separator_dual = np.empty((size, size), round_input.dtype)
    scatter_tiles((tile for tiles in shards for tile in tiles), separator_dual)
    return separator_dual


def solve_domain(
    should_stop: Callable[[], bool],
    domain_index: int,
    problem: Problem,
    round_input: RoundInput,
    previous_separator_dual: Floats,
    *summaries: DomainSummary,
) -> SolvedDomain:
    """Increase log det W by sweeping one domain's interior, with W fixed on its halo."""
    check_cancelled()
    partition = round_input.partition
    variables = partition.get_variables(domain_index)
    interior = partition.interiors[domain_index]
    subproblem = problem.take(variables)
    storage = build_storage(subproblem, round_input.dtype, SERIAL)
    previous_dual = _build_previous_dual(problem, round_input, previous_separator_dual, summaries)
    scatter_tiles(previous_dual.iter_tiles(partition, domain_index), storage.dual)
    np.fill_diagonal(storage.dual[: storage.size], 1)

    start = round_input.precision_rows[interior][:, variables]
    solver = SequentialSolver(subproblem, storage, start, SERIAL, INITIAL_OMEGA)
    estimates = [solver.advance(should_stop)]
    while (
        len(estimates) < MAX_SWEEPS
        and estimates[-1] > RESIDUAL_REDUCTION * estimates[0]
        and not should_stop()
    ):
        estimates.append(solver.advance(should_stop))

    local_rows = solver.get_precision_rows()
    dual = np.ascontiguousarray(storage.dual[: storage.size, : storage.size])
    precision_rows = sparse.csr_array(
        (local_rows.data, variables[local_rows.indices], local_rows.indptr), (len(interior), problem.size)
    )
    extension = np.ascontiguousarray(_compute_extension(dual, len(interior)), round_input.dtype)
    return SolvedDomain(domain_index, dual, extension, DomainReport(precision_rows, estimates[0]))


def _project_dual(
    problem: Problem, variables: Indices, dual: Floats, precision: sparse.csr_array | None
) -> Floats:
    """Return `dual`, which is W on `variables`, in float64 and clipped to |W - S| <= Λ.

    Where `precision` is given and nonzero, W is set to S + Λ sign(Θ).
    """
    local_precision = None if precision is None else precision[variables][:, variables]
    return problem.take(variables).project_dual(make_tile_reader(dual), local_precision)


def project_separator_dual(
    separator_dual: Floats, problem: Problem, round_input: RoundInput, precision: sparse.csr_array | None
) -> Floats:
    """Return a feasible float64 copy of W on Γ x Γ, on the faces S + Λ sign(Θ) if `precision` is given."""
    return _project_dual(problem, round_input.partition.separator, separator_dual, precision)


def certify_domain(
    solved: SolvedDomain,
    feasible_separator_dual: Floats,
    problem: Problem,
    round_input: RoundInput,
    precision: sparse.csr_array | None,
) -> CertificateTerm:
    """Make a domain's W feasible, and return its term of log det W.

    The halo block is copied from `feasible_separator_dual`, so that all domains agree on their overlaps.
    """
    partition = round_input.partition
    n_interior = len(partition.interiors[solved.domain_index])
    dual = _project_dual(problem, partition.get_variables(solved.domain_index), solved.dual, precision)
    halo_indices = partition.local_indices[partition.halos[solved.domain_index]]
    dual[n_interior:, n_interior:] = gather_submatrix(feasible_separator_dual, halo_indices, halo_indices)
    extension = np.ascontiguousarray(_compute_extension(dual, n_interior))
    schur_complement = dual[:n_interior, :n_interior] - extension @ dual[n_interior:, :n_interior]
    return CertificateTerm(compute_log_det(schur_complement), extension)


def scan_domain(
    domain_index: int,
    problem: Problem,
    round_input: RoundInput,
    slack_map: Floats,
    separator_dual: Floats,
    *extensions: Floats,
) -> Violations:
    """Run `find_far_violations` for one domain. `extensions` holds M for every domain."""
    partition = round_input.partition
    return find_far_violations(problem, partition, domain_index, list(extensions), separator_dual, slack_map)
