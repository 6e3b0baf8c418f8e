"""A scheduler on this node, with its workers as SLURM jobs, until Ctrl-C. It needs dask-jobqueue.

The nodes must share this Python environment and the folder of certificates.
"""

import threading
from contextlib import suppress
from pathlib import Path

import click
from dask_jobqueue import SLURMCluster
from distributed import Security


def security(certificates: Path) -> Security:
    files = {
        f"tls_{role}_{kind}": str(certificates / role / f"{kind}.pem")
        for role in ("scheduler", "worker", "client")
        for kind in ("cert", "key")
    }
    return Security(require_encryption=True, tls_ca_file=str(certificates / "client" / "ca.pem"), **files)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument(
    "certificates", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)
@click.option("--jobs", default=4, help="Workers, one to a job.")
@click.option("--cores", default=16)
@click.option("--memory", default="64GB")
@click.option("--walltime", default="04:00:00")
@click.option("--queue")
@click.option("--account")
@click.option("--interface", help="The network to use, such as ib0.")
@click.option("--scheduler-file", default="scheduler.json", help="Where to write the scheduler's address.")
def main(certificates: Path, jobs: int, scheduler_file: str, **resources: str) -> None:
    with SLURMCluster(
        processes=1,  # A refinement uses all of one worker's cores and memory.
        protocol="tls://",
        security=security(certificates),
        scheduler_options={
            "dashboard_address": "127.0.0.1:8787",
            "scheduler_file": scheduler_file,
            "preload": "dcq_dask.viz.dashboard",
        },
        worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
        **resources,
    ) as cluster:
        cluster.scale(jobs=jobs)
        with suppress(KeyboardInterrupt):
            click.echo(f"Waiting for SLURM to start {jobs} workers.")
            cluster.wait_for_workers(jobs)
            click.echo(f"Ready: dcq fit INPUT --scheduler-file {scheduler_file} ...")
            threading.Event().wait()


if __name__ == "__main__":
    main()
