"""Worker-resident state on a cluster, implemented as Dask actors that call one another directly."""

import asyncio
import ctypes
import os
import pickle
import platform
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import distributed
import numpy as np
from distributed.protocol import to_serialize

from dcq_dask.core.errors import WorkerLostError
from dcq_dask.core.threads import check_cancelled
from dcq_dask.execution.executor import Handle
from dcq_dask.execution.local import start_local_call
from dcq_dask.execution.worker import POLL_SECONDS

# Parameter codes of glibc's `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# The range, in bytes, in which glibc adjusts the mmap threshold by default.
MIN_MMAP_THRESHOLD = 2**17
MAX_MMAP_THRESHOLD = 2**25
MIN_FRAME_BYTES = 2**18


def _set_buffer_reuse(enabled: bool) -> None:
    """Make glibc reuse freed buffers, as it does by default, or restore Dask's setting.

    Dask starts its workers with glibc set to return freed memory to the system at once. Every buffer over
    128 kB is then mapped and zeroed again, which takes a third of the run time of actors that exchange
    thousands of buffers.
    """
    dask_trim_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_")
    if dask_trim_threshold and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD if enabled else MIN_MMAP_THRESHOLD)
        mallopt(M_TRIM_THRESHOLD, 2 * MAX_MMAP_THRESHOLD if enabled else int(dask_trim_threshold))


def _make_restart_error() -> WorkerLostError:
    return WorkerLostError("A worker has restarted, and lost its state.")


class ActorWrapper:
    """The object registered with Dask as an actor. It forwards calls to `instance`.

    An ordinary task constructs `instance`, so the construction appears in the dashboard and can be cancelled.
    """

    instance: Any = None

    def get_instance(self) -> Any:
        """Return `instance`. It is missing if Dask has recreated the wrapper on a restarted worker."""
        if self.instance is None:
            raise _make_restart_error()
        return self.instance

    def call(self, request: bytes, *buffers: Any) -> Any:
        """Call a method of `instance`. `request` and `buffers` hold the pickled (name, *arguments)."""
        aligned_buffers = [
            buffer if buffer.flags.writeable and buffer.ctypes.data % 8 == 0 else buffer.copy()
            for buffer in buffers
        ]
        method_name, *arguments = pickle.loads(request, buffers=aligned_buffers)
        return getattr(self.get_instance(), method_name)(*arguments)


class ActorAddress(NamedTuple):
    """The location of an `ActorWrapper`: its worker's address and its Dask key."""

    worker: str
    key: str


def _get_local_wrapper(address: ActorAddress) -> Any:
    """Return the `ActorWrapper` at `address`, which must be on the current worker."""
    wrapper = distributed.get_worker().state.actors.get(address.key)
    if wrapper is None:
        raise _make_restart_error()
    return wrapper


def _initialize_instance(factory: Callable[..., Any], address: ActorAddress, *inputs: Any) -> None:
    _get_local_wrapper(address).instance = factory(*inputs)
    _set_buffer_reuse(True)


def _release_instances(keys: list[str], dask_worker: Any) -> None:
    for key in dask_worker.state.actors.keys() & keys:
        dask_worker.state.actors[key].instance = None
    _set_buffer_reuse(False)


def _wait_for_reply(future: Future[Any]) -> Any:
    """Return the result of a remote actor call, checking for cancellation while waiting."""
    while not wait([future], POLL_SECONDS).done:
        check_cancelled()
    try:
        reply = future.result()
    except (OSError, CancelledError, RuntimeError):  # A closed connection pool raises RuntimeError.
        raise WorkerLostError("A worker stopped responding.") from None
    except KeyError:  # The worker has no such actor.
        raise _make_restart_error() from None
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"]


