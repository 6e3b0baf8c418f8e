"""Delimiters, headers, number formats and labels of table files."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

import dcq_dask as dcq
from tests.conftest import run_command

NAMES = ["T", "NA", "gène 3", "=1+1"]
TABLE = pd.DataFrame(
    (np.random.default_rng(0).normal(size=(30, 4)) * [1, 3000, 0.01, 5]).round(4),
    pd.date_range("2001-01-01", periods=30, freq="13D", name="date"),
    NAMES,
)
CSV = TABLE.to_csv()
LINES = CSV.splitlines(keepends=True)
GERMAN = TABLE.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y")


def format_with_thousands(value):
    return f"{value:,.4f}"


TABLE_VARIANTS = {
    "clean": CSV,
    "tabs": TABLE.to_csv(sep="\t"),
    "bars": TABLE.to_csv(sep="|"),
    "semicolons": TABLE.to_csv(sep=";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": TABLE.to_csv(decimal=","),
    "a byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "all quoted": TABLE.to_csv(quoting=1),
    "spaces after commas": CSV.replace(",", ", "),
    "titles": "Prices, daily\nExported:,2024\n\n" + CSV,
    "padded titles": "Prices;;;;\n;;;;\n" + GERMAN,
    "a separator line": "sep=;\n" + GERMAN,
    "comments": "# made by a, b, c, d, e\n" + CSV,
    "blank rows": "".join([*LINES[:5], "\n", ",,,,\n", *LINES[5:], "\n\n"]),
    "notes below": CSV + "\nSource: a survey\n",
    "trailing commas": CSV.replace("\n", ",\n"),
    "trailing commas below the header": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "an empty first column": "".join("," + line for line in LINES),
    "R's row names": CSV.removeprefix("date,"),
    "thousands": TABLE.to_csv(float_format=format_with_thousands),
    "German thousands": TABLE.to_csv(sep=";", float_format=format_with_thousands).translate(
        str.maketrans(".,", ",.")
    ),
    "typographic minus": CSV.replace(",-", ",−"),
    "the date last": TABLE.reset_index()[[*NAMES, "date"]].to_csv(index=False),
    "numeric dates": TABLE.to_csv(date_format="%Y%m%d"),
    "no index": TABLE.to_csv(index=False),
    "row numbers": TABLE.reset_index(drop=True).to_csv(),
    "ids": TABLE.set_axis(pd.Index(np.arange(30) * 7 % 31, name="SampleID")).to_csv(),
}


def write_and_read(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return dcq.read(tmp_path / "t.csv", **options)


def assert_matches_table(table, names=NAMES):
    assert list(table.columns) == names
    np.testing.assert_allclose(table.to_numpy(), TABLE.to_numpy(), rtol=1e-14)


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_each_text_variant_gives_the_same_table(tmp_path, variant):
    assert_matches_table(write_and_read(tmp_path, TABLE_VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["clean", "decimal commas", "numeric dates", "the date last"])
def test_period_selects_rows_in_each_date_format(tmp_path, variant):
    assert np.array_equal(
        write_and_read(tmp_path, TABLE_VARIANTS[variant], period="2001-03:2001-06-01"),
        TABLE["2001-03":"2001-06-01"],
    )


@pytest.mark.parametrize(("delimiter", "header"), [(",", ""), (" ", ""), (" ", "a b c d"), (",", "a,b,c,d")])
def test_numpy_savetxt_output_is_read(tmp_path, delimiter, header):
    text = io.StringIO()
    np.savetxt(text, TABLE, delimiter=delimiter, header=header)
    assert_matches_table(write_and_read(tmp_path, text.getvalue()), list("abcd") if header else [0, 1, 2, 3])


@pytest.mark.parametrize(
    "names", [["0", "1", "2", "3"], ["7157", "672", "1956", "348"], ["7203", "6758", "9984", "IBM"]]
)
@pytest.mark.parametrize("index", [False, True])
def test_numeric_header_is_read_as_names(tmp_path, names, index):
    assert_matches_table(write_and_read(tmp_path, TABLE.set_axis(names, axis=1).to_csv(index=index)), names)


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "#N/A", "NULL", ".", "-", "?", " NaN "])
def test_missing_value_markers_become_nan(tmp_path, marker):
    expected = TABLE.mask(np.eye(30, 4, dtype=bool))
    np.testing.assert_allclose(write_and_read(tmp_path, expected.to_csv(na_rep=marker)), expected)


@pytest.mark.parametrize(
    ("text", "cause", "options"),
    [
        (CSV.encode("cp1252"), "not UTF-8", {"encoding": "cp1252"}),
        (CSV.encode("utf-16"), "not UTF-8", {"encoding": "utf-16"}),
        (LINES[0] + "day,m,kg,s,K\n" + "".join(LINES[1:]), "Rows 1 and 2", {"header_row": 1}),
        (CSV + "2003-01-01,-9999,-9999,-9999,-9999\n", "has -9999", {"na_values": -9999}),
        (CSV + "2003-01-01,nd,nd,nd,nd\n", "Row 32 has 'nd'", {"na_values": "nd"}),
        (CSV + "2003-01-01,1,2O,3,4\n", "Row 32 has '2O' in the column 'NA'", None),
        (CSV + "Total,1,2,3,4\n", "summary row", None),
        (CSV + CSV, "second table starts at row 32", {"last_row": 31}),
        (CSV + "2003-01-01,1,5,2,3,4\n", "Row 32 has more cells", None),
        (TABLE.to_csv(float_format="%.1f%%"), "plain numbers, without units", None),
        ("a;b\n1,234;12\n5,678;987\n3,100;2\n", "decimals or for thousands", None),
        ("a\tb\n1.234\t12\n5.678\t987\n3.100\t2\n", "decimals or for thousands", None),
        ("", "no table of numbers", None),
        (LINES[0], "no table of numbers", None),
    ],
    ids=range(14),
)
def test_error_names_the_cause_of_an_unreadable_table(tmp_path, text, cause, options):
    with pytest.raises(dcq.InputError, match=cause):
        write_and_read(tmp_path, text)
    if options:
        assert_matches_table(write_and_read(tmp_path, text, **options).dropna())


def test_ambiguous_dates_matter_only_where_they_are_used(tmp_path):
    text = TABLE.set_axis(pd.date_range("2001", periods=30, freq="MS")).to_csv(date_format="%d/%m/%Y")
    assert_matches_table(write_and_read(tmp_path, text))
    with pytest.raises(dcq.InputError, match="day and month"):
        write_and_read(tmp_path, text, months=[1])


def test_labels_are_never_modelled(tmp_path):
    labelled = TABLE.assign(Year=TABLE.index.year, Month=TABLE.index.month, tissue="liver", batch=[1, 2] * 15)
    text = labelled.drop(columns="batch").to_csv(index=False)
    with pytest.warns(dcq.DataWarning, match="not modelled: tissue"):
        table = write_and_read(tmp_path, text)
    assert list(table.index.month) == list(TABLE.index.month)
    assert_matches_table(table)
    assert_matches_table(
        write_and_read(tmp_path, labelled[[*NAMES, "batch"]].to_csv(index=False), index="batch")
    )


def test_variables_in_rows_need_transpose(tmp_path):
    text = TABLE.T.rename_axis("gene").to_csv(sep="\t")
    assert_matches_table(write_and_read(tmp_path, text, transpose=True))
    with pytest.warns(dcq.DataWarning, match="transpose"):
        write_and_read(tmp_path, text)


def test_gzip_parquet_npz_and_workbook_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.tsv.gz").write_bytes(gzip.compress(TABLE_VARIANTS["tabs"].encode()))
    TABLE.to_parquet("t.parquet")
    TABLE.reset_index().to_parquet("column.parquet")
    np.savez("t.npz", X=TABLE.to_numpy(), names=NAMES, labels=np.arange(30))
    with pd.ExcelWriter("t.xlsx") as workbook:
        TABLE.rename(columns={"=1+1": "x"}).to_excel(workbook, sheet_name="Prices", startrow=3, startcol=1)
        workbook.sheets["Prices"]["A1"] = "A title"
        TABLE.head(3).to_excel(workbook, sheet_name="Other")
    for file in ("t.tsv.gz", "t.parquet", "column.parquet", "t.npz"):
        assert_matches_table(dcq.read(file))
    assert_matches_table(dcq.read("t.xlsx", variable="Prices", period="2001:"), [*NAMES[:3], "x"])
    with pytest.raises(dcq.InputError, match="sheets are Prices, Other"):
        dcq.read("t.xlsx")
    with pytest.raises(dcq.InputError, match="select cannot be used"):
        dcq.read("t.parquet", select={"level": 500})


def test_command_line_fits_a_covariance_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.corr().to_csv("r.csv")
    assert (
        run_command("fit", "r.csv", "--covariance", "--n-samples", 30, "--alpha", 0.1, "--out", "s").exit_code
        == 0
    )
    result = dcq.open_result("s")
    assert result.objective == pytest.approx(dcq.fit(TABLE, 0.1).objective, abs=4e-6)
    assert (list(result.variables.coordinates["name"]), result.n_samples) == (NAMES, 30)
    assert run_command("check", "s", "r.csv").exit_code == 0


def test_null_in_parquet_edge_list_is_rejected_only_as_an_endpoint(samples, tmp_path):
    edges = pd.DataFrame({"source": [0, 1], "target": pd.array([2, None], "Int64")})
    edges.to_parquet(tmp_path / "e.parquet")
    with pytest.raises(dcq.InputError, match="no variable, or more than one: ''"):
        dcq.fit(samples, 0.3, prior=tmp_path / "e.parquet")
    edges.assign(target=[2, 3], note=["a", None]).to_parquet(tmp_path / "e.parquet")
    assert dcq.fit(samples, np.inf, prior=tmp_path / "e.parquet").n_edges == 2
