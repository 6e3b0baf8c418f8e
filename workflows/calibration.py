"""Rejection rates of `compare` and `infer` without a true effect, and their power and time with one."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np
import pandas as pd

import dcq_dask as dcq
from workflows import non_gaussian, truths
from workflows.timing import time_call

Generator = np.random.Generator
Arguments = dict[str, Any]
GROUP_SIZES = (60, 240)
VARIABLE_COUNT = 20
SERIES_SHAPE = (730, 60)


def draw_chain(
    rng: Generator, row_count: int, column_count: int = VARIABLE_COUNT, correlation: float = 0.6
) -> np.ndarray:
    return truths.draw_samples(truths.make_ar1_precision(column_count, correlation), row_count, rng)


def split_rows(values: Any, first_size: int = GROUP_SIZES[0], **options: Any) -> Arguments:
    """Return the arguments of `compare` that put the first `first_size` rows in one group."""
    return {"data": values, "groups": np.arange(len(values)) >= first_size, **options}


def rescale_first_group(rng: Generator, values: np.ndarray) -> np.ndarray:
    """Give each variable another mean and scale in the first group, in place."""
    first = values[: GROUP_SIZES[0]]
    first *= rng.lognormal(0, 1, values.shape[1])
    first += rng.normal(0, 3, values.shape[1])
    return values


def generate_unequal_groups(rng: Generator) -> Arguments:
    return split_rows(draw_chain(rng, 175 + 838), 175)


def generate_missing_values(rng: Generator, missing: str, rates: tuple[float, float] = (0, 0.2)) -> Arguments:
    values = draw_chain(rng, 1000, 6, 0.85)
    values[rng.random(values.shape) < np.repeat(rates, 500)[:, None]] = np.nan
    return split_rows(values, 500, missing=missing)


def generate_rare_item(rng: Generator, shift: float = 0) -> Arguments:
    """Five-point ratings, which are `shift` higher in the first group, and an item that 0.5% endorse."""
    ratings = np.clip(np.round(draw_chain(rng, 100 + 500, 12) + 3), 1, 5)
    ratings[:100] += shift
    values = np.column_stack([ratings, rng.random(len(ratings)) < 0.005])
    return split_rows(values, 100, alpha=0.065)  # Near the default, at which the item has false edges.


def generate_sparse_counts(rng: Generator, depth_ratio: float = 1, **options: Any) -> Arguments:
    """Poisson counts. They are independent if `depth_ratio` is not 1, as that changes a correlation."""
    latent = draw_chain(rng, sum(GROUP_SIZES), 40, 0.6 if depth_ratio == 1 else 0)
    rates = np.exp(latent + rng.normal(-3, 1, 40))
    rates[: GROUP_SIZES[0]] *= depth_ratio
    return split_rows(rng.poisson(rates), log1p=True, **options)


def generate_differential_counts(rng: Generator) -> Arguments:
    """Independent Poisson counts, each with another mean in the first group."""
    log_rates = np.tile(rng.normal(-2.5, 1, 40), (sum(GROUP_SIZES), 1))
    log_rates[: GROUP_SIZES[0]] += rng.normal(0, 1, 40)
    return split_rows(rng.poisson(np.exp(log_rates)), log1p=True)


def generate_varying_depths(rng: Generator, is_closed: bool = False) -> Arguments:
    """Counts or proportions of one network, whose depth varies far more in the first group."""
    log_rates = draw_chain(rng, sum(GROUP_SIZES)) / 2
    log_rates[: GROUP_SIZES[0]] += rng.normal(0, 0.8, (GROUP_SIZES[0], 1))
    counts = non_gaussian.draw_counts(rng, log_rates, mean=2, spread=1)
    return split_rows(counts / counts.sum(axis=1, keepdims=True) if is_closed else counts, log1p=True)


def generate_rescaled_groups(
    rng: Generator, transform: Callable[..., np.ndarray] = np.asarray, **options: Any
) -> Arguments:
    return split_rows(rescale_first_group(rng, transform(draw_chain(rng, sum(GROUP_SIZES)))), **options)


def generate_autocorrelated_series(rng: Generator) -> Arguments:
    return {"data": [truths.add_autocorrelation(draw_chain(rng, row_count), 0.7) for row_count in (200, 300)]}


def generate_seasonal_series(rng: Generator) -> Arguments:
    """Monthly samples, with another seasonal cycle and trend in each group."""
    tables = []
    for row_count in GROUP_SIZES:
        months = np.arange(row_count)
        cycle = rng.normal(0, 2, (12, VARIABLE_COUNT))[months % 12]
        trend = np.outer(months, rng.normal(0, 0.05, VARIABLE_COUNT))
        dates = pd.date_range("1980-01-01", periods=row_count, freq="MS")
        tables.append(pd.DataFrame(draw_chain(rng, row_count) + cycle + trend, dates))
    return {"data": tables, "anomalies": "monthly", "detrend": True}


def generate_confounded_groups(rng: Generator) -> Arguments:
    """Eight confounds, with other effects in each group."""
    confounds = rng.normal(size=(sum(GROUP_SIZES), 8))
    effects = [
        group_confounds @ rng.normal(size=(8, VARIABLE_COUNT))
        for group_confounds in np.split(confounds, GROUP_SIZES[:1])
    ]
    return split_rows(draw_chain(rng, len(confounds)) + np.concatenate(effects), confounds=confounds)


def generate_confounded_counts(rng: Generator) -> Arguments:
    arguments = generate_sparse_counts(rng)
    return arguments | {"confounds": np.count_nonzero(arguments["data"], axis=1)[:, None].astype(float)}


def generate_planted_difference(
    rng: Generator,
    transform: Callable[..., np.ndarray] = np.asarray,
    missing_rates: tuple[float, float] = (0, 0),
    **options: Any,
) -> Arguments:
    """Two groups of 150 rows with different means and scales, whose graphs share 80% of their edges."""
    graphs = truths.make_related_precisions(VARIABLE_COUNT, 2, 0.8, int(rng.integers(2**31)))
    groups = [transform(truths.draw_samples(graph, 150, rng)) for graph in graphs]
    for values, rate in zip(groups, missing_rates, strict=True):
        values[rng.random(values.shape) < rate] = np.nan
    return {"data": [groups[0], 5 + 3 * groups[1]], **options}


COMPARE_NULL_CASES: dict[str, Callable[[Generator], Arguments]] = {
    "unequal groups": generate_unequal_groups,
    "missing in one group, drop": partial(generate_missing_values, missing="drop"),
    "missing in one group, mean": partial(generate_missing_values, missing="mean"),
    "missing 20% and 23%, mean": partial(generate_missing_values, missing="mean", rates=(0.2, 0.23)),
    "rare item": generate_rare_item,
    "rare item, different means": partial(generate_rare_item, shift=1),
    "sparse counts": generate_sparse_counts,
    "sparse counts, normal scores": partial(generate_sparse_counts, correlation="normal-scores"),
    "sparse counts, confound": generate_confounded_counts,
    "sparse counts, lower depth": partial(generate_sparse_counts, depth_ratio=1 / 3),
    "sparse counts, higher depth": partial(generate_sparse_counts, depth_ratio=3),
    "sparse counts, different means": generate_differential_counts,
    "counts, varying depth": generate_varying_depths,
    "proportions, varying depth": partial(generate_varying_depths, is_closed=True),
    "rescaled Gaussian": generate_rescaled_groups,
    "rescaled log-normal": partial(generate_rescaled_groups, transform=np.exp),
    "rescaled normal scores": partial(
        generate_rescaled_groups, transform=np.exp, correlation="normal-scores"
    ),
    "autocorrelated": generate_autocorrelated_series,
    "anomalies and trend": generate_seasonal_series,
    "confounds": generate_confounded_groups,
}
COMPARE_POWER_CASES: dict[str, Callable[[Generator], Arguments]] = {
    "Gaussian": generate_planted_difference,
    "log-normal": partial(generate_planted_difference, transform=lambda values: np.exp(values / 2)),
    "normal scores": partial(generate_planted_difference, transform=np.exp, correlation="normal-scores"),
    "sparse": partial(generate_planted_difference, transform=lambda values: np.floor(values.clip(0))),
    "missing in one group": partial(generate_planted_difference, missing_rates=(0, 0.2), missing="mean"),
    "missing in both groups": partial(generate_planted_difference, missing_rates=(0.2, 0.2), missing="mean"),
}
WEIGHT_CASES: dict[str, Callable[[Generator], Arguments]] = {
    "halflife": lambda _: {"halflife": 60},
    "halflife, n_effective auto": lambda _: {"halflife": 60, "n_effective": "auto"},
    "halflife, n_effective 500": lambda _: {"halflife": 60, "n_effective": 500},
    "uneven": lambda rng: {"sample_weight": rng.exponential(size=SERIES_SHAPE[0])},
    "75% zeros": lambda rng: {"sample_weight": 1.0 * (rng.random(SERIES_SHAPE[0]) < 0.25)},
    "log-normal": lambda rng: {"sample_weight": rng.lognormal(0, 1.5, SERIES_SHAPE[0])},
    "Pareto": lambda rng: {"sample_weight": 1 + rng.pareto(1.5, SERIES_SHAPE[0]).clip(max=300)},
}


def measure_rejection_rate(generate: Callable[[Generator], Arguments], trial_count: int) -> float:
    """Return the fraction of seeded trials in which `compare` rejects at the 5% level."""
    defaults = {"permutations": 39, "alpha": 0.15, "n_threads": 1, "progress": False}
    p_values = [
        dcq.compare(**defaults | generate(np.random.default_rng(seed)), random_state=seed).p_value
        for seed in range(trial_count)
    ]
    return float(np.mean(np.array(p_values) <= 0.05))


def infer_with_weights(case: str, precision: np.ndarray, autocorrelation: float, seed: int) -> pd.DataFrame:
    """Return the table of `infer` for all pairs, on an AR(1) series with the weights of `case`."""
    rng = np.random.default_rng(seed)
    samples = truths.add_autocorrelation(
        truths.draw_samples(precision, SERIES_SHAPE[0], rng), autocorrelation
    )
    options = WEIGHT_CASES[case](rng) | {"n_threads": 1, "progress": False}
    return dcq.infer(dcq.fit(samples, 0.5, **options), samples, pairs="all", **options)


def measure_discovery_rate(case: str, autocorrelation: float, trial_count: int) -> float:
    """Return the fraction of seeded trials in which `infer` makes a discovery among independent variables."""
    identity = np.eye(SERIES_SHAPE[1])
    tables = (infer_with_weights(case, identity, autocorrelation, seed) for seed in range(trial_count))
    return float(np.mean([table.discovery.any() for table in tables]))


def report_compare_rates(cases: dict[str, Callable[[Generator], Arguments]], trial_count: int) -> None:
    for name, generate in cases.items():
        rate = measure_rejection_rate(generate, trial_count)
        print(f"compare, {name}: rejects in {rate:.1%} of {trial_count} trials", flush=True)


def report_compare_times() -> None:
    rng = np.random.default_rng(0)
    dcq.compare(**generate_unequal_groups(rng), progress=False)  # Loads the kernels.
    for row_count, column_count in ((300, 20), (600, 2000)):
        arguments = split_rows(draw_chain(rng, row_count, column_count), row_count // 2, progress=False)
        for options in ({}, {"detrend": True}, {"correlation": "normal-scores"}):
            _, seconds = time_call(partial(dcq.compare, **arguments, **options, alpha=0.2, n_threads=1))
            print(f"compare, {row_count} x {column_count}, {options}: {seconds:.2f} s", flush=True)


def report_infer_rates() -> None:
    chain = truths.make_chain_precision(SERIES_SHAPE[1])
    for case in WEIGHT_CASES:
        white, autocorrelated = (measure_discovery_rate(case, value, 100) for value in (0, 0.6))
        rates = [
            truths.compute_inference_rates(infer_with_weights(case, chain, 0, seed), chain)
            for seed in range(10)
        ]
        false_fractions, _, powers = np.transpose(rates)
        print(
            f"infer, {case}: a discovery in {white:.0%} of 100 trials on white noise and "
            f"{autocorrelated:.0%} on AR(1) noise; finds {powers.mean():.0%} of a chain's edges, with "
            f"{np.nan_to_num(false_fractions).mean():.1%} false discoveries",
            flush=True,
        )


STUDIES: dict[str, Callable[[], None]] = {
    "compare-level": partial(report_compare_rates, COMPARE_NULL_CASES, 200),
    "compare-power": partial(report_compare_rates, COMPARE_POWER_CASES, 100),
    "compare-time": report_compare_times,
    "infer": report_infer_rates,
}


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for name in only or STUDIES:
        STUDIES[name]()


if __name__ == "__main__":
    main()
