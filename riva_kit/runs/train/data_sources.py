"""The inputs of a training: the labelled fields, and the other data sources, which are never scored."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from PIL import Image

from riva_kit.data.boxes import IMAGE, XY
from riva_kit.data.check import Data, load_data, require_one_box_size
from riva_kit.data.dataset import TRACK_B_CLASS, Dataset, normalize_class_name
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image
from riva_kit.data.layout import Layout, find_images
from riva_kit.data.leaks import FieldIdentity, add_slides, identify_files
from riva_kit.data.tables import read_columns
from riva_kit.messages import UserError, format_count, format_list, log_once
from riva_kit.recipes.schema import Extra, Recipe
from riva_kit.runs.train.fine_tuning import BaseRun
from riva_kit.runs.train.plan import check_models, fetch_inputs
from riva_kit.training.augmentation import rescale_image
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import compute_digest
from riva_kit.utils.timing import get_active_seconds


@dataclass(frozen=True)
class ExtraFields:
    """The labelled fields of the recipe's section [extra.NAME]."""

    name: str
    data: Data
    fields: Fields  # its train and val together, with the class ids and the box size of the main data
    scale: float

    def rescale_fields(self, fields: Fields, scratch_directory: Path) -> Fields:
        """`fields`, a subset of its fields, at the main data's magnification. The images go to `scratch_directory`."""
        if self.scale == 1 or not len(fields):
            return fields

        def resize_field(indexed_field: tuple[int, tuple[str, Path, pd.DataFrame]]) -> tuple[Path, pd.DataFrame]:
            index, (_, path, cells) = indexed_field
            image, factors = rescale_image(read_image(path), 1 / self.scale)
            Image.fromarray(image).save(resized_path := scratch_directory / f"extra-{self.name}-{index}.bmp")
            return resized_path, cells.assign(**(cells[XY] * factors))

        paths, tables = zip(*map_in_threads(resize_field, enumerate(fields), "resizing"), strict=True)
        return Fields(dict(zip(fields.images, paths, strict=True)), pd.concat(tables, ignore_index=True))


@dataclass(frozen=True)
class DataSources:
    """What models learn from besides the labelled fields of the main data. None of it fits a fusion."""

    extra: tuple[ExtraFields, ...] = ()
    unlabelled: dict[str, Path] = field(default_factory=dict)  # the images to pseudo-label, by name
    identities: dict[Path, FieldIdentity] = field(default_factory=dict)  # of each extra or unlabelled image
    base_run: BaseRun | None = None
    sipakmed_directory: Path | None = None

    def compute_fingerprint(self, recipe: Recipe, model_name: str) -> str | None:
        """A hash of the sources that this model learns from, except SIPaKMeD, or None if there are none."""
        hashes = [extra.data.fingerprint for extra in self.extra]
        if recipe.get_teachers(model_name):
            hashes += [self.identities[path].pixel_hash for path in self.unlabelled.values()]
        if self.base_run:
            hashes.append(self.base_run.compute_fingerprint(recipe.get_first_round_model(model_name)))
        return compute_digest(hashes) if hashes else None


@dataclass(frozen=True)
class TrainingInputs:
    recipe: Recipe  # adapted to the data, if a base run is fine-tuned
    data: Data
    sources: DataSources = field(default_factory=DataSources)
    download_seconds: float = 0.0  # These do not count against the recipe's minutes.


def prepare_inputs(
    recipe: Recipe,
    model_names: Collection[str],
    data_directory: Path,
    sipakmed_directory: Path | None = None,
    base_run: BaseRun | None = None,
    *,
    test_directory: Path | None = None,
    test_folder: str | None = None,
    in_kernel: bool = False,
) -> TrainingInputs:
    """Read, download and check all that `model_names` train on, for `riva train`, a dry run or a kernel.

    Unless the recipe names other images, those to pseudo-label are the test images of `test_directory` (by default
    `data_directory`), and `test_folder` is the value of --test-folder. With `in_kernel`, the models are not checked,
    since the build has done that, and no input of the recipe's other models is read, since none is mounted.
    """
    data, download_seconds = load_data(data_directory), 0.0
    if recipe.fusion.method == "points":
        require_one_box_size(data)
    if base_run:
        recipe = base_run.adapt_recipe(recipe, data)
    else:
        download_start_time = get_active_seconds()
        fetch_inputs(recipe, model_names, sipakmed_directory)
        download_seconds = get_active_seconds() - download_start_time
        if not in_kernel:
            check_models(recipe, model_names)

    extra = tuple(load_extra_fields(name, source, data.dataset) for name, source in recipe.extra.items())
    unlabelled = {}
    if any(map(recipe.get_teachers, model_names if in_kernel else recipe.models)):
        unlabelled = _find_unlabelled_images(recipe, test_directory or data_directory, test_folder)
    identities = _identify_images(extra, unlabelled, data.dataset)
    sources = DataSources(extra, unlabelled, identities, base_run, sipakmed_directory)
    return TrainingInputs(recipe, data, sources, download_seconds)


