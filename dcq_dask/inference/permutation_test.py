"""A permutation test of whether two groups have the same network.

One precision matrix Θ is fitted to the pooled groups. Θx is then each variable's residual given the others,
and to first order the difference between the groups' residual correlations is that of their partial
correlations. The pooled fit does not depend on the group labels, so a permutation needs no new fit.

The pooled network's edges are one family of tests, and all other pairs a second. Each family gets half of the
false discovery rate, so that the many unlikely pairs do not reduce the power for the few likely ones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.execution.executor import Executor
from dcq_dask.execution.factory import map_in_batches
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.preprocessing.autocorrelation import estimate_typical_inflation

PANEL_ROWS = 256
MAX_STANDARD_ERROR_VARIABLES = 400  # The standard error is estimated from the pairs of at most this many.
MIN_STANDARD_ERROR_PAIRS = 150  # With fewer pairs, the nominal standard error is used.
MIN_SHARD_COUNT = 32  # Progress is reported as each task finishes.
MAX_NON_EDGES_PER_VARIABLE = 20  # At most this times p pairs outside the pooled network can be discoveries.
MAX_INDEPENDENT_INFLATION = 1.1  # Up to this variance inflation, single samples are permuted.
BLOCK_LENGTH_PER_INFLATION = 12  # Above it, a block has this many samples per unit of inflation beyond 1.
MIN_BLOCKS_PER_GROUP = 4
BUFFER_FRACTION = 0.2  # This fraction of each block is dropped, to decorrelate it from the previous block.
MAX_STRATA = 20
MIN_STRATUM_BLOCKS = 10

# Maps a boolean mask of the rows to the standardized samples of that group.
ScoreFunction: TypeAlias = Callable[[Indices], Floats]


def standardize_columns(values: Floats) -> Floats:
    """Return each column with mean 0 and variance 1. A column that is constant up to rounding becomes 0."""
    centered = values - values.mean(axis=0)
    stds = centered.std(axis=0)
    is_varying = stds > 1e-7 * np.abs(values).max(axis=0)
    return np.divide(centered, stds, out=np.zeros_like(centered), where=is_varying)


def choose_block_length(precision: sparse.csr_array, groups: Sequence[Floats]) -> int:
    """Return the number of consecutive samples to permute together, which is 1 for independent residuals.

    `groups` has each group's standardized samples. The autocorrelation is that of at most 256 residuals.
    """
    stride = -(-precision.shape[0] // 256)
    sampled_rows = precision[::stride]
    inflation = max(estimate_typical_inflation((sampled_rows @ scores.T).T) for scores in groups)
    length = 1
    if inflation > MAX_INDEPENDENT_INFLATION:
        length = round(BLOCK_LENGTH_PER_INFLATION * (inflation - 1))
    max_length = min(map(len, groups)) // MIN_BLOCKS_PER_GROUP
    return max(min(length, max_length), 1)


def label_contiguous_blocks(group_sizes: Sequence[int], block_length: int) -> Indices:
    """Return the block ID of each sample of the concatenated groups, or -1 in the buffer between blocks."""
    labels = []
    for group_index, size in enumerate(group_sizes):
        block_count = max(size // block_length, 1)
        block_indices = np.arange(size) * block_count // size
        offsets_in_block = np.arange(size) - np.searchsorted(block_indices, block_indices)
        is_buffer = (offsets_in_block < int(BUFFER_FRACTION * block_length)) & (block_indices > 0)
        labels.append(np.where(is_buffer, -1, len(group_sizes) * block_indices + group_index))
    return np.concatenate(labels)


def draw_permutations(
    is_second: Indices, blocks: Indices, depths: Floats, count: int, rng: np.random.Generator
) -> list[Indices]:
    """Return `count` random versions of `is_second`, the mask of the second group's rows.

    `blocks` and `depths` have one value per row. Blocks that lie in a single group exchange their labels
    within strata of similar mean depth. In a block that has rows of both groups, such as a subject, the two
    labels are swapped with probability 1/2.
    """
    blocks = np.unique(blocks, return_inverse=True)[1]
    block_sizes = np.bincount(blocks)
    second_fractions = np.bincount(blocks, is_second) / block_sizes
    single_group_blocks = np.flatnonzero(second_fractions % 1 == 0)
    mean_depths = (np.bincount(blocks, depths) / block_sizes)[single_group_blocks]
    stratum_size = max(len(single_group_blocks) // MAX_STRATA, MIN_STRATUM_BLOCKS)
    stratum_ids = (rankdata(mean_depths, "min") - 1) // stratum_size
    strata = [single_group_blocks[stratum_ids == stratum_id] for stratum_id in np.unique(stratum_ids)]
    permutations = []
    for _ in range(count):
        is_flipped = rng.random(len(second_fractions)) < 0.5
        for stratum in strata:
            is_flipped[stratum] = rng.permutation(second_fractions[stratum]) != second_fractions[stratum]
        permutations.append(is_second ^ is_flipped[blocks])
    return permutations


class PairScores(NamedTuple):
    """Z-scores of some pairs i < j, for the second group's partial correlation minus the first's."""

    keys: Indices  # i * p + j
    z_scores: Floats

    @staticmethod
    def concatenate(parts: Sequence["PairScores"]) -> "PairScores":
        return PairScores(*map(np.concatenate, zip(*parts, strict=True)))

    def select_top_k(self, count: int) -> "PairScores":
        """Return the `count` pairs with the largest absolute z-scores, in descending order."""
        order = np.argsort(-np.abs(self.z_scores), kind="stable")[:count]
        return PairScores(self.keys[order], self.z_scores[order])


class DifferenceStatistics(NamedTuple):
    """The test statistics of one assignment of the rows to the two groups."""

    edges: PairScores  # All edges of the pooled network.
    non_edges: PairScores  # Only the other pairs with |z| > sqrt(2 log p).
    variable_statistics: Floats  # For each variable, the sum of its pairs' excess z².
    global_statistics: Floats  # Two sums, to detect many small differences, and two maxima, for a few large.
    standard_error: float  # The difference in partial correlation for which z = 1.


def _estimate_standard_error(left: Floats, right: Floats, nominal_error: float) -> float:
    """Estimate the standard deviation of the entries of `left @ right.T` from a sample of the pairs.

    Return `nominal_error` if there are too few. A labeling can make all its pairs vary slightly more than the
    nominal error, and without this estimate that excess would add up over thousands of pairs.
    """
    stride = -(-len(left) // MAX_STANDARD_ERROR_VARIABLES)
    magnitudes = np.abs(np.triu(left[::stride] @ right[::stride].T, 1))
    if np.count_nonzero(magnitudes) < MIN_STANDARD_ERROR_PAIRS:
        return nominal_error
    return float(np.sqrt(np.pi / 2) * magnitudes[magnitudes > 0].mean())  # σ = sqrt(π / 2) E|x| for a normal.


def _scan_pairs(
    left: Floats, right: Floats, upper_triangle: sparse.csr_array, threshold: float
) -> tuple[PairScores, PairScores]:
    """Compute the z-scores `left @ right.T` in panels of rows.

    Return those of the pairs in `upper_triangle`, and those of the other pairs whose |z| exceeds `threshold`.
    """
    size = len(left)
    edge_parts = []
    non_edge_parts = []
    for panel in make_slices(size, PANEL_ROWS):
        check_cancelled()
        offset = panel.start
        tile = left[panel] @ right[offset:].T  # Its entry (r, c) is the pair (offset + r, offset + c).
        panel_edges = upper_triangle[panel]
        rows = get_row_indices(panel_edges).astype(np.int64)
        columns = panel_edges.indices - offset
        edge_parts.append(PairScores(size * (rows + offset) + panel_edges.indices, tile[rows, columns]))
        tile[rows, columns] = 0
        rows, columns = np.divmod(np.flatnonzero(np.abs(tile) > threshold), tile.shape[1])
        is_upper = rows < columns
        rows = rows[is_upper]
        columns = columns[is_upper]
        non_edge_parts.append(PairScores(size * (rows + offset) + columns + offset, tile[rows, columns]))
    return PairScores.concatenate(edge_parts), PairScores.concatenate(non_edge_parts)


def _compute_statistics(
    is_second: Indices,
    compute_scores: ScoreFunction,
    precision: sparse.csr_array,
    upper_triangle: sparse.csr_array,
) -> DifferenceStatistics:
    """Compute one labeling's statistics. `upper_triangle` is the strict upper triangle of `precision`."""
    size = precision.shape[0]
    group_scores = (compute_scores(~is_second), compute_scores(is_second))
    # A variable that is constant in either group has no correlation to compare.
    is_testable = group_scores[0].any(axis=0) & group_scores[1].any(axis=0)
    first, second = (standardize_columns((precision @ scores.T).T) * is_testable for scores in group_scores)
    # `left @ right.T` is the second group's residual correlation matrix minus the first group's.
    left = np.ascontiguousarray(np.concatenate([-first / len(first), second / len(second)]).T, np.float32)
    right = np.ascontiguousarray(np.concatenate([first, second]).T, np.float32)
    standard_error = _estimate_standard_error(left, right, (1 / len(first) + 1 / len(second)) ** 0.5)
    left /= standard_error
    threshold = np.sqrt(2 * np.log(max(size, 3)))
    edges, non_edges = _scan_pairs(left, right, upper_triangle, threshold)

    edge_squares = edges.z_scores.astype(float) ** 2
    non_edge_squares = non_edges.z_scores.astype(float) ** 2
    non_edge_excesses = non_edge_squares - threshold**2
    excesses = np.concatenate([np.maximum(edge_squares - 1, 0), non_edge_excesses])
    rows, columns = np.divmod(np.append(edges.keys, non_edges.keys), size)
    variable_statistics = np.bincount(rows, excesses, size) + np.bincount(columns, excesses, size)
    global_statistics = [
        edge_squares.sum(),
        edge_squares.max(initial=0),
        non_edge_excesses.sum(),
        non_edge_squares.max(initial=0),
    ]
    return DifferenceStatistics(
        edges, non_edges, np.asarray(variable_statistics), np.array(global_statistics), standard_error
    )


