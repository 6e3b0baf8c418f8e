"""Time reading and preprocessing against xarray and pandas, and fit a 2 GB field on a 1.5 GB worker."""

import resource
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import xarray as xr
from distributed import Client, LocalCluster
from scipy import sparse, stats

import dcq_dask as dcq
from dcq_dask.api.execution_context import open_monitored_executor
from dcq_dask.api.job_builder import make_job
from dcq_dask.pipeline.covariance_tasks import read_input
from workflows.timing import measure_seconds

# By name, a function that uses dcq-dask and a baseline function that does the same work.
Comparisons = dict[str, tuple[Callable[[], Any], Callable[[], Any]]]


def read_with_dcq(source: Any, **options: Any) -> None:
    """Run a fit's input stage, up to the centered samples or, if there are many, their covariance."""
    job = make_job(source, 0.5, options)
    with open_monitored_executor(job, False, False) as executor:
        read_input(job, executor, fingerprint=False)


def finish_baseline(data: Any) -> None:
    """Center `data` and, where dcq-dask would, compute its covariance, so that both do the same work."""
    values = np.asarray(data, float).reshape(len(data), -1)
    centered = values - values.mean(axis=0)
    if values.shape[1] <= max(2048, 4 * len(values)):
        centered.T @ centered


def _compute_monthly_anomalies(field: Any) -> Any:
    return field.groupby("time.month") - field.groupby("time.month").mean()


def _make_field(values: Any, frequency: str) -> Any:
    axes = pd.date_range("1950", periods=len(values), freq=frequency), *map(np.arange, values.shape[1:])
    return xr.DataArray(values, dict(zip(("time", "lat", "lon"), axes, strict=True)), name="u")


def prepare_format_comparisons(directory: Path) -> Comparisons:
    """Write generated fields and tables to `directory`, and return comparisons that read them."""
    rng = np.random.default_rng(0)
    netcdf = directory / "a.nc"
    netcdf_glob = directory / "part-*.nc"
    prices = directory / "p.csv"
    parquet = directory / "p.parquet"
    workbook = directory / "p.xlsx"
    small = directory / "small.csv"
    genes = directory / "g.tsv.gz"
    wide = directory / "wide.csv"
    field = _make_field(rng.standard_normal((720, 73, 144), np.float32), "MS")
    field.to_netcdf(netcdf, encoding={"u": {"zlib": True}})
    for decade in range(6):
        field[120 * decade : 120 * (decade + 1)].to_netcdf(directory / f"part-{decade}.nc")
    table = pd.DataFrame(
        np.exp(rng.normal(0, 0.01, (5000, 500)).cumsum(0)), pd.date_range("2000", periods=5000)
    )
    table = table.add_prefix("s").round(4)
    table.to_csv(prices)
    table.to_parquet(parquet)
    table[:1000].to_excel(workbook)
    table.iloc[:200, :20].to_csv(small)
    expression = pd.DataFrame(rng.normal(size=(20_000, 100)).round(3))
    expression.add_prefix("s").rename("g{}".format).to_csv(genes, sep="\t")
    pd.read_csv(genes, sep="\t", index_col=0).T.to_csv(wide)
    return {
        "NetCDF, 720 x 10,512": (
            lambda: read_with_dcq(netcdf),
            lambda: finish_baseline(xr.load_dataarray(netcdf)),
        ),
        "... monthly anomalies": (
            lambda: read_with_dcq(netcdf, anomalies="monthly"),
            lambda: finish_baseline(_compute_monthly_anomalies(xr.load_dataarray(netcdf))),
        ),
        "... in six files": (
            lambda: read_with_dcq(netcdf_glob),
            lambda: finish_baseline(xr.open_mfdataset(str(netcdf_glob)).u.values),
        ),
        "CSV, 5,000 x 500, log returns": (
            lambda: read_with_dcq(prices, log_returns=True),
            lambda: finish_baseline(np.log(pd.read_csv(prices, index_col=0)).diff()[1:]),
        ),
        "... normal scores": (
            lambda: read_with_dcq(prices, correlation="normal-scores"),
            lambda: finish_baseline(stats.norm.ppf(pd.read_csv(prices, index_col=0).rank() / 5001)),
        ),
        "Parquet, 5,000 x 500": (
            lambda: read_with_dcq(parquet),
            lambda: finish_baseline(pd.read_parquet(parquet)),
        ),
        "Excel, 1,000 x 500": (
            lambda: read_with_dcq(workbook),
            lambda: finish_baseline(pd.read_excel(workbook, index_col=0, engine="calamine")),
        ),
        "TSV.gz, 20,000 x 100, transposed": (
            lambda: read_with_dcq(genes, transpose=True),
            lambda: finish_baseline(pd.read_csv(genes, sep="\t", index_col=0).T),
        ),
        "CSV, 100 x 20,000": (
            lambda: read_with_dcq(wide),
            lambda: finish_baseline(pd.read_csv(wide, index_col=0)),
        ),
        "CSV, 200 x 20": (
            lambda: read_with_dcq(small),
            lambda: finish_baseline(pd.read_csv(small, index_col=0)),
        ),
    }


