"""Project the speed of one fit on more threads or workers than this machine has cores.

The fit runs once in this process, and the CPU time of each work item and task is recorded. A phase is a set
of items that could run at once. Its projected time is that of a greedy schedule, and all other time is
serial. Between workers, a phase ends with an exchange of messages, which adds their bytes over the bandwidth.

The projection ignores memory bandwidth, the GIL and the time to wake a thread, so it is an upper bound.
"""

import heapq
import pickle
import threading
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import click
import numpy as np

import dcq_dask as dcq
from dcq_dask.core.threads import ThreadPool
from dcq_dask.execution.communicator import ActorCommunicator
from workflows import cases
from workflows.scaling.in_process import InProcessCluster, simulate_workers

ITEMS_PER_CALL = 4  # A kernel's items are timed in groups if there are many, because a call has an overhead.
MAX_SINGLY_TIMED_ITEMS = 500


@dataclass
class Phase:
    """Work items that are independent of one another."""

    name: str
    seconds: list[float] = field(default_factory=list)
    sent_bytes: list[int] = field(default_factory=list)  # By worker, if the phase ends with an exchange.

    def project_seconds(self, slot_count: int) -> float:
        """Return the time in which `slot_count` threads finish, if each idle one takes the next item."""
        finish_times = [0.0] * slot_count
        for seconds in self.seconds:
            heapq.heapreplace(finish_times, finish_times[0] + seconds)
        return max(finish_times)


def get_function_name(function) -> str:
    """Return the name of `function`, or of the function that it partially applies."""
    while hasattr(function, "func"):
        function = function.func
    return function.__qualname__.replace(".<locals>", "")


class Recorder:
    """The phases of one fit. Its methods replace those of the pool, the executor and the communicator."""

    def __init__(self):
        self.phases: list[Phase] = []
        self._open_phases: dict[tuple, Phase] = {}
        self._lock = threading.Lock()
        self._state = threading.local()
        self.fetch_count = 0

    def _record_item(self, key: tuple, name: str) -> Phase:
        """Add this thread's CPU time since its last item to the phase `key`."""
        with self._lock:
            if key not in self._open_phases:
                self._open_phases[key] = Phase(name)
                self.phases.append(self._open_phases[key])
            phase = self._open_phases[key]
            phase.seconds.append(time.thread_time() - self._state.start_time)
        self._state.start_time = time.thread_time()
        return phase

    def map(self, pool, function, items):
        """Replace `ThreadPool.map`."""
        phase = Phase(get_function_name(function))
        values = []
        for item in items:
            start_time = time.thread_time()
            values.append(function(item))
            phase.seconds.append(time.thread_time() - start_time)
        if pool.size > 1:
            self.phases.append(phase)
            self._state.start_time = getattr(self._state, "start_time", 0) + sum(phase.seconds)
        return values

    def run_queue(self, pool, function, item_count, *arguments):
        """Replace `ThreadPool.run_queue`."""
        group_size = ITEMS_PER_CALL if item_count > MAX_SINGLY_TIMED_ITEMS else 1
        group_size = group_size if pool.size > 1 else max(item_count, 1)
        starts = range(0, item_count, group_size)
        queues = [np.array([start, min(start + group_size, item_count)]) for start in starts]
        self.map(pool, partial(function, *arguments), queues)

    def run_task(self, name, function, *inputs):
        """Run a task. Those with the same name in one call of `fetch` form a phase."""
        self._state.start_time = time.thread_time()
        value = function(*inputs)
        self._record_item((self.fetch_count, name), name)
        return value

    def exchange(self, original, communicator, messages):
        """Wrap `ActorCommunicator.exchange`."""
        phase = self._record_item((self.fetch_count, communicator._call_count), "before an exchange")
        remote_messages = [message for rank, message in enumerate(messages) if rank != communicator.rank]
        phase.sent_bytes.append(sum(map(count_bytes, remote_messages)))
        received = original(communicator, messages)
        self._state.start_time = time.thread_time()
        return received


def count_bytes(message) -> int:
    """Return the size of the pickled `message`, without copying its arrays."""
    buffers = []
    return len(pickle.dumps(message, 5, buffer_callback=buffers.append)) + sum(
        b.raw().nbytes for b in buffers
    )


