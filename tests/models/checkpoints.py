"""Tiny checkpoints, in the formats that timm and transformers write."""

import json

import timm
import torch
from safetensors.torch import save_file

TINY_VIT = {"embed_dim": 16, "depth": 4, "num_heads": 2, "img_size": 32}
MEAN, STD = [0.7, 0.6, 0.5], [0.2, 0.25, 0.1]
VIT_SETTINGS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
MLP_SETTINGS = {"intermediate_size": 32}
CNN_SETTINGS = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
SETTINGS_BY_MODEL_TYPE = {
    "vit": VIT_SETTINGS | MLP_SETTINGS,
    "deit": VIT_SETTINGS | MLP_SETTINGS,
    "dinov2": VIT_SETTINGS | {"use_swiglu_ffn": True},
    "dinov2_with_registers": VIT_SETTINGS,
    "dinov3_vit": VIT_SETTINGS | MLP_SETTINGS | {"num_register_tokens": 2},
    "resnet": CNN_SETTINGS | {"embedding_size": 8},
    "convnext": CNN_SETTINGS,
    "convnextv2": CNN_SETTINGS,
    **{
        name: {
            "vision_config": VIT_SETTINGS | MLP_SETTINGS,
            "text_config": VIT_SETTINGS | MLP_SETTINGS | {"vocab_size": 9},
        }
        for name in ("clip", "siglip")
    },
}


def perturb_weights(model):
    """Add noise, so that even constant-initialised weights differ from those of a new network."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def create_tiny_vit(**arguments):
    return perturb_weights(timm.create_model("vit_tiny_patch16_224", num_classes=0, **TINY_VIT | arguments))


def write_timm_checkpoint(directory, model=None):
    model = model or create_tiny_vit()
    directory.mkdir(parents=True)
    save_file(model.state_dict(), directory / "model.safetensors", {"saved from": str(directory)})
    pretrained_config = {"mean": MEAN, "std": STD, "custom_load": True, "num_classes": 0, "file": str(directory)}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": TINY_VIT, "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    return model


def write_transformers_checkpoint(directory, model_type, **save_options):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SETTINGS_BY_MODEL_TYPE[model_type])
    has_head = model_type in ("vit", "resnet", "convnext")
    model_class = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    model = model_class.from_config(config)
    perturb_weights(model).save_pretrained(directory, **save_options)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model.base_model if has_head else getattr(model, "vision_model", model)
