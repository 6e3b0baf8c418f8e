"""Helpers for the browser tests of the HTML report."""

import warnings

import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets

in_both_browsers = pytest.mark.parametrize("browser_page", ["chromium", "firefox"], indirect=True)


def fit_without_warnings(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return dcq.fit(*arguments, **options)


def get_table_rows(page, table):
    return page.locator(f"{table} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def type_query(page, query):
    """Replace the text of the search box, with one key press per character."""
    search_box = page.get_by_label("Find a variable")
    search_box.click()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.press("Backspace")
    search_box.press_sequentially(query)
    return search_box


def submit_query(page, query):
    """Submit `query`, and return the locator of the heading that describes the selected variable."""
    type_query(page, query)
    page.keyboard.press("Enter")
    return page.locator("#selection")


def get_bounding_box(page, selector):
    element = page.locator(selector).first
    element.scroll_into_view_if_needed()
    return element.bounding_box()


def click_on_map(page, x_fraction, y_fraction, figure="#map-1"):
    """Click relative to the map's bottom left corner, and return the locator of the selection heading."""
    box = get_bounding_box(page, f"{figure} svg svg image")
    page.mouse.click(box["x"] + x_fraction * box["width"], box["y"] + (1 - y_fraction) * box["height"])
    return page.locator("#selection")


def make_field(latitudes, longitudes):
    values = datasets.chain(60, len(latitudes) * len(longitudes)).reshape(60, len(latitudes), -1)
    return xr.DataArray(values, {"lat": latitudes, "lon": longitudes}, ("time", "lat", "lon"))
