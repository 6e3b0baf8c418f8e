"""missing="em": maximize the penalized likelihood of the observed values by expectation-maximization.

Each iteration replaces S by its expectation under the previous model (the E step), and solves that problem to
a certified gap (the M step). The iterations approach a fixed point, which need not be the global optimum.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import OutOfTimeError
from dcq_dask.core.events import Status
from dcq_dask.covariance.closure import correct_closure
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.linalg.matrix_kernels import add_block
from dcq_dask.pipeline.covariance_tasks import EstimateTasks
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.gaussian import Conditional, Gaussian, group_by_missing_pattern
from dcq_dask.results.model import Model
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection

CONVERGENCE_FACTOR = 100  # EM converges when the objective falls by at most this times a solve's target gap.
# Many iterations can turn a variable with few observed values into a latent factor: a huge variance makes its
# edges cheap. That raises the penalized likelihood but ruins the variable's estimates, so EM stops when a
# variance has grown by this factor.
MAX_VARIANCE_INFLATION = 4.0


class SufficientStatistics(NamedTuple):
    """Expected sums over a shard's samples, centered on the model's means, given their observed values."""

    log_likelihood: float  # Of the observed values.
    sample_sum: Floats  # Σ E[x], of shape (p,).
    outer_product_sum: Floats  # Σ E[xxᵀ], of shape (p, p).


def _compute_statistics(
    excluded: Indices, rows: Floats, model: tuple[sparse.csr_array, Floats, Floats]
) -> SufficientStatistics:
    """Run the E step on `rows`, which have NaN for missing values.

    `model` holds the precision matrix, the loadings, and the model's means relative to the origin of `rows`.
    """
    precision, loadings, mean_shift = model
    centered = rows - mean_shift
    centered[:, excluded] = 0
    imputed = centered.copy()
    outer_product_sum = np.zeros((len(mean_shift), len(mean_shift)))

    def accumulate_conditional(conditional: Conditional) -> None:
        missing_indices = conditional.unknown_indices
        imputed[np.ix_(conditional.row_indices, missing_indices)] = conditional.means.T
        covariance = conditional.error_distribution.compute_covariance_columns(
            np.arange(len(missing_indices))
        )
        add_block(covariance, missing_indices, float(len(conditional.row_indices)), outer_product_sum)

    gaussian = Gaussian.from_precision(precision, loadings)
    assert gaussian
    log_densities = gaussian.compute_log_density(centered, accumulate_conditional)
    log_densities = (
        log_densities + len(excluded) * np.log(2 * np.pi) / 2
    )  # Undo the excluded variables' terms.
    outer_product_sum += imputed.T @ imputed
    return SufficientStatistics(float(log_densities.sum()), imputed.sum(axis=0), outer_product_sum)


def _combine_statistics(summary: Summary, means: Floats, *shards: SufficientStatistics) -> Estimate:
    """Return the expected covariance, from the statistics of all `shards` around the model's `means`.

    The scales remain those of the observed values, so that the penalty is the same in every iteration.
    """
    sample_count = summary.n_samples
    assert sample_count
    mean_shift = sum(shard.sample_sum for shard in shards) / sample_count
    scatter = sum(
        (shard.outer_product_sum for shard in shards), start=-sample_count * np.outer(mean_shift, mean_shift)
    )
    scatter = (scatter + scatter.T) / 2
    summary = replace(summary, means=means + mean_shift, variances=scatter.diagonal() / sample_count)
    return Estimate(scatter, True, sample_count, summary)


class ExpectationStep:
    """The E step, over shards of the samples that stay on the workers.

    Samples with the same pattern of missing values are in the same shard.
    """

    def __init__(self, pipeline: FitPipeline) -> None:
        self._pipeline = pipeline
        job = pipeline.job
        executor = pipeline.executor
        capacity = executor.capacity
        slot_count = capacity.slot_count
        required_bytes = 8 * (slot_count + 4) * job.variables.count**2
        capacity.require_memory(required_bytes, "missing='em'", "use missing='pairwise' or 'mean'")
        rows = EstimateTasks.from_job(job, executor.context).preprocess_samples(job.metadata, job.values)
        rows = rows - pipeline.summary.means
        self.observed_fraction = float(1 - np.isnan(rows[:, pipeline.summary.modeled_indices]).mean())
        row_groups = group_by_missing_pattern(np.isnan(rows))
        shards = (row_groups[index::slot_count] for index in range(min(slot_count, len(row_groups))))
        self._shards = [executor.broadcast(rows[np.concatenate(shard)]) for shard in shards]

    def set_alpha(self, selection: Selection) -> None:
        """Make the pipelines of later expectations use the alpha of `selection`."""
        self._pipeline = self._pipeline.with_job_changes(alpha=selection.alpha, selection=selection)

    def compute_expectation(self, model: Model) -> tuple[FitPipeline, float]:
        """Return a pipeline for the expected covariance under `model`, and the log-likelihood per sample."""
        pipeline = self._pipeline
        executor = pipeline.executor
        summary = pipeline.summary
        model_handle = executor.broadcast(
            (model.padded_precision, model.loadings, model.means - summary.means)
        )
        compute_statistics = partial(_compute_statistics, summary.excluded)
        statistics = [
            executor.create_task("expect-gaps", compute_statistics, shard, model_handle, spread=True)
            for shard in self._shards
        ]
        combine_statistics = partial(_combine_statistics, summary, model.means)
        estimate, *log_likelihoods = executor.persist(
            executor.create_task("expected-covariance", combine_statistics, *statistics),
            *(
                executor.create_task("likelihood", attrgetter("log_likelihood"), shard)
                for shard in statistics
            ),
        )
        closure_term = 0.0
        if (
            pipeline.job.settings.is_normalized
        ):  # The objective must include the correction, or it could rise.
            compute_trace = methodcaller("compute_trace", model.precision, model.loadings)
            closure_term = -executor.run_task("trace", compute_trace, estimate)
            (estimate,) = executor.persist(executor.create_task("correct-closure", correct_closure, estimate))
            closure_term += executor.run_task("trace", compute_trace, estimate)
        expected_summary, mode, *log_likelihoods = executor.fetch(
            executor.create_task("describe-input", attrgetter("summary"), estimate),
            executor.create_task("leading-mode", Estimate.compute_leading_mode, estimate),
            *log_likelihoods,
        )
        leading_mode = mode if pipeline.leading_mode else None
        next_pipeline = FitPipeline(pipeline.job, executor, estimate, expected_summary, leading_mode)
        return next_pipeline, sum(log_likelihoods) / (summary.n_samples or 1) - closure_term / 2


def _compute_penalty(pipeline: FitPipeline, result: Result, objective: float) -> float:
    """Return the penalty term of `result`, of any type, from its `objective` in the problem of `pipeline`."""
    compute_trace = methodcaller("compute_trace", result.precision, result.loadings)
    trace = pipeline.executor.run_task("trace", compute_trace, pipeline.estimate)
    return float(objective - trace + result.log_det + 2 * np.log(result.scales).sum())


def _scale_alpha(selection: Selection, observed_fraction: float) -> Selection:
    """Convert the alpha that was selected for the mean-imputed samples to the one for EM.

    Only the observed values add noise to the expected S, so its noise floor is lower by their fraction.
    """
    if observed_fraction == 1:
        return selection
    reason = f"{observed_fraction:.2g} (the fraction of observed values) times {selection.reason}"
    return selection._replace(alpha=observed_fraction * selection.alpha, reason=reason)


def fit_by_em(pipeline: FitPipeline, initial_result: Result) -> Result:
    """Run EM from `initial_result`, a fit to the mean-imputed samples, and return the best iterate.

    Each iteration that lowers the penalized negative log-likelihood is recorded as a "refine" event, whose
    `gap` is the decrease.
    """
    size = pipeline.summary.size
    search = pipeline.job.search
    selection = initial_result.selection
    settings = initial_result.settings.with_options(levels=pipeline.job.settings.levels)
    pipeline = pipeline.with_job_changes(
        alpha=initial_result.alpha, selection=selection, search=None, settings=settings
    )
    expectation_step = ExpectationStep(pipeline)
    if search and selection and not search.alphas and settings.is_weighted and not selection.at_limit:
        selection = _scale_alpha(selection, expectation_step.observed_fraction)
        expectation_step.set_alpha(selection)
    target_decrease = CONVERGENCE_FACTOR * settings.tol * size
    current_pipeline = pipeline
    result = best_result = initial_result
    best_objective = np.inf
    best_penalty = 0.0
    status: Status = "time_limit"
    with suppress(OutOfTimeError):
        for iteration in range(1, settings.max_iter + 2):
            if not result.converged:
                status = result.status
                break
            pipeline.executor.report_step("EM iteration", iteration, settings.max_iter + 1, is_bound=True)
            penalty = _compute_penalty(current_pipeline, result, result.objective)
            if settings.is_weighted and iteration > 1:
                # The weights follow the expected S, so the last iterate is compared under the new weights.
                new_penalty = _compute_penalty(
                    current_pipeline, best_result, current_pipeline.evaluate_objective(best_result)
                )
                best_objective += new_penalty - best_penalty
            current_pipeline, log_likelihood = expectation_step.compute_expectation(result)
            objective = penalty - 2 * log_likelihood
            decrease = best_objective - objective
            summary = current_pipeline.summary
            is_inflated = summary.variances > MAX_VARIANCE_INFLATION * pipeline.summary.variances
            if is_inflated[summary.modeled_indices].any():
                status = "stalled"
                break
            if decrease >= 0:  # Near convergence, the solves' duality gaps can make it negative.
                best_result = result
                best_objective = objective
                best_penalty = penalty
                pipeline.record_event(
                    "refine",
                    block="0",
                    size=size,
                    iteration=iteration,
                    gap=decrease,
                    target=target_decrease,
                    edges=best_result.n_edges,
                    objective=objective,
                )
            if decrease <= target_decrease or iteration > settings.max_iter:
                status = "converged" if decrease <= target_decrease else "max_iter"
                break
            result = current_pipeline.with_job_changes(result.precision).fit()
    if store := pipeline.store:
        store.begin(pipeline.job.compute_problem_key())
        store.write_blocks(best_result.block_precision, best_result.labels)
    return replace(best_result, status=status, settings=settings)
