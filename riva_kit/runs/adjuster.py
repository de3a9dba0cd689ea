"""Recording the scale and stain of a run's training fields, and estimating the adjustment that other images need."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from statistics import median_low

import numpy as np

from riva_kit.data.dataset import Dataset, read_nearest_dataset
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image_size, read_microns_per_pixel
from riva_kit.inference.adjustment import Adjustment, parse_ratio
from riva_kit.inference.appearance import (
    Appearance,
    Estimate,
    Measurement,
    Remeasure,
    Spread,
    extract_sample,
    fit_appearance,
    refine_estimate,
)
from riva_kit.inference.parallel import predict_in_parallel
from riva_kit.messages import UserError, format_command, format_count, format_list, log_note
from riva_kit.runs.store.manifest import MANIFEST_FILE
from riva_kit.runs.store.run import Run
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import read_json, write_text

MAX_FITTED_FIELDS, MAX_SLIDE_SAMPLES = 48, 48
MICRONS_TOLERANCE = 0.05  # Pixel sizes whose log ratio is below this are treated as equal.
MAX_MICRONS_ERROR = 1.5  # A measured scale that is likely to differ contradicts the recorded one beyond this factor.
MIN_DIMENSION_GAP = 0.15  # between the logs of two images' diagonals, for the images to come from different cameras
Measurements = dict[Path, Measurement]


def _sample_evenly(items: Sequence[str], max_count: int) -> list[str]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)]


def save_appearance(run: Run, fields: Fields, dataset: Dataset) -> None:
    """Fit the size estimator and the stain's statistics on the training `fields`, and write `run.appearance_file`."""
    images = fields.select(_sample_evenly(list(fields.images), MAX_FITTED_FIELDS)).images
    samples = predict_in_parallel(lambda _, image: extract_sample(image), images, "reading")
    appearance = fit_appearance(samples, [dataset.get_slide(name) for name in images])
    write_text(run.appearance_file, appearance.model_dump_json() + "\n")


def _get_median_scale(images: Measurements) -> float:
    return float(np.median([image.scale for image in images.values()]))


def _group_by_dimensions(images: Measurements) -> list[Measurements]:
    log_diagonals = {path: np.log(np.hypot(*read_image_size(path))) for path in images}
    paths = sorted(images, key=log_diagonals.__getitem__)
    starts = np.flatnonzero(np.diff(sorted(log_diagonals.values())) > MIN_DIMENSION_GAP) + 1
    return [{path: images[path] for path in paths[start:end]} for start, end in pairwise([0, *starts, len(paths)])]


def _cluster_images(images: Measurements, spread: Spread, offsets: dict[Path, float]) -> list[Measurements]:
    items = list(images.items())
    return [dict(items[index] for index in indices) for indices in spread.cluster([offsets[path] for path in images])]


def _label_clusters(
    paths: list[Path], clusters: list[Measurements]
) -> Iterator[tuple[str, list[Path], list[Measurement]]]:
    """Yield each cluster's label, files and measurements. Unmeasured `paths` join the largest cluster."""
    unmeasured, largest = set(paths).difference(*clusters), max(clusters, key=len)
    for cluster in clusters:
        files = [*cluster, *(unmeasured if cluster is largest else ())]
        names = f" ({format_list(sorted(path.name for path in files), 3)})" if len(clusters) > 1 else ""
        yield format_count(len(files), "image") + names, files, list(cluster.values())


