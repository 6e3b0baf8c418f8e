"""`export`: write a result in the file formats of other programs."""

import csv
import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io, sparse

from dcq_dask.core.errors import InputError, JobError, format_list
from dcq_dask.results.graphs.network import compute_node_measures, make_factor_columns
from dcq_dask.results.joint import Joint
from dcq_dask.results.result import Result
from dcq_dask.store.atomic_write import reject_unsafe_result_output, write_atomically
from dcq_dask.store.reader import ResultSource, resolve_fit, resolve_result

TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
_SINGLE_RESULT_SUFFIXES = (".mtx", ".npz", ".nii", ".nii.gz")  # These formats cannot hold a joint fit.
_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _escape_formulas(strings: Any) -> Any:
    """Prefix an apostrophe to each string of a Series or Index that a spreadsheet would run as a formula."""
    return strings.str.replace(r"^(\s*[-=+@]|[\t\r])", r"'\1", regex=True)


def write_table(table: Any, path: Path) -> None:
    """Write a DataFrame without its index, as Parquet, TSV or CSV according to the suffix of `path`.

    In TSV and CSV, formulas are escaped. Non-ASCII text gets a byte-order mark, which spreadsheets need in
    order to decode it as UTF-8.
    """
    if path.suffix.lower() == ".parquet":
        table.to_parquet(path, index=False)
        return
    table = table.set_axis(_escape_formulas(table.columns.astype(str)), axis=1)
    texts = [table.columns]
    for column_index in np.flatnonzero([dtype.kind not in "biuf" for dtype in table.dtypes]):
        escaped = _escape_formulas(table.iloc[:, column_index].astype(str))
        table.isetitem(column_index, escaped)
        texts.append(escaped)
    is_ascii = all(all(map(str.isascii, text)) for text in texts)
    # Minimal quoting would let a carriage return end the row.
    has_carriage_return = any(text.str.contains("\r").any() for text in texts)
    table.to_csv(
        path,
        sep="\t" if ".tsv" in path.name.lower() else ",",
        index=False,
        quoting=csv.QUOTE_NONNUMERIC if has_carriage_return else csv.QUOTE_MINIMAL,
        encoding="utf-8" if is_ascii else "utf-8-sig",
    )


def _write_edges(result: Result | Joint, path: Path) -> None:
    write_table(result.edges(), path)


def _write_nodes(result: Result | Joint, path: Path) -> None:
    write_table(result.nodes().reset_index(), path)


def _write_factors(result: Result, path: Path) -> None:
    """Write the loadings of the latent factors, and their patterns unless the format is Matrix Market."""
    import pandas as pd

    if path.suffix.lower() == ".mtx":
        with path.open("wb") as file:
            io.mmwrite(file, result.loadings)
    elif path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez(file, loadings=result.loadings, patterns=result.patterns)
    else:
        write_table(pd.DataFrame(result.variables.coordinates | make_factor_columns(result)), path)


def _escape_control_characters(name: str) -> str:
    """Replace each character that XML cannot represent with its Python escape sequence."""
    return _INVALID_XML_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], name)


def _escape_names_for_xml(result: Result | Joint) -> Result | Joint:
    """Return a copy of `result` whose group labels and variable names are valid in XML."""
    if isinstance(result, Joint):
        results: Any = {
            _escape_control_characters(str(label)): _escape_names_for_xml(group_result)
            for label, group_result in result.items()
        }
        return replace(result, results=results)
    coordinates = dict(result.variables.coordinates)
    for name, values in result.variables.coordinates.items():
        if values.dtype.kind in "OTU":
            coordinates[name] = np.array([_escape_control_characters(value) for value in values.tolist()])
    return replace(result, variables=replace(result.variables, coordinates=coordinates))


def _write_graphml(result: Result | Joint, path: Path) -> None:
    import networkx as nx

    was_gc_enabled = gc.isenabled()
    gc.disable()  # Otherwise the garbage collector takes half the time, scanning the growing XML tree.
    try:
        nx.write_graphml(
            _escape_names_for_xml(result).to_networkx(), path, named_key_ids=True, prettyprint=False
        )
    finally:
        if was_gc_enabled:
            gc.enable()


def _write_npz(result: Result, path: Path) -> None:
    with path.open("wb") as file:
        sparse.save_npz(file, result.precision)


