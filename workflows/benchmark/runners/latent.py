"""Run GGLasso's latent-variable solver, in its environment: latent.py COVARIANCE.npy ALPHA MU TOL.

The script prints [seconds, objective] as JSON.
"""

import json
import sys
import time

import numpy as np
from gglasso.solver.single_admm_solver import ADMM_SGL

covariance = np.load(sys.argv[1])
alpha, mu, tol = map(float, sys.argv[2:])
ADMM_SGL(np.eye(2), alpha, np.eye(2), latent=True, mu1=mu)  # Compiles its kernels.
start = time.perf_counter()
solution = ADMM_SGL(covariance, alpha, np.eye(len(covariance)), tol=tol, rtol=tol, latent=True, mu1=mu)[0]
seconds = time.perf_counter() - start

sparse = solution["Theta"]
low_rank = solution["L"]
eigenvalues = np.linalg.eigvalsh(sparse - low_rank)
penalty = alpha * (np.abs(sparse).sum() - sparse.trace()) + mu * low_rank.trace()
loss = np.vdot(covariance, sparse - low_rank) - np.log(eigenvalues).sum() if eigenvalues[0] > 0 else np.inf
print(json.dumps([seconds, loss + penalty]))