@dataclass(frozen=True)
class Adjuster:
    """Chooses and logs the adjustment of images for a run. `scale` and `stain` override the estimates."""

    run: Run
    scale: float | None = None
    stain: float | None = None
    overrides: Mapping[Path, Adjustment] = field(default_factory=dict)  # These files are not measured.
    logged_notes: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for option in ("scale", "stain"):
            object.__setattr__(self, option, parse_ratio(option, getattr(self, option)))

    @cached_property
    def _appearance(self) -> Appearance:
        path = self.run.appearance_file
        return Appearance.model_validate(read_json(path)) if path.exists() else Appearance()

    @cached_property
    def _training_microns(self) -> float | None:
        return self.run.read_dataset().microns_per_pixel

    @property
    def _needs_measurements(self) -> bool:
        return bool((self._appearance.scale and not self.scale) or (self._appearance.stain and not self.stain))

    def _get_known_scale(self, microns: float | None) -> float | None:
        if self.scale or not (microns and self._training_microns):
            return self.scale
        scale = round(self._training_microns / microns, 3)
        return 1.0 if abs(np.log(scale)) < MICRONS_TOLERANCE else scale

    def _measure_image(self, microns: float | None, image: np.ndarray) -> Measurement | None:
        return self._appearance.measure(image, self._get_known_scale(microns) or 1.0, refines_scale=not self.scale)

    def _remeasure_image(self, log_scale: float, image: np.ndarray) -> Measurement | None:
        return self._appearance.measure_at_scale(extract_sample(image), log_scale)

    def _remeasure_files(self, paths: Collection[Path], log_scale: float) -> list[Measurement | None]:
        files = {path: path for path in paths}
        return predict_in_parallel(lambda _, image: self._remeasure_image(log_scale, image), files, "measuring")

    def _log_note_once(self, note: str) -> None:
        if note not in self.logged_notes:
            self.logged_notes.add(note)
            log_note(note)

    def _log_unchecked_scale(self) -> None:
        fix = "If it differs from the training fields', add --scale S"
        if self.run.appearance_file.exists():
            self._log_note_once(f"this run has no working size estimator, so the images' scale is not checked. {fix}.")
        elif (self.run.root / MANIFEST_FILE).exists():  # An unfinished run has no appearance_file yet.
            refit = format_command("riva", "refit", self.run.root, "--data", "DATA", "--out", "NEW")
            self._log_note_once(f"this run is too old to check the images' scale. {fix}, or update it with `{refit}`.")

    def _apply_estimate(self, label: str, option: str, quantity: str, estimate: Estimate) -> float:
        """Log the estimate, and return the ratio to correct."""
        finding = f"the {quantity} in {label} is about {estimate.ratio:.2f} times that in the training fields"
        if estimate.is_significant:
            self._log_note_once(f"{finding}, so the input is corrected. --{option} 1 disables the correction.")
        elif estimate.is_likely:
            fix = f"--{option} {estimate.ratio:.2f} corrects it"
            self._log_note_once(f"{finding}. That is within the variation between slides, so it is kept. {fix}.")
        return estimate.applied_ratio

    def _choose_scale(
        self, label: str, images: list[Measurement], microns: float | None, remeasure: Remeasure, is_one_slide: bool
    ) -> float:
        known_scale = self._get_known_scale(microns)
        estimate = self._appearance.estimate_scale(images, is_one_slide, known_scale or 1.0)
        if not known_scale:
            if not self._appearance.scale:
                self._log_unchecked_scale()
            if estimate.is_significant:
                estimate = refine_estimate(estimate, remeasure)
            return self._apply_estimate(label, "scale", "cell size", estimate)
        source = "--scale" if self.scale else f"{microns:g} microns per pixel, against {self._training_microns:g}"
        finding = f"the cell size in {label} is {known_scale:g} times that in the training fields"
        error_factor = max(estimate.ratio / known_scale, known_scale / estimate.ratio)
        if not self.scale and estimate.is_likely and error_factor > MAX_MICRONS_ERROR:
            raise UserError(
                f"By the recorded pixel size ({source}), {finding}, but the nuclei measure {estimate.ratio:.2f} times."
                f" Give the correct ratio: --scale {known_scale:g} or --scale {estimate.ratio:.2f}."
            )
        if known_scale != 1:
            self._log_note_once(f"{finding} ({source}).")
        return known_scale

    def _choose_stain(self, label: str, images: list[Measurement], is_one_slide: bool) -> float:
        estimate = self._appearance.estimate_stain(images, is_one_slide)
        return self.stain or self._apply_estimate(label, "stain", "stain's density", estimate)

    def estimate_for_samples(
        self, label: str, microns: float | None, read_samples: Callable[[], list[np.ndarray]]
    ) -> Adjustment:
        """Return one adjustment for a slide or image, from RGB regions (H, W, 3) of it. `label` names it in notes."""
        images = read_samples() if self._needs_measurements else []
        measurements = [*filter(None, map_in_threads(partial(self._measure_image, microns), images, "measuring"))]

        def remeasure(log_scale: float) -> list[Measurement | None]:
            return map_in_threads(partial(self._remeasure_image, log_scale), images, "measuring")

        scale = self._choose_scale(label, measurements, microns, remeasure, is_one_slide=True)
        return Adjustment(scale, self._choose_stain(label, measurements, is_one_slide=True))

    def _confirm_scale_clusters(self, clusters: list[Measurements]) -> list[Measurements]:
        """Unusual nuclei can mimic another scale, so a cluster joins the largest unless it contradicts its scale."""
        largest, *smaller_clusters = sorted(
            clusters, key=lambda cluster: (-len(cluster), abs(_get_median_scale(cluster)))
        )
        log_scale, confirmed = _get_median_scale(largest), []
        for cluster in smaller_clusters:
            retries = self._remeasure_files(cluster, log_scale)
            if self._appearance.contradicts_scale(log_scale, [*zip(cluster.values(), retries, strict=True)]):
                confirmed.append(cluster)
            else:
                largest = largest | cluster
        return [largest, *confirmed]

    def _cluster_by_scale(self, images: Measurements) -> list[Measurements]:
        """Images of similar dimensions are clustered first, since they mostly come from one camera."""
        if self.scale or not (images and (spread := self._appearance.scale)):
            return [images]
        offsets: dict[Path, float] = {}
        for group in _group_by_dimensions(images):
            clusters = _cluster_images(group, spread, {path: image.scale for path, image in group.items()})
            for cluster in self._confirm_scale_clusters(clusters):
                offsets |= dict.fromkeys(cluster, _get_median_scale(cluster))
        return self._confirm_scale_clusters(_cluster_images(images, spread, offsets))

    def _cluster_by_stain(self, images: Measurements) -> list[Measurements]:
        images = {path: image for path, image in images.items() if image.is_reliable}  # A sparse image measures pale.
        if self.stain or not (images and (spread := self._appearance.stain)):
            return [images]
        return _cluster_images(images, spread, {path: image.stain for path, image in images.items()})

    def estimate_for_files(self, paths: Collection[Path], microns: float | None = None) -> dict[Path, Adjustment]:
        """Measure every image. A cluster of similar ones gets one adjustment. `microns` overrides the metadata."""
        paths = [path for path in paths if path not in self.overrides]
        microns_by_path = dict.fromkeys(paths, microns)
        if self._training_microns and not (self.scale or microns):
            declared_microns = {
                parent: read_nearest_dataset(parent).microns_per_pixel for parent in {path.parent for path in paths}
            }
            microns_by_path = {path: declared_microns[path.parent] or read_microns_per_pixel(path) for path in paths}
        measurements: Measurements = {}
        if self._needs_measurements:
            files = {path: path for path in paths}
            results = predict_in_parallel(
                lambda path, rgb: self._measure_image(microns_by_path[path], rgb), files, "measuring"
            )
            measurements = {path: result for path, result in zip(files, results, strict=True) if result}

        scales: dict[Path, float] = {}
        stains: dict[Path, float] = {}
        for pixel_size in dict.fromkeys(microns_by_path.values()):
            group = [path for path in paths if microns_by_path[path] == pixel_size]
            measured = {path: measurements[path] for path in group if path in measurements}
            for label, cluster, images in _label_clusters(group, self._cluster_by_scale(measured)):
                remeasure = partial(self._remeasure_files, cluster)
                scale = self._choose_scale(label, images, pixel_size, remeasure, is_one_slide=False)
                scales |= dict.fromkeys(cluster, scale)
            for label, cluster, images in _label_clusters(group, self._cluster_by_stain(measured)):
                stains |= dict.fromkeys(cluster, self._choose_stain(label, images, is_one_slide=False))
        return {path: Adjustment(scales[path], stains[path]) for path in paths} | dict(self.overrides)


def estimate_median_scale(run: Run, paths: Collection[Path], microns: float | None = None) -> float:
    """Return the median ratio of the cell size in `paths` to that in the run's training fields, or 1 if it is close.

    `microns` is the size of the images' pixels, if it is known.
    """
    return median_low(
        adjustment.scale for adjustment in Adjuster(run, stain=1).estimate_for_files(paths, microns).values()
    )
