"""Correcting an image's magnification and stain to those of the training fields."""

from dataclasses import dataclass
from numbers import Real

import cv2
import numpy as np

from riva_kit.messages import UserError

MIN_RATIO, MAX_RATIO = 0.1, 10
Size = tuple[int, int]  # width and height


def parse_ratio(option: str, ratio: object) -> float | None:
    """Return the optional value of --scale or --stain as a built-in float."""
    if ratio is None:
        return None
    if not (isinstance(ratio, Real) and MIN_RATIO <= float(ratio) <= MAX_RATIO):
        raise UserError(
            f"--{option} is a ratio to the training fields, such as 2 for twice theirs. It must be from {MIN_RATIO}"
            f" to {MAX_RATIO}, not {f'{ratio:g}' if isinstance(ratio, Real) else repr(ratio)}."
        )
    return float(ratio)


@dataclass(frozen=True)
class Adjustment:
    """An image's ratios to the training fields. If both are 1, no pixel changes."""

    scale: float = 1.0  # 2 means that a cell is twice as many pixels wide.
    stain: float = 1.0  # 2 means that the optical density is twice as high.

    def get_adjusted_size(self, size: Size) -> Size:
        """Return the size that an image of `size` has at the training scale."""
        return max(round(size[0] / self.scale), 1), max(round(size[1] / self.scale), 1)

    def correct_stain(self, image: np.ndarray) -> np.ndarray:
        """Divide the optical density of a uint8 image by `stain`."""
        if self.stain == 1:
            return image
        return cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** (1 / self.stain)).round().astype(np.uint8))

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return a uint8 image (H, W, 3) at the training fields' scale and stain."""
        if self.scale != 1:
            size = self.get_adjusted_size((image.shape[1], image.shape[0]))
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if self.scale > 1 else cv2.INTER_CUBIC)
        return self.correct_stain(image)


IDENTITY_ADJUSTMENT = Adjustment()
