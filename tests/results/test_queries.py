"""The queries of a `Result`, checked against dense formulas."""

import dataclasses
import pydoc

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.utils import key_split
from distributed import get_task_stream
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.api.matrix_arguments import read_init
from tests.conftest import run_command

pytestmark = pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")
DATES = pd.date_range("2000-01-01", periods=96, freq="MS")


def compute_dense_covariance(result):
    """Return the indices of the modeled variables, and their covariance by dense inversion."""
    modeled = np.flatnonzero(result.labels >= 0)
    precision = result.precision.toarray() - result.loadings @ result.loadings.T
    return modeled, np.linalg.inv(precision[np.ix_(modeled, modeled)])


def compute_conditional_moments(covariance, centered, noise):
    """Return the mean and covariance given one sample's noisy observations, by the Schur complement."""
    is_observed = ~np.isnan(centered)
    observed_covariance = covariance[np.ix_(is_observed, is_observed)] + np.diag(noise[is_observed] ** 2)
    gain = np.linalg.solve(observed_covariance, covariance[is_observed]).T
    return gain @ centered[is_observed], covariance - gain @ covariance[is_observed]


def mask_values(values, fraction, seed=0):
    """Replace a random `fraction` of the values by NaN."""
    is_observed = np.random.default_rng(seed).random(values.shape) >= fraction
    if isinstance(values, np.ndarray):
        return np.where(is_observed, values, np.nan)
    return values.where(is_observed)


def make_seasonal_table(size=12):
    scores = datasets.smooth_field(len(DATES), size)
    months = np.arange(len(DATES))[:, None]
    seasonal_cycle = 10 * np.sin(months * np.pi / 6 + np.arange(size))
    values = 280 + scores * np.linspace(1, 3, size) + seasonal_cycle + months / 50
    return pd.DataFrame(values, DATES.rename("date"), [f"s{index}" for index in range(size)])


def make_seasonal_field():
    axes = {"time": DATES, "lat": [10.0, 5.0, 0.0], "lon": [350.0, 355.0, 0.0, 5.0]}
    return xr.DataArray(
        make_seasonal_table().to_numpy().reshape(-1, 3, 4), axes, name="sst", attrs={"units": "K"}
    )


@settings(max_examples=20)
@given(
    size=st.sampled_from([2, 7, 30, 330]),
    latent=st.booleans(),
    noisy=st.sampled_from([0.0, 0.5, 1.0]),
    fraction=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    stored=st.booleans(),
    seed=st.integers(0, 99),
)
def test_queries_match_dense_formulas(tmp_path_factory, size, latent, noisy, fraction, stored, seed):
    rng = np.random.default_rng(seed)
    samples = datasets.chain(86, size + 2, seed=seed) + rng.normal(size=(86, 1)) * latent
    samples = samples * rng.uniform(0.5, 3, size + 2) + rng.normal(size=size + 2)
    samples[:, 1] = 4.0
    samples[:80, -1] = np.nan
    store = tmp_path_factory.mktemp("store") if stored else None
    result = dcq.fit(samples[:80], 0.35, latent=size / 15 + 0.3 if latent else None, store=store)
    result = dcq.open_result(store) if stored else result
    query = mask_values(samples[80:], fraction, seed)
    noise = rng.random(size + 2) * (rng.random(size + 2) < noisy)
    query[1] = np.where(np.isnan(query[0]), np.nan, samples[81])
    modeled, covariance = compute_dense_covariance(result)
    imputed = result.impute(query, noise)
    densities = result.log_likelihood(query)
    for index, centered in enumerate((query - result.means)[:, modeled]):
        mean, errors = compute_conditional_moments(covariance, centered, noise[modeled])
        np.testing.assert_allclose(imputed.mean[index, modeled], mean + result.means[modeled], atol=1e-8)
        np.testing.assert_allclose(imputed.std[index, modeled] ** 2, errors.diagonal(), atol=1e-8)
        is_observed = ~np.isnan(centered)
        distribution = is_observed.any() and stats.multivariate_normal(
            cov=covariance[np.ix_(is_observed, is_observed)]
        )
        assert densities[index] == pytest.approx(
            distribution.logpdf(centered[is_observed]) if distribution else 0, abs=1e-8
        )
    assert (imputed.mean[:, 1] == 4).all()
    assert (imputed.std[:, 1] == 0).all()
    assert np.array_equal(imputed.mean[:, -1], query[:, -1], equal_nan=True)
    np.testing.assert_allclose(result.variance()[modeled], covariance.diagonal(), atol=1e-8)
    deviations = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(
        result.correlation(0)[modeled], covariance[0] / deviations / deviations[0], atol=1e-8
    )
    np.testing.assert_allclose(
        result.apply_precision(result.solve(samples[-3:].T))[modeled], samples[-3:, modeled].T, atol=1e-8
    )


