"""Joint fits: optimality, the forms of `groups`, penalty selection, resumption and exports."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.conftest import run_command
from workflows.truths import draw_samples, make_related_precisions

PENALTIES = ("group", "fused")


def make_three_groups(min_sample_count=40, variable_count=14):
    """Return three groups of samples, each with 9 more rows than the previous one."""
    return [
        datasets.smooth_field(min_sample_count + 9 * index, variable_count, seed=index) for index in range(3)
    ]


def assert_optimal(joint, groups, standardize=True, allowed=True):
    """Check the objective against the oracle's, and that the gap bounds the distance to its minimum."""
    covariances = [oracle.compute_covariance(samples, standardize) for samples in groups]
    precisions = [
        result.precision.toarray() * np.outer(result.scales, result.scales) for result in joint.values()
    ]
    objective = oracle.compute_joint_objective(precisions, covariances, *joint.terms)
    assert joint.converged
    assert joint.objective == pytest.approx(objective, rel=1e-9, abs=1e-9)
    minimum = oracle.compute_joint_minimum(covariances, *joint.terms, allowed)
    assert objective - minimum - 1e-8 <= joint.gap <= joint.target


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.integers(2, 5),
    st.integers(1, 9),
    st.sampled_from([0.05, 0.2, 0.5]),
    st.sampled_from([0, 0.02, 0.15, 1]),
    st.sampled_from(PENALTIES),
    st.booleans(),
    st.sampled_from([None, 1]),
    st.integers(0, 999),
)
def test_gap_bounds_objective_error(group_count, size, alpha, beta, penalty, standardize, levels, seed):
    rng = np.random.default_rng(seed)
    mixing = np.eye(size) + rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.25)
    groups = [rng.normal(size=(rng.integers(4, 30), size)) @ mixing for _ in range(group_count)]
    groups = [samples / samples.std(axis=0) * rng.uniform(0.6, 1.6, size) for samples in groups]
    options = {"weights": rng.uniform(0.3, 2, group_count), "standardize": standardize, "levels": levels}
    assert_optimal(
        dcq.fit_joint(groups, alpha=alpha, beta=beta, penalty=penalty, **options), groups, standardize
    )


@pytest.mark.parametrize("penalty", PENALTIES)
def test_unconverged_gap_still_bounds_objective_error(penalty):
    with pytest.warns(dcq.ConvergenceWarning, match="max_iter"):
        unconverged = dcq.fit_joint(make_three_groups(), alpha=0.1, beta=0.1, penalty=penalty, max_iter=3)
    converged = dcq.fit_joint(make_three_groups(), alpha=0.1, beta=0.1, penalty=penalty, tol=1e-11)
    assert_optimal(converged, make_three_groups())
    assert unconverged.target < unconverged.gap < np.inf
    assert 0 < unconverged.objective - converged.objective <= unconverged.gap


@pytest.mark.slow
@pytest.mark.parametrize("penalty", PENALTIES)
def test_zero_beta_matches_separate_fits(penalty):
    """The problem is large enough for threads to share each row. One variable is constant in one group."""
    groups = [datasets.smooth_field(50, 2200, seed=seed) for seed in range(2)]
    groups[1][:, 7] = 3
    with pytest.warns(dcq.DataWarning, match="(?i)excluded"):
        joint = dcq.fit_joint(groups, alpha=0.6, beta=0, penalty=penalty)
    with pytest.warns(dcq.DataWarning, match="(?i)excluded"):
        separate = dcq.fit_many(groups, 0.6)
    for actual, expected in zip(joint.values(), separate, strict=True):
        assert actual.objective == pytest.approx(expected.objective, abs=joint.gap + expected.gap)
        assert actual.excluded.tolist() == expected.excluded.tolist()


@pytest.mark.parametrize("penalty", PENALTIES)
def test_variable_missing_in_one_group_has_no_edges_in_that_group(penalty):
    groups = make_three_groups()
    allowed = np.ones((3, 14, 14), bool)
    allowed[1, 5] = allowed[1, :, 5] = False
    covariances = [
        oracle.compute_covariance(samples) * (is_allowed | np.eye(14, dtype=bool))
        for samples, is_allowed in zip(groups, allowed, strict=True)
    ]
    groups[1][:, 5] = np.nan
    with pytest.warns(dcq.DataWarning, match="In the group 1: Excluded 1 wholly missing"):
        joint = dcq.fit_joint(groups, alpha=0.1, beta=0.2, penalty=penalty, tol=1e-9)
    assert joint.objective + 1 == pytest.approx(
        oracle.compute_joint_minimum(covariances, *joint.terms, allowed), abs=1e-6
    )
    assert len(joint[0].neighbors(5))


