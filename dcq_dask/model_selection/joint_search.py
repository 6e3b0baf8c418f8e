"""The choice of alpha and beta for a joint fit, by held-out likelihood. See `held_out.py`.

As for a single fit, no penalty is evaluated that would give more false edges than the noise floor does.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError, OutOfTimeError
from dcq_dask.core.events import AlphaChosen, SearchCurve
from dcq_dask.core.threads import SERIAL
from dcq_dask.covariance.estimate import Summary
from dcq_dask.execution.executor import TaskContext
from dcq_dask.execution.local import InTaskExecutor
from dcq_dask.model_selection.held_out import (
    HELD_OUT_SCORE_NAME,
    MIN_SAMPLES,
    N_FOLDS,
    Evidence,
    PersistedFolds,
    Score,
    Split,
    can_hold_out,
    choose_splits,
    estimate_split,
    sample_blocks,
)
from dcq_dask.model_selection.weighting_search import (
    SEARCH_FOLD_COUNT,
    SEARCH_TOL,
    can_select_weighting,
    select_weighting,
)
from dcq_dask.pipeline.covariance_tasks import get_input_handle
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.joint_stacking import GroupStack
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.pipeline.weighting_settings import WeightingChoice, get_given_choice
from dcq_dask.problems.joint.coupling_kernels import Coupling
from dcq_dask.problems.joint.problem import (
    JointProblem,
    compute_prox,
    get_stacked_indices,
    split_precision,
)
from dcq_dask.problems.weighting_kernels import make_uniform_weighting
from dcq_dask.results.gaussian import Gaussian
from dcq_dask.results.joint import Terms
from dcq_dask.results.queries.validation import compute_independent_log_density
from dcq_dask.results.selection import Selection
from dcq_dask.solvers.fallback import FallbackSolver
from dcq_dask.solvers.loop import SolveControl

BETA_TO_ALPHA_RATIOS = {"group": (0, 0.4, 1.2, 3), "fused": (0, 0.15, 0.5, 2)}
BETA_TO_FLOOR_RATIOS = (0, 0.05, 0.15, 0.4, 1)  # Used if alpha is given.
STEP_FACTOR = 1.25  # The penalties grow by this factor for as long as the score improves.
MAX_STEPS = 12
NULL_DRAW_COUNT = 40_000
TOL = 1e-4
MAX_SWEEPS = 60
FOLD_PENALTY_SCALE = (N_FOLDS / (N_FOLDS - 1)) ** 0.5  # A fold has fewer samples, and so more noise.


class JointNullModel:
    """Simulated sample covariances of independent variables in each group."""

    def __init__(self, summaries: Sequence[Summary], weights: Sequence[float]) -> None:
        standard_errors = np.array(
            [
                summary.median_variance / math.sqrt(summary.effective_sample_size or math.inf)
                for summary in summaries
            ]
        )
        self._weights = np.array(weights, float)
        normals = np.random.default_rng(0).standard_normal((NULL_DRAW_COUNT, len(summaries)))
        self._draws = normals * standard_errors * self._weights
        z_score = math.sqrt(math.log(len(summaries) * max(summary.size for summary in summaries)))
        self.noise_floor = z_score * float((standard_errors * self._weights).max())
        self._edge_rate_at_floor = 2 * float(ndtr(-z_score))

    def compute_edge_rates(self, terms: Terms) -> Floats:
        """Return, for each group, the fraction of independent pairs that would be edges."""
        coupling = Coupling(terms.alpha, terms.beta, terms.penalty == "fused", self._weights)
        entries = compute_prox(coupling, self._draws, np.broadcast_to(self._weights, self._draws.shape))
        return (entries != 0).mean(axis=0)

    def find_min_terms(self, line: Callable[[float], Terms]) -> Terms:
        """Return the smallest terms on `line` whose false edge rate is at most that of a single fit.

        That fit has K p variables, and its alpha is its noise floor.
        """

        def compute_excess(position: float) -> float:
            return float(self.compute_edge_rates(line(position)).mean()) - self._edge_rate_at_floor

        if compute_excess(0) > 0:
            return line(brentq(compute_excess, 0, 4 * self.noise_floor, rtol=1e-3))
        return line(0.0)


class JointBlock(NamedTuple):
    """One spectral block of a fold, across all groups."""

    problem: JointProblem
    variables: Indices  # Its indices among the variables of the fold's stack.
    held_out: list[Floats]  # Each group's standardized test samples.
    weight: float  # The fraction of all variables that the block represents, divided by its size.


class JointFold(NamedTuple):
    """The scales of one fold's training samples, and the blocks that were sampled from them."""

    stack: GroupStack
    blocks: list[JointBlock]


