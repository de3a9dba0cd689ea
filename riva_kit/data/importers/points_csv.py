"""Any CSV with a row for each point or box, for one image or for several. CRIC's classifications.csv is one."""

from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.agreement import require_annotations
from riva_kit.data.boxes import IMAGE, XYWH
from riva_kit.data.dataset import find_bethesda_class
from riva_kit.data.images import IMAGE_SUFFIXES
from riva_kit.data.importers import qupath
from riva_kit.data.importers.annotations import Annotation, AnnotationSet
from riva_kit.data.importers.classes import CLASS_KEY_PATTERN
from riva_kit.data.importers.coordinates import decode_boxes
from riva_kit.data.slides import find_split
from riva_kit.data.tables import (
    MISSING_VALUES,
    UNKNOWN_PREFIX,
    ColumnAliases,
    parse_numbers,
    read_columns,
    reject_rows,
)
from riva_kit.messages import UserError, format_list

NAME = "CSV"
CRIC_BLOCK_SIZE = 4  # CRIC has no slide ids, so this many consecutive image ids count as a slide, as in benchmarks/.
CLASS_HEADERS = ("class_name", "bethesda_system", "label", "classification", "category", "class", "cell_type")
MAX_CLASS_COUNT = 100  # A column with more distinct values has measurements, unless its header names a class.
PIXEL_UNITS = ("px", "pixels")
MICRON_UNITS = ("\u00b5m", "\u03bcm", "um", "micron", "microns", "\u00e2\u00b5m", "?m")  # The last two are mojibake.


def _list_centre_headers(axis: str) -> list[str]:
    words = ("nucleus", "center", "centre", "centroid")
    return [*(header for word in words for header in (f"{word}_{axis}", f"{axis}_{word}")), f"c{axis}"]


def _add_units(headers: list[str], units: tuple[str, ...]) -> list[str]:
    return [f"{header}_{suffix}" for header in headers for unit in units for suffix in (unit, f"({unit})", f"[{unit}]")]


def _list_axis_columns(axis: str, side: str, start: str, end: str) -> ColumnAliases:
    centres, sides = _list_centre_headers(axis), [side, side[0]]
    return {
        axis: [axis, *_add_units([axis], PIXEL_UNITS)],
        f"centre_{axis}": [*centres, *_add_units(centres, PIXEL_UNITS)],
        f"{axis}_um": _add_units([axis, *centres], MICRON_UNITS),
        side: [f"bbox_{side}", f"box_{side}", f"bbox_{side[0]}", *sides, *_add_units(sides, PIXEL_UNITS)],
        f"{side}_um": _add_units(sides, MICRON_UNITS),
        start: [f"{axis}min", f"{axis}_min", f"{axis}1", start, f"bbox_{axis}"],
        f"{axis}0": [f"{axis}0"],
        end: [f"{axis}max", f"{axis}_max", f"{axis}2", end],
    }


COLUMNS: ColumnAliases = {
    IMAGE: [IMAGE, "filename", "file_name", "file", "image_name", "image_path", "image", "img", "path", "field"],
    **_list_axis_columns("x", "width", "left", "right"),
    **_list_axis_columns("y", "height", "top", "bottom"),
    "slide": ["patient", "patient_id", "slide", "slide_id", "case", "case_id"],
    "annotator": ["reader", "reader_id", "annotator", "annotator_id", "observer", "rater"],
    "split": ["split", "subset"],
    **{name: [name] for name in ("id", "conf", "image_id", "image_doi")},
    **{UNKNOWN_PREFIX + name: [name] for name in CLASS_HEADERS},
}
# The columns that give a position, best first, each with their key in BOX_FORMATS.
POSITION_COLUMNS = {
    ("left", "top", "right", "bottom"): "xyxy",
    ("x0", "y0", "left", "top"): "xyxy",  # After x0 and y0, x1 and y1 are the far corner.
    ("x", "y", "right", "bottom"): "xyxy",
    ("centre_x", "centre_y", "width", "height"): "cxcywh",
    ("left", "top", "width", "height"): "xywh",
    ("x", "y", "width", "height"): "cxcywh",
    ("centre_x", "centre_y"): "cxcywh",
    ("x", "y"): "cxcywh",
    ("x_um", "y_um", "width_um", "height_um"): "cxcywh",
    ("x_um", "y_um"): "cxcywh",
}


def _parse_boxes(path: Path, rows: pd.DataFrame, columns: tuple[str, ...]) -> list[list[float]]:
    positions = rows[list(columns)].set_axis(XYWH[: len(columns)], axis=1)
    numbers = np.zeros((len(rows), 4))
    for index, column in enumerate(XYWH[: len(columns)]):
        numbers[:, index] = parse_numbers(path, positions, column)
    return decode_boxes(numbers, POSITION_COLUMNS[columns]).tolist()


