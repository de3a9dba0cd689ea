"""Predicting with a trained crop classifier."""

import numpy as np
import torch

from riva_kit.models._backbones.network import run_network
from riva_kit.models.classifier import ClassifierConfig
from riva_kit.models.classifier.network import INFERENCE_BATCH_SIZE, compute_crop_scales
from riva_kit.training.augmentation import cut_crop, rescale_image, rotation
from riva_kit.training.weights import Geometry, Weights


class CropClassifier:
    def __init__(self, config: ClassifierConfig, weights: Weights, geometry: Geometry, device: torch.device) -> None:
        self.config, self.geometry, self.device = config, geometry, device
        self.network = config.load_network(weights, geometry, device)

    @torch.inference_mode()
    def classify(self, image: np.ndarray, xy: np.ndarray, views: int) -> np.ndarray:
        """Return the probabilities (N, classes) at `xy` (N, 2), from the mean logits of `views` rotations and flips.

        A rescorer's rows omit the "not a cell" column, so they sum to P(cell).
        """
        scale, zoom = compute_crop_scales(self.config, self.geometry)
        scaled, factors = rescale_image(image, scale)
        transforms = [rotation(2 * np.pi * (view + 0.3) / views, view % 2 == 1, zoom) for view in range(views)]
        crop_views = [(centre, transform) for centre in xy * factors for transform in transforms]
        logits = [self.network.prior.new_empty(0, len(self.network.prior))]
        for start in range(0, len(crop_views), INFERENCE_BATCH_SIZE):
            crops = [
                cut_crop(scaled, *view, self.config.input_size)
                for view in crop_views[start : start + INFERENCE_BATCH_SIZE]
            ]
            logits.append(run_network(self.network, np.stack(crops), self.device) + self.network.prior)
        probabilities = torch.cat(logits).unflatten(0, (len(xy), views)).mean(1).softmax(1)
        return probabilities[:, -self.geometry.class_count :].cpu().numpy()
