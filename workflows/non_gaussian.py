"""False and true edges on counts, compositions and heavy tails, and the cost of the methods for them."""

import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy import sparse

import dcq_dask as dcq
from workflows import truths
from workflows.timing import time_call

Generator = np.random.Generator
TRIAL_COUNT = 100
FIT_TRIAL_COUNT = 20
SIZES = ((500, 40), (1500, 150))
DEPTH_LOG_STD = 0.6


def draw_latent(rng: Generator, precision: np.ndarray, row_count: int) -> np.ndarray:
    """Return Gaussian samples with the graph of `precision` and unit variances."""
    return truths.draw_samples(precision, row_count, rng) / np.sqrt(np.linalg.inv(precision).diagonal())


def draw_counts(
    rng: Generator, log_rates: np.ndarray, dispersion: float = 0, mean: float = 0, spread: float = 1.5
) -> np.ndarray:
    """Return counts with log-normal depths and gene means. They are negative binomial with a `dispersion`."""
    row_count, column_count = log_rates.shape
    offsets = rng.normal(mean, spread, column_count) + rng.normal(0, DEPTH_LOG_STD, (row_count, 1))
    rates = np.exp(log_rates + offsets)
    return rng.poisson(rates * rng.gamma(1 / dispersion, dispersion, rates.shape) if dispersion else rates)


def draw_proportions(rng: Generator, log_abundances: np.ndarray, depth: int | None = None) -> np.ndarray:
    """Return closed abundances or, with a median `depth`, the proportions of reads from them."""
    parts = np.exp(log_abundances + rng.normal(0, 1.5, log_abundances.shape[1]))
    if depth:
        depths = (depth * rng.lognormal(0, DEPTH_LOG_STD, len(parts))).astype(int)
        parts = rng.multinomial(depths, parts / parts.sum(axis=1, keepdims=True))
    return parts / parts.sum(axis=1, keepdims=True)


def draw_multivariate_t(rng: Generator, samples: np.ndarray, degrees_of_freedom: int = 4) -> np.ndarray:
    return samples / np.sqrt(rng.chisquare(degrees_of_freedom, (len(samples), 1)) / degrees_of_freedom)


def shuffle_genes(expression: np.ndarray, rng: Generator) -> np.ndarray:
    """Return 1,500 of the columns of `expression`, each in its own random order."""
    return rng.permuted(expression[:, rng.choice(expression.shape[1], 1500, replace=False)], axis=0)


def compute_manual_clr(proportions: np.ndarray) -> np.ndarray:
    """Return the centered log-ratios, with half the smallest positive value in place of each zero."""
    logarithms = np.log(np.maximum(proportions, proportions[proportions > 0].min() / 2))
    return logarithms - logarithms.mean(axis=1, keepdims=True)


def compute_f1(result: dcq.Result, precision: np.ndarray) -> float:
    recall, true_fraction = truths.compute_recall_precision(result.precision, precision)
    return 2 * recall * true_fraction / (recall + true_fraction or 1)


# By name: a generator of variables without a graph, and the options of `fit`.
NULL_CASES: dict[str, tuple[Callable[[Generator], np.ndarray], dict[str, Any]]] = {
    "Poisson": (lambda rng: draw_counts(rng, np.zeros((2000, 300)), mean=-1.9, spread=0), {"log1p": True}),
    "negative binomial": (lambda rng: draw_counts(rng, np.zeros((1000, 200)), 0.5), {"log1p": True}),
    "proportions": (lambda rng: draw_proportions(rng, rng.normal(size=(1000, 30))), {}),
    "proportions with zeros": (lambda rng: draw_proportions(rng, rng.normal(size=(1000, 30)), 1000), {}),
    "independent t3": (lambda rng: rng.standard_t(3, (500, 100)), {}),
    "multivariate t4": (lambda rng: draw_multivariate_t(rng, rng.normal(size=(500, 100))), {}),
    "resampled noise": (lambda rng: rng.normal(size=(300, 100))[rng.integers(300, size=300)], {}),
}


def report_false_edges(data_directory: Path | None) -> None:
    cases = dict(NULL_CASES)
    if data_directory:
        expression = np.load(data_directory / "gene_hsmm.npz")["X"].astype(float)
        expression = expression[:, (expression > 0).sum(axis=0) >= 27]
        cases["shuffled hsmm"] = partial(shuffle_genes, expression), {}
        cases["shuffled hsmm, log1p"] = partial(shuffle_genes, expression), {"log1p": True}
    for name, (generate, options) in cases.items():
        degrees, discovery_counts = [], []
        for seed in range(TRIAL_COUNT):
            samples = generate(np.random.default_rng(seed))
            is_default_fit = seed < FIT_TRIAL_COUNT  # `infer` does not depend on alpha.
            result = dcq.fit(samples, None if is_default_fit else 1.0, **options)
            degrees += [result.mean_degree] * is_default_fit
            discovery_counts.append(dcq.infer(result, samples).discovery.sum())
        print(
            f"{name}: mean degree {np.mean(degrees):.2f} (at most {max(degrees):.2f}), a discovery in "
            f"{np.count_nonzero(discovery_counts)} of {TRIAL_COUNT} trials",
            flush=True,
        )


