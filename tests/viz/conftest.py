"""Fixtures for the tests of the HTML report."""

import pytest

import dcq_dask as dcq


@pytest.fixture
def open_report(browser_page, tmp_path):
    """A function that writes the report of a result, loads it in the browser, and returns the page."""

    def load_report(result, **options):
        dcq.report(result, tmp_path / "r.html", overwrite=True, **options)
        browser_page.goto((tmp_path / "r.html").as_uri())
        browser_page.wait_for_selector("body[data-ready]")
        return browser_page

    return load_report
