"""Which models a recipe trains, checked before any work starts, and the dependency graph of those steps."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from riva_kit.data.sipakmed import require_sipakmed
from riva_kit.messages import UserError, format_count
from riva_kit.recipes.schema import INFERENCE, Recipe
from riva_kit.runs.store.partitions import get_fold_names


def _add_dependencies(recipe: Recipe, names: Collection[str]) -> set[str]:
    return set(names).union(*(_add_dependencies(recipe, recipe.get_dependencies(name)) for name in names))


def _require_min_minutes(recipe: Recipe, names: Collection[str]) -> None:
    minimums = {name: recipe.models[name].least_minutes * len(get_fold_names(recipe, name)) for name in names}
    name = max(names, key=lambda name: minimums[name] / recipe.models[name].minutes)
    minutes, min_minutes = recipe.models[name].minutes, minimums[name]
    if minutes < min_minutes - 1e-9 and not recipe.smoke:
        min_total_minutes = math.ceil(10 * recipe.minutes * min_minutes / minutes - 1e-9) / 10
        raise UserError(
            f"{name} would get {format_count(minutes, 'minute')}, and it needs {min_minutes:g} to give usable weights."
            f" Give --minutes {min_total_minutes:g} or more, or raise its minutes in the recipe."
        )


def _require_scorable_ensemble(recipe: Recipe) -> None:
    without_folds = [name for name in recipe.models if name not in recipe.models_with_folds]
    if without_folds and recipe.models_with_folds and recipe.folds.cover == "all":
        raise UserError(
            f"{without_folds[0]} has no folds, so its blend with the other models could not be scored on unseen fields."
            ' Train it by folds (for a yolo, by_folds = true), or set folds.cover = "holdout".'
        )


def plan_models(recipe: Recipe, requested_names: Collection[str] = ()) -> list[str]:
    """The models to train, in the recipe's order: `requested_names` and their dependencies, or else all of them."""
    if unknown := [name for name in requested_names if name not in recipe.models]:
        raise UserError(f"The recipe {recipe.name} has no model {unknown[0]}. It has {', '.join(recipe.models)}.")
    selected = _add_dependencies(recipe, requested_names or recipe.models)
    names = [name for name in recipe.models if name in selected]
    _require_min_minutes(recipe, names)
    _require_scorable_ensemble(recipe)
    return names


def fetch_inputs(recipe: Recipe, names: Collection[str], sipakmed_directory: Path | None) -> None:
    """Find or download the pretraining data and the initial weights of the models in `names`."""
    for name in filter(recipe.needs_sipakmed, names):
        require_sipakmed(sipakmed_directory, name)
    for name in names:
        recipe.models[name].download()


def check_models(recipe: Recipe, names: Collection[str]) -> None:
    """Construct each model in `names`, so that an invalid recipe fails before any of them trains."""
    for name in names:
        try:
            recipe.models[name].check()
        except UserError as error:
            raise UserError(f"{name}: {error}") from error


@dataclass(frozen=True)
class Step:
    """Training the model called `name`; or, as INFERENCE, fusing and scoring the trained models."""

    name: str
    needs: tuple[str, ...]  # the steps whose output it reads


class Executor(Protocol):
    """Runs steps asynchronously, as Kaggle does."""

    def is_done(self, step: Step) -> bool: ...

    def advance(self, ready: Sequence[Step]) -> None:
        """Make progress on the `ready` steps, whose dependencies are done."""


def make_plan(recipe: Recipe, requested_names: Collection[str] = ()) -> list[Step]:
    """A step for each model of `plan_models`, and then the inference step."""
    names = plan_models(recipe, requested_names)
    return [*(Step(name, recipe.get_dependencies(name)) for name in names), Step(INFERENCE, tuple(names))]


def select_ready_steps(plan: Sequence[Step], done_names: set[str]) -> list[Step]:
    """The steps that are not in `done_names`, and whose dependencies all are."""
    return [step for step in plan if step.name not in done_names and done_names.issuperset(step.needs)]


def find_ready_steps(plan: Sequence[Step], executor: Executor) -> list[Step]:
    """The ready steps according to `executor`, which is asked about a step only once its dependencies are done."""
    done_names: set[str] = set()
    while True:
        ready = select_ready_steps(plan, done_names)
        if not (newly_done := {step.name for step in ready if executor.is_done(step)}):
            return ready
        done_names |= newly_done


def execute_plan(plan: Sequence[Step], executor: Executor) -> None:
    while ready := find_ready_steps(plan, executor):
        executor.advance(ready)
