"""The image reader for both training and prediction."""

import logging
import os
import re
import struct
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from tifffile import TiffFile

from riva_kit.data.bit_depth import DepthEvidence, measure_depth, resolve_depth, to_8_bits
from riva_kit.data.names import clean_name
from riva_kit.data.tiff import TiffField, get_stated_bits, read_recorded_microns
from riva_kit.messages import UserError, format_list
from riva_kit.utils.concurrency import map_in_threads

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"}
# These formats are read if Pillow supports them and raise UserError otherwise. They are never skipped silently.
IMAGE_SUFFIXES |= {".jfif", ".webp", ".gif", ".jp2", ".ppm", ".pgm", ".avif", ".heic", ".heif", ".jxl", ".dcm"}
IMAGE_SUFFIXES |= {".btf", ".tf2", ".tf8", ".qptiff"}
# Scanner and microscope formats. All but SVS need a vendor's reader: Pillow would return a preview or unstitched tiles.
SCANNER_SUFFIXES = {".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".czi", ".vms", ".vmu", ".svslide", ".avs", ".vsi"}
SCANNER_SUFFIXES |= {".isyntax", ".i2syntax", ".kfb", ".sdpc", ".mds", ".mdsx", ".nd2", ".lif", ".zvi", ".oir"}
IMAGE_SUFFIXES |= SCANNER_SUFFIXES
SPLIT_NAME = re.compile(r"(?P<split>train|val|valid|validation|test)([_-](final|images|set))?", re.IGNORECASE)
MAX_PIXELS = 150_000_000
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_BIT_DEPTH_OFFSET = 24  # of the IHDR field with the bits per channel
# What decoders raise for a damaged file. Ultralytics turns Pillow's errors into ImportError.
DECODING_ERRORS = (OSError, SyntaxError, ValueError, ImportError, RuntimeError, LookupError, struct.error, zlib.error)

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
PngImagePlugin.MAX_TEXT_CHUNK = 32 * 2**20  # A field exported from an Aperio GT450 slide has a 13 MB ICC profile.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A damaged file is reported once, by a UserError.


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".") and not path.is_dir()


class ImageSet:
    """The images in `directories`, whose 16-bit images share a bit depth. A data set's splits form one set."""

    _lock = threading.Lock()

    def __init__(self, directories: Iterable[Path]) -> None:
        self._directories = {directory.absolute() for directory in directories}
        self._evidence: set[DepthEvidence] | None = None

    def _list_paths(self) -> list[Path]:
        parents = {path.parent for path in self._directories if SPLIT_NAME.fullmatch(path.name)}
        splits = {path for parent in parents for path in parent.iterdir() if SPLIT_NAME.fullmatch(path.name)}
        directories = filter(Path.is_dir, self._directories | splits)
        return [path for directory in directories for path in directory.iterdir() if is_image(path) and path.exists()]

    def iterate_evidence(self) -> Iterator[DepthEvidence]:
        """The first iteration decodes every 16-bit image of the set."""
        with self._lock:
            if self._evidence is None:
                with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                    self._evidence = {*filter(None, pool.map(_measure_file, self._list_paths()))}
        yield from self._evidence


class ImagePath(Path):
    """A path that refers to the set in which it was listed, so that `read_image` needs no second argument."""

    image_set: ImageSet | None = None

    def __reduce__(self) -> tuple[type, tuple[str], dict[str, ImageSet | None]]:
        return ImagePath, (str(self),), {"image_set": self.image_set}


