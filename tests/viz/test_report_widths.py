"""Test the report's tables, maps and saved figures with real clicks and keys, at three viewport widths."""

import warnings
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from playwright.sync_api import expect

import dcq_dask as dcq
from dcq_dask import datasets
from tests.viz.report_helpers import (
    click_on_map,
    fit_without_warnings,
    get_bounding_box,
    get_table_rows,
    in_both_browsers,
    make_field,
    submit_query,
)

pytestmark = [pytest.mark.xdist_group("report"), pytest.mark.slow]
GROUPS = ["winter", "spring", "<b>summer</b>", "autumn"]


@pytest.fixture(autouse=True, params=[400, 800, 1440])
def viewport_width(browser_page, request):
    browser_page.set_viewport_size({"width": request.param, "height": 900})
    return request.param


def fit_groups(data):
    with warnings.catch_warnings(action="ignore"):
        return dcq.fit_joint(data, np.repeat(GROUPS, len(data) // len(GROUPS)), 0.25, 0.02)


@pytest.fixture(scope="module")
def joint_table():
    names = [f"Production index of district {index:02}" for index in range(12)]
    return fit_groups(pd.DataFrame(datasets.chain(120, 12), columns=names))


@pytest.fixture(scope="module")
def field():
    return make_field(np.arange(-20, 21, 10.0), np.arange(160, 291, 10.0))


@pytest.fixture(scope="module")
def factor_result():
    samples = datasets.factor_model(300, 60) * np.linspace(0.1, 5, 60)
    return fit_without_warnings(samples, 0.15, latent=2)


def select_by_keys(page, label, option):
    """Select `option` in the menu `label` with the arrow keys."""
    menu = page.get_by_label(label, exact=True)
    step_count = menu.locator("option").all_text_contents().index(option)
    step_count -= menu.evaluate("menu => menu.selectedIndex")
    for _ in range(abs(step_count)):
        menu.press("ArrowDown" if step_count > 0 else "ArrowUp")
    expect(menu).to_have_value(option)


def download_figure_text(page, figure):
    """Click the button that saves `figure` as SVG, and return the text in the downloaded file."""
    with page.expect_download() as download:
        page.locator(figure).get_by_text("Save SVG").click()
    return "".join(ElementTree.parse(download.value.path()).getroot().itertext())


def get_center(box):
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def test_joint_tables_keep_each_number_on_one_line(open_report, joint_table, viewport_width):
    page = open_report(joint_table)
    submit_query(page, "district 05")
    line_counts = page.locator(".list td:not(:has(*))").evaluate_all("""cells => cells.map(cell => {
        const range = document.createRange()
        range.selectNodeContents(cell)
        return range.getClientRects().length
    })""")
    assert set(line_counts) == {1}
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width


def test_saved_figures_name_their_group(open_report, joint_table, field):
    page = open_report(joint_table)
    assert "the strongest of all groups" in download_figure_text(page, "#overview")
    select_by_keys(page, "Group", GROUPS[2])
    for figure, scope in [
        ("#overview", f"group {GROUPS[2]}"),
        ("#ring", f"group {GROUPS[2]}"),
        ("#degrees", "all groups together"),
        ("#matrix-1", "group winter"),
    ]:
        assert scope in download_figure_text(page, figure)

    page = open_report(fit_groups(field))
    select_by_keys(page, "Group", "spring")
    assert "Edges (all groups together). Neighbours: group spring" in download_figure_text(page, "#map-1")
    for figure in page.locator("figure").all():
        title = figure.locator(".title").bounding_box()
        image = figure.locator("svg").first.bounding_box()
        assert title["y"] >= image["y"]
        assert title["width"] <= image["width"]


def test_difference_of_two_groups_matches_the_fit(open_report, joint_table):
    page = open_report(joint_table)
    expect(page.locator("#differences > p").first).to_contain_text("not a test")
    select_by_keys(page, "With", "autumn")
    first, second = (np.triu(joint_table[name].partial_correlation().toarray(), 1) for name in GROUPS[::3])
    differences = first - second
    rows = get_table_rows(page, "#differing-edges")[1:]
    assert len(rows) == np.count_nonzero(differences)
    shown = [float(row[2]) for row in rows]
    np.testing.assert_allclose(shown, [differences[int(row[0][-2:]), int(row[1][-2:])] for row in rows], 5e-3)
    assert (np.diff(np.abs(shown)) <= 0).all()
    assert page.locator("#difference .key").all_text_contents()[:4] == [
        f"in both, with the same sign: {(first * second > 0).sum()}",
        f"in both, with opposite signs: {(first * second < 0).sum()}",
        f"only in winter: {((first != 0) & (second == 0)).sum()}",
        f"only in autumn: {((first == 0) & (second != 0)).sum()}",
    ]
    assert "not a test. dcq.compare" in download_figure_text(page, "#difference")

    select_by_keys(page, "Group", "winter minus autumn")
    page.locator("#differing-edges button").first.click()
    assert get_table_rows(page, "#neighbors")[1][:2] == rows[0][1:3]
    assert "higher in autumn" in download_figure_text(page, "#overview")


def test_map_shows_total_absolute_difference(open_report, field):
    joint = fit_groups(field)
    page = open_report(joint)
    select_by_keys(page, "With", "autumn")
    select_by_keys(page, "Map of", "Total absolute difference")
    expect(page.locator("#map-1 .title")).to_contain_text("winter minus autumn")
    click_on_map(page, 0.03, 0.1)
    expect(page.locator("#selection")).to_contain_text("20°S 160°E")
    differences = joint["winter"].partial_correlation() - joint["autumn"].partial_correlation()
    shown = float(page.get_by_role("tooltip").text_content().split()[-1])
    assert shown == pytest.approx(np.abs(differences.toarray()[0]).sum(), rel=5e-3)


def test_click_on_station_marker_selects_that_station(open_report):
    positions = np.random.default_rng(0).uniform([37, -109], [41, -102], (12, 2))
    positions[1:4] = positions[0] + [[0.07, 0], [0, 0.09], [0.07, 0.09]]  # Within one pixel of the raster.
    positions[11] = positions[10]
    names = [f"station {index:02}" for index in range(12)]
    coordinates = {"station": names, "lat": ("station", positions[:, 0]), "lon": ("station", positions[:, 1])}
    stations = xr.DataArray(datasets.chain(90, 12), coordinates, ("time", "station"))
    page = open_report(fit_without_warnings(stations, 0.4))
    expect(page.locator("#map-1 .station")).to_have_count(12)
    for index, name in enumerate(names):
        page.mouse.click(*get_center(get_bounding_box(page, f"#map-1 .station >> nth={index}")))
        expect(page.locator("#selection")).to_contain_text(name)


def test_factor_table_matches_the_export(open_report, factor_result, tmp_path):
    page = open_report(factor_result)
    dcq.export(factor_result, tmp_path / "factors.nc")
    with xr.open_dataset(tmp_path / "factors.nc") as exported:
        pattern = exported["patterns"].values[-1]
    select_by_keys(page, "Factor", f"Factor {factor_result.rank}")
    header, *rows = get_table_rows(page, "#patterns")
    assert header == ["Variable", "Standardized pattern", f"pattern_{factor_result.rank}"]
    expected = np.column_stack([np.arange(60), pattern / factor_result.scales, pattern])
    values = np.array(rows, float)
    np.testing.assert_allclose(values[np.argsort(values[:, 0])], expected, rtol=5e-3)
    saved_text = download_figure_text(page, "#factor").lower()
    assert "standardized pattern" in saved_text
    assert "loading" not in saved_text


def test_saved_map_has_keys_for_selection_and_long_edges(open_report, field):
    page = open_report(fit_without_warnings(field, 0.45))
    click_on_map(page, 0.03, 0.1)
    saved_text = download_figure_text(page, "#map-1")
    assert "selected: 20°S 160°E" in saved_text
    assert "edge over" not in saved_text
    page.get_by_label("Long edges").click()
    assert " km, positive" in download_figure_text(page, "#map-1")


def test_neighbor_table_scrolls_to_top_for_another_variable(open_report):
    page = open_report(fit_without_warnings(datasets.factor_model(100, 70), 0.02))
    table = page.locator("#neighbor-table")
    table.locator("button").first.press("End")
    name = table.locator("button").last.text_content()
    assert table.evaluate("table => table.scrollTop") > 100
    page.keyboard.press("Enter")
    expect(page.locator("#selection")).to_contain_text(f"{name}: ")
    assert table.evaluate("table => table.scrollHeight - table.clientHeight") > 100
    assert table.evaluate("table => table.scrollTop") == 0
    expect(table.locator("button").first).to_be_focused()


@in_both_browsers
def test_zoomed_map_pans_by_drag_and_by_keys(open_report, field):
    page = open_report(fit_without_warnings(field, 0.5))
    selection = submit_query(page, "0N 140W").text_content()
    select_by_keys(page, "Zoom", "4 \N{MULTIPLICATION SIGN}")
    page.locator("#matches button").press("Tab")
    expect(page.locator("#map-1 > svg")).to_be_focused()
    frame = get_bounding_box(page, "#map-1 > svg > rect[stroke]")
    image = page.locator("#map-1 svg svg image")

    def get_image_position():
        return np.array([float(image.get_attribute(name)) for name in "xy"])

    start = get_image_position()
    page.mouse.move(*get_center(frame))
    page.mouse.down()
    page.mouse.move(*get_center(frame) + np.array([60, -30]), steps=3)
    page.mouse.up()
    np.testing.assert_allclose(get_image_position() - start, [60, -30], atol=1)
    expect(page.locator("#selection")).to_have_text(selection)

    for key in ["ArrowLeft", "ArrowUp"] * 15:
        page.keyboard.press(key)
    corner = get_image_position()
    frame = get_bounding_box(page, "#map-1 > svg > rect[stroke]")
    page.mouse.click(frame["x"] + 5, frame["y"] + 5)
    expect(page.locator("#selection")).to_contain_text("20°N 160°E")
    np.testing.assert_allclose(get_image_position(), corner)


def test_zoomed_overview_pans_by_keys(open_report, joint_table):
    page = open_report(joint_table)
    select_by_keys(page, "Zoom", "2 \N{MULTIPLICATION SIGN}")
    page.keyboard.press("Tab")
    x_positions = []
    for key in ("ArrowLeft", "ArrowRight"):
        page.keyboard.press(key)
        x_positions.append(page.locator("#overview svg svg path").last.bounding_box()["x"])
    assert x_positions[1] < x_positions[0] - 10


@in_both_browsers
def test_factor_table_is_one_tab_stop(open_report, factor_result):
    page = open_report(factor_result)
    buttons = page.locator("#patterns button")
    page.get_by_label("Factor", exact=True).press("Tab")
    for key, index in [("ArrowDown", 1), ("End", 59), ("PageUp", 49), ("ArrowUp", 48)]:
        page.keyboard.press(key)
        expect(buttons.nth(index)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#factor").get_by_text("Save SVG")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#selection")).to_contain_text(f"{buttons.nth(48).text_content()}: ")


@pytest.mark.parametrize(
    ("shape", "direction", "expected"),
    [((40, 6, 1), "vertical", "x 2, y"), ((2, 3, 40), "horizontal", "x 0, y")],
)
def test_short_axis_of_scan_is_stretched(open_report, shape, direction, expected):
    import nibabel

    scan = nibabel.Nifti1Image(datasets.chain(60, 240).T.reshape(*shape, 60), np.diag([2, 2, 2, 1]))
    page = open_report(fit_without_warnings(scan, 0.6))
    for image in page.locator("#network-plots svg svg image").all():
        box = image.bounding_box()
        assert min(box["width"], box["height"]) >= 120
    expect(page.locator("#map-2 .note")).to_contain_text(f"The {direction} axis is stretched")
    expect(click_on_map(page, 1.5 / 40, 0.5, "#map-2")).to_contain_text(expected)
