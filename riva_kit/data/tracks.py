"""The challenge's two tracks. Track A scores detection and classification, and Track B only detection."""

from collections.abc import Mapping
from dataclasses import replace
from enum import StrEnum
from typing import NoReturn

import pandas as pd

from riva_kit.data.agreement import PLACEHOLDER_CONF, Label
from riva_kit.data.dataset import TRACK_B_CLASS, CellClass, Dataset
from riva_kit.data.nuclei import Nuclei
from riva_kit.messages import UserError, log_note


class Track(StrEnum):
    """Each `convert_` method returns its argument unchanged for Track A, and with one class for Track B."""

    A = "a"
    B = "b"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise UserError(f"track is {value!r}. Give 'a' or 'b'.")

    @property
    def has_classes(self) -> bool:
        return self is Track.A

    def convert_boxes(self, table: pd.DataFrame) -> pd.DataFrame:
        return table if self.has_classes else table.assign(**{"class": 0})

    def convert_nuclei(self, nuclei: Nuclei) -> Nuclei:
        return nuclei if self.has_classes else Nuclei(nuclei.xy, nuclei.presence[:, None])

    def convert_dataset(self, dataset: Dataset) -> Dataset:
        single_class = CellClass(TRACK_B_CLASS, "A cell of any class")
        return dataset if self.has_classes else replace(dataset, classes=(single_class,))


def detect_track(predictions: pd.DataFrame, dataset: Dataset) -> Track:
    """Track B if `dataset` has several classes and `predictions` uses only class 0, and otherwise Track A."""
    class_ids = predictions.loc[predictions["conf"] > PLACEHOLDER_CONF, "class"]
    return Track.B if len(dataset.classes) > 1 and {*class_ids.unique()} == {0} else Track.A


def resolve_track(track: str | None, tables: Mapping[Label, pd.DataFrame], dataset: Dataset) -> Track:
    """The given `track`, or else the one that all prediction `tables` have. Raises UserError if they differ."""
    if track:
        return Track(track)
    labels = [label for label, boxes in tables.items() if detect_track(boxes, dataset) is Track.B]
    if not labels:
        return Track.A
    if len(labels) < len(tables):
        raise UserError(f"{labels[0]} has only class 0, as Track B has, and the other file has more. Give --track.")
    log_note(f"{labels[0]} has only class 0, so it is read as Track B. If it is not, add --track a")
    return Track.B
