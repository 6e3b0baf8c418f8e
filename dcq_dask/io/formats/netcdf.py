"""Open NetCDF and Zarr datasets, mask their invalid values, and load or chunk their fields."""

import math
import os
from typing import Any, Literal

import numpy as np
import psutil
import xarray as xr
from netCDF4 import Dataset, default_fillvals
from xarray.backends import CachingFileManager, NetCDF4DataStore

from dcq_dask.core import limits
from dcq_dask.core.arrays import Floats
from dcq_dask.covariance.moments import CHUNK_ENTRIES
from dcq_dask.io.containers import find_time_dimension

_VALID_RANGE_ATTRIBUTE = "unpacked_valid_range"
MAX_EAGER_BYTES = 2**28  # A field up to this size is read at once, which costs less than scheduling it.


def _open_handle(file: str, mode: Literal["r"]) -> Dataset:
    """Open a netCDF4 Dataset, from a memory map if it is an HDF5 file that this process already has open.

    HDF5 shares state among the handles of one file, and crashes once a handle that read strings is closed. It
    treats a memory map as a separate file.
    """
    if os.path.realpath(file) in {open_file.path for open_file in psutil.Process().open_files()}:
        with open(file, "rb") as stream:
            if stream.read(4) == b"\x89HDF":
                return Dataset(file, mode, memory=np.memmap(stream, mode="r").data)
    return Dataset(file, mode)


def open_dataset(file: str) -> Any:
    """Open a NetCDF file or a Zarr store lazily, with CF decoding of everything except times.

    Times stay numeric, because xarray cannot decode those of every file.
    """
    is_zarr = "://" in file or os.path.isdir(file)
    source = file if is_zarr else NetCDF4DataStore(CachingFileManager(_open_handle, file, mode="r"), mode="r")
    engine = "zarr" if is_zarr else "store"
    raw = xr.open_dataset(source, engine=engine, decode_cf=False, cache=False, create_default_indexes=False)
    for name, axis in raw.coords.items():
        if name in raw.dims:  # Decoding loads dimension coordinates in full, to index them.
            limits.AXIS.check_size(axis.size, f"The coordinate {name}")
    for name in raw.data_vars:
        variable = raw.variables[name]
        type_code = variable.dtype.str[1:]
        attributes = variable.attrs
        if (
            not is_zarr
            and variable.dtype.kind in "iuf"
            and variable.dtype.itemsize > 1  # Byte variables have no default fill value.
            and not {"_FillValue", "_Unsigned"} & attributes.keys()
        ):
            # Unwritten cells hold the default fill value, which xarray would treat as data.
            attributes["_FillValue"] = variable.dtype.type(default_fillvals[type_code])
        if variable.dtype.kind == "f" and np.asarray(attributes.get("missing_value")).dtype.kind == "f":
            # A float64 attribute such as -999.9 equals no float32 value until it is rounded.
            attributes["missing_value"] = variable.dtype.type(attributes["missing_value"])
        valid_range = _compute_valid_range(variable)
        if valid_range is not None:
            attributes[_VALID_RANGE_ATTRIBUTE] = valid_range
    return xr.decode_cf(raw, decode_times=False, decode_timedelta=False, decode_coords="all")


def _compute_valid_range(variable: Any) -> Floats | None:
    """Return the minimum and maximum valid value of `variable` after unpacking, or None if it has no bounds.

    Floating-point bounds on packed integers are ignored, because files disagree on their units.
    """
    attributes = variable.attrs
    kind = variable.dtype.kind
    declared_range = np.ravel(attributes.get("valid_range", ()))
    bounds = (
        list(declared_range)
        if len(declared_range) == 2
        else [attributes.get("valid_min"), attributes.get("valid_max")]
    )
    scale = attributes.get("scale_factor", 1)
    offset = attributes.get("add_offset", 0)
    allowed_kinds = "iu" if kind in "iu" and (scale != 1 or offset != 0) else "iuf"
    valid_range = np.array([-np.inf, np.inf])
    for side, bound in enumerate(bounds):
        if np.asarray(bound).dtype.kind in allowed_kinds and np.size(bound) == 1:
            is_unsigned = kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
            valid_range[side] = float(bound) % 2 ** (8 * variable.dtype.itemsize) if is_unsigned else bound
    if np.isinf(valid_range).all():
        return None
    if kind == "f":
        # Round and unpack the limits exactly as the data, so that a value equal to a limit stays valid.
        packing = {name: attributes[name] for name in ("scale_factor", "add_offset") if name in attributes}
        packed = xr.Dataset({"limits": ("side", valid_range.astype(variable.dtype), packing)})
        return np.sort(xr.decode_cf(packed)["limits"].values.astype(float))
    margins = np.array([-0.5, 0.5]) if allowed_kinds == "iu" else 0  # Allows for rounding in unpacking.
    return np.sort((valid_range + margins) * scale + offset)


def chunk_by_time(field: Any) -> Any:
    """Return `field` as a Dask-backed DataArray that is chunked only along time."""
    time = find_time_dimension(field)
    rows_per_chunk = max(CHUNK_ENTRIES * field.sizes[time] // max(field.size, 1), 1)
    return field.chunk(dict.fromkeys(field.dims, -1) | {time: rows_per_chunk})


def mask_invalid_values(field: Any) -> Any:
    """Replace the values outside the valid range that `open_dataset` recorded with NaN."""
    if _VALID_RANGE_ATTRIBUTE not in field.attrs:
        return field
    low, high = field.attrs[_VALID_RANGE_ATTRIBUTE]
    field = field.where((field >= low) & (field <= high))
    field.attrs = {name: value for name, value in field.attrs.items() if name != _VALID_RANGE_ATTRIBUTE}
    return field


def materialize_field(field: Any) -> Any:
    """Load `field` if it has at most `MAX_EAGER_BYTES`, or else chunk it by time. Mask invalid values."""
    stored_chunk_shape = field.encoding.get("preferred_chunks", {}).values()
    limits.LOADED_BYTES.check_size(
        math.prod(stored_chunk_shape) * field.dtype.itemsize, f"A chunk of {field.name}"
    )
    # Dask's thread pool is cached, and in a forked process it has no threads.
    return mask_invalid_values(
        field.compute(scheduler="synchronous") if field.nbytes <= MAX_EAGER_BYTES else chunk_by_time(field)
    )
