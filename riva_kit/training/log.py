"""A fold's training history: each loss term, the learning rate and the speed."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from riva_kit.training.clock import Clock

ENTRY_SPACING = 0.03  # as a fraction of the current step, which gives about 250 entries for 20,000 steps
LossValues = dict[str, float]  # the terms of a loss, by name


def to_loss_terms[T](loss: T | dict[str, T]) -> dict[str, T]:
    """Return `loss` as named terms. A scalar becomes the single term "loss"."""
    return loss if isinstance(loss, dict) else {"loss": loss}


@dataclass
class Stage:
    """A training phase with one type of step, such as pretraining. Its speed covers only the current process."""

    name: str
    steps_per_epoch: float
    max_steps: int
    time_fraction: float  # of the fold's budget
    interval_start: tuple[int, float]  # `step_count` and the time at the last history entry
    interval_speed: float = 0.0
    step_count: int = 0
    first_step_time: float = 0.0
    last_step_time: float = 0.0

    def measure_interval_speed(self) -> float:
        """Return the steps per second since the last call, or the previous value if no step has been counted since."""
        step_count, seconds = self.step_count - self.interval_start[0], self.last_step_time - self.interval_start[1]
        if step_count and seconds > 0:
            self.interval_start = (self.step_count, self.last_step_time)
            self.interval_speed = round(step_count / seconds, 3)
        return self.interval_speed

    @property
    def steps_per_second(self) -> float:
        return (self.step_count - 1) / (self.last_step_time - self.first_step_time) if self.step_count > 1 else 0.0


@dataclass
class TrainingLog:
    clock: Clock
    history: list[dict[str, Any]] = field(default_factory=list)
    stage: Stage | None = None
    pending_losses: list[LossValues] = field(default_factory=list)  # since the last history entry

    def begin(self, stage: str, steps_per_epoch: float, most_steps: int, time_fraction: float = 1.0) -> None:
        """Start a stage of at most `most_steps` steps, which gets `time_fraction` of the fold's budget."""
        self.stage = Stage(stage, steps_per_epoch, most_steps, time_fraction, interval_start=(0, self.clock.elapsed))
        self.pending_losses = []

    def count_step(self) -> None:
        assert self.stage is not None
        self.stage.step_count += 1
        self.stage.last_step_time = self.clock.elapsed
        if self.stage.step_count == 1:
            self.stage.first_step_time = self.stage.last_step_time

    def record_loss(self, step: int, terms: LossValues, learning_rate: float) -> None:
        """Buffer `terms`. A history entry has the mean of each term, and the speed, since the previous entry."""
        assert self.stage is not None
        self.pending_losses.append(terms)
        if len(self.pending_losses) > ENTRY_SPACING * step:
            means = {name: statistics.fmean(loss[name] for loss in self.pending_losses) for name in terms}
            entry = {"stage": self.stage.name, "step": step, "seconds": round(self.clock.elapsed, 1)}
            entry |= {"loss": sum(means.values()), "terms": means, "learning_rate": learning_rate}
            self.history.append(entry | {"steps_per_second": self.stage.measure_interval_speed()})
            self.pending_losses = []

    def record(self, step: int, loss: float | LossValues, learning_rate: float) -> None:
        """Count a step and record its loss, which is a scalar or a dict of the terms that sum to it."""
        self.count_step()
        self.record_loss(step, to_loss_terms(loss), learning_rate)
