"""Display the progress events of a fit in a terminal, a notebook or a log."""

import html
import math
import sys
import threading

from dcq_dask.core.events import Event, Listener

BAR_DELAY_SECONDS = 0.3  # A fit that ends sooner shows no progress bar.


def is_notebook() -> bool:
    """Return True if this process is a Jupyter kernel."""
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def is_interactive() -> bool:
    """Return True in a notebook or if stderr is a terminal."""
    return is_notebook() or (sys.stderr is not None and sys.stderr.isatty())


class LargestComponentFilter:
    """A thread-safe listener that forwards stage events, notices and the largest component's iterations.

    Events of nested blocks, whose names contain a dot, are dropped. The dashboard shows those.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._lock = threading.Lock()
        self._tracked = Event("prepare")  # The stage event, or the first event of the largest component.

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event.is_notice:
                self._listener(event)
                return
            is_nested = "." in event.block
            if not is_nested and (not event.block or event.size > self._tracked.size):
                self._tracked = event
            if event.block == self._tracked.block:
                self._listener(event)


def _format_log_line(event: Event) -> str:
    return f"[{event.seconds:6.1f} s] {event}"


class _TerminalBar:
    """A tqdm progress bar that is erased when it is closed."""

    def __init__(self) -> None:
        from tqdm import tqdm

        self._bar = tqdm(total=1.0, bar_format="{elapsed} |{bar:16}| {desc}", leave=False)

    def update(self, fraction: float, event: Event, description: str) -> None:
        self._bar.n = fraction
        self._bar.set_description_str(description)

    def log(self, line: str) -> None:
        self._bar.write(line, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()


class _NotebookBar:
    """An HTML `<progress>` element in a notebook's output, which does not require ipywidgets."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython"].display.display({"text/html": ""}, raw=True, display_id=True)

    def update(self, fraction: float, event: Event, description: str) -> None:
        description = html.escape(description)
        markup = f'<progress value="{fraction:.3f}"></progress> {event.seconds:.0f} s · {description}'
        self._handle.update({"text/html": markup}, raw=True)

    def log(self, line: str) -> None:
        sys.stderr.write(f"{line}\n")

    def close(self) -> None:
        self._handle.update({"text/html": ""}, raw=True)


class ProgressDisplay:
    """A listener that shows a progress bar in interactive use, and otherwise logs events to stderr.

    The bar shows the fraction of the steps or, in a solve,
    log(initial gap / current gap) / log(initial gap / target gap).
    """

    def __init__(self) -> None:
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._initial_gap = math.inf
        self._fraction = 0.0
        self._step = ""  # The current stage's latest step.
        self._is_closed = False

    def __call__(self, event: Event) -> None:
        if self._is_closed or event.stage == "done":
            return
        if is_interactive():
            self._update_bar(event)
        elif event.iteration or not event.block or event.stage == "refine":
            sys.stderr.write(f"{_format_log_line(event)}\n")

    def _update_bar(self, event: Event) -> None:
        if event.stage == "step":
            self._step = event.detail
            self._fraction = event.step_fraction
        elif not (event.iteration or event.is_notice):
            self._step = ""
            self._initial_gap = math.inf
            self._fraction = 0.0
        elif event.block and event.target < event.gap < math.inf:
            if self._initial_gap == math.inf:
                self._initial_gap = event.gap
            fraction = math.log(self._initial_gap / event.gap) / math.log(self._initial_gap / event.target)
            self._fraction = max(fraction, 0)
        if self._bar is None and (event.seconds >= BAR_DELAY_SECONDS or event.stage in ("refine", "wait")):
            self._bar = _NotebookBar() if is_notebook() else _TerminalBar()
        if self._bar and event.stage in ("worker_lost", "worker_added"):
            self._bar.log(_format_log_line(event))
        elif self._bar:
            parts = [str(event)] if event.stage == "step" else [self._step, str(event)]
            self._bar.update(self._fraction, event, " · ".join(filter(None, parts)))

    def close(self) -> None:
        """Erase the progress bar, and ignore all later events."""
        self._is_closed = True
        if self._bar:
            self._bar.close()
