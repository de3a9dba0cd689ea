"""The images of an import: matching them to the annotations, cutting slides into fields, and writing the fields."""

import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from PIL import Image
from scipy.spatial import KDTree

from riva_kit.data.boxes import IMAGE, XY
from riva_kit.data.fields import Fields
from riva_kit.data.images import (
    IMAGE_SUFFIXES,
    get_orientation,
    index_images_by_name,
    is_image,
    is_portable,
    read_image,
    read_microns_per_pixel,
)
from riva_kit.data.importers.annotations import AnnotationSet
from riva_kit.data.layout import list_image_paths_recursively
from riva_kit.data.names import PathParts, clean_name, match_names, split_path
from riva_kit.data.scans import Region, Scan, get_source_microns, get_source_size, is_slide, open_scan
from riva_kit.data.tiff import MICRONS_PER_UNIT
from riva_kit.messages import UserError, format_count, format_list, log_info, log_note
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import is_within
from riva_kit.utils.progress import create_progress_bar

MAX_FIELD_PIXELS = 36_000_000  # more than microscope cameras produce, and too many to train on at once
FIELD_SIDE = 1024  # the approximate side, in pixels, of the fields that a larger image is cut into
MAX_PIXEL_SIZE_RATIO = 1.05  # between images of the same magnification
FIRST_TRANSPOSING_ORIENTATION = 5  # EXIF orientations 5 to 8 swap the width and the height.
LAYOUT_DIRECTORIES = ("images", "labels", "annotations", "obj_train_data")  # These separate images from their labels.


def find_source_images(image_source: Path, output_directory: Path) -> dict[str, Path]:
    """Return the images by their names, which are paths relative to `image_source`. Skip `output_directory`."""
    if image_source.is_file() and is_image(image_source):
        return index_images_by_name([image_source])
    if not image_source.is_dir():
        raise UserError(f"--images {image_source} is neither an image nor a directory. Give the images' directory.")
    paths = list_image_paths_recursively(image_source)
    return index_images_by_name((path for path in paths if not is_within(path.parent, output_directory)), image_source)


def _get_exact_key(name: str) -> PathParts:
    return split_path(clean_name(name))


def _get_loose_key(name: str) -> PathParts:
    """Ignore case, an image suffix, LAYOUT_DIRECTORIES, and the series in QuPath's "a.tif - Series 1"."""
    *directories, file_name = _get_exact_key(name.casefold())
    if Path(before_series := file_name.partition(" - ")[0]).suffix in IMAGE_SUFFIXES:
        file_name = before_series
    stem = Path(file_name).stem if Path(file_name).suffix in IMAGE_SUFFIXES else file_name
    return (*(directory for directory in directories if directory not in LAYOUT_DIRECTORIES), stem.removesuffix(".ome"))


def _strip_upload_prefix(name: str) -> str:
    """Label Studio moves an uploaded image and gives it a random prefix, which all its exports have."""
    return re.sub(r"^(.*[/\\])?[0-9a-f]{8}-", "", name)


def _get_upload_key(name: str) -> PathParts:
    """Label Studio replaces an uploaded name's spaces and removes its punctuation (Django's `get_valid_filename`)."""
    return tuple(re.sub(r"[^-\w.]", "", part.replace(" ", "_")) for part in _get_loose_key(name))


def _join_path(name: str) -> str:
    return "/".join(_get_exact_key(name))


def _match_references(
    source: Path, annotations: AnnotationSet, available: Mapping[str, Path], skip_missing: bool
) -> dict[str, str]:
    """Return the name in `available` of each image reference, trying the strictest comparison first."""
    references = list(dict.fromkeys(annotations.images))
    is_single_file = annotations.is_named_after_image and len(references) == 1
    if is_single_file and len(available) == 1:
        (reference,), (name,) = references, available
        if _get_loose_key(reference)[-1] != _get_loose_key(name)[-1]:
            log_note(f"{source} is not named after {name}, but is applied to it because --images has no other image")
        return {reference: name}
    names: dict[str, str] = {}
    directories = [*map(posixpath.dirname, references)] if annotations.is_named_after_image else []
    common_directory = posixpath.commonpath(directories or [""])

    def strip_common_directory(reference: str) -> str:
        """If nothing matched, the annotation files may be in a directory beside that of the images."""
        return reference if names else reference.removeprefix(f"{common_directory}/")

    comparisons = (
        (_join_path, _get_exact_key),
        (_join_path, _get_loose_key),
        (_strip_upload_prefix, _get_loose_key),
        (_strip_upload_prefix, _get_upload_key),
        (strip_common_directory, _get_loose_key),
    )
    for normalize, get_key in comparisons:
        queries = {reference: normalize(reference) for reference in references if reference not in names}
        matched_names = {*names.values()}
        candidates = [name for name in available if name not in matched_names]
        matches = match_names(source, dict.fromkeys(queries.values()), candidates, get_key)
        names |= {reference: matches[query] for reference, query in queries.items() if query in matches}
    if missing := [reference for reference in references if reference not in names]:
        listing = format_list(missing)
        if not skip_missing or not names:
            fix = "Give the directory that contains them, or add --skip-missing"
            if is_single_file:
                fix = "Name the file after its image, or give --images that one image"
            raise UserError(f"{source} has annotations of {listing}, but --images has no such image. {fix}.")
        log_note(f"left out with their annotations: {format_count(len(missing), 'missing image')} ({listing})")
    if unused := sorted(available.keys() - {*names.values()}):
        log_note(f"left out, as no annotation names them: {format_count(len(unused), 'image')} ({format_list(unused)})")
    return names


