"""Converting the units and box formats of annotations to centres and sizes in pixels of the upright image."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.boxes import IMAGE, ROUNDING_PIXELS, SIZE_COLUMNS, XY, XYWH, from_xyxy, to_upright_frame, to_xyxy
from riva_kit.data.check import is_outside_image
from riva_kit.data.importers.annotations import AnnotationSet, Box
from riva_kit.data.importers.images import FIRST_TRANSPOSING_ORIENTATION, SourceImages
from riva_kit.messages import UserError, format_count, log_note

BOX_FORMATS = {
    "xywh": "the top left corner and the size",
    "xyxy": "two opposite corners",
    "cxcywh": "the centre and the size",
}
MIN_EVIDENCE_COUNT = 3  # boxes; a pattern in fewer may be coincidental
MIN_CORNER_FRACTION = 0.9  # of the boxes, whose last two numbers exceed their first two if they are corners
MIN_PERCENTAGE_EVIDENCE_COUNT = 20  # This many cells are not all in the top left 100 x 100 pixels by chance.


def _encode_boxes(xywh: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return to_xyxy(xywh)
    return np.hstack([to_xyxy(xywh)[:, :2], xywh[:, 2:]]) if box_format == "xywh" else xywh


def decode_boxes(numbers: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return from_xyxy(numbers)
    sizes = numbers[:, 2:]
    return np.hstack([numbers[:, :2] + sizes / 2, sizes]) if box_format == "xywh" else numbers


def decode_box(numbers: Sequence[float], box_format: str) -> Box:
    """Return the centre and the size of a box that is written in `box_format`."""
    x, y, width, height = decode_boxes(np.array([numbers], float), box_format)[0].tolist()
    return x, y, width, height


def _find_overhangs(xywh: np.ndarray, image_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which boxes cross the left or top edge, and which cross the right or bottom edge."""
    xyxy = to_xyxy(xywh)
    return (xyxy[:, :2] < -ROUNDING_PIXELS).any(axis=1), (xyxy[:, 2:] > image_sizes + ROUNDING_PIXELS).any(axis=1)


def _find_other_format(numbers: np.ndarray, assumed_format: str, image_sizes: np.ndarray) -> str | None:
    """Return a format that explains `numbers` (N, 4) better than `assumed_format`."""
    crosses_start, crosses_end = _find_overhangs(decode_boxes(numbers, assumed_format), image_sizes)
    sizes, corner_sizes = numbers[:, 2:], numbers[:, 2:] - numbers[:, :2]
    sizes_vary = np.ptp(sizes, axis=0).max() > ROUNDING_PIXELS
    corner_fraction = (corner_sizes > 0).all(axis=1).mean()
    if assumed_format == "xyxy":
        return "xywh" if corner_fraction < MIN_CORNER_FRACTION and len(numbers) >= MIN_EVIDENCE_COUNT else None
    if corner_fraction >= MIN_CORNER_FRACTION:
        varies_less = len(numbers) >= MIN_EVIDENCE_COUNT and corner_sizes.std(axis=0).sum() < sizes.std(axis=0).sum()
        if varies_less or (crosses_end.any() and (len(numbers) == 1 or sizes_vary)):
            return "xyxy"
    if assumed_format == "cxcywh" and crosses_start.any() and not crosses_end.any():
        # Boxes of one size around true centres cross every edge alike, and drawn boxes cross none.
        is_systematic = crosses_start.sum() >= MIN_EVIDENCE_COUNT or sizes_vary
        fits_as_corner = not _find_overhangs(decode_boxes(numbers, "xywh"), image_sizes)[1].any()
        if (is_systematic and fits_as_corner) or (numbers[:, :2] < -ROUNDING_PIXELS).any():
            return "xywh"
    return None


