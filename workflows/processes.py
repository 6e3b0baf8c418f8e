"""A cluster of real `dask scheduler` and `dask worker` processes on loopback, for studies and tests."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

DASK = [sys.executable, "-m", "dask"]
DCQ = [sys.executable, "-m", "dcq_dask"]


def wait_until(condition: Callable[[], Any], timeout: float = 120) -> Any:
    """Poll `condition`, and return its first truthy value. Raise `TimeoutError` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after timeout={timeout} s.")
        time.sleep(0.02)
    return value


class Processes:
    """A context manager that starts subprocesses, and kills them all on exit.

    Each subprocess runs in `directory`, writes a log file there, and has the extra `environment` variables.
    """

    def __init__(self, directory: Path, **environment: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.scheduler_file = directory / "scheduler.json"
        self.environment = os.environ | environment
        self.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.started: list[subprocess.Popen] = []

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.started:
            process.kill()
            process.wait()

    def start(self, *command: Any, **environment: str) -> subprocess.Popen:
        """Start `command`, whose arguments are converted to strings, with extra `environment` variables."""
        arguments = [str(argument) for argument in command]
        with (self.directory / f"{len(self.started)}.log").open("w") as log:
            process = subprocess.Popen(
                arguments, cwd=self.directory, stdout=log, stderr=log, env=self.environment | environment
            )
        self.started.append(process)
        return process

    def read_log(self, process: subprocess.Popen) -> str:
        """Return what `process` has written to stdout and stderr so far."""
        return (self.directory / f"{self.started.index(process)}.log").read_text()

    def start_scheduler(
        self, *options: Any, command: Sequence[Any] = (*DASK, "scheduler")
    ) -> subprocess.Popen:
        """Start a scheduler on a free port, wait until it listens, and set `self.address`."""
        self.scheduler_file.unlink(missing_ok=True)
        loopback = ["--host", "127.0.0.1", "--port", 0, "--dashboard-address", "127.0.0.1:0"]
        process = self.start(*command, *loopback, "--scheduler-file", self.scheduler_file, *options)
        wait_until(lambda: self.scheduler_file.exists() and self.scheduler_file.read_text().endswith("}"))
        self.address = json.loads(self.scheduler_file.read_text())["address"]
        return process

    def start_worker(
        self, command: Sequence[Any] = (*DASK, "worker"), threads: int = 1, **environment: str
    ) -> subprocess.Popen:
        """Start a worker for the latest scheduler. It has no nanny to restart it if it is killed."""
        loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        resources = ["--nthreads", threads, "--no-nanny", "--memory-limit", "4GB"]
        return self.start(*command, self.address, *loopback, *resources, **environment)
