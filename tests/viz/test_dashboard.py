"""Test the dashboard page at /dcq in a browser, against the summary that the command line prints."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client
from playwright.sync_api import expect

import dcq_dask as dcq
from dcq_dask.core.events import Event, JobStarted, PartitionPlanned
from dcq_dask.viz.dashboard import install_page
from dcq_dask.viz.dashboard.state import JobState
from dcq_dask.viz.dashboard.treemap import ASPECT_RATIO, compute_treemap
from tests.conftest import GET_BOKEH_MODEL, parse_summary, run_command
from workflows.processes import DCQ, Processes, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dashboard")]
expect.set_options(timeout=30_000)
# Three independent fields, so that the thresholded graph has three components.
SAMPLES = np.hstack([dcq.datasets.smooth_field(200, 250, seed=seed) for seed in range(3)])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A two-worker cluster with a dashboard prefix, whose scheduler does not preload the page."""
    directory = tmp_path_factory.mktemp("cluster")
    with Processes(directory) as processes:
        processes.start_scheduler("--dashboard-prefix", "/behind/a/proxy")
        processes.start_worker()
        processes.start_worker()
        np.save(directory / "x.npy", SAMPLES)
        with Client(processes.address, set_as_default=False) as client:
            client.wait_for_workers(2)
            yield SimpleNamespace(
                client=client, options=[directory / "x.npy", "--scheduler", processes.address]
            )


@pytest.fixture
def page(browser_page, cluster):
    browser_page.goto(install_page(cluster.client))
    return browser_page


def get_source_data(page, name):
    """Return the columns of the Bokeh data source `name`, as the browser has them."""
    return page.evaluate(f"{GET_BOKEH_MODEL}('{name}').data")


def assert_page_shows(page, status, rows, names):
    for name in names:
        expect(page.get_by_role("row", name=f"{name} {rows[name]}", exact=True)).to_be_visible()
    expect(page.get_by_role("status")).to_have_text(status)


def test_status_and_summary_match_the_command_line(page, cluster, tmp_path):
    def run_job(command, store, *options):
        return run_command(command, *cluster.options, "--out", tmp_path / store, *options)

    rows = parse_summary(run_job("fit", "a", "--alpha", 0.45).stdout)
    assert_page_shows(page, "Converged", rows, ["Edges", "Proven gap", "Objective", "Time"])
    result = dcq.open_result(tmp_path / "a")
    assert result.labels.max() > 0
    assert get_source_data(page, "certificate")["gap"] == [result.gap]
    assert get_source_data(page, "gaps")["gap"][-1] == pytest.approx(result.gap)
    assert set(get_source_data(page, "blocks")["state"]) == {"Proven"}

    rows = parse_summary(run_command("check", tmp_path / "a", *cluster.options).stdout)
    assert_page_shows(page, "Converged", rows, ["Proven gap"])
    rows = parse_summary(run_job("fit", "b", "--alpha", 0.3, "--max-iter", 2, "--levels", 1).stdout)
    assert_page_shows(page, "Not converged (max_iter)", rows, rows.keys() & {"Edges", "Proven gap", "Gap"})
    assert set(get_source_data(page, "blocks")["state"]) == {"Unfinished"}
    assert run_job("fit", "c", "--alpha", 0).exit_code == 2
    expect(page.get_by_role("status")).to_have_text("Failed")
    run_job("fit", "d", "--alpha", 0.45, "--dry-run")
    assert_page_shows(page, "Planned", {"Dry run": "nothing was solved"}, ["Dry run"])

    run_job("path", "e", "--alphas", "0.7,0.6")
    for path_result in dcq.open_path(tmp_path / "e"):
        row_text = f"Alpha {path_result.alpha} {path_result.n_edges:,} edges"
        expect(page.get_by_role("row", name=row_text)).to_be_visible()
    rows = parse_summary(
        run_job("joint", "f", "--groups", "window:100", "--alpha", 0.5, "--beta", 0.1).stdout
    )
    assert_page_shows(page, "Converged", rows, ["Penalty", "Edges", "Shared", "Proven gap"])
    assert sum(get_source_data(page, "blocks")["size"]) <= SAMPLES.shape[1]
    rows = parse_summary(run_job("fit", "g", "--alpha", 0.5, "--refine", "spread").stdout)
    assert_page_shows(page, "Converged", rows, ["Edges", "Proven gap"])


