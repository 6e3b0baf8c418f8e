"""Row labels, read counters, multiline records, two-digit years and tables of confounds."""

import csv

import numpy as np
import pandas as pd
import pytest

import dcq_dask as dcq
from dcq_dask.io.tabular.cells import read_mixed_table

COUNTS = (
    pd.DataFrame(np.random.default_rng(0).poisson(40, (20, 6))).add_prefix("gene").add_prefix("s", axis=0)
)
COUNTER_NAMES = [
    ["__no_feature", "__ambiguous", "__too_low_aQual", "__not_aligned", "__alignment_not_unique"],
    ["no_feature", "ambiguous"],
    ["X__no_feature"],
    ["N_unmapped", "N_multimapping", "N_noFeature", "N_ambiguous"],
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


def assert_equals_counts(table):
    assert list(table.columns) == list(COUNTS.columns)
    np.testing.assert_array_equal(table, COUNTS)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("names", COUNTER_NAMES)
def test_read_counters_are_excluded_and_reported(path, names, transpose):
    counters = pd.DataFrame(dict.fromkeys(names, np.arange(20) ** 2 + 10**5), COUNTS.index)
    table = pd.concat([counters, COUNTS] if names[0] == "N_unmapped" else [COUNTS, counters], axis=1)
    (table.T if transpose else table).to_csv(path)
    assert_equals_counts(dcq.read(path, transpose=transpose))
    assert ", ".join(names) in dcq.fit(path, 0.5, transpose=transpose).summary()["Set aside"]
    assert names[0] in dcq.read(path, transpose=transpose, keep=names[0])


def test_model_that_has_a_read_counter_can_query_its_file(path):
    table = COUNTS.assign(N_unmapped=np.arange(20) % 7)
    table.to_csv(path)
    model = dcq.fit(table, 0.5)
    assert model.log_likelihood(path) == pytest.approx(model.log_likelihood(table))


def test_variable_named_ambiguous_is_retained(path):
    COUNTS.assign(ambiguous=np.arange(20) % 7).to_csv(path)
    assert "ambiguous" in dcq.read(path)


@pytest.mark.parametrize("index_label", [None, False, "sample_id"])
@pytest.mark.parametrize("template", ["{:09}.1130070", "{:05}", "123456789012345678901{}", "{}e3"])
def test_numeric_identifiers_are_read_verbatim(path, template, index_label):
    identifiers = [template.format(number * 7 % 20) for number in range(20)]
    COUNTS.set_axis(identifiers).to_csv(path, quoting=csv.QUOTE_NONNUMERIC, index_label=index_label)
    table = dcq.read(path)
    assert_equals_counts(table)
    assert list(table.index) == identifiers
    assert list(read_mixed_table(str(path)).iloc[:, 0]) == identifiers


def test_repeated_integers_under_empty_header_are_an_integer_index(path):
    COUNTS.set_axis([*range(10)] * 2).to_csv(path)
    assert_equals_counts(dcq.read(path))
    assert list(dcq.read(path).index) == [*range(10)] * 2


@pytest.mark.parametrize("delimiter", [",", ", ", "\t", ";", " "])
def test_line_breaks_in_quoted_cells_do_not_count_as_rows(path, delimiter):
    question = '"' + '\nRate ""this"", from 1; to 5\n' * 40 + '"'
    rows = [['"id"', *(f'"{name}"' for name in COUNTS)], [question] * 7]
    rows += [[f'"{label}\nx"', *map(str, values)] for label, values in COUNTS.iterrows()]
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows))
    assert_equals_counts(dcq.read(path, header_row=1))


def test_parser_error_counts_the_header(path):
    path.write_text(pd.concat([COUNTS] * 5).to_csv(index=False) + "1,2,3,4,5,6,7\n")
    with pytest.raises(dcq.InputError, match="line 102"):
        dcq.read(path)


def test_header_row_that_is_a_title_is_rejected(path):
    path.write_text("Counts,,,,,,\n" + COUNTS.to_csv())
    with pytest.raises(dcq.InputError, match="header_row is 1, but"):
        dcq.read(path, header_row=1)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("first_year", "last_year"), [(1931, 2020), (1921, 2020), (1945, 1968), (2001, 2020)]
)
@pytest.mark.parametrize(
    "date_format", [None, "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%b %d, %y", "%m/%d/%y %H:%M"]
)
def test_two_digit_years_are_not_in_the_future(path, date_format, first_year, last_year, step):
    dates = pd.date_range(f"{first_year}-01-31", f"{last_year}-12-31", freq="6ME")[::step]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(len(dates), 3)), dates, ["a", "b", "c"])
    if date_format:
        table.to_csv(path, date_format=date_format)
    else:
        table.assign(yr=dates.year % 100, mo=dates.month, dy=dates.day).to_csv(path, index=False)
    assert list(dcq.read(path).index) == list(dates)


def test_year_column_may_span_more_than_a_century(path):
    years = np.arange(1905, 2021)
    pd.DataFrame({"yr": years % 100, "mo": 6, "a": np.sin(years), "b": np.cos(years)}).to_csv(
        path, index=False
    )
    assert list(dcq.read(path).index.year) == list(years)


@pytest.mark.parametrize("date_format", ["%m/%d/%y", "%y/%m/%d"])
def test_unsorted_two_digit_years_are_expanded_independently(path, date_format):
    dates = pd.date_range("1960-01-31", periods=20, freq="36ME")[np.arange(20) * 7 % 20]
    COUNTS.set_axis(dates).to_csv(path, date_format=date_format)
    assert list(dcq.read(path).index) == list(dates)


def test_confounds_keep_a_row_that_starts_with_a_spreadsheet_error(path):
    path.write_text('```\n# note\nx,X_DERIVATIVE1,site\n#DIV/0!,n/a,a\n0.5,0.25,"b\n\n#c"\n```\n')
    expected = pd.DataFrame({"x": [np.nan, 0.5], "X_DERIVATIVE1": 0.25, "site": ["a", "b\n\n#c"]})
    pd.testing.assert_frame_equal(read_mixed_table(str(path)), expected)


@pytest.mark.parametrize("cell", ["about 0.3", "(0.3)", "0.3-", "mm"])
def test_malformed_number_does_not_make_a_confound_categorical(path, cell):
    path.write_text(f"batch,x\n1,0.1\n2,{cell}\n2b,0.5\n")
    with pytest.raises(dcq.InputError, match="'x' holds numbers, but its data row 2"):
        read_mixed_table(str(path))
