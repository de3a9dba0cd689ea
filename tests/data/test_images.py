import pickle

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from riva_kit.data.images import (
    get_bit_depth,
    list_images,
    read_image,
    read_image_size,
    read_microns_per_pixel,
    require_readable,
)
from riva_kit.data.layout import find_images, list_images_recursively
from riva_kit.messages import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
GREY = PIXELS[..., 0]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", Image.fromarray(PIXELS), PIXELS),
        ("né à.BMP", Image.fromarray(PIXELS), PIXELS),
        ("a.TIFF", Image.fromarray(PIXELS), PIXELS),
        ("rgba.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("clear.png", Image.new("RGBA", (30, 20)), np.full_like(PIXELS, 255)),
        ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("16.tif", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
    ],
)
def test_formats_give_the_same_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert list(list_images(tmp_path)) == [name]
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    upright = np.zeros((32, 48, 3), np.uint8)
    upright[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate by 90 degrees clockwise
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_allclose(read_image(path), upright, atol=8)
    assert read_image_size(path) == (48, 32)


def test_paths_may_be_strings(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    assert list_images(str(tmp_path)) == {"a.png": path}
    np.testing.assert_array_equal(read_image(str(path)), PIXELS)


def test_hidden_and_non_image_files_are_not_listed(tmp_path):
    for name in ("._a.png", ".DS_Store", "Thumbs.db", "notes.txt", "a.png"):
        (tmp_path / name).touch()
    assert list(list_images(tmp_path)) == ["a.png"]


def test_a_truncated_png_is_rejected(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match=r"cut\.png is not a readable image"):
        read_image(path)


@pytest.mark.parametrize("side", [13_000, 20_000])
def test_an_image_over_the_pixel_limit_is_rejected(tmp_path, side):
    Image.new("1", (side, side)).save(path := tmp_path / "huge.tif", compression="group4")
    with pytest.raises(UserError, match="150,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25}}, 0.25),
        ({"ome": True, "metadata": {"PhysicalSizeX": 460, "PhysicalSizeXUnit": "nm"}}, 0.46),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.3, "PhysicalSizeXUnit": "µm"}}, 0.3),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.78}}, None),  # 72 dpi, converted
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}, 0.25),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "\\u00B5m"}}, 0.5),
        ({"imagej": True, "resolution": (1, 1), "metadata": {"unit": "pixel"}}, None),
        ({"description": "Aperio Image Library v12\n30x20 |AppMag = 20|MPP = 0.4990|Left = 25"}, 0.499),
        ({"resolution": (40000, 40000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (50800, 50800), "resolutionunit": "inch"}, 0.5),
        *[({"resolution": (dpi, dpi), "resolutionunit": "inch"}, None) for dpi in (0, 72, 96, 300, 1200, 9600)],
        ({}, None),
    ],
)
def test_microns_per_pixel_come_only_from_microscope_metadata(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    assert read_microns_per_pixel(tmp_path / "a.tif") == expected


def test_a_jpeg_has_no_microns_per_pixel(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", dpi=(300, 300))
    assert read_microns_per_pixel(tmp_path / "a.jpg") is None


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [PIXELS, GREY], ids=["rgb", "grey"])
@pytest.mark.parametrize("suffix", ["tif", "lzw.tif", "png"])
def test_every_bit_depth_converts_to_the_same_8_bit_pixels(tmp_path, bits, pixels, suffix):
    shifted, stretched = pixels.astype(int) << (bits - 8), np.round(pixels / 255 * (2**bits - 1))
    for stored_pixels in (shifted.astype(np.uint16), stretched.astype(np.uint16)):
        path = tmp_path / f"a.{suffix}"
        if suffix == "tif":
            tifffile.imwrite(path, stored_pixels, byteorder=">")
        else:
            cv2.imwrite(str(path), stored_pixels[..., ::-1] if stored_pixels.ndim == 3 else stored_pixels)
        require_readable({"a": path})
        np.testing.assert_array_equal(read_image(path), pixels if pixels.ndim == 3 else np.dstack([GREY] * 3))


def test_a_dark_image_uses_the_bit_depth_in_its_metadata(tmp_path):
    dark = PIXELS // 8
    tifffile.imwrite(tmp_path / "a.tif", dark.astype(np.uint16) << 4, ome=True, metadata={"SignificantBits": 12})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), dark)


