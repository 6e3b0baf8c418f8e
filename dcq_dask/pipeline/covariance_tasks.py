"""The tasks that turn a job's input into a covariance `Estimate`. Long inputs are streamed in row chunks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, SparseRows, as_floats, is_lazy
from dcq_dask.core.threads import ThreadPool, check_cancelled
from dcq_dask.covariance.closure import correct_closure
from dcq_dask.covariance.duplicates import record_duplicates
from dcq_dask.covariance.empirical import (
    EstimationContext,
    estimate_from_covariance,
    estimate_from_moments,
    estimate_from_samples,
)
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.covariance.moments import CHUNK_ENTRIES, Moments, accumulate_moments, make_row_chunks
from dcq_dask.covariance.registry import get_estimator, is_sample_product
from dcq_dask.execution.executor import Executor, Handle, TaskContext
from dcq_dask.execution.factory import open_executor
from dcq_dask.pipeline.job import Job
from dcq_dask.preprocessing.autocorrelation import estimate_typical_inflation
from dcq_dask.preprocessing.duplicate_rows import find_original_rows
from dcq_dask.preprocessing.logarithms import compute_sample_digests
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.parameter_uncertainty import compute_variance_inflation_terms
from dcq_dask.preprocessing.pipeline import PreprocessingPipeline, fit_pipeline
from dcq_dask.preprocessing.regression import Regression
from dcq_dask.preprocessing.step import IncrementalStep

SMALL_GRAM_SIZE = 2048  # In one process, a covariance of up to this many variables is always precomputed.
RESAMPLING_BYTES_PER_VALUE = 5 * 8  # Resampling needs memory for five float64 copies of the samples.
MAX_DENSIFIED_VALUES = 2**26  # The default folds do not make a larger sparse matrix dense.
MAX_AUTOCORRELATION_VARIABLES = 256  # The autocorrelation is estimated from a subset of at most this size.

MomentsAndDigests = tuple[Moments | None, bytes]  # Accumulated over the chunks that have been read so far.


def _compute_inflation_terms(
    summary: Summary, pipeline: PreprocessingPipeline, metadata: SampleMetadata | None
) -> Floats:
    """Return the terms by which errors in the means, seasons and trend inflate the variances."""
    assert summary.autocorrelations is not None
    regression = pipeline.get_step(Regression)
    if not (regression and regression.training and metadata):
        return compute_variance_inflation_terms(summary.autocorrelations, summary.n_samples or 0)
    settings = regression.settings
    times = metadata.unit * metadata.elapsed
    return compute_variance_inflation_terms(
        summary.autocorrelations,
        regression.training.observed_weights,
        regression.training.season_count,
        max(metadata.year_count, 1) if settings.anomalies else 1,
        regression.confounding.rank if regression.confounding else 0,
        float(times.var()) if settings.detrend else None,
    )


def _record_preprocessing(
    estimate: Estimate, pipeline: PreprocessingPipeline, metadata: SampleMetadata | None
) -> Estimate:
    """Return `estimate` with the state of the fitted `pipeline`, and with any means that it withheld.

    Mean imputation shrinks a variance, so each variable is rescaled to the variance of its observed values.
    The correlations of normalized samples are corrected for closure.
    """
    estimate = estimate.with_summary(
        inflation_terms=_compute_inflation_terms(estimate.summary, pipeline, metadata)
    )
    if not pipeline.steps:
        return estimate
    estimate = correct_closure(estimate.with_summary(preprocessing_state=pipeline.get_state()))
    regression = pipeline.get_step(Regression)
    if not (regression and regression.training and metadata):
        return estimate
    settings = regression.settings
    if regression.confounding:
        estimate = estimate.with_summary(confound_rank=regression.confounding.rank)
    if climatology := regression.climatology:
        time_rank = regression.training.season_count - 1 + bool(climatology.slopes.any())
        estimate = estimate.with_summary(time_rank=time_rank)
    if pipeline.steps[-1] is regression:
        estimate = estimate.with_summary(means=estimate.summary.means + regression.training.residual_means)
    summary = estimate.summary
    if settings.missing in ("mean", "em") and not get_estimator(settings).uses_normal_scores:
        observed_weights = regression.training.observed_weights
        total_weight = metadata.sample_weights.sum()
        factors = np.ones(len(summary.means))
        factors *= np.sqrt(total_weight / np.where(observed_weights > 0, observed_weights, 1))
        factors[summary.excluded] = 1
        scatter = estimate.scatter * factors
        if estimate.is_gram:
            scatter *= factors[:, None]
        scales = summary.scales * factors if settings.standardize else summary.scales
        estimate = replace(estimate, scatter=scatter)
        estimate = estimate.with_summary(scales=scales, variances=summary.variances * factors**2)
    return estimate


@dataclass(frozen=True)
class EstimateTasks:
    """The worker tasks that preprocess samples and estimate their covariance.

    Each task takes the `metadata` of exactly the rows that it processes. Where a task takes `use_gram`, that
    says whether the estimate holds the p x p Gram matrix instead of the samples.
    """

    context: TaskContext
    estimation: EstimationContext
    fingerprint: bool = False  # Whether to compute a digest of the input, by which a store recognizes it.

    @staticmethod
    def from_job(job: Job, context: TaskContext, fingerprint: bool = False) -> "EstimateTasks":
        estimation = EstimationContext(job.settings, job.variables, job.missing_options)
        return EstimateTasks(context, estimation, fingerprint)

    def _create_thread_pool(self) -> ThreadPool:
        return ThreadPool(self.context.local_capacity.threads_per_worker)

    def _compute_digests(self, values: Floats) -> bytes:
        return compute_sample_digests(values, self.estimation.settings) if self.fingerprint else b""

    def _make_batch(self, metadata: SampleMetadata | None, samples: Any) -> SampleBatch:
        return SampleBatch(as_floats(samples), metadata, self.estimation.variables)

    @np.errstate(all="ignore")
    def wrap_covariance(self, n_samples: int | None, matrix: Any) -> Estimate:
        """Validate a covariance `matrix` that the user supplied, and return it as an estimate."""
        settings, variables, _ = self.estimation
        return estimate_from_covariance(matrix, n_samples, variables, settings.standardize, self.fingerprint)

    def _estimate_rows(
        self, batch: SampleBatch, rows: Indices | None, use_gram: bool
    ) -> tuple[Estimate, PreprocessingPipeline]:
        """Fit the preprocessing to `rows` of `batch` (None for all). Return their estimate and that fit."""
        pipeline, training = fit_pipeline(batch, self.estimation.settings, rows)
        weights = training.metadata.weights if training.metadata else None
        digests = self._compute_digests(batch.values)
        with self._create_thread_pool() as pool:
            estimate = estimate_from_samples(
                training.values, weights, digests, use_gram, self.estimation, pool
            )
        metadata = batch.metadata
        if metadata and rows is not None:
            metadata = metadata.take(rows)
        return _record_preprocessing(estimate, pipeline, metadata), pipeline

    @np.errstate(all="ignore")
    def estimate_in_memory(self, metadata: SampleMetadata | None, use_gram: bool, samples: Any) -> Estimate:
        """Preprocess all `samples` at once, and return their estimate."""
        return self._estimate_rows(self._make_batch(metadata, samples), None, use_gram)[0]

    @np.errstate(all="ignore")
    def estimate_fold(
        self, metadata: SampleMetadata | None, training_rows: Indices, test_rows: Indices, samples: Any
    ) -> tuple[Estimate, Floats]:
        """Return the training rows' covariance, and the test rows transformed by their pipeline."""
        if isinstance(samples, SparseRows):
            return self._estimate_sparse_fold(metadata, training_rows, test_rows, samples)
        batch = self._make_batch(metadata, samples)
        use_gram = should_use_gram((len(training_rows), batch.values.shape[1]), is_remote=False)
        estimate, pipeline = self._estimate_rows(batch, training_rows, use_gram)
        if not len(test_rows):
            return estimate, batch.values[:0]
        return estimate, pipeline.transform(batch, test_rows).values

    def _estimate_sparse_fold(
        self, metadata: SampleMetadata | None, training_rows: Indices, test_rows: Indices, samples: SparseRows
    ) -> tuple[Estimate, Floats]:
        """Run `estimate_fold` on one chunk of the training rows at a time."""
        training = SparseRows(samples.matrix[training_rows])
        training_metadata = metadata and metadata.take(training_rows)
        pipeline = PreprocessingPipeline.create(self.estimation.settings, metadata)
        for step in pipeline.steps:
            if isinstance(step, IncrementalStep):
                statistics = self.accumulate_statistics(step, training_metadata, None, training, pipeline)
                pipeline = self.finalize_step(step, training_metadata, statistics, pipeline)
        accumulator = self.accumulate_chunk(training_metadata, None, training, pipeline)
        test_batch = self._make_batch(metadata and metadata.take(test_rows), samples[test_rows])
        estimate = self.finalize_estimate(training_metadata, accumulator, pipeline)
        return estimate, pipeline.transform(test_batch).values

    @np.errstate(all="ignore")
    def preprocess_samples(self, metadata: SampleMetadata | None, samples: Any) -> Floats:
        """Return the preprocessed samples in their original order, with NaN for the missing values."""
        batch = self._make_batch(metadata, samples)
        pipeline = fit_pipeline(batch, self.estimation.settings)[0]
        return pipeline.transform(batch).values

    def estimate_variance_inflation(self, metadata: SampleMetadata | None, samples: Any) -> float:
        """Return the typical factor by which autocorrelation raises the variance of a sample correlation."""
        return estimate_typical_inflation(self.preprocess_samples(metadata, samples))

    def _iter_batches(self, metadata: SampleMetadata | None, chunk: Any) -> Iterator[SampleBatch]:
        for rows in make_row_chunks(chunk):
            check_cancelled()
            yield self._make_batch(metadata and metadata.take(rows), chunk[rows])

    @np.errstate(all="ignore")
    def accumulate_statistics(
        self,
        step: IncrementalStep,
        metadata: SampleMetadata | None,
        statistics: Any,
        chunk: Any,
        pipeline: PreprocessingPipeline,
    ) -> Any:
        """Update the statistics of `step` with one chunk, transformed by the steps before it."""
        earlier_steps = pipeline.truncate(type(step))
        for batch in self._iter_batches(metadata, chunk):
            transformed = earlier_steps.transform_training(batch).restore_means()
            statistics = step.accumulate(statistics, transformed)
        return statistics

    @np.errstate(all="ignore")
    def finalize_step(
        self,
        step: IncrementalStep,
        metadata: SampleMetadata | None,
        statistics: Any,
        pipeline: PreprocessingPipeline,
    ) -> PreprocessingPipeline:
        """Return `pipeline` with `step` fitted to the `statistics` of all chunks."""
        return pipeline.with_step(step.finalize(statistics, metadata))

    @np.errstate(all="ignore")
    def accumulate_chunk(
        self,
        metadata: SampleMetadata | None,
        accumulator: MomentsAndDigests | None,
        chunk: Any,
        pipeline: PreprocessingPipeline,
    ) -> MomentsAndDigests:
        """Add the digests of `chunk`, and its moments after the fitted `pipeline`, to `accumulator`."""
        moments, digests = accumulator or (None, b"")
        with self._create_thread_pool() as pool:
            for batch in self._iter_batches(metadata, chunk):
                digests += self._compute_digests(batch.values)
                training = pipeline.transform_training(batch)
                weights = training.metadata.weights if training.metadata else None
                moments = accumulate_moments(moments, training.values, pool, weights)
        return moments, digests

    @np.errstate(all="ignore")
    def finalize_estimate(
        self, metadata: SampleMetadata | None, accumulator: MomentsAndDigests, pipeline: PreprocessingPipeline
    ) -> Estimate:
        """Return the estimate for the moments of all chunks."""
        moments, digests = accumulator
        regression = pipeline.get_step(Regression)
        if moments and regression and regression.training and pipeline.steps[-1] is regression:
            # Equal extremes mark a variable as constant.
            is_constant = regression.training.find_constant_residuals(moments.minima, moments.maxima)
            moments = replace(moments, maxima=np.where(is_constant, moments.minima, moments.maxima))
        return _record_preprocessing(
            estimate_from_moments(moments, digests, True, self.estimation), pipeline, metadata
        )


