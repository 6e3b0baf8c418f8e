"""The preprocessing pipeline, which the fit, its folds, the groups of a joint fit and all queries share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from dcq_dask.core.arrays import Indices
from dcq_dask.core.options import Settings
from dcq_dask.preprocessing.logarithms import Log1p, LogReturns
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.normal_scores import NormalScores
from dcq_dask.preprocessing.normalization import Normalization
from dcq_dask.preprocessing.ordinal_scores import OrdinalScores
from dcq_dask.preprocessing.regression import Regression
from dcq_dask.preprocessing.step import State, Step

# In the order in which they are applied. Steps that drop leading rows must precede all stateful steps.
STEPS: list[type[Step]] = [Normalization, Log1p, LogReturns, Regression, NormalScores, OrdinalScores]

StepType = TypeVar("StepType", bound=Step)


def list_stored_arrays() -> list[str]:
    """Return the store path of every array that any step can write."""
    return [path for step in STEPS for path in step.stored_arrays]


def count_dropped_rows(settings: Settings) -> int:
    """Return the number of leading input rows that yield no sample, such as the first price."""
    return sum(step.dropped_row_count for step in STEPS if step.is_enabled(settings, None))


def _select_rows(steps: Sequence[Step], batch: SampleBatch, rows: Indices | None) -> tuple[SampleBatch, int]:
    """Apply the steps that drop leading rows, then select `rows`. Also return how many steps were applied."""
    applied_count = max((index + 1 for index, step in enumerate(steps) if step.dropped_row_count), default=0)
    for step in steps[:applied_count]:
        batch = step.transform(batch)
    if rows is not None:
        batch = batch.take(rows)
    return batch, applied_count


@dataclass(frozen=True)
class PreprocessingPipeline:
    """The enabled preprocessing steps, fitted or not, in the order in which they are applied."""

    steps: tuple[Step, ...]

    @staticmethod
    def create(settings: Settings, metadata: SampleMetadata | None) -> "PreprocessingPipeline":
        """Return the unfitted pipeline that these settings and metadata call for."""
        enabled_steps = (step(settings) for step in STEPS if step.is_enabled(settings, metadata))
        return PreprocessingPipeline(tuple(enabled_steps))

    @staticmethod
    def from_state(settings: Settings, state: State) -> "PreprocessingPipeline":
        """Return the fitted pipeline whose `get_state` returned `state`."""
        fitted_steps = (
            step(settings).with_state(state)
            for step in STEPS
            if step.is_enabled(settings, None) or state.keys() & set(step.stored_arrays)
        )
        return PreprocessingPipeline(tuple(fitted_steps))

    @property
    def supports_chunks(self) -> bool:
        return all(step.supports_chunks for step in self.steps)

    @property
    def is_translation(self) -> bool:
        return all(step.is_translation for step in self.steps)

    def get_state(self) -> State:
        """Return the fitted parameters of all steps, by their paths in a store."""
        return {path: value for step in self.steps for path, value in step.get_state().items()}

    def get_step(self, step_type: type[StepType]) -> StepType | None:
        """Return the step of this type, or None if it is not enabled."""
        return next((step for step in self.steps if isinstance(step, step_type)), None)

    def with_step(self, new_step: Step) -> "PreprocessingPipeline":
        """Return the pipeline with `new_step` in place of the step of the same type."""
        return PreprocessingPipeline(
            tuple(new_step if isinstance(new_step, type(step)) else step for step in self.steps)
        )

    def truncate(self, step_type: type[Step]) -> "PreprocessingPipeline":
        """Return the pipeline of the steps that precede the one of this type."""
        step_types = [type(step) for step in self.steps]
        return PreprocessingPipeline(self.steps[: step_types.index(step_type)])

    def transform(self, batch: SampleBatch, rows: Indices | None = None) -> SampleBatch:
        """Apply every step to the samples, or to the given rows of them. Missing values stay NaN."""
        batch, applied_count = _select_rows(self.steps, batch, rows)
        for step in self.steps[applied_count:]:
            batch = step.transform(batch)
        return batch

    def transform_training(self, batch: SampleBatch) -> SampleBatch:
        """Apply every step to a chunk of the training samples."""
        for step in self.steps:
            batch = step.transform_training(batch.restore_means())
        return batch

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        """Undo `transform`, except that log returns are not converted back to prices."""
        for step in reversed(self.steps):
            batch = step.inverse_transform(batch)
        return batch

    def with_linear_tails(self) -> "PreprocessingPipeline":
        """Return the pipeline that imputation applies in both directions. See `Step.with_linear_tails`."""
        return PreprocessingPipeline(tuple(step.with_linear_tails() for step in self.steps))


def fit_pipeline(
    batch: SampleBatch, settings: Settings, rows: Indices | None = None
) -> tuple[PreprocessingPipeline, SampleBatch]:
    """Fit the pipeline to the samples, or to the given rows, and return it with those samples transformed.

    `rows` indexes the samples that remain once `count_dropped_rows` leading rows are gone. In the returned
    batch, missing values are filled or their rows dropped, as `settings.missing` says, and the means may be
    in `withheld_means`.
    """
    steps = list(PreprocessingPipeline.create(settings, batch.metadata).steps)
    batch, applied_count = _select_rows(steps, batch, rows)
    for index in range(applied_count, len(steps)):
        steps[index], batch = steps[index].fit_transform(batch.restore_means())
    return PreprocessingPipeline(tuple(steps)), batch
