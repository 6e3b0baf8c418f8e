"""The task functions of nested dissection: Schur complements of Θ, up and down the dissection tree.

Each node has two complements on its boundary. The inner one results from eliminating the node's subtree, and
the outer one from eliminating the rest of the tree. A patch's entries of Θ plus its outer complement equal
the inverse of W on that patch. A sweep visits the patches in order, and updates each complement when it is
needed. A domain is a subtree that one task processes.

A complement is None if Θ is not positive definite or the time limit expires. All functions propagate None.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.threads import SERIAL, ThreadPool
from dcq_dask.execution.executor import TaskContext
from dcq_dask.linalg import lapack
from dcq_dask.linalg.cholesky import eliminate_front
from dcq_dask.linalg.matrix_kernels import add_update_to_front
from dcq_dask.solvers.nested_dissection.candidates import CandidatePairs, PatternMatrix
from dcq_dask.solvers.nested_dissection.dissection import (
    NO_INDICES,
    DissectionNode,
    TreePath,
    iter_cached_boundary_sizes,
)
from dcq_dask.solvers.nested_dissection.subproblem import PatchEntries, PatchSubproblem


class Complement(NamedTuple):
    """A Schur complement on a node's boundary."""

    matrix: Floats  # Only the upper triangle is used.
    log_det: float = 0.0  # For an inner complement, the log determinant of the eliminated block of Θ.


class PatchResult(NamedTuple):
    """The result of visiting one patch."""

    pairs: Indices
    variables: Indices
    residuals: PatternMatrix  # The change that would have made W feasible before the visit.
    update: PatternMatrix  # The new values of the pairs, and the increments of the diagonal.


# A term of a node's frontal matrix: its indices in the node's variables, and its values.
Contribution = tuple[Indices, Complement | None]
EMPTY_COMPLEMENT = Complement(np.empty((0, 0)))


def _make_upper_mask(size: int) -> Indices:
    return ~np.tri(size, k=-1, dtype=bool)


class InnerComplementCache(Sized):
    """The inner complements of a domain's second children, which a sweep needs before it visits them.

    They dominate the memory use. So their triangles are packed into one array, which is returned to the
    operating system as soon as it is freed.
    """

    def __init__(self, domain: DissectionNode, domain_path: TreePath) -> None:
        self._ranges: dict[TreePath, slice] = {}
        start = 0
        for path, size in iter_cached_boundary_sizes(domain, domain_path):
            stop = start + size * (size + 1) // 2
            self._ranges[path] = slice(start, stop)
            start = stop
        self._packed = np.empty(start)

    def put(self, path: TreePath, inner: Complement) -> None:
        self._packed[self._ranges[path]] = inner.matrix[_make_upper_mask(len(inner.matrix))]

    def get(self, path: TreePath) -> Complement:
        """Return the cached matrix of the node at `path`. Its `log_det` is not cached."""
        packed = self._packed[self._ranges[path]]
        size = math.isqrt(2 * len(packed))
        matrix = np.zeros((size, size))
        matrix[_make_upper_mask(size)] = packed
        return Complement(matrix)


def _make_patch_contribution(patch: DissectionNode, values: Floats, diagonal: Floats) -> Contribution:
    """Return the dense upper triangle with `values` on the pairs of `patch`, and with `diagonal`."""
    matrix = np.diag(diagonal)
    matrix[patch.endpoints.min(axis=0), patch.endpoints.max(axis=0)] = values
    return np.arange(len(matrix)), Complement(matrix)


