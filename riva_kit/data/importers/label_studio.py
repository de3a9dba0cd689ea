"""Label Studio's JSON export. Positions are in percent, and each entry in a task's `annotations` is one annotator's."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from riva_kit.data.images import IMAGE_SUFFIXES
from riva_kit.data.importers.annotations import (
    LABEL,
    UNLABELLED_TASK,
    Annotation,
    AnnotationSet,
    Box,
    Json,
    compute_bounding_box,
    ensure_list,
    join_labels,
)

NAME = "Label Studio JSON"


def matches_content(content: Any) -> bool:
    return any(isinstance(task, dict) and {"data", "annotations"} <= task.keys() for task in ensure_list(content))


def _parse_path(path_or_url: str) -> str:
    """A URL is never fetched. Label Studio's local storage has the path in the query parameter `d`."""
    url = urlsplit(path_or_url)
    return parse_qs(url.query).get("d", [unquote(url.path)])[0] if url.scheme or url.query else unquote(path_or_url)


def _get_image(task: Json) -> str:
    """Search all of the task's `data`, because each project chooses the key of its images."""
    values = [task["data"].get("image"), *task["data"].values()]
    for name in (_parse_path(value) for value in values if isinstance(value, str)):
        if Path(name).suffix.lower() in IMAGE_SUFFIXES:
            return name
    raise ValueError(f"task {task.get('id')} names no image")


def _get_box(result: Json) -> Box | None:
    value = result["value"]
    if "points" in value:
        return compute_bounding_box(value["points"])
    if "x" not in value:
        return None
    x, y = float(value["x"]), float(value["y"])
    if "radiusX" in value:
        return x, y, 2 * float(value["radiusX"]), 2 * float(value["radiusY"])
    if "height" not in value:  # A keypoint's `width` is only its display size.
        return x, y, 0, 0
    # A rectangle rotates clockwise about (x, y). Percentages of the width and of the height differ by `aspect`.
    width, height, angle = float(value["width"]), float(value["height"]), math.radians(value.get("rotation") or 0)
    aspect = result["original_width"] / result["original_height"] if angle else 1
    cos, sin = math.cos(angle), math.sin(angle)
    offsets = ((0, 0), (width, 0), (0, height), (width, height))
    corners = [(x + dx * cos - dy * sin / aspect, y + dx * sin * aspect + dy * cos) for dx, dy in offsets]
    return compute_bounding_box(corners)


def _get_attributes(region: list[Json]) -> dict[str, str]:
    """Return a region's labels and choices. The first labels are its LABEL; the others are keyed by their control."""
    attributes: dict[str, str] = {}
    for result in region:
        for key, values in result["value"].items():
            if values and key.endswith(("labels", "choices", "taxonomy")):
                is_label = key.endswith("labels") and LABEL not in attributes
                names = [ensure_list(value)[-1] for value in values]  # A taxonomy's value is a path to a leaf.
                attributes[LABEL if is_label else f"{result.get('from_name', key)} choice"] = join_labels(names)
    return attributes


def _group_regions(results: list[Json]) -> list[list[Json]]:
    """Group the results by id: a region's shape, labels and choices may be separate results."""
    regions: dict[object, list[Json]] = defaultdict(list)
    for index, result in enumerate(results):
        regions[result.get("id", index)].append({"value": {}} | result)
    return list(regions.values())


def _add_regions(annotations: AnnotationSet, image: str, annotator: str, regions: list[list[Json]]) -> None:
    annotations.object_count += len(regions)
    boxes = [next(filter(None, map(_get_box, region)), None) for region in regions]
    for region, box in zip(regions, boxes, strict=True):
        if box:
            annotations.items.append(Annotation(image, *box, _get_attributes(region), annotator))
        else:
            annotations.excluded[f"{region[0].get('type')} result"] += 1
    # An image whose cells are all brush masks must not become a background field.
    if any(boxes) or not any("rle" in result["value"] for region in regions for result in region):
        annotations.images.append(image)


def parse_content(content: Any, path: Path) -> AnnotationSet:
    annotations = AnnotationSet(NAME, coordinate_range=100)
    for task_index, task in enumerate(ensure_list(content)):
        for submission_index, submission in enumerate(task.get("annotations") or [None]):
            if submission is None or submission.get("was_cancelled"):
                annotations.add_excluded(UNLABELLED_TASK if submission is None else "skipped task")
            else:
                annotator = f"{path} {task_index} {submission_index}"
                _add_regions(annotations, _get_image(task), annotator, _group_regions(submission["result"]))
    return annotations
