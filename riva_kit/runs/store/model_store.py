"""The directories in which a command's models train, and which stored work is reused, resumed or replaced.

A model trains in its final directory, unless that holds finished weights. It then trains under .replacement/, and the
old weights stay until the complete new result is installed. Unfinished work is resumed, with or without --force.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from riva_kit.data.check import Data
from riva_kit.messages import UserError, log_info
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store import migrations
from riva_kit.runs.store.manifest import (
    MANIFEST_FILE,
    PAUSED_FILE,
    STARTED_FILE,
    find_manifest,
    is_finished,
    list_fold_files,
    read_manifest,
    read_record,
    write_started_record,
)
from riva_kit.runs.store.partitions import get_fold_names
from riva_kit.runs.store.run import MODELS, Run
from riva_kit.runs.store.signature import (
    Changes,
    Signature,
    StaleWorkPolicy,
    compute_model_signature,
    describe_changes,
    describe_code_changes,
)
from riva_kit.runs.store.source_code import hash_held_out_code
from riva_kit.runs.train.data_sources import DataSources
from riva_kit.utils.output_directory import OutputDirectory, open_output_directory, resolve_listed_path

REPLACEMENT = ".replacement"


def _list_model_files(directory: Path, folds: Collection[str]) -> list[Path]:
    records = [directory / name for name in (STARTED_FILE, PAUSED_FILE, MANIFEST_FILE)]
    return [*records, *list_fold_files(directory, folds)]


def _should_replace_damaged(directory: Path, policy: StaleWorkPolicy, hint: str) -> bool:
    """Whether a finished model or run fails its manifest's hashes. Raises if it does and `policy` keeps it."""
    try:
        if is_finished(directory):
            read_manifest(directory)
    except UserError as error:
        if policy.allows_replacement:
            return True
        raise UserError(f"{error} {hint}") from error
    return False


@dataclass(frozen=True)
class ModelStore:
    """The model directories of one command, in `subdirectory` of its locked `output`."""

    output: OutputDirectory
    subdirectory: str
    recipe: Recipe
    data: Data
    sources: DataSources
    policy: StaleWorkPolicy

    def compute_signature(self, name: str) -> Signature:
        return compute_model_signature(
            self.recipe, name, self.data.fingerprint, self.sources.compute_fingerprint(self.recipe, name)
        )

    def get_final_directory(self, name: str) -> Path:
        return self.output.root / self.subdirectory / name

    def get_replacement_directory(self, name: str) -> Path:
        return self.output.root / REPLACEMENT / self.subdirectory / name

    def get_current_directory(self, name: str) -> Path:
        """The directory with the newest work on the model `name`."""
        replacement = self.get_replacement_directory(name)
        return replacement if read_record(replacement) else self.get_final_directory(name)

    def _reject_other_recipes(self, trains_all_models: bool) -> None:
        root = self.output.root
        parents = (root / self.subdirectory, root / REPLACEMENT / self.subdirectory)
        stored_names = {
            path.parent.name for path in self.output.managed_files if path.parent.parent in parents and path.exists()
        }
        unknown_names = sorted(stored_names - self.recipe.models.keys())
        if unknown_names and not (self.policy is StaleWorkPolicy.FORCE and trains_all_models):
            fix = "add --force to replace it" if trains_all_models else "use --force without --model"
            raise UserError(f"{root} holds {unknown_names[0]}, from another recipe. Choose another --out, or {fix}.")

    def _require_unchanged(self, name: str) -> None:
        """Check a model that --model omits. If it is finished, the run will fuse it."""
        directory = self.get_final_directory(name)
        if not (is_finished(directory) and (record := read_record(directory))):
            return
        changes, fix = self.compute_signature(name).find_changes(record), f"Add --model {name} and --retrain"
        if changes.settings:
            raise UserError(
                f"{directory} has other settings or data: {changes}. {fix} to train it again, or restore its settings"
                " and data."
            )
        if changes:
            log_info(f"{name} is kept as it is, though {changes}. {fix} to train it again.")

    def _should_restart(self, name: str, replaceable: Collection[str]) -> bool:
        """Whether a model must train from the start. Raises a UserError if `policy` does not settle that."""
        directory = self.get_current_directory(name)
        if not (record := read_record(directory)):
            return True
        if _should_replace_damaged(directory, self.policy, "Add --retrain for the latter."):
            return True
        changes = self.compute_signature(name).find_changes(record)
        if self.policy.should_replace(changes, changes.format_error(str(directory))):
            log_info(f"{name} is trained again: {changes}")
            return True
        is_forced = self.policy is StaleWorkPolicy.FORCE and name in replaceable
        return is_forced and directory == self.get_final_directory(name)

    def _initialize_directory(self, name: str) -> None:
        directory, folds = self.get_current_directory(name), get_fold_names(self.recipe, name)
        if is_finished(directory) and read_record(directory):
            directory = self.get_replacement_directory(name)
        self.output.clear(directory)
        self.output.claim(_list_model_files(directory, folds))
        write_started_record(directory, name, folds, self.compute_signature(name).to_record())

    def prepare_directories(self, names: Collection[str], replaceable: Collection[str]) -> bool:
        """Give each model of `names` a training directory. If any check fails, no directory is changed.

        `replaceable` names the models of the output's finished result, which --force retrains. Returns whether any
        model remains to be trained or installed.
        """
        self._reject_other_recipes(trains_all_models=len(names) == len(self.recipe.models))
        for name in self.recipe.models:
            if name not in names:
                self._require_unchanged(name)
        restarted_names = [name for name in names if self._should_restart(name, replaceable)]
        for name in names:
            if name in restarted_names:
                self._initialize_directory(name)
            elif is_finished(self.get_current_directory(name)):
                log_info(f"{name} is already trained")
        directories = {self.get_current_directory(name): self.get_final_directory(name) for name in names}
        return any(current != final or not is_finished(final) for current, final in directories.items())


