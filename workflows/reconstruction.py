"""Climate reconstruction and attribution on real fields, and directed links in known autoregressions.

DATA is a directory with the Pacific field and the daily pressure field.
"""

import resource
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client, LocalCluster
from scipy import stats

import dcq_dask as dcq
from workflows.benchmark.report import format_markdown_table
from workflows.infill import impute_by_eofs, impute_by_ridge
from workflows.timing import time_call

NETWORK_COUNT = 10
# By name: the number of observed cells, and their noise as a fraction of each cell's standard deviation.
NETWORKS = {"25 proxies": (25, 1.0), "150 stations": (150, 0.25)}
RIDGE_STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
EOF_RANKS = (2, 5, 10, 20)


def make_nino34_weights(field: xr.DataArray) -> xr.DataArray:
    """Return the area weights of 5°S to 5°N and 170°W to 120°W, which sum to 1."""
    weights = np.cos(np.radians(field.lat)) * (abs(field.lat) <= 5) * (abs(field.lon - 215) <= 25)
    return weights.astype(float) / weights.sum()


def observe_network(
    truth: xr.DataArray, stds: xr.DataArray, cell_count: int, noise_ratio: float, seed: int
) -> tuple[xr.DataArray, xr.DataArray]:
    """Return `truth` plus white noise at random ocean cells and NaN elsewhere, and that noise's deviation."""
    rng = np.random.default_rng(seed)
    cells = rng.choice(np.flatnonzero(stds > 0), cell_count, replace=False)
    noise = noise_ratio * stds.where(np.isin(np.arange(stds.size), cells).reshape(stds.shape))
    return truth + noise * truth.copy(data=rng.standard_normal(truth.shape)), noise


def score_baselines(
    training: np.ndarray, observed: np.ndarray, weights: np.ndarray, index: np.ndarray
) -> list:
    """Return the errors of ridge regression and of iterated EOFs, each at its best setting for `index`."""
    means = training.mean(axis=0)
    centered = training - means
    rows = observed - means
    methods = (
        [impute_by_ridge(centered, rows, strength) for strength in RIDGE_STRENGTHS],
        [impute_by_eofs(np.vstack([centered, rows]), rank, 30)[len(centered) :] for rank in EOF_RANKS],
    )
    return [
        min(np.sqrt(np.mean(((filled + means) @ weights - index) ** 2)) for filled in variants)
        for variants in methods
    ]


def score_network(
    result: dcq.Result, training: xr.DataArray, truth: xr.DataArray, name: str, seed: int
) -> list[float]:
    """Return the index's error, its coverage with and without inflation, and the cells' coverage."""
    weights = make_nino34_weights(truth)
    index = (truth * weights).sum(["lat", "lon"])
    observed, noise = observe_network(truth, training.std("time"), *NETWORKS[name], seed)
    impute = partial(result.impute, observed, noise, aggregates={"index": weights})
    filled, uninflated = impute(), impute(parameter_uncertainty=False)
    index_z, uninflated_z = (
        abs(output.aggregate_mean["index"] - index) / output.aggregate_std["index"]
        for output in (filled, uninflated)
    )
    cell_z = (abs(filled.mean - truth) / filled.std).values
    error = np.sqrt(((filled.aggregate_mean["index"] - index) ** 2).mean())
    return [
        error,
        (index_z < 1.96).mean(),
        (uninflated_z < 1.96).mean(),
        np.mean(cell_z[~np.isnan(cell_z)] < 1.96),
    ]


