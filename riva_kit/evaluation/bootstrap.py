"""Bootstrap intervals of mAP. The cells of one slide are correlated, so the resampling unit is the slide.

In array shapes, R is the number of resamples and S the number of slides.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from riva_kit.data.dataset import Dataset
from riva_kit.evaluation.metric import list_image_names, match_by_class
from riva_kit.messages import UserError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

RESAMPLE_COUNT = 1000
RESAMPLE_BATCH_SIZE = 100  # The cumulative counts of one batch fit in the CPU cache.
RECALL_POINTS = np.linspace(0, 1, 101)


def _compute_required_true_positives(truth_counts: np.ndarray) -> np.ndarray:
    """Return the true positives (R, 101) that reach each recall point of `truth_counts` (R,), with COCO's rounding."""
    truth_counts = truth_counts.clip(1)[:, None]
    rounded = np.rint(RECALL_POINTS * truth_counts)
    return (rounded + (rounded / truth_counts < RECALL_POINTS)).astype(int)


def _count_by_segment(
    is_true_positive: np.ndarray, slide_indices: np.ndarray, slide_count: int
) -> tuple["csr_array", "csr_array"]:
    """Return the true positives and the detections, each counted by (segments, S).

    A segment of the ranked detections ends where a run of consecutive true positives ends. Precision only rises within
    such a run, so AP depends only on the precision at the ends of the segments.
    """
    from scipy.sparse import csr_array  # Deferred: a score without an interval does not need scipy.

    def count_slides(indices: np.ndarray, offsets: np.ndarray) -> "csr_array":
        total = offsets[-1]
        counts = csr_array((np.ones(total, np.int32), indices[:total].copy(), offsets), (len(offsets) - 1, slide_count))
        counts.sum_duplicates()
        return counts

    is_end = is_true_positive & ~np.append(is_true_positive[1:], False)
    return (
        count_slides(slide_indices[is_true_positive], np.append(0, is_true_positive.cumsum()[is_end])),
        count_slides(slide_indices, np.append(0, is_end.nonzero()[0] + 1)),
    )


def _compute_ap(true_positives: np.ndarray, detections: np.ndarray, required_counts: np.ndarray) -> np.ndarray:
    """Return AP (R,) from the cumulative counts (R, segments) of `true_positives` and of `detections`."""
    resample_count, segment_count = true_positives.shape
    precision = np.zeros((resample_count, segment_count + 1))  # The last column is for unreachable recall points.
    np.divide(true_positives, detections.clip(1), out=precision[:, :-1])
    starts = np.stack([row.searchsorted(counts) for row, counts in zip(true_positives, required_counts, strict=True)])
    starts += np.arange(resample_count)[:, None] * precision.shape[1]
    # The interpolated precision: first the maximum between adjacent recall points, then the suffix maximum.
    maxima = np.maximum.reduceat(precision.ravel(), starts.ravel()).reshape(starts.shape)
    return np.maximum.accumulate(maxima[:, ::-1], 1).mean(1)


def _compute_resampled_ap(
    is_true_positive: np.ndarray, slide_indices: np.ndarray, required_counts: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """Return AP (R,) at one IoU threshold, for detections that are sorted by descending confidence."""
    segments, ap = _count_by_segment(is_true_positive, slide_indices, draws.shape[1]), np.zeros(len(draws))
    for start in range(0, len(draws), RESAMPLE_BATCH_SIZE):
        batch = slice(start, start + RESAMPLE_BATCH_SIZE)
        true_positives, detections = ((counts @ draws[batch].T).T.cumsum(1, np.int32) for counts in segments)
        ap[batch] = _compute_ap(true_positives, detections, required_counts[batch])
    return ap


def compute_resampled_map(
    predictions: pd.DataFrame, truth: pd.DataFrame, slide_index_by_image: pd.Series, draws: np.ndarray
) -> np.ndarray:
    """Return mAP50-95 (R,), where `draws` (R, S) is the multiplicity of each slide in each resample.

    The boxes are matched once for all resamples. As in COCO, a class without annotations in a resample is excluded
    from its mean. A resample without any annotation gives NaN.
    """
    image_to_slide = slide_index_by_image[list_image_names(predictions, truth)].to_numpy()
    draws = draws.astype(np.int32)
    ap_sums, class_counts = np.zeros(len(draws)), np.zeros(len(draws))
    for matches in match_by_class(predictions, truth).values():
        truth_counts = draws @ np.bincount(image_to_slide[matches.truth_image_indices], minlength=draws.shape[1])
        slide_indices = image_to_slide[matches.image_indices]
        required_counts = _compute_required_true_positives(truth_counts)
        ap = [_compute_resampled_ap(row, slide_indices, required_counts, draws) for row in matches.is_true_positive]
        ap_sums += np.mean(ap, 0)
        class_counts += truth_counts > 0
    return ap_sums / np.where(class_counts > 0, class_counts, np.nan)


def bootstrap_map(dataset: Dataset, truth: pd.DataFrame, *predictions: pd.DataFrame) -> list[np.ndarray]:
    """Return the mAP50-95 samples of each table in `predictions`. All use the same seeded resamples, and are paired."""
    if len(annotated := list_image_names(truth)) < 2:
        raise UserError("An interval needs annotations in at least two fields. Omit --interval and --against.")
    image_names = list_image_names(truth, *predictions)
    slide_indices, slides = image_names.map(dataset.for_images(annotated).get_slide).factorize()
    slide_index_by_image = pd.Series(slide_indices, image_names)
    draws = np.random.default_rng(0).multinomial(len(slides), np.full(len(slides), 1 / len(slides)), RESAMPLE_COUNT)
    samples = [compute_resampled_map(table, truth, slide_index_by_image, draws) for table in predictions]
    return [values[~np.isnan(values)] for values in samples]


def get_resampling_unit(dataset: Dataset, truth: pd.DataFrame) -> str:
    """Return the unit that `bootstrap_map` draws: "slides" or "fields"."""
    return "slides" if dataset.for_images(list_image_names(truth)).slide_pattern else "fields"


def compute_interval(samples: np.ndarray) -> list[float]:
    """Return the lower and upper bound of the 95% percentile interval."""
    return np.percentile(samples, [2.5, 97.5]).tolist()


@dataclass(frozen=True)
class ScoreDifference:
    """One mAP50-95 minus another, with statistics from paired resamples."""

    value: float
    interval: list[float]  # 95%
    fraction_better: float  # of the resamples, in which the difference is positive

    def __str__(self) -> str:
        bounds = f"{self.interval[0]:+.4f} to {self.interval[1]:+.4f}"
        return f"{self.value:+.4f}, 95% interval {bounds}; better in {self.fraction_better:.0%} of resamples"


def compute_paired_difference(value: float, samples: np.ndarray, baseline_samples: np.ndarray) -> ScoreDifference:
    """Add the statistics of two results of one `bootstrap_map` call to the observed difference `value`."""
    differences = samples - baseline_samples
    return ScoreDifference(value, compute_interval(differences), float((differences > 0).mean()))
