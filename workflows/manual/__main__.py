"""Regenerate the figures of the executable pages and of the README, and the notebooks' outputs."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import click
import nbclient
import nbformat
from matplotlib.figure import Figure

import dcq_dask as dcq
from workflows.manual.pages import DOCS_DIRECTORY, EXECUTABLE_PAGES, NOTEBOOKS, run_page
from workflows.processes import DCQ

DEMO_CELL = {"lat": 0, "lon": 180}


def plot_demo_map(directory: Path) -> None:
    """Run `dcq demo` in `directory`, and save there a map of its model's correlation with `DEMO_CELL`."""
    subprocess.run([*DCQ, "demo", "--out", "demo.zarr"], cwd=directory, check=True)
    correlation = dcq.open_result(directory / "demo.zarr").correlation(DEMO_CELL)
    figure = Figure((8, 2.9), layout="constrained")
    axes = figure.add_subplot()
    correlation.plot(ax=axes, vmin=-1, vmax=1, cmap="RdBu_r", ylim=(-60, 60))
    coastlines = dcq.datasets.load_coastlines(0, 360, -60, 60)
    axes.plot(*coastlines, color="black", linewidth=0.5, scalex=False, scaley=False)
    axes.set(title="Zonal wind: the model's correlation with 0°N 180°E", xlabel="", ylabel="")
    figure.savefig(directory / "demo-map.png")


def update_notebook(path: Path, directory: Path) -> None:
    """Run the notebook at `path` in `directory`, and save it with its outputs."""
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=str(directory), record_timing=False)
    nbformat.write(notebook, path)


@click.command(help=__doc__ + " DATA is the directory of the real data sets.")
@click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True))
def main(data: str) -> None:
    os.environ["DCQ_DATA"] = data
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for page in EXECUTABLE_PAGES:
            print(f"The output of {page.name}:\n{run_page(page, directory)}")
        plot_demo_map(directory)
        for figure in directory.glob("*.png"):
            shutil.copy(figure, DOCS_DIRECTORY / "figures")
        for path in NOTEBOOKS:
            update_notebook(path, directory)


if __name__ == "__main__":
    main()
