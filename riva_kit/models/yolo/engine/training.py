"""Training one of the paper's three models (section 3.3)."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ultralytics.nn.tasks import DetectionModel

from riva_kit.data import sipakmed
from riva_kit.data.fields import Fields
from riva_kit.models._config import select_classified
from riva_kit.models.yolo import YoloConfig
from riva_kit.models.yolo.engine.detector import restore_model
from riva_kit.models.yolo.engine.start import load_start_model
from riva_kit.models.yolo.engine.trainers import ClockedTrainer, LossWeightedTrainer, Stage, WeightedSamplingTrainer
from riva_kit.models.yolo.export import VARIANT_COUNT, export_fields
from riva_kit.training.job import Job
from riva_kit.training.weights import Weights

TRAINERS = {"loss": LossWeightedTrainer, "transfer": ClockedTrainer, "sampling": WeightedSamplingTrainer}


def create_stage(
    config: YoloConfig,
    job: Job,
    name: str,
    fields: Fields,
    class_names: Sequence[str],
    start_model: DetectionModel,
    deadline: float,
    checkpoint: dict[str, Any] | None = None,
) -> Stage:
    """Export `fields`, and return the stage `name` ("pretraining" or "training") with its Ultralytics settings."""
    directory = Path(tempfile.mkdtemp(dir=job.scratch))
    is_main_stage = name == "training"
    follows_pretraining = is_main_stage and config.strategy == "transfer"
    train_path = export_fields(fields, directory / "train", config.image_size, is_main_stage, config.seed)
    selects_best_epoch = is_main_stage and config.keep == "best" and len(job.held_out) > 0
    # Ultralytics builds a validation loader even with val=False.
    val_path = export_fields(job.held_out, directory / "val", config.image_size) if selects_best_epoch else train_path
    overrides = {
        "model": "given-by-the-kit.yaml",
        "save_dir": str(directory / "run"),
        "device": str(job.device),
        "workers": job.worker_count,
        "imgsz": config.image_size,
        "epochs": config.epochs,
        "batch": config.batch,
        "nbs": config.nominal_batch,
        "optimizer": config.optimiser,
        "lr0": config.learning_rate,
        "freeze": config.frozen_layers if follows_pretraining else None,
        "seed": config.seed + (checkpoint["epochs_done"] if checkpoint else 0),  # new samples after resuming
        "val": selects_best_epoch,
        "augmentations": [],  # Otherwise Albumentations adds blur and more wherever it happens to be installed.
        "amp": False,
        "deterministic": False,
        "plots": False,
    }
    if config.optimiser == "AdamW":
        overrides |= {"momentum": 0.9, "warmup_bias_lr": 0.0}  # as Ultralytics sets them when it picks AdamW itself
    data = {"train": train_path, "val": val_path, "names": dict(enumerate(class_names)), "nc": len(class_names)}
    data |= {"channels": 3, "noise": config.noise if is_main_stage else 0, "seed": config.seed}
    time_fraction = 1 - config.pretrain_share if follows_pretraining else deadline / job.clock.budget
    image_count = len(fields) * (VARIANT_COUNT if is_main_stage else 1)
    min_epochs = 0 if job.smoke else min(config.min_epochs, config.epochs)
    return Stage(name, data, image_count, start_model, deadline, time_fraction, min_epochs, overrides, checkpoint)


def _pretrain_model(
    config: YoloConfig, job: Job, start_model: DetectionModel, checkpoint: dict[str, Any] | None
) -> DetectionModel:
    classified = select_classified(job.train, job.geometry.class_count)
    fields = sipakmed.read_pretraining_fields(config.pretrain_on, job.sipakmed, classified, job.scratch)
    deadline = job.clock.budget * config.pretrain_share
    stage = create_stage(config, job, "pretraining", fields, sipakmed.CLASSES, start_model, deadline, checkpoint)
    trainer = ClockedTrainer(job, stage)
    trainer.train()
    return trainer.ema.ema


def train_model(config: YoloConfig, job: Job) -> Weights:
    start_model = restore_model(job.start) if job.start else load_start_model(config, job.geometry.class_count)
    checkpoint = job.checkpoint.load()
    if config.strategy == "transfer" and not job.start and (checkpoint is None or checkpoint["stage"] == "pretraining"):
        start_model, checkpoint = _pretrain_model(config, job, start_model, checkpoint), None
    architecture = {key: value for key, value in start_model.yaml.items() if key != "yaml_file"}
    stage = create_stage(
        config, job, "training", job.train, job.dataset.names, start_model, job.clock.budget, checkpoint
    )
    trainer = TRAINERS[config.strategy](job, stage)
    trainer.train()
    details = {"architecture": architecture | {"nc": job.geometry.class_count}, "epochs": trainer.completed_epochs}
    return Weights(trainer.kept_state, details)
