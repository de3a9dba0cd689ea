"""The crop classifier's network: pooled features of a backbone, and a linear head."""

import torch
from torch import nn
from torch.nn import functional as F

from riva_kit.messages import UserError
from riva_kit.models._backbones import Backbone, FeatureLayout
from riva_kit.models._backbones.network import Normalise, compute_layout, create_backbone, resize_images
from riva_kit.models.classifier import ClassifierConfig
from riva_kit.training.precision import disable_autocast
from riva_kit.training.weights import Geometry

POOLING_SIGMAS = (0.07, 0.2, 10.0)  # of the Gaussian poolings, in box widths: nucleus, cell and entire crop
INFERENCE_BATCH_SIZE = 32  # crops per forward pass without gradients


def compute_crop_scales(config: ClassifierConfig, geometry: Geometry) -> tuple[float, float]:
    """Factor the field-to-crop scale into a downscale, applied once per field, and an upscale, applied per crop."""
    scale = config.input_size / (config.crop * geometry.box_width)
    return min(scale, 1.0), max(scale, 1.0)


def select_pooled_layers(config: ClassifierConfig, layout: FeatureLayout) -> list[int]:
    """Return `config.layers` in ascending order. Inherited layers that the backbone lacks fall back to the default."""
    depth = len(layout.strides)
    if config.layers and all(-depth <= layer < depth for layer in config.layers):
        return sorted({layer % depth for layer in config.layers})
    if config.layers and "layers" in config.explicit_keys:
        raise UserError(
            f"layers is {config.layers}, but {config.backbone} has the layers 0 to {depth - 1}."
            f" Choose among those, such as {layout.default_layers}."
        )
    return layout.default_layers


class CropNet(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor
    prior: torch.Tensor

    def __init__(self, config: ClassifierConfig, class_count: int, backbone: Backbone) -> None:
        super().__init__()
        self.crop = config.crop
        layout = compute_layout(backbone.architecture)
        layers = select_pooled_layers(config, layout)
        size = config.input_size
        self.backbone_input_size = layout.round_input_size(size) if backbone.architecture.fits_patches else size
        self.backbone = create_backbone(backbone, layers, self.backbone_input_size, config.grad_checkpointing)
        self.normalise = Normalise(backbone.architecture)
        feature_count = len(POOLING_SIGMAS) * sum(layout.channels[layer] for layer in layers)
        output_count = class_count + config.rescores_presence  # A rescorer's output 0 is "not a cell".
        self.head = nn.Linear(feature_count, output_count)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("std", torch.ones(feature_count))
        self.register_buffer("prior", torch.zeros(output_count))  # undoes balanced sampling, as a shift of the logits

    def compute_feature_maps(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Map uint8 `pixels` (B, H, W, 3) to the backbone's feature maps (B, channels, h, w)."""
        return self.backbone(resize_images(self.normalise(pixels), self.backbone_input_size))

    def extract_features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map uint8 `pixels` (B, H, W, 3) to pooled features (B, layers x poolings x channels)."""
        pooled = []
        for level in self.compute_feature_maps(pixels):
            axis = ((torch.arange(level.shape[-1], device=level.device) + 0.5) / level.shape[-1] - 0.5) * self.crop
            squared_distances = (axis[:, None] ** 2 + axis**2).flatten()
            pooling_weights = torch.stack(
                [(-squared_distances / (2 * sigma**2)).softmax(0) for sigma in POOLING_SIGMAS]
            )
            tokens = F.layer_norm(level.flatten(2).mT.float(), level.shape[1:2])
            with disable_autocast(level.device):  # Standardising would amplify the rounding error.
                pooled.append((pooling_weights @ tokens).flatten(1))
        return torch.cat(pooled, 1)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map uint8 `pixels` (B, H, W, 3) to class logits (B, C), which reflect the sampled class frequencies."""
        return self.head(F.dropout((self.extract_features(pixels) - self.mean) / self.std, 0.2, self.training)).float()
