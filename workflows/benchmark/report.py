"""Format the benchmark's results as Markdown tables and a plot of error against time.

A record is the entry of one case in results.json: its "size", whether it is "real", and its "timings".
"""

import math
from pathlib import Path

from matplotlib.figure import Figure

from workflows.benchmark.measure import TARGET_ERROR
from workflows.benchmark.peers import FIT_SOLVER, FUNCTION_SOLVER, PEERS

# The suffix that identifies the fastest peer in a table, unless that is glassoFast.
PEER_SUFFIXES = {"pyhuge": " h", "skggm": " q", "scikit-learn": " s"}


def _format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _format_timing(timing: dict) -> str:
    if timing["outcome"] == "ok":
        return _format_seconds(timing["seconds"])
    if timing["outcome"] == "capped":
        return f"> {_format_seconds(timing['seconds'])}"
    return timing["outcome"]


def _find_fastest_peer(record: dict) -> tuple[str, dict] | None:
    """Return the name and timing of the fastest peer that finished or, if none did, that timed out."""
    peers = [
        (name, timing)
        for name, timing in record["timings"].items()
        if name in PEERS and timing["outcome"] in ("ok", "capped")
    ]
    return min(peers, key=lambda peer: (peer[1]["outcome"] != "ok", peer[1]["seconds"]), default=None)


def _format_speedup(record: dict, solver_name: str = FIT_SOLVER) -> str:
    """Return the time of the fastest peer divided by that of `solver_name`."""
    fastest_peer = _find_fastest_peer(record)
    if not fastest_peer:
        return "unknown"
    _, peer_timing = fastest_peer
    speedup = peer_timing["seconds"] / record["timings"][solver_name]["seconds"]
    prefix = "> " if peer_timing["outcome"] == "capped" else ""
    decimal_count = (speedup < 20) + (speedup < 0.3)
    return f"{prefix}{speedup:.{decimal_count}f}"


def format_case_summary(label: str, record: dict) -> str:
    """Return one line with the speedup and all timings of a case."""
    timings = ", ".join(f"{name} {_format_timing(timing)}" for name, timing in record["timings"].items())
    return f"{label}, ratio {_format_speedup(record)}: {timings}"


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _format_real_table(records: dict) -> str:
    """Return a table with one row for each real case."""
    rows = []
    for label, record in records.items():
        timing = record["timings"][FIT_SOLVER]
        peer_name, peer_timing = _find_fastest_peer(record) or ("", {})
        row = [label, f"{record['size']:,}", _format_timing(timing), _format_seconds(timing["first"])]
        if peer_timing:
            suffix = PEER_SUFFIXES.get(peer_name, "")
            row += [_format_timing(peer_timing) + suffix, f"**{_format_speedup(record)}**"]
        else:
            row += ["", ""]
        peaks = [timing.get("peak_bytes"), peer_timing.get("peak_bytes")]
        row.append(" / ".join(f"{peak / 1e9:.2f}" for peak in peaks if peak))
        rows.append(row)
    header = ["Case/alpha", "p", FIT_SOLVER, "First call", "Peer", "Ratio", "Peak GB"]
    return format_markdown_table(header, rows)


def _format_generated_table(records: dict) -> str:
    """Return a table with a row for each generator and alpha, and a column for each interface and size."""
    cells_by_row: dict[str, dict[tuple[str, int], str]] = {}
    for label, record in records.items():
        generator, _, alpha = label.split("/")
        fastest_peer = _find_fastest_peer(record)
        for name in record["timings"].keys() & {FIT_SOLVER, FUNCTION_SOLVER}:
            cell = _format_timing(record["timings"][name])
            if fastest_peer:
                cell += f", **{_format_speedup(record, name)}**{PEER_SUFFIXES.get(fastest_peer[0], '')}"
            cells_by_row.setdefault(f"{generator}/{alpha}", {})[name, record["size"]] = cell
    column_keys = {key for cells in cells_by_row.values() for key in cells}
    columns = sorted(column_keys, key=lambda key: (key[0] == FIT_SOLVER, key))
    header = [f"{'`fit`' if name == FIT_SOLVER else 'Function'}, p = {size:,}" for name, size in columns]
    rows = [[name, *(cells.get(key, "") for key in columns)] for name, cells in cells_by_row.items()]
    return format_markdown_table(["Case/alpha", *header], rows)


def plot_errors(
    curves: dict[str, dict[str, list]], file: Path, y_label: str, threshold: float | None
) -> None:
    """Save a figure of error against time, with one panel for each case and a line at any `threshold`.

    `curves[case][solver]` is a list of (sort key, seconds, error). The sort key may be the tolerance.
    """
    column_count = 2 if len(curves) == 4 else min(len(curves), 3)
    row_count = math.ceil(len(curves) / column_count)
    figure = Figure((4 * column_count, 3 * row_count + 0.6), layout="constrained")
    solvers = list(dict.fromkeys(name for case_curves in curves.values() for name in case_curves))
    handles = {}
    for index, (case, case_curves) in enumerate(curves.items()):
        axes = figure.add_subplot(
            row_count, column_count, index + 1, title=case, xlabel="seconds", ylabel=y_label
        )
        for name, runs in case_curves.items():
            points = [(seconds, max(error, 1e-12)) for _, seconds, error in sorted(runs) if error < 1e9]
            if points:
                color = f"C{solvers.index(name)}"
                (handles[name],) = axes.loglog(*zip(*points, strict=True), "o-", color=color, markersize=4)
        axes.xaxis.set_minor_formatter("")
        if threshold:
            axes.axhline(threshold, color="grey", linestyle=":")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=column_count + 1)
    figure.savefig(file, dpi=80)


def write_report(results: dict, output_directory: Path) -> None:
    """Write tables.md, and plot the real cases that have a peer or else the first nine generated cases."""
    real = {label: record for label, record in results["cases"].items() if record["real"]}
    generated = {label: record for label, record in results["cases"].items() if not record["real"]}
    check_rows = [row for rows in results["checks"].values() for row in rows]
    sections = [
        results["hardware"] + "\n",
        _format_real_table(real),
        _format_generated_table(generated),
        format_markdown_table(["Check", "Measured"], check_rows),
    ]
    (output_directory / "tables.md").write_text("\n".join(sections))
    plotted = {label: record for label, record in real.items() if _find_fastest_peer(record)}
    if not plotted:
        plotted = dict(list(generated.items())[:9])
    curves = {
        label: {name: timing["trail"] for name, timing in record["timings"].items()}
        for label, record in plotted.items()
    }
    if curves:
        plot_errors(curves, output_directory / "error-against-time.png", "error / p", TARGET_ERROR)
