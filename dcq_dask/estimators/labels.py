"""Compare and align the row and column labels of the estimators' arguments.

scikit-learn checks column names only if all are strings, and never checks the labels of rows.
"""

from typing import Any

import pandas as pd

from dcq_dask.core.arrays import is_instance
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.variables import Variables
from dcq_dask.io.alignment import NAME_COORDINATE, match_variables
from dcq_dask.io.containers import is_default_index, to_label_array

ROWS = 0
COLUMNS = -1


def get_labels(value: Any, axis: int) -> Any:
    """Return the labels of `value` along `axis` (`ROWS` or `COLUMNS`) as an Index, or None if unlabeled."""
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.axes[axis]
    if is_instance(value, "polars", "DataFrame") and axis == COLUMNS:
        return pd.Index(value.columns)
    if not (is_instance(value, "xarray", "DataArray") and value.dims):
        return None
    dimension = value.dims[axis]
    if dimension in value.indexes:
        return value.indexes[dimension]
    names = sorted((name for name in value.coords if value[name].dims == (dimension,)), key=str)
    return pd.MultiIndex.from_arrays([value[name].values for name in names]) if names else None


def match_labels(labels: Any, expected: Any, name: str, reference: str) -> Any:
    """Return the index in `labels` of each of `expected`, or None if no reordering is needed.

    The matching rules are those of `match_variables`. None is also returned if either argument is None, or if
    their lengths differ, which the caller must check. `name` and `reference` describe `labels` and `expected`
    in the `InputError` for labels that cannot be matched.
    """
    if labels is None or expected is None or len(labels) != len(expected) or labels.equals(expected):
        return None
    source = Variables(len(labels), {NAME_COORDINATE: to_label_array(labels.to_flat_index())})
    coordinates = {}
    if not is_default_index(expected):
        coordinates[NAME_COORDINATE] = to_label_array(expected.to_flat_index())
    target = Variables(len(expected), coordinates)
    try:
        match = match_variables(source, target, name)
    except InputError:
        raise InputError(
            f"The labels of {name} ({format_list(labels, 4)}) do not match those of {reference} "
            f"({format_list(expected, 4)}). Use the same labels, or pass a NumPy array to match by position."
        ) from None
    return None if match.is_identity else match.source_indices


def require_same_labels(labels: Any, expected: Any, name: str, reference: str) -> None:
    """Raise `InputError` if `labels` cannot be matched with `expected`, or only in a different order."""
    if match_labels(labels, expected, name, reference) is not None:
        raise InputError(
            f"The labels of {name} ({format_list(labels, 4)}) must be in the same order as those of "
            f"{reference} ({format_list(expected, 4)}). Reorder them, or pass a NumPy array to match by "
            "position."
        )


def require_same_rows(X: Any, **arguments: Any) -> None:
    """Raise `InputError` if the row labels of one of `arguments`, such as y, disagree with those of `X`."""
    for name, value in arguments.items():
        require_same_labels(get_labels(value, ROWS), get_labels(X, ROWS), name, "the rows of X")


def require_fitted_columns(estimator: Any, X: Any) -> None:
    """Raise `InputError` if the column labels of `X` disagree with those that `estimator` was fitted on."""
    fitted_labels = getattr(estimator, "_column_labels", None)
    require_same_labels(get_labels(X, COLUMNS), fitted_labels, "the columns of X", "the columns seen in fit")


def align_square_matrix(matrix: Any, name: str, expected: Any = None) -> Any:
    """Return `matrix` with its rows and columns ordered by `expected`, or else by its column labels."""
    columns = get_labels(matrix, COLUMNS)
    if columns is None or len(matrix.shape) != 2:
        return matrix
    expected = columns if expected is None else expected
    row_order = match_labels(get_labels(matrix, ROWS), expected, f"the rows of {name}", "the variables")
    column_order = match_labels(columns, expected, f"the columns of {name}", "the variables")
    indexer = matrix.iloc if isinstance(matrix, pd.DataFrame) else matrix
    return indexer[tuple(slice(None) if order is None else order for order in (row_order, column_order))]
