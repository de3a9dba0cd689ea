"""Writing predictions as GeoJSON for QuPath or as COCO results.

Each writer takes a box table in chunks, which bounds the memory for a whole slide, and returns the row count.
"""

import colorsys
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from riva_kit.data.boxes import IMAGE, XYWH, to_xyxy
from riva_kit.data.dataset import Dataset, find_bethesda_class, normalize_class_name
from riva_kit.data.names import clean_name, match_names
from riva_kit.data.submission import sort_and_round
from riva_kit.messages import UserError, format_list, log_note
from riva_kit.utils.files import read_json, write_atomically

Json = dict[str, Any]
MEASUREMENTS = ["conf", "presence", "abnormal"]
PLANE = "plane"  # a column: the index of the focal plane that a row was predicted on
GEOJSON_OPENING, GEOJSON_CLOSING = '{"type": "FeatureCollection", "generator": "riva-kit", "features": [', "]}"
FIRST_HUE, HUE_STEP = 0.33, 0.382  # The golden angle keeps any number of class colors distinct.


def _write_json_list(path: Path, opening: str, records: Iterable[Json], closing: str) -> int:
    """Write a JSON list with one record per line, and return the record count."""
    record_count = 0
    with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8", newline="") as file:
        file.write(opening)
        for record_count, record in enumerate(records, 1):
            file.write((",\n" if record_count > 1 else "\n") + json.dumps(record))
        file.write(f"\n{closing}\n")
    return record_count


def _build_classification(class_id: int, name: str) -> Json:
    """QuPath's PathClassTypeAdapter rejects the whole file if a classification object lacks `color`."""
    rgb = colorsys.hsv_to_rgb((FIRST_HUE + HUE_STEP * class_id) % 1, 1, 0.85)
    return {"name": name, "color": [round(255 * channel) for channel in rgb]}


def _iterate_features(nuclei: pd.DataFrame, names: list[str]) -> Iterator[Json]:
    corners, scores = to_xyxy(nuclei[XYWH].to_numpy()).round(2).tolist(), nuclei[MEASUREMENTS].to_dict("records")
    columns = nuclei[IMAGE], nuclei["class"], nuclei[PLANE], corners, scores
    for image, class_id, plane, box, measurements in zip(*columns, strict=True):
        left, top, right, bottom = box
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        geometry: Json = {"type": "Polygon", "coordinates": [ring]}
        if plane:
            geometry["plane"] = {"c": -1, "z": plane, "t": 0}
        properties = {
            "objectType": "detection",
            "classification": _build_classification(class_id, names[class_id]),
            "measurements": measurements,
            "metadata": {IMAGE: image},
        }
        yield {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(chunks: Iterable[pd.DataFrame], path: Path, dataset: Dataset) -> int:
    """`chunks` have one row per nucleus, with the MEASUREMENTS and PLANE columns."""
    features = (feature for nuclei in chunks for feature in _iterate_features(nuclei, dataset.names))
    return _write_json_list(path, GEOJSON_OPENING, features, GEOJSON_CLOSING)


def get_geojson_paths(images: Collection[str], directory: Path) -> dict[str, Path]:
    """Each image's file under `directory`: `a.geojson` for `a.png`, or `a.png.geojson` if two stems would collide."""
    stems = {name: PurePosixPath(name).with_suffix("").as_posix() for name in images}
    has_unique_stems = len({stem.casefold() for stem in stems.values()}) == len(stems)
    return {name: directory / f"{stem if has_unique_stems else name}.geojson" for name, stem in stems.items()}


def write_geojson_per_image(chunks: Iterable[pd.DataFrame], paths: Mapping[str, Path], dataset: Dataset) -> int:
    """Write one file for each of `paths`. A chunk has rows of one image, and an image's chunks are consecutive."""
    by_image = itertools.groupby(filter(len, chunks), lambda nuclei: nuclei[IMAGE].iloc[0])
    feature_counts = {name: write_geojson(image_chunks, paths[name], dataset) for name, image_chunks in by_image}
    for name in paths.keys() - feature_counts.keys():
        write_geojson([], paths[name], dataset)
    return sum(feature_counts.values())


def merge_geojson(sources: Iterable[Path], path: Path) -> None:
    """Write the features of all `sources` to one file."""
    features = (feature for source in sources for feature in read_json(source)["features"])
    _write_json_list(path, GEOJSON_OPENING, features, GEOJSON_CLOSING)


@dataclass(frozen=True)
class CocoIds:
    """The image and category ids of the COCO annotations that results are scored against."""

    images: dict[str, Any]  # by name
    categories: list[Any]  # by class id

    @classmethod
    def from_sorted_names(cls, images: Collection[str], dataset: Dataset) -> "CocoIds":
        return cls(dict(zip(sorted(images), itertools.count(1))), list(range(len(dataset.classes))))

    @classmethod
    def from_annotations(cls, path: Path, images: Collection[str], dataset: Dataset) -> "CocoIds":
        try:
            content = read_json(path)
            files = [(clean_name(str(image["file_name"])), image["id"]) for image in content["images"]]
            categories = {int(category["id"]): str(category["name"]) for category in content["categories"]}
            used_ids = {int(annotation["category_id"]) for annotation in content.get("annotations", [])}
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} has no COCO images and categories. Give the annotations' JSON file.") from None
        return cls(_match_image_ids(path, files, images), _match_category_ids(path, categories, used_ids, dataset))


