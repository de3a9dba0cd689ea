"""The networks' output for one image or tile before fusion, and its file format."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.boxes import XYWH, create_box_table
from riva_kit.ensemble.members import MemberScores, load_member_scores, save_member_scores
from riva_kit.inference.adjustment import Adjustment, Size
from riva_kit.utils.files import write_atomically

RawOutput = MemberScores | dict[str, pd.DataFrame]  # for point fusion, or each detector's boxes for wbf
SCORES_GROUP = "field"


@dataclass(frozen=True)
class PredictedImage:
    name: str
    size: Size
    adjustment: Adjustment
    output: RawOutput  # in the pixels of the adjusted image

    @property
    def adjusted_size(self) -> Size:
        return self.adjustment.get_adjusted_size(self.size)

    def to_native_pixels(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Convert a box table from the adjusted image's pixels to the original's."""
        if self.size == self.adjusted_size:
            return rows
        return rows.assign(**rows[XYWH] * np.tile(np.divide(self.size, self.adjusted_size), 2))


def save_raw_output(path: Path, output: RawOutput) -> None:
    if isinstance(output, MemberScores):
        save_member_scores(path, {SCORES_GROUP: [output]})
        return
    arrays = {model: boxes[[*XYWH, "conf", "class"]].to_numpy(float) for model, boxes in output.items()}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **{f"boxes/{model}": rows for model, rows in arrays.items()})


def load_raw_output(path: Path, method: str) -> RawOutput:
    """Read the file of `save_raw_output`. `method` is the recipe's `fusion.method`."""
    if method != "wbf":
        return load_member_scores(path)[SCORES_GROUP][0]
    with np.load(path) as archive:
        arrays = {key.removeprefix("boxes/"): rows for key, rows in archive.items()}
    return {model: create_box_table("", rows[:, :4], rows[:, 4], rows[:, 5]) for model, rows in arrays.items()}
