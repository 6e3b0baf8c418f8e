"""Builds the `Plan` of a fit: screens the problem, clusters large components and chooses their refinement."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.options import Settings
from dcq_dask.core.resources import Capacity
from dcq_dask.core.threads import check_cancelled
from dcq_dask.linalg.sparse import get_csr_arrays, get_row_indices
from dcq_dask.planning.coloring import compute_color_order
from dcq_dask.planning.graph_kernels import ThresholdedGraph, compute_locality_order
from dcq_dask.planning.plan import LARGE_BLOCK_SIZE, NO_CUT, PACKED_BLOCK_SIZE, Block, Plan
from dcq_dask.planning.screening import (
    build_affinity_matrix,
    compute_internal_volume,
    merge_graphs,
    threshold_covariance,
)
from dcq_dask.planning.spectral import cluster_graph
from dcq_dask.planning.strategy_selection import StrategySelector
from dcq_dask.problems.base import Problem
from dcq_dask.results.quality import Cut
from dcq_dask.solvers.block_descent.sequential import BAND_SIZE
from dcq_dask.solvers.domain_decomposition.cost_model import DecompositionStrategy
from dcq_dask.solvers.dual_storage import (
    PRECISION_ENTRY_BYTES,
    CovarianceStorage,
    choose_storage_dtype,
    estimate_bytes_per_entry,
    estimate_precision_bytes,
)
from dcq_dask.solvers.entry import SolverEntry
from dcq_dask.solvers.refinement_entry import RefinementEntry
from dcq_dask.solvers.registry import select_solvers

# By solver type: (smallest component that is clustered by default, target size of its leaf blocks). A Newton
# step of a primal solver costs more than a sweep, and gains more from a warm start.
DEFAULT_BLOCK_SIZES = {"dual": (4000, 500), "primal": (400, 160)}
MAX_CLUSTERS = 32
MIN_SPREAD_SPEEDUP = 1.1
# A single task can start W from a warm start's inverse, but a spread refinement cannot.
WARM_START_SPEEDUP = 2
# A smaller component is swept sequentially, which takes less work while W fits in the cache. The first size
# applies to one or two threads, and the second to more.
MIN_MULTICOLOR_SIZES = 5000, 3000
# A cold start stores a dense S only if the memory would hold the solve this many times over.
COLD_START_MEMORY_FACTOR = 3


class _TreeShape(NamedTuple):
    """The shape of a component's tree of blocks."""

    levels: int  # Depth of the leaves. 0 means that the component is not clustered.
    n_clusters: int  # Children per block.


class _ComponentPlan(NamedTuple):
    """How one connected component is solved."""

    root: Block
    variables: Indices  # In the order to which the ranges of `root` and its descendants refer.
    color_order: Indices | None  # The permutation of `variables` for a multicolor sweep.
    selector: StrategySelector
    strategy: RefinementEntry | None  # None for a single task.


def _is_clustering_useful(
    problem: Problem, solver_entry: SolverEntry, settings: Settings, capacity: Capacity
) -> bool:
    """Return whether to cluster by default.

    Sweeps gain almost nothing from solved blocks, but several workers need the clusters to share the
    variables.
    """
    if solver_entry.is_primal:
        return True
    if problem.distance_constraint:
        return False  # Solving the blocks would cost O(p²).
    return settings.refine == "divided" or capacity.worker_count > 1


def _choose_covariance_storage(
    problem: Problem,
    solver_entry: SolverEntry,
    size: int,
    settings: Settings,
    capacity: Capacity,
    is_warm: bool,
) -> tuple[CovarianceStorage, float | None]:
    """Return how a component of `size` holds S, and the solve's bytes per entry unless that is "dense".

    A dense S speeds up cold starts slightly and warm starts greatly.
    """
    dtype = choose_storage_dtype(problem.min_penalty, settings.tol)
    dense_bytes_per_entry = solver_entry.estimate_memory(problem, dtype)
    memory_factor = 1 if is_warm else COLD_START_MEMORY_FACTOR
    required_bytes = problem.nbytes + memory_factor * dense_bytes_per_entry * size**2
    quantized_bytes_per_entry = solver_entry.estimate_compact_memory(problem, dtype, "quantized")
    if size < LARGE_BLOCK_SIZE or not quantized_bytes_per_entry or capacity.fits_in_memory(required_bytes):
        return "dense", None
    resident_bytes = problem.nbytes + estimate_precision_bytes(problem)
    if capacity.fits_in_memory(resident_bytes + quantized_bytes_per_entry * size**2):
        return "quantized", quantized_bytes_per_entry
    return "recomputed", solver_entry.estimate_compact_memory(problem, dtype, "recomputed")


def _compute_min_spread_speedup(size: int, component_sizes: Indices, is_warm: bool) -> float:
    """Return the speedup of a sweep above which a component of `size` should be spread over the workers.

    Spread components run one after another, whereas single tasks for several components run at once.
    """
    concurrency = float(np.sum(component_sizes**2.0)) / size**2
    return MIN_SPREAD_SPEEDUP * concurrency * (WARM_START_SPEEDUP if is_warm else 1)