def index_images_by_name(paths: Iterable[Path], root: Path | None = None) -> dict[str, Path]:
    """Map each image's name in a CSV to its path. The name is the file name, or the path relative to `root`.

    Raises UserError if two images have the same name.
    """
    images: dict[str, Path] = {}
    image_paths = [ImagePath(path) for path in paths]
    image_set = ImageSet(path.parent for path in image_paths)
    for path in image_paths:
        path.image_set = image_set
        name = path.relative_to(root).as_posix() if root else path.name
        if any("\ud800" <= character <= "\udfff" for character in name):  # surrogates for bytes that are not UTF-8
            raise UserError(
                f"The name of {os.fsencode(path)!r} is not UTF-8, so a CSV cannot store it. Rename the file."
            )
        if (first := images.setdefault("/".join(map(clean_name, name.split("/"))), path)) != path:
            raise UserError(f"{str(first)!a} and {str(path)!a} would have the same name in a CSV. Rename one of them.")
    return images


def list_images(folder: str | Path) -> dict[str, Path]:
    """The paths of the images in the directory `folder` by file name, sorted. Subdirectories are not searched."""
    directory = Path(folder)
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Give the directory that contains the images.")
    return index_images_by_name(path for path in sorted(directory.iterdir()) if is_image(path))


def _create_size_error(path: Path) -> UserError:
    return UserError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Cut it into smaller fields.")


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(PNG_BIT_DEPTH_OFFSET + 1)


@contextmanager
def _open_file(path: Path) -> Iterator[Image.Image | TiffField]:
    """Open the file without decoding pixels. Decoding errors inside the context become UserError."""
    if path.suffix.lower() in SCANNER_SUFFIXES - {".svs"}:
        raise UserError(f"{path} is a whole slide, not a field. Cut it into fields with `riva import`.")
    try:
        if _read_header(path).startswith(TIFF_SIGNATURES):
            with TiffFile(path) as tiff:
                yield TiffField.from_file(path, tiff)
        else:
            with Image.open(path) as image:
                yield image
    except Image.DecompressionBombError:
        raise _create_size_error(path) from None
    except DECODING_ERRORS as error:
        raise UserError(f"{path} is not a readable image ({error.__context__ or error}). Replace it.") from error


def _decode_high_depth_pixels(path: Path, opened: Image.Image | TiffField) -> tuple[np.ndarray, DepthEvidence] | None:
    """The stored pixels and their depth if they have more than 8 bits. Otherwise None, and nothing is decoded."""
    if opened.size[0] * opened.size[1] > MAX_PIXELS:
        raise _create_size_error(path)
    if isinstance(opened, TiffField):
        if not opened.is_deep:
            return None
        return (pixels := opened.read_pixels()), measure_depth(pixels, get_stated_bits(opened.pages[0]))
    if opened.mode.startswith("I"):
        return (pixels := np.asarray(opened)), measure_depth(pixels)
    if opened.format == "PNG" and _read_header(path)[PNG_BIT_DEPTH_OFFSET] == 16:
        return (pixels := _decode_16_bit_png(path)), measure_depth(pixels)
    return None


@lru_cache(maxsize=100_000)
def _measure_version(path: Path, version: tuple[int, int]) -> DepthEvidence | None:
    # A damaged file is reported when it is read, not when another file of its set is.
    with suppress(UserError), _open_file(path) as opened:
        if decoded := _decode_high_depth_pixels(path, opened):
            return decoded[1]
    return None


def _measure_file(path: Path) -> DepthEvidence | None:
    status = path.stat()
    return _measure_version(path.absolute(), (status.st_ctime_ns, status.st_size))


def _resolve_file_depth(path: Path, evidence: DepthEvidence) -> int:
    image_set = getattr(path, "image_set", None) or ImageSet([path.parent])
    return resolve_depth(evidence, image_set.iterate_evidence())


def get_bit_depth(path: Path) -> int:
    """The bit depth at which `read_image` reads the file: 8 for an ordinary one."""
    evidence = _measure_file(path)
    return _resolve_file_depth(path, evidence) if evidence else 8


def is_portable(path: Path) -> bool:
    """Whether a copy of the file gives the same pixels without the other images of its set, and without imagecodecs."""
    with _open_file(path) as opened:
        if isinstance(opened, TiffField) and opened.needs_imagecodecs:
            return False
    evidence = _measure_file(path)
    return evidence is None or evidence.bit_depth == _resolve_file_depth(path, evidence)


