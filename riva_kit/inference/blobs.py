"""Scale-space detection of dark round blobs, such as nuclei, and the estimation of magnification from their sizes.

A blob's shape descriptor is invariant to magnification and stain. A two-layer network maps it to a weight and to the
size that such a blob has in the training fields. Each blob then votes for the ratio of its actual size to that one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel
from scipy.special import expit

OCTAVE_COUNT, LEVELS_PER_OCTAVE = 5, 3
BASE_SIGMA = 1.2  # of each octave, in that octave's pixels
MAX_BLOB_COUNT = 200  # per image
# Contrast is a difference of Gaussians in optical density. Bare glass stays below the first, and nuclei exceed both.
MIN_CONTRAST, STRONG_CONTRAST = 0.008, 0.03
MIN_STRONG_BLOB_COUNT = 5  # An image with fewer is treated as background.
RING_RADII = np.array([0.5, 1.0, 1.5, 2.1, 3.0, 4.2, 6.0, 8.5])  # in blob sizes
RING_DIRECTIONS = np.exp(2j * np.pi * np.arange(12) / 12)
INTENSITY_OFFSET = 4  # grey levels that are added before the logarithm, which limits the noise of black pixels
DENSITY_TABLE = -np.log((np.arange(256, dtype=np.float32) + INTENSITY_OFFSET) / (255 + INTENSITY_OFFSET))
GREY_WEIGHTS = np.array([0.35, 0.5, 0.15], np.float32)  # Stains absorb green most.

HIDDEN_SIZE, TRAINING_STEPS, IMAGES_PER_BATCH, BLOBS_PER_IMAGE = 32, 200, 16, 120
LEARNING_RATE, WEIGHT_DECAY = 0.02, 0.5
MIN_VOTE_WEIGHT = 1e-9
VOTE_LOSS_WEIGHT = 0.3  # of the individual votes' errors, relative to the error of their mean


@dataclass(frozen=True)
class Blobs:
    """An image's blobs, in order of descending contrast."""

    size: np.ndarray  # (N,): the sigma of the best-fitting Gaussian, in pixels; about 0.7 of the radius
    descriptors: np.ndarray  # (N, features)
    density: np.ndarray  # (N, 3): the RGB optical density at the centre, minus that of the glass


def remove_density_offset(density: np.ndarray) -> np.ndarray:
    """Convert values of DENSITY_TABLE to true optical densities, which are proportional to the stain."""
    return -np.log((np.exp(-density) * (255 + INTENSITY_OFFSET) - INTENSITY_OFFSET).clip(1) / 255)


