"""Predicting with a trained YOLO: boxes as Ultralytics does, or points."""

import copy
import threading
from typing import Any

import cv2
import numpy as np
import torch
import torchvision  # noqa: F401  Ultralytics uses its NMS once it is imported, and otherwise a loop in Python.
from torch import nn
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import scale_boxes

from riva_kit.data.boxes import from_xyxy, to_xyxy
from riva_kit.data.nuclei import Nuclei, group_greedily
from riva_kit.models.yolo import YoloConfig
from riva_kit.training.precision import uses_bf16
from riva_kit.training.weights import Geometry, Weights

ANCHOR_RADIUS = 0.2  # box widths; anchors this close to the best one vote on its nucleus
EDGE_TOLERANCE = 0.06  # box widths; a box that ends this close to the image's edge counts as clipped
MIN_SCORE = 0.002
STRIDE = 32
PADDING_GREY = 114
NMS_IOU, BOXES_PER_FIELD = 0.7, 300  # Ultralytics' defaults
MIN_EXTRA_BOX_CONFIDENCE = 0.25  # A box this confident is kept beyond BOXES_PER_FIELD.


def rebuild_centres(xywh: np.ndarray, image_size: np.ndarray, box_size: tuple[float, float]) -> np.ndarray:
    """Return the centres (N, 2) that the boxes `xywh` (N, 4) would have without clipping.

    Ultralytics learns boxes clipped at the image's edge, so such a centre is measured from the inner side.
    """
    box = np.asarray(box_size)
    low, high = np.hsplit(to_xyxy(xywh), 2)
    is_short = xywh[:, 2:] < box
    is_low_clipped, is_high_clipped = (
        is_short & (low < EDGE_TOLERANCE * box),
        is_short & (high > image_size - EDGE_TOLERANCE * box),
    )
    return np.select(
        [is_low_clipped & ~is_high_clipped, is_high_clipped & ~is_low_clipped],
        [high - box / 2, low + box / 2],
        xywh[:, :2],
    )


def decode_anchors(
    xywh: np.ndarray, scores: np.ndarray, image_size: np.ndarray, box_size: tuple[float, float]
) -> Nuclei:
    """Return nuclei from the anchors' centre boxes `xywh` (N, 4) and class probabilities `scores` (N, classes)."""
    is_candidate = scores.max(1) > MIN_SCORE
    xy, scores = rebuild_centres(xywh[is_candidate], image_size, box_size), scores[is_candidate]
    confidence = scores.max(1)
    groups = [indices for _, indices in group_greedily(xy, confidence, ANCHOR_RADIUS * box_size[0])]
    centres = np.array([np.average(xy[indices], 0, confidence[indices] ** 2) for indices in groups]).reshape(-1, 2)
    best_scores = np.array([scores[indices].max(0) for indices in groups], float).reshape(-1, scores.shape[1])
    return Nuclei(centres.clip(0, image_size), best_scores)


def restore_model(weights: Weights) -> DetectionModel:
    """Return the Ultralytics model that `weights` describe, with those weights loaded."""
    architecture = weights.details["architecture"]
    model = DetectionModel(copy.deepcopy(architecture), verbose=False)
    # A model that started from more classes keeps their wider head. `load` reproduces that, as in training.
    width = weights.state[f"model.{len(model.model) - 1}.cv3.0.2.weight"].shape[1]
    if width != model.model[-1].cv3[0][-1].in_channels:
        model.load(DetectionModel(copy.deepcopy(architecture), nc=width, verbose=False), False)
    model.load_state_dict(weights.state)
    return model


def _set_compute_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert the module's weights to `dtype`, and its input (a tensor or a list of tensors) on each call."""

    def convert_input(_: nn.Module, inputs: tuple[Any, ...]) -> Any:
        (features,) = inputs
        return ([level.to(dtype) for level in features],) if isinstance(features, list) else features.to(dtype)

    module.to(dtype).register_forward_pre_hook(convert_input)


