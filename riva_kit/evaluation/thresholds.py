"""The two thresholds that select nuclei for review, and their fit on annotated fields.

A nucleus is `marked` if it counts as a detection, and `flagged` if it is predicted to be abnormal. Each threshold is
fitted on pooled classes, so a rare class cannot dominate it.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from riva_kit.data.boxes import CELL_COLUMNS
from riva_kit.data.dataset import Dataset
from riva_kit.evaluation.metric import list_image_names
from riva_kit.evaluation.nuclei import (
    NONE,
    get_abnormal_class_ids,
    get_matched_labels,
    group_into_nuclei,
    match_to_truth,
)

DEFAULT_THRESHOLD = 0.3
MIN_MATCH_COUNT = 30  # With fewer true positives, a threshold keeps its default.
ALTERNATIVE_RECALLS = (0.8, 0.9, 0.95)


@dataclass(frozen=True)
class DecisionRule:
    min_presence: float  # of a marked nucleus
    min_abnormal_score: float | None  # of a flagged nucleus; None if no class is abnormal

    def apply(self, nuclei: pd.DataFrame) -> pd.DataFrame:
        """Add the boolean columns `flagged` and `marked`. A flagged nucleus is always marked."""
        flagged = nuclei["abnormal"] >= (np.inf if self.min_abnormal_score is None else self.min_abnormal_score)
        return nuclei.assign(flagged=flagged, marked=flagged | (nuclei["presence"] >= self.min_presence))


def _build_missed_rows(missed: pd.DataFrame, unmarked: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each `missed` annotation, with the scores of its match in `unmarked`, or else with zeros."""
    matches = match_to_truth(unmarked, missed)
    scores = unmarked.drop(columns=[*CELL_COLUMNS, "flagged", "marked"]).set_axis(matches)[matches != NONE]
    rows = missed[CELL_COLUMNS].reset_index(drop=True).join(scores.reindex(range(len(missed)), fill_value=0.0))
    return rows.assign(label=rows["class"], flagged=False, marked=False, **{"class": NONE})


