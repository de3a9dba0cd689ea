"""`riva fuse`: blending prediction files, with given weights or with weights that are fitted and cross-validated."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from riva_kit.data.agreement import PLACEHOLDER_CONF, align_image_names, require_fusable
from riva_kit.data.boxes import IMAGE, concat_boxes
from riva_kit.data.dataset import Dataset
from riva_kit.data.fields import Fields, split_by_slide
from riva_kit.data.submission import add_placeholders
from riva_kit.data.tables import read_predictions
from riva_kit.data.tracks import Track, detect_track
from riva_kit.ensemble.blend import (
    Blend,
    FusionMethod,
    fit_blend_weights,
    fit_calibration_curve,
    fuse_tables,
    match_rows,
    select_fusion_method,
)
from riva_kit.evaluation.bootstrap import ScoreDifference, bootstrap_map, compute_paired_difference, get_resampling_unit
from riva_kit.evaluation.metric import compute_coco_score, list_image_names, match_by_class, select_truth
from riva_kit.evaluation.score_files import read_comparable_predictions, read_truth
from riva_kit.messages import UserError, format_columns, format_count, format_list, log_note

MAX_FOLD_COUNT = 5
MIN_GAIN = 0.00005  # in mAP; a smaller gain would be printed as zero


@dataclass(frozen=True)
class BlendValidation:
    """A blend that was fitted on all validation fields, with its cross-validated score."""

    blend: Blend
    file_scores: list[float]  # the mAP50-95 of each file
    blend_score: float  # the out-of-fold mAP50-95 of the blend
    gain: ScoreDifference  # of the blend over the best file
    fold_count: int
    field_count: int
    split_unit: str  # "slides" or "fields"

    @property
    def best_index(self) -> int:
        return int(np.argmax(self.file_scores))

    @property
    def is_improvement(self) -> bool:
        return self.gain.value >= MIN_GAIN and sum(weight > 0 for weight in self.blend.weights) > 1


@dataclass(frozen=True, eq=False, repr=False)
class BlendResult:
    """The fused rows of the files `paths`, with the `method` and the `weights`, one for each file.

    `validation` is None unless the weights were fitted. If its `is_improvement` is False, `boxes` has the rows of the
    best file instead. `str(result)` includes the table that `riva fuse --val` prints.
    """

    boxes: pd.DataFrame  # with a placeholder row for each image without detections
    paths: list[Path]
    method: FusionMethod
    weights: list[float]
    validation: BlendValidation | None

    @property
    def image_count(self) -> int:
        return self.boxes[IMAGE].nunique()

    def __repr__(self) -> str:
        size = f"{format_count(len(self.boxes), 'row')} for {format_count(self.image_count, 'image')}"
        weights = ", ".join(f"{weight:.2g}" for weight in self.weights)
        return f"{size}, fused by {self.method} with weights {weights}\n{format_blend(self)}".rstrip()


def format_blend(result: BlendResult) -> str:
    """Format the scores and weights of a fitted blend. Returns "" if the weights were not fitted."""
    if not (validation := result.validation):
        return ""
    rows = [
        [str(path), f"{score:.4f}", f"{weight:.2f}"]
        for path, score, weight in zip(result.paths, validation.file_scores, result.weights, strict=True)
    ]
    rows.append([f"blend by {result.method}, cross-validated", f"{validation.blend_score:.4f}", ""])
    best_path, fields = result.paths[validation.best_index], format_count(validation.field_count, "field")
    lines = [
        format_columns([["file", "mAP50-95", "weight"], *rows]),
        f"Scored on {fields}, in {validation.fold_count} folds of whole {validation.split_unit}.",
        f"Gain over {best_path}: {validation.gain}",
    ]
    if not validation.is_improvement:
        lines.append(f"The blend does not beat {best_path}, so that file's rows are written as they are.")
    return "\n".join(lines)


def _compute_targets(table: pd.DataFrame, truth: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (D,) of the scored rows, and the fraction (D,) of IoU thresholds at which each matches."""
    by_class = match_by_class(table, truth).values()
    row_indices = np.concatenate([matches.row_indices for matches in by_class])
    return row_indices, np.concatenate([matches.is_true_positive.mean(0) for matches in by_class])


