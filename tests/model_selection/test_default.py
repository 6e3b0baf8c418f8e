"""The default alpha: on noise, on known truths, on real data, and at its limits."""

import numpy as np
import pandas as pd
import pytest
from dask.utils import key_split
from distributed import get_task_stream
from sklearn.covariance import LedoitWolf

import dcq_dask as dcq
from dcq_dask import datasets
from tests.conftest import SHARED_DIRECTORY, run_command
from workflows import defaults, truths


def make_noise(sample_count, variable_count, seed=0):
    return np.random.default_rng(seed).standard_normal((sample_count, variable_count))


NOISE_GENERATORS = {
    "wide": lambda seed: make_noise(102, 2000, seed),
    "tall": lambda seed: make_noise(1000, 200, seed),
    "autocorrelated": lambda seed: truths.add_autocorrelation(make_noise(200, 300, seed), 0.68),
    "heavy-tailed": lambda seed: np.random.default_rng(seed).standard_t(3, (100, 300)),
}


@pytest.mark.slow
@pytest.mark.parametrize("noise_type", NOISE_GENERATORS)
def test_noise_gives_no_edges_and_one_warning(noise_type):
    for seed in range(2):
        with pytest.warns(dcq.ModelWarning, match="no graph predicted held-out samples") as caught:
            assert dcq.fit(NOISE_GENERATORS[noise_type](seed)).mean_degree < 0.1
        assert len(caught) == 1


def test_preprocessed_noise_gives_no_edges():
    """Monthly means that were fitted to all samples would leak the held-out samples into training."""
    table = pd.DataFrame(make_noise(48, 700), pd.date_range("2000", periods=48, freq="MS"))
    assert dcq.fit(table, anomalies="monthly", detrend=True).mean_degree < 0.1


def test_default_alpha_for_covariance_depends_on_n_samples():
    assert dcq.fit(covariance=np.corrcoef(make_noise(102, 800).T), n_samples=102).mean_degree < 0.1
    samples = datasets.factor_model(200, 400)
    result = dcq.fit(covariance=100 * np.corrcoef(samples.T), n_samples=200)
    assert result.alpha == pytest.approx(100 * defaults.compute_alpha_floor(samples))
    with pytest.warns(dcq.ModelWarning, match="Give n_samples"):
        assert 10 <= dcq.fit(covariance=np.corrcoef(samples.T)).mean_degree <= 10.5


def test_small_module_is_detected_among_noise_variables():
    samples = make_noise(100, 4000)
    samples[:, 1000:1012] += 1.5 * make_noise(100, 1, seed=1)
    edges = dcq.fit(samples).edges()
    is_in_module = edges.source.between(1000, 1011) & edges.target.between(1000, 1011)
    assert is_in_module.sum() >= 40
    assert is_in_module.mean() > 0.1


@pytest.mark.parametrize(
    "truth", [truths.make_ar1_precision(200), truths.make_lattice_precision(14)], ids=["chain", "lattice"]
)
def test_default_fit_recovers_strongly_correlated_truth(truth):
    samples = truths.draw_samples(truth, 1000)
    held_out = truths.draw_samples(truth, 1000, seed=1)
    covariance = np.linalg.inv(truth)
    true_gain = (np.linalg.slogdet(truth)[1] + np.log(covariance.diagonal()).sum()) / 2 / len(truth)
    standard, adaptive = (dcq.fit(samples, adaptive=flag) for flag in (False, True))
    assert standard.validate(held_out).gain > 0.75 * true_gain
    assert 0.7 < standard.validate(held_out).leading_variance < 1.3
    assert adaptive.validate(held_out).gain > max(0.9 * true_gain, standard.validate(held_out).gain)
    assert truths.compute_recall_precision(standard.precision, truth)[0] == 1
    assert min(truths.compute_recall_precision(adaptive.precision, truth)) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sp500", "pressure", "pacific", "wind", "sst", "leukemia", "golub"])
def test_default_fit_predicts_held_out_real_data(reference, name):
    training, held_out = defaults.split_train_test(reference("cases").samples(name))
    standard, adaptive = (dcq.fit(training, adaptive=flag) for flag in (False, True))
    gain = defaults.compute_log_density_gain(standard, held_out)
    uniform = dcq.fit(training, defaults.compute_alpha_floor(training))
    uniform_gain = defaults.compute_log_density_gain(uniform, held_out)
    assert gain >= (1.25 if name in defaults.FIELDS else 0.97) * uniform_gain > 0.1
    assert defaults.compute_log_density_gain(adaptive, held_out) >= 0.9 * uniform_gain
    assert adaptive.n_edges <= (0.5 if name in defaults.FIELDS else 0.8) * uniform.n_edges
    assert not standard.quality.understates_leading_mode
    assert not standard.quality.has_mostly_false_edges


