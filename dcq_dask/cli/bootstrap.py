"""The subcommand `dcq bootstrap`."""

from typing import Any

import click

import dcq_dask
from dcq_dask.cli import flags
from dcq_dask.core.options import ResamplingOptions


@click.command()
@click.argument("store")
@flags.input_argument
@click.option(
    "--out",
    metavar="FILE",
    required=True,
    help="The table of edge intervals to write, such as out.csv. The stability goes to out.stability.csv.",
)
@flags.overwrite_option
@click.option("--n-resamples", type=int, help="The number of resamples. [default: 1000]")
@click.option("--level", type=float, help="The coverage of the intervals. [default: 0.95]")
@click.option(
    "--blocks",
    type=int,
    metavar="LENGTH",
    help="Draw this many consecutive samples together. [default: a length that suits the autocorrelation]",
)
@flags.make_flags(ResamplingOptions)
@flags.cluster_options
def bootstrap(store: str, files: tuple[str, ...], out: str, overwrite: bool, **options: Any) -> None:
    """Refit the result in STORE to resamples of INPUT, for edge intervals and stability.

    INPUT must be the input of the fit, and is read with the same options. To show the intervals, pass the
    table to `dcq report --intervals`.
    """
    from dcq_dask.api.export import write_table
    from dcq_dask.cli.runner import run_on_cluster
    from dcq_dask.cli.table_outputs import list_input_files, open_table_outputs
    from dcq_dask.store.reader import resolve_result

    result = resolve_result(store)
    input_files = [*result.sources, *list_input_files(files, options)]
    with open_table_outputs(out, "stability", input_files, overwrite) as (edges_path, stability_path):
        output = run_on_cluster(dcq_dask.bootstrap_edges, result, files, **flags.drop_unset_flags(options))
        write_table(output.edges, edges_path)
        write_table(output.stability.reset_index(), stability_path)
    click.echo(output)
