"""Compare joint fits with peer solvers and with separate fits, and measure the level and power of `compare`.

DATA is the directory of the real data sets.
"""

import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import click
import numpy as np
import xarray as xr
from scipy.signal import lfilter

import dcq_dask as dcq
from workflows import truths
from workflows.benchmark.peers import RUNNER_DIRECTORY, get_peer_python, install_solver
from workflows.cases import LARGE_DATASETS, REAL_DATASETS, load_dataset
from workflows.timing import measure_median_seconds, time_call

# Each is (peer, data set, alpha, beta, penalty, initial max_iter). The peer's max_iter doubles until its
# objective error is at most 1e-6 per variable.
PEER_CASES = [
    ("gglasso", "leukemia", 0.4, 0.1, "group", 50),
    ("gglasso", "leukemia", 0.4, 0.1, "fused", 50),
    ("gglasso", "pressure", 0.1, 0.05, "group", 200),
    ("gglasso", "pressure", 0.1, 0.05, "fused", 200),
    ("nilearn", "pressure", 0.0, 0.05, "group", 4),
]
MAX_TIME_RATIOS = {"gglasso": 75, "nilearn": 30}  # The doubling stops at this multiple of dcq-dask's time.


def load_groups(name: str, data_directory: Path) -> list[np.ndarray]:
    """Return the samples of the data set `name`, split by class, hour or season."""
    samples = load_dataset(name, data_directory)
    if name == "wind":
        labels = dcq.datasets.wind_anomalies().time.dt.season.values
    elif name == "pressure":
        labels = xr.load_dataarray(data_directory / REAL_DATASETS[name].file_name).time.dt.season.values
    else:
        labels = np.load(data_directory / (REAL_DATASETS | LARGE_DATASETS)[name].file_name)["labels"]
    if name == "hsmm":  # Only the 5,000 genes of highest variance are used.
        samples = samples[:, np.sort(np.argsort(-samples.var(axis=0))[:5000])]
    return [samples[labels == label] for label in np.unique(labels)]


def compute_objective(precisions: np.ndarray, groups: list[np.ndarray], terms) -> float:
    """Return the joint objective of dense `precisions`, or infinity if one is not positive definite."""
    loss = 0.0
    for precision, samples, weight in zip(precisions, groups, terms.weights, strict=True):
        eigenvalues = np.linalg.eigvalsh(precision)
        if eigenvalues[0] <= 0:
            return np.inf
        loss += weight * (np.vdot(samples @ precision, samples) / len(samples) - np.log(eigenvalues).sum())
    if terms.penalty == "group":
        coupling = np.linalg.norm(precisions, axis=0)
    else:
        coupling = np.abs(np.diff(precisions, axis=0))
    off_diagonal = 1 - np.eye(precisions.shape[1])
    l1_penalty = terms.alpha * (np.abs(precisions) * off_diagonal).sum()
    return loss + l1_penalty + terms.beta * (coupling * off_diagonal).sum()


def run_peer(peer: str, groups: list[np.ndarray], terms, max_iter: int) -> tuple[float, float]:
    """Run `peer` in a subprocess, and return its elapsed seconds and its objective."""
    python = get_peer_python("GGLasso") if peer == "gglasso" and install_solver("GGLasso") else sys.executable
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "groups.npz")
        np.savez(file, *groups)
        command = list(map(str, [python, RUNNER_DIRECTORY / "joint.py", peer, file, *terms[:3], max_iter]))
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return float(output.splitlines()[-1]), compute_objective(np.load(f"{file}.npy"), groups, terms)


def _standardize_groups(groups: list[np.ndarray]) -> list[np.ndarray]:
    """Standardize each group, without the variables that are constant in any, which the peers reject."""
    is_varying = np.all([samples.std(axis=0) > 1e-9 for samples in groups], axis=0)
    centered = [samples[:, is_varying] - samples[:, is_varying].mean(axis=0) for samples in groups]
    return [samples / samples.std(axis=0) for samples in centered]


