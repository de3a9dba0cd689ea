"""Predicting the fields that each model did not train on, and saving those out-of-fold predictions in the run."""

import itertools
from functools import partial

import pandas as pd

from riva_kit.data.boxes import IMAGE, concat_boxes
from riva_kit.data.check import Data
from riva_kit.data.dataset import Dataset, write_dataset
from riva_kit.data.fields import Fields
from riva_kit.data.leaks import Exposure, Leak
from riva_kit.data.submission import add_placeholders, write_submission
from riva_kit.data.tables import read_predictions, write_cells
from riva_kit.ensemble.members import save_member_scores
from riva_kit.inference.parallel import predict_in_parallel
from riva_kit.messages import UserError
from riva_kit.recipes.schema import ENSEMBLE, Recipe
from riva_kit.runs.adjuster import save_appearance
from riva_kit.runs.networks import Networks, create_ensemble, load_networks
from riva_kit.runs.predict import Predictor
from riva_kit.runs.store.exposure import read_exposure, read_run_exposure, recover_exposures
from riva_kit.runs.store.manifest import read_model_manifest, read_run_manifest
from riva_kit.runs.store.partitions import VAL, is_scored_group, predicts_val, split_folds
from riva_kit.runs.store.run import HeldOut, Run
from riva_kit.runs.store.source_code import hash_held_out_code
from riva_kit.runs.train.fine_tuning import BaseRun
from riva_kit.utils.files import write_json

MAX_SMOKE_FIELDS = 6  # per group


def predict_held_out(
    run: Run, recipe: Recipe, data: Data, networks: Networks | None = None, base_run: BaseRun | None = None
) -> None:
    """Write all that `fit_fusion` reads into `run`, which holds the recipe's models.

    `networks` are those models, if they are already loaded. `base_run` is the run that they were fine-tuned from.
    """
    for name in recipe.models:
        if read_model_manifest(run.get_model_directory(name), verify=False).data != data.fingerprint:
            raise UserError(f"{name} was trained on other data, so its held-out fields are unknown. Train it again.")
    networks = networks or load_networks(run, recipe)
    groups, record = _plan_groups(run, recipe, networks, data)
    if recipe.fusion.method == "points":
        _save_member_scores(run, recipe, data.dataset, networks, groups)
    elif VAL in groups:
        _save_boxes(run, recipe, data.dataset, networks, groups[VAL])

    held_out = (data.train + data.val).select(name for names in record.groups.values() for name in names)
    write_cells(held_out.cells, run.held_out_cells_file)
    write_dataset(data.dataset, run.dataset_file)
    save_appearance(run, data.train + data.val if recipe.final else data.train, data.dataset)
    if base_run:
        record.is_fine_tuned = True
        names = [name for group, names in record.groups.items() if is_scored_group(recipe, group) for name in names]
        _save_baseline(run, base_run, held_out.select(name for name in names if name not in (record.leaks or {})), data)
    write_json(run.held_out_file, record.model_dump())


def _plan_groups(run: Run, recipe: Recipe, networks: Networks, data: Data) -> tuple[dict[str, Fields], HeldOut]:
    """The fields that each group's networks predict, and the record of how the leak check selected them.

    There is a group for each fold, and one for val if any model did not train on it.
    """
    candidates = {fold: partition.held_out for fold, partition in split_folds(recipe, data).items()}
    fusion_exposure = data.get_exposure(sum(candidates.values(), data.val.select([])))
    if any(predicts_val(recipe, name) for name in recipe.models):
        candidates[VAL] = data.val
    recovered = recover_exposures(run, recipe, data)
    groups: dict[str, Fields] = {}
    unscored: dict[str, Leak] = {}
    for group, fields in candidates.items():
        exposure = read_exposure(run, recipe, _select_networks(group, recipe, networks), data, recovered)
        leaks = data.find_leaks(exposure | (fusion_exposure if group == VAL else Exposure()))
        if is_scored_group(recipe, group):
            unscored |= {name: leaks[name] for name in fields.images if name in leaks}
        if len((selected := _select_fields(group, fields, leaks, recipe.smoke)).cells):
            groups[group] = selected
    return groups, HeldOut(
        groups={group: list(fields.images) for group, fields in groups.items()},
        views={name: dict.fromkeys(networks[name], recipe.get_view_count(name)) for name in recipe.models},
        code=hash_held_out_code(recipe),
        leaks=unscored,
        has_slides=any(identity.slides for identity in data.identities.values()),
        fusion_exposure=fusion_exposure,
        recovered=recovered,
    )


