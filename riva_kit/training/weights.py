"""A trained fold's weights, and their storage as STEM.safetensors and STEM.json."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from riva_kit.data.dataset import RIVA
from riva_kit.messages import UserError, format_list
from riva_kit.training import SHARED_WEIGHTS_FILE
from riva_kit.utils.files import read_json, write_bytes, write_json

State = dict[str, torch.Tensor]
MIN_HALF_PRECISION_ELEMENTS = 10_000


@dataclass(frozen=True)
class Geometry:
    """The properties of the training data that a model depends on. Lengths are in pixels."""

    class_count: int
    box_size: tuple[float, float]
    field_size: int  # the median of the training fields' longer sides

    @property
    def box_width(self) -> float:
        return self.box_size[0]

    def count_field_areas(self, image_shape: tuple[int, ...]) -> int:
        """Return an image's area in units of training fields, rounded, and at least 1."""
        return max(1, round(image_shape[0] * image_shape[1] / self.field_size**2))


@dataclass(frozen=True)
class Weights:
    state: State
    details: dict[str, Any] = field(default_factory=dict)  # any JSON values, such as the step count


def _get_class_count(details: dict[str, Any]) -> int:
    return details.get("class_count", len(RIVA.classes))  # Format 1 supported only RIVA's classes.


def load_initial_weights(network: torch.nn.Module, start: Weights, class_count: int, label: str) -> None:
    """Copy `start` into `network`. If their class counts differ, an output layer gets the rows that both have."""
    state, added_class_count = network.state_dict(), class_count - _get_class_count(start.details)

    def is_compatible(old: torch.Tensor, new: torch.Tensor) -> bool:
        is_per_class = old.dim() and old.shape[1:] == new.shape[1:] and len(new) - len(old) == added_class_count
        return old.shape == new.shape or bool(is_per_class)

    mismatched = [name for name in state if name in start.state and not is_compatible(start.state[name], state[name])]
    missing = sorted(state.keys() - dict(network.named_buffers()).keys() - start.state.keys())
    if mismatched or missing:
        raise UserError(
            f"{label}: the initial weights are for another network ({format_list(mismatched or missing, 2)})."
            " Keep the settings that define the architecture, such as backbone and width."
        )
    for name in state.keys() & start.state.keys():
        new, old = torch.atleast_1d(state[name], start.state[name])
        new[: len(old)] = old[: len(new)].to(new)
    network.load_state_dict(state)  # A transformers backbone's state_dict() renames tensors, and copies some.


def to_half_precision(state: State) -> State:
    """Convert the large matrices to fp16, in which a GPU computes them. Small tensors keep their precision."""

    def is_convertible(tensor: torch.Tensor) -> bool:
        is_large = tensor.dtype == torch.float32 and tensor.dim() > 1 and tensor.numel() >= MIN_HALF_PRECISION_ELEMENTS
        return is_large and bool(tensor.half().isfinite().all())

    return {name: tensor.half() if is_convertible(tensor) else tensor for name, tensor in state.items()}


def save_weights(stem: Path, weights: Weights, geometry: Geometry, seconds: float) -> None:
    """Write STEM.safetensors and then STEM.json, whose existence therefore means that the fold is finished."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.state.items()}
    write_bytes(stem.with_suffix(".safetensors"), save(tensors))
    write_json(stem.with_suffix(".json"), weights.details | asdict(geometry) | {"seconds": round(seconds, 1)})


def _load_tensors(stem: Path) -> State:
    shared_file = stem.with_name(SHARED_WEIGHTS_FILE)
    return (load_file(shared_file) if shared_file.exists() else {}) | load_file(stem.with_suffix(".safetensors"))


def deduplicate_fold_tensors(stems: list[Path]) -> None:
    """Move the tensors that are identical in all folds to SHARED_WEIGHTS_FILE. It is safe to interrupt."""
    if len(stems) < 2:
        return
    shared = _load_tensors(stems[0])
    for stem in stems[1:]:
        state = _load_tensors(stem)
        shared = {name: tensor for name, tensor in shared.items() if name in state and torch.equal(tensor, state[name])}
    write_bytes(stems[0].with_name(SHARED_WEIGHTS_FILE), save(shared))
    for stem in stems:
        state = {name: tensor for name, tensor in _load_tensors(stem).items() if name not in shared}
        write_bytes(stem.with_suffix(".safetensors"), save(state))


def load_weights(stem: Path) -> tuple[Weights, Geometry]:
    """Read the files of `save_weights`. Tensors that are stored in fp16 are returned in fp32."""
    details, tensors = read_json(stem.with_suffix(".json")), _load_tensors(stem)
    geometry = Geometry(_get_class_count(details), tuple(details["box_size"]), details["field_size"])
    state = {name: tensor.float() if tensor.dtype == torch.float16 else tensor for name, tensor in tensors.items()}
    return Weights(state, details), geometry