@dataclass(frozen=True)
class TreePass(Sized):
    """One traversal of the tree, starting from `theta`.

    A pair's entry of Θ is assembled at its patch, and a diagonal entry at the node to which its variable is
    interior.
    """

    root: DissectionNode
    candidates: CandidatePairs
    theta: PatternMatrix

    def _assemble_front(
        self, node: DissectionNode, contributions: Sequence[Contribution], retained: Indices
    ) -> tuple[Floats, ...] | None:
        """Sum `contributions` and the interior's diagonal into the frontal matrix of `node`.

        The `retained` variables are ordered last, and the result is the three blocks of

            ┌ pivot   coupling ┐
            └         trailing ┘
        """
        is_retained = np.zeros(len(node.variables), bool)
        is_retained[retained] = True
        front_indices = np.argsort(np.argsort(is_retained, kind="stable"))
        n_pivots = len(is_retained) - len(retained)
        pivot = np.zeros((n_pivots, n_pivots))
        coupling = np.zeros((n_pivots, len(retained)))
        trailing = np.zeros((len(retained), len(retained)))

        interior = front_indices[: node.n_interior]
        diagonal = self.theta.diagonal[node.variables[: node.n_interior]]
        is_pivot = interior < n_pivots
        pivot_indices = interior[is_pivot]
        trailing_indices = interior[~is_pivot] - n_pivots
        pivot[pivot_indices, pivot_indices] = diagonal[is_pivot]
        trailing[trailing_indices, trailing_indices] = diagonal[~is_pivot]
        for indices, complement in contributions:
            if complement is None:
                return None
            add_update_to_front(complement.matrix, front_indices[indices], pivot, coupling, trailing)
        return pivot, coupling, trailing

    def _compute_complement(
        self, node: DissectionNode, contributions: Sequence[Contribution], retained: Indices, pool: ThreadPool
    ) -> Complement | None:
        """Assemble the frontal matrix of `node`, and eliminate all of its variables except `retained`."""
        front = self._assemble_front(node, contributions, retained)
        if not front:
            return None
        pivot, coupling, trailing = front
        if not eliminate_front(pivot, coupling, trailing, pool):
            return None
        inherited_log_det = sum(complement.log_det for _, complement in contributions if complement)
        return Complement(trailing, inherited_log_det + 2 * float(np.log(pivot.diagonal()).sum()))

    def compute_inner(
        self, path: TreePath, child_inners: Sequence[Complement | None], pool: ThreadPool
    ) -> Complement | None:
        """Return the inner complement of the node at `path`, from those of its two children."""
        node = self.root.get_descendant(path)
        contributions = [
            (child.parent_indices, inner) for child, inner in zip(node.children, child_inners, strict=True)
        ]
        return self._compute_complement(node, contributions, node.boundary, pool)

    def compute_outer(
        self,
        path: TreePath,
        parent_outer: Complement | None,
        sibling_inner: Complement | None,
        pool: ThreadPool,
    ) -> Complement | None:
        """Return the outer complement of the node at `path`, from its parent's and its sibling's."""
        parent = self.root.get_descendant(path[:-1])
        node = parent.children[path[-1]]
        sibling = parent.children[1 - path[-1]]
        contributions = [(parent.boundary, parent_outer), (sibling.parent_indices, sibling_inner)]
        return self._compute_complement(parent, contributions, node.parent_indices, pool)

    def eliminate_subtree(self, path: TreePath, cache: InnerComplementCache) -> Complement | None:
        """Return the inner complement of the node at `path`, and cache those of the second children below."""
        node = self.root.get_descendant(path)
        if not node.children:
            values = self.theta.values[node.pairs]
            contribution = _make_patch_contribution(node, values, np.zeros(len(node.variables)))
            return self._compute_complement(node, [contribution], node.boundary, SERIAL)
        first_inner = self.eliminate_subtree((*path, 0), cache)
        if not first_inner:
            return None
        second_inner = self.eliminate_subtree((*path, 1), cache)
        if not second_inner:
            return None
        cache.put((*path, 1), second_inner)
        return self.compute_inner(path, (first_inner, second_inner), SERIAL)

    def visit_patch(
        self, patch: DissectionNode, outer: Complement, optimize: bool, results: list[PatchResult]
    ) -> Complement | None:
        """Measure the residuals on `patch` and, with `optimize`, take Newton steps on its entries of Θ.

        Append the outcome to `results`, and return the patch's updated inner complement.
        """
        entries = PatchEntries(
            endpoints=patch.endpoints,
            values=self.theta.values[patch.pairs],
            covariances=self.candidates.covariances[patch.pairs],
            weights=self.candidates.weights[patch.pairs],
        )
        contribution = _make_patch_contribution(patch, entries.values, np.zeros(len(patch.variables)))
        front = self._assemble_front(patch, [contribution, (patch.boundary, outer)], NO_INDICES)
        if not front:
            return None
        matrix = front[0]
        factor = matrix.copy()
        if not lapack.factorize_cholesky(factor):
            return None
        subproblem = PatchSubproblem(matrix, factor, entries)
        residuals = PatternMatrix(subproblem.compute_residuals(), 1 - subproblem.dual.diagonal())
        if optimize:
            subproblem.run_newton_steps()
        update = PatternMatrix(subproblem.entries.values, subproblem.diagonal_increments)
        results.append(PatchResult(patch.pairs, patch.variables, residuals, update))
        contribution = _make_patch_contribution(patch, update.values, update.diagonal)
        return self._compute_complement(patch, [contribution], patch.boundary, SERIAL)


