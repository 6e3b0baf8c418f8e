"""Compare background covariances for data assimilation, each estimated from a small ensemble.

Each trial draws the members from the first three quarters of a field's record. The later states are then
inferred from noisy observations of a few cells. DATA is a directory with the pressure and Pacific fields.
"""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import xarray as xr
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf

import dcq_dask as dcq
from workflows.benchmark.report import format_markdown_table

FIELD_FILES = {"pressure": "climate_ncep_slp_daily.nc", "pacific": "climate_pacific_sst.nc"}
MEMBER_COUNT = 40
OBSERVATION_COUNT = 60
NOISE_FRACTION = 0.3  # An observation's error, as a fraction of its cell's standard deviation.
MAX_STATE_COUNT = 200
HALF_WIDTHS_KM = (1000, 1500, 2000, 3000, 4000, 6000, 9000)  # Gaspari-Cohn is zero beyond twice this.
EARTH_RADIUS_KM = 6371


class Trial(NamedTuple):
    """An ensemble, and the true states to infer from noisy observations."""

    members: xr.DataArray  # Of shape (member, cell).
    states: np.ndarray
    observed_cells: np.ndarray
    observations: np.ndarray
    noise: np.ndarray  # The standard deviation of each observed cell's error.


def load_field(name: str, data_directory: Path) -> xr.DataArray:
    """Return a field of about 570 cells with the dimensions (time, cell), without missing cells."""
    field = xr.load_dataarray(data_directory / FIELD_FILES[name]).astype(float)
    if name == "pacific":
        field = field[:, ::2, ::2]
    return field.stack(cell=("lat", "lon")).dropna("cell").reset_index("cell")


def draw_trial(field: xr.DataArray, seed: int) -> Trial:
    rng = np.random.default_rng(seed)
    training_count = 3 * len(field) // 4
    members = field[np.sort(rng.choice(training_count, MEMBER_COUNT, replace=False))]
    states = rng.permutation(field.values[training_count:])[:MAX_STATE_COUNT]
    cells = rng.choice(field.shape[1], OBSERVATION_COUNT, replace=False)
    noise = NOISE_FRACTION * field.values.std(axis=0)[cells]
    observations = states[:, cells] + noise * rng.standard_normal((len(states), OBSERVATION_COUNT))
    return Trial(members, states, cells, observations, noise)


def compute_analysis_error(trial: Trial, covariance: np.ndarray) -> float:
    """Return the root mean squared error of the Kalman update with the background `covariance`."""
    means = trial.members.values.mean(axis=0)
    cells = trial.observed_cells
    innovation_covariance = covariance[np.ix_(cells, cells)] + np.diag(trial.noise**2)
    gain = np.linalg.solve(innovation_covariance, covariance[cells])
    analysis = means + (trial.observations - means[cells]) @ gain
    return float(np.sqrt(np.mean((analysis - trial.states) ** 2)))


def compute_gaspari_cohn(ratios: np.ndarray) -> np.ndarray:
    """Return the taper of Gaspari and Cohn (1999, equation 4.10) at these distances over the half-width."""
    inner = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], ratios)
    outer = np.polyval([1 / 12, -1 / 2, 5 / 8, 5 / 3, -5, 4], ratios) - 2 / (3 * ratios.clip(1))
    return np.select([ratios <= 1, ratios < 2], [inner, outer])


def compute_chord_distances(field: xr.DataArray) -> np.ndarray:
    """Return the straight-line distances between the cells in km, for which the taper is definite."""
    latitudes, longitudes = np.radians([field.lat, field.lon], dtype=float)
    radii = np.cos(latitudes)
    points = np.column_stack([radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)])
    return EARTH_RADIUS_KM * cdist(points, points)


def estimate_baselines(members: xr.DataArray) -> dict[str, np.ndarray]:
    """Return the sample covariance, Ledoit and Wolf's, and the localized one for each half-width."""
    values = members.values
    stds = values.std(axis=0)
    sample_covariance = np.cov(values.T)
    covariances = {
        "Sample covariance": sample_covariance,
        "Ledoit-Wolf": ledoit_wolf(values / stds)[0] * np.outer(stds, stds),
    }
    distances = compute_chord_distances(members)
    for half_width in HALF_WIDTHS_KM:
        taper = compute_gaspari_cohn(distances / half_width)
        covariances[f"Gaspari-Cohn, {half_width} km"] = sample_covariance * taper
    return covariances


def compute_mean_errors(field: xr.DataArray, fits: dict[str, dict], seeds: range) -> dict[str, float]:
    """Return each method's mean error over the trials. `fits` has the options of `dcq.fit` by name."""
    errors = defaultdict(list)
    for seed in seeds:
        trial = draw_trial(field, seed)
        covariances = estimate_baselines(trial.members)
        for name, options in fits.items():
            covariances[name] = np.asarray(dcq.fit(trial.members, **options).covariance())
        for name, covariance in covariances.items():
            errors[name].append(compute_analysis_error(trial, covariance))
    return {name: float(np.mean(values)) for name, values in errors.items()}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--trials", default=5)
def main(data: Path, trials: int) -> None:
    warnings.simplefilter("ignore")
    fits = {"The default": {}, "weighting='uniform'": {"weighting": "uniform"}}
    for min_weight in (0.03, 0.01):
        fits[f"min_weight={min_weight}"] = {"weighting": "distance", "min_weight": min_weight}
    columns = [compute_mean_errors(load_field(name, data), fits, range(trials)) for name in FIELD_FILES]
    rows = [[method, *(f"{errors[method]:.4f}" for errors in columns)] for method in columns[0]]
    print(format_markdown_table(["Error", *FIELD_FILES], rows))


if __name__ == "__main__":
    main()
