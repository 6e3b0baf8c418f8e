"""Cross-validate the penalties of a single fit on a few spectral blocks of each fold. See `held_out.py`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, SparseRows
from dcq_dask.core.errors import InputError
from dcq_dask.covariance.estimate import Estimate
from dcq_dask.covariance.registry import is_sample_product
from dcq_dask.execution.executor import Executor, TaskContext
from dcq_dask.execution.local import InTaskExecutor, open_in_task_executor
from dcq_dask.linalg.sparse import extract_submatrix
from dcq_dask.model_selection.held_out import (
    MIN_VARIABLES_FOR_TWO_FOLDS,
    N_FOLDS,
    Evidence,
    PersistedFolds,
    Score,
    can_hold_out,
    choose_splits,
    estimate_split,
    sample_blocks,
)
from dcq_dask.model_selection.latent_moments import estimate_latent_moments
from dcq_dask.model_selection.warm_start_path import PathPoint
from dcq_dask.pipeline.covariance_tasks import get_fold_input_handle
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.problem_builder import build_problem, compute_problem_scaling
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.preprocessing.pipeline import count_dropped_rows
from dcq_dask.problems.null_model import PenaltySample, estimate_null_volume, sample_pairs
from dcq_dask.results.gaussian import Gaussian
from dcq_dask.results.queries.validation import compute_independent_log_density
from dcq_dask.results.result import Result

MIN_TOL = 1e-5  # The blocks are solved to this `tol`, or to the job's if that is larger.


class Fold(NamedTuple):
    """One split of the samples, with the blocks of variables that were sampled from its training graph."""

    estimate: Estimate  # Of the training samples.
    test_samples: Floats | None  # Centered on the training means. If None, the training samples are scored.
    test_weights: Floats | None
    alpha_scale: float  # Every alpha is multiplied by this, because fewer samples have more noise.
    blocks: list[Indices]
    block_weights: list[float]  # The fraction of all variables that a block represents, divided by its size.


class BlockTrial:
    """One block of one fold: `pipeline` fits it, and `score_result` scores such a fit."""

    def __init__(self, job: Job, executor: Executor, fold: Fold, block_index: int) -> None:
        self._fold = fold
        self._block = fold.blocks[block_index]
        self._block_weight = fold.block_weights[block_index]
        other_indices = np.delete(np.arange(job.variables.count), self._block)
        estimate = fold.estimate.with_summary(excluded=other_indices)
        self.pipeline = FitPipeline(job, executor, estimate, estimate.summary)
        self.alpha_scale = fold.alpha_scale
        self._latent_moments = None
        if fold.test_samples is not None:
            variances = fold.estimate.summary.variances[self._block]
            self._latent_moments = estimate_latent_moments(
                job.settings, fold.test_samples[:, self._block], variances
            )

    def _compute_gain(self, result: Result) -> tuple[float, Evidence]:
        """Return the mean gain in log-density over independent variables, and the evidence for it.

        Without test samples, the training samples are scored, and there is no evidence.
        """
        fold = self._fold
        block = self._block
        model = Gaussian.from_precision(extract_submatrix(result.precision, block), result.loadings[block])
        assert model
        variances = fold.estimate.summary.variances[block]
        if fold.test_samples is None or fold.test_weights is None:
            negative_loss = model.log_det - fold.estimate.compute_trace(result.precision, result.loadings)
            return (negative_loss + np.log(variances).sum() + len(block)) / 2, Evidence(0, 0)
        rows = fold.test_samples[:, block]
        if moments := self._latent_moments:
            gain = moments.compute_log_density(model) + (np.log(2 * np.pi * variances) + 1).sum() / 2
            total_gain = gain * len(rows) * moments.information_ratio
            return gain, Evidence(total_gain, total_gain)  # Correlations alone determine this gain.
        gains = model.compute_log_density(rows) - compute_independent_log_density(rows, variances)
        total_gain = float(fold.test_weights @ gains)
        evidence = Evidence.from_samples(total_gain, model.precision, variances, rows, fold.test_weights)
        return total_gain / fold.test_weights.sum(), evidence

    def estimate_false_edge_loss(self, result: Result) -> float:
        """Estimate how much false edges to the variables outside the block would lower `Score.gain`.

        Such an edge is about as large as its residual correlation's excess over alpha, and lowers the
        log-density by half its square.
        """
        summary = self._fold.estimate.summary  # Of all variables, not only the block's.
        block = self._block
        if len(block) < 2 or not summary.degrees_of_freedom or result.settings.max_distance:
            return 0.0
        inverse_residual_stds = np.sqrt(result.precision.diagonal()[block]) * summary.scales[block]
        rows, columns = sample_pairs(len(block))
        penalties = PenaltySample(result.alpha * inverse_residual_stds[rows] * inverse_residual_stds[columns])
        volume = estimate_null_volume(penalties, summary.size, summary.degrees_of_freedom)
        outside_fraction = 1 - len(block) / summary.size
        return volume / 4 * outside_fraction * len(block) / summary.size * self._block_weight

    def score_result(self, result: Result) -> Score:
        """Return this block's contribution to the score of the penalty at which `result` was fitted."""
        gain, evidence = self._compute_gain(result)
        degree = 2 * result.n_edges * self._block_weight
        return Score(degree, float(gain) * self._block_weight, evidence, result.converged)


