"""The local moving phase of the Louvain method for community detection."""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel

MIN_MODULARITY_GAIN = 1e-7  # The phase ends after a pass that increases the modularity by no more than this.


@kernel
def move_vertices(
    indptr: Indices, neighbors: Indices, weights: Floats, order: Indices, degrees: Floats, labels: Indices,
    volumes: Floats, community_weights: Floats,
) -> None:  # fmt: skip
    """Move each vertex in `order` to the adjacent community that most increases modularity, until converged.

    The graph is in CSR form (`indptr`, `neighbors`, `weights`). Let w(v, c) be the weight of the edges from
    vertex v to community c, and vol(c) the sum of the degrees in c without v. Then v moves to the c with the
    largest

        score(c) = w(v, c) - degrees[v] * vol(c) / sum(degrees),

    which increases the modularity by 2 * (score(c) - score(current community)) / sum(degrees).

    `labels` and `volumes`, the sum of `degrees` for each label, are updated in place. `community_weights` is
    a buffer for w(v, c), which is all zeros on entry and on return.
    """
    total_degree = 0.0
    for degree in degrees:
        total_degree += degree
    gain = np.inf
    while gain > MIN_MODULARITY_GAIN * total_degree:
        gain = 0.0
        for vertex in order:
            current_label = labels[vertex]
            degree_fraction = degrees[vertex] / total_degree
            for index in range(indptr[vertex], indptr[vertex + 1]):
                if neighbors[index] != vertex:
                    community_weights[labels[neighbors[index]]] += weights[index]
            volumes[current_label] -= degrees[vertex]
            current_score = community_weights[current_label] - degree_fraction * volumes[current_label]
            best_label = current_label
            best_score = current_score
            for index in range(indptr[vertex], indptr[vertex + 1]):
                label = labels[neighbors[index]]
                if community_weights[label] > 0:
                    score = community_weights[label] - degree_fraction * volumes[label]
                    if score > best_score:
                        best_label = label
                        best_score = score
                community_weights[label] = 0
            labels[vertex] = best_label
            volumes[best_label] += degrees[vertex]
            gain += 2 * (best_score - current_score)
