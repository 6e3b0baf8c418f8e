"""The factor model's log-density, and the objective with its gradient. Each costs O(n p rank)."""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats

MAX_QR_VARIABLES = 512  # Up to this p, long samples are replaced by the p x p factor R of their QR.


class FactorModel(NamedTuple):
    """A zero-mean Gaussian with the covariance C = LLᵀ + diag(ψ)."""

    loadings: Floats  # L, of shape (p, rank).
    noise: Floats  # ψ, the noise variances, of shape (p,).

    def compute_woodbury_terms(self) -> tuple[Floats, Floats, float]:
        """Return A = diag(ψ)⁻¹ L, M = (I + LᵀA)⁻¹ and log det C, such that C⁻¹ = diag(ψ)⁻¹ - A M Aᵀ.

        M is also the posterior covariance of the factors, given a sample.
        """
        scaled_loadings = self.loadings / self.noise[:, None]
        posterior_precision = np.eye(scaled_loadings.shape[1]) + self.loadings.T @ scaled_loadings
        log_det = float(np.log(self.noise).sum() + np.linalg.slogdet(posterior_precision)[1])
        return scaled_loadings, np.linalg.inv(posterior_precision), log_det

    def compute_scores(self, centered: Floats) -> Floats:
        """Return the posterior mean of the factors for each row of `centered`, of shape (n, rank)."""
        scaled_loadings, posterior_covariance, _ = self.compute_woodbury_terms()
        return centered @ scaled_loadings @ posterior_covariance

    def compute_log_density(self, centered: Floats) -> Floats:
        """Return the log-density of each row of `centered`."""
        scores = self.compute_scores(centered)
        # xᵀC⁻¹x is computed as two sums of squares, which avoids cancellation.
        residual_terms = (centered - scores @ self.loadings.T) ** 2 @ (1 / self.noise)
        squared_distances = residual_terms + (scores**2).sum(axis=1)
        log_det = self.compute_woodbury_terms()[2]
        return -(squared_distances + log_det + len(self.noise) * np.log(2 * np.pi)) / 2


class SampleStatistics(NamedTuple):
    """A square root of the sample covariance S, and the parameters of the prior on ψ.

    Each 1/ψ has a gamma prior of shape 1 + n pooling / 2 and rate n (1 + pooling) noise_floor / 2. The
    optimal ψ is then noise_floor + (the variance that L leaves unexplained) / (1 + pooling).
    """

    covariance_root: Floats  # R, with S = RᵀR: for example, the centered samples divided by sqrt(n).
    variances: Floats
    noise_floor: float
    pooling: float

    @property
    def regularized_variances(self) -> Floats:
        """The diagonal of S plus the prior's term, (1 + pooling) noise_floor."""
        return self.variances + (1 + self.pooling) * self.noise_floor

    @staticmethod
    def from_centered(centered: Floats, noise_floor: float, pooling: float = 0.0) -> "SampleStatistics":
        """Return the statistics of the `centered` samples, which have the shape (n, p)."""
        root = centered / np.sqrt(len(centered))
        if root.shape[1] <= min(MAX_QR_VARIABLES, len(root) // 2):
            root = np.linalg.qr(root, "r")  # It gives the same S with fewer rows.
        return SampleStatistics(root, np.einsum("ij,ij->j", root, root), noise_floor, pooling)


def evaluate_objective(statistics: SampleStatistics, model: FactorModel) -> tuple[float, Floats, Floats]:
    """Return the negative log-posterior per sample, up to a constant, and its gradients in L and in log ψ.

    The objective is (log det C + tr(S C⁻¹) + Σ [pooling log ψ_i + (1 + pooling) noise_floor / ψ_i]) / 2. The
    comments use A and M from `FactorModel.compute_woodbury_terms`.
    """
    root = statistics.covariance_root
    noise = model.noise
    scaled_loadings, posterior_covariance, log_det = model.compute_woodbury_terms()
    projected = root @ scaled_loadings
    gram = projected.T @ projected  # AᵀSA
    solved_loadings = scaled_loadings @ posterior_covariance  # C⁻¹L = AM
    covariance_product = root.T @ (projected @ posterior_covariance)  # S C⁻¹ L
    gram_product = solved_loadings @ gram  # AM AᵀSA
    variance_ratios = statistics.regularized_variances / noise

    loadings_gradient = (
        solved_loadings - covariance_product / noise[:, None] + gram_product @ posterior_covariance
    )
    quadratic_terms = np.einsum("ij,ij->i", solved_loadings, scaled_loadings + gram_product) * noise
    cross_terms = np.einsum("ij,ij->i", covariance_product, scaled_loadings)
    low_rank_terms = quadratic_terms - 2 * cross_terms
    log_noise_gradient = (1 + statistics.pooling - variance_ratios - low_rank_terms) / 2

    prior_term = statistics.pooling * np.log(noise).sum()
    value = log_det + prior_term + variance_ratios.sum() - np.vdot(posterior_covariance, gram)
    return value / 2, loadings_gradient, log_noise_gradient
