"""The entry points, which read the inputs and write a report: for `riva report`, and for an inference kernel."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from riva_kit.data.agreement import align_image_names, require_pixel_centres
from riva_kit.data.boxes import IMAGE
from riva_kit.data.check import Data
from riva_kit.data.dataset import Dataset
from riva_kit.data.fields import Fields
from riva_kit.data.images import list_images
from riva_kit.data.layout import Layout, find_images, is_plain_image_source
from riva_kit.data.names import match_names, split_path
from riva_kit.data.tables import read_predictions
from riva_kit.data.tracks import resolve_track
from riva_kit.evaluation.metric import select_truth
from riva_kit.evaluation.score_files import read_comparable_predictions, read_truth
from riva_kit.evaluation.thresholds import MIN_MATCH_COUNT, PredictedFields
from riva_kit.messages import UserError, format_count, format_list, log_info, log_note
from riva_kit.report.content import Report
from riva_kit.report.models import read_model_results
from riva_kit.report.page import MAX_PAGE_BYTES, render_page
from riva_kit.runs.store.exposure import find_run_leaks
from riva_kit.runs.store.manifest import describe_leaks, list_caveats, read_run_manifest
from riva_kit.runs.store.results import read_held_out_predictions
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import compute_sha256, write_text

SINGLE_CLASS_NOTE = "This file is read as Track B, which only finds cells, so it does not say which are abnormal."


def write_run_report(run: Run, data: Data, output_path: Path) -> None:
    """Write the report of the ensemble's held-out predictions for the val fields of `data`.

    A run without scores predicts those fields here, and its report omits the annotations.
    """
    manifest, held_out = read_run_manifest(run.root), read_held_out_predictions(run)
    if held_out:
        # A smoke run scores only a few fields, which may all be in the train split.
        split = data.val if data.val.images.keys() & {*held_out.fields} else data.train
        fields = split.select(name for name in split.images if name in held_out.fields)
        predictions = held_out.predictions[held_out.predictions[IMAGE].isin(fields.images)]
    else:
        from riva_kit.runs.predict import Predictor  # Deferred: only this branch needs torch.

        fields, predictions = data.val, Predictor(run.root).predict(data.val.images)
    report = Report(
        title=f"Recipe {manifest.recipe} on the validation fields",
        predicted=PredictedFields(data.dataset, predictions, fields.cells if held_out else None),
        images=fields.images,
        held_out=held_out,
        models=read_model_results(run, manifest, held_out),
        notes=list_caveats(manifest),
    )
    write_text(output_path, render_page(report))


def _read_predicted_fields(predictions_path: Path, truth_path: Path | None, dataset: Dataset) -> PredictedFields:
    if truth_path:
        truth = read_truth(truth_path, dataset)
        predictions = read_comparable_predictions(predictions_path, truth_path, truth, dataset)
        return PredictedFields(dataset, predictions, select_truth(truth, {predictions_path: predictions}))
    predictions = read_predictions(predictions_path, dataset)
    require_pixel_centres(predictions_path, predictions)
    return PredictedFields(dataset, predictions, None)


def _find_report_images(source: Path, required_names: set[str]) -> dict[str, Path]:
    """Return all images of a plain `source`, or only the `required_names` of a data directory."""
    images = find_images(source) if source.is_file() or is_plain_image_source(source) else {}
    file_names = {split_path(name)[-1] for name in required_names}
    for directory in [] if images else Layout.from_directory(source).image_directories:
        matches = {name: path for name, path in list_images(directory).items() if name in file_names}
        if duplicates := matches.keys() & images.keys():
            raise UserError(f"{source} contains {min(duplicates)} in two directories. Give --images one of them.")
        images |= matches
    if missing := sorted(required_names - match_names("The table", sorted(required_names), images).keys()):
        raise UserError(f"{source} lacks {format_list(missing)}. Give --images the directory of the predicted images.")
    if not images:
        raise UserError(f"{source} contains no images. Check --images.")
    return images


def _map_tables(predicted: PredictedFields, function: Callable[[pd.DataFrame], pd.DataFrame]) -> PredictedFields:
    truth = None if predicted.truth is None else function(predicted.truth)
    return PredictedFields(predicted.dataset, function(predicted.predictions), truth)


def _exclude_leaks(report: Report, predictions_path: Path, run: Run) -> Report:
    """Keep the fields that pass the leak check. If no annotated field does, keep all fields and drop the truth."""
    predicted = report.predicted
    if predicted.truth is None:
        return report
    if compute_sha256(predictions_path) in read_run_manifest(run.root, verify=False).files.values():
        return report  # These are the run's stored held-out predictions.
    fields = Fields(report.images, predicted.truth)
    if not (leaks := find_run_leaks(run, fields, predicted.dataset)):
        return report
    unseen = fields.select(name for name in fields.images if name not in leaks)
    if unseen.cells.empty:
        report = replace(report, predicted=replace(predicted, truth=None))
        consequence = "No annotated field is left, so the page has no score."
    else:
        predictions = predicted.predictions[predicted.predictions[IMAGE].isin(unseen.images)]
        predicted = PredictedFields(predicted.dataset, predictions, unseen.cells)
        report = replace(report, predicted=predicted, images=unseen.images)
        consequence = f"The page shows the other {format_count(len(unseen), 'field')}."
    notes = [*describe_leaks(leaks), consequence]
    log_info(" ".join(notes))
    return replace(report, notes=[*report.notes, *notes])


def _add_run_results(report: Report, run: Run) -> Report:
    manifest, held_out = read_run_manifest(run.root), read_held_out_predictions(run)
    models = read_model_results(run, manifest, held_out)
    return replace(report, held_out=held_out, models=models, notes=[*report.notes, *list_caveats(manifest)])


def write_file_report(
    predictions_path: Path,
    images_path: Path,
    output_path: Path,
    dataset: Dataset,
    truth_path: Path | None = None,
    run_directory: Path | None = None,
    nuclei_path: Path | None = None,
    recall: float | None = None,
    track: str | None = None,
) -> None:
    """Write the HTML report of a prediction file to `output_path`, and the CSV of its nuclei to `nuclei_path`.

    `truth_path` adds the scores and the error analysis. `run_directory` adds the run's models, and its held-out fields
    fit the thresholds, for the target `recall` or else the best F1. If `track` is None, it is detected from the file.
    """
    if recall is not None and not (run_directory or truth_path):
        raise UserError("--recall needs annotated fields to fit on. Add --run RUN or --truth CSV.")
    predicted = _read_predicted_fields(predictions_path, truth_path, dataset)
    images = _find_report_images(images_path, {*predicted.fields})
    predicted = _map_tables(predicted, lambda table: align_image_names("The table", table, images))
    track = resolve_track(track, {predictions_path: predicted.predictions}, dataset)
    predicted = replace(_map_tables(predicted, track.convert_boxes), dataset=track.convert_dataset(dataset))
    notes = [] if track.has_classes else [SINGLE_CLASS_NOTE]
    report = Report(predictions_path.name, predicted, images, recall=recall, notes=notes)
    if run_directory:
        run = Run(run_directory)
        report = _add_run_results(_exclude_leaks(report, predictions_path, run), run)
    if recall is not None and not (threshold := report.thresholds.abnormal or report.thresholds.presence).is_fitted:
        log_note(f"--recall is ignored: it needs {MIN_MATCH_COUNT} matched cells, and has {threshold.match_count}")
    write_text(output_path, render_page(report))
    if output_path.stat().st_size > MAX_PAGE_BYTES:
        log_note(f"{output_path} exceeds {MAX_PAGE_BYTES / 1e6:.0f} MB: it lists all {len(report.cells):,} cells")
    if nuclei_path:
        write_text(nuclei_path, report.nuclei_csv.text)
