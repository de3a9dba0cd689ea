"""Reading a run's exposure: the fields that it was trained or fitted on."""

from collections.abc import Collection, Mapping
from functools import reduce
from operator import or_
from pathlib import Path

from pydantic import TypeAdapter

from riva_kit.data.check import Data, find_field_leaks, load_data
from riva_kit.data.dataset import Dataset, read_nearest_dataset
from riva_kit.data.fields import Fields
from riva_kit.data.leaks import Exposure, Leak, add_slides, identify_files
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store.migrations import recover_exposure
from riva_kit.runs.store.partitions import VAL, get_fold_names
from riva_kit.runs.store.run import Exposures, Run

EXPOSURE_KEY = "exposure"  # in a fold's details


def _read_stored_exposure(run: Run, model: str, fold: str) -> Exposure | None:
    stored = run.read_details(model, fold).get(EXPOSURE_KEY)
    return None if stored is None else TypeAdapter(Exposure).validate_python(stored)


def read_exposure(
    run: Run, recipe: Recipe, folds: Mapping[str, Collection[str]], data: Data | None, recovered: Exposures
) -> Exposure:
    """The union of the exposures of `folds` (by model). A fold that stored none uses `recovered`, or else `data`."""
    exposures = (
        _read_stored_exposure(run, model, fold)
        or recovered.get(model, {}).get(fold)
        or recover_exposure(run, recipe, model, fold, data)
        for model in folds
        for fold in folds[model]
    )
    return reduce(or_, exposures, Exposure())


def read_run_exposure(run: Run, data: Data | None = None) -> Exposure:
    """The exposure of a finished run's predictions for new images: that of every fold and of the fitted fusion."""
    recipe, held_out = run.read_recipe(), run.read_held_out()
    folds = {model: get_fold_names(recipe, model) for model in recipe.models}
    return read_exposure(run, recipe, folds, data, held_out.recovered) | held_out.fusion_exposure


def find_run_leaks(run: Run, fields: Fields, dataset: Dataset) -> dict[str, Leak]:
    """The `fields` on which a finished run's predictions must not be scored, with the reason for each."""
    if not fields:
        return {}
    datasets = dataset, dataset.for_images(fields.images), read_nearest_dataset(min(fields.images.values()))
    identities = add_slides(identify_files(fields.images.values()), fields.images, *datasets)
    leaks = find_field_leaks(fields, identities, read_run_exposure(run))
    val_names = {*run.read_held_out().groups.get(VAL, [])}  # Even runs before format 4 record these as unseen.
    return {name: leak for name, leak in leaks.items() if leak != "unverified" or name not in val_names}


def recover_exposures(run: Run, recipe: Recipe, data: Data) -> Exposures:
    """The exposures of the folds that stored none, given that they trained on `data` and the recipe's extra data."""
    folds = [(model, fold) for model in recipe.models for fold in get_fold_names(recipe, model)]
    if not (unrecorded_folds := [key for key in folds if _read_stored_exposure(run, *key) is None]):
        return {}
    directories = [Path(source.folder) for source in recipe.extra.values() if source.folder]
    extra = [identity for path in directories if path.is_dir() for identity in load_data(path).identities.values()]
    recovered: Exposures = {}
    for model, fold in unrecorded_folds:
        recovered.setdefault(model, {})[fold] = recover_exposure(run, recipe, model, fold, data).resolve_hashes(extra)
    return recovered
