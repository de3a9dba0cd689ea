"""Training the crop classifier: its samples, its loss, and its two stages.

A linear head is first fitted on the frozen backbone (the probe). With `tuned_share` above 0, fine-tuning follows.
"""

from functools import partial

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import nn
from torch.nn import functional as F

from riva_kit.data.boxes import count_classes
from riva_kit.data.dataset import Dataset
from riva_kit.data.fields import Fields
from riva_kit.models.classifier import ClassifierConfig
from riva_kit.models.classifier.network import INFERENCE_BATCH_SIZE, CropNet, compute_crop_scales
from riva_kit.training.augmentation import cut_crop, random_rotation, rescale_image, restain
from riva_kit.training.job import Job
from riva_kit.training.loading import CachedFields, DrawSample, iterate_batches
from riva_kit.training.loop import Schedule, train_network
from riva_kit.training.precision import enable_autocast
from riva_kit.training.weights import Geometry
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.progress import create_progress_bar

SEARCH_BOX_WIDTH = 25  # pixels; the box width to which an image is resized to find hard negatives
BLOB_SIGMA = 0.064  # box widths; about a nucleus
MIN_CELL_DISTANCE = 0.2  # box widths, from a hard negative to every annotated cell
MAX_HARD_NEGATIVES = 60  # per field
HALF_PROBABILITY_RANK = 5  # The hard negative of this rank is sampled half as often as the darkest.
JITTER_SIGMA = 0.02  # box widths; about a detector's localisation error
L2_PENALTY = 6e-5  # per feature
PROBE_ITERATIONS = 40
PROBE_TIME_FRACTION = 0.2  # when fine-tuning follows


def find_hard_negatives(image: np.ndarray, cell_xy: np.ndarray, box_width: float) -> np.ndarray:
    """Return the positions (N, 2) of dark blobs in an RGB `image`, away from `cell_xy` (M, 2), the darkest first."""
    green, factors = rescale_image(image[..., 1], SEARCH_BOX_WIDTH / box_width)
    brightness, sigma = np.log(green.astype(np.float32) + 20), BLOB_SIGMA * SEARCH_BOX_WIDTH
    darkness = cv2.GaussianBlur(brightness, (0, 0), 2 * sigma) - cv2.GaussianBlur(brightness, (0, 0), sigma)
    rows, columns = np.nonzero(darkness == cv2.dilate(darkness, np.ones((7, 7))))
    xy = (np.column_stack([columns, rows]) + 0.5)[np.argsort(-darkness[rows, columns], kind="stable")] / factors
    return xy[KDTree(cell_xy).query(xy)[0] > MIN_CELL_DISTANCE * box_width][:MAX_HARD_NEGATIVES]


def sample_rank(count: int, rng: np.random.Generator) -> int:
    """Return an index below `count`, biased to 0: the darkest blobs are a detector's most frequent false positives."""
    offset = HALF_PROBABILITY_RANK
    return min(int(offset * (1 + count / offset) ** rng.random()) - offset, count - 1)


def build_smoothed_targets(dataset: Dataset, class_counts: np.ndarray, smoothing: float) -> np.ndarray:
    """Return each class's target (classes, classes), with `smoothing` spread over an abnormal class's grade.

    A class whose entry in `class_counts` is 0 takes no part in the smoothing.
    """
    targets = np.eye(len(class_counts), dtype=np.float32)
    for grade in ("low", "high"):
        ids = [class_id for class_id in dataset.get_grade_class_ids(grade) if class_counts[class_id]]
        targets[np.ix_(ids, ids)] = (1 - smoothing) * np.eye(len(ids)) + smoothing / max(len(ids), 1)
    return targets


class TrainingCrops:
    """Samples augmented crops of cells and, for a rescorer, of hard negatives."""

    def __init__(self, config: ClassifierConfig, fields: Fields, dataset: Dataset, geometry: Geometry) -> None:
        scale, self.zoom = compute_crop_scales(config, geometry)
        self.config, self.box_width, self.class_count = config, geometry.box_width * scale, geometry.class_count
        self.fields = CachedFields.load(fields, self.class_count, scale)
        class_counts = count_classes(self.fields.classes, self.class_count)[: self.class_count]
        self.targets = build_smoothed_targets(dataset, class_counts, config.grade_smoothing)
        self.hard_negatives: list[np.ndarray] = []  # by field
        if config.rescores_presence:
            # The added column is "not a cell", and the added row of zeros is the target of an unclassified cell.
            self.targets = np.pad(self.targets, [(0, 1), (1, 0)])
            self.hard_negatives = map_in_threads(self._search_field, range(len(self.fields.images)), "preparing")

    def _search_field(self, field: int) -> np.ndarray:
        cell_xy = self.fields.xy[self.fields.field == field]
        return find_hard_negatives(self.fields.images[field], cell_xy, self.box_width)

    @property
    def prior(self) -> np.ndarray:
        """The shift of each output's logit that undoes the balanced sampling of classes."""
        weights, classes = self.fields.class_weights[: self.class_count], self.fields.classes
        shift = np.log(weights[classes[classes < self.class_count]].mean() / weights)
        return np.append(0, shift) if self.config.rescores_presence else shift

    def _sample_position(self, rng: np.random.Generator) -> tuple[int, np.ndarray, np.ndarray]:
        """Return a field index, a position (2,) in that field, and the target (outputs,)."""
        if self.hard_negatives and rng.random() < self.config.lookalike_share:
            field = int(rng.integers(len(self.hard_negatives)))
            if len(xy := self.hard_negatives[field]):
                return field, xy[sample_rank(len(xy), rng)], np.eye(1, self.targets.shape[1], dtype=np.float32)[0]
        cell = self.fields.sample_cell_index(rng)
        return self.fields.field[cell], self.fields.xy[cell], self.targets[self.fields.classes[cell]]

    def draw_sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return an augmented crop (input_size, input_size, 3) and its target probabilities (outputs,)."""
        field, centre, target = self._sample_position(rng)
        centre = centre + rng.normal(0, JITTER_SIGMA * self.box_width, 2)
        crop = cut_crop(self.fields.images[field], centre, random_rotation(rng) * self.zoom, self.config.input_size)
        return restain(crop, rng), target


def compute_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean cross entropy of `logits` (N, outputs) against the probabilities `targets` (N, outputs).

    A target row of zeros is an unclassified cell. Its loss is -log P(cell), where output 0 is "not a cell".
    """
    log_presence = logits[:, 1:].logsumexp(1) - logits.logsumexp(1)
    return F.cross_entropy(logits, targets) - torch.where(targets.any(1), 0, log_presence).mean()