def _enable_bf16(model: DetectionModel) -> None:
    """Use bf16 except in the head's last layers and decoding, where it would round a position by several pixels."""
    head = model.model[-1]
    _set_compute_dtype(model, torch.bfloat16)
    _set_compute_dtype(head, torch.float32)
    for branch in [*head.cv2, *head.cv3]:
        _set_compute_dtype(branch, torch.bfloat16)
        _set_compute_dtype(branch[-1], torch.float32)


class YoloDetector:
    def __init__(self, config: YoloConfig, weights: Weights, geometry: Geometry, device: torch.device) -> None:
        self.config, self.geometry, self.device = config, geometry, device
        self.model = restore_model(weights).eval().fuse(verbose=False).to(device, memory_format=torch.channels_last)
        if uses_bf16(device):
            _enable_bf16(self.model)
        self.thread_state = threading.local()

    @torch.inference_mode()
    def _predict_anchors(self, image: np.ndarray) -> torch.Tensor:
        """Return (1, 4 + classes, anchors): centre boxes in the pixels of `image`, then a probability per class."""
        pixels = torch.from_numpy(np.ascontiguousarray(image)).to(self.device)[None].permute(0, 3, 1, 2) / 255
        if not hasattr(self.thread_state, "model"):
            # The head caches the grid of its last input, so threads share only the weights.
            self.thread_state.model = copy.deepcopy(
                self.model, {id(parameter): parameter for parameter in self.model.parameters()}
            )
        return self.thread_state.model(pixels)[0].cpu()

    def _letterbox_image(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `image` at the training scale and padded, with that scale (2,) and the leading padding (2,) as x, y.

        It is padded to at least a square, as in training (`rect=False`). A model that has learnt from padded fields
        treats an unpadded one as zoomed, and predicts every box too large.
        """
        size = np.array(image.shape[1::-1])
        scaled_size = (size * self.config.image_size / self.geometry.field_size).round().astype(int).clip(1)
        padding = np.maximum(self.config.image_size - scaled_size, -scaled_size % STRIDE)
        (left, top), (right, bottom) = padding // 2, padding - padding // 2
        resized = cv2.resize(image, scaled_size.tolist(), interpolation=cv2.INTER_LINEAR)
        padded = np.pad(resized, [(top, bottom), (left, right), (0, 0)], constant_values=PADDING_GREY)
        return padded, scaled_size / size, padding // 2

    @torch.inference_mode()
    def boxes(self, image: np.ndarray, floor: float) -> np.ndarray:
        """Return Ultralytics' prediction (top class, NMS, clipped) as (N, 6): centre box, confidence, class id.

        It keeps the best BOXES_PER_FIELD boxes per field area, and all others from MIN_EXTRA_BOX_CONFIDENCE.
        It takes one image per call, since NMS returns nothing for the rest of a batch after its timeout.
        """
        padded, scale, padding = self._letterbox_image(image)
        anchors = self._predict_anchors(padded)
        ranked = non_max_suppression(anchors, floor, iou_thres=NMS_IOU, max_det=anchors.shape[-1])[0]
        confident_count = int((ranked[:, 4] >= MIN_EXTRA_BOX_CONFIDENCE).sum())
        detections = ranked[: max(BOXES_PER_FIELD * self.geometry.count_field_areas(image.shape), confident_count)]
        ratio_pad = scale[::-1].tolist(), padding.tolist()
        xyxy = scale_boxes(padded.shape[:2], detections[:, :4].clone(), image.shape[:2], ratio_pad).numpy()
        rows = np.hstack([from_xyxy(xyxy), detections[:, 4:].numpy()])
        return rows[(rows[:, 2:4] >= 0.01).all(1)]  # Clipping leaves no area to a box in the padding.

    def detect(self, image: np.ndarray) -> Nuclei:
        padded, scale, padding = self._letterbox_image(image)
        anchors = self._predict_anchors(padded)[0].numpy().T
        xywh = (anchors[:, :4] - [*padding, 0, 0]) / np.tile(scale, 2)
        return decode_anchors(xywh, anchors[:, 4:], np.array(image.shape[1::-1]), self.geometry.box_size)
