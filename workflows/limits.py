"""Time fits on pathological inputs that could run for minutes.

DATA is the directory of the real data sets.
"""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from distributed import Client, LocalCluster

import dcq_dask as dcq
from workflows.cases import load_fine_wind


def report_outcome(name: str, function: Callable[[], Any]) -> None:
    """Call `function`, and print its elapsed time and its result or error."""
    start = time.perf_counter()
    try:
        outcome = function()
    except (dcq.InputError, dcq.JobError) as error:
        outcome = f"{type(error).__name__}: {error}"
    print(f"{name}: {time.perf_counter() - start:.1f} s. {outcome}", flush=True)


def check_time_limits(data_directory: Path) -> None:
    """Measure how promptly each refinement method stops at `time_limit`."""
    level = {"variable": "z", "select": {"level": 500}}
    fits = {
        "eraint": partial(dcq.fit, data_directory / "as_published" / "eraint_uvz.nc", 0.9, **level),
        "fine_wind": partial(dcq.fit, load_fine_wind(), 0.28),
        "fine_wind, alpha chosen": partial(dcq.fit, load_fine_wind()),
        "100,000 variables": partial(dcq.fit, dcq.datasets.chain(50, 100_000), 0.5),
    }
    for name, fit in fits.items():
        for refine in ("single", "divided", "spread"):
            report_outcome(f"{name}, {refine}, time_limit=5", partial(fit, refine=refine, time_limit=5))


def check_duplicate_variables(_: Path) -> None:
    """Fit inputs with many perfectly correlated variables."""
    field = dcq.datasets.smooth_field(100, 561)
    samples = np.hstack([field, field[:, :1].repeat(1439, axis=1)])
    for alpha in (0.5, 0.1, None):
        report_outcome(f"1,440 copies among 2,000, alpha {alpha}", partial(dcq.fit, samples, alpha))
    report_outcome("Two samples of 4,000", partial(dcq.fit, dcq.datasets.chain(2, 4000), 0.5))


def check_memory_limits(_: Path) -> None:
    """Fit a problem with a dense solution on one worker with little memory."""
    noise = np.random.default_rng(0).standard_normal((3000, 2000))
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    for limit in ("450MB", "700MB", "1GB"):
        with (
            LocalCluster(n_workers=1, threads_per_worker=1, memory_limit=limit, **loopback) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            report_outcome(
                f"A dense answer on a worker of {limit}", partial(dcq.fit, noise, 0.005, client=client)
            )


def check_divided_convergence(_: Path) -> None:
    """Count the final statuses of `refine="divided"` on 600 small random problems."""
    statuses: Counter[str] = Counter()
    for seed in range(600):
        rng = np.random.default_rng(seed)
        generator = rng.choice(["chain", "random_sparse", "scale_free", "factor_model", "smooth_field"])
        samples = getattr(dcq.datasets, generator)(rng.integers(3, 60), rng.integers(4, 120), seed=seed)
        statuses[dcq.fit(samples, rng.uniform(0.03, 0.8), refine="divided").status] += 1
    print("Small random problems, divided:", dict(statuses))


STUDIES = {
    "time_limits": check_time_limits,
    "copies": check_duplicate_variables,
    "small_worker": check_memory_limits,
    "divided": check_divided_convergence,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for options in ({}, {"refine": "divided"}, {"refine": "spread"}, {"tol": 1e-12}):
        dcq.fit(dcq.datasets.smooth_field(50, 1100), 0.5, **options)  # Loads the kernels.
    for name in only or STUDIES:
        STUDIES[name](data)


if __name__ == "__main__":
    main()