def test_variances_match_dense_inverse_with_many_fronts():
    result = dcq.fit(datasets.smooth_field(100, 2500), 0.5)
    assert len(result.gaussian._factor.fronts) > 10
    np.testing.assert_allclose(result.variance(), compute_dense_covariance(result)[1].diagonal(), rtol=1e-9)


@pytest.mark.parametrize("correlation", ["pearson", "normal-scores", "kendall"])
def test_queries_apply_stored_preprocessing(tmp_path, correlation):
    table = make_seasonal_table()
    dcq.fit(table[:72], 0.2, anomalies="monthly", detrend=True, correlation=correlation, store=tmp_path)
    result = dcq.open_result(tmp_path)
    days = (DATES[:72] - DATES[0]).days.to_numpy()
    residuals = table[:72] - table[:72].groupby(DATES[:72].month).transform("mean")
    residuals -= np.polynomial.polynomial.polyval(
        days, np.polynomial.polynomial.polyfit(days, residuals, 1)
    ).T
    if correlation != "pearson":
        residuals[:] = stats.norm.ppf(residuals.rank() / 73)
    expected = residuals if correlation == "kendall" else residuals / residuals.std(ddof=0)
    pd.testing.assert_frame_equal(result.transform(table[:72]), expected, atol=1e-6)
    np.testing.assert_allclose(
        result.log_likelihood(table[:72]), result.log_likelihood(residuals, prepared=True)
    )
    later = table[72:].iloc[:, ::-1]
    pd.testing.assert_frame_equal(result.inverse_transform(result.transform(later)), later, atol=1e-9)
    assert result.log_likelihood(table.iloc[80]) == pytest.approx(result.log_likelihood(table)[80])

    incomplete = mask_values(later, 0.3)
    mean, std = result.impute(incomplete)
    assert mean.where(incomplete.notna()).equals(incomplete)
    errors = (mean - later).to_numpy()[incomplete.isna()]
    assert np.mean(abs(errors) < 1.96 * std.to_numpy()[incomplete.isna()]) > 0.9
    assert errors.std() < 0.7  # The anomalies' standard deviation is about 2.
    draws = result.sample(3000, 0, given=incomplete.iloc[0])
    np.testing.assert_allclose(draws.mean(), mean.iloc[0], atol=0.15)
    np.testing.assert_allclose(draws.std(), std.iloc[0], rtol=0.08, atol=1e-9)


def test_queries_support_returns_with_undated_trend(samples):
    prices = pd.DataFrame(np.exp(samples.cumsum(axis=0) / 100))
    result = dcq.fit(prices, 0.3, log_returns=True, detrend=True)
    scores = result.transform(prices)
    np.testing.assert_allclose([scores.mean(), scores.std(ddof=0) - 1], 0, atol=1e-9)
    pd.testing.assert_frame_equal(result.inverse_transform(scores), np.log(prices).diff()[1:])
    np.testing.assert_allclose(result.log_likelihood(prices[:30]), result.log_likelihood(prices)[:29])
    with pytest.raises(dcq.InputError, match="trend cannot be evaluated"):
        result.log_likelihood(prices[30:].reset_index(drop=True))
    with pytest.raises(dcq.InputError, match="Fit the returns"):
        result.impute(prices)