def _choose_tree_shape(
    size: int, solver_entry: SolverEntry, settings: Settings, slot_count: int, is_clustering_useful: bool
) -> _TreeShape:
    """Return `settings.levels` and `settings.n_clusters`, with defaults for a component of `size`."""
    levels = settings.levels
    n_clusters = settings.n_clusters
    min_component_size, leaf_size = DEFAULT_BLOCK_SIZES["primal" if solver_entry.is_primal else "dual"]
    if levels is None:
        is_eligible = size >= min_component_size or settings.refine == "divided"
        levels = 1 if n_clusters or (is_eligible and is_clustering_useful) else 0
    if n_clusters is None and levels:
        leaf_count = max(size / leaf_size, min(slot_count, size / BAND_SIZE), 4)
        n_clusters = int(np.clip(np.ceil(leaf_count ** (1 / levels)), 2, MAX_CLUSTERS))
    return _TreeShape(levels, n_clusters or 2)


def _order_within_leaves(affinity: sparse.csr_array, leaf_labels: Indices) -> Indices:
    """Return a permutation that groups the vertices of each leaf block into compact patches.

    The vertices of `affinity` must be sorted by `leaf_labels`.
    """
    indptr, neighbors, weights = get_csr_arrays(affinity)
    rows = get_row_indices(affinity)
    size = affinity.shape[0]
    fractions = weights / np.bincount(rows, weights, size)[neighbors]
    fractions *= leaf_labels[rows] == leaf_labels[neighbors]
    order, frontier = np.empty((2, size), np.int64)
    compute_locality_order(indptr, neighbors, fractions, BAND_SIZE, np.zeros((3, size)), frontier, order)
    return order


def _build_block_tree(
    affinity: sparse.csr_array,
    name: str,
    start: int,
    depth: int,
    shape: _TreeShape,
    rng: np.random.Generator,
) -> tuple[Block, Indices, Indices]:
    """Cluster `affinity` recursively into a tree of blocks whose range begins at `start`.

    Return the root, the permutation that sorts the vertices by leaf, and each sorted vertex's leaf label,
    which is the `start` of its leaf.
    """
    size = affinity.shape[0]
    if depth == shape.levels or size < 2 * shape.n_clusters:
        return Block(name, start, start + size, depth), np.arange(size), np.full(size, start)
    labels = cluster_graph(affinity, shape.n_clusters, rng)
    children = []
    orders = []
    leaf_labels = []
    child_start = start
    for label in range(labels.max() + 1):
        members = np.flatnonzero(labels == label)
        subgraph = affinity[members][:, members]
        child, child_order, child_leaf_labels = _build_block_tree(
            subgraph, f"{name}.{label}", child_start, depth + 1, shape, rng
        )
        children.append(child)
        orders.append(members[child_order])
        leaf_labels.append(child_leaf_labels)
        child_start = child.stop
    block = Block(name, start, start + size, depth, tuple(children))
    return block, np.concatenate(orders), np.concatenate(leaf_labels)


def _cluster_component(
    affinity: sparse.csr_array, name: str, start: int, shape: _TreeShape, rng: np.random.Generator
) -> tuple[Block, Indices]:
    """Return a component's tree of blocks, and the permutation of its variables that the tree refers to."""
    root, leaf_order, leaf_labels = _build_block_tree(affinity, name, start, 0, shape, rng)
    if root.children:
        affinity = affinity[leaf_order][:, leaf_order]
    return root, leaf_order[_order_within_leaves(affinity, leaf_labels)]


def _compute_cut(problem: Problem, weighted_degrees: Floats, clusters: list[Indices]) -> Cut:
    """Return the normalized cut of `clusters`, and the square root of their total cut weight."""
    volumes = np.array([weighted_degrees[cluster].sum() for cluster in clusters])
    internal_volumes = [compute_internal_volume(problem.take(cluster)) for cluster in clusters]
    cut_weights = np.maximum(volumes - internal_volumes, 0)
    has_edges = volumes > 0
    normalized_cut = (cut_weights[has_edges] / volumes[has_edges]).sum()
    return Cut(float(normalized_cut), float(np.sqrt(cut_weights.sum())))


def screen_shard(capacity: Capacity, shard: int, n_shards: int, problem: Problem) -> ThresholdedGraph:
    """Return the thresholded graph of one shard of `problem`.

    Raise `TooLargeError` first if the edges among duplicate variables alone would not fit in memory.
    """
    description = "Connecting all variables that are identical or negated, as all are with two samples,"
    hint = "keep one variable from each group of duplicates, or use more samples"
    capacity.require_memory(PRECISION_ENTRY_BYTES * problem.duplicate_entry_count, description, hint)
    return threshold_covariance(problem, shard, n_shards)


