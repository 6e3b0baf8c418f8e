"""Compare trace-norm clustering with baselines, by adjusted Rand index and time, and with exhaustive search.

DATA is the directory of the real data sets.
"""

import warnings
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
import xarray as xr
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import dcq_dask as dcq
from dcq_dask.trace_norm_clustering.partition_function import compute_log_partition
from workflows.digits import load_digits
from workflows.timing import time_call

MIXTURE_RANK = 8
MAX_MIXTURE_ITERATIONS = 15


def make_subspace_clusters(
    n_samples: int, n_features: int, n_clusters: int, rank: int, noise: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return zero-mean samples near random subspaces of dimension `rank`, and their cluster labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n_samples) % n_clusters
    bases = rng.normal(size=(n_clusters, rank, n_features)) / np.sqrt(rank)
    signal = np.einsum("nr,nrd->nd", rng.normal(size=(n_samples, rank)), bases[labels])
    return signal + noise * rng.normal(size=signal.shape), labels


def compute_min_cost(samples: np.ndarray, strength: float) -> float:
    """Return the minimum clustering cost over all partitions, by dynamic programming over bit masks."""

    @cache
    def compute_cluster_cost(mask: int) -> float:
        rows = samples[[index for index in range(len(samples)) if mask >> index & 1]]
        return strength * np.linalg.svd(rows, compute_uv=False).sum() + compute_log_partition(*rows.shape)

    @cache
    def minimize_cost(mask: int) -> float:
        lowest_bit = mask & -mask
        # Enumerate the subsets of `mask` that can be the cluster of its first sample.
        clusters = (
            subset for subset in range(1, mask + 1) if subset & mask == subset and subset & lowest_bit
        )
        costs = (compute_cluster_cost(cluster) + minimize_cost(mask - cluster) for cluster in clusters)
        return min(costs, default=0.0)

    return minimize_cost(2 ** len(samples) - 1)


def fit_factor_mixture(samples: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return the labels of a mixture of factor analyzers, fitted by hard EM from a k-means start."""
    labels = KMeans(n_clusters, n_init=10, random_state=0).fit_predict(samples)
    for _ in range(MAX_MIXTURE_ITERATIONS):
        log_joints = []
        for label in np.unique(labels):
            cluster = samples[labels == label]
            if len(cluster) > MIXTURE_RANK:
                model = dcq.FactorAnalysis(MIXTURE_RANK, noise_prior=0.01, tol=1e-3, client=False).fit(
                    cluster
                )
                log_joints.append(model.score_samples(samples) + np.log(len(cluster)))
        previous_labels = labels
        labels = np.argmax(log_joints, axis=0)
        if np.array_equal(previous_labels, labels):
            break
    return labels


def make_clusterers(n_clusters: int) -> dict:
    """Return a function from samples to labels for each method, by name."""
    spectral = SpectralClustering(n_clusters, affinity="nearest_neighbors", random_state=0)
    return {
        "Trace norm": dcq.TraceNormClustering(n_clusters).fit_predict,
        "Trace norm, choosing the count": dcq.TraceNormClustering().fit_predict,
        "k-means": KMeans(n_clusters, n_init=10, random_state=0).fit_predict,
        "Gaussian mixture": GaussianMixture(n_clusters, reg_covar=0.01, random_state=0).fit_predict,
        "Spectral": spectral.fit_predict,
        "Factor analysers": partial(fit_factor_mixture, n_clusters=n_clusters),
    }


def load_problems(data_directory: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the samples and the true labels of each problem, by name."""
    images, digit_labels = (array[:2000] for array in load_digits(data_directory, "train"))
    images = (images - images.min()) / np.ptp(images)  # The background becomes 0.
    field = xr.load_dataarray(data_directory / "climate_ncep_slp_daily.nc")[:1826]
    pressure = field.values.reshape(len(field), -1).astype(float)
    pressure = (pressure - pressure.mean(axis=0)) / pressure.std(axis=0)
    return {
        "Planted subspaces": make_subspace_clusters(1000, 100, 5, 5, 0.5, seed=0),
        "USPS digits": (images, digit_labels),
        "Pressure, five years": (pressure, field.time.dt.season.values),
    }


def report_suboptimality() -> None:
    """Print how often, and by how much, the heuristic misses the exact minimum on small problems."""
    excess_costs = []
    for seed in range(200):
        samples, _ = make_subspace_clusters(
            6 + seed % 4, 3 + seed % 5, 2 + seed % 2, 1 + seed // 100, 0.3, seed
        )
        heights = dcq.TraceNormClustering().fit(samples).linkage_[:, 2]
        strength = np.random.default_rng(seed).uniform(heights[0], heights[-1])
        cost = dcq.TraceNormClustering(strength=strength).fit(samples).cost_
        excess_costs.append(cost - compute_min_cost(samples, strength))
    miss_count = (np.array(excess_costs) > 1e-6).sum()
    print(f"Of 6 to 9 points: missed in {miss_count} of 200, by at most {max(excess_costs):.2f}")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(data: Path) -> None:
    warnings.simplefilter("ignore")
    report_suboptimality()
    for name, (samples, true_labels) in load_problems(data).items():
        for method, fit_predict in make_clusterers(len(np.unique(true_labels))).items():
            labels, seconds = time_call(partial(fit_predict, samples.astype(float)))
            score = adjusted_rand_score(true_labels, labels)
            print(
                f"{name}, {method}: {score:.2f} in {seconds:.1f} s, {len(set(labels))} clusters", flush=True
            )


if __name__ == "__main__":
    main()
