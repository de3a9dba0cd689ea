"""Encoding the report's images within a byte budget. All byte counts are those of the base64 text in the page.

If they fit, all fields are stored at full resolution, and the browser crops each cell from its field. Otherwise the
cells with the highest priority get full-resolution crops, and the fields are downscaled to fit the remaining budget.
"""

import base64
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from riva_kit.data.boxes import IMAGE
from riva_kit.data.images import read_image, read_image_size
from riva_kit.utils.concurrency import map_in_threads

FULL_RESOLUTION_QUALITIES, CROP_QUALITY, DOWNSCALED_QUALITY = (85, 70), 80, 55  # WebP quality settings
MAX_FIELD_SIZE = 4096  # in pixels; mobile browsers do not render much larger images
CROP_BUDGET_FRACTION = 0.55
CROP_SAMPLE_SIZE = 24  # the crops that estimate the mean bytes per crop
CROP_OVERALLOCATION = 1.25  # Extra crops are encoded, to fill any budget that the fields do not use.
BYTES_SCALE_EXPONENT = 1.7  # The bytes of a smear grow approximately with this power of its width.
HALF_BUDGET_RANK = 20  # The downscaled field of this rank gets half the bytes of the first.
MIN_BYTES_PER_PIXEL = 0.07  # A lower bound for smears, used to skip encodings that cannot fit.
MIN_FIELD_BYTES = 3000
ENTRY_OVERHEAD_BYTES = 50  # the JSON around one image
Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Field:
    name: str
    path: Path
    size: tuple[int, int]  # width, height

    @classmethod
    def from_file(cls, name: str, path: Path) -> "Field":
        return cls(name, path, read_image_size(path))

    @property
    def pixel_count(self) -> int:
        return self.size[0] * self.size[1]

    def get_crop_box(self, x: float, y: float, crop_size: int) -> Box | None:
        """Return the square that is centred on (`x`, `y`), clipped to the field, or None if it is entirely outside."""
        left, top = round(x - crop_size / 2), round(y - crop_size / 2)
        box = max(left, 0), max(top, 0), min(left + crop_size, self.size[0]), min(top + crop_size, self.size[1])
        return box if box[0] < box[2] and box[1] < box[3] else None


@dataclass(frozen=True)
class EncodedImage:
    webp: str  # base64
    scale: float = 1.0  # image pixels per field pixel
    box: Box | None = None  # of a crop, in its field

    @property
    def byte_count(self) -> int:
        return len(self.webp) + ENTRY_OVERHEAD_BYTES


@dataclass(frozen=True)
class ReportImages:
    fields: dict[str, EncodedImage]  # by name; the fields that exceeded the budget are absent
    crops: dict[int, EncodedImage]  # by cell index

    @property
    def full_resolution_fields(self) -> list[str]:
        return [name for name, image in self.fields.items() if image.scale == 1]

    def has_full_resolution(self, cells: pd.DataFrame) -> pd.Series:
        """Return a mask of the `cells` that have a crop, or whose field is not downscaled."""
        return cells[IMAGE].isin(self.full_resolution_fields) | cells.index.isin(self.crops)


def _encode_webp(image: Image.Image, quality: int) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=quality, method=2)
    return base64.b64encode(buffer.getvalue()).decode()


def _sum_bytes(images: Iterable[EncodedImage]) -> int:
    return sum(image.byte_count for image in images)


def _map_fields[T](fields: list[Field], function: Callable[[Field, Image.Image], T], description: str) -> dict[str, T]:
    """Return `function(field, decoded image)` by field name. `description` labels the progress bar."""

    def process_field(field: Field) -> T:
        return function(field, Image.fromarray(read_image(field.path)))

    has_large_field = any(field.pixel_count > MAX_FIELD_SIZE**2 for field in fields)  # Several might exhaust memory.
    results = map_in_threads(process_field, fields, description, thread_count=1 if has_large_field else None)
    return {field.name: result for field, result in zip(fields, results, strict=True)}


def _encode_full_resolution_fields(fields: list[Field], byte_budget: int) -> dict[str, EncodedImage] | None:
    """Return all `fields` at the highest quality that fits `byte_budget`, or None if no quality does."""

    def encode_fields(quality: int) -> dict[str, EncodedImage]:
        return _map_fields(fields, lambda _, image: EncodedImage(_encode_webp(image, quality)), "storing fields")

    min_bytes = sum(field.pixel_count for field in fields) * MIN_BYTES_PER_PIXEL
    if min_bytes > byte_budget or any(max(field.size) > MAX_FIELD_SIZE for field in fields):
        return None
    attempts = map(encode_fields, FULL_RESOLUTION_QUALITIES)
    return next((images for images in attempts if _sum_bytes(images.values()) <= byte_budget), None)


