"""The one prediction path, for the Python API, `riva predict` and the inference kernel.

The networks' raw output is cached for each image and tile as it is computed, so an interrupted prediction resumes.
Fusion into rows starts once every output is cached.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from riva_kit.data.boxes import BOX_COLUMNS, IMAGE, XY, concat_boxes
from riva_kit.data.dataset import Dataset
from riva_kit.data.exporters import PLANE
from riva_kit.data.images import MAX_PIXELS, get_bit_depth, index_images_by_name, read_image_size, require_readable
from riva_kit.data.layout import find_images
from riva_kit.data.scans import is_slide
from riva_kit.data.submission import add_placeholders, sort_and_round
from riva_kit.data.tracks import Track
from riva_kit.ensemble.calibration import Calibration, create_initial_calibration
from riva_kit.ensemble.members import MemberScores
from riva_kit.evaluation.metric import MAX_BOXES
from riva_kit.inference.adjustment import IDENTITY_ADJUSTMENT, Adjustment, Size
from riva_kit.inference.appearance import SAMPLE_SIDE
from riva_kit.inference.parallel import map_in_parallel, predict_in_parallel
from riva_kit.inference.raw_output import PredictedImage, RawOutput, load_raw_output, save_raw_output
from riva_kit.inference.slides import open_slide
from riva_kit.inference.tiles import TileIndex, create_tile_grid, stitch_rows
from riva_kit.messages import UserError, format_count, log_info
from riva_kit.recipes.schema import Recipe
from riva_kit.runs.adjuster import MAX_SLIDE_SAMPLES, Adjuster
from riva_kit.runs.fusion import create_point_fusion, fuse_boxes, get_members
from riva_kit.runs.networks import Networks, create_ensemble, load_networks, override_views
from riva_kit.runs.store.run import Run
from riva_kit.utils.arguments import parse_path
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import compute_digest, compute_sha256, read_json
from riva_kit.utils.progress import create_progress_bar

MIN_CONFIDENT_CONF = 0.01  # A row with at least this `conf` is kept beyond `fusion.max_rows`.
MIN_SLIDE_CONF = 0.001  # A slide has millions of rows below this `conf`.
MAX_ADJUSTED_PIXELS = 4 * MAX_PIXELS
StrPath = str | os.PathLike[str]
ImageInput = StrPath | Iterable[StrPath] | Mapping[str, StrPath]


def resolve_images(images: ImageInput) -> dict[str, Path]:
    """Return the files by `image_filename`. If a list repeats a file name, all are named by their relative paths."""
    if isinstance(images, Mapping) and images:
        return {str(name): parse_path(f"images[{name!r}]", path) for name, path in images.items()}
    if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        return find_images(parse_path("images", images))
    sources = [parse_path("an item of images", item).absolute() for item in images]
    paths = list(dict.fromkeys(path for source in sources for path in find_images(source).values()))
    if not paths:
        raise UserError("`images` is empty. Give at least one image file or directory.")
    has_unique_names = len({path.name for path in paths}) == len(paths)
    return index_images_by_name(paths, None if has_unique_names else Path(os.path.commonpath(paths)))


class FusedModels:
    """A run's loaded networks and their fusion."""

    def __init__(
        self, run: Run, recipe: Recipe, dataset: Dataset, networks: Networks, calibration: Calibration
    ) -> None:
        self.run, self.recipe, self.dataset = run, recipe, dataset
        self.ensemble = create_ensemble(recipe, dataset, networks)
        self.fusion = create_point_fusion(recipe, dataset, calibration)
        self.adjuster = Adjuster(run)

    def run_networks(self, image: np.ndarray, adjustment: Adjustment = IDENTITY_ADJUSTMENT) -> RawOutput:
        """Return the networks' raw output for one RGB image (H, W, 3). This takes nearly all of the time."""
        image = adjustment.apply(image)
        if self.recipe.fusion.method == "wbf":
            return self.ensemble.detect_boxes("", image, self.recipe.fusion.floor)
        return self.ensemble.predict_member_scores(image)

    def _fuse_points(self, field: PredictedImage, scores: MemberScores, track: str) -> pd.DataFrame:
        """Return the best `max_rows` rows of each class, and every other confident row.

        The metric ignores rows beyond MAX_BOXES, so they leave the score unchanged. A `max_rows` below MAX_BOXES is a
        limit that the user set and that the run was scored with, so it is strict.
        """
        rows = replace(self.fusion, max_rows=len(scores.xy)).build_rows(field.name, scores, track)
        max_rows = self.fusion.max_rows * self.ensemble.geometry.count_field_areas(field.adjusted_size)
        is_confident = (rows["conf"] >= MIN_CONFIDENT_CONF) & (self.fusion.max_rows >= MAX_BOXES)
        return rows[(rows.groupby("class").cumcount() < max_rows) | is_confident].reset_index(drop=True)

    def fuse(self, field: PredictedImage, track: str) -> pd.DataFrame:
        """Return the field's rows, in the pixels of the unadjusted image."""
        if isinstance(field.output, MemberScores):
            return field.to_native_pixels(self._fuse_points(field, field.output, track))
        tables = {model: Track(track).convert_boxes(boxes) for model, boxes in field.output.items()}
        return field.to_native_pixels(fuse_boxes(self.recipe, tables).assign(**{IMAGE: field.name}))

    def field(
        self, name: str, image: np.ndarray, track: str = "a", *, scale: float | None = None, stain: float | None = None
    ) -> pd.DataFrame:
        """Return the boxes of one RGB image (H, W, 3), adjusted as a single file is. `name` only labels the rows."""
        image = np.asarray(image)
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise UserError(f"image is {image.dtype} of shape {image.shape}. Give uint8 RGB of shape (H, W, 3).")
        adjustment = replace(self.adjuster, scale=scale, stain=stain).estimate_for_samples(name, None, lambda: [image])
        size = image.shape[1], image.shape[0]
        return self.fuse(PredictedImage(name, size, adjustment, self.run_networks(image, adjustment)), track)

    def predict(
        self,
        images: ImageInput,
        track: str = "a",
        adjustments: Mapping[Path, Adjustment] | None = None,
        *,
        scale: float | None = None,
        stain: float | None = None,
    ) -> pd.DataFrame:
        """Return the rows that `riva predict` writes: at least one for every image.

        `images` is an image, a slide, a directory, a list of those, or a dict from `image_filename` to file.
        `scale` and `stain` are ratios to the training fields, and are estimated if None. `adjustments` gives both for
        single files.
        """
        files = resolve_images(images)
        adjuster = replace(self.adjuster, scale=scale, stain=stain, overrides=adjustments or {})
        with TemporaryDirectory(prefix="riva-predict-") as directory:
            rows = concat_boxes(CachedPrediction(self, adjuster, Path(directory), track).predict(files))
        return sort_and_round(add_placeholders(rows[BOX_COLUMNS], files))


