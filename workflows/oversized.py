"""Measure the time and peak memory that it takes to reject each type of oversized input. Unix only.

The inputs are sized for this machine's memory, and each is loaded in a separate process.
"""

import gzip
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import dcq_dask as dcq
from dcq_dask.core import limits
from dcq_dask.core.resources import get_memory_limit

MAX_SECONDS, MAX_PEAK_BYTES = 10, 1e9
LARGE_GRID_SHAPE = (100, 18_000, 36_000)
DIMENSIONS = ("time", "lat", "lon")


def compute_excess_count(limit: limits.Limit) -> int:
    """Return a number of units that exceeds `limit` by 30% with this machine's memory."""
    return int(1.3 * get_memory_limit() / limit.bytes_per_unit)


def _make_coordinates(shape: tuple[int, ...]) -> dict[str, np.ndarray | None]:
    """Return the values of each coordinate, or None if it is so long that it is declared but not written."""
    bounds = {"time": (0, shape[0] - 1), "lat": (-90, 90), "lon": (0, 359.99)}
    sizes = dict(zip(DIMENSIONS, shape, strict=True))
    return {name: np.linspace(*bounds[name], size) if size < 10**6 else None for name, size in sizes.items()}


def write_netcdf(path: Path, shape: tuple[int, ...] = LARGE_GRID_SHAPE) -> None:
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        for (name, values), size in zip(_make_coordinates(shape).items(), shape, strict=True):
            file.createDimension(name, size)
            axis = file.createVariable(name, "f8", (name,), zlib=True, chunksizes=(min(size, 10**5),))
            if values is not None:
                axis[:] = values
        file.createVariable("air", "f4", DIMENSIONS, chunksizes=[min(size, 50) for size in shape])


def write_zarr(path: Path, shape: tuple[int, ...] = LARGE_GRID_SHAPE) -> None:
    import zarr

    group = zarr.open_group(path, mode="w")
    for (name, values), size in zip(_make_coordinates(shape).items(), shape, strict=True):
        axis = group.create_array(name, shape=(size,), dtype="f8", dimension_names=[name])
        if values is not None:
            axis[:] = values
    group.create_array("air", shape=shape, chunks=(50, 50, 50), dtype="f4", dimension_names=DIMENSIONS)