def fit_blend(tables: Sequence[pd.DataFrame], truth: pd.DataFrame, method: FusionMethod) -> Blend:
    """Fit a calibration curve and a weight for each of the prediction `tables`."""
    curves = []
    for table in tables:
        row_indices, targets = _compute_targets(table, truth)
        curves.append(fit_calibration_curve(table["conf"].to_numpy()[row_indices], targets))
    calibrated = [curve.calibrate_table(table) for curve, table in zip(curves, tables, strict=True)]
    matched = match_rows(calibrated, [1.0] * len(tables))
    row_indices, targets = _compute_targets(matched.boxes, truth)
    class_sizes = np.bincount(truth["class"])[matched.boxes["class"].to_numpy()[row_indices]]
    # mAP weights all classes equally (1 / size), but rare classes are noisy. The square root is a compromise.
    return Blend(method, curves, fit_blend_weights(matched.votes[row_indices], targets, 1 / np.sqrt(class_sizes)))


def _split_folds(tables: Sequence[pd.DataFrame], truth: pd.DataFrame, dataset: Dataset) -> list[list[str]]:
    """Return the names of the held-out fields of each fold."""
    annotated = list_image_names(truth)
    if len(annotated) < 2:
        raise UserError("Fitting a blend needs annotations in at least two fields. Give --weights instead.")
    dataset = dataset.for_images(annotated)
    fields = Fields({name: Path(name) for name in list_image_names(truth, *tables)}, truth)
    fold_count = min(MAX_FOLD_COUNT, annotated.map(dataset.get_slide).nunique())
    return [list(fold.images) for fold in split_by_slide(fields, fold_count, dataset)]


def _fuse_out_of_fold(
    tables: Sequence[pd.DataFrame], truth: pd.DataFrame, method: FusionMethod, held_out: list[str], reference_index: int
) -> pd.DataFrame:
    """Return the fused rows of the fields `held_out`, from a blend that is fitted on the other fields.

    Each fold has a different calibration, so pooling their rows would lower mAP in a way that a submission does not.
    The confidences are therefore mapped back to the scale of `tables[reference_index]`, which preserves their order.
    """
    train_truth, *train_tables = (table[~table[IMAGE].isin(held_out)] for table in (truth, *tables))
    blend = fit_blend(train_tables, train_truth, method)
    fused = blend.fuse([table[table[IMAGE].isin(held_out)] for table in tables])
    return blend.curves[reference_index].uncalibrate_table(fused)


def cross_validate_blend(
    tables: Sequence[pd.DataFrame], truth: pd.DataFrame, dataset: Dataset, method: FusionMethod
) -> BlendValidation:
    """Fit and cross-validate a blend of `tables`, which contain each file's predictions for the fields of `truth`."""
    folds = _split_folds(tables, truth, dataset)
    file_scores = [compute_coco_score(table, truth, dataset.names).map50_95 for table in tables]
    best_index = int(np.argmax(file_scores))
    out_of_fold = concat_boxes(_fuse_out_of_fold(tables, truth, method, held_out, best_index) for held_out in folds)
    blend_score = compute_coco_score(out_of_fold, truth, dataset.names).map50_95
    samples = bootstrap_map(dataset, truth, out_of_fold, tables[best_index])
    return BlendValidation(
        blend=fit_blend(tables, truth, method),
        file_scores=file_scores,
        blend_score=blend_score,
        gain=compute_paired_difference(blend_score - file_scores[best_index], *samples),
        fold_count=len(folds),
        field_count=len(list_image_names(truth, *tables)),
        split_unit=get_resampling_unit(dataset, truth),
    )


