"""Detect a dominant sample or an undeclared missing-value code, which would distort the correlations."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, as_floats
from dcq_dask.core.errors import InputError

_CODE_PATTERN = re.compile(r"-9|-?(9+[789]|77+|88+)(\.9+)?")
_UNAMBIGUOUS_CODE_PATTERN = re.compile(r"-9{2,}(\.9+)?|9{4,}")  # One occurrence is enough evidence.
# Common fill values of NetCDF, GrADS, GRIB and GIS files, as `_format_code` writes them.
_FILL_VALUE_PATTERN = re.compile(
    r"-3276[78]|-999000000|-?(1|9\.9+)e\+(20|3\d)|9\.9692\d*e\+36|-?3\.40282\d*e\+38"
)
_BLOCK_VALUES = 2**20  # Bounds the temporary arrays of `_find_isolated`.
_FOLDED_WIDTH = 1024
MIN_ISOLATION_ROWS = 30  # With fewer rows, an ordinary value is often isolated in its column.
MAX_CHECKED_VARIABLES = 64  # Wider data is subsampled to this many columns.
MIN_CHECKED_COUNT = 5  # With fewer samples or variables, no sample counts as dominant.
DOMINANT_VARIANCE_FRACTION = 0.9  # A market crash, or a deeply sequenced library, contributes far less.


def _find_isolated_in_block(values: Floats, extremes: Floats) -> Floats:
    """Return each column's extreme if its distance from the other values exceeds their range, or else NaN."""
    # Several kinds of missing value may have adjacent codes, such as 97, 98 and 99.
    is_adjacent = (np.abs(values - extremes) <= 2) & (values == np.rint(values)) & (np.abs(extremes) >= 9)
    remaining = np.where(is_adjacent | (values == extremes), np.nan, values)
    low, high = np.fmin.reduce(remaining), np.fmax.reduce(remaining)
    with np.errstate(invalid="ignore"):
        return np.where(np.maximum(extremes - high, low - extremes) > high - low, extremes, np.nan)


