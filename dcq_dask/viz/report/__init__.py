"""`report`: a single HTML page about a result, which needs no network and no server.

`text` generates the prose and the tables. The scripts in `page/` draw the figures in the browser, from the
data that `payload` encodes.
"""

import os
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from dcq_dask.core.errors import InputError
from dcq_dask.store.atomic_write import reject_unsafe_result_output, write_atomically
from dcq_dask.store.reader import ResultSource, resolve_fit
from dcq_dask.viz.report.graph import ReportGraph
from dcq_dask.viz.report.intervals import align_intervals
from dcq_dask.viz.report.payload import build_payload, encode_payload
from dcq_dask.viz.report.text import render_sections

# These scripts are concatenated, in this order, into one JavaScript module.
SCRIPTS = (
    "data",
    "figure",
    "tables",
    "pan",
    "search",
    "explorer",
    "overview",
    "stations",
    "maps",
    "charts",
    "differences",
    "main",
)


def _read_asset(name: str) -> str:
    return files(__name__).joinpath("page", name).read_text(encoding="utf-8")


def report(
    result: ResultSource, file: str | os.PathLike[str], *, overwrite: bool = False, intervals: Any = None
) -> None:
    """Write a self-contained, interactive HTML page about a fit.

    The page has a summary of the input and the model, a searchable network, maps of gridded variables, and
    the solver's convergence. Each figure can be saved as SVG or PNG. If the graph is too large for the page,
    the weakest edges of each variable are omitted, and the page says so.

    Parameters
    ----------
    result : Result, Joint, str or path-like
        A single or joint fit, or the path or URL of its store.
    file : str or path-like
        The output file. Its name must end in ``.html`` or ``.htm``.
    overwrite : bool, default=False
        Whether to replace `file` if it exists.
    intervals : Bootstrap, DataFrame or path-like, optional
        The output of `bootstrap_edges` for this result, its `edges`, or the table that `dcq bootstrap` wrote.
        The page then shows each edge's interval and inclusion frequency.

    Raises
    ------
    InputError
        If `file` has another suffix, or exists and `overwrite` is False.

    See Also
    --------
    export : Write the edges or the maps in a machine-readable format.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import dcq_dask as dcq
    >>> result = dcq.fit(dcq.datasets.chain(200, 10, seed=0), alpha=0.3)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     file = Path(directory, "report.html")
    ...     dcq.report(result, file)
    ...     print(file.read_text(encoding="utf-8").splitlines()[0])
    <!doctype html>
    """
    graph = ReportGraph(resolve_fit(result))
    reject_unsafe_result_output(graph.first_result, file)
    if Path(file).suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"The report is an HTML page, so the file name {file} must end in .html. A browser can print the "
            "page as PDF, and save each figure as SVG or PNG."
        )
    edge_intervals = None if intervals is None else align_intervals(graph, intervals)
    with write_atomically(file, overwrite) as path:
        substitutions = render_sections(graph, edge_intervals is not None) | {
            "style": _read_asset("page.css"),
            "script": "\n".join(_read_asset(f"{name}.js") for name in SCRIPTS),
            "data": encode_payload(build_payload(graph) | {"intervals": edge_intervals}),
        }
        path.write_text(Template(_read_asset("page.html")).substitute(substitutions), encoding="utf-8")
