"""The solvers that the benchmark compares, and the installation of each peer in a separate environment."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

RUNNER_DIRECTORY = Path(__file__).parent / "runners"
INSTALL_DIRECTORY = Path(__file__).parents[2] / "build" / "peers"
FIT_SOLVER = "dcq-dask"
FUNCTION_SOLVER = "graphical_lasso"
CORE_COUNT = len(os.sched_getaffinity(0))
_SERVER_SCRIPT = str(RUNNER_DIRECTORY / "serve.py")


@dataclass(frozen=True)
class Solver:
    """The command line of a solver's runner, and the settings at which it is timed."""

    name: str
    command: tuple[str, ...]
    initial_tolerance: float | None  # The start of the search for a tolerance. None if there is no search.
    thread_counts: tuple[int, ...]
    options: tuple[str, ...] = ()  # Arguments that follow those of the problem.


def make_fit_solver(name: str = FIT_SOLVER, thread_count: int = CORE_COUNT, **options: object) -> Solver:
    """Return the solver that calls `dcq.fit` on the samples, with these `options`."""
    encoded_options = json.dumps(options | {"n_threads": thread_count})
    return Solver(name, (sys.executable, _SERVER_SCRIPT, "dcq"), None, (thread_count,), (encoded_options,))


def make_function_solver() -> Solver:
    """Return the solver that calls `dcq.graphical_lasso` on the correlation matrix, like the peers."""
    return Solver(FUNCTION_SOLVER, (sys.executable, _SERVER_SCRIPT, "function"), None, (CORE_COUNT,))


def get_peer_python(name: str) -> Path:
    """Return the path of the Python interpreter in the environment of the peer `name`."""
    return INSTALL_DIRECTORY / name / "bin" / "python"


def _make_python_peer(
    name: str, runner_name: str, initial_tolerance: float | None, thread_counts: tuple[int, ...]
) -> Solver:
    command = (str(get_peer_python(name)), _SERVER_SCRIPT, runner_name)
    return Solver(name, command, initial_tolerance, tuple(dict.fromkeys(thread_counts)))


_GLASSOFAST_COMMAND = (
    str(INSTALL_DIRECTORY / "glassoFast" / "bin" / "Rscript"),
    str(RUNNER_DIRECTORY / "glassofast.R"),
)
PEERS = {
    peer.name: peer
    for peer in [
        Solver("glassoFast", _GLASSOFAST_COMMAND, 1e-1, (1,)),
        _make_python_peer("pyhuge", "pyhuge", None, (CORE_COUNT, 1)),
        _make_python_peer("skggm", "skggm", 1e-1, (CORE_COUNT, 1)),
        _make_python_peer("scikit-learn", "sklearn", 1.0, (1, CORE_COUNT)),
        _make_python_peer("GGLasso", "gglasso", 1e-3, (CORE_COUNT,)),
    ]
}


def _list_install_commands(name: str) -> list[list[str]]:
    prefix = str(INSTALL_DIRECTORY / name)
    conda = shutil.which("micromamba") or shutil.which("mamba") or "conda"
    conda_create = [conda, "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge"]
    pip_install = [f"{prefix}/bin/python", "-m", "pip", "install"]
    if name == "glassoFast":
        return [[*conda_create, "r-base", "r-glassofast"]]
    if name == "skggm":
        build_tools = ["python=3.11", "pip", "numpy<2", "scipy", "cython<3", "setuptools<70", "wheel"]
        linker_flags = f"LDFLAGS=-L{prefix}/lib -Wl,-rpath,{prefix}/lib"
        return [
            [*conda_create, *build_tools, "liblapack=*=*openblas"],
            ["env", linker_flags, *pip_install, "--no-deps", "--no-build-isolation", name],
        ]
    return [[sys.executable, "-m", "venv", prefix], [*pip_install, name]]


def install_solver(name: str) -> bool:
    """Install a peer unless it is installed, and return whether it is available.

    The installation's output is logged to a file in `INSTALL_DIRECTORY`.
    """
    marker_file = INSTALL_DIRECTORY / name / "installed"
    if not marker_file.exists():
        print(f"Installing {name}", flush=True)
        INSTALL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with (INSTALL_DIRECTORY / f"{name}.log").open("w") as log:
            try:
                for command in _list_install_commands(name):
                    subprocess.run(command, stdout=log, stderr=log, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"The installation of {name} failed: {error} See {log.name}.", flush=True)
                return False
        marker_file.touch()
    return True