def _find_image_column(table: pd.DataFrame) -> str | None:
    """Return the column with a known image header, or else one whose values are the names of image files."""
    names = (str(name) for name in table if str(name).startswith(UNKNOWN_PREFIX) and table[name].notna().any())
    matches = (name for name in names if table[name].dropna().str.lower().str.endswith(tuple(IMAGE_SUFFIXES)).all())
    return IMAGE if IMAGE in table else next(matches, None)


def _get_image_values(table: pd.DataFrame, column: str) -> dict[str, str]:
    return table.dropna(subset=column).set_index(IMAGE)[column].to_dict() if column in table else {}


def _find_object_rows(table: pd.DataFrame, position_columns: tuple[str, ...]) -> pd.Series:
    """Return which rows have a position or a label. Any other row lists a field without cells."""
    labels = table.filter([UNKNOWN_PREFIX + header for header in CLASS_HEADERS])
    has_label = (labels.notna() & ~labels.isin(MISSING_VALUES)).any(axis=1)
    return table[list(position_columns[:2])].notna().any(axis=1) | has_label


def _get_attributes(other_columns: pd.DataFrame) -> list[dict[str, object]]:
    keys = [
        str(key)
        for key, values in other_columns.items()
        if CLASS_KEY_PATTERN.search(str(key)) or values.nunique() <= MAX_CLASS_COUNT
    ]
    return [dict(zip(keys, values, strict=True)) for values in other_columns[keys].to_numpy().tolist()]


def read_csv(path: Path, relative_path: Path) -> AnnotationSet:
    """Read a CSV or TSV file. Without an image column, `relative_path` must be named after its image."""
    table = read_columns(path, [], COLUMNS, keep_unknown=True)
    position_columns = next((columns for columns in POSITION_COLUMNS if {*columns} <= {*table}), None)
    if position_columns is None:
        raise UserError(f"{path} needs columns for the position. Name them x and y, or xmin, ymin, xmax and ymax.")
    if "id" in table and "conf" in table:
        require_annotations(path, table)
    if image_column := _find_image_column(table):
        table[IMAGE] = table.pop(image_column)
        reject_rows(path, table, table[IMAGE].isna(), "the image's name is empty. Fill it in or delete the row.")
        annotations = AnnotationSet(NAME, images=table[IMAGE].unique().tolist())
    else:
        annotations = AnnotationSet.from_file_name(NAME, relative_path)
        table[IMAGE] = annotations.images[0]

    if {"image_doi", "image_id"} <= {*table}:
        table["slide"] = (parse_numbers(path, table, "image_id") // CRIC_BLOCK_SIZE).map("block {:.0f}".format)
    annotations.slides = _get_image_values(table, "slide")
    splits = {image: find_split(str(value)) for image, value in _get_image_values(table, "split").items()}
    annotations.splits = {image: split for image, split in splits.items() if split}

    rows = table[_find_object_rows(table, position_columns)]
    other_columns = rows.filter(like=UNKNOWN_PREFIX).rename(columns=lambda name: name.removeprefix(UNKNOWN_PREFIX))
    if image_column and find_bethesda_class(path.stem) and not any(map(CLASS_KEY_PATTERN.search, other_columns)):
        other_columns["file name"] = path.stem  # There is one file for each class.
    boxes, attributes = _parse_boxes(path, rows, position_columns), _get_attributes(other_columns)
    annotators = rows["annotator"].fillna("") if "annotator" in rows else [""] * len(rows)
    assumed_format = POSITION_COLUMNS[position_columns] if position_columns[0] in ("x", "left") else ""
    units = {str(unit).strip().lower() for unit in other_columns.filter(["unit", "units"]).to_numpy().flat}
    if len(units) > 1 and units & {*MICRON_UNITS} and not units <= {*MICRON_UNITS}:
        raise UserError(f"{path} mixes the units {format_list(sorted(units))}. Write every position in one unit.")
    in_microns = position_columns[0] == "x_um" or bool(units & {*MICRON_UNITS})
    annotations.object_count = len(rows)
    annotations.items = [
        Annotation(image, x, y, width, height, values, annotator, assumed_format=assumed_format, in_microns=in_microns)
        for image, (x, y, width, height), values, annotator in zip(
            rows[IMAGE], boxes, attributes, annotators, strict=True
        )
    ]
    if qupath.is_measurement_table(other_columns):
        qupath.apply_object_types(path, annotations, other_columns)
    return annotations