def write_anndata(data: Path, file: Path, repeat_count: int = 1) -> None:
    """Write the single-cell data set as a sparse AnnData file, with its cells repeated."""
    import anndata

    study = np.load(data / "gene_hsmm.npz")
    counts = sparse.vstack([sparse.csr_matrix(study["X"].astype(np.float32))] * repeat_count)
    cells = pd.DataFrame({"hour": np.tile(study["labels"], repeat_count)}).rename("cell{}".format)
    genes = pd.DataFrame(index=[f"g{index}" for index in range(counts.shape[1])])
    anndata.AnnData(counts, cells, genes).write_h5ad(file)


def write_scan(data: Path, file: Path, mask: Path, repeat_count: int = 1) -> None:
    """Write the fMRI scan, repeated in time, and its mask as NIfTI files, whose axis order is reversed."""
    import nibabel

    study = np.load(data / "fmri_studyforrest.npz")
    affine = np.diag([3, 3, 3.3, 1])
    volumes = np.zeros((len(study["X"]), *study["mask"].shape), study["X"].dtype)
    volumes[:, study["mask"]] = study["X"]
    nibabel.Nifti1Image(np.tile(volumes, (repeat_count, 1, 1, 1)).T, affine).to_filename(file)
    nibabel.Nifti1Image(study["mask"].T.astype(np.uint8), affine).to_filename(mask)


def prepare_library_comparisons(data: Path, directory: Path) -> Comparisons:
    """Write AnnData and NIfTI files, and return comparisons of `dcq.read` with each format's library."""
    import anndata
    import nibabel

    comparisons = {}
    for repeat_count in (1, 10):
        cells, scan, mask = (
            directory / f"{repeat_count}{suffix}" for suffix in (".h5ad", ".nii.gz", "mask.nii.gz")
        )
        write_anndata(data, cells, repeat_count)
        write_scan(data, scan, mask, repeat_count)
        comparisons[f"AnnData, {271 * repeat_count:,} cells"] = (
            partial(dcq.read, cells),
            partial(anndata.read_h5ad, cells),
        )
        comparisons[f"NIfTI, {156 * repeat_count:,} volumes"] = (
            partial(dcq.read, scan, mask=mask),
            lambda scan=scan: np.asanyarray(nibabel.load(scan).dataobj),
        )
    return comparisons


def _get_peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fit_long_field(directory: Path) -> None:
    """Fit a 2 GB field on one 1.5 GB worker, and print the memory use of the worker and the client."""
    noise = (
        da.random.default_rng(0).standard_normal((250_000, 32, 65), chunks=(5000, -1, -1)).astype(np.float32)
    )
    file = directory / "long.nc"
    _make_field(noise[..., 1:] + noise[..., :-1], "h").to_netcdf(file)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, memory_limit="1.5GB", **loopback) as cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        initial_bytes = psutil.Process().memory_info().rss
        for options in ({}, {"anomalies": "monthly", "detrend": True}):
            result = dcq.fit(file, 0.3, progress=False, **options)
            print(
                f"{file.stat().st_size / 1e9:.2f} GB, {options}: {result.history[-1].seconds:.0f} s, "
                f"{result.status},",
                f"worker's peak {max(client.run(_get_peak_bytes).values()) / 1e9:.2f} GB,",
                f"restarted: {workers != set(client.nthreads())},",
                f"client grew {(psutil.Process().memory_info().rss - initial_bytes) / 1e9:.2f} GB",
            )


@click.command(help=__doc__)
@click.option("--long/--no-long", default=True, help="Whether to fit the 2 GB field.")
@click.option(
    "--data", type=click.Path(exists=True, path_type=Path), help="The directory of the real data sets."
)
def main(long: bool, data: Path | None) -> None:
    warnings.simplefilter("ignore", dcq.ModelWarning)
    with tempfile.TemporaryDirectory() as directory:
        if long:
            fit_long_field(Path(directory))
        comparisons = prepare_format_comparisons(Path(directory))
        if data:
            comparisons |= prepare_library_comparisons(data, Path(directory))
        for name, functions in comparisons.items():
            rounds = [[measure_seconds(function) for function in functions] for _ in range(6)]
            seconds, baseline_seconds = np.median(rounds[1:], axis=0)  # The first round is a warm-up.
            ratio = seconds / baseline_seconds
            print(f"{name:34} {seconds:6.3f} s against {baseline_seconds:6.3f} s: {ratio:.2f}")


if __name__ == "__main__":
    main()
