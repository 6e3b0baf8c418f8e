"""The colors of a sharded W, and the lasso solutions grouped by color."""

from itertools import pairwise

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.panels import PanelMatrix, count_panels
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.solvers.block_descent.regressions import concatenate_regressions, take_regressions
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions

MIN_COLOR_COUNT = 8  # Each color reads most of W, so a sweep with fewer colors is faster.
MAX_COLOR_COUNT = 16  # An ill-conditioned problem needs fewer sweeps with more colors.


class Color:
    """The panels of `matrix` whose index is `index` modulo `count`."""

    def __init__(self, matrix: PanelMatrix, index: int, count: int) -> None:
        self.index = index
        self.count = count
        # The number of the color's panels that precede each shard, followed by their total.
        self.boundaries: list[int] = (-((index - matrix.boundaries) // count)).tolist()
        self.first_index = self.boundaries[matrix.communicator.rank]
        # Selects the color from an array with one item per panel of this shard.
        self.local_panels = slice((index - matrix.first_panel) % count, None, count)
        self.panel_indices = matrix.first_panel + np.arange(len(matrix.panels))[self.local_panels]

    @property
    def variables(self) -> Indices:
        """The color's variables in this shard, including any in the padding of the last panel."""
        return (self.panel_indices[:, None] * PANEL_WIDTH + np.arange(PANEL_WIDTH)).ravel()

    def contains(self, variables: Indices) -> Indices:
        """Return whether each of `variables` has this color."""
        return variables // PANEL_WIDTH % self.count == self.index

    def split_by_shard(self, array: Floats) -> list[Floats]:
        """Split `array`, which has one item per panel of the color, into each shard's part."""
        return [array[start:stop] for start, stop in pairwise(self.boundaries)]


class ColoredRegressions:
    """The `regressions` of the padded columns of one shard of `matrix`, split into `color_count` colors."""

    def __init__(self, matrix: PanelMatrix, color_count: int, regressions: Regressions) -> None:
        nonempty_count = min(color_count, count_panels(matrix.size))
        self.colors = [Color(matrix, index, color_count) for index in range(nonempty_count)]
        first_column = matrix.padded_columns.start
        self.by_color = [
            take_regressions(regressions, color.variables - first_column) for color in self.colors
        ]

    @property
    def entry_count(self) -> int:
        """The number of nonzero coefficients."""
        return sum(int(np.count_nonzero(regressions.beta)) for regressions in self.by_color)

    def sum_couplings(self) -> float:
        """Return Σ |β_ja| over the pairs of variables that have the same color."""
        pairs = zip(self.colors, self.by_color, strict=True)
        return float(sum(np.abs(rows.beta[color.contains(rows.support)]).sum() for color, rows in pairs))

    def merge(self) -> Regressions:
        """Return the regressions of all colors, in the order of the variables."""
        variables = np.concatenate([color.variables for color in self.colors])
        return take_regressions(concatenate_regressions(self.by_color), np.argsort(variables))
