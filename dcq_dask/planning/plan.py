"""The plan of a fit: which blocks are solved, in which variable order, and in how much memory.

Θ̄ is the block-diagonal precision that results from solving each top-level block separately. The refinement
of a component continues from Θ̄ to the optimum.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, Sized
from dcq_dask.core.resources import Capacity
from dcq_dask.planning.strategy_selection import RAISE_ALPHA_HINT
from dcq_dask.results.quality import Cut
from dcq_dask.solvers.dual_storage import CovarianceStorage
from dcq_dask.solvers.refinement_entry import RefinementEntry

LARGE_BLOCK_SIZE = 1024
MAX_LISTED_COMPONENTS = 8
NO_CUT = Cut(0.0, 0.0)
PACKED_BLOCK_SIZE = 192  # Smaller components are packed together into blocks of at most this size.


@dataclass(frozen=True)
class Block:
    """A contiguous range of `Plan.order` that is solved as one problem, warm-started from its children.

    Attributes
    ----------
    name : str
        The path from the root of its tree, such as "0" or "0.3".
    start, stop : int
        Its range in `Plan.order`.
    depth : int
        Its depth in its tree, which is 0 for a root.
    children : tuple of Block
        The clusters into which it is split, if any.

    Examples
    --------
    >>> block = Block("0", start=0, stop=40)
    >>> block.size, block.is_component, block.is_exclusive
    (40, True, False)
    """

    name: str
    start: int
    stop: int
    depth: int = 0
    children: tuple["Block", ...] = ()

    @property
    def size(self) -> int:
        """The number of variables."""
        return self.stop - self.start

    @property
    def is_component(self) -> bool:
        """Whether it is a union of connected components, so that its solution is final."""
        return self.depth == 0

    @property
    def is_exclusive(self) -> bool:
        """Whether its solve gets all of a worker's threads and memory."""
        return self.is_component and self.size >= LARGE_BLOCK_SIZE

    def iter_descendants(self) -> Iterator["Block"]:
        """Iterate over all blocks below this one, in preorder.

        Yields
        ------
        Block

        Examples
        --------
        >>> root = Block("0", 0, 4, children=(Block("0.0", 0, 2, 1), Block("0.1", 2, 4, 1)))
        >>> [block.name for block in root.iter_descendants()]
        ['0.0', '0.1']
        """
        for child in self.children:
            yield child
            yield from child.iter_descendants()


