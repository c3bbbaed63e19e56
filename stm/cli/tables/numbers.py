"""Numbers as spreadsheets format them: with either decimal mark, digit groups, symbols and units."""

import re
from collections.abc import Collection

import pandas as pd

_MISSING_MARKERS = {
    *("", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "none", "null", r"\n"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#nv"),
}
_SWAP_MARKS = str.maketrans(",.", ".,")
_SYMBOL = r"\s*[%$€£¥₹]?\s*"
# Groups have three digits, except the inner ones in India. An apostrophe in front forces text in Excel.
_DIGITS = r"[1-9]\d{0,2}(?:[,'’\s]\d{2,3})*[,'’\s]\d{3}|\d*"
_FORMATTED_NUMBER = re.compile(
    rf"'?(?P<sign>[-−+(]?){_SYMBOL}(?P<inner_sign>[-−]?)(?P<digits>{_DIGITS})"
    rf"(?P<rest>(?:\.\d*)?(?:[eE][-+]?\d+)?){_SYMBOL}(?P<trailing_sign>-?)\)?"
)
_UNIT_SUFFIX = re.compile(r"(?<=\d)\s?[A-Za-zµμ°Ω][A-Za-zµμ/²³]{0,7}$")
_MAX_NUMBER_LENGTH = 64  # characters; bounds the pattern's backtracking


def find_missing(cells: pd.Series, markers: Collection[str] = ()) -> pd.Series:
    """Return which `cells` are empty, or hold one of `markers` or a usual marker of a missing value."""
    return cells.str.strip().str.lower().isin({*_MISSING_MARKERS, *(m.strip().lower() for m in markers)})


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Return the value of each cell under the decimal mark `decimal`, and NaN where it has none."""
    cells = _remove_unit(cells)
    if decimal == ",":
        cells = cells.str.translate(_SWAP_MARKS)
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    remaining = cells[values.isna()]
    return values.fillna(remaining.map({cell: _parse_formatted_number(cell) for cell in set(remaining)}))


def _remove_unit(cells: pd.Series) -> pd.Series:
    """Remove a suffix such as " mm", if most cells that are not empty end in the same one."""
    filled = cells[cells != ""]
    unit = _UNIT_SUFFIX.search(filled.iloc[len(filled) // 2][-_MAX_NUMBER_LENGTH:]) if len(filled) else None
    return cells.str.removesuffix(unit[0]) if unit and filled.str.endswith(unit[0]).mean() > 0.5 else cells


def _parse_formatted_number(cell: str) -> float:
    match = len(cell) <= _MAX_NUMBER_LENGTH and _FORMATTED_NUMBER.fullmatch(cell.strip())
    if not match:
        return float("nan")
    sign = "-" if match["sign"].strip("+") or match["inner_sign"] or match["trailing_sign"] else ""
    try:
        return float(sign + re.sub(r"\D", "", match["digits"]) + match["rest"])
    except ValueError:  # There are no digits.
        return float("nan")
