"""RIVA's public release: {field: {annotator: [{x, y, keypointlabels}]}}, with x and y in percent."""

from pathlib import Path
from typing import Any

from riva_kit.data.importers.annotations import LABEL, Annotation, AnnotationSet, join_labels

NAME = "RIVA's public release"


def matches_content(content: Any) -> bool:
    fields = content.values() if isinstance(content, dict) else []
    point_lists = (points for annotators in fields if isinstance(annotators, dict) for points in annotators.values())
    return any(isinstance(points, list) and points and "keypointlabels" in str(points[0]) for points in point_lists)


def parse_content(content: Any, path: Path) -> AnnotationSet:
    annotations = AnnotationSet(NAME, coordinate_range=100, images=list(content))
    for image, annotators in content.items():
        for annotator, points in annotators.items():
            annotations.object_count += len(points)
            for point in points:
                x, y, label = float(point["x"]), float(point["y"]), join_labels(point["keypointlabels"])
                annotations.items.append(Annotation(image, x, y, 0, 0, {LABEL: label}, annotator))
    return annotations