TrialScorer = Callable[[BlockTrial], list[Score]]  # Fits one block at several penalties, and scores each fit.


@dataclass(frozen=True)
class BlockTasks:
    """The worker tasks that build the folds and score their blocks."""

    context: TaskContext
    job: Job  # Without its values.

    def partition_estimate(
        self,
        alpha: float,
        estimate: Estimate,
        test_samples: Floats | None = None,
        test_weights: Floats | None = None,
        alpha_scale: float = 1.0,
    ) -> Fold:
        """Return a fold whose blocks are sampled from `estimate` thresholded at `alpha * alpha_scale`."""
        job = self.job
        scaled_alpha = alpha * alpha_scale
        scaling = compute_problem_scaling(estimate.summary, scaled_alpha, job.variables, job.settings)
        problem = build_problem(
            scaling, job.edge_weights, job.variables, job.settings, None, estimate, scaled_alpha
        )
        blocks, block_weights = sample_blocks(problem, job)
        modeled_indices = estimate.summary.modeled_indices
        blocks = [modeled_indices[block] for block in blocks]
        return Fold(estimate, test_samples, test_weights, alpha_scale, blocks, block_weights)

    def build_fold(
        self, alpha: float, training_rows: Indices, test_rows: Indices, samples: Any
    ) -> Fold | None:
        """Return one split's fold, or None if its test rows have no weight or its training rows no model."""
        job = self.job
        is_costly = isinstance(samples, SparseRows) or not is_sample_product(job.settings)
        is_large = is_costly and job.variables.count >= MIN_VARIABLES_FOR_TWO_FOLDS
        test_weights = job.get_sample_weights(test_rows)
        if not test_weights.any():
            return None
        try:
            with open_in_task_executor(self.context, is_large) as executor:
                estimate, test_samples = estimate_split(job, executor, (training_rows, test_rows), samples)
            total_weight = job.get_sample_weights(
                np.arange(len(samples) - count_dropped_rows(job.settings))
            ).sum()
            alpha_scale = np.sqrt(total_weight / job.get_sample_weights(training_rows).sum())
            return self.partition_estimate(alpha, estimate, test_samples, test_weights, float(alpha_scale))
        except InputError:
            return None

    def score_block(self, score_trial: TrialScorer, block_index: int, fold: Fold) -> list[Score]:
        return score_trial(BlockTrial(self.job, InTaskExecutor(self.context, 1), fold, block_index))


class BlockCrossValidation:
    """The folds of one job and their blocks, which stay on the workers while penalties are scored on them."""

    def __init__(self, pipeline: FitPipeline, alpha: float) -> None:
        """Sample the blocks from the graph at `alpha`. If no samples can be held out, there is one fold."""
        job = pipeline.job
        executor = pipeline.executor
        reset_options = dict.fromkeys(("latent", "solver", "n_clusters", "screen"))
        settings = job.settings.with_options(
            reset_options, levels=0, refine="single", tol=max(MIN_TOL, job.settings.tol)
        )
        worker_job = replace(job, values=None, search=None, init=None, first_fit=None, settings=settings)
        self._tasks = BlockTasks(executor.context, worker_job)
        builders: list[Callable[..., Fold | None]]
        if can_hold_out(pipeline):
            splits = choose_splits(pipeline, pipeline.summary.size)
            builders = [partial(self._tasks.build_fold, alpha, *split) for split in splits]
            source = get_fold_input_handle(job, executor)
        else:
            builders = [partial(self._tasks.partition_estimate, alpha)]
            source = pipeline.estimate
        self._folds = PersistedFolds[Fold](executor, builders, source)

    def compute_scores(self, score_trial: TrialScorer, max_fold_count: int = N_FOLDS) -> list[Score]:
        """Run `score_trial` on every block of up to `max_fold_count` folds, and return its total scores."""
        return self._folds.compute_scores(partial(self._tasks.score_block, score_trial), max_fold_count)

    def evaluate(self, alphas: list[float], score_trial: TrialScorer) -> list[PathPoint]:
        """Run `score_trial` on every block. Return a point for each of `alphas` that all blocks scored.

        A point's `detail` is its `Score`.
        """
        scores = self.compute_scores(score_trial)
        return [
            PathPoint(alpha, score.degree, score.gain, score, converged=score.converged)
            for alpha, score in zip(alphas, scores, strict=False)
        ]
