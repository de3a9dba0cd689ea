"""The kernel that trains one model, or several that share its GPUs."""

import os
import shutil
import tempfile
import traceback
from pathlib import Path

import torch

from riva_kit.kaggle.kernel.mounts import find_input
from riva_kit.kaggle.kernel.startup import find_mounted_weights, kernel_context
from riva_kit.kaggle.settings import (
    RESUME_SUFFIX,
    START_FILENAME,
    START_SUFFIX,
    KernelSettings,
    get_model_output_directory,
)
from riva_kit.messages import UserError, log_info
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store.manifest import (
    PAUSED_FILE,
    STARTED_FILE,
    PausedManifest,
    copy_model,
    is_finished,
    list_fold_files,
)
from riva_kit.runs.train.data_sources import TrainingInputs, prepare_inputs
from riva_kit.runs.train.folds import ModelTraining, get_training_devices, train_models
from riva_kit.training.clock import Paused
from riva_kit.utils.files import link_or_copy


def run_training_kernel(kernel_name: str) -> None:
    """Write each model's directory to the output: its weights and manifest, or its checkpoints and PAUSED_FILE."""
    with kernel_context(kernel_name) as (settings, output_directory):
        names = settings.get_trained_models(kernel_name)
        inputs = _prepare_mounted_inputs(settings, kernel_name)
        directories = {name: find_mounted_weights(settings, name) for name in settings.get_loaded_models(kernel_name)}
        directories |= {name: get_model_output_directory(name, kernel_name, output_directory) for name in names}
        trainings = [
            ModelTraining.from_inputs(inputs, name, settings.signatures[name], directories.__getitem__)
            for name in names
        ]
        for training in trainings:
            _restore_saved_work(settings, training)

        devices = get_training_devices(inputs.recipe)
        pause_timestamp = float(os.environ["RIVA_KERNEL_STARTED"]) + 60 * settings.get_pause_minutes(kernel_name)
        # The minutes count from the start of the process, excluding the downloads.
        failure = _try_training(trainings, devices, inputs.download_seconds, pause_timestamp)
        for training in trainings:
            if not is_finished(training.directory):
                _write_paused_manifest(settings, training, devices, failure)
        for training in trainings:
            if settings.publish and is_finished(training.directory):
                publish_weights(settings, training.name, training.directory)


def _prepare_mounted_inputs(settings: KernelSettings, kernel_name: str) -> TrainingInputs:
    """Point the recipe's paths at the mounted datasets, and read the inputs of the kernel's models."""
    names = settings.get_trained_models(kernel_name)
    mounts = {dataset: find_input(dataset) for dataset in settings.get_external_datasets(names)}
    paths = {dataset: str(directory) for dataset, directory in mounts.items()}
    recipe = _mount_start_weights(settings, names)
    return prepare_inputs(
        recipe.update_sources(lambda _, source: {"folder": paths.get(str(source.dataset))}),
        names,
        find_input(settings.train_competition),
        mounts.get(settings.sipakmed),
        test_directory=find_input(settings.competition) if any(map(settings.needs_test_images, names)) else None,
        test_folder=settings.test_folder,
        in_kernel=True,
    )


def _mount_start_weights(settings: KernelSettings, names: list[str]) -> Recipe:
    """The recipe, with a local copy of each of these models' uploaded starting weights."""
    models = dict(settings.recipe.models)
    for name in {*names} & {*settings.starts}:
        key, start_file = models[name].start_key, Path(tempfile.mkdtemp(), "start.pt")
        if getattr(models[name], key) == START_FILENAME:  # Otherwise the notebook was edited to name other weights.
            shutil.copyfile(find_input(settings.get_dataset_slug(name, START_SUFFIX)) / START_FILENAME, start_file)
            models[name] = models[name].model_copy(update={key: str(start_file)})
    return settings.recipe.model_copy(update={"models": models})


def _list_saved_work(directory: Path, training: ModelTraining) -> list[Path]:
    """The finished folds and the checkpoints in `directory`."""
    return [path for path in list_fold_files(directory, training.fold_names) if path.exists()]


def _restore_saved_work(settings: KernelSettings, training: ModelTraining) -> None:
    if training.name in settings.resumed:
        mount = find_input(settings.get_dataset_slug(training.name, RESUME_SUFFIX))
        for path in [mount / STARTED_FILE, *_list_saved_work(mount, training)]:
            link_or_copy(path, training.directory / path.name)
    (training.directory / PAUSED_FILE).unlink(missing_ok=True)


def _try_training(
    trainings: list[ModelTraining], devices: list[torch.device], start_time: float, pause_timestamp: float
) -> str | None:
    """Train until done or paused, and return the cause if it fails.

    Kaggle may drop the output of a kernel that exits with an error, so an error is raised only if nothing is saved.
    """
    try:
        train_models(trainings, devices, start_time, pause_timestamp)
    except Paused:
        pass
    except Exception as error:
        if not any(_list_saved_work(training.directory, training) for training in trainings):
            raise
        if not isinstance(error, UserError):
            traceback.print_exc()
        failure = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        log_info(f"error: {failure}")
        return failure
    return None


def _write_paused_manifest(
    settings: KernelSettings, training: ModelTraining, devices: list[torch.device], failure: str | None
) -> None:
    seconds_left = [fold.remaining_seconds for fold in training.list_unfinished_folds(devices)]
    files = [training.directory / STARTED_FILE, *_list_saved_work(training.directory, training)]
    record = settings.signatures[training.name].to_record().model_dump()
    PausedManifest(**record, seconds_left=seconds_left, failure=failure).write(training.directory, files)
    log_info(f"{training.name} is not finished. The next kernel resumes from what this one saved.")


def publish_weights(settings: KernelSettings, name: str, directory: Path) -> None:
    """Upload the model `name` from `directory` as a private dataset, for people who work only in Kaggle's editor."""
    import kagglehub  # in Kaggle's image, and authenticated there

    with tempfile.TemporaryDirectory() as upload_directory:
        copy_model(directory, Path(upload_directory))
        slug, signature = settings.get_dataset_slug(name), settings.signatures[name]
        kagglehub.dataset_upload(slug, upload_directory, version_notes=signature.key)
