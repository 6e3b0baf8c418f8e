"""Choosing the refinement strategy of a connected component.

    refine       strategy
    "single"     One task, represented by None.
    "divided"    Nested dissection under a short `max_distance`, and domain decomposition otherwise.
    "spread"     Distributed block descent.

"auto" applies these rules:

- With a short `max_distance`, it divides if a single task would not fit, or from 4,000 variables if an
  operation count favors that.
- Otherwise it divides a local, uniformly weighted graph if a single task would not fit, or from 30,000
  variables (15,000 on four or more workers). A graph is local if its strongest links leave a separator of at
  most 18%, and few of 128 sampled variables exceed alpha beyond the adjacent domains. The refinement changes
  to another strategy if its separator grows to 30%, or after 12 rounds.
- Otherwise it spreads if a single task would not fit, or if a timed exchange among the workers projects that
  it is faster.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import Settings
from dcq_dask.core.resources import Capacity
from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.linalg.radius_neighbors import estimate_neighbor_radius
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.problems.base import TILE_COLUMNS, Problem
from dcq_dask.problems.weighted_penalty import is_computed_in_scan
from dcq_dask.solvers.block_descent.sequential import BAND_SIZE
from dcq_dask.solvers.distributed_descent.solver import DistributedDescentStrategy
from dcq_dask.solvers.domain_decomposition.cost_model import (
    SMALL_SEPARATOR_FRACTION,
    DecompositionStrategy,
    plan_decomposition,
)
from dcq_dask.solvers.dual_storage import choose_storage_dtype, estimate_precision_bytes, has_blended_start
from dcq_dask.solvers.duplicate_reduction import has_many_duplicates
from dcq_dask.solvers.nested_dissection.cost_model import DissectionStrategy, plan_dissection
from dcq_dask.solvers.refinement_entry import RefinementEntry
from dcq_dask.solvers.registry import select_solvers

# On a local graph, domain decomposition beats a single task from this many variables on one worker, or from
# half as many on four.
MIN_DECOMPOSITION_SIZE = 30_000
# Under a `max_distance`, nested dissection beats a single task from this many variables, provided that its
# operation count is below `MAX_OPERATIONS_PER_ENTRY` * p².
MIN_DISSECTION_SIZE = 4000
MAX_OPERATIONS_PER_ENTRY = 130
MIN_SPREAD_SIZE = 4000  # With fewer variables, a spread sweep is slower on any network.
LOCALITY_SAMPLE_SIZE = 128  # Number of variables whose covariances with all others the locality test scans.
MAX_LONG_RANGE_FRACTION = 0.15  # In a local graph, at most this fraction of variables has a long-range edge.
# The memory hint tries the values of `max_distance` that give each variable these numbers of candidates.
HINT_NEIGHBOR_COUNTS = (48, 12)
RAISE_ALPHA_HINT = "raise alpha until the graph has fewer edges and smaller connected components"


@dataclass(frozen=True)
class StrategySelector:
    """Estimates the cost of each refinement strategy for one component, on demand, and chooses one."""

    full_problem: Problem
    variables: Indices  # The component's indices in `full_problem`, in the plan's order.
    build_affinity: Callable[[], sparse.csr_array]  # Returns the graph of their strongest edges.
    settings: Settings
    capacity: Capacity
    min_spread_speedup: float  # "auto" spreads a component that fits one worker only for a larger speedup.

    @property
    def _size(self) -> int:
        return len(self.variables)

    @cached_property
    def _component_problem(self) -> Problem:
        return self.full_problem.take(self.variables)

    @property
    def _dtype(self) -> np.dtype[Any]:
        return choose_storage_dtype(self.full_problem.min_penalty, self.settings.tol)

    @cached_property
    def _resident_bytes(self) -> int:
        """The bytes per worker for the problem and Θ, which every strategy needs."""
        return self.full_problem.nbytes + estimate_precision_bytes(self.full_problem)

    @cached_property
    def _distributed_descent(self) -> DistributedDescentStrategy:
        return DistributedDescentStrategy(
            self._size,
            self._dtype,
            self._resident_bytes,
            not is_computed_in_scan(self.full_problem.penalty),
            self.full_problem.should_extrapolate,
        )

    @cached_property
    def _decomposition(self) -> DecompositionStrategy:
        affinity = self.build_affinity()
        rows = get_row_indices(affinity)
        is_upper = rows < affinity.indices
        strong_edges = rows[is_upper], affinity.indices[is_upper]
        strategy = plan_decomposition(
            self._size, strong_edges, self._dtype, self.settings.random_state, self.capacity
        )
        margin = self.full_problem.min_penalty if self.full_problem.is_semidefinite else 0.0
        return strategy._replace(resident_bytes=self._resident_bytes, feasibility_margin=margin)

    def _plan_dissection(self, points: Floats, radius: float) -> DissectionStrategy:
        unused_bytes = self.full_problem.covariance.copy_bytes * self._size // self.full_problem.size
        return plan_dissection(points, radius, self.settings.random_state, unused_bytes)

    @cached_property
    def _dissection(self) -> DissectionStrategy | None:
        """The nested dissection strategy, or None if the problem has no distance constraint."""
        constraint = self.full_problem.distance_constraint
        if not constraint:
            return None
        return self._plan_dissection(constraint.points[self.variables], constraint.radius)

    def _fits_in_memory(self, strategy: RefinementEntry, n_workers: int | None = None) -> bool:
        """Return whether `strategy` fits on `n_workers` workers, by default the current number."""
        strategy_bytes = strategy.estimate_memory(n_workers or self.capacity.worker_count)
        return self.capacity.fits_in_memory(self._resident_bytes + strategy_bytes)

    def _estimate_long_range_fraction(self) -> float:
        """Return the fraction of sampled variables i with |S_ij| > Λ_ij for a j in a nonadjacent domain.

        W_ij is near 0 for distant variables, so such a pair will become a long edge.
        """
        labels = self._decomposition.labels
        sources, targets = self._decomposition.strong_edges
        is_adjacent = np.eye(labels.max() + 1, dtype=bool)
        is_adjacent[labels[sources], labels[targets]] = True
        is_adjacent[labels[targets], labels[sources]] = True
        sampled = np.arange(0, self._size, -(-self._size // LOCALITY_SAMPLE_SIZE))
        # Appending the sampled variables makes their rows a contiguous slice.
        extended = self._component_problem.take(np.concatenate([np.arange(self._size), sampled]))
        rows = slice(self._size, extended.size)
        has_long_edge = np.zeros(len(sampled), bool)
        for columns in make_slices(self._size, TILE_COLUMNS):
            check_cancelled()
            exceeds_penalty = (
                np.abs(extended.covariance.compute_tile(rows, columns))
                > extended.penalty.compute_tile(rows, columns).to_dense()
            )
            is_distant = ~is_adjacent[np.ix_(labels[sampled], labels[columns])]
            has_long_edge |= (exceeds_penalty & is_distant).any(axis=1)
        return float(has_long_edge.mean())

    def _is_local(self) -> bool:
        """Return whether the graph has a small separator and few long-range edges."""
        # With a penalty near the noise floor, false edges connect distant variables.
        if self.full_problem.estimate_null_edge_count(self._size) > MAX_LONG_RANGE_FRACTION * self._size:
            return False
        has_small_separator = self._decomposition.separator_size <= SMALL_SEPARATOR_FRACTION * self._size
        return has_small_separator and self._estimate_long_range_fraction() <= MAX_LONG_RANGE_FRACTION

    def suggest_worker_count(self) -> int | None:
        """Return the smallest worker count with which nested dissection or distributed descent fits."""
        strategies = [strategy for strategy in (self._dissection, self._distributed_descent) if strategy]
        for n_workers in range(1, math.ceil(self._size / BAND_SIZE) + 1):
            if any(self._fits_in_memory(strategy, n_workers) for strategy in strategies):
                return n_workers
        return None

    def _suggest_max_distance(self) -> float | None:
        """Return a `max_distance`, shorter than the current one, with which nested dissection fits."""
        if not self.full_problem.positions:
            return None
        positions = self.full_problem.positions.take(self.variables)
        if not np.isfinite(positions.points).all():
            return None
        constraint = self.full_problem.distance_constraint
        current_radius = constraint.radius if constraint else np.inf
        for neighbor_count in HINT_NEIGHBOR_COUNTS:
            distance = positions.to_distance(estimate_neighbor_radius(positions.points, neighbor_count))
            rounded_distance = float(f"{distance:.2g}")
            radius = positions.to_euclidean_radius(rounded_distance)
            is_shorter = 0 < radius < current_radius
            if is_shorter and self._fits_in_memory(self._plan_dissection(positions.points, radius)):
                return rounded_distance
        return None

    def make_memory_hint(self) -> str:
        """Return the advice for a component that does not fit in memory, as a clause of an error message."""
        hints = []
        if n_workers := self.suggest_worker_count():
            hints.append(f"use {n_workers} workers of that size")
        if self.full_problem.should_extrapolate:
            hints.append("use weighting='uniform'")
        elif distance := self._suggest_max_distance():
            hints.append(f"forbid long edges with max_distance={distance:g} if there should be none")
        return ", or ".join([*hints, RAISE_ALPHA_HINT])

    @property
    def supports_distributed_refinement(self) -> bool:
        """Whether the solver and the penalty allow any strategy other than a single task."""
        solver_entry = select_solvers(self.full_problem, self.settings.solver)[0]
        return self.full_problem.min_penalty > 0 and solver_entry.allows_many_tasks

    def _choose_spread_if_faster(self) -> RefinementEntry | None:
        """Return distributed descent if it is expected to beat a single task, and otherwise None."""
        strategy = self._distributed_descent
        if strategy.estimate_speedup(self.capacity) <= self.min_spread_speedup:
            return None
        # Only a single task can start from an indefinite S, or reduce duplicate variables to their means.
        is_supported = has_blended_start(self.full_problem) and not has_many_duplicates(
            self._component_problem
        )
        return strategy if is_supported and strategy.fits_in_memory(self.capacity) else None

    def _choose_with_distance_constraint(self, single_task_fits: bool) -> RefinementEntry | None:
        """Apply the "auto" rule for a problem with a short `max_distance`."""
        if single_task_fits and self._size < MIN_DISSECTION_SIZE:
            return None
        dissection = self._dissection
        assert dissection
        is_faster = dissection.operation_count < MAX_OPERATIONS_PER_ENTRY * self._size**2
        if self._fits_in_memory(dissection) and (is_faster or not single_task_fits):
            return dissection
        if single_task_fits:
            return self._choose_spread_if_faster()
        return self._distributed_descent if self._fits_in_memory(self._distributed_descent) else dissection

    def _choose_without_distance_constraint(self, single_task_fits: bool) -> RefinementEntry | None:
        """Apply the "auto" rule for a problem without a short `max_distance`."""
        parallel_speedup = min(math.sqrt(self.capacity.worker_count), 2)
        if single_task_fits and self._size * parallel_speedup < MIN_DECOMPOSITION_SIZE:
            return self._choose_spread_if_faster()
        distributed_descent_fits = self._distributed_descent.fits_in_memory(self.capacity)
        if self._is_local() and self._fits_in_memory(self._decomposition):
            return self._decomposition._replace(has_fallback=single_task_fits or distributed_descent_fits)
        if single_task_fits:
            return self._choose_spread_if_faster()
        if distributed_descent_fits:
            return self._distributed_descent
        if self._fits_in_memory(self._decomposition):
            return self._decomposition._replace(memory_hint=self.make_memory_hint())
        return None

    def choose_strategy(self, single_task_bytes: float) -> RefinementEntry | None:
        """Return the strategy for `settings.refine`, or None for a single task.

        `single_task_bytes` is the memory that a single task would need, excluding the problem and Θ. The
        result need not fit in memory: `Plan.require_memory` checks that.
        """
        refine = self.settings.refine
        if self.settings.needs_many_tasks and not self.supports_distributed_refinement:
            raise InputError(
                f"refine={refine!r} requires the sweep solver and a positive penalty on every edge. Use "
                "refine='single' if solver='quic', or if alpha contains zero weights."
            )
        if refine == "divided":
            return self._dissection or self._decomposition
        if refine == "spread":
            return self._distributed_descent
        if refine != "auto" or not self.supports_distributed_refinement:
            return None
        single_task_fits = self.capacity.fits_in_memory(self._resident_bytes + single_task_bytes)
        # A divided refinement of a weighted problem needs too many rounds.
        if self.full_problem.should_extrapolate:
            return self._choose_spread_if_faster() if single_task_fits else self._distributed_descent
        if self.full_problem.distance_constraint:
            return self._choose_with_distance_constraint(single_task_fits)
        return self._choose_without_distance_constraint(single_task_fits)
