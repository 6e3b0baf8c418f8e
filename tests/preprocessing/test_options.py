"""The preprocessing and penalty options of `fit`, checked against pandas, SciPy and dense matrices."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import signal, stats

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from workflows import truths


@pytest.fixture(params=[12, 90], ids=["narrow", "wide"])
def table(request, monkeypatch):
    """The "wide" case makes the fit store the samples, and the "narrow" case their covariance."""
    if request.param == 90:
        monkeypatch.setattr("dcq_dask.pipeline.covariance_tasks.should_use_gram", lambda *_: False)
    values = datasets.chain(80, 12) + np.arange(80)[:, None] / 40 + np.sin(np.arange(80) / 2)[:, None]
    return pd.DataFrame(values, pd.date_range("2000", periods=80, freq="MS"), list("abcdefghijkl"))


def assert_optimal_for(result, covariance, alpha=0.2):
    oracle.assert_optimal(result, np.asarray(covariance), oracle.make_weights(alpha, len(covariance)))


def compute_anomalies(table):
    return table - table.groupby(table.index.month).transform("mean")


def test_anomalies_detrending_and_returns_match_pandas(table, tmp_path):
    assert_optimal_for(dcq.fit(table, 0.2, anomalies="monthly"), compute_anomalies(table).corr())
    assert_optimal_for(dcq.fit(table.values, 0.2, detrend=True), np.corrcoef(signal.detrend(table.T)))
    prices = np.exp(table / 10)
    dcq.fit(prices, 0.2, log_returns=True, anomalies="monthly", detrend=True, store=tmp_path / "s")
    result = dcq.open_result(tmp_path / "s")
    return_anomalies = compute_anomalies(np.log(prices).diff()[1:])
    days = np.vander((return_anomalies.index - return_anomalies.index[0]).days, 2)
    assert_optimal_for(result, (return_anomalies - days @ np.linalg.lstsq(days, return_anomalies)[0]).corr())
    assert (result.n_samples, result.settings.anomalies, result.settings.log_returns) == (79, "monthly", True)


def test_daily_anomalies_follow_the_calendar_day():
    days = pd.date_range("2003", "2006-12-31")
    table = pd.DataFrame(datasets.chain(len(days), 6), days)
    expected = table - table.groupby([days.month, days.day]).transform("mean")
    assert_optimal_for(dcq.fit(table, 0.2, anomalies="daily-means"), expected.corr())
    with pytest.raises(dcq.InputError, match="two years"):
        dcq.fit(table[:365], 0.2, anomalies="daily")


@pytest.mark.parametrize("correlation", ["pearson", "kendall"])
def test_variables_constant_after_preprocessing_are_excluded(table, correlation):
    table["a"] = 0.1
    table["b"] = 273.15 + 0.1 * table.index.month
    table["c"] = np.nan
    with pytest.warns(
        dcq.DataWarning, match="2 constant variables: 'a', 'b'.*1 wholly missing variables: 'c'"
    ):
        dcq.fit(table, 0.2, anomalies="monthly", detrend=True, missing="mean", correlation=correlation)


def make_overlap_weights(table, min_overlap, alpha=0.2):
    overlaps = table.notna().values.T.astype(int) @ table.notna().values
    weights = np.where(overlaps < min_overlap, np.inf, alpha * np.sqrt(len(table) / overlaps.clip(1)))
    np.fill_diagonal(weights, 0)
    return weights


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
def test_missing_value_methods_match_pandas(table, missing):
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.05)
    expected = {"drop": table.dropna(), "mean": table.fillna(table.mean()), "pairwise": table}[missing]
    result = dcq.fit(table, 0.2, missing=missing)
    assert_optimal_for(
        result, expected.corr(), make_overlap_weights(table, 26) if missing == "pairwise" else 0.2
    )
    observed = expected if missing == "drop" else table
    np.testing.assert_allclose([result.means, result.scales], [observed.mean(), observed.std(ddof=0)])
    assert result.n_samples == len(expected)


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
@pytest.mark.parametrize("standardize", [True, False])
def test_missing_values_preserve_observed_variances_and_constants(table, missing, standardize):
    table["c"] = 0.1
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.3)
    with pytest.warns(dcq.DataWarning, match="1 constant variables: 'c'"):
        result = dcq.fit(table, 0.3, missing=missing, standardize=standardize, tol=1e-10)
    np.testing.assert_allclose(np.diag(result.covariance()), table.var(ddof=0), atol=1e-4)


def test_variables_with_few_observations_do_not_become_hubs(tmp_path):
    table = pd.DataFrame(datasets.factor_model(300, 24))
    table.iloc[:296, :3] = table.iloc[:260, 3:6] = np.nan
    dcq.fit(table, 0.2, missing="pairwise", store=tmp_path)
    result = dcq.open_result(tmp_path)
    assert_optimal_for(result, table.corr(), make_overlap_weights(table, 30))
    edges = result.edges()
    assert (edges.overlap == np.where(edges.source < 6, 40, 300)).all()
    assert edges.source.min() == 3
    assert edges.overlap[0] == 300
    assert dcq.check(result, table).proven
    assert dcq.fit(table, 0.2, missing="pairwise", min_overlap=41).edges().overlap.min() == 300
    assert_optimal_for(dcq.fit(table[250:], 0.8, missing="pairwise", min_overlap=0), table[250:].corr(), 0.8)
    assert dcq.fit(table, missing="pairwise").converged


def test_n_effective_follows_the_autocorrelation(tmp_path):
    independent = datasets.chain(2000, 300)
    assert dcq.fit(independent, 0.5, n_effective="auto").n_effective == 2000
    dcq.fit(truths.add_autocorrelation(independent, 0.6), n_effective="auto", store=tmp_path)
    result = dcq.open_result(tmp_path)
    assert result.n_effective == pytest.approx(2000 * (1 - 0.36) / (1 + 0.36), rel=0.05)
    assert result.alpha >= np.sqrt(np.log(300) / result.n_effective)
    seasonal = pd.DataFrame(independent[:600], pd.date_range("1950", periods=600, freq="MS"))
    seasonal += 3 * np.sin(seasonal.index.month.values * np.pi / 6)[:, None]
    assert dcq.fit(seasonal, 0.9, n_effective="auto").n_effective < 30
    assert dcq.fit(seasonal, 0.5, n_effective="auto", anomalies="monthly").n_effective > 550


def test_rank_correlations_ignore_monotone_maps(table):
    table = table.round(1)  # With ties.
    expected = {
        "normal-scores": np.corrcoef(stats.norm.ppf(table.rank() / 81).T),
        "spearman": 2 * np.sin(np.pi / 6 * table.corr("spearman")),
        "kendall": np.sin(np.pi / 2 * table.corr("kendall")),
    }
    for correlation, matrix in expected.items():
        assert_optimal_for(dcq.fit(np.exp(3 * table), 0.2, correlation=correlation), matrix)
    incomplete = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    result = dcq.fit(incomplete, 0.2, correlation="kendall", missing="pairwise")
    assert_optimal_for(
        result, np.sin(np.pi / 2 * incomplete.corr("kendall")), make_overlap_weights(incomplete, 26)
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table, {"log_returns": True}, "positive prices"),
        (lambda table: table.values, {"anomalies": "monthly"}, "needs the samples' dates"),
        (
            lambda table: table.mask(np.arange(960).reshape(80, 12) % 11 == 0),
            {"missing": "drop"},
            "Fewer than two",
        ),
        (
            lambda table: table.mask(table > 3, np.inf),
            {"missing": "mean", "correlation": "spearman"},
            "infinite",
        ),
        (lambda table: table.mask(table > 3), {"correlation": "kendall", "detrend": True}, "missing="),
        (lambda table: np.ones((200_000, 3)), {"correlation": "kendall"}, "spearman"),
        (lambda table: table, {"prior": [("a", "z")]}, "no variable.*z"),
        (lambda table: table, {"prior": [("a", "b")], "forbidden": [("b", "a")]}, "'a', 'b'"),
        (lambda table: table, {"min_overlap": 10}, "only with missing='pairwise'"),
        (lambda table: table, {"n_effective": "some"}, "'auto'"),
        (lambda table: table, {"distance_scale": 1000}, "latitudes"),
    ],
)
def test_invalid_input_raises_specific_error(table, change, options, message):
    with pytest.raises(dcq.InputError, match=message):
        dcq.fit(change(table), 0.2, **options)


@pytest.mark.parametrize("options", [{}, {"levels": 1}, {"solver": "quic"}])
def test_prior_and_forbidden_edges_set_penalty_weights(table, tmp_path, options):
    (tmp_path / "prior.csv").write_text("Known pairs\n\nfrom;to;weight\na;l;0\nk;c;0,5\n", "utf-8-sig")
    edge_lists = {"prior": tmp_path / "prior.csv", "forbidden": [("b", "a")]}
    dcq.fit(table, 0.2, **edge_lists, **options, store=tmp_path / "s")
    weights = oracle.make_weights(0.2, 12)
    weights[[0, 10, 1], [11, 2, 0]] = weights[[11, 2, 0], [0, 10, 1]] = 0, 0.1, np.inf
    result = dcq.open_result(tmp_path / "s")
    assert_optimal_for(result, table.corr(), weights)
    assert result.precision[0, 1] == 0
    assert result.precision[0, 11] != 0
    assert dcq.check(result, table).proven


@pytest.mark.parametrize("options", [{}, {"refine": "divided"}])
def test_distance_scale_increases_penalty_with_distance(options):
    axes = {"time": range(60), "lat": [-60.0, -20, 20, 60, 90], "lon": np.arange(0, 360, 45.0)}
    field = xr.DataArray(datasets.smooth_field(60, 40).reshape(60, 5, 8), axes)
    lat, lon = (np.radians(axis).reshape(-1, 1) for axis in np.meshgrid(field.lat, field.lon, indexing="ij"))
    haversine = np.sin((lat - lat.T) / 2) ** 2 + np.cos(lat) * np.cos(lat.T) * np.sin((lon - lon.T) / 2) ** 2
    distances_km = 2 * 6371.0088 * np.arcsin(np.sqrt(haversine.clip(0, 1)))
    weights = oracle.make_weights(0.1, 40) * (1 + distances_km / 5000)
    weights[0, 1] = weights[1, 0] = np.inf
    forbidden_edges = pd.DataFrame(
        {"source_lat": [-60], "source_lon": [45], "target_lat": [-60], "target_lon": [0]}
    )
    result = dcq.fit(field, 0.1, distance_scale=5000, forbidden=forbidden_edges, **options)
    assert_optimal_for(result, oracle.compute_covariance(field.values.reshape(60, 40)), weights)
    edges = result.edges()
    np.testing.assert_allclose(edges.length_km, distances_km[edges.source, edges.target], atol=1e-3)
