"""The centre detector's network: a heat map of nuclei, an offset to each centre, and a class, all at stride 4."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from riva_kit.models._backbones import Backbone, FeatureLayout
from riva_kit.models._backbones.network import Normalise, compute_layout, create_backbone, resize_images
from riva_kit.models.centre import CentreConfig
from riva_kit.training.augmentation import PADDING_COLOR
from riva_kit.training.precision import disable_autocast
from riva_kit.training.weights import Geometry

STRIDE = 4
HEAT_SIGMA = 0.06  # box widths: the heat map's standard deviation, about that of an annotator's clicks
WINDOW_MARGIN = 1 / 8  # of a window's size. The margin is only context; its outputs come from the adjacent window.
MAX_BATCH_PIXELS = 2**20


def run_in_windows(
    network: Callable[[torch.Tensor], torch.Tensor], pixels: torch.Tensor, size: int, stride: int
) -> torch.Tensor:
    """Apply `network` to `pixels` (B, H, W, 3) in overlapping windows, and return (B, C, H / stride, W / stride).

    The window `size` is a multiple of 8 * `stride`.
    """
    margin, (batch_size, height, width, _) = int(size * WINDOW_MARGIN), pixels.shape
    step = size - 2 * margin
    row_count, column_count = math.ceil(height / step), math.ceil(width / step)
    padding = (0, 0, margin, column_count * step - width + margin, margin, row_count * step - height + margin)
    windows = F.pad(pixels, padding, value=PADDING_COLOR[0]).unfold(1, size, step).unfold(2, size, step)
    windows = windows.flatten(0, 2).permute(0, 2, 3, 1)  # (B x rows x columns, size, size, 3)
    inner = slice(margin // stride, (size - margin) // stride)
    batches = windows.split(max(MAX_BATCH_PIXELS // size**2, 1))
    maps = torch.cat([network(batch.contiguous())[..., inner, inner] for batch in batches])
    joined = maps.unflatten(0, (batch_size, row_count, column_count)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return joined[..., : height // stride, : width // stride]


def compute_heat_sigma(config: CentreConfig, geometry: Geometry) -> float:
    """Return the heat map's standard deviation in grid units."""
    return max(HEAT_SIGMA * geometry.box_width * config.scale / STRIDE, 0.8)


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def _select_layers(config: CentreConfig, layout: FeatureLayout) -> dict[int, int]:
    """Return the pyramid's backbone layers by stride. A plain ViT has one, with its stride rounded to a power of 2."""
    if layout.has_single_stride:
        nearest = 2 ** round(math.log2(layout.strides[0]))
        return {min(max(nearest, STRIDE), config.stride): layout.default_layers[-1]}
    return {stride: layer for layer, stride in enumerate(layout.strides) if STRIDE <= stride <= config.stride}


def _create_fine_stages(width: int, backbone_stride: int) -> nn.ModuleList:
    """Return convolutions for the strides finer than `backbone_stride`. Patches are too coarse to localise nuclei."""
    if backbone_stride == STRIDE:
        return nn.ModuleList()
    first = nn.Sequential(_create_conv_block(3, width // 2 + 1, 3, 2), _create_conv_block(width // 2 + 1, width, 3, 2))
    extra_stage_count = round(math.log2(backbone_stride / STRIDE)) - 1
    return nn.ModuleList([first, *(_create_conv_block(width, width, 3, 2) for _ in range(extra_stage_count))])


class CentreNet(nn.Module):
    def __init__(self, config: CentreConfig, class_count: int, backbone: Backbone) -> None:
        super().__init__()
        layout, width = compute_layout(backbone.architecture), config.width
        layers = _select_layers(config, layout)
        # A transformer predicts in windows of its training size, resized to align its patches with the grid.
        self.window_size = config.input_size if layout.has_fixed_size or layout.has_single_stride else None
        self.backbone_input_size = config.input_size // min(layers) * layout.strides[layers[min(layers)]]
        self.backbone = create_backbone(
            backbone, list(layers.values()), self.backbone_input_size, config.grad_checkpointing
        )
        self.normalise = Normalise(backbone.architecture)
        self.fine = _create_fine_stages(width, min(layers))
        channels = [*(width for _ in self.fine), *(layout.channels[layer] for layer in layers.values())]
        self.lateral = nn.ModuleList(_create_conv_block(in_channels, width, 1) for in_channels in channels)
        self.smooth = nn.ModuleList(_create_conv_block(width, width, 3) for _ in channels[1:])
        self.head = nn.Conv2d(width, 3 + class_count, 1)
        nn.init.normal_(self.head.weight, std=0.01)
        self.head.bias = nn.Parameter(torch.tensor([-4.0] + [0.0] * (2 + class_count)))

    def _compute_pyramid(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature maps at stride 4, 8 and so on."""
        maps = [images]
        for stage in self.fine:
            maps.append(stage(maps[-1]))
        backbone_input = resize_images(images, self.backbone_input_size) if self.window_size else images
        return [*maps[1:], *self.backbone(backbone_input)]

    def compute_feature_maps(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map uint8 `pixels` (B, H, W, 3) to the pyramid's merged features (B, width, h, w)."""
        pyramid = self._compute_pyramid(self.normalise(pixels))
        levels = [lateral(level) for lateral, level in zip(self.lateral, pyramid, strict=True)]
        merged = levels.pop()
        for smooth in self.smooth:
            merged = smooth(levels.pop() + F.interpolate(merged, scale_factor=2))
        return merged

    def _compute_outputs(self, pixels: torch.Tensor) -> torch.Tensor:
        merged = self.compute_feature_maps(pixels)
        with disable_autocast(merged.device):  # Rounded heat could tie at a peak, which would duplicate its nucleus.
            return self.head(merged.float())

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Map uint8 `pixels` (B, H, W, 3) to heat logits (B, 1, h, w), offsets in grid units (B, 2, h, w) and class
        logits (B, C, h, w)."""
        if self.window_size and pixels.shape[1:3] != (self.window_size, self.window_size):
            return run_in_windows(self._compute_outputs, pixels, self.window_size, STRIDE).tensor_split([1, 3], 1)
        return self._compute_outputs(pixels).tensor_split([1, 3], 1)
