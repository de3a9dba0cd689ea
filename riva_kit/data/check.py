"""Loading and auditing a data directory. Training accepts only data that passes the audit."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.annotators import find_near_duplicates
from riva_kit.data.boxes import IMAGE, SIZE_COLUMNS, XY, count_classes, describe_size_variation
from riva_kit.data.dataset import DEFAULT_SLIDE_PATTERN, RIVA, Dataset
from riva_kit.data.fields import Fields
from riva_kit.data.images import list_images, read_image
from riva_kit.data.layout import SPLITS, Layout, list_images_recursively
from riva_kit.data.leaks import Exposure, FieldIdentity, Leak, add_slides, identify_image
from riva_kit.data.slides import infer_slides_from_names
from riva_kit.data.tables import read_cells
from riva_kit.messages import UserError, format_count, format_list, log_note
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import compute_digest

EDGE_TOLERANCE = 2  # pixels by which a centre may be outside its image


@dataclass(frozen=True)
class Data:
    """Labelled fields that passed the audit."""

    train: Fields
    val: Fields
    dataset: Dataset  # with the box size and the slides resolved from the training fields
    fingerprint: str  # a hash of everything that training reads
    is_synthetic: bool
    identities: dict[Path, FieldIdentity]
    box_size_problem: str | None

    def get_exposure(self, fields: Fields) -> Exposure:
        """The exposure of a model that trains on `fields`, a subset of this data."""
        return Exposure(tuple(self.identities[path] for path in fields.images.values()))

    def find_leaks(self, exposure: Exposure) -> dict[str, Leak]:
        """The train and val fields on which a model with `exposure` must not be scored."""
        return find_field_leaks(self.train + self.val, self.identities, exposure)


def find_field_leaks(fields: Fields, identities: dict[Path, FieldIdentity], exposure: Exposure) -> dict[str, Leak]:
    """The leak of each of `fields` on which a model with `exposure` must not be scored, by field name."""
    identities_by_name = {name: identities[path] for name, path in fields.images.items()}
    return exposure.find_leaks(identities_by_name, annotated={*fields.cells[IMAGE].unique()})


def is_outside_image(cells: pd.DataFrame, image_sizes: np.ndarray | tuple[int, int]) -> np.ndarray:
    """A mask (N,) of the cells whose centre is outside the image. `image_sizes` is (width, height) or (N, 2)."""
    xy = cells[XY].to_numpy(float)
    return ((xy < -EDGE_TOLERANCE) | (xy > np.add(image_sizes, EDGE_TOLERANCE))).any(axis=1)


def _count_cells_by_class(cells: pd.DataFrame, dataset: Dataset) -> dict[str, int]:
    return dict(zip(dataset.names, count_classes(cells["class"], len(dataset.classes)), strict=True))


@dataclass
class Audit:
    """The contents of a data directory, with every error and note that `audit_data` found."""

    dataset: Dataset
    splits: dict[str, Fields] = field(default_factory=dict)
    identities: dict[Path, FieldIdentity] = field(default_factory=dict)  # of each readable image
    image_sizes: dict[Path, tuple[int, int]] = field(default_factory=dict)  # of each readable image
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    test_counts: dict[str, int] = field(default_factory=dict)
    box_size_problem: str | None = None  # an error only for recipes that predict one box size

    def _count_slides(self, fields: Fields) -> int:
        """A field whose slide is unknown counts as one slide."""
        identities = {name: self.identities.get(path) for name, path in fields.images.items()}
        return len(
            {(identity and identity.slides) or self.dataset.get_slide(name) for name, identity in identities.items()}
        )

    def format_summary(self) -> str:
        """A table of counts per split, followed by the box sizes, the notes and the errors."""
        rows = {
            split: {
                "fields": len(fields),
                "slides": self._count_slides(fields),
                "cells": len(fields.cells),
                **_count_cells_by_class(fields.cells, self.dataset),
            }
            for split, fields in self.splits.items()
        }
        lines = [pd.DataFrame(rows).T.to_string()] if rows else []
        lines += [f"{name}: {format_count(field_count, 'field')}" for name, field_count in self.test_counts.items()]
        for split, fields in self.splits.items():
            size_counts = fields.cells.value_counts(SIZE_COLUMNS).items()
            sizes = format_list(f"{width:g} x {height:g} ({count})" for (width, height), count in size_counts)
            lines.append(f"{split} box sizes: {sizes}")
        lines += [f"note: {note}" for note in [*self.notes, self.box_size_problem] if note]
        return "\n".join([*lines, *(f"error: {error}" for error in self.errors)])


def _inspect_image(path: Path) -> tuple[tuple[int, int], FieldIdentity] | UserError:
    try:
        image = read_image(path)
    except UserError as error:
        return error
    return (image.shape[1], image.shape[0]), identify_image(image)


def _audit_images(audit: Audit, paths: Collection[Path]) -> None:
    for path, result in zip(paths, map_in_threads(_inspect_image, paths, "checking"), strict=True):
        if isinstance(result, UserError):
            audit.errors.append(str(result))
        else:
            audit.image_sizes[path], audit.identities[path] = result


def _check_annotations(audit: Audit, fields: Fields, csv_path: Path, image_directory: Path) -> None:
    for name, cells in fields.cells.groupby(IMAGE):
        if name not in fields.images:
            audit.errors.append(
                f"{csv_path}, row {cells.index[0]}: {name} is not in {image_directory}. Add it or drop its rows."
            )
        elif (size := audit.image_sizes.get(fields.images[name])) and (mask := is_outside_image(cells, size)).any():
            audit.errors.append(
                f"{csv_path}, row {format_list(cells.index[mask])}: the centre is outside {name}"
                f" ({size[0]} x {size[1]}). x and y are pixels of the upright image."
            )
    if fields.cells.empty:
        audit.errors.append(f"{csv_path} lists no cells. Add its annotations.")
    elif (fields.cells[SIZE_COLUMNS] <= 1).all(axis=None):
        audit.errors.append(f"{csv_path} has normalised boxes. Give x, y, width and height in pixels.")


def _list_duplicate_notes(cells: pd.DataFrame, csv_path: Path) -> list[str]:
    notes = []
    if (is_duplicate := cells.duplicated()).any():
        notes.append(f"{csv_path.name} repeats an earlier cell in row {format_list(cells.index[is_duplicate])}")
    if (is_near := find_near_duplicates(cells[~is_duplicate])).any():
        notes.append(
            f"{csv_path.name} has {format_count(is_near.sum(), 'cell')} very near another, in row"
            f" {format_list(is_near.index[is_near])}. If several annotators labelled the same cells, give"
            " `riva import` an annotator column, and it merges them"
        )
    return notes


def _audit_split(audit: Audit, split: str, csv_path: Path, image_directory: Path) -> None:
    images = list_images(image_directory)
    _audit_images(audit, images.values())
    try:
        cells = read_cells(csv_path, audit.dataset)
    except UserError as error:
        audit.errors.append(str(error))
        return
    audit.splits[split] = Fields(images, cells)
    _check_annotations(audit, audit.splits[split], csv_path, image_directory)
    if empty_fields := sorted(images.keys() - {*cells[IMAGE]}):
        audit.notes.append(f"{split} fields with no cells, kept as background: {format_list(empty_fields)}")
    if absent_classes := [name for name, count in _count_cells_by_class(cells, audit.dataset).items() if not count]:
        audit.notes.append(f"{split} has no {', '.join(absent_classes)} cells")
    subdirectories = filter(Path.is_dir, sorted(image_directory.iterdir()))
    if ignored := [path.name for path in subdirectories if list_images_recursively(path)]:
        audit.notes.append(f"the images in {image_directory}'s subdirectories are not used: {format_list(ignored)}")
    audit.notes += _list_duplicate_notes(cells, csv_path)


def _compare_splits(audit: Audit) -> None:
    names_by_hash = defaultdict(list)
    for path, identity in audit.identities.items():
        names_by_hash[identity.pixel_hash].append(f"{path.parent.name}/{path.name}")
    audit.notes += [f"the same image: {format_list(names)}" for names in names_by_hash.values() if len(names) > 1]
    if len(audit.splits) < len(SPLITS):
        return
    train, val = (audit.splits[split] for split in SPLITS)
    if common_names := sorted(train.images.keys() & val.images.keys()):
        audit.errors.append(
            f"train and val both have {format_list(common_names)}. Keep each in one split, or rename it."
        )
    if audit.errors:
        return
    exposure = Exposure(tuple(audit.identities[path] for path in train.images.values()))
    if leaks := find_field_leaks(val, audit.identities, exposure):
        audit.notes.append(
            f"{len(leaks)} of {format_count(len(val), 'val field')} repeat a train field or share its slide, so a model"
            f" that trains on train is not scored on them: {format_list(leaks)}. If the names do not give the slides,"
            " set slide_pattern in dataset.toml"
        )


def _assign_slides(audit: Audit, declared: Dataset) -> None:
    """Add the slides to `audit.identities`, including a single train slide, which `audit.dataset` drops for folds."""

    def has_one_train_slide(dataset: Dataset) -> bool:
        return len({*map(dataset.get_slide, audit.splits["train"].images)}) == 1

    datasets = [audit.dataset]
    if has_one_train_slide(declared):
        datasets.append(declared)
    elif declared.slide_pattern is None:  # The names may be those of one slide's tiles or augmented copies.
        names = [name for fields in audit.splits.values() for name in fields.images]
        slides = infer_slides_from_names(names, DEFAULT_SLIDE_PATTERN, declared.is_class_name)
        if has_one_train_slide(inferred := replace(declared, slides=slides | declared.slides)):
            datasets = [inferred]
    for fields in audit.splits.values():
        audit.identities = add_slides(audit.identities, fields.images, *datasets)


def _resolve_dataset(audit: Audit, declared: Dataset) -> None:
    """Set `audit.dataset` to `declared`, with the box size and the slides resolved from the training fields."""
    train, val_names = audit.splits["train"], audit.splits["val"].images if "val" in audit.splits else {}
    box_size = declared.box_size or train.median_box_size
    audit.dataset = replace(declared.for_training(train.images, val_names), box_size=box_size)
    if declared.slide_pattern != "" and audit.dataset.slide_pattern == "":
        audit.notes.append("the file names give no slides, or only one in train, so folds and intervals go by field")


def _describe_box_size_problem(fields: Fields, image_sizes: dict[Path, tuple[int, int]]) -> str | None:
    cell_image_sizes = np.array([image_sizes[fields.images[name]] for name in fields.cells[IMAGE]])
    if not (variation := describe_size_variation(fields.cells, cell_image_sizes)):
        return None
    width, height = (max(round(side), 2) for side in fields.median_box_size)
    return (
        f"{variation}, but a recipe that fuses points, such as best, predicts one size and would score far too low."
        f" Put `box_size = [{width}, {height}]` at the top of the data directory's dataset.toml, which gives every"
        " annotation that size in training and scoring, or use --recipe paper"
    )


def require_one_box_size(data: Data) -> None:
    """Raise UserError if the boxes vary in size, other than by rounding or by clipping at an image's edge."""
    if problem := data.box_size_problem:
        raise UserError(f"{problem[0].upper()}{problem[1:]}.")


