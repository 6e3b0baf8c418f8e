"""The check that a new store is not written inside another store."""

import json
from contextlib import suppress
from typing import Any

from dcq_dask.core.errors import InputError
from dcq_dask.core.location import Location
from dcq_dask.store.claims import get_latest_claim_number
from dcq_dask.store.layout import FORMAT


def _read_metadata(directory: Location, name: str) -> dict[str, Any]:
    """Return the JSON object in the file `name`, or {} if it is absent, unreadable or not such an object."""
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads(directory.read(name)))
    return {}


def _has_claim(directory: Location) -> bool:
    """Return whether a job has claimed `directory`, which it does before it writes any Zarr metadata."""
    with suppress(OSError):
        return get_latest_claim_number(directory) > 0
    return False


def reject_nested_store(location: Location) -> None:
    """Raise `InputError` if `location` is inside a store of this package or inside a Zarr array.

    Another program's Zarr group may contain a store. A parent that cannot be read is skipped, because
    permissions often cover only one directory or one prefix of a bucket.
    """
    for parent in location.list_parents():
        metadata = _read_metadata(parent, "zarr.json")
        if (metadata.get("attributes") or {}).get("format") == FORMAT or _has_claim(parent):
            container = "dcq-dask store"
        elif metadata.get("node_type") == "array" or _read_metadata(parent, ".zarray"):
            container = "Zarr array"
        else:
            continue
        raise InputError(
            f"The store {location} is inside the {container} {parent}, which writing to it could corrupt. "
            "Choose a path outside it."
        )
