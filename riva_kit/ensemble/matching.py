"""Matching points that are the same nucleus: across models, folds and views, and against the true cells."""

from collections.abc import Sequence

import numpy as np

from riva_kit.data.nuclei import Nuclei, find_close_pairs

MATCH_RADIUS = 0.16  # box widths; points from different sources within this distance are one nucleus
MIN_STRENGTH = 1e-12  # keeps the mean position defined where all scores are 0


def assign_nucleus_ids(
    xy: np.ndarray, source_ids: np.ndarray, strength: np.ndarray, radius: float, partition_ids: np.ndarray | None = None
) -> np.ndarray:
    """Return the nucleus id (N,) of each point in `xy` (N, 2). Ids are in order of descending `strength` (N,).

    Greedily, the strongest unassigned point takes the nearest unassigned point of each other source within `radius`.
    Points with different `partition_ids` (N,), such as those of different fields, are never matched.
    """
    order = np.argsort(-strength, kind="stable")  # All indices below refer to this order.
    xy, source_ids = xy[order], source_ids[order]
    stronger, weaker = find_close_pairs(xy, radius, 0 if partition_ids is None else partition_ids[order])
    is_cross_source = source_ids[stronger] != source_ids[weaker]
    stronger, weaker = stronger[is_cross_source], weaker[is_cross_source]
    # Sort the pairs by stronger point, then by distance, and then by the weaker point's input index.
    pair_order = np.argsort(stronger * len(xy) + order[weaker])
    stronger, weaker = stronger[pair_order], weaker[pair_order]
    sort_keys = stronger + 1j * np.hypot(*(xy[weaker] - xy[stronger]).T)  # Complex numbers sort lexicographically.
    weaker = weaker[np.argsort(sort_keys, kind="stable")]

    roots = list(range(len(xy)))  # An unassigned point is its own root.
    last_root_by_source = [-1] * (source_ids.max(initial=0) + 1)
    for root, point, source_id in zip(stronger.tolist(), weaker.tolist(), source_ids[weaker].tolist(), strict=True):
        if roots[root] == root and roots[point] == point and last_root_by_source[source_id] != root:
            roots[point] = last_root_by_source[source_id] = root
    nucleus_ids = np.empty(len(xy), int)
    nucleus_ids[order] = np.unique(roots, return_inverse=True)[1]
    return nucleus_ids


def compute_weighted_means(values: np.ndarray, nucleus_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean (nuclei, K) of `values` (N, K) for each id in `nucleus_ids` (N,)."""
    sums = [np.bincount(nucleus_ids, column * weights) for column in values.T]
    return np.column_stack(sums) / np.bincount(nucleus_ids, weights)[:, None]


def match_nuclei(
    sources: Sequence[Nuclei], weights: Sequence[float], box_width: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matched positions (N, 2), and each source's scores (sources, N, classes) and offsets (sources, N, 2).

    A nucleus takes at most one point from each source, so two close cells that a source separated stay separate.
    A source that missed a nucleus has a score of 0 for it.
    """
    points = Nuclei.concatenate(sources)
    source_ids = np.repeat(np.arange(len(sources)), [len(nuclei) for nuclei in sources])
    strength = points.presence * np.asarray(weights)[source_ids] + MIN_STRENGTH
    nucleus_ids = assign_nucleus_ids(points.xy, source_ids, strength, MATCH_RADIUS * box_width)
    mean_xy = compute_weighted_means(points.xy, nucleus_ids, strength)

    scores = np.zeros((len(sources), len(mean_xy), points.scores.shape[1]))
    scores[source_ids, nucleus_ids] = points.scores
    offsets = np.zeros((len(sources), len(mean_xy), 2))
    offsets[source_ids, nucleus_ids] = points.xy - mean_xy[nucleus_ids]
    return mean_xy, scores, offsets


def average_nuclei(sources: Sequence[Nuclei], box_width: float) -> Nuclei:
    """Match the nuclei of several folds or views, and average them with equal weights."""
    xy, scores, _ = match_nuclei(sources, [1.0] * len(sources), box_width)
    return Nuclei(xy, scores.mean(0))


def assign_to_cells(is_in_range: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """Return each nucleus's true cell (N,) or -1, given the allowed pairs (N, M). Higher `strength` (N,) wins."""
    from scipy.optimize import linear_sum_assignment  # `riva fuse` does not need this import.

    nucleus_indices, cell_indices = linear_sum_assignment(is_in_range * (1 + strength[:, None]), maximize=True)
    assignment = np.full(len(strength), -1)
    assignment[nucleus_indices] = np.where(is_in_range[nucleus_indices, cell_indices], cell_indices, -1)
    return assignment