def test_selected_alpha_is_shown_and_legend_is_below_the_plot(page, cluster):
    result = dcq.fit(dcq.datasets.chain(100, 20), "ebic", client=cluster.client)
    assert_page_shows(page, "Converged", result.summary(), ["Alpha"])
    assert get_source_data(page, "selected")["alpha"] == [result.alpha]
    assert get_source_data(page, "evaluated")["score"] == result.selection.curve.score.tolist()
    find_legend_positions = """[...Bokeh.documents[0].all_models].flatMap(model =>
        ['center', 'below'].filter(side => model[side]?.some?.(child => child.type == 'Legend')))"""
    assert page.evaluate(find_legend_positions) == ["below"]


def test_concurrent_jobs_have_separate_statuses_when_one_is_cancelled(page, cluster, tmp_path):
    resume_event = threading.Event()

    def block_at_planning(event):
        if event.stage == "plan":
            resume_event.wait(60)

    def run_fit(store):
        return dcq.fit(
            SAMPLES, 0.5, client=cluster.client, store=tmp_path / store, progress=block_at_planning
        )

    def locate_job_option(store):
        return page.locator("option", has_text=f", {store}:")

    with ThreadPoolExecutor(2) as pool:
        completed = pool.submit(run_fit, "completed")
        cancelled = pool.submit(run_fit, "cancelled")
        for store in ("completed", "cancelled"):
            expect(locate_job_option(store)).to_contain_text("Running")
        dcq.cancel(tmp_path / "cancelled")
        resume_event.set()
    assert isinstance(cancelled.exception(), dcq.JobError)
    assert dcq.job_status(tmp_path / "cancelled").state == "cancelled"
    for store, status in (("cancelled", "Cancelled"), ("completed", "Converged")):
        expect(locate_job_option(store)).to_contain_text(re.compile(rf"\d\d:\d\d:\d\d.*{status}"))
        page.get_by_role("combobox").select_option(label=locate_job_option(store).text_content())
        expect(page.get_by_role("status")).to_have_text(status)
    assert_page_shows(page, "Converged", completed.result().summary(), ["Proven gap"])


def test_status_reports_no_job_no_worker_interrupt_and_lost_scheduler(browser_page, tmp_path):
    page = browser_page
    status = page.get_by_role("status")
    np.save(tmp_path / "x.npy", SAMPLES[:, :30])
    with Processes(tmp_path) as processes:
        scheduler = processes.start_scheduler("--preload", "dcq_dask.viz.dashboard")
        with Client(processes.address, set_as_default=False) as client:
            page.goto(client.dashboard_link.replace("/status", "/dcq"))
            page.get_by_text("No fit has started").wait_for()
            worker = processes.start_worker()
            dcq.fit(tmp_path / "x.npy", 0.5, client=client, store=tmp_path / "s")
        worker.kill()
        command = *DCQ, "fit", "x.npy", "--alpha", 0.5, "--scheduler", processes.address, "--out"
        overwriting_fit = processes.start(*command, tmp_path / "s", "--overwrite")
        expect(status).to_have_text("Waiting for a worker")
        overwriting_fit.send_signal(signal.SIGINT)
        expect(status).to_have_text("Interrupted")
        page.get_by_role("combobox").select_option(index=2)
        expect(status).to_have_text("Converged")
        page.get_by_role("combobox").select_option(index=0)
        processes.start(*command, "other")
        expect(status).to_have_text("Waiting for a worker")
        scheduler.kill()
        expect(status).to_have_text("Unknown: the scheduler has gone")


