"""Blending prediction files: a calibration curve and a weight per file, followed by point fusion or WBF."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from riva_kit.data.agreement import PLACEHOLDER_CONF
from riva_kit.data.boxes import IMAGE, XYWH, concat_boxes, create_box_table
from riva_kit.ensemble.matching import MATCH_RADIUS, MIN_STRENGTH, assign_nucleus_ids, compute_weighted_means
from riva_kit.messages import UserError

FusionMethod = Literal["points", "wbf"]
SIZE_TOLERANCE = 0.01  # relative difference below which two box sides count as equal
MAX_OUTLIER_FRACTION = 0.01  # of a table's total confidence that may be in boxes of another size
MIN_BIN_SIZE = 20  # rows per bin of a calibration curve, which limits overfitting
RANK_WEIGHT = 0.001  # of a row's rank in its calibrated score, which keeps the order of rows on one isotonic level
MIN_WEIGHT_FRACTION = 0.02  # of the total weight; a file below it is excluded


def _compute_median_size(rows: pd.DataFrame) -> np.ndarray:
    """Return the median width and height (2,), weighted by confidence."""
    weights = rows["conf"].to_numpy() + MIN_STRENGTH
    return np.quantile(rows[["width", "height"]].to_numpy(), 0.5, 0, weights=weights, method="inverted_cdf")


def select_fusion_method(tables: Sequence[pd.DataFrame]) -> FusionMethod:
    """Return "points" if the boxes of all `tables` have one size, ignoring placeholders, and otherwise "wbf"."""
    rows = concat_boxes(tables)
    if rows.empty:
        return "points"
    median_size = _compute_median_size(rows)

    def compute_outlier_fraction(table: pd.DataFrame) -> float:
        is_outlier = (np.abs(table[["width", "height"]].to_numpy() / median_size - 1) > SIZE_TOLERANCE).any(1)
        conf = table["conf"].to_numpy() * (table["conf"].to_numpy() > PLACEHOLDER_CONF)
        return conf[is_outlier].sum() / (conf.sum() + MIN_STRENGTH)

    return "points" if all(compute_outlier_fraction(table) < MAX_OUTLIER_FRACTION for table in tables) else "wbf"


@dataclass(frozen=True)
class MatchedRows:
    """Fused rows, each for one class of one nucleus."""

    boxes: pd.DataFrame
    votes: np.ndarray  # (rows, tables): each table's confidence in the row, or 0 if it has no matching row


def match_rows(tables: Sequence[pd.DataFrame], weights: Sequence[float]) -> MatchedRows:
    """Match rows of the same image and class by their centres. A fused row takes at most one row of each table.

    Its confidence is the tables' weighted mean, and its box is their mean weighted by weight times confidence.
    """
    rows, fractions = concat_boxes(tables), np.divide(weights, sum(weights))
    if rows.empty:
        return MatchedRows(rows, np.empty((0, len(tables))))
    # Matching takes the first of a table's coincident rows, so this order pairs such rows by their rank.
    order = np.argsort(-rows["conf"].to_numpy(), kind="stable")
    source_ids = np.repeat(np.arange(len(tables)), [len(table) for table in tables])[order]
    image_ids, image_names = rows[IMAGE].factorize()
    image_ids, classes, conf, xywh = image_ids[order], *(rows[key].to_numpy()[order] for key in ("class", "conf", XYWH))

    strength = conf * fractions[source_ids] + MIN_STRENGTH
    radius, partition_ids = MATCH_RADIUS * _compute_median_size(rows)[0], image_ids * (classes.max() + 1) + classes
    fused_ids = assign_nucleus_ids(xywh[:, :2], source_ids, strength, radius, partition_ids)
    votes, representatives = np.zeros((fused_ids.max() + 1, len(tables))), np.empty(fused_ids.max() + 1, int)
    votes[fused_ids, source_ids], representatives[fused_ids] = conf, np.arange(len(rows))
    boxes = create_box_table(
        image_names.to_numpy()[image_ids[representatives]],
        compute_weighted_means(xywh, fused_ids, strength),
        (votes * fractions).sum(1).clip(max=1),
        classes[representatives],
    )
    return MatchedRows(boxes, votes)


def _drop_redundant_placeholders(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Drop a table's placeholder for an image in which another table has a detection."""
    if all((table["conf"] > PLACEHOLDER_CONF).all() for table in tables):
        return list(tables)
    image_sets = [{*table.loc[table["conf"] > PLACEHOLDER_CONF, IMAGE].unique()} for table in tables]
    all_images = set().union(*image_sets)
    return [table[~table[IMAGE].isin(all_images - images)] for table, images in zip(tables, image_sets, strict=True)]


