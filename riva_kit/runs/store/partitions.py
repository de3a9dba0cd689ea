"""Which fields each model trains on, and which it is scored on."""

from dataclasses import dataclass

from riva_kit.data.boxes import IMAGE
from riva_kit.data.check import Data
from riva_kit.data.fields import Fields, split_by_slide
from riva_kit.recipes.schema import Recipe

NO_FOLD = "weights"  # the fold name of a model without folds
VAL = "val"


@dataclass(frozen=True)
class Partition:
    train: Fields
    held_out: Fields


def get_fold_names(recipe: Recipe, model: str) -> list[str]:
    if not recipe.models[model].has_folds:
        return [NO_FOLD]
    return [f"fold{index}" for index in range(recipe.folds.parts if recipe.folds.cover == "all" else 1)]


def _merge_splits(data: Data) -> Partition:
    return Partition(data.train + data.val, data.val.select([]))


def split_folds(recipe: Recipe, data: Data) -> dict[str, Partition]:
    """By fold name: one fold held out of train, or with `folds.cover = "all"` every fold of train and val."""
    if not recipe.models_with_folds:
        return {}
    if recipe.trains_on_all_fields:
        return {"fold0": _merge_splits(data)}
    if recipe.folds.cover == "all":
        fields, fold_count = data.train + data.val, recipe.folds.parts
    else:  # With fewer slides than `folds.parts`, one slide is held out.
        slide_count = data.train.cells[IMAGE].map(data.dataset.get_slide).nunique()
        fields, fold_count = data.train, max(2, min(recipe.folds.parts, slide_count))
    names = get_fold_names(recipe, recipe.models_with_folds[0])
    folds = zip(names, split_by_slide(fields, fold_count, data.dataset), strict=False)
    return {name: Partition(fields.exclude(held_out), held_out) for name, held_out in folds}


def get_partitions(recipe: Recipe, model: str, data: Data) -> dict[str, Partition]:
    """The partition of each fold of `model`, by fold name."""
    if recipe.models[model].has_folds:
        return split_folds(recipe, data)
    return {NO_FOLD: _merge_splits(data) if recipe.trains_on_all_fields else Partition(data.train, data.val)}


def predicts_val(recipe: Recipe, model: str) -> bool:
    """Whether none of the model's folds trained on val."""
    return not recipe.trains_on_all_fields and (not recipe.models[model].has_folds or recipe.folds.cover == "holdout")


def is_scored_group(recipe: Recipe, group: str) -> bool:
    """Whether the held-out `group`, a fold's name or VAL, is scored. Otherwise it only fits the fusion."""
    return group == VAL or recipe.folds.cover == "all"
