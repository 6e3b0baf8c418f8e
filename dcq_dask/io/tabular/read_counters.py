"""Exclude the counters of unassigned reads that htseq-count and STAR write among the genes."""

from typing import Any

import numpy as np

from dcq_dask.core.errors import format_list
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.feature_selection import split_column_names
from dcq_dask.io.request import ReadRequest
from dcq_dask.io.tabular.headers import PREVIEW_COLUMNS

_HTSEQ_COUNTERS = ("no_feature", "ambiguous", "too_low_aqual", "not_aligned", "alignment_not_unique")
_STAR_COUNTERS = ("n_unmapped", "n_multimapping", "n_nofeature", "n_ambiguous")
# In lowercase. R's make.names prepends an X to a name that starts with an underscore.
_COUNTERS = {*_STAR_COUNTERS, *(prefix + name for prefix in ("__", "x__") for name in _HTSEQ_COUNTERS)}


def _find_counters(labels: list[str], requested_names: set[str]) -> Any:
    """Return a mask of the `labels` that are read counters and not in `requested_names`.

    An htseq-count name without its prefix, such as "ambiguous", counts only if "no_feature" is also present.
    """
    keys = [label.lower() for label in labels]
    counters = _COUNTERS.union(_HTSEQ_COUNTERS) if "no_feature" in keys else _COUNTERS
    pairs = zip(keys, labels, strict=True)
    return np.array([key in counters and label not in requested_names for key, label in pairs], bool)


def drop_read_counters(body: Any, names: list[str], reading: ReadingSettings, request: ReadRequest) -> Any:
    """Drop the rows and columns of `body` that are counters, unless an option or the model names them."""
    model_names = request.model_variables.coordinates.get("name", ()) if request.model_variables else ()
    requested_names = {
        *split_column_names([*(reading.keep or ()), *(reading.columns or ())], ()),
        *request.metadata_columns,
        *model_names,
    }
    column_names = [names[index] for index in body.columns]
    is_counter_column = _find_counters(column_names, requested_names)
    counter_names = [column_names[index] for index in np.flatnonzero(is_counter_column)]
    is_counter_row = np.zeros(len(body), bool)
    for index, dtype in body.dtypes.iloc[np.r_[: min(PREVIEW_COLUMNS, body.shape[1]), -1]].items():
        if dtype.kind == "O":
            labels = [str(cell).strip() for cell in body[index].tolist()]
            is_counter = _find_counters(labels, requested_names)
            counter_names += [labels[row] for row in np.flatnonzero(is_counter)]
            is_counter_row |= is_counter
    if not counter_names:
        return body
    request.exclusions.append(
        f"{format_list(dict.fromkeys(counter_names), 12)}, which count unassigned reads"
    )
    return body.loc[~is_counter_row, ~is_counter_column]
