"""One triangle of a covariance matrix, as papers print it and spreadsheets save it."""

import itertools

import numpy as np
import pandas as pd
import pytest

import dcq_dask as dcq
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.aligned_data import align_square
from dcq_dask.io.containers import fill_missing_triangle
from dcq_dask.io.read import load_source
from dcq_dask.io.request import ReadRequest

LABELINGS = ["none", "header", "rows", "both", "both_with_corner", "numbered_header", "integers"]


def generate_correlation(size, seed):
    """Return a matrix whose rows rise toward the diagonal, and so resemble a header of numbers."""
    noise = np.random.default_rng(seed).uniform(0.98, 1, (size, size))
    matrix = 0.8 ** np.abs(np.subtract.outer(range(size), range(size))) * np.minimum(noise, noise.T)
    np.fill_diagonal(matrix, 1)
    return matrix.round(3)


def format_triangle(matrix, is_upper, labeling="none", padding=None):
    """Return the rows of cells, and the expected names. Rows are ragged if `padding` is None."""
    size = len(matrix)
    names = [str(7157 + 3 * index) if labeling == "integers" else f"item{index}" for index in range(size)]
    rows = []
    for index, values in enumerate(matrix.astype(str).tolist()):
        filler = [] if padding is None else [padding] * (index if is_upper else size - 1 - index)
        cells = filler + values[index:] if is_upper else values[: index + 1] + filler
        rows.append(cells if labeling in ("none", "header") else [names[index], *cells])
    headers = {
        "header": [names],
        "both": [["", *names]],
        "both_with_corner": [["variable", *names]],
        "numbered_header": [["", *map(str, range(1, size + 1))]],
        "integers": [["", *names]],
    }
    return headers.get(labeling, []) + rows, list(range(size)) if labeling == "none" else names


def write_rows(path, rows, delimiter=" "):
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows))
    return path


def read_covariance(path):
    table = load_source(path, ReadingSettings(), ReadRequest(is_covariance=True))
    return fill_missing_triangle(align_square(table, "covariance")[0]), list(table.columns)


@pytest.mark.parametrize("labeling", LABELINGS)
@pytest.mark.parametrize("is_upper", [False, True])
def test_triangle_is_read_in_every_layout(tmp_path, is_upper, labeling):
    # A 2 x 2 triangle under a header of numbers is indistinguishable from three rows of data.
    sizes = [3, 4, 14, 60] if labeling in ("numbered_header", "integers") else [2, 3, 4, 14, 60]
    layouts = [(" ", None), ("\t", None), (",", ""), (" ", "NA")]
    for seed, (size, (delimiter, padding)) in enumerate(itertools.product(sizes, layouts)):
        matrix = generate_correlation(size, seed)
        rows, expected_names = format_triangle(matrix, is_upper, labeling, padding)
        values, names = read_covariance(write_rows(tmp_path / "r.txt", rows, delimiter))
        np.testing.assert_array_equal(values, matrix, err_msg=f"{size}, {delimiter!r}, {padding!r}")
        assert names == expected_names


@pytest.mark.parametrize("is_upper", [False, True])
def test_triangle_with_title_note_and_decimal_commas(tmp_path, is_upper):
    matrix = generate_correlation(230, 0)
    rows = [[cell.replace(".", ",") for cell in row] for row in format_triangle(matrix, is_upper)[0]]
    path = write_rows(tmp_path / "r.csv", [["Table 1"], [], *rows, [], ["Note. N = 300"]], ";")
    np.testing.assert_array_equal(read_covariance(path)[0], matrix)


@pytest.mark.parametrize("is_upper", [False, True])
def test_triangle_in_workbook(tmp_path, is_upper):
    matrix = generate_correlation(14, 0)
    table = pd.DataFrame(matrix).where((np.triu if is_upper else np.tril)(np.ones((14, 14), bool)))
    table.to_excel(tmp_path / "r.xlsx", header=False, index=False)
    np.testing.assert_array_equal(read_covariance(tmp_path / "r.xlsx")[0], matrix)


def test_fit_of_ragged_triangle_matches_fit_of_matrix(tmp_path):
    matrix = generate_correlation(14, 1)
    path = write_rows(tmp_path / "r.txt", format_triangle(matrix, is_upper=False)[0])
    expected = dcq.fit(covariance=matrix, alpha=0.1).objective
    assert dcq.fit(covariance=path, alpha=0.1).objective == pytest.approx(expected)
    with pytest.raises(dcq.InputError, match="covariance="):
        dcq.read(path, transpose=True)


@pytest.mark.parametrize("is_upper", [False, True])
def test_labelled_triangle_without_diagonal_is_rejected(tmp_path, is_upper):
    rows = format_triangle(generate_correlation(6, 0), is_upper, "both")[0]
    path = write_rows(tmp_path / "r.txt", [[cell for cell in row if cell != "1.0"] for row in rows])
    with pytest.raises(dcq.InputError, match="include its diagonal"):
        read_covariance(path)


@pytest.mark.parametrize("row_index", range(1, 7))
@pytest.mark.parametrize("is_upper", [False, True])
def test_triangle_with_omitted_value_is_rejected(tmp_path, is_upper, row_index):
    rows = format_triangle(generate_correlation(8, 0), is_upper)[0]
    del rows[row_index][1]
    with pytest.raises(dcq.InputError):
        dcq.fit(covariance=write_rows(tmp_path / "r.txt", rows), alpha=0.1)
