"""A preprocessing step or a covariance estimator needs only its own class and one registration."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import dcq_dask as dcq
from dcq_dask.core.threads import SERIAL
from dcq_dask.covariance import registry
from dcq_dask.covariance.pearson import Pearson
from dcq_dask.preprocessing import pipeline
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.preprocessing.normal_scores import NormalScores
from dcq_dask.preprocessing.step import Step
from tests import oracle


@dataclass(frozen=True)
class RangeScaling(Step):
    ranges: np.ndarray | None = None

    stored_arrays = ("ranges",)

    @classmethod
    def is_enabled(cls, settings, metadata):
        return not settings.standardize

    def fit(self, batch):
        return replace(self, ranges=np.ptp(batch.values, axis=0))

    def transform(self, batch):
        return batch.with_values(batch.values / self.ranges)

    def inverse_transform(self, batch):
        return batch.with_values(batch.values * self.ranges)

    def get_state(self):
        return {"ranges": self.ranges}

    def with_state(self, state):
        return replace(self, ranges=state["ranges"])


class HalvedPearson(Pearson):
    name = "halved"
    is_semidefinite = False

    def compute_correlations(self, samples, pool):
        return (super().compute_correlations(samples, pool) + np.eye(samples.shape[1])) / 2


def test_registered_step_serves_fit_store_and_queries(samples, tmp_path, monkeypatch):
    scaled = samples / np.ptp(samples, axis=0)
    expected = dcq.fit(scaled, standardize=False, weighting="uniform")
    expected_likelihood = expected.log_likelihood(scaled)
    monkeypatch.setattr(pipeline, "STEPS", [*pipeline.STEPS, RangeScaling])
    dcq.fit(samples, expected.alpha, standardize=False, store=tmp_path / "run.zarr")
    result = dcq.open_result(tmp_path / "run.zarr")
    assert result.objective == pytest.approx(expected.objective, abs=result.target)
    np.testing.assert_allclose(result.log_likelihood(samples), expected_likelihood, rtol=1e-3)
    np.testing.assert_allclose(result.inverse_transform(result.transform(samples)), samples)


def test_registered_estimator_serves_fit_and_store(samples, tmp_path, monkeypatch):
    with pytest.raises(dcq.InputError, match="correlation must be 'pearson' or"):
        dcq.fit(samples, 0.2, correlation="halved")
    monkeypatch.setattr(registry, "ESTIMATORS", [*registry.ESTIMATORS, HalvedPearson()])
    dcq.fit(samples, 0.2, correlation="halved", store=tmp_path / "run.zarr")
    expected = dcq.fit(covariance=(oracle.compute_covariance(samples) + np.eye(40)) / 2, alpha=0.2)
    result = dcq.open_result(tmp_path / "run.zarr")
    assert result.objective == pytest.approx(expected.objective, abs=result.target)
    assert dcq.check(result, samples).proven


@pytest.mark.parametrize("estimator", registry.ESTIMATORS, ids=lambda estimator: estimator.name)
@pytest.mark.parametrize("correlation", [0.0, 0.7])
def test_standard_error_matches_simulation(estimator, correlation, rng):
    first, noise = rng.standard_normal((2, 300, 400))
    batch = SampleBatch(np.hstack([first, correlation * first + np.sqrt(1 - correlation**2) * noise]), None)
    scores = NormalScores(None).transform_training(batch) if estimator.uses_normal_scores else batch
    estimates = estimator.compute_correlations(scores.values, SERIAL).diagonal(400)
    assert estimates.std() == pytest.approx(estimator.compute_standard_errors(correlation, 300), rel=0.12)