def _select_fields(group: str, fields: Fields, leaks: dict[str, Leak], is_smoke: bool) -> Fields:
    """The fields to predict: those that are not in `leaks`, and only a few if `is_smoke`.

    If that leaves a fold none, its fields other than copies of training fields still fit the fusion, unscored.
    """
    selected = fields.select(name for name in fields.images if name not in leaks)
    if selected.cells.empty and group != VAL:
        selected = fields.select(name for name in fields.images if leaks.get(name) != "copy")
    return selected.select(selected.cells[IMAGE].unique()[:MAX_SMOKE_FIELDS]) if is_smoke else selected


def _select_networks(group: str, recipe: Recipe, networks: Networks) -> Networks:
    """The networks that did not train on the fields of `group`."""
    if group == VAL:
        return {name: networks[name] for name in recipe.models if predicts_val(recipe, name)}
    return {name: {group: networks[name][group]} for name in recipe.models_with_folds}


def _save_boxes(run: Run, recipe: Recipe, dataset: Dataset, networks: Networks, val: Fields) -> None:
    detect_boxes = partial(create_ensemble(recipe, dataset, networks).detect_boxes, floor=recipe.fusion.floor)
    detections = predict_in_parallel(detect_boxes, val.images, "scoring")
    for name in recipe.models:
        boxes = concat_boxes(boxes_by_model[name] for boxes_by_model in detections)
        write_submission(add_placeholders(boxes, val.images), run.get_predictions_file(name))


def _save_member_scores(
    run: Run, recipe: Recipe, dataset: Dataset, networks: Networks, groups: dict[str, Fields]
) -> None:
    ensembles = {group: create_ensemble(recipe, dataset, _select_networks(group, recipe, networks)) for group in groups}
    keys = {group: [(group, name) for name in fields.images] for group, fields in groups.items()}
    # Each fold's networks are on one device, so the groups are interleaved to keep all devices busy.
    interleaved_keys = filter(None, itertools.chain(*itertools.zip_longest(*keys.values())))
    images = {(group, name): groups[group].images[name] for group, name in interleaved_keys}
    results = predict_in_parallel(lambda key, rgb: ensembles[key[0]].predict_member_scores(rgb), images, "scoring")
    scores = dict(zip(images, results, strict=True))
    save_member_scores(run.member_scores_file, {group: [scores[key] for key in keys[group]] for group in groups})


def _save_baseline(run: Run, base_run: BaseRun, fields: Fields, data: Data) -> None:
    """Write `run.baseline_file` in `data`'s class ids, unless `base_run` has none of its classes or saw `fields`."""
    class_ids = pd.Series([data.dataset.get_class_id(name) for name in base_run.run.read_dataset().names])
    if (class_ids < 0).all() or (boxes := _predict_unseen_fields(base_run, fields, data)) is None:
        return
    image_names = boxes[IMAGE].unique()
    boxes = boxes.assign(**{"class": boxes["class"].map(class_ids)})
    if base_run.recipe.fusion.method == "points":  # Its box size is a setting of the data, and is not learned.
        boxes["width"], boxes["height"] = data.dataset.resolved_box_size
    write_submission(add_placeholders(boxes[boxes["class"] >= 0], image_names), run.baseline_file)


def _predict_unseen_fields(base_run: BaseRun, fields: Fields, data: Data) -> pd.DataFrame | None:
    """Rows for those of `fields` that fitted no part of what predicts them, or None if there are no such fields."""
    run = base_run.run
    leaks = data.find_leaks(read_run_exposure(run, data))
    if unseen_images := {name: path for name, path in fields.images.items() if name not in leaks}:
        return Predictor(run.root).predict(unseen_images, scale=base_run.scale)
    # If its folds covered this same data, its out-of-fold predictions qualify.
    model_directory = run.get_model_directory(next(iter(base_run.recipe.models)))
    if read_model_manifest(model_directory, verify=False).data != data.fingerprint:
        return None
    if ENSEMBLE not in read_run_manifest(run.root, verify=False).scores:
        return None
    out_of_fold = read_predictions(run.get_predictions_file(ENSEMBLE), run.read_dataset())
    return out_of_fold[out_of_fold[IMAGE].isin(fields.images)]
