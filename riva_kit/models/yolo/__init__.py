"""The config of the paper's YOLO11 models."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from riva_kit.messages import format_count
from riva_kit.models._config import BoxDetector, Count, ModelConfig, Needs, Positive
from riva_kit.models._registry import register

if TYPE_CHECKING:
    import torch

    from riva_kit.training.job import Job
    from riva_kit.training.weights import Geometry, Weights

FULL_EPOCH_COUNT = 100  # The time budget usually ends a schedule of this length.


@register
class YoloConfig(ModelConfig):
    """A YOLO detector, trained with one of the paper's three strategies against class imbalance."""

    role = "detector"
    gives_boxes = True
    fine_tunes = True
    seconds_per_field = 0.1
    libraries = ("ultralytics-opencv-headless",)

    by_folds: bool = Field(default=False, description="Train once per fold instead of once on train.")
    strategy: Literal["loss", "transfer", "sampling"] = Field(
        description="Against class imbalance: weighted `loss`, `transfer` from SIPaKMeD, or weighted `sampling`."
    )
    start: str = Field(
        description="Released weights (`yolo11m.pt`), a path relative to the recipe, or a `.yaml` for random weights."
    )
    image_size: int = Field(
        ge=64, multiple_of=32, description="A field's longer side in the network: a multiple of 32, from 64."
    )
    epochs: Count = Field(description="Maximum epochs.")
    min_epochs: Count = Field(default=1, description="Epochs completed even after `minutes` runs out.")
    batch: Count = Field(description="Batch size, halved if memory runs out.")
    nominal_batch: Count = Field(description="Images over which gradients are accumulated.")
    optimiser: Literal["AdamW", "SGD"] = Field(default="AdamW", description="Optimiser.")
    learning_rate: Positive = Field(description="Peak learning rate.")
    keep: Literal["best", "last"] = Field(
        description="Epoch to keep; `best` selects on the scored fields, so its score is optimistic."
    )
    noise: float = Field(default=5.0, ge=0, description="Standard deviation of the training noise, in grey levels.")
    frozen_layers: int = Field(
        default=10, ge=0, le=22, description="For `transfer`: leading modules frozen after pretraining, up to 22."
    )
    pretrain_on: Literal["sipakmed", "stand-in"] = Field(
        default="sipakmed", description="For `transfer`: SIPaKMeD, or the training fields as a stand-in."
    )
    pretrain_share: float = Field(gt=0, lt=1, description="For `transfer`: fraction of the time spent pretraining.")

    def needs(self) -> Needs:
        return Needs(pretraining=self.pretrain_on if self.strategy == "transfer" else None)

    def unused_settings(self) -> set[str]:
        return set() if self.strategy == "transfer" else {"frozen_layers", "pretrain_on", "pretrain_share"}

    @property
    def work_limit(self) -> str | None:
        return f"at most {format_count(self.epochs, 'epoch')}" if self.epochs < FULL_EPOCH_COUNT else None

    @property
    def learns_from_unclassified(self) -> bool:
        return True

    @property
    def has_folds(self) -> bool:
        return self.by_folds

    @property
    def selects_on_held_out(self) -> bool:
        return self.keep == "best"

    @property
    def has_random_start(self) -> bool:
        return self.start.endswith(".yaml")

    def download(self) -> None:
        if not self.has_random_start:
            from riva_kit.models.yolo.engine.start import fetch_start_weights

            fetch_start_weights(self)

    def check(self) -> None:
        from riva_kit.models.yolo.engine.start import check_start_model

        check_start_model(self)

    def write_start_weights(self, path: Path) -> None:
        from riva_kit.models.yolo.engine.start import pack_start_model

        pack_start_model(self, path)

    def train(self, job: Job) -> Weights:
        from riva_kit.models.yolo.engine.training import train_model

        return train_model(self, job)

    def load(self, weights: Weights, geometry: Geometry, device: torch.device) -> BoxDetector:
        from riva_kit.models.yolo.engine.detector import YoloDetector

        return YoloDetector(self, weights, geometry, device)
