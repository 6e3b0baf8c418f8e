"""Measuring the speed of the network between a cluster's workers."""

import time
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from dcq_dask.core.errors import WorkerLostError
from dcq_dask.core.resources import Network
from dcq_dask.execution.communicator import ActorCommunicator
from dcq_dask.execution.executor import Executor, Peer

PROBE_BYTES = 2**23  # What each worker sends in one exchange.
REPEAT_COUNT = 3  # The first exchange also opens the connections, so the fastest one counts.


def _time_exchange(communicator: ActorCommunicator, message: Any) -> float:
    """Return the minimum seconds in which this member exchanges `message` with all others."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        communicator.gather_all(message)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _probe_network(communicator: ActorCommunicator, peers: list[Peer]) -> Network:
    communicator.peers = peers
    latency = _time_exchange(communicator, None)
    message = np.random.default_rng(0).integers(0, 256, PROBE_BYTES // (communicator.size - 1), np.uint8)
    return Network(latency, PROBE_BYTES / _time_exchange(communicator, message))


def measure_network(executor: Executor) -> Network | None:
    """Return the worst latency and bandwidth of the workers, or None if one leaves or there is only one."""
    worker_count = executor.capacity.worker_count
    if worker_count == 1:
        return None
    factories = [partial(ActorCommunicator, rank, worker_count) for rank in range(worker_count)]
    try:
        with closing(executor.create_actors("create-probe", factories)) as actors:
            tasks = (
                actors.create_task("probe-network", rank, _probe_network) for rank in range(worker_count)
            )
            latencies, bandwidths = zip(*executor.fetch(*tasks), strict=True)
    except WorkerLostError:
        return None
    return Network(max(latencies), min(bandwidths))
