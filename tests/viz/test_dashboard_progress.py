"""Test in a browser what the dashboard shows while jobs wait, search, sweep and lose workers."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client
from playwright.sync_api import expect

import dcq_dask as dcq
from dcq_dask.viz.dashboard import install_page, style
from tests.conftest import run_command
from tests.viz.test_dashboard import get_source_data
from workflows.processes import DCQ, Processes, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dashboard-progress")]
WIDTHS = (400, 800, 1440)
SAMPLES = dcq.datasets.smooth_field(200, 400)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        processes.start_scheduler()
        processes.start_worker()
        processes.start_worker()
        with Client(processes.address, set_as_default=False) as client:
            client.wait_for_workers(2)
            yield SimpleNamespace(client=client, processes=processes)


@pytest.fixture
def page(browser_page, cluster):
    browser_page.goto(install_page(cluster.client))
    return browser_page


def assert_visible_at_all_widths(page, text, screenshot_directory):
    """Check that `text` is shown within the viewport's width, and save a screenshot at each width."""
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 1300})
        element = page.get_by_text(text).filter(visible=True).first
        expect(element).to_be_visible()
        wait_until(lambda: (box := element.bounding_box()) and box["x"] + box["width"] <= width)  # noqa: B023
        page.screenshot(path=screenshot_directory / f"{width}.png")


def assert_status_is_red(page, status):
    red = ", ".join(map(str, bytes.fromhex(style.RED[1:])))
    expect(page.get_by_role("status")).to_have_text(status)
    expect(page.get_by_role("status")).to_have_css("color", f"rgb({red})")


@contextmanager
def pause_job(run_job, pattern):
    """Run `run_job(listener)` on a thread, and hold it in the event after the one that matches `pattern`."""
    has_matched = threading.Event()
    can_resume = threading.Event()

    def pause_after_match(event):
        if has_matched.is_set():
            can_resume.wait()
        elif re.search(pattern, str(event)):
            has_matched.set()

    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(run_job, pause_after_match)
        try:
            yield
        finally:
            can_resume.set()
        pending.result(200)


def run_search(**options):
    return dcq.fit(dcq.datasets.chain(200, 60), "ebic", **options)


def run_path(**options):
    return dcq.path(SAMPLES, [0.8, 0.7, 0.6], **options)


def run_joint(**options):
    return dcq.fit_joint({"a": SAMPLES[:100, :40], "b": SAMPLES[100:, :40]}, **options)


def run_em(**options):
    is_missing = np.random.default_rng(0).random((200, 40)) < 0.1
    return dcq.fit(np.where(is_missing, np.nan, SAMPLES[:, :40]), 0.3, missing="em", **options)


def run_compare(**options):
    return dcq.compare({"a": SAMPLES[:100, :40], "b": SAMPLES[100:, :40]}, alpha=0.3, **options)


def run_bootstrap(**options):
    return dcq.bootstrap_edges(dcq.fit(SAMPLES[:, :10], 0.3), SAMPLES[:, :10], n_resamples=100, **options)


@pytest.mark.parametrize(
    ("run_job", "pattern"),
    [
        (run_search, r"Candidate \d+ of at most \d+: alpha"),
        (run_path, r"Fit 2 of 3: alpha 0\.7"),
        (run_joint, r"Candidate 2 of at most \d+: alpha .*, beta"),
        (run_em, r"EM iteration 2 of at most"),
        (run_compare, r"Batch of permutations 1 of 32"),
        (run_bootstrap, r"Resample \d+ of \d+"),
    ],
)
def test_each_kind_of_job_shows_its_step(page, cluster, tmp_path, run_job, pattern):
    with pause_job(lambda listener: run_job(client=cluster.client, progress=listener), pattern):
        assert_visible_at_all_widths(page, re.compile(pattern), tmp_path)
        expect(page.get_by_role("status")).to_have_text("Running")
        if run_job is run_joint:
            assert get_source_data(page, "evaluated")["alpha"]