def test_shuffled_genes_have_no_edges(reference):
    shuffled = np.random.default_rng(0).permuted(reference("cases").samples("leukemia"), axis=0)
    assert dcq.fit(shuffled).mean_degree < 0.1


@pytest.mark.slow
def test_portfolio_volatility_is_below_ledoit_wolf(reference):
    returns = reference("cases").samples("sp500")
    volatility = defaults.compute_realized_volatility(returns, lambda window: dcq.fit(window).precision)
    assert volatility < defaults.compute_realized_volatility(
        returns, lambda window: LedoitWolf().fit(window).precision_
    )


@pytest.mark.slow
def test_ebic_search_continues_past_initial_increase(reference):
    options = {"anomalies": "monthly", "region": (-20, 20, 160, 270), "refinements": 0, "tol": 1e-4}
    with pytest.warns(dcq.DataWarning, match="Excluded|smallest alpha of its grid"):
        result = dcq.fit(SHARED_DIRECTORY / "data" / "climate_ersst.nc", "ebic", **options)
    assert result.selection.curve.score.min() < -89_544


def test_block_scoring_tasks_run_on_every_worker(client):
    samples = datasets.smooth_field(100, 2400)
    with get_task_stream(client) as stream:
        result = dcq.fit(samples, client=client)
    workers = [task["worker"] for task in stream.data if key_split(task["key"]) == "score-block"]
    # Two folds of four blocks, once for the alphas and once for each weighting.
    assert (len(workers), len(set(workers))) == (8 * (1 + len(result.selection.weighting_curve)), 2)
    assert result.alpha == defaults.compute_alpha_floor(samples)


def test_default_is_smallest_alpha_within_max_degree(tmp_path):
    samples = datasets.factor_model(200, 300)
    with pytest.warns(dcq.DataWarning, match="smallest value that satisfies max_degree=12"):
        result = dcq.fit(samples, max_degree=12, store=tmp_path)
    assert result.mean_degree <= 12 < dcq.fit(samples, result.alpha / 1.03).mean_degree
    assert dcq.open_result(tmp_path).selection.at_limit
    assert dcq.check(tmp_path, samples).proven


def test_default_is_smallest_alpha_that_fits_in_memory(monkeypatch):
    samples = datasets.many_components(40, 4000)
    monkeypatch.setattr("dcq_dask.core.resources.get_memory_limit", lambda: 0.69e9)
    with pytest.warns(dcq.DataWarning, match="smallest value that fits in memory"):
        result = dcq.fit(samples, refine="single")
    assert result.converged
    with pytest.raises(dcq.TooLargeError):
        dcq.fit(samples, result.alpha / 1.03, refine="single")


def test_default_path_continues_while_held_out_gain_improves():
    samples, held_out = np.split(datasets.smooth_field(400, 150) + make_noise(400, 150, seed=1) / 4, [300])
    path = dcq.path(samples, tol=1e-4)
    gains = [result.validate(held_out).gain for result in path]
    assert path.alphas[np.argmax(gains)] < defaults.compute_alpha_floor(samples) / 2
    assert dcq.fit(samples, path.alphas[-1] / 2, tol=1e-4).validate(held_out).gain < 1.03 * max(gains)


@pytest.mark.parametrize("options", [{"alpha": "ebic"}, {"alpha": "cv"}, {"alpha": 0.3, "latent": "auto"}])
def test_timed_out_search_returns_best_model_so_far(options, monkeypatch):
    """The time limit expires after the third alpha, or after the first with latent='auto'."""
    evaluated_alphas = []
    max_alpha_count = 1 if "latent" in options else 3
    monkeypatch.setattr(
        "dcq_dask.execution.executor.Clock.is_expired", lambda _: len(evaluated_alphas) >= max_alpha_count
    )

    def record_alpha(event):
        if event.alpha:
            evaluated_alphas.append(event.alpha)
        if event.stage == "plan" and options["alpha"] == "cv":
            evaluated_alphas.clear()  # Simulate the time that is reserved for the final fit.

    samples = datasets.smooth_field(300, 60)
    with pytest.warns(dcq.ConvergenceWarning), pytest.warns(dcq.DataWarning, match="time_limit"):
        result = dcq.fit(samples, **options, time_limit=1000, progress=record_alpha)
    assert (result.status, result.converged) == ("time_limit", False)
    assert result.validate(samples).gain > 0.3


def test_timed_out_search_exits_with_code_3(samples, tmp_path):
    np.save(tmp_path / "x.npy", samples)
    assert run_command("fit", tmp_path / "x.npy", "--time-limit", 0, "--out", tmp_path / "s").exit_code == 3


def test_unconverged_candidates_are_reported(samples):
    with pytest.warns(dcq.ConvergenceWarning), pytest.warns(dcq.DataWarning, match="did not converge"):
        curve = dcq.fit(samples, "ebic", max_iter=2).selection.curve
    assert curve.converged.iloc[0]
    assert not curve.converged.all()