def make_plan(
    settings: Settings,
    capacity: Capacity,
    slot_count: int,
    is_warm: bool,
    problem: Problem,
    *shards: ThresholdedGraph,
) -> Plan:
    """Merge the screened `shards`, cluster the large components and choose their refinement strategies.

    `slot_count` is the number of concurrent tasks to provide blocks for, and `is_warm` is whether the fit
    has a warm start.
    """
    graph = merge_graphs(list(shards))
    if not problem.is_separable:
        settings = settings.with_options(screen=False, levels=0, n_clusters=None, refine="single")
    component_labels = graph.parents if settings.screen else np.zeros_like(graph.parents)
    sizes = np.bincount(component_labels)
    order = np.lexsort((component_labels, -sizes[component_labels]))  # Largest component first.
    labels = component_labels.copy()
    rng = np.random.default_rng(settings.random_state)

    dtype = choose_storage_dtype(problem.min_penalty, settings.tol)
    solver_entry = select_solvers(problem, settings.solver)[0]
    if problem.has_closed_form:
        dense_bytes_per_entry = estimate_bytes_per_entry(problem, dtype)
    else:
        dense_bytes_per_entry = solver_entry.estimate_memory(problem, dtype)
    covariance_storage, compact_bytes_per_entry = _choose_covariance_storage(
        problem, solver_entry, int(sizes.max()), settings, capacity, is_warm
    )
    is_clustering_useful = _is_clustering_useful(problem, solver_entry, settings, capacity)

    def plan_component(variables: Indices, name: str, start: int, shape: _TreeShape) -> _ComponentPlan:
        size = len(variables)
        root, permutation = _cluster_component(
            build_affinity_matrix(graph, variables), name, start, shape, rng
        )
        variables = solve_order = variables[permutation]
        is_compact = compact_bytes_per_entry is not None and root.is_exclusive
        color_order = None
        if size >= MIN_MULTICOLOR_SIZES[slot_count > 2] or is_compact or settings.needs_many_tasks:
            color_order = compute_color_order(build_affinity_matrix(graph, variables))
            solve_order = variables[color_order]
        build_affinity = partial(build_affinity_matrix, graph, solve_order)
        min_speedup = _compute_min_spread_speedup(size, sizes, is_warm)
        selector = StrategySelector(problem, solve_order, build_affinity, settings, capacity, min_speedup)
        bytes_per_entry = (is_compact and compact_bytes_per_entry) or dense_bytes_per_entry
        return _ComponentPlan(
            root, variables, color_order, selector, selector.choose_strategy(bytes_per_entry * size**2)
        )

    components: list[Block] = []
    distributed_refinements: dict[str, RefinementEntry] = {}
    color_orders: dict[str, Indices] = {}
    largest_selector: StrategySelector | None = None
    previous_is_packed = False
    start = 0
    for size in np.sort(sizes[sizes > 1])[::-1].tolist():
        check_cancelled()
        stop = start + size
        shape = _choose_tree_shape(size, solver_entry, settings, slot_count, is_clustering_useful)
        # A small component is clustered only on request, and only if it is the largest one.
        is_packed = size < PACKED_BLOCK_SIZE and (
            shape.levels == 0 or size < 2 * shape.n_clusters or start > 0
        )
        if is_packed and previous_is_packed and stop - components[-1].start <= PACKED_BLOCK_SIZE:
            components[-1] = Block(components[-1].name, components[-1].start, stop)
        elif is_packed:
            components.append(Block(str(len(components)), start, stop))
        else:
            name = str(len(components))
            component = plan_component(order[start:stop], name, start, shape)
            if isinstance(component.strategy, DecompositionStrategy) and not is_clustering_useful:
                # That refinement starts from solved blocks.
                shape = _choose_tree_shape(size, solver_entry, settings, slot_count, True)
                component = plan_component(order[start:stop], name, start, shape)
            order[start:stop] = component.variables
            components.append(component.root)
            for child in component.root.children:  # Give each cluster a label that no component has.
                labels[order[child.start : child.stop]] = len(order) + child.start
            largest_selector = largest_selector or component.selector
            if component.color_order is not None:
                color_orders[name] = component.color_order
            if component.strategy:
                distributed_refinements[name] = component.strategy
        start = stop
        previous_is_packed = is_packed

    # Renumber the labels consecutively along `order`.
    labels[order] = np.cumsum(np.diff(labels[order], prepend=labels[order[:1]]) != 0)
    clusters = [order[child.start : child.stop] for root in components for child in root.children]
    plan = Plan(
        order=order,
        components=tuple(components),
        labels=labels,
        weighted_degrees=graph.weighted_degrees,
        distributed_refinements=distributed_refinements,
        capacity=capacity,
        dtype=dtype,
        problem_bytes=problem.nbytes,
        dense_bytes_per_entry=dense_bytes_per_entry,
        compact_bytes_per_entry=compact_bytes_per_entry,
        covariance_storage=covariance_storage,
        color_orders=color_orders,
        precision_bytes=estimate_precision_bytes(problem),
        cut=_compute_cut(problem, graph.weighted_degrees, clusters) if clusters else NO_CUT,
    )
    if (
        largest_selector
        and largest_selector.supports_distributed_refinement
        and not capacity.fits_in_memory(plan.peak_bytes)
    ):
        worker_count = None if settings.refine == "single" else largest_selector.suggest_worker_count()
        return replace(
            plan, memory_hint=largest_selector.make_memory_hint(), required_worker_count=worker_count
        )
    return plan