def evaluate_pseudoproxies(data_directory: Path) -> str:
    """Reconstruct Niño-3.4 from random networks, for later months and for a decade long before the fit."""
    field = xr.load_dataarray(data_directory / "climate_pacific_sst.nc").astype(float)
    is_ocean = field.notnull().all("time").values
    ocean_weights = make_nino34_weights(field).values[is_ocean]
    experiments = {
        "1970-1994, then later": (field[:300], field[300:], False),
        "1992-2003, then the 1970s": (field[264:], field[:120], False),
        "The same, with detrend": (field[264:], field[:120], True),
    }
    table = []
    for label, (training, truth, detrend) in experiments.items():
        result = dcq.fit(training, detrend=detrend)
        index = truth.values[:, is_ocean] @ ocean_weights
        for name, network in NETWORKS.items():
            scores = [score_network(result, training, truth, name, seed) for seed in range(NETWORK_COUNT)]
            error, *coverages = np.mean(scores, axis=0)
            baselines = ["", ""]
            if not detrend:
                observations = (
                    observe_network(truth, training.std("time"), *network, seed)[0]
                    for seed in range(NETWORK_COUNT)
                )
                errors = [
                    score_baselines(
                        training.values[:, is_ocean], observed.values[:, is_ocean], ocean_weights, index
                    )
                    for observed in observations
                ]
                baselines = [f"{value:.3f}" for value in np.mean(errors, axis=0)]
            table.append([label, name, f"{error:.3f}", *baselines, *(f"{value:.0%}" for value in coverages)])
    header = [
        "Fit",
        "Network",
        "Error",
        "Ridge",
        "EOFs",
        "Coverage",
        "Without parameter uncertainty",
        "Of cells",
    ]
    return format_markdown_table(header, table)


def score_fingerprint(
    projection: np.ndarray, pattern: np.ndarray, control: np.ndarray, test: np.ndarray
) -> tuple[float, float]:
    """Return the half-width and the coverage of the 90% interval for the amplitude of `pattern`.

    The amplitude's estimate is linear, so its error is that for a sample of internal variability alone.
    `control` gives the error's variance, and each sample of `test` is one trial.
    """
    projection = projection / (projection @ pattern)
    control_errors = control @ projection
    rho = max(np.corrcoef(control_errors[1:], control_errors[:-1])[0, 1], 0)
    degrees_of_freedom = len(control) * (1 - rho**2) / (1 + rho**2)
    half_width = stats.t.ppf(0.95, degrees_of_freedom) * np.sqrt(np.mean(control_errors**2))
    return half_width, float(np.mean(np.abs(test @ projection) < half_width))


def evaluate_fingerprinting(data_directory: Path) -> str:
    """Estimate a forced pattern's amplitude by generalized least squares, with a split sample.

    One third of the years fits the precision matrix, a second third gives the intervals, and the last tests
    them. The years alternate, so that all thirds have the same climate.
    """
    table = []
    for name, file, anomalies in (
        ("Pacific", "climate_pacific_sst.nc", None),
        ("Pressure", "climate_ncep_slp_daily.nc", "harmonic"),
    ):
        field = dcq.read(data_directory / file).astype(float)
        training, control, test = (field[field.time.dt.year % 3 == part] for part in range(3))
        result = dcq.fit(training, anomalies=anomalies)
        is_modeled = result.labels >= 0
        control, test = (
            (result.transform(part).values.reshape(len(part), -1) * result.scales)[:, is_modeled]
            for part in (control, test)
        )
        latitudes, longitudes = (
            (values - values.mean()) / values.std()
            for values in (result.variables.coordinates[axis] for axis in result.variables.geographic)
        )
        patterns = {
            "uniform": np.ones(len(latitudes)),
            "north-south": latitudes,
            "wave": np.sin(2 * longitudes) * np.cos(latitudes),
        }
        for label, pattern in patterns.items():
            row = [name, label]
            for projection in (result.apply_precision(pattern), pattern):
                half_width, coverage = score_fingerprint(
                    projection[is_modeled], pattern[is_modeled], control, test
                )
                row += [f"{half_width:.3g}", f"{coverage:.0%}"]
            table.append(row)
    return format_markdown_table(
        ["Field", "Pattern", "Half-width", "Coverage", "Of least squares", "Coverage"], table
    )


