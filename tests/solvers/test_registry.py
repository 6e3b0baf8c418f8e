"""A solver that is defined and registered outside the package works through every interface."""

import numpy as np
import pytest
from scipy import sparse

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.linalg.simd import allocate_padded, round_up_to_strips
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem
from dcq_dask.solvers import registry
from dcq_dask.solvers.entry import SolverEntry
from dcq_dask.solvers.loop import SingleTaskSolver
from tests import oracle
from tests.conftest import run_command

ALPHA = 0.3
N_VARIABLES = 16
WEIGHTS = oracle.make_weights(ALPHA, N_VARIABLES)
BYTES_PER_ENTRY = 72


class DenseAdmm(SingleTaskSolver):
    """ADMM with a unit penalty parameter, on dense matrices."""

    def __init__(self, request):
        super().__init__(request.problem, request.pool)
        size = request.problem.size
        indices = slice(0, size)
        self.covariance = np.array(request.problem.covariance.compute_tile(indices, indices))
        np.fill_diagonal(self.covariance, 1)
        self.weights = request.problem.penalty.compute_tile(indices, indices).to_dense() * (1 - np.eye(size))
        self.theta = np.eye(size)
        self.multiplier = np.zeros((size, size))

    @property
    def edge_count(self):
        return np.count_nonzero(np.triu(self.theta, 1))

    def advance(self, should_stop):
        values, vectors = np.linalg.eigh(self.theta - self.multiplier - self.covariance)
        definite = vectors * (values + np.sqrt(values**2 + 4)) / 2 @ vectors.T
        shifted = (definite + definite.T) / 2 + self.multiplier
        self.multiplier = np.clip(shifted, -self.weights, self.weights)
        self.theta = shifted - self.multiplier
        residual = self.theta @ (self.covariance + self.multiplier) - np.eye(len(self.theta))
        return float((residual**2).sum())

    def get_precision(self):
        return sparse.csr_array(self.theta)

    def get_dual(self):
        size = len(self.theta)
        dual = allocate_padded(round_up_to_strips(size), size, np.float64)
        dual[:size, :size] = self.covariance + self.multiplier
        return dual


@pytest.fixture
def built_solvers(monkeypatch):
    """Register `DenseAdmm` as "toy", and return the list of the instances that its entry builds."""
    solvers = []

    def build_solver(request):
        solvers.append(DenseAdmm(request))
        return solvers[-1]

    entry = SolverEntry(
        name="toy",
        supports=lambda problem: isinstance(problem, GraphicalLassoProblem),
        estimate_memory=lambda problem, dtype: BYTES_PER_ENTRY,
        build=build_solver,
    )
    monkeypatch.setattr(registry, "SOLVERS", [*registry.SOLVERS, entry])
    return solvers


@pytest.fixture
def samples():
    return datasets.smooth_field(60, N_VARIABLES)


def test_registered_solver_reaches_the_optimum(built_solvers, samples):
    result = dcq.fit(samples, ALPHA, solver="toy", client=False)
    assert built_solvers
    oracle.assert_optimal(result, oracle.compute_covariance(samples), WEIGHTS)


def test_planner_uses_the_registered_memory_estimate(built_solvers, samples):
    plan = dcq.dry_run(samples, ALPHA, solver="toy", client=False)
    assert plan.estimate_solve_bytes(plan.components[0]) == BYTES_PER_ENTRY * plan.components[0].size ** 2


def test_store_from_command_line_opens_without_the_solver(built_solvers, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("samples.npy", samples)
    outcome = run_command("fit", "samples.npy", "--alpha", ALPHA, "--solver", "toy", "--out", "result.zarr")
    assert outcome.exit_code == 0, outcome.output
    assert built_solvers
    registry.SOLVERS.pop()
    result = dcq.open_result("result.zarr")
    assert result.settings.solver == "toy"
    oracle.assert_optimal(result, oracle.compute_covariance(samples), WEIGHTS)


def test_unknown_name_is_rejected_with_the_registered_names(built_solvers, samples):
    message = "solver must be 'auto' or 'sweep' or 'quic' or 'toy', not 'best'"
    with pytest.raises(dcq.InputError, match=message):
        dcq.fit(samples, ALPHA, solver="best")
    with pytest.raises(dcq.InputError, match=message):
        dcq.fit_many([samples], ALPHA, solver="best")


def test_unsupported_problem_is_rejected(built_solvers, samples):
    with pytest.raises(dcq.InputError, match="solver='toy' does not support this LatentProblem"):
        dcq.fit(samples, ALPHA, latent=2.0, solver="toy", client=False)
