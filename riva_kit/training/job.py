"""The argument of every kind's `train` method, and its checkpoint file."""

import io
import shutil
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from riva_kit.data.dataset import Dataset
from riva_kit.data.fields import Fields
from riva_kit.messages import UserError, format_count, log_info
from riva_kit.training.clock import Clock
from riva_kit.training.log import TrainingLog
from riva_kit.training.weights import Geometry, Weights, load_initial_weights
from riva_kit.utils.files import write_bytes

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
SHARED_BYTES_PER_WORKER = 250_000_000  # one loader worker's prefetched batches, with headroom for a second fold's


def _read_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # Unpickling a corrupt file can raise any exception type.
        raise UserError(
            f"The checkpoint {path} is damaged. Delete it to restart this fold; finished folds and models are kept."
        ) from error


def read_elapsed_seconds(path: Path) -> float:
    """Return a checkpoint's training time without loading its tensors, or 0 if the file does not exist."""
    return _read_checkpoint(path, mmap=True)["elapsed"] if path.exists() else 0.0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    log: TrainingLog

    def save(self, state: dict[str, Any]) -> None:
        """Write `state` atomically. It may contain tensors, numbers, strings, lists and dicts."""
        buffer = io.BytesIO()  # torch's file writer hides the cause of a failure, such as a full disk.
        torch.save(state | {"elapsed": self.log.clock.elapsed, "history": self.log.history}, buffer)
        write_bytes(self.path, buffer.getbuffer())

    def load(self) -> dict[str, Any] | None:
        """Return the last saved state and restore the clock and the log, or return None if there is no checkpoint."""
        if not self.path.exists():
            return None
        state = _read_checkpoint(self.path)
        self.log.clock.set_elapsed(state["elapsed"])
        self.log.history = state.get("history", [])
        return state


@dataclass(frozen=True)
class Job:
    """The training of one model on one fold."""

    label: str  # for messages and progress bars
    train: Fields
    held_out: Fields  # the fields that the model is scored on; empty in a final run
    dataset: Dataset
    geometry: Geometry
    clock: Clock
    log: TrainingLog
    checkpoint: Checkpoint
    device: torch.device
    threads: int
    scratch: Path  # an empty temporary directory
    models: dict[str, Any] = field(default_factory=dict)  # the trained dependencies of this model, from the same fold
    start: Weights | None = None  # the weights to fine-tune, which may have another class count
    sipakmed: Path | None = None
    smoke: bool = False

    def load_start(self, network: torch.nn.Module) -> None:
        """Load the weights of `start` into `network`, unless `start` is None."""
        if self.start:
            load_initial_weights(network, self.start, self.geometry.class_count, self.label)

    def log_overtime(self, completed: int, minimum: int, unit: str = "step") -> None:
        """Log that the time budget expired after `completed` units, and that training continues to `minimum`."""
        log_info(
            f"{self.label}: the time budget expired after {format_count(completed, unit)}, which is below"
            f" the minimum, so training continues to {minimum}"
        )

    @cached_property
    def worker_count(self) -> int:
        """The number of data loader processes. It is 0 on a CPU, where they would compete with the network."""
        if self.device.type != "cuda" or sys.platform != "linux":  # Only forked workers share the decoded fields.
            return 0
        # Workers pass their batches through shared memory, and crash when it is full.
        free_bytes = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free if SHARED_MEMORY_DIRECTORY.is_dir() else 0
        worker_count = min(self.threads, free_bytes // SHARED_BYTES_PER_WORKER)
        if worker_count < self.threads:
            log_info(
                f"{self.label}: {SHARED_MEMORY_DIRECTORY} has only {free_bytes / 1e6:.0f} MB free, so the data loader"
                f" uses {format_count(worker_count, 'worker')} and may be slower"
            )
        return worker_count
