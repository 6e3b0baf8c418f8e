"""Held-out scoring on a few spectral blocks of each fold, shared by single and joint fits.

The cost hardly grows with the number of variables. Each fold is partitioned using only its training samples:
a partition that used the held-out samples would group variables that correlate in them by chance, and noise
would appear to be predictable.
"""

import math
from collections.abc import Callable, Iterable, Sized
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.covariance.estimate import Estimate
from dcq_dask.execution.executor import Executor, Handle, TaskContext
from dcq_dask.model_selection.resampling import estimate_training_rows
from dcq_dask.pipeline.covariance_tasks import can_load_samples, find_duplicate_samples, has_streamed_folds
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.selection_settings import make_contiguous_folds
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.planning.planner import MAX_CLUSTERS
from dcq_dask.planning.screening import build_affinity_matrix, merge_graphs, threshold_covariance
from dcq_dask.planning.spectral import MAX_IMBALANCE, cluster_graph
from dcq_dask.preprocessing.duplicate_rows import find_original_rows
from dcq_dask.problems.base import Problem
from dcq_dask.results.gaussian import compute_squared_distances

HELD_OUT_SCORE_NAME = "Held-out gain on blocks"
BLOCK_SIZE = 400
N_BLOCKS = 4
N_FOLDS = 5
MIN_VARIABLES_FOR_TWO_FOLDS = 2000  # From this size on, two of the folds give a precise enough score.
MIN_SAMPLES = 10  # After subtracting the degrees of freedom of seasons and confounds.
MAX_STREAMED_TEST_VALUES = 2**25
MAX_Z_SCORE = 5.0  # Held-out values are clipped here, so that one outlier cannot determine the choice.
MIN_ODDS_PER_VARIABLE = 20  # Times p: the likelihood ratio by which a graph must beat the empty graph.
MIN_CROSS_PRODUCT_Z_SCORE = 4.0

Split: TypeAlias = tuple[Indices, Indices]  # Training rows and test rows.


class Evidence(NamedTuple):
    """Sums over held-out samples, which tell whether a graph predicts them better than the empty graph."""

    total_gain: float  # The log-likelihood ratio.
    cross_product: float  # The part of it that comes from the edges: -Σ Θ_jk x_j x_k over j < k.
    cross_variance: float = 0.0  # The variance of that sum if the variables are uncorrelated.
    gaussian_variance: float = 0.0  # Its expectation for distinct Gaussian samples of the training variances.

    @staticmethod
    def from_samples(
        total_gain: float, precision: sparse.csr_array, variances: Floats, rows: Floats, weights: Floats
    ) -> "Evidence":
        """Return the evidence of the weighted held-out `rows`, which may have missing values."""
        is_observed = ~np.isnan(rows)
        centered = np.where(is_observed, rows - np.nansum(rows, axis=0) / is_observed.sum(axis=0).clip(1), 0)
        edges = sparse.triu(precision, 1, "csr")
        squared_edges = edges.power(2)
        original_rows = find_original_rows(rows)
        copy_counts = 1 if original_rows is None else np.bincount(original_rows)[original_rows]
        return Evidence(
            total_gain,
            -float(weights @ compute_squared_distances(edges, centered)),
            float(copy_counts * weights**2 @ compute_squared_distances(squared_edges, centered**2)),
            float(weights**2 @ compute_squared_distances(squared_edges, is_observed * variances)),
        )

    @staticmethod
    def combine(parts: Iterable["Evidence"]) -> "Evidence":
        return Evidence(*map(sum, zip(*parts, strict=True)))

    def is_convincing(self, variable_count: int) -> bool:
        """Return whether the gain is clearly positive, and due to correlation in the held-out samples.

        If outliers inflate the training variances, any edges gain merely by lowering the residual variances.
        And heavy tails or duplicate rows make the gain noisier than a likelihood ratio. So unless the cross
        product is significant, it must exceed the gain, and the gain is discounted by the excess noise.
        """
        min_gain = math.log(MIN_ODDS_PER_VARIABLE * variable_count)
        if self.cross_product > MIN_CROSS_PRODUCT_Z_SCORE * math.sqrt(self.cross_variance):
            return min(self.total_gain, self.cross_product) > min_gain
        dispersion = max(self.cross_variance / (self.gaussian_variance or 1), 1)
        return self.cross_product >= self.total_gain > dispersion * min_gain


class Score(NamedTuple):
    """One block's contribution to the score of a penalty, or the total over all blocks."""

    degree: float
    gain: float  # In log-density over independent variables, per sample and variable.
    evidence: Evidence
    converged: bool
    leading_variance: float = 0.0  # The model's share of each block's leading mode, summed over the blocks.


def can_hold_out(pipeline: FitPipeline) -> bool:
    """Return whether there are enough samples for folds, and whether a task can hold them in memory."""
    job = pipeline.job
    summary = pipeline.summary
    residual_count = (summary.n_samples or 0) - summary.time_rank - summary.confound_rank
    return residual_count >= MIN_SAMPLES and (
        has_streamed_folds(job) or can_load_samples(job, pipeline.executor)
    )


