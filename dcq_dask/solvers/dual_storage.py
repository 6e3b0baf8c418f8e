"""Building the dense arrays for W, S and Λ, estimating their memory, and finding a feasible initial W."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dcq_dask.core.arrays import Floats
from dcq_dask.core.resources import NEGLIGIBLE_BYTES
from dcq_dask.core.threads import ThreadPool, make_slices
from dcq_dask.linalg.cholesky import Cholesky, analyze_sparsity, factorize_dense, factorize_sparse
from dcq_dask.linalg.matrix_kernels import mirror_lower_triangle
from dcq_dask.linalg.simd import allocate_padded, round_up_to_strips
from dcq_dask.problems.base import PANEL, Problem, TileReader
from dcq_dask.problems.covariance import Covariance
from dcq_dask.problems.penalty import WeightTile
from dcq_dask.problems.weighted_penalty import is_computed_in_scan
from dcq_dask.solvers.dual_storage_kernels import (
    DualStorage,
    blend_with_covariance,
    compute_feasible_fraction,
)

# How a sweep holds S: in the dtype of W, in 16-bit integers, or not at all.
CovarianceStorage = Literal["dense", "quantized", "recomputed"]

SWEEP_BUFFER_BYTES = 0.7  # Per entry of W, for the arrays that hold one color, and for the reverse edges.
PRECISION_ENTRY_BYTES = 100  # Per nonzero entry of Θ, including its working copies.
TYPICAL_DEGREE = 40  # Nonzero entries per row of Θ.
# Above this ratio of Cholesky factor entries to entries of Θ, inverting Θ costs more sweeps than it saves.
MAX_FILL_RATIO = 16
# A warm start with at least this feasible fraction is not blended, since the first sweep makes it feasible.
NEARLY_FEASIBLE_FRACTION = 0.9
TILE_WIDTH = 2048  # Columns of S per tile, so that a float64 tile stays cached until it is copied.


def choose_storage_dtype(min_penalty: float, tol: float) -> np.dtype[Any]:
    """Return float32 if its rounding adds only a small fraction of `tol` to the gap, and float64 otherwise.

    The certificate allows about 4 eps |Θ| for the rounding of each edge, and |Θ| grows as 1 / `min_penalty`.
    """
    is_float32_adequate = min(min_penalty, 1) * tol**0.5 >= 2e-5
    return np.dtype(np.float32 if is_float32_adequate else np.float64)


def estimate_bytes_per_entry(problem: Problem, dtype: np.dtype[Any]) -> float:
    """Return the peak memory of a solve with a dense S, in bytes per entry of the p x p matrix.

    This counts W, S, Λ unless it has rank one, any copy of W for extrapolation, the certificate, and a byte
    for the factor and scratch arrays.
    """
    matrix_count = (2 if problem.penalty.is_rank_one else 3) + problem.should_extrapolate
    return (matrix_count * dtype.itemsize + 1 + problem.certificate_bytes) / problem.n_groups


def has_blended_start(problem: Problem) -> bool:
    """Return whether a fixed blend of S and the identity is a feasible and positive definite initial W."""
    return problem.is_semidefinite and problem.min_penalty > 0


def estimate_panel_bytes_per_entry(
    stores_weights: bool, should_extrapolate: bool, dtype: np.dtype[Any], storage: CovarianceStorage
) -> float:
    """Return the memory of a panel-major sweep, in bytes per entry of the p x p matrix."""
    weight_bytes = dtype.itemsize if stores_weights else 0
    dual_bytes = dtype.itemsize * (2 if should_extrapolate and storage != "recomputed" else 1)
    if storage == "dense":
        return dual_bytes + dtype.itemsize + weight_bytes + SWEEP_BUFFER_BYTES
    # One color's part of Λ is computed at a time.
    return dual_bytes + (2 if storage == "quantized" else 0) + weight_bytes / 8 + SWEEP_BUFFER_BYTES


def estimate_compact_bytes_per_entry(
    problem: Problem, dtype: np.dtype[Any], storage: CovarianceStorage
) -> float | None:
    """Return the peak memory of sweeps without a dense S, in bytes per entry of the p x p matrix.

    Return None unless Λ needs no array and the problem has a blended start.
    """
    if is_computed_in_scan(problem.penalty) and has_blended_start(problem):
        return estimate_panel_bytes_per_entry(False, problem.should_extrapolate, dtype, storage)
    return None


def estimate_precision_bytes(problem: Problem) -> int:
    """Return the memory for the nonzero entries of Θ, or 0 if even a dense Θ would be negligible.

    The estimate counts false edges and edges among duplicates, with at least `TYPICAL_DEGREE` entries a row.
    """
    size = problem.size
    if size * size * PRECISION_ENTRY_BYTES < NEGLIGIBLE_BYTES:
        return 0
    entry_count = 2 * problem.estimate_null_edge_count(size) + problem.duplicate_entry_count
    entry_count = max(entry_count, TYPICAL_DEGREE * size)
    if problem.n_candidates is not None:
        entry_count = min(entry_count, (problem.n_candidates + 1) * size)
    return int(PRECISION_ENTRY_BYTES * entry_count)


def fill_weights(storage: DualStorage, rows: slice, weights: WeightTile) -> None:
    """Write `weights`, a tile of Λ that spans all columns, to the `rows` of `storage`."""
    table = storage.weights if len(storage.weights) == 1 else storage.weights[rows]
    with np.errstate(over="ignore"):  # A weight that overflows float32 is effectively infinite.
        storage.scales[rows] = weights.scales
        table[:, : storage.size] = weights.table


def fill_storage(
    storage: DualStorage,
    read_covariance: TileReader,
    read_weights: Callable[[slice, slice], WeightTile],
    pool: ThreadPool,
) -> None:
    """Fill S and Λ in `storage` from functions of (rows, columns). S gets a unit diagonal; W is unchanged."""

    def fill_rows(rows: slice) -> None:
        for columns in make_slices(rows.stop, TILE_WIDTH):
            storage.covariance[rows, columns] = read_covariance(rows, columns)
        np.fill_diagonal(storage.covariance[rows, rows], 1)
        mirror_lower_triangle(storage.covariance, rows.start, rows.stop)
        fill_weights(storage, rows, read_weights(rows, slice(0, storage.size)))

    pool.map(fill_rows, make_slices(storage.size, PANEL)[::-1])


def select_covariance_source(problem: Problem, dtype: np.dtype[Any]) -> Covariance:
    """Return the problem's S, computed in float32 if `dtype` is float32 and p is large enough to gain."""
    if dtype == np.float32 and problem.size > TILE_WIDTH:
        return problem.covariance.to_low_precision()[0]
    return problem.covariance


