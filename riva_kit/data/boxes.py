"""The box table: a DataFrame with centre x, y and size in pixels, as in the competition."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

IMAGE = "image_filename"
XY = ["x", "y"]
XYWH = [*XY, "width", "height"]
SIZE_COLUMNS = ["width", "height"]
CELL_COLUMNS = [IMAGE, *XYWH, "class"]
BOX_COLUMNS = [IMAGE, *XYWH, "conf", "class"]
ROUNDING_PIXELS, ROUNDING_FRACTION = 1.01, 0.02  # The larger of the two is the tolerance for a box's side.
MAX_OUTLIER_FRACTION = 0.02  # of boxes with another size; this many do not affect a score


def create_box_table(image: str | np.ndarray, xywh: np.ndarray, conf: np.ndarray, classes: np.ndarray) -> pd.DataFrame:
    """Predictions from arrays of shape (N, 4), (N,) and (N,)."""
    columns = [
        pd.Series(image, range(len(conf)), str).array,
        *xywh.astype(float).T,
        conf.astype(float),
        classes.astype(int),
    ]
    return pd.DataFrame(dict(zip(BOX_COLUMNS, columns, strict=True)), copy=False)


def concat_boxes(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate box tables. Without rows, the result is an empty table with BOX_COLUMNS."""
    non_empty = [table for table in tables if len(table)]
    if not non_empty:
        return create_box_table("", np.empty((0, 4)), np.empty(0), np.empty(0))
    return pd.concat(non_empty, ignore_index=True)


def to_xyxy(xywh: np.ndarray) -> np.ndarray:
    return np.hstack([xywh[:, :2] - xywh[:, 2:] / 2, xywh[:, :2] + xywh[:, 2:] / 2])


def from_xyxy(xyxy: np.ndarray) -> np.ndarray:
    return np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]])


def count_classes(classes: pd.Series | np.ndarray, class_count: int) -> np.ndarray:
    return np.bincount(np.asarray(classes, dtype=int), minlength=class_count)


def _mirror_boxes(xywh: np.ndarray, orientation: int, upright_size: tuple[int, int]) -> np.ndarray:
    """Mirror x and y as the EXIF `orientation` does after its transposition."""
    is_mirrored = [orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)]
    return np.hstack([np.where(is_mirrored, upright_size - xywh[:, :2], xywh[:, :2]), xywh[:, 2:]])


def _transpose_boxes(xywh: np.ndarray, orientation: int) -> np.ndarray:
    return xywh[:, [1, 0, 3, 2]] if orientation in (5, 6, 7, 8) else xywh


def to_upright_frame(xywh: np.ndarray, orientation: int, upright_size: tuple[int, int]) -> np.ndarray:
    """Map (N, 4) boxes from an image's pixels as stored to its pixels after the EXIF `orientation` is applied."""
    return _mirror_boxes(_transpose_boxes(xywh, orientation), orientation, upright_size)


def to_stored_frame(xywh: np.ndarray, orientation: int, upright_size: tuple[int, int]) -> np.ndarray:
    """The inverse of `to_upright_frame`, for programs that ignore the EXIF orientation, such as QuPath."""
    return _transpose_boxes(_mirror_boxes(xywh, orientation, upright_size), orientation)


def _find_edge_contacts(cells: pd.DataFrame, image_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks (N, 2) of the boxes that end at the left or top edge, and at the right or bottom edge."""
    xyxy = to_xyxy(cells[XYWH].to_numpy(float))
    return np.abs(xyxy[:, :2]) <= ROUNDING_PIXELS, np.abs(xyxy[:, 2:] - image_sizes) <= ROUNDING_PIXELS


def get_median_size(cells: pd.DataFrame, image_sizes: np.ndarray) -> np.ndarray:
    """The median width and height of the unclipped boxes. `image_sizes` (N, 2) has each cell's image size."""
    sides, is_clipped = cells[SIZE_COLUMNS].to_numpy(float).T, np.logical_or(*_find_edge_contacts(cells, image_sizes)).T
    pairs = zip(sides, is_clipped, strict=True)
    return np.array([side.max(initial=0) if clipped.all() else np.median(side[~clipped]) for side, clipped in pairs])


def restore_clipped_boxes(cells: pd.DataFrame, image_sizes: np.ndarray) -> pd.DataFrame:
    """Extend each box that an image edge clipped to the median size, which restores its centre."""
    (at_start, at_end), sides = _find_edge_contacts(cells, image_sizes), cells[SIZE_COLUMNS].to_numpy(float)
    clipped_length = (get_median_size(cells, image_sizes) - sides).clip(0) * (at_start | at_end)
    centres = cells[XY].to_numpy(float) + clipped_length / 2 * (at_end.astype(int) - at_start)
    restored = cells.copy()
    restored[XYWH] = np.hstack(
        [np.where(clipped_length > 0, centres.clip(0, image_sizes), centres), sides + clipped_length]
    )
    return restored


def describe_size_variation(cells: pd.DataFrame, image_sizes: np.ndarray) -> str | None:
    """A phrase that describes how the box sizes vary, or None if they are uniform."""
    sides, median = (
        restore_clipped_boxes(cells, image_sizes)[SIZE_COLUMNS].to_numpy(),
        get_median_size(cells, image_sizes),
    )
    is_outlier = (np.abs(sides - median) > np.maximum(ROUNDING_PIXELS, ROUNDING_FRACTION * median)).any(axis=1)
    if is_outlier.mean() <= MAX_OUTLIER_FRACTION:
        return None
    return f"the boxes vary in size ({is_outlier.mean():.0%} differ from {median[0]:.0f} x {median[1]:.0f})"