def record_fit(samples: np.ndarray, alpha: float, thread_count: int, worker_count: int, **options):
    """Fit as if there were `worker_count` workers of `thread_count` threads.

    Return the result, the phases, and the CPU seconds of the whole process.
    """
    recorder = Recorder()

    class RecordingExecutor(InProcessCluster):
        def create_task(self, name, function, *inputs, spread=False):
            return super().create_task(name, partial(recorder.run_task, name, function), *inputs)

        def fetch(self, *handles, on_result=None):
            recorder.fetch_count += 1
            return super().fetch(*handles, on_result=on_result)

    exchange = ActorCommunicator.exchange
    with (
        simulate_workers(worker_count, RecordingExecutor),
        mock.patch.object(ThreadPool, "map", lambda *arguments: recorder.map(*arguments)),
        mock.patch.object(ThreadPool, "run_queue", lambda *arguments: recorder.run_queue(*arguments)),
        mock.patch.object(
            ActorCommunicator, "exchange", lambda *arguments: recorder.exchange(exchange, *arguments)
        ),
    ):
        start_time = time.process_time()
        result = dcq.fit(samples, alpha, n_threads=thread_count, client=False, **options)
        cpu_seconds = time.process_time() - start_time
    return result, recorder.phases, cpu_seconds


def print_phases(phases: list[Phase], slot_count: int) -> None:
    """Print the totals of each kind of phase that takes at least 0.01 s."""
    by_name = defaultdict(list)
    for phase in phases:
        by_name[phase.name].append(phase)
    click.echo(
        f"{'Phase':52} {'Count':>6} {'CPU s':>8} {'Longest ms':>11} {'Projected s':>12} {'Sent MB':>8}"
    )
    for name, group in by_name.items():
        seconds = [item for phase in group for item in phase.seconds]
        projected = sum(phase.project_seconds(slot_count) for phase in group)
        sent_mb = sum(sum(phase.sent_bytes) for phase in group) / 1e6
        if sum(seconds) >= 0.01:
            click.echo(
                f"{name[-52:]:52} {len(group):6} {sum(seconds):8.2f} {1e3 * max(seconds):11.1f} "
                f"{projected:12.2f} {sent_mb:8.0f}"
            )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("case")
@click.argument("alpha", type=float)
@click.option("--data", type=click.Path(exists=True, path_type=Path))
@click.option("--threads", default=1, help="The threads of one process.")
@click.option("--workers", default=1, help="Workers of one thread each, for a spread refinement.")
@click.option("--gigabits", default=10.0, help="Each worker's bandwidth, per second.")
@click.option("--latency", default=0.002, help="The seconds of an exchange of empty messages.")
def main(case, alpha, data, threads, workers, gigabits, latency):
    if min(threads, workers) > 1:
        raise click.UsageError("Only one of --threads and --workers may exceed 1.")
    warnings.simplefilter("ignore")
    options = {"refine": "spread"} if workers > 1 else {}
    samples = cases.load_dataset(case, data)
    record_fit(samples[:, :4500], alpha, threads, workers, **options)  # This loads the kernels.
    result, phases, cpu_seconds = record_fit(samples, alpha, threads, workers, **options)
    slot_count = threads * workers
    print_phases(phases, slot_count)
    parallel_phases = [phase for phase in phases if max(phase.seconds, default=0) < 0.9 * sum(phase.seconds)]
    serial_seconds = cpu_seconds - sum(sum(phase.seconds) for phase in parallel_phases)
    exchanges = [phase for phase in phases if phase.sent_bytes]
    network_seconds = sum(latency + max(phase.sent_bytes) * 8e-9 / gigabits for phase in exchanges)
    parallel_seconds = sum(phase.project_seconds(slot_count) for phase in parallel_phases)
    projected_seconds = serial_seconds + parallel_seconds + network_seconds
    click.echo(f"{case} {alpha}: {result.status}")
    click.echo(f"Measured: {cpu_seconds:.1f} CPU s, of which {serial_seconds / cpu_seconds:.1%} is serial")
    click.echo(f"Projected: {projected_seconds:.2f} s, of which {network_seconds:.2f} s is network time")
    click.echo(f"Projected speedup over the measured CPU time: {cpu_seconds / projected_seconds:.1f}")


if __name__ == "__main__":
    main()
