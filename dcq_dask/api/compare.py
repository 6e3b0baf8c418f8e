"""`compare`: a permutation test of whether the networks of two groups of samples differ."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Unpack

import numpy as np
import pandas as pd

from dcq_dask.api.execution_context import open_monitored_executor
from dcq_dask.api.group_jobs import MIN_GROUP_SAMPLES, GroupedJobs, make_group_jobs
from dcq_dask.api.result_warnings import warn_about_variables, warn_if_unconverged
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError, ModelWarning, emit_warning, format_list
from dcq_dask.core.events import JobFinished
from dcq_dask.core.option_schema import expand_signature, get_declared_options
from dcq_dask.core.options import ComparisonOptions, Settings, SolverOptions
from dcq_dask.core.validation import check_count, check_positive
from dcq_dask.core.variables import Variables
from dcq_dask.drivers.single import run_single_fit
from dcq_dask.execution.executor import Executor
from dcq_dask.inference.group_alignment import GroupSamples, align_groups, compute_depths
from dcq_dask.inference.permutation_test import (
    PermutationTestResult,
    choose_block_length,
    draw_permutations,
    label_contiguous_blocks,
    run_permutation_test,
)
from dcq_dask.io.containers import count_samples
from dcq_dask.io.row_alignment import align_labels
from dcq_dask.linalg.sparse import scale_symmetric
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.selection_settings import SelectionSettings
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.comparison import Comparison
from dcq_dask.results.graphs.network import make_endpoint_columns
from dcq_dask.results.result import Result


def _read_group(label: Any, job: Job, executor: Executor) -> tuple[GroupSamples, Indices]:
    """Return the samples of one group, and the mask of the rows that its `missing` option retains."""
    FitPipeline.from_job(job, executor, assess=False)  # Rejects any input that `fit` would reject.
    samples = GroupSamples.from_job(job)
    row_mask: Indices = np.ones(len(samples.values), bool)
    if job.settings.missing != "drop":
        return samples, row_mask
    is_missing = np.isnan(samples.values)
    is_empty_column = is_missing.all(axis=0)
    row_mask = np.asarray(~is_missing[:, ~is_empty_column].any(axis=1))
    if row_mask.sum() < MIN_GROUP_SAMPLES:
        raise InputError(
            f"missing='drop' leaves {row_mask.sum()} samples in group {label}, but compare needs at least "
            f"{MIN_GROUP_SAMPLES}. Pass missing='mean', or remove the variables with the most missing values."
        )
    return samples.take(row_mask), row_mask


def _warn_about_constant_variables(
    group_labels: Iterable[Any], group_scores: Sequence[Floats], variables: Variables
) -> None:
    """Warn about the variables that vary in only one of the two groups."""
    for label, scores, other_scores in zip(group_labels, group_scores, group_scores[::-1], strict=True):
        indices = np.flatnonzero(~scores.any(axis=0) & other_scores.any(axis=0))
        if len(indices):
            emit_warning(
                f"These variables are constant or entirely missing in group {label}, so their edges are not "
                f"tested: {variables.format_labels(indices)}.",
                ModelWarning,
            )


def _assign_blocks(
    blocks: Any, grouped: GroupedJobs, row_masks: Sequence[Indices], default_length: int
) -> tuple[Indices, str]:
    """Return the block index of each retained sample, group by group, and a description of the blocks.

    `blocks` is the argument of `compare`. The index -1 marks a sample that is omitted to separate two blocks.
    """
    if blocks is None or isinstance(blocks, Integral):
        length = default_length if blocks is None else check_count("blocks", blocks, 1)
        block_indices = label_contiguous_blocks([mask.sum() for mask in row_masks], length)
        if length <= 1:
            return block_indices, "single samples"
        reason = ", as those are autocorrelated" if blocks is None else ""
        return block_indices, f"blocks of {length} samples{reason}"
    row_indices = np.concatenate(grouped.row_indices)
    if isinstance(blocks, str):
        labels = grouped.columns[blocks]
    else:
        skipped_count = count_samples(grouped.sample_labels) - len(row_indices)
        labels = align_labels(blocks, grouped.sample_labels, "blocks", skipped_count).to_numpy()
    retained_rows = row_indices[np.concatenate(row_masks)]
    block_indices = pd.factorize(labels[retained_rows], use_na_sentinel=False)[0]
    return block_indices, f"{block_indices.max() + 1:,} given blocks"


def _make_tables(outcome: PermutationTestResult, pooled: Result, fdr: float) -> tuple[Any, Any]:
    """Return the DataFrames of the tests by variable and by edge, with the most significant rows first.

    Each q-value is raised to the global p-value, so there is no discovery unless the global test rejects.
    """
    variables = pooled.variables

    def make_table(columns: dict[str, Any], z_scores: Floats, q_values: Floats, magnitudes: Floats) -> Any:
        q_values = np.maximum(q_values, outcome.p_value)
        test_columns = {"z_score": z_scores, "q_value": q_values, "discovery": q_values <= fdr}
        table = pd.DataFrame(columns | test_columns)
        return table.iloc[np.lexsort((-magnitudes, q_values))]

    variable_table = make_table(
        variables.coordinates, outcome.variable_z_scores, outcome.variable_q_values, outcome.variable_z_scores
    )
    is_modeled = pooled.labels[variable_table.index] >= 0

    z_scores = outcome.pairs.z_scores
    endpoints = np.divmod(outcome.pairs.keys, variables.count)
    edge_columns = make_endpoint_columns(variables, *endpoints) | {
        "difference": outcome.standard_error * z_scores
    }
    edge_table = make_table(edge_columns, z_scores, outcome.pair_q_values, np.abs(z_scores))
    return variable_table[is_modeled].rename_axis("position"), edge_table.reset_index(drop=True)


def _make_pooled_job(scores: Floats, group_job: Job, alpha: float | None) -> Job:
    """Return a job that fits one network to both groups' `scores`, with `group_job`'s solver options."""
    solver_options = {name: vars(group_job.settings)[name] for name in get_declared_options(SolverOptions)}
    return Job(
        values=scores,
        is_covariance=False,
        n_samples=len(scores),
        variables=group_job.variables,
        alpha=1.0 if alpha is None else check_positive("alpha", alpha),
        init=None,
        settings=Settings(standardize=True, normalization="none").with_options(solver_options),
        search=SelectionSettings.from_options(alpha, {}, len(scores)),
        sources=group_job.sources,
    )


@expand_signature
def compare(
    data: Any,
    groups: Any = None,
    permutations: int = 200,
    blocks: Any = None,
    *,
    alpha: float | None = None,
    fdr: float = 0.05,
    **options: Unpack[ComparisonOptions],
) -> Comparison:
    """Test whether the partial-correlation networks of two groups differ, and at which variables and edges.

    One network is fitted to both groups. The test compares the groups' correlations between the residuals of
    that network, and permutes the group labels to obtain the null distribution. Differences in the groups'
    means and variances do not count. Sample weights are not supported.

    Parameters
    ----------
    data : array-like, DataFrame, DataArray, path-like, dict or list
        The samples, in any form that `fit` accepts. Without `groups`, a dict or list of two data sets.
    groups : array-like of shape (n,) or str, optional
        The group of each sample, as for `fit_joint`. There must be exactly two groups.
    permutations : int, default 200
        The number of permutations. It must be at least 1 / `fdr` - 1.
    blocks : int, str or array-like of shape (n,), optional
        The units that are permuted: contiguous blocks of this many samples, or the samples that share a label
        (such as the subject), given as an array or a column name. In a block that contains both groups, the
        groups are swapped at random. The default is a block length that suits the samples' autocorrelation.
    alpha : float, optional
        The penalty of the network that is fitted to both groups. By default it is selected as in `fit`.
    fdr : float, default 0.05
        The significance level of the global test, and the false discovery rate among the variables and among
        the edges.

    Returns
    -------
    Comparison
        The global `p_value`, the DataFrames `variables` and `edges`, and the `pooled` network.

    Notes
    -----
    Each group's means, scales, seasonal cycle, trend and confound effects are removed first, and every
    permutation repeats the preprocessing. Counts are replaced by their logarithms, with the sample's size as
    a confound. A variable that is constant in one group is not tested.

    A sparse variable, with at least 70% of each group's values at its median, keeps its tied values. If the
    groups differ in the number of nonzero values per sample, only samples with similar numbers are exchanged.

    `missing="drop"` drops incomplete samples. With `missing="mean"`, groups whose patterns of missing values
    differ also receive each other's pattern, which reduces the power.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> groups = {"chain": dcq.datasets.chain(200, 10), "tree": dcq.datasets.scale_free(200, 10, seed=1)}
    >>> comparison = dcq.compare(groups, permutations=50, alpha=0.2)
    >>> print(comparison.groups, comparison.p_value < 0.05)
    ('chain', 'tree') True
    """
    permutation_count = check_count("permutations", permutations, 1)
    if check_positive("fdr", fdr) >= 1 or (permutation_count + 1) * fdr < 1:
        raise InputError(
            f"fdr must be below 1, and needs {math.ceil(1 / fdr) - 1} permutations or more. Got fdr={fdr} "
            f"and permutations={permutation_count}."
        )
    if options.get("halflife") or options.get("sample_weight") is not None:
        raise InputError(
            "compare permutes the samples, so they cannot have weights. Remove halflife and sample_weight."
        )
    grouped = make_group_jobs(data, groups, options, [blocks] if isinstance(blocks, str) else [])
    if len(grouped.jobs) != 2:
        raise InputError(
            f"compare takes two groups, but got {len(grouped.jobs)}: {format_list(grouped.jobs)}. Pass the "
            "samples of two groups only."
        )
    first_job, second_job = grouped.jobs.values()
    row_count = len(first_job.values) + len(second_job.values)
    combined_job = replace(
        first_job, label="a comparison of two groups", n_samples=row_count, is_multi_group=True
    )
    with open_monitored_executor(combined_job, options.get("client"), options.get("progress")) as executor:
        group_samples, row_masks = zip(
            *(_read_group(label, job, executor) for label, job in grouped.jobs.items()), strict=True
        )
        group_sizes = [len(group.values) for group in group_samples]
        group_scores = [group.compute_scores() for group in group_samples]
        aligned = align_groups(*group_samples)

        pooled_job = _make_pooled_job(aligned.compute_scores(), first_job, alpha)
        pooled = run_single_fit(FitPipeline.from_job(pooled_job, executor))
        precision = scale_symmetric(pooled.precision, pooled.scales)

        default_length = choose_block_length(precision, group_scores)
        block_indices, block_description = _assign_blocks(blocks, grouped, row_masks, default_length)
        is_used = block_indices >= 0
        aligned = aligned.take(is_used)
        block_indices = block_indices[is_used]
        is_second = np.repeat([False, True], group_sizes)[is_used]

        depths = compute_depths(aligned.values, int((~is_second).sum()))
        rng = np.random.default_rng(pooled_job.settings.random_state)
        labelings = draw_permutations(is_second, block_indices, depths, permutation_count, rng)
        outcome = run_permutation_test(executor, aligned.compute_scores, precision, is_second, labelings)
        tables = _make_tables(outcome, pooled, fdr)
        comparison = Comparison(
            (*grouped.jobs,), outcome.p_value, *tables, fdr, permutation_count, block_description, pooled
        )
        rows = comparison.summary()
        executor.publish(JobFinished("Finished", {name: rows[name] for name in ("Test", "Edges")}))
    _warn_about_constant_variables(grouped.jobs, group_scores, first_job.variables)
    warn_about_variables(pooled)
    warn_if_unconverged(pooled)
    # A labeling and its complement define the same partition.
    partition_count = len({(labeling ^ labeling[0]).tobytes() for labeling in labelings})
    if partition_count < min(1 / fdr, permutation_count / 2):
        emit_warning("There are too few blocks for any permutation test to show a difference.", ModelWarning)
    return comparison