def test_a_rotated_12_bit_image_with_16_bit_alpha_is_read(tmp_path):
    stored_pixels = np.dstack([PIXELS.astype(np.uint16) << 4, np.full_like(GREY, 65535, np.uint16)])
    tifffile.imwrite(path := tmp_path / "a.tif", np.rot90(stored_pixels), extratags=[(274, "H", 1, 6)])
    np.testing.assert_array_equal(read_image(path), PIXELS)
    assert read_image_size(path) == (30, 20)


PLANES = np.moveaxis(PIXELS, -1, 0)
THUMBNAIL = PIXELS[::2, ::2]
BGR_NAMES = {"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}
ONE_FIELD = {
    "thumbnail": ({}, [(PIXELS, {}), (THUMBNAIL, {"subfiletype": 1})]),
    "thumbnail first": ({}, [(THUMBNAIL, {"subfiletype": 1}), (PIXELS, {})]),
    "pyramid": ({}, [(level, {"tile": (16, 16)}) for level in (PIXELS, THUMBNAIL, THUMBNAIL[::2, ::2])]),
    "OME pyramid": ({"ome": True}, [(PIXELS, {"subifds": 1}), (THUMBNAIL, {"subfiletype": 1})]),
    "a page a channel": ({}, [(plane, {}) for plane in PLANES]),
    "ImageJ channels": ({"imagej": True}, [(PLANES.astype(np.uint16) << 4, {"metadata": {"axes": "CYX"}})]),
    "named channels": ({"ome": True}, [(PLANES[::-1], {"photometric": "minisblack", "metadata": BGR_NAMES})]),
    "planar": ({}, [(PLANES.astype(np.uint16) << 2, {"photometric": "rgb", "planarconfig": "separate"})]),
}
SEVERAL_FIELDS = {
    "two fields": ({}, [(PIXELS, {}), (PIXELS[:18], {})]),
    "three fields": ({}, [(PIXELS, {})] * 3),
    "focus stack": ({"imagej": True}, [(PLANES, {"metadata": {"axes": "ZYX"}})]),
}


def write_pages(path, options, pages):
    with tifffile.TiffWriter(path, **options) as tiff:
        for pixels, page_options in pages:
            tiff.write(pixels, **page_options)
    return path


@pytest.mark.parametrize(("options", "pages"), ONE_FIELD.values(), ids=ONE_FIELD)
def test_a_multi_page_tiff_with_one_field_is_read(tmp_path, options, pages):
    require_readable({"a": (path := write_pages(tmp_path / "a.tif", options, pages))})
    np.testing.assert_array_equal(read_image(path), PIXELS)
    assert read_image_size(path) == (30, 20)


@pytest.mark.parametrize(("options", "pages"), SEVERAL_FIELDS.values(), ids=SEVERAL_FIELDS)
def test_several_fields_in_one_tiff_are_rejected(tmp_path, options, pages):
    with pytest.raises(UserError, match="several pages"):
        read_image(write_pages(tmp_path / "a.tif", options, pages))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("byte_count", [5, 8, 40, 150, 1000])
def test_a_truncated_tiff_is_rejected(tmp_path, compression, byte_count):
    tifffile.imwrite(path := tmp_path / "cut.tif", PIXELS.astype(np.uint16) << 4, compression=compression)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"cut\.tif is not a readable image"):
        read_image(path)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "packbits", "jpeg", "jpeg2000", "zstd"])
@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_a_tiff_without_its_last_bytes_is_rejected(tmp_path, compression, tile):
    tifffile.imwrite(path := tmp_path / "cut.tif", PIXELS, compression=compression, tile=tile)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"cut\.tif is not a readable image \(it is truncated"):
        require_readable({"cut.tif": path})


