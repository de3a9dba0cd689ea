"""Training folds in parallel, with one worker process per device.

multiprocessing is not used: CUDA cannot be forked, and the other start methods import a kernel's script again.
"""

import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from riva_kit.messages import UserError, log_info
from riva_kit.runs.train.schedule import TimeSlice, schedule_tasks
from riva_kit.training.clock import Paused
from riva_kit.utils import parent_watchdog
from riva_kit.utils.process import configure_process
from riva_kit.utils.timing import get_active_seconds

PAUSED_EXIT_CODE = 75
POLL_SECONDS = 0.1
# A worker has hung if it saves no checkpoint for this long after its time budget, or ignores a stop for this long.
HANG_TIMEOUT_SECONDS = 8 * 60
WORKER_SCRIPT = (
    f"from {parent_watchdog.__name__} import follow_parent; follow_parent();"
    f" from {configure_process.__module__} import configure_process; configure_process();"
    f" from {__name__} import run_worker; run_worker()"
)


class Fold(Protocol):
    """A picklable, resumable task. `folds.FoldTraining` implements it."""

    @property
    def label(self) -> str: ...
    @property
    def checkpoint_file(self) -> Path: ...
    @property
    def is_finished(self) -> bool: ...
    @property
    def remaining_seconds(self) -> float: ...
    def train(self, device: torch.device, *, stop_file: Path, slice_seconds: float | None) -> None: ...


def train_in_parallel(folds: Sequence[Fold], devices: list[torch.device], pause_timestamp: float) -> None:
    """Raises Paused if time.time() reached `pause_timestamp` first, and a UserError if a fold failed."""
    with tempfile.TemporaryDirectory(prefix="riva-") as scratch_directory:
        supervisor = Supervisor(folds, devices, Path(scratch_directory))
        supervisor.run_queues(pause_timestamp)
    if supervisor.failures:
        raise UserError(f"{' '.join(supervisor.failures)} Finished folds and checkpoints are kept.")
    if not all(fold.is_finished for fold in folds):
        raise Paused


def run_worker() -> None:
    """The entry point of a worker process, which reads its arguments from stdin."""
    fold, device, stop_file, slice_seconds, error_file = pickle.load(sys.stdin.buffer)
    try:
        fold.train(device, stop_file=stop_file, slice_seconds=slice_seconds)
    except Paused:
        sys.exit(PAUSED_EXIT_CODE)
    except UserError as error:
        error_file.write_text(str(error), encoding="utf-8")
        sys.exit(1)
    except Exception as error:
        error_file.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        raise


@dataclass
class Worker:
    fold: Fold
    process: subprocess.Popen
    error_file: Path
    deadline: float  # a get_active_seconds() value, which each new checkpoint extends
    stop_deadline: float = math.inf  # the get_active_seconds() value by which it must exit after a stop request
    checkpoint_mtime: float = 0.0

    def _extend_deadline(self) -> None:
        """A fold that exceeds its time budget to reach its minimum steps keeps saving checkpoints."""
        with suppress(FileNotFoundError):
            if (mtime := self.fold.checkpoint_file.stat().st_mtime) != self.checkpoint_mtime:
                self.checkpoint_mtime = mtime
                self.deadline = max(self.deadline, get_active_seconds() + HANG_TIMEOUT_SECONDS)

    def has_exited(self) -> bool:
        """A process that is past its deadline is killed first."""
        self._extend_deadline()
        if self.process.poll() is None and get_active_seconds() > min(self.deadline, self.stop_deadline):
            self.error_file.write_text("it stopped making progress, and was killed after a timeout", encoding="utf-8")
            self.kill_process()
        return self.process.poll() is not None

    def kill_process(self) -> None:
        self.process.kill()
        self.process.wait()

    def describe_failure(self) -> str | None:
        if self.process.returncode in (0, PAUSED_EXIT_CODE):
            return None
        cause = f"it exited with code {self.process.returncode}, perhaps for lack of RAM"
        if self.error_file.exists():
            cause = self.error_file.read_text(encoding="utf-8")
        return f"{self.fold.label} failed: {cause.removeprefix(f'{self.fold.label}: ').rstrip('.')}."


class Supervisor:
    """Runs each device's queue. After a failure or at the pause time, all workers save a checkpoint and exit."""

    def __init__(self, folds: Sequence[Fold], devices: list[torch.device], scratch_directory: Path) -> None:
        self.folds, self.devices = {fold.label: fold for fold in folds}, devices
        self.scratch_directory, self.stop_file = scratch_directory, scratch_directory / "stop"
        self.queues = schedule_tasks({fold.label: fold.remaining_seconds for fold in folds}, len(devices))
        self.workers: dict[int, Worker] = {}  # by device index
        self.failures: list[str] = []

    def run_queues(self, pause_timestamp: float) -> None:
        try:
            self._fill_idle_devices()  # Each device's first fold always makes progress.
            while self.workers:
                time.sleep(POLL_SECONDS)
                self._reap_workers()
                if self.queues and (self.failures or time.time() >= pause_timestamp):
                    self._request_stop()
                self._fill_idle_devices()
        finally:
            for worker in self.workers.values():
                worker.kill_process()

    def _can_start(self, time_slice: TimeSlice) -> bool:
        """The second slice of a fold waits for its first."""
        queued_first_slices = (other.task for queue in self.queues for other in queue if other.seconds is not None)
        blocked_tasks = [*(worker.fold.label for worker in self.workers.values()), *queued_first_slices]
        return time_slice.seconds is not None or time_slice.task not in blocked_tasks

    def _fill_idle_devices(self) -> None:
        for device_index, queue in enumerate(self.queues):
            while queue and device_index not in self.workers and self._can_start(queue[0]):
                time_slice = queue.pop(0)
                if not (fold := self.folds[time_slice.task]).is_finished:
                    self.workers[device_index] = self._start_worker(fold, device_index, time_slice.seconds)

    def _start_worker(self, fold: Fold, device_index: int, slice_seconds: float | None) -> Worker:
        error_file = self.scratch_directory / f"error-{device_index}"
        environment = os.environ | parent_watchdog.get_child_environment()
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        with tempfile.TemporaryFile() as arguments:
            pickle.dump((fold, self.devices[device_index], self.stop_file, slice_seconds, error_file), arguments)
            arguments.seek(0)
            process = subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], stdin=arguments, env=environment)
        return Worker(fold, process, error_file, get_active_seconds() + fold.remaining_seconds + HANG_TIMEOUT_SECONDS)

    def _reap_workers(self) -> None:
        for device_index, worker in list(self.workers.items()):
            if worker.has_exited():
                del self.workers[device_index]
                if failure := worker.describe_failure():
                    log_info(f"{failure} The other folds save their work and stop.")
                    self.failures.append(failure)

    def _request_stop(self) -> None:
        self.queues = []
        self.stop_file.touch()
        for worker in self.workers.values():
            worker.stop_deadline = get_active_seconds() + HANG_TIMEOUT_SECONDS
