"""YOLO text: a file for each image, whose lines have a class id and a box or outline in normalized coordinates."""

import posixpath
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from riva_kit.data.importers.annotations import (
    LABEL,
    UNLABELLED_TASK,
    Annotation,
    AnnotationSet,
    Box,
    compute_bounding_box,
    pair_coordinates,
)
from riva_kit.data.importers.yolo_settings import YoloSettings, choose_settings, is_class_list, list_settings
from riva_kit.data.slides import find_split
from riva_kit.data.text import read_text
from riva_kit.messages import UserError, format_list, log_info

NAME = "YOLO text"
MAX_PARENT_LEVELS = 2  # from labels/train to the directory of data.yaml
LABEL_ROW_PATTERN = re.compile(r"\s*\d+(\.0*)?[ \t]+-?[\d.]")
MAX_KEYPOINT_OFFSET = 0.75  # the maximum distance of a keypoint from its box's centre, as a fraction of the box's size


class Row(NamedTuple):
    path: Path
    line_number: int
    class_id: str
    numbers: list[float]

    def make_error(self, problem: object) -> UserError:
        return UserError(f"{self.path}, line {self.line_number}: {problem}. Correct the line.")


def is_label_file(path: Path) -> bool:
    """Distinguish a label file from other text files, such as lists of classes or images."""
    if path.suffix.lower() != ".txt" or is_class_list(path) or "ImageSets" in path.parts:
        return False
    text = read_text(path)
    return not text.strip() or bool(LABEL_ROW_PATTERN.match(text))


def _read_rows(path: Path) -> list[Row]:
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            try:
                class_id, *numbers = map(float, line.split())
            except ValueError as error:
                raise Row(path, line_number, "", []).make_error(error) from error
            rows.append(Row(path, line_number, f"{class_id:g}", numbers))
    return rows


def _fits_keypoints(numbers: list[float]) -> tuple[bool, bool]:
    """Return whether the row can be a box with keypoints, and whether it is then implausible as an outline.

    As an outline, the box's width and height would be a vertex, which is far from the other vertices.
    """
    centre, size = np.array(numbers[:2]), np.array(numbers[2:4])

    def is_near(points: np.ndarray) -> np.ndarray:
        return (np.abs(points - centre) <= MAX_KEYPOINT_OFFSET * size).all(axis=-1)

    for stride in (3, 2):  # A keypoint may have a visibility, and the row may end in a confidence.
        keypoint_count, remainder = divmod(len(numbers) - 4, stride)
        if keypoint_count and remainder <= 1:
            keypoints = np.reshape(numbers[4 : 4 + keypoint_count * stride], (-1, stride))
            if (is_near(keypoints[:, :2]) | ~keypoints[:, :2].any(axis=1) | (keypoints[:, -1] == 0)).all():
                return True, not is_near(size) or (stride == 3 and {*keypoints[:, 2]} <= {0, 1, 2})
    return False, False


def _has_keypoints(rows: list[Row], settings: YoloSettings | None) -> bool:
    """Return whether the rows with over 5 numbers are boxes with keypoints, rather than outlines."""
    stated = settings.values if settings else {}
    if "kpt_shape" in stated or "task" in stated:
        return "kpt_shape" in stated or stated["task"] == "pose"
    long_rows = [row for row in rows if len(row.numbers) > 5]
    if len({len(row.numbers) for row in long_rows}) != 1:  # Every row has the same number of keypoints.
        return False
    fits, is_evidence = np.array([_fits_keypoints(row.numbers) for row in long_rows]).T
    if not is_evidence.any() or (is_evidence.mean() <= 0.5 and not fits.all()):
        return False
    if is_evidence.mean() > 0.5 and fits.all():
        return True
    row = long_rows[is_evidence.argmax()]
    raise UserError(
        f"{row.path}, line {row.line_number}: the numbers may be an outline, or a box with keypoints. Add"
        " `task: segment` to data.yaml for outlines, or `kpt_shape: [COUNT, 3]` for keypoints."
    )


def _parse_box(row: Row, has_keypoints: bool) -> Box:
    """Ignore an odd last number, which is a confidence."""
    numbers = row.numbers[: 4 if has_keypoints else len(row.numbers) // 2 * 2]
    if len(numbers) < 4:
        raise row.make_error("it is neither `class x y width height` nor a class and an outline")
    if not all(-1 <= number <= 2 for number in numbers):
        raise row.make_error("its numbers are not fractions of the image, from 0 to 1")
    if len(numbers) == 4:
        return numbers[0], numbers[1], numbers[2], numbers[3]
    return compute_bounding_box(pair_coordinates(numbers))


def _assign_settings(rows: dict[Path, list[Row]], root: Path) -> dict[Path, YoloSettings | None]:
    """Return each label directory's settings, from a file in it or in a parent directory."""
    list_cached = cache(list_settings)
    files_by_directory = defaultdict(list)
    for path in rows:
        files_by_directory[path.parent].append(path)
    assigned = {}
    for directory, paths in files_by_directory.items():
        depth = len(directory.relative_to(root).parts) + MAX_PARENT_LEVELS
        nearby_settings = [item for parent in (directory, *directory.parents[:depth]) for item in list_cached(parent)]
        class_ids = {row.class_id for path in paths for row in rows[path]}
        assigned[directory] = choose_settings(paths[0], class_ids, nearby_settings)
    named = [settings.path for settings in assigned.values() if settings]
    if named and (unnamed := {path.parent for path in rows if rows[path] and not assigned[path.parent]}):
        raise UserError(
            f"{named[0]} names the classes of some labels, but no list names those in {format_list(sorted(unnamed))}."
            " Add a classes.txt there."
        )
    return assigned


def read_label_files(files: list[Path], root: Path, explicit_settings: YoloSettings | None) -> AnnotationSet:
    """`files` are under `root`. `explicit_settings` is the YAML file that the user named, if any."""
    rows = {root.resolve() / path.relative_to(root): _read_rows(path) for path in files}
    root = root.resolve()
    if explicit_settings and explicit_settings.names:
        assigned: dict[Path, YoloSettings | None] = {path.parent: explicit_settings for path in rows}
    else:
        assigned = _assign_settings(rows, root)
    used_settings = {settings.path: settings for settings in assigned.values() if settings}
    if used_settings:
        log_info(f"the class names are read from {format_list(used_settings)}")
    all_rows = [row for file_rows in rows.values() for row in file_rows]
    has_keypoints = _has_keypoints(all_rows, explicit_settings or next(iter(used_settings.values()), None))
    classes = [name for settings in used_settings.values() for name in settings.names.values()]
    annotations = AnnotationSet(NAME, len(all_rows), coordinate_range=1, classes=classes, is_named_after_image=True)
    for path, file_rows in rows.items():
        settings, image = assigned[path.parent], path.relative_to(root).with_suffix("").as_posix()
        if not file_rows and settings and settings.path.name == "notes.json":  # Label Studio writes every task's file.
            annotations.add_excluded(UNLABELLED_TASK)
            continue
        annotations.images.append(image)
        if split := (settings and settings.get_split(path)) or find_split(posixpath.dirname(image)):
            annotations.splits[image] = split
        for row in file_rows:
            if not (row.class_id in settings.names if settings else row.class_id.isdigit()):
                raise row.make_error(f"class {row.class_id} is not in {settings.path if settings else 'any list'}")
            label = settings.names[row.class_id] if settings else row.class_id
            annotations.items.append(Annotation(image, *_parse_box(row, has_keypoints), {LABEL: label}))
    return annotations