class Evaluation(NamedTuple):
    """A candidate pair of penalties and its held-out score."""

    terms: Terms
    score: Score


def _build_fold(
    context: TaskContext, jobs: list[Job], terms: Terms, splits: Sequence[Split], *samples: Any
) -> JointFold:
    """Partition one fold. `jobs`, `splits` and `samples` have one item per group."""
    executor = InTaskExecutor(context, 1)
    estimates, centered = zip(
        *(
            estimate_split(job, executor, rows, values)
            for job, rows, values in zip(jobs, splits, samples, strict=True)
        ),
        strict=True,
    )
    stack = GroupStack([estimate.summary for estimate in estimates])
    problem = stack.build_problem(terms, make_uniform_weighting(len(stack.modeled_indices)), *estimates)
    held_out = [stack.standardize(index, values) for index, values in enumerate(centered)]
    blocks = [
        JointBlock(
            problem.take(get_stacked_indices(block, len(jobs))),
            block,
            [values[:, block] for values in held_out],
            weight,
        )
        for block, weight in zip(*sample_blocks(problem.make_pooled_problem(), jobs[0]), strict=True)
    ]
    return JointFold(stack, blocks)


def _score_block(
    context: TaskContext, job: Job, terms: Terms, tol: float, block_index: int, fold: JointFold
) -> list[Score]:
    """Solve one block at `terms` and the weighting of `job`. Return its held-out score as a list of one."""
    problem, variables, held_out, weight = fold.blocks[block_index]
    terms = terms.scale_penalties(FOLD_PENALTY_SCALE)
    weighting = fold.stack.build_weighting(terms, job.settings, job.variables).take(variables)
    groups = problem.groups._replace(coupling=fold.stack.build_coupling(terms), weighting=weighting)
    problem = JointProblem.from_groups(groups)
    target_gap = tol * problem.size
    control = SolveControl(target_gap, MAX_SWEEPS, context.should_stop)
    solution = FallbackSolver(problem, "auto", control, SERIAL, context.local_capacity).run(None)
    evidences = []
    for precision, rows in zip(split_precision(solution.precision, len(held_out)), held_out, strict=True):
        size = precision.shape[0]
        model = Gaussian.from_precision(precision, np.empty((size, 0)))
        assert model
        gains = model.compute_log_density(rows) - compute_independent_log_density(rows, np.ones(size))
        evidences.append(
            Evidence.from_samples(float(gains.sum()), precision, np.ones(size), rows, np.ones(len(rows)))
        )
    evidence = Evidence.combine(evidences)
    degree = (solution.precision.nnz - problem.size) / len(held_out) * weight
    gain = evidence.total_gain * weight / sum(map(len, held_out))
    return [Score(degree, gain, evidence, solution.certificate.gap <= target_gap)]


def _list_initial_candidates(
    null_model: JointNullModel, terms: Terms, alpha: float | None, beta: float | None
) -> list[Terms]:
    """Return the first penalties to evaluate. They keep whichever of `alpha` and `beta` is not None."""
    if alpha is not None:
        return [
            terms._replace(alpha=alpha, beta=ratio * null_model.noise_floor) for ratio in BETA_TO_FLOOR_RATIOS
        ]
    if beta is not None:
        minimum = null_model.find_min_terms(lambda position: terms._replace(alpha=position, beta=beta))
        return [minimum._replace(alpha=max(minimum.alpha, null_model.noise_floor / 20))]

    def find_min_terms(ratio: float) -> Terms:
        direction = terms._replace(alpha=min(1 / ratio, 1) if ratio else 1.0, beta=min(ratio, 1))
        return null_model.find_min_terms(lambda position: direction.scale_penalties(2 * position))

    return [find_min_terms(ratio) for ratio in BETA_TO_ALPHA_RATIOS[terms.penalty]]