def test_large_fused_beta_shares_all_edges_and_fit_is_scale_invariant():
    joint = dcq.fit_joint(make_three_groups(), alpha=0.2, beta=9, penalty="fused")
    assert joint.edges().shared.all()
    unscaled = dcq.fit_joint(make_three_groups(), alpha=0.2, beta=0.1, standardize=False)
    scaled = dcq.fit_joint(
        [1e-12 * samples for samples in make_three_groups()], alpha=0.2e-24, beta=0.1e-24, standardize=False
    )
    np.testing.assert_allclose(
        1e-24 * scaled[2].precision.toarray(), unscaled[2].precision.toarray(), atol=1e-3
    )


def test_all_forms_of_groups_give_the_same_fit(tmp_path):
    groups = make_three_groups()
    table = pd.DataFrame(np.concatenate(groups)).add_prefix("v").round(6)
    labels = np.repeat(["tumour", "normal", "NA cells"], [len(samples) for samples in groups])
    table.assign(kind=labels).to_csv(tmp_path / "all.csv", index=False)
    group_tables = {label: table[labels == label] for label in dict.fromkeys(labels)}
    for index, (label, group_table) in enumerate(group_tables.items()):
        columns = table.columns[::-1] if index % 2 else table.columns
        group_table[columns].to_csv(tmp_path / f"{label}.csv", index=False)
    forms = [
        (table.to_numpy(), labels),
        (table, pd.Series(labels)[::-1]),
        (table.assign(kind=labels), "kind"),
        (tmp_path / "all.csv", "kind"),
        (xr.DataArray(table.to_numpy(), {"kind": ("time", labels)}, ("time", "x")), "kind"),
        ([tmp_path / f"{label}.csv" for label in group_tables], None),
    ]
    expected = dcq.fit_joint(group_tables, alpha=0.2, beta=0.1, penalty="fused")
    for data, groups in forms:
        joint = dcq.fit_joint(data, groups, 0.2, 0.1, penalty="fused")
        assert list(joint) == ["tumour", "normal", "NA cells"]
        assert joint.objective == pytest.approx(expected.objective, abs=1e-9)


def test_dates_define_groups_and_log_returns_precede_the_split():
    days = pd.date_range("2001-01-01", "2004-02-10")
    prices = pd.DataFrame(np.exp(0.01 * datasets.chain(len(days), 6).cumsum(axis=0)), days)
    joint = dcq.fit_joint(prices, "season", 0.2, 0, log_returns=True)
    returns = np.log(prices).diff()[1:]
    summer = dcq.fit(returns[returns.index.month.isin([6, 7, 8])], 0.2)
    assert list(joint) == ["DJF", "MAM", "JJA", "SON"]
    assert joint["JJA"].objective == pytest.approx(summer.objective, abs=1e-4)
    np.testing.assert_allclose(joint["JJA"].transform(prices), summer.transform(returns), atol=1e-9)
    assert list(dcq.fit_joint(returns, "window:18m", 0.2, 0.1)) == ["2001-01:2002-06", "2002-07:2004-02"]
    assert list(dcq.fit_joint(returns, "window:2y", 0.2, 0.1)) == ["2001:2002", "2003:2004"]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"data": make_three_groups()[0]}, "as groups="),
        ({"data": make_three_groups()[0], "groups": [1] * 40}, "two groups or more"),
        ({"data": make_three_groups()[0], "groups": [1, 2]}, "there are 40 samples"),
        ({"data": make_three_groups()[0], "groups": [1] * 38 + [2, 2]}, "3 samples or more"),
        ({"data": make_three_groups()[0], "groups": [1, 2] * 19 + [None, 1]}, "no group: 38"),
        ({"data": make_three_groups()[0], "groups": "season"}, "dates"),
        ({"data": pd.DataFrame(make_three_groups()[0]), "groups": "kind"}, "no column"),
        (
            {"data": [make_three_groups()[0], make_three_groups(variable_count=9)[0]]},
            "14 variables, but has 9",
        ),
        ({"data": make_three_groups(), "weights": [1, 2]}, "one number for each"),
        ({"data": make_three_groups(), "beta": -1}, "beta"),
        ({"data": make_three_groups(), "penalty": "ridge"}, "'group' or 'fused'"),
        ({"data": make_three_groups(min_sample_count=5)}, "Pass numbers for both"),
    ],
)
def test_invalid_arguments_raise_specific_errors(arguments, pattern):
    with pytest.raises(dcq.InputError, match=pattern):
        dcq.fit_joint(**arguments)


def compute_f1_score(result, truth):
    """Return the F1 score of the edges of `result` against those of the precision matrix `truth`."""
    estimated_support = result.precision.toarray() != 0
    true_support = truth != 0
    return (
        2
        * ((estimated_support & true_support).sum() - len(true_support))
        / (estimated_support.sum() + true_support.sum() - 2 * len(true_support))
    )