def _fit_peer_problem(
    peer: str, groups: list[np.ndarray], alpha: float, beta: float, penalty: str, **options
):
    """Run `fit_joint` with the group weights that `peer` uses."""
    sample_counts = np.array([len(samples) for samples in groups])
    weights = sample_counts / sample_counts.sum() if peer == "nilearn" else None
    return dcq.fit_joint(groups, alpha=alpha, beta=beta, penalty=penalty, weights=weights, **options)


def report_peer_agreement(data_directory: Path) -> None:
    """Print the difference between each peer's objective and that of a tightly converged joint fit."""
    groups = _standardize_groups([samples[:, ::12] for samples in load_groups("leukemia", data_directory)])
    for peer, alpha, penalty, max_iter in (
        ("gglasso", 0.2, "group", 600),
        ("gglasso", 0.2, "fused", 600),
        ("nilearn", 0, "group", 25),
    ):
        result = _fit_peer_problem(peer, groups, alpha, 0.2, penalty, tol=1e-12)
        _, peer_objective = run_peer(peer, groups, result.terms, max_iter)
        print(f"{peer}, {penalty}: its objective less ours is {peer_objective - result.objective:.1e}")


def report_peer_times(data_directory: Path) -> None:
    """Time dcq-dask and the peers on `PEER_CASES`."""
    for peer, name, alpha, beta, penalty, max_iter in PEER_CASES:
        groups = _standardize_groups(load_groups(name, data_directory))
        fit = partial(_fit_peer_problem, peer, groups, alpha, beta, penalty)
        reference = fit(tol=1e-9)
        seconds = measure_median_seconds(fit)
        print(f"{name}, {penalty}, alpha {alpha}, beta {beta}: ours {seconds:.2f} s", flush=True)
        peer_seconds = 0.0
        error = np.inf
        while error > 1e-6 and peer_seconds < MAX_TIME_RATIOS[peer] * seconds:
            peer_seconds, peer_objective = run_peer(peer, groups, reference.terms, max_iter)
            error = (peer_objective - reference.objective) / groups[0].shape[1] / sum(reference.terms.weights)
            print(
                f"  {peer}, {max_iter} iterations: {peer_seconds:.1f} s ({peer_seconds / seconds:.0f}x), "
                f"error {error:.0e}",
                flush=True,
            )
            max_iter *= 2


def _fit_separately(groups: list[np.ndarray], alpha: float) -> list[dcq.Result]:
    return [dcq.fit(samples, alpha) for samples in groups]


def _compute_mean_degree(results) -> float:
    return np.mean([result.mean_degree for result in results])


def report_large_fits(data_directory: Path) -> None:
    """Time large joint fits against separate fits, at an alpha that gives about as many edges."""
    for name, alpha, beta, penalty, separate_alpha in (
        ("wind", 0.45, 0.1, "group", 0.5),
        ("hsmm", 0.35, 0.05, "fused", 0.4),
    ):
        groups = load_groups(name, data_directory)
        separate, separate_seconds = time_call(partial(_fit_separately, groups, separate_alpha))
        joint, seconds = time_call(partial(dcq.fit_joint, groups, None, alpha, beta, penalty=penalty))
        print(
            f"{name}: {joint.status} in {seconds:.1f} s, {seconds / separate_seconds:.1f} times "
            f"{separate_seconds:.1f} s; degrees {_compute_mean_degree(joint.values()):.1f} "
            f"{_compute_mean_degree(separate):.1f}"
        )


def report_edge_recovery(_: Path) -> None:
    """Print the mean F1 score of the edges for joint, separate and pooled fits with default penalties."""
    for size, sample_count in ((200, 60), (200, 150), (1000, 100)):
        f1_scores = defaultdict(list)
        for seed in range(3):
            true_precisions = truths.make_related_precisions(size, 4, 0.8, seed)
            rng = np.random.default_rng(seed)
            groups = [truths.draw_samples(truth, sample_count, rng) for truth in true_precisions]
            fits = {
                penalty: dcq.fit_joint(groups, penalty=penalty).values() for penalty in ("group", "fused")
            }
            fits["separate"] = dcq.fit_many(groups)
            fits["pooled"] = [dcq.fit(np.concatenate(groups))] * 4
            for method, results in fits.items():
                for result, truth in zip(results, true_precisions, strict=True):
                    recall, precision = truths.compute_recall_precision(result.precision, truth)
                    f1_scores[method].append(2 * recall * precision / max(recall + precision, 1e-9))
        means = (f"{method} {np.mean(scores):.2f}" for method, scores in f1_scores.items())
        print(f"p = {size}, n = {sample_count}:", *means, flush=True)


