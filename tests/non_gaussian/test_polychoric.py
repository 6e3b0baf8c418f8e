"""Polychoric and polyserial correlations, against direct maximum likelihood and against known graphs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

import dcq_dask as dcq
from dcq_dask.core.threads import SERIAL
from dcq_dask.covariance.polychoric import Polychoric
from workflows import non_gaussian, truths

CHAIN = truths.make_chain_precision(10)
LATENT = non_gaussian.draw_latent(np.random.default_rng(0), CHAIN, 3000)
MIXED = pd.DataFrame(np.where(np.arange(10) % 2, 3 * LATENT + 5, LATENT > 0.3), columns=list("abcdefghij"))


def maximize_table_likelihood(table):
    """Return the two-step estimate, with each cell's probability from a conditional normal distribution."""
    row_edges, column_edges = (
        stats.norm.ppf(np.r_[0, margin.cumsum() / margin.sum()]).clip(-9, 9)
        for margin in (table.sum(axis=1), table.sum(axis=0))
    )

    def compute_loss(correlation):
        def compute_densities(x):
            cumulative = stats.norm.cdf(column_edges, correlation * x[:, None], np.sqrt(1 - correlation**2))
            return stats.norm.pdf(x) * np.diff(cumulative).T

        rows = [
            integrate.fixed_quad(compute_densities, *row_edges[index : index + 2], n=200)[0]
            for index in range(len(table))
        ]
        return -(table * np.log(np.maximum(rows, 1e-300))).sum()

    return optimize.minimize_scalar(compute_loss, bounds=(-0.999, 0.999), options={"xatol": 1e-7}).x


@settings(max_examples=25)
@given(st.integers(0, 2**31), st.floats(-0.95, 0.95), st.integers(2, 10), st.integers(2, 6))
def test_polychoric_correlation_maximizes_the_likelihood(seed, correlation, first_levels, second_levels):
    rng = np.random.default_rng(seed)
    latent = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 800)
    codes = [
        np.digitize(column, np.sort(rng.uniform(-1, 1, count - 1)))
        for column, count in zip(latent.T, (first_levels, second_levels), strict=True)
    ]
    samples = np.transpose(codes) ** 2 * 1.5
    samples[:10] = rng.permuted(samples[:10], axis=0)
    samples[rng.random(samples.shape) < 0.1] = np.nan
    table = pd.crosstab(*samples.T).to_numpy()
    expected = maximize_table_likelihood(table)
    if abs(expected) < 0.97 and (table.size > 6 or table.all()):
        assert Polychoric().compute_correlations(samples, SERIAL)[0, 1] == pytest.approx(expected, abs=1e-4)


def test_rare_items_that_never_coincide_are_weakly_correlated():
    samples = np.zeros((500, 2))
    samples[:5, 0] = samples[5:10, 1] = 1
    assert -0.2 < Polychoric().compute_correlations(samples, SERIAL)[0, 1] < 0


def test_mixed_columns_recover_the_latent_correlations():
    matrix = Polychoric().compute_correlations(MIXED.to_numpy(), SERIAL)
    np.testing.assert_allclose(matrix[1::2, 1::2], MIXED.iloc[:, 1::2].corr(), atol=1e-12)
    np.testing.assert_allclose(matrix, np.corrcoef(LATENT.T), atol=0.07)


@pytest.mark.parametrize("correlation", [0, 0.7])
def test_standard_error_of_binary_items_matches_simulation(correlation, rng):
    first, noise = rng.normal(size=(2, 400, 200))
    samples = 1.0 * (np.hstack([first, correlation * first + np.sqrt(1 - correlation**2) * noise]) > 0)
    estimator = Polychoric()
    expected = estimator.compute_standard_errors(
        correlation, 400, estimator.compute_reliabilities(samples).mean()
    )
    assert estimator.compute_correlations(samples, SERIAL).diagonal(200).std() == pytest.approx(
        expected, rel=0.15
    )


@pytest.mark.parametrize("alpha", [None, "cv"])
def test_selected_fit_does_not_shrink_the_edges_of_binary_items(alpha):
    result = dcq.fit(LATENT > 0, alpha, correlation="polychoric")
    assert result.partial_correlation().diagonal(1).mean() < -0.33


def test_infer_estimates_the_latent_partial_correlations():
    table = dcq.infer(dcq.fit(MIXED, correlation="polychoric"), MIXED, pairs="all")
    is_edge = table.target - table.source == 1
    assert table.partial_correlation[is_edge].mean() == pytest.approx(-0.4, abs=0.03)
    assert table.discovery[is_edge].all()
    assert table.discovery[~is_edge].sum() <= 1


def test_summary_names_ordinal_columns_and_the_option():
    row = dcq.fit(MIXED, 0.1).summary()["Ordinal"]
    assert "'a', 'c', 'e'" in row
    assert "correlation='polychoric'" in row
    assert "Ordinal" not in dcq.fit(LATENT, 0.1).summary()


@pytest.mark.parametrize(
    "options", [{}, {"missing": "pairwise"}, {"missing": "drop"}, {"adaptive": True}], ids=str
)
def test_reopened_model_answers_in_categories(options, tmp_path, rng):
    table = MIXED.mask(rng.random(MIXED.shape) < 0.03) if "missing" in options else MIXED
    dcq.fit(table, 0.05, correlation="polychoric", store=tmp_path / "s.zarr", **options)
    result = dcq.open_result(tmp_path / "s.zarr")
    assert dcq.check(result, table).proven
    assert result.as_read.ordinal == (0, 2, 4, 6, 8)
    np.testing.assert_allclose(result.variance()[::2], 1, atol=0.01)
    pd.testing.assert_frame_equal(result.inverse_transform(result.transform(table)), table)
    hidden = MIXED[:500].assign(c=np.nan)
    assert set(result.sample(2, 0, given=hidden)["c"]) == {0, 1}
    errors = result.impute(hidden).mean["c"] - MIXED["c"][:500]
    assert (errors**2).mean() < 0.85 * MIXED["c"].var()
    used_rows = table.dropna() if options.get("missing") == "drop" else table
    assert result.variance_of({"b": 1}) == pytest.approx(used_rows["b"].var(), rel=0.01)
    with pytest.raises(dcq.InputError, match="latent variable"):
        result.variance_of({"a": 1})


@pytest.mark.parametrize("options", [{"detrend": True}, {"missing": "mean"}, {"confounds": "b"}], ids=str)
def test_preprocessing_that_changes_categories_is_refused(options):
    with pytest.raises(dcq.InputError, match="original categories"):
        dcq.fit(MIXED, 0.1, correlation="polychoric", **options)