@pytest.mark.slow
@pytest.mark.parametrize("penalty", PENALTIES)
def test_default_penalties_beat_separate_fits_and_give_no_edges_for_noise(penalty):
    truths = make_related_precisions(80, 3, 0.8, seed=1)
    rng = np.random.default_rng(1)
    groups = [draw_samples(truth, 150, rng) for truth in truths]
    joint = dcq.fit_joint(groups, penalty=penalty)
    assert joint.beta > 0
    assert (
        sum(map(compute_f1_score, joint.values(), truths))
        > sum(map(compute_f1_score, dcq.fit_many(groups), truths)) + 0.1
    )
    assert dcq.fit_joint(list(rng.normal(size=(3, 60, 80))), penalty=penalty).edges().empty
    assert dcq.fit_joint(groups, alpha=0.1, penalty=penalty).alpha == 0.1
    assert dcq.fit_joint(groups, beta=0.1, penalty=penalty).beta == 0.1


def test_interrupted_cluster_fit_resumes_from_stored_blocks(client, tmp_path):
    groups = make_three_groups(variable_count=300)
    options = {"alpha": 0.3, "beta": 0.1, "levels": 1, "store": tmp_path / "s", "client": client}

    def raise_interrupt(event):
        if event.stage == "refine":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.fit_joint(groups, progress=raise_interrupt, **options)
    with pytest.raises(dcq.InputError, match="differs from this one in: beta"):
        dcq.fit_joint(groups, **options | {"beta": 0.2})
    joint = dcq.fit_joint(groups, **options)
    reopened = dcq.open_result(tmp_path / "s")
    stages = [event.stage for event in joint[0].history]
    assert "resume" in stages
    assert not any("." in event.block for event in joint[0].history)
    assert joint[1].labels.max() > 0
    assert joint.objective == pytest.approx(
        dcq.fit_joint(groups, alpha=0.3, beta=0.1).objective, abs=joint.target
    )
    assert (reopened.objective, reopened.gap, reopened.terms) == (joint.objective, joint.gap, joint.terms)
    pd.testing.assert_frame_equal(reopened.edges(), joint.edges())


@pytest.mark.slow
def test_joint_command_stores_an_exportable_result(tmp_path):
    field = datasets.wind_anomalies()[:, 30:36, :8]
    field.to_netcdf(tmp_path / "wind.nc")
    store = tmp_path / "s"
    invocation = run_command(
        "joint", tmp_path / "wind.nc", "--groups", "season", "--penalty", "fused", "--out", store
    )
    joint = dcq.open_result(store)
    assert invocation.exit_code == 0
    assert f"{joint.edges().shared.sum()} are in all groups" in run_command("show", store).output
    for name in ("e.csv", "n.nodes.csv", "g.graphml", "m.nc"):
        assert run_command("export", store, tmp_path / name).exit_code == 0
    edges = pd.read_csv(tmp_path / "e.csv")
    assert (edges.partial_correlation_MAM != 0).sum() == joint["MAM"].n_edges
    assert (
        sum(shared for *_, shared in nx.read_graphml(tmp_path / "g.graphml").edges(data="shared"))
        == edges.shared.sum()
    )
    assert xr.load_dataset(tmp_path / "m.nc").degree.sel(group="JJA").sum() == 2 * joint["JJA"].n_edges
    assert "points/0" in run_command("export", store, tmp_path / "t.npz").output
    assert "one group of a joint" in run_command("check", store / "points" / "0", tmp_path / "wind.nc").output
    assert joint["SON"].validate(field).gain > 0


@pytest.mark.slow
def test_group_sparse_estimators_match_nilearn():
    from nilearn import connectome

    subjects = [samples / samples.std(axis=0) for samples in make_three_groups(variable_count=7)]
    expected = connectome.GroupSparseCovariance(0.1, tol=1e-9, max_iter=500).fit(subjects)
    actual = dcq.GroupSparseCovariance(0.1, tol=1e-10).fit(subjects)
    np.testing.assert_allclose(actual.precisions_, expected.precisions_, atol=1e-4)
    np.testing.assert_allclose(actual.covariances_, expected.covariances_)
    single_precision = dcq.GroupSparseCovariance(0.1).fit(subjects[:1]).precisions_[..., 0]
    np.testing.assert_allclose(single_precision, dcq.fit(subjects[0], 0.1).precision.toarray(), atol=0.02)
    options = {"alphas": [0.3, 0.1, 0.03], "cv": 2, "early_stopping": False, "tol_cv": 1e-5}
    expected, actual = (
        module.GroupSparseCovarianceCV(n_refinements=1, **options).fit(subjects)
        for module in (connectome, dcq)
    )
    assert actual.alpha_ == expected.alpha_
    assert len(dcq.GroupSparseCovarianceCV(n_refinements=2, cv=2).fit(subjects).cv_alphas_) > 4