def should_use_gram(shape: tuple[int, ...], is_remote: bool) -> bool:
    """Return whether to precompute the p x p covariance, instead of computing each tile from the samples.

    On a cluster the estimate is sent to every worker, so the covariance is used only if it is the smaller.
    """
    sample_count, variable_count = shape
    if is_remote:
        return sample_count > variable_count
    return variable_count <= max(SMALL_GRAM_SIZE, 4 * sample_count)


def _can_stream(job: Job) -> bool:
    """Return whether the preprocessing and S can be computed one chunk of rows at a time."""
    pipeline = PreprocessingPipeline.create(job.settings, job.metadata)
    return pipeline.supports_chunks and is_sample_product(job.settings)


def _estimate_input_bytes(job: Job, use_gram: bool, can_stream: bool) -> int:
    """Return the peak memory that a worker needs to turn the job's input into an estimate."""
    sample_count, variable_count = job.values.shape
    matrix_bytes = 8 * variable_count * variable_count
    if job.is_covariance:
        return matrix_bytes
    if use_gram and can_stream:
        return 3 * matrix_bytes
    matrix_count = int(use_gram)
    if not is_sample_product(job.settings):
        matrix_count = get_estimator(job.settings).count_matrices(job.settings.missing == "pairwise")
    sample_copy_count = 3 if can_stream else 7
    return matrix_count * matrix_bytes + sample_copy_count * 8 * sample_count * variable_count


