"""Reading the pixels and the pixel size of a TIFF with one field, ignoring thumbnails and pyramid levels."""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffFile, TiffPage

from riva_kit.messages import UserError

MAX_PAGES = 64  # more than any pyramid of three channels has
COLOURS = ["red", "green", "blue"]
ZLIB_COMPRESSIONS = {COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE}
# Pillow's libtiff decodes these, so a Kaggle kernel needs no imagecodecs for them.
PILLOW_COMPRESSIONS = ZLIB_COMPRESSIONS | {COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.LZMA}
PILLOW_COMPRESSIONS |= {COMPRESSION.JPEG, COMPRESSION.OJPEG}
PILLOW_COMPRESSIONS |= {COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4}


def _get_area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def require_complete(tiff: TiffFile, pages: Iterable[TiffPage]) -> None:
    """Raise ValueError if the file ends inside `pages` or before its next page. tifffile would read it silently."""
    ends = [np.add(page.dataoffsets, page.databytecounts, dtype=np.int64).max(initial=0) for page in pages]
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    (next_page_offset,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    ends.append(next_page_offset + tiff.tiff.tagnosize)
    if max(ends) > tiff.filehandle.size:
        raise ValueError(f"it is truncated: it has {tiff.filehandle.size:,} bytes of at least {max(ends):,}")


def get_channel_order(tiff: TiffFile) -> list[int]:
    """The indices of red, green and blue among three channel pages, by OME's channel names if it has those."""
    names = [name.lower() for name in re.findall(r'<Channel\b[^>]*\bName="(\w+)"', tiff.ome_metadata or "")][:3]
    return [names.index(colour) for colour in COLOURS] if sorted(names) == sorted(COLOURS) else [0, 1, 2]


def get_stated_bits(page: TiffPage) -> int:
    """The significant bits of a sample by OME-XML, MaxSampleValue or BitsPerSample, in that order."""
    in_ome = re.search(r'\bSignificantBits="(\d+)"', page.parent.ome_metadata or "")
    max_value = int(np.max(page.tags.valueof("MaxSampleValue", 2**page.bitspersample - 1)))
    # Some programs write the image's maximum pixel value in that tag.
    is_full_range = max_value & (max_value + 1) == 0
    return int(in_ome[1]) if in_ome else max_value.bit_length() if is_full_range else page.bitspersample


@dataclass(frozen=True)
class TiffField:
    pages: list[TiffPage]  # one, or one for each of red, green and blue

    @classmethod
    def from_file(cls, path: Path, tiff: TiffFile) -> "TiffField":
        pages = [page.aspage() for page in islice(tiff.pages, MAX_PAGES)]
        require_complete(tiff, pages)
        largest = max(pages, key=_get_area)
        # A thumbnail, a label or a pyramid level is flagged as reduced, or has at most about half the side length.
        full_size_pages = [
            page
            for page in pages
            if page is largest or not (page.is_reduced or page.is_mask or _get_area(page) < 0.3 * _get_area(largest))
        ]
        are_grey_planes = all(page.shape == (largest.imagelength, largest.imagewidth) for page in full_size_pages)
        are_channels = len(full_size_pages) == 3 and are_grey_planes and not {"Z", "T"} & {*tiff.series[0].axes}
        if len(full_size_pages) > 1 and not are_channels:
            raise UserError(f"{path} contains several pages. Save each field as a separate file.")
        if largest.dtype is not None and largest.dtype.kind == "f":
            raise UserError(f"{path} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
        return cls([full_size_pages[index] for index in get_channel_order(tiff)] if are_channels else full_size_pages)

    @property
    def orientation(self) -> int:
        return int(self.pages[0].tags.valueof("Orientation", 1))

    @property
    def size(self) -> tuple[int, int]:
        """Upright width and height."""
        width, height = self.pages[0].imagewidth, self.pages[0].imagelength
        return (height, width) if self.orientation >= 5 else (width, height)

    @property
    def is_ordinary(self) -> bool:
        """Whether Pillow reads it correctly. It divides by premultiplied alpha, even by an unused channel of zeros."""
        page = self.pages[0]
        is_simple = len(self.pages) == 1 and page.index == 0 and EXTRASAMPLE.ASSOCALPHA not in page.extrasamples
        return is_simple and not self.is_deep and page.compression in PILLOW_COMPRESSIONS

    @property
    def needs_imagecodecs(self) -> bool:
        return not self.is_ordinary and self.pages[0].compression not in ZLIB_COMPRESSIONS | {COMPRESSION.NONE}

    @property
    def is_deep(self) -> bool:
        return self.pages[0].bitspersample > 8

    @property
    def is_inverted(self) -> bool:
        return self.pages[0].photometric == PHOTOMETRIC.MINISWHITE

    def read_pixels(self) -> np.ndarray:
        """The pixels before the orientation is applied: (H, W) or (H, W, channels)."""
        first = self.pages[0]
        if first.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB):
            raise ValueError("its colours are neither grey nor RGB")
        planes = [page.asarray(maxworkers=1) for page in self.pages]
        pixels = np.dstack(planes) if len(planes) > 1 else planes[0]
        pixels = np.moveaxis(pixels, 0, -1) if first.axes == "SYX" else pixels
        return pixels[..., :3] if first.extrasamples == (EXTRASAMPLE.UNSPECIFIED,) and pixels.shape[2] == 4 else pixels


MICRONS_PER_UNIT = {
    "nm": 1e-3,
    "um": 1.0,
    "micron": 1.0,
    "microns": 1.0,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
    "inch": 25400.0,
}
TAG_UNITS: dict[int, str] = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm"}
TAG_UNITS[RESUNIT.MICROMETER] = "um"
# A larger pixel cannot resolve a nucleus. It is a screen or print resolution, such as 85 microns for 300 dpi.
MIN_MICRONS_PER_PIXEL, MAX_MICRONS_PER_PIXEL = 0.01, 5.0
# An uncalibrated camera may write its sensor's pixel pitch, 2 to 7 microns, to the resolution tags.
MAX_MICRONS_IN_RESOLUTION_TAGS = 1.5


def _get_microns_per_unit(unit: str) -> float:
    """0 for a unit that is not a length, such as "pixel". ImageJ writes the micro sign as an escape."""
    return MICRONS_PER_UNIT.get(re.sub(r"[\u00b5\u03bc]|\\u00b5", "u", unit.strip().lower()), 0.0)


def _read_ome_microns(tiff: TiffFile) -> float:
    pixels = ElementTree.fromstring(tiff.ome_metadata or "<OME/>").find(".//{*}Pixels")
    if pixels is None:
        return 0.0
    return float(pixels.get("PhysicalSizeX", 0)) * _get_microns_per_unit(pixels.get("PhysicalSizeXUnit", "um"))


def _read_aperio_microns(tiff: TiffFile) -> float:
    stated = re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", tiff.pages.first.description)
    return float(stated[1].replace(",", ".")) if stated else 0.0


def _read_tag_microns(tiff: TiffFile, unit: str) -> float:
    pixels, units = tiff.pages.first.tags.valueof("XResolution", (0, 1))
    return _get_microns_per_unit(unit) * units / pixels if pixels else 0.0


def read_recorded_microns(tiff: TiffFile) -> float | None:
    """The pixel width in microns from the first metadata source with a plausible value, or None."""
    records = (
        (_read_ome_microns(tiff), MAX_MICRONS_PER_PIXEL),
        (_read_aperio_microns(tiff), MAX_MICRONS_PER_PIXEL),
        (_read_tag_microns(tiff, str((tiff.imagej_metadata or {}).get("unit", ""))), MAX_MICRONS_PER_PIXEL),
        (_read_tag_microns(tiff, TAG_UNITS.get(tiff.pages.first.resolutionunit, "")), MAX_MICRONS_IN_RESOLUTION_TAGS),
    )
    return next(
        (round(microns, 6) for microns, max_microns in records if MIN_MICRONS_PER_PIXEL <= microns <= max_microns), None
    )
