"""The memory and operation count of nested dissection, estimated from one sample dissection tree."""

from functools import partial
from typing import NamedTuple

from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.linalg.radius_neighbors import find_neighbor_pairs
from dcq_dask.solvers.nested_dissection.candidates import CandidatePairs
from dcq_dask.solvers.nested_dissection.dissection import (
    DissectionNode,
    build_dissection_tree,
    iter_cached_boundary_sizes,
)
from dcq_dask.solvers.nested_dissection.solver import NestedDissectionSolver
from dcq_dask.solvers.refinement_entry import RefinementRequest

BYTES_PER_PAIR = 80  # For S, Λ, two trees, and the scratch arrays that build a tree.
MEMORY_SAFETY_FACTOR = 1.25  # Each sweep uses a different tree.


class DissectionStrategy(NamedTuple):
    """The `RefinementEntry` for nested dissection."""

    n_patches: int
    distributed_bytes: int  # Memory that is divided among the workers.
    worker_bytes: int  # Memory that each worker needs.
    operation_count: float  # Proportional to the floating-point operations of one sweep.
    unused_bytes: (
        int  # The part of `Problem.nbytes` for copies of the samples, which this solver never makes.
    )

    @property
    def requires_definite_start(self) -> bool:
        return False  # The first sweep detects an indefinite start without factoring the full matrix.

    @property
    def falls_back_to_spread(self) -> bool:
        return True

    def estimate_memory(self, n_workers: int) -> int:
        return self.distributed_bytes // n_workers + self.worker_bytes - self.unused_bytes

    def build(self, request: RefinementRequest, start: sparse.csr_array) -> NestedDissectionSolver:
        list_candidates = partial(CandidatePairs.from_problem, request.variables)
        candidates = request.persist_task("list-candidates", list_candidates)
        return NestedDissectionSolver(candidates, start, request.seed, request.executor)

    def __str__(self) -> str:
        return f"a divided refinement in about {self.n_patches:,} patches, with nested separators"


def _count_peak_entries(node: DissectionNode) -> int:
    """Return the peak number of dense matrix entries in use while a sweep is in the subtree of `node`."""
    outer_entries = len(node.boundary) ** 2
    inner_entries = sum(len(child.parent_indices) ** 2 for child in node.children)
    front_entries = len(node.variables) ** 2
    subtree_entries = max(map(_count_peak_entries, node.children), default=0)
    return outer_entries + inner_entries + max(front_entries, subtree_entries)


def plan_dissection(points: Floats, radius: float, seed: int, unused_bytes: int) -> DissectionStrategy:
    """Estimate the cost of nested dissection on the pairs of `points` that are within `radius`."""
    endpoints = find_neighbor_pairs(points, radius)
    root = build_dissection_tree(points, endpoints, seed)
    nodes = list(root.iter_nodes())
    cached_entries = sum(size**2 / 2 for _, size in iter_cached_boundary_sizes(root))
    scratch_bytes = int(MEMORY_SAFETY_FACTOR * 8 * _count_peak_entries(root))
    return DissectionStrategy(
        n_patches=sum(not node.children for node in nodes),
        distributed_bytes=int(MEMORY_SAFETY_FACTOR * 8 * cached_entries),
        worker_bytes=scratch_bytes + BYTES_PER_PAIR * endpoints.shape[1],
        operation_count=sum(float(len(node.variables)) ** 3 for node in nodes),
        unused_bytes=unused_bytes,
    )
