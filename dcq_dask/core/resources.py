"""The memory and threads that are available to a job."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dcq_dask.core.errors import TooLargeError

USABLE_FRACTION = 0.8  # Dask pauses a worker at this fraction of its memory limit.
BASELINE_BYTES = 250_000_000  # A worker's interpreter and libraries.
CALLER_BYTES = 250_000_000  # The libraries for reading, storing and reporting, in the caller's process.
# Smaller allocations are not checked: querying the limit needs an import that takes longer than a small fit.
NEGLIGIBLE_BYTES = 32_000_000


def _iter_cgroup_limits(membership_file: Path, root: Path) -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's cgroups (v1 or v2) and their ancestors.

    Dask reads only the limit of the root cgroup, but a batch scheduler sets it on a nested one.
    """
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        cgroup_path = Path(cgroup.lstrip("/"))
        for directory in (cgroup_path, *cgroup_path.parents):
            v2_file = root / directory / "memory.max"
            v1_file = root / "memory" / directory / "memory.limit_in_bytes"
            for file in (v2_file, v1_file):
                text = file.read_text().strip() if file.exists() else ""
                if text.isdigit():
                    yield int(text)


@cache
def get_memory_limit() -> float:
    """Return the bytes that this process may use, within any limit of a container, batch job or shell."""
    from distributed.system import memory_limit as get_dask_limit

    return min([get_dask_limit(), *_iter_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


class Network(NamedTuple):
    """The speed of an exchange in which every worker sends a message to every other."""

    latency: float  # Its seconds if the messages are empty.
    bandwidth: float  # The bytes per second that each worker sends.


@dataclass(frozen=True)
class Capacity:
    """The memory and threads of a cluster's smallest worker, or of the current process.

    In the methods, `array_bytes` is the total size of the arrays that one process holds at once.
    """

    worker_memory_limit: float | None = None  # In bytes. None stands for the current process.
    threads_per_worker: int = 1
    worker_count: int = 1
    network: Network | None = None  # Measured only if a plan depends on it.

    @property
    def memory(self) -> float:
        """The memory limit of one process, in bytes."""
        return get_memory_limit() if self.worker_memory_limit is None else self.worker_memory_limit

    @property
    def slot_count(self) -> int:
        """The number of tasks that can run at once."""
        return self.threads_per_worker * self.worker_count

    def estimate_process_bytes(self, array_bytes: float) -> float:
        """Return the size of a process that holds `array_bytes`, including the interpreter and libraries."""
        return array_bytes + BASELINE_BYTES + (CALLER_BYTES if self.worker_memory_limit is None else 0)

    def compute_required_limit(self, array_bytes: float) -> float:
        """Return the smallest memory limit under which a process can hold `array_bytes` without pausing."""
        return self.estimate_process_bytes(array_bytes) / USABLE_FRACTION

    def fits_in_memory(self, array_bytes: float) -> bool:
        """Return whether one process can hold `array_bytes`."""
        if self.worker_memory_limit is None and array_bytes < NEGLIGIBLE_BYTES:
            return True
        return self.compute_required_limit(array_bytes) <= self.memory

    def compute_free_bytes(self, array_bytes: float) -> float:
        """Return the usable bytes that remain after `array_bytes`. Negative if those do not fit."""
        return USABLE_FRACTION * (self.memory - self.compute_required_limit(array_bytes))

    def require_memory(self, array_bytes: float, subject: str, hint: str) -> None:
        """Raise `TooLargeError` unless `array_bytes` fit.

        The message starts with `subject`, and `hint` completes the sentence "Provide more memory, or ...".
        """
        if not self.fits_in_memory(array_bytes):
            required_bytes = self.compute_required_limit(array_bytes)
            available_phrase = "the smallest worker has" if self.worker_count > 1 else "the limit is"
            raise TooLargeError(
                f"{subject} needs {required_bytes / 1e9:.1f} GB of memory, and {available_phrase} "
                f"{self.memory / 1e9:.1f} GB. Provide more memory, or {hint}."
            )


LOCAL_CAPACITY = Capacity()