def fuse_tables(method: FusionMethod, tables: Sequence[pd.DataFrame], weights: Sequence[float]) -> pd.DataFrame:
    """Fuse box tables, with one positive weight each. With "points", fusing a table with itself is the identity."""
    if len(weights) != len(tables) or not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"Give one positive weight for each of the {len(tables)} files, such as --weights 2,1.")
    if method == "wbf":
        from riva_kit.ensemble.wbf import fuse_weighted_boxes  # ensemble_boxes takes a second to import.

        return fuse_weighted_boxes(tables, weights)
    return match_rows(_drop_redundant_placeholders(tables), weights).boxes


@dataclass(frozen=True)
class CalibrationCurve:
    """A strictly increasing, piecewise linear map from a file's `conf` to the `probability` of a true positive."""

    conf: np.ndarray
    probability: np.ndarray

    def calibrate_table(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(conf=np.interp(table["conf"], self.conf, self.probability))

    def uncalibrate_table(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(conf=np.interp(table["conf"], self.probability, self.conf))


def fit_calibration_curve(conf: np.ndarray, targets: np.ndarray) -> CalibrationCurve:
    """Centred isotonic regression of `targets` (N,), in 0..1, on `conf` (N,). The levels depend only on its order."""
    from scipy.optimize import isotonic_regression  # Fusion with given weights does not need this import.

    order = np.argsort(conf, kind="stable")
    order = order[conf[order] > 0]
    conf, targets = conf[order], targets[order]
    if not len(conf):
        return CalibrationCurve(np.array([0.0, 1.0]), np.array([0.0, RANK_WEIGHT]))
    # Bins of at least MIN_BIN_SIZE rows, counted from the highest confidence. Equal confidences are in the same bin.
    starts = np.unique([0, *conf.searchsorted(conf[MIN_BIN_SIZE:][::-1][MIN_BIN_SIZE - 1 :: MIN_BIN_SIZE])])
    sizes = np.diff(starts, append=len(conf))
    regression = isotonic_regression(np.add.reduceat(targets, starts) / sizes, weights=sizes)
    midpoints = starts + sizes // 2
    edges = np.append(starts, len(conf))[regression.blocks]
    # The curve passes through the midpoint of each level, and is linear in rank between them.
    levels = np.interp(midpoints, [-1, *(edges[:-1] + edges[1:]) // 2], [0, *regression.x[regression.blocks[:-1]]])
    probability = (1 - RANK_WEIGHT) * levels + RANK_WEIGHT * (midpoints + 1) / (len(conf) + 1)
    # It reaches 1 at a confidence of 2, which no row has, so distinct confidences stay distinct.
    return CalibrationCurve(np.array([0, *conf[midpoints], 2]), np.array([0, *probability, 1]))


def fit_blend_weights(votes: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray) -> list[float]:
    """Regress `targets` (N,) on `votes` (N, files) by non-negative least squares. The returned weights sum to 1."""
    from scipy.optimize import nnls

    row_factors = np.sqrt(sample_weights)
    weights = nnls(votes * row_factors[:, None], targets * row_factors)[0] if len(targets) else np.zeros(votes.shape[1])
    weights = weights * (weights >= MIN_WEIGHT_FRACTION * weights.sum()) if weights.any() else np.ones(len(weights))
    return (weights / weights.sum()).tolist()


@dataclass(frozen=True)
class Blend:
    method: FusionMethod
    curves: list[CalibrationCurve]
    weights: list[float]  # A file of weight 0 is excluded.

    def fuse(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Calibrate and fuse one box table per file."""
        indices = [index for index, weight in enumerate(self.weights) if weight]
        calibrated = [self.curves[index].calibrate_table(tables[index]) for index in indices]
        return fuse_tables(self.method, calibrated, [self.weights[index] for index in indices])
