"""Backbones that transformers builds. It is slow to import, so this module is imported only for one of them."""

import inspect
import math
import warnings
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    IMAGENET_INCEPTION_MEAN,
    IMAGENET_INCEPTION_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from riva_kit.messages import UserError, log_note
from riva_kit.models._backbones import Architecture, Backbone, FeatureLayout
from riva_kit.models._backbones.tensors import read_tensors, reject_mismatches
from riva_kit.training.weights import State

transformers.logging.set_verbosity_error()  # It would list every unused tensor; `reject_mismatches` checks those.
transformers.logging.disable_progress_bar()

IMAGENET_STATISTICS, INCEPTION_STATISTICS = (
    (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    (IMAGENET_INCEPTION_MEAN, IMAGENET_INCEPTION_STD),
)
# The model types whose hidden states are spatial feature maps, each with its default mean and std.
STATISTICS_BY_MODEL_TYPE = {
    **dict.fromkeys(["dinov2", "dinov2_with_registers", "dinov3_vit", "deit"], IMAGENET_STATISTICS),
    **dict.fromkeys(["resnet", "convnext", "convnextv2"], IMAGENET_STATISTICS),
    **dict.fromkeys(["vit", "siglip_vision_model"], INCEPTION_STATISTICS),
    "clip_vision_model": (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD),
}
LAYOUT_INPUT_SIZE = 224
_log_note_once = cache(log_note)


def _list_config_keys(model_type: str) -> set[str]:
    """Return the keys specific to `model_type`. The common keys can contain a path, or name code to download."""
    keys = transformers.AutoConfig.for_model(model_type).to_dict().keys()
    common_keys = transformers.PretrainedConfig().to_dict().keys() | {"out_features", "out_indices", "stage_names"}
    return {key for key in keys - common_keys if not key.startswith("_")}


def _parse_normalisation(model_type: str, preprocessor: dict[str, Any]) -> tuple[list[float], ...]:
    """Return the mean and std for pixel values from 0 to 1."""
    mean, std = STATISTICS_BY_MODEL_TYPE[model_type] if preprocessor.get("do_normalize", True) else (0, 1)
    if preprocessor.get("do_normalize", True):
        mean, std = preprocessor.get("image_mean", mean), preprocessor.get("image_std", std)
    white_level = 255 * (preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1)
    return tuple((np.broadcast_to(values, 3) / white_level).tolist() for values in (mean, std))


def parse_architecture(settings: dict[str, Any], preprocessor: dict[str, Any], quiet: bool) -> Architecture:
    """Parse a config.json and a preprocessor_config.json. For an image-text model, return the image encoder."""
    name = settings["model_type"]
    if "AutoModel" in settings.get("auto_map", {}):
        raise UserError(f"This {name} model needs remote code, which the kit never runs. Choose another backbone.")
    if f"{name}_vision_model" in STATISTICS_BY_MODEL_TYPE:
        name, settings = f"{name}_vision_model", settings.get("vision_config", {})
    if name not in STATISTICS_BY_MODEL_TYPE:
        raise UserError(
            f"A {name} model of transformers cannot be a backbone. Use one of: {', '.join(STATISTICS_BY_MODEL_TYPE)}."
        )
    mean, std = _parse_normalisation(name, preprocessor)
    if not preprocessor and not quiet:
        _log_note_once(f"the backbone has no preprocessor_config.json, so it uses the default mean and std of {name}.")
    arguments = {key: settings[key] for key in sorted(_list_config_keys(name) & settings.keys())}
    return Architecture.model_validate(
        {"library": "transformers", "name": name, "arguments": arguments, "mean": mean, "std": std}
    )


def check_arguments(architecture: Architecture, keys: Collection[str]) -> None:
    if unknown := sorted({*keys} - _list_config_keys(architecture.name)):
        raise UserError(f"A {architecture.name} model has no setting {unknown[0]}. Remove it from backbone_args.")


def _create_config(architecture: Architecture) -> Any:
    """Ignore unknown arguments, which another version of transformers may have stored."""
    known = architecture.arguments.keys() & _list_config_keys(architecture.name)
    return transformers.AutoConfig.for_model(architecture.name, **{key: architecture.arguments[key] for key in known})


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _prune_model(model: Any, depth: int) -> Any:
    """Remove the modules after the first `depth` blocks or stages, so that they are not computed, tuned or stored."""
    modules = dict(model.named_modules())
    list_names = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    blocks_name = max(list_names, key=lambda name: _count_parameters(modules[name]))
    for name in list(modules)[list(modules).index(blocks_name) + 1 :]:
        parent = name.rpartition(".")[0]
        if _count_parameters(modules[name]) and parent != blocks_name and blocks_name.startswith(parent):
            model.set_submodule(name, nn.Identity())
    del modules[blocks_name][depth:]
    return model


def _load_model(architecture: Architecture, state: State, depth: int) -> Any:
    config = _create_config(architecture)
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    options["use_kernels"] = False  # Otherwise it swaps layers for code that it downloads from the hub.
    model, loading_info = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=state, **options
    )
    kept_names = {
        name for name in _prune_model(model, depth).state_dict() if not name.endswith(("mask_token", "_tracked"))
    }
    unexpected = [name for name in loading_info["unexpected_keys"] if not name.endswith(("mask_token", "position_ids"))]
    mismatched = [name for name, *_ in loading_info["mismatched_keys"]]
    reject_mismatches(architecture, kept_names & {*loading_info["missing_keys"]}, unexpected, mismatched)
    return model


