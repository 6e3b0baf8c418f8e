"""Stack the estimates of K groups into one joint problem and one plan.

Variable i of group k has the index K i + k in the stacked problem.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import Settings
from dcq_dask.core.resources import Capacity
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.pipeline.weighting_settings import build_weighting
from dcq_dask.planning.graph_kernels import ThresholdedGraph
from dcq_dask.planning.plan import Block, Plan
from dcq_dask.planning.planner import make_plan
from dcq_dask.problems.joint.coupling_kernels import Coupling
from dcq_dask.problems.joint.problem import GroupCovariances, JointProblem, get_stacked_indices
from dcq_dask.problems.scaling import ProblemScaling
from dcq_dask.problems.weighting_kernels import Weighting
from dcq_dask.results.joint import Terms
from dcq_dask.solvers.dual_storage import choose_storage_dtype, estimate_precision_bytes
from dcq_dask.solvers.registry import AUTO, select_solvers

# A joint multicolor sweep takes about three times the work of a sequential one.
MIN_MULTICOLOR_THREADS = 4


class GroupStack:
    """The variables that any group models, and their scales in each group.

    A group that does not model one of them gets a placeholder variable, which has no edges.
    """

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self.modeled_indices: Indices = reduce(np.union1d, (summary.modeled_indices for summary in summaries))
        if not all(summary.size for summary in summaries):
            raise InputError("In one of the groups, every variable is constant or entirely missing.")
        self._n_variables = len(summaries[0].means)
        # The arrays below have a row for each group and a column for each of `modeled_indices`.
        self._is_modeled = np.array(
            [np.isin(self.modeled_indices, summary.modeled_indices) for summary in summaries]
        )
        variances = np.array([summary.variances[self.modeled_indices] for summary in summaries])
        self._stds = np.sqrt(np.where(self._is_modeled, variances, 1))  # In the input's units.
        scaled_stds = self._stds / [summary.scales[self.modeled_indices] for summary in summaries]
        self.median_std = float(np.median(scaled_stds[self._is_modeled]))  # On the scale of alpha.
        self._relative_stds = np.where(self._is_modeled, scaled_stds / self.median_std, 0)

    @property
    def scaling(self) -> ProblemScaling:
        """The mapping between the stacked problem and the stacked input variables."""
        group_count = len(self._is_modeled)
        factors = 1 / self._stds.T.ravel()
        stacked_indices = get_stacked_indices(self.modeled_indices, group_count)
        return ProblemScaling(
            group_count * self._n_variables, stacked_indices, np.ones(len(factors)), factors
        )

    def standardize(self, group_index: int, centered: Floats) -> Floats:
        """Scale one group's `centered` samples to unit variance, with 0 for the placeholder variables."""
        standardized = centered[:, self.modeled_indices] / self._stds[group_index]
        return np.where(self._is_modeled[group_index], standardized, 0)

    def build_coupling(self, terms: Terms) -> Coupling:
        """Return the penalties of `terms` on the solvers' scale, where the mean group weight is 1."""
        weights = np.array(terms.weights, float)
        scale = weights.mean() * self.median_std**2
        return Coupling(
            terms.alpha / scale, terms.beta / scale, terms.penalty == "fused", weights / weights.mean()
        )

    def compute_threshold(self, terms: Terms) -> float:
        """Return the correlation above which a pair gets an edge, if it is equal in all groups."""
        alpha, beta, is_fused, weights = self.build_coupling(terms)
        return alpha if is_fused else alpha + beta / len(weights) ** 0.5

    def build_weighting(self, terms: Terms, settings: Settings, variables: Variables) -> Weighting:
        """Return the weighting of `settings` at `terms`, for the variables in `modeled_indices`."""
        return build_weighting(settings, variables, self.modeled_indices, self.compute_threshold(terms))

    def build_problem(self, terms: Terms, weighting: Weighting, *estimates: Estimate) -> JointProblem:
        """Return the joint problem for `estimates`, which has one item per group."""
        factors = self._is_modeled / self._stds
        covariances = tuple(
            estimate.make_scaled_covariance(self.modeled_indices, group_factors)
            for estimate, group_factors in zip(estimates, factors, strict=True)
        )
        groups = GroupCovariances(self.build_coupling(terms), covariances, self._relative_stds, weighting)
        return JointProblem.from_groups(groups)


def _expand_block(block: Block, group_count: int) -> Block:
    """Return `block` and its descendants with their ranges converted to stacked indices."""
    children = tuple(_expand_block(child, group_count) for child in block.children)
    return replace(block, start=group_count * block.start, stop=group_count * block.stop, children=children)


def make_joint_plan(
    settings: Settings, capacity: Capacity, slot_count: int, problem: JointProblem, *shards: ThresholdedGraph
) -> Plan:
    """Plan the pooled problem and expand that plan, so that all groups share its components and blocks."""
    pooled_problem = problem.make_pooled_problem()
    group_count = problem.n_groups
    solver_entry = select_solvers(problem, settings.solver)[0]
    pooled_settings = settings.with_options(refine="single", solver=AUTO)
    plan = make_plan(pooled_settings, capacity, slot_count, False, pooled_problem, *shards)
    dtype = choose_storage_dtype(problem.min_penalty, settings.tol)
    color_orders = plan.color_orders if capacity.threads_per_worker >= MIN_MULTICOLOR_THREADS else {}
    return replace(
        plan,
        order=get_stacked_indices(plan.order, group_count),
        components=tuple(_expand_block(component, group_count) for component in plan.components),
        color_orders={name: get_stacked_indices(order, group_count) for name, order in color_orders.items()},
        labels=plan.labels.repeat(group_count),
        dtype=dtype,
        dense_bytes_per_entry=solver_entry.estimate_memory(problem, dtype),
        precision_bytes=group_count * estimate_precision_bytes(pooled_problem),
        memory_hint="raise alpha, or use fewer groups or variables",
    )
