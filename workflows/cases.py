"""The problems that the benchmarks and studies use: real data sets from a directory, and generated ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import ndimage, signal

from dcq_dask import datasets

Loaders = dict[str, Callable[[], np.ndarray]]  # By the name of a data set, a function that loads its samples.


@dataclass(frozen=True)
class Case:
    """A data set and a penalty."""

    name: str
    alpha: float
    loader: Callable[[], np.ndarray]
    size: int | None = None  # The number of variables of a generated case. None for real data.

    @property
    def label(self) -> str:
        """A unique name, such as "chain/500/0.25" or "wind/0.5"."""
        return "/".join(str(field) for field in (self.name, self.size, self.alpha) if field)

    def load_samples(self) -> np.ndarray:
        """Return the samples without constant columns or missing values, which most peers reject."""
        values = self.loader()
        stds = values.std(axis=0)
        return np.ascontiguousarray(values[:, stds > 1e-10 * np.nanmax(stds)])


class Dataset(NamedTuple):
    """A real data set in the data directory."""

    file_name: str
    reader: Callable[[Path], np.ndarray]
    alphas: list[float]


def compute_correlation(samples: np.ndarray) -> np.ndarray:
    standardized = (samples - samples.mean(axis=0)) / samples.std(axis=0)
    return standardized.T @ standardized / len(standardized)


def _read_table(path: Path) -> np.ndarray:
    return np.load(path)["X"].astype(float)


def _read_field(path: Path) -> np.ndarray:
    field = xr.load_dataarray(path)
    return field.values.reshape(len(field), -1).astype(float)


def _read_monthly_anomalies(path: Path) -> np.ndarray:
    values = _read_field(path)
    return values - np.array([values[month % 12 :: 12].mean(axis=0) for month in range(len(values))])


def _read_log_returns(path: Path) -> np.ndarray:
    """Return log returns, clipped at six mean absolute deviations as the prices have unadjusted splits."""
    returns = np.diff(np.log(_read_table(path)), axis=0)
    limit = 6 * np.abs(returns - returns.mean(axis=0)).mean(axis=0)
    return returns.clip(-limit, limit)


def _read_expressed_genes(path: Path) -> np.ndarray:
    """Return log(1 + count) for the genes that are expressed in at least a tenth of the cells."""
    counts = _read_table(path)
    return np.log1p(counts[:, np.count_nonzero(counts, axis=0) >= len(counts) // 10])


def _read_detrended(path: Path) -> np.ndarray:
    return signal.detrend(_read_table(path), axis=0)


def load_wind() -> np.ndarray:
    """Return the bundled wind anomalies as a matrix of shape (132, 10512)."""
    field = datasets.wind_anomalies()
    return field.values.reshape(len(field), -1)


def make_global_field(values: np.ndarray, max_latitude: float) -> xr.DataArray:
    """Label `values`, of shape (time, lat, lon), with a regular grid over all longitudes."""
    latitudes = np.linspace(-max_latitude, max_latitude, values.shape[1])
    longitudes = np.linspace(0, 360, values.shape[2], endpoint=False)
    return xr.DataArray(values, {"lat": latitudes, "lon": longitudes}, ("time", "lat", "lon"))


def interpolate_wind(zoom: int) -> xr.DataArray:
    """Return the wind field without the poles, on a grid that is `zoom` times finer along both axes.

    Cubic interpolation makes it as smooth as a real product of that resolution.
    """
    coarse = datasets.wind_anomalies().values[:, 1:-1].astype(np.float32)
    return make_global_field(ndimage.zoom(coarse, (1, zoom, zoom), order=3, mode="nearest"), 87.5)


def load_fine_wind() -> np.ndarray:
    """Return the wind field at twice its resolution, as a matrix of samples by variables."""
    field = interpolate_wind(2)
    return field.values.reshape(len(field), -1).astype(float)


REAL_DATASETS = {  # The last alpha of each is near its noise floor.
    "sp500": Dataset("stock_sp500_close.npz", _read_log_returns, [0.1, 0.07]),
    "pressure": Dataset("climate_ncep_slp_daily.nc", _read_field, [0.1, 0.04]),
    "leukemia": Dataset("gene_leukemia_1255.npz", _read_table, [0.5, 0.3]),
    "pacific": Dataset("climate_pacific_sst.nc", _read_field, [0.5, 0.16]),
    "golub": Dataset("gene_golub_7129.npz", _read_table, [0.6, 0.35]),
    "sst": Dataset("climate_ersst.nc", _read_monthly_anomalies, [0.5, 0.27]),
}
LARGE_DATASETS = {
    "hsmm": Dataset("gene_hsmm.npz", _read_expressed_genes, [0.19]),
    "fmri": Dataset("fmri_studyforrest.npz", _read_detrended, [0.6]),
}
# For each generator, the alphas that give a sparse, a medium and a dense solution with `N_SAMPLES` samples.
GENERATOR_ALPHAS = {
    "chain": [0.5, 0.25, 0.1],
    "random_sparse": [0.35, 0.2, 0.1],
    "scale_free": [0.5, 0.25, 0.1],
    "many_components": [0.5, 0.3, 0.1],
    "factor_model": [0.5, 0.3, 0.1],
    "smooth_field": [0.7, 0.4, 0.15],
}
N_SAMPLES = 200


def _list_available_cases(catalog: dict[str, Dataset], directory: Path | None) -> list[Case]:
    return [
        Case(name, alpha, partial(dataset.reader, directory / dataset.file_name))
        for name, dataset in catalog.items()
        for alpha in dataset.alphas
        if directory and (directory / dataset.file_name).exists()
    ]


def list_real_cases(directory: Path | None) -> list[Case]:
    """Return the cases of the `REAL_DATASETS` that are in `directory`, and of the bundled wind field."""
    wind_cases = [Case("wind", 0.5, load_wind), Case("wind", 0.265, load_wind)]
    return _list_available_cases(REAL_DATASETS, directory) + wind_cases


def list_large_cases(directory: Path | None) -> list[Case]:
    """Return the available cases that are too large for the memory of any peer."""
    return [*_list_available_cases(LARGE_DATASETS, directory), Case("fine_wind", 0.28, load_fine_wind)]


def list_generated_cases(sizes: list[int], seed: int) -> list[Case]:
    """Return a case for each number of variables in `sizes`, each generator and each of its alphas."""
    return [
        Case(name, alpha, partial(getattr(datasets, name), N_SAMPLES, size, seed=seed), size)
        for size in sizes
        for name, alphas in GENERATOR_ALPHAS.items()
        for alpha in alphas
    ]


def get_real_loaders(directory: Path | None) -> Loaders:
    """Return a function that loads the samples of each data set of `list_real_cases`, by name."""
    return {case.name: case.load_samples for case in list_real_cases(directory)}


def load_dataset(name: str, directory: Path | None) -> np.ndarray:
    """Return the samples of the real or large data set `name`."""
    cases = list_real_cases(directory) + list_large_cases(directory)
    return next(case for case in cases if case.name == name).load_samples()
