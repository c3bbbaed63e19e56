"""The measurements in a table of text: which columns and rows to cluster, and their values."""

import re
import reprlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from stm.cli.tables.numbers import find_missing, parse_numbers
from stm.cli.tables.text_table import TextTable

RESULT_NAMES = ("cluster", "probability", "p_value")
_SAMPLE_ROWS = 2000  # A column's type and decimal mark are inferred from about this many rows.
_IDENTIFIER_NAME = re.compile(r"(?i:(?:^|[\W_])id)$|[a-z]I[dD]$")
_MIN_COUNTER_LENGTH = 10  # Fewer distinct integers can be consecutive by chance.
_TOTAL_TOLERANCE = 1e-3  # Relative; allows for the rounding of the cells.


class Features(NamedTuple):
    values: pd.DataFrame  # NaN marks a missing cell. Rows without a measurement are absent.
    unused_columns: dict[str, str]  # The reason for each column that is only passed through.
    decimal: str


def extract_features(
    table: TextTable,
    columns: Collection[str],
    excluded: Collection[str],
    missing_markers: Collection[str],
    decimal: str | None,
) -> Features:
    """Return the values of `columns`, by default of all columns of measurements that are not `excluded`."""
    cells = table.cells.set_axis(table.names, axis=1)
    for name in (*columns, *excluded):
        if name not in cells:
            raise ValueError(f"it has no column {name!r}, only {', '.join(map(repr, table.names))}")
    unused = {name: "excluded" for name in cells if name in excluded or (columns and name not in columns)}
    if not columns and set(RESULT_NAMES) <= set(cells):
        unused |= dict.fromkeys(RESULT_NAMES, "earlier result")
    cells = cells.drop(columns=list(unused))
    cells = cells.mask(cells.apply(find_missing, markers=missing_markers), "")

    samples = {name: _sample_filled_cells(cells[name]) for name in cells}
    marks = dict.fromkeys(samples, decimal) if decimal else _infer_decimal_marks(samples, table.delimiter)
    for name, sample in samples.items():
        if sample.empty:
            unused[name] = "empty"
        elif not columns and parse_numbers(sample, marks[name]).notna().mean() <= 0.5:
            unused[name] = "text"
    values = pd.DataFrame(
        {name: parse_numbers(cells[name], marks[name]) for name in cells if name not in unused}
    )
    values = _drop_total_row(values.dropna(how="all"))
    for name in values:
        if not columns and (reason := _find_exclusion_reason(values[name].dropna(), cells[name])):
            unused[name] = reason
    values = values.drop(columns=list(unused), errors="ignore").dropna(how="all")
    if values.empty:
        reasons = ", ".join(f"{name!r} ({reason})" for name, reason in unused.items())
        raise ValueError(
            f"it has no column of measurements, only {reasons:.300}, with the --delimiter {table.delimiter!r}"
            if len(cells)
            else "it has no rows below its header"
        )
    for name in values:
        _check_numbers(values[name], cells[name])
    uses_commas = any(marks[name] == "," for name in values)
    unused = {name: unused[name] for name in table.names if name in unused}
    return Features(values, unused, "," if uses_commas else ".")


def _sample_filled_cells(column: pd.Series) -> pd.Series:
    filled = column[column != ""]
    return filled.iloc[:: max(1, len(filled) // _SAMPLE_ROWS)]


def _infer_decimal_marks(samples: dict[str, pd.Series], delimiter: str) -> dict[str, str]:
    """Return the mark under which more of each column's cells are numbers, or on a tie the other columns'."""
    parsed = {name: (parse_numbers(s, "."), parse_numbers(s, ",")) for name, s in samples.items()}
    # Dates and version numbers can resemble numbers, so a column of mostly text is no evidence.
    margins = {
        name: point.count() - comma.count() if 2 * max(point.count(), comma.count()) > len(point) else 0
        for name, (point, comma) in parsed.items()
    }
    table_margin = sum(margins.values())
    for name, (point, comma) in parsed.items():
        ambiguous = samples[name][(point - comma).abs() > 0]
        if delimiter != ";":  # Only files with semicolons usually have points between groups of digits.
            ambiguous = ambiguous[ambiguous.str.contains(",")]
        if len(ambiguous) and not (margins[name] or table_margin):
            raise ValueError(
                f"{ambiguous.iloc[0]!r} in row {ambiguous.index[0]}, column {name!r}, is ambiguous: "
                "pass --decimal . or --decimal ,"
            )
    return {name: "," if (margin or table_margin) < 0 else "." for name, margin in margins.items()}


def _drop_total_row(values: pd.DataFrame) -> pd.DataFrame:
    """Remove a last row in which every number is the sum of its column."""
    if len(values) < _MIN_COUNTER_LENGTH:
        return values
    last_row = values.iloc[-1].dropna()
    sums = values.iloc[:-1][last_row.index].sum()
    return values.iloc[:-1] if last_row.any() and np.allclose(last_row, sums, _TOTAL_TOLERANCE, 0) else values


def _find_exclusion_reason(values: pd.Series, cells: pd.Series) -> str | None:
    """Return why a column of numbers holds no measurements, or None if it does."""
    if values.nunique() <= 1:
        return "constant"
    if (values % 1 != 0).any():
        return None
    is_counter = len(values) >= _MIN_COUNTER_LENGTH and values.is_unique and (
        values.max() - values.min() < 1.5 * len(values)  # Some rows may have been deleted.
    )  # fmt: skip
    has_leading_zeros = cells.str.fullmatch(r"0\d+").any()
    return "identifier" if is_counter or has_leading_zeros or _IDENTIFIER_NAME.search(values.name) else None


def _check_numbers(values: pd.Series, cells: pd.Series) -> None:
    invalid = cells[values.index][~np.isfinite(values) & (cells[values.index] != "")]
    if len(invalid):
        raise ValueError(
            f"{reprlib.repr(invalid.iloc[0])} in row {invalid.index[0]}, column {values.name!r}, is not a "
            "finite number like the column's other cells: correct it, or pass it to --missing, "
            "or the column to --exclude"
        )
