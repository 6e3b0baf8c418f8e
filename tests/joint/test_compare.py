"""`compare`: the power and calibration of the permutation test, its blocks, and its preprocessing."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import dcq_dask as dcq
from tests.conftest import run_command
from workflows import calibration
from workflows.truths import draw_samples, make_related_precisions


def make_planted_table(group_size=400):
    """Return two groups of samples. Only the second has the edge (3, 30), with partial correlation 0.45."""
    (first,) = make_related_precisions(40, 1, 1, seed=0)
    rng = np.random.default_rng(0)
    first += 0.3 * np.eye(40)
    second = first.copy()
    second[3, 30] = second[30, 3] = -0.6
    return pd.DataFrame(
        np.concatenate([draw_samples(first, group_size, rng), 5 + 3 * draw_samples(second, group_size, rng)])
    ).add_prefix("g")


@pytest.mark.slow
def test_planted_edge_is_detected_with_its_sign_and_variables(client):
    comparison = dcq.compare(make_planted_table(), np.repeat(["a", "b"], 400), client=client)
    edges = comparison.edges[comparison.edges.discovery]
    assert comparison.p_value < 0.02
    assert edges[["source_name", "target_name"]].to_numpy().tolist() == [["g3", "g30"]]
    assert 0.25 < edges.difference[0] < 0.6
    assert set(comparison.variables.name[comparison.variables.discovery]) == {"g3", "g30"}
    assert dcq.compare(make_planted_table(), np.repeat(["a", "b"], 400)).p_value == comparison.p_value


@pytest.mark.slow
@pytest.mark.parametrize("autocorrelation", [0, 0.7])
def test_p_values_are_not_small_without_a_difference(autocorrelation):
    """The groups may be autocorrelated, and they differ in their means and sizes."""
    (truth,) = make_related_precisions(20, 1, 1, seed=0)
    rng = np.random.default_rng(0)
    comparisons = []
    for _ in range(30):
        groups = [
            shift + lfilter([1], [1, -autocorrelation], draw_samples(truth, sample_count, rng), axis=0)
            for shift, sample_count in ((0, 200), (9, 320))
        ]
        comparisons.append(dcq.compare(groups, permutations=39, alpha=0.15, progress=False))
    assert np.mean([comparison.p_value for comparison in comparisons]) > 0.35
    assert sum(comparison.p_value <= 0.05 for comparison in comparisons) <= 4
    assert ("autocorrelated" in comparisons[0].blocks) == bool(autocorrelation)


def test_blocks_are_permuted_as_units():
    """Each subject has a different network, which is independent of the subject's group."""
    rng = np.random.default_rng(0)
    subjects = np.arange(8).repeat(400)
    table = pd.DataFrame(
        np.concatenate(
            [draw_samples(precision, 400, rng) for precision in make_related_precisions(30, 8, 0.5, seed=0)]
        )
    )
    table = table.assign(subject=subjects, kind=subjects % 2)
    assert dcq.compare(table.drop(columns="subject"), "kind", blocks=1, alpha=0.1).p_value < 0.05
    assert dcq.compare(table, "kind", blocks="subject", alpha=0.1).p_value > 0.05
    with pytest.warns(dcq.ModelWarning, match="too few blocks"):
        dcq.compare(table[:1600], "kind", blocks="subject", alpha=0.1)
    with pytest.raises(dcq.InputError, match="takes two groups"):
        dcq.compare(table.drop(columns="kind"), "subject")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Excluded .* constant variables")
@pytest.mark.parametrize(
    "case",
    [
        "missing in one group, drop",
        "missing in one group, mean",
        "rare item",
        "sparse counts",
        "sparse counts, lower depth",
        "rescaled log-normal",
        "anomalies and trend",
    ],
)
def test_rejection_rate_is_nominal_without_a_difference(case):
    assert calibration.measure_rejection_rate(calibration.COMPARE_NULL_CASES[case], 40) <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"missing": "mean"}, {"missing": "drop"}, {"correlation": "normal-scores"}]
)
def test_planted_edge_is_found_with_preprocessing(options, client):
    table = make_planted_table(800).iloc[:, [*range(10), 30]].copy()
    if "missing" in options:
        table = table.mask(
            (np.random.default_rng(0).random(table.shape) < 0.05) & (table.index >= 800)[:, None]
        )
    comparison = dcq.compare(table, np.repeat(["a", "b"], 800), detrend=True, client=client, **options)
    assert comparison.edges.loc[0, ["source_name", "target_name", "discovery"]].tolist() == [
        "g3",
        "g30",
        True,
    ]


