"""Point fusion: from the members' scores for a field to the rows of a submission."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from riva_kit.data.boxes import create_box_table
from riva_kit.data.nuclei import Nuclei
from riva_kit.data.tracks import Track
from riva_kit.ensemble.calibration import Calibration, compute_calibrated_scores, compute_positions
from riva_kit.ensemble.members import Members, MemberScores

MIN_ROW_CONF = 1e-5


def convert_to_rows(
    image: str, nuclei: Nuclei, box_size: tuple[float, float], max_rows: int, track: str = Track.A
) -> pd.DataFrame:
    """Return a box table with a row for each nucleus and class of `track`, and at most `max_rows` rows per class."""
    scores = Track(track).convert_nuclei(nuclei).scores.clip(max=1)
    top_indices = np.argsort(-scores, axis=0, kind="stable")[:max_rows]
    ranks, class_ids = np.nonzero(np.take_along_axis(scores, top_indices, 0) >= MIN_ROW_CONF)
    nucleus_indices = top_indices[ranks, class_ids]
    xywh = np.column_stack([nuclei.xy[nucleus_indices], np.tile(box_size, (len(nucleus_indices), 1))])
    return create_box_table(image, xywh, scores[nucleus_indices, class_ids], class_ids)


@dataclass(frozen=True)
class PointFusion:
    members: Members
    calibration: Calibration
    box_size: tuple[float, float]
    max_rows: int

    def fuse(self, field: MemberScores) -> Nuclei:
        """Average the calibrated scores with those of the members without folds, using the recipe's weights."""
        if not len(field.xy):
            return Nuclei(field.xy, next(iter(field.by_member.values())))
        names = [name for name in self.members.without_folds if name in field.by_member]
        scores = [field.by_member[name] for name in names]
        weights = [self.members.without_folds[name] for name in names]
        if self.members.detectors:
            scores.append(compute_calibrated_scores(field, self.members, self.calibration, self.box_size[0]))
            weights.append(sum(self.members.detectors.values()))
        return Nuclei(compute_positions(field, self.members, self.calibration.position), np.average(scores, 0, weights))

    def build_rows(
        self, image: str, field: MemberScores, track: str = Track.A, member: str | None = None
    ) -> pd.DataFrame:
        """Return the box table of the ensemble, or of one `member`, with `image` as its `image_filename`."""
        nuclei = self.members.get_member_nuclei(field, member) if member else self.fuse(field)
        return convert_to_rows(image, nuclei, self.box_size, self.max_rows, track)
