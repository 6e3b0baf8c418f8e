"""Load the user's files or in-memory data as an array, a table or a field, and apply the reading options."""

import glob
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, Unpack

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import is_instance
from dcq_dask.core.errors import DataWarning, InputError, emit_warning
from dcq_dask.core.location import Location
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import ReadingOptions, ReadingSettings
from dcq_dask.io.annotated_matrix import AnnotatedMatrix
from dcq_dask.io.containers import (
    count_samples,
    extract_columns,
    find_time_dimension,
    get_sample_labels,
    require_array_like,
)
from dcq_dask.io.feature_selection import select_named_columns
from dcq_dask.io.format_detection import GRIB, FileFormat, detect_format, find_market_file
from dcq_dask.io.formats import grib, images, matrices, single_cell, surfaces
from dcq_dask.io.missing_codes import check_codes, mask_codes
from dcq_dask.io.outlier_checks import find_dominant_sample
from dcq_dask.io.request import ReadRequest

_DATE_OPTIONS = ("period", "months")
FIELD_OPTIONS = ("variable", "select", "region", "time_dimension", "keep", "na_values", *_DATE_OPTIONS)
_MATRIX_OPTIONS = ("transpose", "columns", "keep", "na_values", "variable")
_TABLE_OPTIONS = (*_MATRIX_OPTIONS, "index", "pivot", "drop", "decimal", *_DATE_OPTIONS)
_SHEET_OPTIONS = (*_TABLE_OPTIONS, "header_row", "last_row")
# By kind of input: its description in error messages, and the reading options that it supports.
_INPUT_KINDS = {
    "field": ("a field", FIELD_OPTIONS),
    "image": ("an image", ("mask", "keep")),
    "surface": ("CIFTI or GIFTI", ("columns", "keep", "na_values")),
    "anndata": ("an AnnData", ("layer", "columns", "variable", "na_values", *_DATE_OPTIONS)),
    "10x": ("10x HDF5", ("columns", "variable", "na_values")),
    "numpy": ("a NumPy file", _MATRIX_OPTIONS),
    "matlab": ("a MATLAB file", _MATRIX_OPTIONS),
    "market": ("Matrix Market", _MATRIX_OPTIONS),
    "parquet": ("Parquet", _TABLE_OPTIONS),
    "stata": ("a Stata file", _TABLE_OPTIONS),
    "sheet": ("a workbook", _SHEET_OPTIONS),
    "text": ("a text table", (*_SHEET_OPTIONS, "encoding")),
    "memory": ("an array or a DataFrame", ("transpose", "columns", "pivot", "na_values", *_DATE_OPTIONS)),
}


def resolve_files(source: Any) -> list[str]:
    """Return the absolute paths or URLs that a path, a glob pattern or a list of those names.

    The list is empty if `source` is in-memory data.
    """
    items = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    files = []
    for item in items:
        name = os.path.expanduser(re.sub(r"^(file|local)://", "", os.fspath(item))).rstrip("/")
        matches = [name] if "://" in name or os.path.exists(name) else sorted(glob.glob(name))
        if not matches:
            raise InputError(f"The file {name} does not exist.")
        files += [file if "://" in file else os.path.abspath(file) for file in matches]
    return files


