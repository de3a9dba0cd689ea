"""Stubs for the networks of `best`. They use the real training loop, checkpoints and weights files, in milliseconds."""

import numpy as np
import torch

from riva_kit.data.nuclei import Nuclei
from riva_kit.models.centre import CentreConfig
from riva_kit.models.classifier import ClassifierConfig
from riva_kit.training.loop import Schedule, train_network
from riva_kit.training.weights import Weights

FEATURE_COUNT = 200  # The weights then take 160 kB.


class StubModel:
    """A detector and a classifier that ignores the pixels. Its detections are offset by its `seed`."""

    def __init__(self, config, weights, geometry, device):
        self.offset, self.class_count, self.device = config.seed, geometry.class_count, device

    def detect(self, image):
        xy = np.array([[100.0, 100.0], [300.0, 300.0]]) + self.offset
        return Nuclei(xy, 0.9 * self.classify(image, xy, 1))

    def classify(self, image, xy, views):
        return np.full((len(xy), self.class_count), 1 / self.class_count)


def train_stub(config, job):
    network, is_resumed = torch.nn.Linear(FEATURE_COUNT, FEATURE_COUNT), job.checkpoint.path.exists()
    steps = train_network(
        network,
        [{"params": network.parameters(), "lr": config.learning_rate}],
        lambda features: network(features).square().mean(),
        lambda rng: [rng.random(FEATURE_COUNT, np.float32)],
        Schedule(config.batch, config.steps, config.min_steps),
        job,
    )
    return Weights(network.state_dict(), {"steps": steps, "is_resumed": is_resumed})


def install_stub_models(monkeypatch):
    for config in (CentreConfig, ClassifierConfig):
        monkeypatch.setattr(config, "check", lambda _: None)
        monkeypatch.setattr(config, "train", train_stub)
        monkeypatch.setattr(config, "load", lambda *arguments: StubModel(*arguments))
