"""The whole-slide reader for both import and prediction. Coordinates are QuPath's."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPage

from riva_kit.data.bit_depth import measure_depth, to_8_bits
from riva_kit.data.images import (
    DECODING_ERRORS,
    MAX_PIXELS,
    SCANNER_SUFFIXES,
    convert_to_rgb,
    read_image_size,
    read_microns_per_pixel,
)
from riva_kit.data.tiff import (
    MAX_MICRONS_PER_PIXEL,
    MAX_PAGES,
    MIN_MICRONS_PER_PIXEL,
    get_channel_order,
    get_stated_bits,
    read_recorded_microns,
    require_complete,
)
from riva_kit.messages import UserError

ErrorTypes = tuple[type[Exception], ...]
Region = tuple[int, int, int, int]  # left, top, right, bottom
JPEG2000_CHROMA_STEP_OFFSET = 46  # the byte of a codestream that gives the second component's subsampling (XRsiz)
MAX_ASPECT_ERROR = 0.05  # A smaller page whose aspect ratio differs by more is a label or a macro image, not a level.
DEPTH_SAMPLE_TILES = 256
MAX_FIELD_PIXELS = 4096**2  # A larger pyramid is a slide.


def _get_size(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _list_levels(tiff: TiffFile) -> list[list[TiffPage]]:
    """The pages of each resolution, largest first. Planes are in file order, as Bio-Formats numbers them for QuPath."""
    if tiff.is_ome:
        series, *others = sorted(tiff.series, key=lambda series: -series.size)
        if any(other.is_pyramidal or other.size > 0.3 * series.size for other in others):
            raise ValueError("it contains several images")
        levels = [[page.aspage() for page in level if page is not None] for level in series.levels]
    else:
        pages = [page.aspage() for page in tiff.pages]
        pages += [subpage.aspage() for page in pages for subpage in page.pages or ()]
        by_size = defaultdict(list)
        for page in pages:
            if page.is_tiled and not page.is_mask:
                by_size[_get_size(page)].append(page)
        levels = [by_size[size] for size in sorted(by_size, key=math.prod, reverse=True)]
    base = levels[0][0]
    return [
        level
        for level in levels
        if len(level) == len(levels[0])
        and (level[0].samplesperpixel, level[0].imagedepth) == (base.samplesperpixel, base.imagedepth)
        and abs(math.log(level[0].imagewidth / level[0].imagelength * base.imagelength / base.imagewidth))
        < MAX_ASPECT_ERROR
    ]


def _arrange_pages(tiff: TiffFile, pages: list[TiffPage]) -> np.ndarray:
    """Indices into a level's `pages`, shaped (focal planes, channels). An RGB page counts as one channel."""
    indices: np.ndarray = np.arange(len(pages))
    if len(pages) == 1 or tiff.is_svs or tiff.is_ndpi:
        return indices[:, None]
    series = max(tiff.series, key=lambda series: series.size)
    is_grey = pages[0].samplesperpixel == 1
    axis_sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis in "ZC"}
    if not axis_sizes and is_grey and len(pages) == 3 and "T" not in series.axes:
        axis_sizes = {"C": 3}
    if math.prod(axis_sizes.values()) != len(pages) or axis_sizes.get("C", 1) not in ((1, 3) if is_grey else (1,)):
        raise ValueError("its pages are neither focal planes nor red, green and blue")
    if list(axis_sizes) == ["C", "Z"]:
        indices = indices.reshape(axis_sizes["C"], -1).T
    indices = indices.reshape(-1, axis_sizes.get("C", 1))
    return indices[:, get_channel_order(tiff)] if indices.shape[1] == 3 else indices


