"""Match the bootstrap intervals that a report is given to the edges of its graph."""

import os
from typing import Any

import numpy as np
import pandas as pd

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.io.read import translate_errors
from dcq_dask.io.tabular.cells import read_mixed_table
from dcq_dask.results.bootstrap import Bootstrap
from dcq_dask.viz.report.graph import ReportGraph

VALUE_COLUMNS = ["lower", "upper", "frequency"]
_COLUMNS = ["source", "target", "partial_correlation", *VALUE_COLUMNS]
MATCH_TOLERANCE = 1e-3  # A spreadsheet may have rounded the partial correlations.


def _load_table(intervals: Any) -> Any:
    """Return the numeric columns of a `Bootstrap`, of its table of edges, or of the file of that table."""
    table = intervals.edges if isinstance(intervals, Bootstrap) else intervals
    if isinstance(table, str | os.PathLike):
        file = os.path.expanduser(table)
        with translate_errors(file):
            table = read_mixed_table(file)
    try:
        return table[_COLUMNS].astype(float)
    except (KeyError, TypeError, ValueError, IndexError):
        raise InputError(
            "intervals must be the output of bootstrap_edges or of dcq bootstrap, with the numeric columns "
            f"{format_list(_COLUMNS)}."
        ) from None


def align_intervals(graph: ReportGraph, intervals: Any) -> dict[str, Floats]:
    """Return `VALUE_COLUMNS` for the embedded edges. Raise `InputError` if they belong to another fit."""
    if graph.is_joint:
        raise InputError("intervals cannot be shown for a joint fit.")
    sources, targets, values = graph.get_embedded_edges()
    table = _load_table(intervals).drop_duplicates(["source", "target"]).set_index(["source", "target"])
    table = table.reindex(pd.MultiIndex.from_arrays([sources.astype(float), targets.astype(float)]))
    if not np.allclose(table["partial_correlation"], values[:, 0], rtol=0, atol=MATCH_TOLERANCE):
        raise InputError(
            "intervals lacks some edges of this result, or has other partial correlations for them. Pass the "
            "complete bootstrap of this result."
        )
    return {name: table[name].to_numpy() for name in VALUE_COLUMNS}