@dataclass(frozen=True)
class Plan(Sized):
    """The blocks, refinement strategies and projected memory of a fit. `dry_run` returns one.

    Print it for a summary. Below, A_ij = max(|S_ij| - Λ_ij, 0)².

    Attributes
    ----------
    order : ndarray of shape (p,)
        The problem's variables, permuted so that each block is contiguous and neighbors are close.
    components : tuple of Block
        The independent subproblems. Small connected components are packed into shared blocks. Variables
        that follow the last block in `order` have no edges.
    labels : ndarray of shape (p,)
        Each variable's top-level cluster, or its connected component if that was not clustered.
    weighted_degrees : ndarray of shape (p,)
        Σ_j A_ij for each variable i.
    distributed_refinements : dict
        By block name, the strategy of each component whose refinement uses more than one task.
    capacity : Capacity
        The number of workers, and their memory and threads.
    dtype : numpy.dtype
        The type in which the solver stores S and W.
    problem_bytes : int
        The size of the problem, of which each worker has a copy.
    dense_bytes_per_entry : float
        The memory of a single-task solve, per entry of its block's matrix.
    compact_bytes_per_entry : float or None
        The same for a large block that stores no dense S. None if every block stores one.
    covariance_storage : {"dense", "quantized", "recomputed"}
        How a large block holds S: like W, in 16-bit integers, or not at all.
    color_orders : dict
        By block name, the permutation of a large component's range of `order` that its multicolor sweep uses.
    precision_bytes : int
        The projected size of Θ and its working copies.
    cut : Cut
        The weight of A that the top-level clusters cut.
    memory_hint : str
        The advice to give if the plan does not fit in memory.
    required_worker_count : int or None
        If the plan does not fit, the smallest number of workers on which one would.
    is_screened : bool
        False if `time_limit` expired before screening finished, so that the edges are unknown.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> from dcq_dask import datasets
    >>> plan = dcq.dry_run(datasets.chain(200, 40, seed=0), alpha=0.1)
    >>> print(str(plan).splitlines()[0])
    40 variables, of which 0 have no edges
    """

    order: Indices
    components: tuple[Block, ...]
    labels: Indices
    weighted_degrees: Floats
    distributed_refinements: dict[str, RefinementEntry]
    capacity: Capacity
    dtype: np.dtype[Any]
    problem_bytes: int
    dense_bytes_per_entry: float
    compact_bytes_per_entry: float | None = None
    covariance_storage: CovarianceStorage = "dense"
    color_orders: dict[str, Indices] = field(default_factory=dict)
    precision_bytes: int = 0
    cut: Cut = NO_CUT
    memory_hint: str = RAISE_ALPHA_HINT
    required_worker_count: int | None = None
    is_screened: bool = True

    @staticmethod
    def make_unscreened(size: int, capacity: Capacity) -> "Plan":
        """Return a plan with no blocks, for a fit whose time limit expired during screening.

        Parameters
        ----------
        size : int
            The number of variables.
        capacity : Capacity
            The workers' resources.

        Returns
        -------
        Plan

        Examples
        --------
        >>> Plan.make_unscreened(3, Capacity()).isolated_variables
        array([0, 1, 2])
        """
        order = np.arange(size)
        return Plan(
            order=order,
            components=(),
            labels=order,
            weighted_degrees=np.zeros(size),
            distributed_refinements={},
            capacity=capacity,
            dtype=np.dtype(float),
            problem_bytes=0,
            dense_bytes_per_entry=0,
            is_screened=False,
        )

    def get_variables(self, block: Block) -> Indices:
        """Return the indices in the problem of a block's variables, in the order in which it is solved.

        Parameters
        ----------
        block : Block
            A block of this plan.

        Returns
        -------
        ndarray of shape (block.size,)

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> plan = dcq.dry_run(covariance=[[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]], alpha=0.1)
        >>> plan.get_variables(plan.components[0])
        array([0, 2])
        """
        return self.order[block.start : block.stop][self.color_orders.get(block.name, slice(None))]

    def is_compact(self, block: Block) -> bool:
        """Return whether a block is solved without storing a dense S.

        Parameters
        ----------
        block : Block
            A block of this plan.

        Returns
        -------
        bool

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> plan = dcq.dry_run(covariance=[[1, 0.5], [0.5, 1]], alpha=0.1)
        >>> plan.is_compact(plan.components[0])
        False
        """
        return block.is_exclusive and self.compact_bytes_per_entry is not None

    def estimate_solve_bytes(self, block: Block) -> int:
        """Return the memory needed to solve a block in a single task.

        Parameters
        ----------
        block : Block
            A block of this plan.

        Returns
        -------
        int
            Bytes, excluding the problem and Θ.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> plan = dcq.dry_run(covariance=[[1, 0.5], [0.5, 1]], alpha=0.1)
        >>> plan.estimate_solve_bytes(plan.components[0]) < plan.peak_bytes
        True
        """
        compact_bytes_per_entry = self.compact_bytes_per_entry if self.is_compact(block) else None
        return int((compact_bytes_per_entry or self.dense_bytes_per_entry) * block.size**2)

    @property
    def top_level_blocks(self) -> list[Block]:
        """The diagonal blocks of Θ̄: each component's children, or the component if it has none."""
        return [block for component in self.components for block in component.children or [component]]

    @property
    def components_to_refine(self) -> list[Block]:
        """The components on which Θ̄ is not yet the optimum."""
        return [
            component
            for component in self.components
            if component.children or component.name in self.distributed_refinements
        ]

    @property
    def isolated_variables(self) -> Indices:
        """The indices of the variables that have no edges."""
        start = self.components[-1].stop if self.components else 0
        return self.order[start:]

    @property
    def peak_bytes(self) -> int:
        """The projected peak size, in bytes, of the arrays on one worker."""
        blocks = [block for root in self.components for block in (root, *root.iter_descendants())]
        exclusive_bytes = [
            self.estimate_solve_bytes(block)
            for block in blocks
            if block.is_exclusive and block.name not in self.distributed_refinements
        ]
        distributed_bytes = [
            strategy.estimate_memory(self.capacity.worker_count)
            for strategy in self.distributed_refinements.values()
        ]
        # The other blocks run concurrently, one per thread.
        other_bytes = sorted(self.estimate_solve_bytes(block) for block in blocks if not block.is_exclusive)
        concurrent_bytes = sum(other_bytes[-self.capacity.threads_per_worker :])
        max_solve_bytes = max([*exclusive_bytes, *distributed_bytes, concurrent_bytes])
        return self.problem_bytes + self.precision_bytes + max_solve_bytes

    def with_single_task_refinement(self, component: Block) -> "Plan | None":
        """Return a copy of the plan in which a single task refines a component.

        Parameters
        ----------
        component : Block
            One of `components`.

        Returns
        -------
        Plan or None
            None if that plan would not fit in memory.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> plan = dcq.dry_run(covariance=[[1, 0.5], [0.5, 1]], alpha=0.1)
        >>> plan.with_single_task_refinement(plan.components[0]).distributed_refinements
        {}
        """
        refinements = dict(self.distributed_refinements)
        refinements.pop(component.name, None)
        plan = replace(self, distributed_refinements=refinements)
        return plan if self.capacity.fits_in_memory(plan.peak_bytes) else None

    def require_memory(self) -> None:
        """Check that the plan fits in the memory of the smallest worker.

        Raises
        ------
        TooLargeError
            If it does not. The message gives the required memory and the alternatives.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.dry_run(covariance=[[1, 0.5], [0.5, 1]], alpha=0.1).require_memory()
        """
        max_size = max((component.size for component in self.components), default=1)
        description = f"Solving {max_size:,} connected variables"
        self.capacity.require_memory(self.peak_bytes, description, self.memory_hint)

    def _describe_component(self, component: Block) -> str:
        """Return the summary line that says how `component` is solved."""
        leaf_sizes = [block.size for block in component.iter_descendants() if not block.children]
        steps = f"{len(leaf_sizes)} blocks of up to {max(leaf_sizes):,}, then " if leaf_sizes else ""
        if strategy := self.distributed_refinements.get(component.name):
            steps += str(strategy)
        else:
            steps += "a refinement in a single task" if leaf_sizes else "a single task"
        return f"{component.size:,} connected variables: {steps}"

    def __str__(self) -> str:
        lines = [f"{len(self.order):,} variables, of which {len(self.isolated_variables):,} have no edges"]
        large = [block for block in self.components if block.children or block.size >= PACKED_BLOCK_SIZE]
        listed = large[:MAX_LISTED_COMPONENTS]
        lines.extend(map(self._describe_component, listed))
        unlisted_size = sum(block.size for block in self.components) - sum(block.size for block in listed)
        if unlisted_size:
            lines.append(f"{unlisted_size:,} variables in smaller components")
        capacity = self.capacity
        lines.append(
            f"Workers: {capacity.worker_count}, with at least {capacity.threads_per_worker} threads "
            f"and {capacity.memory / 1e9:.1f} GB each"
        )
        peak_gb = capacity.estimate_process_bytes(self.peak_bytes) / 1e9
        limit_gb = capacity.compute_required_limit(self.peak_bytes) / 1e9
        lines.append(
            f"Projected memory: {peak_gb:.1f} GB a worker, for which it needs a limit of {limit_gb:.1f} GB"
        )
        if not capacity.fits_in_memory(self.peak_bytes):
            lines.append(f"That does not fit. Provide more, or {self.memory_hint}.")
        return "\n".join(lines)