@pytest.mark.parametrize("has_blocks", [False, True])
def test_drop_equals_comparison_of_complete_rows(has_blocks):
    arguments = calibration.generate_missing_values(np.random.default_rng(0), "drop")
    values = arguments["data"]
    groups = arguments["groups"]
    blocks = np.arange(1000) // 10
    is_complete = ~np.isnan(values).any(axis=1)
    actual = dcq.compare(values, groups, 39, blocks if has_blocks else None, missing="drop")
    expected = dcq.compare(
        values[is_complete], groups[is_complete], 39, blocks[is_complete] if has_blocks else None
    )
    assert actual.pooled.n_samples == is_complete.sum()
    assert actual.p_value == expected.p_value
    pd.testing.assert_frame_equal(actual.edges, expected.edges, atol=1e-5)


def test_drop_rejects_group_with_too_few_complete_rows():
    table = make_planted_table(30)
    table.iloc[32:, 0] = np.nan
    with pytest.raises(dcq.InputError, match="leaves 2 samples in group b"):
        dcq.compare(table, np.repeat(["a", "b"], 30), missing="drop")


@pytest.mark.filterwarnings("ignore:Excluded .* constant variables")
@pytest.mark.parametrize("is_rare", [False, True])
def test_variable_constant_in_one_group_is_named_and_not_tested(is_rare):
    table = pd.DataFrame(calibration.draw_chain(np.random.default_rng(0), 600, 8, 0.8)).add_prefix("item")
    if is_rare:
        table["item4"] = 1.0 * (table["item4"] > 2)
    table.loc[:99, "item4"] = 0
    with pytest.warns(dcq.ModelWarning) as records:
        comparison = dcq.compare(table, np.repeat(["a", "b"], [100, 500]))
    assert any("in group a" in str(record.message) and "item4" in str(record.message) for record in records)
    assert comparison.p_value > 0.05
    edges = comparison.edges
    assert not edges.z_score[(edges.source == 4) | (edges.target == 4)].any()


def test_result_does_not_depend_on_group_means_and_scales():
    arguments = calibration.generate_sparse_counts(np.random.default_rng(0))
    values = arguments["data"].astype(float)
    groups = arguments["groups"]
    values[:, :10] = calibration.draw_chain(np.random.default_rng(1), len(values), 10)
    rescaled = calibration.rescale_first_group(np.random.default_rng(2), values.copy())
    with pytest.warns(dcq.ModelWarning):
        expected, actual = (dcq.compare(data, groups, 39, alpha=0.2) for data in (values, rescaled))
    assert actual.p_value == expected.p_value
    np.testing.assert_allclose(
        actual.variables.z_score.sort_index(), expected.variables.z_score.sort_index(), atol=1e-3
    )


def test_data_sets_may_have_different_confound_categories():
    rng = np.random.default_rng(0)
    tables = []
    for table, sites in zip(
        (make_planted_table()[:400], make_planted_table()[400:]), (["x", "y"], ["y", "z", "w"]), strict=True
    ):
        indices = rng.integers(len(sites), size=400)
        tables.append(
            (table + rng.normal(0, 5, (len(sites), 40))[indices]).assign(site=np.take(sites, indices))
        )
    edges = dcq.compare(tables, confounds=["site"]).edges
    assert edges.loc[edges.discovery, ["source_name", "target_name"]].to_numpy().tolist() == [["g3", "g30"]]


def test_compare_command_writes_edge_and_variable_tables(tmp_path):
    make_planted_table().assign(kind=np.repeat(["a", "b"], 400)).to_csv(tmp_path / "t.csv", index=False)
    invocation = run_command("compare", tmp_path / "t.csv", "--groups", "kind", "--out", tmp_path / "d.csv")
    assert "the networks differ" in invocation.output
    assert pd.read_csv(tmp_path / "d.csv").discovery.sum() == 1
    assert pd.read_csv(tmp_path / "d.nodes.csv").discovery.sum() == 2
