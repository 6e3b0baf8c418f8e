"""The claim files that give one job at a time the right to write to a store, and that report its state.

Claims are the files `job/claim-N.json`, of which the highest N is in force. A job acquires the store by
creating the next file, which is an exclusive operation. The holder rewrites its file as a heartbeat, and
checks for a higher number before every write.
"""

import json
import os
import re
import socket
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import psutil

from dcq_dask.core.errors import InputError
from dcq_dask.core.location import Location

JOB_DIRECTORY = "job"
HEARTBEAT_TIMEOUT = 20.0  # Seconds without a heartbeat, after which a job is considered dead.
ACTIVE_STATES = ("queued", "running")
POLL_INTERVAL = 0.25  # Seconds.
MAX_READ_ATTEMPTS = 4

JobState = Literal["queued", "running", "interrupted", "failed", "cancelled"]


def _identify_current_process() -> list[Any]:
    return [socket.gethostname(), os.getpid(), psutil.Process().create_time()]


@dataclass(frozen=True)
class Claim:
    """The content of a claim file. The field names are its JSON keys."""

    job: str  # The job's ID.
    number: int
    state: JobState
    process: list[Any] = field(default_factory=_identify_current_process)  # [host, PID, creation time]
    beat: float = field(default_factory=time.time)  # The Unix time of the latest heartbeat.
    detail: str = ""  # The latest progress message, or the error.

    @property
    def file(self) -> str:
        """The path of the claim file, relative to the store."""
        return f"{JOB_DIRECTORY}/claim-{self.number}.json"

    @property
    def content(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def host(self) -> str:
        return self.process[0]

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def is_running_locally(self) -> bool:
        return self.state == "running" and self.host == socket.gethostname()

    @property
    def is_heartbeat_stale(self) -> bool:
        """Whether the heartbeat has timed out by the local clock, which may be skewed from the writer's."""
        return time.time() - self.beat > HEARTBEAT_TIMEOUT

    def is_known_dead(self) -> bool:
        """Return whether the claim is from this host, and its heartbeat is stale or its process exited."""
        host, pid, creation_time = self.process
        if host != socket.gethostname():
            return False
        if self.is_heartbeat_stale or self.state != "running":
            return self.is_heartbeat_stale
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            return abs(process.create_time() - creation_time) > 2  # Another process has reused the PID.
        except psutil.NoSuchProcess:
            return True


def get_latest_claim_number(location: Location) -> int:
    """Return the highest number of any claim file, or 0 if there is none."""
    matches = (re.fullmatch(r"claim-(\d+)\.json", name) for name in location.list_names(JOB_DIRECTORY))
    return max((int(match[1]) for match in matches if match), default=0)


def read_latest_claim(location: Location) -> Claim | None:
    """Return the claim that is in force, or None if there is none.

    Its state is "interrupted" if its file stays unreadable, or if it was running and is known to be dead.
    """
    for _ in range(MAX_READ_ATTEMPTS):
        number = get_latest_claim_number(location)
        if not number:
            return None
        placeholder = Claim("", number, "interrupted")
        try:
            claim = Claim(**json.loads(location.read(placeholder.file)))
        except (FileNotFoundError, ValueError):  # The file is being created or removed, or the disk was full.
            time.sleep(POLL_INTERVAL)
            continue
        if claim.state == "running" and claim.is_known_dead():
            return replace(claim, state="interrupted")
        return claim
    return placeholder


def _make_busy_error(location: Location, holder: Claim | None) -> InputError:
    host_clause = f", from {holder.host}" if holder else ""
    return InputError(
        f"Another job is writing to the store {location}{host_clause}. Wait for it, stop it with "
        "`dcq cancel`, or choose another path."
    )


def wait_for_heartbeat_timeout(location: Location, claim: Claim) -> bool:
    """Poll `claim`. Return False once it changes, or True if it is unchanged for `HEARTBEAT_TIMEOUT` seconds.

    This uses only the local monotonic clock, so it is valid for a claim from another host.
    """
    start_time = time.monotonic()
    while read_latest_claim(location) == claim:
        if time.monotonic() - start_time > HEARTBEAT_TIMEOUT:
            return True
        time.sleep(POLL_INTERVAL)
    return False


def require_no_active_job(location: Location) -> Claim | None:
    """Return the latest claim, if any, once its job has ended. Raise `InputError` if the job is active.

    For a queued job, or a job on another host, this blocks for up to `HEARTBEAT_TIMEOUT` seconds.
    """
    claim = read_latest_claim(location)
    if not claim or not claim.is_active or claim.is_known_dead():
        return claim
    if not claim.is_running_locally and wait_for_heartbeat_timeout(location, claim):
        return claim
    claim = read_latest_claim(location)  # The job may have ended in the meantime.
    if claim and claim.is_active:
        raise _make_busy_error(location, claim)
    return claim


def create_next_claim(location: Location, previous: Claim | None, job: str, state: JobState) -> Claim:
    """Create and return the claim that follows `previous`. Raise `InputError` if another job did so first."""
    claim = Claim(job, previous.number + 1 if previous else 1, state)
    try:
        location.create(claim.file, claim.content)
    except FileExistsError:
        if get_latest_claim_number(location) < claim.number:
            raise  # No such claim exists, so a parent directory of the file is a regular file.
        raise _make_busy_error(location, None) from None
    return claim


def remove_job_files(location: Location, names: list[str]) -> None:
    """Remove the files `names` in order, then the job directory and the store's directory if empty."""
    for name in names:
        location.remove(name)
    location.remove_if_empty(JOB_DIRECTORY)
    location.remove_if_empty("")
