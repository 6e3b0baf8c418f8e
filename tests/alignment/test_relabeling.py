"""Permuting, flipping, renaming or re-wrapping labels gives the same answer, or an `InputError`.

Each case relabels one argument of one public function. Relabelings that keep the labels' meaning must be
aligned; the others may also be rejected.
"""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq

SEEDS = range(3)
DATES = pd.date_range("2001-01-01", periods=72, freq="MS", name="time")
LATITUDES = np.array([-10.0, 0.0, 10.0]) + 1 / 3
LONGITUDES = np.array([0.0, 90.0, 200.0, 270.0]) + 1 / 7
NAMES = [f"v{index}" for index in range(12)]
VALUES = dcq.datasets.smooth_field(72, 12) * np.linspace(1, 3, 12)
FIELD = xr.DataArray(VALUES.reshape(72, 3, 4), {"time": DATES, "lat": LATITUDES, "lon": LONGITUDES})
STATIONS = xr.DataArray(
    VALUES,
    {"time": DATES, "lat": ("station", LATITUDES.repeat(4)), "lon": ("station", np.tile(LONGITUDES, 3))},
    ("time", "station"),
)
TABLE = pd.DataFrame(VALUES, DATES, NAMES)
TRAINING_DATA = {"field": FIELD, "stations": STATIONS, "table": TABLE}


def relabel_field(field, rng):
    """Shuffle every spatial dimension, and vary the names, longitude range, dtype and axis order."""
    field = field.isel({name: rng.permutation(size) for name, size in field.sizes.items() if name != "time"})
    if rng.random() < 0.7:
        field = field.assign_coords(lon=(field.lon + 180) % 360 - 180)
    if rng.random() < 0.5:
        field = field.assign_coords(lat=field.lat.astype("f4"), lon=field.lon.astype("f4"))
    if rng.random() < 0.5:
        field = field.rename(lat="latitude", lon="longitude")
    else:
        field = field.rename(lat="phi", lon="lam")
        field.phi.attrs["standard_name"] = "latitude"
        field.lam.attrs["standard_name"] = "longitude"
    return field.transpose(*rng.permutation(field.dims))


def relabel_table(table, rng):
    """Shuffle the variables, and sometimes wrap them in a DataArray."""
    shuffled = table[list(rng.permutation(NAMES))]
    return (
        shuffled if rng.random() < 0.5 else xr.DataArray(shuffled.rename_axis("asset", axis=table.ndim - 1))
    )


def relabel_data(data, seed):
    rng = np.random.default_rng(seed)
    return relabel_field(data, rng) if isinstance(data, xr.DataArray) else relabel_table(data, rng)


def to_model_order(answer):
    """Return a labeled answer as samples by variables, sorted by its own labels."""
    if isinstance(answer, xr.DataArray) and "asset" in answer.dims:
        return answer.sel(asset=NAMES).transpose(..., "asset").values.reshape(-1, 12)
    if not isinstance(answer, xr.DataArray):
        return answer[NAMES].to_numpy().reshape(-1, 12)
    latitude, longitude = next(
        (answer[north], answer[east])
        for north, east in [("lat", "lon"), ("latitude", "longitude"), ("phi", "lam")]
        if north in answer.coords
    )
    keys = 1000 * latitude + longitude % 360
    return answer.transpose(..., *keys.dims).values.reshape(-1, 12)[:, np.argsort(keys.values.ravel())]


def get_first_sample(data):
    return data.iloc[0] if isinstance(data, pd.DataFrame) else data.isel(time=0, drop=True)


def mask_values(data):
    return data.where(np.random.default_rng(0).random(data.shape) > 0.3)


