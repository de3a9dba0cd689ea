"""Resolving a BackboneSource to its architecture and its weights files."""

from pathlib import Path
from typing import Any

from riva_kit.messages import UserError
from riva_kit.models._backbones import (
    CONFIG_FILE,
    PREPROCESSOR_FILE,
    Architecture,
    Backbone,
    BackboneSource,
    timm_format,
)
from riva_kit.models._backbones.hub import fetch_hub_file
from riva_kit.models._backbones.network import get_format_module
from riva_kit.models._backbones.tensors import read_packed_architecture
from riva_kit.training.weights import Weights
from riva_kit.utils.files import read_json

WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def _fetch_file(source: BackboneSource, filename: str) -> Path | None:
    """Return the local path of a file of the source's repository or directory, or None if it has no such file."""
    if source.is_timm_name:
        return fetch_hub_file(timm_format.get_repository(source.name), filename, use_token=False)
    if source.repository:
        return fetch_hub_file(source.repository, filename)
    path = Path(source.name)
    if not path.exists():
        raise UserError(f"The backbone {path} does not exist. A path is relative to the recipe file's directory.")
    file = (path if path.is_dir() else path.parent) / filename
    return file if file.is_file() else None


def _read_settings(source: BackboneSource, filename: str) -> dict[str, Any]:
    settings = read_json(path) if (path := _fetch_file(source, filename)) else {}
    return settings if isinstance(settings, dict) else {}


def _read_published_architecture(source: BackboneSource) -> Architecture:
    """Return the architecture from the source's files, or from timm's registry."""
    if source.is_timm_name:
        if source.architecture:
            raise UserError(
                f"architecture is set, but backbone = {source.name} is not a checkpoint. Remove or correct one of them."
            )
        return timm_format.get_architecture(source.name)
    if source.weights_file and (packed := read_packed_architecture(source.weights_file)):
        return packed
    settings = _read_settings(source, CONFIG_FILE)
    if name := source.architecture or settings.get("architecture"):
        return timm_format.parse_architecture(name, settings)
    if "model_type" in settings:
        from riva_kit.models._backbones import transformers_format

        preprocessor = _read_settings(source, PREPROCESSOR_FILE)
        return transformers_format.parse_architecture(settings, preprocessor, quiet=bool(source.mean))
    raise UserError(
        f"{source.name} has no {CONFIG_FILE} in timm's or transformers' format."
        ' Set architecture to its timm name, such as architecture = "vit_small_patch14_dinov2".'
    )


def resolve_architecture(source: BackboneSource) -> Architecture:
    """Return the published architecture with the source's overrides. It downloads no weights."""
    published = _read_published_architecture(source)
    get_format_module(published).check_arguments(published, source.arguments.keys() - published.arguments.keys())
    normalisation = {"mean": source.mean or published.mean, "std": source.std or published.std}
    return published.model_copy(update=normalisation | {"arguments": {**published.arguments, **source.arguments}})


def _fetch_weights_files(source: BackboneSource) -> tuple[Path, ...]:
    if source.weights_file:
        return (source.weights_file,)
    path = next(filter(None, (_fetch_file(source, filename) for filename in WEIGHTS_FILES)), None)
    if path is None:
        raise UserError(
            f"{source.name} has no model.safetensors or pytorch_model.bin. Set backbone to its weights file."
        )
    if path.suffix != ".json":
        return (path,)
    filenames = sorted({Path(filename).name for filename in read_json(path)["weight_map"].values()})
    shards = {filename: _fetch_file(source, filename) for filename in filenames}
    if missing := [filename for filename, shard in shards.items() if not shard]:
        raise UserError(f"{source.name} lacks the weights shard {missing[0]}. Download it again.")
    return tuple(filter(None, shards.values()))


def fetch_backbone(source: BackboneSource) -> Backbone:
    """Return the backbone to start training from, and download its files if they are not cached."""
    return Backbone(resolve_architecture(source), _fetch_weights_files(source) if source.pretrained else ())


def restore_backbone(weights: Weights, name: str) -> Backbone:
    """Return the backbone that trained `weights` describe. Formats 1 and 2 describe none, and use the timm `name`."""
    if architecture := weights.details.get("architecture"):
        return Backbone(Architecture.model_validate(architecture))
    return Backbone(timm_format.get_architecture(name).model_copy(update={"fits_patches": False}))


def check_pretrained_weights(source: BackboneSource) -> None:
    """Raise a UserError if the weights are unavailable or do not match the architecture.

    A timm name without extra arguments always matches its weights, so they are not downloaded.
    """
    if not source.is_timm_name or source.arguments:
        backbone = fetch_backbone(source)
        if backbone.files:
            get_format_module(backbone.architecture).check_weights(backbone)
    elif source.pretrained:
        timm_format.get_repository(source.name)
