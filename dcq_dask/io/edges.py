"""Read edge lists, whose endpoints are given by variable name, index or coordinates."""

import os
import re
import unicodedata
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, is_instance
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.variables import EdgeWeights, Variables
from dcq_dask.io.alignment import DEGREE_TOLERANCE, get_canonical_name, get_canonical_names
from dcq_dask.io.read import translate_errors
from dcq_dask.io.tabular.numbers import parse_number


def _load_edge_table(edges: Any, argument: str, variables: Variables) -> Any:
    """Return a file, a DataFrame or a list of pairs as a DataFrame of strings.

    The first row of a file is a header unless one of its first two cells names a variable.
    """
    import pandas as pd

    from dcq_dask.io.tabular.cells import read_rows

    if is_instance(edges, "pandas", "DataFrame"):
        return edges.astype(str)
    if not isinstance(edges, str | os.PathLike):
        try:
            return pd.DataFrame([list(map(str, edge)) for edge in edges])
        except TypeError:
            raise InputError(
                f"{argument} must be a file, a DataFrame or a list of pairs, not {edges!r}."
            ) from None
    with translate_errors(os.fspath(edges)):
        rows = read_rows(os.fspath(edges), "The list of edges")
        if not rows:
            raise ValueError("it is empty")
    has_header = not set(_make_keys([_get_variable_names(variables)])) & set(_make_keys([rows[0][:2]]))
    if has_header:
        return pd.DataFrame(rows[1:], columns=[name.lower() for name in rows[0]])
    return pd.DataFrame(rows)


def _get_variable_names(variables: Variables) -> list[str]:
    """Return the name of each variable, or its index if the variables have no names."""
    has_names = "name" in variables.coordinates and not variables.grid
    return list(map(str, variables.coordinates["name"].tolist() if has_names else range(variables.count)))


def _make_keys(columns: list[Any]) -> list[str]:
    """Return a lookup key for each row of `columns`. With several columns, numbers match to 6 digits."""

    def normalize_value(value: Any) -> str:
        number = parse_number(str(value), ".") if len(columns) > 1 else None
        if number is not None:
            return f"{number:.6g}"
        name = unicodedata.normalize("NFC", str(value)).strip()
        return re.sub(r"^'(?=[-=+@\s])", "", name).strip()  # `export` escapes formulas with an apostrophe.

    return [", ".join(map(normalize_value, row)) for row in zip(*columns, strict=True)]


def _wrap_longitude(cell: str, longitudes: Floats) -> str:
    """Return a longitude shifted by a multiple of 360 into the range of the variables' `longitudes`."""
    west = np.nanmin(longitudes) - DEGREE_TOLERANCE
    east = np.nanmax(longitudes) + DEGREE_TOLERANCE
    number = parse_number(cell, ".")
    return cell if number is None or west <= number <= east else str((number - west) % 360 + west)


def _rename_coordinates(table: Any, argument: str, variables: Variables) -> Any:
    """Return `table` with the coordinate names and the longitude range of `variables`."""
    canonical_names = {
        name: canonical
        for name, canonical in get_canonical_names(variables).items()
        if name in variables.coordinates
    }
    names = {canonical: name for name, canonical in canonical_names.items()}
    labels = [str(column).removeprefix("source_") for column in table if str(column).startswith("source_")]
    paired = {
        label: label if label in canonical_names else names.get(get_canonical_name(label)) for label in labels
    }
    if variables.coordinates and labels and not any(paired.values()):
        raise InputError(
            f"{argument} labels its edges by {format_list(labels)}, but the variables have "
            f"{format_list(canonical_names)}."
        )
    table = table.copy(deep=False)
    for label, name in paired.items():
        if not name or f"target_{label}" not in table:
            continue
        for endpoint in ("source", "target"):
            column = table[f"{endpoint}_{label}"]
            if canonical_names[name] == "longitude":
                column = column.map(partial(_wrap_longitude, longitudes=variables.coordinates[name]))
            table[f"{endpoint}_{name}"] = column
    return table


