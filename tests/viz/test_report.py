"""Test the HTML report with real clicks and key presses, in Chromium and in Firefox."""

import base64
import io
import re
from importlib.resources import files
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.image import imread
from playwright.sync_api import expect

import dcq_dask as dcq
from dcq_dask import datasets
from tests.api.test_outputs import UNSAFE_NAMES
from tests.conftest import parse_summary, run_command
from tests.viz.report_helpers import (
    click_on_map,
    fit_without_warnings,
    get_bounding_box,
    get_table_rows,
    in_both_browsers,
    make_field,
    submit_query,
    type_query,
)

pytestmark = pytest.mark.xdist_group("report")
LONG_NAMES = [
    f"Industrial production index of district {index:02}, seasonally adjusted" for index in range(80)
]


@pytest.mark.slow
@in_both_browsers
def test_selected_variable_shows_all_its_neighbors(open_report, monkeypatch):
    monkeypatch.setattr("dcq_dask.viz.report.payload.OVERVIEW_EDGE_COUNT", 100)
    result = fit_without_warnings(pd.DataFrame(datasets.factor_model(200, 80), columns=LONG_NAMES), 0.1)
    page = open_report(result)
    neighbors = result.neighbors(LONG_NAMES[37])
    expect(submit_query(page, "district 37")).to_contain_text(
        f"{LONG_NAMES[37]}: {len(neighbors)} neighbours"
    )
    names, values, _ = zip(*get_table_rows(page, "#neighbors")[1:], strict=True)
    assert list(names) == list(neighbors.target_name)
    np.testing.assert_allclose(np.array(values, float), neighbors.partial_correlation, rtol=5e-3)
    assert len(set(page.locator("#ring .name").all_text_contents())) == len(neighbors)
    expect(page.locator("#overview")).to_contain_text(f"only 100 of the {result.n_edges:,} edges")
    boxes = page.locator("#overview .name").evaluate_all(
        "names => names.map(name => name.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) > 5
    for first, second in combinations(boxes, 2):
        is_separated_in_x = min(first["right"], second["right"]) < max(first["x"], second["x"]) + 4
        is_separated_in_y = abs(first["y"] - second["y"]) > 13
        assert is_separated_in_x or is_separated_in_y

    spoke = get_bounding_box(page, "#ring path")
    page.mouse.move(spoke["x"] + spoke["width"] / 2, spoke["y"] + spoke["height"] / 5)
    expect(page.get_by_role("tooltip")).to_contain_text(f"Partial correlation: {values[0]}")
    page.locator("#neighbors").get_by_text(names[1], exact=True).first.click()
    expect(page.locator("#selection")).to_contain_text(names[1])


@pytest.mark.slow
@in_both_browsers
def test_markup_in_variable_names_is_not_interpreted(open_report):
    page = open_report(fit_without_warnings(pd.DataFrame(datasets.chain(200, 5), columns=UNSAFE_NAMES), 0.3))
    for name in UNSAFE_NAMES:
        expect(submit_query(page, name)).to_contain_text(name)
    assert sorted(page.locator("#overview .name").all_text_contents()) == sorted(UNSAFE_NAMES)
    assert page.evaluate("window.ran") is None


@pytest.mark.slow
@in_both_browsers
def test_map_supports_prime_meridian_missing_cells_and_levels(open_report):
    axes = {"level": [850, 500], "lat": np.arange(70, 25, -10.0), "lon": np.arange(0, 360, 5.0)}
    field = xr.DataArray(datasets.chain(90, 720).reshape(90, 2, 5, 72), axes, ("time", *axes))
    field.loc[:, :, 30, 40] = np.nan
    result = fit_without_warnings(field, 0.5, region=(30, 70, -30, 40))
    page = open_report(result)
    box = get_bounding_box(page, "#map-1 svg svg image")
    assert box["width"] / box["height"] == pytest.approx(75 * np.cos(np.radians(50)) / 50, rel=0.01)
    for level in (850, 500):
        page.get_by_label("Level", exact=True).select_option(f"level {level}")
        count = len(result.neighbors({"level": level, "lat": 50, "lon": 5}))
        expect(click_on_map(page, 0.5, 0.5)).to_contain_text(f"level {level}, 50°N 5°E: {count} neighbour")
        expect(page.locator("#map-1 .neighbor")).to_have_count(count)
    expect(click_on_map(page, 0.97, 0.1)).to_contain_text("30°N 40°E is not modelled: it has no data")
    expect(submit_query(page, "61N 24W")).to_contain_text("60°N 25°W")


@pytest.fixture(scope="module")
def pacific_result():
    return fit_without_warnings(make_field(np.arange(-20, 21, 10.0), np.arange(160, 291, 10.0)), 0.5)


def get_matches(page, query):
    type_query(page, query)
    return page.locator("#matches button").all_text_contents()


@in_both_browsers
def test_search_box_accepts_keys_and_releases_focus(open_report, pacific_result):
    page = open_report(pacific_result)
    search_box = type_query(page, "10S 1500")
    for key in ("Backspace", "W", "Home", "Delete", "2"):
        page.keyboard.press(key)
    expect(search_box).to_have_value("20S 150W")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Map of")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#map-1 > svg")).to_have_attribute("aria-label", "Total strength")
    page.keyboard.press("Shift+Tab")
    expect(search_box).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.locator("#rankings button").last).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#selection")).to_contain_text("20°S 150°W")