def _read_validation_files(
    val_paths: Sequence[Path], truth_path: Path, dataset: Dataset
) -> tuple[list[pd.DataFrame], pd.DataFrame]:
    """Return the prediction tables and the truth, restricted to the fields that are in all of `val_paths`."""
    truth = read_truth(truth_path, dataset)
    tables = [read_comparable_predictions(path, truth_path, truth, dataset) for path in val_paths]
    common = set.intersection(*({*list_image_names(table)} for table in tables))
    if not common & {*list_image_names(truth)}:
        raise UserError("No annotated field is in all the files of --val. Predict the same fields with every model.")
    if excluded := sorted({*list_image_names(truth, *tables)} - common):
        fields = format_count(len(excluded), "field")
        log_note(f"the fit excludes {fields} that a file of --val lacks: {format_list(excluded)}")
    truth, *tables = (table[table[IMAGE].isin(common)] for table in (truth, *tables))
    truth = select_truth(truth, {val_paths[0]: tables[0]})
    if not any(detect_track(table, dataset).has_classes for table in tables):
        log_note("the files have only class 0, so they are scored as Track B")
        truth = Track.B.convert_boxes(truth)
    return tables, truth


def _read_input_files(paths: Sequence[Path], dataset: Dataset) -> tuple[list[pd.DataFrame], set[str]]:
    """Return the validated tables of `paths`, and all their image names, spelled as in the first file."""
    first = read_predictions(paths[0], dataset)
    image_names = first[IMAGE].unique()
    tables = [first, *(align_image_names(path, read_predictions(path, dataset), image_names) for path in paths[1:])]
    all_image_names = require_fusable(dict(zip(paths, tables, strict=True)))
    return tables, all_image_names


def _require_one_track(paths: Sequence[Path], tables: Sequence[pd.DataFrame], dataset: Dataset) -> None:
    """Every box of a Track B file would vote for the first class. A file of only placeholders has no track."""
    has_classes = {
        path: detect_track(table, dataset).has_classes
        for path, table in zip(paths, tables, strict=True)
        if (table["conf"] > PLACEHOLDER_CONF).any()
    }
    if len({*has_classes.values()}) > 1:
        path = next(path for path in has_classes if not has_classes[path])
        raise UserError(
            f"{path} has only class 0, as Track B has, so its boxes would count as {dataset.names[0]}. Omit it, or add"
            " --val and --truth to fit its weight."
        )


def fuse_files(
    paths: Sequence[Path],
    dataset: Dataset,
    method: FusionMethod | None = None,
    weights: Sequence[float] | None = None,
    val_paths: Sequence[Path] | None = None,
    truth_path: Path | None = None,
) -> BlendResult:
    """Fuse the prediction files `paths`. `method` defaults to "points" if all boxes have one size, and else to "wbf".

    The `weights` are equal by default. To fit them instead, give each file's predictions for annotated fields in
    `val_paths`, in the same order, and those annotations in `truth_path`.
    """
    if not paths:
        raise UserError("There is no file to fuse. Give at least one prediction file.")
    if bool(val_paths) != bool(truth_path) or (val_paths and len(val_paths) != len(paths)):
        files = format_count(len(paths), "file")
        raise UserError(f"To fit the weights, give --truth, and --val with {files} in order.")
    if val_paths and weights is not None:
        raise UserError("--val fits the weights, so it conflicts with --weights. Give only one of them.")
    if method not in (None, "points", "wbf"):
        raise UserError(f"method is {method!r}. Give 'points' or 'wbf'.")
    tables, image_names = _read_input_files(paths, dataset)
    if method is None:
        method = select_fusion_method(tables)
        if method == "wbf":
            log_note("the boxes vary in size, so they are fused by WBF. Try --method points too: it keeps more rows")

    if val_paths and truth_path:
        val_tables, truth = _read_validation_files(val_paths, truth_path, dataset)
        validation = cross_validate_blend(val_tables, truth, dataset, method)
        overlap = image_names.intersection(list_image_names(truth, *val_tables))
        if validation.is_improvement and overlap:
            fields = format_count(len(overlap), "field")
            log_note(f"the blend was fitted on {fields} of its output, so `riva score` is optimistic there")
        weights = validation.blend.weights
        boxes = validation.blend.fuse(tables) if validation.is_improvement else tables[validation.best_index]
    else:
        _require_one_track(paths, tables, dataset)
        validation, weights = None, [1.0] * len(tables) if weights is None else weights
        boxes = fuse_tables(method, tables, weights)
    return BlendResult(add_placeholders(boxes, image_names), list(paths), method, list(weights), validation)
