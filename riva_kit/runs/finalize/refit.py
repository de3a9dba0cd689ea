"""`riva refit`: a new run with the same weights and other fusion settings."""

from pathlib import Path

import numpy as np

from riva_kit.data.check import load_data
from riva_kit.messages import UserError, format_list, log_note
from riva_kit.recipes.schema import Fusion, Recipe, validate_recipe
from riva_kit.runs.finalize.fit import copy_models, finalize_run
from riva_kit.runs.store.manifest import RunManifest
from riva_kit.runs.store.model_store import open_run_output
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.source_code import find_changed_files, hash_held_out_code


def refit_run(
    source_directory: Path,
    fusion: Fusion,
    output_directory: Path,
    data_directory: Path | None = None,
    force: bool = False,
) -> RunManifest:
    """Write a run with the weights of `source_directory` and the settings `fusion`, and return its manifest.

    The models predict the held-out fields of `data_directory` again only if the saved predictions are outdated.
    """
    source_run = Run(source_directory)
    source_recipe = source_run.read_recipe()
    recipe = validate_recipe(source_recipe.model_dump() | {"fusion": fusion.model_dump()}, "the new fusion")
    setting_change = _find_invalidating_change(source_recipe, recipe)
    code_changes = _describe_code_changes(source_run, recipe)
    if setting_change and data_directory is None:
        raise UserError(f"{setting_change} needs new predictions on the held-out fields. Add --data DIR.")
    if code_changes and data_directory is None:
        log_note(
            f"the saved predictions are used, though their code has changed ({code_changes}). --data DIR renews them."
        )
    if output_directory.resolve() == source_directory.resolve():
        raise UserError(f"{output_directory} is the run that is being read. Choose another --out.")
    is_old_format = not source_run.appearance_file.exists() or source_run.read_held_out().leaks is None
    is_outdated = setting_change or code_changes or is_old_format

    with open_run_output(output_directory) as output, output.create_staging_directory() as staging_directory:
        if not force and any(path.exists() for path in output.managed_files):
            raise UserError(
                f"{output_directory} already holds a run. Choose another --out, or add --force to replace it."
            )
        run = Run(staging_directory)
        copy_models({name: source_run.get_model_directory(name) for name in recipe.models}, run)
        data = load_data(data_directory) if data_directory and is_outdated else None
        manifest = finalize_run(run, recipe, data, source_run=source_run)
        output.install(staging_directory)
    return manifest


def _find_invalidating_change(old: Recipe, new: Recipe) -> str | None:
    """The changed setting that invalidates the saved predictions, as the subject of a sentence, if there is one."""
    if old.fusion.method != new.fusion.method:
        return "Another method"
    if new.fusion.method == "wbf":
        return "A lower floor" if new.fusion.floor < old.fusion.floor else None
    has_other_views = any(old.get_view_count(name) != new.get_view_count(name) for name in new.models)
    if has_other_views or old.fusion.adaptive_views != new.fusion.adaptive_views:
        return "Another number of views"
    # The detectors' weights determine each saved nucleus's position, and whether the classifiers scored it.
    has_same_weights = np.allclose(_normalize_detector_weights(old), _normalize_detector_weights(new))
    return None if has_same_weights else "Another balance between detectors"


def _normalize_detector_weights(recipe: Recipe) -> np.ndarray:
    weights = np.array([recipe.get_weight(name) for name in recipe.get_models_by_role("detector")])
    return weights / weights.sum()


def _describe_code_changes(run: Run, recipe: Recipe) -> str:
    """The files that have changed since `run` saved its predictions, or an empty string."""
    if not (saved_hashes := run.read_held_out().code):
        return "all of it, since the run is from riva-kit 0.2.0 or earlier"
    return format_list(find_changed_files(saved_hashes, hash_held_out_code(recipe)))