def choose_splits(pipeline: FitPipeline, variable_count: int) -> list[Split]:
    """Return the contiguous folds to score: all `N_FOLDS`, or two of them for a large problem.

    A large sparse matrix gets one fold, of whose test rows at most `MAX_STREAMED_TEST_VALUES` are dense.
    """
    job = pipeline.job
    original_rows = find_duplicate_samples(job, pipeline.executor)
    splits = make_contiguous_folds(job.row_count, N_FOLDS, job.metadata, original_rows)
    if has_streamed_folds(job):
        training_rows, test_rows = splits[N_FOLDS // 2]
        return [
            (
                training_rows,
                test_rows[:: -(-len(test_rows) * job.variables.count // MAX_STREAMED_TEST_VALUES)],
            )
        ]
    return splits[1::2] if variable_count >= MIN_VARIABLES_FOR_TWO_FOLDS else splits


def estimate_split(job: Job, context: TaskContext, split: Split, samples: Any) -> tuple[Estimate, Floats]:
    """Return the training rows' estimate, and the test rows, centered and clipped by its moments."""
    estimate, held_out = estimate_training_rows(job, context, *split, samples)
    limits = MAX_Z_SCORE * np.sqrt(estimate.summary.variances)
    return estimate, np.clip(held_out - estimate.summary.means, -limits, limits)


def _cluster_by_density(
    graph: sparse.csr_array, vertices: Indices, rng: np.random.Generator
) -> list[Indices]:
    """Return spectral clusters of `vertices`, in descending order of edge weight per vertex."""
    cluster_count = min(-(-len(vertices) // BLOCK_SIZE), MAX_CLUSTERS)
    subgraph = graph[vertices][:, vertices]
    labels = cluster_graph(subgraph, cluster_count, rng)
    densities = np.bincount(labels, subgraph.sum(axis=1)) / np.bincount(labels)
    return [vertices[labels == label] for label in np.argsort(-densities, kind="stable")]


def sample_blocks(problem: Problem, job: Job) -> tuple[list[Indices], list[float]]:
    """Return a stratified sample of the spectral blocks of the thresholded graph, and their weights.

    The densest block is a stratum of its own. A block's weight is the fraction of all variables that are in
    its stratum, divided by the block's size.
    """
    size = problem.size
    graph = build_affinity_matrix(merge_graphs([threshold_covariance(problem)]), np.arange(size))
    rng = np.random.default_rng(job.settings.random_state)
    connected = np.flatnonzero(np.diff(graph.indptr))
    if size <= MAX_IMBALANCE * BLOCK_SIZE:
        return [np.arange(size)], [1 / size]
    if len(connected) <= MAX_IMBALANCE * BLOCK_SIZE:
        return [connected if len(connected) else np.arange(BLOCK_SIZE)], [1 / size]
    densest, *remaining = _cluster_by_density(graph, connected, rng)
    strata = [[densest]] + [
        [remaining[rank] for rank in ranks]
        for ranks in np.array_split(range(len(remaining)), N_BLOCKS - 1)
        if len(ranks)
    ]
    blocks, weights = [], []
    for stratum in strata:
        block = stratum[len(stratum) // 2]
        while len(block) > MAX_IMBALANCE * BLOCK_SIZE:
            block = _cluster_by_density(graph, block, rng)[0]
        blocks.append(block)
        weights.append(sum(map(len, stratum)) / size / len(block))
    return blocks, weights


class PartitionedFold(Protocol):
    """A fold whose variables have been sampled in blocks."""

    @property
    def blocks(self) -> Sized: ...


FoldT = TypeVar("FoldT", bound=PartitionedFold)


def _count_blocks(fold: PartitionedFold | None) -> int:
    return len(fold.blocks) if fold else 0


def _sum_scores(scores: Iterable[Score], fold_count: int) -> Score:
    """Sum the blocks' scores for one penalty, and average the degree and the gain over the folds."""
    degrees, gains, evidences, converged, leading_variances = zip(*scores, strict=True)
    return Score(
        float(sum(degrees) / fold_count),
        float(sum(gains) / fold_count),
        Evidence.combine(evidences),
        all(converged),
        sum(leading_variances),
    )


class PersistedFolds(Generic[FoldT]):
    """Partitioned folds that stay on the workers while penalties are scored on their blocks."""

    def __init__(
        self, executor: Executor, builders: Iterable[Callable[..., FoldT | None]], *inputs: Handle
    ) -> None:
        """Run each of `builders` as a task on `inputs`. A builder returns None to omit its fold."""
        self._executor = executor
        folds = executor.persist(
            *(executor.create_task("cut-fold", build, *inputs, spread=True) for build in builders)
        )
        counts = executor.fetch(
            *(executor.create_task("count-blocks", _count_blocks, fold) for fold in folds)
        )
        self._folds = [(fold, count) for fold, count in zip(folds, counts, strict=True) if count]

    def compute_scores(
        self, score_block: Callable[[int, FoldT], list[Score]], max_fold_count: int = N_FOLDS
    ) -> list[Score]:
        """Run `score_block(block_index, fold)` as one task per block, and return each penalty's total.

        `score_block` returns a score per penalty. Penalties that any block omits at the end are dropped.
        """
        folds = self._folds
        if len(folds) > max_fold_count:
            folds = folds[1::2][:max_fold_count]
        tasks = (
            self._executor.create_task("score-block", partial(score_block, index), fold, spread=True)
            for fold, block_count in folds
            for index in range(block_count)
        )
        scores_by_penalty = zip(*self._executor.fetch(*tasks), strict=False)
        return [_sum_scores(scores, len(folds)) for scores in scores_by_penalty]
