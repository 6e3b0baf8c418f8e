"""Confounds and sample weights, checked against explicit least squares."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dcq_dask as dcq
from tests.conftest import run_command

RNG = np.random.default_rng(7)
DATES = pd.date_range("2001", periods=120, freq="MS", name="date")
CONFOUNDS = pd.DataFrame({"age": RNG.normal(50, 9, 120), "site": np.repeat(["x", "y", "z"], 40)}, DATES)
DESIGN = pd.get_dummies(CONFOUNDS).to_numpy(float)
TABLE = pd.DataFrame(dcq.datasets.chain(120, 12) + DESIGN @ RNG.normal(size=(4, 12)), DATES).add_prefix("v")
WEIGHTS = RNG.exponential(size=120) * (np.arange(120) % 9 > 0)
PRECISE_OPTIONS = {"alpha": 0.2, "tol": 1e-12}


def compute_residuals(values, design, weights=None):
    """Return the residuals of a weighted regression of each column's observed values on `design`."""
    residuals = np.array(values)
    root_weights = np.sqrt(np.ones(len(values)) if weights is None else weights)
    weighted_design = design * root_weights[:, None]
    for column in residuals.T:
        is_observed = ~np.isnan(column)
        column -= (
            design @ np.linalg.lstsq(weighted_design[is_observed], (column * root_weights)[is_observed])[0]
        )
    return residuals


def assert_same_fit(result, expected):
    np.testing.assert_allclose(result.precision.toarray(), expected.precision.toarray(), atol=1e-8)


@pytest.mark.parametrize("form", ["table", "shuffled", "names", "array", "file", "numbered file"])
def test_every_form_of_confounds_matches_explicit_regression(form, tmp_path):
    CONFOUNDS[::-1].to_csv(tmp_path / "c.csv")
    CONFOUNDS.reset_index(drop=True).to_csv(tmp_path / "n.csv")
    data, confounds = {
        "numbered file": (TABLE, tmp_path / "n.csv"),
        "table": (TABLE, CONFOUNDS),
        "shuffled": (TABLE, CONFOUNDS.sample(frac=1, random_state=0)),
        "names": (TABLE.join(CONFOUNDS), ["age", "site"]),
        "array": (da.from_array(TABLE.to_numpy(), (25, 12)), DESIGN),
        "file": (TABLE, tmp_path / "c.csv"),
    }[form]
    assert_same_fit(
        dcq.fit(data, confounds=confounds, **PRECISE_OPTIONS),
        dcq.fit(compute_residuals(TABLE, DESIGN), **PRECISE_OPTIONS),
    )


def test_seasons_trend_and_confounds_are_regressed_jointly_with_missing_values(rng):
    design = np.c_[DESIGN, pd.get_dummies(DATES.month), (DATES - DATES[0]).days].astype(float)
    incomplete = TABLE.mask(rng.random(TABLE.shape) < 0.05)
    result = dcq.fit(
        incomplete, confounds=CONFOUNDS, anomalies="monthly", detrend=True, missing="mean", **PRECISE_OPTIONS
    )
    residuals = compute_residuals(incomplete, design)
    assert_same_fit(result, dcq.fit(residuals, missing="mean", **PRECISE_OPTIONS))
    np.testing.assert_allclose(
        result.transform(incomplete[50:], confounds=CONFOUNDS), residuals[50:] / result.scales, atol=1e-9
    )


@pytest.mark.parametrize("size", [12, 3000])
def test_weighted_fit_matches_weighted_covariance(rng, size):
    values = dcq.datasets.chain(120, size) + DESIGN @ rng.normal(size=(4, size))
    alpha = 0.2 if size == 12 else 0.7
    result = dcq.fit(values, alpha, sample_weight=WEIGHTS, confounds=DESIGN)
    covariance = np.cov(compute_residuals(values, DESIGN, WEIGHTS).T, aweights=WEIGHTS, bias=True)
    np.testing.assert_allclose(result.variances, covariance.diagonal())
    assert result.objective == pytest.approx(
        dcq.fit(covariance=covariance, alpha=alpha, standardize=True).objective, rel=1e-6
    )
    assert result.n_effective == pytest.approx(WEIGHTS.sum() ** 2 / (WEIGHTS**2).sum())
    np.testing.assert_allclose(result.means, np.average(values, 0, WEIGHTS))