def _reduce_to_quick(run: Run, recipe: Recipe, networks: Networks | None) -> tuple[Recipe, Networks]:
    """Keep one fold of each model and one view, and classify a crop only where that can change the result."""
    fusion = recipe.fusion.model_copy(update={"views": 1, "crop_views": 1, "adaptive_views": True})
    recipe = recipe.model_copy(update={"fusion": fusion})
    networks = networks or load_networks(run, recipe, max_folds=1)
    first_folds = {name: dict([next(iter(folds.items()))]) for name, folds in networks.items()}
    views = {name: dict.fromkeys(folds, recipe.get_view_count(name)) for name, folds in first_folds.items()}
    return recipe, override_views(first_folds, views)


class Predictor(FusedModels):
    """A finished run, loaded for repeated predictions. Unless `quick`, it predicts exactly as when it was scored.

    `networks` are the run's networks, if the caller has already loaded them.
    """

    def __init__(self, run: StrPath, quick: bool = False, networks: Networks | None = None) -> None:
        stored_run, self.quick = Run(parse_path("run", run)), quick
        recipe, calibration = stored_run.read_recipe(), Calibration.model_validate(read_json(stored_run.fusion_file))
        if quick:
            recipe, networks = _reduce_to_quick(stored_run, recipe, networks)
        else:
            networks = override_views(networks or load_networks(stored_run, recipe), stored_run.read_held_out().views)
        super().__init__(stored_run, recipe, stored_run.read_dataset(), networks, calibration)


def create_unfitted_predictor(
    run: Run, recipe: Recipe, dataset: Dataset, networks: Networks | None = None
) -> FusedModels:
    """Return a quick predictor with the initial calibration, for a run that has only models and a dataset.toml."""
    recipe, networks = _reduce_to_quick(run, recipe, networks)
    calibration = create_initial_calibration(get_members(recipe), len(dataset.classes))
    return FusedModels(run, recipe, dataset, networks, calibration)


@dataclass(frozen=True)
class _CacheEntry:
    """An image or a tile, and the path of its raw output."""

    name: str
    size: Size
    adjustment: Adjustment
    path: Path


def _find_pending[Key](entries: Mapping[Key, _CacheEntry], noun: str) -> list[Key]:
    """Return the keys of the entries that are not cached yet, and log their count if others are."""
    pending = [key for key, entry in entries.items() if not entry.path.exists()]
    if len(pending) < len(entries):
        log_info(f"resuming: {format_count(len(pending), noun)} of {len(entries)} remaining")
    return pending


