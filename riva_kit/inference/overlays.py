"""Removing overlays (scale bars, text, frames, an eyepiece's surround) before an image is measured."""

import cv2
import numpy as np

MAX_SURROUND_VALUE = 48  # of every channel in an unlit surround
MIN_SURROUND_FRACTION = 0.002  # of the image's area
FLAT_WINDOW, MAX_FLAT_RANGE = 15, 1  # pixels; 8-bit levels within that window
MIN_GLASS_DIFFERENCE = 8  # 8-bit levels by which a flat region must differ from the glass to be an overlay
# A drawn edge has this contrast within 3 pixels, and that is this fraction of the contrast within 9 pixels.
MIN_STEP_CONTRAST, MIN_STEP_FRACTION = 70, 0.72
MAX_INK_ERROR = 12  # 8-bit levels between a drawn color and a corner of the RGB cube
MAX_DISC_ERROR = 0.2  # relative difference between the area of a nucleus and that of a disc of its diameter
# These are fractions of the image's shorter side.
MAX_LETTER_GAP, MIN_LINE_LENGTH, MARGIN, MAX_FALLOFF = 0.01, 0.07, 0.008, 0.2
MIN_REFERENCE_SIDE = 900  # Overlays on smaller images are assumed to be as large as on one with this side.
GLASS_QUANTILE, MIN_LIT_FRACTION = 0.9, 0.9


def _apply_morphology(image: np.ndarray, operation: int, height: int, width: int) -> np.ndarray:
    """Use a rectangular kernel whose sides are rounded up to odd numbers, and replicate the border."""
    kernel = np.ones((height | 1, width | 1), np.uint8)
    return cv2.morphologyEx(image, operation, kernel, borderType=cv2.BORDER_REPLICATE)


def _max_over_channels(image: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def _compute_local_range(image: np.ndarray, window: int) -> np.ndarray:
    return _max_over_channels(_apply_morphology(image, cv2.MORPH_GRADIENT, window, window))


def _find_non_discs(mask: np.ndarray, min_area: float = 0) -> np.ndarray:
    """The connected components of `mask` with at least `min_area` pixels, except those shaped like a nucleus."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    area, diameter = stats[:, cv2.CC_STAT_AREA], stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(1)
    fill = area / (np.pi / 4 * diameter.clip(1) ** 2)
    return mask & ((area >= min_area) & (np.abs(fill - 1) > MAX_DISC_ERROR))[labels]


def _select_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The connected components of `mask` that contain a pixel of `seeds`."""
    label_count, labels = cv2.connectedComponents(mask.view(np.uint8))
    return mask & (np.bincount(labels[seeds], minlength=label_count) > 0)[labels]


def _find_unlit_surround(image: np.ndarray, side: int) -> np.ndarray:
    """Large dark regions in a corner, which may be noisy, with the gradual falloff of light around them."""
    brightness = cv2.blur(_max_over_channels(image), (5, 5))
    is_corner = np.zeros(brightness.shape, bool)
    is_corner[np.ix_([0, -1], [0, -1])] = True
    dark = _find_non_discs(brightness <= MAX_SURROUND_VALUE, MIN_SURROUND_FRACTION * brightness.size)
    surround = _select_components(dark, is_corner)
    if not surround.any():
        return surround
    distance = cv2.distanceTransform((~surround).view(np.uint8), cv2.DIST_L2, 3)
    radii = np.arange(0, MAX_FALLOFF * side, MARGIN * side)
    rings, sampled = np.digitize(distance[::2, ::2], radii, right=True), brightness[::2, ::2]
    lit = [np.quantile(sampled[rings == ring], GLASS_QUANTILE) for ring in range(rings.max() + 1) if ring in rings]
    return distance <= radii[min(int(np.argmax(np.array(lit) >= MIN_LIT_FRACTION * max(lit))), len(radii) - 1)]


def _find_flat_regions(image: np.ndarray) -> np.ndarray:
    """Large regions of one exact color, which a camera does not produce: panels, padding and drawn surrounds."""
    is_flat = (_compute_local_range(image, FLAT_WINDOW) <= MAX_FLAT_RANGE).view(np.uint8)
    is_flat = _apply_morphology(is_flat, cv2.MORPH_DILATE, FLAT_WINDOW, FLAT_WINDOW).view(bool)
    return _find_non_discs(is_flat, MIN_SURROUND_FRACTION * is_flat.size)


def _find_strokes(image: np.ndarray, side: int) -> np.ndarray:
    """Bars, text and arrows: step edges that form a long axis-aligned line, or that bound a pure color."""
    contrast = _compute_local_range(image, 3)
    steps = (contrast >= MIN_STEP_CONTRAST) & (contrast >= MIN_STEP_FRACTION * _compute_local_range(image, 9))
    gap, length = round(MAX_LETTER_GAP * side), round(MIN_LINE_LENGTH * side)
    joined = _apply_morphology(steps.view(np.uint8), cv2.MORPH_CLOSE, gap, gap)
    lines = [_apply_morphology(joined, cv2.MORPH_OPEN, *shape) for shape in ((1, length), (length, 1))]
    is_pure = _max_over_channels(np.minimum(image, 255 - image)) <= MAX_INK_ERROR
    ink = _find_non_discs(is_pure & (_max_over_channels(255 - image) > MAX_INK_ERROR))
    return _select_components(joined.view(bool) | ink, (lines[0] | lines[1]).view(bool) | (ink & steps))


def remove_overlays(image: np.ndarray) -> np.ndarray:
    """Return an RGB image (H, W, 3) with its overlays and surrounds filled with the color of its glass."""
    side = max(min(image.shape[:2]), MIN_REFERENCE_SIDE)
    drawn, flat = _find_unlit_surround(image, side) | _find_strokes(image, side), _find_flat_regions(image)
    margin = 2 * round(MARGIN * side)
    excluded = _apply_morphology((drawn | flat).view(np.uint8), cv2.MORPH_DILATE, margin, margin).view(bool)
    specimen = image[::4, ::4][~excluded[::4, ::4]]
    if not excluded.any() or not len(specimen):
        return image
    glass = np.quantile(specimen, GLASS_QUANTILE, axis=0).astype(np.uint8)
    # Overexposed or heavily compressed glass is flat too, and the nuclei beside it must stay.
    flat &= _max_over_channels(np.maximum(image, glass) - np.minimum(image, glass)) > MIN_GLASS_DIFFERENCE
    mask = _apply_morphology((drawn | flat).view(np.uint8), cv2.MORPH_DILATE, margin, margin).view(bool)
    return np.where(mask[..., None], glass, image)
