import cv2
import numpy as np
import openslide
import pandas as pd
import pytest
import tifffile
from PIL import Image

from riva_kit.data.boxes import IMAGE
from riva_kit.data.images import read_image, read_microns_per_pixel
from riva_kit.data.importers.images import FieldSource, cut_into_fields, find_source_images, needs_cutting, write_fields
from riva_kit.data.scans import get_source_microns, get_source_size, is_slide, open_scan
from riva_kit.inference.adjustment import Adjustment
from riva_kit.inference.slides import open_slide
from riva_kit.inference.tiles import create_tile_grid
from riva_kit.messages import UserError
from tests.inference.pyramids import write_z_stack

SHARP = np.random.default_rng(0).integers(0, 256, (50, 100, 3), np.uint8).repeat(4, 0).repeat(4, 1)  # 400 x 200
BLURRED = cv2.GaussianBlur(SHARP, (0, 0), 3)
# The left half is in focus on plane 0, the right half on plane 1, and nothing on plane 2.
PLANES = np.stack(
    [np.hstack([SHARP[:, :200], BLURRED[:, 200:]]), np.hstack([BLURRED[:, :200], SHARP[:, 200:]]), BLURRED]
)


def write_ome_pyramid(path, pixels, axes, **options):
    options = {"tile": (64, 64), "photometric": "rgb" if "S" in axes else "minisblack"} | options
    reduced = pixels[tuple(slice(None, None, 4 if axis in "XY" else 1) for axis in axes)]
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(pixels, subifds=1, metadata={"axes": axes, "PhysicalSizeX": 0.25}, **options)
        tiff.write(reduced, subfiletype=1, **options)
        tiff.write(SHARP[:30, :30], metadata={"Name": "label"})
    return path


def write_volume(path):
    """Older Aperio scanners store the planes in one page, under the ImageDepth tag."""
    description = "Aperio Image Library v8\n400x200|MPP = 0.25"
    tifffile.imwrite(path, PLANES, tile=(1, 64, 64), volumetric=True, description=description, metadata=None)
    return path


Z_STACKS = {
    "SVS": lambda directory: write_z_stack(directory / "s.svs", PLANES),
    "SVS volume": lambda directory: write_volume(directory / "s.svs"),
    "OME": lambda directory: write_ome_pyramid(directory / "s.ome.tif", PLANES, "ZYXS"),
    "OME ZC": lambda directory: write_ome_pyramid(directory / "s.ome.tif", np.moveaxis(PLANES, 3, 1), "ZCYX"),
    "OME CZ": lambda directory: write_ome_pyramid(directory / "s.ome.tif", np.moveaxis(PLANES, 3, 0), "CZYX"),
}


@pytest.mark.parametrize("write_slide", Z_STACKS.values(), ids=Z_STACKS)
def test_each_tile_of_a_z_stack_comes_from_its_sharpest_plane(tmp_path, write_slide):
    path = write_slide(tmp_path)
    assert is_slide(path)
    assert (get_source_size(path), get_source_microns(path)) == ((400, 200), 0.25)
    tiles = create_tile_grid((200, 400), 200, 0).values()
    with open_slide(path) as slide:
        assert [slide.find_sharpest_plane(tile) for tile in tiles] == [0, 1]
        np.testing.assert_array_equal(np.hstack([slide.read(tile, Adjustment()) for tile in tiles]), SHARP)


def import_cells(path, points, directory):
    cells = pd.DataFrame(points, columns=["x", "y", "plane"]).assign(**{IMAGE: path.name})
    size = get_source_size(path)
    assert needs_cutting(path, size)
    field_sources, field_cells = cut_into_fields(path.name, path, size, cells)
    write_fields({directory / name: field_source for name, field_source in field_sources.items()})
    (name,) = set(field_cells[IMAGE])
    return read_image(directory / name)


def test_annotations_are_imported_on_their_planes(tmp_path):
    path = write_z_stack(tmp_path / "s.svs", PLANES)
    np.testing.assert_array_equal(import_cells(path, [(100, 90, 2)], tmp_path), PLANES[2])
    np.testing.assert_array_equal(import_cells(path, [(100, 90, 0), (300, 90, 1)], tmp_path), SHARP)
    with pytest.raises(UserError, match=r"3 readable focal planes, but an annotation is on plane z=3"):
        import_cells(path, [(100, 90, 3)], tmp_path)


def test_annotations_without_a_plane_get_the_sharpest_one_and_no_icc_profile(tmp_path):
    path = write_z_stack(tmp_path / "s.svs", [BLURRED, SHARP, BLURRED], iccprofile=bytes(2_000_000))
    np.testing.assert_array_equal(import_cells(path, [(100, 90, np.nan)], tmp_path), SHARP)
    with Image.open(tmp_path / "s_x0y0.png") as field:
        assert "icc_profile" not in field.info


OME_LAYOUTS = {
    "JPEG 2000": (SHARP, "YXS", {"compression": "jpeg2000"}),
    "planar": (np.moveaxis(SHARP, 2, 0), "SYX", {"planarconfig": "separate"}),
    "channel pages": (np.moveaxis(SHARP, 2, 0), "CYX", {}),
    "12 bits": (SHARP.astype(np.uint16) << 4, "YXS", {}),
}