def test_page_updates_during_a_fit_on_a_local_cluster(browser_page, tmp_path):
    page = browser_page
    with Processes(tmp_path) as processes:
        options = "--anomalies", "monthly", "--alpha", 0.5, "--tol", 1e-8, "--levels", 1, "--out", "wind.zarr"
        fit = processes.start(*DCQ, "fit", dcq.datasets.WIND_FILE, *options)
        page.goto(wait_until(lambda: re.search(r"Dashboard: (\S+)\n", processes.read_log(fit)))[1])
        page.wait_for_function(
            f"window.Bokeh?.documents.length && {GET_BOKEH_MODEL}('gaps').data.gap.length > 7",
            timeout=120_000,
        )
        page.get_by_text("about ").wait_for()
        live_gaps, live_statuses = page.evaluate(
            f"[{GET_BOKEH_MODEL}('gaps').data.gap, {GET_BOKEH_MODEL}('blocks').data.state]"
        )
        page.screenshot(path=os.environ.get("DCQ_SCREENSHOT", tmp_path / "page.png"))
        assert fit.wait(120) == 0
    page.get_by_text("This page has lost the scheduler").wait_for()
    result = dcq.open_result(tmp_path / "wind.zarr")
    assert_page_shows(page, "Converged", result.summary(), ["Edges", "Proven gap"])
    assert page.evaluate(f"{GET_BOKEH_MODEL}('partition').data_source.data.image[0].length") == 10_512
    assert "Refining" in live_statuses
    assert len(live_gaps) < len(get_source_data(page, "gaps")["gap"])
    assert max(get_source_data(page, "blocks")["size"]) == np.bincount(result.labels).max()


@pytest.mark.parametrize(
    ("link", "prefix", "expected"),
    [
        ("http://127.0.0.1:8787/status", "", "http://127.0.0.1:8787/dcq"),
        ("http://127.0.0.1/proxy/8787/status?token=a/b", "", "http://127.0.0.1/proxy/8787/dcq?token=a/b"),
        ("http://127.0.0.1/dask/status?token=a", "/dask", "http://127.0.0.1/dask/dcq?token=a"),
    ],
)
def test_page_url_preserves_prefix_and_query_string(link, prefix, expected):
    assert install_page(SimpleNamespace(dashboard_link=link, run_on_scheduler=lambda _: prefix)) == expected


def test_treemap_areas_are_proportional_to_block_sizes():
    sizes = {"0": 90, "0.0": 50, "0.1": 40, "0.1.0": 15, "0.1.1": 25, "1": 7, "2": 3}
    leaves, parents = compute_treemap(sizes)
    areas = {tile.name: (tile.right - tile.left) * (tile.top - tile.bottom) for tile in leaves + parents}
    assert areas == pytest.approx({name: ASPECT_RATIO * size / 100 for name, size in sizes.items()})
    assert {tile.name for tile in parents} == {"0", "0.1"}


def estimate_remaining_seconds(block_sizes, ends_with_solve=True, is_last_solve=True):
    job = JobState(JobStarted("a fit", "", "client", ends_with_solve))
    job.apply_event(PartitionPlanned(block_sizes, 1e-6, [], None, False, is_last_solve))
    for iteration in range(1, 21):  # The gap reaches its target in iteration 50, after 300 more seconds.
        gap = 10.0 ** (-6 * (iteration / 50) ** 0.6)
        job.apply_event(Event("refine", "0", 100, iteration, 10.0 * iteration, gap, target=1e-6))
    return job.estimate_remaining_seconds()


def test_remaining_time_is_extrapolated_from_convergence_rate():
    assert 150 <= estimate_remaining_seconds({"0": 100, "1": 5}) <= 600


def test_remaining_time_is_hidden_while_other_work_remains():
    assert estimate_remaining_seconds({"0": 100, "1": 90}) is None
    assert estimate_remaining_seconds({"0": 100}, ends_with_solve=False) is None
    assert estimate_remaining_seconds({"0": 100}, is_last_solve=False) is None
