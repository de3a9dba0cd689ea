"""Building a backbone's torch module, and running a network that contains one."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from riva_kit.models._backbones import Architecture, Backbone, FeatureLayout, timm_format
from riva_kit.training.precision import enable_autocast
from riva_kit.training.weights import State


def get_format_module(architecture: Architecture) -> ModuleType:
    """Return timm_format or transformers_format, which have the same interface."""
    if architecture.library == "timm":
        return timm_format
    from riva_kit.models._backbones import transformers_format

    return transformers_format


def compute_layout(architecture: Architecture) -> FeatureLayout:
    return get_format_module(architecture).compute_layout(architecture)


def create_backbone(backbone: Backbone, layers: list[int], input_size: int, grad_checkpointing: bool) -> nn.Module:
    """Return a module from images (B, 3, H, W) to a feature map (B, C, h, w) for each of the ascending `layers`.

    An architecture with a fixed size is built for H = W = `input_size`.
    """
    format_module = get_format_module(backbone.architecture)
    network = format_module.create_network(backbone, layers, input_size)
    if grad_checkpointing:
        format_module.enable_grad_checkpointing(network)
    return network


def _default_to_imagenet(_: nn.Module, state: State, prefix: str, *__: object) -> None:
    """Weights and checkpoints of format 1 store no normalisation. All were trained with ImageNet's."""
    state.setdefault(f"{prefix}mean", torch.tensor(IMAGENET_DEFAULT_MEAN))
    state.setdefault(f"{prefix}std", torch.tensor(IMAGENET_DEFAULT_STD))


class Normalise(nn.Module):
    """Converts uint8 RGB (B, H, W, 3) to a backbone's input (B, 3, H, W), channels last in memory.

    `mean` and `std` are buffers, so trained weights keep the values that they were trained with.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(architecture, name), dtype=torch.float32))
        self.register_load_state_dict_pre_hook(_default_to_imagenet)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return ((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2)


class SkipRandomInitialisation(TorchFunctionMode):
    """Fills random weights with zeros. Sampling them would take most of the time of loading a trained network."""

    def __torch_function__(self, function: Any, _: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not function.__name__.endswith(("uniform_", "normal_", "erfinv_")):
            return function(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor


def resize_images(images: torch.Tensor, size: int) -> torch.Tensor:
    """Resize square `images` (B, 3, H, H) to (B, 3, size, size)."""
    return images if images.shape[-1] == size else F.interpolate(images, (size, size), mode="bilinear")


def move_to_device[N: nn.Module](network: N, device: torch.device) -> N:
    """Return `network` on `device`, channels last and in evaluation mode."""
    return network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def run_network(network: nn.Module, pixels: np.ndarray, device: torch.device) -> Any:
    """Run a forward pass on uint8 `pixels` (B, H, W, 3), in the precision that predictions use."""
    with enable_autocast(device):
        return network(torch.from_numpy(pixels).to(device))
