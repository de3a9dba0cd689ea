"""The intermediate representation that every format is parsed into, and the helpers that the parsers share."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from riva_kit.messages import format_count

LABEL = "(label)"  # the key in `Annotation.attributes` of the class that the format itself defines
UNLABELLED_TASK = "unlabelled task"  # an exclusion reason for Label Studio's JSON, COCO and YOLO exports
Box = tuple[float, float, float, float]  # centre x, centre y, width and height; a point's size is 0
Json = dict[str, Any]


class Annotation(NamedTuple):
    image: str  # an image reference: the name or path as the annotation file spells it
    x: float
    y: float
    width: float
    height: float
    attributes: Mapping[str, object]  # every column or property that may contain the class
    annotator: str = ""
    plane: int | None = None  # the index in a z-stack, if the format has one
    outline_side: float = 0  # the longer side of a drawn outline that may be a region, and otherwise 0
    assumed_format: str = ""  # the key in BOX_FORMATS by which the box was decoded, if its numbers allow another
    in_microns: bool = False


@dataclass
class AnnotationSet:
    """The content of one or more files. Each of the `object_count` objects is in `items` or counted in `excluded`."""

    format: str
    object_count: int = 0
    coordinate_range: float | None = None  # the value of an image's full width or height; None for pixels
    items: list[Annotation] = field(default_factory=list)
    excluded: Counter[str] = field(default_factory=Counter)  # by reason, which is a singular noun phrase
    classes: list[str] = field(default_factory=list)  # in the format's order, if it has one
    images: list[str] = field(default_factory=list)  # image references; one without annotations is a background field
    # By image reference, where the format states them:
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    slides: dict[str, str] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    is_named_after_image: bool = False  # The image reference is the annotation file's path without its suffix.
    stated_image: str = ""  # the image that such a file also names in its content
    ignores_orientation: bool = False  # The annotation tool does not apply an image's EXIF orientation.

    @classmethod
    def from_file_name(cls, format_name: str, path: Path, stated_image: str = "") -> Self:
        """Return an empty set for a file that is named after its one image."""
        image = path.with_suffix("").as_posix()
        return cls(format_name, images=[image], is_named_after_image=True, stated_image=stated_image)

    def add_excluded(self, reason: str, count: int = 1) -> None:
        """Count objects that are not yet in `object_count`, and are not imported."""
        self.object_count += count
        self.excluded[reason] += count

    def set_image_size(self, image: str, width: str | float | None, height: str | float | None) -> None:
        """Record the stated size of `image`, unless a side is missing or 0."""
        if all(size := (round(float(width or 0)), round(float(height or 0)))):
            self.sizes[image] = size

    def rename_images(self, rename: Callable[[str], str]) -> None:
        names = {image: rename(image) for image in self.images}
        self.items = [item._replace(image=names[item.image]) for item in self.items]
        self.images = [names[image] for image in self.images]
        self.sizes = {names[image]: size for image, size in self.sizes.items() if image in names}
        self.slides = {names[image]: slide for image, slide in self.slides.items()}
        self.splits = {names[image]: split for image, split in self.splits.items()}

    def extend(self, other: Self, default_annotator: str) -> None:
        self.object_count += other.object_count
        self.items += [item._replace(annotator=item.annotator or default_annotator) for item in other.items]
        self.excluded += other.excluded
        self.classes += other.classes
        self.images += other.images
        self.sizes |= other.sizes
        self.slides |= other.slides
        self.splits |= other.splits


@dataclass
class ObjectCounts:
    """`total` is the number of objects in the annotation files, and `excluded` counts them by reason."""

    total: int
    excluded: Counter[str]
    merged: int = 0  # annotations that were merged into another annotator's annotation of the same cell

    def drop_rows(self, table: pd.DataFrame, is_dropped: pd.Series, reason: str) -> pd.DataFrame:
        """Return `table` without the dropped rows, and count them under `reason`, a singular noun phrase."""
        self.excluded[reason] += int(is_dropped.sum())
        return table[~is_dropped]

    def format_summary(self, cell_count: int) -> str:
        """Return the counts of imported, merged and excluded objects. Raise RuntimeError unless they sum to `total`."""
        parts = [f"{format_count(cell_count, 'cell')} imported"]
        if self.merged:
            parts.append(f"{self.merged} merged with another annotator's")
        if reasons := [format_count(count, reason) for reason, count in self.excluded.items() if count]:
            parts.append(f"{self.excluded.total()} left out ({', '.join(reasons)})")
        summary = f"{format_count(self.total, 'object')}: {', '.join(parts)}"
        if cell_count + self.merged + self.excluded.total() != self.total:
            raise RuntimeError(f"The import's counts do not add up, which is a bug in riva-kit. {summary}.")
        return summary


def compute_bounding_box(points: Sequence[Sequence[float]]) -> Box:
    xs, ys = [float(point[0]) for point in points], [float(point[1]) for point in points]
    return (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)


def pair_coordinates(numbers: Sequence[float]) -> list[tuple[float, float]]:
    """Convert [x1, y1, x2, y2, ...] to points."""
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def join_labels(label: Any) -> Any:
    """Join a list of labels as QuPath spells a derived class, "A: B". Return any other value unchanged."""
    return ": ".join(label) if isinstance(label, list) else label