def test_queries_on_field_return_its_grid():
    field = make_seasonal_field()
    result = dcq.fit(field, 0.2, anomalies="monthly")
    transposed = mask_values(field, 0.3).sortby("lat").T
    table_result = dcq.fit(make_seasonal_table(), 0.2, anomalies="monthly")
    mean, std = result.impute(transposed)
    assert mean.dims == std.dims == transposed.dims
    expected = table_result.impute(mask_values(make_seasonal_table(), 0.3)).mean
    np.testing.assert_allclose(mean.T.sortby("lat", ascending=False).values.reshape(96, -1), expected)
    xr.testing.assert_allclose(result.impute(transposed.isel(time=5)).mean, mean.isel(time=5))
    np.testing.assert_allclose(
        result.correlation({"lat": 4, "lon": -4}).values.ravel(), table_result.correlation("s5")
    )
    assert result.correlation(5).sel(lat=5, lon=355) == pytest.approx(1)
    assert result.sample(3).dims == ("sample", "lat", "lon")
    assert result.sample(2, given=transposed).dims == ("sample", *transposed.dims)
    assert result.covariance([1, 2]).column_lon.values.tolist() == [355, 0]
    xr.testing.assert_allclose(result.apply_precision(result.solve(field[0].T)), field[0].T)
    for selector, message in [
        ({"lat": 60, "lon": 0}, "near"),
        ({"lat": 5}, "matches 4 variables"),
        ({"x": 1}, "coordinate"),
        (12, "out of range"),
    ]:
        with pytest.raises(dcq.InputError, match=message):
            result.correlation(selector)
    assert table_result.covariance().loc["s2", "s3"] == pytest.approx(table_result.covariance("s3")["s2"])
    assert table_result.solve(pd.Series(1.0, table_result.variance().index[::-1]))["s0"] == pytest.approx(
        table_result.covariance("s0").sum()
    )


def test_covariance_treats_integers_as_indices_despite_integer_names(samples):
    result = dcq.fit(pd.DataFrame(samples, columns=np.arange(1, 41)), 0.3)
    full_covariance = result.covariance().to_numpy()
    np.testing.assert_allclose(result.covariance([0, 7]), full_covariance[:, [0, 7]])
    np.testing.assert_allclose(result.covariance(7), full_covariance[:, 7])


def test_draws_have_the_conditional_covariance(samples):
    result = dcq.fit(samples[:, :8], 0.1, latent=0.3)
    row = mask_values(samples[0, :8], 0.6)
    assert result.rank
    mean, errors = compute_conditional_moments(
        compute_dense_covariance(result)[1], row - result.means, np.zeros(8)
    )
    draws = result.sample(40_000, 0, given=row)
    np.testing.assert_allclose(draws.mean(axis=0), mean + result.means, atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), errors, atol=0.03)


def test_missing_value_patterns_are_distributed_over_workers(client, samples):
    result = dcq.fit(samples, 0.3)
    incomplete = mask_values(samples, 0.3)
    with get_task_stream(client) as stream:
        imputed = result.impute(incomplete, client=client)
    np.testing.assert_allclose(imputed, result.impute(incomplete))
    assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "impute"}) == 2


def test_impute_command_writes_input_layout(tmp_path):
    field = mask_values(make_seasonal_field(), 0.2)
    table = mask_values(make_seasonal_table(), 0.2).rename(columns={"s0": "=s0"})
    field.to_netcdf(tmp_path / "in.nc")
    table.T.to_csv(tmp_path / "in.csv")
    for suffix, options in {"nc": {}, "csv": {"transpose": True}}.items():
        source, store, output = (tmp_path / f"{name}.{suffix}" for name in ("in", "store", "out"))
        result = dcq.fit(source, 0.2, anomalies="monthly", missing="pairwise", store=store, **options)
        assert "Filled" in run_command("impute", store, source, "--out", output).stdout
        assert "exists" in run_command("impute", store, source, "--out", output).stderr
        assert "an input" in run_command("impute", store, source, "--out", source, "--overwrite").stderr
        mean, std = result.impute(field if suffix == "nc" else table)
        if suffix == "nc":
            xr.testing.assert_allclose(xr.load_dataset(output), xr.Dataset({"sst": mean, "sst_std": std}))
            assert dcq.read(source).indexes["time"].tolist() == DATES.tolist()
        else:
            written = dcq.read(output, transpose=True)
            np.testing.assert_allclose(written, mean)
            np.testing.assert_allclose(dcq.read(tmp_path / "out.std.csv", transpose=True), std)
            assert written.index.tolist() == DATES.tolist()
            assert written.columns[0] == "'=s0"