# Each takes a result, its training data, and a function that relabels the argument under test.
QUERIES = {
    "validate": lambda result, data, change: result.validate(change(data))[:3],
    "log_likelihood": lambda result, data, change: result.log_likelihood(change(data)),
    "prepared": lambda result, data, change: result.log_likelihood(change(data), prepared=True),
    "transform": lambda result, data, change: to_model_order(result.transform(change(data))),
    "inverse_transform": lambda result, data, change: to_model_order(result.inverse_transform(change(data))),
    "impute": lambda result, data, change: list(
        map(to_model_order, result.impute(change(mask_values(data))))
    ),
    "noise": lambda result, data, change: to_model_order(
        result.impute(data, noise=change(abs(get_first_sample(data)))).mean
    ),
    "sample": lambda result, data, change: np.sort(
        to_model_order(result.sample(2, 0, given=change(mask_values(data)))), axis=0
    ),
    "variance_of": lambda result, data, change: result.variance_of(change(get_first_sample(data))),
    "solve": lambda result, data, change: to_model_order(result.solve(change(get_first_sample(data)))),
    "apply_precision": lambda result, data, change: to_model_order(
        result.apply_precision(change(get_first_sample(data)))
    ),
    "check": lambda result, data, change: dcq.check(result, change(data)).objective,
    "refit": lambda result, data, change: dcq.refit(result, change(data)).precision.toarray(),
    "adaptive": lambda result, data, change: dcq.adaptive(
        result, change(data), alpha=0.1
    ).precision.toarray(),
    "infer": lambda result, data, change: dcq.infer(result, change(data), pairs="all").estimate,
    "fit_joint": lambda result, data, change: dcq.fit_joint(
        {"a": data[:36], "b": change(data[36:])}, alpha=0.3, beta=0.1
    )["b"].precision.toarray(),
    "compare": lambda result, data, change: (
        dcq.compare({"a": data[:36], "b": change(data[36:])}, permutations=19, alpha=0.3).variables.z_score
    ),
    # A start at the optimum needs no iteration.
    "init": lambda result, data, change: (
        dcq.fit(
            data, 0.3, init=dcq.fit(change(data), 0.3, anomalies="monthly", tol=1e-12), anomalies="monthly"
        )
        .history[-2]
        .iteration
    ),
}


@pytest.fixture(scope="module", params=TRAINING_DATA)
def fitted(request):
    data = TRAINING_DATA[request.param]
    return dcq.fit(data, 0.3, anomalies="monthly"), data


@pytest.mark.parametrize("name", QUERIES)
def test_relabeled_variables_give_same_answer(fitted, name):
    expected = QUERIES[name](*fitted, lambda data: data)
    for seed in SEEDS:
        actual = QUERIES[name](*fitted, lambda data, seed=seed: relabel_data(data, seed))
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


def obscure_labels(data, seed):
    """Shuffle the variables under labels whose meaning cannot be known."""
    rng = np.random.default_rng(seed)
    if not isinstance(data, xr.DataArray):
        return data[list(rng.permutation(NAMES))].rename(str.upper, axis=data.ndim - 1)
    shuffled = data.isel({name: rng.permutation(size) for name, size in data.sizes.items() if name != "time"})
    return shuffled.rename(lat="a", lon="b")


@pytest.mark.parametrize("name", [name for name in QUERIES if name != "init"])
def test_unrecognizable_labels_are_rejected(fitted, name):
    with pytest.raises(dcq.InputError, match=r"'v\d+'|lat"):
        QUERIES[name](*fitted, lambda data: obscure_labels(data, 0))


