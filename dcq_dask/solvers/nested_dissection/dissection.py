"""Recursive geometric bisection of the candidate pairs into a binary tree, whose leaves are small patches.

Each pair is assigned to a side by its midpoint. The variables that occur on both sides of a cut are its
separator. A node's boundary consists of the variables that its subtree shares with the rest of the tree.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.threads import check_cancelled

# A patch has at most max(PATCH_SIZE, PATCH_SIZE_PER_DEGREE * mean candidates per variable) variables.
PATCH_SIZE = 400
PATCH_SIZE_PER_DEGREE = 5
CUT_OFFSET_RANGE = 0.04, 0.14  # The random offset of a small node's cut from the median, as a quantile.
MAX_SAMPLED_PAIRS = 2000  # Pairs used to position a cut.
NO_INDICES = np.empty(0, np.int64)

TreePath = tuple[int, ...]  # The child indices, 0 or 1, that lead from the root to a node.


@dataclass(frozen=True)
class DissectionNode(Sized):
    """A node of the dissection tree. Every variable with a pair is interior to exactly one node."""

    variables: Indices  # The interior variables, which this node eliminates, followed by the boundary.
    n_interior: int
    parent_indices: Indices  # The boundary's indices in the parent's `variables`, in ascending order.
    pairs: Indices  # For a leaf, the indices of its candidate pairs.
    endpoints: Indices  # For a leaf, shape (2, n_pairs): those pairs' endpoints, as indices in `variables`.
    children: tuple["DissectionNode", ...] = ()

    @property
    def boundary(self) -> Indices:
        """The boundary, as indices in `variables`."""
        return np.arange(self.n_interior, len(self.variables))

    def get_descendant(self, path: TreePath) -> "DissectionNode":
        return self.children[path[0]].get_descendant(path[1:]) if path else self

    def iter_nodes(self) -> Iterator["DissectionNode"]:
        """Yield this node and all its descendants, in preorder."""
        yield self
        for child in self.children:
            yield from child.iter_nodes()


def iter_cached_boundary_sizes(node: DissectionNode, path: TreePath = ()) -> Iterator[tuple[TreePath, int]]:
    """Yield the path and boundary size of each second child below `node`, which is at `path`.

    These are the nodes whose Schur complements a sweep caches.
    """
    for index, child in enumerate(node.children):
        child_path = (*path, index)
        if index == 1:
            yield child_path, len(child.parent_indices)
        yield from iter_cached_boundary_sizes(child, child_path)


def _bisect_pairs(points: Floats, endpoints: Indices, rng: np.random.Generator) -> Indices:
    """Return the mask of the pairs on the first side of a cut across their midpoints' principal axis."""
    n_pairs = endpoints.shape[1]
    stride = -(-n_pairs // MAX_SAMPLED_PAIRS)
    doubled_midpoints = points[endpoints[:, ::stride]].sum(axis=0)
    centered = doubled_midpoints - doubled_midpoints.mean(axis=0)
    axis = np.linalg.eigh(centered.T @ centered)[1][:, -1] * rng.choice((-1, 1))
    # Between sweeps, the cut of a large node needs to move by no more than the width of a patch.
    offset_scale = min(1, 3 * math.sqrt(PATCH_SIZE / len(points)))
    offset = rng.choice((-1, 1)) * rng.uniform(*CUT_OFFSET_RANGE) * offset_scale
    threshold = np.quantile(doubled_midpoints @ axis, 0.5 + offset)
    projections = points @ axis
    is_first = projections[endpoints[0]] + projections[endpoints[1]] < threshold
    # Coincident midpoints can unbalance the cut. Then split by index instead.
    is_balanced = n_pairs / 8 <= np.count_nonzero(is_first) <= 7 * n_pairs / 8
    return is_first if is_balanced else np.arange(n_pairs) < n_pairs // 2


def _mark_endpoints(endpoints: Indices, size: int) -> Indices:
    """Return the mask of the variables, out of `size`, that occur in `endpoints`."""
    is_endpoint = np.zeros(size, bool)
    is_endpoint[endpoints[0]] = True
    is_endpoint[endpoints[1]] = True
    return is_endpoint


def build_dissection_tree(points: Floats, endpoints: Indices, seed: int) -> DissectionNode:
    """Return a dissection tree for the pairs `endpoints`, of shape (2, n_pairs), among `points`.

    Each `seed` gives different patches. Patches preserve the order of the pairs, and omit variables that
    have no pair.
    """
    rng = np.random.default_rng(seed)
    max_patch_size = max(PATCH_SIZE, PATCH_SIZE_PER_DEGREE * endpoints.size / len(points))

    def build_node(
        variables: Indices, pairs: Indices, endpoints: Indices, boundary: Indices, parent_indices: Indices
    ) -> DissectionNode:
        """Build the subtree for `pairs`. `endpoints` and `boundary` are indices in `variables`."""
        check_cancelled()
        size = len(variables)
        is_interior = np.ones(size, bool)
        is_interior[boundary] = False
        if size <= max_patch_size:
            front = np.r_[np.flatnonzero(is_interior), boundary]
            front_indices = np.argsort(front).astype(np.int32)
            n_interior = size - len(boundary)
            return DissectionNode(
                variables[front], n_interior, parent_indices, pairs, front_indices[endpoints]
            )

        is_first = _bisect_pairs(points[variables], endpoints, rng)
        halves = [(pairs[mask], endpoints.compress(mask, axis=1)) for mask in (is_first, ~is_first)]
        member_masks = [_mark_endpoints(half_endpoints, size) for _, half_endpoints in halves]
        separator = np.flatnonzero(is_interior & member_masks[0] & member_masks[1])
        front = np.r_[separator, boundary]
        children = []
        for (half_pairs, half_endpoints), is_member in zip(halves, member_masks, strict=True):
            child_indices = np.cumsum(is_member, dtype=np.int32) - 1
            shared = np.flatnonzero(is_member[front])
            child_boundary = child_indices[front[shared]]
            children.append(
                build_node(
                    variables[is_member], half_pairs, child_indices[half_endpoints], child_boundary, shared
                )
            )
        return DissectionNode(
            variables[front], len(separator), parent_indices, NO_INDICES, NO_INDICES, tuple(children)
        )

    has_pair = _mark_endpoints(endpoints, len(points))
    all_pairs = np.arange(endpoints.shape[1], dtype=np.int32)
    root_indices = np.cumsum(has_pair, dtype=np.int32) - 1
    return build_node(np.flatnonzero(has_pair), all_pairs, root_indices[endpoints], NO_INDICES, NO_INDICES)
