"""Ordering a component's variables for the multicolor sweep, which gives panel t the color t mod the count.

Strongly coupled variables should differ in color. A variable moves only within its window, which has one
panel of each color, so the order stays local: a range of it is still a cluster of the graph.
"""

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.linalg.sparse import get_csr_arrays, get_row_indices
from dcq_dask.planning.coloring_kernels import assign_colors
from dcq_dask.solvers.multicolor.coloring import MAX_COLOR_COUNT

WINDOW_SIZE = MAX_COLOR_COUNT * PANEL_WIDTH
# An edge's coupling is its affinity relative to the strongest at its endpoint, to this power. On a smooth
# field all nearby affinities are similar, whereas the lassos' coefficients fall quickly with distance.
COUPLING_EXPONENT = 4


def compute_color_order(affinity: sparse.csr_array) -> Indices:
    """Return the permutation of the symmetric graph `affinity` that sorts each window by color."""
    size = affinity.shape[0]
    indptr, neighbors, affinities = get_csr_arrays(affinity)
    rows = get_row_indices(affinity)
    max_affinities = np.zeros(size)
    np.maximum.at(max_affinities, rows, affinities)
    row_terms = (affinities / max_affinities[rows]) ** COUPLING_EXPONENT * max_affinities[rows]
    column_terms = (affinities / max_affinities[neighbors]) ** COUPLING_EXPONENT * max_affinities[neighbors]
    colors = assign_colors(indptr, neighbors, row_terms + column_terms, WINDOW_SIZE)
    return np.lexsort((colors, np.arange(size) // WINDOW_SIZE))
