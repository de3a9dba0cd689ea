"""Streaming a prediction to a CSV, COCO results or GeoJSON, with a cache beside the file for resuming."""

import itertools
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from riva_kit.data.boxes import BOX_COLUMNS, IMAGE, XYWH, concat_boxes, to_stored_frame
from riva_kit.data.dataset import Dataset
from riva_kit.data.exporters import PLANE, CocoIds, merge_geojson, write_coco_results, write_geojson_per_image
from riva_kit.data.images import get_orientation, read_image_size
from riva_kit.data.scans import is_slide
from riva_kit.data.submission import add_placeholders, sort_and_round, write_submission_chunks
from riva_kit.data.tracks import Track
from riva_kit.evaluation.nuclei import get_abnormal_class_ids, group_into_nuclei
from riva_kit.evaluation.thresholds import PredictedFields, fit_thresholds
from riva_kit.messages import UserError
from riva_kit.runs.predict import CachedPrediction, Predictor
from riva_kit.runs.store.manifest import MANIFEST_FILE
from riva_kit.runs.store.results import read_held_out_predictions
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.source_code import hash_prediction_code
from riva_kit.utils.files import compute_digest, compute_sha256
from riva_kit.utils.output_directory import lock_directory
from riva_kit.utils.output_file import record_output

Chunks = Iterable[pd.DataFrame]  # consecutive parts of one box table, each with the rows of one image or tile


@dataclass(frozen=True)
class OutputSpec:
    path: Path  # Its suffix selects the format.
    columns: list[str]  # of a CSV
    coco_ids: Path | None  # the COCO annotations whose ids the results use
    geojson_paths: dict[str, Path]  # by image; empty for other formats


def create_nucleus_selector(run: Run, dataset: Dataset) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Return a function from a box table to one row for each nucleus that passes the run's detection threshold.

    The thresholds are the report's, fitted on the run's held-out fields.
    """
    held_out = read_held_out_predictions(run) or PredictedFields(dataset, concat_boxes([]), None)
    rule = fit_thresholds(held_out, with_flags=bool(get_abnormal_class_ids(dataset))).rule

    def select_nuclei(boxes: pd.DataFrame) -> pd.DataFrame:
        nuclei = rule.apply(group_into_nuclei(boxes, dataset))
        return nuclei[nuclei["marked"]].drop(columns="marked")

    return select_nuclei


def _insert_placeholders(chunks: Chunks, images: Collection[str]) -> Iterator[pd.DataFrame]:
    """Insert a placeholder row for each image without rows. `chunks` are sorted by image name."""
    remaining_names = iter(sorted(images))
    for name, image_chunks in itertools.groupby(filter(len, chunks), lambda rows: rows[IMAGE].iloc[0]):
        if skipped_names := [*itertools.takewhile(name.__ne__, remaining_names)]:
            yield add_placeholders(concat_boxes([]), skipped_names)
        yield from image_chunks
    yield add_placeholders(concat_boxes([]), [*remaining_names])


def _convert_to_stored_frame(rows: pd.DataFrame, image_path: Path) -> pd.DataFrame:
    """Undo the image's EXIF orientation, which QuPath ignores."""
    if (orientation := get_orientation(image_path)) == 1 or is_slide(image_path):
        return rows
    xywh = to_stored_frame(rows[XYWH].to_numpy(), orientation, read_image_size(image_path))
    return rows.assign(**dict(zip(XYWH, xywh.T, strict=True)))


def _write_geojson(run: Run, dataset: Dataset, images: dict[str, Path], output: OutputSpec, chunks: Chunks) -> int:
    """Write each image's file. If `output.path` is another .geojson file, it gets the features of all images."""
    select_nuclei, paths = create_nucleus_selector(run, dataset), output.geojson_paths

    def convert_chunk(rows: pd.DataFrame) -> pd.DataFrame:
        nuclei = select_nuclei(_convert_to_stored_frame(rows, images[rows[IMAGE].iloc[0]]))
        return nuclei.assign(**{PLANE: rows[PLANE].iloc[0] if PLANE in rows else 0})

    feature_count = write_geojson_per_image(map(convert_chunk, filter(len, chunks)), paths, dataset)
    for path in paths.values():
        record_output(path)
    if output.path.suffix.lower() == ".geojson" and output.path not in paths.values():
        merge_geojson([paths[name] for name in sorted(paths)], output.path)
    return feature_count


def _create_writer(run: Run, images: dict[str, Path], output: OutputSpec, track: str) -> Callable[[Chunks], int]:
    """Return a function that writes chunks and returns the record count. COCO ids are checked now."""
    dataset = Track(track).convert_dataset(run.read_dataset())
    if output.geojson_paths:
        return partial(_write_geojson, run, dataset, images, output)
    if output.path.suffix.lower() == ".json":
        if output.coco_ids:
            ids = CocoIds.from_annotations(output.coco_ids, images, dataset)
        else:
            ids = CocoIds.from_sorted_names(images, dataset)
        return lambda chunks: write_coco_results(chunks, output.path, dataset, ids)
    return lambda chunks: write_submission_chunks(_insert_placeholders(chunks, images), output.path, output.columns)


def predict_to_file(
    predictor: Predictor,
    images: dict[str, Path],
    output: OutputSpec,
    track: str,
    scale: float | None,
    stain: float | None,
    keep_boxes: bool,
) -> tuple[int, pd.DataFrame | None]:
    """Return the record count and, with `keep_boxes`, the box table. The same call resumes after an interruption."""
    write_chunks = _create_writer(predictor.run, images, output, track)
    code_hashes = hash_prediction_code(predictor.recipe, Predictor.__module__)
    run_key = compute_digest([compute_sha256(predictor.run.root / MANIFEST_FILE), predictor.quick, code_hashes])
    cache_directory = output.path.with_name(f".{output.path.name}.riva-progress")
    adjuster = replace(predictor.adjuster, scale=scale, stain=stain)
    with lock_directory(cache_directory, output.path):
        try:
            chunks: Chunks = CachedPrediction(predictor, adjuster, cache_directory, track, run_key).predict(images)
            chunks = list(chunks) if keep_boxes else chunks
            record_count = write_chunks(chunks)
        except UserError:
            if not any(cache_directory.glob("*.npz")):
                shutil.rmtree(cache_directory)
            raise
        shutil.rmtree(cache_directory)
    if output.path.is_file():
        record_output(output.path)
    boxes = sort_and_round(add_placeholders(concat_boxes(chunks)[BOX_COLUMNS], images)) if keep_boxes else None
    return record_count, boxes
