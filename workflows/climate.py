"""Fit a climate field, export its maps, edges and report, and print a histogram of its edge lengths."""

from contextlib import nullcontext
from pathlib import Path

import click
import numpy as np
import pandas as pd
from distributed import Client

import dcq_dask as dcq

LENGTH_BINS_KM = [0, 250, 500, 1000, 2000, 5000, np.inf]


def summarize_edge_lengths(result: dcq.Result) -> pd.DataFrame:
    """Return the edge count and the fraction of the squared partial correlations in each length bin."""
    edges = result.edges()
    length_bins = pd.cut(edges.length_km, LENGTH_BINS_KM, right=False)
    squares = (edges.partial_correlation**2).groupby(length_bins, observed=False)
    return pd.DataFrame(
        {"edges": squares.size(), "share of the squared strength": squares.sum() / squares.sum().sum()}
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("files", nargs=-1)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path),
    default="build/climate",
    help="The output directory.",
)
@click.option("--alpha", default=0.5)
@click.option("--variable")
@click.option("--region", metavar="S,N,W,E")
@click.option("--scheduler", metavar="ADDRESS")
def main(files: tuple[str, ...], output_directory: Path, scheduler: str | None, **options: object) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    with Client(scheduler) if scheduler else nullcontext(False) as client:
        preparation = {"anomalies": "monthly", "detrend": True}
        store = {"store": output_directory / "network.zarr", "overwrite": True}
        result = dcq.fit(files or dcq.datasets.WIND_FILE, client=client, **preparation, **store, **options)
    for name in ("maps.nc", "edges.parquet"):
        dcq.export(result, output_directory / name, overwrite=True)
    dcq.report(result, output_directory / "report.html", overwrite=True)
    print(result)
    print(summarize_edge_lengths(result).round(3))
    print(f"The store, maps, edges and report are in {output_directory}.")


if __name__ == "__main__":
    main()
