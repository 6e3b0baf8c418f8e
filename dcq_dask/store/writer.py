"""Writing of a fit to its store, stage by stage. Only the job's driver process writes."""

import io
import os
import socket
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.location import Location
from dcq_dask.results.joint import Joint
from dcq_dask.results.path import AlphaPath
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.store import migrations, owned_files, serialization
from dcq_dask.store.atomic_replace import commit_staged_result, get_current_location, get_staging_location
from dcq_dask.store.claims import JOB_DIRECTORY, Claim, JobState, create_next_claim, require_no_active_job
from dcq_dask.store.layout import (
    FORMAT,
    POINTS_GROUP,
    VERSION,
    is_finished,
    open_root,
    read_array,
    read_matrix,
    read_root_attributes,
    write_root,
)
from dcq_dask.store.lease import Lease
from dcq_dask.store.nesting import reject_nested_store
from dcq_dask.store.reader import list_finished_points, open_result

Record: TypeAlias = dict[str, Any]  # The named arrays of a solved block or a checkpoint.

_OVERWRITE_HINT = "Choose another path, or replace it with overwrite=True (--overwrite)."


def _list_job_files(location: Location) -> list[str]:
    """Return the paths of the claims and records in the job directory, including temporary files."""
    return [
        f"{JOB_DIRECTORY}/{name}"
        for name in location.list_names(JOB_DIRECTORY)
        if owned_files.JOB_FILE_PATTERN.fullmatch(name)
    ]


def _check_writable(location: Location, overwrite: bool) -> bool:
    """Raise `InputError` unless a job may write to `location`. Return whether it holds a finished result."""
    attributes = read_root_attributes(get_current_location(location))
    if not attributes:
        has_only_job_entries = set(location.list_names()) <= {JOB_DIRECTORY, "zarr.json.partial"}
        if has_only_job_entries and len(location.list_names(JOB_DIRECTORY)) == len(_list_job_files(location)):
            return False
        raise InputError(
            f"{location} exists, and is not a store that dcq-dask has written, so not even overwrite "
            "replaces it. Choose another path."
        )
    if is_finished(attributes) and not overwrite:
        raise InputError(f"The store {location} exists. {_OVERWRITE_HINT}")
    owned_files.reject_foreign_arrays(location)
    return is_finished(attributes)


def claim_store(location: Location, overwrite: bool, job: str, state: JobState) -> Claim:
    """Claim `location` for the job with the ID `job`. Raise `InputError` if it is busy or not writable."""
    with location.translate_errors():
        reject_nested_store(location)
        previous_claim = require_no_active_job(location)
        _check_writable(location, overwrite)
        return create_next_claim(location, previous_claim, job, state)