def _find_peaks(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the local maxima of `differences` (3, H, W) that are on its middle level."""
    local_maximum = cv2.dilate(differences.max(0), np.ones((3, 3), np.uint8))
    y, x = np.nonzero((differences[1] >= local_maximum) & (differences[1] > MIN_CONTRAST))
    order = np.argsort(-differences[1, y, x], kind="stable")[:MAX_BLOB_COUNT]
    return y[order], x[order]


def _sample_pixels(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate `image` at `points` (N, M), each of which is x + iy."""
    x, y = points.real.astype(np.float32), points.imag.astype(np.float32)
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _compute_descriptors(grey: np.ndarray, centres: np.ndarray, size: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Return statistics (N, features) of the density on rings around each blob, relative to its size and contrast."""
    centre_values = _sample_pixels(grey, centres[:, None])
    ring_values = _sample_pixels(grey, centres[:, None] + size[:, None] * np.outer(RING_RADII, RING_DIRECTIONS).ravel())
    rings = ((centre_values - ring_values) / contrast[:, None]).reshape(-1, len(RING_RADII), len(RING_DIRECTIONS))
    ordered, roughness = np.sort(rings, 2), np.abs(rings - np.roll(rings, 1, 2)).mean(2)
    ring_features = [rings.mean(2), rings.std(2), ordered[..., 1], ordered[..., -2], roughness]
    return np.arcsinh(np.hstack([*ring_features, centre_values / contrast[:, None]]))


def _search_scale_space(density: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the contrasts, sizes, descriptors and densities of the blobs on each level that has any."""
    sigmas = BASE_SIGMA * 2 ** (np.arange(LEVELS_PER_OCTAVE + 3) / LEVELS_PER_OCTAVE)
    grey = cv2.GaussianBlur(density @ GREY_WEIGHTS, (0, 0), np.sqrt(BASE_SIGMA**2 - 0.5**2))  # A pixel has sigma 0.5.
    for stride in 2 ** np.arange(OCTAVE_COUNT):
        blurred = [grey]
        for added_sigma in np.sqrt(np.diff(sigmas**2)):
            blurred.append(cv2.GaussianBlur(blurred[-1], (0, 0), added_sigma))
        differences = -np.diff(blurred, axis=0)
        for level in range(1, LEVELS_PER_OCTAVE + 1):
            y, x = _find_peaks(differences[level - 1 : level + 2])
            if len(y):
                finer, contrast, coarser = differences[level - 1 : level + 2, y, x]
                level_offset = (coarser - finer) / (2 * (2 * contrast - finer - coarser) + 1e-9)  # a parabola's vertex
                size = sigmas[level] * 2 ** ((0.5 + level_offset) / LEVELS_PER_OCTAVE)
                descriptors = _compute_descriptors(blurred[level - 1], x + 1j * y, size, contrast)
                yield contrast, size * stride, descriptors, density[y * stride, x * stride]
        grey = np.ascontiguousarray(blurred[LEVELS_PER_OCTAVE][::2, ::2])


def find_blobs(image: np.ndarray, zoom: float) -> Blobs | None:
    """Search an RGB image (H, W, 3) at `zoom` times its size. Returns None if it has too few strong blobs."""
    size = (np.array(image.shape[1::-1]) * zoom).round().astype(int).clip(1)
    resized = cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    density = cv2.LUT(resized, DENSITY_TABLE)
    glass_density = np.quantile(density[::4, ::4], 0.03, axis=(0, 1)).astype(np.float32)
    levels = [*_search_scale_space(density - glass_density)]
    if sum((contrast > STRONG_CONTRAST).sum() for contrast, *_ in levels) < MIN_STRONG_BLOB_COUNT:
        return None
    columns = [np.concatenate(arrays) for arrays in zip(*levels, strict=True)]
    order = np.argsort(-columns[0], kind="stable")[:MAX_BLOB_COUNT]
    contrast, sizes, descriptors, densities = (column[order] for column in columns)
    densities = densities.clip(0.05)
    # Contrast and density relative to the strongest blobs distinguish nuclei from specks at any stain.
    ratios = [np.log(values / values[:MIN_STRONG_BLOB_COUNT].mean()) for values in (contrast, densities @ GREY_WEIGHTS)]
    return Blobs(sizes / zoom, np.column_stack([descriptors, *ratios]), densities)


class SizeEstimator(BaseModel):
    """The weights and biases of the network's two layers."""

    first: list[list[float]]
    first_bias: list[float]
    second: list[list[float]]
    second_bias: list[float]

    def predict(self, blobs: Blobs) -> tuple[float, float]:
        """Return the weighted mean of the blobs' votes for the log scale, and the sum of their weights."""
        output = (blobs.descriptors @ self.first + self.first_bias).clip(0) @ self.second + self.second_bias
        weights = expit(output[:, 1]) + MIN_VOTE_WEIGHT
        return float(np.average(np.log(blobs.size) - output[:, 0], weights=weights)), float(weights.sum())


def _stack_padded(arrays: list[np.ndarray]) -> np.ndarray:
    """Return (images, MAX_BLOB_COUNT, ...). An image with fewer blobs is padded by repeating them."""
    return np.array([array[np.arange(MAX_BLOB_COUNT) % len(array)] for array in arrays], np.float32)


def fit_size_estimator(images: Sequence[Blobs]) -> SizeEstimator:
    """Train on the blobs of images that are all at the training scale."""
    import torch  # Prediction needs only numpy.

    features = torch.tensor(_stack_padded([blobs.descriptors for blobs in images]))
    log_size = torch.tensor(_stack_padded([blobs.size for blobs in images])).log()
    mean, deviation = features.mean((0, 1)), features.std((0, 1)) + 1e-3
    features, output_offset = (features - mean) / deviation, torch.tensor([log_size.mean(), 0.0])
    log_size = log_size - output_offset[0]

    generator = torch.Generator().manual_seed(0)
    shapes = [(len(mean), HIDDEN_SIZE), (HIDDEN_SIZE,), (HIDDEN_SIZE, 2), (2,)]
    parameters = [(0.1 * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]
    first, first_bias, second, second_bias = parameters
    optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY)
    for step in range(TRAINING_STEPS):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / TRAINING_STEPS)
        image_indices = torch.randint(len(images), (IMAGES_PER_BATCH, 1), generator=generator)
        blob_indices = torch.randperm(MAX_BLOB_COUNT, generator=generator)[:BLOBS_PER_IMAGE]
        output = (features[image_indices, blob_indices] @ first + first_bias).relu() @ second + second_bias
        votes = log_size[image_indices, blob_indices] - output[..., 0]
        weights = output[..., 1].sigmoid() + MIN_VOTE_WEIGHT
        fractions = weights / weights.sum(1, keepdim=True)
        loss = (votes * fractions).sum(1).abs() + VOTE_LOSS_WEIGHT * (votes.abs() * fractions).sum(1)
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()

    first, first_bias, second, second_bias = (parameter.detach() for parameter in parameters)
    return SizeEstimator(  # The standardization of input and output is folded into the layers.
        first=(first / deviation[:, None]).tolist(),
        first_bias=(first_bias - (mean / deviation) @ first).tolist(),
        second=second.tolist(),
        second_bias=(second_bias + output_offset).tolist(),
    )