def _start_remote_call(worker: Any, peer: ActorAddress, *arguments: Any) -> Callable[[], Any]:
    """Start a call from `worker` to the actor at `peer`, and return a function that waits for the result.

    This sends the same request as Dask's `Actor` proxy, which would also start a default client on the
    worker. `arguments` are pickled together, because Dask would send each small array as a separate frame,
    at a fixed cost per frame. Only large arrays are separate, so that they are not copied.
    """
    buffers = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < MIN_FRAME_BYTES:
            return True
        buffers.append(to_serialize(np.frombuffer(buffer.raw(), np.uint8)))
        return False

    pickled = pickle.dumps(arguments, protocol=5, buffer_callback=keep_in_band)

    async def send_request() -> Any:
        return await worker.rpc(peer.worker).actor_execute(
            function="call", actor=peer.key, args=[pickled, *buffers]
        )

    future = asyncio.run_coroutine_threadsafe(send_request(), worker.loop.asyncio_loop)
    return partial(_wait_for_reply, future)


def _run_with_actor(
    function: Callable[..., Any], actor_index: int, addresses: list[ActorAddress], *inputs: Any
) -> Any:
    """Call `function(actor, peers, *inputs)` with actor `actor_index`, which is on the current worker."""
    # The tasks of a group wait for one another. If they kept their threads, two groups could deadlock.
    distributed.secede()
    worker = distributed.get_worker()
    actor = _get_local_wrapper(addresses[actor_index]).get_instance()
    peers = [partial(_start_remote_call, worker, address) for address in addresses]
    peers[actor_index] = partial(start_local_call, actor)
    return function(actor, peers, *inputs)


class ClusterActors:
    """An `ActorGroup` with one actor on each of `workers`, the scheduler's information by address.

    `create_pinned_task(address, name, function, *inputs)` must create a task that only that worker may run.
    """

    def __init__(
        self, client: Any, workers: dict[str, Any], create_pinned_task: Callable[..., Handle]
    ) -> None:
        self._client = client
        self._create_pinned_task = create_pinned_task
        self._workers = workers
        self.addresses = addresses = list(workers)
        self.wrappers = [
            client.submit(ActorWrapper, actor=True, pure=False, workers=[address]) for address in addresses
        ]
        self._actor_addresses = [
            ActorAddress(address, wrapper.key)
            for address, wrapper in zip(addresses, self.wrappers, strict=True)
        ]

    def get_worker_name(self, actor_index: int) -> str:
        return str(self._workers[self.addresses[actor_index]]["name"])

    def has_lost_worker(self, current_workers: dict[str, Any]) -> bool:
        """Return whether an actor's worker has left, even if another now has its address."""
        return any(
            current_workers.get(address, {}).get("join_number") != self._workers[address]["join_number"]
            for address in self.addresses
        )

    def create_initialization_task(
        self, name: str, actor_index: int, factory: Callable[..., Any], *inputs: Handle
    ) -> Handle:
        """Create the task that constructs one actor. The futures in `wrappers` must have finished."""
        initialize = partial(_initialize_instance, factory, self._actor_addresses[actor_index])
        return self._create_pinned_task(self.addresses[actor_index], name, initialize, *inputs)

    def create_task(
        self, name: str, actor_index: int, function: Callable[..., Any], *inputs: Handle
    ) -> Handle:
        run = partial(_run_with_actor, function, actor_index, self._actor_addresses)
        return self._create_pinned_task(self.addresses[actor_index], name, run, *inputs)

    def close(self) -> None:
        """Release the actors. Their instances are dropped first, to free the memory for any replacements."""
        wrappers = self.wrappers
        addresses = self.addresses
        self.wrappers = []
        self.addresses = []
        if wrappers and self._client.status == "running":
            keys = [wrapper.key for wrapper in wrappers]
            with suppress(OSError):
                live_workers = list(self._client.nthreads().keys() & addresses)
                self._client.run(_release_instances, keys, workers=live_workers, on_error="ignore")
        for wrapper in wrappers:
            wrapper.release()
