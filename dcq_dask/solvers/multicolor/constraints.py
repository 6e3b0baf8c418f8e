"""The constraints |W - S| <= Λ of one shard, and the initial W.

A sweep scans S and Λ only to choose the working sets, so S may be approximate there. The lassos need exact
values, but only on the working sets.
"""

from typing import Any, Protocol

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.communicator import Communicator
from dcq_dask.core.threads import ThreadPool, make_slices
from dcq_dask.linalg.panel_kernels import read_entries, write_block
from dcq_dask.linalg.panels import BlockPair, PanelMatrix, allocate_panels, count_panels, view_as_panels
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.problems.base import TILE_COLUMNS, Problem
from dcq_dask.problems.weighted_penalty import compute_multiplier_entries, split_weighting
from dcq_dask.problems.weighting_kernels import make_uniform_weighting
from dcq_dask.solvers.dual_storage import CovarianceStorage, select_covariance_source
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.multicolor.coloring import Color
from dcq_dask.solvers.multicolor.working_set_kernels import ConstraintPanels

QUANTIZATION_STEP = 1 / 32_000  # Correlations in [-1, 1] then fit in int16.
PANELS_PER_TASK = 8
# With up to 500 samples, computing the lassos' entries of S costs less than writing and scanning an exact S.
MAX_CHEAP_BYTES_PER_VARIABLE = 500 * 16


class Constraints(Protocol):
    """S and Λ in the columns of one shard."""

    is_recomputed: bool  # Whether `get_panels` allocates S, because memory is too short to store it.

    def get_panels(self, color: Color, pool: ThreadPool) -> ConstraintPanels:
        """Return S and Λ on the color's panels."""

    def compute_entries(self, rows: Indices, columns: Indices) -> tuple[Floats, Floats]:
        """Return S and Λ at these entries, in float64. The `columns` must be in this shard."""


class DenseConstraints:
    """The S and Λ of a `DualStorage`, which may change between sweeps."""

    is_recomputed = False

    def __init__(self, storage: DualStorage) -> None:
        self._storage = storage
        self._weighting = make_uniform_weighting(storage.size).to_padded(storage.dual.dtype)

    def get_panels(self, color: Color, pool: ThreadPool) -> ConstraintPanels:
        storage = self._storage
        covariance = view_as_panels(storage.covariance, storage.size)[color.local_panels]
        weights = view_as_panels(storage.weights, storage.size)[color.local_panels]
        return ConstraintPanels(covariance, 1.0, 0.0, weights, storage.scales, self._weighting)

    def compute_entries(self, rows: Indices, columns: Indices) -> tuple[Floats, Floats]:
        storage = self._storage
        weight_rows = 0 if len(storage.weights) == 1 else columns
        weights = storage.scales[columns].astype(float) * storage.weights[weight_rows, rows]
        return storage.covariance[columns, rows].astype(float), weights


def compute_blend_fraction(problem: Problem) -> float:
    """Return a t for which W = t S + (1 - t) I is feasible, given that no entry of S exceeds 1 in size."""
    return 1 - min(problem.min_penalty, 0.99)


