"""The interface of a preprocessing step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

from dcq_dask.core.errors import InputError
from dcq_dask.core.options import Settings
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata

# Fitted state, by its path in a store. A value is an array, or a dict of a group's JSON attributes.
State: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Step(ABC):
    """One immutable preprocessing step. `fit` and `with_state` return fitted copies."""

    settings: Settings

    stored_arrays: ClassVar[tuple[str, ...]] = ()
    """The paths of all the arrays that `get_state` can return."""
    dropped_row_count: ClassVar[int] = 0
    """The number of leading rows that `transform` removes."""
    is_translation: ClassVar[bool] = False
    """Whether the step only subtracts something, so that it leaves standard deviations unchanged."""
    supports_chunks: ClassVar[bool] = False
    """Whether the step can be fitted and applied one chunk of rows at a time."""

    @classmethod
    @abstractmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        """Return whether a fit with these settings and metadata uses the step."""

    def fit(self, batch: SampleBatch) -> Self:
        """Return the step fitted to the training samples."""
        return self

    @abstractmethod
    def transform(self, batch: SampleBatch) -> SampleBatch:
        """Apply the step to any samples. Missing values stay NaN."""

    @abstractmethod
    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        """Undo `transform`. The values may have more leading axes, such as one for random draws."""

    def with_linear_tails(self) -> Self:
        """Return the step for imputation, whose inverse must not amplify draws beyond the training range."""
        return self

    def transform_training(self, batch: SampleBatch) -> SampleBatch:
        """Apply the step to training samples, of which it may also drop rows or fill missing values."""
        return self.transform(batch)

    def fit_transform(self, batch: SampleBatch) -> tuple[Self, SampleBatch]:
        """Return the step fitted to all the training samples, and those samples transformed."""
        fitted = self.fit(batch)
        return fitted, fitted.transform_training(batch)

    def get_state(self) -> State:
        """Return what `fit` has learned."""
        return {}

    def with_state(self, state: State) -> Self:
        """Return the step with its part of a fitted pipeline's state."""
        return self


@dataclass(frozen=True)
class IncrementalStep(Step):
    """A step that is fitted from statistics which are accumulated over chunks of rows."""

    supports_chunks = True

    @abstractmethod
    def accumulate(self, statistics: Any, batch: SampleBatch) -> Any:
        """Return `statistics`, which is None at first, updated with one more chunk."""

    @abstractmethod
    def finalize(self, statistics: Any, metadata: SampleMetadata | None) -> Self:
        """Return the step fitted from the statistics and the metadata of all the chunks."""

    def fit(self, batch: SampleBatch) -> Self:
        return self.finalize(self.accumulate(None, batch), batch.metadata)


def make_missing_state_error(description: str) -> InputError:
    """Return the error for a step whose state a store of format 1 does not hold."""
    return InputError(
        f"This result comes from a store of format 1, which lacks {description}. Fit it again, or "
        "preprocess the samples yourself and pass them to log_likelihood with prepared=True."
    )
