"""From annotations to cells: a box for each point, and one cell for several annotators' annotations of it."""

import pandas as pd

from riva_kit.data.annotators import merge_annotations
from riva_kit.data.boxes import (
    CELL_COLUMNS,
    IMAGE,
    SIZE_COLUMNS,
    describe_size_variation,
    get_median_size,
    restore_clipped_boxes,
)
from riva_kit.data.dataset import Dataset
from riva_kit.data.importers.images import SourceImages
from riva_kit.data.tables import apply_box_size
from riva_kit.messages import log_note

POINT_BOX_PIXELS, POINT_BOX_MICRONS = 100.0, 25.0  # the side of RIVA's boxes, and its approximate length at 40x
GRADE_SEVERITY = {"normal": 0, "low": 1, "high": 2}
Size = tuple[float, float]


def assign_box_sizes(
    table: pd.DataFrame, images: SourceImages, microns_per_pixel: float | None, requested_size: Size | None
) -> tuple[pd.DataFrame, Size | None]:
    """Return `table` with a box for each point, and the data set's box size, which is None if the sizes vary.

    `requested_size` is returned if it is given, but only `merge_annotators` applies it to the rows.
    """
    is_box = (table[SIZE_COLUMNS] > 0).all(axis=1)
    if not is_box.any():
        side = float(max(round(POINT_BOX_MICRONS / microns_per_pixel), 2)) if microns_per_pixel else POINT_BOX_PIXELS
        if not requested_size:
            log_note(f"each point gets a box of {side:g} pixels. If that is not about a cell's size, give --box-size")
        return apply_box_size(table, (side, side)), requested_size or (side, side)
    boxes, image_sizes = table[is_box], images.get_row_sizes(table[is_box])
    width, height = get_median_size(boxes, image_sizes).round(2).tolist()
    points = apply_box_size(table[~is_box], (width, height))
    if describe_size_variation(boxes, image_sizes):
        return pd.concat([boxes, points]).sort_index(), requested_size
    table = pd.concat([restore_clipped_boxes(boxes, image_sizes), points]).sort_index()
    return apply_box_size(table, (width, height)), requested_size or (width, height)


def merge_annotators(table: pd.DataFrame, dataset: Dataset, requested_size: Size | None) -> pd.DataFrame:
    """Return a cell table with a "plane" column, in which each box has `requested_size` if that is given."""
    if (table.groupby(IMAGE)["annotator"].nunique() > 1).any():
        # The merge radius is a fraction of this width, for which the outline of a nucleus is too small.
        box_width = max(table["width"].median(), requested_size[0] if requested_size else 0)
        severities = [GRADE_SEVERITY[cell_class.grade] for cell_class in dataset.classes]
        table = merge_annotations(table, box_width, severities)
    return apply_box_size(table[[*CELL_COLUMNS, "plane"]], requested_size)