def test_graph_queries_recover_planted_communities(tmp_path):
    rng = np.random.default_rng(0)
    groups = np.arange(60) % 3
    table = pd.DataFrame(rng.normal(size=(300, 3))[:, groups] + rng.normal(size=(300, 60))).add_prefix("g")
    result = dcq.fit(table.assign(flat=1.0), 0.1)
    communities = result.communities()
    nodes = result.nodes()
    partial = result.partial_correlation().toarray()
    assert pd.crosstab(communities[:60], groups).astype(bool).sum().tolist() == [1, 1, 1]
    assert (communities.nunique(), communities["flat"], nodes.block.nunique()) == (4, -1, 1)
    np.testing.assert_allclose(nodes.strength, np.abs(partial[:60]).sum(axis=1) - 1)
    neighbors = result.neighbors("g7")
    assert len(neighbors) == nodes.degree[7]
    np.testing.assert_allclose(neighbors.partial_correlation, partial[7, neighbors.target])
    assert neighbors.partial_correlation.abs().is_monotonic_decreasing
    with pytest.raises(dcq.InputError, match="not modeled"):
        result.neighbors("flat")
    dcq.export(result, tmp_path / "x.nodes.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "x.nodes.csv", index_col=0), nodes, check_dtype=False
    )
    assert result.to_networkx().nodes["g7"]["community"] == communities["g7"]


def test_community_modularity_matches_networkx():
    result = dcq.fit(datasets.smooth_field(100, 400), 0.4)
    graph = result.to_networkx()
    labels = result.communities()
    actual = [set(np.flatnonzero(labels == label).tolist()) for label in range(labels.max() + 1)]
    reference = nx.community.louvain_communities(graph, seed=0)
    assert nx.community.modularity(graph, actual) > nx.community.modularity(graph, reference) - 0.01 > 0.3


def test_weighted_edge_length_uses_partial_correlations():
    result = dcq.fit(make_seasonal_field(), 0.1, anomalies="monthly")
    edges = result.neighbors({"lat": 5, "lon": 0})
    maps = result.to_xarray().sel(lat=5, lon=0)
    assert maps.weighted_edge_length == pytest.approx(
        np.average(edges.length_km, weights=abs(edges.partial_correlation))
    )
    assert maps.community == result.communities().sel(lat=5, lon=0)


def test_init_is_aligned_by_variable_name():
    table = pd.DataFrame(datasets.smooth_field(100, 40)).add_prefix("v")
    earlier = dcq.fit(table.iloc[:, :38], 0.4)
    changed = table.iloc[:, :1:-1]
    cold = dcq.fit(changed, 0.4)
    warm = dcq.fit(changed, 0.4, init=earlier)
    assert warm.objective == pytest.approx(cold.objective, abs=1e-3)
    start = read_init(earlier, cold.variables).toarray()
    assert np.array_equal(start[2:, 2:], earlier.precision.toarray()[:1:-1, :1:-1])
    assert not start[:2].any()


def test_skfolio_accepts_portfolio_covariance():
    from skfolio.model_selection import WalkForward, cross_val_predict
    from skfolio.optimization import MeanRisk
    from skfolio.prior import EmpiricalPrior

    returns = pd.DataFrame(
        datasets.factor_model(120, 15) / 100, pd.bdate_range("2020", periods=120)
    ).add_prefix("s")
    prior = EmpiricalPrior(covariance_estimator=dcq.PortfolioCovariance(0.1))
    model = MeanRisk(prior_estimator=prior, min_weights=None, max_weights=None)
    weights = dcq.fit(returns, 0.1).apply_precision(np.ones(15))
    np.testing.assert_allclose(model.fit(returns).weights_, weights / weights.sum(), atol=1e-3)
    assert len(cross_val_predict(model, returns, cv=WalkForward(train_size=80, test_size=20))) == 2


@pytest.mark.parametrize(
    "result_class", [dcq.Result, dcq.Joint, dcq.AlphaPath, dcq.Comparison, dcq.Bootstrap]
)
def test_help_describes_every_public_attribute(result_class):
    help_text = pydoc.plain(pydoc.render_doc(result_class))
    for field in dataclasses.fields(result_class):
        assert f" {field.name} : " in help_text
    for name in dir(result_class):
        if not name.startswith("_"):
            assert getattr(result_class, name).__doc__, name
