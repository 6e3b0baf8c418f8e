"""Select mu, the penalty on latent factors, at a fixed alpha."""

import itertools

import numpy as np

from dcq_dask.model_selection.criteria import CrossValidationCriterion, EbicCriterion
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.problems.latent import LatentProblem

MU_GRID_SIZE = 12  # Each value of the grid is half the previous one.


def with_latent_penalty(pipeline: FitPipeline, mu: float | None) -> FitPipeline:
    """Return `pipeline` with the setting `latent=mu`. None gives a model without factors."""
    return pipeline.with_job_changes(settings=pipeline.job.settings.with_options(latent=mu))


def select_latent_penalty(pipeline: FitPipeline, alpha: float) -> tuple[float, list[list[float]]]:
    """Return the best mu at `alpha`, and a [mu, score] row for each scored mu, in descending order of mu.

    The score is the held-out likelihood for the rule "cv", and otherwise EBIC. The search halves mu from the
    largest eigenvalue of S, where there is no factor, and then tries sqrt(2) times above and below the best.
    """
    search = pipeline.job.search
    assert search
    mu_max = pipeline.executor.run_task(
        "largest-mu",
        LatentProblem.compute_max_mu,
        with_latent_penalty(pipeline.with_job_changes(alpha=alpha), 1.0).problem,
    )
    criterion_type = CrossValidationCriterion if search.rule == "cv" else EbicCriterion
    unconstrained_pipeline = pipeline.with_job_changes(search=search.with_options(max_degree=np.inf))
    scores: dict[float, float] = {}  # By mu, with the sign that makes higher better.
    counter = itertools.count(1)

    def evaluate_mu(mu: float) -> float:
        """Add the score of `mu` to `scores`, and return the best mu so far.

        An unconverged fit gets no score. Nor does a fit without factors below `mu_max`, which only repeats
        the fit at `mu_max`: edges can substitute for the factors down to a far smaller mu.
        """
        pipeline.executor.report_step(
            "Candidate", next(counter), MU_GRID_SIZE + 2, f"mu {mu:.3g}", is_bound=True
        )
        latent = None if mu == mu_max else mu
        points, _ = criterion_type(with_latent_penalty(unconstrained_pipeline, latent)).evaluate([alpha])
        if points and points[0].converged and (points[0].rank or mu == mu_max):
            scores[mu] = criterion_type.sign * points[0].score
        return max(scores, key=scores.__getitem__, default=mu_max)

    for mu in (mu_max / 2.0 ** np.arange(MU_GRID_SIZE)).tolist():
        best_mu = evaluate_mu(mu)
        later_scores = [score for scored_mu, score in scores.items() if scored_mu < best_mu]
        is_worsening = len(later_scores) > 1 and later_scores[-1] < later_scores[-2]
        if pipeline.clock.is_expired() or is_worsening:
            break
    if best_mu < mu_max:
        for mu in (best_mu * 2**0.5, best_mu / 2**0.5):
            best_mu = evaluate_mu(mu)
    return best_mu, [[mu, criterion_type.sign * scores[mu]] for mu in sorted(scores, reverse=True)]
