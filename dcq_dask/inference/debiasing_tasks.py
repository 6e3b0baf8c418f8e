"""The stages of `infer` on an executor: the initial fit, the variance factors, and the debiased pairs."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import ConvergenceWarning, ModelWarning, NoSolutionError, emit_warning
from dcq_dask.core.options import Settings
from dcq_dask.covariance.registry import get_estimator
from dcq_dask.execution.executor import Handle
from dcq_dask.inference.debiased import (
    PairEstimates,
    PairRequest,
    compute_debiased_pairs,
)
from dcq_dask.inference.pair_variance import (
    SampleDesign,
    VarianceFactors,
    compute_tail_factors,
    estimate_variance_factors,
)
from dcq_dask.model_selection.adaptive import compute_inverse_magnitude_weights
from dcq_dask.model_selection.grid import compute_noise_floor
from dcq_dask.pipeline.covariance_tasks import (
    EstimateTasks,
    can_load_samples,
    find_duplicate_samples,
    get_input_handle,
)
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.result import Result

SECOND_ALPHA_RATIO = 0.5  # The initial estimate's second alpha divided by its first.
MAX_GAUSSIAN_FACTOR = 1.5  # Gaussian samples often show a tail factor of up to this by chance.
ALPHA_STEP_FACTOR = 1.3  # Both alphas grow by this factor while an indefinite S has no solution.


def _fit_adaptively(pipeline: FitPipeline, alpha: float, samples: Handle) -> Result:
    """Fit twice. The second fit penalizes an edge more if it rests on a few outliers in `samples`.

    Such an edge would add one variable's noise to the residuals of others, and so correlate those.
    """
    executor = pipeline.executor
    first_fit = pipeline.with_job_changes(alpha=alpha).fit()
    weights = compute_inverse_magnitude_weights(first_fit.precision, alpha, first_fit.scales, 1.0)
    if samples is not None:
        sample_weights = pipeline.job.get_sample_weights(np.arange(pipeline.job.row_count))
        inputs = samples, executor.broadcast(sample_weights), executor.broadcast(weights.pairs)
        factors = executor.run_task("tail-factors", compute_tail_factors, *inputs)
        weights = weights._replace(
            multipliers=weights.multipliers * np.maximum(factors / MAX_GAUSSIAN_FACTOR, 1)
        )
    second_alpha = SECOND_ALPHA_RATIO * alpha
    second_fit = pipeline.with_job_changes(
        first_fit.precision, alpha=second_alpha, edge_weights=weights
    ).fit()
    if not (first_fit.converged and second_fit.converged):
        message = (
            "The initial fit of infer did not converge, so the estimates and p-values may be inaccurate."
        )
        emit_warning(message, ConvergenceWarning)
    return second_fit


def fit_initial_estimate(pipeline: FitPipeline, samples: Handle = None) -> Result:
    """Fit the estimate that is debiased: the adaptive lasso, with its first alpha at the noise floor.

    Debiasing corrects shrinkage only to first order, so the initial estimate must contain every strong edge
    and shrink those edges little. `samples` is a handle to the preprocessed samples, if they are available.
    """
    alpha = compute_noise_floor(pipeline.summary) or 1.0
    while True:
        try:
            return _fit_adaptively(pipeline, alpha, samples)
        except NoSolutionError:
            if alpha >= 1:
                raise
            alpha *= ALPHA_STEP_FACTOR


def _make_sample_design(pipeline: FitPipeline, has_samples: bool) -> SampleDesign:
    """Return the design of the job's rows. Duplicate rows are found only if a worker `has_samples`."""
    job = pipeline.job
    original_rows = find_duplicate_samples(job, pipeline.executor) if has_samples else None
    n_effective = job.settings.n_effective
    return SampleDesign(
        weights=job.metadata.weights if job.metadata else None,
        copy_counts=None if original_rows is None else np.bincount(original_rows)[original_rows],
        min_overlap=max(job.settings.min_overlap or 0, 1) if job.settings.missing == "pairwise" else 0,
        effective_size=None if isinstance(n_effective, str) else n_effective,
    )


def _limit_effective_size(pipeline: FitPipeline, design: SampleDesign) -> FitPipeline:
    """Return `pipeline` with an effective sample size of at most (Σw)² / Σmw², for rows with m copies."""
    if design.weights is None and design.copy_counts is None:
        return pipeline
    weights = pipeline.job.get_sample_weights(np.arange(pipeline.job.row_count))
    squares = weights**2 * (1 if design.copy_counts is None else design.copy_counts)
    summary = pipeline.summary
    n_effective = min(summary.n_effective or np.inf, weights.sum() ** 2 / squares.sum())
    return replace(pipeline, summary=replace(summary, n_effective=float(n_effective)))


def _compute_variance_factors(
    settings: Settings, design: SampleDesign, sample_count: int, samples: Floats, precision: sparse.csr_array
) -> VarianceFactors:
    reliabilities = get_estimator(settings).compute_reliabilities(samples)
    return estimate_variance_factors(samples, reliabilities, design, precision, sample_count)


def debias_pairs(pipeline: FitPipeline, request: PairRequest) -> tuple[PairEstimates, PairEstimates]:
    """Fit and debias the initial estimate. Return the requested pairs, and the top pairs by z-score."""
    job = pipeline.job
    executor = pipeline.executor
    has_samples = can_load_samples(job, executor)
    design = _make_sample_design(pipeline, has_samples)
    pipeline = _limit_effective_size(pipeline, design)
    summary = pipeline.summary
    samples: Handle = None
    if has_samples:
        preprocess = partial(EstimateTasks.from_job(job, executor.context).preprocess_samples, job.metadata)
        (samples,) = executor.persist(
            executor.create_task("preprocess", preprocess, get_input_handle(job, executor))
        )
    precision = executor.broadcast(fit_initial_estimate(pipeline, samples).precision)

    variance_factors: Handle = None
    if has_samples:
        assert summary.n_samples
        function = partial(_compute_variance_factors, job.settings, design, summary.n_samples)
        variance_factors = executor.create_task("variance-factors", function, samples, precision)
        summary = replace(summary, n_effective=None)  # The factors per pair replace the global correction.
    elif not job.is_covariance:
        emit_warning(
            "No worker can load all the samples, so the standard errors assume complete Gaussian data. For "
            "other data they are too small. Pass fewer samples, or use larger workers that can read them.",
            ModelWarning,
        )

    executor.report_progress("test")
    assert summary.degrees_of_freedom
    inputs = pipeline.estimate, precision, variance_factors, executor.broadcast(request)
    shard_count = executor.capacity.slot_count
    handles = []
    for shard_index in range(shard_count):
        debias_shard = partial(compute_debiased_pairs, summary.degrees_of_freedom, shard_index, shard_count)
        handles.append(executor.create_task("debias", debias_shard, *inputs, spread=True))
    requested_shards, ranked_shards = zip(*executor.fetch(*handles), strict=True)
    requested = PairEstimates.concatenate(list(requested_shards))
    ranked = PairEstimates.concatenate(list(ranked_shards))
    return requested, ranked.select_top_k(request.top_k)
