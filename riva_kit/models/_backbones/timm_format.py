"""Backbones that timm builds."""

import sys
from collections.abc import Collection
from typing import Any

import timm
import torch
from torch import nn

from riva_kit.messages import UserError
from riva_kit.models._backbones import Architecture, Backbone, FeatureLayout
from riva_kit.models._backbones.tensors import read_tensors, reject_mismatches
from riva_kit.training.weights import State

# These would make timm load weights other than the checked ones, or return other feature maps.
RESERVED_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "out_indices")
PATCH_EMBEDDING_KEY = "patch_embed.proj.weight"


def _get_pretrained_config(name: str) -> Any:
    """Return timm's PretrainedCfg for the model `name`."""
    try:
        if timm.is_model(name):
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # an unknown tag
        pass
    raise UserError(
        f"timm has no model {name}. Set backbone to a name such as resnet18.a1_in1k, a repository such as"
        " facebook/dinov2-small, or the path of a checkpoint."
    )


def get_architecture(name: str) -> Architecture:
    pretrained_config = _get_pretrained_config(name)
    return Architecture(library="timm", name=name, arguments={}, mean=pretrained_config.mean, std=pretrained_config.std)


def parse_architecture(name: str, settings: dict[str, Any]) -> Architecture:
    """Return the architecture `name` with the normalisation in `settings`, the content of a config.json.

    An old config.json has no pretrained_cfg, and has those keys at its top level. `model_args` apply only to the
    architecture that the file names.
    """
    default, pretrained_config = get_architecture(name), settings.get("pretrained_cfg", settings)
    mean, std = pretrained_config.get("mean", default.mean), pretrained_config.get("std", default.std)
    is_same_architecture = settings.get("architecture") in (name, name.partition(".")[0])
    arguments = settings.get("model_args") if is_same_architecture else None
    return Architecture(library="timm", name=name, arguments=arguments or {}, mean=mean, std=std)


def get_repository(name: str) -> str:
    if repository := _get_pretrained_config(name).hf_hub_id:
        return repository
    raise UserError(f"timm has no pretrained weights for {name}. Choose another backbone, or set pretrained = false.")


def _resolve_argument(key: str, value: Any) -> Any:
    """TOML cannot hold a class, so a layer is specified by its name in timm.layers or torch.nn."""
    name = value.rpartition(".")[2] if key.endswith("_layer") and isinstance(value, str) else ""
    return getattr(nn, name, getattr(timm.layers, name, value)) if name[:1].isupper() else value


def check_arguments(architecture: Architecture, keys: Collection[str]) -> None:
    """Reject reserved arguments. timm itself rejects unknown ones."""
    if reserved := [key for key in [*keys, *architecture.arguments] if key.startswith(RESERVED_ARGUMENTS)]:
        raise UserError(f"The kit sets timm's {reserved[0]} itself. Remove it from backbone_args.")


def _create_model(architecture: Architecture, input_size: int | None = None, **options: Any) -> Any:
    arguments = {key: _resolve_argument(key, value) for key, value in architecture.arguments.items()}
    if input_size and _get_pretrained_config(architecture.name).fixed_input_size:
        arguments["img_size"] = input_size
    return timm.create_model(architecture.name, **arguments | options)


def compute_layout(architecture: Architecture) -> FeatureLayout:
    with torch.device("meta"):
        levels = _create_model(architecture, features_only=True).feature_info.info
    strides, channels = ([level[key] for level in levels] for key in ("reduction", "num_chs"))
    return FeatureLayout(strides, channels, _get_pretrained_config(architecture.name).fixed_input_size)


def check_weights(backbone: Backbone) -> State:
    """Return the pretrained tensors, or raise a UserError if they do not match the full model after timm's filter."""
    with torch.device("meta"):
        full_model = _create_model(backbone.architecture)
    family = sys.modules[timm.models.model_entrypoint(backbone.architecture.name.partition(".")[0]).__module__]
    state, expected = read_tensors(backbone.files), full_model.state_dict()
    adapted = getattr(family, "checkpoint_filter_fn", lambda tensors, _: tensors)(dict(state), full_model)
    if PATCH_EMBEDDING_KEY in state.keys() & adapted.keys() and state[PATCH_EMBEDDING_KEY].dim() == 4:
        # timm would interpolate the weights of another patch size.
        adapted[PATCH_EMBEDDING_KEY] = state[PATCH_EMBEDDING_KEY]
    reject_mismatches(
        backbone.architecture,
        missing=[name for name in expected.keys() - adapted.keys() if not name.endswith("num_batches_tracked")],
        unexpected=adapted.keys() - expected.keys() - dict(full_model.named_buffers()).keys(),
        mismatched=[name for name in expected.keys() & adapted.keys() if expected[name].shape != adapted[name].shape],
    )
    return state


def enable_grad_checkpointing(network: Any) -> None:
    getattr(network, "model", network).set_grad_checkpointing()  # Before timm 1.1, a ViT's wrapper lacks the method.


def _permute_to_nchw(_: nn.Module, __: object, maps: list[torch.Tensor]) -> list[torch.Tensor]:
    return [level.permute(0, 3, 1, 2) for level in maps]


def create_network(backbone: Backbone, layers: list[int], input_size: int) -> nn.Module:
    options: dict[str, Any] = {"features_only": True, "out_indices": layers}
    if backbone.files:
        overlay = {"state_dict": check_weights(backbone), "custom_load": False}
        if not _get_pretrained_config(backbone.architecture.name).num_classes:
            # timm accepts a checkpoint with a different head only if num_classes differs.
            overlay["num_classes"], options["num_classes"] = 1, 0
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    network = _create_model(backbone.architecture, input_size, **options)
    for module in network.modules():
        getattr(module, "pretrained_cfg", {}).pop("state_dict", None)  # timm keeps a copy of all the weights there.
    if getattr(network, "output_fmt", None) == "NHWC":
        network.register_forward_hook(_permute_to_nchw)
    return network
