"""speed.py's inputs: data directories, prediction files and a slide, all made from one data set's validation fields."""

import itertools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image

from riva_kit.data.boxes import CELL_COLUMNS, IMAGE, XY, XYWH, create_box_table
from riva_kit.data.dataset import RIVA
from riva_kit.data.fields import Fields
from riva_kit.data.images import read_image
from riva_kit.data.submission import write_submission
from riva_kit.utils.concurrency import map_in_threads
from riva_kit.utils.files import link_or_copy, write_json

SIDE = 1024
FIELDS = {"train": 828, "val": 131, "test": 69}
ROWS = 50_000
TILE_SIDE = 768  # the side of a slide's tiles
FIELDS_PER_SLIDE = 10


def _crop_field(path: Path, cells: pd.DataFrame, rng: np.random.Generator) -> tuple[np.ndarray, pd.DataFrame]:
    """A random window on the field, which repeats beyond its edges, and the cells in that window."""
    image = read_image(path)
    size = np.array(image.shape[1::-1])
    corner = rng.integers(size)
    columns, rows = ((corner[axis] + np.arange(SIDE)) % size[axis] for axis in (0, 1))
    repeats = np.stack(np.meshgrid(*(np.arange(0, SIDE, length) for length in size)), -1).reshape(-1, 2)
    moved = (cells[XY].to_numpy() - corner) % size
    cells = pd.concat(cells.assign(x=moved[:, 0] + x, y=moved[:, 1] + y) for x, y in repeats)
    return image[rows][:, columns], cells[(cells[XY] < SIDE).all(axis=1)]


def write_data(source: Fields, root: Path) -> None:
    """Also annotations/test.csv, for scoring."""
    (root / "annotations").mkdir(parents=True)
    originals = list(source)

    def write_field(item: tuple[str, int]) -> pd.DataFrame:
        split, number = item
        rng = np.random.default_rng([FIELDS[split], number])
        pixels, cells = _crop_field(*originals[number % len(originals)][1:], rng)
        name = f"{split}{number // FIELDS_PER_SLIDE}_{number}.png"
        Image.fromarray(pixels).save(root / "images" / split / name, compress_level=1)
        return cells.assign(**{IMAGE: name})

    for split, count in FIELDS.items():
        (root / "images" / split).mkdir(parents=True)
        cells = pd.concat(map_in_threads(write_field, [(split, number) for number in range(count)], split))
        cells[CELL_COLUMNS].to_csv(root / f"annotations/{split}.csv", index=False)


def repeat_rows(table: pd.DataFrame, times: int) -> pd.DataFrame:
    return pd.concat([table.assign(**{IMAGE: f"copy{copy}" + table[IMAGE]}) for copy in range(times)])


def repeat_data(source: Path, root: Path, times: int) -> None:
    """The same fields under `times` names each."""
    (root / "annotations").mkdir(parents=True)
    for split in FIELDS:
        (root / "images" / split).mkdir(parents=True)
        for path in (source / "images" / split).iterdir():
            for copy in range(times):
                os.link(path, root / "images" / split / f"copy{copy}{path.name}")
        table = f"annotations/{split}.csv"
        repeat_rows(pd.read_csv(source / table), times).to_csv(root / table, index=False)


def scatter_predictions(truth: pd.DataFrame, rows: int, path: Path, seed: int) -> None:
    """Boxes of any class and confidence around the cells."""
    rng = np.random.default_rng(seed)
    cells = truth.sample(rows, replace=True, random_state=seed)
    xywh = cells[XYWH].to_numpy(float) + rng.normal(0, 10, (rows, 4)) * [1, 1, 0, 0]
    xywh[:, :2] = xywh[:, :2].clip(0, SIDE)
    write_submission(
        create_box_table(cells[IMAGE].to_numpy(), xywh, rng.random(rows), rng.integers(8, size=rows)), path
    )


def repeat_fields(source: Fields, count: int) -> Fields:
    """`count` fields: those of `source` over and over, named as `repeat_rows` names them."""
    times = -(-count // len(source))
    images = {f"copy{copy}{name}": path for copy in range(times) for name, path in source.images.items()}
    return Fields(images, repeat_rows(source.cells, times)).select(list(images)[:count])


def select_test_cells(source: Fields) -> pd.DataFrame:
    """The cells of as many fields as RIVA's test set has, within its fields' side."""
    cells = repeat_fields(source, FIELDS["test"]).cells
    return cells[(cells[XY] < SIDE).all(axis=1)]


def link_images(images: dict[str, Path], directory: Path) -> None:
    for name, path in images.items():
        link_or_copy(path, directory / name)


def write_coco(source: Fields, count: int, root: Path) -> None:
    """`count` different fields in images/, with their cells in COCO's format in cells.json."""
    (root / "images").mkdir(parents=True)
    originals = list(source)
    names = [f"slide{number // FIELDS_PER_SLIDE}_{number}.jpg" for number in range(count)]

    def write_field(number: int) -> pd.DataFrame:
        pixels, cells = _crop_field(*originals[number % len(originals)][1:], np.random.default_rng(number))
        Image.fromarray(pixels).save(root / "images" / names[number])
        return cells.assign(number=number)

    cells = pd.concat(map_in_threads(write_field, range(count), "cutting"))[["number", "class", *XYWH]]
    coco = {
        "images": [{"id": n, "file_name": name, "width": SIDE, "height": SIDE} for n, name in enumerate(names)],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(RIVA.names)],
        "annotations": [
            {
                "id": n,
                "image_id": number,
                "category_id": class_id,
                "bbox": [x - width / 2, y - height / 2, width, height],
            }
            for n, (number, class_id, x, y, width, height) in enumerate(cells.itertuples(index=False))
        ],
    }
    write_json(root / "cells.json", coco)


def write_slide(source: Fields, size: tuple[int, int], path: Path) -> None:
    """A tiled TIFF of this width and height, filled with crops of fields."""
    width, height = size
    crops = [read_image(file)[:TILE_SIDE, :TILE_SIDE] for file in source.images.values()]
    tiles = itertools.islice(itertools.cycle(crops), (width // TILE_SIDE) * (height // TILE_SIDE))
    tifffile.imwrite(
        path, tiles, shape=(height, width, 3), dtype=np.uint8, tile=(TILE_SIDE, TILE_SIDE), photometric="rgb"
    )
