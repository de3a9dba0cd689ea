"""Predicting with a trained centre detector."""

import numpy as np
import torch
from torch.nn import functional as F

from riva_kit.data.nuclei import Nuclei
from riva_kit.models._backbones.network import run_network
from riva_kit.models.centre import CentreConfig
from riva_kit.models.centre.network import HEAT_SIGMA, STRIDE, compute_heat_sigma
from riva_kit.training.augmentation import PADDING_COLOR, rescale_image
from riva_kit.training.weights import Geometry, Weights

MIN_HEAT = 0.01
MAX_GPU_BATCH_PIXELS = 5_000_000  # four views of a RIVA field. Batching such large images does not speed up a CPU.


def decode_nuclei(heat: torch.Tensor, offsets: torch.Tensor, classes: torch.Tensor, sigma: float) -> Nuclei:
    """Return nuclei in grid units, from `offsets` (2, h, w) and the probabilities `heat` (h, w), `classes` (C, h, w).

    A peak's 3 x 3 neighbours vote on its centre and class. One that points at an adjacent cell gets a low weight.
    """
    y, x = torch.nonzero((heat == F.max_pool2d(heat[None], 3, 1, 1)[0]) & (heat > MIN_HEAT), as_tuple=True)
    shifts = torch.tensor([-1, 0, 1])
    rows = (y[:, None] + shifts.repeat_interleave(3)).clamp(0, heat.shape[0] - 1)  # (N, 9)
    columns = (x[:, None] + shifts.repeat(3)).clamp(0, heat.shape[1] - 1)
    votes = torch.stack([columns, rows]) + 0.5 + offsets[:, rows, columns]  # (2, N, 9)
    vote_weights = heat[rows, columns] ** 2 * torch.exp(-((votes - votes[..., 4:5]) ** 2).sum(0) / (2 * sigma**2))
    vote_weights /= vote_weights.sum(1, keepdim=True)
    xy = (votes * vote_weights).sum(2)
    # The grid point is offset from the Gaussian's maximum, so extrapolate the heat to the predicted centre.
    peak_heat = heat[y, x] * torch.exp((offsets[:, y, x].clamp(-0.5, 0.5) ** 2).sum(0) / (2 * sigma**2))
    scores = (classes[:, rows, columns] * vote_weights).sum(2) * peak_heat.clamp(max=1)
    return Nuclei(xy.T.double().numpy(), scores.T.double().numpy())


class CentreDetector:
    def __init__(self, config: CentreConfig, weights: Weights, geometry: Geometry, device: torch.device) -> None:
        self.config, self.geometry, self.device = config, geometry, device
        self.network = config.load_network(weights, geometry, device)

    def _pad_image(self, scaled: np.ndarray) -> np.ndarray:
        margin = self.config.stride  # In training, there is always padding beyond a field's edge.
        padding = [(margin, margin + -length % margin) for length in scaled.shape[:2]]
        return np.pad(scaled, [*padding, (0, 0)], constant_values=PADDING_COLOR[0])

    def _to_image_coordinates(self, nuclei: Nuclei, factors: np.ndarray, size: tuple[int, ...]) -> Nuclei:
        xy = (nuclei.xy * STRIDE - self.config.stride) / factors
        clipped_xy = xy.clip(0, size)
        # A nucleus on the edge may be predicted just beyond it; a peak further out is in the padding.
        return Nuclei(clipped_xy, nuclei.scores)[np.abs(xy - clipped_xy).max(1) < HEAT_SIGMA * self.geometry.box_width]

    @torch.inference_mode()
    def detect_each(self, images: list[np.ndarray]) -> list[Nuclei]:
        """Return the nuclei of each of `images`, which all have the same shape (H, W, 3)."""
        scaled, factors = zip(*(rescale_image(image, self.config.scale) for image in images), strict=True)
        pixels, sigma = np.stack([*map(self._pad_image, scaled)]), compute_heat_sigma(self.config, self.geometry)
        batch_size = max(MAX_GPU_BATCH_PIXELS // pixels[0, ..., 0].size, 1) if self.device.type == "cuda" else 1
        detections = []
        for start in range(0, len(pixels), batch_size):
            outputs = [output.cpu() for output in run_network(self.network, pixels[start:][:batch_size], self.device)]
            for heat, offsets, classes in zip(*outputs, strict=True):
                detections.append(decode_nuclei(heat[0].sigmoid(), offsets, classes.softmax(0), sigma))
        return [self._to_image_coordinates(nuclei, factors[0], images[0].shape[1::-1]) for nuclei in detections]

    def detect(self, image: np.ndarray) -> Nuclei:
        return self.detect_each([image])[0]
