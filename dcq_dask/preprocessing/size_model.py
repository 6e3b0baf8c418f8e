"""A model of counts and compositions whose samples differ by an unknown size, such as a sequencing depth.

The value x of variable j in sample i has the level μ = s_i m_j, and the variance d_i μ + φ_j μ². Here s_i is
the sample's size, m_j the variable's abundance, φ_j its dispersion, and d_i the value of one count. With the
pseudocount c = d_i / φ_j, the model's residual is

    r = log((x + c) / (μ + c)) / sqrt(μ / (μ + c)).

For small counts, r is proportional to the negative binomial Pearson residual. For large counts, or if d_i is
0, it is the log-ratio log(x / μ). Its variance hardly depends on the size, and zeros need no replacement.

The size solves Σ_j w_j log((x + c) / (μ + c)) = 0, where w_j is the inverse of the variance of r. It is thus
a weighted geometric mean. The plain total would pass the noise of a few abundant variables to all others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import make_slices

BLOCK_ENTRIES = 2**16  # Blocks of this many values stay in the cache.
MAX_NEWTON_STEPS = 4
MAX_LAST_STEP = 0.1  # In the log size. The error after such a step is below 0.5%.
MAX_LOG_STEP = 2.0
FIT_ITERATIONS = 4
DISPERSION_RANGE = (0.02, 2.0)  # The pseudocount is therefore between 0.5 and 50 counts.
MAX_LEVERAGE = 0.5  # The largest share of a size that one variable is assumed to determine.
# Residuals are scaled as if each size were larger by this fraction of the median. Otherwise a single count in
# a nearly empty sample would be an outlier.
SIZE_FLOOR_FRACTION = 0.1


class SampleSizes(NamedTuple):
    """The parameters of each sample, as arrays of shape (n,)."""

    sizes: Floats
    units: Floats  # The value of one count, or 0 for a composition without zeros.

    def take(self, rows: slice | Indices) -> "SampleSizes":
        return SampleSizes(self.sizes[rows], self.units[rows])


class SizeModel(NamedTuple):
    """The parameters of each variable, as arrays of shape (p,). NaN marks a variable that is not modeled."""

    abundances: Floats
    dispersions: Floats
    weights: Floats
    median_depth: float = 0.0  # The median size, in counts.

    def _compute_levels(self, samples: SampleSizes) -> tuple[Floats, Floats]:
        """Return μ and the pseudocounts c, with shape (n, p)."""
        return np.outer(samples.sizes, self.abundances), np.outer(samples.units, 1 / self.dispersions)

    def compute_log_ratios(self, values: Floats, samples: SampleSizes) -> tuple[Floats, Floats]:
        """Return log((x + c) / (μ + c)) and its slope μ / (μ + c) by -log μ. Both are 0 where x is NaN."""
        slopes, log_ratios = self._compute_levels(samples)
        denominators = slopes + log_ratios
        slopes /= denominators
        log_ratios += values
        log_ratios /= denominators
        np.log(log_ratios, out=log_ratios)
        is_missing = ~np.isfinite(log_ratios)
        if is_missing.any():
            log_ratios[is_missing] = 0
            slopes[is_missing] = 0
        return log_ratios, slopes

    def refine_sizes(self, values: Floats, samples: SampleSizes) -> SampleSizes:
        """Take one Newton step toward each sample's size."""
        log_ratios, slopes = self.compute_log_ratios(values, samples)
        steps = log_ratios @ self.weights / (slopes @ self.weights).clip(1e-300)
        return samples._replace(sizes=samples.sizes * np.exp(steps.clip(-MAX_LOG_STEP, MAX_LOG_STEP)))

    def estimate_sizes(self, values: Floats, units: Floats) -> SampleSizes:
        """Return the size of each sample, from its observed values."""
        sizes = np.empty(len(values))
        for rows in _make_row_blocks(values):
            block = values[rows]
            is_observed = ~np.isnan(block + self.abundances)
            totals = np.maximum(block.sum(axis=1, where=is_observed), units[rows] / 2)
            expected_totals = is_observed @ np.nan_to_num(self.abundances)
            samples = SampleSizes(totals / np.where(expected_totals > 0, expected_totals, 1), units[rows])
            pending = np.arange(len(block))
            for _ in range(MAX_NEWTON_STEPS):
                previous = samples.take(pending)
                samples.sizes[pending] = self.refine_sizes(block[pending], previous).sizes
                pending = pending[np.abs(np.log(samples.sizes[pending] / previous.sizes)) > MAX_LAST_STEP]
            sizes[rows] = samples.sizes
        return SampleSizes(sizes, units)

    def _compute_scales(self, samples: SampleSizes) -> Floats:
        """Return sqrt(μ / (μ + c)), by which the log-ratios are divided."""
        floors = SIZE_FLOOR_FRACTION * self.median_depth * samples.units
        levels, pseudocounts = self._compute_levels(samples._replace(sizes=samples.sizes + floors))
        return np.sqrt(levels / (levels + pseudocounts))

    def compute_residuals(self, values: Floats, samples: SampleSizes) -> Floats:
        """Return the residuals r, with NaN for missing values, and 0 for a variable of abundance 0."""
        residuals = np.empty(values.shape)
        for rows in _make_row_blocks(values):
            levels, pseudocounts = self._compute_levels(samples.take(rows))
            log_ratios = np.log((values[rows] + pseudocounts) / (levels + pseudocounts))
            residuals[rows] = log_ratios / self._compute_scales(samples.take(rows))
        is_absent = self.abundances == 0
        residuals[:, is_absent] = 0 * values[:, is_absent]
        return residuals

    def compute_values(self, residuals: Floats, samples: SampleSizes) -> Floats:
        """Invert `compute_residuals`. A residual below that of a zero gives 0."""
        levels, pseudocounts = self._compute_levels(samples)
        ratios = np.exp(residuals * self._compute_scales(samples))
        return np.where(levels == 0, 0, np.maximum((levels + pseudocounts) * ratios - pseudocounts, 0))


