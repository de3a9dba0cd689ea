"""Combining the members' scores and positions for each nucleus, with weights that are fitted on held-out fields.

    score(c) = P(cell) x softmax_c( sum_m w_m log p_m(c) + sum_k v_k log q_k(c) + b_c )

p_m is member m's class distribution, and q_k the mean distribution of the field's other nuclei within radius k.
On CRIC, a term for the slide's mean distribution gained only 0.003 mAP50-95. Mixing the scores within a grade gained
0.004 to 0.007, but nearly all of that from one rare class, which few slides contain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logit, softmax

from riva_kit.ensemble.matching import assign_to_cells
from riva_kit.ensemble.members import Members, MemberScores

CONTEXT_RADII = (1.5, 8.0)  # box widths: the adjacent cells, and about one field
HIT_RADIUS = 0.15  # box widths; about IoU 0.7, the middle of the metric's range
CONTEXT_CHUNK_SIZE = 500  # nuclei per neighbour query; all pairs of a tiled image would not fit in memory
# Initial weights, chosen by cross-validation. Models are overconfident, and neighbours' classes are correlated.
INITIAL_MEMBER_SUM, INITIAL_CONTEXT_WEIGHTS, INITIAL_RESCORER_SUM = 0.8, (0.15, 0.2), 0.4
# L2 penalties towards them. Classes are correlated within a slide, so fitting their weights takes thousands of cells.
PRESENCE_L2_PENALTY, CLASS_L2_PENALTY = 15.0, 400.0
MIN_POSITION_MATCHES = 100  # With fewer matched nuclei, positions use the recipe's weights.
EPSILON = 1e-4


class Calibration(BaseModel):
    presence: list[float] = []  # a weight per detector and rescorer, then a bias
    classes: list[float] = []  # w per detector and classifier, then v per radius, then b per class
    position: list[float] = []  # each detector's weight in a nucleus's position, if there are several


@dataclass(frozen=True)
class LabelledField:
    predicted: MemberScores
    true_xy: np.ndarray  # (M, 2)
    true_classes: np.ndarray  # (M,)


def create_initial_calibration(members: Members, class_count: int) -> Calibration:
    """Return the weights that the fit starts from, which are proportional to the recipe's."""
    if not members.detectors:
        return Calibration()
    detectors, fitted = np.array([*members.detectors.values()]), np.array([*members.fitted.values()])
    classes = [*INITIAL_MEMBER_SUM * fitted / fitted.sum(), *INITIAL_CONTEXT_WEIGHTS, *[0.0] * class_count]
    rescorers = [INITIAL_RESCORER_SUM / len(members.rescorers) for _ in members.rescorers]
    return Calibration(presence=[*detectors / detectors.sum(), *rescorers, 0.0], classes=classes)


def _compute_context(xy: np.ndarray, presence: np.ndarray, probabilities: np.ndarray, radius: float) -> np.ndarray:
    """Return the mean class distribution (N, classes) of each nucleus's neighbours, or its own if it has none."""
    tree, votes, total = KDTree(xy), presence[:, None] ** 2 * probabilities, 0.05 * probabilities
    for start in range(0, len(xy), CONTEXT_CHUNK_SIZE):
        chunk = slice(start, start + CONTEXT_CHUNK_SIZE)
        affinity = KDTree(xy[chunk]).sparse_distance_matrix(tree, 2 * radius, output_type="coo_matrix")
        is_off_diagonal = start + affinity.row != affinity.col
        affinity.data = np.exp(-2 * (affinity.data / radius) ** 2) * is_off_diagonal
        total[chunk] += affinity @ votes
    return total / total.sum(1, keepdims=True)


def _compute_presence_features(field: MemberScores, members: Members) -> np.ndarray:
    """Return the features (N, 2, F) of the logits for "no cell", which are zero, and for "cell"."""
    names = [*members.detectors, *members.rescorers]
    log_odds = [logit(members.get_presence(field, name).clip(EPSILON, 1 - EPSILON)) for name in names]
    features = np.column_stack([*log_odds, np.ones(len(field.xy))])
    return np.stack([np.zeros_like(features), features], 1)


def _compute_class_features(field: MemberScores, members: Members, box_width: float) -> np.ndarray:
    """Return the features (N, classes, G) of each class's logit."""
    by_member = [np.log(members.get_class_probabilities(field, name) + EPSILON) for name in members.fitted]
    consensus = softmax(np.average(by_member, 0, list(members.fitted.values())), 1)
    presence = members.average_detections(field).presence
    context = [
        np.log(_compute_context(field.xy, presence, consensus, radius * box_width) + EPSILON)
        for radius in CONTEXT_RADII
    ]
    nucleus_count, class_count = consensus.shape
    biases = np.broadcast_to(np.eye(class_count), (nucleus_count, class_count, class_count))
    return np.concatenate([np.stack([*by_member, *context], -1), biases], -1)