class _JointSearch:
    """The groups' folds, partitioned at `terms`, and the candidates evaluated on them so far."""

    def __init__(self, pipelines: Sequence[FitPipeline], terms: Terms) -> None:
        self._pipeline = pipelines[0]
        executor = self._pipeline.executor
        jobs = [replace(pipeline.job, values=None) for pipeline in pipelines]
        self._context = executor.context
        self._job = jobs[0]
        group_splits = [choose_splits(pipeline, self._pipeline.summary.size) for pipeline in pipelines]
        build_fold = partial(_build_fold, executor.context, jobs, terms.scale_penalties(FOLD_PENALTY_SCALE))
        builders = [partial(build_fold, splits) for splits in zip(*group_splits, strict=True)]
        samples = [get_input_handle(pipeline.job, executor) for pipeline in pipelines]
        self._folds = PersistedFolds[JointFold](executor, builders, *samples)
        self.evaluations: list[Evaluation] = []

    @property
    def best_evaluation(self) -> Evaluation:
        return max(self.evaluations, key=lambda evaluation: evaluation.score.gain)

    def evaluate_terms(self, terms: Terms, max_count: int) -> None:
        """Score `terms`, which is one of at most `max_count` candidates, and publish the scores so far."""
        executor = self._pipeline.executor
        subject = f"alpha {terms.alpha:.3g}, beta {terms.beta:.3g}"
        executor.report_step("Candidate", len(self.evaluations) + 1, max_count, subject, is_bound=True)
        (score,) = self._folds.compute_scores(partial(_score_block, self._context, self._job, terms, TOL))
        self.evaluations.append(Evaluation(terms, score))
        self._pipeline.record_event(
            "select", iteration=len(self.evaluations), alpha=terms.alpha, degree=score.degree
        )
        points = [(float(terms.alpha), float(score.gain)) for terms, score in self.evaluations]
        executor.publish(SearchCurve(HELD_OUT_SCORE_NAME, sorted(points)))

    def score_weighting(self, terms: Terms, choice: WeightingChoice) -> Score:
        job = replace(self._job, settings=choice.apply_to(self._job.settings))
        score_block = partial(_score_block, self._context, job, terms, SEARCH_TOL)
        return self._folds.compute_scores(score_block, SEARCH_FOLD_COUNT)[0]


def select_joint_penalties(
    pipelines: Sequence[FitPipeline], terms: Terms, alpha: float | None, beta: float | None
) -> Selection:
    """Choose whichever of `alpha` and `beta` is None. `terms` supplies the penalty type and group weights."""
    if not all(map(can_hold_out, pipelines)):
        raise InputError(
            f"Selecting alpha and beta needs at least {MIN_SAMPLES} samples in each group, and the samples "
            "must fit in a worker's memory. Pass numbers for both."
        )
    summaries = [pipeline.summary for pipeline in pipelines]
    candidates = _list_initial_candidates(JointNullModel(summaries, terms.weights), terms, alpha, beta)
    search = _JointSearch(pipelines, candidates[len(candidates) // 2])
    timed_out = True
    with suppress(OutOfTimeError):
        max_steps = MAX_STEPS if alpha is None else 0
        max_count = len(candidates) + max_steps
        for candidate in candidates:
            search.evaluate_terms(candidate, max_count)
        for _ in range(max_steps):
            larger_terms = search.best_evaluation.terms.scale_penalties(STEP_FACTOR)
            search.evaluate_terms(
                larger_terms if beta is None else larger_terms._replace(beta=beta), max_count
            )
            if search.best_evaluation is not search.evaluations[-1]:
                break
        timed_out = pipelines[0].clock.is_expired()
    chosen = search.best_evaluation.terms if search.evaluations else candidates[0]
    reason = "chosen by held-out likelihood"
    is_alpha_scored = alpha is None and bool(search.evaluations)
    has_signal = is_alpha_scored and search.best_evaluation.score.evidence.is_convincing(summaries[0].size)
    if is_alpha_scored and not has_signal:
        alpha_max = max(
            weight * (summary.variances / summary.scales**2).max()
            for weight, summary in zip(terms.weights, summaries, strict=True)
        )
        chosen = chosen._replace(alpha=float(alpha_max), beta=beta or 0.0)
        reason = (
            "the values for empty graphs, because no graphs predicted held-out samples clearly better than "
            "empty ones"
        )
    rows = [
        (candidate.alpha, candidate.beta, score.degree, score.gain) for candidate, score in search.evaluations
    ]
    columns = dict(zip(("alpha", "beta", "mean_degree", "score"), np.reshape(rows, (-1, 4)).T, strict=True))
    pipelines[0].executor.publish(AlphaChosen(chosen.alpha))
    selection = Selection(
        "default",
        chosen.alpha,
        reason,
        False,
        HELD_OUT_SCORE_NAME,
        columns,
        timed_out=timed_out,
        beta=chosen.beta,
    )
    job = pipelines[0].job
    selection = get_given_choice(job).record_in(selection)
    threshold = GroupStack(summaries).compute_threshold(chosen)
    if not (has_signal and can_select_weighting(job, summaries[0], threshold)):
        return selection
    size = sum(summary.size for summary in summaries)
    score_choice = partial(search.score_weighting, chosen)
    return select_weighting(pipelines[0].executor, selection, job, size, threshold, score_choice)
