"""COCO mAP50-95, computed by hotcoco: 101 recall points, 100 boxes per image per class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from hotcoco import COCO, COCOeval

from riva_kit.data.agreement import (
    Label,
    align_image_names,
    require_annotations,
    require_pixel_centres,
    require_same_images,
)
from riva_kit.data.boxes import IMAGE, XY, XYWH
from riva_kit.data.dataset import RIVA, CellClass, Dataset
from riva_kit.data.tracks import resolve_track
from riva_kit.messages import UserError, format_count, format_list, log_note

MAX_BOXES = 100  # per image and class
IOU_THRESHOLD_COUNT = 10  # 0.50, 0.55, ..., 0.95


@dataclass(frozen=True)
class Score:
    map50_95: float
    map50: float
    per_class: dict[str, float]  # AP50-95 of each class that has annotations


@dataclass(frozen=True)
class ClassMatches:
    """The D scored detections of one class, by descending confidence. Image indices refer to `list_image_names`."""

    row_indices: np.ndarray  # (D,): positions in the predictions table
    is_true_positive: np.ndarray  # (IOU_THRESHOLD_COUNT, D)
    image_indices: np.ndarray  # (D,)
    truth_image_indices: np.ndarray  # one for each annotation of the class


def list_image_names(*tables: pd.DataFrame) -> pd.Index:
    """Return the sorted union of the image names in `tables`. An image's COCO id is its index plus 1."""
    return pd.Index(sorted(set().union(*(table[IMAGE].unique() for table in tables))))


def _to_top_left_xywh(table: pd.DataFrame) -> np.ndarray:
    xywh = table[XYWH].to_numpy(float)
    return np.hstack([xywh[:, :2] - xywh[:, 2:] / 2, xywh[:, 2:]])


def _evaluate_coco(predictions: pd.DataFrame, truth: pd.DataFrame) -> COCOeval:
    """Run COCO's matching. All detections in an image that `truth` does not list are false positives."""
    if truth.empty:
        raise UserError("The truth table has no rows, so there is nothing to score. Give an annotation file.")
    image_names = list_image_names(predictions, truth)
    class_count = int(max(truth["class"].max(), predictions["class"].to_numpy().max(initial=0))) + 1
    coco_truth = COCO.from_arrays(
        [{"id": index + 1, "width": 1, "height": 1} for index in range(len(image_names))],
        [{"id": class_id, "name": str(class_id)} for class_id in range(class_count)],
        image_names.get_indexer(truth[IMAGE]) + 1,
        truth["class"].to_numpy(),
        _to_top_left_xywh(truth),
    )
    image_ids = image_names.get_indexer(predictions[IMAGE]) + 1
    rows = np.column_stack([image_ids, _to_top_left_xywh(predictions), predictions["conf"], predictions["class"]])
    evaluation = COCOeval(coco_truth, coco_truth.load_res(rows.astype(float)), "bbox")
    evaluation.params.area_rng = [[0, 1e10]]
    evaluation.params.area_rng_lbl = ["all"]
    evaluation.params.max_dets = [MAX_BOXES]
    evaluation.evaluate()
    return evaluation


