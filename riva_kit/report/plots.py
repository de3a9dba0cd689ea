"""The report's plots, as SVG data URLs. Each is small and has its title in the HTML, so they wrap in narrow windows."""

import base64
import io
from itertools import chain, cycle, islice

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from riva_kit.data.dataset import Dataset
from riva_kit.evaluation.nuclei import get_abnormal_class_ids
from riva_kit.report.analysis import ClassMetrics

LINE_COLOUR = "#1c2430"
LEARNING_RATE_LABEL, SPEED_LABEL = "Learning\nrate", "Steps a\nsecond"
GRADE_PALETTES = {
    "normal": ("#0072b2", "#009e73", "#56b4e9", "#5f6b7a"),  # blue, green and grey
    "low": ("#f0d000", "#f08c00", "#a67c00"),  # yellow and orange
    "high": ("#d7191c", "#e561b8", "#5e1a8a", "#7a1010"),  # red and purple
}


def assign_class_colours(dataset: Dataset) -> list[str]:
    """Return a CSS colour for each class, from the palette of its grade, or from all palettes without grades."""
    if not get_abnormal_class_ids(dataset):
        return list(islice(cycle(chain(*GRADE_PALETTES.values())), len(dataset.classes)))
    palettes = {grade: cycle(palette) for grade, palette in GRADE_PALETTES.items()}
    return [next(palettes[cell_class.grade]) for cell_class in dataset.classes]


def _to_data_url(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def plot_precision_recall(metrics: ClassMetrics, colour: str) -> str:
    """Plot the precision-recall curve of one class, with a circle at the operating point of the marked nuclei."""
    figure = Figure((3.2, 2.3), layout="constrained")
    axes, recall = figure.subplots(), np.linspace(0, 1, len(metrics.precision_curve))
    axes.fill_between(recall, metrics.precision_curve, step="pre", color=colour, alpha=0.3, linewidth=0)
    axes.step(recall, metrics.precision_curve, color=LINE_COLOUR, linewidth=1.2)
    if metrics.precision is not None:
        axes.plot(metrics.recall, metrics.precision, "o", color="white", markeredgecolor=LINE_COLOUR, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1.03), xlabel="Recall", ylabel="Precision")
    return _to_data_url(figure)


def _get_panel_columns(history: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each panel of `plot_training_curves`, named by its axis label."""
    terms = pd.DataFrame(history["terms"].tolist(), history.index)
    columns = [
        history["loss"].rename("Loss"),
        *(terms[name].rename(f"{name}\nterm") for name in terms if terms.shape[1] > 1),
        history["learning_rate"].rename(LEARNING_RATE_LABEL),
        history["steps_per_second"].rename(SPEED_LABEL),
    ]
    return pd.concat(columns, axis=1).dropna(axis=1, how="all")


def plot_training_curves(history: pd.DataFrame) -> str:
    """Plot one stage of one model: the loss, its terms, the learning rate and the speed, with a line for each fold."""
    columns = _get_panel_columns(history)
    heights = [2, *[1] * (columns.shape[1] - 1)]
    figure = Figure((4, 0.7 + 0.85 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (label, values) in zip(panels, columns.items(), strict=True):
        for fold, records in history.groupby("fold", sort=False):
            marker = "o" if len(records) == 1 else None
            panel.plot(records["step"], values[records.index], label=fold, linewidth=1.2, marker=marker)
        panel.set_ylabel(label, parse_math=False)
        panel.yaxis.set_major_formatter("{x:.3g}")
        if label in (LEARNING_RATE_LABEL, SPEED_LABEL):
            panel.set_ylim(0, 1.1 * values.max() or None)
    if history["fold"].nunique() > 1:
        panels[0].legend(frameon=False, fontsize=9, ncols=2)
    panels[-1].set_xlabel("Step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.align_ylabels()
    return _to_data_url(figure)