def _find_isolated(values: Floats, extremes: Floats, columns: Indices) -> Floats:
    """Apply `_find_isolated_in_block` to `columns` of `values`, one block of columns at a time."""
    width = max(_BLOCK_VALUES // len(values), 1)
    blocks = (columns[start : start + width] for start in range(0, len(columns), width))
    with np.errstate(invalid="ignore"):
        return np.concatenate(
            [
                _find_isolated_in_block(as_floats(values[:, block]), as_floats(extremes[block]))
                for block in blocks
            ]
        )


def _format_code(value: Any) -> str:
    """Format a NumPy scalar by its shortest representation, so that a float32 -999.9 is "-999.9"."""
    number = float(str(value))
    return f"{number:.10g}" if abs(number) < 1e20 else repr(number)


def _find_codes(extremes: Floats) -> dict[str, Any]:
    """Return the values among `extremes` that look like missing-value codes, by their text."""
    magnitudes = np.abs(extremes, dtype=float)
    with np.errstate(invalid="ignore", over="ignore"):
        is_round = np.abs(magnitudes * 100 - np.rint(magnitudes * 100)) <= 1e-5 * magnitudes
    # Every code below 1e20 begins with 7, 8 or 9, except for -32767 and -32768.
    is_candidate = is_round & (magnitudes >= 9)
    magnitudes = magnitudes[is_candidate]
    if not magnitudes.size:
        return {}
    has_code_digit = (np.log10(magnitudes) % 1 > math.log10(7.6)) | (magnitudes >= 1e20)
    candidates = extremes[is_candidate][has_code_digit | (np.abs(magnitudes - 32767.5) < 1)]
    texts = {_format_code(value): value for value in np.unique(candidates)}
    return {
        text: value
        for text, value in texts.items()
        if _CODE_PATTERN.fullmatch(text) or _FILL_VALUE_PATTERN.fullmatch(text)
    }


def _find_code(values: Floats, extremes: Floats) -> tuple[int, str] | None:
    """Return the column and text of a missing-value code among the columns' `extremes`, if there is one."""
    codes = _find_codes(extremes)
    if not codes:
        return None
    suspects = np.flatnonzero(np.isin(extremes, list(codes.values())))
    suspects = suspects[~np.isnan(_find_isolated(values, extremes, suspects))]
    if not len(suspects):
        return None
    isolated = _find_isolated(values, extremes, np.arange(len(extremes)))
    are_suspects_majority = 2 * len(suspects) >= np.count_nonzero(~np.isnan(isolated))
    min_other_outlier = np.fmin.reduce(np.delete(isolated, suspects), initial=0)
    for text, code in codes.items():
        code_columns = suspects[extremes[suspects] == code]
        if not len(code_columns):
            continue
        is_unambiguous = _UNAMBIGUOUS_CODE_PATTERN.fullmatch(text)
        count = np.count_nonzero(values[:, code_columns] == code)
        is_repeated = count > 1 and 5 * count > np.count_nonzero(values == code)
        threshold = abs(float(code)) / 5
        is_only_outlier = np.count_nonzero((values > threshold) | (values < -threshold)) == 1
        is_plausible = len(values) < MIN_ISOLATION_ROWS and min_other_outlier < code / 2
        is_certain = _FILL_VALUE_PATTERN.fullmatch(text) or (is_unambiguous and code < 0 and not is_plausible)
        if is_only_outlier or is_certain or (are_suspects_majority and (is_unambiguous or is_repeated)):
            return int(code_columns[0]), text
    return None


def _find_code_in_row(row: Floats) -> tuple[int, str] | None:
    """Find a missing-value code in a single sample by comparing its variables. Only codes <= -999 count."""
    minimum = np.fmin.reduce(row, keepdims=True)
    match = _find_code(row[:, None], minimum) if minimum[0] <= -999 else None
    return match and (int(np.argmax(row == minimum)), match[1])


def _reduce_columns(function: np.ufunc, values: Floats) -> Floats:
    """Return `function.reduce(values)`. NumPy is slow on short rows, so several are reduced as one."""
    row_count, column_count = values.shape
    fold = _FOLDED_WIDTH // column_count
    if values.flags.c_contiguous and 1 < fold < row_count // 4:
        stop = row_count - row_count % fold
        partial = function.reduce(values[:stop].reshape(-1, fold * column_count))
        values = np.vstack([partial.reshape(fold, column_count), values[stop:]])
    return function.reduce(values)


def require_no_codes(values: Floats, describe_column: Callable[[int], str]) -> None:
    """Raise `InputError` if a column of `values` appears to contain a missing-value code such as -9999.

    Heavy-tailed data has outliers too, but it rarely repeats one, and its digits are not disproportionately
    nines. `describe_column` names a column in the message, given its index.
    """
    if not values.size:
        return
    if len(values) == 1:
        match = _find_code_in_row(values[0])
    else:
        match = _find_code(values, _reduce_columns(np.fmin, values))
        match = match or _find_code(values, _reduce_columns(np.fmax, values))
    if match:
        column, code = match
        raise InputError(
            f"{describe_column(column)} has {code}, far from its other values. If that marks missing values, "
            f"pass --na-value={code} (in Python, na_values=); if it is data, pass --na-value=NA."
        )


def require_no_codes_in_table(values: Floats, names: list[Any]) -> None:
    """Apply `require_no_codes` to a table whose columns have these `names`."""
    require_no_codes(values, lambda column: f"The column {names[column]!r}")


@np.errstate(all="ignore")
def find_dominant_sample(samples: Any) -> int | None:
    """Return the index of a sample that holds nearly all the variance of most variables, or None.

    Its deviations from the means of those variables must all have the same sign.
    """
    if min(samples.shape) < MIN_CHECKED_COUNT:
        return None
    column_step = math.ceil(samples.shape[1] / MAX_CHECKED_VARIABLES)
    values = as_floats(samples[:, ::column_step])
    is_observed = np.isfinite(values)
    counts = np.count_nonzero(is_observed, axis=0)
    centered = np.where(is_observed, values - values.sum(axis=0, where=is_observed) / counts, 0)
    # One sample contributes at most (n - 1) / n of the sum of squared deviations.
    max_squares = np.einsum("ij,ij->j", centered, centered) * (counts - 1) / counts
    is_varying = (max_squares > 0) & (counts >= MIN_CHECKED_COUNT)
    varying_count = np.count_nonzero(is_varying)
    if varying_count < MIN_CHECKED_COUNT:
        return None
    for deviations in (centered, -centered):
        is_dominated = is_varying & (deviations.max(axis=0) ** 2 > DOMINANT_VARIANCE_FRACTION * max_squares)
        dominant_rows = deviations.argmax(axis=0)[is_dominated]
        row_counts = np.bincount(dominant_rows)
        if len(dominant_rows) and 2 * row_counts.max() > varying_count:
            return int(row_counts.argmax())
    return None