class _CropEncoder:
    """Encodes a crop of each of `cells`, one field at a time."""

    def __init__(self, cells: pd.DataFrame, crop_size: int) -> None:
        self.crop_size = crop_size
        self.cells_by_field: dict[str, list[tuple[int, float, float]]] = {}
        for index, name, x, y in cells[[IMAGE, "x", "y"]].itertuples(name=None):
            self.cells_by_field.setdefault(name, []).append((index, x, y))

    def encode_crops(self, field: Field, image: Image.Image) -> dict[int, EncodedImage]:
        return {
            index: EncodedImage(_encode_webp(image.crop(box), CROP_QUALITY), box=box)
            for index, x, y in self.cells_by_field.get(field.name, [])
            if (box := field.get_crop_box(x, y, self.crop_size))
        }


def _estimate_bytes_per_crop(fields: list[Field], cells: pd.DataFrame, crop_size: int, byte_budget: int) -> float:
    """Return the mean of an evenly spaced sample of the first `cells`: all those that could fit `byte_budget`."""
    min_bytes = crop_size**2 * MIN_BYTES_PER_PIXEL + ENTRY_OVERHEAD_BYTES
    candidates = cells.head(int(byte_budget / min_bytes))
    encoder = _CropEncoder(candidates[:: len(candidates) // CROP_SAMPLE_SIZE + 1], crop_size)
    sampled_fields = [field for field in fields if field.name in encoder.cells_by_field]
    crops_by_field = _map_fields(sampled_fields, encoder.encode_crops, "sampling cells")
    sample = [crop for crops in crops_by_field.values() for crop in crops.values()]
    return _sum_bytes(sample) / len(sample) if sample else min_bytes


def _truncate_crops(crops: dict[int, EncodedImage], cells: pd.DataFrame, byte_budget: int) -> dict[int, EncodedImage]:
    """Return the longest prefix of `crops`, in the order of `cells`, that fits `byte_budget`."""
    indices = [index for index in cells.index if index in crops]
    is_within_budget = np.cumsum([crops[index].byte_count for index in indices]) <= byte_budget
    return {index: crops[index] for index in indices[: is_within_budget.sum()]}


def _downscale_to_budget(image: Image.Image, byte_budget: float) -> EncodedImage:
    max_scale = (byte_budget / MIN_BYTES_PER_PIXEL / (image.width * image.height)) ** 0.5
    scale = min(1.0, max_scale, MAX_FIELD_SIZE / max(image.size))
    source = image.reduce(int(1 / scale))  # Resizing this in each iteration is much faster than resizing `image`.
    while True:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        encoded = EncodedImage(_encode_webp(source.resize(size), DOWNSCALED_QUALITY), scale)
        if encoded.byte_count <= byte_budget:
            return encoded
        scale *= 0.97 * (byte_budget / encoded.byte_count) ** (1 / BYTES_SCALE_EXPONENT)


def _allocate_field_budgets(fields: list[Field], byte_budget: int) -> dict[str, float]:
    """Give MIN_FIELD_BYTES to as many of the first `fields` as possible, and divide the surplus by size and rank."""
    included = fields[: byte_budget // MIN_FIELD_BYTES]
    weights = {field.name: field.pixel_count / (HALF_BUDGET_RANK + rank) for rank, field in enumerate(included)}
    surplus, total_weight = byte_budget - len(included) * MIN_FIELD_BYTES, sum(weights.values())
    return {name: MIN_FIELD_BYTES + surplus * weight / total_weight for name, weight in weights.items()}


def encode_images(fields: list[Field], cells: pd.DataFrame, crop_size: int, byte_budget: int) -> ReportImages:
    """Encode `fields`, and if necessary crops of `cells`, within `byte_budget`. Both are in descending priority."""
    if full_resolution := _encode_full_resolution_fields(fields, byte_budget):
        return ReportImages(full_resolution, {})
    # Decoding dominates the time, so the budget is split in advance and each field is decoded once for both uses.
    crop_budget = int(CROP_BUDGET_FRACTION * byte_budget)
    bytes_per_crop = _estimate_bytes_per_crop(fields, cells, crop_size, crop_budget)
    encoder = _CropEncoder(cells.head(int(CROP_OVERALLOCATION * crop_budget / bytes_per_crop) + 1), crop_size)
    reserved_bytes = min(crop_budget, int(CROP_OVERALLOCATION * bytes_per_crop * len(cells)))
    field_budgets = _allocate_field_budgets(fields, byte_budget - reserved_bytes)

    def encode_field(field: Field, image: Image.Image) -> tuple[EncodedImage | None, dict[int, EncodedImage]]:
        downscaled = _downscale_to_budget(image, field_budgets[field.name]) if field.name in field_budgets else None
        return downscaled, encoder.encode_crops(field, image)

    used_fields = [field for field in fields if field.name in field_budgets or field.name in encoder.cells_by_field]
    results = _map_fields(used_fields, encode_field, "storing fields")
    field_images = {name: image for name, (image, _) in results.items() if image}
    crops = {index: crop for _, field_crops in results.values() for index, crop in field_crops.items()}
    return ReportImages(field_images, _truncate_crops(crops, cells, byte_budget - _sum_bytes(field_images.values())))
