"""Weighted Boxes Fusion (the paper's section 3.3.4)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from ensemble_boxes import weighted_boxes_fusion

from riva_kit.data.boxes import IMAGE, XYWH, concat_boxes, create_box_table, from_xyxy, to_xyxy

IOU_TOLERANCE = 1e-5  # The library tests IoU > threshold on float32 boxes, and the paper tests IoU >= threshold.


def fuse_weighted_boxes(
    tables: Sequence[pd.DataFrame], weights: Sequence[float], iou: float = 0.7, floor: float = 0.001
) -> pd.DataFrame:
    """Fuse one box table per model at an IoU of at least `iou`. Input boxes with `conf` below `floor` are dropped."""
    arrays = [table[[*XYWH, "conf", "class"]].to_numpy(float) for table in tables]
    row_indices = [table.groupby(IMAGE).indices for table in tables]

    def fuse_image(name: str) -> pd.DataFrame:
        model_boxes = [array[indices.get(name, [])] for array, indices in zip(arrays, row_indices, strict=True)]
        corners = [to_xyxy(boxes[:, :4]) for boxes in model_boxes]
        # The library clips to 0..1, so coordinates are normalised by the boxes' extent, which can exceed the image.
        origin = np.vstack(corners).min() - 1
        extent = np.vstack(corners).max() + 1 - origin
        normalised, conf, classes = weighted_boxes_fusion(
            [(xyxy - origin) / extent for xyxy in corners],
            [boxes[:, 4] for boxes in model_boxes],
            [boxes[:, 5] for boxes in model_boxes],
            weights=list(weights),
            iou_thr=iou - IOU_TOLERANCE,
            skip_box_thr=floor,
        )
        # Its confidence exceeds 1 if a model with a high weight has several boxes in one cluster.
        return create_box_table(name, from_xyxy(normalised * extent + origin), conf.clip(max=1), classes)

    return concat_boxes(map(fuse_image, sorted(set().union(*row_indices))))