class PanelConstraints:
    """The constraints of a `problem` with a positive semidefinite S and a positive Λ, in panel-major layout.

    `dual` is the shard of the initial W, a blend of S and the identity.
    """

    def __init__(
        self,
        problem: Problem,
        dtype: np.dtype[Any],
        storage: CovarianceStorage,
        communicator: Communicator,
        pool: ThreadPool,
    ) -> None:
        self._problem = problem
        self._source = select_covariance_source(problem, dtype)
        has_cheap_entries = problem.covariance.copy_bytes <= MAX_CHEAP_BYTES_PER_VARIABLE * problem.size
        self._penalty, self._weighting = split_weighting(problem.penalty, problem.size)
        self._padded_weighting = self._weighting.to_padded(dtype)
        if storage == "dense" and self._penalty.is_rank_one and has_cheap_entries:
            storage = "quantized"
        self._is_exact = storage == "dense"
        self._unit = 1.0 if self._is_exact else QUANTIZATION_STEP
        self.dual = PanelMatrix.allocate(problem.size, dtype, communicator)
        self._covariance: PanelMatrix | None = None
        self.is_recomputed = storage == "recomputed"
        if not self.is_recomputed:
            self._covariance = PanelMatrix.allocate(
                problem.size, dtype if self._is_exact else np.int16, communicator
            )
        self.dual.map_pairs(self._initialize_block, self._initialize_transposed_block, pool)
        self._weights: tuple[Floats, Floats] | None = None
        if self._penalty.is_rank_one or self._is_exact:
            first_panel = self.dual.first_panel
            self._weights = self._compute_weights(first_panel + np.arange(len(self.dual.panels)), pool)

    def _write_block(self, pair: BlockPair, tile: Floats, is_transposed: bool) -> None:
        """Write `tile`, which is S on `pair` or on its transpose, to the stored S and to W."""
        corner = pair.rows.start * PANEL_WIDTH, pair.columns.start - self.dual.first_panel
        write_block(tile, is_transposed, compute_blend_fraction(self._problem), self.dual.panels, *corner)
        if self._covariance:
            write_block(tile, is_transposed, 1 / self._unit, self._covariance.panels, *corner)

    def _initialize_block(self, pair: BlockPair) -> Floats:
        """Initialize the block `pair`, and return S on it, padded to whole panels."""
        tile = self._source.compute_tile(*map(self.dual.get_variables, pair))
        if pair.is_diagonal:
            tile = np.tril(tile) + np.tril(tile, -1).T
        tile = _pad_to_panels(tile, self.dual.dtype)
        self._write_block(pair, tile, is_transposed=False)
        return tile

    def _initialize_transposed_block(self, pair: BlockPair, tile: Floats) -> None:
        if pair.is_diagonal:
            variables = np.arange(self.dual.size)[self.dual.get_variables(pair.rows)]
            panels, lanes = np.divmod(variables, PANEL_WIDTH)
            self.dual.panels[panels - self.dual.first_panel, variables, lanes] = 1
        else:
            self._write_block(pair.transposed, tile, is_transposed=True)

    def _get_variables(self, panel_indices: Indices) -> Indices:
        """Return the variables of the panels, with the last variable in place of any padding."""
        variables = panel_indices[:, None] * PANEL_WIDTH + np.arange(PANEL_WIDTH)
        return variables.ravel().clip(max=self.dual.size - 1)

    def _compute_weights(self, panel_indices: Indices, pool: ThreadPool) -> tuple[Floats, Floats]:
        """Return the `weights` and `scales` of `ConstraintPanels` for these panels."""
        penalty = self._penalty
        dual = self.dual
        table = allocate_panels(
            len(panel_indices), 1 if penalty.is_rank_one else dual.panels.shape[1], dual.dtype
        )
        with np.errstate(over="ignore"):  # A weight that overflows float32 is effectively infinite.
            scales = penalty.compute_tile(slice(0, dual.size), slice(0, 1)).scales.astype(dual.dtype)

        def fill_panel(index: int) -> None:
            panel = panel_indices[index]
            values = penalty.compute_tile(
                slice(0, dual.size), dual.get_variables(range(panel, panel + 1))
            ).table
            with np.errstate(over="ignore"):
                table[index, : len(values), : values.shape[1]] = values

        pool.map(fill_panel, range(len(panel_indices)))
        return table, scales

    def _compute_covariance(self, panel_indices: Indices, pool: ThreadPool) -> Floats:
        """Return the quantized S on these panels."""
        size = self.dual.size
        panels = allocate_panels(len(panel_indices), count_panels(size) * PANEL_WIDTH, np.int16)
        # Appending the panels' variables makes them a contiguous range.
        source = self._source.take(np.concatenate([np.arange(size), self._get_variables(panel_indices)]))

        def fill_rows(rows: slice) -> None:
            for group in make_slices(len(panel_indices), TILE_COLUMNS // PANEL_WIDTH):
                columns = slice(size + group.start * PANEL_WIDTH, size + group.stop * PANEL_WIDTH)
                tile = _pad_to_panels(source.compute_tile(rows, columns), self.dual.dtype)
                write_block(tile, False, 1 / QUANTIZATION_STEP, panels, rows.start, group.start)

        pool.map(fill_rows, make_slices(size, PANELS_PER_TASK * PANEL_WIDTH))
        return panels

    def get_panels(self, color: Color, pool: ThreadPool) -> ConstraintPanels:
        if self._covariance:
            covariance = self._covariance.panels[color.local_panels]
        else:
            covariance = self._compute_covariance(color.panel_indices, pool)
        # A weighted Λ inherits up to 2 * slope times the error of S.
        error = 0.0 if self._is_exact else 2 * QUANTIZATION_STEP * (1 + self._weighting.slope)
        if self._weights:
            table, scales = self._weights
            table = table[color.local_panels]
        else:
            table, scales = self._compute_weights(color.panel_indices, pool)
        return ConstraintPanels(covariance, self._unit, error, table, scales, self._padded_weighting)

    def compute_entries(self, rows: Indices, columns: Indices) -> tuple[Floats, Floats]:
        if self._covariance and self._is_exact:
            covariances = np.empty(len(rows))
            read_entries(self._covariance.panels, self.dual.first_panel, rows, columns, covariances)
        else:
            covariances = self._problem.covariance.compute_entries(columns, rows)
        weights = self._penalty.compute_entries(rows, columns)
        if self._weighting.slope:
            weights *= compute_multiplier_entries(self._weighting, [covariances], rows, columns)
        return covariances, weights


def _pad_to_panels(tile: Floats, dtype: np.dtype[Any]) -> Floats:
    """Return `tile` as a contiguous `dtype` array, zero-padded to whole panels on both axes."""
    tile = np.ascontiguousarray(tile, dtype)
    padding = [(0, -length % PANEL_WIDTH) for length in tile.shape]
    return np.pad(tile, padding) if np.any(padding) else tile
