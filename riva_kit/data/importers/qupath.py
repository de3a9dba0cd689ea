"""QuPath's GeoJSON, which `riva predict` also writes, and the object types in QuPath's measurement table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from riva_kit.data.boxes import IMAGE
from riva_kit.data.dataset import find_bethesda_class, normalize_class_name
from riva_kit.data.importers.annotations import (
    LABEL,
    Annotation,
    AnnotationSet,
    Box,
    Json,
    compute_bounding_box,
    join_labels,
)
from riva_kit.data.tables import reject_rows
from riva_kit.messages import UserError

NAME, TABLE_NAME = "QuPath GeoJSON", "QuPath measurement table"
CONTAINER_TYPES = ("root", "image", "tile", "tmacore")  # object types, in lower case and without separators
REGION, LINE, IGNORED = "region", "line or empty object", "ignored (*) object"
RESERVED_PROPERTIES = ("classification", "objectType", "object_type", "image_filename")
DETECTION_TYPES = ("cell", "detection")
REGION_LABELS = ("", "ROI", "REGION")  # These do not suggest a cell.
DRAWN_TYPES = ("annotation", "")  # Older measurement tables have no column for the type.

# The limits of `find_regions`. Ratios to the median side of the image's cells.
MAX_CELL_RATIO, MAX_UNLABELLED_RATIO = 4, 2
# Sides in pixels. No outline up to the first limit is a region if it has a class.
MAX_CELL_SIDE, MAX_UNLABELLED_SIDE, MAX_REFERENCE_SIDE = 300, 150, 1000
MAX_IMAGE_FRACTION = 1 / 3  # of the image's shorter side, for an outline without a Bethesda class
MIN_REFERENCE_COUNT = 3  # On an image with fewer objects, a large outline cannot be compared with cells.


def matches_content(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return first == [] or (isinstance(first, dict) and first.get("type") in ("Feature", "FeatureCollection"))


def _flatten_features(features: list[Json]) -> Iterator[Json]:
    for feature in features:
        properties = feature.get("properties") or {}
        yield feature | {"properties": properties}
        yield from _flatten_features(properties.get("childObjects", []))


def _get_geometry_boxes(geometry: Json) -> list[Box]:
    """Return a box for each point and each separate outline. A line has none."""
    shape, coordinates = geometry.get("type"), geometry.get("coordinates", [])
    if shape == "GeometryCollection":
        return [box for inner in geometry["geometries"] for box in _get_geometry_boxes(inner)]
    parts = coordinates if shape in ("MultiPoint", "MultiPolygon") else [coordinates]
    if shape in ("Point", "MultiPoint"):
        return [compute_bounding_box([point]) for point in parts]
    return [compute_bounding_box(rings[0]) for rings in parts] if shape in ("Polygon", "MultiPolygon") else []


def _get_object_type(feature: Json) -> str:
    return feature["properties"].get("objectType") or feature["properties"].get("object_type") or "annotation"


def _get_cell_boxes(feature: Json) -> list[Box]:
    """A cell object is a point on its nucleus. A detection is one cell, even if its outline has several parts."""
    nucleus = feature.get("nucleusGeometry")
    boxes = _get_geometry_boxes(nucleus or feature.get("geometry") or {})
    if boxes and (nucleus or (_get_object_type(feature) != "annotation" and any(box[2] for box in boxes))):
        x, y, width, height = max(boxes, key=lambda box: box[2] * box[3])
        return [(x, y, 0, 0) if nucleus else (x, y, width, height)]
    return boxes


def _get_attributes(feature: Json) -> dict[str, object]:
    """Return QuPath's classification as the LABEL, and the properties in which other programs write the class."""
    properties = feature["properties"]
    label = properties.get("classification")
    if isinstance(label, dict):
        label = label.get("name") or label.get("names")
    candidates = (properties.get("metadata") or {}) | properties
    attributes = {key: value for key, value in candidates.items() if key not in RESERVED_PROPERTIES}
    return attributes | {LABEL: join_labels(label)}


def _get_exclusion_reason(object_type: str, label: object) -> str | None:
    """Return why an object's type or class rules out a cell. QuPath ignores a class whose name ends in `*`."""
    if normalize_class_name(object_type).lower() in CONTAINER_TYPES:
        return REGION
    return IGNORED if str(label).endswith("*") else None


def _get_stated_images(features: list[Json], path: Path) -> list[str]:
    """Return each feature's image, or [] if none states one. A feature added in QuPath is on the others' image."""
    images = [(feature["properties"].get("metadata") or {}).get("image_filename") or "" for feature in features]
    if len(distinct_images := {*filter(None, images)}) <= 1:
        return [*distinct_images] * len(features)
    if not all(images):
        raise UserError(
            f"{path} covers several images, but object {images.index('') + 1} does not state its image. Export a file"
            " for each image, named after it, and import their directory."
        )
    return images