def test_scripts_assign_no_event_handler_properties():
    """An `on...` property cancels its event when it returns false, unlike a listener."""
    scripts = [
        path for path in (files("dcq_dask.viz.report") / "page").iterdir() if path.name.endswith(".js")
    ]
    assert scripts
    for script in scripts:
        assert not re.findall(r"\.on[a-z]+ *=|\bon[a-z]+ *[:=]", script.read_text(encoding="utf-8"))


@pytest.mark.slow
@in_both_browsers
def test_position_search_accepts_common_notations(open_report, pacific_result):
    page = open_report(pacific_result)
    for query in [
        "140W 10S",
        "10S 140W",
        "140°W, 10°S",
        "10º s,140º w",
        "10S140W",
        "W140 S10",
        "10 south 140 west",
        "140W -10",
        "-10, 220",
        "-140 -10",
        "(\N{MINUS SIGN}10.4, \N{EN DASH}139.6)",
        "10,4S 139,6W",
        "14°54'S 135°06'W",
    ]:
        assert get_matches(page, query) == ["10°S 140°W"], query
    assert get_matches(page, "24N 179W") == ["20°N 180°E"]


@pytest.mark.slow
@in_both_browsers
def test_position_outside_region_selects_nothing(open_report, pacific_result):
    page = open_report(pacific_result)
    selected = submit_query(page, "0N 170E").text_content()
    assert selected.startswith("0°N 170°E")
    for query, message in [
        ("50N 140W", "50°N 140°W is outside the region of the data. The nearest variable is 3,336 km away:"),
        ("26S 140W", "outside the region"),
        ("10S 140E", "outside the region"),
        ("95N 140W", "Latitude must be"),
        ("10N 20S", "one latitude and one longitude"),
        ("-10S 140W", "minus sign"),
    ]:
        expect(submit_query(page, query)).to_have_text(selected)
        expect(page.locator("#matches")).to_contain_text(message)
    assert get_matches(page, "50N 140W") == ["20°N 140°W"]
    page.locator("#matches button").click()
    expect(page.locator("#selection")).to_contain_text("20°N 140°W")


def test_position_search_uses_the_region_of_each_field(open_report):
    fields = {
        "sst": make_field([-10.0, 0, 10], [-20.0, -10, 0, 10]),
        "wind": make_field([5.0, 25, 45], [5.0, 25]),
        "index": datasets.chain(60, 2, seed=1),
    }
    page = open_report(fit_without_warnings(fields, 0.5))
    assert get_matches(page, "2E 1N") == ["sst, 0°N 0°E", "wind, 5°N 5°E"]
    assert get_matches(page, "0N 349E") == ["sst, 0°N 10°W"]
    expect(page.locator("#matches")).not_to_contain_text("outside")
    type_query(page, "45N 20W")
    expect(page.locator("#matches")).to_contain_text("outside the region")


def test_position_search_on_projected_grid(open_report):
    page = open_report(
        fit_without_warnings(make_field([0.0, 300, 600], [-300.0, 0, 300]).rename(lat="y", lon="x"), 0.5)
    )
    assert get_matches(page, "-280, 610") == ["y 600, x -300"]
    type_query(page, "-280, 800")
    expect(page.locator("#matches")).to_contain_text("outside the region")


def test_each_field_is_mapped_by_its_coordinates(open_report):
    axes = {"y": [900e3, 600e3, 300e3], "x": np.arange(4) * 300e3}
    projected = xr.DataArray(datasets.chain(90, 12).reshape(90, 3, 4), axes, ("time", *axes))
    globe = projected.rename(y="lat", x="lon").assign_coords(lat=[0, 5, 10], lon=[0, 5, 10, 15])[::-1]
    page = open_report(
        fit_without_warnings({"snow": projected, "wind": globe, "index": datasets.chain(90, 2, seed=1)}, 0.5)
    )
    expect(click_on_map(page, 0.1, 0.9)).to_contain_text("snow, y 900000, x 0")
    expect(click_on_map(page, 0.1, 0.9, "#map-2")).to_contain_text("wind, 10°N 0°E")
    expect(submit_query(page, "index, 1")).to_contain_text("1 neighbour,")


def test_scan_is_shown_as_searchable_slices(open_report):
    import nibabel

    scan = nibabel.Nifti1Image(datasets.chain(80, 60).T.reshape(5, 4, 3, 80), np.diag([-2, 3, 4, 1]))
    page = open_report(fit_without_warnings(scan, 0.5))
    page.locator("#map-1").get_by_label("Slice").select_option("z = 8 mm")
    expect(click_on_map(page, 0.95, 0.95)).to_contain_text("x 0, y 9, z 8")
    expect(page.locator("#map-2").get_by_label("Slice")).to_have_value("y = 9 mm")
    expect(submit_query(page, "\N{MINUS SIGN}4.4 3 5")).to_contain_text("x -4, y 3, z 4")
    expect(submit_query(page, "-4 30 4")).to_contain_text("x -4, y 3, z 4")
    expect(page.locator("#matches")).to_contain_text("outside the region")


