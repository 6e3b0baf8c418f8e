"""Checking that a cluster runs the same version of dcq-dask as its client."""

import pkgutil
from typing import Any

import dcq_dask
from dcq_dask.core.errors import InputError, format_list

_VERSION_ATTRIBUTE = "dcq_dask:__version__"


def _describe_version(version: Any) -> str:
    return f"has {version}" if isinstance(version, str) else f"cannot import it ({version})"


def make_version_error(expected_version: str, mismatches: dict[str, Any]) -> InputError:
    """Return the error for `mismatches`, which maps process names to their version or their import error."""
    descriptions = (f"{process} {_describe_version(version)}" for process, version in mismatches.items())
    return InputError(
        f"The cluster must run dcq-dask {expected_version}, as the client does, but "
        f"{format_list(descriptions, 3)}. Install that version for those processes, and restart them."
    )


def require_same_version(client: Any) -> None:
    """Raise `InputError` unless the scheduler and all workers run the client's version of dcq-dask.

    The query is a standard library function, so a process without the package can still run it.
    """
    replies = client.run(pkgutil.resolve_name, _VERSION_ATTRIBUTE, on_error="return")
    # An OSError comes from a worker that has just died, which the scheduler deals with.
    versions = {
        f"worker {address}": reply for address, reply in replies.items() if not isinstance(reply, OSError)
    }
    try:  # The scheduler needs the package too, to unpickle task graphs.
        versions["the scheduler"] = client.run_on_scheduler(pkgutil.resolve_name, _VERSION_ATTRIBUTE)
    except ImportError as error:
        versions["the scheduler"] = error
    mismatches = {
        process: version for process, version in versions.items() if version != dcq_dask.__version__
    }
    if mismatches:
        raise make_version_error(dcq_dask.__version__, mismatches)