@dataclass(frozen=True)
class CachedPrediction:
    """Predicts images and slides through a cache of the networks' raw output."""

    models: FusedModels
    adjuster: Adjuster
    cache_directory: Path
    track: str
    run_key: str = ""  # a hash of the run and the code, for a `cache_directory` that outlives the process

    def predict(self, images: dict[str, Path]) -> Iterator[pd.DataFrame]:
        """Validate every input, run the networks, and return a lazy iterator over box tables in name order."""
        slides = {name: path for name, path in images.items() if is_slide(path)}
        fields = {name: images[name] for name in sorted(images.keys() - slides.keys())}
        require_readable(fields)
        slide_adjustments = {name: self._estimate_slide_adjustment(name, path) for name, path in slides.items()}
        field_rows = self._predict_fields(fields)
        slide_rows = {name: self._predict_slide(name, path, slide_adjustments[name]) for name, path in slides.items()}
        by_image = (slide_rows[name] if name in slides else [next(field_rows)] for name in sorted(images))
        return itertools.chain.from_iterable(by_image)

    def _create_entry(self, name: str, size: Size, adjustment: Adjustment, *content_key: object) -> _CacheEntry:
        """The file name is a hash of everything that determines the raw output."""
        stem = compute_digest([self.run_key, astuple(adjustment), content_key])
        return _CacheEntry(name, size, adjustment, self.cache_directory / f"{stem}.npz")

    def _fuse_entry(self, entry: _CacheEntry) -> pd.DataFrame:
        output = load_raw_output(entry.path, self.models.recipe.fusion.method)
        return self.models.fuse(PredictedImage(entry.name, entry.size, entry.adjustment, output), self.track)

    def _estimate_slide_adjustment(self, name: str, path: Path) -> Adjustment:
        with open_slide(path) as slide:
            read_samples = partial(slide.sample_regions, SAMPLE_SIDE, MAX_SLIDE_SAMPLES)
            override = self.adjuster.overrides.get(path)
            return override or self.adjuster.estimate_for_samples(name, slide.microns_per_pixel, read_samples)

    def _predict_fields(self, images: dict[str, Path]) -> Iterator[pd.DataFrame]:
        """Run the networks now, and return a lazy iterator that fuses one table for each image, in order."""
        adjustments = self.adjuster.estimate_for_files(images.values())
        hashes = map_in_threads(compute_sha256, images.values(), "reading")
        entries = {
            name: self._create_entry(name, read_image_size(path), adjustments[path], file_hash, get_bit_depth(path))
            for (name, path), file_hash in zip(images.items(), hashes, strict=True)
        }
        for name, entry in entries.items():
            if math.prod(entry.adjustment.get_adjusted_size(entry.size)) > MAX_ADJUSTED_PIXELS:
                raise UserError(f"{images[name]} is too large at the training scale. Split it into smaller fields.")

        def cache_output(name: str, image: np.ndarray) -> None:
            save_raw_output(entries[name].path, self.models.run_networks(image, entries[name].adjustment))

        predict_in_parallel(
            cache_output, {name: images[name] for name in _find_pending(entries, "image")}, "predicting"
        )
        return map(self._fuse_entry, entries.values())

    def _predict_slide(self, name: str, path: Path, adjustment: Adjustment) -> Iterator[pd.DataFrame]:
        """Run the networks now, and return a lazy iterator that fuses one table for each foreground tile."""
        geometry, file_hash = self.models.ensemble.geometry, compute_sha256(path)
        with open_slide(path) as slide:
            box_width = geometry.box_width * adjustment.scale
            grid = create_tile_grid(slide.size[::-1], round(geometry.field_size * adjustment.scale), box_width)
            background_mask = map_in_threads(
                partial(slide.is_background, box_width=box_width), grid.values(), "scanning"
            )
            tiles = dict(itertools.compress(grid.items(), (not is_background for is_background in background_mask)))
            log_info(f"{name}: {format_count(len(tiles), 'foreground tile')} of {len(grid)}")
            entries = {
                index: self._create_entry(name, slide.get_tile_size(tile), adjustment, file_hash, index)
                for index, tile in tiles.items()
            }

            def cache_output(index: TileIndex) -> None:
                save_raw_output(entries[index].path, self.models.run_networks(slide.read(tiles[index], adjustment)))

            map_in_parallel(cache_output, _find_pending(entries, "tile"), geometry.field_size**2, "predicting")
            planes = {index: slide.find_sharpest_plane(tile) for index, tile in tiles.items()}

        def fuse_tile(index: TileIndex) -> pd.DataFrame:
            rows = self._fuse_entry(entries[index])
            rows = rows[rows["conf"] >= MIN_SLIDE_CONF]
            return rows.assign(**rows[XY] + tiles[index].corner, **{PLANE: planes[index]})

        def stitch_tiles() -> Iterator[pd.DataFrame]:  # As a generator, it shows its progress bar only once consumed.
            yield from create_progress_bar("fusing", len(tiles), stitch_rows(tiles, fuse_tile, box_width), unit="tile")

        return stitch_tiles()
