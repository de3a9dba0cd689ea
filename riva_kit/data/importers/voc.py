"""Pascal VOC XML: a file for each image, with each box's corners in pixels."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from riva_kit.data.importers.annotations import LABEL, Annotation, AnnotationSet, compute_bounding_box

NAME = "Pascal VOC XML"


def matches_content(content: Any) -> bool:
    is_annotation = isinstance(content, Element) and content.tag.lower() == "annotation"
    return is_annotation and any(child.tag in ("filename", "size", "object") for child in content)


def _get_attributes(element: Element) -> dict[str, str | None]:
    """Return the object's name as the LABEL, and the attributes that CVAT adds."""
    pairs = element.iterfind("attributes/attribute")
    return {pair.findtext("name", ""): pair.findtext("value") for pair in pairs} | {LABEL: element.findtext("name")}


def parse_content(content: Element, path: Path) -> AnnotationSet:
    annotations = AnnotationSet.from_file_name(NAME, path, content.findtext("filename", "").strip())
    (image,) = annotations.images
    annotations.set_image_size(image, content.findtext("size/width"), content.findtext("size/height"))
    annotations.object_count = len(objects := content.findall("object"))
    for number, element in enumerate(objects, 1):
        if element.find("bndbox") is None:
            raise ValueError(f"object {number} has no bndbox")
        corners = {child.tag: child.text or "" for child in element.iterfind("bndbox/*")}
        box = compute_bounding_box([(float(corners[f"x{end}"]), float(corners[f"y{end}"])) for end in ("min", "max")])
        annotations.items.append(Annotation(image, *box, _get_attributes(element)))
    return annotations
