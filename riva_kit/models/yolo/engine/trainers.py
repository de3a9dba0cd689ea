"""Ultralytics' trainer on the kit's clock and checkpoints, and a subclass for each of the paper's strategies."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from ultralytics.data.dataset import YOLODataset
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel

from riva_kit.messages import UserError, log_info
from riva_kit.models.yolo.engine.datasets import TrainingDataset, WeightedDataset
from riva_kit.models.yolo.engine.loss import compute_loss_weights, create_criterion
from riva_kit.training.clock import Paused
from riva_kit.training.job import Job
from riva_kit.training.recovery import LossGuard
from riva_kit.training.threads import ThreadLimiter
from riva_kit.training.weights import State
from riva_kit.utils.progress import create_percent_bar


@dataclass(frozen=True)
class Stage:
    """One stage of training: pretraining on SIPaKMeD, or training on the competition's fields."""

    name: str
    data: dict[str, Any]  # what Ultralytics would read from a dataset's YAML
    image_count: int
    start_model: DetectionModel
    deadline: float  # in elapsed seconds on the job's clock
    time_fraction: float
    min_epochs: int
    overrides: dict[str, Any]
    checkpoint: dict[str, Any] | None = None


class ClockedTrainer(DetectionTrainer):
    """Ultralytics' `time=` breaks on resume, and its checkpoints are pickles that are not written atomically."""

    dataset_class: type[TrainingDataset] = TrainingDataset
    best_fitness: float | None

    def __init__(self, job: Job, stage: Stage) -> None:
        self.job, self.stage = job, stage
        self.kept_state: State = {}
        self.completed_epochs, self.is_overtime = 0, False
        self.training_dataset: TrainingDataset | None = None
        super().__init__(overrides=stage.overrides)
        torch.set_num_threads(job.threads)  # Ultralytics leaves a core idle.
        self.progress_bar = create_percent_bar(f"{job.label} {stage.name}")
        hooks: dict[str, Callable[[Any], None]] = {
            "on_train_epoch_start": ClockedTrainer._start_epoch,
            "on_train_batch_end": ClockedTrainer._end_batch,
            "on_fit_epoch_end": ClockedTrainer._plan_epochs,
        }
        for event, hook in hooks.items():
            self.add_callback(event, hook)

    def train(self) -> None:
        with ThreadLimiter() as self.thread_limiter:
            super().train()

    def get_dataset(self) -> dict[str, Any]:
        return self.stage.data  # The base method downloads a font.

    def setup_model(self) -> None:
        self.model = self.get_model(copy.deepcopy(self.stage.start_model.yaml), self.stage.start_model, verbose=False)

    def _setup_train(self) -> None:
        super()._setup_train()
        self.model.to(memory_format=torch.channels_last)
        self.loss_guard = LossGuard(self.model, self.job.label)
        if self.train_loader.dataset.has_unclassified:
            self.model.criterion = create_criterion(self.model)
        if len(self.train_loader.dataset) != self.stage.image_count:
            raise UserError("Ultralytics rejected some training images. Each must be at least 10 x 10 pixels.")

    def _build_train_pipeline(self) -> None:
        """Ultralytics calls this again when memory runs out, with half the batch and twice the accumulation."""
        if self.training_dataset is not None:
            log_info(
                f"{self.job.label}: out of memory, so the epoch restarts with batch size {self.batch_size};"
                f" each step still accumulates {self.args.nbs} images"
            )
        super()._build_train_pipeline()
        batch_count = len(self.train_loader)
        self.step = self.completed_epochs * batch_count
        self.job.log.begin(self.stage.name, batch_count, self.args.epochs * batch_count, self.stage.time_fraction)

    def get_dataloader(self, *arguments: Any, **options: Any) -> DataLoader:
        """Forked workers share the decoded fields. With forkserver, Python 3.14's default, each would get a copy."""
        loader = super().get_dataloader(*arguments, **options)
        if loader.num_workers:
            loader.multiprocessing_context = "fork"
        return loader

    def build_dataset(self, img_path: str, mode: str = "train", batch: int = 1) -> YOLODataset:
        if mode != "train" and self.args.val:  # Without validation, the second loader is built but never read.
            return super().build_dataset(img_path, mode, batch)
        if self.training_dataset is None:
            self.training_dataset = self.dataset_class(img_path, batch, self.args, self.data)
        return self.training_dataset

    def resume_training(self, ckpt: None) -> None:
        # fp16 is enabled here because amp=True makes Ultralytics download a model for its self-test.
        self.amp = self.device.type == "cuda"
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.amp)
        if checkpoint := self.stage.checkpoint:
            for stateful, state in zip(self._list_stateful_objects(), checkpoint["states"], strict=True):
                stateful.load_state_dict(state)
            self.ema.updates = checkpoint["updates"]
            self.kept_state, self.best_fitness = checkpoint["kept"], checkpoint["best_fitness"]
            self.start_epoch = self.completed_epochs = checkpoint["epochs_done"]
            self.step = self.completed_epochs * len(self.train_loader)
            self.epochs = max(checkpoint["epochs"], self.start_epoch + 1)
            self.job.clock.set_elapsed(checkpoint["elapsed"])  # The fields have just been prepared a second time.

    def _list_stateful_objects(self) -> list[Any]:
        return [self.model, self.ema.ema, self.optimizer, self.scaler]

    def _start_epoch(self) -> None:
        self.epoch_start_time = self.job.clock.elapsed
        self.start_epoch = self.epoch  # Ultralytics recovers from an out-of-memory error only in `start_epoch`.

    def optimizer_step(self) -> None:
        if self.loss.isfinite():
            super().optimizer_step()

    def _check_loss(self) -> None:
        if self.loss_guard.check_loss(self.loss.item()):
            self.step += 1
            terms = {name.removesuffix("_loss"): term.item() for name, term in self.loss_items.items()}
            self.job.log.record(self.step, terms, self.optimizer.param_groups[0]["lr"])
        else:
            self.optimizer.zero_grad()

    def _end_batch(self) -> None:
        self._check_loss()
        self.thread_limiter.update()
        self.progress_bar.set_postfix_str(f"epoch {self.epoch + 1}/{self.epochs}", refresh=False)
        progress = max(self.job.clock.elapsed / max(self.stage.deadline, 1), self.epoch / self.args.epochs)
        self.progress_bar.update(min(int(100 * progress), 100) - self.progress_bar.n)
        self._stop_if_out_of_time()

    def _stop_if_out_of_time(self) -> None:
        """Training continues past its time budget until `min_epochs` are complete."""
        if self.job.clock.elapsed < self.stage.deadline:
            return
        if self.completed_epochs >= self.stage.min_epochs:
            self.stop = True
        elif not self.is_overtime:
            self.is_overtime = True
            self.job.log_overtime(self.completed_epochs, self.stage.min_epochs, "epoch")

    def _plan_epochs(self) -> None:
        """Fit the remaining epochs, and with them the learning rate's decay, to the time that is left."""
        epoch_seconds = self.job.clock.elapsed - self.epoch_start_time
        remaining_epochs = math.ceil((self.stage.deadline - self.job.clock.elapsed) / epoch_seconds - 0.25)
        self.epochs = min(
            self.args.epochs, max(self.completed_epochs + max(remaining_epochs, 1), self.stage.min_epochs)
        )
        self._stop_if_out_of_time()
        if not self.stop and self.job.clock.must_pause(within=epoch_seconds):
            raise Paused

    def validate(self) -> tuple[dict[str, float], float | None]:
        return super().validate() if self.args.val else ({}, None)

    def _handle_nan_recovery(self, epoch: int) -> bool:
        return False  # LossGuard has skipped any such step.

    def save_model(self) -> bool:
        self.completed_epochs = self.epoch + 1
        if self.fitness == self.best_fitness:  # Without validation both are None, and the last epoch is kept.
            self.kept_state = {key: value.cpu().clone() for key, value in self.ema.ema.state_dict().items()}
        if not self.stop:
            self.job.checkpoint.save(
                {
                    "stage": self.stage.name,
                    "states": [stateful.state_dict() for stateful in self._list_stateful_objects()],
                    "updates": self.ema.updates,
                    "kept": self.kept_state,
                    "best_fitness": None if self.best_fitness is None else float(self.best_fitness),
                    "epochs_done": self.completed_epochs,
                    "epochs": self.epochs,
                }
            )
        return True

    def final_eval(self) -> None:
        self.progress_bar.close()


class LossWeightedTrainer(ClockedTrainer):
    """Model 1: each class's column of the BCE loss is multiplied by its weight."""

    def set_class_weights(self) -> None:
        weights = compute_loss_weights(self.get_class_counts()[: self.data["nc"]])
        self.model.class_weights = torch.tensor(weights, dtype=torch.float32, device=self.device)


class WeightedSamplingTrainer(ClockedTrainer):
    """Model 3: training fields are sampled in proportion to their weight."""

    dataset_class = WeightedDataset
