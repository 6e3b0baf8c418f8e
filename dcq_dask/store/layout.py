"""The store format's constants, and the reading and writing of root metadata and checksummed arrays."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import InputError
from dcq_dask.core.location import Location

FORMAT = "dcq-dask"
VERSION = 2
STAGES = ("started", "blocks", "replacing", "finished")
POINTS_GROUP = "points"  # Holds one nested store for each result of a path or a joint fit.
CHUNK_ENTRIES = 2**21  # The maximum number of array elements in a chunk, unless one row is larger.


def read_root_attributes(location: Location) -> dict[str, Any]:
    """Return the root group's attributes, or {} if `location` is not a store of this package.

    Raise `InputError` if the format version is newer than `VERSION`, or the version or stage is invalid.
    """
    try:
        attributes = dict(json.loads(location.read("zarr.json")).get("attributes", {}))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if attributes.get("format") != FORMAT:
        return {}
    version = attributes.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{location} has format version {version}, and this dcq-dask reads up to {VERSION}. "
            "Upgrade dcq-dask."
        )
    if not isinstance(version, int) or attributes.get("stage") not in STAGES:
        raise InputError(f"{location} is damaged: its format version or its stage is missing or unknown.")
    return attributes


def is_finished(attributes: dict[str, Any]) -> bool:
    """Return whether these root attributes belong to a completely written result."""
    return attributes.get("stage") == "finished"


def open_root(location: Location, mode: Any) -> Any:
    """Open the store's root as a Zarr group."""
    import zarr  # Deferred, because the import is slow and a fit without a store does not need it.

    path_or_url = Path(location.url) if location.is_local else location.url
    return zarr.open_group(path_or_url, mode=mode, zarr_format=3, use_consolidated=False)


def write_root(location: Location, attributes: dict[str, Any]) -> None:
    """Write the root group's metadata atomically.

    Creating the group through Zarr would first empty the directory, which contains the job's claim.
    """
    root = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    location.write("zarr.json", json.dumps(root, indent=2).encode())


def _compute_checksum(values: Any) -> int:
    """Return the CRC-32 of the little-endian bytes in C order or, for strings, of NUL-joined UTF-8."""
    if values.dtype.kind == "U":
        return zlib.crc32("\0".join(values.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)


def write_array(group: Any, name: str, values: Any) -> None:
    """Write `values` as the array `name`, chunked by rows, with its checksum in the attribute "crc32"."""
    values = np.asarray(values)
    row_size = max(values[:1].size, 1)
    rows_per_chunk = max(min(len(values), CHUNK_ENTRIES // row_size), 1)
    array = group.create_array(
        name,
        shape=values.shape,
        dtype=str if values.dtype.kind == "U" else values.dtype,
        chunks=(rows_per_chunk, *values.shape[1:]),
        attributes={"crc32": _compute_checksum(values)},
        # Otherwise Zarr deletes each empty chunk, and fsspec expands that path as a glob pattern.
        config={"write_empty_chunks": True},
    )
    array[...] = values


def read_array(group: Any, name: str) -> Any:
    """Return the array `name`. Raise `ValueError` on a checksum mismatch: Zarr reads a lost chunk as 0."""
    array = group[name]
    values = array[...]
    if values.dtype.kind in "TO":
        values = np.array(values.tolist(), str)
    if _compute_checksum(values) != array.attrs["crc32"]:
        raise ValueError(f"the array {array.path} does not match its checksum")
    return values


def write_matrix(root: Any, name: str, matrix: sparse.csr_array) -> None:
    """Write a CSR matrix as the group `name`, with the arrays data, indices and indptr."""
    group = root.create_group(name, attributes={"shape": list(matrix.shape)})
    for array_name in ("data", "indices", "indptr"):
        write_array(group, array_name, getattr(matrix, array_name))


def read_matrix(root: Any, name: str) -> sparse.csr_array:
    """Return the CSR matrix that `write_matrix` wrote as the group `name`."""
    csr_arrays = tuple(read_array(root[name], array_name) for array_name in ("data", "indices", "indptr"))
    return sparse.csr_array(csr_arrays, tuple(root[name].attrs["shape"]))
