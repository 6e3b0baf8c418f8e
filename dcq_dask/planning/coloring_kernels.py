"""A kernel that colors a weighted graph so that little weight joins vertices of the same color.

The coloring serves two color counts. With the smaller one, the colors c and c + `MIN_COLOR_COUNT` are merged.
So an edge costs its weight once if its endpoints' colors are merged, and twice if they are equal.
"""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import allocating_kernel, subroutine
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.solvers.multicolor.coloring import MAX_COLOR_COUNT, MIN_COLOR_COUNT

IMPROVEMENT_PASSES = 2


@subroutine
def _add_costs(
    indptr: Indices, neighbors: Indices, weights: Floats, vertex: int, color: int, sign: float, costs: Floats
) -> None:
    """Add to `costs[neighbor, c]` the cost of color c for each neighbor of a `vertex` with `color`."""
    merged_color = (color + MIN_COLOR_COUNT) % MAX_COLOR_COUNT
    for e in range(indptr[vertex], indptr[vertex + 1]):
        costs[neighbors[e], color] += 2 * sign * weights[e]
        costs[neighbors[e], merged_color] += sign * weights[e]


@allocating_kernel
def assign_colors(indptr: Indices, neighbors: Indices, weights: Floats, window_size: int) -> Indices:
    """Return a color for each vertex, such that sorting a window by color gives its panel t the color t.

    A greedy assignment is improved by exchanging the colors of two vertices of a window.
    """
    size = len(indptr) - 1
    colors = np.empty(size, np.int64)
    costs = np.zeros((size, MAX_COLOR_COUNT))
    for start in range(0, size, window_size):
        stop = min(start + window_size, size)
        free_counts = np.zeros(MAX_COLOR_COUNT, np.int64)
        for position in range(stop - start):
            free_counts[position // PANEL_WIDTH] += 1
        for vertex in range(start, stop):
            min_cost = np.inf
            for color in range(MAX_COLOR_COUNT):
                cost = costs[vertex, color] - 1e-12 * free_counts[color]
                if free_counts[color] and not cost >= min_cost:
                    min_cost = cost
                    colors[vertex] = color
            free_counts[colors[vertex]] -= 1
            _add_costs(indptr, neighbors, weights, vertex, colors[vertex], 1.0, costs)
    for _ in range(IMPROVEMENT_PASSES):
        for vertex in range(size):
            color = colors[vertex]
            if costs[vertex, color] <= 1e-12:
                continue
            start = vertex - vertex % window_size
            max_gain = 1e-12
            partner = -1
            for other in range(start, min(start + window_size, size)):
                gain = costs[vertex, color] - costs[vertex, colors[other]]
                gain += costs[other, colors[other]] - costs[other, color]
                if gain > max_gain:
                    max_gain = gain
                    partner = other
            if partner >= 0:
                for moved, new_color in ((vertex, colors[partner]), (partner, color)):
                    _add_costs(indptr, neighbors, weights, moved, colors[moved], -1.0, costs)
                    _add_costs(indptr, neighbors, weights, moved, new_color, 1.0, costs)
                    colors[moved] = new_color
    return colors
