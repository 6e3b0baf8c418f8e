"""`bootstrap_edges`: intervals for the edges of a result, and its stability when samples are dropped."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from dcq_dask.api.execution_context import open_monitored_executor
from dcq_dask.api.job_builder import make_job
from dcq_dask.core.arrays import as_floats
from dcq_dask.core.errors import ConvergenceWarning, InputError, emit_warning
from dcq_dask.core.events import JobFinished
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import BootstrapOptions
from dcq_dask.core.resources import LOCAL_CAPACITY
from dcq_dask.core.validation import check_count
from dcq_dask.execution.executor import Executor
from dcq_dask.execution.factory import map_in_batches
from dcq_dask.inference.bootstrap import Network, RefitTask, Resample, compare_networks, summarize_edges
from dcq_dask.inference.permutation_test import choose_block_length
from dcq_dask.pipeline.covariance_tasks import EstimateTasks
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.bootstrap import MEASURES, Bootstrap
from dcq_dask.results.graphs.network import make_endpoint_columns
from dcq_dask.results.result import Result
from dcq_dask.store.reader import ResultSource, resolve_result

MIN_RESAMPLES = 20
DROPPED_FRACTIONS = (0.05, 0.15, 0.25, 0.35, 0.5, 0.6, 0.75)
RESAMPLES_PER_SUBSET = 10  # Each dropped fraction gets one subset for this many resamples,
MIN_SUBSETS = 10  # but at least this many.
BYTES_PER_EDGE = 80  # For each resample, while the intervals are computed.
MAX_FAILED_FRACTION = 0.25


def _make_refit_job(result: Result, data: Any, options: Mapping[str, Any]) -> tuple[Job, float | None]:
    """Return the job that repeats `result`, and for an adaptive one its second alpha over its first."""
    selection = result.selection
    if result.from_covariance:
        raise InputError("bootstrap_edges needs a result that was fitted to samples, not to covariance=.")
    if selection and selection.rule == "joint":
        raise InputError("bootstrap_edges cannot resample one group of a joint fit. Fit that group alone.")
    second_fraction = (
        selection.second_alpha / selection.alpha if selection and selection.second_alpha else None
    )
    has_fixed_graph = result.edge_weights and result.edge_weights.forbids_unlisted
    if has_fixed_graph and not second_fraction:
        raise InputError(
            "This result was fitted on a fixed graph, so resampling it would overstate how certain its edges "
            "are. Pass the fit that selected the graph, or one with adaptive=True."
        )
    job = make_job(data, result.alpha, {**options, "n_effective": None}, reference_result=result)
    if result.edge_weights and not has_fixed_graph:
        job = replace(job, edge_weights=result.edge_weights.merge_with(job.edge_weights))
    return replace(job, label="a bootstrap", is_multi_group=True), second_fraction


def _choose_block_length(result: Result, job: Job, executor: Executor) -> int:
    """Return a block length that suits the autocorrelation of the residuals."""
    samples = EstimateTasks.from_job(job, executor.context).preprocess_samples(job.metadata, job.values)
    return choose_block_length(result.precision, [np.nan_to_num(result.center_samples(samples))])


def _run_refits(
    executor: Executor, task: RefitTask, resamples: list[Resample], job: Job
) -> list[Network | str]:
    """Return the outcome of each resample, and publish the number that have finished."""
    executor.report_progress("resample")
    report = partial(executor.report_step, "Resample", total=len(resamples))
    return map_in_batches(executor, "fit-resamples", task, resamples, job.values, on_progress=report)


def _keep_converged(outcomes: list[Network | str]) -> list[Network]:
    """Return the networks among `outcomes`. Warn about any failures, and raise if there are too many."""
    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if failures:
        message = (
            f"{len(failures):,} of {len(outcomes):,} resamples could not be fitted. The first: {failures[0]}"
        )
        if len(failures) > MAX_FAILED_FRACTION * len(outcomes):
            raise InputError(message)
        emit_warning(f"{message} The intervals omit them, and so may be too narrow.", ConvergenceWarning)
    return [outcome for outcome in outcomes if isinstance(outcome, Network)]


def _make_edge_table(result: Result, networks: list[Network], level: float) -> pd.DataFrame:
    distribution = summarize_edges(Network.from_result(result), networks, level)
    endpoints = np.divmod(distribution.keys, result.variables.count)
    table = pd.DataFrame(
        make_endpoint_columns(result.variables, *endpoints)
        | {
            "partial_correlation": distribution.estimates,
            "lower": distribution.lower,
            "upper": distribution.upper,
            "frequency": distribution.frequencies,
        }
    )
    order = np.lexsort((-distribution.frequencies, -np.abs(distribution.estimates)))
    return table.iloc[order].reset_index(drop=True)


def _make_stability_table(
    result: Result, subsets: list[Resample], outcomes: list[Network | str]
) -> pd.DataFrame:
    """Return `Bootstrap.stability`. A subset that could not be fitted has correlations of 0."""
    original = Network.from_result(result)
    correlations = [
        compare_networks(original, outcome, result.variables.count, result.n_modelled)
        if isinstance(outcome, Network)
        else [0.0] * len(MEASURES)
        for outcome in outcomes
    ]
    fractions = pd.Index([subset.dropped_fraction for subset in subsets], name="dropped_fraction")
    groups = pd.DataFrame(correlations, fractions, list(MEASURES)).groupby(level=0)
    return groups.mean().join(groups.quantile(0.05), rsuffix="_lower")


@expand_signature
def bootstrap_edges(
    result: ResultSource,
    data: Any,
    n_resamples: int = 1000,
    *,
    level: float = 0.95,
    blocks: int | None = None,
    **options: Unpack[BootstrapOptions],
) -> Bootstrap:
    """Refit a result to resamples of its data, for edge intervals, inclusion frequencies and stability.

    Each resample is preprocessed anew, and fitted with the result's alpha and weighting. An adaptive result
    repeats both of its fits; pass its `prior` and `forbidden` again. Another 0.7 `n_resamples` fits, on
    subsets of the samples, measure the stability.

    The intervals are for the penalized partial correlations, which are shrunk toward 0. To test whether a
    true partial correlation is 0, use `infer`.

    Parameters
    ----------
    result : Result, str or path-like
        A result that was fitted to samples, or the path or URL of its store.
    data : array-like of shape (n, p), DataFrame, DataArray or path-like
        The samples that `result` was fitted to. They are read as they were for that fit.
    n_resamples : int, default 1000
        The number of bootstrap resamples, at least 20.
    level : float, default 0.95
        The coverage of the intervals, which are percentile intervals widened by the resamples' bias.
    blocks : int, optional
        The number of consecutive samples that are drawn together. The default suits the autocorrelation of
        the residuals, and is 1 for independent samples.

    Returns
    -------
    Bootstrap
        The DataFrames `edges` and `stability`.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(400, 4)
    >>> edges = dcq.bootstrap_edges(dcq.fit(samples, alpha=0.45), samples, n_resamples=50).edges
    >>> print(edges["lower"][0] < edges["partial_correlation"][0] < edges["upper"][0])
    True
    """
    result = resolve_result(result)
    resample_count = check_count("n_resamples", n_resamples, MIN_RESAMPLES)
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, not {level}.")
    job, second_fraction = _make_refit_job(result, data, options)
    job = replace(job, values=as_floats(job.values)).apply_log_returns()
    if blocks is not None and check_count("blocks", blocks, 1) > job.row_count / 2:
        raise InputError(f"blocks is {blocks}, but must be at most half of the {job.row_count:,} samples.")
    subset_fractions = np.repeat(DROPPED_FRACTIONS, max(resample_count // RESAMPLES_PER_SUBSET, MIN_SUBSETS))
    resamples = [
        Resample(number, fraction)
        for number, fraction in enumerate([0.0] * resample_count + subset_fractions.tolist())
    ]
    LOCAL_CAPACITY.require_memory(
        BYTES_PER_EDGE * result.n_edges * resample_count, "The bootstrap", "use a smaller n_resamples"
    )
    with open_monitored_executor(job, options.get("client"), options.get("progress")) as executor:
        sample_count = FitPipeline.from_job(job, executor, assess=False).summary.n_samples
        if sample_count != result.n_samples:
            raise InputError(
                f"data has {sample_count:,} samples, but the result was fitted to {result.n_samples:,}."
            )
        block_length = blocks or _choose_block_length(result, job, executor)
        task = RefitTask(executor.context, replace(job, values=None), second_fraction, block_length)
        outcomes = _run_refits(executor, task, resamples, job)
        networks = _keep_converged(outcomes[:resample_count])
        bootstrap = Bootstrap(
            _make_edge_table(result, networks, level),
            _make_stability_table(result, resamples[resample_count:], outcomes[resample_count:]),
            level,
            len(networks),
            block_length,
        )
        executor.publish(JobFinished("Finished", bootstrap.summary()))
    return bootstrap