@dataclass(frozen=True)
class SourceImages:
    """The images that the annotations reference. Every mapping except `names` is keyed by image name."""

    names: dict[str, str]  # by image reference
    paths: dict[str, Path]
    sizes: dict[str, tuple[int, int]]  # the width and height after the EXIF orientation is applied
    microns_per_pixel: dict[str, float | None]

    @classmethod
    def from_annotations(
        cls,
        source: Path,
        annotations: AnnotationSet,
        available: Mapping[str, Path],
        skip_missing: bool,
        microns_per_pixel: float | None,
    ) -> Self:
        """`available` is the result of `find_source_images`. `microns_per_pixel` overrides the images' metadata."""
        names = _match_references(source, annotations, available, skip_missing)
        paths = {name: available[name] for name in sorted({*names.values()})}
        sizes = dict(zip(paths, map_in_threads(get_source_size, paths.values(), "measuring"), strict=True))
        if microns_per_pixel:
            return cls(names, paths, sizes, dict.fromkeys(paths, microns_per_pixel))
        recorded_microns = map_in_threads(get_source_microns, paths.values(), "measuring")
        return cls(names, paths, sizes, dict(zip(paths, recorded_microns, strict=True)))

    def index_by_name[T](self, by_reference: Mapping[str, T]) -> dict[str, T]:
        """Return the values by image name, without those of missing images."""
        return {self.names[reference]: value for reference, value in by_reference.items() if reference in self.names}

    def get_row_sizes(self, table: pd.DataFrame) -> np.ndarray:
        """Return the width and height of each row's image, as (N, 2)."""
        return np.array([self.sizes[name] for name in table[IMAGE]], float).reshape(-1, 2)

    def get_common_microns(self) -> float | None:
        """Return the median of `microns_per_pixel`, or None unless all images have about the same value."""
        known = [microns for microns in self.microns_per_pixel.values() if microns]
        if known and max(known) > MAX_PIXEL_SIZE_RATIO * min(known):
            log_note(f"the images have {min(known):g} to {max(known):g} microns per pixel, but training expects one")
            return None
        return float(np.median(known)) if len(known) == len(self.paths) else None

    def find_ignored_orientations(self, source: Path, annotations: AnnotationSet) -> dict[str, int]:
        """Return the EXIF orientations that the annotation tool did not apply. Reject a wrong stated image size."""
        names = {*self.paths} if annotations.ignores_orientation else set()
        for name, stated_size in self.index_by_name(annotations.sizes).items():
            if (size := self.sizes[name]) == stated_size:
                continue
            if size != stated_size[::-1] or get_orientation(self.paths[name]) < FIRST_TRANSPOSING_ORIENTATION:
                raise UserError(
                    f"{source} states that {name} is {stated_size[0]} x {stated_size[1]}, but upright it is"
                    f" {size[0]} x {size[1]}. Give --images the images that were annotated."
                )
            names.add(name)
        orientations = {name: get_orientation(self.paths[name]) for name in names}
        return {name: orientation for name, orientation in orientations.items() if orientation != 1}


@dataclass(frozen=True)
class FieldSource:
    """The pixels of an imported field: an image, or a region of one."""

    path: Path
    region: Region | None = None
    focus_points: tuple[tuple[float, float, int], ...] = ()  # each annotation's x and y in the region, and focal plane


def needs_cutting(path: Path, size: tuple[int, int]) -> bool:
    return size[0] * size[1] > MAX_FIELD_PIXELS or is_slide(path)


