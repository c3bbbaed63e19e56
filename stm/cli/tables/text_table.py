"""CSV and TSV files as cells of text, so that every cell can be written back as it was."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from stm.cli.tables.numbers import find_missing, parse_numbers
from stm.files import atomic_write

_DELIMITERS = "\t;|,"  # Ties go to the earlier one, since cells often contain commas.
_LAYOUT_ROWS = 200  # The delimiter and the header are inferred from this many rows.
_MAX_INCREASING_FRACTION = 0.1  # Of the rows. If more of them increase, that is a property of the data.
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".gz", ".zip")
_BYTE_ORDER_MARK = "\ufeff"
_FORMULA = re.compile(r"\s*[-+=@＝＋－＠]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"\s*[-+]+[\d.,'’\s%$€£¥₹]*(?:[eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class TextTable:
    """The non-empty rows below a file's header, indexed by their row numbers, which start at 1."""

    cells: pd.DataFrame
    header: list[str]
    header_row: int  # 0 if the file has none, and `header` is generated
    delimiter: str
    encoding: str
    has_byte_order_mark: bool

    @property
    def names(self) -> list[str]:
        """The header without padding, empty names or duplicates."""
        names: list[str] = []
        for number, cell in enumerate(self.header, 1):
            name = " ".join(cell.encode(errors="replace").decode().split())
            names.append(make_unique_name(name or f"column_{number}", names))
        return names


def make_unique_name(name: str, existing: list[str]) -> str:
    suffix = 2
    candidate = name
    while candidate in existing:
        candidate, suffix = f"{name}_{suffix}", suffix + 1
    return candidate


def read_table(path: Path, encoding: str, delimiter: str | None, header_row: int | None) -> TextTable:
    """Read `path`. A `delimiter` or `header_row` of None is inferred."""
    # Undecodable bytes are kept and written back, so text in any superset of ASCII is preserved.
    text = path.read_bytes().decode(encoding, "surrogateescape")
    if "\0" in text:
        raise ValueError(
            f"it is not {encoding} text: save it as CSV, or for Unicode text pass --encoding utf-16"
        )
    content = text.removeprefix(_BYTE_ORDER_MARK)
    if not content.strip():
        raise ValueError("it is empty")
    delimiter = delimiter or max(_DELIMITERS, key=lambda candidate: _count_aligned_rows(content, candidate))
    cells = pd.read_csv(
        io.StringIO(content),
        sep=delimiter,
        names=range(max(_count_cells(content, delimiter))),
        index_col=False,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        encoding_errors="surrogateescape",
    )
    cells.index += 1
    cells = cells[[any(map(str.strip, row)) for row in cells.to_numpy()]]
    if header_row is None:
        header_row = _find_header_row(cells.head(_LAYOUT_ROWS))
    if header_row and header_row not in cells.index:
        raise ValueError(f"--header-row {header_row} is an empty row, or past the end")
    cells = cells.loc[header_row:]
    cells = cells.loc[:, (cells != "").any()]
    header = [f"column_{number}" for number in range(1, cells.shape[1] + 1)]
    if header_row:
        header, cells = list(cells.loc[header_row]), cells.drop(index=header_row)
        _check_alignment(cells, header, delimiter)
    return TextTable(cells, header, header_row, delimiter, encoding, has_byte_order_mark=content != text)


def _count_cells(text: str, delimiter: str) -> list[int]:
    """Return the number of cells in each of the first non-empty rows."""
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        return [len(row) for row in islice(filter(None, rows), _LAYOUT_ROWS)]
    except csv.Error as error:
        raise ValueError(f"a quote is not closed before line {rows.line_num}: {error}") from error


def _count_aligned_rows(text: str, delimiter: str) -> int:
    """Return the number of rows that have the most frequent cell count, or 0 if that count is 1."""
    [(cell_count, row_count)] = Counter(_count_cells(text, delimiter)).most_common(1)
    return row_count if cell_count > 1 else 0


def _find_header_row(cells: pd.DataFrame) -> int:
    """Return the number of the fullest row above the first row of numbers, or 0 if there is none."""
    values = cells.apply(lambda column: parse_numbers(column, ".").fillna(parse_numbers(column, ",")))
    is_number, is_filled = values.notna(), ~cells.apply(find_missing)
    is_numeric_column = is_number.sum() >= (is_filled.sum() / 2).clip(lower=1)
    if not is_numeric_column.any():
        return int(cells.index[0])
    numbers, filled = (mask.loc[:, is_numeric_column].sum(axis=1) for mask in (is_number, is_filled))
    first_data_row = (numbers > filled / 2).idxmax()
    cell_counts = (cells.loc[: first_data_row - 1] != "").sum(axis=1)
    min_cell_count = min(2, is_numeric_column.sum())  # A title has one cell.
    if len(cell_counts) and cell_counts.max() >= min_cell_count:
        # Among equally full rows, a title precedes an empty row, and a row of units follows the header.
        fullest = cell_counts.index[cell_counts == cell_counts.max()]
        return int(fullest[-1] if cells.shape[1] == 1 else fullest[~(fullest - 1).isin(fullest)][-1])
    if len(cell_counts) or _resembles_header(values.loc[:, is_numeric_column].to_numpy()):
        raise ValueError(
            f"row {first_data_row} holds numbers, and may be a header: pass --header-row {first_data_row} "
            "if it is. If the table has no header, remove any title and pass --header-row 0; "
            "if it is one column with decimal commas, pass --delimiter ';'"
        )
    return 0


def _resembles_header(rows: np.ndarray) -> bool:
    """Return whether the first of `rows` increases as years or wavelengths do, and data seldom does."""
    increments = np.diff(rows)
    is_increasing = (increments > 0).all(axis=1)
    is_evenly_spaced = len(set(increments[0])) == 1 < len(increments[0])
    return is_increasing[0] and (is_evenly_spaced or is_increasing.mean() < _MAX_INCREASING_FRACTION)


def _check_alignment(cells: pd.DataFrame, header: list[str], delimiter: str) -> None:
    """Raise ValueError if a row extends past the header, since its cells may then be in the wrong columns."""
    name_count = max(index for index, name in enumerate(header, 1) if name.strip())
    is_too_long = (cells.iloc[:, name_count:] != "").any(axis=1)
    if is_too_long.any():
        raise ValueError(
            f"row {is_too_long.idxmax()} has more cells than the header's {name_count}: "
            f"name every column, and quote any cell that contains {delimiter!r}"
        )


def check_table_path(path: Path) -> None:
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise ValueError(f"cannot write {path}: the table is written as text, so name it .csv or .tsv")


def write_table(path: Path, table: TextTable, results: pd.DataFrame, decimal: str) -> None:
    """Write `table` with the columns `results` appended, in its own format unless the suffix excludes it."""
    suffix, delimiter = path.suffix.lower(), table.delimiter
    if suffix == ".tsv":
        delimiter = "\t"
    elif suffix == ".csv" and delimiter == "\t":
        delimiter = ";" if decimal == "," else ","
    header = table.header + [make_unique_name(name, table.names) for name in results.columns]
    result_cells = results.map(lambda value: f"{value:.6g}".replace(".", decimal)).reindex(table.cells.index)
    rows = np.vstack([header, np.hstack([table.cells, result_cells.fillna("")])], dtype=object)
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding=table.encoding, errors="surrogateescape", newline="") as file,
    ):
        file.write(_BYTE_ORDER_MARK * table.has_byte_order_mark)
        csv.writer(file, delimiter=delimiter).writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate."""
    return f"'{cell}" if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell
