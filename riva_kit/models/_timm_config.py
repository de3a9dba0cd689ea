"""The recipe keys, and the start of training and loading, that all kinds with a backbone have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from riva_kit.messages import UserError, format_count
from riva_kit.models._backbones import Backbone, BackboneSource, compute_checkpoint_hash, resolve_backbone_path
from riva_kit.models._config import Count, ModelConfig, Positive

if TYPE_CHECKING:
    import torch

    from riva_kit.training.job import Job
    from riva_kit.training.weights import Geometry, Weights

Finite = Annotated[float, Field(allow_inf_nan=False)]
UNLIMITED_STEPS = 1_000_000


class TimmConfig(ModelConfig):
    fine_tunes = True
    start_key = "backbone"

    backbone: str = Field(
        min_length=1,
        description="A timm name, a Hugging Face `OWNER/NAME[@REVISION]`, or a checkpoint path relative to the recipe.",
    )
    architecture: str | None = Field(
        default=None, description="The timm name of a checkpoint that has no `config.json`."
    )
    backbone_args: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Arguments for `timm.create_model` or a transformers config; layer classes by name.",
    )
    mean: tuple[Finite, Finite, Finite] | None = Field(
        default=None, description="Normalisation mean of RGB in 0 to 1; by default the backbone's."
    )
    std: tuple[Positive, Positive, Positive] | None = Field(
        default=None, description="Normalisation standard deviation; by default the backbone's."
    )
    pretrained: bool = Field(
        default=True,
        description="Start from the backbone's weights; a repository or checkpoint that you name never inherits "
        "`false`.",
    )
    grad_checkpointing: bool = Field(
        default=False, description="Recompute blocks in the backward pass: slower, with much less memory."
    )
    input_size: int = Field(ge=16, description="Crop size in the network's pixels.")
    batch: Count = Field(description="Batch size, split into micro-batches if memory runs out.")
    learning_rate: Positive = Field(description="Peak learning rate of the backbone.")
    steps: Count = Field(default=UNLIMITED_STEPS, description="Maximum training steps.")
    min_steps: Count = Field(default=1, description="Steps completed even after `minutes` runs out.")

    @classmethod
    def resolve_paths(cls, table: dict[str, Any], base_directory: Path) -> dict[str, Any]:
        name = table.get("backbone")
        path = name and isinstance(name, str) and resolve_backbone_path(name, base_directory)
        return table | {"backbone": str(path)} if path else table

    @model_validator(mode="before")
    @classmethod
    def _enable_pretrained(cls, table: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint or repository that the user names does not inherit the demo size's `pretrained = false`."""
        explicit_keys, source = table.get("explicit_keys", ()), BackboneSource(str(table.get("backbone")))
        names_weights = "backbone" in explicit_keys and not source.is_timm_name
        return table | {"pretrained": True} if names_weights and "pretrained" not in explicit_keys else table

    @abstractmethod
    def build_untrained_network(self, class_count: int, backbone: Backbone) -> Any:
        """Return the kind's torch module on `backbone`. It must have `compute_feature_maps(pixels)`, for `check`."""

    @property
    def backbone_source(self) -> BackboneSource:
        return BackboneSource(
            self.backbone, self.architecture, self.backbone_args, self.mean, self.std, self.pretrained
        )

    @property
    def work_limit(self) -> str | None:
        return f"at most {format_count(self.steps, 'step')}" if self.steps < UNLIMITED_STEPS else None

    @property
    def uploads_start_weights(self) -> bool:
        """A repository may be gated and a kernel has no token, so a kernel downloads only timm names."""
        return not self.backbone_source.is_timm_name

    def compute_start_hash(self) -> str | None:
        return compute_checkpoint_hash(path) if (path := self.start_file) and path.exists() else None

    def write_start_weights(self, path: Path) -> None:
        from riva_kit.models._backbones.resolution import fetch_backbone
        from riva_kit.models._backbones.tensors import pack_backbone

        pack_backbone(fetch_backbone(self.backbone_source), path)

    def get_timm_name(self) -> str | None:
        from riva_kit.models._backbones.resolution import resolve_architecture

        architecture = resolve_architecture(self.backbone_source)
        return architecture.name if architecture.library == "timm" else None

    def download(self) -> None:
        from riva_kit.models._backbones.resolution import fetch_backbone

        fetch_backbone(self.backbone_source)

    def check(self) -> None:
        import torch

        from riva_kit.models._backbones.resolution import check_pretrained_weights, resolve_architecture

        try:
            check_pretrained_weights(self.backbone_source)
            backbone = Backbone(resolve_architecture(self.backbone_source))
            with torch.device("meta"):
                pixels = torch.empty(2, self.input_size, self.input_size, 3, dtype=torch.uint8)
                self.build_untrained_network(2, backbone).eval().compute_feature_maps(pixels)
        except UserError:
            raise
        except Exception as error:  # timm and transformers reject a setting with an exception of any type.
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise UserError(
                f"The backbone {self.backbone} cannot be built with these settings ({cause})."
                " Change backbone_args, input_size or backbone; see docs/backbones.md."
            ) from error

    def run_training(self, fit_network: Callable[[Self, Any, Job], dict[str, Any]], job: Job) -> Weights:
        """Build the network from `job.start` or the pretrained backbone, train it, and return its weights.

        `fit_network(config, network, job)` trains in place and returns the weights' details. The architecture is
        added to those, so that loading never needs the backbone's files.
        """
        import torch

        from riva_kit.models._backbones.network import move_to_device
        from riva_kit.models._backbones.resolution import fetch_backbone, restore_backbone
        from riva_kit.training.weights import Weights

        backbone = restore_backbone(job.start, self.backbone) if job.start else fetch_backbone(self.backbone_source)
        architecture = backbone.architecture.model_dump(mode="json")
        torch.manual_seed(self.seed)
        network = move_to_device(self.build_untrained_network(job.geometry.class_count, backbone), job.device)
        job.load_start(network)
        details = fit_network(self, network, job)
        return Weights(network.state_dict(), details | {"architecture": architecture})

    def load_network(self, weights: Weights, geometry: Geometry, device: torch.device) -> Any:
        """Return the kind's torch module with the trained `weights`, on `device` and in evaluation mode."""
        from riva_kit.models._backbones.network import SkipRandomInitialisation, move_to_device
        from riva_kit.models._backbones.resolution import restore_backbone

        with SkipRandomInitialisation():
            network = self.build_untrained_network(geometry.class_count, restore_backbone(weights, self.backbone))
        network.load_state_dict(weights.state)
        return move_to_device(network, device)