class TiffPyramid:
    """A tiled TIFF, such as SVS or OME-TIFF. It is thread-safe, and raises one of DECODING_ERRORS for a bad file.

    OpenSlide cannot replace it: it has no focal planes, ignores OME's sub-IFD levels and separate channel pages, and
    decodes JPEG 2000 only under Aperio's compression codes.
    """

    def __init__(self, tiff: TiffFile) -> None:
        self._tiff, self._lock, self._levels = tiff, threading.Lock(), _list_levels(tiff)
        require_complete(tiff, itertools.chain(*self._levels))
        base = self._levels[0][0]
        if base.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.MINISBLACK):
            raise ValueError("its colours are neither grey nor RGB")
        if base.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"its samples are {base.dtype}, not unsigned integers of 8 or 16 bits")
        self._page_indices = _arrange_pages(tiff, self._levels[0])
        self.size = _get_size(base)
        self.plane_count = len(self._page_indices) * base.imagedepth
        self.downsamples = [float(np.divide(self.size, _get_size(level[0])).mean()) for level in self._levels]
        self.microns_per_pixel = read_recorded_microns(tiff)

    @cached_property
    def _bit_depth(self) -> int:
        """One depth for a 16-bit slide, from tiles spread over its coarsest level."""
        return max(
            measure_depth(tile[0], get_stated_bits(page)).bit_depth
            for page in self._levels[-1]
            for index in range(0, len(page.dataoffsets), len(page.dataoffsets) // DEPTH_SAMPLE_TILES + 1)
            if (tile := self._decode_tile(page, index)) is not None and tile.any()
        )

    def _decode_tile(self, page: TiffPage, index: int) -> np.ndarray | None:
        """(depth, height, width, samples), or None for a tile that was not scanned."""
        if not page.databytecounts[index]:
            return None
        with self._lock:
            self._tiff.filehandle.seek(page.dataoffsets[index])
            encoded = self._tiff.filehandle.read(page.databytecounts[index])
        tile = page.decode(encoded, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
        # The codec converts YCbCr to RGB only where the chroma is subsampled.
        is_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC and encoded.startswith(b"\xff\x4f")
        if tile is not None and is_ycbcr and encoded[JPEG2000_CHROMA_STEP_OFFSET] == 1:
            return np.asarray(Image.frombytes("YCbCr", tile.shape[2:0:-1], tile.tobytes()).convert("RGB"))[None]
        return tile

    def _read_page(self, page: TiffPage, depth_index: int, region: Region) -> np.ndarray:
        """(height, width, samples), at the maximum value where nothing was scanned."""
        left, top, right, bottom = region
        sample_count, depth, height, width, interleaved_count = page.shaped
        tile_width, tile_height = page.tilewidth or width, page.tilelength or page.rowsperstrip
        grid = sample_count, -(-depth // page.tiledepth), -(-height // tile_height), -(-width // tile_width)
        pixels = ~np.zeros((bottom - top, right - left, sample_count, interleaved_count), page.dtype)
        right, bottom = min(right, width), min(bottom, height)
        rows, columns = (
            range(top // tile_height, -(-bottom // tile_height)),
            range(left // tile_width, -(-right // tile_width)),
        )
        for sample, row, column in itertools.product(range(sample_count), rows, columns):
            index = np.ravel_multi_index((sample, depth_index // page.tiledepth, row, column), grid)
            if (tile := self._decode_tile(page, int(index))) is not None:
                x, y = column * tile_width, row * tile_height
                part = tile[depth_index % page.tiledepth, max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                pixels[max(y - top, 0) :, max(x - left, 0) :, sample][: part.shape[0], : part.shape[1]] = part
        return pixels.reshape(*pixels.shape[:2], -1)

    def read_region(self, region: Region, level: int, plane: int) -> Image.Image:
        pages = self._levels[level]
        page_index, depth_index = divmod(plane, pages[0].imagedepth)
        pixels = np.dstack(
            [self._read_page(pages[index], depth_index, region) for index in self._page_indices[page_index]]
        )
        if pixels.dtype != np.uint8:
            pixels = to_8_bits(pixels, self._bit_depth)
        return convert_to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


class OpenSlidePyramid:
    """A vendor's format. Like QuPath, it crops the slide to the scanned area that `openslide.bounds-*` states."""

    plane_count = 1

    def __init__(self, slide: Any) -> None:
        self._slide, self.downsamples = slide, slide.level_downsamples
        defaults = zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
        x, y, width, height = (int(slide.properties.get(f"openslide.bounds-{key}", value)) for key, value in defaults)
        self._origin, self.size = np.array([x, y]), (width, height)
        microns = float(slide.properties.get("openslide.mpp-x", 0))
        self.microns_per_pixel = (
            round(microns, 6) if MIN_MICRONS_PER_PIXEL <= microns <= MAX_MICRONS_PER_PIXEL else None
        )

    def read_region(self, region: Region, level: int, plane: int) -> Image.Image:
        left, top, right, bottom = region
        corner = (self._origin + np.array([left, top]) * self.downsamples[level]).round().astype(int)
        rgba = self._slide.read_region(corner.tolist(), level, (right - left, bottom - top))
        image = Image.new("RGB", rgba.size, "white")
        image.paste(rgba, mask=rgba)
        return image


def measure_sharpness(image: Image.Image) -> float:
    """The variance of the Laplacian, after a blur that keeps sensor noise and JPEG blocks from counting as detail."""
    grey = np.asarray(image.convert("L"), np.float32)
    return float(cv2.Laplacian(cv2.GaussianBlur(grey, (0, 0), 1.5), cv2.CV_32F).var())


@contextmanager
def _translate_errors(path: Path, errors: ErrorTypes) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise UserError(
            f"{path} is not a readable slide ({error}). Replace it, or export it as an RGB OME-TIFF or SVS."
        ) from error


class Scan:
    """An open slide. `size` is the width and height at full resolution, which is level 0."""

    def __init__(self, path: Path, pyramid: TiffPyramid | OpenSlidePyramid, errors: ErrorTypes) -> None:
        self._path, self._pyramid, self._errors = path, pyramid, errors
        self.size, self.downsamples, self.plane_count = pyramid.size, pyramid.downsamples, pyramid.plane_count
        self.microns_per_pixel = pyramid.microns_per_pixel

    def read_region(self, region: Region, level: int = 0, plane: int | None = None) -> Image.Image:
        """`region`, in the pixels of `level`, as RGB from `plane` or the sharpest one. Unscanned parts are white."""
        if plane is None and self.plane_count > 1:
            return max((self.read_region(region, level, z) for z in range(self.plane_count)), key=measure_sharpness)
        with _translate_errors(self._path, self._errors):
            return self._pyramid.read_region(region, level, plane or 0)

    def find_sharpest_plane(self, region: Region, level: int = 0) -> int:
        if self.plane_count == 1:
            return 0
        return max(range(self.plane_count), key=lambda z: measure_sharpness(self.read_region(region, level, z)))


def _needs_openslide(path: Path) -> bool:
    """Whether the file is in a vendor's format whose tiles need stitching or placing, which tifffile does not do."""
    with suppress(*DECODING_ERRORS), TiffFile(path) as tiff:
        if tiff.is_ndpi:  # OpenSlide reads only one of its focal planes.
            return "Z" not in tiff.series[0].axes
        is_trestle = tiff.pages.first.software.startswith("MedScan")
        is_vendor_file = path.suffix.lower() in SCANNER_SUFFIXES and not (tiff.is_svs or tiff.is_ome)
        return is_vendor_file or is_trestle or tiff.is_philips or tiff.is_bif or tiff.is_scn
    return True


@contextmanager
def open_scan(path: Path) -> Iterator[Scan]:
    """Open a slide. A damaged file raises UserError, either here or in `Scan.read_region`."""
    pyramid: TiffPyramid | OpenSlidePyramid
    errors: ErrorTypes
    with ExitStack() as stack:
        if _needs_openslide(path):
            try:
                import openslide
            except ImportError:
                raise UserError(
                    f"{path} is a whole slide, which needs OpenSlide."
                    " Run `pip install -e '.[slides]'` in riva-kit's directory."
                ) from None
            with _translate_errors(path, errors := (openslide.OpenSlideError,)):
                pyramid = OpenSlidePyramid(stack.enter_context(openslide.OpenSlide(path)))
        else:
            with _translate_errors(path, errors := DECODING_ERRORS):
                pyramid = TiffPyramid(stack.enter_context(TiffFile(path)))
        yield Scan(path, pyramid, errors)


def is_slide(path: Path) -> bool:
    """A scanner's file, or a tiled TIFF that is a z-stack, a large 8-bit pyramid, or too large to decode at once."""
    if path.suffix.lower() in SCANNER_SUFFIXES:
        return True
    # A file that is not a valid TIFF goes to `read_image`, which reads it or reports the error.
    with suppress(*DECODING_ERRORS), TiffFile(path) as tiff:
        page = max((page.aspage() for page in itertools.islice(tiff.pages, MAX_PAGES)), key=lambda page: page.size)
        if page.is_tiled:
            is_pyramid = page.bitspersample == 8 and (bool(page.subifds) or len(tiff.pages) > 1)
            is_large = page.imagewidth * page.imagelength > (MAX_FIELD_PIXELS if is_pyramid else MAX_PIXELS)
            return is_large or tiff.is_svs or "Z" in tiff.series[0].axes
    return False


def get_source_size(path: Path) -> tuple[int, int]:
    """The width and height of an image or a slide."""
    if not is_slide(path):
        return read_image_size(path)
    with open_scan(path) as scan:
        return scan.size


def get_source_microns(path: Path) -> float | None:
    """The microns per pixel that an image or a slide records."""
    if not is_slide(path):
        return read_microns_per_pixel(path)
    with open_scan(path) as scan:
        return scan.microns_per_pixel
