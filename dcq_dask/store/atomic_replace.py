"""Atomic replacement of a stored result: at every moment the store opens as the old result or the new one.

The new result is first written as a complete store at `job/next`, the staging location. Once it is finished,
readers open it in place of the old result. It is then copied over the old result, and removed after that. If
the copy is interrupted, the next job that writes to the store completes it.
"""

from dcq_dask.core.location import Location
from dcq_dask.store import owned_files
from dcq_dask.store.claims import JOB_DIRECTORY
from dcq_dask.store.layout import is_finished, read_root_attributes, write_root


def get_staging_location(location: Location) -> Location:
    """Return where a replacement for the result at `location` is written."""
    return location / JOB_DIRECTORY / "next"


def get_current_location(location: Location) -> Location:
    """Return the location to read: the staging location if its result is finished, and else `location`."""
    staging_location = get_staging_location(location)
    return staging_location if is_finished(read_root_attributes(staging_location)) else location


def _remove_staged_result(staging_location: Location) -> None:
    """Remove the root metadata first, so that a partial removal never looks like a finished result."""
    files = ["zarr.json", "zarr.json.partial", *owned_files.list_result_files(staging_location)]
    owned_files.remove_files(staging_location, files)
    staging_location.remove_if_empty("")


def commit_staged_result(location: Location) -> None:
    """Replace the result at `location` by the staged result, if that is finished."""
    staging_location = get_staging_location(location)
    attributes = read_root_attributes(staging_location)
    if not is_finished(attributes):
        return
    write_root(location, attributes | {"stage": "replacing"})
    owned_files.remove_entries(location)
    for name in owned_files.list_result_files(staging_location):
        location.write(name, staging_location.read(name))
    write_root(location, attributes)
    _remove_staged_result(staging_location)
