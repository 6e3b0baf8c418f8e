"""Measure the overhead of the store, checkpoints and an open dashboard page on the wind fit."""

import os
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np
from distributed import Client
from playwright.sync_api import sync_playwright

import dcq_dask as dcq
from dcq_dask.viz.dashboard import install_page
from workflows.processes import Processes


def _start_cluster(stack: ExitStack, directory: Path, *options: str) -> Client:
    processes = stack.enter_context(Processes(directory))
    processes.start_scheduler(*options)
    processes.start_worker(threads=os.cpu_count() or 1)
    return stack.enter_context(Client(processes.address, set_as_default=False))


@click.command(help=__doc__)
@click.option("--rounds", default=9)
def main(rounds: int) -> None:
    wind = dcq.datasets.wind_anomalies()
    seconds = defaultdict(list)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        headless_client = _start_cluster(stack, directory / "headless", "--no-dashboard")
        dashboard_client = _start_cluster(stack, directory / "dashboard")
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium")
        )
        store = {"store": directory / "run.zarr", "overwrite": True}

        def open_page(display: str) -> Any:
            """Open the dashboard page. With `display="none"` it is not rendered, like a remote browser."""
            page = browser.new_page()
            page.goto(install_page(dashboard_client))
            page.get_by_text("Elapsed").wait_for()
            page.evaluate(f"document.body.style.display = '{display}'")
            return page

        # Each is (name, name of its baseline, options of `fit`, CSS display of the page if it is open).
        configurations = [
            ("threads", "threads", {"client": False}, None),
            ("threads, store", "threads", {"client": False, **store}, None),
            ("cluster", "cluster", {"client": headless_client}, None),
            ("cluster, store, page closed", "cluster", {"client": dashboard_client, **store}, None),
            ("... page served", "cluster", {"client": dashboard_client, **store}, "none"),
            ("... page drawn on the same cores", "cluster", {"client": dashboard_client, **store}, "block"),
        ]
        for _ in range(rounds + 1):
            for name, _, keywords, display in configurations:
                page = display and open_page(display)
                dcq.fit(wind, 0.5, progress=False, client=keywords["client"])  # Warms up the allocator.
                start = time.perf_counter()
                dcq.fit(wind, 0.5, progress=False, **keywords)
                seconds[name].append(time.perf_counter() - start)
                if page:
                    page.close()
    for name, baseline, *_ in configurations:
        median = np.median(seconds[name][1:])  # The first round is a warm-up.
        baseline_median = np.median(seconds[baseline][1:])
        print(f"{name:34} {median:5.2f} s  {median / baseline_median - 1:+.0%}")


if __name__ == "__main__":
    main()
