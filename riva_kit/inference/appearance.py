"""Statistics of the training fields' magnification and stain, and estimates of other images' ratios to them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from riva_kit.inference.blobs import Blobs, SizeEstimator, find_blobs, fit_size_estimator, remove_density_offset
from riva_kit.inference.overlays import remove_overlays
from riva_kit.utils.concurrency import map_in_threads

SAMPLE_SIDE = 2048  # pixels; in a larger image, one window of this side is measured
SEARCH_SIDE = 720  # pixels, after zooming, of the window that is searched for blobs
TARGET_BLOB_SIZE = 3.3  # Images are zoomed so that their top blobs have about this size.
TOP_BLOB_COUNT = 10  # An image's top blobs, those of the highest contrast, are taken as its nuclei.
# That holds only if most of them are about as dense as the densest, and if they are selected from enough blobs.
# In a small or sparse image they are specks and cytoplasm instead, which would be measured as pale, small nuclei.
MIN_TOP_DENSITY_RATIO, MIN_BLOB_COUNT = 0.7, 30
# Each training field is searched at two zooms, so that the estimator cannot depend on the pixel size.
TRAINING_ZOOMS = (1.2, 0.83)
MIN_FIELD_COUNT, FOLD_COUNT = 12, 3
# Limits for a valid estimator, as log ratios: its held-out error, and its bias between the two zooms.
MAX_HELD_OUT_ERROR, MAX_ZOOM_BIAS = 0.25, 0.17
# Few or uniform training slides underestimate the variance between slides, so the deviations have these lower bounds.
MIN_SCALE_DEVIATION, MIN_STAIN_DEVIATION = 0.08, 0.15
LIKELY_Z_SCORE, SIGNIFICANT_Z_SCORE = 2.0, 3.0
SINGLE_IMAGE_INFLATION = 0.4  # of the standard error; single fields have heavier tails than medians
# A field's deviation applies from this total `Measurement.weight`. Below it, the variance grows in inverse proportion.
FULL_FIELD_WEIGHT = 10.0
SINGLE_SLIDE_CORRELATION, MIN_CORRELATION = 0.7, 0.25
MAX_ITERATIONS, CONVERGENCE_TOLERANCE = 6, 0.04  # for refining the log scale
MAX_PLAUSIBLE_RATIO = 8.0  # A scale or stain beyond this factor means that the blobs are not nuclei.
# Twice the estimate replaces it if a search there keeps this fraction of the weight, and has less than this log error.
MIN_DOUBLED_WEIGHT, MAX_DOUBLED_ERROR = 0.8, 0.2
# Two clusters differ if their medians are MIN_GAP + SMALL_CLUSTER_GAP / (images in the smaller one) deviations apart.
MIN_GAP, SMALL_CLUSTER_GAP = 2.0, 4.0
MIN_OUTLIER_GAP = 2.5  # deviations from its cluster, for an image like the training fields to be split off
# Images contradict a scale if a search at that scale has a median log error above MIN_ERROR. Unless it also keeps less
# than MAX_WEIGHT_FRACTION of their weight, that limit rises by SMALL_CLUSTER_ERROR / (image count).
MAX_WEIGHT_FRACTION, MIN_ERROR, SMALL_CLUSTER_ERROR = 0.65, 0.2, 0.3


class Spread(BaseModel):
    """The distribution of a log quantity over the training fields: its median, and its deviation on each side."""

    median: float
    below: float
    above: float

    @classmethod
    def from_values(cls, values: np.ndarray, min_deviation: float) -> "Spread":
        offsets = values - np.median(values)
        below, above = (max(np.sqrt(2 * np.mean(side.clip(0) ** 2)), min_deviation) for side in (-offsets, offsets))
        return cls(median=float(np.median(values)), below=below, above=above)

    def to_deviations(self, offset: float) -> float:
        """Return the magnitude of an `offset` from the median, in units of the deviation on its side."""
        return offset / self.above if offset > 0 else -offset / self.below

    def cluster(self, offsets: Sequence[float]) -> list[list[int]]:
        """Group the indices of `offsets` into clusters that differ by more than the training fields do."""
        z_scores = np.array([np.sign(offset) * self.to_deviations(offset) for offset in offsets])
        clusters = []
        for indices in _split_at_gaps(np.argsort(z_scores), z_scores):
            distances = np.abs(z_scores[indices] - np.median(z_scores[indices]))
            is_near_training = np.abs(z_scores[indices]) < np.minimum(distances, LIKELY_Z_SCORE)
            is_outlier = is_near_training & (distances > MIN_OUTLIER_GAP)
            clusters += [indices[~is_outlier].tolist(), indices[is_outlier].tolist()]
        return [indices for indices in clusters if indices]


def _split_at_gaps(order: np.ndarray, z_scores: np.ndarray) -> list[np.ndarray]:
    """Recursive two-means clustering of the indices `order`, which sort `z_scores`."""
    values, variances = z_scores[order], {}
    for index in range(1, len(values)):
        lower, upper = values[:index], values[index:]
        is_fixed_point = lower[-1] <= (lower.mean() + upper.mean()) / 2 < upper[0]
        min_gap = MIN_GAP + SMALL_CLUSTER_GAP / min(len(lower), len(upper))
        if is_fixed_point and np.median(upper) - np.median(lower) > min_gap:
            variances[index] = len(lower) * lower.var() + len(upper) * upper.var()
    if not variances:
        return [order]
    halves = np.split(order, [min(variances, key=variances.__getitem__)])
    return [indices for half in halves for indices in _split_at_gaps(half, z_scores)]


@dataclass(frozen=True)
class Measurement:
    """Of one image. `scale` and `stain` are log offsets from the median of the training fields."""

    scale: float
    first_scale: float  # before refinement, which is what the deviations in `Appearance.scale` describe
    stain: float
    colours: np.ndarray  # (2, 3): the log median densities of the top blobs, and of four times as many
    weight: float  # the size estimator's total weight, which grows with the count of blobs that look like nuclei
    is_reliable: bool  # If False, the image can join a cluster of other images, but is excluded from every estimate.


@dataclass(frozen=True)
class Estimate:
    """A ratio to the training fields."""

    ratio: float = 1.0
    z_score: float = 0.0  # its distance from the expected ratio, in standard errors

    @property
    def is_significant(self) -> bool:
        return self.z_score > SIGNIFICANT_Z_SCORE

    @property
    def is_likely(self) -> bool:
        return self.z_score > LIKELY_Z_SCORE

    @property
    def applied_ratio(self) -> float:
        return round(self.ratio, 3) if self.is_significant else 1.0


Remeasure = Callable[[float], Iterable[Measurement | None]]  # a set of images, searched at a log scale


def refine_estimate(estimate: Estimate, remeasure: Remeasure) -> Estimate:
    """Search all images at their common scale until that converges.

    An image whose first measurement is near the expected scale is not refined alone, and stays biased towards it.
    """
    for _ in range(MAX_ITERATIONS):
        log_scale = float(np.log(estimate.ratio))
        if not (scales := [image.scale for image in remeasure(log_scale) if image and image.is_reliable]):
            break
        estimate = replace(estimate, ratio=float(np.exp(np.median(scales))))
        if abs(np.median(scales) - log_scale) < CONVERGENCE_TOLERANCE:
            break
    return estimate


def _list_windows(image: np.ndarray, side: int) -> list[np.ndarray]:
    tops, lefts = (np.linspace(0, max(length - side, 0), -(-length // side)).astype(int) for length in image.shape[:2])
    return [image[top : top + side, left : left + side] for top in tops for left in lefts]


def _select_max_contrast(windows: Iterable[np.ndarray]) -> np.ndarray:
    return max(windows, key=lambda window: window[::8, ::8, 1].std())


def extract_sample(image: np.ndarray) -> np.ndarray:
    """Return the window of an RGB image that is measured: at most SAMPLE_SIDE wide and high, and free of overlays."""
    return _select_max_contrast(map(remove_overlays, _list_windows(image, SAMPLE_SIDE))).copy()


def _search_sample(sample: np.ndarray, zoom: float) -> Blobs | None:
    return find_blobs(_select_max_contrast(_list_windows(sample, round(SEARCH_SIDE / zoom))), zoom)


def _has_enough_nuclei(blobs: Blobs) -> bool:
    """The density ratio does not depend on the stain, so a pale image with enough nuclei passes."""
    densities = blobs.density[:TOP_BLOB_COUNT, 1]
    return len(blobs.size) >= MIN_BLOB_COUNT and bool(np.median(densities) >= MIN_TOP_DENSITY_RATIO * densities.max())


def _compute_log_stain(blobs: Blobs) -> float:
    """Use the nuclei's green density, which varies much less between fields than the cytoplasm or the cell count."""
    return float(np.log(np.median(blobs.density[:TOP_BLOB_COUNT, 1])))