def compute_calibrated_scores(
    field: MemberScores, members: Members, calibration: Calibration, box_width: float
) -> np.ndarray:
    """Return the scores (N, classes) that the module's docstring defines."""
    p_cell = softmax(_compute_presence_features(field, members) @ calibration.presence, 1)[:, 1:]
    return p_cell * softmax(_compute_class_features(field, members, box_width) @ calibration.classes, 1)


def _stack_detections(field: MemberScores, members: Members) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets (D, N, 2) and the presence (D, N) of all D detectors."""
    presence = [field.by_member[name].sum(1).clip(max=1) for name in members.detectors]
    return np.stack([field.offsets[name] for name in members.detectors]), np.stack(presence)


def _average_offsets(offsets: np.ndarray, presence: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean offsets (N, 2). A nucleus that only detectors of weight 0 detected gets 0."""
    point_weights = weights[:, None] * presence
    return (point_weights[..., None] * offsets).sum(0) / (point_weights.sum(0)[:, None] + 1e-12)


def compute_positions(field: MemberScores, members: Members, weights: Sequence[float]) -> np.ndarray:
    """Return the nuclei's positions (N, 2), given the weights of `Calibration.position`."""
    return field.xy + _average_offsets(*_stack_detections(field, members), np.array(weights)) if weights else field.xy


def _fit_position_weights(fields: Sequence[LabelledField], matches: list[np.ndarray], members: Members) -> list[float]:
    """Return the detectors' weights that minimize the position error, or [] if they cannot be fitted."""
    is_matched = np.concatenate(matches) >= 0
    if len(members.detectors) < 2 or not fields[0].predicted.offsets or is_matched.sum() < MIN_POSITION_MATCHES:
        return []
    detections = [_stack_detections(field.predicted, members) for field in fields]
    offsets, presence = (np.concatenate(arrays, 1)[:, is_matched] for arrays in zip(*detections, strict=True))
    pairs = zip(fields, matches, strict=True)
    true_offsets = np.vstack([field.true_xy[ids[ids >= 0]] - field.predicted.xy[ids >= 0] for field, ids in pairs])

    def compute_mean_squared_error(weights: np.ndarray) -> float:
        return float(((_average_offsets(offsets, presence, weights) - true_offsets) ** 2).sum(1).mean())

    initial = np.array([*members.detectors.values()])
    fitted = minimize(compute_mean_squared_error, initial / initial.sum(), bounds=[(0, 1)] * len(initial)).x
    return (fitted / fitted.sum()).tolist() if fitted.any() else []


def _fit_softmax(
    features: np.ndarray, labels: np.ndarray, initial: Sequence[float], l2_penalty: float, non_negative_count: int
) -> list[float]:
    """Fit weights (F,) so that softmax(features (N, K, F) @ weights) predicts labels (N,).

    They are regularized towards `initial`. The first `non_negative_count`, which weigh the models, are at least 0.
    """
    label_features = features[np.arange(len(labels)), labels].sum(0)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_p, delta = log_softmax(features @ weights, 1), weights - initial
        loss = -log_p[np.arange(len(labels)), labels].sum() + l2_penalty * delta @ delta
        return loss, np.einsum("nk,nkf->f", np.exp(log_p), features) - label_features + 2 * l2_penalty * delta

    bounds = [(0 if index < non_negative_count else None, None) for index in range(len(initial))]
    return minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds).x.tolist()


def _match_to_truth(field: LabelledField, members: Members, box_width: float) -> np.ndarray:
    """Return the index (N,) of each nucleus's true cell, or -1."""
    is_in_range = cdist(field.predicted.xy, field.true_xy) <= HIT_RADIUS * box_width
    return assign_to_cells(is_in_range, members.average_detections(field.predicted).presence)


def fit_calibration(
    fields: Sequence[LabelledField], members: Members, class_count: int, box_width: float
) -> Calibration:
    """Fit the presence, class and position weights on held-out `fields`."""
    initial = create_initial_calibration(members, class_count)
    fields = [field for field in fields if len(field.predicted.xy)]
    if not fields or not members.detectors:
        return initial
    matches = [_match_to_truth(field, members, box_width) for field in fields]
    pairs = zip(fields, matches, strict=True)
    labels = np.concatenate([np.append(field.true_classes, -1)[ids] for field, ids in pairs])
    is_cell = labels >= 0
    features = np.concatenate([_compute_presence_features(field.predicted, members) for field in fields])
    presence = _fit_softmax(
        features, is_cell.astype(int), initial.presence, PRESENCE_L2_PENALTY, len(initial.presence) - 1
    )
    if not is_cell.any():
        return Calibration(presence=presence, classes=initial.classes)
    # Classes that are absent from the held-out slides are excluded, or the fit would learn that they never occur.
    present_classes, present_labels = np.unique(labels[is_cell], return_inverse=True)
    features = np.concatenate([_compute_class_features(field.predicted, members, box_width) for field in fields])
    classes = _fit_softmax(
        features[is_cell][:, present_classes], present_labels, initial.classes, CLASS_L2_PENALTY, len(members.fitted)
    )
    return Calibration(presence=presence, classes=classes, position=_fit_position_weights(fields, matches, members))