@pytest.mark.slow
@in_both_browsers
def test_every_figure_is_saved_with_its_legend(open_report):
    axes = {"lat": np.arange(40, 60, 5.0), "lon": np.arange(0, 30, 5.0)}
    page = open_report(
        fit_without_warnings(xr.DataArray(datasets.chain(90, 24).reshape(90, 4, 6), axes, ("time", *axes)))
    )
    page.evaluate("""() => HTMLAnchorElement.prototype.click = function () { window.saved?.(this) }""")
    page.evaluate("""() => {
        const files = new Map(), original = URL.createObjectURL
        URL.createObjectURL = file => { const url = original(file); files.set(url, file); return url }
        window.save = button => new Promise(resolve => {
            window.saved = link => Object.assign(new FileReader(), {onload: ({target}) =>
            resolve(target.result)})
                .readAsDataURL(files.get(link.href))
            button.click()
        })
    }""")

    def save_figure(figure, file_format):
        data_url = figure.get_by_text(f"Save {file_format}").evaluate("button => save(button)")
        return base64.b64decode(data_url.partition(",")[2])

    figures = page.locator("figure").all()
    assert len(figures) >= 5
    for figure in figures:
        saved_text = "".join(ElementTree.fromstring(save_figure(figure, "SVG")).itertext())
        assert all(text in saved_text for text in figure.locator(".key").all_text_contents())
    pixels = imread(io.BytesIO(save_figure(page.locator("#map-1"), "PNG")))
    assert pixels.shape[1] > 3000
    assert (np.ptp(pixels[..., :3], axis=2) > 0.1).mean() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], ["--max-iter", 2], ["--time-limit", 0], ["--groups", "window:100", "--beta", 0.05]]
)
def test_summary_matches_the_command_line(open_report, tmp_path, options):
    np.save(tmp_path / "x.npy", np.hstack([datasets.smooth_field(200, 250, seed=seed) for seed in range(2)]))
    command = "joint" if "--groups" in options else "fit"
    run = run_command(command, tmp_path / "x.npy", "--alpha", 0.45, *options, "--out", tmp_path / "s")
    page = open_report(tmp_path / "s")
    rows = parse_summary(run.stdout)
    report_rows = dict(get_table_rows(page, ".summary"))
    assert {name: report_rows[name] for name in rows.keys() - {"Store", "Model"}}.items() <= rows.items()
    assert page.locator("h2").all_text_contents()[-1] == "How it was solved"
    expect(page.get_by_role("alert")).to_have_count(int(run.exit_code == 3))
    if "Gap" in rows:
        assert "proven" not in page.locator("body").inner_text().lower()
    else:
        certificate_label = page.locator("#convergence .key", has_text="proven").text_content()
        assert float(certificate_label.split()[1]) == float(rows["Proven gap"].split()[0])
    assert ("Gap" in rows) or "--time-limit" not in options
    if command == "joint":
        assert get_table_rows(page, "#neighbors")[0][1:3] == ["0:99", "100:199"]


def test_page_reports_omitted_edges(open_report, monkeypatch):
    monkeypatch.setattr("dcq_dask.viz.report.graph.MAX_EDGE_BYTES", 700)
    result = fit_without_warnings(datasets.smooth_field(100, 60), 0.2)
    page = open_report(result)
    expect(page.locator("#findings")).to_contain_text(f"holds 104 of the {result.n_edges} edges")
    expect(page.locator("#selection")).to_contain_text("This page holds")


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 3)])
def test_report_supports_results_without_edges(open_report, shape):
    values = np.random.default_rng(0).normal(size=(9, *shape))
    field = xr.DataArray(
        values, dict(zip(("time", "lat", "lon"), map(np.arange, values.shape), strict=False))
    )
    expect(open_report(fit_without_warnings(field, 1.5)).locator("#findings")).to_contain_text("no edges")


def test_report_rejects_a_suffix_other_than_html(samples, tmp_path):
    with pytest.raises(dcq.InputError, match=r"must end in \.html"):
        dcq.report(fit_without_warnings(samples, 0.5), tmp_path / "f.pdf")
    assert not list(tmp_path.iterdir())


def test_neighbor_table_shows_bootstrap_intervals(open_report):
    table = pd.DataFrame(datasets.chain(200, 4), columns=["ant", "bee", "cat", "dog"])
    result = fit_without_warnings(table, 0.45)
    bootstrap = dcq.bootstrap_edges(result, table, 30)
    page = open_report(result, intervals=bootstrap)
    type_query(page, "ant").press("Enter")
    header, row = get_table_rows(page, "#neighbors")
    (edge,) = bootstrap.edges.query("source == 0 and target == 1").itertuples()
    assert header[2:4] == ["Bootstrap interval", "In resamples"]
    assert list(map(float, row[2].split(" to "))) == pytest.approx([edge.lower, edge.upper], abs=1e-3)
    assert row[3] == f"{edge.frequency:.0%}"