def cut_into_fields(
    name: str, path: Path, size: tuple[int, int], cells: pd.DataFrame
) -> tuple[dict[str, FieldSource], pd.DataFrame]:
    """Return the tiles of a large image that contain a cell, by field name, and `cells` relative to their tiles.

    `cells` may have a column "plane": the focal plane of each annotation, or NaN where none is stated.
    """
    grid_size = (np.array(size) / FIELD_SIDE).round().clip(1)
    tile_size = np.ceil(size / grid_size)  # Equal tiles avoid a narrow one at the edge.
    corners = ((cells[XY].to_numpy() // tile_size).clip(0, grid_size - 1) * tile_size).astype(int)
    names = [f"{Path(name).with_suffix('').as_posix()}_x{left}y{top}.png" for left, top in corners.tolist()]
    regions = np.hstack([corners, np.minimum(corners + tile_size, size)]).astype(int).tolist()
    cells = cells.assign(**{IMAGE: names}, x=cells["x"] - corners[:, 0], y=cells["y"] - corners[:, 1])
    focus_points = defaultdict(list)
    for field_name, x, y, plane in cells.reindex(columns=[IMAGE, *XY, "plane"]).dropna().itertuples(index=False):
        focus_points[field_name].append((x, y, int(plane)))
    field_sources = {
        field_name: FieldSource(path, tuple(region), tuple(focus_points[field_name]))
        for field_name, region in dict(zip(names, regions, strict=True)).items()
    }
    log_info(f"{name} is cut into {format_count(len(field_sources), 'field')} around its annotations")
    return field_sources, cells.drop(columns="plane", errors="ignore")


def cut_large_images(
    images: SourceImages, cells: pd.DataFrame, slides: Mapping[str, str]
) -> tuple[dict[str, FieldSource], pd.DataFrame, dict[str, str]]:
    """Return the fields by name, their cells and their slides. An image that does not need cutting is one field."""
    large_images = {name: path for name, path in images.paths.items() if needs_cutting(path, images.sizes[name])}
    field_sources = {name: FieldSource(path) for name, path in images.paths.items() if name not in large_images}
    tables, field_slides = [cells[~cells[IMAGE].isin(large_images)]], dict(slides)
    for name, path, image_cells in Fields(large_images, cells):
        tiles, tile_cells = cut_into_fields(name, path, images.sizes[name], image_cells)
        field_sources |= tiles
        field_slides |= dict.fromkeys(tiles, slides.get(name, name))
        tables.append(tile_cells)
    return field_sources, pd.concat([table for table in tables if len(table)]), field_slides


def _read_scan_field(scan: Scan, field_source: FieldSource) -> Image.Image:
    """Each pixel comes from the focal plane of the nearest annotation, so that a cell is in one field and in focus."""
    region = field_source.region
    assert region
    planes = sorted({plane for _, _, plane in field_source.focus_points})
    if planes and not 0 <= planes[0] <= planes[-1] < scan.plane_count:
        raise UserError(
            f"{field_source.path} has {format_count(scan.plane_count, 'readable focal plane')}, but an annotation is on"
            f" plane z={max(planes, key=abs)}. Give --images the slide that was annotated, or export it as an OME-TIFF."
        )
    field = scan.read_region(region, plane=planes[0] if planes else None)
    if len(planes) > 1:
        points = np.array(field_source.focus_points)
        pixel_centres = np.dstack(np.meshgrid(np.arange(field.width), np.arange(field.height))) + 0.5
        plane_map = points[KDTree(points[:, :2]).query(pixel_centres)[1], 2]
        for plane in planes[1:]:
            field.paste(scan.read_region(region, plane=plane), mask=Image.fromarray(plane_map == plane))
    return field


def _read_regions(path: Path, field_sources: Iterable[FieldSource]) -> Iterator[Image.Image]:
    if is_slide(path):
        with open_scan(path) as scan:
            yield from (_read_scan_field(scan, field_source) for field_source in field_sources)
    else:
        image = Image.fromarray(read_image(path))
        yield from (image.crop(field_source.region) for field_source in field_sources)


def _copy_image(source: Path, target: Path) -> None:
    """Copy the file, or save its 8-bit pixels where a copy would be read too bright, or not at all on Kaggle."""
    if is_portable(source):
        shutil.copyfile(source, target)
    else:
        microns = read_microns_per_pixel(source)
        resolution = {"dpi": (MICRONS_PER_UNIT["inch"] / microns,) * 2} if microns else {}
        image_format = None if target.suffix.lower() in Image.registered_extensions() else "TIFF"
        Image.fromarray(read_image(source)).save(target, image_format, compression="tiff_adobe_deflate", **resolution)


def write_fields(targets: dict[Path, FieldSource]) -> None:
    """Write each field to its path. They are copies, so editing an original never changes a run's training data."""
    copies = [(field_source.path, target) for target, field_source in targets.items() if not field_source.region]
    map_in_threads(lambda paths: _copy_image(*paths), copies, "copying")
    tiles_by_image: dict[Path, dict[Path, FieldSource]] = defaultdict(dict)
    for target, field_source in targets.items():
        if field_source.region:
            tiles_by_image[field_source.path][target] = field_source
    if tiles_by_image:
        log_note("training treats everything that is not annotated in a cut field as background")
    for path, tiles in tiles_by_image.items():
        fields = zip(tiles, _read_regions(path, tiles.values()), strict=True)
        for target, field in create_progress_bar("cutting", len(tiles), fields):
            field.save(target, compress_level=1)