def _count_exceedances(values: Floats, thresholds: Floats) -> Indices:
    """Return, for each of `thresholds`, the number of `values` that are at least as large."""
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def _compute_null_statistics(
    permutations: list[Indices],
    compute_scores: ScoreFunction,
    precision: sparse.csr_array,
    thresholds: tuple[Floats, Floats],
) -> tuple[Indices, Floats, Floats]:
    """Compute the statistics of `permutations`. `thresholds` has the observed |z| of edges and of non-edges.

    Return how many permuted pairs of its family reach each threshold, in total. Also return the variable
    statistics and the global statistics, each with one row per permutation.
    """
    edge_thresholds, non_edge_thresholds = thresholds
    exceedance_counts = np.zeros(len(edge_thresholds) + len(non_edge_thresholds), np.int64)
    variable_statistics = []
    global_statistics = []
    upper_triangle = sparse.triu(precision, 1, "csr")
    for is_second in permutations:
        statistics = _compute_statistics(is_second, compute_scores, precision, upper_triangle)
        edge_counts = _count_exceedances(np.abs(statistics.edges.z_scores), edge_thresholds)
        non_edge_counts = _count_exceedances(np.abs(statistics.non_edges.z_scores), non_edge_thresholds)
        exceedance_counts += np.concatenate([edge_counts, non_edge_counts])
        variable_statistics.append(statistics.variable_statistics)
        global_statistics.append(statistics.global_statistics)
    return exceedance_counts, np.array(variable_statistics, np.float32), np.array(global_statistics)


