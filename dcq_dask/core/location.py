"""File access within a store's directory or URL. Credentials in a URL are redacted from all output."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

from dcq_dask.core.errors import InputError, JobError


class Location:
    """A directory, as an absolute local path or an fsspec URL.

    It holds no connection and does not depend on the working directory, so it can be sent to other
    processes. The methods take file and directory names relative to it.
    """

    def __init__(self, store: Any) -> None:
        if not isinstance(store, str | os.PathLike) or not os.fspath(store):
            raise InputError(f"store must be a path or a URL, not {store!r}.")
        from fsspec.core import split_protocol

        url = str(os.fspath(store))
        protocol, path = split_protocol(url)
        self.is_local = protocol in (None, "file", "local")
        self.url = os.path.realpath(os.path.expanduser(path)) if self.is_local else url.rstrip("/")

    def __repr__(self) -> str:
        return self.redact_credentials(self.url)

    def _split_query(self) -> tuple[str, str, str]:
        """Return the address, "?" and the query string. In a local path, "?" is an ordinary character."""
        return (self.url, "", "") if self.is_local else self.url.partition("?")

    def __truediv__(self, name: object) -> "Location":
        address, question_mark, query = self._split_query()
        return Location(f"{address}/{name}{question_mark}{query}")

    def list_parents(self) -> list["Location"]:
        """Return the parent directories, nearest first. Those of a URL end at its bucket or host."""
        if self.is_local:
            return [Location(parent) for parent in Path(self.url).parents]
        address, question_mark, query = self._split_query()
        protocol, separator, path = address.partition("://")
        prefixes = [path[: slash.start()] for slash in re.finditer(r"(?<=[^/])/", path)]
        return [
            Location(f"{protocol}{separator}{prefix}{question_mark}{query}") for prefix in reversed(prefixes)
        ]

    def overlaps(self, other: "Location") -> bool:
        """Return whether the two locations are equal, or one contains the other."""
        path = PurePath(self._split_query()[0])
        other_path = PurePath(other._split_query()[0])
        return path.is_relative_to(other_path) or other_path.is_relative_to(path)

    def redact_credentials(self, text: str) -> str:
        """Return `text` without this URL's user, password and query string, which may contain a token."""
        if self.is_local:
            return text
        address, _, query = self._split_query()
        user_info = address.partition("://")[2].rpartition("@")[0]
        password = user_info.partition(":")[2]
        query_values = re.findall(r"=([^&]+)", query)
        if user_info:
            text = text.replace(f"{user_info}@", "***@")
        for secret in (password, query, *query_values):
            if len(secret) > 5:  # A shorter string would match ordinary words.
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert file system exceptions to `JobError` if the disk is full, and otherwise to `InputError`.

        Each fsspec backend has its own exception types, whose messages may contain the URL's credentials.
        """
        try:
            yield
        except (InputError, JobError):
            raise
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise JobError(
                    f"There is no space left for the store {self}. Completed work is saved: free some "
                    "space, and run the same fit again to resume."
                ) from None
            raise InputError(f"Cannot use the store {self}: {self.redact_credentials(str(error))}") from None

    def _resolve(self, name: str) -> tuple[Any, str]:
        """Return the fsspec file system, and the path of `name` within it."""
        from fsspec import filesystem, url_to_fs

        if self.is_local:
            file_system = filesystem("file")
            root = Path(self.url).as_posix()
        else:
            file_system, root = url_to_fs(self.url)
        file_system.invalidate_cache()  # Other processes write to the store too.
        return file_system, f"{root}/{name}".rstrip("/")

    def list_names(self, directory: str = "") -> list[str]:
        """Return the entry names of `directory`: none if it is missing, and its own name if it is a file."""
        file_system, path = self._resolve(directory)
        try:
            entries = [entry.rstrip("/") for entry in file_system.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [entry.rpartition("/")[2] for entry in entries if entry != path or file_system.isfile(path)]

    def list_files(self, directory: str = "") -> list[str]:
        """Return the paths of all files under `directory`, recursively and relative to it."""
        file_system, path = self._resolve(directory)
        return [name.removeprefix(f"{path}/") for name in file_system.find(path)]

    def read(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        file_system, path = self._resolve(name)
        return bytes(file_system.cat_file(path))

    def write(self, name: str, content: bytes) -> None:
        """Write or replace the file `name` atomically."""
        file_system, path = self._resolve(name)
        if self.is_local:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            temporary_path = f"{path}.partial"
            try:
                file_system.pipe_file(temporary_path, content)
                os.replace(temporary_path, path)
            finally:
                Path(temporary_path).unlink(missing_ok=True)
        else:
            file_system.pipe_file(path, content)

    def create(self, name: str, content: bytes) -> None:
        """Create the file `name` exclusively: of concurrent callers, all but one get `FileExistsError`."""
        file_system, path = self._resolve(name)
        if "s3" not in file_system.protocol:  # On S3, `makedirs` would create the bucket.
            file_system.makedirs(path.rpartition("/")[0], exist_ok=True)
        with file_system.open(path, "xb") as file:
            file.write(content)

    def remove(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        file_system, path = self._resolve(name)
        with suppress(FileNotFoundError):
            file_system.rm_file(path)  # `rm` would interpret some names as glob patterns.

    def remove_if_empty(self, directory: str) -> None:
        """Delete `directory` if it is local and empty. Object stores have no empty directories."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(os.path.join(self.url, directory))