def allocate_storage(problem: Problem, dtype: np.dtype[Any]) -> DualStorage:
    """Allocate the arrays for `problem`, with W = 0. `fill_storage` sets S and Λ."""
    size = problem.size
    dual = allocate_padded(round_up_to_strips(size), size, dtype)
    covariance = allocate_padded(round_up_to_strips(size), size, dtype)
    weights = allocate_padded(1 if problem.penalty.is_rank_one else size, size, dtype)
    return DualStorage(dual, covariance, weights, np.empty(size, dtype), size)


def build_storage(problem: Problem, dtype: np.dtype[Any], pool: ThreadPool) -> DualStorage:
    """Return storage with the S and Λ of `problem`, and W = 0."""
    storage = allocate_storage(problem, dtype)
    source = select_covariance_source(problem, dtype)
    fill_storage(storage, source.compute_tile, problem.penalty.compute_tile, pool)
    return storage


class DualCache:
    """The storage of the last solve on a regularization path, for a next solve on the same S and variables.

    A pickled copy is empty, so the arrays never leave their process. A cache miss only costs time.
    """

    def __init__(self) -> None:
        self._entry: tuple[DualStorage, Floats] | None = None  # The storage, and a sample of its Λ.

    def __reduce__(self) -> tuple[Any, ...]:
        return DualCache, ()

    def put(self, storage: DualStorage, problem: Problem) -> None:
        """Cache `storage`, which holds the weights of `problem`."""
        self._entry = storage, problem.sample_penalty_weights().weights

    def clear(self) -> None:
        self._entry = None

    def take(self, problem: Problem, dtype: np.dtype[Any], pool: ThreadPool) -> DualStorage | None:
        """Empty the cache, and return its storage adapted to `problem`, or None if it has none in `dtype`.

        Λ is replaced, and W - S is scaled by the factor by which Λ has shrunk, unless W is nearly feasible.
        """
        if self._entry is None:
            return None
        storage, old_weights = self._entry
        self.clear()
        if storage.dual.dtype != dtype:
            return None
        is_scalable = (old_weights > 0) & (old_weights < np.inf)
        new_weights = problem.sample_penalty_weights().weights
        fraction = float((new_weights[is_scalable] / old_weights[is_scalable]).min(initial=1))
        ones = np.ones_like(storage.dual[0])

        def update_rows(rows: slice) -> None:
            fill_weights(storage, rows, problem.penalty.compute_tile(rows, slice(0, storage.size)))
            if fraction < NEARLY_FEASIBLE_FRACTION:
                blend_with_covariance(storage, ones, rows.start, rows.stop, fraction)

        pool.map(update_rows, make_slices(storage.size, PANEL))
        return storage


