"""The patterns of the files that this package writes in a store. No other file is ever deleted."""

import json
import re
from pathlib import PurePosixPath

from dcq_dask.core.errors import InputError
from dcq_dask.core.events import HISTORY_FIELDS
from dcq_dask.core.location import Location
from dcq_dask.preprocessing.pipeline import list_stored_arrays

_MATRIX = "precision|block_precision|selection/frequencies"
_COORDINATES = r"coordinates(/field-\d+)?"
_PREPROCESSING_GROUP = "|".join(path.partition("/")[0] for path in list_stored_arrays())
_GROUP = f"{_MATRIX}|selection|{_COORDINATES}|edge_weights|{_PREPROCESSING_GROUP}|history"
_ARRAY = "|".join(
    [
        f"({_MATRIX})/(data|indices|indptr)",
        "labels|excluded|means|scales|variances|observed|copies|inflation_terms|unfactored|alpha|loadings",
        rf"{_COORDINATES}/\d+",
        "edge_weights/(pairs|shares)",
        *list_stored_arrays(),
        f"history/({'|'.join(HISTORY_FIELDS)})",
        r"selection/(alpha|beta|mean_degree|score|converged|split\d+)",
    ]
)
_POINT = r"(points/\d+/)?"
_PARTIAL = r"(\.[0-9a-f]{32})?(\.partial)?"  # The suffixes of Zarr's and `Location`'s temporary files.
_METADATA = rf"zarr(\.json)?{_PARTIAL}"

_ARRAY_METADATA = re.compile(rf"{_POINT}({_ARRAY})/zarr\.json")
_RESULT_FILE = re.compile(
    rf"{_POINT}(({_GROUP}|{_ARRAY})/{_METADATA}|({_ARRAY})/c(/\d+)+{_PARTIAL})|points(/\d+)?/{_METADATA}"
)
JOB_FILE_PATTERN = re.compile(rf"(claim-\d+\.json|((block|checkpoint)-[\d.]+|first-fit)\.npz){_PARTIAL}")


def list_result_files(location: Location) -> list[str]:
    """Return the paths of all files of a result, path or joint fit, except the root's metadata."""
    return [name for name in location.list_files() if _RESULT_FILE.fullmatch(name)]


def reject_foreign_arrays(location: Location) -> None:
    """Raise `InputError` if another program wrote an array under a name that a result can use.

    That is possible for an optional array that the stored result lacks. Only this package's arrays have the
    attribute "crc32".
    """
    for name in filter(_ARRAY_METADATA.fullmatch, location.list_files()):
        if "crc32" not in json.loads(location.read(name)).get("attributes", {}):
            array_path = name.rpartition("/")[0]
            raise InputError(
                f"The store {location} contains an array that dcq-dask did not write, at {array_path}, which "
                "a result could overwrite. Rename it, or choose another path."
            )


def remove_files(location: Location, names: list[str]) -> None:
    """Remove the files `names`, and then the directories that this leaves empty."""
    for name in names:
        location.remove(name)
    directories = {str(directory) for name in names for directory in PurePosixPath(name).parents[:-1]}
    for directory in sorted(directories, reverse=True):
        location.remove_if_empty(directory)


def remove_entries(location: Location, *entry_names: str) -> None:
    """Remove the result's files under these top-level arrays or groups, or all of them if none is named."""
    prefixes = tuple(f"{entry_name}/" for entry_name in entry_names) or ""
    remove_files(location, [name for name in list_result_files(location) if name.startswith(prefixes)])
