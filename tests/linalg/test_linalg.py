"""The sparse Cholesky factorization, and the LAPACK wrappers that release the GIL."""

import threading

import numpy as np
import pytest
from scipy import sparse

from dcq_dask.core.threads import ThreadPool, limit_blas_threads
from dcq_dask.linalg import lapack
from dcq_dask.linalg.cholesky import factorize_sparse


def make_laplacian(edges, shift):
    """Return the Laplacian of the symmetrized graph `edges`, plus `shift` times the identity."""
    edges = abs(edges + edges.T)
    return (sparse.diags_array(edges.sum(axis=1) + shift) - edges).tocsr()


GRAPHS = {
    "empty": sparse.csr_array((2000, 2000)),
    "chain": sparse.eye_array(2000, k=1),
    "grid": sparse.eye_array(2000, k=1) + sparse.eye_array(2000, k=40),
    "star": sparse.coo_array((np.ones(1999), (np.zeros(1999, int), np.arange(1, 2000))), (2000, 2000)),
    "random": sparse.random_array((2000, 2000), density=0.001, rng=0),
    "small": sparse.random_array((30, 30), density=0.2, rng=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_cholesky_agrees_with_lapack(name):
    matrix = make_laplacian(GRAPHS[name], 0.1)
    factor = factorize_sparse(matrix)
    dense = matrix.toarray()
    assert factor.log_det == pytest.approx(np.linalg.slogdet(dense)[1])
    inverse = np.zeros_like(dense)
    with ThreadPool(2) as pool:
        factor.write_inverse(np.arange(len(dense)), inverse, pool)
    np.testing.assert_allclose(inverse, np.linalg.inv(dense), atol=1e-9)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("shift", [-1e-6, np.nan])
def test_cholesky_rejects_matrix_that_is_not_definite(name, shift):
    assert factorize_sparse(make_laplacian(GRAPHS[name], shift)) is None


@pytest.mark.parametrize(
    "routine", ["factorize_cholesky", "invert_from_cholesky", "solve_triangular", "subtract_gram"]
)
def test_other_threads_run_during_lapack(routine):
    """The main thread stands in for a worker's heartbeat. It must observe a partially updated matrix."""
    upper = 4 * np.eye(2000)
    target = 4 * np.eye(2000)
    arguments_by_routine = {"solve_triangular": (upper, target, True), "subtract_gram": (upper, target)}
    arguments = arguments_by_routine.get(routine, (target,))
    thread = threading.Thread(target=getattr(lapack, routine), args=arguments)
    observed_corners = set()
    with limit_blas_threads():
        thread.start()
        while thread.is_alive():
            observed_corners.add(tuple(target.diagonal()[::1999].tolist()))
    assert any(first != last for first, last in observed_corners)
