"""An ensemble's members by their role in point fusion, their scores for one field, and the file that stores those."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from riva_kit.data.nuclei import Nuclei
from riva_kit.utils.files import write_atomically


@dataclass(frozen=True)
class MemberScores:
    xy: np.ndarray  # (N, 2): the union of the detectors' nuclei
    # (N, classes) by member: P(cell and class) for a detector or a rescorer, and P(class | cell) for other classifiers.
    # A row of zeros means that the member missed or skipped that nucleus.
    by_member: dict[str, np.ndarray]
    # (N, 2) by detector, if there are several: the offset of its point from `xy`.
    offsets: dict[str, np.ndarray] = field(default_factory=dict)


def save_member_scores(path: Path, groups: dict[str, list[MemberScores]]) -> None:
    """Write the arrays `GROUP/counts`, `/xy`, `/models/MODEL` and `/offsets/MODEL`, concatenating a group's fields."""
    arrays = {}
    for group, fields in groups.items():
        arrays[f"{group}/counts"] = np.array([len(scores.xy) for scores in fields])
        arrays[f"{group}/xy"] = np.vstack([scores.xy for scores in fields])
        for member in fields[0].by_member:
            arrays[f"{group}/models/{member}"] = np.vstack([scores.by_member[member] for scores in fields])
        for member in fields[0].offsets:
            arrays[f"{group}/offsets/{member}"] = np.vstack([scores.offsets[member] for scores in fields])
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _split_into_fields(arrays: dict[str, np.ndarray]) -> list[MemberScores]:
    ends, xy = arrays.pop("counts").cumsum(), arrays.pop("xy")

    def select_rows(prefix: str, rows: slice) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array[rows] for name, array in arrays.items() if name.startswith(prefix)}

    slices = map(slice, [0, *ends[:-1]], ends)
    return [MemberScores(xy[rows], select_rows("models/", rows), select_rows("offsets/", rows)) for rows in slices]


def load_member_scores(path: Path) -> dict[str, list[MemberScores]]:
    """Read the file of `save_member_scores`. Returns each group's fields."""
    groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    with np.load(path) as archive:
        for key, array in archive.items():
            group, _, name = key.partition("/")
            groups[group][name] = array
    return {group: _split_into_fields(arrays) for group, arrays in groups.items()}


@dataclass(frozen=True)
class Members:
    """Each member's weight in the recipe, by its name."""

    detectors: dict[str, float]
    classifiers: dict[str, float]
    without_folds: dict[str, float]  # These detectors have no out-of-fold predictions, so their weights are not fitted.
    rescorers: tuple[str, ...] = ()  # the classifiers that also predict whether a nucleus is a cell

    @property
    def fitted(self) -> dict[str, float]:
        return self.detectors | self.classifiers

    def average_detections(self, field: MemberScores) -> Nuclei:
        """Return the weighted mean of the scores of the detectors with folds."""
        scores = [field.by_member[name] for name in self.detectors]
        return Nuclei(field.xy, np.average(scores, 0, list(self.detectors.values())))

    def get_class_probabilities(self, field: MemberScores, member: str) -> np.ndarray:
        """Return the member's P(class | cell) (N, classes). Unscored nuclei fall back to the detectors' mean."""
        scores = field.by_member[member]
        scores = np.where(scores.any(1, keepdims=True), scores, self.average_detections(field).scores) + 1e-12
        return scores / scores.sum(1, keepdims=True)

    def get_presence(self, field: MemberScores, member: str) -> np.ndarray:
        """Return the member's P(cell) (N,). Nuclei that a rescorer skipped fall back to the detectors' mean."""
        presence = field.by_member[member].sum(1)
        if member not in self.rescorers:
            return presence
        return np.where(presence > 0, presence, self.average_detections(field).presence)

    def get_member_nuclei(self, field: MemberScores, member: str) -> Nuclei:
        """Return one member's predictions. A classifier's use the detectors' positions and presence."""
        if member in self.classifiers:
            presence = self.average_detections(field).presence
            return Nuclei(field.xy, presence[:, None] * self.get_class_probabilities(field, member))
        return Nuclei(field.xy + field.offsets.get(member, 0), field.by_member[member])