def factor_if_well_conditioned(matrix: Floats) -> Cholesky | None:
    """Return the Cholesky factor of a correlation matrix, or None if a pivot is within rounding of zero."""
    factor = factorize_dense(np.array(matrix, np.float64, order="C"))
    if not factor:
        return None
    min_squared_pivot = factor.fronts[0].pivot.diagonal().min() ** 2
    rounding_error = 100 * len(matrix) * np.finfo(np.float64).eps
    return factor if min_squared_pivot > rounding_error else None


def write_inverse(dual: Floats, factor: Cholesky, size: int, pool: ThreadPool) -> None:
    """Write the exactly symmetric inverse of the factorized matrix to the padded `dual`, which must be 0."""
    factor.write_inverse(np.arange(size), dual[:size, :size], pool)
    pool.map(lambda rows: mirror_lower_triangle(dual, rows.start, rows.stop), make_slices(size, PANEL))


def _shrink_to_feasible(storage: DualStorage, pool: ThreadPool, accepted_fraction: float = 1.0) -> bool:
    """Scale W to a unit diagonal, and move it toward S until it is feasible. Return False if it reaches S.

    W is only scaled if the feasible fraction of W - S is at least `accepted_fraction`.
    """
    panels = make_slices(storage.size, PANEL)
    factors = np.ones_like(storage.dual[0])
    factors[: storage.size] = storage.dual.diagonal()[: storage.size] ** -0.5
    fraction = min(
        pool.map(lambda rows: compute_feasible_fraction(storage, factors, rows.start, rows.stop), panels)
    )
    if fraction >= accepted_fraction:
        fraction = 1.0
    pool.map(lambda rows: blend_with_covariance(storage, factors, rows.start, rows.stop, fraction), panels)
    return fraction > 0


def _copy_unpenalized_groups(storage: DualStorage) -> bool:
    """Set W = S on each connected group of unpenalized edges. Return False if S is singular on one."""
    _, labels = connected_components(sparse.csr_array(storage.weights[:, : storage.size] == 0))
    for label in np.flatnonzero(np.bincount(labels) > 1):
        group = np.ix_(labels == label, labels == label)
        storage.dual[group] = storage.covariance[group]
        if not factor_if_well_conditioned(storage.covariance[group]):
            return False
    return True


def initialize_dual(
    problem: Problem, storage: DualStorage, warm_start: sparse.csr_array | None, pool: ThreadPool
) -> bool:
    """Set W, which must be 0, to a blend of S with the inverse of the precision `warm_start`.

    The identity takes that inverse's place if there is none, it is too expensive, or some weights are zero.
    W is positive definite if S is positive semidefinite. Return False if no such blend is feasible.
    """
    if warm_start is not None and problem.min_penalty > 0:
        analysis = analyze_sparsity(warm_start)
        if analysis.entry_count <= MAX_FILL_RATIO * warm_start.nnz:
            factor = factorize_sparse(warm_start, pool, analysis)
            if factor:
                write_inverse(storage.dual, factor, storage.size, pool)
                return _shrink_to_feasible(storage, pool, NEARLY_FEASIBLE_FRACTION)
    pool.map(lambda rows: np.fill_diagonal(storage.dual[rows, rows], 1), make_slices(storage.size, PANEL))
    has_definite_start = problem.min_penalty > 0 or _copy_unpenalized_groups(storage)
    return has_definite_start and _shrink_to_feasible(storage, pool)
