"""A symmetric matrix in panel-major layout, whose panels may be sharded over several processes.

A panel is `PANEL_WIDTH` consecutive columns, and `panels[t, i, c]` is the entry (i, t * PANEL_WIDTH + c):

      panel 0  panel 1  panel 2        The product of a sparse matrix with one panel reads a few megabytes of
    ┌────────┬────────┬────────┐       contiguous memory, which stay in the cache. A tile is the square of
    │  tile  │        │        │       `PANEL_WIDTH` consecutive rows of one panel. A shard is a range of
    ├────────┤        │        │       consecutive panels.
    │        │        │        │
    └────────┴────────┴────────┘
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.communicator import SINGLE_PROCESS, Communicator
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.jit import jitable
from dcq_dask.linalg.simd import PANEL_WIDTH, allocate_aligned

MAX_BLOCK_PANELS = 32  # Passes over a matrix work on square blocks of at most this many panels.
MIN_BLOCK_PANELS = 4
MIN_BLOCK_COUNT = 12  # Blocks are narrowed to reach this count, so that all threads have work.

Block = TypeVar("Block")
Value = TypeVar("Value")


@jitable
def count_panels(size: int) -> int:
    """Return the number of panels that cover `size` columns."""
    return -(-size // PANEL_WIDTH)


def allocate_panels(panel_count: int, row_count: int, dtype: DTypeLike) -> Floats:
    """Return zeros of shape (`panel_count`, `row_count`, PANEL_WIDTH).

    One row of padding per panel keeps the stride from being a power of two. It also makes the array
    non-contiguous like the result of `view_as_panels`, so numba compiles one kernel for both.
    """
    return allocate_aligned((panel_count, row_count + 1, PANEL_WIDTH), dtype)[:, :-1]


@jitable
def view_as_panels(matrix: Floats, size: int) -> Floats:
    """Return a view, indexed as panels, of `size` columns of a row-major `matrix` from `allocate_padded`."""
    panel_count = count_panels(size)
    shape = panel_count, min(len(matrix), panel_count * PANEL_WIDTH), PANEL_WIDTH
    strides = PANEL_WIDTH * matrix.itemsize, matrix.strides[0], matrix.itemsize
    return as_strided(matrix, shape, strides)


def split_panels(size: int, shard_count: int) -> Indices:
    """Return the first panel of each of `shard_count` nearly equal shards, followed by the panel count."""
    return np.arange(shard_count + 1) * count_panels(size) // shard_count


class BlockPair(NamedTuple):
    """A block of a matrix, as ranges of panels. It stands for its transpose too."""

    rows: range
    columns: range

    @property
    def transposed(self) -> "BlockPair":
        return BlockPair(self.columns, self.rows)

    @property
    def is_diagonal(self) -> bool:
        return self.rows == self.columns


@dataclass(frozen=True)
class PanelMatrix:
    """This process's shard of a symmetric `size` x `size` matrix. The padding is zero."""

    panels: Floats
    size: int
    communicator: Communicator = SINGLE_PROCESS

    @staticmethod
    def allocate(size: int, dtype: DTypeLike, communicator: Communicator = SINGLE_PROCESS) -> "PanelMatrix":
        """Return this process's shard of a zero matrix."""
        panel_count = np.diff(split_panels(size, communicator.size))[communicator.rank]
        panels = allocate_panels(panel_count, count_panels(size) * PANEL_WIDTH, dtype)
        return PanelMatrix(panels, size, communicator)

    @staticmethod
    def from_padded(matrix: Floats, size: int) -> "PanelMatrix":
        """Return a view of a row-major `matrix` from `allocate_padded`."""
        return PanelMatrix(view_as_panels(matrix, size), size)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.panels.dtype

    @property
    def boundaries(self) -> Indices:
        """The first panel of each shard, followed by the panel count."""
        return split_panels(self.size, self.communicator.size)

    @property
    def first_panel(self) -> int:
        """The index, in the whole matrix, of `panels[0]`."""
        return self.communicator.rank * count_panels(self.size) // self.communicator.size

    @property
    def padded_columns(self) -> range:
        """The columns of this shard, including any padding."""
        return range(self.first_panel * PANEL_WIDTH, (self.first_panel + len(self.panels)) * PANEL_WIDTH)

    def get_variables(self, panels: range) -> slice:
        """Return the columns in `panels`, without the padding."""
        return slice(panels.start * PANEL_WIDTH, min(panels.stop * PANEL_WIDTH, self.size))

    def read_tile(self, rows: slice, columns: slice) -> Floats:
        """Return a copy of `matrix[rows, columns]`, which must be in this shard."""
        panels, lanes = np.divmod(np.arange(self.size)[columns], PANEL_WIDTH)
        return self.panels[panels - self.first_panel, : self.size][:, rows][np.arange(len(lanes)), :, lanes].T

    def get_blocks(self, rank: int) -> list[range]:
        """Return the panels of shard `rank`, split into nearly equal ranges."""
        start, stop = self.boundaries[rank : rank + 2].tolist()
        width = np.clip(count_panels(self.size) // MIN_BLOCK_COUNT, MIN_BLOCK_PANELS, MAX_BLOCK_PANELS)
        edges = np.linspace(start, stop, -(-(stop - start) // width) + 1).astype(int).tolist()
        return list(map(range, edges, edges[1:]))

    def get_local_pairs(self) -> list[BlockPair]:
        """Return the blocks on and below the diagonal whose rows and columns both belong to this shard."""
        blocks = self.get_blocks(self.communicator.rank)
        pairs = [
            BlockPair(rows, columns) for index, rows in enumerate(blocks) for columns in blocks[: index + 1]
        ]
        return sorted(pairs, key=lambda pair: pair.is_diagonal)  # The cheaper diagonal blocks come last.

    def _iter_remote_pairs(self) -> Iterator[list[list[BlockPair]]]:
        """Yield, for each round of messages, the blocks in this shard's columns to send to each shard.

        Of a block between two shards and its transpose, exactly one is sent. They alternate like the squares
        of a checkerboard, so that all shards have the same load.
        """
        local_rank = self.communicator.rank
        blocks = [self.get_blocks(rank) for rank in range(self.communicator.size)]
        for round_index in range(max(map(len, blocks)) if len(blocks) > 1 else 0):
            yield [
                [
                    BlockPair(rows, columns)
                    for index, rows in enumerate(blocks[rank])
                    for columns in blocks[local_rank][round_index : round_index + 1]
                    if rank != local_rank and (index + round_index) % 2 == (rank > local_rank)
                ]
                for rank in range(len(blocks))
            ]

    def get_assigned_pairs(self) -> list[BlockPair]:
        """Return blocks in this shard's columns. Over all shards, they cover each pair of variables once."""
        remote_pairs = [pair for by_rank in self._iter_remote_pairs() for pairs in by_rank for pair in pairs]
        return remote_pairs + self.get_local_pairs()

    def map_pairs(
        self,
        produce: Callable[[BlockPair], Block],
        consume: Callable[[BlockPair, Block], Value],
        pool: ThreadPool,
    ) -> list[Value]:
        """Call `consume(pair, produce(pair))` for each assigned block, and return this shard's results.

        `produce` runs in the shard that has `pair.columns`, and `consume` in the one that has `pair.rows`.
        """
        values = pool.map(lambda pair: consume(pair, produce(pair)), self.get_local_pairs())
        for pairs_by_rank in self._iter_remote_pairs():
            blocks = iter(pool.map(produce, [pair for pairs in pairs_by_rank for pair in pairs]))
            messages = [[(pair, next(blocks)) for pair in pairs] for pairs in pairs_by_rank]
            received = [item for message in self.communicator.exchange(messages) for item in message]
            values += pool.map(lambda item: consume(*item), received)
        return values