def _join_truth(nuclei: pd.DataFrame, truth: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    marked, unmarked = nuclei[nuclei["marked"]], nuclei[~nuclei["marked"]]
    matches = match_to_truth(marked, truth)
    missed = truth[~np.isin(np.arange(len(truth)), matches)]
    cells = pd.concat([marked.assign(label=get_matched_labels(matches, truth)), _build_missed_rows(missed, unmarked)])
    return cells.assign(
        is_error=cells["class"] != cells["label"],
        labelled_abnormal=cells["label"].isin(get_abnormal_class_ids(dataset)),
        labelled_high_grade=cells["label"].isin(dataset.get_grade_class_ids("high")),
    )


@dataclass(frozen=True)
class PredictedFields:
    """The predictions for a set of fields, and the annotations of the same fields if there are any."""

    dataset: Dataset
    predictions: pd.DataFrame
    truth: pd.DataFrame | None

    @cached_property
    def nuclei(self) -> pd.DataFrame:
        return group_into_nuclei(self.predictions, self.dataset)

    @cached_property
    def fields(self) -> pd.Index:
        """The sorted image names."""
        return list_image_names(self.predictions, *([] if self.truth is None else [self.truth]))

    def build_cell_table(self, rule: DecisionRule) -> pd.DataFrame:
        """Return the nuclei that `rule` marks, by descending `suspicion`. The report identifies a cell by its index.

        With a truth, each row has a `label`, which is NONE for a false positive. The annotations that match no marked
        nucleus are rows too, with the `class` NONE.
        """
        nuclei = rule.apply(self.nuclei)
        cells = nuclei[nuclei["marked"]] if self.truth is None else _join_truth(nuclei, self.truth, self.dataset)
        return cells.sort_values(["suspicion", "presence", "conf", "x", "y"], ascending=False, ignore_index=True)


@dataclass(frozen=True)
class ScreeningMetrics:
    """The flags of annotated fields, evaluated as a detector of abnormal cells."""

    abnormal_count: int
    flagged_abnormal_count: int
    high_grade_count: int
    flagged_high_grade_count: int
    false_flag_count: int
    field_count: int

    @classmethod
    def from_cells(cls, cells: pd.DataFrame, field_count: int) -> "ScreeningMetrics":
        """`cells` is a result of `PredictedFields.build_cell_table` with a truth."""
        flagged, abnormal, high_grade = cells["flagged"], cells["labelled_abnormal"], cells["labelled_high_grade"]
        return cls(
            abnormal_count=int(abnormal.sum()),
            flagged_abnormal_count=int((flagged & abnormal).sum()),
            high_grade_count=int(high_grade.sum()),
            flagged_high_grade_count=int((flagged & high_grade).sum()),
            false_flag_count=int((flagged & ~abnormal).sum()),
            field_count=field_count,
        )

    @property
    def sensitivity(self) -> float:
        return self.flagged_abnormal_count / max(self.abnormal_count, 1)

    @property
    def false_flags_per_field(self) -> float:
        return self.false_flag_count / self.field_count


@dataclass(frozen=True)
class Threshold:
    value: float = DEFAULT_THRESHOLD
    match_count: int = 0  # the positives that match a nucleus with a non-zero score
    target_recall: float | None = None  # None if the threshold maximises F1

    @property
    def is_fitted(self) -> bool:
        return self.match_count >= MIN_MATCH_COUNT


def fit_threshold(
    scores: np.ndarray, is_positive: np.ndarray, positive_count: int, recall: float | None = None
) -> Threshold:
    """Return the threshold that maximises F1, or else the highest one that reaches `recall` or the maximum recall.

    `is_positive` (N,) is True for those `scores` (N,) whose nucleus matches one of `positive_count` annotations.
    """
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    scores, is_positive = scores[order], is_positive[order]
    match_count = int(is_positive.sum())
    if match_count < MIN_MATCH_COUNT:
        return Threshold(DEFAULT_THRESHOLD, match_count, recall)
    cutoffs = np.flatnonzero(np.diff(scores, append=-1))  # A threshold cannot separate tied scores.
    true_positives, accepted_counts = is_positive.cumsum()[cutoffs], cutoffs + 1
    if recall is None:
        objective = 2 * true_positives / (accepted_counts + positive_count)
    else:
        objective = np.minimum(true_positives / positive_count, recall)
    return Threshold(float(scores[cutoffs[objective.argmax()]]), match_count, recall)


@dataclass(frozen=True)
class Thresholds:
    presence: Threshold
    abnormal: Threshold | None
    # `abnormal` and then the thresholds for ALTERNATIVE_RECALLS, with their metrics on the fields used for the fit
    operating_points: list[tuple[Threshold, ScreeningMetrics]] = field(default_factory=list)

    @property
    def rule(self) -> DecisionRule:
        return DecisionRule(self.presence.value, self.abnormal.value if self.abnormal else None)


def fit_thresholds(predicted: PredictedFields, with_flags: bool, recall: float | None = None) -> Thresholds:
    """Fit the thresholds on `predicted`, or return the defaults if it has no truth.

    `recall` is the target of the abnormal threshold, or of the presence threshold if `with_flags` is False.
    """
    nuclei, truth = predicted.nuclei, predicted.truth
    if truth is None:
        return Thresholds(Threshold(), Threshold() if with_flags else None)
    labels = get_matched_labels(match_to_truth(nuclei, truth), truth)
    presence = fit_threshold(nuclei["presence"].to_numpy(), labels != NONE, len(truth), None if with_flags else recall)
    if not with_flags:
        return Thresholds(presence, None)

    abnormal_ids = get_abnormal_class_ids(predicted.dataset)
    scores, is_abnormal = nuclei["abnormal"].to_numpy(), np.isin(labels, abnormal_ids)
    abnormal_count = truth["class"].isin(abnormal_ids).sum()
    abnormal = fit_threshold(scores, is_abnormal, abnormal_count, recall)
    targets = [target for target in ALTERNATIVE_RECALLS if abnormal.is_fitted and target != recall]
    operating_points = []
    for threshold in [abnormal, *(fit_threshold(scores, is_abnormal, abnormal_count, target) for target in targets)]:
        cells = predicted.build_cell_table(DecisionRule(presence.value, threshold.value))
        operating_points.append((threshold, ScreeningMetrics.from_cells(cells, len(predicted.fields))))
    return Thresholds(presence, abnormal, operating_points)
