"""Predicting a large image in overlapping tiles, so that no cell is lost or duplicated at a seam."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from riva_kit.data.boxes import XY
from riva_kit.data.nuclei import Nuclei, group_greedily
from riva_kit.ensemble.matching import MATCH_RADIUS
from riva_kit.training.weights import Geometry

MAX_UNTILED_RATIO = 2  # of an image's longer side to a training field's
TILE_MARGIN = 1.25  # box widths by which a tile extends beyond its seams
TileIndex = tuple[int, int]  # row and column


@dataclass(frozen=True)
class Tile:
    """Each array (2,) is an x and a y, in the image's pixels."""

    corner: np.ndarray
    side: int
    low_seam: np.ndarray
    high_seam: np.ndarray

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        left, top = self.corner
        return image[top : top + self.side, left : left + self.side]

    def contains_points(self, xy: np.ndarray, tolerance: float) -> np.ndarray:
        """Return a mask (N,) of the points (N, 2) that are between the tile's seams, within `tolerance`."""
        return ((xy >= self.low_seam - tolerance) & (xy < self.high_seam + tolerance)).all(1)


def _split_axis(length: int, side: int, margin: int) -> list[tuple[int, float, float]]:
    """Return each tile's start, low seam and high seam along one axis."""
    starts = [*range(0, length - side, side - 2 * margin), max(length - side, 0)]
    seams = [-np.inf, *((first + side + second) / 2 for first, second in itertools.pairwise(starts)), np.inf]
    return list(zip(starts, seams[:-1], seams[1:], strict=True))


def create_tile_grid(shape: tuple[int, ...], side: int, box_width: float) -> dict[TileIndex, Tile]:
    """Return the tiles that cover an image of `shape` (height, width, ...), in row-major order."""
    margin = min(round(TILE_MARGIN * box_width), side // 4)
    rows, columns = (enumerate(_split_axis(length, side, margin)) for length in shape[:2])
    return {
        (row, column): Tile(np.array([left, top]), side, np.array([low_x, low_y]), np.array([high_x, high_y]))
        for (row, (top, low_y, high_y)), (column, (left, low_x, high_x)) in itertools.product(rows, columns)
    }


def _deduplicate_points(
    tiles: list[Tile], points: list[np.ndarray], strength: np.ndarray, box_width: float
) -> np.ndarray:
    """Return the indices to keep in the concatenation of the tiles' `points`, each of which is (N, 2).

    Adjacent tiles both cover a strip along their seam, so no cell is lost. Of two detections, the stronger is kept.
    """
    radius = MATCH_RADIUS * box_width
    masks = [tile.contains_points(xy, radius) for tile, xy in zip(tiles, points, strict=True)]
    candidates = np.flatnonzero(np.concatenate(masks))
    tile_ids = np.repeat(np.arange(len(tiles)), [len(xy) for xy in points])[candidates]

    def select_duplicates(strongest: int, neighbours: np.ndarray) -> np.ndarray:
        return neighbours[tile_ids[neighbours] != tile_ids[strongest]]

    groups = group_greedily(np.vstack(points)[candidates], strength[candidates], radius, select_duplicates)
    return candidates[sorted(strongest for strongest, _ in groups)]


def _list_tiles(image: np.ndarray, geometry: Geometry) -> list[Tile]:
    """Return [] for an image that is small enough to predict in one pass."""
    if max(image.shape[:2]) <= MAX_UNTILED_RATIO * geometry.field_size:
        return []
    return [*create_tile_grid(image.shape, geometry.field_size, geometry.box_width).values()]


def detect_nuclei_in_tiles(detect: Callable[[np.ndarray], Nuclei], image: np.ndarray, geometry: Geometry) -> Nuclei:
    """Run `detect` on `image` (H, W, 3), in tiles if it is large."""
    if not (tiles := _list_tiles(image, geometry)):
        return detect(image)
    detections = [detect(tile.crop_image(image)) for tile in tiles]
    points = [nuclei.xy + tile.corner for tile, nuclei in zip(tiles, detections, strict=True)]
    merged = Nuclei(np.vstack(points), np.vstack([nuclei.scores for nuclei in detections]))
    return merged[_deduplicate_points(tiles, points, merged.scores.sum(1), geometry.box_width)]


def detect_boxes_in_tiles(
    detect: Callable[[np.ndarray], np.ndarray], image: np.ndarray, geometry: Geometry
) -> np.ndarray:
    """The same for a `detect` that returns boxes (N, 6): centre x and y, width, height, confidence and class."""
    if not (tiles := _list_tiles(image, geometry)):
        return detect(image)
    detections = [detect(tile.crop_image(image)) + np.pad(tile.corner, (0, 4)) for tile in tiles]
    merged = np.vstack(detections)
    return merged[_deduplicate_points(tiles, [boxes[:, :2] for boxes in detections], merged[:, 4], geometry.box_width)]


def stitch_rows(
    tiles: dict[TileIndex, Tile], load_rows: Callable[[TileIndex], pd.DataFrame], box_width: float
) -> Iterator[pd.DataFrame]:
    """Yield each tile's deduplicated box table, with at most three rows of tiles in memory.

    `load_rows` returns a tile's boxes in the full image's pixels. Empty tiles may be omitted from `tiles`.
    """
    cache: dict[TileIndex, pd.DataFrame] = {}
    for (row, column), tile in tiles.items():
        block = itertools.product(range(row - 1, row + 2), range(column - 1, column + 2))
        indices = [index for index in block if index in tiles]  # Row-major order breaks ties consistently.
        cache = {index: rows for index, rows in cache.items() if index[0] >= row - 1}
        cache |= {index: load_rows(index) for index in indices if index not in cache}
        tables = [cache[index][tile.contains_points(cache[index][XY].to_numpy(), box_width)] for index in indices]
        points, conf = [rows[XY].to_numpy() for rows in tables], np.concatenate([rows["conf"] for rows in tables])
        kept = _deduplicate_points([tiles[index] for index in indices], points, conf, box_width)
        position = indices.index((row, column))
        start = sum(map(len, tables[:position]))
        yield tables[position].iloc[kept[(kept >= start) & (kept < start + len(tables[position]))] - start]
