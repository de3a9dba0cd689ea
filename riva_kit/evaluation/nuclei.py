"""Grouping a submission's per-class rows into one row per nucleus, and matching nuclei to annotations."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from riva_kit.data.boxes import IMAGE, XY, XYWH, create_box_table, to_xyxy
from riva_kit.data.dataset import Dataset
from riva_kit.ensemble.matching import MATCH_RADIUS, MIN_STRENGTH, assign_nucleus_ids, compute_weighted_means
from riva_kit.evaluation.metric import list_image_names

SCORE_DECIMALS = 3  # Scores are rounded once, here, so the displayed value is the value that a threshold compares.
MIN_IOU = 0.5
SUSPICION_WEIGHTS = {"normal": 0.0, "low": 0.5, "high": 1.0}  # by grade
NONE = -1  # the sentinel for a missing class id or row index


def get_abnormal_class_ids(dataset: Dataset) -> list[int]:
    return dataset.get_grade_class_ids("low") + dataset.get_grade_class_ids("high")


def get_class_scores(nuclei: pd.DataFrame) -> np.ndarray:
    """Return the scores (N, classes), from the columns whose names are class ids."""
    return nuclei[[column for column in nuclei if isinstance(column, int)]].to_numpy(float)


def _group_rows(rows: pd.DataFrame, class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the image names (N,), boxes (N, 4) and class scores (N, classes) of the nuclei, ordered by image."""
    image_indices, image_names = rows[IMAGE].factorize()
    class_ids, conf, xy = rows["class"].to_numpy(), rows["conf"].to_numpy(), rows[XY].to_numpy(float)
    strength = conf + MIN_STRENGTH
    box_sizes = compute_weighted_means(rows[["width", "height"]].to_numpy(), image_indices, strength)  # by image
    # Each class is a separate source: a nucleus takes at most one row of each, so adjacent cells are not merged.
    normalised_xy = xy / box_sizes[image_indices, :1]
    nucleus_ids = assign_nucleus_ids(normalised_xy, class_ids, strength, MATCH_RADIUS, image_indices)
    centres = compute_weighted_means(xy, nucleus_ids, strength)
    scores, nucleus_images = np.zeros((len(centres), class_count)), np.zeros(len(centres), int)
    scores[nucleus_ids, class_ids], nucleus_images[nucleus_ids] = conf, image_indices
    boxes, order = np.hstack([centres, box_sizes[nucleus_images]]), np.argsort(nucleus_images, kind="stable")
    return image_names.to_numpy()[nucleus_images[order]], boxes[order], scores[order]


def group_into_nuclei(predictions: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Return a box table with one row per nucleus, whose `class` and `conf` are those of its highest score.

    It has these further columns:
        presence: the sum of all class scores.
        abnormal: the sum of the low-grade and high-grade scores.
        suspicion: the sort key for review, which is the high-grade scores plus half of the low-grade ones.
        0, 1, ...: the score of each class id.
    """
    image_names, boxes, scores = _group_rows(predictions, len(dataset.classes))
    nuclei = create_box_table(image_names, boxes, scores.max(1), scores.argmax(1))
    nuclei["presence"] = scores.sum(1).clip(max=1)
    nuclei["abnormal"] = scores[:, get_abnormal_class_ids(dataset)].sum(1).clip(max=1)
    nuclei["suspicion"] = scores @ [SUSPICION_WEIGHTS[cell_class.grade] for cell_class in dataset.classes]
    return nuclei.join(pd.DataFrame(scores)).round(SCORE_DECIMALS)


def _compute_paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the row-wise IoU (N,) of two arrays of centre boxes (N, 4)."""
    a, b = to_xyxy(first), to_xyxy(second)
    intersection = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(1)
    return intersection / (first[:, 2:].prod(1) + second[:, 2:].prod(1) - intersection)


def _find_overlapping_pairs(nuclei: pd.DataFrame, truth: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the nucleus indices, the truth indices and the IoU of all pairs whose IoU is at least MIN_IOU."""
    nucleus_boxes, truth_boxes = nuclei[XYWH].to_numpy(float), truth[XYWH].to_numpy(float)
    # At an IoU of 0.5 each box contains the other's centre, so only the pairs within `radius` are compared.
    radius, image_names = truth_boxes[:, 2:].max(initial=0) / 2 + 1, list_image_names(nuclei, truth)
    nucleus_tree, truth_tree = (
        KDTree(np.column_stack([boxes[:, :2], image_names.get_indexer(table[IMAGE]) * 2 * radius]), balanced_tree=False)
        for boxes, table in ((nucleus_boxes, nuclei), (truth_boxes, truth))
    )
    pairs = nucleus_tree.sparse_distance_matrix(truth_tree, radius, p=np.inf, output_type="ndarray")
    iou = _compute_paired_iou(nucleus_boxes[pairs["i"]], truth_boxes[pairs["j"]])
    is_overlapping = iou >= MIN_IOU
    return pairs["i"][is_overlapping], pairs["j"][is_overlapping], iou[is_overlapping]


def match_to_truth(nuclei: pd.DataFrame, truth: pd.DataFrame) -> np.ndarray:
    """Return for each nucleus the position (N,) of its match in `truth`, or NONE. Classes are ignored.

    The matching is greedy, as in COCO: by descending `presence`, each takes the unmatched row with the highest IoU.
    """
    nucleus_indices, truth_indices, iou = _find_overlapping_pairs(nuclei, truth)
    order = np.lexsort([truth_indices, -iou, nucleus_indices, -nuclei["presence"].to_numpy()[nucleus_indices]])
    matches, is_unmatched = [NONE] * len(nuclei), [True] * len(truth)
    for nucleus_index, truth_index in zip(nucleus_indices[order].tolist(), truth_indices[order].tolist(), strict=True):
        if matches[nucleus_index] == NONE and is_unmatched[truth_index]:
            matches[nucleus_index], is_unmatched[truth_index] = truth_index, False
    return np.array(matches, int)


def get_matched_labels(matches: np.ndarray, truth: pd.DataFrame) -> np.ndarray:
    """Return the class id (N,) at each of the positions `matches` (N,) in `truth`. NONE stays NONE."""
    return np.append(truth["class"].to_numpy(), NONE)[matches]