def _find_unlabelled_images(recipe: Recipe, test_directory: Path, test_folder: str | None) -> dict[str, Path]:
    source = recipe.pseudo_labels
    if source.folder or source.dataset:
        return find_images(source.get_local_directory("pseudo_labels"))
    return find_images(test_directory, test_folder)


def _identify_images(
    extra: Collection[ExtraFields], unlabelled: dict[str, Path], dataset: Dataset
) -> dict[Path, FieldIdentity]:
    identities = identify_files(unlabelled.values())
    for source in extra:
        identities |= source.data.identities
    # An extra directory may follow its own slide pattern or that of the main data.
    for images in (unlabelled, *(source.fields.images for source in extra)):
        identities = add_slides(identities, images, dataset, dataset.for_images(images))
    return identities


def load_extra_fields(name: str, source: Extra, dataset: Dataset) -> ExtraFields:
    """Read the section [extra.`name`], and convert its cells to the classes and the box size of `dataset`."""
    data = load_data(directory := source.get_local_directory(f"extra.{name}"))
    fields, (width, height) = data.train + data.val, dataset.resolved_box_size
    class_ids = _map_class_ids(name, source, data.dataset.names, _read_class_names(directory, data), dataset)
    cells = fields.cells.assign(width=width, height=height, **{"class": class_ids})
    summary = f"{format_count(len(cells), 'cell')} in {format_count(cells[IMAGE].nunique(), 'field')}"
    summary += ", for training only"
    if unclassified_count := (class_ids == len(dataset.classes)).sum():
        summary += f"; {unclassified_count} labelled {TRACK_B_CLASS} train detection, and no class"
    log_once(f"extra.{name}: {summary}")
    return ExtraFields(name, data, Fields(fields.images, cells), source.scale)


def _read_class_names(directory: Path, data: Data) -> pd.Series:
    """The class name of each cell of train and then val.

    In a directory whose description lacks the class CELL, the table reader gives such a row the id 0.
    """
    layout, class_names = Layout.from_directory(directory), []
    for split, fields in (("train", data.train), ("val", data.val)):
        labels = read_columns(layout.get_annotation_path(split), [IMAGE]).filter(["class", "class_name"]).astype(str)
        is_unclassified = labels.map(lambda label: normalize_class_name(str(label))).eq(TRACK_B_CLASS).any(axis=1)
        names = fields.cells["class"].map(dict(enumerate(data.dataset.names)))
        class_names.append(names.mask(is_unclassified[names.index], TRACK_B_CLASS))
    return pd.concat(class_names, ignore_index=True)


def _map_class_ids(
    name: str, source: Extra, declared_names: list[str], class_names: pd.Series, dataset: Dataset
) -> pd.Series:
    """The id in `dataset` for each of `class_names`. A class that the recipe does not map keeps its name.

    CELL gets the id `len(dataset.classes)`, which means no class, unless `dataset` has that class or only one class.
    """
    valid_keys = {*map(normalize_class_name, [*declared_names, *class_names.unique()])}
    if unknown := [key for key in source.classes if normalize_class_name(key) not in valid_keys]:
        raise UserError(
            f"extra.{name}.classes names {format_list(unknown)}, but that data has {format_list(declared_names, 12)}."
        )
    renames = {normalize_class_name(key): target for key, target in source.classes.items()}
    targets = class_names.map(lambda class_name: renames.get(normalize_class_name(class_name), class_name))
    class_ids = {TRACK_B_CLASS: len(dataset.classes) if len(dataset.classes) > 1 else 0}
    class_ids |= {normalize_class_name(class_name): class_id for class_id, class_name in enumerate(dataset.names)}
    if unmapped := [target for target in targets.unique() if normalize_class_name(target) not in class_ids]:
        raise UserError(
            f"extra.{name} has cells of {format_list(unmapped)}, and the training data has no such class. Under"
            f" [extra.{name}.classes], map each to one of {format_list(dataset.names, 12)}, or to CELL for no class."
        )
    return targets.map(normalize_class_name).map(class_ids).astype(int)