def _compute_log_colours(blobs: Blobs) -> np.ndarray:
    return np.log([np.median(blobs.density[:count], axis=0) for count in (TOP_BLOB_COUNT, 4 * TOP_BLOB_COUNT)])


def _compute_colour_variance(log_colours: Sequence[np.ndarray]) -> float:
    """The variance between images, which is invariant to a common change of magnification or density."""
    return float(np.var(log_colours, axis=0).mean())


class Appearance(BaseModel):
    """`scale` and `stain` are None if too few training fields had blobs. `scale` also if the estimator is invalid."""

    zoom: float = 1.0
    estimators: list[SizeEstimator] = []
    scale: Spread | None = None
    stain: Spread | None = None
    colour_variance: float = 0.0

    def _compute_standard_error(self, images: Sequence[Measurement], is_single_slide: bool) -> float:
        """Return the standard error of the images' median, as a fraction of a single field's deviation.

        Errors are correlated within a slide, and independent between slides. Images whose colours vary as much as the
        training fields' are assumed to come from many slides, regardless of their file names.
        """
        variance = _compute_colour_variance([image.colours for image in images])
        diversity = min(variance / max(self.colour_variance, 1e-9), 1)
        correlation = max(
            1 - (1 - MIN_CORRELATION) * diversity,
            min(1.4 / np.sqrt(len(images)), 1),
            SINGLE_SLIDE_CORRELATION * is_single_slide,
        )
        sparsity = max(FULL_FIELD_WEIGHT / sum(image.weight for image in images), 1) if self.scale else 1
        return float((1 + SINGLE_IMAGE_INFLATION / len(images)) * np.sqrt(correlation * sparsity))

    def measure_at_scale(self, sample: np.ndarray, log_scale: float) -> Measurement | None:
        """Search the result of `extract_sample` once, zoomed for `log_scale`, towards which `scale` is then biased."""
        if not (blobs := _search_sample(sample, self.zoom / np.exp(log_scale))):
            return None
        weight = 0.0
        if self.scale:
            vote, weight = np.mean([estimator.predict(blobs) for estimator in self.estimators], 0)
            log_scale = vote - self.scale.median
        stain = _compute_log_stain(blobs) - self.stain.median if self.stain else 0.0
        is_reliable = _has_enough_nuclei(blobs) and bool(abs(stain) <= np.log(MAX_PLAUSIBLE_RATIO))
        return Measurement(log_scale, log_scale, stain, _compute_log_colours(blobs), weight, is_reliable)

    def _refine_scale(self, sample: np.ndarray, first: Measurement, log_scale: float) -> Measurement | None:
        """Repeat the search, which gave `first` at `log_scale`, at the measured scale until that converges.

        In a magnified image, small nuclei resemble large ones at half the scale, so twice the result is tried too.
        """
        assert self.scale is not None
        measurement: Measurement | None = first
        assumed, tolerance = log_scale, LIKELY_Z_SCORE * self.scale.below
        for _ in range(MAX_ITERATIONS):
            if not measurement or abs(measurement.scale - log_scale) > np.log(MAX_PLAUSIBLE_RATIO):
                return None
            if abs(measurement.scale - assumed) > tolerance:
                assumed, tolerance = measurement.scale, CONVERGENCE_TOLERANCE
                measurement = self.measure_at_scale(sample, assumed)
                continue
            assumed = measurement.scale + np.log(2)
            doubled = self.measure_at_scale(sample, assumed)
            is_supported = doubled and doubled.weight >= MIN_DOUBLED_WEIGHT * measurement.weight
            if not (doubled and is_supported and abs(doubled.scale - assumed) < MAX_DOUBLED_ERROR):
                break
            measurement = doubled
        return measurement and replace(measurement, first_scale=first.scale)

    def measure(self, image: np.ndarray, scale: float = 1.0, refines_scale: bool = True) -> Measurement | None:
        """Measure an RGB image (H, W, 3) that is expected at `scale`. Returns None if it is only background."""
        sample, log_scale = extract_sample(image), float(np.log(scale))
        measurement = self.measure_at_scale(sample, log_scale)
        if measurement and self.scale and refines_scale:
            return self._refine_scale(sample, measurement, log_scale)
        return measurement

    @staticmethod
    def contradicts_scale(log_scale: float, pairs: Sequence[tuple[Measurement, Measurement | None]]) -> bool:
        """Each pair has an image's refined measurement, and the result of `measure_at_scale` for `log_scale`."""
        errors = [retry.scale - log_scale if retry else np.inf for _, retry in pairs]
        weight_fractions = [retry.weight / refined.weight if retry else 0 for refined, retry in pairs]
        margin = 0 if np.median(weight_fractions) < MAX_WEIGHT_FRACTION else SMALL_CLUSTER_ERROR / len(pairs)
        return bool(abs(np.median(errors)) > MIN_ERROR + margin)

    def estimate_scale(self, images: Sequence[Measurement], is_single_slide: bool, expected: float = 1.0) -> Estimate:
        """Return the reliable images' median scale, with the z-score of its difference from `expected`."""
        images = [image for image in images if image.is_reliable]
        if not (images and self.scale):
            return Estimate()
        offset = float(np.median([image.scale for image in images]))
        deviations = self.scale.to_deviations(np.median([image.first_scale for image in images]) - np.log(expected))
        return Estimate(float(np.exp(offset)), deviations / self._compute_standard_error(images, is_single_slide))

    def estimate_stain(self, images: Sequence[Measurement], is_single_slide: bool) -> Estimate:
        """Return the reliable images' median stain, with the z-score of its difference from 1."""
        images = [image for image in images if image.is_reliable]
        if not (images and self.stain):
            return Estimate()
        offset = float(np.median([image.stain for image in images]))
        density, training_density = remove_density_offset(np.exp([self.stain.median + offset, self.stain.median]))
        z_score = self.stain.to_deviations(offset) / self._compute_standard_error(images, is_single_slide)
        return Estimate(float(density / training_density), z_score)