def write_gzip(path: Path, pattern: bytes, size: int) -> None:
    """Write a gzip file that expands to over `size` bytes of the repeated `pattern`."""
    block = pattern * (2**20 // len(pattern))
    path.write_bytes(gzip.compress(block) * (size // len(block) + 1))


def write_long_line(path: Path) -> None:
    with path.open("wb") as file:
        for _ in range(compute_excess_count(limits.LINE_BYTES) // 2**20 + 1):
            file.write(b"1.5," * 2**18)


def write_npz_header(path: Path) -> None:
    """Write an .npz file with only the header of an oversized array, which is all that is read."""
    shape = (compute_excess_count(limits.DENSE_VALUES) // 1000, 1000)
    with zipfile.ZipFile(path, "w") as file, file.open("X.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": shape})


def write_parquet(path: Path) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    table = pa.table({f"x{index}": pa.nulls(10**6, pa.float64()) for index in range(20)})
    with ParquetWriter(path, table.schema) as writer:
        for _ in range(compute_excess_count(limits.DENSE_VALUES) // (20 * 10**6) + 1):
            writer.write_table(table)


def write_excel(path: Path) -> None:
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1.5
    workbook.save(path)


def write_ods(path: Path, n_rows: int = 10**6, n_columns: int = 16_000) -> None:
    cell = f'table:number-columns-repeated="{n_columns}" office:value-type="float" office:value="1.5"'
    content = (
        '<office:document-content><office:body><office:spreadsheet><table:table table:name="a">'
        f'<table:table-row table:number-rows-repeated="{n_rows}"><table:table-cell {cell}/></table:table-row>'
        '<table:table-row table:number-rows-repeated="1000000">'
        '<table:table-cell table:number-columns-repeated="16000"/></table:table-row>'
        "</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", content)


def _open_data_array(path: Path, **options: Any) -> Any:
    import xarray as xr

    return xr.open_dataarray(path, **options)


def _make_dask_array(_: Path) -> Any:
    import dask.array

    return dask.array.zeros((100, 18_000 * 36_000), chunks=(10, -1))


def _make_sparse_matrix(_: Path) -> Any:
    from scipy import sparse

    return sparse.eye_array(500_000, format="csr")


def _make_data_loader(source: Callable[[Path], Any] = str) -> Callable[[Path], Any]:
    """Return a function that fits `source(path)` as the data."""
    return lambda path: dcq.fit(source(path), 0.5)


def _load_as_prior(path: Path) -> Any:
    return dcq.fit(dcq.datasets.chain(50, 5), 0.5, prior=path)


CSV_ROW = b",".join([b"0.123456789"] * 100) + b"\n"
LONG_SERIES_SHAPE = (2 * 10**9, 2, 2)
# By file name, a function that writes the file and a function that passes it to dcq-dask.
CASES: dict[str, tuple[Callable[[Path], Any], Callable[[Path], Any]]] = {
    "grid.nc": (write_netcdf, _make_data_loader()),
    "grid.zarr": (write_zarr, _make_data_loader()),
    "times.nc": (partial(write_netcdf, shape=LONG_SERIES_SHAPE), _make_data_loader()),
    "times.zarr": (partial(write_zarr, shape=LONG_SERIES_SHAPE), _make_data_loader()),
    "opened.nc": (write_netcdf, _make_data_loader(_open_data_array)),
    "chunked.nc": (write_netcdf, _make_data_loader(partial(_open_data_array, chunks=-1))),
    "dask-array": (Path.touch, _make_data_loader(_make_dask_array)),
    "sparse-matrix": (Path.touch, _make_data_loader(_make_sparse_matrix)),
    "text.csv.gz": (
        lambda path: write_gzip(path, CSV_ROW, compute_excess_count(limits.TEXT_BYTES)),
        _make_data_loader(),
    ),
    "cells.csv.gz": (
        lambda path: write_gzip(path, b"1," * 99 + b"1\n", 2 * compute_excess_count(limits.TEXT_CELLS)),
        _make_data_loader(),
    ),
    "line.csv": (write_long_line, _make_data_loader()),
    "array.npz": (write_npz_header, _make_data_loader()),
    "table.parquet": (write_parquet, _make_data_loader()),
    "corner.xlsx": (write_excel, _make_data_loader()),
    "repeats.ods": (write_ods, _make_data_loader()),
    "edges.csv.gz": (
        lambda path: write_gzip(path, b"0,1\n", 4 * compute_excess_count(limits.EDGES)),
        _load_as_prior,
    ),
    "edge-line.csv": (write_long_line, _load_as_prior),
    "edges.parquet": (write_parquet, _load_as_prior),
    "edges.xlsx": (write_excel, _load_as_prior),
}


def _measure_rejection(path: Path) -> None:
    """Load `path`, and exit with 0 only if it is rejected within `MAX_SECONDS` and `MAX_PEAK_BYTES`."""
    start = time.perf_counter()
    try:
        CASES[path.name][1](path)
    except dcq.TooLargeError as error:
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{path.name:14} {seconds:4.1f} s {peak / 1e9:5.2f} GB  {str(error).partition(', and')[0]}")
        sys.exit(seconds > MAX_SECONDS or peak > MAX_PEAK_BYTES)
    sys.exit(f"{path.name} was not rejected.")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--attempt", type=Path, hidden=True)
def main(names: tuple[str, ...], attempt: Path | None) -> None:
    if attempt:
        _measure_rejection(attempt)
    print(f"With {get_memory_limit() / 1e9:.1f} GB of memory:", flush=True)
    exit_codes = []
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            CASES[name][0](path)
            exit_codes.append(
                subprocess.run([sys.executable, "-m", "workflows.oversized", "--attempt", path]).returncode
            )
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
