"""Training models fold by fold, each into its own directory."""

import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from riva_kit.data.images import read_image_size
from riva_kit.data.leaks import Exposure
from riva_kit.messages import UserError, format_count, log_info
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.networks import load_network
from riva_kit.runs.store.exposure import EXPOSURE_KEY
from riva_kit.runs.store.manifest import (
    STARTED_FILE,
    ModelManifest,
    is_finished,
    list_weights_files,
    read_record,
    write_started_record,
)
from riva_kit.runs.store.partitions import Partition, get_fold_names, get_partitions, predicts_val
from riva_kit.runs.store.signature import Signature
from riva_kit.runs.train.data_sources import TrainingInputs
from riva_kit.runs.train.schedule import get_fold_seconds
from riva_kit.runs.train.training_fields import TrainingFields
from riva_kit.runs.train.workers import train_in_parallel
from riva_kit.training.clock import Clock, Paused
from riva_kit.training.job import Checkpoint, Job, read_elapsed_seconds
from riva_kit.training.log import TrainingLog
from riva_kit.training.precision import list_devices
from riva_kit.training.weights import (
    Geometry,
    Weights,
    deduplicate_fold_tensors,
    load_weights,
    save_weights,
    to_half_precision,
)
from riva_kit.utils.files import read_json, remove_partial_files
from riva_kit.utils.timing import get_active_seconds

MAX_THREADS = 16
FINALIZING_SECONDS = 8.0  # reserved for saving, reloading and fitting the fusion
MAX_FINALIZING_FRACTION = 0.1  # of a fold's time budget
MAX_SCORING_FRACTION = 0.25  # of a fold's time budget, reserved for predicting its held-out fields


def get_training_devices(recipe: Recipe) -> list[torch.device]:
    """Every GPU. Without one, a recipe below Kaggle size may ask for several workers on the CPU."""
    devices = list_devices()
    return devices * recipe.kaggle.devices if devices[0].type == "cpu" and recipe.size != "kaggle" else devices


def train_models(
    trainings: Sequence["ModelTraining"],
    devices: list[torch.device],
    start_time: float,
    pause_timestamp: float = math.inf,
) -> None:
    """Train or resume each model. A model whose folds are finished gets its manifest even if another model fails.

    The first fold's time budget counts from `start_time`, a get_active_seconds() value. Paused is raised once
    time.time() reaches `pause_timestamp`.
    """
    for training in trainings:
        training.mark_started()
    devices = devices[: sum(len(training.fold_names) for training in trainings)]
    folds = [fold for training in trainings for fold in training.list_unfinished_folds(devices, pause_timestamp)]
    try:
        if len(devices) > 1:
            train_in_parallel(folds, devices, pause_timestamp)
            return
        for index, fold in enumerate(folds):
            if index and time.time() >= pause_timestamp:  # The first fold always makes progress.
                raise Paused
            fold.train(devices[0], get_active_seconds() if index else start_time)
    finally:
        for training in trainings:
            training.write_manifest_if_complete()


