"""labelme's JSON: a file for each image, with shapes in pixels."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from riva_kit.data.importers.annotations import LABEL, Annotation, AnnotationSet, Box, Json, compute_bounding_box

NAME = "labelme JSON"
IGNORED_LABELS = ("__ignore__", "_background_")  # labelme's converters give these no class.
POINT_TYPES, LINE_TYPES = ("point", "points"), ("line", "linestrip")


def matches_content(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def _get_outline(shape: Json) -> list[list[float]]:
    """A circle's points are its centre and a point on its edge. A rectangle's or a mask's points are corners."""
    if shape.get("shape_type") != "circle":
        return shape["points"]
    (x, y), radius = shape["points"][0], math.dist(*shape["points"])
    return [[x - radius, y - radius], [x + radius, y + radius]]


def _get_boxes(shapes: list[Json]) -> list[Box]:
    """Return a box for each cell in one group of shapes. A line has none."""
    shape_type, points = shapes[0].get("shape_type"), shapes[0]["points"]
    if not points or shape_type in LINE_TYPES:
        return []
    if shape_type in POINT_TYPES:
        return [compute_bounding_box([point]) for point in points]
    return [compute_bounding_box([point for shape in shapes for point in _get_outline(shape)])]


def _group_shapes(shapes: list[Json]) -> list[list[Json]]:
    """Outlines with the same label and group_id are parts of one object."""
    groups: dict[object, list[Json]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        is_part = shape.get("group_id") is not None and shape.get("shape_type") not in POINT_TYPES + LINE_TYPES
        groups[(shape["label"], shape["group_id"]) if is_part else index].append(shape)
    return list(groups.values())


def _get_attributes(shape: Json) -> dict[str, object]:
    flags = ": ".join(flag for flag, is_set in (shape.get("flags") or {}).items() if is_set)
    return {LABEL: shape["label"], "flags": flags, "description": shape.get("description")}


def parse_content(content: Any, path: Path) -> AnnotationSet:
    annotations = AnnotationSet.from_file_name(NAME, path, content.get("imagePath") or "")
    (image,) = annotations.images
    annotations.set_image_size(image, content.get("imageWidth"), content.get("imageHeight"))
    for shapes in _group_shapes(content["shapes"]):
        annotations.add_excluded("additional grouped shape", len(shapes) - 1)
        if not (boxes := _get_boxes(shapes)):
            annotations.add_excluded("line")
        elif shapes[0]["label"] in IGNORED_LABELS:
            annotations.add_excluded("ignored shape", len(boxes))
        else:
            annotations.object_count += len(boxes)
            annotations.items += [Annotation(image, *box, _get_attributes(shapes[0])) for box in boxes]
    return annotations