def _write_matrix_market(result: Result, path: Path) -> None:
    with path.open("wb") as file:
        io.mmwrite(file, result.precision, symmetry="symmetric")


@contextmanager
def translate_write_errors() -> Iterator[None]:
    """Raise `OSError` if a write to a NetCDF file fails."""
    try:
        yield
    except JobError:
        raise
    except (RuntimeError, PermissionError) as error:  # netCDF4 raises these for any failed write.
        raise OSError(f"the disk may be full, so free some space or choose another path ({error})") from None


def _write_maps(result: Result | Joint, path: Path) -> None:
    """Write the node measures as NetCDF, with one NetCDF group per field if there are several fields."""
    import xarray as xr

    maps = result.to_xarray()
    with translate_write_errors():
        (xr.DataTree.from_dict(maps) if isinstance(maps, dict) else maps).to_netcdf(path, engine="netcdf4")


def _write_nifti(result: Result, path: Path) -> None:
    """Write the node measure that precedes the suffix, as in "maps.strength.nii", or else the degree."""
    stem = path.name.lower().partition(".nii")[0]
    measure_name = stem.rpartition(".")[2]
    measures = compute_node_measures(result, with_communities=measure_name == "community")
    values = measures.get(measure_name, measures["degree"])
    offset = int(measure_name in ("community", "block"))  # Labels start at 1, as 0 is the background.
    result.to_nifti(values + offset).to_filename(path)


# The first matching suffix is used, so ".nodes.csv" must precede ".csv".
_WRITERS: dict[str, Callable[[Any, Path], object]] = {
    **{f".nodes{suffix}": _write_nodes for suffix in TABLE_SUFFIXES},
    **dict.fromkeys(TABLE_SUFFIXES, _write_edges),
    ".graphml": _write_graphml,
    ".mtx": _write_matrix_market,
    ".npz": _write_npz,
    ".nc": _write_maps,
    **dict.fromkeys((".nii", ".nii.gz"), _write_nifti),
}


def export(result: ResultSource, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a result to a file, in the format that the file's suffix selects.

    Parameters
    ----------
    result : Result, Joint, str or path-like
        A result, or the path or URL of its store.
    file : str or path-like
        The file to write. Its suffix selects the content:

        - `.csv`, `.tsv`, `.csv.gz`, `.tsv.gz` or `.parquet`: one row per edge.
        - `.nodes` followed by one of those suffixes: one row per variable, with its node measures.
        - `.graphml`: the graph, with the node measures.
        - `.mtx` or `.npz`: the sparse precision matrix. Not for a joint fit.
        - `.nc`: the node measures on the input's grid.
        - `.nii` or `.nii.gz`: an image of the degree, or of the measure in a name such as
          `maps.strength.nii.gz`. Not for a joint fit.

        With latent factors, an edge table or a matrix is accompanied by a second file that holds the
        factors, such as `edges.factors.csv`.
    overwrite : bool, default False
        Whether to replace an existing file. The inputs of the fit are never replaced.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> import dcq_dask as dcq
    >>> result = dcq.fit(dcq.datasets.chain(500, 20), alpha=0.6)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     dcq.export(result, f"{directory}/edges.csv")
    ...     edges = pd.read_csv(f"{directory}/edges.csv")
    >>> len(edges)
    19
    """
    file_name = os.fspath(file)
    suffix = next((suffix for suffix in _WRITERS if file_name.lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(f"Cannot export to {file}: its name must end in one of {format_list(_WRITERS, 20)}.")
    fitted = resolve_result(result) if suffix in _SINGLE_RESULT_SUFFIXES else resolve_fit(result)
    first_result = fitted.first_result if isinstance(fitted, Joint) else fitted
    reject_unsafe_result_output(first_result, file)
    with write_atomically(file, overwrite) as path:
        _WRITERS[suffix](fitted, path)
        includes_factors = suffix.startswith((".graphml", ".nc", ".nii", ".nodes"))
        if first_result.rank and not includes_factors:
            factors_file = f"{file_name[: -len(suffix)]}.factors{suffix}"
            reject_unsafe_result_output(first_result, factors_file)
            with write_atomically(factors_file, overwrite) as factors_path:
                _write_factors(first_result, factors_path)