def get_input_handle(job: Job, executor: Executor) -> Handle:
    """Return a handle to all of `job.values` as one array. A lazy array is read by the worker itself."""
    if is_lazy(job.values):
        return job.values.rechunk(-1).to_delayed()[0, 0]
    return executor.broadcast(job.values)


def has_streamed_folds(job: Job) -> bool:
    """Return whether the input is a large sparse matrix, whose folds are made dense one chunk at a time."""
    sample_count, variable_count = job.values.shape
    is_large = job.is_sparse and job.values.size > MAX_DENSIFIED_VALUES and sample_count > variable_count
    return is_large and is_lazy(job.values) and _can_stream(job)


def get_fold_input_handle(job: Job, executor: Executor) -> Handle:
    """Return a handle to the samples for `estimate_fold`: `SparseRows` for streamed folds, or an array."""
    if not has_streamed_folds(job):
        return get_input_handle(job, executor)
    chunks = job.values.rechunk({1: -1}).to_delayed()[:, 0]
    sparse_chunks = (executor.create_task("compress-rows", sparse.csr_array, chunk) for chunk in chunks)
    return executor.create_task("join-rows", SparseRows, *sparse_chunks)


def _reduce_chunks(
    job: Job, executor: Executor, task_name: str, update: Callable[..., Any], *inputs: Handle
) -> Handle:
    """Run `accumulator = update(metadata, accumulator, chunk, *inputs)` on each row chunk, from None.

    Return a handle to the last accumulator. Only the next chunk is prefetched, which bounds the memory.
    """
    if not is_lazy(job.values):
        function = partial(update, job.metadata)
        return executor.create_task(task_name, function, None, executor.broadcast(job.values), *inputs)
    values = job.values.rechunk({0: "auto", 1: -1}, block_size_limit=4 * CHUNK_ENTRIES)
    chunks = (values.blocks[index].to_delayed()[0, 0] for index in range(values.numblocks[0]))
    accumulator = None
    prefetched = executor.persist(next(chunks))  # A list of one handle, which is empty after the last chunk.
    for start, stop in pairwise(accumulate(values.chunks[0], initial=0)):
        function = partial(update, job.metadata and job.metadata.take(slice(start, stop)))
        accumulator, *prefetched = executor.persist(
            executor.create_task(task_name, function, accumulator, *prefetched, *inputs), *islice(chunks, 1)
        )
        executor.run_task(f"{task_name}-done", bool, accumulator)  # Wait before reading another chunk.
    return accumulator