def draw_autoregression(
    size: int, row_count: int, seed: int, correlation: float = 0.5
) -> tuple[np.ndarray, np.ndarray]:
    """Return a VAR(1) series with innovations correlated by `correlation`^|i - j|, and its coefficients.

    Entry [source, target] is the effect of one step before. Each variable has one coupling of ±0.2.
    """
    rng = np.random.default_rng(seed)
    indices = np.arange(size)
    coefficients = np.diag(rng.uniform(0.3, 0.7, size))
    coefficients[(indices + rng.integers(1, size, size)) % size, indices] = rng.choice([-0.2, 0.2], size)
    root = np.linalg.cholesky(correlation ** np.abs(indices[:, None] - indices))
    series = rng.standard_normal((row_count + 100, size)) @ root.T
    for row in range(1, len(series)):
        series[row] += series[row - 1] @ coefficients
    return series[100:], coefficients


def score_lagged_links(size: int, seed: int, correlation: float = 0.5) -> list[float]:
    """Return the false discovery proportion, the power and the coverage of the couplings, at n = 2,000."""
    series, coefficients = draw_autoregression(size, 2000, seed, correlation)
    links = dcq.infer_lagged(dcq.fit(series, 1.0, lags=[0, 1]), series, pairs="all").query("source != target")
    expected = pd.Series(coefficients[links.source, links.target], links.index)
    is_link = expected != 0
    false_fraction = (links.discovery & ~is_link).sum() / max(links.discovery.sum(), 1)
    return [
        false_fraction,
        links.discovery[is_link].mean(),
        expected.between(links.lower, links.upper)[is_link].mean(),
    ]


def evaluate_lagged_links(_: Path) -> str:
    table = []
    for correlation in (0.5, 0.8):
        for size, seed_count in ((10, 40), (100, 10), (200, 4), (500, 2)):
            rates = np.mean(
                [score_lagged_links(size, seed, correlation) for seed in range(seed_count)], axis=0
            )
            table.append([str(correlation), str(size), *(f"{rate:.1%}" for rate in rates)])
    return format_markdown_table(["Correlation", "p", "False discoveries", "Power", "Coverage"], table)


def time_lazy_queries(data_directory: Path) -> str:
    """Fill queries of 0.2 GB and 2 GB into Zarr stores, on two workers of 1.2 GB."""
    field = xr.load_dataarray(data_directory / "climate_pacific_sst.nc").astype(float)
    aggregates = {"nino34": make_nino34_weights(field)}
    observed, noise = observe_network(field[:1], field.std("time"), 150, 0.25, 0)
    lines = []
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1.2GB", **loopback) as cluster,
        Client(cluster),
    ):
        result = dcq.fit(field[:300], 0.16)
        for row_count in (2000, 10_000, 100_000):  # The first query loads the kernels.
            errors = da.random.default_rng(0).standard_normal(
                (row_count, *noise.shape), chunks=(2000, -1, -1)
            )
            query = xr.DataArray(observed.values + errors, noise.coords, field.dims)
            with tempfile.TemporaryDirectory() as directory:

                def write_output(query: xr.DataArray = query, directory: str = directory) -> None:
                    filled = result.impute(query, noise, aggregates=aggregates)
                    output = xr.Dataset({"mean": filled.mean, "std": filled.std, **filled.aggregate_mean})
                    output.to_zarr(Path(directory, "filled.zarr"))

                _, seconds = time_call(write_output)
            client_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB.
            lines.append(
                f"{query.nbytes / 1e9:.2f} GB: {seconds:.1f} s; client peak {client_bytes / 1e9:.2f} GB"
            )
    return "\n".join(lines)


STUDIES: dict[str, Callable[[Path], str]] = {
    "lazy": time_lazy_queries,
    "pseudoproxies": evaluate_pseudoproxies,
    "fingerprinting": evaluate_fingerprinting,
    "lagged": evaluate_lagged_links,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for name in only or STUDIES:
        print(f"{name}\n{STUDIES[name](data)}\n", flush=True)


if __name__ == "__main__":
    main()
