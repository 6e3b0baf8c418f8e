"""Planning a domain decomposition: its first partition, its memory and the number of domains per round."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.core.resources import Capacity
from dcq_dask.solvers.domain_decomposition.completion import Partition
from dcq_dask.solvers.domain_decomposition.separators import (
    build_partition,
    build_undirected_graph,
    estimate_round_bytes,
    label_domains,
)
from dcq_dask.solvers.domain_decomposition.solver import DomainDecompositionSolver
from dcq_dask.solvers.refinement_entry import RefinementRequest

SMALL_SEPARATOR_FRACTION = 0.18  # With at most this fraction of the variables in Γ, few rounds are needed.
MIN_REDUCED_DOMAIN_COUNT = 6  # The domain count is never reduced below this.
MEMORY_SAFETY_FACTOR = 1.3  # The optimum's edges may need a larger separator than the strong edges do.


class DecompositionStrategy(NamedTuple):
    """The `RefinementEntry` for domain decomposition. Variables are indexed within the component."""

    n_domains: int
    # The strongest edges from screening. They predict the edges between blocks, which the start Θ̄ lacks.
    strong_edges: tuple[Indices, Indices]
    labels: Indices  # Each variable's domain in the first round.
    separator_size: int
    worker_bytes: int  # The projected peak per worker, excluding `resident_bytes`.
    dtype: np.dtype[Any]
    seed: int
    resident_bytes: int = 0  # Per worker, for the problem and Θ.
    feasibility_margin: float = 0.0  # A lower bound on Λ if S is semidefinite, and otherwise 0.
    has_fallback: bool = False  # Whether another strategy can take over if convergence is slow.
    memory_hint: str = "raise alpha"  # The advice to give if the separator does not fit in memory.

    @property
    def requires_definite_start(self) -> bool:
        return True

    @property
    def falls_back_to_spread(self) -> bool:
        return True

    def estimate_memory(self, n_workers: int) -> int:
        """Return the estimate from `plan_decomposition`, which already accounts for the number of workers."""
        return self.worker_bytes

    def build(self, request: RefinementRequest, start: sparse.csr_array) -> DomainDecompositionSolver:
        return DomainDecompositionSolver(
            request.component_problem, self, start, request.target_gap, request.executor
        )

    @staticmethod
    def choose_next_domain_count(
        n_domains: int, partition: Partition, round_bytes: int, capacity: Capacity
    ) -> int:
        """Return `n_domains`, reduced by a third if the separator is large and twice `round_bytes` fits.

        A large separator slows convergence, and fewer domains need a smaller one.
        """
        is_large = len(partition.separator) > SMALL_SEPARATOR_FRACTION * len(partition.domain_labels)
        if is_large and capacity.fits_in_memory(2 * round_bytes):
            return max(2 * n_domains // 3, min(n_domains, MIN_REDUCED_DOMAIN_COUNT))
        return n_domains

    def __str__(self) -> str:
        separator = f"a separator of about {self.separator_size:,}"
        return f"a divided refinement in {self.n_domains} domains with {separator}"


def _choose_domain_count(size: int, slot_count: int) -> int:
    """Return about √`size` / 8, rounded up to a multiple of `slot_count` but at most quadrupled.

    Smaller domains cost less to solve, but W on Γ x Γ grows with their number.
    """
    base_count = max(round(math.sqrt(size) / 8), 2)
    rounded_count = -(-base_count // slot_count) * slot_count
    return min(rounded_count, 4 * base_count)


def plan_decomposition(
    size: int,
    strong_edges: tuple[Indices, Indices],
    dtype: np.dtype[Any],
    seed: int,
    capacity: Capacity,
) -> DecompositionStrategy:
    """Partition the graph of `strong_edges` on `size` variables, and project the memory of a round."""
    graph = build_undirected_graph(size, strong_edges)
    n_domains = _choose_domain_count(size, capacity.slot_count)
    labels = label_domains(graph, np.zeros(size), n_domains, seed)
    partition = build_partition(graph, labels, np.zeros(size, int))
    round_bytes = estimate_round_bytes(partition, dtype, capacity.threads_per_worker, capacity.worker_count)
    worker_bytes = int(MEMORY_SAFETY_FACTOR * round_bytes)
    separator_size = len(partition.separator)
    return DecompositionStrategy(n_domains, strong_edges, labels, separator_size, worker_bytes, dtype, seed)
