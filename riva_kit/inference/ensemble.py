"""Running an ensemble's members on one image, with test-time augmentation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from riva_kit.data.boxes import create_box_table
from riva_kit.data.nuclei import Nuclei
from riva_kit.ensemble.matching import average_nuclei, match_nuclei
from riva_kit.ensemble.members import MemberScores
from riva_kit.inference.tiles import detect_boxes_in_tiles, detect_nuclei_in_tiles
from riva_kit.training.weights import Geometry

MIN_CLASSIFIED_PRESENCE = 0.08
# These limit the false positives of an undertrained detector, and are far above a real field's cell count.
MAX_DETECTIONS_PER_VIEW, MAX_CLASSIFIED_PER_FIELD = 2000, 400
# With adaptive views: the minimum uncertainty for which a nucleus gets one view, and for which it gets all.
ONE_VIEW_UNCERTAINTY, ALL_VIEWS_UNCERTAINTY = 0.03, 0.15


class View(NamedTuple):
    """One test-time augmentation."""

    flip_x: bool
    flip_y: bool
    transpose: bool

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        flipped = image[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]
        return np.ascontiguousarray(flipped.swapaxes(0, 1) if self.transpose else flipped)

    def restore_positions(self, nuclei: Nuclei, image: np.ndarray) -> Nuclei:
        """Map `nuclei` from this view to the pixels of the untransformed `image`."""
        xy = nuclei.xy[:, ::-1] if self.transpose else nuclei.xy
        return Nuclei(np.where([self.flip_x, self.flip_y], np.array(image.shape[1::-1]) - xy, xy), nuclei.scores)


FLIPS = ((False, False), (True, True), (True, False), (False, True))  # The first two cancel a bias along both axes.
VIEWS = [View(flip_x, flip_y, transpose) for transpose in (False, True) for flip_x, flip_y in FLIPS]


def _create_top_mask(presence: np.ndarray, max_count: int) -> np.ndarray:
    """Return a mask (N,) of the `max_count` nuclei with the highest `presence` (N,)."""
    return np.isin(np.arange(len(presence)), np.argsort(-presence, kind="stable")[:max_count])


def allocate_views(nuclei: Nuclei, max_views: int, normal_classes: Sequence[int]) -> np.ndarray:
    """Return each nucleus's view count (N,), by its uncertainty: P(cell) minus the score of its top normal class.

    An abnormal cell is thus always uncertain. Detectors are overconfident in rare classes, which the metric weighs
    as much as common ones.
    """
    uncertainty = nuclei.presence - nuclei.scores[:, normal_classes].max(1, initial=0)
    return np.select([uncertainty >= ALL_VIEWS_UNCERTAINTY, uncertainty >= ONE_VIEW_UNCERTAINTY], [max_views, 1], 0)


@dataclass(frozen=True)
class FoldModel:
    """One loaded fold of one model. Images are uint8 RGB arrays (H, W, 3)."""

    model: Any  # a Detector or a Classifier
    geometry: Geometry
    views: int

    def _detect_batch(self, images: list[np.ndarray]) -> list[Nuclei]:
        """All `images` have the same shape."""
        supports_batches = hasattr(self.model, "detect_each")
        detections = self.model.detect_each(images) if supports_batches else map(self.model.detect, images)
        max_count = MAX_DETECTIONS_PER_VIEW * self.geometry.count_field_areas(images[0].shape)
        return [nuclei[_create_top_mask(nuclei.presence, max_count)] for nuclei in detections]

    def _detect_in_views(self, image: np.ndarray) -> Nuclei:
        detections = []
        for _, group in itertools.groupby(VIEWS[: self.views], lambda view: view.transpose):
            views = list(group)
            outputs = self._detect_batch([view.transform_image(image) for view in views])
            detections += [view.restore_positions(nuclei, image) for view, nuclei in zip(views, outputs, strict=True)]
        return average_nuclei(detections, self.geometry.box_width)

    def detect(self, image: np.ndarray) -> Nuclei:
        """Return the nuclei in `image`, averaged over `views` views. A large image is tiled."""
        return detect_nuclei_in_tiles(self._detect_in_views, image, self.geometry)

    def detect_boxes(self, image: np.ndarray, floor: float) -> np.ndarray:
        """Return boxes (N, 6): centre x and y, width, height, a confidence above `floor`, and the class."""
        return detect_boxes_in_tiles(lambda tile: self.model.boxes(tile, floor), image, self.geometry)

    def classify(self, image: np.ndarray, xy: np.ndarray, view_counts: np.ndarray) -> np.ndarray:
        """Return scores (N, classes) for the nuclei at `xy` (N, 2). Rows are 0 where `view_counts` (N,) is 0."""
        scores = np.zeros((len(xy), self.geometry.class_count))
        for view_count in np.unique(view_counts[view_counts > 0]).tolist():
            scores[view_counts == view_count] = self.model.classify(image, xy[view_counts == view_count], view_count)
        return scores


@dataclass(frozen=True)
class Ensemble:
    """Each member is a list of its folds, whose predictions are averaged."""

    detectors: dict[str, list[FoldModel]]
    classifiers: dict[str, list[FoldModel]]
    weights: dict[str, float]  # of each detector in a nucleus's position and presence
    rescorers: tuple[str, ...] = ()
    adaptive_views: bool = False
    normal_classes: Sequence[int] = ()

    @property
    def geometry(self) -> Geometry:
        return next(iter(self.detectors.values()))[0].geometry

    def detect_boxes(self, name: str, image: np.ndarray, floor: float) -> dict[str, pd.DataFrame]:
        """Return each detector's box table, for Weighted Boxes Fusion. `name` becomes its `image_filename`."""
        boxes = {member: fold.detect_boxes(image, floor) for member, (fold,) in self.detectors.items()}
        return {member: create_box_table(name, rows[:, :4], rows[:, 4], rows[:, 5]) for member, rows in boxes.items()}

    def _get_view_counts(self, classifier: str, nuclei: Nuclei) -> np.ndarray:
        """(N,). A rescorer also predicts presence, so it runs even on nuclei whose class is certain."""
        max_views = self.classifiers[classifier][0].views
        if self.adaptive_views and classifier not in self.rescorers:
            return allocate_views(nuclei, max_views, self.normal_classes)
        return np.full(len(nuclei), max_views)

    def predict_member_scores(self, image: np.ndarray) -> MemberScores:
        """Return the union of the detectors' nuclei in an RGB image (H, W, 3), with each member's scores."""
        box_width, weights = self.geometry.box_width, [self.weights[member] for member in self.detectors]
        detections = [
            average_nuclei([fold.detect(image) for fold in folds], box_width) for folds in self.detectors.values()
        ]
        xy, scores, offsets = match_nuclei(detections, weights, box_width)
        by_member = dict(zip(self.detectors, scores, strict=True))

        nuclei = Nuclei(xy, np.average(scores, 0, weights))
        max_count = MAX_CLASSIFIED_PER_FIELD * self.geometry.count_field_areas(image.shape)
        is_classified = (nuclei.presence >= MIN_CLASSIFIED_PRESENCE) & _create_top_mask(nuclei.presence, max_count)
        for member, folds in self.classifiers.items():
            view_counts = self._get_view_counts(member, nuclei) * is_classified
            by_member[member] = np.mean([fold.classify(image, xy, view_counts) for fold in folds], 0)
        return MemberScores(xy, by_member, dict(zip(self.detectors, offsets, strict=True)) if len(weights) > 1 else {})