@pytest.mark.parametrize(("pixels", "axes", "options"), OME_LAYOUTS.values(), ids=OME_LAYOUTS)
def test_any_region_of_an_ome_pyramid_equals_the_arrays_slice(tmp_path, pixels, axes, options):
    rng = np.random.default_rng(0)
    with open_scan(write_ome_pyramid(tmp_path / "s.ome.tif", pixels, axes, **options)) as scan:
        assert scan.downsamples == [1, 4]
        for level, image in [(0, SHARP), (1, SHARP[::4, ::4])] * 4:
            top, left = rng.integers(image.shape[:2]).tolist()
            bottom, right = (rng.integers(1, 150, 2) + np.array([top, left])).tolist()
            padded = np.pad(image, [(0, 150), (0, 150), (0, 0)], constant_values=255)
            region = scan.read_region((left, top, right, bottom), level)
            np.testing.assert_array_equal(region, padded[top:bottom, left:right])


@pytest.mark.parametrize("compression", ["jpeg", "lzw", 33003, 33005])
def test_an_svs_has_the_pixels_that_openslide_reads(tmp_path, compression):
    is_jpeg2000 = isinstance(compression, int)
    arguments = {"codecformat": "j2k"} if is_jpeg2000 else {"outcolorspace": "rgb"} if compression == "jpeg" else {}
    path = write_z_stack(tmp_path / "s.svs", [BLURRED], compression=compression, compressionargs=arguments)
    with open_scan(path) as scan, openslide.OpenSlide(path) as reference:
        assert scan.downsamples == list(reference.level_downsamples)
        expected = np.array(reference.read_region((50, 30), 0, (300, 150)).convert("RGB"), float)
        np.testing.assert_allclose(scan.read_region((50, 30, 350, 180)), expected, atol=2)


def format_leica_image(page_index, width, height, x, y):
    """The XML for a 400 x 200 page that shows the given area, in nanometres."""
    return f"""<image><pixels><dimension sizeX="400" sizeY="200" r="0" ifd="{page_index}"/></pixels>
    <view sizeX="{width}" sizeY="{height}" offsetX="{x}" offsetY="{y}"/><scanSettings>
    <objectiveSettings><objective>40</objective></objectiveSettings><illuminationSettings>
    <numericalAperture>0.7</numericalAperture><illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image>"""


def test_a_leica_slide_is_cropped_to_its_bounds_as_in_qupath(tmp_path):
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="500000" sizeY="250000"><barcode>MQ==</barcode>{format_leica_image(0, 500000, 250000, 0, 0)}
    {format_leica_image(1, 100000, 50000, 250000, 75000)}</collection></scn>"""
    with tifffile.TiffWriter(path := tmp_path / "s.scn") as tiff:
        tiff.write(BLURRED, tile=(64, 64), description=description, metadata=None)  # the macro image
        tiff.write(SHARP, tile=(64, 64), metadata=None)
    with openslide.OpenSlide(path) as reference:
        assert (reference.dimensions, reference.properties["openslide.bounds-x"]) == ((2000, 1000), "1000")
    np.testing.assert_array_equal(import_cells(path, [(100, 90, 0)], tmp_path), SHARP)


@pytest.mark.parametrize("suffix", ["mrxs", "scn", "bif", "czi", "isyntax"])
def test_an_unreadable_scanner_file_is_rejected(tmp_path, suffix):
    Image.fromarray(SHARP).save(tmp_path / f"s.{suffix}", "JPEG")
    (path,) = find_source_images(tmp_path, tmp_path / "out").values()
    with pytest.raises(UserError, match=rf"s\.{suffix} is not a readable slide"):
        get_source_size(path)


def test_a_z_stack_truncated_at_any_offset_is_rejected(tmp_path):
    path = write_z_stack(tmp_path / "s.svs", PLANES)
    with tifffile.TiffFile(path) as tiff:
        content, page_offset = path.read_bytes(), tiff.pages[3].offset
    for byte_count in (len(content) // 2, len(content) - 10, page_offset - 1, page_offset):
        path.write_bytes(content[:byte_count])
        with pytest.raises(UserError, match=r"s\.svs is not a readable slide \(it is truncated"):
            get_source_size(path)


def test_pages_that_are_not_focal_planes_are_rejected(tmp_path):
    path = write_ome_pyramid(tmp_path / "s.ome.tif", PLANES, "TYXS")
    with pytest.raises(UserError, match="neither focal planes nor"), open_scan(path):
        pass


def test_a_dark_16_bit_image_keeps_its_brightness_when_imported_alone(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, pixels in {"bright.tif": SHARP, "dark.tif": SHARP // 5}.items():
        tifffile.imwrite(source / name, pixels.astype(np.uint16) << 4, ome=True, metadata={"PhysicalSizeX": 0.25})
    write_fields({tmp_path / "dark.tif": FieldSource(find_source_images(source, tmp_path / "out")["dark.tif"])})
    np.testing.assert_array_equal(read_image(tmp_path / "dark.tif"), SHARP // 5)
    assert read_microns_per_pixel(tmp_path / "dark.tif") == 0.25


@pytest.mark.parametrize(("compression", "pixels"), [("jpeg2000", SHARP), ("lzw", SHARP.astype(np.uint16) << 4)])
def test_an_imported_field_can_be_read_by_pillow_alone(tmp_path, compression, pixels):
    tifffile.imwrite(tmp_path / "source.tif", pixels, compression=compression)
    write_fields({tmp_path / "field.tif": FieldSource(tmp_path / "source.tif")})
    with Image.open(tmp_path / "field.tif") as field:
        np.testing.assert_array_equal(field, SHARP)