def _select_zoom(samples: Sequence[np.ndarray]) -> float:
    sizes = [np.median(blobs.size[:TOP_BLOB_COUNT]) for sample in samples if (blobs := _search_sample(sample, 0.5))]
    return float(np.clip(TARGET_BLOB_SIZE / np.median(sizes), 0.1, 1)) if sizes else 0.5


def _cross_validate(fields: list[list[Blobs]], slides: list[str]) -> tuple[list[SizeEstimator], np.ndarray]:
    """Return an estimator for each fold, and their out-of-fold log scales (fields, zooms)."""
    slide_ids = np.unique(slides, return_inverse=True)[1]
    fold_ids = (slide_ids if slide_ids.max() + 1 >= 2 * FOLD_COUNT else np.arange(len(fields))) % FOLD_COUNT
    estimators = [
        fit_size_estimator([blobs for index in np.flatnonzero(fold_ids != fold) for blobs in fields[index]])
        for fold in range(FOLD_COUNT)
    ]
    errors = [
        [estimators[fold].predict(blobs)[0] for blobs in field] for field, fold in zip(fields, fold_ids, strict=True)
    ]
    return estimators, np.array(errors)


def fit_appearance(samples: Sequence[np.ndarray], slides: Sequence[str]) -> Appearance:
    """Fit on the `extract_sample` of each training field, given each field's slide."""
    zoom = _select_zoom(samples[:: max(len(samples) // 8, 1)])
    searches = map_in_threads(
        lambda sample: [_search_sample(sample, zoom * factor) for factor in TRAINING_ZOOMS], samples, "sizing"
    )
    usable_indices = [index for index, field in enumerate(searches) if all(field)]
    if len(usable_indices) < MIN_FIELD_COUNT:
        return Appearance()
    fields = [[blobs for blobs in searches[index] if blobs] for index in usable_indices]
    estimators, errors = _cross_validate(fields, [slides[index] for index in usable_indices])
    is_valid = errors.std() < MAX_HELD_OUT_ERROR and abs(np.median(np.diff(errors))) < MAX_ZOOM_BIAS
    log_stains = np.mean([[*map(_compute_log_stain, field)] for field in fields], 1)
    return Appearance(
        zoom=zoom,
        estimators=estimators if is_valid else [],
        scale=Spread.from_values(errors.mean(1), MIN_SCALE_DEVIATION) if is_valid else None,
        stain=Spread.from_values(log_stains, MIN_STAIN_DEVIATION),
        colour_variance=_compute_colour_variance([_compute_log_colours(blobs) for field in fields for blobs in field]),
    )
