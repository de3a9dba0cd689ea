"""Turning a directory of trained models into a run: held-out predictions, the fitted fusion, scores and manifest."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from riva_kit.data.boxes import IMAGE, XY, concat_boxes
from riva_kit.data.check import Data
from riva_kit.data.dataset import Dataset, write_dataset
from riva_kit.data.submission import add_placeholders, sort_and_round, write_submission
from riva_kit.data.tables import read_cells, read_predictions, write_cells
from riva_kit.ensemble.calibration import Calibration, LabelledField, fit_calibration
from riva_kit.ensemble.members import load_member_scores
from riva_kit.evaluation.metric import compute_coco_score
from riva_kit.recipes.schema import ENSEMBLE, Recipe
from riva_kit.runs.fusion import create_point_fusion, fuse_boxes, get_members
from riva_kit.runs.store.manifest import MANIFEST_FILE, RunManifest, StoredScore, copy_model, read_model_manifest
from riva_kit.runs.store.partitions import VAL
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import link_or_copy, list_files_recursively, write_json

if TYPE_CHECKING:
    from riva_kit.runs.networks import Networks
    from riva_kit.runs.train.fine_tuning import BaseRun

OUT_OF_FOLD = "out-of-fold"
Groups = dict[str, dict[str, LabelledField]]  # by fold or VAL, and then by image


def copy_models(directories: Mapping[str, Path], run: Run, verify: bool = True) -> None:
    """Copy finished models, given by name, into `run`. With `verify`, their hashes are checked first."""
    for name, directory in directories.items():
        copy_model(directory, run.get_model_directory(name), verify=verify)


def finalize_run(
    run: Run,
    recipe: Recipe,
    data: Data | None,
    *,
    networks: "Networks | None" = None,
    base_run: "BaseRun | None" = None,
    source_run: Run | None = None,
) -> RunManifest:
    """Finish `run`, which holds the recipe's models, for `riva train`, `riva refit` or the inference kernel.

    The models predict the held-out fields of `data`; `networks` are those models, if they are already loaded, and
    `base_run` is the run that they were fine-tuned from. `source_run` is a finished run with the same weights. Without
    `data`, its saved predictions are reused and no network runs.
    """
    if data is not None:
        from riva_kit.runs.finalize.held_out import predict_held_out  # Only this branch needs torch.

        predict_held_out(run, recipe, data, networks, base_run)
    elif source_run:
        _copy_predictions(source_run, run, recipe)
    if source_run and source_run.baseline_file.exists():  # No fusion setting changes the base run's predictions.
        link_or_copy(source_run.baseline_file, run.baseline_file)
    return fit_fusion(run, recipe)


def _copy_predictions(source: Run, target: Run, recipe: Recipe) -> None:
    held_out = source.read_held_out()
    if recipe.fusion.method == "points":
        link_or_copy(source.member_scores_file, target.member_scores_file)
    elif VAL in held_out.groups:
        for name in recipe.models:
            link_or_copy(source.get_predictions_file(name), target.get_predictions_file(name))
    link_or_copy(source.held_out_cells_file, target.held_out_cells_file)
    write_json(target.held_out_file, held_out.model_dump())
    if source.appearance_file.exists():
        link_or_copy(source.appearance_file, target.appearance_file)
    write_dataset(source.read_dataset(), target.dataset_file)


def fit_fusion(run: Run, recipe: Recipe) -> RunManifest:
    """From `run`'s saved held-out predictions, write its fusion, its scores and, last, its manifest."""
    dataset, held_out = run.read_dataset(), run.read_held_out()
    cells = read_cells(run.held_out_cells_file, dataset)
    if recipe.fusion.method == "wbf":
        calibration, predictions = Calibration(), _predict_from_boxes(run, recipe, dataset)
    else:
        groups = load_labelled_groups(run, cells)
        calibration = _fit_on_folds(groups, recipe, dataset)
        predictions = _predict_from_points(groups, calibration, recipe, dataset)
    predictions = _exclude_leaks(predictions, held_out.leaks or {}, cells)
    scores = _save_and_score(run, recipe, dataset, cells, predictions)
    write_json(run.fusion_file, calibration.model_dump())
    write_json(run.recipe_file, recipe.model_dump(mode="json"))

    models = {name: read_model_manifest(run.get_model_directory(name), verify=False) for name in recipe.models}
    files = [run.recipe_file, run.dataset_file, run.fusion_file, *list_files_recursively(run.predictions_directory)]
    files += [run.appearance_file] if run.appearance_file.exists() else []
    has_baseline = held_out.is_fine_tuned or run.baseline_file.exists()
    manifest = RunManifest(
        recipe=recipe.name,
        size=recipe.size,
        smoke=recipe.smoke,
        synthetic=any(model.synthetic for model in models.values()),
        pretrained_on={name: model.pretrained_on for name, model in models.items() if model.pretrained_on},
        scores=scores,
        leaks=None if held_out.leaks is None else {**held_out.leaks},
        has_slides=held_out.has_slides,
        baseline=_score_baseline(run, dataset, cells) if has_baseline and ENSEMBLE in scores else None,
    )
    manifest.write(run.root, [*files, *(run.get_model_directory(name) / MANIFEST_FILE for name in models)])
    return manifest


@dataclass(frozen=True)
class HeldOutPrediction:
    """The rows of one model, or of the ensemble, for fields that fitted no part of it."""

    boxes: pd.DataFrame
    image_names: list[str]
    split: str  # VAL or OUT_OF_FOLD


Predictions = dict[str, HeldOutPrediction]  # by model name or ENSEMBLE


