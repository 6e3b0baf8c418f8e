"""Atomic writing of exports and reports, and the checks that they replace no input and no part of a store."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dcq_dask.core.errors import InputError
from dcq_dask.results.result import Result

_MATRIX_LABEL_FILES = ("features.tsv", "genes.tsv", "barcodes.tsv")


def _list_input_paths(sources: Iterable[str]) -> list[Path]:
    """Return the existing `sources`, and the lists of genes and barcodes that are read with a matrix.mtx."""
    paths = []
    for source in sources:
        paths.append(Path(source))
        prefix, matrix_name, _ = source.rpartition("matrix.mtx")
        if matrix_name:
            paths += [
                Path(f"{prefix}{name}{suffix}") for name in _MATRIX_LABEL_FILES for suffix in ("", ".gz")
            ]
    return list(filter(os.path.exists, paths))


def reject_unsafe_output(sources: Iterable[str], file: str | os.PathLike[str]) -> None:
    """Raise `InputError` if `file` is one of `sources`, or is inside one of them or inside a Zarr store."""
    target = Path(file).expanduser()
    parents = list(filter(os.path.exists, target.parent.resolve().joinpath(target.name).parents))
    for parent in parents:
        if any(os.path.exists(parent / marker) for marker in ("zarr.json", ".zgroup", ".zarray")):
            raise InputError(f"{target} is inside the Zarr store {parent}. Choose a path outside it.")
    for source in _list_input_paths(sources):
        if os.path.exists(target) and target.samefile(source):
            raise InputError(f"{target} is an input of this fit. Choose another name.")
        if any(map(source.samefile, parents)):
            raise InputError(f"{target} is inside {source}, an input of this fit. Choose a path outside it.")


def reject_unsafe_result_output(result: Result, file: str | os.PathLike[str]) -> None:
    """Raise `InputError` if `file` would replace an input of `result` or lies in a Zarr store."""
    reject_unsafe_output(result.sources, file)


@contextmanager
def write_atomically(file: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `file` if the block completes without an exception.

    Raise `InputError` if `file` is a directory, if it exists and `overwrite` is false, or on an `OSError`.
    """
    target = Path(file).expanduser()
    if os.path.isdir(target):
        raise InputError(f"{target} is a directory. Choose another name.")
    if target.exists() and not overwrite:
        raise InputError(
            f"{target} exists. Choose another name, or replace it with overwrite=True (--overwrite)."
        )
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".dcq-") as temporary_directory:
            temporary_path = Path(temporary_directory, target.name)
            yield temporary_path
            os.replace(temporary_path, target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}.") from None
