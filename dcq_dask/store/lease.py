"""The lease that keeps a job's claim on a store alive, with a heartbeat thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from dcq_dask.core.errors import InputError, JobCancelledError, JobError
from dcq_dask.core.events import Event
from dcq_dask.core.location import Location
from dcq_dask.store.claims import Claim, JobState, read_latest_claim, remove_job_files

HEARTBEAT_INTERVAL = 2.0  # Seconds.


class Lease:
    """A claim whose file a daemon thread rewrites until `release` or `record_failure` is called.

    If the heartbeat finds that the job was cancelled or superseded, it calls `on_loss` with the error.
    """

    def __init__(self, location: Location, claim: Claim) -> None:
        self.location = location
        self.claim = claim
        self.detail = ""  # The progress message for the next heartbeat.
        self.on_loss: Callable[[JobError], None] = lambda _: None
        self._lock = threading.RLock()
        self._ended = threading.Event()
        threading.Thread(target=self._run_heartbeat, name="dcq-heartbeat", daemon=True).start()

    def record_progress(self, event: Event) -> None:
        """Set the progress message that the next heartbeat writes."""
        self.detail = f"{event}, after {event.seconds:.0f} s."

    @contextmanager
    def require_claim(self) -> Iterator[None]:
        """Guard an access to the store: raise `JobError` on entry unless this claim is still in force.

        File system errors in the block are translated. The block holds no lock, so the heartbeat continues
        during a long write.
        """
        with self.location.translate_errors():
            latest = None if self._ended.is_set() else read_latest_claim(self.location)
            if not latest or (latest.job, latest.number) != (self.claim.job, self.claim.number):
                subject = f"The job that was writing to the store {self.location}"
                if latest and latest.state == "cancelled":
                    raise JobCancelledError(f"{subject} was cancelled.")
                raise JobError(f"{subject} has lost its claim.")
            yield

    def _write_claim(self, state: JobState, detail: str) -> None:
        """Rewrite the claim file with this `state` and `detail`, and the current time."""
        with self._lock, self.require_claim():
            updated = replace(self.claim, state=state, beat=time.time(), detail=detail)
            with suppress(OSError):  # If the disk is full, the job's next write reports it.
                self.location.write(updated.file, updated.content)
                return
            if state != "running":  # The unchanged file would show the job as still running.
                self.location.remove(updated.file)

    def _run_heartbeat(self) -> None:
        while not self._ended.wait(HEARTBEAT_INTERVAL):
            try:
                self._write_claim("running", self.detail)
            except JobError as error:
                if not self._ended.is_set():
                    self.on_loss(error)
                return
            except InputError:  # The store may be reachable again by the next write.
                continue

    @contextmanager
    def _stop_heartbeat_after(self) -> Iterator[None]:
        """Run a final update of the claim, then stop the heartbeat.

        Errors are ignored: a claim that cannot be updated has been superseded, or will time out.
        """
        with self._lock:
            with suppress(JobError, InputError):
                yield
            self._ended.set()

    def record_failure(self, state: JobState, detail: str) -> None:
        """End the lease, and leave the final `state` and the message `detail` in the claim file."""
        with self._stop_heartbeat_after():
            self._write_claim(state, self.location.redact_credentials(detail))

    def release(self, names: list[str]) -> None:
        """End the lease, and remove the files `names`, which should end with the claim file."""
        with self._stop_heartbeat_after(), self.require_claim():
            remove_job_files(self.location, names)