def _make_row_blocks(values: Floats) -> list[slice]:
    return make_slices(len(values), max(BLOCK_ENTRIES // values.shape[1], 1))


def _iter_blocks(values: Floats, samples: SampleSizes) -> Iterator[tuple[Floats, SampleSizes]]:
    return ((values[rows], samples.take(rows)) for rows in _make_row_blocks(values))


def _estimate_dispersions(values: Floats, samples: SampleSizes) -> tuple[Floats, Floats]:
    """Return each variable's mean per unit of size, and the moment estimate of its dispersion."""
    # Divided by its size, every sample has the same mean. Those with few counts per variable get less weight.
    precisions = samples.sizes / (samples.sizes + samples.units * values.shape[1])
    weighted_sums, weight_sums, squares, poisson_squares = np.zeros((4, values.shape[1]))
    for rows in _make_row_blocks(values):
        is_observed = ~np.isnan(values[rows])
        rates = np.where(is_observed, values[rows], 0) / samples.sizes[rows, None]
        weight_sums += precisions[rows] @ is_observed
        weighted_sums += precisions[rows] @ rates
        squares += precisions[rows] @ rates**2
        poisson_squares += (precisions[rows] * samples.units[rows] / samples.sizes[rows]) @ rates
    means = weighted_sums / weight_sums
    dispersions = (squares - poisson_squares) / weight_sums / means**2 - 1
    return means, np.nan_to_num(dispersions, nan=1).clip(*DISPERSION_RANGE)


def _update_variables(model: SizeModel, values: Floats, samples: SampleSizes) -> tuple[SizeModel, Floats]:
    """Take one Newton step toward log-ratios with mean 0, and estimate the weights again.

    Also return each variable's leverage: its mean share of the information about a size. Its residual loses
    that share of its variance.
    """
    sums, squares, slope_sums, share_sums = np.zeros((4, values.shape[1]))
    for block, block_samples in _iter_blocks(values, samples):
        log_ratios, slopes = model.compute_log_ratios(block, block_samples)
        sums += log_ratios.sum(axis=0)
        squares += np.einsum("ij,ij->j", log_ratios, log_ratios)
        slope_sums += slopes.sum(axis=0)
        share_sums += (1 / (slopes @ model.weights).clip(1e-300)) @ slopes
    leverages = (model.weights * share_sums / (~np.isnan(values)).sum(axis=0).clip(1)).clip(max=MAX_LEVERAGE)
    steps = sums / slope_sums
    variances = (squares / slope_sums - steps**2) / (1 - leverages)
    # A rare variable varies at least as much as Poisson noise, even if these samples do not show it.
    mean_counts = model.median_depth * model.abundances
    min_variances = 0.5 / (mean_counts + 1 / model.dispersions) if model.median_depth else 1e-12
    weights = np.nan_to_num(1 / np.maximum(variances, min_variances))
    is_varying = np.nansum(values, axis=0) > 0
    steps = np.where(is_varying, steps.clip(-MAX_LOG_STEP, MAX_LOG_STEP), 0)
    return model._replace(
        abundances=model.abundances * np.exp(steps), weights=weights * is_varying
    ), leverages


def _compute_median_depth(samples: SampleSizes) -> float:
    """Return the median size in counts, or 0 if no sample has a unit."""
    has_unit = samples.units > 0
    return float(np.median(samples.sizes[has_unit] / samples.units[has_unit])) if has_unit.any() else 0.0


@np.errstate(all="ignore")
def fit_size_model(values: Floats, units: Floats, maximums: Floats) -> tuple[SizeModel, Floats]:
    """Fit the model to non-negative (n, p) `values`. Return it with each variable's leverage.

    `values` may be a subset of the training samples, and `maximums` are those of all of them.
    """
    totals = np.maximum(np.nansum(values, axis=1), units / 2)
    samples = SampleSizes(totals, units)
    abundances, dispersions = _estimate_dispersions(values, samples)
    # A variable without counts in these samples gets half a count, as other samples may have some.
    min_abundance = 0.5 / np.sum(totals / np.where(units, units, totals))
    weights = (abundances > 0) / dispersions
    model = SizeModel(
        np.where(abundances > 0, abundances, min_abundance * np.sign(maximums)), dispersions, weights
    )
    for iteration in range(FIT_ITERATIONS):
        refined = [model.refine_sizes(*block).sizes for block in _iter_blocks(values, samples)]
        samples = SampleSizes(np.concatenate(refined), units)
        model = model._replace(median_depth=_compute_median_depth(samples))
        if iteration == 1:  # The sizes are now free of the noise of any dominant variable.
            model = model._replace(dispersions=_estimate_dispersions(values, samples)[1])
        model, leverages = _update_variables(model, values, samples)
    return model, leverages
