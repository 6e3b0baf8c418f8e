"""Make the rows of two groups exchangeable if the groups have the same correlations.

Raw rows are not exchangeable if the groups differ in their means, scales, seasonal cycles, trends, confound
effects or missing values. `align_groups` removes those differences once. Each permutation then repeats the
whole preprocessing on its own two groups, through `GroupSamples.compute_scores`.

Standardizing each group would not align them: a few outliers or rare values determine a standard deviation,
so the standardized values would reveal the group of their row.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from dcq_dask.core.arrays import Floats, Indices, as_floats
from dcq_dask.core.options import Settings
from dcq_dask.inference.permutation_test import standardize_columns
from dcq_dask.io.sample_metadata import make_time_metadata
from dcq_dask.pipeline.job import Job
from dcq_dask.preprocessing.confounds import Term
from dcq_dask.preprocessing.logarithms import compute_log1p
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.normalization import Normalization
from dcq_dask.preprocessing.pipeline import fit_pipeline

# A variable is sparse if this fraction of each group's values equals the group's median.
SPARSE_FRACTION = 0.7
MISSINGNESS_LEVEL = 0.2  # Of the test for different missingness. A false positive only costs power.
DEPTH_LEVEL = 0.05  # Of the test for different depths, likewise.


def _center_columns(values: Floats) -> Floats:
    """Subtract the mean of each column's observed values. Constant columns become exactly 0."""
    shifted = values - np.fmin.reduce(values)
    return shifted - np.nansum(shifted, axis=0) / (~np.isnan(values)).sum(axis=0).clip(1)


def _convert_sizes_to_confounds(
    values: Floats, metadata: SampleMetadata | None, settings: Settings
) -> tuple[Floats, SampleMetadata]:
    """Return log(1 + counts), and the metadata with a quadratic in the log size as further confounds.

    Unlike the residuals of a normalization, these keep the zeros of a sparse variable tied, which the
    alignment needs. A composition without zeros has no counts, and gives its log-ratios.
    """
    normalized = Normalization(settings).fit_transform(SampleBatch(values, metadata))[1]
    assert normalized.sizes
    sizes, units = normalized.sizes
    metadata = metadata or make_time_metadata(None, len(values), settings, True)
    if not units.all():
        values = normalized.values
        depths = np.zeros(len(values))
    else:
        values = np.log1p(values / units[:, None])
        depths = np.log1p(sizes / units)
    powers = np.column_stack([depths, depths**2])
    centers = powers.mean(axis=0)
    terms = (Term(f"log size ^ {index + 1}", None, center, 1.0) for index, center in enumerate(centers))
    design = powers - centers if metadata.design is None else np.hstack([metadata.design, powers - centers])
    return values, metadata._replace(terms=(*metadata.terms, *terms), design=design)


@dataclass(frozen=True)
class GroupSamples:
    """Samples, with NaN for missing values, and what is needed to preprocess any subset of their rows."""

    values: Floats
    metadata: SampleMetadata | None
    settings: Settings

    @staticmethod
    def from_job(job: Job) -> "GroupSamples":
        """Apply any normalization or `log1p` now, and leave the missing values in place."""
        values = as_floats(job.values)
        metadata = job.metadata
        settings = job.settings
        if settings.is_normalized:
            values, metadata = _convert_sizes_to_confounds(values, metadata, settings)
        elif settings.log1p:
            values = compute_log1p(values)
        needs_regression = settings.anomalies or settings.detrend or (metadata and metadata.terms)
        return GroupSamples(
            values,
            metadata if needs_regression else None,
            # With missing="error", the preprocessing neither fills nor drops NaN.
            settings.with_options(normalization="none", log1p=False, missing="error"),
        )

    def take(self, rows: Indices) -> "GroupSamples":
        return GroupSamples(self.values[rows], self.metadata and self.metadata.take(rows), self.settings)

    @np.errstate(all="ignore")
    def preprocess(self) -> Floats:
        """Fit the preprocessing to these samples and apply it. Missing values stay NaN."""
        _, batch = fit_pipeline(SampleBatch(self.values, self.metadata), self.settings)
        return batch.restore_means().values

    def compute_scores(self, rows: Indices | None = None) -> Floats:
        """Preprocess and standardize `rows` (default: all) by themselves. Missing values become 0."""
        values = (self if rows is None else self.take(rows)).preprocess()
        if np.isnan(values).any():
            values = np.nan_to_num(_center_columns(values))
        return standardize_columns(values)


def _get_confound_columns(metadata: SampleMetadata) -> dict[Term, Floats]:
    """Return each column of the design in its original units, keyed by a term that both groups share."""
    assert metadata.design is not None
    return {
        Term(term.name, term.level, 0, 1): term.centre + term.scale * metadata.design[:, [index]]
        for index, term in enumerate(metadata.terms)
    }


