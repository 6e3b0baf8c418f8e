"""Pivot a long table, which has a row for each sample and variable, to one row for each sample."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from dcq_dask.core import limits
from dcq_dask.core.errors import InputError, choose_name, format_list
from dcq_dask.core.validation import reject_misspelled_labels
from dcq_dask.io.dates import parse_sample_dates
from dcq_dask.io.request import ReadRequest


def pivot_long_table(table: Any, names: list[str], request: ReadRequest) -> Any:
    """Return a DataFrame with a row for each sample and a column for each variable.

    `names` are the columns of `table` that hold the sample, the variable and the value. Samples are sorted by
    date if their labels are dates. Otherwise they are in order of first appearance, as the variables are.
    """
    if not isinstance(table, pd.DataFrame):
        raise InputError("pivot needs a table with named columns.")
    table = table.reset_index(drop=not any(table.index.names)).rename(columns=str)
    sample, variable, value = (choose_name(name, list(table.columns), "columns", "pivot") for name in names)
    for name in (sample, variable):
        reject_misspelled_labels(table[name].tolist(), f"The column {name}")
    rows, labels = pd.factorize(table[sample])
    columns, variables = pd.factorize(table[variable])
    if min(rows.min(initial=0), columns.min(initial=0)) < 0:
        raise InputError(f"Some rows have no {sample} or no {variable}.")
    if table[value].dtype.kind not in "biuf":
        raise InputError(f"The column {value!r} must hold numbers.")
    duplicates = np.flatnonzero(table.duplicated([sample, variable]))
    if len(duplicates):
        pair = f"{labels[rows[duplicates[0]]]} and {variables[columns[duplicates[0]]]}"
        raise InputError(f"More than one row has {pair}. Average them, or keep one.")
    limits.DENSE_VALUES.check_size(len(labels) * len(variables), "Once pivoted, the table")
    values = np.full((len(labels), len(variables)), np.nan)
    values[rows, columns] = table[value].to_numpy(float, na_value=np.nan)
    wide = pd.DataFrame(values, pd.Index(labels, name=sample), np.asarray(variables))
    for name in request.metadata_columns:
        if name in table and name not in names:
            wide[name] = table[name].groupby(rows).first().to_numpy()
    if unused_columns := [name for name in table if name not in (*names, *request.metadata_columns)]:
        request.exclusions.append(f"the columns {format_list(unused_columns)}")
    with suppress(InputError):
        return wide.iloc[np.argsort(parse_sample_dates(wide, "pivot"), kind="stable")]
    return wide
