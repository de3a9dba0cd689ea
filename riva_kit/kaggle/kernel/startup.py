"""The start-up of every kernel: reading its settings, and checking its GPU and its inputs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import riva_kit
from riva_kit.kaggle.kernel.mounts import find_input, get_kaggle_root, hash_dataset
from riva_kit.kaggle.settings import START_FILENAME, KernelSettings
from riva_kit.messages import UserError, log_note, log_once
from riva_kit.recipes.schema import Recipe, validate_recipe
from riva_kit.runs.store.manifest import get_library_versions, is_finished, read_manifest, read_model_manifest
from riva_kit.runs.store.signature import Signature, get_model_settings
from riva_kit.utils.files import read_json

SETTINGS_FILE = Path(riva_kit.__file__).parents[1] / "settings.json"  # written by building/bootstrap.py


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise UserError("This kernel has no GPU. Choose the accelerator GPU T4 x2; it needs a verified phone.")
    try:
        (torch.ones(1, device="cuda") + 1).item()
    except RuntimeError as error:
        raise UserError(f"This torch cannot use the {torch.cuda.get_device_name()}. Choose GPU T4 x2.") from error


def _update_signature(built: Signature, recipe: Recipe, name: str) -> Signature:
    """Apply the user's edits of the first cell to the `built` signature. A start file keeps its hash from the build."""
    settings = {
        key: built.settings[key] if value == START_FILENAME else value
        for key, value in get_model_settings(recipe, name).items()
    }
    if settings == built.settings:
        return built
    return Signature(settings=settings, code=built.code, defaults=built.defaults)


def _read_settings() -> KernelSettings:
    stored = read_json(SETTINGS_FILE)
    recipe = validate_recipe(stored["recipe"], "The kernel's settings")
    settings = KernelSettings.model_validate(stored | {"recipe": recipe})
    signatures = {name: _update_signature(built, recipe, name) for name, built in settings.signatures.items()}
    return settings.model_copy(update={"signatures": signatures})


def _check_mount(settings: KernelSettings, source: str) -> None:
    """Check that an input is attached, and that it is the published version.

    For the files that a manifest lists, its hashes are used. `find_mounted_weights` verifies those.
    """
    directory = find_input(source)
    if source in settings.contents:
        listed_hashes = read_manifest(directory, verify=False).files if is_finished(directory) else {}
        if hash_dataset(directory, listed_hashes) != settings.contents[source]:
            raise UserError(f"{source} is stale, partial or altered: it is not the version that was published.")


@contextmanager
def kernel_context(kernel_name: str) -> Iterator[tuple[KernelSettings, Path]]:
    """Yield the embedded settings and the output directory. A UserError exits with one line at the end of the log."""
    log_once(" ".join(f"{library}={version}" for library, version in get_library_versions().items()))
    try:
        settings = _read_settings()
        if settings.recipe.size == "kaggle":
            _require_gpu()
        for source in [*settings.get_competition_sources(kernel_name), *settings.get_dataset_sources(kernel_name)]:
            _check_mount(settings, source)
        yield settings, get_kaggle_root() / "working"
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def find_mounted_weights(settings: KernelSettings, name: str) -> Path:
    """The directory of the weights dataset of the model `name`, checked against its hashes and its signature."""
    dataset = settings.get_dataset_slug(name)
    changes = settings.signatures[name].find_changes(read_model_manifest(find_input(dataset)))
    if changes.settings:
        raise UserError(
            f"{dataset} is stale: it was trained with other settings ({changes}). Run {name}'s kernel again."
        )
    if changes:
        log_note(f"{dataset} is used as it is, though {changes}. Run {name}'s kernel again to renew it.")
    return find_input(dataset)
