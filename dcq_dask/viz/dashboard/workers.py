"""The dashboard's table of a spread refinement: each worker's variables, and how it spends its time."""

import html
from collections.abc import Sequence

from dcq_dask.core.events import WorkerTiming
from dcq_dask.viz.dashboard import style

_ACTIVITIES = {"Computing": style.BLUE, "Communicating": style.ORANGE, "Waiting": style.MUTED_COLOR}
# Below this share of computing, twice the workers give under 1.33 times the speed.
MIN_SCALABLE_FRACTION = 0.5


def _render_row(timing: WorkerTiming, first_variable: int) -> str:
    total_seconds = sum(timing.durations)
    segments = "".join(
        f'<div style="flex:{seconds / total_seconds:.4f};background:{color}"></div>'
        for seconds, color in zip(timing.durations, _ACTIVITIES.values(), strict=True)
    )
    durations = " · ".join(
        f"{name.lower()}&nbsp;{seconds:.1f}&nbsp;s"
        for name, seconds in zip(_ACTIVITIES, timing.durations, strict=True)
    )
    variables = f"variables {first_variable + 1:,} to {first_variable + timing.variable_count:,}"
    return (
        f'<div class="worker" style="margin:6px 0;overflow-wrap:anywhere">'
        f"<b>Worker {html.escape(timing.name)}</b>, {variables}: {durations}"
        f'<div style="display:flex;height:12px">{segments}</div></div>'
    )


def render_worker_timings(timings: Sequence[WorkerTiming]) -> str:
    """Return HTML with one bar for each worker, and whether more workers would help."""
    if not timings:
        return ""
    fraction = sum(timing.compute_seconds for timing in timings) / sum(
        sum(timing.durations) for timing in timings
    )
    advice = "would help" if fraction >= MIN_SCALABLE_FRACTION else "would add memory, but little speed"
    legend = " ".join(style.render_swatch(color, name) for name, color in _ACTIVITIES.items())
    rows = []
    first_variable = 0
    for timing in timings:
        rows.append(_render_row(timing, first_variable))
        first_variable += timing.variable_count
    return (
        f'<h3 style="margin:8px 0 4px">Sweeps on {len(timings)} workers</h3>{legend}{"".join(rows)}'
        f"The workers compute for {fraction:.0%} of a sweep. More workers {advice}."
    )