def _create_estimate_task(job: Job, executor: Executor, fingerprint: bool, use_gram: bool) -> Handle:
    """Return a handle to the job's estimate, after checking that a worker has the memory for it.

    A streamed input is read once for each incremental preprocessing step, and once more for its moments.
    """
    tasks = EstimateTasks.from_job(job, executor.context, fingerprint)
    unfitted_pipeline = PreprocessingPipeline.create(job.settings, job.metadata)
    can_stream = _can_stream(job)
    input_bytes = _estimate_input_bytes(job, use_gram, can_stream)
    executor.capacity.require_memory(input_bytes, "Loading the input", "fit fewer variables")
    if job.is_covariance:
        wrap = partial(tasks.wrap_covariance, job.n_samples)
        return executor.create_task("check-covariance", wrap, get_input_handle(job, executor))
    get_estimator(job.settings).check_shape(*job.values.shape)
    if not (use_gram and can_stream):
        estimate = partial(tasks.estimate_in_memory, job.metadata, use_gram)
        return executor.create_task("prepare-samples", estimate, get_input_handle(job, executor))
    pipeline = executor.broadcast(unfitted_pipeline)
    for step in unfitted_pipeline.steps:
        if isinstance(step, IncrementalStep):
            update = partial(tasks.accumulate_statistics, step)
            statistics = _reduce_chunks(job, executor, "survey-samples", update, pipeline)
            finalize_step = partial(tasks.finalize_step, step, job.metadata)
            (pipeline,) = executor.persist(
                executor.create_task("learn-baseline", finalize_step, statistics, pipeline)
            )
    accumulator = _reduce_chunks(job, executor, "absorb-samples", tasks.accumulate_chunk, pipeline)
    finalize_estimate = partial(tasks.finalize_estimate, job.metadata)
    return executor.create_task("covariance", finalize_estimate, accumulator, pipeline)


