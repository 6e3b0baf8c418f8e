"""Run a library function for a command: connect to a cluster, show progress, and print warnings."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import dask

from dcq_dask.core.errors import ConvergenceWarning, DataWarning, InputError, ModelWarning
from dcq_dask.execution.client import connect_to_scheduler, get_configured_scheduler, open_local_client
from dcq_dask.viz.dashboard import flush_pages, install_page

# For each TLS flag, its key under "distributed.comm.tls" in Dask's configuration.
_TLS_CONFIG_KEYS = {"tls_ca_file": "ca-file", "tls_cert": "client.cert", "tls_key": "client.key"}


@contextmanager
def report_warnings() -> Iterator[None]:
    """Collect this package's warnings, and print them to stderr if the block succeeds.

    Other warnings and all logs are suppressed. Dask's either need no action, such as that of a busy dashboard
    port, or duplicate this package's.
    """
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            for category in (DataWarning, ConvergenceWarning, ModelWarning):
                warnings.simplefilter("always", category)
            yield
    finally:
        logging.disable(logging.NOTSET)
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)


def _pop_tls_config(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the TLS flags from `options`, and return the equivalent Dask configuration."""
    config: dict[str, Any] = {}
    for name, key in _TLS_CONFIG_KEYS.items():
        file = options.pop(name, None)
        if file:
            config[f"distributed.comm.tls.{key}"] = file
    if config:
        config["distributed.comm.require-encryption"] = True
    return config


@contextmanager
def _open_client(options: dict[str, Any], start_local_cluster: bool) -> Iterator[Any]:
    """Remove the cluster flags from `options`, and yield a client for the requested or configured scheduler.

    Without such a scheduler, yield the client of a new local cluster if `start_local_cluster`, or else False.
    """
    address = options.pop("scheduler", None)
    scheduler_file = options.pop("scheduler_file", None)
    if address and scheduler_file:
        raise InputError("Give --scheduler or --scheduler-file, not both.")
    if not (address or scheduler_file):
        address, scheduler_file = get_configured_scheduler()
    tls_config = _pop_tls_config(options)
    if address or scheduler_file:
        with dask.config.set(tls_config), connect_to_scheduler(address, scheduler_file) as client:
            yield client
    elif start_local_cluster:
        n_threads = (
            max(options.get("n_threads") or 0, 0) or None
        )  # The library rejects an invalid count later.
        with open_local_client(n_threads) as client:
            try:
                yield client
            finally:
                if client:  # The dashboard closes with the cluster, so send its last update first.
                    flush_pages(client)
    else:
        yield False


def run_on_cluster(
    function: Callable[..., Any], *arguments: Any, start_local_cluster: bool = True, **options: Any
) -> Any:
    """Call `function` with the client that the cluster flags in `options` select, and return its result.

    `function` receives `arguments`, the remaining `options`, `client` and `progress=True`. If no scheduler is
    specified and `start_local_cluster` is False, it runs in this process.
    """
    with report_warnings(), _open_client(options, start_local_cluster) as client:
        if client:
            dashboard_url = install_page(client)
            if dashboard_url:
                click.echo(f"Dashboard: {dashboard_url}", err=True)
            if not client.nthreads():
                click.echo("The scheduler has no workers yet. The job starts when one joins.", err=True)
        return function(*arguments, client=client, progress=True, **options)
