"""Ultralytics' detection loss: the paper's class weights, and an extension to cells that have a box and no class."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.loss import E2ELoss, v8DetectionLoss


def compute_loss_weights(class_counts: np.ndarray) -> np.ndarray:
    """The paper's Eq. (1): w_c = ln(1 / f_c).

    A class with no cells or with all of them gets 1, since the formula would give it infinity or zero.
    """
    frequencies = class_counts / class_counts.sum()
    return np.log(1 / np.where((frequencies > 0) & (frequencies < 1), frequencies, 1 / np.e))


class UnclassifiedCellLoss(v8DetectionLoss):
    """An unclassified cell has the class id `nc`, whose logit is the logsumexp of the `nc` class logits.

    An anchor that is assigned to such a cell learns its box and that logit, and has no loss for any single class.
    Every other anchor has Ultralytics' loss.
    """

    class_weights: torch.Tensor | None

    def __init__(self, model: DetectionModel, **options: Any) -> None:
        super().__init__(model, **options)
        self.assigner.num_classes += 1
        self.bce = self._compute_class_loss
        if self.class_weights is not None:
            self.class_weights = F.pad(self.class_weights, (0, 1), value=1)

    @staticmethod
    def _compute_class_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """All three tensors are (B, anchors, nc + 1)."""
        is_unclassified = targets[..., -1:] > 0
        mask = torch.cat([~is_unclassified.expand_as(targets[..., :-1]), is_unclassified], 2)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * mask

    def loss(self, predictions: dict[str, Any], batch: dict[str, torch.Tensor]) -> Any:
        logits = predictions["scores"]  # (B, nc, anchors)
        presence_logits = logits.logsumexp(1, keepdim=True).to(logits.dtype)
        return super().loss(predictions | {"scores": torch.cat([logits, presence_logits], 1)}, batch)


def create_criterion(model: DetectionModel) -> Any:
    """Return the criterion for a training set that has unclassified cells."""
    is_end_to_end = isinstance(model.init_criterion(), E2ELoss)
    return E2ELoss(model, UnclassifiedCellLoss) if is_end_to_end else UnclassifiedCellLoss(model)
