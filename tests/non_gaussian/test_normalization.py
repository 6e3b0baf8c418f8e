"""`normalization`: its detection, the graphs that it gives, and its use with other options and in queries."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import dcq_dask as dcq
from tests.conftest import parse_summary, run_command
from workflows import non_gaussian, truths

CHAIN = truths.make_ar1_precision(20, 0.6)
LATENT = non_gaussian.draw_latent(np.random.default_rng(0), CHAIN, 400)
COUNTS = non_gaussian.draw_counts(np.random.default_rng(0), 0.8 * LATENT, mean=1, spread=1)
PROPORTIONS = non_gaussian.draw_proportions(np.random.default_rng(0), LATENT)
GENES = [f"g{index}" for index in range(20)]


def assert_same_graph(result, expected, atol=1e-6):
    np.testing.assert_allclose(
        result.partial_correlation().toarray(), expected.partial_correlation().toarray(), atol=atol
    )


def compute_z_scores(samples, **options):
    """Return √n times each correlation that the fit used, from an almost unpenalized model."""
    covariance = np.asarray(dcq.fit(samples, 1e-5, **options).covariance())
    stds = np.sqrt(covariance.diagonal())
    return np.sqrt(samples.shape[0]) * (covariance / np.outer(stds, stds))[np.triu_indices(len(stds), 1)]


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (COUNTS, {"log1p": True}, "depth"),
        (sparse.csr_array(COUNTS), {"log1p": True}, "depth"),
        (anndata.AnnData(COUNTS.astype(np.float32)), {}, "depth"),
        (anndata.AnnData(np.log1p(COUNTS)), {}, "none"),
        (COUNTS, {}, "none"),
        (COUNTS + 0.5, {"log1p": True}, "none"),
        (COUNTS, {"log1p": True, "normalization": "none"}, "none"),
        (PROPORTIONS, {}, "clr"),
        ((100 * PROPORTIONS).round(1), {}, "clr"),
        (PROPORTIONS, {"columns": [0, 1, 2, 3]}, "clr"),
        (PROPORTIONS, {"correlation": "polychoric"}, "none"),
        (101_325 + LATENT, {}, "none"),
        (np.eye(5)[np.arange(100) % 5], {}, "none"),
    ],
)
def test_auto_detects_counts_and_compositions(data, options, expected):
    result = dcq.fit(data, 0.3, **options)
    assert result.settings.normalization == expected
    assert (f"normalization={expected!r}" in result.summary().get("Prepared", "")) == (expected != "none")


def test_auto_leaves_a_geographic_field_unchanged():
    coordinates = {"lat": np.arange(4.0), "lon": np.arange(5.0)}
    field = xr.DataArray(COUNTS.reshape(-1, 4, 5), coordinates, ("time", "lat", "lon"))
    assert dcq.fit(field, 0.3, log1p=True).settings.normalization == "none"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": LATENT}, "negative"),
        ({"data": COUNTS[:, :2]}, "fewer than 3"),
        ({"data": COUNTS + 1, "log_returns": True}, "log_returns"),
        ({"covariance": np.eye(3)}, "need samples"),
    ],
)
def test_invalid_normalization_is_refused(options, message):
    with pytest.raises(dcq.InputError, match=message):
        dcq.fit(alpha=0.3, normalization="depth", **options)


@pytest.mark.parametrize("case", ["dominant gene", "subset", "unequal variances", "zeros", "ranks"])
def test_independent_variables_have_standard_normal_z_scores(case, rng):
    options = {}
    if case in ("dominant gene", "subset"):
        log_rates = np.zeros((4000, 25 if case == "dominant gene" else 200))
        log_rates[:, -1] = 6
        samples = non_gaussian.draw_counts(rng, log_rates, 0.5, mean=1)
        options = {"log1p": True, "columns": list(range(25))}
    else:
        log_abundances = rng.normal(size=(4000, 25)) * rng.uniform(0.3, 1.5, 25)
        samples = non_gaussian.draw_proportions(rng, log_abundances, 500 if case == "zeros" else None)
        options = {"correlation": "spearman"} if case == "ranks" else {}
    z_scores = compute_z_scores(samples, **options)
    assert abs(z_scores.mean()) < 0.2
    assert 0.8 < z_scores.std() < 1.15
    assert np.abs(z_scores).max() < 4.5


def test_selected_module_keeps_its_correlation(rng):
    log_rates = 0.5 * rng.normal(size=(1000, 200))
    log_rates[:, :6] += 0.5 * rng.normal(size=(1000, 1))
    counts = non_gaussian.draw_counts(rng, log_rates, mean=4, spread=0.3)
    correlations = compute_z_scores(counts, log1p=True, columns=list(range(6))) / np.sqrt(1000)
    np.testing.assert_allclose(correlations, 0.5, atol=0.1)


def test_planted_graph_is_recovered_better_than_by_the_baselines():
    scores = np.reshape(non_gaussian.score_planted_graph(truths.make_ar1_precision(40, 0.5), 500, 0), (-1, 2))
    assert (scores[:, 0] > scores[:, 1] + 0.05).all()


def test_clr_gives_log_ratios_and_ignores_each_sample_scale(rng):
    result = dcq.fit(PROPORTIONS, 0.2)
    log_ratios = result.transform(PROPORTIONS) * result.scales
    differences = np.diff(log_ratios - np.log(PROPORTIONS), axis=1)
    np.testing.assert_allclose(differences.std(axis=0), 0, atol=1e-9)
    for values in (PROPORTIONS, COUNTS):
        rescaled = values * rng.lognormal(0, 2, (len(values), 1))
        assert_same_graph(
            *(dcq.fit(data, 0.2, normalization="clr") for data in (values, rescaled)), atol=2e-3
        )


def test_gene_without_counts_is_excluded():
    counts = np.column_stack([COUNTS, np.zeros(len(COUNTS))])
    with pytest.warns(dcq.DataWarning, match="constant"):
        result = dcq.fit(counts, 0.2, log1p=True)
    assert result.excluded.tolist() == [20]
    assert np.isfinite(result.log_likelihood(counts + 1)).all()


def test_chunks_of_sparse_counts_match_the_dense_fit(monkeypatch, client):
    monkeypatch.setattr("dcq_dask.io.annotated_matrix.CHUNK_ENTRIES", 700)
    options = {"log1p": True, "most_variable": 8}
    assert_same_graph(
        dcq.fit(sparse.csr_array(COUNTS), 0.2, client=client, **options), dcq.fit(COUNTS, 0.2, **options)
    )
    monkeypatch.setattr("dcq_dask.preprocessing.normalization.MAX_FITTED_ROWS", 50)
    monkeypatch.setattr("dcq_dask.pipeline.covariance_tasks.CHUNK_ENTRIES", 1000)
    assert_same_graph(dcq.fit(sparse.csr_array(COUNTS), 0.2, **options), dcq.fit(COUNTS, 0.2, **options))


def test_file_with_selected_columns_and_dates_matches_its_table(tmp_path):
    table = pd.DataFrame(COUNTS, pd.date_range("2001-01-01", periods=400, name="date"), GENES)
    table.to_csv(tmp_path / "counts.csv")
    options = {"log1p": True, "columns": GENES[:6]}
    result = dcq.fit(tmp_path / "counts.csv", 0.2, period="2001:2001", **options)
    assert_same_graph(result, dcq.fit(table.loc["2001"], 0.2, **options))
    np.testing.assert_allclose(result.transform(table.loc["2001"]).std(ddof=0), 1)


@pytest.mark.parametrize("data", [COUNTS, PROPORTIONS], ids=["counts", "proportions"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adaptive": True},
        {"most_variable": 12},
        {"latent": 2.0},
        {"halflife": 300},
        {"correlation": "normal-scores"},
        {"missing": "pairwise"},
        {"missing": "em"},
        {"missing": "drop"},
    ],
    ids=str,
)
def test_options_combine_through_a_store_and_queries(data, options, tmp_path, rng):
    samples = data.astype(float)
    if "missing" in options:
        samples[rng.random(samples.shape) < 0.02] = np.nan
    fitted = dcq.fit(samples, 0.15, log1p=data is COUNTS, store=tmp_path / "s.zarr", **options)
    result = dcq.open_result(tmp_path / "s.zarr")
    assert result.converged
    assert result.settings.is_normalized
    np.testing.assert_allclose(result.log_likelihood(samples), fitted.log_likelihood(samples))
    assert result.validate(samples).gain > 0.02
    assert dcq.check(result, samples).proven


def test_imputation_uses_the_sample_depth():
    result = dcq.fit(COUNTS, 0.1, log1p=True)
    gene = int(COUNTS.sum(axis=0).argmax())
    hidden = np.where(np.arange(20) == gene, np.nan, COUNTS)
    filled = result.impute(hidden).mean[:, gene]
    assert np.corrcoef(np.log1p(filled), np.log1p(COUNTS[:, gene]))[0, 1] > 0.7
    assert filled.mean() == pytest.approx(COUNTS[:, gene].mean(), rel=0.25)
    assert (result.sample(3, 0, given=hidden) >= 0).all()


def test_groups_with_different_depths_get_no_false_edges(rng):
    counts = non_gaussian.draw_counts(rng, np.zeros((600, 30)) + (np.arange(600) % 2)[:, None], 0.3)
    joint = dcq.fit_joint(counts, np.arange(600) % 2, log1p=True)
    assert [result.n_edges for result in joint.values()] == [0, 0]
    with pytest.raises(dcq.InputError, match="differs between the groups"):
        dcq.fit_joint([PROPORTIONS, LATENT], alpha=0.3, beta=0.1)


def test_scikit_learn_estimator_does_not_normalize():
    assert dcq.GraphicalLasso(1e-3).fit(PROPORTIONS).result_.settings.normalization == "none"


def test_command_line_takes_normalization(tmp_path):
    np.save(tmp_path / "counts.npy", COUNTS)
    arguments = "fit", tmp_path / "counts.npy", "--alpha", 0.2, "--out", tmp_path / "s.zarr"
    assert (
        "depth removed"
        in parse_summary(run_command(*arguments, "--normalization", "depth").stdout)["Prepared"]
    )


@pytest.mark.parametrize("has_graph", [False, True])
def test_large_sparse_matrix_is_held_out_without_being_dense(has_graph, monkeypatch, rng):
    monkeypatch.setattr("dcq_dask.io.annotated_matrix.CHUNK_ENTRIES", 5000)
    monkeypatch.setattr("dcq_dask.pipeline.covariance_tasks.MAX_DENSIFIED_VALUES", 5000)
    monkeypatch.delattr("dcq_dask.pipeline.covariance_tasks.get_input_handle")
    latent = non_gaussian.draw_latent(rng, CHAIN if has_graph else np.eye(20), 2000)
    result = dcq.fit(sparse.csr_array(non_gaussian.draw_counts(rng, latent)), log1p=True, halflife=5000)
    assert "held-out" in result.selection.reason
    assert result.n_edges > 15 if has_graph else result.n_edges == 0


def test_overwrite_removes_the_arrays_of_the_earlier_preprocessing(tmp_path):
    store = tmp_path / "s.zarr"
    dcq.fit(COUNTS, 0.3, log1p=True, correlation="normal-scores", store=store)
    dcq.fit(LATENT > 0, 0.3, correlation="polychoric", store=store, overwrite=True)
    dcq.fit(covariance=np.eye(3), alpha=0.3, store=store, overwrite=True)
    names = {path.name for path in store.iterdir()}
    assert not names & {"normalization", "marginal_stds", "ordinal", "inflation_terms", "job"}
