"""Ultralytics' training datasets, with each field decoded once and cached in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ultralytics.data.dataset import YOLODataset

from riva_kit.models.yolo.export import NoisePool, create_variant, parse_image_name
from riva_kit.utils.concurrency import map_in_threads


class TrainingDataset(YOLODataset):
    def __init__(self, directory: str, batch: int, settings: Any, data: dict[str, Any]) -> None:
        # Ultralytics drops an image with a class id that has no name.
        data = data | {"names": data["names"] | {data["nc"]: "unclassified"}}
        super().__init__(
            img_path=directory, imgsz=settings.imgsz, batch_size=batch, hyp=settings, cache="ram", pad=0, data=data
        )
        self.noise = NoisePool(data["noise"], 3 * settings.imgsz**2, data["seed"]) if data.get("noise") else None
        self.has_unclassified = any((label["cls"] == data["nc"]).any() for label in self.labels)

    def check_cache_ram(self) -> bool:
        return True  # Ultralytics would count every variant, and then silently disable the cache.

    def cache_images(self) -> None:
        """Decode each field once, however many variants it has."""
        sample_by_field = {parse_image_name(file)[0]: sample for sample, file in enumerate(self.im_files)}
        decoded = map_in_threads(super().load_image, sample_by_field.values(), "loading")
        self.fields = dict(zip(sample_by_field, decoded, strict=True))

    def load_image(self, sample: int) -> tuple[np.ndarray, tuple[int, int], tuple[int, int]]:
        """Return the variant's pixels (H, W, 3), its original size and its resized size."""
        field, flip = parse_image_name(self.im_files[sample])
        image, original_size, size = self.fields[field]
        return create_variant(image, flip, self.noise, sample), original_size, size


def compute_sampling_probabilities(classes_per_field: Sequence[np.ndarray]) -> np.ndarray:
    """The paper's Eq. (2): w_c = sqrt(N / n_c). A field's weight is the mean over its cells, or 1 if it has none."""
    class_counts = np.bincount(np.concatenate(classes_per_field).astype(int))
    class_weights = np.sqrt(class_counts.sum() / class_counts.clip(1))
    weights = np.array([class_weights[ids.astype(int)].mean() if len(ids) else 1.0 for ids in classes_per_field])
    return weights / weights.sum()


class WeightedDataset(TrainingDataset):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.probabilities = compute_sampling_probabilities([label["cls"].ravel() for label in self.labels])

    def get_image_and_label(self, index: int) -> dict[str, Any]:
        # Mosaic fetches its other tiles here too. The global generator is the one that is seeded per worker.
        return super().get_image_and_label(int(np.random.choice(len(self.labels), p=self.probabilities)))
