"""Detection and merging of annotations that several annotators made on the same cell."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from riva_kit.data.boxes import CELL_COLUMNS, IMAGE, XY, XYWH

if TYPE_CHECKING:
    from scipy.spatial import KDTree

# Radii, as fractions of the box width. Two annotators' points on one nucleus are usually within the first.
NEAR_DUPLICATE_FRACTION, MERGE_FRACTION = 0.12, 0.25


def _build_tree(cells: pd.DataFrame, radius: float) -> "KDTree":
    """A tree of the centres. The third coordinate separates images by more than `radius`."""
    from scipy.spatial import KDTree  # Deferred: commands that import check.py but audit nothing do not load SciPy.

    return KDTree(np.column_stack([cells[XY].to_numpy(float), cells[IMAGE].factorize()[0] * (2 * radius + 1)]))


def find_near_duplicates(cells: pd.DataFrame) -> pd.Series:
    """A mask of the cells that are within NEAR_DUPLICATE_FRACTION of the median box width from another cell."""
    if cells.empty:
        return pd.Series(False, cells.index, bool)
    radius = NEAR_DUPLICATE_FRACTION * cells["width"].median()
    tree = _build_tree(cells, radius)
    return pd.Series(tree.query(tree.data, [2], distance_upper_bound=radius)[0][:, 0] <= radius, cells.index)


def _assign_cell_ids(annotations: pd.DataFrame, radius: float) -> list[int]:
    """Cluster by complete linkage within `radius`, with at most one annotation per annotator in a cluster."""
    tree, annotators = _build_tree(annotations, radius), annotations["annotator"].tolist()
    pairs = tree.query_pairs(radius, output_type="ndarray")
    distances = np.linalg.norm(tree.data[pairs[:, 0]] - tree.data[pairs[:, 1]], axis=1)
    sorted_pairs = pairs[np.lexsort([*pairs.T, distances])].tolist()
    allowed_pairs = {(first, second) for first, second in sorted_pairs if annotators[first] != annotators[second]}
    clusters = [[index] for index in range(len(annotations))]  # the cluster of each annotation
    for first, second in sorted_pairs:
        if all((min(a, b), max(a, b)) in allowed_pairs for a in clusters[first] for b in clusters[second]):
            merged = clusters[first] + clusters[second]
            for index in merged:
                clusters[index] = merged
    return [min(cluster) for cluster in clusters]


def merge_annotations(annotations: pd.DataFrame, box_width: float, class_severities: Sequence[int]) -> pd.DataFrame:
    """One cell per cluster of `annotations`, with the mean box and the majority class.

    `annotations` is a box table with an `annotator` column. Ties go to the higher severity, then the higher class id.
    """
    annotations = annotations.assign(cell=_assign_cell_ids(annotations, MERGE_FRACTION * box_width))
    votes = annotations.groupby(["cell", "class"]).size().rename("votes").reset_index()
    votes["severity"] = np.asarray(class_severities)[votes["class"]]
    majority_classes = votes.sort_values(["votes", "severity", "class"]).groupby("cell")["class"].last()
    plane_columns = list(annotations.filter(["plane"]))  # present only for z-stacks
    aggregations = dict.fromkeys([IMAGE, *plane_columns], "first") | dict.fromkeys(XYWH, "mean")
    cells = annotations.groupby("cell").agg(aggregations).assign(**{"class": majority_classes})
    return cells[[*CELL_COLUMNS, *plane_columns]].reset_index(drop=True)