def _store_under_published_names(network: "FeatureMaps", state: State, prefix: str, _: object) -> None:
    """transformers renames its modules between versions, but every version reads the names of published files."""
    tensors = {name.removeprefix(f"{prefix}model."): state.pop(name) for name in list(state) if name.startswith(prefix)}
    state |= {f"{prefix}{name}": tensor for name, tensor in revert_weight_conversion(network.model, tensors).items()}


def _load_from_published_names(network: "FeatureMaps", state: State, prefix: str, *_: object) -> None:
    tensors = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
    state |= _load_model(network.architecture, tensors, max(network.layers) + 1).state_dict(prefix=f"{prefix}model.")


class FeatureMaps(nn.Module):
    """Maps images (B, 3, H, W) to (B, C, h, w) for each of `layers`, like a timm network with features_only."""

    def __init__(self, model: Any, architecture: Architecture, layers: list[int]) -> None:
        super().__init__()
        self.model, self.architecture, self.layers = model, architecture, layers
        has_interpolation_option = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if has_interpolation_option else {}
        self.register_state_dict_post_hook(_store_under_published_names)
        self.register_load_state_dict_pre_hook(_load_from_published_names)

    def _to_feature_map(self, hidden: torch.Tensor, input_size: int) -> torch.Tensor:
        if hidden.dim() == 4:
            return hidden
        grid_size = input_size // self.model.config.patch_size
        patch_tokens = hidden[:, -(grid_size**2) :]  # Class and register tokens come first.
        return patch_tokens.mT.unflatten(2, (grid_size, grid_size))

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        _, *hidden = self.model(pixel_values=images, output_hidden_states=True, **self.options).hidden_states
        return [self._to_feature_map(hidden[layer], images.shape[-1]) for layer in self.layers]


def enable_grad_checkpointing(network: FeatureMaps) -> None:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Its new name is not in 5.0.
        network.model.gradient_checkpointing_enable({"use_reentrant": False})


def compute_layout(architecture: Architecture) -> FeatureLayout:
    config = _create_config(architecture)
    if not hasattr(config, "depths"):
        depth = config.num_hidden_layers
        return FeatureLayout([config.patch_size] * depth, [config.hidden_size] * depth, has_fixed_size=True)
    with torch.device("meta"):
        stages = create_network(Backbone(architecture), list(range(len(config.depths))), LAYOUT_INPUT_SIZE)
        maps = stages.eval()(torch.empty(1, 3, LAYOUT_INPUT_SIZE, LAYOUT_INPUT_SIZE))
    strides = [2 ** round(math.log2(LAYOUT_INPUT_SIZE / level.shape[-1])) for level in maps]
    return FeatureLayout(strides, [level.shape[1] for level in maps], has_fixed_size=False)


def check_weights(backbone: Backbone) -> None:
    _load_model(backbone.architecture, read_tensors(backbone.files), len(compute_layout(backbone.architecture).strides))


def create_network(backbone: Backbone, layers: list[int], input_size: int) -> nn.Module:
    architecture, depth = backbone.architecture, max(layers) + 1
    if backbone.files:
        return FeatureMaps(_load_model(architecture, read_tensors(backbone.files), depth), architecture, layers)
    return FeatureMaps(
        _prune_model(transformers.AutoModel.from_config(_create_config(architecture)), depth), architecture, layers
    )