def compute_loss(network: CropNet, pixels: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return compute_cross_entropy(network(pixels), targets)


def fit_head(network: CropNet, features: torch.Tensor, targets: torch.Tensor) -> None:
    """Fit the head by logistic regression with an L2 penalty. `features` (N, F) is standardised in place."""
    network.mean, network.std = features.mean(0), features.std(0, correction=0) + 1e-3
    standardised = features.sub_(network.mean).div_(network.std)
    solver = torch.optim.LBFGS(network.head.parameters(), max_iter=PROBE_ITERATIONS, line_search_fn="strong_wolfe")

    def evaluate_loss() -> torch.Tensor:
        solver.zero_grad()
        penalty = L2_PENALTY * standardised.shape[1] * network.head.weight.square().sum()
        loss = compute_cross_entropy(network.head(standardised), targets) + penalty
        loss.backward()
        return loss

    solver.step(evaluate_loss)


def _fit_probe(config: ClassifierConfig, network: CropNet, draw_sample: DrawSample, job: Job) -> int:
    """Fit the head on as many augmented crops as the probe's time allows, and return their number."""
    seconds = job.clock.left * (PROBE_TIME_FRACTION if config.tuned_share else 1)
    deadline, features, targets = job.clock.elapsed + 0.94 * seconds, [], []  # The remainder is for `fit_head`.
    min_crops, is_overtime = min(config.min_probe_crops, config.probe_crops), False
    job.log.begin("probing", len(job.train.cells) / INFERENCE_BATCH_SIZE, config.probe_crops // INFERENCE_BATCH_SIZE)
    with torch.no_grad(), enable_autocast(job.device):
        batches = iterate_batches(draw_sample, INFERENCE_BATCH_SIZE, [config.seed], job)
        for pixels, batch_targets in create_progress_bar(f"{job.label} probing", items=batches, unit="batch"):
            features.append(network.extract_features(pixels))
            targets.append(batch_targets)
            job.log.count_step()
            crop_count = len(features) * INFERENCE_BATCH_SIZE
            is_past_deadline = job.clock.elapsed > deadline
            if crop_count >= config.probe_crops or (is_past_deadline and crop_count >= min_crops):
                break
            if is_past_deadline and not is_overtime:
                is_overtime = True
                job.log_overtime(crop_count, min_crops, "crop")
        del batches  # Its loader processes exit before the head is fitted.
    fit_head(network, torch.cat(features), torch.cat(targets))
    return crop_count


def freeze_backbone(network: CropNet, tuned_fraction: float) -> list[nn.Parameter]:
    """Freeze the backbone except for about its last `tuned_fraction`, and return the parameters that stay trainable."""
    parameters = list(network.backbone.parameters())
    cumulative_sizes = np.cumsum([parameter.numel() for parameter in parameters])
    for parameter, cumulative_size in zip(parameters, cumulative_sizes, strict=True):
        parameter.requires_grad_(bool(cumulative_size > (1 - tuned_fraction) * cumulative_sizes[-1]))
    return [parameter for parameter in parameters if parameter.requires_grad]


def fit_network(config: ClassifierConfig, network: CropNet, job: Job) -> dict[str, int]:
    """Train `network` in place, and return the details to store with its weights."""
    crops, details = TrainingCrops(config, job.train, job.dataset, job.geometry), {}
    network.prior.copy_(torch.from_numpy(crops.prior))
    if not job.checkpoint.path.exists():  # A checkpoint contains the fitted head.
        details["probe_crops"] = _fit_probe(config, network, crops.draw_sample, job)
    if config.tuned_share:
        parameters = [*freeze_backbone(network, config.tuned_share), *network.head.parameters()]
        groups = [{"params": parameters, "lr": config.learning_rate}]
        schedule = Schedule(config.batch, config.steps, config.min_steps, config.seed)
        criterion = partial(compute_loss, network)
        details["steps"] = train_network(network, groups, criterion, crops.draw_sample, schedule, job)
    return details