def parse_content(content: Any, path: Path) -> AnnotationSet:
    features = list(_flatten_features(content if isinstance(content, list) else content.get("features", [content])))
    if stated_images := _get_stated_images(features, path):
        annotations = AnnotationSet(NAME, images=stated_images)
    else:
        annotations = AnnotationSet.from_file_name(NAME, path)
    annotations.ignores_orientation = True
    for feature, image in zip(features, stated_images or annotations.images * len(features), strict=True):
        boxes, attributes, object_type = _get_cell_boxes(feature), _get_attributes(feature), _get_object_type(feature)
        if not boxes:
            annotations.add_excluded(LINE)
        elif reason := _get_exclusion_reason(object_type, attributes[LABEL]):
            annotations.add_excluded(reason, len(boxes))
        else:
            annotations.object_count += len(boxes)  # Each point of a MultiPoint is an object.
            plane = int((feature.get("geometry") or {}).get("plane", {}).get("z", 0))  # QuPath omits the first plane.
            for box in boxes:
                outline_side = max(box[2:]) if object_type == "annotation" else 0
                annotations.items.append(Annotation(image, *box, attributes, plane=plane, outline_side=outline_side))
    return annotations


def find_regions(table: pd.DataFrame, image_sizes: np.ndarray) -> pd.Series:
    """Return which rows are regions, not cells.

    `table` has boxes in pixels, `label` and `outline_side`. `image_sizes` (N, 2) has the size of each row's image.
    """
    outline_side, is_labelled = table["outline_side"], ~table["label"].str.upper().isin(REGION_LABELS)
    is_bethesda = table["label"].isin([*filter(find_bethesda_class, table["label"].unique())])
    is_sparse = table.groupby(IMAGE)[IMAGE].transform("size") < MIN_REFERENCE_COUNT
    is_large = is_sparse & (outline_side > np.where(is_bethesda, MAX_CELL_SIDE, MAX_UNLABELLED_SIDE))
    is_large |= outline_side > MAX_REFERENCE_SIDE
    is_large |= ~is_bethesda & (outline_side > np.maximum(MAX_CELL_SIDE, MAX_IMAGE_FRACTION * image_sizes.min(axis=1)))
    is_large |= is_labelled.any() & ~is_labelled & (outline_side > MAX_UNLABELLED_SIDE)
    reference_side = table[["width", "height", "outline_side"]].max(axis=1).mask(is_large)
    median_side = table[IMAGE].map(reference_side.groupby(table[IMAGE]).quantile(interpolation="lower"))
    median_side = median_side.fillna(reference_side.quantile(interpolation="lower")).fillna(0)
    max_side = median_side * np.where(is_large & ~is_labelled, MAX_UNLABELLED_RATIO, MAX_CELL_RATIO)
    return (outline_side > max_side) & (is_large | ~is_labelled | (outline_side > MAX_CELL_SIDE))


def is_measurement_table(columns: pd.DataFrame) -> bool:
    """QuPath exports only the columns that the user selects."""
    has_drawn_type = "object_type" in columns and columns["object_type"].isin(["Annotation", "Detection"]).any()
    if has_drawn_type and "classification" in columns:
        return True
    return "roi" in columns and ("parent" in columns or "object_type" in columns)


def _get_outline_sides(columns: pd.DataFrame, text: pd.DataFrame) -> pd.Series:
    """Return the side of a square with each drawn outline's area.

    With no area, it is infinite for an outline among detections, and an unclassified rectangle among classified rows.
    """
    is_detection = text["object_type"].str.lower().isin(DETECTION_TYPES)
    is_outline = text["object_type"].str.lower().isin(DRAWN_TYPES) & ~text["roi"].str.lower().str.startswith("point")
    areas = next((columns[name] for name in columns if str(name).startswith("area_")), pd.Series("", text.index))
    sides = pd.to_numeric(areas.str.replace(",", "."), errors="coerce") ** 0.5
    is_labelled = text["classification"] + text["class"] != ""
    is_frame = ~is_labelled & (text["roi"].str.lower() == "rectangle") & (is_labelled.any() or len(text) == 1)
    return sides.mask(sides.isna() & (is_frame | is_detection.any()), np.inf).fillna(0).where(is_outline, 0)


def apply_object_types(path: Path, annotations: AnnotationSet, columns: pd.DataFrame) -> None:
    """Keep the rows that may be cells. `columns` has the table's other columns, with a row for each item."""
    text = columns.reindex(columns=["object_type", "roi", "name", "class", "classification"]).fillna("").astype(str)
    text = text.apply(lambda column: column.str.strip())
    if "num_points" in columns:
        problem = "it is the centroid of {num_points} points. Export the objects as GeoJSON, which has each point."
        reject_rows(path, columns, pd.to_numeric(columns["num_points"], errors="coerce") > 1, problem)
    sides = _get_outline_sides(columns, text)
    items, annotations.items = annotations.items, []
    annotations.format, annotations.ignores_orientation = TABLE_NAME, True
    for item, row, side in zip(items, text.to_dict("records"), sides, strict=True):
        label = row["classification"] or row["class"]  # Older tables call the column Class.
        reason = LINE if row["roi"].lower().endswith("line") else _get_exclusion_reason(row["object_type"], label)
        if reason or np.isinf(side):
            annotations.excluded[reason or REGION] += 1
        else:
            annotations.items.append(item._replace(attributes={LABEL: label, "name": row["name"]}, outline_side=side))
