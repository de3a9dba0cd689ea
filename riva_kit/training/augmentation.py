"""Crops of fields, with augmentation for cytology: any rotation, stain and focus jitter, and little scaling."""

import cv2
import numpy as np

PADDING_COLOR = (200, 200, 200)  # fills the area outside a field, in both training and prediction
MAX_ZOOM = 0.07  # relative. It is small because a nucleus's size is a diagnostic feature.

cv2.setNumThreads(0)  # OpenCV's thread pool is not fork-safe, and crops are too small to benefit from it.


def rescale_image(image: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Resize an image (H, W, 3) by about `scale`. Returns it with the exact factors (2,) for x and y."""
    size = np.array(image.shape[1::-1])
    target_size = (size * scale).round().astype(int).clip(1)
    if (target_size == size).all():
        return image, np.ones(2)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, target_size.tolist(), interpolation=interpolation), target_size / size


def rotation(angle: float, mirrored: bool = False, zoom: float = 1.0) -> np.ndarray:
    """Return the matrix (2, 2) that maps offsets in a field to offsets in a crop. `angle` is in radians."""
    cos, sin = np.cos(angle), np.sin(angle)
    return zoom * np.array([[cos, -sin], [sin, cos]]) * [-1 if mirrored else 1, 1]


def random_rotation(rng: np.random.Generator) -> np.ndarray:
    """Return a `rotation` matrix (2, 2) with a random angle, reflection and zoom."""
    return rotation(rng.uniform(0, 2 * np.pi), rng.random() < 0.5, rng.uniform(1 - MAX_ZOOM, 1 + MAX_ZOOM))


def cut_crop(image: np.ndarray, centre: np.ndarray, transform: np.ndarray, side: int) -> np.ndarray:
    """Return the crop (side, side, 3) that maps the image's point p to `transform @ (p - centre) + side / 2`."""
    # Integer coordinates are pixel centres in OpenCV, and pixel corners in the competition's format.
    translation = side / 2 - 0.5 - transform @ (centre - 0.5)
    affine = np.column_stack([transform, translation])
    return cv2.warpAffine(image, affine, (side, side), flags=cv2.INTER_LINEAR, borderValue=PADDING_COLOR)


def restain(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Jitter the stain density (a gamma per channel), brightness and sharpness of a uint8 crop (H, W, 3)."""
    # Wider ranges did not improve the centre detector on CRIC.
    density = rng.uniform(0.85, 1.18) * rng.uniform(0.93, 1.07, 3)
    lookup_table = 255 * rng.uniform(0.93, 1.07) * np.linspace(0, 1, 256)[:, None] ** density
    crop = cv2.LUT(crop, lookup_table.round().clip(0, 255).astype(np.uint8)[None])
    if rng.random() < 0.5:
        sharpness = rng.uniform(-0.7, 1.0)  # The range is asymmetric because the rotation's interpolation blurs.
        crop = cv2.addWeighted(crop, 1 + sharpness, cv2.GaussianBlur(crop, (5, 5), 1.0), -sharpness, 0)
    return crop
