"""Data loading: an in-memory cache of fields, class-weighted sampling of cells, and an infinite batch iterator."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from riva_kit.data.boxes import XY, count_classes
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image
from riva_kit.training.augmentation import rescale_image
from riva_kit.training.job import Job
from riva_kit.utils.concurrency import map_in_threads

DrawSample = Callable[[np.random.Generator], Sequence[np.ndarray]]


@dataclass(frozen=True)
class CachedFields:
    """Fields that are decoded once and kept in memory at one scale, with their N cells."""

    images: list[np.ndarray]
    field: np.ndarray  # (N,): each cell's index into `images`
    xy: np.ndarray  # (N, 2), in that image's pixels
    classes: np.ndarray  # (N,)
    class_weights: np.ndarray  # (classes,): 1 / sqrt(cell count), which partly balances the classes

    @classmethod
    def load(cls, fields: Fields, class_count: int, scale: float = 1.0) -> "CachedFields":
        """Decode `fields`, and resize their images and cell positions by `scale`."""
        scaled = map_in_threads(lambda path: rescale_image(read_image(path), scale), fields.images.values(), "loading")
        tables = [cells for _, _, cells in fields]
        field_indices = np.repeat(np.arange(len(tables)), [len(cells) for cells in tables])
        xy = np.vstack([cells[XY].to_numpy() * factors for cells, (_, factors) in zip(tables, scaled, strict=True)])
        classes = np.concatenate([cells["class"] for cells in tables])
        class_weights = 1 / np.sqrt(count_classes(classes, class_count).clip(1))
        return cls([image for image, _ in scaled], field_indices, xy, classes, class_weights)

    @cached_property
    def _cumulative_probabilities(self) -> np.ndarray:
        cumulative_weights = self.class_weights[self.classes].cumsum()
        return cumulative_weights / cumulative_weights[-1]

    def sample_cell_index(self, rng: np.random.Generator) -> int:
        """Return the index of a random cell, with a probability proportional to its class weight."""
        return int(self._cumulative_probabilities.searchsorted(rng.random()))


class SampleStream(IterableDataset):
    """An infinite stream of `draw_sample` results, with an independent random generator in each worker."""

    def __init__(self, draw_sample: DrawSample, seed: Sequence[int]) -> None:
        self.draw_sample, self.seed = draw_sample, seed

    def __iter__(self) -> Iterator[Sequence[np.ndarray]]:
        worker = get_worker_info()
        rng = np.random.default_rng([*self.seed, worker.id if worker else 0])
        while True:
            yield self.draw_sample(rng)


def iterate_batches(
    draw_sample: DrawSample, batch_size: int, seed: Sequence[int], job: Job
) -> Iterator[list[torch.Tensor]]:
    """Yield batches indefinitely: one tensor (batch_size, ...) on `job.device` for each array of a sample."""
    options: dict[str, Any] = {"pin_memory": job.device.type == "cuda"}
    if job.worker_count:
        options |= {"num_workers": job.worker_count, "multiprocessing_context": "fork"}
    for batch in DataLoader(SampleStream(draw_sample, seed), batch_size, **options):
        yield [tensor.to(job.device, non_blocking=True) for tensor in batch]
