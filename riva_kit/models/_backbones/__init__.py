"""Backbones from timm, the Hugging Face Hub or a local checkpoint, as networks that return feature maps.

`resolution` turns a BackboneSource into a Backbone, and `network` builds that. This module does not import torch.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from riva_kit.utils.files import compute_digest, compute_sha256

REPOSITORY_PATTERN = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/[\w.-]+(?:@[\w./-]+)?)")
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
CHECKPOINT_GLOBS = (CONFIG_FILE, PREPROCESSOR_FILE, "model*.safetensors*", "pytorch_model*.bin*")


@dataclass(frozen=True)
class BackboneSource:
    """A backbone as a recipe specifies it. `name` is a timm name, a repository or an absolute path."""

    name: str
    architecture: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    pretrained: bool = True

    @property
    def repository(self) -> str | None:
        """OWNER/NAME or OWNER/NAME@REVISION, if `name` is a repository on Hugging Face."""
        return match[1] if (match := REPOSITORY_PATTERN.fullmatch(self.name)) else None

    @property
    def is_timm_name(self) -> bool:
        return not (self.repository or Path(self.name).is_absolute())

    @property
    def weights_file(self) -> Path | None:
        """The path, if `name` is a single local file."""
        return path if (path := Path(self.name)).is_absolute() and path.is_file() else None


class Architecture(BaseModel):
    """Everything needed to rebuild a backbone. It is stored with trained weights, so it contains no path."""

    library: Literal["timm", "transformers"]
    name: str  # timm's name, or transformers' model_type
    arguments: dict[str, Any]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    fits_patches: bool = True  # False in formats 1 and 2, which did not resize crops to a multiple of the patch size


@dataclass(frozen=True)
class Backbone:
    architecture: Architecture
    files: tuple[Path, ...] = ()  # the pretrained weights; empty for random initialisation


@dataclass(frozen=True)
class FeatureLayout:
    """The feature maps of an architecture: one for each of its blocks or stages."""

    strides: list[int]
    channels: list[int]
    has_fixed_size: bool  # True: it is built for square images of one size, as a transformer is.

    @property
    def has_single_stride(self) -> bool:
        """Whether all maps have the same stride, as in a plain ViT."""
        return len({*self.strides}) == 1

    @property
    def default_layers(self) -> list[int]:
        """The layers at 1/2 and 3/4 of the depth. The last layers are the most specific to the pretraining task."""
        return sorted({math.ceil(fraction * len(self.strides)) - 1 for fraction in (0.5, 0.75)})

    def round_input_size(self, input_size: int) -> int:
        """Round `input_size` down to a positive multiple of the patch or window size, if there is one."""
        patch_size = max(self.strides) if self.has_fixed_size else 1
        return max(input_size // patch_size, 1) * patch_size


def _list_checkpoint_files(directory: Path) -> list[Path]:
    return [file for pattern in CHECKPOINT_GLOBS for file in sorted(directory.glob(pattern))]


def resolve_backbone_path(name: str, base_directory: Path) -> Path | None:
    """Return the absolute path that `name` refers to, or None if it is a timm name or a repository.

    An existing checkpoint takes precedence over a timm name or repository. Any other directory does not.
    """
    exists = (base_directory / name).is_file() or _list_checkpoint_files(base_directory / name)
    is_name = re.fullmatch(r"\w[\w.-]*", name) or REPOSITORY_PATTERN.fullmatch(name)
    if is_name and not exists and not name.endswith(WEIGHTS_SUFFIXES):
        return None
    path = base_directory / Path(name.removeprefix("local-dir:")).expanduser()
    # A file in Hugging Face's cache is a symlink, and its config.json is in the symlink's directory.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


@cache
def _hash_file(path: Path, _size: int, _ctime_ns: int) -> str:
    """Cached, since a command computes a signature many times and a checkpoint may have gigabytes."""
    return compute_sha256(path)


def compute_checkpoint_hash(path: Path) -> str:
    """Return a hash of the weights and config files of the checkpoint directory or file `path`."""
    if path.is_dir():
        files = _list_checkpoint_files(path)
    else:
        files = [path, path.with_name(CONFIG_FILE), path.with_name(PREPROCESSOR_FILE)]
    return compute_digest(
        [_hash_file(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files if file.is_file()]
    )
