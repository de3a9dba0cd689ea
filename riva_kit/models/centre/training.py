"""Training the centre detector on crops: its targets, its samples and its loss."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from riva_kit.models.centre import CentreConfig
from riva_kit.models.centre.network import STRIDE, CentreNet, compute_heat_sigma
from riva_kit.training.augmentation import cut_crop, random_rotation, restain
from riva_kit.training.job import Job
from riva_kit.training.loading import CachedFields
from riva_kit.training.loop import Schedule, train_network

CELL_CROP_FRACTION = 0.7  # of the crops are sampled around a cell, and the others uniformly over a field
HEAD_LEARNING_RATE = 3e-3  # for the layers that are not pretrained


def build_targets(xy: np.ndarray, classes: np.ndarray, size: int, sigma: float) -> tuple[np.ndarray, ...]:
    """Return heat (h, w), offsets (2, h, w) and class ids (h, w) of the nearest cell. `xy` (N, 2) is in grid units."""
    grid = np.stack(np.meshgrid(np.arange(size), np.arange(size))).astype(np.float32) + 0.5
    is_near = (np.abs(xy - size / 2) < size / 2 + 2 * sigma).all(1)
    if not is_near.any():
        return 0 * grid[0], 0 * grid, np.zeros((size, size), np.int64)
    offsets = xy[is_near].astype(np.float32)[:, :, None, None] - grid
    squared_distances = (offsets**2).sum(1)
    nearest = squared_distances.argmin(0)
    heat = np.exp(squared_distances.min(0) / np.float32(-2 * sigma**2))
    return heat, np.take_along_axis(offsets, nearest[None, None], 0)[0], classes[is_near][nearest]


def draw_sample(fields: CachedFields, size: int, sigma: float, rng: np.random.Generator) -> tuple:
    """Return an augmented crop (size, size, 3) and its targets."""
    if rng.random() < CELL_CROP_FRACTION:
        cell = fields.sample_cell_index(rng)
        field, centre = fields.field[cell], fields.xy[cell] + rng.uniform(-0.4, 0.4, 2) * size
    else:
        field = rng.integers(len(fields.images))
        centre = rng.random(2) * fields.images[field].shape[1::-1]
    image_size = np.array(fields.images[field].shape[1::-1])
    inset = np.minimum(0.35 * size, image_size / 2)  # Most of a crop stays inside its field.
    centre, transform = centre.clip(inset, image_size - inset), random_rotation(rng)
    cell_slice = slice(*fields.field.searchsorted([field, field + 1]))
    xy = (fields.xy[cell_slice] - centre) @ transform.T + size / 2
    crop = restain(cut_crop(fields.images[field], centre, transform, size), rng)
    return crop, *build_targets(xy / STRIDE, fields.classes[cell_slice], size // STRIDE, sigma)


def compute_loss(
    network: CentreNet, pixels: torch.Tensor, heat: torch.Tensor, offsets: torch.Tensor, classes: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Return the loss terms. Each grid point's offset and class losses are weighted by its target `heat` (B, h, w).

    The class id of an unclassified cell is the number of classes, and it adds nothing to the class loss.
    """
    heat_logits, predicted_offsets, class_logits = network(pixels)
    heat_loss = F.binary_cross_entropy_with_logits(heat_logits[:, 0], heat, reduction="sum")
    offset_loss = F.smooth_l1_loss(predicted_offsets, offsets, reduction="none", beta=0.1).sum(1)
    class_loss = F.cross_entropy(class_logits, classes, reduction="none", ignore_index=class_logits.shape[1])
    sums = {"heat": heat_loss, "offset": 2 * (heat * offset_loss).sum(), "class": (heat * class_loss).sum()}
    return {name: term / heat.sum().clamp(min=len(heat)) for name, term in sums.items()}


def fit_network(config: CentreConfig, network: CentreNet, job: Job) -> dict[str, int]:
    """Train `network` in place, and return the details to store with its weights."""
    fields = CachedFields.load(job.train, job.geometry.class_count, config.scale)
    head_parameters = [parameter for name, parameter in network.named_parameters() if not name.startswith("backbone.")]
    groups = [
        {"params": network.backbone.parameters(), "lr": config.learning_rate},
        {"params": head_parameters, "lr": HEAD_LEARNING_RATE},
    ]
    draw = partial(draw_sample, fields, config.input_size, compute_heat_sigma(config, job.geometry))
    schedule = Schedule(config.batch, config.steps, config.min_steps, config.seed)
    return {"steps": train_network(network, groups, partial(compute_loss, network), draw, schedule, job)}