@dataclass(frozen=True)
class ModelTraining:
    """The training of the model `name`."""

    inputs: TrainingInputs
    name: str
    signature: Signature  # with the hashes of the data
    directory: Path
    dependency_directories: dict[str, Path]

    @classmethod
    def from_inputs(
        cls, inputs: TrainingInputs, name: str, signature: Signature, get_directory: Callable[[str], Path]
    ) -> "ModelTraining":
        """`signature` need not have the data's hashes. `get_directory` locates this model and its dependencies."""
        hashes = {"data": inputs.data.fingerprint, "more_data": inputs.sources.compute_fingerprint(inputs.recipe, name)}
        directories = {dependency: get_directory(dependency) for dependency in inputs.recipe.get_dependencies(name)}
        return cls(inputs, name, signature.model_copy(update=hashes), get_directory(name), directories)

    @property
    def fold_names(self) -> list[str]:
        return get_fold_names(self.inputs.recipe, self.name)

    def mark_started(self) -> None:
        if (record := read_record(self.directory)) and (changes := self.signature.find_changes(record).settings):
            raise UserError(f"{self.directory} was trained with other settings or data: {', '.join(changes)}.")
        if not is_finished(self.directory):
            write_started_record(self.directory, self.name, self.fold_names, self.signature.to_record())
            remove_partial_files(self.directory)

    def list_unfinished_folds(
        self, devices: list[torch.device], pause_timestamp: float = math.inf
    ) -> list["FoldTraining"]:
        partitions = get_partitions(self.inputs.recipe, self.name, self.inputs.data)
        seconds = get_fold_seconds(self.inputs.recipe, self.name, len(devices))
        core_count = torch.get_num_threads() if devices[0].type == "cpu" else min(os.cpu_count() or 1, MAX_THREADS)
        thread_count = max(1, core_count // len(devices))
        folds = [
            FoldTraining(self, fold_name, partition, seconds, thread_count, pause_timestamp)
            for fold_name, partition in partitions.items()
        ]
        return [fold for fold in folds if not fold.is_finished]

    def write_manifest_if_complete(self) -> None:
        directory, fold_names = self.directory, self.fold_names
        details_files = [directory / f"{fold_name}.json" for fold_name in fold_names]
        if is_finished(directory) or not all(path.exists() for path in details_files):
            return
        deduplicate_fold_tensors([directory / fold_name for fold_name in fold_names])
        ModelManifest(
            model=self.name,
            **self.signature.to_record().model_dump(),
            synthetic=self.inputs.data.is_synthetic,
            pretrained_on=self.inputs.recipe.models[self.name].needs().pretraining,
            folds=fold_names,
            seconds=sum(read_json(path)["seconds"] for path in details_files),
        ).write(directory, [path for path in list_weights_files(directory, fold_names) if path.exists()])
        (directory / STARTED_FILE).unlink()


@dataclass(frozen=True)
class FoldTraining:
    """The training of one fold. It is pickled to send it to a worker process."""

    model: ModelTraining
    name: str
    partition: Partition
    budget_seconds: float
    thread_count: int
    pause_timestamp: float  # the time.time() at which a kernel saves its work for the next kernel

    @property
    def label(self) -> str:
        return self.model.name if len(self.model.fold_names) == 1 else f"{self.model.name} {self.name}"

    @property
    def checkpoint_file(self) -> Path:
        return self.model.directory / f"{self.name}.resume"

    @property
    def is_finished(self) -> bool:
        return (self.model.directory / f"{self.name}.json").exists()

    @property
    def remaining_seconds(self) -> float:
        return max(self.budget_seconds - read_elapsed_seconds(self.checkpoint_file), 1)

    def train(
        self,
        device: torch.device,
        start_time: float = 0.0,
        stop_file: Path | None = None,
        slice_seconds: float | None = None,
    ) -> None:
        """Train and save the weights, or raise Paused once `stop_file` exists or `slice_seconds` have passed.

        The time budget counts from `start_time`, a get_active_seconds() value; by default, from the process's start.
        """
        recipe = self.model.inputs.recipe
        config = recipe.models[self.model.name]
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.reset_peak_memory_stats(device)
        torch.set_num_threads(self.thread_count)
        fields = self._select_fields()
        reserved_seconds = self._compute_reserved_seconds(config.seconds_per_field * len(fields.held_out))
        clock = Clock(self.budget_seconds - reserved_seconds, self.pause_timestamp, start_time, stop_file=stop_file)
        if slice_seconds is not None:
            clock.pause_elapsed = self.budget_seconds - self.remaining_seconds + slice_seconds

        with tempfile.TemporaryDirectory(prefix="riva-") as scratch_directory:
            job = self._create_job(fields, device, clock, Path(scratch_directory))
            action = "resuming" if self.checkpoint_file.exists() else "training"
            log_info(f"{self.label}: {action}, {config.work_limit or format_count(self.budget_seconds / 60, 'minute')}")
            weights = config.train(job)

        state = to_half_precision(weights.state) if recipe.size == "kaggle" else weights.state
        details = weights.details | {"history": job.log.history, "usage": _measure_usage(job.log, device)}
        details[EXPOSURE_KEY] = asdict(self._get_exposure(fields))
        save_weights(self.model.directory / self.name, Weights(state, details), job.geometry, clock.elapsed)
        self.checkpoint_file.unlink(missing_ok=True)

    def _select_fields(self) -> TrainingFields:
        inputs, held_out = self.model.inputs, self.partition.held_out
        if predicts_val(inputs.recipe, self.model.name):
            held_out = held_out + inputs.data.val.exclude(held_out)
        return TrainingFields(self.label, self.partition.train, held_out, inputs)

    def _compute_reserved_seconds(self, scoring_seconds: float) -> float:
        """The part of the time budget that is left for predicting the held-out fields and finalizing the run."""
        finalizing_seconds = min(FINALIZING_SECONDS, MAX_FINALIZING_FRACTION * self.budget_seconds)
        return min(scoring_seconds, MAX_SCORING_FRACTION * self.budget_seconds) + finalizing_seconds

    def _create_job(self, fields: TrainingFields, device: torch.device, clock: Clock, scratch_directory: Path) -> Job:
        inputs, log = self.model.inputs, TrainingLog(clock)
        recipe, dataset = inputs.recipe, inputs.data.dataset
        config = recipe.models[self.model.name]
        dependencies = {
            name: load_network(recipe, name, directory, self.name, device)
            for name, directory in self.model.dependency_directories.items()
        }
        teachers = {name: {self.name: dependencies[name]} for name in recipe.get_teachers(self.model.name)}
        training_fields = fields.collect_fields(teachers, scratch_directory)
        field_size = int(statistics.median(max(read_image_size(path)) for path in self.partition.train.images.values()))
        (job_directory := scratch_directory / "job").mkdir()
        return Job(
            label=self.label,
            train=config.select_training_fields(training_fields, dataset, self.label),
            held_out=self.partition.held_out,
            dataset=dataset,
            geometry=Geometry(len(dataset.classes), dataset.resolved_box_size, field_size),
            clock=clock,
            log=log,
            checkpoint=Checkpoint(self.checkpoint_file, log),
            device=device,
            threads=self.thread_count,
            scratch=job_directory,
            models={name: dependencies[name].model for name in config.needs().models},
            start=self._load_initial_weights(),
            sipakmed=inputs.sources.sipakmed_directory,
            smoke=recipe.smoke,
        )

    def _load_initial_weights(self) -> Weights | None:
        """This fold's weights from the first round, or from the base run."""
        model, base_run = self.model, self.model.inputs.sources.base_run
        if (first_round_name := model.inputs.recipe.get_first_round_model(model.name)) != model.name:
            return load_weights(model.dependency_directories[first_round_name] / self.name)[0]
        return load_weights(base_run.get_weights_stem(model.name, self.name))[0] if base_run else None

    def _get_exposure(self, fields: TrainingFields) -> Exposure:
        """What these weights, and any that are fine-tuned from them, must not be scored on."""
        inputs, model_name = self.model.inputs, self.model.name
        exposure = fields.get_exposure(include_unlabelled=bool(inputs.recipe.get_teachers(model_name)))
        if base_run := inputs.sources.base_run:
            exposure |= base_run.read_exposure(inputs.recipe.get_first_round_model(model_name), self.name, inputs.data)
        return exposure


def _measure_usage(log: TrainingLog, device: torch.device) -> dict[str, Any]:
    """The speed of the last stage and the peak memory, from which a smoke run forecasts the full run."""
    ram_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu_bytes = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
    usage = {"peak_ram_gb": ram_bytes / 1e9, "peak_gpu_gb": gpu_bytes and gpu_bytes / 1e9}
    if stage := log.stage:
        usage |= {"steps_per_second": stage.steps_per_second, "steps_per_epoch": stage.steps_per_epoch}
        usage |= {"most_steps": stage.max_steps, "share_of_time": stage.time_fraction}
    return usage
