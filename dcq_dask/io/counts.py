"""Recognize counts and compositions, and summarize the columns that a selection of variables omits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, as_floats, is_lazy
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import Settings
from dcq_dask.core.threads import make_slices
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.moments import CHUNK_ENTRIES
from dcq_dask.io.request import ColumnSubset
from dcq_dask.preprocessing.metadata import UnselectedColumns

MIN_PARTS = 3  # The ratios of fewer variables have no correlations.
INSPECTED_ROWS = 200
MIN_COMPOSITION_ROWS = 5
# The totals of a composition vary by rounding alone: by at most these fractions of their mean, and of the
# standard deviation that they would have if the parts were independent.
MAX_TOTAL_VARIATION = 0.02
MAX_TOTAL_TO_PART_VARIATION = 0.1
# Fewer unselected columns than this fraction of the selected ones say little about the sizes, and may well be
# covariates.
MIN_UNSELECTED_FRACTION = 0.5


def _read_rows(subsets: Sequence[ColumnSubset], rows: slice) -> sparse.csr_array:
    """Return these rows of all `subsets` side by side, in float64."""
    parts = []
    for matrix, indices in subsets:
        part = matrix[rows][:, indices]
        parts.append(sparse.csr_array(part if sparse.issparse(part) else as_floats(part), dtype=float))
    return sparse.hstack(parts, format="csr")


def _has_constant_totals(values: Floats) -> bool:
    """Return whether the complete rows of `values` have the same positive total, up to rounding."""
    values = values[:, ~np.isnan(values).all(axis=0)]
    values = values[values.sum(axis=1) > 0]
    if len(values) < MIN_COMPOSITION_ROWS or (values < 0).any():
        return False
    totals = values.sum(axis=1)
    limit = min(
        MAX_TOTAL_VARIATION * totals.mean(), MAX_TOTAL_TO_PART_VARIATION * np.sqrt(values.var(axis=0).sum())
    )
    # Indicators of categories also have a constant total.
    return bool(totals.std() < limit) and len(np.unique(values)) > 2


def _load_rows(rows: Any, client: Any) -> Any:
    """Compute `rows` if they are lazy: where their futures are, or else in this process or on `client`."""
    if not is_lazy(rows):
        return rows
    from distributed import futures_of

    if futures := futures_of(rows):
        return rows.compute(scheduler=futures[0].client)
    try:
        return rows.compute(scheduler="synchronous")
    except Exception:  # Only the workers may be able to read the source.
        if not client:
            raise
        return rows.compute(scheduler=client)


def _detect_normalization(
    values: Any, unselected: Sequence[ColumnSubset], expects_counts: bool, client: Any
) -> tuple[str, bool]:
    """Return the normalization that some rows of `values` call for, and whether they alone are complete."""
    rows = slice(INSPECTED_ROWS) if is_lazy(values) else slice(None, None, -(-len(values) // INSPECTED_ROWS))
    inspected = as_floats(_load_rows(values[rows], client))
    if not np.fmin.reduce(inspected, axis=None) >= 0 or np.isinf(inspected).any():
        return "none", False
    is_complete = _has_constant_totals(inspected)
    if expects_counts and not np.nan_to_num(inspected % 1).any():
        return "depth", is_complete
    if is_complete or (
        unselected and _has_constant_totals(np.hstack([inspected, _read_rows(unselected, rows).toarray()]))
    ):
        return "clr", is_complete
    return "none", False


def count_columns(subsets: Sequence[ColumnSubset]) -> int:
    return sum(len(subset.indices) for subset in subsets)


def resolve_normalization(
    settings: Settings,
    values: Any,
    variables: Variables,
    unselected: Sequence[ColumnSubset],
    is_single_cell: bool,
    client: Any,
) -> tuple[Settings, Sequence[ColumnSubset]]:
    """Return `settings` with "depth", "clr" or "none" as `normalization`, and the unselected columns to use.

    "auto" is "none" for spatial fields, whose totals are signal, and with options that exclude the others.
    """
    conflicts = {
        "lags": settings.lags,
        "log_returns": settings.log_returns,
        "correlation='polychoric'": settings.correlation == "polychoric",
        f"fewer than {MIN_PARTS} variables": variables.count + count_columns(unselected) < MIN_PARTS,
    }
    conflict = next((name for name, is_present in conflicts.items() if is_present), None)
    if settings.is_normalized and conflict:
        raise InputError(f"normalization={settings.normalization!r} cannot be used with {conflict}.")
    is_spatial = variables.geographic or variables.image or variables.fields
    if settings.normalization == "none" or (not settings.is_normalized and (conflict or is_spatial)):
        return settings.with_options(normalization="none"), ()
    expects_counts = settings.log1p or is_single_cell
    detected, is_complete = _detect_normalization(values, unselected, expects_counts, client)
    if not settings.is_normalized:
        settings = settings.with_options(normalization=detected)
    has_enough_unselected = count_columns(unselected) >= MIN_UNSELECTED_FRACTION * variables.count
    return (
        settings,
        unselected if settings.is_normalized and has_enough_unselected and not is_complete else (),
    )


def summarize_unselected(subsets: Sequence[ColumnSubset]) -> UnselectedColumns | None:
    """Return each sample's statistics over the positive values in `subsets`, or None if there are none."""
    column_count = count_columns(subsets)
    if not column_count:
        return None
    row_count = subsets[0].matrix.shape[0]
    log_levels, nonzero_counts = np.zeros((2, row_count))
    minimums = np.full(row_count, np.inf)
    for rows in make_slices(row_count, max(CHUNK_ENTRIES // column_count, 1)):
        chunk = _read_rows(subsets, rows)
        chunk.data[~((chunk.data > 0) & np.isfinite(chunk.data))] = 0
        chunk.eliminate_zeros()
        counts = np.diff(chunk.indptr)
        starts = chunk.indptr[:-1][counts > 0]
        nonempty_rows = rows.start + np.flatnonzero(counts)
        nonzero_counts[rows] = counts
        minimums[nonempty_rows] = np.minimum.reduceat(chunk.data, starts)
        logarithms = np.log1p(chunk.data / minimums[rows].repeat(counts))
        mean_logarithms = np.add.reduceat(logarithms, starts) / column_count
        log_levels[nonempty_rows] = np.log(minimums[nonempty_rows] * np.expm1(mean_logarithms))
    return UnselectedColumns(log_levels, nonzero_counts, minimums, column_count)