def _predict_from_boxes(run: Run, recipe: Recipe, dataset: Dataset) -> Predictions:
    if not (image_names := run.read_held_out().groups.get(VAL)):
        return {}
    tables = {name: read_predictions(run.get_predictions_file(name), dataset) for name in recipe.models}
    tables[ENSEMBLE] = fuse_boxes(recipe, tables)
    return {name: HeldOutPrediction(boxes, image_names, VAL) for name, boxes in tables.items()}


def load_labelled_groups(run: Run, cells: pd.DataFrame) -> Groups:
    """The saved member scores of each held-out field, paired with its rows of the ground truth `cells`."""
    member_scores, row_indices = load_member_scores(run.member_scores_file), cells.groupby(IMAGE).indices
    xy, classes = cells[XY].to_numpy(), cells["class"].to_numpy()
    return {
        group: {
            name: LabelledField(scores, xy[row_indices.get(name, [])], classes[row_indices.get(name, [])])
            for name, scores in zip(image_names, member_scores[group], strict=True)
        }
        for group, image_names in run.read_held_out().groups.items()
    }


def _fit_on_folds(groups: Groups, recipe: Recipe, dataset: Dataset, excluded_group: str | None = None) -> Calibration:
    """Fit on the folds' held-out fields, and never on val or on `excluded_group`."""
    fields = [field for group in groups if group not in (VAL, excluded_group) for field in groups[group].values()]
    return fit_calibration(fields, get_members(recipe), len(dataset.classes), dataset.resolved_box_size[0])


def _predict_from_points(groups: Groups, calibration: Calibration, recipe: Recipe, dataset: Dataset) -> Predictions:
    """`calibration`, which all folds fitted, is applied only to val."""
    val_calibrations = fold_calibrations = {VAL: calibration} if VAL in groups else {}
    if recipe.models_with_folds and recipe.folds.cover == "all":
        # Val was trained on. So every fold is scored, each with a calibration that only the other folds fitted.
        fold_calibrations = {group: _fit_on_folds(groups, recipe, dataset, group) for group in groups if group != VAL}
    predictions = {}
    for name in [*recipe.models, ENSEMBLE]:
        if calibrations := val_calibrations if name in get_members(recipe).without_folds else fold_calibrations:
            predictions[name] = _predict_groups(name, groups, calibrations, recipe, dataset)
    return predictions


def _predict_groups(
    name: str, groups: Groups, calibrations: dict[str, Calibration], recipe: Recipe, dataset: Dataset
) -> HeldOutPrediction:
    """The rows of the model `name`, or of the ensemble, for each group that has one of `calibrations`."""
    tables, member = [], None if name == ENSEMBLE else name
    for group, calibration in calibrations.items():
        fusion = create_point_fusion(recipe, dataset, calibration)
        tables += [fusion.build_rows(image, field.predicted, member=member) for image, field in groups[group].items()]
    image_names = [image for group in calibrations for image in groups[group]]
    return HeldOutPrediction(concat_boxes(tables), image_names, VAL if VAL in calibrations else OUT_OF_FOLD)


def _exclude_leaks(predictions: Predictions, leaks: Collection[str], cells: pd.DataFrame) -> Predictions:
    """Drop the fields in `leaks`, and then the models that have no annotated field left."""
    remaining = {}
    for name, prediction in predictions.items():
        image_names = [image for image in prediction.image_names if image not in leaks]
        if cells[IMAGE].isin(image_names).any():
            boxes = prediction.boxes[prediction.boxes[IMAGE].isin(image_names)]
            remaining[name] = HeldOutPrediction(boxes, image_names, prediction.split)
    return remaining


def _describe_split(name: str, split: str, recipe: Recipe) -> str:
    """The score table's column "scored on"."""
    models = recipe.models.values() if name == ENSEMBLE else [recipe.models[name]]
    if split == OUT_OF_FOLD:
        models = [model for model in models if model.has_folds]
        if name == ENSEMBLE and (omitted := get_members(recipe).without_folds):  # as in a run of format 1
            return f"{OUT_OF_FOLD}, without {', '.join(omitted)}"
    return f"{split}, which also chose the epoch" if any(model.selects_on_held_out for model in models) else split


def _save_and_score(
    run: Run, recipe: Recipe, dataset: Dataset, cells: pd.DataFrame, predictions: Predictions
) -> dict[str, StoredScore]:
    """The saved truth has only the scored fields, so that `riva score` reproduces the printed score."""
    scores = {}
    for name, prediction in predictions.items():
        boxes = sort_and_round(add_placeholders(prediction.boxes, prediction.image_names))
        truth = cells[cells[IMAGE].isin(prediction.image_names)]
        write_submission(boxes, run.get_predictions_file(name))
        if name == ENSEMBLE:
            write_cells(truth, run.truth_file)
        score = compute_coco_score(boxes, truth, dataset.names)
        scores[name] = StoredScore(**asdict(score), on=_describe_split(name, prediction.split, recipe))
    return scores


def _score_baseline(run: Run, dataset: Dataset, cells: pd.DataFrame) -> dict[str, float]:
    """mAP50-95 of the base run and of `run`, on the same fields. It is empty if there are no such fields."""
    if not run.baseline_file.exists():
        return {}
    before = read_predictions(run.baseline_file, dataset)
    if (truth := cells[cells[IMAGE].isin(before[IMAGE])]).empty:
        return {}
    after = read_predictions(run.get_predictions_file(ENSEMBLE), dataset)
    return {
        "field_count": before[IMAGE].nunique(),
        "before": compute_coco_score(before, truth, dataset.names).map50_95,
        "after": compute_coco_score(after[after[IMAGE].isin(before[IMAGE])], truth, dataset.names).map50_95,
    }
