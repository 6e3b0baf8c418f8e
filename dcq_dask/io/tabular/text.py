"""Open a text file, which may be compressed, after checking its size against the limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import fsspec
import numpy as np

from dcq_dask.core import limits

BLOCK_BYTES = 2**20
MAX_CACHED_BYTES = 2**28  # Text up to this size is cached, so that it is fetched and decompressed only once.


class TextFile(NamedTuple):
    """An open text stream, and its number of lines."""

    stream: IO[str]
    line_count: int


def _count_byte(block: bytes, byte: bytes) -> int:
    """Count the occurrences of one `byte` in `block`. This is several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte))) if byte in block else 0


def _measure_text(stream: IO[bytes], subject: str) -> tuple[int, bytes | None]:
    """Return the line count of `stream`, and its content if that is at most `MAX_CACHED_BYTES`.

    The limits are checked while reading, because the size that a compressed file declares is unreliable.
    """
    cached_blocks: list[bytes] = []
    size = line_bytes = 0
    line_count = 1
    while block := stream.read(BLOCK_BYTES):
        size += len(block)
        line_count += max(_count_byte(block, b"\n"), _count_byte(block, b"\r"))
        last_break = max(block.rfind(b"\n"), block.rfind(b"\r"))
        line_bytes = line_bytes + len(block) if last_break < 0 else len(block) - last_break
        limits.TEXT_BYTES.check_size(size, subject)
        limits.LINE_BYTES.check_size(line_bytes, subject)
        limits.TEXT_CELLS.check_size(line_count, subject)
        if size <= MAX_CACHED_BYTES:
            cached_blocks.append(block)
    return line_count, b"".join(cached_blocks) if size <= MAX_CACHED_BYTES else None


@contextmanager
def open_text(file: str, subject: str, encoding: str, newline: str | None = None) -> Iterator[TextFile]:
    """Yield a seekable text stream of a path or URL, and its line count. `subject` names it in errors."""
    with fsspec.open(file, compression="infer", expand=False) as stream:
        line_count, content = _measure_text(stream, subject)
        if content is None:
            stream.seek(0)
        source = stream if content is None else io.BytesIO(content)
        yield TextFile(io.TextIOWrapper(source, encoding, newline=newline), line_count)
