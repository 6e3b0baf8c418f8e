"""The weighting that the default rule selects, on known truths and on real fields."""

import numpy as np
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.planning.plan import Plan
from tests.conftest import SHARED_DIRECTORY
from workflows import assimilation, infill, truths

DATA_DIRECTORY = SHARED_DIRECTORY / "data"


@pytest.fixture(scope="module")
def chain():
    """100 samples of a chain in which neighbors have a correlation of 0.95."""
    return truths.draw_samples(truths.make_ar1_precision(60), 100)


def get_neighbor_correlations(covariance):
    deviations = np.sqrt(covariance.diagonal())
    return covariance.diagonal(1) / deviations[1:] / deviations[:-1]


def test_default_keeps_strong_correlations(chain):
    weighted = dcq.fit(chain)
    uniform = dcq.fit(chain, weighting="uniform")
    assert np.median(get_neighbor_correlations(weighted.covariance())) > 0.9
    assert np.median(get_neighbor_correlations(uniform.covariance())) < 0.8
    assert uniform.objective == pytest.approx(dcq.fit(chain, uniform.alpha).objective)


def test_summary_and_report_tell_how_to_repeat_the_fit(chain, tmp_path):
    dcq.fit(chain, store=tmp_path / "s")
    result = dcq.open_result(tmp_path / "s")
    selection = result.selection
    repeated = dcq.fit(chain, result.alpha, weighting=selection.weighting, min_weight=selection.min_weight)
    assert repeated.objective == pytest.approx(result.objective)
    assert dcq.check(result, chain).proven
    assert f"min_weight {selection.min_weight:g}, selected" in result.summary()["Weighting"]
    assert "adaptive=True or infer" in result.summary()["Graph"]
    assert "Graph" not in dcq.fit(chain, adaptive=True).summary()
    dcq.report(result, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "Its weighting is by correlation" in page
    assert "tuned for prediction" in page


def test_weak_correlations_keep_uniform_weights():
    result = dcq.fit(truths.draw_samples(truths.make_ar1_precision(60, 0.15), 2000))
    assert result.selection.weighting == "uniform"
    assert len(result.selection.weighting_curve) == 2


def test_search_preserves_given_options(chain):
    assert dcq.fit(chain, min_weight=0.5).selection.min_weight == 0.5
    field = xr.DataArray(chain, {"x": np.arange(60.0)}, ("time", "x"))
    assert dcq.fit(field, weighting="correlation").selection.weighting_distance is None
    assert dcq.fit(field, weighting="distance", weighting_distance=7).selection.weighting_distance == 7


@pytest.mark.parametrize("options", [{"missing": "em"}, {"correlation": "normal-scores"}])
def test_default_weighting_combines_with_other_options(chain, options, rng):
    if "missing" in options:
        chain = np.where(rng.random(chain.shape) < 0.2, np.nan, chain)
    result = dcq.fit(chain, **options)
    assert result.converged
    assert result.selection.weighting == result.settings.weighting == "correlation"
    assert dcq.check(result, chain).proven


def test_adaptive_fit_of_a_weighted_result_equals_the_adaptive_option(chain):
    expected = dcq.fit(chain, adaptive=True)
    second = dcq.adaptive(dcq.fit(chain), chain)
    assert second.selection.weighting == "uniform"
    assert second.objective == pytest.approx(expected.objective, abs=1e-2)
    with pytest.raises(dcq.InputError, match="adaptive=True cannot be combined"):
        dcq.fit(chain, adaptive=True, weighting="correlation")


def test_default_falls_back_to_uniform_weights_if_memory_is_short(monkeypatch):
    def require_memory(plan):
        if plan.dense_bytes_per_entry > 9 and len(plan.order) == 900:  # A uniform fit needs 9 bytes.
            raise dcq.TooLargeError("The weighted fit needs more memory.")

    monkeypatch.setattr(Plan, "require_memory", require_memory)
    with pytest.warns(dcq.DataWarning, match="no weighted fit fits in memory"):
        result = dcq.fit(datasets.smooth_field(100, 900))
    assert result.selection.weighting == result.settings.weighting == "uniform"
    assert result.converged


def test_covariance_with_n_samples_is_weighted(chain):
    result = dcq.fit(covariance=np.cov(chain.T), n_samples=100)
    assert np.median(get_neighbor_correlations(result.covariance())) > 0.87


def test_joint_default_selects_a_weighting(chain):
    groups = {"a": chain[:50, :20], "b": chain[50:, :20]}
    held_out = truths.draw_samples(truths.make_ar1_precision(60), 200, seed=1)[:, :20]
    weighted = dcq.fit_joint(groups)
    uniform = dcq.fit_joint(groups, weighting="uniform")
    assert weighted.converged
    assert weighted["a"].validate(held_out).gain > 1.1 * uniform["a"].validate(held_out).gain


@pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning", "ignore::dcq_dask.ModelWarning")
def test_many_duplicates_keep_uniform_weights():
    samples = datasets.chain(60, 20)
    assert dcq.fit(np.hstack([samples, np.repeat(samples[:, :1], 250, axis=1)]), max_degree=500).converged


@pytest.mark.slow
@pytest.mark.usefixtures("reference")
@pytest.mark.filterwarnings("ignore")
def test_default_keeps_the_north_atlantic_dipole():
    heights = xr.load_dataset(DATA_DIRECTORY / "as_published" / "hgt_djf.nc").z.squeeze()
    iceland = {"latitude": 65, "longitude": -20}
    observed = xr.corr(heights, heights.sel(iceland, drop=True), "time")
    modeled = dcq.fit(heights).correlation(iceland)
    dipole = observed.argmin(...)
    assert modeled[dipole] < 0.75 * observed[dipole] < -0.5
    assert (observed - modeled).where(observed > 0.9).median() < 0.08


@pytest.mark.slow
@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("name", "max_ratio"), [("pressure", 1.08), ("pacific", 1.01)])
def test_default_background_covariance_is_near_localization(name, max_ratio):
    field = assimilation.load_field(name, DATA_DIRECTORY)
    errors = assimilation.compute_mean_errors(field, {"default": {}}, range(3))
    error = errors.pop("default")
    assert error < min(errors["Sample covariance"], errors["Ledoit-Wolf"])
    assert error < max_ratio * min(errors.values())


@pytest.mark.slow
@pytest.mark.usefixtures("reference")
def test_default_intervals_cover_the_pacific():
    training, truth = np.split(infill.load_pacific(DATA_DIRECTORY), [300])
    rows = infill.mask_values(truth, 0.9)
    mean, std = dcq.fit(training).impute(rows)
    assert 0.9 <= np.mean((np.abs(mean - truth) < 1.96 * std)[np.isnan(rows)]) <= 0.98
