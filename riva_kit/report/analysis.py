"""The error analysis of predictions against annotations: the confusion matrix, and the breakdown of lost mAP."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from riva_kit.evaluation.metric import Score, compute_coco_score, compute_precision_curves
from riva_kit.evaluation.nuclei import NONE, get_matched_labels, match_to_truth
from riva_kit.evaluation.thresholds import PredictedFields


@dataclass(frozen=True)
class ClassMetrics:
    class_id: int
    ap: float  # AP50-95
    precision_curve: np.ndarray  # (101 recall points,), at IoU 0.5
    truth_count: int
    predicted_count: int  # of marked nuclei
    correct_count: int

    @property
    def precision(self) -> float | None:
        return self.correct_count / self.predicted_count if self.predicted_count else None

    @property
    def recall(self) -> float:
        return self.correct_count / self.truth_count


@dataclass(frozen=True)
class ErrorAnalysis:
    score: Score
    map_losses: dict[str, float]  # 1 - mAP50-95, by error type
    confusion: np.ndarray  # (label, predicted class). Row NONE: false positives. Column NONE: missed cells.
    classes: list[ClassMetrics]  # of the classes that have annotations

    @property
    def present_class_ids(self) -> list[int]:
        """The classes that occur as a label or as a prediction."""
        return np.flatnonzero((self.confusion.sum(0) + self.confusion.sum(1))[:NONE]).tolist()


def _split_map_loss(score: Score, nuclei: pd.DataFrame, truth: pd.DataFrame, names: list[str]) -> dict[str, float]:
    """Attribute 1 - mAP50-95 with successive oracles: localisation (IoU 0.5 suffices), then classification."""
    oracle_map50 = score.map50
    if len(names) > 1:
        labels = get_matched_labels(match_to_truth(nuclei, truth), truth)
        class_ids = np.where(labels == NONE, nuclei["class"], labels)
        relabelled = nuclei.assign(conf=nuclei["presence"], **{"class": class_ids})
        oracle_map50 = max(compute_coco_score(relabelled, truth, names).map50, score.map50)
    return {
        "localisation": score.map50 - score.map50_95,
        "classification": oracle_map50 - score.map50,
        "detection": 1 - oracle_map50,
    }


def analyse_errors(predicted: PredictedFields, cells: pd.DataFrame) -> ErrorAnalysis | None:
    """Return None without a truth. AP uses every predicted row, as the challenge does, and the counts use `cells`."""
    predictions, truth, names = predicted.predictions, predicted.truth, predicted.dataset.names
    if truth is None:
        return None
    score = compute_coco_score(predictions, truth, names)
    confusion = np.zeros((len(names) + 1, len(names) + 1), int)
    np.add.at(confusion, (cells["label"].to_numpy(), cells["class"].to_numpy()), 1)
    classes = [
        ClassMetrics(
            class_id,
            ap=score.per_class[names[class_id]],
            precision_curve=curves[0],
            truth_count=int(confusion[class_id].sum()),
            predicted_count=int(confusion[:, class_id].sum()),
            correct_count=int(confusion[class_id, class_id]),
        )
        for class_id, curves in compute_precision_curves(predictions, truth).items()
    ]
    return ErrorAnalysis(score, _split_map_loss(score, predicted.nuclei, truth, names), confusion, classes)
