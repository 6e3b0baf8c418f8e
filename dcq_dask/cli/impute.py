"""The implementation of `dcq impute`: impute missing values, and write them in the form of the input."""

import os
import re
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from dcq_dask.api.export import TABLE_SUFFIXES, translate_write_errors, write_table
from dcq_dask.core.arrays import is_lazy
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.events import JobStarted
from dcq_dask.execution.collection_progress import compute_with_progress
from dcq_dask.execution.executor import Executor
from dcq_dask.execution.factory import open_executor
from dcq_dask.io.read import read, resolve_files, translate_errors
from dcq_dask.io.samples import is_file
from dcq_dask.results.queries import imputation
from dcq_dask.results.queries.imputation import ImputationOptions, Imputed
from dcq_dask.results.queries.query import Query
from dcq_dask.results.result import Result
from dcq_dask.store.atomic_write import reject_unsafe_result_output, write_atomically
from dcq_dask.viz.monitoring import open_listeners

FIELD_SUFFIXES = (".nc", ".zarr")
# Other attributes are dropped: a valid range that the input had for packed values would mask imputed ones.
_RETAINED_ATTRIBUTES = ("units", "long_name", "standard_name")


def _split_field_name(argument: str) -> tuple[str, str]:
    """Return the parts of FIELD=FILE, or "" and `argument` if it is only a file."""
    match = re.fullmatch(r"(\w+)=(.+)", argument)
    return (match[1], match[2]) if match and not os.path.exists(argument) else ("", argument)


def _read_per_variable_file(argument: str) -> Any:
    """Return the only variable of a NetCDF or Zarr file, or a table. One row or column gives a vector.

    FIELD=FILE gives a dict with the values of that field.
    """
    field_name, file = _split_field_name(argument)
    if field_name:
        return {field_name: _read_per_variable_file(file)}
    if file.lower().rstrip("/").endswith(FIELD_SUFFIXES):
        with translate_errors(file):
            return xr.open_dataarray(file, chunks="auto")
    values = read(file)
    return values.squeeze() if 1 in values.shape else values


def _list_output_files(data: Any, file: str, has_aggregates: bool) -> list[str]:
    """Check that the suffix of `file` suits the type of `data`, and return the files to write.

    NetCDF and Zarr hold everything. Other formats need further files for the standard deviations and for any
    aggregates.
    """
    suffixes: tuple[str, ...]
    if isinstance(data, xr.DataArray | dict):
        suffixes = FIELD_SUFFIXES
    elif isinstance(data, pd.DataFrame):
        suffixes = TABLE_SUFFIXES
    else:
        suffixes = (".npy",)
    suffix = next((suffix for suffix in suffixes if file.lower().endswith(suffix)), None)
    if not suffix:
        raise InputError(f"For this input, the file name in --out must end in {format_list(suffixes)}.")
    if suffix in FIELD_SUFFIXES:
        return [file]
    stem = file[: -len(suffix)]
    aggregate_file = f"{stem}.aggregates{'.csv' if suffix == '.npy' else suffix}"
    return [file, f"{stem}.std{suffix}", *[aggregate_file] * has_aggregates]


def _collect_aggregates(imputed: Imputed) -> dict[str, Any]:
    """Return each aggregate's mean under its name, and its standard deviation under that name with "_std"."""
    columns: dict[str, Any] = {}
    for name, means in imputed.aggregate_mean.items():
        columns |= {name: means, f"{name}_std": imputed.aggregate_std[name]}
    return columns


def _make_dataset(mean: Any, std: Any) -> Any:
    """Combine the DataArrays `mean` and `std` into a Dataset, replacing their attributes in place."""
    name = mean.name or "values"
    mean.attrs = {key: value for key, value in mean.attrs.items() if key in _RETAINED_ATTRIBUTES}
    std.attrs = {"long_name": f"standard deviation of the filled {name}"}
    if "units" in mean.attrs:
        std.attrs["units"] = mean.attrs["units"]
    return xr.Dataset({name: mean, f"{name}_std": std})


def _make_tree(imputed: Imputed) -> Any:
    """Return a DataTree with any aggregates at its root, beside one field or above a group for each field."""
    aggregates = xr.Dataset(_collect_aggregates(imputed))
    if isinstance(imputed.mean, dict):
        groups = {name: _make_dataset(mean, imputed.std[name]) for name, mean in imputed.mean.items()}
        root = aggregates
    else:
        groups = {}
        root = _make_dataset(*imputed)
    if clashes := (groups or root).keys() & aggregates.keys():
        raise InputError(f"The output already has {format_list(clashes)}. Give that aggregate another name.")
    return xr.DataTree.from_dict({"/": root.merge(aggregates, compat="override"), **groups})


