"""The exit codes of the commands, and the summaries that they print. A converged fit exits with 0."""

import sys
from typing import Any

import click

EXIT_FAILURE = 1  # A `JobError`, or `dcq show` found a job that failed or was stopped.
EXIT_BAD_INPUT = 2  # An `InputError`. Click uses the same code for a usage error.
EXIT_UNCONVERGED = 3  # A result is stored but did not converge, or `dcq check` could not certify it.
EXIT_RUNNING = 4  # `dcq show` found a job that is queued or running.
EXIT_INTERRUPTED = 130  # Ctrl-C.


def print_path_and_exit(path: Any) -> None:
    """Print the summary of an `AlphaPath`, and exit with a code that reports its convergence."""
    click.echo(path)
    sys.exit(0 if path.converged else EXIT_UNCONVERGED)


def print_result_and_exit(result: Any, store: str | None, **extra_rows: str) -> None:
    """Print the summary of a `Result` or `Joint`, and exit with a code that reports its convergence."""
    from dcq_dask.core.location import Location
    from dcq_dask.results.summary import format_text_table

    store_description = str(Location(store)) if store else "not saved; pass --out to save the result"
    click.echo(format_text_table(result.summary() | {"Store": store_description} | extra_rows))
    sys.exit(0 if result.converged else EXIT_UNCONVERGED)