def factor_domain(
    path: TreePath, tree_pass: TreePass
) -> tuple[Complement | None, InnerComplementCache | None]:
    """Return the inner complement of the domain at `path`, and the cache that `sweep_domain` needs."""
    cache = InnerComplementCache(tree_pass.root.get_descendant(path), path)
    inner = tree_pass.eliminate_subtree(path, cache)
    return (inner, cache) if inner else (None, None)


def merge_inner_complements(
    context: TaskContext, path: TreePath, tree_pass: TreePass, *child_inners: Complement | None
) -> Complement | None:
    """Run `TreePass.compute_inner` with all of the worker's threads."""
    with ThreadPool(context.local_capacity.threads_per_worker) as pool:
        return tree_pass.compute_inner(path, child_inners, pool)


def compute_outer_complement(
    context: TaskContext,
    path: TreePath,
    tree_pass: TreePass,
    parent_outer: Complement | None,
    sibling_inner: Complement | None,
) -> Complement | None:
    """Run `TreePass.compute_outer` with all of the worker's threads."""
    with ThreadPool(context.local_capacity.threads_per_worker) as pool:
        return tree_pass.compute_outer(path, parent_outer, sibling_inner, pool)


def sweep_domain(
    context: TaskContext,
    optimize: bool,
    domain_path: TreePath,
    tree_pass: TreePass,
    cache: InnerComplementCache | None,
    domain_outer: Complement | None,
) -> tuple[Complement | None, list[PatchResult]]:
    """Visit a domain's patches in order, and return its updated inner complement and the patches' results."""
    results: list[PatchResult] = []

    def sweep_subtree(path: TreePath, outer: Complement | None) -> Complement | None:
        if not (cache and outer) or context.should_stop():
            return None
        node = tree_pass.root.get_descendant(path)
        if not node.children:
            return tree_pass.visit_patch(node, outer, optimize, results)
        first_path = (*path, 0)
        second_path = (*path, 1)
        # The children's outer complements are temporaries, so each is freed when its subtree is done.
        first_inner = sweep_subtree(
            first_path, tree_pass.compute_outer(first_path, outer, cache.get(second_path), pool)
        )
        if not first_inner:
            return None
        second_inner = sweep_subtree(
            second_path, tree_pass.compute_outer(second_path, outer, first_inner, pool)
        )
        if not second_inner:
            return None
        return tree_pass.compute_inner(path, (first_inner, second_inner), pool)

    with ThreadPool(context.local_capacity.threads_per_worker) as pool:
        return sweep_subtree(domain_path, domain_outer), results