class Store:
    """The writer of one job's store, under the lease of a claim from `claim_store`.

    A job calls `resume`, then `begin`, then writes records and blocks, and ends with `finish`, `finish_path`
    or `finish_joint`. As a context manager, it removes the job's files on success, and otherwise records the
    failure in the claim. A `detached` job has no caller to raise to, so it records even an early failure.
    """

    def __init__(self, location: Location, overwrite: bool, claim: Claim, detached: bool = False) -> None:
        self.location = location
        self.lease = Lease(location, claim)
        self.problem = (
            ""  # The key of the problem that is being solved. Each record stores its problem's key.
        )
        self.slots = 0  # The number of task slots to plan for.
        self._overwrite = overwrite
        self._detached = detached
        self._target = location  # Where the result is written: the staging location, if it replaces another.
        self._identity: dict[str, Any] = {}
        self._is_resuming = False
        self._has_begun = False
        self._has_unkeyed_records = False

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        claim_file = self.lease.claim.file
        if error is None:
            # The claim is removed last, so that no other job starts during the removal.
            other_files = [name for name in _list_job_files(self.location) if name != claim_file]
            self.lease.release([*other_files, claim_file])
        elif not (self._has_begun or self._detached):  # The caller sees the error, and nothing was written.
            self.lease.release([claim_file])
        elif isinstance(error, Exception):
            self.lease.record_failure("failed", str(error) or type(error).__name__)
        else:
            self.lease.record_failure("interrupted", self.lease.detail)

    def resume(self, identity: dict[str, Any], slots: int) -> None:
        """Decide whether this job resumes an unfinished fit in the store, and set `self.slots`.

        It resumes if `identity`, the values that determine the result, equals the stored one. It then uses
        the stored number of task slots instead of `slots`, so that its plan is the same. If the identities
        differ and the store has finished work, raise `InputError` unless `overwrite` is set.
        """
        with self.lease.require_claim():
            has_result = _check_writable(self.location, self._overwrite)
            if has_result:
                commit_staged_result(self.location)
                self._target = get_staging_location(self.location)
            attributes = read_root_attributes(self._target)
            stored_identity = migrations.migrate_identity(attributes)
            changed_names = [
                name for name in identity | stored_identity if identity.get(name) != stored_identity.get(name)
            ]
            if attributes and changed_names and not self._overwrite and self._has_finished_work(attributes):
                raise InputError(
                    f"The store {self.location} holds an unfinished fit that differs from this one in: "
                    f"{format_list(changed_names)}. To resume it, restore those values. {_OVERWRITE_HINT}"
                )
        self._identity = identity
        self._is_resuming = not changed_names
        self.slots = int(attributes["slots"]) if self._is_resuming else slots
        # Records of format 1 have no problem key. They all belong to the current problem, unless the stored
        # selection of alpha was lost.
        is_format_1 = self._is_resuming and attributes["version"] == 1
        self._has_unkeyed_records = is_format_1 and bool(not identity["rule"] or self.read_selection())

    def _has_finished_work(self, attributes: dict[str, Any]) -> bool:
        """Return whether the unfinished fit with these root attributes has records, blocks or points."""
        return bool(
            self._list_record_files() or attributes.get("problem") or list_finished_points(self._target)
        )

    def _make_initial_attributes(self) -> dict[str, Any]:
        """Return the root attributes of a store that this job has just started."""
        writer = {
            "job": self.lease.claim.job,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        return {"format": FORMAT, "version": VERSION, "stage": "started", "writer": writer}

    def begin(self, problem: str, kind: str = "result") -> None:
        """Set the current problem's key. The first call also writes the root metadata, with this `kind`.

        That call deletes any unfinished fit in the store, unless this job resumes it.
        """
        self.problem = problem
        if self._has_begun:
            return
        if self._has_unkeyed_records:
            for name, record in self._read_all_records().items():
                record.pop("problem", None)
                self.write_record(name, record)
        with self.lease.require_claim():
            attributes = self._make_initial_attributes() | {"kind": kind, "slots": self.slots}
            self._has_begun = True
            if not self._is_resuming:
                # The root has no identity until the old files are gone, so that no fit can resume from them.
                write_root(self._target, attributes)
                owned_files.remove_files(self.location, self._list_record_files())
                owned_files.remove_entries(self._target)
            stored_problem = read_root_attributes(self._target).get("problem")
            write_root(self._target, attributes | {"identity": self._identity, "problem": stored_problem})

    def _list_record_files(self) -> list[str]:
        return [name for name in _list_job_files(self.location) if name.endswith(".npz")]

    def write_record(self, name: str, record: Record) -> None:
        """Write `record`, with the current problem's key, to `job/NAME.npz`.

        An .npz file has checksums, and takes a tenth of the time of the equivalent Zarr arrays to write.
        """
        buffer = io.BytesIO()
        np.savez(buffer, problem=self.problem, **record)
        with self.lease.require_claim():
            self.location.write(f"{JOB_DIRECTORY}/{name}.npz", buffer.getvalue())

    def remove_records(self, names: list[str]) -> None:
        """Remove the records with these names, where they exist."""
        with self.lease.require_claim():
            files = [file for file in self._list_record_files() if PurePosixPath(file).stem in names]
            owned_files.remove_files(self.location, files)

    def _read_all_records(self) -> dict[str, Record]:
        """Return every record by name. A corrupt record is skipped, so that its work is repeated."""
        records = {}
        with self.lease.require_claim():
            for file in self._list_record_files():
                with suppress(zipfile.BadZipFile, EOFError, ValueError):
                    buffer = io.BytesIO(self.location.read(file))
                    records[PurePosixPath(file).stem] = dict(np.load(buffer))
        return records

    def read_records(self, problem: str) -> dict[str, Record]:
        """Return the records of the problem with this key, by name. Those of a different fit are ignored."""
        records = self._read_all_records() if self._is_resuming or self._has_begun else {}
        return {name: record for name, record in records.items() if str(record.get("problem")) == problem}

    @contextmanager
    def _open_root(self, *replaced_entries: str) -> Iterator[Any]:
        """Check the claim, remove the `replaced_entries`, and yield the result's root group for writing."""
        with self.lease.require_claim():
            if replaced_entries:
                owned_files.remove_entries(self._target, *replaced_entries)
            yield open_root(self._target, "r+")

    def write_selection(self, selection: Selection) -> None:
        """Write the selection of alpha, so that a resumed job does not repeat the search."""
        with self._open_root("selection") as root:
            serialization.write_selection(root, selection)

    def read_selection(self) -> Selection | None:
        """Return the selection of the fit that this job resumes, or None if it has no complete one."""
        if not self._is_resuming:
            return None
        with self._open_root() as root, suppress(KeyError, ValueError):  # It was partly written or removed.
            return serialization.read_selection(root)
        return None

    def write_blocks(self, block_precision: sparse.csr_array, labels: Indices) -> None:
        """Write Θ̄ and the block labels. The root attribute "problem", set last, marks them as complete."""
        with self.lease.require_claim():
            attributes = read_root_attributes(self._target)
            write_root(self._target, attributes | {"problem": None})
        with self._open_root(*serialization.BLOCK_ENTRIES) as root:
            serialization.write_blocks(root, block_precision, labels)
            write_root(self._target, attributes | {"stage": "blocks", "problem": self.problem})

    def read_blocks(self, labels: Indices) -> sparse.csr_array | None:
        """Return the stored Θ̄, or None unless it is intact and matches this problem and these `labels`."""
        with self._open_root() as root, suppress(KeyError, ValueError, RuntimeError):
            is_current_problem = root.attrs.get("problem") == self.problem
            if is_current_problem and np.array_equal(read_array(root, "labels"), labels):
                return read_matrix(root, "block_precision")
        return None

    def _commit(self, attributes: dict[str, Any]) -> None:
        """Add the final root `attributes`, which mark the store as finished, and replace any old result."""
        with self.lease.require_claim():
            write_root(self._target, read_root_attributes(self._target) | attributes)
            commit_staged_result(self.location)

    def finish(self, result: Result) -> None:
        """Write the entries of `result` that `write_blocks` did not, then mark the store as finished."""
        with self.lease.require_claim():
            stale_files = [
                name
                for name in owned_files.list_result_files(self._target)
                if not name.startswith(serialization.BLOCK_ENTRIES)
            ]
            owned_files.remove_files(self._target, stale_files)
            attributes = serialization.write_final_entries(open_root(self._target, "r+"), result)
        self._commit(attributes)

    def read_point(self, index: int) -> Result | None:
        """Return the result at `points/INDEX`, or None if it is not finished."""
        with self.lease.require_claim():
            point_location = self._target / POINTS_GROUP / index
            if not is_finished(read_root_attributes(point_location)):
                return None
            return open_result(point_location.url)

    def write_point(self, index: int, result: Result) -> None:
        """Write one result of a path or a joint fit as a complete nested store at `points/INDEX`."""
        with self.lease.require_claim():
            write_root(self._target / POINTS_GROUP, {})
            point_location = self._target / POINTS_GROUP / index
            attributes = self._make_initial_attributes()
            write_root(point_location, attributes)
            owned_files.remove_entries(point_location)
            root = open_root(point_location, "r+")
            serialization.write_blocks(root, result.block_precision, result.labels)
            write_root(point_location, attributes | serialization.write_final_entries(root, result))

    def finish_path(self, path: AlphaPath, point_indices: list[int]) -> None:
        """Mark the store as a finished path, whose results `write_point` wrote at `point_indices`."""
        failures = list(path.failures.items())
        self._commit(
            {"points": point_indices, "failures": failures, "stopped": path.stopped, "stage": "finished"}
        )

    def finish_joint(self, joint: Joint) -> None:
        """Write the result of each group, then mark the store as a finished joint fit."""
        for index, result in enumerate(joint.values()):
            self.write_point(index, result)
        attributes = {
            "groups": list(joint),
            "terms": joint.terms._asdict(),
            "coupling_term": joint.coupling_term,
        }
        self._commit(attributes | {"stage": "finished"})
