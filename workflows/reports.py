"""Measure the time to write an HTML report, its size, and its load time in Chromium.

DATA is the directory of the real data sets.
"""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
from playwright.sync_api import sync_playwright

import dcq_dask as dcq
from workflows.cases import load_dataset
from workflows.timing import measure_seconds


def generate_results(data_directory: Path) -> Iterator[tuple[str, dcq.Result]]:
    """Yield the name and the result of each fit to report on."""
    yield "wind, 0.265", dcq.fit(dcq.datasets.wind_anomalies(), 0.265)
    yield "hsmm, 0.19", dcq.fit(load_dataset("hsmm", data_directory), 0.19)
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(200, 4000)).repeat(25, axis=1) + 0.7 * rng.normal(size=(200, 100_000))
    yield "100,000 simulated variables", dcq.fit(samples, 0.45)


def load_report(page, file: Path) -> None:
    """Open `file` in the browser `page`, and wait until it has been painted."""
    page.goto(file.as_uri())
    page.wait_for_selector("body[data-ready]")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(data: Path) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        file = Path(directory, "r.html")
        for name, result in generate_results(data):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            write_seconds = measure_seconds(partial(dcq.report, result, file, overwrite=True))
            load_seconds = measure_seconds(partial(load_report, page, file))
            print(
                f"{name}: {result.n_edges:,} edges, written in {write_seconds:.1f} s, "
                f"{file.stat().st_size / 1e6:.1f} MB, opens in {load_seconds:.1f} s.",
                *page.get_by_text("To stay small").all_text_contents(),
                flush=True,
            )
            page.close()


if __name__ == "__main__":
    main()
