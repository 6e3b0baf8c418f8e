"""Check the size of a binary table or array from its metadata, before its content is loaded."""

import math
import re
import zipfile
from typing import IO

import numpy as np
from fsspec.core import url_to_fs

from dcq_dask.core import limits

_HEAD_BYTES = 4096  # A worksheet states its range within this many leading bytes.
_BLOCK_BYTES = 2**20


def read_parquet_shape(file: str, subject: str) -> tuple[int, int]:
    """Return the row and column counts of a Parquet file or directory. Raise if they exceed the limits."""
    from pyarrow import dataset

    file_system, path = url_to_fs(file)
    table = dataset.dataset(path, filesystem=file_system, format="parquet")
    fragments = [fragment.metadata for fragment in table.get_fragments()]
    row_count = sum(metadata.num_rows for metadata in fragments)
    column_count = len(table.schema)
    row_groups = (
        metadata.row_group(index) for metadata in fragments for index in range(metadata.num_row_groups)
    )
    limits.DENSE_VALUES.check_size(row_count * column_count, subject)
    limits.DENSE_VALUES.check_size(sum(group.total_byte_size for group in row_groups) // 8, subject)
    return row_count, column_count


def read_npz_shapes(archive: zipfile.ZipFile) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in an .npz archive, reading only the array headers."""
    shapes = {}
    for name in archive.namelist():
        if not name.endswith(".npy"):
            continue
        with archive.open(name) as member:
            if np.lib.format.read_magic(member) == (1, 0):
                header = np.lib.format.read_array_header_1_0(member)
            else:
                header = np.lib.format.read_array_header_2_0(member)
        shapes[name.removesuffix(".npy")] = header[0]
    return shapes


def check_array_size(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...]) -> None:
    """Raise `TooLargeError` if an .npz array exceeds the limit, by its shape or its uncompressed size."""
    float64_count = archive.getinfo(f"{name}.npy").file_size // 8
    limits.DENSE_VALUES.check_size(max(math.prod(shape), float64_count), f"The array {name}")


def _parse_column_letters(letters: bytes) -> int:
    """Return the one-based number of a spreadsheet column, such as 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(letters[::-1]))


def _count_excel_cells(sheet: IO[bytes]) -> int:
    """Count the cells from A1 to the far corner of the declared range, or else of the actual cells."""
    block = sheet.read(_HEAD_BYTES)
    if corner := re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', block):
        return _parse_column_letters(corner[1]) * int(corner[2])
    height = width = 0
    while block:
        if cells := re.findall(rb' r="([A-Z]+)(\d+)"', block):
            width = max(width, *map(_parse_column_letters, {letters for letters, _ in cells}))
            height = max(height, int(cells[-1][1]))
        next_block = sheet.read(_BLOCK_BYTES)
        # The overlap finds a cell reference that spans two blocks.
        block = block[-_HEAD_BYTES:] + next_block if next_block else b""
    return height * width


def _count_open_document_cells(sheet: bytes) -> int:
    """Count the cells of an ODS sheet from A1 to the last row and column that have a value.

    One XML element may represent many repeated rows or cells.
    """
    row_count = height = width = 0
    for row in re.split(rb"<table:table-row\b(?!-)", sheet)[1:]:
        repeated = re.match(rb'[^>]*number-rows-repeated="(\d+)"', row)
        row_count += int(repeated[1]) if repeated else 1
        last_value_offset = row.rfind(b"office:value-type")
        if last_value_offset >= 0:
            filled = row[: row.find(b">", last_value_offset)]
            repeats = re.findall(rb'number-columns-repeated="(\d+)"', filled)
            width = max(width, filled.count(b"<table:table-cell") + sum(int(count) - 1 for count in repeats))
            height = row_count
    return height * width


def check_workbook_size(stream: IO[bytes]) -> None:
    """Raise `TooLargeError` if a ZIP-based workbook exceeds the limits, and rewind `stream`.

    A sheet is loaded as a full rectangle, so a single distant cell costs as much as a table that extends to
    it.
    """
    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            limits.TEXT_BYTES.check_size(
                sum(member.file_size for member in archive.infolist()), "The workbook"
            )
            cell_count = 0
            for name in archive.namelist():
                if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                    with archive.open(name) as member:
                        cell_count += _count_excel_cells(member)
                elif name == "content.xml":
                    cell_count += sum(
                        map(_count_open_document_cells, archive.read(name).split(b"</table:table>"))
                    )
            limits.OBJECT_CELLS.check_size(cell_count, "The workbook")
    stream.seek(0)
