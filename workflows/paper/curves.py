"""Relative error against time, for QUIC with and without divide and conquer, and for the baselines."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import dcq_dask as dcq
from workflows.benchmark.measure import Problem, measure_error_curve
from workflows.benchmark.peers import PEERS, install_solver

QUIC_VARIANTS = {
    "QUIC": {"levels": 0, "screen": False},
    "QUIC-conn": {"levels": 0},
    "DC-QUIC-1": {"levels": 1},
    "DC-QUIC-3": {"levels": 3},
}
BASELINES = {"block descent (scikit-learn)": "scikit-learn", "alternating directions (GGLasso)": "GGLasso"}
MAX_BASELINE_SIZE = 3000  # With more variables, neither baseline completes an iteration in a useful time.


def _extract_newton_curve(result: dcq.Result, optimum: float) -> list[tuple[float, float, float]]:
    """Return (iteration, seconds, relative error) for each Newton step on the largest component.

    The other components take a small fraction of the time, so they are counted at their final objective.
    """
    steps = [event for event in result.history if event.block == "0" and event.iteration]
    final_error = result.objective - optimum
    return [
        (step.iteration, step.seconds, (step.objective - steps[-1].objective + final_error) / abs(optimum))
        for step in steps
    ]


def measure_convergence(
    samples: np.ndarray, alpha: float, time_limit: float, baseline_budget: float
) -> tuple[dict, dict]:
    """Return the error curve of each solver, and the formatted time of each dcq-dask variant.

    A curve is a list of (sort key, seconds, relative error). The times are at the default tolerance.
    """
    warnings.simplefilter("ignore", dcq.ConvergenceWarning)
    dcq.fit(samples[:, :500], alpha, solver="quic")  # Loads the kernels.
    optimum = dcq.fit(samples, alpha, tol=3e-9).objective
    curves = {}
    times = {}
    for name, options in QUIC_VARIANTS.items():
        result = dcq.fit(samples, alpha, solver="quic", time_limit=time_limit, **options)
        curves[name] = _extract_newton_curve(result, optimum)
        times[name] = f"{'' if result.converged else '> '}{result.history[-1].seconds:.3g} s"
    # The default solver does not compute the objective of its iterates, so each point is a separate fit.
    results = [dcq.fit(samples, alpha, tol=tol) for tol in (1e-3, 1e-5, 1e-6)]
    curves["default"] = [
        (index, result.history[-1].seconds, (result.objective - optimum) / abs(optimum))
        for index, result in enumerate(results)
    ]
    times["default"] = f"{results[-1].history[-1].seconds:.3g} s"

    if baseline_budget and samples.shape[1] <= MAX_BASELINE_SIZE:
        with tempfile.TemporaryDirectory() as directory:
            problem = Problem(samples, alpha, Path(directory))
            for name, peer in BASELINES.items():
                runs = (
                    measure_error_curve(PEERS[peer], problem, baseline_budget) if install_solver(peer) else []
                )
                curves[name] = [
                    (tol, seconds, error * problem.size / abs(optimum)) for tol, seconds, error in runs
                ]
    return curves, times
