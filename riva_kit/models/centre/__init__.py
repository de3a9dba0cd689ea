"""The centre detector's config."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from riva_kit.models._config import Count, Detector, Positive
from riva_kit.models._registry import register
from riva_kit.models._timm_config import TimmConfig

if TYPE_CHECKING:
    import torch

    from riva_kit.models._backbones import Backbone
    from riva_kit.training.job import Job
    from riva_kit.training.weights import Geometry, Weights


@register
class CentreConfig(TimmConfig):
    """A centre detector on a timm backbone, which finds each nucleus as a point."""

    role = "detector"

    input_size: int = Field(
        ge=64,
        multiple_of=32,
        description="Size of training crops and a transformer's windows: a multiple of 32, from 64.",
    )
    scale: Positive = Field(description="Factor by which fields are resized.")
    stride: Literal[16, 32] = Field(description="Largest backbone stride used.")
    width: Count = Field(description="Channels of the feature pyramid.")
    min_steps: Count = Field(
        default=100, description="Steps completed even after `minutes` runs out; below 100 the heat map has no peaks."
    )

    @property
    def learns_from_unclassified(self) -> bool:
        return True

    def settings_for_other_cells(self, cell_scale: float, box_scale: float) -> dict[str, float]:
        return {"scale": round(self.scale / cell_scale, 3)}

    def build_untrained_network(self, class_count: int, backbone: Backbone) -> torch.nn.Module:
        from riva_kit.models.centre.network import CentreNet

        return CentreNet(self, class_count, backbone)

    def train(self, job: Job) -> Weights:
        from riva_kit.models.centre.training import fit_network

        return self.run_training(fit_network, job)

    def load(self, weights: Weights, geometry: Geometry, device: torch.device) -> Detector:
        from riva_kit.models.centre.detector import CentreDetector

        return CentreDetector(self, weights, geometry, device)
