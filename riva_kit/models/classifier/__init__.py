"""The crop classifier's config."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from riva_kit.messages import format_count
from riva_kit.models._config import Classifier, Count, Fraction, Positive
from riva_kit.models._registry import register
from riva_kit.models._timm_config import TimmConfig

if TYPE_CHECKING:
    import torch

    from riva_kit.models._backbones import Backbone
    from riva_kit.training.job import Job
    from riva_kit.training.weights import Geometry, Weights


@register
class ClassifierConfig(TimmConfig):
    """A classifier on a timm backbone, which gives each nucleus its class from a crop around it."""

    role = "classifier"

    crop: Positive = Field(description="Crop size in box widths.")
    layers: list[int] | None = Field(
        default=None,
        min_length=1,
        description="Pooled blocks or stages, from 0; by default those at 1/2 and 3/4 of the depth.",
    )
    probe_crops: Count = Field(description="Maximum crops for fitting the linear head.")
    min_probe_crops: Count = Field(
        default=256, description="Crops drawn even after `minutes` runs out, so that the head sees every class."
    )
    tuned_share: Fraction = Field(
        description="Fraction of the backbone fine-tuned after the head; 0 trains only the head."
    )
    lookalike_share: float = Field(
        default=0,
        ge=0,
        le=0.8,
        description="Fraction of crops, up to 0.8, that show unannotated dark spots; above 0 the model also "
        "rescores presence.",
    )
    grade_smoothing: float = Field(
        default=0,
        ge=0,
        le=0.8,
        description="Fraction of an abnormal cell's target, up to 0.8, spread over its grade to help rare classes.",
    )

    @property
    def rescores_presence(self) -> bool:
        return self.lookalike_share > 0

    @property
    def learns_from_unclassified(self) -> bool:
        return self.rescores_presence

    @property
    def work_limit(self) -> str | None:
        return super().work_limit if self.tuned_share else f"at most {format_count(self.probe_crops, 'crop')}"

    def unused_settings(self) -> set[str]:
        return set() if self.tuned_share else {"batch", "learning_rate", "steps", "min_steps"}

    def settings_for_other_cells(self, cell_scale: float, box_scale: float) -> dict[str, float]:
        return {"crop": round(self.crop * cell_scale / box_scale, 3)}

    def build_untrained_network(self, class_count: int, backbone: Backbone) -> torch.nn.Module:
        from riva_kit.models.classifier.network import CropNet

        return CropNet(self, class_count, backbone)

    def train(self, job: Job) -> Weights:
        from riva_kit.models.classifier.training import fit_network

        return self.run_training(fit_network, job)

    def load(self, weights: Weights, geometry: Geometry, device: torch.device) -> Classifier:
        from riva_kit.models.classifier.classifier import CropClassifier

        return CropClassifier(self, weights, geometry, device)
