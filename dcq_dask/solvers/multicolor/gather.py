"""Fetching from other shards the entries of W that a color's lassos need."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.solvers.block_descent.regressions import make_offsets
from dcq_dask.solvers.multicolor.working_set_kernels import RemoteEntries, WorkingSets, gather_segments

MAX_BATCH_ENTRIES = 2**23  # A color's lassos are split into batches that fetch about this many entries.


class _Request(NamedTuple):
    """A request for W between each member of a working set and the members that follow it.

    The shard that has a member supplies its segment of the entries.
    """

    members: Indices
    lengths: Indices  # The number of following members in the same working set.
    is_last: bool  # Whether the sender has no further batch.


def _find_owners(dual: PanelMatrix, variables: Indices) -> Indices:
    """Return the rank of the shard that has each of `variables`."""
    return np.repeat(np.arange(dual.communicator.size), np.diff(dual.boundaries))[variables // PANEL_WIDTH]


def _serve_request(dual: PanelMatrix, request: _Request, pool: ThreadPool) -> Floats:
    """Return the concatenated segments of the members in this shard."""
    positions = np.flatnonzero(_find_owners(dual, request.members) == dual.communicator.rank)
    offsets = make_offsets(request.lengths[positions])
    values = np.empty(offsets[-1], dual.dtype)

    def gather_part(part: slice) -> None:
        part_offsets = offsets[part.start : part.stop + 1]
        gather_segments(dual.panels, dual.first_panel, request.members, positions[part], part_offsets, values)

    pool.map(gather_part, pool.split_range(len(positions)))
    return values


def iter_lasso_batches(
    dual: PanelMatrix, sets: WorkingSets, is_selected: Indices, pool: ThreadPool
) -> Iterator[tuple[range, RemoteEntries]]:
    """Yield consecutive ranges of the rows of `sets`, with the remote entries of its selected rows."""
    communicator = dual.communicator
    row_count = len(sets.counts)
    if communicator.size == 1:
        yield range(row_count), RemoteEntries(np.empty(0, np.int64), np.empty(0, dual.dtype))
        return
    owners = _find_owners(dual, sets.members)
    # A variable in the padding of the last panel is replaced by the last variable, which is in the same
    # shard.
    slots = np.flatnonzero((owners != communicator.rank) & np.repeat(is_selected, np.diff(sets.offsets)))
    row_offsets = np.searchsorted(slots, sets.offsets)
    remote_counts = np.diff(row_offsets)
    lengths = (np.repeat(row_offsets[1:], remote_counts) - np.arange(len(slots)) - 1).astype(np.int32)
    entry_counts = np.cumsum(remote_counts * (remote_counts - 1) // 2)
    offsets = np.empty(len(owners), np.int64)
    start = 0
    is_finished = False
    while not is_finished:
        limit = entry_counts[start] + MAX_BATCH_ENTRIES if start < row_count else np.inf
        stop = int(np.searchsorted(entry_counts, limit))
        batch = slice(row_offsets[start], row_offsets[stop])
        requests = communicator.gather_all(
            _Request(sets.members[slots[batch]], lengths[batch], stop == row_count)
        )
        replies = communicator.exchange([_serve_request(dual, request, pool) for request in requests])
        by_owner = np.argsort(owners[slots[batch]].astype(np.int16), kind="stable")
        offsets[slots[batch][by_owner]] = make_offsets(lengths[batch][by_owner])[:-1]
        yield range(start, stop), RemoteEntries(offsets, np.concatenate(replies))
        start = stop
        is_finished = all(request.is_last for request in requests)
