"""Reading the formats of earlier releases. No other module branches on a format version.

- Format 1 (0.2.0): a model's record has only a hash of its settings, and no code hashes. A run has no dataset.toml,
  no held-out.csv and no stored view counts. The Kaggle journal lists no work.
- Format 2 (0.3.0) records no training fields. Format 3 (0.4.0) records short hashes of their pixels.
- Every other key that a later format added has a default in its pydantic model.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from riva_kit.data.boxes import IMAGE
from riva_kit.data.check import Data
from riva_kit.data.dataset import RIVA, Dataset
from riva_kit.data.leaks import Exposure
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store.manifest import ModelRecord, SignatureRecord, is_finished, read_manifest, read_model_manifest
from riva_kit.runs.store.partitions import NO_FOLD, get_fold_names, get_partitions
from riva_kit.utils.files import compute_digest

if TYPE_CHECKING:
    from riva_kit.runs.store.run import Run
    from riva_kit.runs.store.signature import Signature

# The optional settings that format 1 hashed even at their default values.
FORMAT_1_OPTIONAL_KEYS = {"seed", "pretrained", "steps", "optimiser", "noise", "frozen_layers", "pretrain_on"}
FORMAT_1_MAX_FOLDS = 20
# In a fold's details: the short hashes of its training images, and those of its starting weights' training images.
FORMAT_3_EXPOSURE_KEYS = ("trained_on", "seen_before")
# Records of formats 1 to 3 lack these settings, and match any value of them.
FORMAT_4_SETTINGS = {"min_steps", "min_epochs", "min_probe_crops"}


def compute_format_1_key(recipe: Recipe, name: str, settings: dict[str, Any], default_keys: Collection[str]) -> str:
    """The hash that format 1 stored for the model `name`, or "" if it could not express `recipe`.

    `settings` is the model's section. A later setting is omitted if it is in `default_keys`.
    """
    if recipe.trains_on_all_fields or recipe.extra:
        return ""
    hashed = {key: value for key, value in settings.items() if key not in default_keys or key in FORMAT_1_OPTIONAL_KEYS}
    folds = recipe.folds.model_dump() if recipe.models[name].has_folds else None
    return compute_digest([hashed, folds, recipe.smoke, 1])


def describe_format_1_settings(record: SignatureRecord, format_1_key: str) -> list[str]:
    """The changes of settings since a `record` that has no `settings`."""
    return [] if record.key and record.key == format_1_key else ["its recipe section or its folds differ"]


def describe_format_1_code() -> list[str]:
    """The changes of code since a record that has no `code`."""
    return ["it is from riva-kit 0.2.0 or earlier"]


def list_possible_folds(record: ModelRecord) -> list[str]:
    """The folds of `record`. An unfinished model of format 1 listed none, and may have any."""
    return record.folds or [NO_FOLD, *(f"fold{index}" for index in range(FORMAT_1_MAX_FOLDS))]


def _is_format_1(run: "Run") -> bool:
    return is_finished(run.root) and read_manifest(run.root, verify=False).format == 1


def recover_dataset(run: "Run") -> Dataset | None:
    """RIVA's classes and the first model's box size for a run of format 1; None for a later one."""
    if not _is_format_1(run):
        return None
    model = next(iter((recipe := run.read_recipe()).models))
    return replace(RIVA, box_size=tuple(run.read_details(model, get_fold_names(recipe, model)[0])["box_size"]))


def find_held_out_cells(run: "Run") -> Path | None:
    """The truth file, in which a run of format 1 kept all held-out cells; None for a later one."""
    return run.truth_file if _is_format_1(run) else None


def migrate_truth(truth: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
    """The cells of the fields in `predictions`. The truth file of format 1 also has those of unscored fields."""
    return truth[truth[IMAGE].isin(predictions[IMAGE])]


def migrate_held_out(run: "Run", stored: dict[str, Any]) -> dict[str, Any]:
    """The content of `run.held_out_file`, with "views". Format 1 stored a maximum in each fold's details instead."""
    if not _is_format_1(run):
        return stored
    recipe = run.read_recipe()

    def get_view_count(model: str, fold: str) -> int:
        requested = recipe.get_view_count(model)
        return min(requested, run.read_details(model, fold).get("most_views", requested))

    views = {
        model: {fold: get_view_count(model, fold) for fold in get_fold_names(recipe, model)} for model in recipe.models
    }
    return stored | {"views": views}


def recover_exposure(run: "Run", recipe: Recipe, model: str, fold: str, data: Data | None) -> Exposure:
    """The exposure of a fold of format 1, 2 or 3, with the identities of those training fields that `data` holds."""
    details = run.read_details(model, fold)
    if FORMAT_3_EXPOSURE_KEYS[0] in details:
        short_hashes = tuple(short_hash for key in FORMAT_3_EXPOSURE_KEYS for short_hash in details[key])
        return Exposure(short_hashes=short_hashes).resolve_hashes(data.identities.values() if data else [])
    if data and read_model_manifest(run.get_model_directory(model), verify=False).data == data.fingerprint:
        return data.get_exposure(get_partitions(recipe, model, data)[fold].train)
    return Exposure(has_unknown_fields=True)


def recover_journal_work(push_keys: Iterable[str], model: str, signature: "Signature") -> dict[str, SignatureRecord]:
    """A record for each work id of `model` in a journal's `push_keys`, since a journal of format 1 lists no work.

    An id is a hash, so only that of the current `signature` is recognised. Any other gets an empty record.
    """
    inputs = [signature.settings[key] for key in ("the training competition", "--sipakmed")]
    current_id = f"{model}-{compute_digest([signature.format_1_key, *inputs])}"
    work_ids = {match[1] for key in push_keys if (match := re.fullmatch(rf"({model}-[0-9a-f]{{16}})-\d+", key))}
    return {
        work_id: SignatureRecord(settings=signature.settings) if work_id == current_id else SignatureRecord()
        for work_id in sorted(work_ids)
    }
