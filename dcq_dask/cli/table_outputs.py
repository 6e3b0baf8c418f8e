"""The two output tables of `dcq compare` and `dcq bootstrap`, which must replace no input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dcq_dask.api.export import TABLE_SUFFIXES
from dcq_dask.core.errors import InputError
from dcq_dask.io.read import resolve_files
from dcq_dask.io.samples import is_file
from dcq_dask.store.atomic_write import reject_unsafe_output, write_atomically


def list_input_files(inputs: Any, options: dict[str, Any]) -> list[str]:
    """Return the files that INPUT... names, and those that any option names, such as --confounds."""
    sources = [*inputs.values()] if isinstance(inputs, dict) else [inputs]
    sources += filter(is_file, options.values())
    return [file for source in sources for file in resolve_files(source)]


@contextmanager
def open_table_outputs(
    file: str, infix: str, input_files: list[str], overwrite: bool
) -> Iterator[tuple[Path, Path]]:
    """Yield temporary paths for `file`, such as out.csv, and for a second table, such as out.`infix`.csv.

    Enter this before the computation, so that an unusable path is reported first.
    """
    suffix = next((suffix for suffix in TABLE_SUFFIXES if file.lower().endswith(suffix)), None)
    if not suffix:
        raise InputError(f"The file name in --out must end in one of {', '.join(TABLE_SUFFIXES)}.")
    second_file = f"{file[: -len(suffix)]}.{infix}{suffix}"
    for output_file in (file, second_file):
        reject_unsafe_output(input_files, output_file)
    with write_atomically(file, overwrite) as path, write_atomically(second_file, overwrite) as second_path:
        yield path, second_path
