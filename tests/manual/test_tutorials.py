"""Run the manual's executable pages, and compare the output and the figures that they show."""

import re

import pytest

from workflows.manual.pages import EXECUTABLE_PAGES, list_code_blocks, run_page

NUMBER = r"\d+(?:[,.]\d+)*"


def parse_number(text):
    return float(text.replace(",", ""))


def assert_output_matches(documented_output, output):
    """Check that `output` contains the documented text, with numbers that agree to 5% or 0.01."""
    match = re.search(f"({NUMBER})".join(map(re.escape, re.split(NUMBER, documented_output))), output)
    assert match, output
    for actual, expected in zip(match.groups(), re.findall(NUMBER, documented_output), strict=True):
        assert parse_number(actual) == pytest.approx(parse_number(expected), rel=0.05, abs=0.011), output


@pytest.mark.slow
@pytest.mark.parametrize("page", EXECUTABLE_PAGES, ids=lambda page: page.stem)
def test_page_produces_its_documented_output_and_figures(page, tmp_path):
    output = run_page(page, tmp_path)
    documented_outputs = list_code_blocks(page, "output")
    assert documented_outputs
    for documented_output in documented_outputs:
        assert_output_matches(documented_output, output)
    expected_figures = set(re.findall(r"figures/([\w-]+\.png)", page.read_text()))
    assert {file.name for file in tmp_path.glob("*.png")} == expected_figures
