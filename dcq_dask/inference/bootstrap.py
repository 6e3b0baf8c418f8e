"""Refits of one model to resamples of its rows, and their summaries: edge intervals and stability.

A pair of variables (i, j) with i < j is identified by the integer key i * p + j.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.threads import make_slices
from dcq_dask.execution.executor import TaskContext
from dcq_dask.execution.local import open_in_task_executor
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.model_selection.adaptive import compute_adaptive_weights
from dcq_dask.pipeline.em import fit_by_em
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.planning.plan import LARGE_BLOCK_SIZE
from dcq_dask.results.result import Result

MAX_DENSE_ENTRIES = 2**22  # Quantiles are computed on dense slices of this many values.


class Network(NamedTuple):
    """The edges of one fit."""

    keys: Indices
    partial_correlations: Floats

    @staticmethod
    def from_result(result: Result) -> "Network":
        precision = result.precision
        rows = get_row_indices(precision).astype(np.int64)
        is_upper = rows < precision.indices
        rows = rows[is_upper]
        columns = precision.indices[is_upper]
        roots = np.sqrt(precision.diagonal())
        values = -precision.data[is_upper] / (roots[rows] * roots[columns])
        return Network(rows * result.variables.count + columns, values)

    def sum_by_variable(self, values: Floats, variable_count: int) -> Floats:
        """Return each variable's sum of `values`, which has an entry for each edge."""
        endpoints = np.concatenate(np.divmod(self.keys, variable_count))
        return np.bincount(endpoints, np.tile(values, 2), variable_count)


class Resample(NamedTuple):
    """The definition of one random subset of the rows."""

    number: int  # Seeds the draw, so that it does not depend on the task that makes it.
    dropped_fraction: float  # 0 for a bootstrap resample, which is drawn with replacement.

    def draw_rows(self, row_count: int, block_length: int, seed: int) -> Indices:
        """Return the row indices, in runs of `block_length` consecutive rows that wrap around at the end."""
        rng = np.random.default_rng([seed, self.number])
        block_count = -(-row_count // block_length)
        if not self.dropped_fraction:
            starts = rng.integers(row_count, size=block_count)
            return (starts[:, None] + np.arange(block_length)).ravel()[:row_count] % row_count
        block_indices = np.roll(np.arange(row_count) // block_length, rng.integers(row_count))
        order = np.argsort(rng.permutation(block_count)[block_indices], kind="stable")
        return np.sort(order[: round((1 - self.dropped_fraction) * row_count)])


@dataclass(frozen=True)
class RefitTask:
    """The task that repeats a fit, at its penalties, on one resample."""

    context: TaskContext
    job: Job  # Without its values.
    second_fraction: float | None  # For an adaptive fit, its second alpha over its first.
    block_length: int

    def _fit(self, pipeline: FitPipeline) -> Result:
        job = pipeline.job
        result = pipeline.fit()
        if job.settings.missing == "em":
            return fit_by_em(pipeline, result)
        if not (self.second_fraction and result.converged):
            return result
        weights = compute_adaptive_weights(
            result.precision, float(job.alpha), pipeline.summary, self.second_fraction, job.edge_weights
        )
        return pipeline.with_job_changes(result.precision, edge_weights=weights).fit()

    def __call__(self, resample: Resample, samples: Floats) -> Network | str:
        """Preprocess and fit the resample's rows of `samples`. Return its network, or why that failed."""
        rows = resample.draw_rows(len(samples), self.block_length, self.job.settings.random_state)
        job = replace(self.job, values=samples).select_rows(rows)
        with open_in_task_executor(self.context, job.variables.count >= LARGE_BLOCK_SIZE) as executor:
            try:
                result = self._fit(FitPipeline.from_job(job, executor, assess=False).without_reporting())
            except InputError as error:
                return str(error)
        return Network.from_result(result) if result.converged else f"Its status is {result.status}."


class EdgeDistribution(NamedTuple):
    """The distribution of the partial correlations over the resamples, with one value per pair."""

    keys: Indices  # Sorted.
    estimates: Floats  # Of the original fit.
    lower: Floats
    upper: Floats
    frequencies: Floats


def summarize_edges(original: Network, networks: list[Network], level: float) -> EdgeDistribution:
    """Return an interval for every pair that is an edge of `original` or of a resample.

    Noise adds edges, which shrink the true ones, and a resample has that bias twice. So the interval spans
    the central `level` quantiles, and also those quantiles less the resamples' median bias, up to 0.
    """
    resampled_keys = np.concatenate([network.keys for network in networks])
    keys = np.union1d(original.keys, resampled_keys)
    values = np.concatenate([network.partial_correlations for network in networks])
    network_indices = np.arange(len(networks)).repeat([len(network.keys) for network in networks])
    matrix = sparse.csr_array(
        (values, (np.searchsorted(keys, resampled_keys), network_indices)), (len(keys), len(networks))
    )
    counts = np.diff(matrix.indptr)
    tail = (1 - level) / 2
    quantiles = np.zeros((3, len(keys)))
    frequent_pairs = np.flatnonzero(
        counts > tail * (len(networks) - 1)
    )  # The others have the interval [0, 0].
    for batch in make_slices(len(frequent_pairs), max(MAX_DENSE_ENTRIES // len(networks), 1)):
        pairs = frequent_pairs[batch]
        quantiles[:, pairs] = np.quantile(matrix[pairs].toarray(), [tail, 0.5, 1 - tail], axis=1)
    estimates = np.zeros(len(keys))
    estimates[np.searchsorted(keys, original.keys)] = original.partial_correlations
    lower, medians, upper = quantiles
    biases = medians - estimates
    lower = np.maximum(lower - biases.clip(min=0), -1.0 * (np.minimum(lower, estimates) < 0))
    upper = np.minimum(upper - biases.clip(max=0), 1.0 * (np.maximum(upper, estimates) > 0))
    return EdgeDistribution(keys, estimates, lower, upper, counts / len(networks))


def _compute_sparse_correlation(first: Floats, second: Floats, product: float, count: int) -> float:
    """Return the correlation of two vectors of length `count`, from their nonzeros and their dot product."""
    variances = [values @ values - values.sum() ** 2 / count for values in (first, second)]
    if min(variances) <= 1e-12 * max(first @ first, second @ second):
        return 0.0
    return float((product - first.sum() * second.sum() / count) / np.sqrt(variances[0] * variances[1]))


def compare_networks(
    original: Network, other: Network, variable_count: int, modeled_count: int
) -> list[float]:
    """Return the correlations of the edges, of the strengths and of the expected influences of two networks.

    A correlation is 0 if either network has the same value everywhere.
    """
    networks = original, other
    _, original_indices, other_indices = np.intersect1d(original.keys, other.keys, True, True)
    first, second = original.partial_correlations, other.partial_correlations
    pair_count = max(modeled_count * (modeled_count - 1) // 2, 1)
    product = float(first[original_indices] @ second[other_indices])
    correlations = [_compute_sparse_correlation(first, second, product, pair_count)]
    for transform in (np.abs, np.positive):
        first, second = (
            network.sum_by_variable(transform(network.partial_correlations), variable_count)
            for network in networks
        )
        correlations.append(_compute_sparse_correlation(first, second, float(first @ second), modeled_count))
    return correlations
