"""Run a Python solver as a benchmark subprocess: serve.py SOLVER DIRECTORY SIZE ALPHA [JSON_OPTIONS].

The script prints "ready" when the input is loaded. For each tolerance on stdin, it solves the problem, writes
the flat indices and then the values of the nonzeros of Θ to DIRECTORY/precision as float64, and prints
"done SECONDS". Each `prepare_*` function returns a function from a tolerance to Θ.
"""

import importlib.util
import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np


def read_covariance(directory, size):
    return np.fromfile(directory / "covariance").reshape(size, size)


def prepare_dcq(directory, size, alpha, **options):
    import dcq_dask

    samples = np.load(directory / "samples.npy")
    return lambda tol: dcq_dask.fit(samples, alpha, tol=tol, **options).precision


def prepare_function(directory, size, alpha):
    from dcq_dask.estimators.function import TOL_SAFETY_FACTOR, graphical_lasso

    covariance = read_covariance(directory, size)
    return lambda tol: graphical_lasso(covariance, alpha, tol=tol * size / TOL_SAFETY_FACTOR)[1]


def prepare_skggm(directory, size, alpha):
    # The package's Python layer no longer imports, so its extension is loaded alone.
    package = Path(importlib.util.find_spec("inverse_covariance").origin).parent
    spec = importlib.util.spec_from_file_location("pyquic", next(package.glob("pyquic/pyquic*.so")))
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    quic = extension.quic
    covariance = read_covariance(directory, size)
    weights = alpha * (1 - np.eye(size))

    def compute_precision(tol):
        precision = np.eye(size)
        inverse = np.eye(size)
        path = np.ones(1)  # The multipliers of the penalty.
        outputs = np.zeros(1), np.zeros(1), np.zeros(1, np.uint32), np.zeros(1)
        quic(b"default", size, covariance, weights, 1, path, tol, 0, 1000, precision, inverse, *outputs)
        return precision

    return compute_precision


def prepare_sklearn(directory, size, alpha):
    from sklearn.covariance import graphical_lasso

    covariance = read_covariance(directory, size)

    def compute_precision(tol):
        # `tol` bounds the total duality gap, which is reachable only with a tighter `enet_tol`.
        try:
            return graphical_lasso(covariance, alpha, tol=tol, enet_tol=tol / 1000, max_iter=1000)[1]
        except FloatingPointError:  # An iterate is indefinite, which a tighter tolerance may avoid.
            return -np.eye(size)

    return compute_precision


def prepare_pyhuge(directory, size, alpha):
    from pyhuge._native_core import hugeglasso

    # pyhuge always penalizes the diagonal. S - alpha I cancels that, but only its native core accepts it.
    shifted = read_covariance(directory, size) - alpha * np.eye(size)
    return lambda _: np.asarray(hugeglasso(shifted, np.array([alpha]), False, False)["icov"])[0]


def prepare_gglasso(directory, size, alpha):
    from gglasso.solver.single_admm_solver import ADMM_SGL

    covariance = read_covariance(directory, size)
    ADMM_SGL(np.eye(2), alpha, np.eye(2))  # Compiles its kernels.
    return lambda tol: ADMM_SGL(covariance, alpha, np.eye(size), tol=tol, rtol=tol)[0]["Theta"]


def main(solver, directory, size, alpha, options="{}"):
    warnings.simplefilter("ignore")
    directory = Path(directory)
    size = int(size)
    solve = globals()[f"prepare_{solver}"](directory, size, float(alpha), **json.loads(options))
    print("ready", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        precision = solve(float(line))
        seconds = time.perf_counter() - start
        rows, columns = precision.nonzero()
        entries = rows.astype(np.int64) * size + columns, precision[rows, columns]
        np.concatenate(entries).tofile(directory / "precision")
        del precision
        print("done", seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