def _concatenate_metadata(first: SampleMetadata, second: SampleMetadata) -> SampleMetadata:
    """Join the rows of two groups, which may have different seasons and categories of confounds."""
    row_codes = np.append(first.codes[first.seasons], second.codes[second.seasons])
    codes, seasons = np.unique(row_codes, return_inverse=True)
    joined = first._replace(
        seasons=seasons,
        codes=codes,
        elapsed=np.append(first.elapsed, second.elapsed),
        row_index=np.append(first.row_index, second.row_index),
    )
    if not first.terms:
        return joined
    designs = [_get_confound_columns(metadata) for metadata in (first, second)]
    terms = tuple(designs[0] | designs[1])
    design = np.block(
        [
            [columns.get(term, np.zeros((len(metadata.elapsed), 1))) for term in terms]
            for columns, metadata in zip(designs, (first, second), strict=True)
        ]
    )
    return joined._replace(terms=terms, design=standardize_columns(design))


def _subtract_medians(values: Floats) -> Floats:
    """Subtract the lower median of each column's observed values."""
    indices = ((~np.isnan(values)).sum(axis=0, keepdims=True) - 1) // 2
    return values - np.take_along_axis(np.sort(values, axis=0), indices, axis=0)


def _rescale_deviations(deviations: Floats) -> Floats:
    """Divide each column by the mean magnitude of its nonzero values."""
    magnitudes = np.abs(np.nan_to_num(deviations))
    scales = magnitudes.sum(axis=0) / np.count_nonzero(magnitudes, axis=0).clip(1)
    return deviations / np.where(scales > 0, scales, 1)


def _is_any_mean_different(features: Floats, first_size: int, level: float) -> bool:
    """Test whether a column's mean differs between the first `first_size` rows and the rest (Bonferroni)."""
    row_count, column_count = features.shape
    variance = first_size * (row_count - first_size) / row_count
    z_scores = standardize_columns(features)[:first_size].sum(axis=0) / np.sqrt(variance)
    return bool(np.abs(z_scores).max() > -ndtri(level / 2 / column_count))


def _is_missingness_different(first_mask: Indices, second_mask: Indices) -> bool:
    """Test whether two masks of missing values differ, in any variable's rate or in the count per row."""
    is_missing = np.concatenate([first_mask, second_mask])
    counts = is_missing.sum(axis=1, dtype=float)
    features = np.column_stack([is_missing[:, is_missing.any(axis=0)], counts, counts**2])
    return _is_any_mean_different(features, len(first_mask), MISSINGNESS_LEVEL)


def _find_sparse_columns(deviations: Floats) -> Indices:
    """Return the mask of the columns in which at least `SPARSE_FRACTION` of the observed values are 0."""
    return (deviations == 0).sum(axis=0) >= SPARSE_FRACTION * (~np.isnan(deviations)).sum(axis=0)


def _equalize_missingness(first: Floats, second: Floats) -> list[Floats]:
    """If the groups' missingness differs, add to each row the missing values of a row of the other group.

    Filling with means shrinks correlations, so a group with more missing values would seem to have weaker
    edges. Rows are paired in order, which keeps runs of missing values contiguous.
    """
    masks = np.isnan(first), np.isnan(second)
    if not _is_missingness_different(*masks):
        return [first, second]
    return [
        np.where(other_mask[np.arange(len(values)) * len(other_mask) // len(values)], np.nan, values)
        for values, other_mask in zip((first, second), masks[::-1], strict=True)
    ]


def align_groups(first: GroupSamples, second: GroupSamples) -> GroupSamples:
    """Return the rows of `first` and then of `second`, with the same location, scale and missingness.

    A sparse variable keeps its raw deviations from the median, so that its tied values stay tied across the
    groups. Any other variable is replaced by its centered residuals from the group's own preprocessing,
    or by 0 if it is constant in either group.
    """
    groups = first, second
    deviations = [_subtract_medians(group.values) for group in groups]
    is_sparse = _find_sparse_columns(deviations[0]) & _find_sparse_columns(deviations[1])
    aligned = [
        _rescale_deviations(np.where(is_sparse, group_deviations, _center_columns(group.preprocess())))
        for group, group_deviations in zip(groups, deviations, strict=True)
    ]
    # A sparse variable may be constant in a group by chance, as it will be in some permutations too.
    is_included = is_sparse | np.all([np.nan_to_num(rows).any(axis=0) for rows in aligned], axis=0)
    aligned = [np.where(is_included, rows, 0) for rows in aligned]
    values = np.concatenate(_equalize_missingness(*aligned))
    metadata = first.metadata and second.metadata and _concatenate_metadata(first.metadata, second.metadata)
    return GroupSamples(values, metadata, first.settings)


def compute_depths(aligned: Floats, first_size: int) -> Floats:
    """Return each row's number of nonzero sparse values, or zeros if the groups do not differ in it.

    The correlations of a sparser group have heavier tails, which no change of location or scale removes.
    Permuting only rows of similar depth keeps each group as sparse as it was observed to be.
    """
    depths = (np.abs(aligned[:, _find_sparse_columns(aligned)]) > 0).sum(axis=1, dtype=float)
    return depths * _is_any_mean_different(depths[:, None], first_size, DEPTH_LEVEL)
