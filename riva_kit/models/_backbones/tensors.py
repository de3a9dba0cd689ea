"""Pretrained weights files: reading them without running code, packing them, and reporting mismatched tensors."""

import argparse
import re
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from riva_kit.messages import UserError, format_list
from riva_kit.models._backbones import Architecture, Backbone
from riva_kit.training.weights import State
from riva_kit.utils.files import write_atomically

ARCHITECTURE_METADATA_KEY = "riva-kit architecture"  # in a safetensors file's metadata
# The keys under which training scripts store a state dict, in order of preference, and their prefixes of tensor names.
STATE_KEYS = ("teacher", "state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
PREFIX_PATTERN = re.compile(r"^((module|_orig_mod|backbone)\.)+")
# Task-specific tensors, which are not part of the backbone.
HEAD_PATTERN = re.compile(
    r"(\w*head\w*|fc|fc_norm|\w*classifier|last_linear|text_\w+|visual_projection|logit_\w+)(\.|$)"
)


def _is_safetensors(path: Path) -> bool:
    """Test the content, since caches and Kaggle datasets rename files."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _read_state(path: Path) -> State:
    if _is_safetensors(path):
        return load_file(path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    state = next((checkpoint[key] for key in STATE_KEYS if isinstance(checkpoint.get(key), dict)), checkpoint)
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _make_unreadable_error(path: Path) -> UserError:
    return UserError(
        f"{path} is corrupt, or contains objects other than tensors, and unpickling those could run code."
        " Download it again, or save only its state_dict."
    )


def read_tensors(files: Iterable[Path]) -> State:
    """Return the merged tensors of `files`, without the name prefixes of training scripts."""
    state: State = {}
    for path in files:
        try:
            state |= _read_state(path)
        except Exception as error:  # Unpickling an arbitrary file can raise any exception.
            raise _make_unreadable_error(path) from error
    return {PREFIX_PATTERN.sub("", name): tensor for name, tensor in state.items()}


def pack_backbone(backbone: Backbone, path: Path) -> None:
    """Write the tensors and the architecture to `path`, without the local paths that checkpoints and configs record."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in read_tensors(backbone.files).items()}
    with write_atomically(path) as partial_path:
        save_file(tensors, partial_path, {ARCHITECTURE_METADATA_KEY: backbone.architecture.model_dump_json()})


def read_packed_architecture(path: Path) -> Architecture | None:
    """Return the architecture in a file from `pack_backbone`, or None for any other file."""
    if not _is_safetensors(path):
        return None
    try:
        with safe_open(path, "pt") as file:
            serialised = (file.metadata() or {}).get(ARCHITECTURE_METADATA_KEY)
        return Architecture.model_validate_json(serialised) if serialised else None
    except Exception as error:  # safetensors and pydantic have no common exception class.
        raise _make_unreadable_error(path) from error


def reject_mismatches(
    architecture: Architecture, missing: Collection[str], unexpected: Collection[str], mismatched: Collection[str]
) -> None:
    """Raise a UserError for any tensor name outside a head. timm and transformers would silently continue."""
    groups = {"missing": missing, "unexpected": unexpected, "shape mismatch in": mismatched}
    groups = {label: sorted(name for name in names if not HEAD_PATTERN.match(name)) for label, names in groups.items()}
    if problems := [f"{label} {format_list(names, 2)}" for label, names in groups.items() if names]:
        raise UserError(
            f"The backbone's weights do not match {architecture.name}: {'; '.join(problems)}."
            " Set architecture and backbone_args as on the model's page; see docs/backbones.md."
        )
