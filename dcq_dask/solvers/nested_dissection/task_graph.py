"""The task graphs of nested dissection.

In the top levels of the tree, each elimination is a task. Each subtree below them is a domain, whose cached
complements stay on one worker. The `schur` module defines inner and outer complements.
"""

import math
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from scipy import sparse

from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.execution.executor import Executor, Handle
from dcq_dask.solvers.nested_dissection import schur
from dcq_dask.solvers.nested_dissection.candidates import CandidatePairs, PatternMatrix
from dcq_dask.solvers.nested_dissection.dissection import DissectionNode, TreePath, build_dissection_tree
from dcq_dask.solvers.nested_dissection.schur import EMPTY_COMPLEMENT, PatchResult, TreePass

DOMAINS_PER_SLOT = 4
PANEL_ROWS = 2048  # Rows per sparse product in the certificate.


class PassResult(NamedTuple):
    """The result of one pass over all patches."""

    log_det: float  # log det Θ after the pass.
    patch_results: list[PatchResult]


def _build_tree(seed: int, candidates: CandidatePairs) -> DissectionNode:
    return build_dissection_tree(candidates.points, candidates.endpoints, seed)


def _list_domain_paths(depth: int, node: DissectionNode, path: TreePath = ()) -> list[TreePath]:
    """Return the paths of the nodes at `depth` and of shallower leaves, below the `node` at `path`."""
    if len(path) == depth or not node.children:
        return [path]
    first_child, second_child = node.children
    first_paths = _list_domain_paths(depth, first_child, (*path, 0))
    second_paths = _list_domain_paths(depth, second_child, (*path, 1))
    return first_paths + second_paths


def _compute_partial_trace(
    n_shards: int, shard: int, theta: sparse.csr_array, residual: sparse.csr_array
) -> float:
    """Return the terms of tr(ΘRΘR) from one of `n_shards` subsets of the rows, where R is `residual`."""
    total = 0.0
    for rows in make_slices(theta.shape[0], PANEL_ROWS)[shard::n_shards]:
        check_cancelled()
        total += (theta[rows] @ residual).multiply(residual[rows] @ theta).sum()
    return total


class _PassGraph:
    """Builds the tasks of one pass. The domains are factored in parallel, and then swept sequentially."""

    def __init__(self, tree: Handle, candidates: Handle, theta: PatternMatrix, executor: Executor) -> None:
        depth = math.ceil(math.log2(DOMAINS_PER_SLOT * executor.capacity.slot_count))
        self._executor = executor
        self._domain_paths = executor.run_task("list-domains", partial(_list_domain_paths, depth), tree)
        self._tree_pass = executor.create_task(
            "begin-pass", TreePass, tree, candidates, executor.broadcast(theta)
        )
        self._second_child_inners: dict[TreePath, Handle] = {}
        self._domain_caches: dict[TreePath, Handle] = {}
        self.patch_results: list[Handle] = []  # One list of `PatchResult` per swept domain.

    def _unpack_pair(self, pair: Handle) -> list[Handle]:
        """Return a handle for each element of `pair`, so that one can be transferred without the other."""
        return [self._executor.create_task("take-result", itemgetter(index), pair) for index in (0, 1)]

    def _add_merge_task(self, path: TreePath, *child_inners: Handle) -> Handle:
        merge = partial(schur.merge_inner_complements, self._executor.context, path)
        return self._executor.create_task("join-separator", merge, self._tree_pass, *child_inners)

    def add_upward_tasks(self, path: TreePath) -> Handle:
        """Add the tasks that factor the subtree at `path`, and return its inner complement."""
        if path in self._domain_paths:
            factor_domain = partial(schur.factor_domain, path)
            task = self._executor.create_task("factor-domain", factor_domain, self._tree_pass, spread=True)
            inner, self._domain_caches[path] = self._unpack_pair(task)
            return inner
        first_inner = self.add_upward_tasks((*path, 0))
        second_inner = self.add_upward_tasks((*path, 1))
        self._second_child_inners[*path, 1] = second_inner
        return self._add_merge_task(path, first_inner, second_inner)

    def add_sweep_tasks(self, path: TreePath, outer: Handle, optimize: bool) -> Handle:
        """Add the tasks that visit the patches below `path`, and return its updated inner complement.

        `outer` is the outer complement at `path`. `add_upward_tasks` must have been called on the root.
        """
        executor = self._executor
        if path in self._domain_paths:
            sweep_domain = partial(schur.sweep_domain, executor.context, optimize, path)
            name = "solve-domain" if optimize else "prove-domain"
            task = executor.create_task(
                name, sweep_domain, self._tree_pass, self._domain_caches.pop(path), outer
            )
            inner, patch_results = self._unpack_pair(task)
            self.patch_results.append(patch_results)
            return inner
        # The first child sees its sibling before the sweep, and the second sees its sibling after it.
        sibling_inner = self._second_child_inners.pop((*path, 1))
        child_inners = []
        for child_path in ((*path, 0), (*path, 1)):
            compute_outer = partial(schur.compute_outer_complement, executor.context, child_path)
            child_outer = executor.create_task(
                "cross-separator", compute_outer, self._tree_pass, outer, sibling_inner
            )
            sibling_inner = self.add_sweep_tasks(child_path, child_outer, optimize)
            child_inners.append(sibling_inner)
        return self._add_merge_task(path, *child_inners)


