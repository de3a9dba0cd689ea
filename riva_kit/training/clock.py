"""The training clock. It excludes time in which the process is suspended, and is restored from checkpoints."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from riva_kit.utils.timing import get_active_seconds


class Paused(Exception):
    """Training has saved a checkpoint and stopped. Another kernel or another device resumes from it."""


@dataclass
class Clock:
    budget: float  # active seconds
    pause_timestamp: float = math.inf  # a time.time(), since Kaggle's session limit is in wall-clock time
    start_time: float = field(default_factory=get_active_seconds)
    pause_elapsed: float = math.inf  # the value of `elapsed` at which another fold needs this device
    stop_file: Path | None = None  # is created when another fold fails

    @property
    def elapsed(self) -> float:
        return get_active_seconds() - self.start_time

    @property
    def left(self) -> float:
        return self.budget - self.elapsed

    def set_elapsed(self, elapsed: float) -> None:
        """Restore `elapsed` from a checkpoint, so that the restart's own duration is not counted."""
        self.start_time = get_active_seconds() - elapsed

    def must_pause(self, within: float = 0.0) -> bool:
        """Whether training must save a checkpoint and raise `Paused`, now or in the next `within` seconds."""
        is_due = time.time() + within >= self.pause_timestamp or self.elapsed + within >= self.pause_elapsed
        return is_due or (self.stop_file is not None and self.stop_file.exists())
