"""Converting 16-bit pixels to 8 bits, with one bit depth for the images of a camera."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

CAMERA_BITS = (8, 10, 12, 14, 16)
DEPTH_STEP = 2  # bits between consecutive CAMERA_BITS


@dataclass(frozen=True)
class DepthEvidence:
    """The evidence of one 16-bit image for its camera's bit depth. Most files state 16 bits for any depth."""

    bit_depth: int  # the depth if `is_exact`, and otherwise a lower bound: the smallest that represents every pixel
    is_exact: bool
    sensor_size: tuple[int, ...]  # the image's sides, sorted


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    return (pixels[..., :-1], pixels[..., -1]) if has_alpha else (pixels, None)


def measure_depth(pixels: np.ndarray, stated_bits: int | None = None) -> DepthEvidence:
    """Infer the bit depth of `pixels`, (H, W) or (H, W, channels). `stated_bits` is the file's metadata."""
    colour, sensor_size = _split_alpha(pixels)[0], tuple(sorted(pixels.shape[:2]))
    max_value = min(int(colour.max()), 65535)
    if stated_bits and 8 <= stated_bits < 16 and max_value < 2**stated_bits:
        return DepthEvidence(stated_bits, True, sensor_size)
    if max_value % 257 == 0 and not (colour % np.uint16(257)).any():  # 8 bits stretched to 16, however dark
        return DepthEvidence(16, True, sensor_size)
    return DepthEvidence(next(bits for bits in CAMERA_BITS if max_value < 2**bits), False, sensor_size)


def resolve_depth(image: DepthEvidence, image_set: Iterable[DepthEvidence]) -> int:
    """The greatest depth that `image` or another image of its camera needs.

    Images of one size that state no depth come from one camera. Any other image may be a crop or come from a second
    camera, so it counts only if it is at most DEPTH_STEP deeper. `image_set` is not iterated if `image` suffices.
    """
    if image.is_exact or image.bit_depth == CAMERA_BITS[-1]:
        return image.bit_depth
    return max(
        other.bit_depth
        for other in (image, *image_set)
        if (other.sensor_size == image.sensor_size and not other.is_exact)
        or other.bit_depth <= image.bit_depth + DEPTH_STEP
    )


def to_8_bits(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """`pixels` is grey (H, W) or (H, W, channels). `bit_depth` does not apply to alpha, whose range may differ."""
    colour, alpha = _split_alpha(pixels)
    if alpha is not None:
        return np.dstack([to_8_bits(colour, bit_depth), to_8_bits(alpha, measure_depth(alpha).bit_depth)])
    return (pixels.clip(0, 2**bit_depth - 1) >> (bit_depth - 8)).astype(np.uint8)