def _find_match_candidates(boxes: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """Return a mask (N,) of the `boxes` that contain the centre of a cell of their `group`, as IoU >= 0.5 requires."""
    from scipy.spatial import KDTree  # Deferred: `compute_coco_score` does not need scipy.

    radii = boxes[["width", "height"]].to_numpy().max(1) / 2 + 1
    group_spacing = 2 * radii.max(initial=1)
    points, cell_points = (np.column_stack([table[XY], table["group"] * group_spacing]) for table in (boxes, cells))
    return KDTree(cell_points).query(points, p=np.inf, distance_upper_bound=group_spacing / 2)[0] <= radii


def _find_true_positives(boxes: pd.DataFrame, truth: pd.DataFrame) -> np.ndarray:
    """Return a mask (IOU_THRESHOLD_COUNT, N) of the `boxes` that COCO matches to a row of `truth`."""
    is_matched = np.zeros((IOU_THRESHOLD_COUNT, len(boxes) + 1), bool)  # COCO's detection ids start at 1.
    for record in filter(None, _evaluate_coco(boxes, truth).eval_imgs):
        if record["dtIds"]:
            is_matched[:, record["dtIds"]] = record["dtMatched"]
    return is_matched[:, 1:]


def match_by_class(predictions: pd.DataFrame, truth: pd.DataFrame) -> dict[int, ClassMatches]:
    """Return COCO's matches of `predictions` for each class id that occurs in `truth`."""
    image_names = list_image_names(predictions, truth)

    def add_indices(table: pd.DataFrame) -> pd.DataFrame:
        indices = image_names.get_indexer(table[IMAGE])
        return table.assign(row=range(len(table)), image=indices, group=table["class"] * len(image_names) + indices)

    boxes, cells = add_indices(predictions), add_indices(truth)
    boxes = boxes.iloc[np.lexsort([boxes["image"], -boxes["conf"]])].groupby("group").head(MAX_BOXES)
    # Reading hotcoco's match records is slow. Most boxes are not candidates, and those cannot affect any match.
    is_candidate = _find_match_candidates(boxes, cells)
    is_true_positive = np.zeros((IOU_THRESHOLD_COUNT, len(boxes)), bool)
    is_true_positive[:, is_candidate] = _find_true_positives(boxes[is_candidate], truth)
    row_indices, image_indices, class_ids = (boxes[column].to_numpy() for column in ("row", "image", "class"))
    matches = {}
    for class_id, truth_image_indices in cells.groupby("class")["image"]:
        mask = class_ids == class_id
        matches[int(class_id)] = ClassMatches(
            row_indices[mask], is_true_positive[:, mask], image_indices[mask], truth_image_indices.to_numpy()
        )
    return matches


def compute_precision_curves(predictions: pd.DataFrame, truth: pd.DataFrame) -> dict[int, np.ndarray]:
    """Return the precision (IOU_THRESHOLD_COUNT, 101 recalls) for each class id that occurs in `truth`."""
    evaluation = _evaluate_coco(predictions, truth)
    evaluation.accumulate()
    result: Any = evaluation.eval
    precision = np.asarray(result["precision"])[..., 0, 0]
    return {int(class_id): precision[:, :, class_id] for class_id in sorted(truth["class"].unique())}


def compute_coco_score(predictions: pd.DataFrame, truth: pd.DataFrame, class_names: Sequence[str]) -> Score:
    """Score two box tables without validating them. `score` also validates."""
    curves = compute_precision_curves(predictions, truth)
    precision = np.stack(list(curves.values()))
    per_class = {class_names[class_id]: float(curve.mean()) for class_id, curve in curves.items()}
    return Score(float(precision.mean()), float(precision[:, 0].mean()), per_class)


def require_comparable(label: Label, predictions: pd.DataFrame, truth_label: Label, truth: pd.DataFrame) -> None:
    """Raise a UserError unless both tables have pixel centres and consistent image names."""
    require_pixel_centres(label, predictions)
    require_pixel_centres(truth_label, truth)
    require_same_images(label, predictions, truth_label, truth)


def select_truth(truth: pd.DataFrame, tables: Mapping[Label, pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of `truth` that the prediction `tables` are scored on, and log each mismatch of image names.

    Some programs write no row for a field without a detection, so the cells of a missing field count as missed. But
    predictions that list at most half of the annotated fields were made for a subset, and are scored on that subset.
    """
    annotated = list_image_names(truth)
    predicted = annotated.intersection(list_image_names(*tables.values()))
    if 0 < len(predicted) <= len(annotated) / 2:
        subset = format_count(len(predicted), "predicted field")
        log_note(f"the score covers the {subset}, of {len(annotated)} in the truth")
        truth, annotated = truth[truth[IMAGE].isin(predicted)], predicted
    for label, boxes in tables.items():
        if len(extra := list_image_names(boxes).difference(annotated)):
            log_note(f"the truth has no cells in {format_list(extra)}, so {label}'s boxes there are false positives")
        if len(missing := annotated.difference(list_image_names(boxes))):
            log_note(f"{label} has no row for {format_list(missing)}, so the cells there count as missed")
    return truth


def score(predictions: pd.DataFrame, truth: pd.DataFrame, track: str | None = None) -> Score:
    """Return the COCO mAP of the box table `predictions` against the box table `truth`, as `riva score` computes it.

    `track` is "a" or "b"; by default it is "b" if `predictions` has only class 0. Tables that cannot be compared raise
    a UserError.
    """
    require_annotations("the truth", truth)
    predictions = align_image_names("the predictions", predictions, truth[IMAGE].unique())
    require_comparable("the predictions", predictions, "the truth", truth)
    class_names = truth.attrs.get("classes", RIVA.names)
    if not truth["class"].between(0, len(class_names) - 1).all():
        raise UserError(f"The truth has class ids outside 0..{len(class_names) - 1}. Read it with read_cells.")
    tables: dict[Label, pd.DataFrame] = {"the table of predictions": predictions}
    truth = select_truth(truth, tables)
    dataset = Dataset(tuple(map(CellClass, class_names)))
    track = resolve_track(track, tables, dataset)
    return compute_coco_score(
        track.convert_boxes(predictions), track.convert_boxes(truth), track.convert_dataset(dataset).names
    )
