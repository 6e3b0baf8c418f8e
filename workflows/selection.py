"""Measure the speed and quality of paths and selection rules. DATA is the directory of the real data sets."""

import multiprocessing
import resource
import warnings
from functools import partial
from pathlib import Path

import click
import numpy as np
from sklearn import covariance

import dcq_dask as dcq
from workflows import truths
from workflows.cases import Loaders, get_real_loaders
from workflows.timing import time_call

TRUE_PRECISIONS = {"chain": truths.make_chain_precision(200), "random": truths.make_random_precision(200)}


def report_path_speedup(loaders: Loaders) -> None:
    """Compare a warm-started path with independent fits at the same alphas."""
    samples = loaders["wind"]()
    alphas = np.geomspace(0.9, 0.3, 10)
    for _ in range(2):
        cold = time_call(lambda: [dcq.fit(samples, alpha) for alpha in alphas])[1]
        warm = time_call(lambda: dcq.path(samples, alphas))[1]
        print(f"Wind, ten alphas: {warm:.1f} s as a path and {cold:.1f} s cold: {warm / cold:.2f}")


def report_cross_validation(loaders: Loaders) -> None:
    """Compare `GraphicalLassoCV` with scikit-learn's, by time and by held-out log-likelihood."""
    samples = loaders["sp500"]()
    standardized = (samples - samples[:1000].mean(axis=0)) / samples[:1000].std(axis=0)
    training, test = np.split(standardized, [1000])
    estimators = [dcq.GraphicalLassoCV()] * 2  # The first fit includes loading the kernels.
    estimators += [covariance.GraphicalLassoCV(n_jobs=n_jobs) for n_jobs in (None, 2)]
    for estimator in estimators:
        seconds = time_call(partial(estimator.fit, training))[1]
        name = f"{type(estimator).__module__}, n_jobs={estimator.n_jobs}"
        score = estimator.score(test)
        print(f"sp500, {name}: {seconds:.2f} s, alpha {estimator.alpha_:.4f}, held out {score:.2f}")


def _run_stars(samples: np.ndarray) -> None:
    result, seconds = time_call(lambda: dcq.fit(samples, "stars"))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"golub, StARS: {seconds:.0f} s, {peak_gb:.1f} GB; {result.alpha:.3f} is {result.selection.reason}")


def report_stars_cost(loaders: Loaders) -> None:
    """Measure the time and the peak memory of StARS, in a new process."""
    process = multiprocessing.get_context("spawn").Process(target=_run_stars, args=(loaders["golub"](),))
    process.start()
    process.join()


def _compute_mean_recovery(results: list[dcq.Result], truth: np.ndarray) -> np.ndarray:
    rates = [truths.compute_recall_precision(result.precision, truth) for result in results]
    return np.mean(rates, axis=0).round(3)


def report_edge_recovery(_: Loaders) -> None:
    """Measure the recall and precision of each selection rule, before and after an adaptive refit."""
    for name, truth in TRUE_PRECISIONS.items():
        for rule in (None, "ebic", "stars", "cv"):
            inputs = [truths.draw_samples(truth, 1000, seed) for seed in range(3)]
            results = [dcq.fit(samples, rule) for samples in inputs]
            refits = [dcq.adaptive(result, samples) for result, samples in zip(results, inputs, strict=True)]
            print(
                f"{name}, {rule}: recall and precision {_compute_mean_recovery(results, truth)}; "
                f"after adaptive {_compute_mean_recovery(refits, truth)}"
            )


STUDIES = {
    "path": report_path_speedup,
    "cross_validation": report_cross_validation,
    "stars": report_stars_cost,
    "recovery": report_edge_recovery,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    dcq.fit(dcq.datasets.smooth_field(50, 1100))  # Loads the kernels.
    for name in only or STUDIES:
        STUDIES[name](get_real_loaders(data))


if __name__ == "__main__":
    main()
