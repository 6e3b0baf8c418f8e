"""Opening of stored results, joint fits and regularization paths."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.location import Location
from dcq_dask.results.joint import Joint, Terms
from dcq_dask.results.path import AlphaPath
from dcq_dask.results.result import Result
from dcq_dask.store.atomic_replace import get_current_location
from dcq_dask.store.layout import POINTS_GROUP, is_finished, open_root, read_root_attributes
from dcq_dask.store.serialization import read_result, read_selection

ResultSource = Result | Joint | str | os.PathLike[str]
Stored = TypeVar("Stored")


def _locate_result(location: Location) -> tuple[Location, dict[str, Any]]:
    """Return the location of the store's current result, which may be staged, and its root attributes."""
    with location.translate_errors():
        current_location = get_current_location(location)
        attributes = read_root_attributes(current_location)
    if not attributes:
        raise InputError(f"There is no result at {location}: it is not a store that dcq-dask has written.")
    return current_location, attributes


def _read_consistently(location: Location, read: Callable[[Location, dict[str, Any]], Stored]) -> Stored:
    """Call `read` on the current result, and retry if a job replaced that result during the read."""
    while True:
        current_location, attributes = _locate_result(location)
        try:
            stored = read(current_location, attributes)
        except InputError:
            _, latest_attributes = _locate_result(location)
            if latest_attributes == attributes and get_current_location(location).url == current_location.url:
                raise
        else:
            _, latest_attributes = _locate_result(location)
            if latest_attributes == attributes:
                return stored


def _read_joint(location: Location, attributes: dict[str, Any]) -> Joint:
    """Return the joint fit at `location`, each of whose groups is a nested store."""
    results = {
        label: resolve_result((location / POINTS_GROUP / index).url)
        for index, label in enumerate(attributes["groups"])
    }
    selection = read_selection(open_root(location, "r"))
    if not selection:
        raise KeyError("selection")
    terms = Terms(**attributes["terms"])
    return Joint(
        results, terms._replace(weights=tuple(terms.weights)), selection, attributes.get("coupling_term")
    )


def _read_fit(location: Location, attributes: dict[str, Any]) -> Result | Joint:
    """Return the single or joint fit at `location`. Raise `InputError` if it is unfinished or damaged."""
    if attributes.get("kind") == "path":
        raise InputError(
            f"{location} holds a regularization path. Use open_path, or open one of its results, such as "
            f"{location}/{POINTS_GROUP}/0."
        )
    if not is_finished(attributes):
        raise InputError(
            f"{location} is unfinished: its job reached the stage {attributes['stage']!r}. `dcq show` "
            "reports whether it is still running. If not, run the same fit again to resume it."
        )
    with location.translate_errors():
        try:
            if attributes.get("kind") == "joint":
                return _read_joint(location, attributes)
            return read_result(open_root(location, "r"), attributes)
        except (KeyError, ValueError, RuntimeError) as error:
            cause = location.redact_credentials(str(error))
            raise InputError(f"{location} is damaged or partly copied: {cause}.") from None


def open_result(store: str | os.PathLike[str]) -> Any:
    """Load the result that `fit` or `fit_joint` wrote to a store.

    Parameters
    ----------
    store : str or path-like
        The store's path or fsspec URL. `STORE/points/N` opens one result of a path or a joint fit.

    Returns
    -------
    Result or Joint
        The complete fit, in memory.

    Raises
    ------
    InputError
        If the store does not exist, is unfinished or damaged, has a newer format, or holds a path.

    Examples
    --------
    >>> import tempfile
    >>> import dcq_dask as dcq
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45, store=f"{directory}/run.zarr")
    ...     result = dcq.open_result(f"{directory}/run.zarr")
    >>> result.alpha, result.n_edges
    (0.45, 3)
    """
    return _read_consistently(Location(store), _read_fit)


def resolve_fit(source: ResultSource) -> Result | Joint:
    """Return `source` if it is a fit, and otherwise the fit that is stored at that path or URL."""
    return source if isinstance(source, Result | Joint) else open_result(source)


def resolve_result(source: ResultSource) -> Result:
    """Return the `Result` that `source` is or stores. Raise `InputError` for a joint fit."""
    fit = resolve_fit(source)
    if isinstance(fit, Joint):
        raise InputError(
            f"This is a joint fit of {format_list(fit)}. Choose one group's result: joint[label], or in "
            f"a store STORE/{POINTS_GROUP}/0 for the first."
        )
    return fit


def is_path_store(store: str | os.PathLike[str]) -> bool:
    """Return whether `store` holds a regularization path. Raise `InputError` if it is not a store."""
    _, attributes = _locate_result(Location(store))
    return attributes.get("kind") == "path"


def list_finished_points(location: Location) -> list[int]:
    """Return the indices N, in increasing order, for which `points/N` is a finished result."""
    indices = sorted(int(name) for name in location.list_names(POINTS_GROUP) if name.isdigit())
    return [index for index in indices if is_finished(read_root_attributes(location / POINTS_GROUP / index))]


def _read_path(location: Location, attributes: dict[str, Any]) -> AlphaPath:
    """Return the finished results of the regularization path at `location`."""
    if attributes.get("kind") != "path":
        raise InputError(f"{location} holds a single result. Use open_result.")
    with location.translate_errors():
        indices = attributes["points"] if is_finished(attributes) else list_finished_points(location)
    results = tuple(resolve_result((location / POINTS_GROUP / index).url) for index in indices)
    failures = dict(attributes.get("failures", ()))
    return AlphaPath(results, failures, attributes.get("stopped", "it is unfinished"))


def open_path(store: str | os.PathLike[str]) -> AlphaPath:
    """Load the regularization path that `path` wrote, or is still writing, to a store.

    Parameters
    ----------
    store : str or path-like
        The store's path or fsspec URL.

    Returns
    -------
    AlphaPath
        The results that are finished so far. If the job has not finished, `stopped` says so.

    Raises
    ------
    InputError
        If the store does not exist, is damaged, has a newer format, or does not hold a path.

    Examples
    --------
    >>> import tempfile
    >>> import dcq_dask as dcq
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = dcq.path(dcq.datasets.chain(400, 4), alphas=[0.5, 0.45], store=f"{directory}/path.zarr")
    ...     path = dcq.open_path(f"{directory}/path.zarr")
    >>> path.alphas.tolist()
    [0.5, 0.45]
    """
    return _read_consistently(Location(store), _read_path)