def test_integer_weights_equal_repeated_samples(rng):
    repeats = np.r_[np.zeros(30, int), rng.integers(0, 4, 90)]
    expected = dcq.fit(TABLE.to_numpy().repeat(repeats, axis=0), **PRECISE_OPTIONS)
    assert_same_fit(
        dcq.fit(da.from_array(TABLE.to_numpy(), (25, 12)), sample_weight=repeats, **PRECISE_OPTIONS), expected
    )
    assert_same_fit(dcq.fit(TABLE.assign(w=repeats), sample_weight="w", **PRECISE_OPTIONS), expected)


def test_halflife_matches_pandas_in_either_date_order():
    covariance = TABLE.ewm(halflife=30).cov(bias=True).loc[DATES[-1]]
    for table in (TABLE, TABLE[::-1]):
        assert_same_fit(
            dcq.fit(table, halflife=30, **PRECISE_OPTIONS),
            dcq.fit(covariance=covariance, standardize=True, **PRECISE_OPTIONS),
        )


def test_a_planted_batch_effect_leaves_no_false_edges(rng):
    """The samples are sorted by batch, as they usually are."""
    batch = np.arange(5).repeat(40)
    effects = 2 * rng.normal(size=(5, 150))[batch]
    noise = rng.normal(size=(200, 150))
    chain = dcq.datasets.chain(200, 150)
    assert dcq.fit(noise + effects, 0.3).n_edges > 1000
    assert dcq.fit(noise + effects, confounds=batch.astype(str)).n_edges == 0
    cleaned = dcq.fit(chain + effects, confounds=pd.DataFrame({"batch": batch}))
    expected = dcq.fit(chain)
    assert (cleaned.precision.diagonal(1) != 0).all()
    assert cleaned.n_edges < 1.1 * expected.n_edges
    assert cleaned.alpha == pytest.approx(np.sqrt(np.log(150) / 196))


@pytest.mark.parametrize("options", [{"halflife": 40}, {"most_variable": 60}])
def test_default_alpha_finds_chain_edges_but_none_in_noise(rng, options):
    assert dcq.fit(rng.normal(size=(1000, 120)), **options).n_edges == 0
    assert dcq.fit(dcq.datasets.chain(1000, 120), **options).n_edges >= 25


def test_stored_fit_removes_confounds_from_new_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.join(CONFOUNDS).assign(w=WEIGHTS).to_csv("t.csv")
    options = "--confounds", "age,site", "--sample-weight", "w", "--columns", "v3,v1,v2", "--alpha", 0.2
    assert "age, site (3 categories)" in run_command("fit", "t.csv", *options, "--out", "s").output
    result = dcq.open_result("s")
    residuals = compute_residuals(TABLE[["v3", "v1", "v2"]], DESIGN, WEIGHTS)
    np.testing.assert_allclose(result.transform(TABLE.join(CONFOUNDS)), residuals / result.scales, atol=1e-9)
    assert run_command("check", "s", "t.csv").exit_code == 0
    assert run_command("validate", "s", "t.csv").exit_code == 0
    with pytest.raises(dcq.InputError, match="named 'age', 'site'"):
        result.transform(TABLE)
    with pytest.raises(dcq.InputError, match=r"'site' has categories that the fit did not see.*: q"):
        result.transform(TABLE, confounds=CONFOUNDS.assign(site="q"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confounds": DESIGN[1:]}, "119 rows"),
        ({"confounds": CONFOUNDS.shift(1, "D")}, "do not cover"),
        ({"confounds": CONFOUNDS.mask(CONFOUNDS == "x")}, "no value"),
        ({"confounds": CONFOUNDS.assign(site=["X", *CONFOUNDS.site[1:]])}, "both 'x' and 'X'"),
        ({"confounds": np.eye(120)}, "Select a subset of its columns"),
        ({"sample_weight": -WEIGHTS}, "0 or more"),
        ({"halflife": 0.1}, "effective sample size below 2"),
        ({"halflife": 9, "correlation": "kendall"}, "With weights"),
        ({"log1p": True}, "is for counts"),
        ({"columns": ["v1", "w"]}, "no column 'w'"),
    ],
    ids=range(10),
)
def test_invalid_options_raise_specific_errors(options, message):
    with pytest.raises(dcq.InputError, match=message):
        dcq.fit(TABLE, 0.2, **options)
