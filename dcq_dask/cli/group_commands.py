"""The subcommands for several groups of samples: `dcq joint` and `dcq compare`."""

from contextlib import nullcontext
from typing import Any

import click

import dcq_dask
from dcq_dask.cli import flags
from dcq_dask.cli.output import print_result_and_exit
from dcq_dask.core import options as option_groups

_groups_option = click.option(
    "--groups",
    metavar="COLUMN|RULE",
    help="The column of group labels, or a rule: season, month, year, or windows such as window:5y. "
    "[default: each INPUT is a group]",
)
_fit_options = flags.make_flags(
    option_groups.SampleOptions, option_groups.PreparationOptions, option_groups.SolverOptions
)


def _parse_number_list(
    _context: click.Context, _parameter: click.Parameter, value: str | None
) -> list[float | str] | None:
    """Split a comma-separated flag value. Items that are not numbers are left for the library to reject."""
    if not value:
        return None
    return [flags.parse_number_or_string(item) for item in value.split(",")]


@click.command()
@flags.input_argument
@_groups_option
@click.option("--out", metavar="STORE", required=True, help="The Zarr store to write.")
@flags.overwrite_option
@click.option(
    "--alpha", type=float, help="The penalty on each edge. [default: selected by held-out likelihood]"
)
@click.option(
    "--beta",
    type=float,
    help="The penalty that couples the groups. [default: selected by held-out likelihood]",
)
@click.option(
    "--penalty",
    type=click.Choice(["group", "fused"]),
    help="group favors the same edges in all groups, and fused the same values in consecutive groups. "
    "[default: group]",
)
@click.option(
    "--weights", callback=_parse_number_list, help="The weight of each group, such as 1,2. [default: all 1]"
)
@flags.make_flags(option_groups.WeightingOptions)
@_fit_options
@flags.cluster_options
def joint(files: tuple[str, ...], out: str, **options: Any) -> None:
    """Jointly fit one network per group of samples.

    Each group's result is a store of its own: STORE/points/0, STORE/points/1 and so on.
    """
    from dcq_dask.cli.runner import run_on_cluster

    result = run_on_cluster(dcq_dask.fit_joint, files, store=out, **flags.drop_unset_flags(options))
    print_result_and_exit(result, out)


@click.command()
@flags.input_argument
@_groups_option
@click.option(
    "--out",
    metavar="FILE",
    help="The table of edge tests to write, such as out.csv. The variable tests then go to out.nodes.csv.",
)
@flags.overwrite_option
@click.option("--permutations", type=int, help="The number of permutations. [default: 200]")
@click.option(
    "--blocks",
    metavar="LENGTH|COLUMN",
    help="Permute contiguous blocks of LENGTH samples, or the samples that share a label in COLUMN. "
    "[default: a length that suits the autocorrelation]",
)
@click.option(
    "--alpha",
    type=float,
    help="The penalty of the network fitted to both groups. [default: selected by held-out likelihood]",
)
@click.option("--fdr", type=float, help="The significance level and false discovery rate. [default: 0.05]")
@_fit_options
@flags.cluster_options
def compare(
    files: tuple[str, ...], out: str | None, overwrite: bool, blocks: str | None, **options: Any
) -> None:
    """Test whether two groups' networks differ, and at which variables and edges."""
    from dcq_dask.api.export import write_table
    from dcq_dask.cli.runner import run_on_cluster
    from dcq_dask.cli.table_outputs import list_input_files, open_table_outputs

    options["blocks"] = int(blocks) if blocks and blocks.isdigit() else blocks
    outputs = (
        open_table_outputs(out, "nodes", list_input_files(files, options), overwrite)
        if out
        else nullcontext()
    )
    with outputs as paths:
        comparison = run_on_cluster(dcq_dask.compare, files, **flags.drop_unset_flags(options))
        if paths:
            edges_path, variables_path = paths
            write_table(comparison.edges, edges_path)
            write_table(comparison.variables.reset_index(), variables_path)
    click.echo(comparison)