def score_planted_graph(precision: np.ndarray, row_count: int, seed: int) -> list[float]:
    """Return the F1 of the default and of its baseline on counts, proportions, and proportions with zeros."""
    rng = np.random.default_rng(seed)
    latent = draw_latent(rng, precision, row_count)
    counts = draw_counts(rng, 0.8 * latent, mean=0.5, spread=1)
    results = [
        dcq.fit(counts, log1p=True),
        dcq.fit(counts, log1p=True, normalization="none", confounds=np.log1p(counts.sum(axis=1))),
    ]
    for depth in (None, 50 * len(precision)):
        proportions = draw_proportions(rng, latent, depth)
        results += [dcq.fit(proportions), dcq.fit(compute_manual_clr(proportions))]
    return [compute_f1(result, precision) for result in results]


def report_planted_graphs(_data_directory: Path | None) -> None:
    print("F1 of the default and the baseline, on counts, proportions, and proportions with zeros")
    for row_count, size in SIZES:
        precisions = {
            "positive chain": truths.make_ar1_precision(size, 0.5),
            "negative chain": truths.make_chain_precision(size),
            "random": truths.make_random_precision(size),
        }
        for name, precision in precisions.items():
            scores = np.mean([score_planted_graph(precision, row_count, seed) for seed in range(5)], axis=0)
            print(f"{name}, {row_count} x {size}: {scores.round(2).reshape(-1, 2).tolist()}", flush=True)


def measure_bootstrap_coverage(
    precision: np.ndarray, row_count: int, seed: int, resample_count: int
) -> float:
    """Return the fraction of the edges of the fit to the true correlations that the 95% intervals cover."""
    samples = draw_latent(np.random.default_rng(seed), precision, row_count)
    result = dcq.fit(samples, weighting="uniform")
    population = dcq.fit(covariance=np.linalg.inv(precision), alpha=result.alpha, standardize=True).edges()
    edges = dcq.bootstrap_edges(result, samples, resample_count).edges
    merged = population.merge(edges[["source", "target", "lower", "upper"]], how="left").fillna(0)
    return float(merged.partial_correlation.between(merged.lower, merged.upper).mean())


def report_bootstrap(_data_directory: Path | None) -> None:
    for name, precision in truths.make_standard_precisions(25).items():
        coverages = [measure_bootstrap_coverage(precision, 500, seed, 400) for seed in range(10)]
        print(f"bootstrap, {name}: covers {np.mean(coverages):.1%}", flush=True)


def report_times(_data_directory: Path | None) -> None:
    rng = np.random.default_rng(0)
    latent = draw_latent(rng, truths.make_random_precision(1000), 2800)
    items = np.digitize(latent, [-1, -0.3, 0.4, 1.2])
    for correlation in ("pearson", "polychoric"):
        result = dcq.fit(items[:, :25], correlation=correlation)
        _, seconds = time_call(partial(dcq.bootstrap_edges, result, items[:, :25]))
        print(f"1,000 resamples of 2,800 x 25, {correlation}: {seconds:.1f} s", flush=True)
    for alpha in (0.1, None):
        _, seconds = time_call(partial(dcq.fit, items, alpha, correlation="polychoric"))
        print(f"polychoric fit of 2,800 x 1,000 at alpha {alpha}: {seconds:.1f} s", flush=True)

    log_means = rng.normal(-3.5, 1.2, 5000)
    chunks = (np.exp(log_means + rng.normal(0, DEPTH_LOG_STD, (2000, 1))) for _ in range(50))
    counts = sparse.vstack([sparse.csr_array(rng.poisson(rates).astype(np.float32)) for rates in chunks])
    for normalization, alpha in (("none", 0.3), ("depth", 0.3), ("depth", None)):
        tracemalloc.start()
        result, seconds = time_call(partial(dcq.fit, counts, alpha, log1p=True, normalization=normalization))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"100,000 x 5,000 with {counts.nnz:,} nonzeros, normalization {normalization}, alpha {alpha}: "
            f"{seconds:.0f} s, peak {peak_bytes / 1e9:.2f} GB of arrays, {result.n_edges} edges",
            flush=True,
        )


STUDIES = {
    "false-edges": report_false_edges,
    "planted": report_planted_graphs,
    "bootstrap": report_bootstrap,
    "time": report_times,
}


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path | None, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for name in only or STUDIES:
        STUDIES[name](data)


if __name__ == "__main__":
    main()