class PassRunner:
    """Runs passes over the patches. Each sweep has a new tree, which is built during the previous sweep."""

    def __init__(self, candidates: Handle, seed: int, executor: Executor) -> None:
        self._candidates = candidates
        self._seed = seed
        self._executor = executor
        (self._tree,) = executor.persist(self._create_tree_task())

    def _create_tree_task(self) -> Handle:
        """Create the task that builds a dissection tree from the next seed."""
        self._seed += 1
        return self._executor.create_task("cut-patches", partial(_build_tree, self._seed), self._candidates)

    def compute_log_det(self, theta: PatternMatrix) -> float:
        """Return log det Θ, or -inf if `theta` is not positive definite."""
        graph = _PassGraph(self._tree, self._candidates, theta, self._executor)
        (root_inner,) = self._executor.fetch(graph.add_upward_tasks(()))
        return root_inner.log_det if root_inner else -math.inf

    def run_pass(self, theta: PatternMatrix, optimize: bool) -> PassResult | None:
        """Visit every patch: as a sweep with `optimize`, and otherwise only to measure the residuals.

        Return None if `theta` is not positive definite or the time limit is reached.
        """
        executor = self._executor
        graph = _PassGraph(self._tree, self._candidates, theta, executor)
        graph.add_upward_tasks(())  # Dask runs only those of these tasks that the sweep depends on.
        root_task = graph.add_sweep_tasks((), executor.broadcast(EMPTY_COMPLEMENT), optimize)
        next_tree = self._create_tree_task() if optimize else self._tree
        self._tree, *handles = executor.persist(next_tree, root_task, *graph.patch_results)
        root_inner, *results_by_domain = executor.fetch(*handles)
        if not root_inner:
            return None
        return PassResult(root_inner.log_det, [result for results in results_by_domain for result in results])

    def compute_squared_residual(self, theta: sparse.csr_array, residual: sparse.csr_array) -> float:
        """Return ν² = tr((ΘR)²) for the dual point Θ⁻¹ + R, where R is `residual`."""
        executor = self._executor
        n_shards = executor.capacity.slot_count
        inputs = executor.broadcast(theta), executor.broadcast(residual)
        compute_trace = partial(_compute_partial_trace, n_shards)
        tasks = (
            executor.create_task("prove-rows", partial(compute_trace, shard), *inputs, spread=True)
            for shard in range(n_shards)
        )
        return float(abs(sum(executor.fetch(*tasks))))