@contextmanager
def _open_field(path: Path) -> Iterator[Image.Image]:
    """Open the file's single field with 8 bits per channel. If Pillow alone can read it, it is not decoded yet."""
    with _open_file(path) as opened:
        if not isinstance(opened, TiffField):
            if opened.format != "MPO" and getattr(opened, "is_animated", False):
                raise UserError(f"{path} contains several pages. Save each field as a separate file.")
            if opened.mode == "F":
                raise UserError(f"{path} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
        if decoded := _decode_high_depth_pixels(path, opened):
            pixels = to_8_bits(decoded[0], _resolve_file_depth(path, decoded[1]))
        elif isinstance(opened, TiffField) and not opened.is_ordinary:
            pixels = opened.read_pixels()
        else:
            with Image.open(path) if isinstance(opened, TiffField) else opened as image:
                yield image
            return
        is_inverted = isinstance(opened, TiffField) and opened.is_inverted
        yield _create_oriented_image(255 - pixels if is_inverted else pixels, _read_orientation(opened))


def _read_orientation(image: Image.Image | TiffField) -> int:
    if isinstance(image, TiffField):
        return image.orientation
    # The base method reads only the header. PngImageFile's override would decode every pixel first.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _create_oriented_image(pixels: np.ndarray, orientation: int) -> Image.Image:
    """An image of `pixels` with the EXIF `orientation`, which is not applied yet."""
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def _decode_16_bit_png(path: Path) -> np.ndarray:
    """RGB or RGBA with all 16 bits. Pillow keeps only the upper 8, of which a 12-bit camera fills 4."""
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels are damaged")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def read_image_size(path: Path) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _open_file(path) as image:
        is_transposed = not isinstance(image, TiffField) and _read_orientation(image) >= 5
        return image.size[::-1] if is_transposed else image.size


def get_orientation(path: Path) -> int:
    """The EXIF orientation, 1 to 8, that `read_image` applies. A slide has none."""
    if path.suffix.lower() in SCANNER_SUFFIXES:
        return 1
    with suppress(*DECODING_ERRORS), TiffFile(path) as tiff:
        return int(tiff.pages.first.tags.valueof("Orientation", 1))
    with _open_file(path) as opened:
        return _read_orientation(opened)


def read_microns_per_pixel(path: Path) -> float | None:
    """The pixel width in microns, if the file is a TIFF that records it. No pixel is decoded."""
    try:
        with TiffFile(path) as tiff:
            return read_recorded_microns(tiff)
    except DECODING_ERRORS:  # The file is not a TIFF, or its metadata is damaged.
        return None


def _find_read_error(path: Path) -> UserError | None:
    try:
        with _open_field(path) as image:
            if image.format == "PNG":
                image.verify()  # Its checksums cover every byte, at a fraction of the cost of decoding.
            else:
                image.draft(None, (1, 1))
                image.load()
    except UserError as error:
        return error
    return None


def require_readable(images: dict[str, Path]) -> None:
    """Raise a UserError that names every damaged or unsupported file among `images`."""
    results = map_in_threads(_find_read_error, images.values(), "checking")
    errors = {name: error for name, error in zip(images, results, strict=True) if error}
    if errors:
        first, *others = errors
        raise UserError(
            f"{errors[first]}" + (f" These cannot be read either: {format_list(others)}." if others else "")
        )


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Transparent pixels become white. Alpha that is 0 everywhere over a non-uniform image is an unused channel."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox() or image.getcolors(maxcolors=1):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: str | Path) -> np.ndarray:
    """Read an image as upright RGB, uint8 (H, W, 3). Transparent pixels become white."""
    # Path(path) would discard an ImagePath's set, and with it the shared bit depth.
    with _open_field(path if isinstance(path, Path) else Path(path)) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(convert_to_rgb(image))
