"""The options `weighting`, `min_weight` and `weighting_distance`: their checks, defaults and parameters."""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import Settings
from dcq_dask.core.variables import Variables
from dcq_dask.pipeline.job import Job
from dcq_dask.problems.weighting_kernels import Weighting, make_uniform_weighting
from dcq_dask.results.selection import Selection

DEFAULT_MIN_WEIGHT = 0.25


class WeightingChoice(NamedTuple):
    """The values of the weighting options."""

    weighting: str = "uniform"
    min_weight: float | None = None
    weighting_distance: float | None = None

    @staticmethod
    def from_record(record: Settings | Selection) -> "WeightingChoice":
        """Return the values in `record`. A `weighting` that is still "auto" is uniform."""
        if record.weighting in ("auto", "uniform"):
            return UNIFORM
        return WeightingChoice(record.weighting, record.min_weight, record.weighting_distance)

    def apply_to(self, settings: Settings) -> Settings:
        """Return `settings` with these values."""
        return settings.with_options(self._asdict())

    def record_in(self, selection: Selection) -> Selection:
        """Return `selection` with these values."""
        return selection._replace(**self._asdict())


UNIFORM = WeightingChoice()


def compute_typical_distance(variables: Variables) -> float | None:
    """Return the root mean square distance between two variables, to two significant digits.

    Return None unless all variables have positions, and these differ.
    """
    positions = variables.compute_positions()
    if not positions:
        return None
    radius = np.sqrt(2 * positions.points.var(axis=0).sum())
    return float(f"{positions.to_distance(radius):.2g}") if radius > 0 else None


def check_weighting_options(settings: Settings, variables: Variables, is_selected: bool) -> None:
    """Reject weighting options that have no effect. `is_selected` is whether the default rule applies."""
    may_be_weighted = settings.is_weighted or (is_selected and settings.weighting == "auto")
    if settings.min_weight and not may_be_weighted:
        raise InputError("min_weight has an effect only with weighting='correlation' or 'distance'.")
    if settings.adaptive and (settings.is_weighted or settings.min_weight):
        raise InputError(
            "adaptive=True cannot be combined with weighting or min_weight. Its second fit already shrinks "
            "strong edges less."
        )
    if settings.weighting_distance and settings.weighting != "distance":
        raise InputError("weighting_distance has an effect only with weighting='distance'.")
    if settings.weighting == "distance" and not compute_typical_distance(variables):
        raise InputError(
            "weighting='distance' needs the coordinates of all variables. Pass a field or stations (a "
            "DataArray or a NetCDF file), or use weighting='correlation'."
        )


def fill_weighting_defaults(settings: Settings, variables: Variables) -> Settings:
    """Return `settings` with a number for each parameter that its `weighting` uses."""
    if settings.is_weighted and not settings.min_weight:
        settings = settings.with_options(min_weight=DEFAULT_MIN_WEIGHT)
    if settings.weighting == "distance" and not settings.weighting_distance:
        settings = settings.with_options(weighting_distance=compute_typical_distance(variables))
    return settings


def get_given_choice(job: Job) -> WeightingChoice:
    """Return the weighting that the options of `job` specify, with defaults for those that it omits."""
    return WeightingChoice.from_record(fill_weighting_defaults(job.settings, job.variables))


def build_weighting(
    settings: Settings, variables: Variables, modeled_indices: Indices, threshold: float
) -> Weighting:
    """Return the weighting of the modeled variables, for an alpha of `threshold` on the correlation scale.

    The multiplier of a distant pair is 1 if |S_ij| equals `threshold`, so that screening is unchanged.
    """
    if not settings.is_weighted or not 0 < threshold < 1:
        return make_uniform_weighting(len(modeled_indices))
    settings = fill_weighting_defaults(settings, variables)
    coordinates = np.empty((0, variables.count))
    if settings.weighting == "distance":
        positions = variables.compute_positions()
        assert positions
        centered = positions.points - positions.points.mean(axis=0)  # A sweep rounds these to float32.
        coordinates = centered.T / positions.to_euclidean_radius(settings.weighting_distance)
    return Weighting(settings.min_weight, 1 / (1 - threshold**2), coordinates).take(modeled_indices)
