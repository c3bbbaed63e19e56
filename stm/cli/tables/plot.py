"""A picture of a table's clusters."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stm.cli.tables.summary import ANOMALY_P_VALUE
from stm.files import atomic_write
from stm.mixtures.modules import MixtureModel

_MAX_PLOTTED_ROWS = 20_000
_RIDGE = 1e-6  # Added to the variances within clusters of standardised columns.


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise ValueError(f"--plot must end in .png, .jpg, .svg or .pdf, got {path}")


@matplotlib.rc_context({"text.parse_math": False})  # Column names may contain "$".
def plot_clusters(path: Path, model: MixtureModel, values: pd.DataFrame, results: pd.DataFrame) -> None:
    """Draw the imputed rows by cluster: a histogram of one column, else a scatter plot."""
    step = -(-len(values) // _MAX_PLOTTED_ROWS)
    values, results = values.iloc[::step], results.iloc[::step]
    values = pd.DataFrame(model.impute(values).numpy(force=True), values.index, values.columns, float)
    points = values if values.shape[1] <= 2 else _project_rows(values, results["cluster"])
    figure = Figure(figsize=(7, 5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel=points.columns[0], ylabel=[*points.columns, "rows"][1])
    for cluster, members in points.groupby(results["cluster"]):
        if points.shape[1] == 1:
            edges = np.histogram_bin_edges(points, "sqrt")
            axes.hist(members.iloc[:, 0], list(edges), alpha=0.7, label=f"cluster {cluster}")
        else:
            x, y = members.to_numpy().T
            axes.scatter(x, y, s=12, alpha=0.7, linewidths=0, label=f"cluster {cluster}")
    anomalies = points[results["p_value"] < ANOMALY_P_VALUE]
    if len(anomalies) and points.shape[1] == 2:
        x, y = anomalies.to_numpy().T
        axes.scatter(x, y, marker="x", color="black", label=f"p < {ANOMALY_P_VALUE}")
    figure.legend(loc="outside right upper")
    with atomic_write(path) as temporary:
        figure.savefig(temporary)


def _project_rows(values: pd.DataFrame, labels: pd.Series) -> pd.DataFrame:
    """Return the two linear discriminants of the clusters, completed by principal axes if there are fewer."""
    standardised = ((values - values.mean()) / values.std()).fillna(0)
    x, means = standardised.to_numpy(), standardised.groupby(labels).transform("mean").to_numpy()
    within = np.cov(x - means, rowvar=False) + _RIDGE * np.eye(x.shape[1])
    whitening = np.linalg.inv(np.linalg.cholesky(within)).T
    discriminant_count = min(2, labels.nunique() - 1)
    directions = np.linalg.svd(means @ whitening, full_matrices=False).Vh[:discriminant_count]
    discriminants = x @ whitening @ directions.T
    residuals = x - discriminants @ np.linalg.pinv(discriminants) @ x if discriminant_count else x
    principal_axes = np.linalg.svd(residuals, full_matrices=False).Vh[: 2 - discriminant_count]
    names = [f"discriminant {i + 1}" for i in range(discriminant_count)]
    names += [f"principal component {i + 1}" for i in range(2 - discriminant_count)]
    return pd.DataFrame(np.hstack([discriminants, residuals @ principal_axes.T]), values.index, names)
