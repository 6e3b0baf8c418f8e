"""`Result.validate`, the expected number of false edges, and the warnings about a poor model."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import dcq_dask as dcq
from dcq_dask import datasets
from tests.conftest import run_command
from workflows import truths


def compute_dense_validation(result, held_out, variances):
    """Return the expected `gain` and `leading_variance`, from the dense covariance."""
    centered = held_out - result.means
    covariance = np.asarray(result.covariance())
    gain = stats.multivariate_normal(cov=covariance).logpdf(centered).mean()
    gain -= stats.norm(scale=np.sqrt(variances)).logpdf(centered).sum(axis=1).mean()
    scores = centered / result.scales
    eigenvalues, eigenvectors = np.linalg.eigh(scores.T @ scores / len(scores))
    pattern = eigenvectors[:, -1] / result.scales
    return gain / len(covariance), pattern @ covariance @ pattern / eigenvalues[-1]


@pytest.mark.parametrize("options", [{}, {"latent": 3}, {"standardize": False}, {"penalize_diagonal": True}])
def test_validate_equals_a_dense_calculation(options):
    training, held_out = np.split(datasets.factor_model(150, 30) * np.linspace(1, 2, 30) + 5, [100])
    result = dcq.fit(training, 0.2, **options)
    assert result.validate(held_out)[:2] == pytest.approx(
        compute_dense_validation(result, held_out, training.var(axis=0))
    )
    assert result.quality.leading_variance == pytest.approx(
        result.validate(training).leading_variance, rel=0.02
    )


def test_validate_subtracts_fitted_seasonal_cycle_and_trend(tmp_path):
    dates = pd.date_range("2000", periods=130, freq="MS")
    days = np.asarray((dates - dates[0]).days, float)
    values = datasets.smooth_field(130, 24) + 9 * np.sin(dates.month.values)[:, None] + days[:, None] / 500
    field = xr.DataArray(values.reshape(130, 4, 6), {"time": dates, "y": range(4), "x": range(6)}, name="t")
    file = tmp_path / "f.nc"
    field.to_netcdf(file)
    result = dcq.fit(file, 0.2, anomalies="monthly", detrend=True, period=":2009", store=tmp_path / "s")

    cycle = np.array([values[month:120:12].mean(axis=0) for month in range(12)])
    residuals = values - cycle[dates.month - 1]
    residuals -= np.vander(days, 2) @ np.polyfit(days[:120], residuals[:120], 1)
    expected = compute_dense_validation(result, residuals[120:], residuals[:120].var(axis=0))
    assert dcq.open_result(tmp_path / "s").validate(file, period="2010:")[:2] == pytest.approx(expected)
    assert result.validate(field[120:].transpose("x", "time", "y"))[:2] == pytest.approx(expected)
    assert (
        f"Gain        {expected[0]:.3f}"
        in run_command("validate", tmp_path / "s", file, "--period", "2010:").stdout
    )
    winter = dcq.fit(field, 0.2, anomalies="monthly", months=[1, 2])
    with pytest.raises(dcq.InputError, match=r"no seasonal mean.*month 7"):
        winter.validate(field, months=[1, 7])


def test_validate_supports_prices_ranks_and_undated_trends():
    returns = datasets.chain(400, 10) / 100
    expected_gain = dcq.fit(returns[1:300], 0.1).validate(returns[301:]).gain
    prices = np.exp(returns.cumsum(axis=0))
    trend = np.arange(400)[:, None] / 100
    assert dcq.fit(prices[:300], 0.1, log_returns=True).validate(prices[300:]).gain == pytest.approx(
        expected_gain
    )
    for values, options in ((returns + trend, {"detrend": True}), (returns**3, {"correlation": "spearman"})):
        assert dcq.fit(values[:300], 0.1, **options).validate(values[300:]).gain == pytest.approx(
            expected_gain, rel=0.15
        )


@pytest.mark.parametrize("latent", [None, 0.5])
def test_log_likelihood_marginalizes_missing_values(latent):
    samples = datasets.factor_model(80, 12)
    result = dcq.fit(samples, 0.2, latent=latent)
    held_out = np.where(np.random.default_rng(0).random((20, 12)) < 0.3, np.nan, samples[:20]).repeat(
        2, axis=0
    )
    covariance = result.covariance()
    expected = [
        stats.multivariate_normal(
            result.means[is_observed], covariance[np.ix_(is_observed, is_observed)]
        ).logpdf(row[is_observed])
        for row, is_observed in zip(held_out, ~np.isnan(held_out), strict=True)
    ]
    np.testing.assert_allclose(result.log_likelihood(held_out), expected, atol=1e-9)
    assert result.rank or not latent


@pytest.mark.parametrize(("n", "p"), [(20, 400), (102, 800), (1000, 200)])
@pytest.mark.parametrize("alpha_fraction", [1.0, 0.6, 0.3])
def test_chance_edges_matches_edge_count_on_noise(n, p, alpha_fraction):
    noise = np.random.default_rng(0).standard_normal((n, p))
    alpha = alpha_fraction * np.sqrt(np.log(p) / n)
    with pytest.warns(dcq.ModelWarning, match="edges are false.*Omit alpha"):
        expected_count = dcq.fit(noise, alpha, tol=1e-4).n_edges
    assert dcq.fit(datasets.chain(n, p), alpha, tol=1e-2).selection.chance_edges == pytest.approx(
        expected_count, rel=0.15
    )


@pytest.mark.filterwarnings("ignore::dcq_dask.ModelWarning")
@pytest.mark.parametrize("sample_count", [100, 1000])
def test_stated_false_edge_fraction_is_near_the_truth(sample_count):
    stated_count = 0
    for truth in truths.make_standard_precisions(100).values():
        samples = truths.draw_samples(truth, sample_count)
        for alpha in (None, 1.2 / np.sqrt(sample_count)):
            result = dcq.fit(samples, alpha, tol=1e-4)
            assert "%" not in result.summary()["Model"].partition(";")[2]
            if stated := result.quality.chance_fraction:
                stated_count += 1
                true_fraction = 1 - truths.compute_recall_precision(result.precision, truth)[1]
                assert true_fraction / 1.5 <= stated <= 1.5 * true_fraction
    assert stated_count


@pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alpha": "ebic"}, "EBIC charges"),
        ({"alpha": "cv", "alphas": [0.9, 0.05]}, "No graph predicted"),
        ({"alpha": "stars", "instability": 1e-9, "alphas": [0.9, 0.1]}, "varied too much"),
    ],
)
def test_empty_graph_of_a_rule_is_explained(options, cause, rng):
    with pytest.warns(dcq.ModelWarning, match=f"The graph has no edges.*{cause}"):
        dcq.fit(rng.standard_normal((60, 30)), **options)


def test_empty_graph_with_hidden_factors_is_attributed_to_the_factors(rng):
    samples = rng.standard_normal((2000, 1)) + rng.standard_normal((2000, 12))
    with pytest.warns(dcq.ModelWarning, match=r"no edges, because hidden factors \(rank 1\)"):
        dcq.fit(samples, latent="auto")


def collect_warnings(*arguments, **keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        dcq.fit(*arguments, **keywords)
    assert all(warning.filename == __file__ for warning in caught)
    return " ".join(str(warning.message) for warning in caught)


def test_only_poor_models_emit_warnings():
    field = datasets.smooth_field(300, 500)
    chain = truths.draw_samples(truths.make_chain_precision(100), 1000)
    assert not collect_warnings(field)
    assert not collect_warnings(chain)
    assert re.search(r"explains \d% of the variance.*Omit alpha", collect_warnings(field, 0.88))
    assert "edges are false" in collect_warnings(chain, 0.01)
    market = datasets.factor_model(300, 60) + np.random.default_rng(1).standard_normal((300, 1))
    assert "latent='auto'" in collect_warnings(market)
    assert "common factor" not in collect_warnings(market, 0.2, latent=5)
    prices = np.exp(datasets.chain(300, 20).cumsum(axis=0) / 100)
    assert "log_returns" in collect_warnings(prices, 0.3)
    assert not collect_warnings(prices, 0.1, log_returns=True)


def test_summary_reports_explained_variance_of_leading_mode(samples, tmp_path):
    np.save(tmp_path / "x.npy", samples)
    outcome = run_command("fit", tmp_path / "x.npy", "--alpha", 0.85, "--out", tmp_path / "s")
    fraction = dcq.open_result(tmp_path / "s").quality.leading_variance
    assert f"Model       explains {fraction:.0%} of the variance of the data's leading mode" in outcome.stdout
    assert "Warning: The model explains" in outcome.stderr
    assert outcome.exit_code == 0