def _compute_q_values(expected_false_counts: Floats) -> Floats:
    """Return Benjamini-Hochberg q-values from the expected false discoveries at each test's own threshold."""
    order = np.argsort(expected_false_counts, kind="stable")
    rates = expected_false_counts[order] / np.arange(1, len(order) + 1)
    monotone_rates = np.minimum.accumulate(rates[::-1])[::-1]
    return np.minimum(monotone_rates, 1)[np.argsort(order)]


class PermutationTestResult(NamedTuple):
    """The global test, and the tests of single pairs and variables."""

    p_value: float
    pairs: PairScores  # The pooled network's edges, and then the non-edges with the largest |z|.
    pair_q_values: Floats
    variable_z_scores: Floats
    variable_q_values: Floats
    standard_error: float  # The difference in partial correlation for which z = 1.


def run_permutation_test(
    executor: Executor,
    compute_scores: ScoreFunction,
    precision: sparse.csr_array,
    is_second: Indices,
    permutations: list[Indices],
) -> PermutationTestResult:
    """Compare the observed labeling `is_second` with `permutations`, of which it counts as one more.

    `precision` is the pooled Θ on the scale of the standardized samples that `compute_scores` returns.
    """
    executor.report_progress("test")
    observed = _compute_statistics(is_second, compute_scores, precision, sparse.triu(precision, 1, "csr"))
    labeling_count = len(permutations) + 1
    edges = observed.edges.select_top_k(precision.nnz)
    non_edges = observed.non_edges.select_top_k(MAX_NON_EDGES_PER_VARIABLE * precision.shape[0])
    thresholds = (np.abs(edges.z_scores), np.abs(non_edges.z_scores))
    shard_count = max(4 * executor.capacity.slot_count, MIN_SHARD_COUNT)
    shards = [permutations[index::shard_count] for index in range(min(shard_count, len(permutations)))]
    shard_outputs = map_in_batches(
        executor,
        "permute-labels",
        _compute_null_statistics,
        shards,
        compute_scores,
        precision,
        thresholds,
        on_progress=partial(executor.report_step, "Batch of permutations", total=len(shards)),
        max_batch_size=1,
    )
    null_counts, null_variable_statistics, null_global_statistics = zip(*shard_outputs, strict=True)

    # In the arrays below, row 0 is the observed labeling.
    # Fisher's combination of the statistics' ranks is itself ranked, which keeps the test exact.
    ranks = rankdata(-np.vstack([observed.global_statistics, *null_global_statistics]), "max", axis=0)
    combined_statistics = -np.log(ranks).sum(axis=1)
    p_value = float((combined_statistics >= combined_statistics[0] - 1e-9).mean())

    observed_counts = np.concatenate([_count_exceedances(values, values) for values in thresholds])
    # The factor 2 splits the false discovery rate between the two families.
    pair_q_values = _compute_q_values(2 * (sum(null_counts) + observed_counts) / labeling_count)

    variable_rows = [observed.variable_statistics.astype(np.float32), *null_variable_statistics]
    z_scores = standardize_columns(np.sqrt(np.vstack(variable_rows), dtype=float))
    variable_q_values = _compute_q_values(_count_exceedances(z_scores.ravel(), z_scores[0]) / labeling_count)

    pairs = PairScores.concatenate([edges, non_edges])
    pairs = pairs._replace(z_scores=pairs.z_scores.astype(float))
    return PermutationTestResult(
        p_value, pairs, pair_q_values, z_scores[0], variable_q_values, observed.standard_error
    )