def _write_fields(imputed: Imputed, path: Path, is_streamed: bool) -> Any:
    """Write `imputed` as NetCDF or Zarr. With `is_streamed`, return the Dask tasks that write the values."""
    tree = _make_tree(imputed)
    if path.suffix.lower() == ".nc":
        return tree.to_netcdf(path, engine="netcdf4", compute=not is_streamed)
    return tree.to_zarr(path, compute=not is_streamed)


def _write_values(values: Any, path: Path) -> None:
    """Write a DataFrame as a table, including any row labels, or an array as a .npy file."""
    if isinstance(values, pd.DataFrame):
        has_labels = not isinstance(values.index, pd.RangeIndex)
        write_table(values.reset_index(drop=not has_labels, allow_duplicates=True), path)
    else:
        np.save(path, values)


def _choose_scheduler(client: Any, executor: Executor, input_files: list[str], output_directory: Path) -> Any:
    """Return `client` if its workers can read the input and write the output, and otherwise local threads."""
    if not client:
        return "threads"
    marker = output_directory / "marker"
    marker.touch()
    local_files = [file for file in input_files if "://" not in file]
    return client if executor.can_access_files([*local_files, str(marker)]) else "threads"


def _count_missing_values(data: Any) -> Any:
    """Return the number of NaN values in an array, a table, a field or a dict of fields. It may be lazy."""
    if isinstance(data, dict):
        return sum(map(_count_missing_values, data.values()))
    return data.isnull().data.sum() if isinstance(data, xr.DataArray) else np.asarray(pd.isna(data)).sum()


def impute_to_file(
    result: Result,
    input_files: Any,
    output_file: str,
    overwrite: bool,
    client: Any,
    progress: bool,
    noise: float | str = 0.0,
    aggregates: dict[str, str] | None = None,
    calibration: str | None = None,
    parameter_uncertainty: bool | None = None,
    **reading_options: Any,
) -> dict[str, str]:
    """Impute the missing values in `input_files`, write `output_file`, and return the summary rows."""
    query = Query.from_raw(result, input_files, reading_options, allow_absent=True)
    aggregates = aggregates or {}
    output_files = _list_output_files(query.data, output_file, bool(aggregates))
    sources = [*input_files.values()] if isinstance(input_files, dict) else [input_files]
    arguments = (*aggregates.values(), noise, calibration)
    sources += [_split_field_name(argument)[1] for argument in arguments if isinstance(argument, str)]
    sources += filter(is_file, reading_options.values())
    files = [file for source in sources for file in resolve_files(source)]
    options = ImputationOptions(
        _read_per_variable_file(noise) if isinstance(noise, str) else noise,
        {name: _read_per_variable_file(file) for name, file in aggregates.items()},
        calibration,
        parameter_uncertainty,
    )
    # Protect this command's inputs from being overwritten, as well as those of the fit.
    protected = replace(result, sources=(*result.sources, *files))
    with ExitStack() as stack:
        for file in output_files:
            reject_unsafe_result_output(protected, file)
        paths = [stack.enter_context(write_atomically(file, overwrite)) for file in output_files]
        start_event = JobStarted(f"{result.variables.count:,} variables, filling missing values", "")
        listeners = stack.enter_context(open_listeners(client, progress, start_event))
        executor = stack.enter_context(
            open_executor(
                client,
                result.settings.n_threads,
                attach=lambda executor: executor.listeners.extend(listeners),
            )
        )
        executor.report_progress("impute")
        imputed = imputation.impute_missing_values(query, options, nullcontext(executor))
        is_streamed = is_lazy(query.batch.values)
        scheduler: Any = (
            _choose_scheduler(client, executor, files, paths[0].parent) if is_streamed else "synchronous"
        )
        stack.enter_context(dask.config.set(scheduler=scheduler))
        if scheduler is client:  # The lock of a NetCDF file needs a current client.
            stack.enter_context(scheduler.as_current())
        stack.enter_context(translate_write_errors())
        pending_writes = None
        if len(paths) == 1:
            pending_writes = _write_fields(imputed, paths[0], is_streamed)
        else:
            is_transposed = (result.reading | reading_options).get("transpose")
            for values, path in zip(imputed, paths, strict=False):
                _write_values(values.T if is_transposed else values, path)
            if aggregates:
                _write_values(pd.DataFrame(_collect_aggregates(imputed)), paths[-1])
        counts = (
            _count_missing_values(imputed.mean),
            (np.isnan(query.batch.values) & ~np.isnan(result.means)).sum(),
        )
        _, unfilled_count, filled_count = compute_with_progress(
            [pending_writes if is_streamed else None, *counts],
            scheduler,
            partial(executor.report_step, "Task"),
        )
    remainder = f"; {unfilled_count:,} are of variables that are not in the model" if unfilled_count else ""
    return {
        "Filled": f"{filled_count:,} of {filled_count + unfilled_count:,} missing values{remainder}",
        "Written": " and ".join(output_files),
    }
