"""The steps of an import, from annotation files and images to a data directory."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from riva_kit.data.boxes import CELL_COLUMNS, IMAGE, XYWH
from riva_kit.data.check import Audit, audit_data
from riva_kit.data.dataset import DATASET_FILE, Dataset, read_first_dataset, write_dataset
from riva_kit.data.fields import Fields
from riva_kit.data.importers.annotations import Annotation, AnnotationSet, ObjectCounts
from riva_kit.data.importers.cells import Size, assign_box_sizes, merge_annotators
from riva_kit.data.importers.classes import assign_classes, choose_labels
from riva_kit.data.importers.coordinates import convert_to_pixels, require_inside_images
from riva_kit.data.importers.formats import read_annotations
from riva_kit.data.importers.images import FieldSource, SourceImages, cut_large_images, find_source_images, write_fields
from riva_kit.data.importers.qupath import REGION, find_regions
from riva_kit.data.importers.splits import assign_slides, find_stated_slides, split_fields
from riva_kit.data.layout import Layout
from riva_kit.data.names import strip_directories
from riva_kit.data.tables import write_table
from riva_kit.messages import UserError, format_count, format_list, log_info
from riva_kit.utils.files import compute_digest, compute_sha256, is_within
from riva_kit.utils.output_directory import open_output_directory


@dataclass(frozen=True)
class ImportOptions:
    """The options of `riva import`, which docs/importing.md describes."""

    classes: dict[str, str] = field(default_factory=dict)
    grades: dict[str, str] = field(default_factory=dict)
    box_size: Size | None = None
    microns_per_pixel: float | None = None
    slide_pattern: str | None = None
    skip_missing: bool = False
    class_column: str | None = None
    box_format: str | None = None


@dataclass(frozen=True)
class ConvertedData:
    """The content of a data directory before it is written."""

    dataset: Dataset
    splits: dict[str, Fields]
    field_sources: dict[str, FieldSource]  # by field name
    summary: str  # the counts of imported, merged and excluded objects


@dataclass(frozen=True)
class ImportResult:
    summary: str  # the counts of imported, merged and excluded objects
    audit: Audit  # of the new data directory; it has no errors


def import_dataset(
    source: Path, image_source: Path, output_directory: Path, options: ImportOptions, force: bool = False
) -> ImportResult:
    """Convert annotations in any supported format to a data directory that passes `riva check`.

    Args:
        source: an annotation file, or a directory of them.
        image_source: an image or slide, or a directory of them.
        output_directory: new, empty or an earlier import. It is changed only after the new files have passed the audit.
        force: whether to replace files of an earlier import that the user has edited.
    """
    for path in (source, image_source):
        if is_within(path, output_directory):
            raise UserError(f"{path} is in {output_directory}, which the import would replace. Choose another --out.")
    converted = convert_annotations(source, image_source, output_directory, options)
    with (
        open_output_directory(output_directory, "imported data", lambda _: [], force, _hash_replaced_content) as output,
        output.create_staging_directory() as staging_directory,
    ):
        audit = _write_data_directory(converted, staging_directory)
        output.install(staging_directory)
    return ImportResult(converted.summary, audit)


def convert_annotations(
    source: Path, image_source: Path, output_directory: Path, options: ImportOptions
) -> ConvertedData:
    """Write nothing. An earlier import in `output_directory` supplies its splits, grades and full class names."""
    available_images = find_source_images(image_source, output_directory)
    annotations = read_annotations(source, output_directory, available_images)
    log_info(f"{source}: {annotations.format}, for {format_count(len({*annotations.images}), 'image')}")
    images = SourceImages.from_annotations(
        source, annotations, available_images, options.skip_missing, options.microns_per_pixel
    )
    counts = ObjectCounts(annotations.object_count, annotations.excluded)

    # A row for each annotation of a cell, in pixels.
    table = _build_table(source, annotations, images, options.class_column)
    table = counts.drop_rows(table, table[IMAGE].isna(), "missing-image annotation")
    _require_cells(source, table, counts)
    table = convert_to_pixels(source, table, annotations, images, options.box_format)
    table = counts.drop_rows(table, find_regions(table, images.get_row_sizes(table)), REGION)
    table = counts.drop_rows(table, table.duplicated([IMAGE, *XYWH, "label", "annotator"]), "exact duplicate")
    _require_cells(source, table, counts)
    require_inside_images(source, table, images)

    # A row for each cell, with its class id and box size.
    earlier_classes = read_first_dataset([output_directory]).classes
    table, dataset = assign_classes(table, annotations.classes, options.classes, options.grades, earlier_classes)
    table = counts.drop_rows(table, table["class"] < 0, "--classes exclusion")
    dataset = replace(dataset, microns_per_pixel=images.get_common_microns())
    table, box_size = assign_box_sizes(table, images, dataset.microns_per_pixel, options.box_size)
    dataset = replace(dataset, box_size=box_size)
    cells = merge_annotators(table, dataset, options.box_size)
    counts.merged = len(table) - len(cells)

    # Fields, and the slide and split of each.
    annotated_slides = images.index_by_name(annotations.slides)
    slides = find_stated_slides([*images.paths], options.slide_pattern, annotated_slides, dataset)
    field_sources, cells, slides = _flatten_names(*cut_large_images(images, cells, slides))
    dataset = assign_slides(dataset, [*field_sources], slides)
    fields = Fields({name: field_source.path for name, field_source in field_sources.items()}, cells)
    stated_splits = {images.paths[name]: split for name, split in images.index_by_name(annotations.splits).items()}
    splits = split_fields(fields, dataset, image_source, output_directory, stated_splits)

    summary = counts.format_summary(sum(len(split.cells) for split in splits.values()))
    return ConvertedData(dataset, splits, field_sources, summary)


def _build_table(
    source: Path, annotations: AnnotationSet, images: SourceImages, class_column: str | None
) -> pd.DataFrame:
    """Return a row for each annotation, with its label and its image's name in --images, or NaN if that is missing."""
    table = pd.DataFrame(annotations.items, columns=Annotation._fields).rename(columns={"image": IMAGE})
    table["label"] = choose_labels(source, table.pop("attributes").tolist(), table[IMAGE].tolist(), class_column)
    table = table.astype(dict.fromkeys([*XYWH, "plane", "outline_side"], float) | {"in_microns": bool})
    return table.assign(**{IMAGE: table[IMAGE].map(images.names)})


