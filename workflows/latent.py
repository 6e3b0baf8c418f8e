"""Compare the latent-variable and factor models with peers. DATA is the directory of the real data sets."""

import json
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import click
import numpy as np
from sklearn import decomposition

import dcq_dask as dcq
from workflows.benchmark.peers import RUNNER_DIRECTORY, get_peer_python, install_solver
from workflows.cases import Loaders, compute_correlation, get_real_loaders
from workflows.timing import measure_median_seconds, time_call

CASES = [("sp500", 0.1, 10), ("leukemia", 0.3, 40)]  # Each is (data set, alpha, mu).


def report_gglasso_times(loaders: Loaders) -> None:
    """Time dcq-dask, and GGLasso at decreasing tolerances.

    The comparable time is that of the loosest tolerance at which GGLasso is within 1e-6 p of the minimum.
    """
    install_solver("GGLasso")
    for name, alpha, mu in CASES:
        correlation = compute_correlation(loaders[name]())
        fit = partial(dcq.fit, covariance=correlation, alpha=alpha, latent=mu)
        reference = fit(tol=1e-10)
        seconds = measure_median_seconds(fit)
        print(
            f"{name}, alpha {alpha}, mu {mu}: rank {reference.rank}, degree {reference.mean_degree:.1f}, "
            f"ours {seconds:.2f} s"
        )
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "covariance.npy")
            np.save(file, correlation)
            for tol in (1e-7, 1e-8, 1e-9, 1e-10, 1e-11):
                arguments = [get_peer_python("GGLasso"), RUNNER_DIRECTORY / "latent.py", file, alpha, mu, tol]
                command = [str(argument) for argument in arguments]
                output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                peer_seconds, peer_objective = json.loads(output.splitlines()[-1])
                error = peer_objective - reference.objective
                print(
                    f"  GGLasso at {tol:g}: {peer_seconds:.1f} s ({peer_seconds / seconds:.0f}x), "
                    f"objective {error:+.1e}"
                )
                if error < 1e-8 * len(correlation):
                    break


def report_wind_times(loaders: Loaders) -> None:
    """Time latent-variable fits of the wind field, relative to the fit without latent variables."""
    fit = partial(dcq.fit, loaders["wind"](), 0.5)
    for mu in (150, 300):
        baseline_seconds = min(time_call(fit)[1] for _ in range(2))
        result, seconds = time_call(partial(fit, latent=mu))
        print(
            f"Wind, mu {mu}: {result.status}, rank {result.rank}, {seconds:.1f} s, "
            f"{seconds / baseline_seconds:.1f} plain fits"
        )


def report_factor_analysis(loaders: Loaders) -> None:
    """Compare `FactorAnalysis` with scikit-learn's on the wind field, by time and by log-likelihood."""
    samples = loaders["wind"]()
    for estimator in (dcq.FactorAnalysis(20, noise_prior=0), decomposition.FactorAnalysis(20)):
        seconds = measure_median_seconds(partial(estimator.fit, samples))
        scorer = dcq.FactorAnalysis()  # scikit-learn's `score` would allocate a p x p array.
        vars(scorer).update(vars(estimator))
        score = scorer.score(samples)
        print(f"Wind, rank 20, {type(estimator).__module__}: {seconds:.2f} s, log-likelihood {score:.3f}")


STUDIES = {"gglasso": report_gglasso_times, "wind": report_wind_times, "factors": report_factor_analysis}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    dcq.fit(dcq.datasets.factor_model(50, 1100), 0.3, latent=20)  # Loads the kernels.
    for name in only or STUDIES:
        STUDIES[name](get_real_loaders(data))


if __name__ == "__main__":
    main()
