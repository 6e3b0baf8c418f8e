"""The fit, its folds, joint groups and queries preprocess identically, whatever form the data has."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq

DATES = pd.date_range("2001-01-01", periods=96, freq="MS", name="time")
NAMES = [f"v{index}" for index in range(6)]
OPTIONS = [
    {},
    {"log1p": True},
    {"log_returns": True},
    {"anomalies": "monthly"},
    {"anomalies": "daily"},
    {"detrend": True},
    {"months": [12, 1, 2]},
    {"period": "2002:"},
    {"lags": [0, 1]},
    {"most_variable": 4},
    {"halflife": 30},
    {"sample_weight": pd.Series(np.linspace(1, 3, 96), DATES)},
    {"confounds": pd.DataFrame({"age": np.arange(96.0) % 7, "site": list("abc") * 32}, DATES)},
    {"standardize": False},
    {"n_effective": "auto"},
    *({"missing": name} for name in ("em", "pairwise", "mean", "drop")),
    *({"correlation": name} for name in ("normal-scores", "spearman", "kendall")),
]


def combine_options(seed):
    """Return three options at random."""
    option_sets = np.random.default_rng(seed).choice(OPTIONS[1:], 3, replace=False)
    return {name: value for options in option_sets for name, value in options.items()}


def make_table(has_missing_values):
    rng = np.random.default_rng(0)
    seasons = np.sin(np.arange(96)[:, None] * np.pi / 6) + np.arange(96)[:, None] / 50
    table = pd.DataFrame(np.exp((dcq.datasets.chain(96, 6) + seasons) / 4), DATES, NAMES)
    return table.mask(rng.random(table.shape) < 0.04) if has_missing_values else table


def write_forms(table, directory):
    """Return the table as a DataFrame, a DataArray, a chunked DataArray, and their files."""
    field = xr.DataArray(table.rename_axis(columns="name"), name="values")
    table.to_csv(directory / "table.csv")
    table.to_parquet(directory / "table.parquet")
    field.to_netcdf(directory / "field.nc")
    files = [directory / name for name in ("table.csv", "table.parquet", "field.nc")]
    return [table, field, field.chunk(time=25), *files]


def compute_answers(training_data, query, options):
    """Return a fit's objective and its log-likelihoods, or None if the options cannot be combined."""
    try:
        result = dcq.fit(training_data, 0.2, tol=1e-10, client=False, **options)
    except dcq.InputError:
        return None
    return [result.objective, *result.log_likelihood(query, confounds=options.get("confounds"))]


@pytest.mark.parametrize("options", [*OPTIONS, *map(combine_options, range(12))], ids=" ".join)
def test_every_form_of_data_gives_same_answer(options, tmp_path):
    forms = write_forms(make_table("missing" in options), tmp_path)
    expected = compute_answers(forms[0], forms[0], options)
    assert expected or len(options) > 1
    for index, training_data in enumerate(forms):
        # A model of a table's most variable columns has fewer variables than one of a field.
        query = training_data if "most_variable" in options else forms[(index + 2) % len(forms)]
        actual = compute_answers(training_data, query, options)
        assert actual == (expected and pytest.approx(expected, rel=1e-5, abs=1e-5))


@pytest.mark.parametrize(
    "options", [{"correlation": "normal-scores"}, {"log1p": True, "anomalies": "monthly", "detrend": True}]
)
@pytest.mark.filterwarnings("ignore:Alpha 0.2 is the best so far")
def test_fold_scores_held_out_samples_as_validate_does(options):
    table = make_table(False)
    table.iloc[80, 2] = 2 * table.iloc[:72, 2].max()
    split = np.arange(72), np.arange(72, 96)
    selection = dcq.fit(table, "cv", cv=[split], alphas=[0.2], refinements=0, tol=1e-12, **options).selection
    expected = dcq.fit(table[:72], 0.2, tol=1e-12, **options).validate(table[72:]).log_likelihood
    assert selection.columns["score"][0] == pytest.approx(expected, abs=1e-5)


def test_extreme_value_gets_moderate_invertible_score():
    table = make_table(False)
    result = dcq.fit(table, 0.2, correlation="normal-scores")
    extreme = table[:2] * np.array([[100], [2]])
    scores = result.transform(extreme)
    assert ((scores.iloc[0] > scores.iloc[1]) & (scores.iloc[0] < 10)).all()
    pd.testing.assert_frame_equal(result.inverse_transform(scores), extreme)


@pytest.fixture
def trending_table():
    return pd.DataFrame(dcq.datasets.chain(200, 6) + np.arange(200)[:, None] / 9, columns=NAMES)


