"""Detecting the format of annotation files from their content, and reading them into one `AnnotationSet`."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from riva_kit.data.images import IMAGE_SUFFIXES
from riva_kit.data.importers import coco, label_studio, labelme, points_csv, qupath, riva_release, voc, yolo
from riva_kit.data.importers.annotations import AnnotationSet
from riva_kit.data.importers.yolo_settings import YAML_SUFFIXES, is_class_list, read_yaml
from riva_kit.data.layout import MAX_SEARCH_DEPTH, walk_directories
from riva_kit.data.names import clean_name, split_path
from riva_kit.data.slides import find_split
from riva_kit.data.text import read_text
from riva_kit.messages import UserError, format_list, log_note
from riva_kit.utils.files import is_within

# The JSON and XML formats. Each module has NAME, matches_content(content) and parse_content(content, path).
DOCUMENT_FORMATS = (qupath, coco, label_studio, labelme, riva_release, voc)
ANNOTATION_SUFFIXES = (".json", ".geojson", ".xml", ".csv", ".tsv", ".txt")  # of the files read from a directory
SUPPORTED_FORMATS = (
    "COCO JSON, YOLO text, Pascal VOC XML, labelme JSON, QuPath's GeoJSON or measurement table, Label Studio's JSON"
    " (not JSON-MIN), a CSV or RIVA's public release"
)


def read_annotations(source: Path, output_directory: Path, image_names: Iterable[str]) -> AnnotationSet:
    """Read the file `source`, or all files under it except those in `output_directory`.

    `image_names` are the available images, which decide the image of a file that names two.
    """
    annotations = _read_source(source, output_directory, image_names)
    directory = source.parent if source.suffix.lower() in YAML_SUFFIXES else source
    if directory.is_dir() and not annotations.splits:
        annotations.splits = _read_split_lists(_list_files(directory, output_directory), annotations.images)
    return annotations


def _is_split_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and bool(find_split(path.name))


def _read_split_lists(files: list[Path], images: list[str]) -> dict[str, str]:
    """Return the split of each image that a list such as Darknet's train.txt or VOC's ImageSets/Main/val.txt names."""
    splits_by_stem = defaultdict(set)
    for path in filter(_is_split_list, files):
        for line in read_text(path).splitlines():
            splits_by_stem[_get_stem(line)].add(find_split(path.name))
    listed = {image: splits_by_stem[_get_stem(image)] for image in images}
    return {image: split for image, splits in listed.items() if len(splits) == 1 for split in splits if split}


def _read_source(source: Path, output_directory: Path, image_names: Iterable[str]) -> AnnotationSet:
    if source.is_file() and source.suffix.lower() in YAML_SUFFIXES:
        return _read_yaml_dataset(source, output_directory)
    root, files = (source, _list_files(source, output_directory)) if source.is_dir() else (source.parent, [source])
    label_files = [path for path in files if yolo.is_label_file(path)]
    if any(path.stat().st_size for path in label_files):
        _log_unread_files(files, label_files)
        return yolo.read_label_files(label_files, root, None)

    names = [path.relative_to(root) for path in files if path == source or not is_class_list(path)]
    parts = {name: part for name in names if (part := _read_file(root / name, name, root / name == source))}
    if not parts and (source / "data.yaml").is_file():
        return _read_yaml_dataset(source / "data.yaml", output_directory)
    if not parts:
        raise UserError(f"{source} has no annotations in a supported format. Export them as {SUPPORTED_FORMATS}.")
    _log_unread_files(files, (root / name for name in parts))
    image_stems = {*map(_get_stem, image_names)}
    for name, part in parts.items():
        if part.stated_image:
            _resolve_stated_image(name, part, image_stems)
    return _concatenate_files(source, parts)


def _list_files(root: Path, output_directory: Path) -> list[Path]:
    directories = (path for path in walk_directories(root, MAX_SEARCH_DEPTH) if not is_within(path, output_directory))
    paths = (path for directory in directories for path in sorted(directory.glob("[!.]*")))
    return [path for path in paths if path.suffix.lower() in ANNOTATION_SUFFIXES and path.is_file()]


def _log_unread_files(files: Iterable[Path], read_files: Iterable[Path]) -> None:
    if unread := sorted(path for path in {*files} - {*read_files} if not (is_class_list(path) or _is_split_list(path))):
        log_note(f"these files are not read as annotations: {format_list(unread)}")


def _read_yaml_dataset(source: Path, output_directory: Path) -> AnnotationSet:
    """Read the label files of the YAML file's splits, or else all label files under its root."""
    settings = read_yaml(source)
    root = Path(os.path.commonpath([settings.root or source.parent.resolve(), *settings.splits]))
    split_directories = {path if path.is_dir() else path.parent for path in settings.splits}
    search_roots = [root] if root in (settings.root, source.parent.resolve()) else split_directories
    files = {path for search_root in search_roots for path in _list_files(search_root, output_directory)}
    label_files = sorted(filter(yolo.is_label_file, files))
    selected = [*filter(settings.get_split, label_files)] or label_files
    if not selected:
        raise UserError(f"{source} has no YOLO label files under {root}. Correct its `path`, or give their directory.")
    _log_unread_files(label_files, selected)
    return yolo.read_label_files(selected, root, settings)


