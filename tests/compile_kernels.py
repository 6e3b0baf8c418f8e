"""Populate numba's cache before the tests, so that their processes do not all compile the same kernels."""

import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import dcq_dask as dcq

SAMPLES = dcq.datasets.smooth_field(60, 1100)


def compile_fit_kernels():
    for options in ({"levels": 1}, {"refine": "spread"}, {"tol": 1e-10}):
        dcq.fit(SAMPLES, 0.5, **options)


def compile_small_and_joint_kernels():
    covariance = np.corrcoef(SAMPLES[:, :40].T)
    for tol in (1e-4, 1e-12):
        dcq.graphical_lasso(covariance, 0.3, tol=tol)
    dcq.fit(SAMPLES[:, :5] > 0, 0.3, correlation="polychoric")
    dcq.fit_joint(SAMPLES[:, :40], groups=np.arange(60) % 2, alpha=0.3, beta=0.1)


if __name__ == "__main__":
    with ProcessPoolExecutor(2, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        for future in [pool.submit(compile_fit_kernels), pool.submit(compile_small_and_joint_kernels)]:
            future.result()