GROUPS = pd.Series(np.repeat(["a", "b"], 36), DATES)
SUBJECTS = pd.Series(np.arange(72) // 3, DATES)
WEIGHTS = pd.Series(np.linspace(1, 5, 72), DATES)
CONFOUND = pd.Series(VALUES.sum(axis=1), DATES, name="total")
PER_SAMPLE_ARGUMENTS = {
    "sample_weight": (WEIGHTS, lambda data, value: dcq.fit(data, 0.3, sample_weight=value).objective),
    "confounds": (CONFOUND, lambda data, value: dcq.fit(data, 0.3, confounds=value).objective),
    "query confounds": (
        CONFOUND,
        lambda data, value: dcq.fit(data, 0.3, confounds=CONFOUND.to_frame().values).log_likelihood(
            data, confounds=value.rename("0")
        ),
    ),
    "fit_joint": (GROUPS, lambda data, value: dcq.fit_joint(data, value, 0.3, 0.1).objective),
    "compare": (GROUPS, lambda data, value: dcq.compare(data, value, 19, alpha=0.3).variables.z_score),
    "blocks": (
        SUBJECTS,
        lambda data, value: dcq.compare(data, GROUPS.values, 19, value, alpha=0.3).variables.z_score,
    ),
}


@pytest.mark.parametrize("name", PER_SAMPLE_ARGUMENTS)
@pytest.mark.parametrize("form", ["table", "field", "file", "default index"])
def test_reordered_sample_labels_give_same_answer(name, form, tmp_path, rng):
    argument, compute = PER_SAMPLE_ARGUMENTS[name]
    TABLE.to_csv(tmp_path / "table.csv")
    data = {"table": TABLE, "field": FIELD, "file": tmp_path / "table.csv"}.get(form)
    if form == "default index":
        data = TABLE.reset_index(drop=True)
        argument = argument.reset_index(drop=True).rename_axis("row")
    expected = compute(data, argument)
    shuffled = argument.iloc[rng.permutation(72)]
    for value in (shuffled, argument[::-1], xr.DataArray(shuffled)):
        np.testing.assert_allclose(compute(data, value), expected, rtol=1e-9)
    unknown_label = 999 if form == "default index" else pd.Timestamp("1999-01-01")
    with pytest.raises(dcq.InputError, match="do not cover those of the samples: it has no row for"):
        compute(data, shuffled.rename({shuffled.index[0]: unknown_label}))


@pytest.mark.parametrize("seed", SEEDS)
def test_relabeled_matrices_give_same_answer(seed):
    rng = np.random.default_rng(seed)
    covariance = TABLE.cov()
    alpha = 0.1 + 0.3 * TABLE.corr().abs()
    np.fill_diagonal(alpha.values, 0)
    result = dcq.fit(covariance=covariance, alpha=alpha, tol=1e-10)

    def shuffle_matrix(matrix):
        shuffled = matrix.loc[rng.permutation(NAMES), rng.permutation(NAMES)]
        return xr.DataArray(shuffled) if seed else shuffled

    other = dcq.fit(covariance=shuffle_matrix(covariance), alpha=shuffle_matrix(alpha), tol=1e-10)
    np.testing.assert_allclose(other.covariance().loc[NAMES, NAMES], result.covariance(), rtol=1e-4)
    assert dcq.check(result, covariance=shuffle_matrix(covariance)).objective == pytest.approx(
        result.objective
    )
    with pytest.raises(dcq.InputError, match="'v3'"):
        dcq.fit(covariance=covariance, alpha=alpha.rename(index={"v3": "w"}, columns={"v3": "w"}))


@pytest.mark.parametrize("seed", SEEDS)
def test_edge_list_from_relabeled_field_names_same_edges(seed):
    edges = dcq.fit(FIELD, 0.3, tol=1e-12).edges()
    relabeled = FIELD.assign_coords(lon=(FIELD.lon + 180) % 360 - 180).rename(lat="latitude", lon="longitude")
    relabeled = relabeled.isel(latitude=np.random.default_rng(seed).permutation(3))
    other_edges = dcq.fit(relabeled, 0.3, tol=1e-12).edges()
    expected, actual = (dcq.fit(FIELD, 0.3, forbidden=table[:8]) for table in (edges, other_edges))
    assert np.array_equal(actual.edge_weights.pairs, expected.edge_weights.pairs)
    with pytest.raises(dcq.InputError, match="labels its edges by a, b"):
        dcq.fit(FIELD, 0.3, forbidden=dcq.fit(obscure_labels(FIELD, seed), 0.3).edges())


def test_blocks_of_separate_data_sets_are_matched_by_label():
    groups = {"a": TABLE[:36], "b": TABLE[36:]}
    expected = dcq.compare(groups, None, 19, SUBJECTS.values, alpha=0.3).variables
    actual = dcq.compare(groups, None, 19, SUBJECTS.sample(frac=1, random_state=0), alpha=0.3).variables
    pd.testing.assert_frame_equal(actual, expected)


def test_group_weights_are_matched_by_label():
    expected = dcq.fit_joint(TABLE, GROUPS, 0.3, 0.1, weights=[1, 3]).objective
    reordered = pd.Series({"b": 3, "a": 1})
    for weights in (reordered, reordered.to_dict(), xr.DataArray(reordered)):
        assert dcq.fit_joint(TABLE, GROUPS, 0.3, 0.1, weights=weights).objective == expected
    with pytest.raises(dcq.InputError, match="its labels are b, c"):
        dcq.fit_joint(TABLE, GROUPS, 0.3, 0.1, weights=pd.Series({"b": 3, "c": 1}))
