"""Run a peer on a joint problem, in its environment: joint.py PEER FILE ALPHA BETA PENALTY MAX_ITER.

FILE is an .npz archive with the samples of each group. The script prints the elapsed seconds, and saves the
precision matrices to FILE.npy.
"""

import sys
import time

import numpy as np


def solve_with_gglasso(groups, alpha, beta, penalty, max_iter):
    from gglasso.solver.admm_solver import ADMM_MGL

    covariances = np.array([samples.T @ samples / len(samples) for samples in groups])
    initial_precisions = np.array([np.eye(groups[0].shape[1])] * len(groups))
    regularizer = {"group": "GGL", "fused": "FGL"}[penalty]
    stopping = {"tol": 1e-14, "rtol": 1e-14, "max_iter": max_iter}
    return ADMM_MGL(covariances, alpha, beta, regularizer, initial_precisions, **stopping)[0]["Theta"]


def solve_with_nilearn(groups, alpha, beta, penalty, max_iter):
    from nilearn.connectome import GroupSparseCovariance

    return GroupSparseCovariance(beta, tol=None, max_iter=max_iter).fit(groups).precisions_.transpose(2, 0, 1)


peer, file, alpha, beta, penalty, max_iter = sys.argv[1:]
solve = {"gglasso": solve_with_gglasso, "nilearn": solve_with_nilearn}[peer]
groups = list(np.load(file).values())
solve([samples[:, :3] for samples in groups], float(alpha), float(beta), penalty, 2)  # Compiles its kernels.
start = time.perf_counter()
precisions = solve(groups, float(alpha), float(beta), penalty, int(max_iter))
print(time.perf_counter() - start)
np.save(f"{file}.npy", precisions)
