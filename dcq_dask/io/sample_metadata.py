"""Build the `SampleMetadata` of an input: its dates, row labels, confounds and weights."""

from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.options import Settings
from dcq_dask.io.containers import get_row_index, is_default_index
from dcq_dask.io.counts import summarize_unselected
from dcq_dask.io.samples import LoadedSamples
from dcq_dask.preprocessing.confounds import build_design_matrix, make_confound_terms
from dcq_dask.preprocessing.metadata import IndexKind, SampleMetadata
from dcq_dask.preprocessing.pipeline import count_dropped_rows

MIN_RESIDUAL_DEGREES_OF_FREEDOM = 3
SECONDS_PER_YEAR = 365.25 * 86_400


def _get_numeric_index(data: Any, row_count: int) -> tuple[Floats, IndexKind]:
    """Return the numeric row labels, or the row numbers if there are none, and the kind of index."""
    index = get_row_index(data)
    if index is None or index.dtype.kind not in "iuf" or index.hasnans:
        return np.arange(row_count, dtype=float), "none"
    return index.to_numpy(float), "default" if is_default_index(index) else "explicit"


def make_time_metadata(data: Any, row_count: int, settings: Settings, is_fit_input: bool) -> SampleMetadata:
    """Return the seasons and times of `row_count` input rows. Without dates, time is the row number.

    A return has the date of its second price.
    """
    codes = np.zeros(row_count, int)
    times = np.arange(row_count, dtype=float)
    start = np.nan
    year_count = 0.0
    row_index: Floats = times
    index_kind: IndexKind = "none"
    if settings.anomalies or settings.detrend or settings.halflife:
        from dcq_dask.io import dates

        row_index, index_kind = _get_numeric_index(data, row_count)
        with nullcontext() if settings.anomalies else suppress(InputError):
            index = dates.parse_sample_dates(data, "anomalies")
            seconds, first_second = dates.compute_elapsed_seconds(index)
            year_count = float(np.ptp(seconds)) / SECONDS_PER_YEAR
            if settings.detrend or settings.halflife:
                times, start = seconds, first_second
            if settings.anomalies:
                codes = 32 * np.asarray(index.month) + np.asarray(index.day) * (
                    settings.anomalies != "monthly"
                )
        if {len(codes), len(times), len(row_index)} != {row_count}:
            raise InputError(
                "The samples lie along several dimensions, so their dates are ambiguous. Stack those, as "
                'with .stack(sample=("member", "time")).'
            )
    season_codes, seasons = np.unique(codes, return_inverse=True)
    middle = float(times.mean())
    unit = float(times.std() or 1)
    metadata = SampleMetadata(
        seasons,
        season_codes,
        (times - middle) / unit,
        start + middle,
        unit,
        row_index,
        index_kind,
        is_fit_input,
        year_count,
    )
    return metadata.take(slice(count_dropped_rows(settings), None))


def _add_confounds(metadata: SampleMetadata, table: Any) -> SampleMetadata:
    """Return `metadata` with the design matrix of the confounds in `table`. Reject too high a rank."""
    terms = make_confound_terms(table)
    design = build_design_matrix(table, terms)
    max_rank = len(table) - MIN_RESIDUAL_DEGREES_OF_FREEDOM
    if len(terms) > max_rank:
        rank = np.linalg.matrix_rank(design)
        if rank > max_rank:
            raise InputError(
                f"confounds has rank {rank:,}, but at most n_samples - 3 = {max_rank:,} is allowed. Select a "
                "subset of its columns: pass confounds=table[[...]] in Python, or a file with only those. "
                f"Its columns are {format_list(table.columns, 5)}."
            )
    return metadata._replace(terms=terms, design=design)


def _add_weights(metadata: SampleMetadata, weights: Floats, halflife: float | None) -> SampleMetadata:
    """Return `metadata` with `weights`, decayed by `halflife` and scaled to sum to the effective sample size.

    `halflife` is in samples. The effective sample size is sum(w)^2 / sum(w^2).
    """
    if halflife:
        ages = len(weights) - np.searchsorted(np.sort(metadata.elapsed), metadata.elapsed, "right")
        weights = weights * 0.5 ** (ages / halflife)
    weights = weights / (weights.max() or 1)
    if weights.sum() ** 2 < 2 * (weights @ weights) or not weights.any():
        raise InputError(
            "The weights have an effective sample size below 2. Use more even ones, or a longer halflife."
        )
    return metadata._replace(weights=weights * (weights.sum() / (weights @ weights)))


def make_training_metadata(
    loaded: LoadedSamples, row_count: int, settings: Settings
) -> SampleMetadata | None:
    """Return the dates, confounds and weights of a fit's input, or None if the fit needs none of them."""
    if (
        not (settings.has_baseline or loaded.unselected)
        and loaded.confounds is None
        and loaded.weights is None
    ):
        return None
    metadata = make_time_metadata(loaded.data, row_count, settings, is_fit_input=True)
    metadata = metadata._replace(unselected=summarize_unselected(loaded.unselected))
    if loaded.confounds is not None:
        metadata = _add_confounds(metadata, loaded.confounds)
    if loaded.weights is None and not settings.halflife:
        return metadata
    weights = metadata.sample_weights if loaded.weights is None else loaded.weights
    return _add_weights(metadata, weights, settings.halflife)