def audit_data(layout: Layout, with_test: bool = True) -> Audit:
    """Read every annotation and image of `layout`, and collect the errors. `with_test` includes the test images."""
    audit = Audit(declared := layout.read_dataset())
    for split in SPLITS if layout.has_val else ["train"]:
        _audit_split(audit, split, layout.get_annotation_path(split), layout.get_image_directory(split))
    if "train" in audit.splits and not audit.errors:
        _resolve_dataset(audit, declared)
        audit.box_size_problem = _describe_box_size_problem(reduce(add, audit.splits.values()), audit.image_sizes)
        _assign_slides(audit, declared)
    for directory in layout.test_directories if with_test else []:
        images = list_images_recursively(directory)
        _audit_images(audit, images.values())
        audit.test_counts[directory.name] = len(images)
    _compare_splits(audit)
    return audit


def _compute_fingerprint(audit: Audit, declared: Dataset) -> str:
    """Stored runs contain this hash, so settings with default values must stay out of it."""
    content: list[object] = [
        [split, name, audit.identities[path].pixel_hash, sorted(cells.drop(columns=IMAGE).round(3).to_numpy().tolist())]
        for split, fields in audit.splits.items()
        for name, path, cells in fields
    ]
    settings = [declared.names, declared.box_size, declared.effective_slide_pattern]
    if settings != [RIVA.names, None, DEFAULT_SLIDE_PATTERN]:
        content.append(settings)
    if slides := declared.slides | audit.dataset.slides:
        content.append(slides)
    return compute_digest(content)


def load_data(directory: Path) -> Data:
    """Read the train and val splits under `directory`. Raises UserError with the audit's first error."""
    layout = Layout.from_directory(directory)
    audit = audit_data(layout, with_test=False)
    if audit.errors:
        hint = f" `riva check` lists all {len(audit.errors)} problems." if len(audit.errors) > 1 else ""
        raise UserError(audit.errors[0] + hint)
    if not layout.has_val:
        raise UserError(f"{layout.root} has no val fields to score on. Label more fields, and import them again.")
    for note in audit.notes:
        log_note(note)
    return Data(
        train=audit.splits["train"],
        val=audit.splits["val"],
        dataset=audit.dataset,
        fingerprint=_compute_fingerprint(audit, layout.read_dataset()),
        is_synthetic=layout.is_synthetic,
        identities=audit.identities,
        box_size_problem=audit.box_size_problem,
    )