def _apply_box_format(source: Path, table: pd.DataFrame, image_sizes: np.ndarray, box_format: str | None) -> np.ndarray:
    """Return the table's boxes decoded as `box_format`. If it is None, reject boxes that fit another format better."""
    xywh = table[XYWH].to_numpy(copy=True)
    for assumed_format in BOX_FORMATS:
        selected = (table["assumed_format"] == assumed_format).to_numpy() & xywh[:, 2:].any(axis=1)
        if not selected.any():
            continue
        numbers = _encode_boxes(xywh[selected], assumed_format)
        if box_format:
            xywh[selected] = decode_boxes(numbers, box_format)
        elif other_format := _find_other_format(numbers, assumed_format, image_sizes[selected]):
            example = ", ".join(f"{number:g}" for number in numbers[0])
            raise UserError(
                f"{source} should give each box as {BOX_FORMATS[assumed_format]}, but boxes such as {example} look like"
                f" {BOX_FORMATS[other_format]}. Add --box-format {other_format} if they are, and otherwise"
                f" --box-format {assumed_format}."
            )
        elif assumed_format == "cxcywh" and not _find_overhangs(numbers, image_sizes[selected])[0].any():
            log_note(f"x and y in {source} are each box's centre. For its top left corner, add --box-format xywh")
    return xywh


def _convert_microns(source: Path, table: pd.DataFrame, microns_per_pixel: Mapping[str, float | None]) -> pd.DataFrame:
    """Return a copy of `table` in which the rows with `in_microns` are in pixels."""
    pixel_sizes = table[IMAGE].map(microns_per_pixel).astype(float).where(table["in_microns"], 1)
    if pixel_sizes.isna().any():
        raise UserError(
            f"{source} gives positions in microns, not pixels, and {table[IMAGE][pixel_sizes.isna()].iloc[0]} does not"
            " record the size of a pixel. Add --microns-per-pixel (in QuPath, the pixel width on the Image tab)."
        )
    return table.assign(**{column: table[column] / pixel_sizes for column in [*XYWH, "outline_side"]})


def _require_pixels(source: Path, table: pd.DataFrame, image_sizes: np.ndarray) -> None:
    if 0 < table[XYWH].max(axis=None) <= 1:
        raise UserError(f"{source} has positions from 0 to 1. Write them in pixels.")
    if len(table) >= MIN_PERCENTAGE_EVIDENCE_COUNT and table[XY].max(axis=None) <= 100 < image_sizes.min() / 4:
        raise UserError(f"{source} has no position over 100, so they look like percentages. Write them in pixels.")


def convert_to_pixels(
    source: Path, table: pd.DataFrame, annotations: AnnotationSet, images: SourceImages, box_format: str | None
) -> pd.DataFrame:
    """Return `table`, which has rows of `annotations`, with centres and sizes in pixels of the upright images."""
    orientations = images.find_ignored_orientations(source, annotations)
    table = _convert_microns(source, table, images.microns_per_pixel)
    upright_sizes = images.get_row_sizes(table)
    is_transposed = table[IMAGE].map(orientations).to_numpy(float) >= FIRST_TRANSPOSING_ORIENTATION
    image_sizes = np.where(is_transposed[:, None], upright_sizes[:, ::-1], upright_sizes)
    if annotations.coordinate_range:
        table[XYWH] = table[XYWH].to_numpy() * np.tile(image_sizes, 2) / annotations.coordinate_range
    else:
        _require_pixels(source, table, image_sizes)
    if (table[SIZE_COLUMNS] == image_sizes).all(axis=None):  # In a table of points, these may be the image's size.
        table[SIZE_COLUMNS] = 0.0
    xywh = _apply_box_format(source, table, image_sizes, box_format)
    for name, indices in table.groupby(IMAGE).indices.items():
        if name in orientations:
            xywh[indices] = to_upright_frame(xywh[indices], orientations[str(name)], images.sizes[str(name)])
    table[XYWH] = xywh
    return table


def require_inside_images(source: Path, table: pd.DataFrame, images: SourceImages) -> None:
    is_invalid = ~np.isfinite(table[XYWH]).all(axis=1) | (table[SIZE_COLUMNS] < 0).any(axis=1)
    is_invalid |= is_outside_image(table, images.get_row_sizes(table))
    if is_invalid.any():
        image, x, y, width, height = table.loc[is_invalid, [IMAGE, *XYWH]].iloc[0]
        image_width, image_height = images.sizes[image]
        raise UserError(
            f"{source} has {format_count(is_invalid.sum(), 'annotation')} that cannot be on the image, such as"
            f" {width:g} x {height:g} at {x:g}, {y:g} on {image} ({image_width} x {image_height}). Correct that, or"
            " give --images the images that were annotated."
        )
