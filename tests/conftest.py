"""Fixtures, hooks and helpers that all tests share."""

import importlib
import os
import re
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import dask
import numpy as np
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from hypothesis import settings
from threadpoolctl import threadpool_limits

from dcq_dask import datasets
from dcq_dask.cli.commands import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Dask's self-monitoring uses a tenth of a core per idle cluster. Subprocesses inherit these settings.
os.environ |= {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
}
dask.config.refresh()

# A shell starts background jobs with SIGINT ignored. Subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
SOLVERS = ("auto", "sweep", "quic")
GET_BOKEH_MODEL = "Bokeh.documents[0].get_model_by_name"
BROWSER_EXECUTABLES = {"chromium": "chromium", "firefox": "firefox-esr"}
NO_REFERENCE = "The reference problems are not beside the checkout."
NO_UNSHARE = "This system does not let a user hide a folder from a process."


def run_command(*arguments):
    """Run the command line in this process, and return click's result."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _convert_skip_to_failure((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _convert_skip_to_failure((yield))


def _convert_skip_to_failure(report):
    """In CI, turn a skipped `report` into a failure, unless the missing requirement cannot be installed."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in (NO_REFERENCE, NO_UNSHARE):
            report.outcome = "failed"
            report.longrepr = f"In CI, no test that could run may be skipped. {reason}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _limit_blas_threads():
    """Limit BLAS to one thread: two processes run the tests, and BLAS threads busy-wait for a core."""
    import scipy.linalg  # noqa: F401

    with threadpool_limits(1):
        yield


@pytest.fixture
def samples():
    """60 samples of a smooth field with 40 variables."""
    return datasets.smooth_field(n=60, p=40)


@pytest.fixture(scope="session")
def client():
    """A client of a local cluster with two worker processes."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set({"distributed.worker.memory.monitor-interval": "1s"}):
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **loopback)
    with cluster, Client(cluster, set_as_default=False) as cluster_client:
        yield cluster_client


@pytest.fixture(scope="module")
def browsers():
    """A function that returns a browser by name, and launches it on first use.

    The scope is one module, because Playwright's event loop would interfere with other modules.
    """
    from playwright.sync_api import sync_playwright

    @cache
    def launch_browser(name):
        executable = shutil.which(os.environ.get(name.upper(), BROWSER_EXECUTABLES[name]))
        if not executable:
            pytest.skip(f"{BROWSER_EXECUTABLES[name]} is not on the PATH. Set {name.upper()} to its path.")
        channel = "moz-firefox" if name == "firefox" else None
        return getattr(playwright, name).launch(executable_path=executable, channel=channel)

    with sync_playwright() as playwright:
        yield launch_browser


@pytest.fixture
def browser_page(browsers, request):
    """A headless page, on which any script error or request beyond loopback fails the test."""
    errors = []

    def reject_request(route):
        errors.append(route)
        route.abort()

    browser = browsers(getattr(request, "param", "chromium"))
    with browser.new_context(viewport={"width": 1340, "height": 1150}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), reject_request)
        yield page
    assert not errors


def parse_summary(output):
    """Parse the summary that the command line prints into a dict of values by row label."""
    return {line[:11].strip(): line[12:] for line in output.splitlines()}


@pytest.fixture(scope="session")
def reference():
    """A function that imports a module of real problems or independent checks from ../shared/reference."""
    if not (SHARED_DIRECTORY / "reference").is_dir():
        pytest.skip(NO_REFERENCE)
    sys.path.append(str(SHARED_DIRECTORY / "reference"))
    return importlib.import_module


@pytest.fixture
def rng():
    """A new seeded generator for each test, so that no test depends on the order of execution."""
    return np.random.default_rng(1)