def _get_category_key(name: str) -> str:
    return find_bethesda_class(name) or normalize_class_name(clean_name(name))


def _match_category_ids(path: Path, categories: dict[int, str], used_ids: set[int], dataset: Dataset) -> list[int]:
    """The category id of each class. Among categories with one meaning, the one that annotations use is taken."""
    if len(dataset.classes) == 1 and len(only_ids := used_ids or categories.keys()) == 1:
        return list(only_ids)
    matches = {}
    for cell_class in dataset.classes:
        spellings = {_get_category_key(name) for name in (cell_class.name, cell_class.full_name) if name}
        ids = {key for key, name in categories.items() if _get_category_key(name) in spellings}
        matches[cell_class.name] = sorted(ids & used_ids or ids)
    if ambiguous := [f"{name} (ids {format_list(ids)})" for name, ids in matches.items() if len(ids) > 1]:
        raise UserError(f"{path} has several categories for {format_list(ambiguous)}. Merge them into one.")
    if not any(matches.values()):
        raise UserError(
            f"None of the categories in {path} ({format_list(categories.values())}) is one of the predicted classes"
            f" ({format_list(dataset.names, 20)}). Rename the categories, or use --track b for a single category."
        )
    if unmatched := [name for name, ids in matches.items() if not ids]:
        log_note(f"{path} has no category for {format_list(unmatched)}, so their rows get ids that it does not use")
    unused_ids = itertools.count(max(categories) + 1)
    return [ids[0] if ids else next(unused_ids) for ids in matches.values()]


def _match_image_ids(path: Path, files: list[tuple[str, Any]], images: Collection[str]) -> dict[str, Any]:
    """The id of each of `images`. The names in `files` may have additional leading directories."""
    matches, name_counts = match_names("IMAGES", images, dict(files)), Counter(file_name for file_name, _ in files)
    if unmatched := [name for name in images if name_counts[matches.get(name, "")] != 1]:
        raise UserError(
            f"{path} does not list {format_list(unmatched)} exactly once. Give the annotations of these images."
        )
    ids = dict(files)
    return {name: ids[matches[name]] for name in images}


def _iterate_coco_results(rows: pd.DataFrame, names: list[str], ids: CocoIds) -> Iterator[Json]:
    rows = sort_and_round(rows)
    boxes = rows[XYWH].to_numpy(copy=True)
    boxes[:, :2] -= boxes[:, 2:] / 2  # COCO gives the top left corner.
    for image, class_id, box, conf in zip(rows[IMAGE], rows["class"], boxes.round(4), rows["conf"], strict=True):
        result = {"image_id": ids.images[image], "category_id": ids.categories[class_id], "bbox": box.tolist()}
        yield result | {"score": conf, "category_name": names[class_id], "file_name": image}


def write_coco_results(chunks: Iterable[pd.DataFrame], path: Path, dataset: Dataset, ids: CocoIds) -> int:
    return _write_json_list(
        path, "[", (result for rows in chunks for result in _iterate_coco_results(rows, dataset.names, ids)), "]"
    )