def write_12_bit_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels[..., ::-1].astype(np.uint16) << 4)
    return path


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize(
    ("bright_name", "dark_name"), [("a", "b"), ("b", "a"), ("patient 1/a", "patient 2/b"), ("train/a", "val/b")]
)
def test_16_bit_images_of_one_camera_share_a_depth(tmp_path, suffix, bright_name, dark_name):
    write_12_bit_image(tmp_path / f"{bright_name}.{suffix}", PIXELS)
    dark_path = write_12_bit_image(tmp_path / f"{dark_name}.{suffix}", PIXELS // 20)
    (dark_path.parent / "damaged.tif").write_bytes(b"II*\0\xff\xff")
    images = pickle.loads(pickle.dumps(list_images_recursively(tmp_path)))  # as a worker process receives them
    np.testing.assert_array_equal(read_image(images[dark_path.name]), PIXELS // 20)
    assert {get_bit_depth(path) for name, path in images.items() if name != "damaged.tif"} == {12}


def test_the_depth_is_the_same_for_one_file_and_for_one_split(tmp_path):
    write_12_bit_image(tmp_path / "train" / "bright.tif", PIXELS)
    dark_path = write_12_bit_image(tmp_path / "val" / "dark.tif", PIXELS // 5)
    for path in (dark_path, list_images(tmp_path / "val")["dark.tif"], find_images(dark_path)["dark.tif"]):
        np.testing.assert_array_equal(read_image(path), PIXELS // 5)


def test_a_crop_shares_its_cameras_depth_and_a_second_camera_does_not(tmp_path):
    field_path = write_12_bit_image(tmp_path / "field.tif", PIXELS)
    crop_path = write_12_bit_image(tmp_path / "dark crop.tif", PIXELS[:10] // 5)
    tifffile.imwrite(tmp_path / "second camera.tif", PIXELS[:, :12].astype(np.uint16) << 8)
    np.testing.assert_array_equal(read_image(field_path), PIXELS)
    np.testing.assert_array_equal(read_image(crop_path), PIXELS[:10] // 5)
    np.testing.assert_array_equal(read_image(tmp_path / "second camera.tif"), PIXELS[:, :12])


@pytest.mark.parametrize("extra_sample", ["unassalpha", "assocalpha", "unspecified", "png"])
@pytest.mark.parametrize("shift", [0, 8])
def test_an_alpha_channel_of_zeros_is_ignored(tmp_path, extra_sample, shift):
    pixels = np.dstack([PIXELS, np.zeros_like(GREY)]).astype(np.uint16 if shift else np.uint8) << shift
    if extra_sample == "png":
        cv2.imwrite(str(path := tmp_path / "a.png"), pixels[..., [2, 1, 0, 3]])
    else:
        tifffile.imwrite(path := tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=[extra_sample])
    np.testing.assert_array_equal(read_image(path), PIXELS)


@pytest.mark.parametrize("compression", ["jpeg2000", "zstd", "png", "jpegxl"])
def test_compressions_that_pillow_lacks_are_read(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "a.ome.tif", PIXELS, tile=(16, 16), compression=compression)
    require_readable({"a": path})
    np.testing.assert_array_equal(read_image(path), PIXELS)


def test_a_png_with_a_scanners_icc_profile_is_read(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png", icc_profile=bytes(13_000_000))
    np.testing.assert_array_equal(read_image(path), PIXELS)


@pytest.mark.parametrize("suffix", ["mrxs", "scn", "bif", "CZI"])
def test_a_scanner_file_is_listed_and_its_preview_is_not_read_as_a_field(tmp_path, suffix):
    Image.fromarray(PIXELS).save(tmp_path / f"a.{suffix}", "JPEG")
    with pytest.raises(UserError, match=rf"a\.{suffix} is a whole slide"):
        require_readable(list_images(tmp_path))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Test smear", "Patient 1"], ["Test smear", "Patient 1"]),
        (["test", "Patient 1"], ["test", "Patient 1"]),
        (["Test 1", "Test 2"], ["Test 1", "Test 2"]),
        (["2024/tests", "2025/a"], ["2024/tests", "2025/a"]),
        (["images/val", "images/test"], ["images/test"]),
        (["train", "test_images"], ["test_images"]),
    ],
)
def test_only_a_directory_of_splits_is_narrowed_to_its_test_images(tmp_path, directories, expected):
    for index, directory in enumerate(directories):
        write_12_bit_image(tmp_path / directory / f"{index}.png", PIXELS)
    assert {path.parent for path in find_images(tmp_path).values()} == {tmp_path / name for name in expected}