def test_impute_command_is_listed_and_reports_its_steps(page, cluster, tmp_path):
    dcq.fit(SAMPLES, 0.5, store=tmp_path / "run")
    np.save(tmp_path / "query.npy", np.where(np.eye(3, 400), np.nan, SAMPLES[:3]))
    arguments = tmp_path / "run", tmp_path / "query.npy", "--out", tmp_path / "filled.npy"
    outcome = run_command("impute", *arguments, "--scheduler", cluster.processes.address)
    assert "Pattern of missing values 3 of 3" in outcome.stderr
    assert_visible_at_all_widths(page, "400 variables, filling missing values", tmp_path)
    expect(page.get_by_role("status")).to_have_text("Finished")


def test_spread_fit_shows_each_worker_and_marks_a_lost_one(page, cluster, tmp_path):
    third_worker = cluster.processes.start_worker()
    cluster.client.wait_for_workers(3)

    def kill_worker(event):
        if (event.stage, event.iteration) == ("refine", 3):
            third_worker.kill()

    assert dcq.fit(SAMPLES, 0.4, refine="spread", client=cluster.client, progress=kill_worker).converged
    expect(page.get_by_role("status")).to_have_text("Converged")
    expect(page.locator(".worker")).to_have_count(2)
    expect(page.locator(".worker").last).to_contain_text(
        re.compile(r"to 400: computing.*communicating.*waiting")
    )
    assert get_source_data(page, "workers")["color"] == [style.RED]
    assert_visible_at_all_widths(page, re.compile(r"Worker .* has left after"), tmp_path)


def test_jobs_without_a_result_are_red_and_the_selection_survives_a_reload(page, cluster, tmp_path):
    np.save(tmp_path / "x.npy", SAMPLES)
    options = "--alphas", "0.3,0.2", "--max-degree", 0.5, "--scheduler", cluster.processes.address
    assert run_command("path", tmp_path / "x.npy", "--out", tmp_path / "path", *options).exit_code == 3
    assert_status_is_red(page, "Not converged")
    wide_samples = dcq.datasets.chain(30, 40_000)
    dcq.dry_run(wide_samples, 0.9, screen=False, refine="single", client=cluster.client)
    assert_status_is_red(page, "Not enough memory")

    page.get_by_role("combobox").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    assert_status_is_red(page, "Not converged")
    page.reload()
    assert_status_is_red(page, "Not converged")
    assert_visible_at_all_widths(page, "Ends early", tmp_path)


def test_submitted_job_is_listed_once_while_it_waits_and_runs(browser_page, tmp_path):
    with Processes(tmp_path) as processes, ThreadPoolExecutor(1) as pool:
        processes.start_scheduler()
        with Client(processes.address, set_as_default=False) as client:
            browser_page.goto(install_page(client))
            pending = pool.submit(dcq.submit, SAMPLES, 0.5, client=client, store=tmp_path / "run")
            expect(browser_page.get_by_role("status")).to_have_text("Waiting for a worker")
            assert_visible_at_all_widths(browser_page, "400 variables", tmp_path)
            processes.start_worker()
            submission = pending.result(60)
        assert submission.result(60).converged
        expect(browser_page.get_by_role("status")).to_have_text("Converged")
        expect(browser_page.get_by_text("Job 1, begun").filter(visible=True)).to_have_count(1)
        expect(browser_page.get_by_role("combobox")).to_be_hidden()


def test_command_that_is_cancelled_while_it_waits_exits(browser_page, tmp_path):
    np.save(tmp_path / "x.npy", SAMPLES)
    with Processes(tmp_path) as processes:
        processes.start_scheduler()
        with Client(processes.address, set_as_default=False) as client:
            browser_page.goto(install_page(client))
        options = "--alpha", 0.5, "--latent", "auto", "--out", "run", "--scheduler", processes.address
        command = processes.start(*DCQ, "fit", "x.npy", *options)
        expect(browser_page.get_by_role("status")).to_have_text("Waiting for a worker")
        assert dcq.cancel(tmp_path / "run")
        assert command.wait(30) == 1
        assert_status_is_red(browser_page, "Cancelled")
        assert_visible_at_all_widths(browser_page, "alpha 0.5, with a search for mu", tmp_path)
