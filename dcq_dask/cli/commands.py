"""The `dcq` command and its subcommands for a single data set. `output.py` defines the exit codes.

Each subcommand imports its heavy dependencies when it runs, so that `dcq --help` starts quickly.
"""

import os
import sys
import tempfile
from typing import Any

import click

import dcq_dask
from dcq_dask.cli import flags, group_commands
from dcq_dask.cli.bootstrap import bootstrap
from dcq_dask.cli.output import (
    EXIT_BAD_INPUT,
    EXIT_FAILURE,
    EXIT_INTERRUPTED,
    EXIT_RUNNING,
    EXIT_UNCONVERGED,
    print_path_and_exit,
    print_result_and_exit,
)
from dcq_dask.core import options as option_groups
from dcq_dask.core.errors import InputError, JobError
from dcq_dask.core.option_schema import get_declared_options

DEFAULT_DEMO_REPORT = "dcq-demo-report.html"

_fit_options = flags.make_flags(
    option_groups.InputOptions,
    option_groups.SampleOptions,
    option_groups.PreparationOptions,
    option_groups.PenaltyOptions,
    option_groups.SolverOptions,
)


class _ErrorReportingGroup(click.Group):
    """A command group that reports expected errors and Ctrl-C with a message and an exit code."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (InputError, JobError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE)
        except KeyboardInterrupt:
            click.echo("\nInterrupted. A fit with --out resumes when you run it again.", err=True)
            sys.exit(EXIT_INTERRUPTED)


@click.group(cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(dcq_dask.__version__, prog_name="dcq")
def main() -> None:
    """Estimate sparse inverse covariance matrices (the graphical lasso) by divide and conquer, on Dask.

    The exit codes are:

    \b
    - 0: success. A fit has converged.
    - 1: the cluster or the store failed, or the job was stopped.
    - 2: an argument or an input is invalid.
    - 3: a result is stored, but it did not converge or is not certified.
    - 4: the job is queued or running (dcq show).
    - 130: Ctrl-C.
    """


main.add_command(group_commands.joint)
main.add_command(group_commands.compare)
main.add_command(bootstrap)


def _open_single_result(store: str) -> Any:
    """Return the `Result` in `store`. Raise `InputError` if the store holds anything else."""
    from dcq_dask.store import reader

    return reader.resolve_result(store)


def _make_fit_keywords(options: dict[str, Any], files: tuple[str, ...]) -> dict[str, Any]:
    """Convert the parsed flags and the INPUT arguments to keyword arguments of `dcq_dask.fit`."""
    keywords = flags.drop_unset_flags(options)
    is_covariance = keywords.pop("covariance", False)
    keywords["covariance" if is_covariance else "data"] = files
    if "init" in keywords:
        keywords["init"] = _open_single_result(keywords["init"])
    return keywords


@main.command()
@click.option("--out", metavar="STORE", help="Save the result in this Zarr store.")
@click.option(
    "--report",
    "report_file",
    metavar="FILE",
    help=f"The HTML report to write. [default: {DEFAULT_DEMO_REPORT}]",
)
@flags.overwrite_option
@flags.cluster_options
def demo(out: str | None, report_file: str | None, **options: Any) -> None:
    """Fit a real wind field of 10,512 variables with the default settings, and write its report."""
    from dcq_dask.cli.runner import run_on_cluster
    from dcq_dask.datasets import WIND_CREDIT, wind_anomalies

    click.echo(f"Data: monthly anomalies of the {WIND_CREDIT}", err=True)
    with tempfile.TemporaryDirectory() as temporary_store:
        result = run_on_cluster(dcq_dask.fit, wind_anomalies(), store=out or temporary_store, **options)
    overwrite_report = options["overwrite"] or not report_file  # The default report is always replaced.
    report_file = report_file or DEFAULT_DEMO_REPORT
    dcq_dask.report(result, report_file, overwrite=overwrite_report)
    print_result_and_exit(result, out, Report=os.path.abspath(report_file))


@main.command(context_settings={"show_default": True})
@flags.input_argument
@click.option("--out", metavar="STORE", help="The Zarr store to write. Required, except with --dry-run.")
@click.option("--dry-run", is_flag=True, help="Print the plan and its projected memory, without solving.")
@click.option(
    "--detach", is_flag=True, help="Run the job in the background, and exit without waiting for it."
)
@flags.overwrite_option
@click.option(
    "--alpha",
    type=flags.parse_number_or_string,
    metavar="NUMBER|RULE",
    help="The penalty, or a rule that selects it: ebic, cv, stars, or a mean degree such as degree:20. "
    "[default: selected by held-out likelihood]",
)
@flags.make_flags(option_groups.SelectionOptions)
@_fit_options
@flags.cluster_options
def fit(files: tuple[str, ...], out: str | None, dry_run: bool, detach: bool, **options: Any) -> None:
    """Estimate a sparse precision matrix from INPUT.

    INPUT is NetCDF or Zarr (one or more files), a table, AnnData, NIfTI, Matrix Market, MATLAB or NumPy. To
    model several fields together, pass each as NAME=FILE, such as sst=sst.nc u=wind.nc.
    """
    if not (out or dry_run):
        raise click.UsageError("Missing option '--out'.")
    from dcq_dask.cli.runner import run_on_cluster

    keywords = _make_fit_keywords(options, files)
    if dry_run:
        plan = run_on_cluster(dcq_dask.dry_run, **keywords)
        click.echo(plan)
        plan.require_memory()
    elif detach:
        run_on_cluster(dcq_dask.submit, store=out, start_local_cluster=False, **keywords)
        click.echo("Submitted. `dcq show STORE` reports on the job, and `dcq cancel STORE` stops it.")
    else:
        result = run_on_cluster(dcq_dask.fit, store=out, **keywords)
        print_result_and_exit(result, out)


@main.command(context_settings={"show_default": True})
@flags.input_argument
@click.option("--alphas", default="10", help="A list of alphas such as 0.6,0.5,0.4, or the number of alphas.")
@flags.make_flag("max_degree", get_declared_options(option_groups.SelectionOptions)["max_degree"])
@click.option("--out", metavar="STORE", required=True, help="The Zarr store to write.")
@flags.overwrite_option
@_fit_options
@flags.cluster_options
def path(files: tuple[str, ...], out: str, alphas: str, **options: Any) -> None:
    """Fit INPUT at a sequence of alphas, from the largest to the smallest.

    Each result is a store of its own: STORE/points/0, STORE/points/1 and so on.
    """
    from dcq_dask.cli.runner import run_on_cluster

    is_count = alphas.isdigit() and int(alphas) > 0
    keywords = _make_fit_keywords(options, files)
    alpha_path = run_on_cluster(
        dcq_dask.path, alphas=int(alphas) if is_count else alphas, store=out, **keywords
    )
    print_path_and_exit(alpha_path)


@main.command()
@click.argument("store")
def show(store: str) -> None:
    """Print a summary of the result in STORE, or the status of its job.

    The exit code is 4 if the job is still queued or running.
    """
    from dcq_dask.results.summary import format_text_table
    from dcq_dask.store.reader import is_path_store

    status = dcq_dask.job_status(store)
    if status.state == "finished" and is_path_store(store):
        print_path_and_exit(dcq_dask.open_path(store))
    if status.state == "finished":
        print_result_and_exit(dcq_dask.open_result(store), store)
    rows = {"State": status.state, "Host": status.host}
    rows["Error" if status.state == "failed" else "Progress"] = status.detail
    rows["Result"] = "the previous result is still in the store" if status.has_result else ""
    rows["Next"] = "" if status.is_active else "run the same fit again to resume it"
    click.echo(format_text_table({name: value for name, value in rows.items() if value}))
    sys.exit(EXIT_RUNNING if status.is_active else EXIT_FAILURE)


@main.command()
@click.argument("store")
def cancel(store: str) -> None:
    """Stop the job that is writing to STORE.

    Running the same fit again resumes it.
    """
    click.echo("Cancelled." if dcq_dask.cancel(store) else "No job is writing to the store.")


@main.command()
@click.argument("store")
@flags.input_argument
@flags.sample_metadata_options
@flags.cluster_options
def check(store: str, files: tuple[str, ...], **options: Any) -> None:
    """Certify the duality gap of the result in STORE again.

    INPUT must be the input of the fit, and is read with the same options. The exit code is 3 if the certified
    gap exceeds the target.
    """
    from dcq_dask.cli.runner import run_on_cluster
    from dcq_dask.results.summary import format_text_table, make_gap_row

    result = _open_single_result(store)
    certificate = run_on_cluster(dcq_dask.check, result, files, start_local_cluster=False, **options)
    rows = {
        "Objective": f"{certificate.objective:.6f} (stored: {result.objective:.6f})",
        **make_gap_row(certificate.gap, certificate.target),
        "Stored gap": f"{result.gap:.2e}",
        "Converged": "yes" if certificate.proven else "no",
    }
    click.echo(format_text_table(rows))
    sys.exit(0 if certificate.proven else EXIT_UNCONVERGED)


@main.command()
@click.argument("store")
@flags.input_argument
@flags.make_flags(option_groups.SampleOptions)
def validate(store: str, files: tuple[str, ...], **options: Any) -> None:
    """Score the model in STORE on the samples in INPUT.

    Prefer samples that the model was not fitted to. INPUT is read and preprocessed with the options of the
    fit, except for --period and any option given here.
    """
    from dcq_dask.cli.runner import report_warnings
    from dcq_dask.results.summary import format_text_table

    with report_warnings():
        validation = _open_single_result(store).validate(files, **flags.drop_unset_flags(options))
    comparison = "better" if validation.gain > 0 else "no better"
    rows = {
        "Samples": f"{validation.n_samples:,}",
        "Gain": f"{validation.gain:.3f} in log-density per value: {comparison} than independent variables",
        "Leading": f"the model explains {validation.leading_variance:.0%} of the variance of the samples' "
        "leading principal component",
        "Log-density": f"{validation.log_likelihood:.6g} per sample",
    }
    click.echo(format_text_table(rows))


@main.command()
@click.argument("store")
@flags.input_argument
@click.option(
    "--out",
    metavar="FILE",
    required=True,
    help="The file to write: .nc or .zarr for fields, .csv, .tsv or .parquet for a table, .npy for an array.",
)
@click.option(
    "--noise",
    type=flags.parse_number_or_string,
    metavar="NUMBER|FILE",
    help="The standard deviation of the errors in the observed values. A file gives one for each variable, "
    "or for each value. [default: 0]",
)
@click.option(
    "--aggregate",
    "aggregates",
    multiple=True,
    callback=flags.parse_assignments,
    metavar="NAME=FILE",
    help="Also estimate the sum with the weights in FILE: a map, or a table of names and weights. With "
    "several fields, write NAME=FIELD=FILE.",
)
@click.option(
    "--calibration", metavar="FILE", help="Complete held-out samples that calibrate the deviations."
)
@click.option(
    "--parameter-uncertainty/--no-parameter-uncertainty",
    default=None,
    help="Include the errors of the estimated means, seasonal cycle and trend. [default: unless the fit had "
    "a given alpha and no anomalies, trend or confounds]",
)
@flags.overwrite_option
@flags.make_flags(option_groups.SampleOptions)
@flags.cluster_options
def impute(store: str, files: tuple[str, ...], out: str, **options: Any) -> None:
    """Impute the missing values in INPUT with the model in STORE.

    INPUT is read with the options of the fit, except for --period and any option given here. Each value's
    standard deviation is written too: to a second variable in NetCDF or Zarr, and otherwise to a second file
    such as filled.std.csv. Pass several fields as NAME=FILE. Large fields are processed one chunk at a time.
    """
    from dcq_dask.cli.impute import impute_to_file
    from dcq_dask.cli.runner import run_on_cluster
    from dcq_dask.results.summary import format_text_table

    result = _open_single_result(store)
    keywords = flags.drop_unset_flags(options)
    rows = run_on_cluster(impute_to_file, result, files, out, start_local_cluster=False, **keywords)
    click.echo(format_text_table(rows))


@main.command()
@click.argument("store")
@click.argument("file")
@flags.overwrite_option
def export(store: str, file: str, overwrite: bool) -> None:
    """Write the result in STORE to FILE.

    The suffix of FILE selects the content:

    \b
    - .csv, .tsv, .parquet: the edges
    - .nodes.csv and so on: each variable's degree, community and other measures
    - .nc: those measures on the input's grid
    - .graphml: the graph
    - .mtx, .npz: the precision matrix
    - .nii.gz: for a scan, an image of the degree
    - .strength.nii.gz: for a scan, an image of the named measure
    """
    dcq_dask.export(store, file, overwrite=overwrite)


@main.command()
@click.argument("store")
@click.option("--out", metavar="FILE.html", required=True, help="The HTML file to write.")
@flags.overwrite_option
@click.option("--intervals", metavar="FILE", help="The table of edge intervals that `dcq bootstrap` wrote.")
def report(store: str, out: str, overwrite: bool, intervals: str | None) -> None:
    """Write an HTML report of the result in STORE, which opens offline."""
    dcq_dask.report(store, out, overwrite=overwrite, intervals=intervals)