def _require_cells(source: Path, table: pd.DataFrame, counts: ObjectCounts) -> None:
    if table.empty:
        raise UserError(
            f"{source} annotates no cell on these images. It has {counts.format_summary(0)}. Check that it is the"
            " right export."
        )


def _flatten_names(
    field_sources: dict[str, FieldSource], cells: pd.DataFrame, slides: dict[str, str]
) -> tuple[dict[str, FieldSource], pd.DataFrame, dict[str, str]]:
    """Replace each field's relative path with a file name in the arguments, as a split has no subdirectories."""
    names = {path: name.replace("/", "_") for path, name in strip_directories(field_sources).items()}
    name_counts = Counter(name.casefold() for name in names.values())
    if collisions := [path for path, name in names.items() if name_counts[name.casefold()] > 1]:
        raise UserError(f"{format_list(collisions)} would have the same name in --out. Rename one of them.")
    return (
        {names[path]: field_source for path, field_source in field_sources.items()},
        cells[CELL_COLUMNS].assign(**{IMAGE: cells[IMAGE].map(names)}),
        {names[path]: slide for path, slide in slides.items() if path in names},
    )


def _write_data_directory(converted: ConvertedData, directory: Path) -> Audit:
    """Fill the empty `directory` and return its audit. Raise UserError with the audit's first error, if any."""
    write_dataset(converted.dataset, directory / DATASET_FILE)
    class_names = dict(enumerate(converted.dataset.names))
    targets: dict[Path, FieldSource] = {}
    for split, fields in converted.splits.items():
        (image_directory := directory / "images" / split).mkdir(parents=True)
        targets |= {image_directory / name: converted.field_sources[name] for name in fields.images}
        cells = fields.cells.assign(class_name=fields.cells["class"].map(class_names))
        write_table(cells[[IMAGE, *XYWH, "class_name", "class"]].round(3), directory / "annotations" / f"{split}.csv")
    write_fields(targets)
    audit = audit_data(Layout.from_directory(directory))
    if audit.errors:
        message = audit.errors[0]
        for target, field_source in targets.items():  # Name the source image, because the copy is temporary.
            message = message.replace(str(target.absolute()), str(field_source.path))
        raise UserError(message)
    return audit


def _hash_replaced_content(path: Path) -> str:
    """An import keeps the grades and full names in dataset.toml, so editing those does not change this hash."""
    if path.name != DATASET_FILE:
        return compute_sha256(path)
    lines = path.read_bytes().splitlines()
    return compute_digest([line.hex() for line in lines if not re.match(rb"(grade|full_name) *=", line)])
