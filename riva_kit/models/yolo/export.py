"""Writing fields to a scratch directory in Ultralytics' layout, with the paper's pre-processing (section 3.2)."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from riva_kit.data.boxes import XYWH
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image
from riva_kit.utils.concurrency import map_in_threads

VARIANT_COUNT = 3
FLIPS = np.array([(False, False), (True, False), (False, True), (True, True)])  # horizontal, vertical


def flip_boxes(normalised: np.ndarray, flip: int) -> np.ndarray:
    """Apply FLIPS[flip] to centre boxes (N, 4) in fractions of the image size."""
    return np.where([*FLIPS[flip], False, False], 1 - normalised, normalised)


def parse_image_name(image_file: str) -> tuple[int, int]:
    """Return an exported image's field index, and its flip as an index into FLIPS."""
    field_index, flip = Path(image_file).stem.split("_")
    return int(field_index), int(flip)


class NoisePool:
    """Gaussian noise for many images. Each gets a slice of one buffer, which is faster than sampling per image."""

    def __init__(self, std: float, max_image_elements: int, seed: int) -> None:
        pool = (std * np.random.default_rng(seed).standard_normal(2 * max_image_elements, np.float32)).round()
        self.positive, self.negative = (signed.clip(0, 255).astype(np.uint8) for signed in (pool, -pool))
        self.seed = seed

    def add_noise(self, image: np.ndarray, sample_index: int) -> np.ndarray:
        """Return `image` plus the noise for `sample_index`, which is deterministic."""
        start = np.random.default_rng([self.seed, sample_index]).integers(len(self.positive) - image.size)
        positive, negative = (
            pool[start : start + image.size].reshape(image.shape) for pool in (self.positive, self.negative)
        )
        return cv2.subtract(cv2.add(image, positive), negative)


def create_variant(image: np.ndarray, flip: int, noise: NoisePool | None, sample_index: int) -> np.ndarray:
    """Return `image` (H, W, 3) with the flip FLIPS[flip] and the noise for `sample_index`."""
    horizontal, vertical = FLIPS[flip]
    if horizontal or vertical:
        image = cv2.flip(image, -1 if horizontal and vertical else int(horizontal))
    return noise.add_noise(image, sample_index) if noise else image


def export_fields(
    fields: Fields, output_directory: Path, image_size: int, with_variants: bool = False, seed: int = 0
) -> str:
    """Write each field downscaled to `image_size`, and return the path of the image directory.

    If `with_variants`, a field appears with three of its four flips. Each variant has flipped labels, but is a hard
    link to the unflipped image: the training dataset flips it and adds the noise.
    """
    for subdirectory in ("images", "labels"):
        (output_directory / subdirectory).mkdir(parents=True)

    def write_field(indexed_field: tuple[int, tuple[str, Path, pd.DataFrame]]) -> None:
        field_index, (_, path, cells) = indexed_field
        image = read_image(path)
        height, width = image.shape[:2]
        # Ultralytics drops the entire image for one value outside 0..1.
        normalised = (cells[XYWH].to_numpy(float) / [width, height, width, height]).clip(0, 1)
        if (scale := image_size / max(height, width)) < 1:
            # Linear, as Ultralytics downscales the images that it predicts on.
            image = cv2.resize(image, (round(width * scale), round(height * scale)), interpolation=cv2.INTER_LINEAR)
        rng = np.random.default_rng([seed, field_index])
        flips = rng.permutation(len(FLIPS))[:VARIANT_COUNT] if with_variants else [0]
        image_path, *link_paths = (output_directory / f"images/{field_index:06}_{flip}.png" for flip in flips)
        image_path.write_bytes(cv2.imencode(".png", image[..., ::-1])[1].tobytes())
        for link_path in link_paths:
            link_path.hardlink_to(image_path)
        for flip in flips:
            labels = np.column_stack([cells["class"], flip_boxes(normalised, flip)])
            np.savetxt(output_directory / f"labels/{field_index:06}_{flip}.txt", labels, "%.7g")

    map_in_threads(write_field, enumerate(fields), "preparing")
    return str(output_directory / "images")
