"""The default fit and `infer` on heavy tails, counts, duplicate rows and missing values."""

import numpy as np
import pytest

import dcq_dask as dcq
from dcq_dask.pipeline.selection_settings import make_contiguous_folds
from dcq_dask.preprocessing.duplicate_rows import find_original_rows
from workflows import non_gaussian, truths

NULL_CASES = non_gaussian.NULL_CASES | {
    "log-normal": (lambda rng: rng.lognormal(0, 2, (200, 150)), {}),
    "missing values": (
        lambda rng: np.where(rng.random((300, 40)) < 0.3, np.nan, rng.normal(size=(300, 40))),
        {"missing": "pairwise"},
    ),
    "rare items": (
        lambda rng: rng.random((500, 20)) < np.linspace(0.02, 0.5, 20),
        {"correlation": "polychoric"},
    ),
}


def hide_first_or_last_rows(rng, samples):
    counts = rng.integers(-len(samples) // 2, len(samples) // 2, samples.shape[1])
    rows = np.arange(len(samples))[:, None]
    return np.where((rows < counts) | (rows >= len(samples) + counts), np.nan, samples)


@pytest.mark.parametrize("case", NULL_CASES)
def test_independent_variables_get_no_edges(case, rng):
    generate, options = NULL_CASES[case]
    samples = generate(rng)
    result = dcq.fit(samples, **options)
    assert result.mean_degree < 0.2
    assert not dcq.infer(result, samples).discovery.any()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["independent t3", "multivariate t4", "resampled noise", "proportions"])
def test_infer_holds_its_level(case):
    generate, options = NULL_CASES[case]
    datasets = (generate(np.random.default_rng(seed)) for seed in range(50))
    assert sum(dcq.infer(dcq.fit(x, 1.0, **options), x).discovery.any() for x in datasets) <= 5


@pytest.mark.parametrize(
    ("distort", "options"),
    [
        (lambda rng, samples: samples, {}),
        (non_gaussian.draw_multivariate_t, {}),
        (lambda rng, samples: rng.choice(samples, len(samples)), {}),
        (lambda rng, samples: np.exp(samples), {"correlation": "kendall"}),
        (
            lambda rng, samples: np.where(rng.random(samples.shape) < 0.2, np.nan, samples),
            {"missing": "mean"},
        ),
        (hide_first_or_last_rows, {"missing": "pairwise"}),
    ],
    ids=["Gaussian", "t4", "resampled", "ranks", "scattered missing values", "blocks of missing values"],
)
def test_intervals_cover_the_partial_correlations(distort, options):
    precision = truths.make_ar1_precision(20, 0.8)
    expected = -precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
    rates = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        samples = distort(rng, truths.draw_samples(precision, 800, rng))
        table = dcq.infer(dcq.fit(samples, 1.0, **options), samples, pairs="all")
        values = expected[table.source, table.target]
        is_edge = values != 0
        is_covered = (table.partial_lower <= values) & (values <= table.partial_upper)
        discoveries = table.discovery
        rates.append(
            [
                is_covered[is_edge].mean(),
                is_covered.mean(),
                discoveries[is_edge].mean(),
                is_edge[discoveries].mean(),
            ]
        )
    edge_coverage, coverage, power, true_fraction = np.mean(rates, axis=0)
    assert edge_coverage > 0.88
    assert 0.93 < coverage < 0.995
    assert power > 0.9
    assert true_fraction > 0.9


def test_pairs_that_are_never_observed_together_cause_no_discoveries(rng):
    samples = truths.draw_samples(truths.make_ar1_precision(12, 0.8), 1000, rng)
    samples[:500, ::3] = samples[500:, 1::3] = np.nan
    table = dcq.infer(dcq.fit(samples, 1.0, missing="pairwise"), samples, pairs="all")
    assert not table.discovery[table.target - table.source > 1].any()
    (untested,) = table.query("source == 0 and target == 1").itertuples()
    assert (untested.p_value, untested.partial_lower, untested.partial_upper) == (1, -1, 1)


def test_duplicate_rows_share_a_fold(rng):
    source_rows = rng.integers(200, size=200)
    original_rows = find_original_rows(rng.normal(size=(200, 5))[source_rows])
    folds = make_contiguous_folds(200, 5, None, original_rows)
    assert sorted(np.concatenate([test_rows for _, test_rows in folds])) == list(range(200))
    for training_rows, test_rows in folds:
        assert not set(source_rows[training_rows]) & set(source_rows[test_rows])


def test_cross_validation_of_a_table_joined_twice_finds_no_graph(rng):
    assert dcq.fit(np.tile(rng.normal(size=(60, 30)), (2, 1)), "cv").mean_degree < 1


@pytest.mark.parametrize("variable_count", [3, 10, 25])
def test_discrete_rows_that_match_by_chance_are_not_copies(variable_count, rng):
    latent = non_gaussian.draw_latent(rng, truths.make_ar1_precision(variable_count, 0.8), 2000)
    assert find_original_rows(latent > 0.8) is None


@pytest.mark.parametrize("correlation", ["normal-scores", "spearman", "kendall"])
def test_rank_model_answers_portfolio_questions_in_the_data_units(correlation, tmp_path, rng):
    scales = np.geomspace(0.005, 0.05, 8)
    returns = scales * non_gaussian.draw_latent(rng, truths.make_ar1_precision(8, 0.5), 1000)
    dcq.fit(returns, 0.01, correlation=correlation, store=tmp_path / "s.zarr")
    result = dcq.open_result(tmp_path / "s.zarr")
    weights = result.apply_precision(np.ones(8))
    np.testing.assert_allclose(result.solve(weights), 1)
    np.testing.assert_allclose(result.variance(), returns.var(axis=0), rtol=1e-3)
    assert result.variance_of(weights) == pytest.approx(weights @ result.covariance() @ weights)
    assert result.variance_of(weights) == pytest.approx((returns @ weights).var(), rel=0.05)
    min_variance = 1 / np.linalg.inv(np.cov(returns.T, bias=True)).sum()
    assert (returns @ weights / weights.sum()).var() < 1.02 * min_variance