def _find_endpoints(table: Any, argument: str, variables: Variables) -> Indices:
    """Return the variable indices of each edge, with shape (n_edges, 2) and the lower index first.

    Endpoints are read from coordinate columns such as source_lat, or else from the columns source and
    target, or else from the first two columns.
    """
    if table.shape[1] < 2:
        raise InputError(f"Each edge of {argument} needs two endpoints.")
    table = _rename_coordinates(table, argument, variables)
    axes = [name for name in variables.coordinates if f"source_{name}" in table and f"target_{name}" in table]
    coordinates = [variables.coordinates[name] for name in axes]
    variable_keys = _make_keys(coordinates or [_get_variable_names(variables)])
    index_by_key = {key: index for index, key in enumerate(variable_keys)}
    key_counts = Counter(variable_keys)
    endpoint_indices = []
    for column_index, endpoint in enumerate(("source", "target")):
        if axes:
            columns = [table[f"{endpoint}_{name}"] for name in axes]
        elif "source" in table and "target" in table:
            columns = [table[endpoint]]
        else:
            columns = [table.iloc[:, column_index]]
        keys = _make_keys(columns)
        if unresolved := [key for key in keys if key_counts[key] != 1]:
            raise InputError(
                f"{argument} has endpoints that match no variable, or more than one: "
                f"{format_list(map(repr, unresolved))}."
            )
        endpoint_indices.append([index_by_key[key] for key in keys])
    return np.sort(np.array(endpoint_indices, np.int64).T)


def _parse_multipliers(table: Any, argument: str) -> Floats:
    """Return each edge's multiplier of alpha: infinity if forbidden, or else its weight, by default 0.

    The weights are the column named "weight", or else the third column, unless that one has a header and
    no numbers, which makes it an annotation.
    """
    if argument == "forbidden":
        return np.full(len(table), np.inf)
    names = [name for name in table if str(name).lower() == "weight"]
    has_third_column = table.shape[1] == 3 or 2 in table  # A wider table with a header is an exported one.
    if not (names or has_third_column):
        return np.zeros(len(table))
    weights = table[names[0]] if names else table.iloc[:, 2]
    multipliers = np.array([parse_number(str(cell).replace(",", "."), ".") for cell in weights], float)
    if not names and 2 not in table and np.isnan(multipliers).all():
        return np.zeros(len(table))
    is_valid = multipliers >= 0
    if not is_valid.all():
        raise InputError(
            f"The weights in prior must be zero or positive, not {weights[~is_valid].iloc[0]!r}."
        )
    return multipliers


def read_pairs(pairs: Any, variables: Variables) -> Indices:
    """Return the variable indices of each edge in `pairs`, with shape (n_edges, 2)."""
    return _find_endpoints(_load_edge_table(pairs, "pairs", variables), "pairs", variables)


def read_edge_weights(prior: Any, forbidden: Any, variables: Variables) -> EdgeWeights | None:
    """Combine the edge lists `prior` and `forbidden` into multipliers of alpha, or None if they are empty.

    Self-loops and exact duplicates are dropped. An edge with two different weights raises `InputError`.
    """
    edge_lists = {"prior": prior, "forbidden": forbidden}
    tables = {
        name: _load_edge_table(edges, name, variables)
        for name, edges in edge_lists.items()
        if edges is not None
    }
    blocks = [
        np.column_stack([_find_endpoints(table, name, variables), _parse_multipliers(table, name)])
        for name, table in tables.items()
        if len(table)
    ]
    rows = np.unique(np.concatenate(blocks), axis=0) if blocks else np.empty((0, 3))
    rows = rows[rows[:, 0] != rows[:, 1]]
    pairs = rows[:, :2].astype(np.int32)
    duplicates = np.flatnonzero((pairs[1:] == pairs[:-1]).all(axis=1))
    if len(duplicates):
        labels = variables.format_labels(pairs[duplicates[0]])
        raise InputError(f"The edge between {labels} is listed with different weights.")
    return EdgeWeights(pairs, rows[:, 2].copy()) if len(rows) else None
