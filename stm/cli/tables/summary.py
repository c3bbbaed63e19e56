"""What `stm cluster` prints."""

from collections.abc import Iterable

import pandas as pd

from stm.cli.tables.features import Features
from stm.cli.tables.text_table import TextTable
from stm.cli.terminal import print_result, print_table, print_warning
from stm.fitting.selection.select import Selection

ANOMALY_P_VALUE = 0.001
_MAX_LISTED_ITEMS = 20
_LISTED_CANDIDATES = 3


def print_unused_cells(table: TextTable, features: Features) -> None:
    if table.header_row == 0:
        print_warning("the table has no header, so its columns are numbered")
    elif table.header_row > 1:
        print_warning(f"the header is row {table.header_row}; the rows above it are left out")
    if features.unused_columns:
        reasons = (f"{name} ({reason})" for name, reason in features.unused_columns.items())
        print_warning(f"columns passed through: {_join_items(reasons)}")
    if len(unused_rows := table.cells.index.difference(features.values.index)):
        print_warning(f"rows passed through, with no measurement: {_join_items(unused_rows)}")


def print_clusters(selection: Selection, values: pd.DataFrame, results: pd.DataFrame) -> None:
    """Print the selected model, its nearest rivals, and each cluster's size and medians."""
    model, labels = selection.model, results["cluster"]
    rivals = selection.candidates[1 : 1 + _LISTED_CANDIDATES]
    best_criterion = selection.candidates[0].criterion
    print_result(f"{len(values):,} rows, {model.dim} columns, {values.isna().sum().sum():,} missing cells")
    print_result(f"{model.kind}: K = {model.n_components}, {model.structure} scatter")
    if rivals:
        margins = (
            f"K = {c.n_components} {c.structure} (+{c.criterion - best_criterion:.1f})" for c in rivals
        )
        print_result(f"next best by ICL: {_join_items(margins)}")
    anomaly_count = (results["p_value"] < ANOMALY_P_VALUE).sum()
    expected_count = ANOMALY_P_VALUE * len(values)
    print_result(f"rows with p below {ANOMALY_P_VALUE}: {anomaly_count:,} ({expected_count:.1f} expected)")
    print_result("")
    sizes, medians = (
        labels.groupby(labels).size(),
        values.iloc[:, :_MAX_LISTED_ITEMS].groupby(labels).median(),
    )
    probabilities = results["probability"].groupby(labels).mean()
    print_table(
        [
            ["cluster", *map(str, sizes.index)],
            ["rows", *map(str, sizes)],
            ["mean probability", *(f"{p:.2f}" for p in probabilities)],
            *([f"median {name}", *(f"{value:.6g}" for value in medians[name])] for name in medians),
        ]
    )


def _join_items(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    excess_count = len(texts) - _MAX_LISTED_ITEMS
    return ", ".join(texts[:_MAX_LISTED_ITEMS]) + (f" and {excess_count:,} more" if excess_count > 0 else "")
