import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import adjusted_rand_score

import stm
from stm.cli.tables.features import extract_features
from stm.cli.tables.numbers import parse_numbers
from stm.cli.tables.text_table import read_table, write_table

CLASSES = np.repeat([0, 1], [40, 20])
VALUES = (np.random.default_rng(0).normal(size=(60, 2)) + 10 * CLASSES[:, None]).round(2) * [1, 1000]
HEADER = ["id", "length", "mass", "site"]
ROWS = [[str(i), f"{a:.2f}", f"{b:.0f}", f"café, {i % 3}"] for i, (a, b) in enumerate(VALUES)]


def format_table(rows=(HEADER, *ROWS), delimiter=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def map_column(index, function, rows=ROWS):
    return [[*row[:index], function(row[index]), *row[index + 1 :]] for row in rows]


def read_features(content, header_row=None, columns=(), missing=(), decimal=None):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(Path("table.csv"), "utf-8", None, header_row)
    return extract_features(table, columns, (), missing, decimal)


def read_cells(name, delimiter=","):
    return list(csv.reader(io.StringIO(Path(name).read_bytes().decode(), newline=""), delimiter=delimiter))


DECIMAL_COMMA_ROWS = map_column(1, lambda cell: cell.replace(".", ","))
FILE_VARIANTS = {
    "clean": format_table(),
    "tabs": format_table(delimiter="\t"),
    "semicolons": format_table(delimiter=";"),
    "decimal commas": format_table([HEADER, *DECIMAL_COMMA_ROWS], ";"),
    "quoted decimal commas": format_table([HEADER, *DECIMAL_COMMA_ROWS]),
    "grouping commas": format_table([HEADER, *map_column(2, lambda cell: f"{int(cell):,}")]),
    "grouping points": format_table(
        [HEADER, *map_column(2, lambda cell: f"{int(cell):,}".replace(",", "."), DECIMAL_COMMA_ROWS)], ";"
    ),
    "units in cells": format_table([HEADER, *map_column(1, lambda cell: f"{cell} mm")]),
    "title": "Survey, 2024\n\n" + format_table(),
    "padded title": format_table([["Survey", "", "", ""], ["", "", "", ""], HEADER, *ROWS], ";"),
    "separator line": "sep=;\n" + format_table(delimiter=";"),
    "empty rows": format_table([HEADER, [], *ROWS[:9], ["", " ", "", ""], *ROWS[9:], [], []]),
    "row of units": format_table([HEADER, ["", "mm", "g", ""], *ROWS]),
    "repeated header": format_table([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "footer": format_table([HEADER, *ROWS, ["Source: our survey"]]),
    "total": format_table([HEADER, *ROWS, ["Total", *(f"{total:.2f}" for total in VALUES.sum(0)), ""]]),
    "trailing delimiters": format_table([[*row, ""] for row in (HEADER, *ROWS)]),
    "byte order mark": format_table().encode("utf-8-sig"),
    "Windows-1252": format_table().encode("cp1252"),
    "carriage returns": format_table(lineterminator="\r"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_give_the_same_values(variant):
    features = read_features(FILE_VARIANTS[variant])
    assert list(features.values) == ["length", "mass"]
    np.testing.assert_allclose(features.values, VALUES)
    assert features.unused_columns == {"id": "identifier", "site": "text"}


def test_table_without_header_keeps_its_first_row():
    np.testing.assert_allclose(read_features(format_table(VALUES[:, ::-1].tolist())).values, VALUES[:, ::-1])


def test_single_column_is_read():
    np.testing.assert_allclose(
        read_features(format_table([["x"], *VALUES[:, :1].tolist()])).values, VALUES[:, :1]
    )


def test_markers_become_missing_cells():
    rows = [["a", "b"], ["NA", "1.5"], ["2.5", "-999"], ["#DIV/0!", "3.5"], ["1.5", ""], ["0.5", "0.25"]]
    values = read_features(format_table(rows), missing=["-999"]).values
    assert values.isna().to_numpy().tolist() == [[1, 0], [0, 1], [1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    "content, message",
    [
        (format_table([HEADER, *ROWS, ["60", "<0.5", "3", "x"]]), "'<0.5' in row 62, column 'length'"),
        (format_table([HEADER, *ROWS, ["60", "inf", "3", "x"]]), "'inf' in row 62"),
        (format_table([HEADER, *ROWS, ["60", "1", "5", "3", "x"]]), "row 62 has more cells"),
        ("a;b\n1.234;5\n987;6\n2.100;9\n", "'1.234' in row 2, column 'a', is ambiguous"),
        (format_table([[2020, 2021, 2022], *np.tile(VALUES, 2)[:, :3].tolist()]), "--header-row 1"),
        ("mass\n1,5\n2,25\n3,5\n", "decimal commas"),
        (format_table().encode("utf-16"), "--encoding utf-16"),
        ("a b\n1 2\n3 4\n", "no column of measurements"),
        ("a,b\n", "no rows"),
        ("\n \n", "empty"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_ambiguous_or_invalid_file_names_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        read_features(content)


def test_options_resolve_ambiguous_files():
    assert list(read_features("a;b\n1.234;5\n987;6\n", decimal=",").values["a"]) == [1234, 987]
    assert list(read_features("1,2,3\n5,3,1\n7,2,4\n", header_row=1).values) == ["1", "2", "3"]
    assert list(read_features(format_table(), columns=["id", "mass"]).values) == ["id", "mass"]


@given(st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_numbers_are_parsed(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    cells = pd.Series([text, f"{text} €", f" {text.replace('-', '−')}%"], dtype=object)
    np.testing.assert_allclose(parse_numbers(cells, marks[1]), cents / 100)


def test_formulas_stay_text_and_signed_numbers_stay_numbers():
    formulas, others = (
        ["=1+1", "@SUM(A1)", "-2+3", " =A1", "+cmd|x", "\tx"],
        ["-1.5", "+3", "-1e-3", "-", "a=b"],
    )
    Path("table.csv").write_text(format_table([["=x", "y"], *([cell, "1"] for cell in formulas + others)]))
    table = read_table(Path("table.csv"), "utf-8", None, None)
    write_table(Path("out.csv"), table, pd.DataFrame({"y": [0.5]}, [2]), ".")
    header, *rows = read_cells("out.csv")
    assert header == ["'=x", "y", "y_2"]
    assert [row[0] for row in rows] == [f"'{cell}" for cell in formulas] + others


def test_output_holds_every_cell_and_the_models_results(run_cli):
    rows = [*ROWS, ["60", "", "10200", 'a "b"\nc'], ["61", "5", "-9000", ""], ["62", "", "NA", "none"]]
    Path("table.csv").write_text(format_table([HEADER, *rows]), newline="")
    result = run_cli("cluster table.csv out.csv --plot clusters.png --model-out model.safetensors")
    header, *written = read_cells("out.csv")
    assert header == [*HEADER, "cluster", "probability", "p_value"]
    assert [row[:4] for row in written] == rows and written[-1][4:] == ["", "", ""]
    output = pd.read_csv("out.csv")[:-1]
    assert list(output["cluster"][:61]) == [*CLASSES, 1]  # The largest cluster is first.
    assert output["p_value"].idxmin() == 61
    expected = stm.load("model.safetensors").responsibilities(output).detach().amax(-1)
    np.testing.assert_allclose(output["probability"], expected, rtol=1e-5)
    assert "K = 2" in result.stdout and "id (identifier), site (text)" in result.stderr
    assert Image.open("clusters.png").size == (840, 600)


def test_output_keeps_the_format_of_the_input(run_cli):
    Path("table.csv").write_bytes(FILE_VARIANTS["decimal commas"].encode("cp1252"))
    result = run_cli("cluster table.csv out.csv --components 2 --structure diag --family gaussian")
    output = pd.read_csv("out.csv", sep=";", decimal=",", encoding="cp1252")
    assert adjusted_rand_score(CLASSES, output["cluster"]) == 1 and output["p_value"].between(0, 1).all()
    assert output["site"][0] == "café, 0" and "gaussian-mixture: K = 2, diag" in result.stdout


@pytest.mark.parametrize(
    "arguments, reason",
    [
        ("table.csv", "would overwrite the input"),
        ("out.xlsx", ".csv or .tsv"),
        ("out.csv --plot clusters.doc", "--plot"),
        ("out.csv --exclude height", "no column 'height'"),
        ("out.csv --encoding utf-9", "unknown encoding"),
    ],
)
def test_invalid_arguments_change_no_file(assert_fails, arguments, reason):
    Path("table.csv").write_text(format_table(), newline="")
    assert_fails(f"cluster table.csv {arguments}", reason)
