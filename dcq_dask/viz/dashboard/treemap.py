"""Treemap layout: the tree of blocks as nested rectangles whose areas are proportional to their sizes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

ASPECT_RATIO = 2.0  # The treemap has this width and a height of 1.


class Tile(NamedTuple):
    """The rectangle of the block `name`."""

    name: str
    left: float
    right: float
    bottom: float
    top: float


def _split_area(names: list[str], sizes: dict[str, int], area: Tile) -> Iterator[Tile]:
    """Yield a tile in `area` for each block, by recursively bisecting the total size and the longer side."""
    if len(names) == 1:
        yield area._replace(name=names[0])
        return
    cumulative_sizes = list(accumulate(sizes[name] for name in names))
    total_size = cumulative_sizes[-1]
    split_index = min(
        range(1, len(names)), key=lambda index: abs(2 * cumulative_sizes[index - 1] - total_size)
    )
    fraction = cumulative_sizes[split_index - 1] / total_size
    width = area.right - area.left
    height = area.top - area.bottom
    if width >= height:
        boundary = area.left + fraction * width
        halves = area._replace(right=boundary), area._replace(left=boundary)
    else:
        boundary = area.top - fraction * height
        halves = area._replace(bottom=boundary), area._replace(top=boundary)
    yield from _split_area(names[:split_index], sizes, halves[0])
    yield from _split_area(names[split_index:], sizes, halves[1])


def compute_treemap(sizes: dict[str, int]) -> tuple[list[Tile], list[Tile]]:
    """Return the tiles of the leaf blocks, and those of the blocks that have children.

    `sizes` has the variable count of each block, by a dotted name: "0.1" is a child of "0".
    """
    children = defaultdict(list)
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        children[name.rpartition(".")[0]].append(name)
    leaves: list[Tile] = []
    parents = [Tile("", 0, ASPECT_RATIO, 0, 1)] if sizes else []
    for parent in parents:  # A breadth-first traversal: the list grows during the loop.
        for tile in _split_area(children[parent.name], sizes, parent):
            if tile.name in children:
                parents.append(tile)
            else:
                leaves.append(tile)
    return leaves, parents[1:]
