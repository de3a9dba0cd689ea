"""Recovery from a failed training step: a non-finite loss, or an out-of-memory error."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from riva_kit.messages import UserError, log_info

MAX_CONSECUTIVE_SKIPS = 20
SNAPSHOT_STEPS = 50
Batch = Sequence[torch.Tensor]
LossTerms = dict[str, torch.Tensor]


class LossGuard:
    """Skips a step whose loss overflowed in fp16, and restores the batch norm statistics that it corrupted."""

    def __init__(self, network: nn.Module, label: str) -> None:
        self.network, self.label = network, label
        self.finite_count, self.consecutive_skips = 0, 0
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        self.snapshot = [buffer.clone() for buffer in self.network.buffers()]

    def _restore_non_finite_buffers(self) -> None:
        for buffer, saved_buffer in zip(self.network.buffers(), self.snapshot, strict=True):
            if not buffer.isfinite().all():
                buffer.copy_(saved_buffer)

    def check_loss(self, loss: float) -> bool:
        """Return whether `loss` is finite. Raises UserError after MAX_CONSECUTIVE_SKIPS non-finite losses."""
        if math.isfinite(loss):
            self.finite_count, self.consecutive_skips = self.finite_count + 1, 0
            if self.finite_count % SNAPSHOT_STEPS == 0:
                self._restore_non_finite_buffers()  # A later step may have overflowed, with its loss still buffered.
                self._take_snapshot()
            return True
        self.consecutive_skips += 1
        if self.consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise UserError(
                f"{self.label}: the loss is not finite in {self.consecutive_skips} consecutive steps."
                " Lower learning_rate."
            )
        log_info(f"{self.label}: skipping a step whose loss is not finite")
        self._restore_non_finite_buffers()
        return False


class BatchSplitter:
    """Accumulates gradients over as many micro-batches as memory requires, which keeps the effective batch size."""

    def __init__(self, network: nn.Module, label: str) -> None:
        self.network, self.label, self.micro_batch_count = network, label, 1

    def compute_gradient(self, batch: Batch, accumulate_gradient: Callable[[Batch, float], LossTerms]) -> LossTerms:
        """Set the network's gradients for `batch`, and return its loss terms.

        `accumulate_gradient(micro_batch, fraction)` backpropagates `fraction` of the mean loss, and returns its terms.
        """
        batch_size = len(batch[0])
        while True:
            self.network.zero_grad()
            try:
                micro_batches = zip(*(tensor.tensor_split(self.micro_batch_count) for tensor in batch), strict=True)
                losses = [accumulate_gradient(tensors, len(tensors[0]) / batch_size) for tensors in micro_batches]
                return {name: torch.stack([terms[name] for terms in losses]).sum() for name in losses[0]}
            except torch.OutOfMemoryError:
                if self.micro_batch_count >= batch_size:
                    raise UserError(f"{self.label}: one sample does not fit in memory. Lower input_size.") from None
            # This runs outside the handler, whose traceback references the failed step's tensors.
            torch.cuda.empty_cache()
            self.micro_batch_count = min(2 * self.micro_batch_count, batch_size)
            log_info(
                f"{self.label}: out of memory, so each batch of {batch_size} is now split into"
                f" {self.micro_batch_count} micro-batches"
            )