@contextmanager
def translate_errors(file: str) -> Iterator[None]:
    """Convert any exception from reading `file` to an `InputError` that contains no credentials.

    Each format's library has its own exception types. Warnings are suppressed, because they concern metadata
    that the library has already handled.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        location = Location(file)
        cause = location.redact_credentials(str(error).strip())
        raise InputError(f"Cannot read {location}: {cause}") from None


def _detect_format(file: str) -> FileFormat:
    with translate_errors(file):
        return detect_format(file)


def detect_input_kind(source: Any) -> str:
    """Return the key of `_INPUT_KINDS` for a file, several files of one field, or an in-memory object."""
    if files := resolve_files(source):
        kinds = {_detect_format(file).kind for file in files}
        if len(files) > 1 and kinds != {"field"}:
            raise InputError(
                "Only NetCDF, GRIB and Zarr can be joined from several files. Join the others first or, if "
                "they hold different variables, name each: NAME=FILE (in Python, pass a dict)."
            )
        return kinds.pop()
    if is_instance(source, "xarray", "Dataset") or is_instance(source, "xarray", "DataArray"):
        return "field"
    if surfaces.is_surface(source):
        return "surface"
    if is_instance(source, "nibabel.spatialimages", "SpatialImage"):
        return "image"
    return "anndata" if is_instance(source, "anndata", "AnnData") else "memory"


def _load_field(source: Any, files: list[str], reading: ReadingSettings, request: ReadRequest) -> Any:
    """Return a DataArray from `files`, concatenated along time, or from `source` if there are no files."""
    from dcq_dask.io import fields
    from dcq_dask.io.formats import netcdf

    if not files:
        return fields.join_fields([fields.select_field(source, reading, request)], reading)
    with ExitStack() as stack:  # A lazy field reopens its files on demand.
        parts = []
        for file in files:
            with translate_errors(file):
                if _detect_format(file) is GRIB:
                    parts.append(grib.read_grib(file, reading, request))
                else:
                    dataset = stack.enter_context(netcdf.open_dataset(file))
                    parts.append(fields.select_field(dataset, reading, request))
        with translate_errors(files[0]):
            return netcdf.materialize_field(fields.join_fields(parts, reading))


def _load_table(source: Any, file: str, kind: str, reading: ReadingSettings, request: ReadRequest) -> Any:
    """Return a table or a matrix with samples in rows. `file` is empty if `source` is in memory."""
    if kind == "market":
        with translate_errors(file):
            matrix = single_cell.read_market(find_market_file(file), reading, request)
        if not (reading.transpose or isinstance(matrix, AnnotatedMatrix)):
            emit_warning(
                "The rows are treated as samples. If they are genes, as is usual, pass --transpose.",
                DataWarning,
            )
        return matrix
    if kind == "anndata":
        with translate_errors(file) if file else nullcontext():
            annotated = single_cell.open_anndata(file) if file else source
            return single_cell.from_anndata(annotated, reading, request)
    if kind == "10x":
        with translate_errors(file):
            return single_cell.read_10x_hdf5(file, reading, request)
    if kind == "surface":
        with translate_errors(file) if file else nullcontext():
            return surfaces.read_surface(images.open_image(file or source))
    if kind in ("numpy", "matlab"):
        with translate_errors(file):
            read_matrix = matrices.read_numpy if kind == "numpy" else matrices.read_matlab
            source = read_matrix(file, reading)
    elif file:
        from dcq_dask.io.tabular import cells, tables

        with translate_errors(file):
            raw_table = cells.READERS[kind](file, reading)
        source = tables.build_dataframe(raw_table, reading, request)
    elif reading.pivot:
        from dcq_dask.io.tabular.pivot import pivot_long_table

        source = pivot_long_table(source, reading.pivot, request)
    if not reading.transpose:
        return source
    require_array_like(source, "data")
    return source.T if hasattr(source, "T") else np.transpose(source)


def _reject_dominant_sample(data: Any, reading: ReadingSettings, request: ReadRequest) -> None:
    """Raise `InputError` if one sample dominates the variances, unless `reading.keep` lists its label."""
    if isinstance(data, AnnotatedMatrix):
        return
    if is_instance(data, "pandas", "DataFrame"):
        values = extract_columns(data, request.metadata_columns)[0].to_numpy()
    elif is_instance(data, "xarray", "DataArray"):
        values = data.transpose(find_time_dimension(data), ...).data.reshape(count_samples(data), -1)
    else:
        values = data
    is_numeric_matrix = isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "iuf"
    if not is_numeric_matrix:
        return
    row = find_dominant_sample(values)
    if row is None:
        return
    from dcq_dask.io.dates import format_sample_labels

    is_labelled = get_sample_labels(data) is not None
    label = format_sample_labels(data, [row])[0] if is_labelled else str(row + 1)
    if label not in (reading.keep or ()):
        can_drop = is_labelled and is_instance(data, "pandas", "DataFrame")
        hint = f"pass --drop {label!r}" if can_drop else "remove it, or mark it as missing"
        raise InputError(
            f"The sample {label!r} holds nearly all the variance of most variables, so it alone would "
            "determine their correlations. If it is a length, a total or a fill value and not a sample, "
            f"{hint}. If it is a valid sample, pass --keep {label!r} (in Python, keep=)."
        )


def apply_na_values(data: Any, source: Any, kind: str, reading: ReadingSettings) -> Any:
    """Mask `na_values`, and refuse an undeclared missing-value code unless `na_values` includes "NA"."""
    if kind in ("text", "sheet", "parquet", "stata", "image"):  # `build_dataframe` handles table files.
        return data
    na_values = reading.na_values or []
    data = mask_codes(data, na_values)
    is_unlabelled = kind == "memory" and not any(
        is_instance(source, "pandas", name) for name in ("DataFrame", "Series")
    )
    if "NA" not in na_values and not is_unlabelled:
        check_codes(data)
    return data


def _load_named_fields(
    sources: Mapping[Any, Any], reading: ReadingSettings, request: ReadRequest
) -> dict[str, Any]:
    """Load each source with the reading options that it supports, and align the results by date."""
    from dcq_dask.io.multiple_fields import align_fields

    if not sources:
        raise InputError("The dict of fields is empty.")
    supported_options = {name: _INPUT_KINDS[detect_input_kind(source)][1] for name, source in sources.items()}
    reading.reject_unsupported("these fields", *chain(*supported_options.values()))
    parts = {}
    for name, source in sources.items():
        options = {option: getattr(reading, option) for option in supported_options[name]}
        variables = request.model_variables.fields.get(str(name)) if request.model_variables else None
        field_request = replace(
            request, field_name=str(name), model_variables=variables, metadata_columns=(), unselected=[]
        )
        parts[str(name)] = load_source(source, ReadingSettings(**options), field_request)
    return align_fields(parts, request)


def load_source(source: Any, reading: ReadingSettings, request: ReadRequest) -> Any:
    """Load `source`, apply the selections in `reading`, and check for missing-value codes and outliers.

    In-memory data gets the same selections as a file. A description of everything that is left out is
    appended to `request.exclusions`.
    """
    files = resolve_files(source)
    if request.is_covariance and not files:
        reading.reject_unsupported("a covariance in memory")
        return source
    if isinstance(source, dict):
        return _load_named_fields(source, reading, request)
    kind = detect_input_kind(source)
    if request.is_covariance and kind in ("field", "image", "surface", "anndata", "10x"):
        raise InputError("A covariance must be in a table, or a file of one matrix.")
    description, supported_options = _INPUT_KINDS[kind]
    reading.reject_unsupported(description, *supported_options)
    if request.is_covariance:
        reading = reading.with_options(transpose=True)
    file = files[0] if files else ""
    if kind == "field":
        data = _load_field(source, files, reading, request)
    elif kind == "image":
        with translate_errors(file) if file else nullcontext():
            data = images.read_image(images.open_image(file or source), reading.mask, request)
    else:
        data = _load_table(source, file, kind, reading, request)
        if request.is_covariance:
            return mask_codes(data, reading.na_values or [])
        data = AnnotatedMatrix.from_matrix(data) if sparse.issparse(data) else data
        if reading.period or reading.months:
            from dcq_dask.io.dates import compute_date_mask

            is_selected = compute_date_mask(data, reading)
            data = data[is_selected]
            request.unselected[:] = [
                subset._replace(matrix=subset.matrix[is_selected]) for subset in request.unselected
            ]
        if reading.columns:
            data = select_named_columns(data, reading.columns, request)
    data = apply_na_values(data, source, kind, reading)
    if files:
        _reject_dominant_sample(data, reading, request)
    return data


@expand_signature
def read(source: Any, **options: Unpack[ReadingOptions]) -> Any:
    """Return the data as `fit` would read it, given the same reading options.

    Use it to inspect how a file is interpreted before fitting. No preprocessing is applied.

    Parameters
    ----------
    source : path, URL, glob pattern, list of paths, array, DataFrame, DataArray, Dataset, AnnData or dict
        The input, in any format that `fit` accepts. Several NetCDF, GRIB or Zarr files are concatenated
        along time. A dict of named sources is aligned by date.
    **options
        The reading options of `fit`, such as `variable`, `select`, `region`, `period`, `columns`,
        `transpose` and `na_values`.

    Returns
    -------
    ndarray, DataFrame, DataArray, AnnotatedMatrix or dict
        An array or a DataFrame has shape (n_samples, n_variables). A DataArray keeps its grid, and is
        backed by Dask if the file is large. Sparse data and an AnnData give an `AnnotatedMatrix`, which has
        `matrix`, `obs`, `columns` and `to_df()`. A dict of sources gives a dict of DataArrays. Sample labels
        are converted to dates where they are unambiguous.

    Raises
    ------
    InputError
        If the input is unreadable or ambiguous, or if an option does not apply to its format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import dcq_dask as dcq
    >>> lines = ["date;a;b", "2001-01-01;1,5;2,0", "2001-02-01;0,5;3,5", "2001-03-01;2,5;1,0"]
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "table.csv")
    ...     _ = path.write_text("\\n".join(lines))
    ...     table = dcq.read(path, months=[1, 2])
    >>> table.to_dict("list")
    {'a': [1.5, 0.5], 'b': [2.0, 3.5]}
    """
    from dcq_dask.io.dates import convert_labels_to_dates

    data = load_source(source, ReadingSettings(**options), ReadRequest())
    if isinstance(data, dict):
        return {name: convert_labels_to_dates(field) for name, field in data.items()}
    return convert_labels_to_dates(data)
