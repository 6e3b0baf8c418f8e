"""Dask clients for the command line, connected to a running cluster or to a new local cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import distributed
from dask.system import CPU_COUNT

from dcq_dask.core.errors import InputError

CONNECT_TIMEOUT_SECONDS = 10


def get_configured_scheduler() -> tuple[str | None, str | None]:
    """Return the scheduler address and the scheduler file from Dask's configuration, each None if unset."""
    return dask.config.get("scheduler-address", None), dask.config.get("scheduler-file", None)


def connect_to_scheduler(address: str | None, scheduler_file: str | None) -> Any:
    """Return a client of the scheduler at `address` or in `scheduler_file`.

    TLS certificates come from Dask's configuration. Raise `InputError` if the connection fails.
    """
    if scheduler_file and not os.path.isfile(scheduler_file):  # Dask would wait for it indefinitely.
        raise InputError(f"There is no scheduler file at {scheduler_file}. Has the scheduler started?")
    try:
        with dask.config.set({"scheduler-address": None}):
            return distributed.Client(
                address, scheduler_file=scheduler_file, set_as_default=False, timeout=CONNECT_TIMEOUT_SECONDS
            )
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"Cannot reach the scheduler at {address or scheduler_file}: {error}. If it uses TLS, pass "
            "a tls:// address, and certificates with --tls-ca-file, --tls-cert and --tls-key."
        ) from None


@contextmanager
def open_local_client(n_threads: int | None) -> Iterator[Any]:
    """Yield a client of a new in-process cluster with one worker, listening on the loopback interface.

    The kernels release the GIL, so more processes would only add startup time and split the memory.
    """
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=n_threads or CPU_COUNT,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:8787",
            worker_dashboard_address="127.0.0.1:0",
            memory_limit=distributed.system.MEMORY_LIMIT,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