@contextmanager
def _open_input_executor(job: Job, executor: Executor) -> Iterator[Executor]:
    """Yield `executor` if its workers can access the job's files, and otherwise one in this process."""
    if executor.can_access_files(job.files):
        yield executor
    else:
        with open_executor(False, clock=executor.context.clock) as local_executor:
            yield local_executor


def _resolve_effective_sample_size(job: Job, executor: Executor, summary: Summary) -> float | None:
    """Return the numeric `n_effective` setting or else the summary's. For "auto", use the autocorrelation."""
    setting = job.settings.n_effective
    if not isinstance(setting, str):
        return setting or summary.n_effective
    assert summary.n_samples
    if not summary.size:
        return None
    stride = -(-summary.size // MAX_AUTOCORRELATION_VARIABLES)
    subset_job = replace(job, values=job.values[:, summary.modeled_indices[::stride]])
    tasks = EstimateTasks.from_job(job, executor.context)
    function = partial(tasks.estimate_variance_inflation, job.metadata)
    inflation = executor.run_task("autocorrelation", function, get_input_handle(subset_job, executor))
    return max((summary.n_effective or summary.n_samples) / inflation, 2.0)


def can_load_samples(job: Job, executor: Executor) -> bool:
    """Return whether the input is samples that a worker can access and has the memory to resample."""
    has_memory = executor.capacity.fits_in_memory(RESAMPLING_BYTES_PER_VALUE * job.values.size)
    return has_memory and not job.is_covariance and executor.can_access_files(job.files)


def find_duplicate_samples(job: Job, executor: Executor) -> Indices | None:
    """Return the index of the first sample that equals each one, or None if there are no copies.

    Equal prices do not give equal returns, so a job with `log_returns` has none.
    """
    if job.settings.log_returns:
        return None
    return executor.run_task("find-duplicate-rows", find_original_rows, get_fold_input_handle(job, executor))


def read_input(job: Job, executor: Executor, fingerprint: bool) -> tuple[Handle, Summary]:
    """Read the job's input, and return a handle to its `Estimate` on the workers and its summary.

    If the workers cannot access the files, this process reads them and broadcasts the estimate, which holds
    the samples or their covariance, whichever is smaller.
    """
    use_gram = should_use_gram(job.values.shape, executor.is_remote)
    with _open_input_executor(job, executor) as reader:
        find_duplicates = partial(
            record_duplicates, variables=job.variables, merge_colocated=job.merge_duplicates
        )
        estimate = _create_estimate_task(job, reader, fingerprint, use_gram)
        (estimate,) = reader.persist(reader.create_task("find-copies", find_duplicates, estimate))
        summary = reader.run_task("describe-input", attrgetter("summary"), estimate)
        summary = replace(summary, n_effective=_resolve_effective_sample_size(job, reader, summary))
        if reader is executor:
            return estimate, summary
        return executor.broadcast(reader.fetch(estimate)[0]), summary
