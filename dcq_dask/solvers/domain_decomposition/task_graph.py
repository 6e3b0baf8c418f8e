"""The task graphs of domain decomposition: a round, a scan of the far constraints, and the certificate."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.execution.executor import Executor, Handle
from dcq_dask.linalg.dense import compute_log_det
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem
from dcq_dask.solvers.domain_decomposition import domains
from dcq_dask.solvers.domain_decomposition.completion import Partition
from dcq_dask.solvers.domain_decomposition.domains import DomainReport, RoundInput
from dcq_dask.solvers.domain_decomposition.kkt_scan import (
    Violations,
    compute_slack_map,
    merge_slack_maps,
    select_worst_violations,
)


class RoundRunner:
    """Submits the tasks of each round, and holds handles to the dense state, which stays on the workers."""

    def __init__(self, problem: Handle, dtype: np.dtype[Any], executor: Executor) -> None:
        self._problem = problem
        self._dtype = dtype
        self._executor = executor
        # The state of the last round.
        self._partition: Partition | None = None
        self._round_input: Handle = None
        self._separator_dual: Handle = None
        self._solved_domains: list[Handle] = []
        self._slack_map: Handle = None  # Computed by the first scan.

    def _map_over_indices(
        self, name: str, task_count: int, function: Callable[..., Any], *inputs: Handle
    ) -> list[Handle]:
        """Create the tasks `function(index, *inputs)` for each index, spread over all workers."""
        return [
            self._executor.create_task(name, partial(function, index), *inputs, spread=True)
            for index in range(task_count)
        ]

    def _map_over_handles(
        self, name: str, handles: list[Handle], function: Callable[..., Any], *inputs: Handle
    ) -> list[Handle]:
        """Create the tasks `function(handle, *inputs)`, which the scheduler places near their data."""
        return [self._executor.create_task(name, function, handle, *inputs) for handle in handles]

    def _submit_round(self, round_input: Handle, n_domains: int, next_labels: Handle) -> Handle:
        """Submit a round's tasks together with `next_labels`, and return the persisted `next_labels`.

        The handles to the previous round's state expire when this returns, so that workers can free it.
        """
        executor = self._executor
        n_shards = executor.capacity.slot_count
        summaries = self._map_over_handles(
            "split-domain", self._solved_domains, domains.summarize_domain, round_input
        )
        inputs = (self._problem, round_input, self._separator_dual, *summaries)
        compute_tiles = partial(domains.compute_separator_tiles, n_shards)
        tiles = self._map_over_indices("separator-tiles", n_shards, compute_tiles, *inputs)
        separator_dual = executor.create_task(
            "join-separator", domains.assemble_separator_dual, round_input, *tiles
        )
        solve_domain = partial(domains.solve_domain, executor.context.should_stop)
        solved_domains = self._map_over_indices("solve-domain", n_domains, solve_domain, *inputs)
        next_labels, self._separator_dual, *self._solved_domains = executor.persist(
            next_labels, separator_dual, *solved_domains
        )
        self._round_input = round_input
        return next_labels

    def run_round(
        self, partition: Partition, precision_rows: sparse.csr_array, next_labels: Handle
    ) -> tuple[list[DomainReport], Indices]:
        """Solve the domains of `partition`, warm-started from `precision_rows`.

        Return their reports and the value of the task `next_labels`, which runs concurrently.
        """
        executor = self._executor
        round_input = executor.broadcast(RoundInput(self._partition, partition, precision_rows, self._dtype))
        self._partition = partition
        next_labels = self._submit_round(round_input, len(partition.interiors), next_labels)
        report_tasks = self._map_over_handles("domain-report", self._solved_domains, attrgetter("report"))
        labels, *reports = executor.fetch(next_labels, *report_tasks)
        return reports, labels

    def _find_violations(self, name: str, separator_dual: Handle, domain_results: list[Handle]) -> Violations:
        """Scan the W given by `separator_dual` and the `extension` attributes of `domain_results`."""
        executor = self._executor
        if self._slack_map is None:
            n_shards = 2 * executor.capacity.slot_count
            compute_shard = partial(compute_slack_map, n_shards)
            shards = self._map_over_indices("map-covariance", n_shards, compute_shard, self._problem)
            (self._slack_map,) = executor.persist(executor.create_task("join-map", merge_slack_maps, *shards))
        extensions = self._map_over_handles("domain-operator", domain_results, attrgetter("extension"))
        inputs = (self._problem, self._round_input, self._slack_map, separator_dual, *extensions)
        scans = self._map_over_indices(name, len(domain_results), domains.scan_domain, *inputs)
        return select_worst_violations(list(executor.fetch(*scans)))

    def scan_constraints(self) -> Violations:
        """Return the worst violated or nearly active constraints among the pairs where W is implicit."""
        return self._find_violations("search-far-tiles", self._separator_dual, self._solved_domains)

    def compute_objective(self, precision: sparse.csr_array) -> float:
        theta = self._executor.broadcast(precision)
        return self._executor.run_task(
            "objective", GraphicalLassoProblem.compute_objective, self._problem, theta
        )

    def compute_certificate_terms(
        self, precision: sparse.csr_array, on_faces: bool
    ) -> tuple[float, float, Callable[[], Violations]]:
        """Return f(Θ), log det W, and a function that scans the implicit entries of W.

        W is the last round's iterate, clipped to |W - S| <= Λ and, with `on_faces`, set to S + Λ sign(Θ) on
        the edges. It is exactly feasible if the scan finds no violation.
        """
        executor = self._executor
        theta = executor.broadcast(precision)
        inputs = (self._problem, self._round_input, theta if on_faces else None)
        separator_dual = executor.create_task(
            "prove-separator", domains.project_separator_dual, self._separator_dual, *inputs
        )
        objective = executor.create_task(
            "objective", GraphicalLassoProblem.compute_objective, self._problem, theta
        )
        separator_log_det = executor.create_task("separator-determinant", compute_log_det, separator_dual)
        terms = self._map_over_handles(
            "prove-domain", self._solved_domains, domains.certify_domain, separator_dual, *inputs
        )
        objective, separator_log_det, separator_dual, *terms = executor.persist(
            objective, separator_log_det, separator_dual, *terms
        )
        domain_log_dets = self._map_over_handles("domain-term", terms, attrgetter("log_det"))
        objective_value, *log_dets = executor.fetch(objective, separator_log_det, *domain_log_dets)
        scan_constraints = partial(self._find_violations, "prove-far-tiles", separator_dual, terms)
        return objective_value, sum(log_dets), scan_constraints