@pytest.mark.parametrize("start", [0, 5000])
def test_undated_trend_continues_along_index(trending_table, start, tmp_path):
    table = trending_table.set_axis(pd.RangeIndex(start, start + 200))
    dcq.fit(table[:100], 0.2, detrend=True, store=tmp_path / "run.zarr")
    result = dcq.open_result(tmp_path / "run.zarr")
    slopes, intercepts = np.polyfit(np.arange(100), table[:100], 1)
    expected = (table - intercepts - np.outer(np.arange(200), slopes)) / result.scales
    for rows in (slice(100, 200), slice(None), slice(None, None, -3)):
        pd.testing.assert_frame_equal(result.transform(table[rows]), expected[rows])
    pd.testing.assert_frame_equal(result.inverse_transform(expected[100:]), table[100:])


@pytest.mark.parametrize("unlabel", [np.asarray, lambda table: table.reset_index(drop=True)])
def test_undated_trend_accepts_only_training_rows_without_index(trending_table, unlabel):
    training = unlabel(trending_table[:100])
    later = unlabel(trending_table[100:])
    result = dcq.fit(training, 0.2, detrend=True)
    np.testing.assert_allclose(result.inverse_transform(result.transform(training)), training)
    incomplete = training * np.where(np.random.default_rng(0).random((100, 6)) < 0.5, np.nan, 1)
    assert np.abs(result.impute(incomplete).mean - training).mean(axis=None) < 1
    for query in (result.impute, result.transform, result.inverse_transform):
        with pytest.raises(dcq.InputError, match="not the training rows"):
            query(later)


@pytest.mark.parametrize("convert", [lambda table: table, np.asarray])
@pytest.mark.parametrize("labels", [np.repeat(["a", "b"], 100), np.tile(["a", "a", "b", "a"], 50)])
def test_undated_trend_is_fitted_separately_for_each_group(trending_table, convert, labels):
    data = convert(trending_table)
    for label, result in dcq.fit_joint(data, labels, 0.2, 0.1, detrend=True).items():
        np.testing.assert_allclose(result.transform(data[labels == label]).mean(axis=0), 0, atol=1e-9)
        np.testing.assert_allclose(result.transform(data)[labels == label].mean(axis=0), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (dcq.fit, {"alpha": 0.2}),
        (dcq.fit, {"alpha": 0.2, "halflife": 50}),
        (dcq.fit, {"alpha": 0.2, "correlation": "spearman"}),
        (dcq.path, {"alphas": [0.2]}),
        (dcq.fit_joint, {"groups": "window:48", "alpha": 0.2, "beta": 0.1}),
        (dcq.compare, {"groups": "window:48", "alpha": 0.2, "permutations": 19}),
    ],
)
def test_every_advised_missing_option_is_accepted(function, options):
    table = make_table(True)
    with pytest.raises(dcq.InputError, match="missing values") as caught:
        function(table, **options)
    advised = [name for name in ("em", "pairwise", "mean", "drop") if repr(name) in str(caught.value)]
    assert len(advised) >= 2
    for name in advised:
        function(table, missing=name, **options)


def test_queries_in_memory_treat_codes_as_the_fit_does():
    table = make_table(True)
    coded = table.fillna(-9999)
    result = dcq.fit(coded, 0.2, missing="mean", na_values=-9999)
    for query in (coded, xr.DataArray(coded)):
        np.testing.assert_allclose(result.log_likelihood(query), result.log_likelihood(table))
        with pytest.raises(dcq.InputError, match="-9999"):
            dcq.fit(table, 0.2, missing="mean").impute(query)


def test_compare_rejects_correlation_matrices():
    matrices = [pd.DataFrame(dcq.datasets.chain(50, 8, seed=seed)).corr() for seed in range(2)]
    with pytest.raises(dcq.InputError, match=r"need samples.*square symmetric") as caught:
        dcq.compare(matrices)
    assert "covariance=" not in str(caught.value)


def test_effective_sample_size_ignores_weights_of_dropped_samples():
    table = make_table(True)
    weights = np.linspace(1, 9, len(table)) ** 3
    complete_weights = weights[table.notna().all(axis=1)]
    result = dcq.fit(table, 0.2, missing="drop", sample_weight=weights)
    assert result.n_effective == pytest.approx(complete_weights.sum() ** 2 / (complete_weights**2).sum())


def test_outlier_does_not_dominate_imputed_deviation_of_rank_model():
    table = make_table(False)
    table.iloc[5, 0] += 50 * table.v0.std()
    imputed = dcq.fit(table, 0.2, correlation="normal-scores").impute(table.assign(v0=np.nan))
    assert imputed.std.v0.mean() < table.v0.std()


@pytest.mark.parametrize("header", ["Weight", "share"])
def test_third_column_of_prior_is_its_weight(header):
    prior = pd.DataFrame({"from": ["v0"], "to": ["v3"], header: [0.5]})
    assert dcq.fit(make_table(False), 0.2, prior=prior).edge_weights.multipliers.tolist() == [0.5]
