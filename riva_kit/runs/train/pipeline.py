"""`riva train`: training a recipe's models in this process, and finalizing them as one run."""

from collections.abc import Collection, Sequence
from pathlib import Path

from riva_kit.messages import UserError
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.finalize.fit import copy_models, finalize_run
from riva_kit.runs.store.manifest import (
    RunManifest,
    copy_model,
    is_finished,
    list_fused_models,
    read_record,
    read_run_manifest,
)
from riva_kit.runs.store.model_store import ModelStore, is_fusion_current, open_run_output
from riva_kit.runs.store.run import MODELS, Run
from riva_kit.runs.store.signature import StaleWorkPolicy
from riva_kit.runs.train.data_sources import prepare_inputs
from riva_kit.runs.train.fine_tuning import BaseRun
from riva_kit.runs.train.folds import ModelTraining, get_training_devices, train_models
from riva_kit.runs.train.plan import plan_models
from riva_kit.runs.train.schedule import iterate_model_groups
from riva_kit.utils.timing import get_active_seconds


def train_run(
    data_directory: Path,
    recipe: Recipe,
    output_directory: Path,
    model_names: Sequence[str] = (),
    sipakmed_directory: Path | None = None,
    policy: StaleWorkPolicy = StaleWorkPolicy.ASK,
    start_time: float | None = None,
    base_run: BaseRun | None = None,
) -> RunManifest | None:
    """Train the recipe's models, or only `model_names`, and fuse all that `output_directory` then holds.

    An interrupted run resumes, and a finished run that is up to date is left unchanged. The recipe's minutes count from
    `start_time`, a get_active_seconds() value. With a `base_run`, its weights are fine-tuned.

    Returns the run's manifest, or None while the run has a classifier but no detector for it.
    """
    start_time = get_active_seconds() if start_time is None else start_time
    if base_run and output_directory.resolve().is_relative_to(base_run.run.root.resolve()):
        raise UserError(f"{output_directory} is inside the run of --from. Choose another --out.")
    names = plan_models(recipe, model_names)
    inputs = prepare_inputs(recipe, names, data_directory, sipakmed_directory, base_run)
    recipe, start_time = inputs.recipe, start_time + inputs.download_seconds

    with open_run_output(output_directory) as output:
        # Decide which stored work is kept, resumed or replaced.
        store = ModelStore(output, MODELS, recipe, inputs.data, inputs.sources, policy)
        fused_names = list_fused_models(output_directory)
        has_work = store.prepare_directories(names, replaceable=fused_names.intersection(model_names or names))
        is_current = not has_work and fused_names >= {*names} and is_fusion_current(output_directory, recipe, policy)

        devices = get_training_devices(recipe)
        for group in iterate_model_groups(recipe, names, len(devices), store.get_current_directory):
            trainings = [
                ModelTraining.from_inputs(inputs, name, store.compute_signature(name), store.get_current_directory)
                for name in group
            ]
            train_models(trainings, devices, start_time)
            start_time = get_active_seconds()

        if members := _find_members(store, names):
            with output.create_staging_directory() as staging_directory:
                copy_models(members, run := Run(staging_directory))
                if is_current and members.keys() == fused_names:
                    # Installing the same result again removes the files that a killed command left behind.
                    copy_model(output_directory, staging_directory)
                else:
                    finalize_run(run, recipe.select_models(members), inputs.data, base_run=base_run)
                output.install(staging_directory, keep=_list_other_work(store, members))
    return read_run_manifest(output_directory, verify=False) if is_finished(output_directory) else None


def _find_members(store: ModelStore, trained_names: Collection[str]) -> dict[str, Path]:
    """The directory of each model to fuse: `trained_names`, and the other finished models that the run holds.

    Classifiers are excluded until there is a detector with folds.
    """
    recipe = store.recipe
    directories = {
        name: store.get_current_directory(name) if name in trained_names else store.get_final_directory(name)
        for name in recipe.models
    }
    finished = {name: directory for name, directory in directories.items() if is_finished(directory)}
    excluded = [] if finished.keys() & recipe.detectors_with_folds else recipe.get_models_by_role("classifier")
    return {name: directory for name, directory in finished.items() if name not in excluded}


def _list_other_work(store: ModelStore, members: dict[str, Path]) -> list[Path]:
    """The model directories, finished or in progress, that are not fused and are kept for a later command."""
    unfused = [store.get_final_directory(name) for name in store.recipe.models if name not in members]
    replacements = filter(read_record, map(store.get_replacement_directory, store.recipe.models))
    return [*unfused, *(directory for directory in replacements if directory not in members.values())]
