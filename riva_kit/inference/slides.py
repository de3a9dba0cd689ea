"""Reading a whole slide tile by tile, and detecting tiles that contain only background."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from riva_kit.data.scans import Scan, open_scan
from riva_kit.inference.adjustment import Adjustment, Size
from riva_kit.inference.tiles import Tile, create_tile_grid
from riva_kit.utils.concurrency import map_in_threads

THUMBNAIL_BOX_WIDTH = 16  # pixels, in the background test; a small nucleus is then about 3 pixels wide
MIN_FOREGROUND_CONTRAST = 12  # grey levels below the surrounding glass
REGION_THUMBNAIL_SIDE = 128  # pixels, for ranking regions in `sample_regions`


def _compute_foreground_fraction(thumbnail: np.ndarray) -> float:
    """Return the fraction of pixels that are darker than their surroundings, which ignores shading and tint."""
    contrast = cv2.morphologyEx(thumbnail, cv2.MORPH_BLACKHAT, np.ones((THUMBNAIL_BOX_WIDTH + 1,) * 2, np.uint8))
    return float((contrast >= MIN_FOREGROUND_CONTRAST).mean())


class Slide:
    """Positions and sizes are in pixels at full resolution."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self.size: Size = scan.size
        self.plane_count, self.microns_per_pixel = scan.plane_count, scan.microns_per_pixel

    def get_tile_size(self, tile: Tile) -> Size:
        """Return the size of `tile`, clipped to the slide."""
        width, height = np.minimum(tile.side, self.size - tile.corner).tolist()
        return width, height

    def find_sharpest_plane(self, tile: Tile) -> int:
        end = tile.corner + self.get_tile_size(tile)
        return self._scan.find_sharpest_plane((*tile.corner.tolist(), *end.tolist()))

    def read(self, tile: Tile, adjustment: Adjustment) -> np.ndarray:
        """Return the adjusted RGB tile (H, W, 3), from the sharpest plane of the coarsest level with enough detail."""
        max_downsample = adjustment.scale * 1.01  # The levels' sizes are rounded.
        level = max(bisect_right(self._scan.downsamples, max_downsample) - 1, 0)
        downsample, size = self._scan.downsamples[level], self.get_tile_size(tile)
        start, end = tile.corner / downsample, (tile.corner + size) / downsample  # in the level's pixels
        origin = np.floor(start).astype(int)
        image = self._scan.read_region((*origin.tolist(), *np.ceil(end).astype(int).tolist()), level)
        box = (*start - origin, *end - origin)
        image = image.resize(adjustment.get_adjusted_size(size), Image.Resampling.BICUBIC, box, reducing_gap=2)
        return adjustment.correct_stain(np.array(image))

    def is_background(self, tile: Tile, box_width: float) -> bool:
        """Whether `tile` contains only glass. A single small, pale nucleus makes this False."""
        return not _compute_foreground_fraction(self.read(tile, Adjustment(box_width / THUMBNAIL_BOX_WIDTH)))

    def sample_regions(self, side: int, max_count: int) -> list[np.ndarray]:
        """Return up to `max_count` random RGB regions of `side` pixels, from those with substantial foreground."""
        tiles, reduction = [*create_tile_grid(self.size[::-1], side, 0).values()], side / REGION_THUMBNAIL_SIDE

        def measure_foreground(tile: Tile) -> float:
            return _compute_foreground_fraction(self.read(tile, Adjustment(reduction)))

        fractions = np.array(map_in_threads(measure_foreground, tiles, "sampling"))
        if not fractions.any():
            return []
        candidates = np.flatnonzero(fractions >= np.quantile(fractions[fractions > 0], 0.95) / 4)
        indices = np.random.default_rng(0).permutation(candidates)[:max_count]
        return map_in_threads(lambda index: self.read(tiles[index], Adjustment()), indices, "reading")


@contextmanager
def open_slide(path: Path) -> Iterator[Slide]:
    with open_scan(path) as scan:
        yield Slide(scan)
