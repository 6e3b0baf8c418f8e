"""Compare the imputation of missing values with baselines.

DATA is a directory with the Pacific field and the Colorado stations.
"""

import warnings
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import xarray as xr
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import dcq_dask as dcq
from workflows.benchmark.checks import time_dense_inverse
from workflows.benchmark.report import format_markdown_table
from workflows.timing import measure_seconds, time_call


def load_pacific(data_directory: Path) -> np.ndarray:
    """Return the Pacific sea surface temperatures, without the cells that have missing values."""
    values = xr.load_dataarray(data_directory / "climate_pacific_sst.nc").values.astype(float)
    return values[:, np.isfinite(values).all(axis=0)]


def load_colorado(data_directory: Path) -> pd.DataFrame:
    """Return monthly maximum temperatures by station. The file has no dates, but starts in a January."""
    values = np.load(data_directory / "climate_colorado_tmax.npz")["X"].astype(float)
    return pd.DataFrame(values, pd.date_range("1895", periods=len(values), freq="MS"))


def mask_values(values: np.ndarray, fraction: float) -> np.ndarray:
    """Return a copy of `values` in which a seeded random `fraction` of the entries is NaN."""
    return np.where(np.random.default_rng(0).random(values.shape) < fraction, np.nan, values)


def impute_by_ridge(training: np.ndarray, rows: np.ndarray, strength: float) -> np.ndarray:
    """Regress the missing values of each row on its observed ones. `training` is centered and complete."""
    imputed = np.nan_to_num(rows)
    for row, is_observed in zip(imputed, ~np.isnan(rows), strict=True):
        predictors = training[:, is_observed]
        sample_count, predictor_count = predictors.shape
        ridge = strength * sample_count
        if sample_count < predictor_count:
            gram = predictors @ predictors.T + ridge * np.eye(sample_count)
            sample_weights = np.linalg.solve(gram, predictors @ row[is_observed])
        else:
            gram = predictors.T @ predictors + ridge * np.eye(predictor_count)
            sample_weights = predictors @ np.linalg.solve(gram, row[is_observed])
        row[~is_observed] = sample_weights @ training[:, ~is_observed]
    return imputed


def impute_by_eofs(values: np.ndarray, rank: int, iteration_count: int = 60) -> np.ndarray:
    """Iteratively replace the missing values by their reconstruction from the leading `rank` EOFs."""
    is_missing = np.isnan(values)
    imputed = np.nan_to_num(values)
    modes = np.linalg.svd(imputed, full_matrices=False)[2][:rank].T
    for _ in range(iteration_count):
        modes = np.linalg.qr(imputed.T @ (imputed @ modes))[0]
        imputed = np.where(is_missing, imputed @ modes @ modes.T, imputed)
    return imputed


def make_baselines(training: np.ndarray | None, rows: np.ndarray) -> dict[str, list]:
    """Return, for each baseline, one function per setting that imputes the centered `rows`.

    Without `training`, the baselines learn from `rows` alone.
    """
    stacked = rows if training is None else np.vstack([training, rows])

    def run_ridge(strength: float) -> np.ndarray:
        complete = impute_by_eofs(rows, 10) if training is None else training
        return impute_by_ridge(complete, rows, strength)

    def run_eofs(rank: int) -> np.ndarray:
        return impute_by_eofs(stacked, rank)[-len(rows) :]

    def run_imputer(imputer) -> np.ndarray:
        return imputer.set_params(keep_empty_features=True).fit_transform(stacked)[-len(rows) :]

    iterative = IterativeImputer(n_nearest_features=40, max_iter=4, random_state=0)
    return {
        "Ridge regression": [partial(run_ridge, strength) for strength in (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)],
        "Iterated EOFs": [partial(run_eofs, rank) for rank in (5, 10, 20, 40, 80)],
        "KNNImputer": [partial(run_imputer, KNNImputer(n_neighbors=count)) for count in (5, 15)],
        "IterativeImputer": [partial(run_imputer, iterative)],
    }


def score_imputation(
    truth: np.ndarray, rows: np.ndarray, mean: np.ndarray, std: np.ndarray | None = None
) -> list[str]:
    """Return the formatted RMSE and 95% interval coverage, over the values that are masked in `rows`."""
    is_masked = np.isnan(rows) & ~np.isnan(truth)
    errors = (mean - truth)[is_masked]
    coverage = "" if std is None else f"{np.mean(abs(errors) < 1.96 * std[is_masked]):.0%}"
    return [f"{np.sqrt(np.mean(errors**2)):.3f}", coverage]