def is_fusion_current(run_directory: Path, recipe: Recipe, policy: StaleWorkPolicy) -> bool:
    """Whether to keep the fusion and the scores of a finished run whose models are up to date.

    Raises a UserError if they differ from those of `recipe`, and `policy` neither keeps nor replaces them.
    """
    if _should_replace_damaged(run_directory, policy, "Add --retrain for the latter; the models' weights are kept."):
        return False
    run = Run(run_directory)
    stored_recipe = run.read_recipe()
    before, after = (version.fusion.model_dump() | {"--final": version.final} for version in (stored_recipe, recipe))
    code_changes = describe_code_changes(run.read_held_out().code, hash_held_out_code(stored_recipe))
    changes = Changes(describe_changes(before, after), code_changes)
    alternative = "choose another --out" if changes.settings else "--keep to print its stored scores"
    return not policy.should_replace(
        changes,
        f"{run_directory} was fused and scored in another way: {changes}. Add --retrain to fuse and score its weights"
        f" again, or {alternative}.",
    )


def list_recorded_model_files(parent: Path) -> list[Path]:
    """The files of the model directories in `parent`. A copy under another name than its model's is the user's."""
    files = []
    for directory in sorted(parent.glob("*/")):
        if (record := read_record(directory)) and record.model in ("", directory.name):
            files += _list_model_files(directory, migrations.list_possible_folds(record))
    return files


def list_recorded_run_files(directory: Path) -> list[Path]:
    """The files that the manifests and records of a run directory list."""
    if read_record(directory):  # a model's directory
        return []
    names = [MANIFEST_FILE, *manifest.files] if (manifest := find_manifest(directory)) else []
    return [
        *(resolve_listed_path(directory, name) for name in names),
        *list_recorded_model_files(directory / MODELS),
        *list_recorded_model_files(directory / REPLACEMENT / MODELS),
    ]


def open_run_output(directory: Path) -> AbstractContextManager[OutputDirectory]:
    """Lock `directory` as the output of a command that writes a run."""
    return open_output_directory(directory, "a run", list_recorded_run_files)