def _read_file(path: Path, relative_path: Path, is_explicit: bool) -> AnnotationSet | None:
    """Return None for an unknown format. `is_explicit` means that the user gave this file, and not its directory."""
    text = read_text(path).lstrip("\ufeff \t\r\n")
    if not text.startswith(("{", "[", "<")):
        is_table = is_explicit or (text and path.suffix.lower() != ".txt") or "\tCentroid X" in text.partition("\n")[0]
        return points_csv.read_csv(path, relative_path) if is_table else None
    is_xml = text.startswith("<")
    try:
        content = ElementTree.fromstring(text) if is_xml else json.loads(text)
    except (ValueError, RecursionError, ElementTree.ParseError) as error:
        raise UserError(f"{path} is not valid {'XML' if is_xml else 'JSON'} ({error}). Export it again.") from error
    for parser in DOCUMENT_FORMATS:
        if parser.matches_content(content):
            try:
                return parser.parse_content(content, relative_path)
            except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
                cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
                raise UserError(f"{path} looks like {parser.NAME}, but {cause}. Export it again.") from error
    return None


def _get_stem(image: str) -> str:
    name = Path(clean_name(split_path(image)[-1]).casefold())
    return name.stem if name.suffix in IMAGE_SUFFIXES else name.name


def _resolve_stated_image(path: Path, annotations: AnnotationSet, image_stems: set[str]) -> None:
    """Use `stated_image` instead of the image that `path` is named after, if it is the one that exists."""
    stated_stem, file_stem = _get_stem(annotations.stated_image), _get_stem(path.stem)
    if stated_stem not in image_stems:
        return
    if file_stem != stated_stem and file_stem in image_stems:
        raise UserError(
            f"{path} is named after the image {path.stem}, but states the image {annotations.stated_image}, and"
            " --images has both. Correct the file's name or the image that it states."
        )
    annotations.rename_images(lambda _: path.with_name(split_path(annotations.stated_image)[-1]).as_posix())


def _find_file_splits(parts: dict[Path, AnnotationSet]) -> dict[Path, str | None]:
    """A word in a file's name, as in cells_val.json, gives its split if another file's name gives train."""
    by_word = {
        path: find_split(re.sub(r"[ ._-]", "/", path.stem)) for path, part in parts.items() if len({*part.images}) > 1
    }
    by_word = by_word if "train" in by_word.values() else {}
    return {path: find_split(path.as_posix()) or by_word.get(path) for path in parts}


def _concatenate_files(source: Path, parts: dict[Path, AnnotationSet]) -> AnnotationSet:
    """Files in one directory that reference the same image are annotators. In different directories, images differ."""
    first, *others = parts.values()
    if not others:
        return first
    if len(formats := sorted({part.format for part in parts.values()})) > 1:
        raise UserError(f"{source} contains {format_list(formats)}. Give one file, or a directory with one format.")
    directory_images = {(path.parent, image) for path, part in parts.items() for image in part.images}
    has_repeated_names = len({image for _, image in directory_images}) < len(directory_images)
    combined = AnnotationSet(first.format, 0, first.coordinate_range, ignores_orientation=first.ignores_orientation)
    combined.is_named_after_image = all(part.is_named_after_image for part in parts.values())
    file_splits = _find_file_splits(parts)
    for path, part in parts.items():
        if has_repeated_names and not part.is_named_after_image:
            part.rename_images(partial(posixpath.join, path.parent.as_posix()))
        if split := file_splits[path]:
            combined.splits |= dict.fromkeys(part.images, split)
        combined.extend(part, default_annotator=str(path))
    return combined
