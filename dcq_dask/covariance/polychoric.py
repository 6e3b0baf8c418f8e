"""The correlations of the latent variables behind ordinal ones: polychoric, polyserial or Pearson's.

A polychoric correlation is the maximum-likelihood estimate, with thresholds from the margins of the pair's
table. A table without a discordant pair would give a correlation of 1, so its empty cells get up to half a
sample. A polyserial correlation uses the closed formula of Olsson, Drasgow and Dorans (1982).
"""

import numpy as np
from scipy.special import ndtri

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import TooLargeError
from dcq_dask.core.threads import ThreadPool, check_cancelled, make_slices
from dcq_dask.covariance import polychoric_kernels
from dcq_dask.covariance.estimator import CovarianceEstimator
from dcq_dask.covariance.ordinal import OrdinalLevels, encode_ordinal_variables
from dcq_dask.covariance.pairwise import compute_pairwise_correlations

MAX_OPERATIONS = 1e12  # The limit on p² (n + 4,000), which takes a few minutes.
PAIRS_PER_BATCH = 4096
MAX_POLYSERIAL_CORRELATION = 0.999
EMPTY_CELL_COUNT = 0.5


def _fill_monotone_tables(tables: Floats, independent_tables: Floats, counts: Floats) -> None:
    """Mix independence into each table of proportions that has no concordant or no discordant pairs.

    The likelihood of such a table is largest at ±1, however rare its categories are. Its empty cells get
    `EMPTY_CELL_COUNT` samples in all, but at most half of those that independence predicts. The margins do
    not change.
    """
    is_filled = tables > 0
    is_above = np.logical_or.accumulate(is_filled, axis=1)[:, :-1]
    is_above_left = np.logical_or.accumulate(is_above, axis=2)[:, :, :-1]
    is_above_right = np.logical_or.accumulate(is_above[:, :, ::-1], axis=2)[:, :, -2::-1]
    has_concordant = (is_filled[:, 1:, 1:] & is_above_left).any(axis=(1, 2))
    has_discordant = (is_filled[:, 1:, :-1] & is_above_right).any(axis=(1, 2))
    indices = np.flatnonzero(~(has_concordant & has_discordant))
    expected_counts = counts[indices] * (independent_tables[indices] * ~is_filled[indices]).sum(axis=(1, 2))
    fractions = EMPTY_CELL_COUNT / np.maximum(expected_counts, 2 * EMPTY_CELL_COUNT)
    tables[indices] += fractions[:, None, None] * (independent_tables[indices] - tables[indices])


def _compute_thresholds(margins: Floats) -> Floats:
    limit = polychoric_kernels.MAX_THRESHOLD
    return ndtri(margins.cumsum(axis=1)[:, :-1].round(12)).clip(-limit, limit)


def _compute_polychoric(codes: Indices, level_count: int, rows: Indices, columns: Indices) -> Floats:
    """Return the two-step estimate (Olsson 1979) for each pair, with thresholds from its table's margins."""
    counts = np.zeros((len(rows), level_count + 1, level_count + 1), np.int32)
    polychoric_kernels.count_pairs(codes, rows, columns, counts)
    counts = counts[:, :-1, :-1]  # The last code marks missing values.
    totals = counts.sum(axis=(1, 2))
    tables = counts / totals.clip(1)[:, None, None]
    row_margins = tables.sum(axis=2)
    column_margins = tables.sum(axis=1)
    independent_tables = row_margins[:, :, None] * column_margins[:, None, :]
    _fill_monotone_tables(tables, independent_tables, totals)
    return polychoric_kernels.maximize_likelihoods(
        tables, independent_tables, _compute_thresholds(row_margins), _compute_thresholds(column_margins)
    )


def _compute_mixed_correlations(
    samples: Floats, levels: OrdinalLevels, categories: Floats, pool: ThreadPool
) -> Floats:
    """Return Pearson's correlations, with polyserial ones between ordinal and continuous variables.

    A polyserial correlation is that with the category index, times the index's standard deviation, over the
    sum of the normal densities at the thresholds (Olsson, Drasgow and Dorans 1982).
    """
    is_ordinal = levels.is_ordinal
    values = samples.copy()
    values[:, is_ordinal] = categories
    matrix = compute_pairwise_correlations(values, pool)
    factors = np.nanstd(categories, axis=0) / np.nansum(levels.compute_densities()[:, is_ordinal], axis=0)
    polyserial = matrix[np.ix_(~is_ordinal, is_ordinal)] * factors
    polyserial = polyserial.clip(-MAX_POLYSERIAL_CORRELATION, MAX_POLYSERIAL_CORRELATION)
    matrix[np.ix_(~is_ordinal, is_ordinal)] = polyserial
    matrix[np.ix_(is_ordinal, ~is_ordinal)] = polyserial.T
    return matrix


class Polychoric(CovarianceEstimator):
    """Polychoric correlations of ordinal variables, Pearson's of continuous ones, and polyserial between."""

    name = "polychoric"
    uses_ordinal_scores = True

    def check_shape(self, sample_count: int, variable_count: int) -> None:
        if variable_count**2 * (sample_count + 4000) > MAX_OPERATIONS:
            raise TooLargeError(
                "Polychoric correlations need a table and a search for each pair, which is too much for "
                f"{sample_count:,} samples of {variable_count:,} variables. Use correlation='normal-scores'."
            )

    def count_matrices(self, has_missing_values: bool) -> int:
        return 2

    def compute_correlations(self, samples: Floats, pool: ThreadPool) -> Floats:
        levels, codes = encode_ordinal_variables(samples)
        ordinal_indices = np.flatnonzero(levels.is_ordinal)
        level_count = int((~np.isnan(levels.values)).any(axis=1).sum())
        codes = np.minimum(codes, level_count)
        if levels.is_ordinal.all():
            matrix = np.eye(len(codes))
        else:
            categories = np.where(codes == level_count, np.nan, codes).T
            matrix = _compute_mixed_correlations(samples, levels, categories, pool)
        rows, columns = np.tril_indices(len(codes), -1)

        def fill_batch(batch: slice) -> None:
            check_cancelled()
            pairs = ordinal_indices[rows[batch]], ordinal_indices[columns[batch]]
            matrix[pairs] = _compute_polychoric(codes, level_count, rows[batch], columns[batch])
            matrix[pairs[::-1]] = matrix[pairs]

        pool.map(fill_batch, make_slices(len(rows), PAIRS_PER_BATCH))
        return matrix

    def compute_reliabilities(self, samples: Floats) -> Floats:
        return encode_ordinal_variables(samples)[0].compute_reliabilities()

    def compute_standard_errors(
        self, correlations: Floats, sample_counts: Floats | float, reliabilities: Floats | float = 1.0
    ) -> Floats:
        """`reliabilities` is each pair's geometric mean, which is 1 for continuous variables.

        The result is exact at a correlation of 0. Its exponent is fitted to two balanced binary variables.
        """
        exponents = 1 - 0.83 * (1 - reliabilities)
        return (1 - correlations**2) ** exponents / (reliabilities * np.sqrt(sample_counts))
