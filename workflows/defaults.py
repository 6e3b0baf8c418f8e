"""Measure the quality of the default model and the cost of selecting it.

DATA is the directory of the real data sets.
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from sklearn.covariance import LedoitWolf

import dcq_dask as dcq
from workflows import truths
from workflows.cases import Loaders, get_real_loaders
from workflows.timing import time_call

FIELDS = ("pressure", "pacific", "wind", "sst")  # The data sets that are spatial fields.
TRADING_DAYS_PER_YEAR = 252
TRADING_DAYS_PER_QUARTER = 63


def compute_alpha_floor(samples: np.ndarray) -> float:
    """Return sqrt(log(p) / n), the noise floor of alpha for independent `samples` of shape (n, p)."""
    return float(np.sqrt(np.log(samples.shape[1]) / len(samples)))


def split_train_test(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first three quarters of the rows and the rest, both standardized by the former.

    A data set of over 4,000 columns is reduced to 2,500. Columns that are constant in training are dropped.
    """
    column_count = samples.shape[1]
    if column_count > 4000:
        samples = samples[:, column_count // 3 : column_count // 3 + 2500]
    training = samples[: 3 * len(samples) // 4]
    is_varying = training.std(axis=0) > 1e-8 * samples.std(axis=0)
    training = training[:, is_varying]
    standardized = (samples[:, is_varying] - training.mean(axis=0)) / training.std(axis=0)
    return standardized[: len(training)], standardized[len(training) :]


def compute_log_density_gain(result: Any, test: np.ndarray) -> float:
    """Return the mean log-density of `test` per variable, minus that under independent standard normals.

    It uses only dense linear algebra, so that it is independent of `Result.validate`.
    """
    precision = result.precision.toarray()
    quadratic_excess = np.vdot(test @ precision - test, test) / len(test)
    return float(np.linalg.slogdet(precision)[1] - quadratic_excess) / 2 / len(precision)


def compute_realized_volatility(
    returns: np.ndarray, estimate_precision: Callable[[np.ndarray], Any]
) -> float:
    """Return the annualized volatility of a minimum-variance portfolio, refitted quarterly.

    Each fit uses the preceding year of daily `returns`.
    """
    portfolio_returns = []
    for day in range(TRADING_DAYS_PER_YEAR, len(returns), TRADING_DAYS_PER_QUARTER):
        weights = estimate_precision(returns[day - TRADING_DAYS_PER_YEAR : day]).sum(axis=1)
        portfolio_returns.append(returns[day : day + TRADING_DAYS_PER_QUARTER] @ weights / weights.sum())
    return float(np.concatenate(portfolio_returns).std() * np.sqrt(TRADING_DAYS_PER_YEAR))


def report_held_out_gains(loaders: Loaders) -> None:
    """Compare the default with uniform weights and with the adaptive fit."""
    print("| | Uniform: gain, degree | Default: gain, degree, min_weight | Adaptive: gain, degree |")
    for name, load_samples in loaders.items():
        training, test = split_train_test(load_samples())
        results = [
            dcq.fit(training, **options) for options in ({"weighting": "uniform"}, {}, {"adaptive": True})
        ]
        cells = [
            f"{compute_log_density_gain(result, test):.3f}, {result.mean_degree:.0f}" for result in results
        ]
        print(
            f"| {name} | {cells[0]} | {cells[1]}, {results[1].selection.min_weight} | {cells[2]} |",
            flush=True,
        )


def compute_median_shrinkage(result: Any, samples: np.ndarray) -> float:
    """Return the median amount by which `result` lowers the correlations above 0.9, in about 50 columns."""
    stds = samples.std(axis=0)
    columns = np.flatnonzero(result.labels >= 0)[:: result.n_modelled // 50]
    with np.errstate(invalid="ignore", divide="ignore"):
        standardized = (samples - samples.mean(axis=0)) / stds
        observed = standardized.T @ standardized[:, columns] / len(samples)
        modeled = result.covariance(columns.tolist()) / np.outer(stds, stds[columns])
    observed[columns, np.arange(len(columns))] = 0
    return float(np.median((observed - modeled)[observed > 0.9]))


def report_whole_fields(loaders: Loaders) -> None:
    """Compare the default with the uniform fit at the noise floor, on all cells of the two global fields."""
    print("| | Gain | Shrinkage above 0.9 | Sweeps | Time |")
    for name in ("wind", "sst"):
        samples = loaders[name]()
        training, test = np.split(samples, [3 * len(samples) // 4])
        for label, alpha in (("uniform", compute_alpha_floor(training)), ("default", None)):
            result, seconds = time_call(partial(dcq.fit, training, alpha))
            sweep_count = max(event.iteration or 0 for event in result.history)
            print(
                f"| {name}, {label} | {result.validate(test).gain:.3f} "
                f"| {compute_median_shrinkage(result, training):.3f} | {sweep_count} | {seconds:.0f} s |",
                flush=True,
            )


def report_null_degrees(loaders: Loaders) -> None:
    """Measure the mean degree of the default model on independent variables, where all edges are false."""
    rng = np.random.default_rng(0)
    genes = loaders["leukemia"]()
    generators = {
        "102 x 2,000": lambda: rng.standard_normal((102, 2000)),
        "1,000 x 200": lambda: rng.standard_normal((1000, 200)),
        "Shuffled leukemia": lambda: rng.permuted(genes, axis=0),
    }
    for name, generate in generators.items():
        max_degree = max(dcq.fit(generate()).mean_degree for _ in range(20))
        print(f"{name}: the largest mean degree in 20 draws is", max_degree)


def report_selection_cost(loaders: Loaders) -> None:
    """Compare the time to select the default alpha with the time of the fit at that alpha."""
    inputs = {name: loaders[name] for name in ("golub", "wind", "sst")}
    for name in ("chain", "factor_model", "smooth_field"):
        inputs[name] = partial(getattr(dcq.datasets, name), 200, 5000)
    inputs["noise"] = lambda: np.random.default_rng(0).standard_normal((200, 5000))
    for name, load_samples in inputs.items():
        result = dcq.fit(load_samples())
        seconds = result.diagnostics()["seconds"]
        fit_seconds = sum(seconds.get(stage, 0) for stage in ("plan", "blocks", "refine"))
        print(
            f"{name}: alpha {result.alpha:.3f} in {seconds['select']:.2f} s, "
            f"and its fit in {fit_seconds:.2f} s"
        )


def report_backtest(loaders: Loaders) -> None:
    """Compare estimators by the realized volatility of their minimum-variance portfolios."""
    estimators = {
        "the default": lambda window: dcq.fit(window).precision,
        "uniform weights": lambda window: dcq.fit(window, weighting="uniform").precision,
        "degree:10": lambda window: dcq.fit(window, "degree:10").precision,
        "Ledoit-Wolf": lambda window: LedoitWolf().fit(window).precision_,
    }
    for name, estimator in estimators.items():
        volatility = compute_realized_volatility(loaders["sp500"](), estimator)
        print(f"Realized volatility with {name}: {volatility:.2%}")


def report_inference_rates(_: Loaders) -> None:
    """Measure the false discoveries, coverage and power of `infer`, from initial fits at three alphas."""
    cases = {
        "Chain, 0.95": (truths.make_ar1_precision(200), 1000, 0.0),
        "The same, in time at 0.68": (truths.make_ar1_precision(200), 1000, 0.68),
        "Lattice": (truths.make_lattice_precision(20), 5000, 0.0),
        "Random": (truths.make_random_precision(200), 1000, 0.0),
    }
    for name, (truth, sample_count, autocorrelation) in cases.items():
        inputs = [
            truths.add_autocorrelation(truths.draw_samples(truth, sample_count, seed), autocorrelation)
            for seed in range(10)
        ]
        for alpha in (None, 0.9, 0.02):
            tables = (dcq.infer(dcq.fit(samples, alpha), samples, pairs="all") for samples in inputs)
            rates = np.mean([truths.compute_inference_rates(table, truth) for table in tables], axis=0)
            print(
                f"{name}, first alpha {alpha}: false discoveries, coverage of edges, power:", rates.round(3)
            )


STUDIES = {
    "held_out": report_held_out_gains,
    "fields": report_whole_fields,
    "noise": report_null_degrees,
    "cost": report_selection_cost,
    "backtest": report_backtest,
    "inference": report_inference_rates,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    dcq.fit(dcq.datasets.smooth_field(50, 4100))  # Loads the kernels.
    for name in only or STUDIES:
        STUDIES[name](get_real_loaders(data))


if __name__ == "__main__":
    main()