def report_held_out_gains(data_directory: Path) -> None:
    """Print the gain of separate and joint default fits on the last quarter of each group."""
    for name in ("leukemia", "pressure"):
        splits = [np.split(samples, [3 * len(samples) // 4]) for samples in load_groups(name, data_directory)]
        training, tests = map(list, zip(*splits, strict=True))
        fits = {"separate": time_call(partial(dcq.fit_many, training))}
        for penalty in ("group", "fused"):
            joint, seconds = time_call(partial(dcq.fit_joint, training, penalty=penalty))
            fits[penalty] = joint.values(), seconds
        for method, (results, seconds) in fits.items():
            gain = np.mean([result.validate(test).gain for result, test in zip(results, tests, strict=True)])
            print(
                f"{name}, {method}: gain {gain:.3f}, degree {_compute_mean_degree(results):.0f}, "
                f"{seconds:.1f} s"
            )


def report_compare_level(data_directory: Path) -> None:
    """Print how often `compare` rejects at the 5% level when the groups do not differ."""
    rng = np.random.default_rng(0)
    genes = np.concatenate(load_groups("leukemia", data_directory))[:, ::8]
    precision = np.linalg.inv(0.9 ** np.abs(np.arange(60)[:, None] - np.arange(60)))
    null_generators = {
        "a strongly correlated chain": lambda: [truths.draw_samples(precision, n, rng) for n in (40, 70)],
        "autocorrelated series": lambda: [
            lfilter([1], [1, -0.7], truths.draw_samples(precision, n, rng), axis=0) for n in (200, 300)
        ],
        "leukemia with shuffled labels": lambda: np.split(rng.permutation(genes), [25]),
    }
    for name, generate in null_generators.items():
        p_values = [
            dcq.compare(generate(), permutations=39, alpha=0.3, n_threads=1).p_value for _ in range(200)
        ]
        print(f"{name}: {np.mean(np.array(p_values) <= 0.05):.1%} of 200", flush=True)


def report_compare_power(data_directory: Path) -> None:
    """Print what `compare` detects in simulated groups that differ, and in real groups."""
    rejection_count = discovery_count = true_discovery_count = 0
    for seed in range(10):
        true_precisions = truths.make_related_precisions(100, 2, 0.8, seed)
        rng = np.random.default_rng(seed)
        comparison = dcq.compare([truths.draw_samples(truth, 500, rng) for truth in true_precisions])
        discoveries = comparison.edges[comparison.edges.discovery]
        is_different = true_precisions[0] != true_precisions[1]
        rejection_count += comparison.p_value <= 0.05
        discovery_count += len(discoveries)
        true_discovery_count += is_different[discoveries.source, discoveries.target].sum()
    print(
        f"Planted: {rejection_count} of 10 rejected; {true_discovery_count} of {discovery_count} edges found "
        "are among the 600"
    )
    for name in ("leukemia", "wind"):
        comparison, seconds = time_call(lambda name=name: dcq.compare(load_groups(name, data_directory)[:2]))
        print(f"{name}, {seconds:.0f} s:\n{comparison}")


STUDIES = {
    "agreement": report_peer_agreement,
    "peers": report_peer_times,
    "large": report_large_fits,
    "recovery": report_edge_recovery,
    "held_out": report_held_out_gains,
    "level": report_compare_level,
    "power": report_compare_power,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)))
def main(data: Path, only: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    groups = [dcq.datasets.smooth_field(50, 2200, seed=seed) for seed in range(2)]
    dcq.fit_joint(groups, alpha=0.5, beta=0.1)  # These two fits load the kernels.
    dcq.fit(groups[0], 0.5)
    for name in only or STUDIES:
        STUDIES[name](data)


if __name__ == "__main__":
    main()
