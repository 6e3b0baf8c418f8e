"""The domain decomposition solver, whose iteration is one round of tasks.

Each round splits the variables with a vertex separator Γ, fixes W on Γ x Γ, and sweeps every domain in a
separate task. The next round uses a different separator. Only sparse state passes through the driver.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.execution.executor import Executor, Handle
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.solvers.block_descent.regressions import symmetrize_rows
from dcq_dask.solvers.domain_decomposition.completion import SEPARATOR, Partition
from dcq_dask.solvers.domain_decomposition.kkt_scan import Violations
from dcq_dask.solvers.domain_decomposition.separators import (
    build_partition,
    build_undirected_graph,
    estimate_round_bytes,
    label_domains,
)
from dcq_dask.solvers.domain_decomposition.task_graph import RoundRunner
from dcq_dask.solvers.loop import Solver

if TYPE_CHECKING:
    from dcq_dask.solvers.domain_decomposition.cost_model import DecompositionStrategy

STRONG_EDGE_ROUNDS = 2  # In these first rounds, the separator also covers the strong edges from screening.
SCAN_INTERVAL = 3  # Rounds between scans for long edges. It doubles while the violations are negligible.
TRANSIENT_ROUNDS = 4  # In these first rounds, many edges enter and leave the support.
# With more than this fraction of the variables in Γ, or after this many rounds, other strategies are faster.
FALLBACK_SEPARATOR_FRACTION = 0.3
FALLBACK_ROUND_COUNT = 12
MAX_STALLED_ROUNDS = 10  # Rounds allowed without a new minimum of the residual.


class DomainDecompositionSolver(Solver):
    """Refines one component, from the driver, by alternating domain decomposition of the dual problem."""

    def __init__(
        self,
        problem: Handle,
        strategy: "DecompositionStrategy",
        start: sparse.csr_array,
        target_gap: float,
        executor: Executor,
    ) -> None:
        self._strategy = strategy
        self._target_gap = target_gap
        self._executor = executor
        self._runner = RoundRunner(problem, strategy.dtype, executor)
        self._size = start.shape[0]
        self._n_domains = strategy.n_domains
        self._labels = strategy.labels
        self._precision_rows = start  # Each row of Θ from the last round in which it was in an interior.
        self._rounds_in_separator = np.zeros(self._size, np.int64)  # Consecutive rounds, per variable.
        self._separator_usage = np.zeros(self._size)  # An exponentially decaying count of such rounds.
        self._residuals: list[float] = []  # One per completed round.
        self._scan_after_round = STRONG_EDGE_ROUNDS

    @property
    def edge_count(self) -> int:
        return (self._precision_rows.nnz - self._size) // 2

    def get_precision(self) -> sparse.csr_array:
        return symmetrize_rows(self._precision_rows)

    def _add_must_link_pairs(self, rows: Indices, columns: Indices) -> None:
        """Forbid later partitions from separating these pairs, whether or not they are edges."""
        pairs = np.stack([rows, columns], axis=1)
        self.must_link_pairs = np.concatenate([self.must_link_pairs, pairs], dtype=np.int32)

    def _record_violations(self, violations: Violations) -> None:
        """Add the pairs from a constraint scan to the must-link pairs, and schedule the next scan."""
        self._add_must_link_pairs(violations.rows, violations.columns)
        is_significant = (violations.excesses.clip(0) ** 2).sum() > self._target_gap / 10
        self._scan_after_round = len(self._residuals) + SCAN_INTERVAL * (1 if is_significant else 2)

    def _check_round_memory(self, round_number: int, partition: Partition) -> bool:
        """Return whether this round fits in memory, and choose the next round's number of domains.

        In the first rounds, when little work would be lost, raise `TooLargeError` unless there is a fallback.
        """
        strategy = self._strategy
        capacity = self._executor.capacity
        required_bytes = strategy.resident_bytes + estimate_round_bytes(
            partition, strategy.dtype, capacity.threads_per_worker, capacity.worker_count
        )
        if round_number <= STRONG_EDGE_ROUNDS and not strategy.has_fallback:
            description = f"A separator of {len(partition.separator):,} variables"
            capacity.require_memory(required_bytes, description, strategy.memory_hint)
        if round_number > 1:
            self._n_domains = strategy.choose_next_domain_count(
                self._n_domains, partition, required_bytes, capacity
            )
        return capacity.fits_in_memory(required_bytes)

    def _build_graph(self, round_number: int) -> sparse.csr_array:
        """Return the graph of the pairs that this round must not place in different interiors."""
        edge_lists = [
            (get_row_indices(self._precision_rows), self._precision_rows.indices),
            (self.must_link_pairs[:, 0], self.must_link_pairs[:, 1]),
        ]
        if round_number <= STRONG_EDGE_ROUNDS:
            edge_lists.append(self._strategy.strong_edges)
        return build_undirected_graph(self._size, *edge_lists)

    def _create_labeling_task(self, graph: sparse.csr_array, round_number: int) -> Handle:
        """Create the task that computes the next round's domain labels while this round runs."""
        executor = self._executor
        label = partial(label_domains, n_domains=self._n_domains, seed=self._strategy.seed + round_number)
        inputs = executor.broadcast(graph), executor.broadcast(self._separator_usage)
        return executor.create_task("cut-domains", label, *inputs)

    def advance(self, should_stop: Callable[[], bool]) -> float:
        """Run one round, and return the sum of its domains' residuals as an estimate of the duality gap."""
        round_number = len(self._residuals) + 1
        if round_number > self._scan_after_round:
            self._record_violations(self._runner.scan_constraints())
        graph = self._build_graph(round_number)
        partition = build_partition(graph, self._labels, self._rounds_in_separator)
        has_large_separator = len(partition.separator) > FALLBACK_SEPARATOR_FRACTION * self._size
        is_slow = has_large_separator or round_number > FALLBACK_ROUND_COUNT
        has_fallback = self._strategy.has_fallback
        if not self._check_round_memory(round_number, partition) or (is_slow and has_fallback):
            self.termination_status = "stalled" if has_fallback else "memory_limit"
            return np.inf

        is_in_separator = partition.domain_labels == SEPARATOR
        self._rounds_in_separator = (self._rounds_in_separator + 1) * is_in_separator
        self._separator_usage = is_in_separator + self._separator_usage / 3
        previous_rows = self._precision_rows
        next_labels = self._create_labeling_task(graph, round_number)
        reports, self._labels = self._runner.run_round(partition, previous_rows, next_labels)

        order = np.concatenate([*partition.interiors, partition.separator])
        row_blocks = [*(report.precision_rows for report in reports), previous_rows[partition.separator]]
        self._precision_rows = sparse.vstack(row_blocks, "csr")[np.argsort(order)]
        if round_number > TRANSIENT_ROUNDS:
            # If a partition separated the endpoints of a dropped edge, it could re-enter undetected.
            dropped_edges = (previous_rows != 0) > (self._precision_rows != 0)
            self._add_must_link_pairs(*dropped_edges.nonzero())
        residual = sum(report.residual for report in reports)
        self._residuals.append(residual)
        rounds_since_minimum = np.argmin(self._residuals[::-1])
        if not residual < np.inf or rounds_since_minimum > MAX_STALLED_ROUNDS:
            self.termination_status = "stalled"
        return residual

    def evaluate_objective(self, precision: sparse.csr_array) -> Solution:
        return Solution(precision, Certificate(self._runner.compute_objective(precision)))

    def certify_any_gap(self, precision: sparse.csr_array, target: float) -> Solution:
        return self._certify_gap(precision, max_gap=np.inf, on_faces=False)

    def certify_target(self, precision: sparse.csr_array, target: float) -> Solution:
        return self._certify_gap(precision, max_gap=target, on_faces=True)

    def _bound_infeasibility_cost(self, violations: Violations) -> float:
        """Return an upper bound on the loss in log det W from removing `violations`.

        For a semidefinite S, scaling W - S by t = margin / (margin + excess) makes W feasible, and lowers
        log det W by at most p log(1 / t).
        """
        max_excess = violations.excesses.max(initial=0)
        margin = self._strategy.feasibility_margin
        if not max_excess:
            return 0.0
        if not margin:
            return np.inf
        return self._size * np.log1p(max_excess / margin)

    def _certify_gap(self, precision: sparse.csr_array, max_gap: float, on_faces: bool) -> Solution:
        """Certify the duality gap f(Θ) - log det W - p, or return only an estimate if it exceeds `max_gap`.

        W is first made feasible wherever it is stored and, with `on_faces`, set to S + Λ sign(Θ) on the
        edges. Violations among its implicit entries are then charged to the gap.
        """
        is_falling_back = self.termination_status == "stalled" and self._strategy.has_fallback
        if not self._residuals or is_falling_back:
            return self.evaluate_objective(precision)
        objective, log_det, scan_constraints = self._runner.compute_certificate_terms(precision, on_faces)
        gap = max(objective - log_det - self._size, 0.0)
        if not gap <= max_gap or gap == np.inf:
            return Solution(precision, Certificate(objective, estimate=gap if gap >= 0 else np.inf))
        violations = scan_constraints()
        self._record_violations(violations)
        certified_gap = gap + self._bound_infeasibility_cost(violations)
        return Solution(precision, Certificate(objective, certified_gap, estimate=gap))
