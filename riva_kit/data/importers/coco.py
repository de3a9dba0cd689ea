"""COCO JSON. A `bbox` is the left, the top, the width and the height, in pixels. Any number may be a string."""

from pathlib import Path
from typing import Any

import numpy as np
lazy from hotcoco import mask

from riva_kit.data.importers.annotations import (
    LABEL,
    UNLABELLED_TASK,
    Annotation,
    AnnotationSet,
    Box,
    Json,
    compute_bounding_box,
    pair_coordinates,
)
from riva_kit.data.importers.coordinates import decode_box
from riva_kit.messages import UserError, log_note

NAME = "COCO JSON"


def matches_content(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def _format_id(value: object) -> str:
    """Return one key for 1, 1.0 and "1"."""
    return str(value).strip().removesuffix(".0")


def _index_by_id(path: Path, entries: list[Json], key: str) -> dict[str, str]:
    """Return each entry's value of `key`, by id."""
    values: dict[str, str] = {}
    for entry in entries:
        if (first := values.setdefault(_format_id(entry["id"]), str(entry[key]))) != str(entry[key]):
            raise UserError(f"{path} gives {first} and {entry[key]} the same id. Export it again.")
    return values


def _get_box(annotation: Json) -> tuple[Box, str] | None:
    """Return the bbox, or else the bounds of the segmentation, with the `Annotation.assumed_format`."""
    if any(bbox := [float(number) for number in annotation.get("bbox") or []]):
        return decode_box(bbox, "xywh"), "xywh"
    if not (segmentation := annotation.get("segmentation")):
        return None
    if isinstance(segmentation, dict):
        return decode_box(mask.to_bbox(segmentation).tolist(), "xywh"), ""
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return compute_bounding_box([point for outline in outlines for point in pair_coordinates(outline)]), ""


def _get_keypoints(annotation: Json) -> dict[int, Box]:
    """Return the labelled keypoints by index. Each is x, y and a visibility, which is 0 for an unlabelled one."""
    rows = np.array(annotation.get("keypoints") or [], float).reshape(-1, 3).tolist()
    return {index: (x, y, 0, 0) for index, (x, y, visibility) in enumerate(rows) if visibility}


def _read_shapes(annotation: Json, category: Json) -> list[tuple[Box, str, str]]:
    """Return each cell's box, assumed format and label.

    Label Studio writes all of an image's points as one annotation of the category "default", with their bounds as
    the bbox and their labels as the keypoints' names.
    """
    box, points = _get_box(annotation), _get_keypoints(annotation)
    if points and (box is None or np.allclose(box[0], compute_bounding_box(list(points.values())), atol=1)):
        names = category.get("keypoints") if category["name"] == "default" else None
        return [(point, "", names[index] if names else category["name"]) for index, point in points.items()]
    return [(*box, category["name"])] if box else []


def _is_flagged_crowd(annotation: Json) -> bool:
    return str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true")


def _is_crowd(annotation: Json, all_flagged: bool) -> bool:
    """Distinguish a crowd from one cell's mask, on which some tools set iscrowd too (CVAT adds `attributes`)."""
    is_mask = isinstance(annotation.get("segmentation"), dict)
    return _is_flagged_crowd(annotation) and not (is_mask and (all_flagged or "attributes" in annotation))


def _drop_unlabelled_tasks(annotations: AnnotationSet) -> None:
    """Label Studio lists every task's image, whether or not it has been annotated."""
    labelled = {item.image for item in annotations.items}
    annotations.add_excluded(UNLABELLED_TASK, len({*annotations.images} - labelled))
    annotations.images = [image for image in annotations.images if image in labelled]


def parse_content(content: Any, path: Path) -> AnnotationSet:
    images = _index_by_id(path, content["images"], "file_name")
    classes = _index_by_id(path, content["categories"], "name")
    categories = {_format_id(category["id"]): category for category in content["categories"]}
    annotations = AnnotationSet(NAME, images=list(images.values()), classes=list(classes.values()))
    for image in content["images"]:
        annotations.set_image_size(str(image["file_name"]), image.get("width"), image.get("height"))
    all_flagged = all(map(_is_flagged_crowd, content["annotations"]))
    for entry in content["annotations"]:
        image_id, category_id = _format_id(entry["image_id"]), _format_id(entry["category_id"])
        if image_id not in images or category_id not in classes:
            unlisted = f"category {category_id}" if image_id in images else f"image {image_id}"
            raise UserError(f"{path} has an annotation of {unlisted}, which it does not list. Export it again.")
        if _is_crowd(entry, all_flagged):
            annotations.add_excluded("crowd region")
        elif shapes := _read_shapes(entry, categories[category_id]):
            attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
            annotator = f"{path} {image_id}"  # An image is listed once for each of its annotators.
            annotations.object_count += len(shapes)
            annotations.items += [
                Annotation(images[image_id], *box, attributes | {LABEL: label}, annotator, assumed_format=box_format)
                for box, box_format, label in shapes
            ]
        else:
            annotations.add_excluded("empty annotation")
    if "Label Studio" in str(content.get("info")):
        _drop_unlabelled_tasks(annotations)
        if any("keypoints" in entry for entry in content["annotations"]):
            log_note("Label Studio's COCO export keeps one point for each label and image. Its JSON export keeps all")
    return annotations
