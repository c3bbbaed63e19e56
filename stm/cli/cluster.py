"""`stm cluster`."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

import stm
from stm.cli.options import Device, Seed, resolve_device
from stm.cli.paths import OutputPathRegistry
from stm.cli.terminal import show_progress

if TYPE_CHECKING:
    import pandas as pd

    from stm.mixtures.modules import MixtureModel


def cluster(
    source: Annotated[
        Path, Argument(metavar="TABLE", help="A CSV or TSV file.", exists=True, dir_okay=False)
    ],
    target: Annotated[
        Path, Argument(metavar="OUT", help="The table to write, with cluster, probability and p_value added.")
    ],
    components: Annotated[
        int | None, Option(min=1, help="The number of clusters. By default it is selected.")
    ] = None,
    structure: Annotated[
        Literal["full", "tied", "diag", "spherical", "low-rank"] | None,
        Option(help="The form of the scatter matrices. By default it is selected."),
    ] = None,
    family: Annotated[Literal["student-t", "gaussian"], Option(help="The components.")] = "student-t",
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A column to use; repeatable. By default all that hold measurements."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column not to use; repeatable.")
    ] = None,
    missing: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Another marker of a missing cell, such as -999.")
    ] = None,
    delimiter: Annotated[
        str | None, Option(help="By default a comma, semicolon, tab or bar, as inferred.")
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark. By default inferred.")
    ] = None,
    header_row: Annotated[
        int | None, Option(min=0, help="The header's row number, or 0 for none. By default inferred.")
    ] = None,
    encoding: Annotated[str, Option(help="Needed only for UTF-16.")] = "utf-8",
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw the clusters: PNG, SVG or PDF.")
    ] = None,
    model_out: Annotated[Path | None, Option(metavar="FILE", help="Also save the model.")] = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Cluster the rows of a table, and score each as an anomaly."""
    if not find_spec("pandas"):
        raise ValueError("this command needs pandas: install the extra stm-torch[tables]")
    from stm.cli.tables.features import extract_features
    from stm.cli.tables.plot import check_plot_path, plot_clusters
    from stm.cli.tables.summary import print_clusters, print_unused_cells
    from stm.cli.tables.text_table import check_table_path, read_table, write_table

    delimiter = "\t" if delimiter == r"\t" else delimiter
    if delimiter is not None and len(delimiter) != 1:
        raise BadParameter(f"{delimiter!r} is not one character", param_hint="--delimiter")
    outputs = OutputPathRegistry([source])
    check_table_path(outputs.reserve_path(target, "the labelled table"))
    if plot:
        check_plot_path(outputs.reserve_path(plot, "the plot"))
    if model_out:
        outputs.reserve_path(model_out, "the model")
    try:
        table = read_table(source, encoding, delimiter, header_row)
        features = extract_features(table, column or (), exclude or (), missing or (), decimal)
    except (ValueError, LookupError) as error:  # A LookupError names an unknown encoding.
        raise ValueError(f"{source}: {str(error).strip()}") from error
    print_unused_cells(table, features)

    with show_progress(source.name) as update_progress:
        selection = stm.select_mixture(
            features.values,
            components,
            structure,
            family=family,
            seed=seed,
            device=resolve_device(device),
            progress=update_progress,
        )
    results = _score_rows(selection.model, features.values)
    write_table(target, table, results, features.decimal)
    if model_out:
        stm.save(selection.model, model_out)
    if plot:
        plot_clusters(plot, selection.model, features.values, results)
    print_clusters(selection, features.values, results)


def _score_rows(model: MixtureModel, values: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd
    import torch

    from stm.cli.tables.features import RESULT_NAMES

    with torch.no_grad():
        probabilities, labels = model.responsibilities(values).max(-1)
        columns = labels, probabilities, model.compute_p_values(values)
    return pd.DataFrame(
        dict(zip(RESULT_NAMES, (t.cpu().numpy() for t in columns), strict=True)), values.index
    )
