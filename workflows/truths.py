"""Ground truth for studies and tests: known precision matrices, their samples, and recovery metrics."""

import numpy as np


def make_chain_precision(p: int) -> np.ndarray:
    """Return a tridiagonal p x p precision matrix, with 1 on the diagonal and 0.4 next to it."""
    return np.eye(p) + 0.4 * (np.eye(p, k=1) + np.eye(p, k=-1))


def make_random_precision(p: int, seed: int = 0) -> np.ndarray:
    """Return the precision of a random graph of mean degree 3, with equal edge strengths and random signs."""
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.random((p, p)) < 3 / p, 1) * rng.choice([-1, 1], (p, p))
    adjacency = upper + upper.T
    return np.eye(p) + adjacency / (0.8 - np.linalg.eigvalsh(adjacency)[0])


def make_ar1_precision(p: int, correlation: float = 0.95) -> np.ndarray:
    """Return the inverse of the p x p covariance matrix S_ij = correlation^|i - j|, which is tridiagonal."""
    precision = (1 + correlation**2) * np.eye(p) - correlation * (np.eye(p, k=1) + np.eye(p, k=-1))
    precision[0, 0] = precision[-1, -1] = 1
    return precision / (1 - correlation**2)


def make_lattice_precision(side: int, ridge: float = 0.01) -> np.ndarray:
    """Return the Laplacian of a `side` x `side` grid graph, plus `ridge` on the diagonal."""
    path = np.eye(side, k=1) + np.eye(side, k=-1)
    adjacency = np.kron(path, np.eye(side)) + np.kron(np.eye(side), path)
    return np.diag(adjacency.sum(axis=1) + ridge) - adjacency


def make_band_precision(p: int, bandwidth: int = 4) -> np.ndarray:
    """Return a precision that joins each variable to the next `bandwidth` ones."""
    offsets = np.abs(np.subtract.outer(range(p), range(p)))
    return np.eye(p) - 0.45 / bandwidth * ((offsets > 0) & (offsets <= bandwidth))


def make_hub_precision(p: int, group_size: int = 20) -> np.ndarray:
    """Return a precision in which the first variable of each group is joined to the group's others."""
    variables = np.arange(p)
    adjacency = np.zeros((p, p))
    adjacency[variables - variables % group_size, variables] = variables % group_size > 0
    return np.eye(p) + 0.9 / np.sqrt(group_size) * (adjacency + adjacency.T)


def make_standard_precisions(p: int) -> dict[str, np.ndarray]:
    """Return five common graphs by name. The lattice has the largest square size up to p."""
    return {
        "chain": make_chain_precision(p),
        "random": make_random_precision(p),
        "lattice": make_lattice_precision(int(p**0.5)),
        "band": make_band_precision(p),
        "hub": make_hub_precision(p),
    }


def make_related_precisions(p: int, group_count: int, shared_fraction: float, seed: int) -> list[np.ndarray]:
    """Return a p x p precision for each group, with 1.5 p edges of which `shared_fraction` are in all."""
    rng = np.random.default_rng(seed)
    edge_count = 3 * p // 2
    shared_count = round(shared_fraction * edge_count)
    specific_count = edge_count - shared_count
    pairs = rng.permutation(np.transpose(np.triu_indices(p, 1)))
    values = rng.choice([-1, 1], len(pairs)) * rng.uniform(0.6, 1, len(pairs))
    adjacencies = []
    for group in range(group_count):
        start = shared_count + group * specific_count
        edge_indices = np.r_[:shared_count, start : start + specific_count]
        upper = np.zeros((p, p))
        upper[*pairs[edge_indices].T] = values[edge_indices]
        adjacencies.append(upper + upper.T)
    diagonal = 0.3 - min(np.linalg.eigvalsh(adjacency)[0] for adjacency in adjacencies)
    return [adjacency / diagonal + np.eye(p) for adjacency in adjacencies]


def draw_samples(precision: np.ndarray, n: int, seed: int | np.random.Generator = 0) -> np.ndarray:
    """Return `n` independent zero-mean Gaussian samples with this `precision`, with shape (n, p)."""
    noise = np.random.default_rng(seed).standard_normal((len(precision), n))
    return np.linalg.solve(np.linalg.cholesky(precision).T, noise).T


def draw_confounded_samples(precision: np.ndarray, rank: int, n: int, seed: int = 0) -> np.ndarray:
    """Return `n` Gaussian samples plus `rank` latent factors, each with loadings of ±0.7 on all variables."""
    rng = np.random.default_rng(seed + 1)
    loadings = 0.7 * rng.choice([-1, 1], (rank, len(precision)))
    return draw_samples(precision, n, seed) + rng.standard_normal((n, rank)) @ loadings


def add_autocorrelation(samples: np.ndarray, correlation: float | np.ndarray) -> np.ndarray:
    """Filter independent `samples` into an AR(1) series with this lag-1 `correlation` and equal variances."""
    series = samples.copy()
    for row in range(1, len(series)):
        series[row] = correlation * series[row - 1] + np.sqrt(1 - correlation**2) * samples[row]
    return series


def compute_recall_precision(estimate, truth: np.ndarray) -> tuple[float, float]:
    """Return the recall and the precision of the edges of the sparse matrix `estimate`, against `truth`."""
    estimated_edges = np.triu(estimate.toarray() != 0, 1)
    true_edges = np.triu(truth != 0, 1)
    true_positive_count = (estimated_edges & true_edges).sum()
    return true_positive_count / true_edges.sum(), true_positive_count / max(estimated_edges.sum(), 1)


def compute_inference_rates(table, truth: np.ndarray) -> tuple[float, float, float]:
    """Return the false discovery proportion, the interval coverage of the true edges, and the power.

    `table` is the result of `dcq.infer` with `pairs="all"`.
    """
    true_values = truth[table.source, table.target]
    is_edge = true_values != 0
    is_covered = (table.lower <= true_values) & (true_values <= table.upper)
    false_discovery_proportion = (true_values[table.discovery] == 0).mean()
    return false_discovery_proportion, is_covered[is_edge].mean(), table.discovery[is_edge].mean()
