import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image, ImageDraw
from scipy.spatial.distance import cdist

from riva_kit.data.scans import is_slide
from riva_kit.inference.adjustment import Adjustment
from riva_kit.inference.slides import open_slide
from riva_kit.inference.tiles import create_tile_grid, stitch_rows
from riva_kit.messages import UserError
from tests.inference.pyramids import write_pyramid


@pytest.mark.parametrize("seed", range(4))
def test_no_cell_is_lost_or_duplicated_when_tiles_are_stitched_incrementally(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(300, 2200, 2)
    cells = np.stack(np.meshgrid(np.arange(5, shape[1], 47), np.arange(5, shape[0], 43)), -1).reshape(-1, 2)
    tiles, loaded_indices = create_tile_grid(shape, 512, 100), []

    def load_rows(index):
        """Two classes for each cell in the tile, with position noise and many tied scores."""
        loaded_indices.append(index)
        xy = cells[((cells >= tiles[index].corner) & (cells < tiles[index].corner + 512)).all(1)]
        xy = (xy + rng.uniform(-4, 4, xy.shape)).repeat(2, 0)
        return pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "conf": rng.integers(1, 4, len(xy)) / 4})

    rows = pd.concat(stitch_rows(tiles, load_rows, 100))
    assert len(rows) == 2 * len(cells)
    assert ((cdist(cells, rows[["x", "y"]].drop_duplicates()) < 8).sum(1) == 1).all()
    assert sorted(loaded_indices) == list(tiles)


@pytest.mark.parametrize("scale", [0.6, 1, 2.7, 4.5])
def test_a_tile_preserves_positions_at_any_scale(tmp_path, scale):
    image = np.full((1501, 2003, 3), 255, np.uint8)
    image[1200:1224, 1700:1724] = 0
    with open_slide(write_pyramid(tmp_path / "s.tif", image)) as slide:
        tile = [*create_tile_grid(image.shape, 701, 100).values()][-1]
        darkness = 255.0 - slide.read(tile, Adjustment(scale))[..., 0]
    assert darkness.shape == (round(701 / scale),) * 2
    centre = [np.average(coordinates + 0.5, weights=darkness) for coordinates in np.indices(darkness.shape)[::-1]]
    assert tile.corner + np.array(centre) * 701 / len(darkness) == pytest.approx([1712, 1212], abs=scale / 2)


def test_shaded_noisy_glass_is_background_and_one_pale_nucleus_is_not(tmp_path):
    shading = np.linspace(190, 240, 1536)[:, None] + [0, -12, 5]
    glass = Image.fromarray((shading + np.random.default_rng(0).normal(0, 4, (512, 1536, 3))).clip(0, 255).astype("u1"))
    ImageDraw.Draw(glass).circle((768, 100), 7, (185, 165, 195))
    with open_slide(write_pyramid(tmp_path / "s.tif", np.array(glass))) as slide:
        assert [slide.is_background(tile, 100) for tile in create_tile_grid((512, 1536), 512, 0).values()] == [
            True,
            False,
            True,
        ]


def test_only_scanner_formats_and_large_pyramids_are_slides(tmp_path):
    large = np.full((4200, 4200, 3), 255, np.uint8)
    tifffile.imwrite(tmp_path / "camera.tif", large, compression="zlib")
    (tmp_path / "damaged.tif").write_bytes(b"II*\0\xff\xff")
    assert is_slide(write_pyramid(tmp_path / "large.tif", large))
    assert is_slide(tmp_path / "any.NDPI")
    assert not is_slide(write_pyramid(tmp_path / "small.tif", large[:600, :600]))
    assert not is_slide(tmp_path / "camera.tif")
    assert not is_slide(tmp_path / "damaged.tif")


def test_a_damaged_slide_and_a_missing_extra_each_raise_a_user_error(tmp_path, monkeypatch):
    (path := tmp_path / "s.svs").write_text("not a slide")
    with pytest.raises(UserError, match="is not a readable slide"), open_slide(path):
        pass
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(UserError, match=r"needs OpenSlide.*\[slides\]"), open_slide(path):
        pass