def _compare_with_baselines(truth, rows, results: dict, training, means) -> str:
    """Return a table of scores. Each baseline gets the setting that is best on the masked values."""
    values = np.asarray(rows)
    table = []
    for name, result in results.items():
        mean, std = map(np.asarray, result.impute(rows))
        table.append([name, *score_imputation(truth, values, mean, std)])
    for name, variants in make_baselines(training, values - means).items():
        best_scores = min(score_imputation(truth, values, impute() + means) for impute in variants)
        table.append([name, *best_scores])
    return format_markdown_table(["Method", "Error", "Coverage"], table)


def evaluate_pacific(data_directory: Path) -> str:
    """Fit complete rows, and impute later rows of which 30% or 90% is masked."""
    training, truth = np.split(load_pacific(data_directory), [300])
    means = training.mean(axis=0)
    default = dcq.fit(training)
    results = {"The default": default, "Uniform weights": dcq.fit(training, weighting="uniform")}
    lines = []
    for fraction in (0.3, 0.9):
        table = _compare_with_baselines(truth, mask_values(truth, fraction), results, training - means, means)
        lines += [f"{fraction:.0%} hidden", table]
    return "\n".join(lines)


def evaluate_colorado(data_directory: Path) -> str:
    """Mask 10% more of incomplete station records, and both fit and impute those records."""
    table = load_colorado(data_directory)
    rows = table.mask(np.isnan(mask_values(table.to_numpy(), 0.1)))
    monthly_means = rows.groupby(rows.index.month).transform("mean").fillna(rows.mean())
    longitudes, latitudes = np.load(data_directory / "climate_colorado_tmax.npz")["lonlat"].T
    coordinates = {"time": rows.index, "lat": ("station", latitudes), "lon": ("station", longitudes)}
    stations = xr.DataArray(rows.to_numpy(), coordinates, ("time", "station"))
    fit = partial(dcq.fit, stations, anomalies="monthly")
    default = fit(missing="em")
    results = {
        "The default": default,
        "Uniform weights": fit(missing="em", weighting="uniform"),
        "Without distances": fit(missing="em", weighting="correlation"),
    }
    timing = f"EM took {default.history[-2].iteration} steps and {default.history[-1].seconds:.0f} s."
    truth = table + 0 * rows.mean()  # NaN for the stations that have no observed value.
    comparison = _compare_with_baselines(truth.to_numpy(), stations, results, None, monthly_means.to_numpy())
    return f"{comparison}\n{timing}"


def evaluate_missing_methods(data_directory: Path) -> str:
    """Compare the values of the option `missing` by held-out gain, at decreasing alphas until a fit fails."""
    training, test = np.split(load_pacific(data_directory), [300])
    training = mask_values(training, 0.3)
    alphas_by_method = {"em": [0.03], "pairwise": [0.15, 0.1, 0.07, 0.06], "mean": [0.1, 0.05, 0.03]}
    table = []
    for method, alphas in alphas_by_method.items():
        for alpha in alphas:
            try:
                result = dcq.fit(training, alpha, missing=method, time_limit=None if method == "em" else 60)
            except (dcq.NoSolutionError, dcq.JobError):
                break
            note = result.status
            objectives = [event.objective for event in result.history if event.stage == "refine"]
            if method == "em" and objectives:
                note = f"{len(objectives)} steps, which rose by {np.diff(objectives).max():.0e} at most"
            gain = result.validate(test).gain
            table.append([method, str(alpha), f"{gain:.3f}", f"{result.history[-1].seconds:.0f} s", note])
            if not result.converged:
                break
    return format_markdown_table(["missing", "Alpha", "Held-out gain", "Time", ""], table)


def time_queries(_: Path) -> str:
    """Time queries on the wind model, in seconds and relative to one dense inverse."""
    field = dcq.datasets.wind_anomalies()
    result = dcq.fit(field, 0.265)
    many_patterns = field.copy(data=mask_values(field.values, 0.3))
    single_pattern = field.where(many_patterns[0].notnull().drop_vars("time"))
    dcq.fit(field[:, :8], 0.5).variance()  # Loads the kernels.
    queries = {
        "variance()": result.variance,
        "One pattern of missing values": partial(result.impute, single_pattern),
        "132 patterns": partial(result.impute, many_patterns),
        "communities()": result.communities,
    }
    times = {name: measure_seconds(query) for name, query in queries.items()}
    inverse_seconds = time_dense_inverse()
    rows = [[name, f"{seconds:.2f} s", f"{seconds / inverse_seconds:.2f}"] for name, seconds in times.items()]
    return format_markdown_table(["", "Time", "Inverses"], rows)


STUDIES = {
    "fill_the_pacific": evaluate_pacific,
    "fill_colorado": evaluate_colorado,
    "ways_with_gaps": evaluate_missing_methods,
    "speed": time_queries,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for name in only or STUDIES:
        text, seconds = time_call(partial(STUDIES[name], data))
        print(f"{name}\n{text}\n{seconds:.0f} s in all\n", flush=True)


if __name__ == "__main__":
    main()
