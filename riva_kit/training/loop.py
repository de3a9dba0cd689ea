"""The training loop. Its schedule is driven by elapsed time as well as steps, so it completes on any machine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from riva_kit.training.clock import Paused
from riva_kit.training.job import Job
from riva_kit.training.loading import DrawSample, iterate_batches
from riva_kit.training.log import to_loss_terms
from riva_kit.training.precision import enable_autocast
from riva_kit.training.recovery import Batch, BatchSplitter, LossGuard, LossTerms
from riva_kit.training.threads import ThreadLimiter
from riva_kit.utils.progress import create_percent_bar

WARM_UP_FRACTION = 0.04  # of the schedule
WEIGHT_DECAY = 0.02
MAX_GRADIENT_NORM = 5.0
MIN_CHECKPOINT_COUNT, CHECKPOINT_SECONDS = 10, 120
SMOKE_MIN_STEPS = 10  # A smoke run only has to measure the speed.
LOSS_FLUSH_STEPS = 10  # Reading a loss synchronizes the CPU with the GPU, so losses are read in groups.


@dataclass(frozen=True)
class Schedule:
    """Training ends after `most_steps`, or earlier if the time budget has expired and `min_steps` are complete.

    The learning rate follows whichever limit ends training, so its decay completes on a machine of any speed.
    """

    batch: int
    most_steps: int
    min_steps: int = 1
    seed: int = 0

    def compute_progress(self, step: int, time_fraction: float) -> float:
        """Return the completed fraction of the schedule, given the used fraction of the time budget."""
        return max(min(time_fraction, step / self.min_steps), step / self.most_steps)


def compute_learning_rate_factor(progress: float) -> float:
    """Linear warm-up, the peak rate until `progress` is 1/3, and then linear decay."""
    return max(0.01, min(progress / WARM_UP_FRACTION, 1, 1.5 * (1 - progress)))


def _step_optimizer(network: nn.Module, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
    """The scaler skips a step whose gradient is not finite. With a fused optimizer, that needs no synchronization."""
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
    scaler.step(optimizer)
    scaler.update()


class LossBuffer:
    """Keeps losses on their device, and checks and logs them every LOSS_FLUSH_STEPS steps."""

    def __init__(self, network: nn.Module, job: Job) -> None:
        self.guard, self.log = LossGuard(network, job.label), job.log
        self.pending: list[tuple[int, LossTerms, float]] = []
        self.last_loss = 0.0

    def add(self, step: int, terms: LossTerms, learning_rate: float) -> None:
        self.log.count_step()
        self.pending.append((step, terms, learning_rate))
        if len(self.pending) >= LOSS_FLUSH_STEPS:
            self.flush()

    def flush(self) -> None:
        for step, terms, learning_rate in self.pending:
            values = {name: term.item() for name, term in terms.items()}
            self.last_loss = sum(values.values())
            if self.guard.check_loss(self.last_loss):
                self.log.record_loss(step, values, learning_rate)
        self.pending = []


def train_network(
    network: nn.Module,
    parameter_groups: list[dict[str, Any]],
    criterion: Callable[..., torch.Tensor | LossTerms],
    draw_sample: DrawSample,
    schedule: Schedule,
    job: Job,
) -> int:
    """Train `network` in place with AdamW, resuming from `job.checkpoint` if it exists. Returns the step count.

    Each of the optimizer's `parameter_groups` has its peak `lr`. `criterion` receives one batched tensor for each array
    that `draw_sample` returns. It returns the mean loss, or a dict of the terms that sum to it.
    """
    if job.smoke:
        schedule = replace(schedule, min_steps=min(schedule.min_steps, SMOKE_MIN_STEPS))
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=WEIGHT_DECAY, fused=True)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    scaler = torch.amp.GradScaler(job.device.type)
    components: list[Any] = [network, optimizer, scaler]
    step, start_time = 0, job.clock.elapsed
    if checkpoint := job.checkpoint.load():
        step, start_time = checkpoint["step"], checkpoint["began"]
        for component, state in zip(components, checkpoint["states"], strict=True):
            component.load_state_dict(state or component.state_dict())  # Formats 1 and 2 had no scaler on a CPU.
    budget_seconds = max(job.clock.budget - start_time, 1e-6)
    save_time, save_interval = job.clock.elapsed, min(CHECKPOINT_SECONDS, job.clock.budget / MIN_CHECKPOINT_COUNT)
    losses, splitter = LossBuffer(network, job), BatchSplitter(network, job.label)

    def accumulate_gradient(micro_batch: Batch, fraction: float) -> LossTerms:
        with enable_autocast(job.device):
            terms = {name: term * fraction for name, term in to_loss_terms(criterion(*micro_batch)).items()}
        scaler.scale(torch.stack([*terms.values()]).sum()).backward()
        return {name: term.detach() for name, term in terms.items()}

    torch.backends.cudnn.benchmark = True  # All batches have the same shape, so autotuning runs only once.
    job.log.begin("training", len(job.train.cells) / schedule.batch, schedule.most_steps)
    network.train()
    is_overtime = False
    with create_percent_bar(job.label) as progress_bar, ThreadLimiter() as thread_limiter:
        for batch in iterate_batches(draw_sample, schedule.batch, [schedule.seed, step], job):
            time_fraction = (job.clock.elapsed - start_time) / budget_seconds
            if (progress := schedule.compute_progress(step, time_fraction)) >= 1:
                break
            if time_fraction >= 1 and not is_overtime:
                is_overtime = True
                job.log_overtime(step, min(schedule.min_steps, schedule.most_steps))
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * compute_learning_rate_factor(progress)
            terms = splitter.compute_gradient(batch, accumulate_gradient)
            _step_optimizer(network, optimizer, scaler)
            step += 1
            if schedule.min_steps < schedule.most_steps:  # The thread count changes a fixed schedule's rounding.
                thread_limiter.update()
            losses.add(step, terms, optimizer.param_groups[0]["lr"])
            progress_bar.set_postfix_str(f"step {step}, loss {losses.last_loss:.3f}", refresh=False)
            progress_bar.update(int(100 * progress) - progress_bar.n)

            must_pause = job.clock.must_pause()
            if must_pause or job.clock.elapsed - save_time > save_interval:
                losses.flush()
                states = [component.state_dict() for component in components]
                job.checkpoint.save({"step": step, "began": start_time, "states": states})
                save_time = job.clock.elapsed
            if must_pause:
                raise Paused
    losses.flush()
    network.eval()  # The last weights are the result: averaging them over training gained nothing on CRIC.
    return step
