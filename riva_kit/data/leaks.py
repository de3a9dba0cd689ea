"""The leak check that precedes every score: whether a model has trained on a field or on its slide.

A perceptual fingerprint recognises a field that was renamed, re-encoded, resized, flipped or rotated by right angles.
It is a 16 x 16 grid of mean grey levels, and two fingerprints are compared by their maximum absolute difference.
"""

from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from riva_kit.data.dataset import DEFAULT_SLIDE_PATTERN, Dataset
from riva_kit.data.images import read_image
from riva_kit.data.slides import GENERIC_PREFIX
from riva_kit.utils.concurrency import map_in_threads

GRID_SIDE = 16
# Grey levels by which a copy's grid may differ. Resampling errors grow with the texture, so sparse fields get less.
MIN_TOLERANCE, MAX_TOLERANCE = 3, 10


@dataclass(frozen=True)
class FieldIdentity:
    pixel_hash: str  # equal for every lossless copy
    fingerprint: str  # the grid, in base64
    slides: tuple[str, ...] = ()  # the names of its slide; none if that is unknown


def identify_image(image: np.ndarray) -> FieldIdentity:
    """The identity of a contiguous RGB image (H, W, 3), without its slide."""
    grid = Image.fromarray(image).convert("L").resize((GRID_SIDE, GRID_SIDE), Image.Resampling.BILINEAR)
    return FieldIdentity(sha256(image.data).hexdigest(), b64encode(grid.tobytes()).decode())


def identify_files(paths: Collection[Path]) -> dict[Path, FieldIdentity]:
    return dict(
        zip(paths, map_in_threads(lambda path: identify_image(read_image(path)), paths, "checking"), strict=True)
    )


def _find_slide(name: str, dataset: Dataset) -> str | None:
    """The slide of `name`, or None if `dataset` gives only the name itself or a generic prefix."""
    slide = dataset.get_slide(name)
    is_explicit = name in dataset.slides or dataset.effective_slide_pattern != DEFAULT_SLIDE_PATTERN
    is_generic = GENERIC_PREFIX.fullmatch(slide) or dataset.is_class_name(slide)
    return slide if slide != name and (is_explicit or not is_generic) else None


def add_slides(
    identities: Mapping[Path, FieldIdentity], images: Mapping[str, Path], *datasets: Dataset
) -> dict[Path, FieldIdentity]:
    """`identities`, in which each of `images` also has the slide that each of `datasets` gives its name."""
    result = dict(identities)
    for name, path in images.items():
        slides = {*result[path].slides, *filter(None, (_find_slide(name, dataset) for dataset in datasets))}
        result[path] = replace(result[path], slides=tuple(sorted(slides)))
    return result


def _decode_grids(identities: Sequence[FieldIdentity]) -> np.ndarray:
    """(N, GRID_SIDE, GRID_SIDE) grey levels."""
    levels = np.frombuffer(b"".join(b64decode(identity.fingerprint) for identity in identities), np.uint8)
    return levels.reshape(-1, GRID_SIDE, GRID_SIDE).astype(np.int16)


def _is_blank(grid: np.ndarray) -> bool:
    """Whether the Laplacian of `grid` is within the tolerance everywhere, as for smooth shading."""
    laplacian = np.diff(grid, 2, axis=0)[:, 1:-1] + np.diff(grid, 2, axis=1)[1:-1]
    return bool(np.abs(laplacian).max() <= 4 * MIN_TOLERANCE)


def _get_quantiles(grids: np.ndarray) -> np.ndarray:
    """(N, GRID_SIDE). They ignore the orientation and differ no more than the grids do, so they prune the search."""
    return np.sort(grids.reshape(-1, GRID_SIDE**2))[:, GRID_SIDE // 2 :: GRID_SIDE]


def find_copies(queries: Sequence[FieldIdentity], references: Sequence[FieldIdentity]) -> list[bool]:
    """For each of `queries`, whether it shows one of `references`. A blank field matches only identical pixels."""
    grids, hashes = _decode_grids(references), {reference.pixel_hash for reference in references}
    quantiles = _get_quantiles(grids)

    def has_match(grid: np.ndarray) -> bool:
        tolerance = min(MIN_TOLERANCE + np.median(np.abs(np.diff(grid))), MAX_TOLERANCE)
        candidates = grids[np.abs(quantiles - _get_quantiles(grid)).max(axis=1) <= tolerance]
        orientations = (np.rot90(flipped, rotation_count) for flipped in (grid, grid.T) for rotation_count in range(4))
        return any((np.abs(candidates - oriented).max(axis=(1, 2)) <= tolerance).any() for oriented in orientations)

    return [
        query.pixel_hash in hashes or (not _is_blank(grid) and has_match(grid))
        for query, grid in zip(queries, _decode_grids(queries), strict=True)
    ]


# Why a field fails the check: it is a training field, it shares a slide with one, or neither can be ruled out.
Leak = Literal["copy", "slide", "unverified"]
SHORT_HASH_LENGTH = 12  # of the pixel hashes that format 3 stored


@dataclass(frozen=True)
class Exposure:
    """The fields that a model, or any model that it started from, was trained or fitted on."""

    fields: tuple[FieldIdentity, ...] = ()
    short_hashes: tuple[str, ...] = ()  # of fields that have no fingerprint, so only their exact copies are recognised
    has_unknown_fields: bool = False  # whether it also trained on fields that were not recorded

    def __or__(self, other: "Exposure") -> "Exposure":
        return Exposure(
            tuple(dict.fromkeys(self.fields + other.fields)),
            tuple(dict.fromkeys(self.short_hashes + other.short_hashes)),
            self.has_unknown_fields or other.has_unknown_fields,
        )

    @property
    def is_complete(self) -> bool:
        return not (self.short_hashes or self.has_unknown_fields)

    def resolve_hashes(self, identities: Iterable[FieldIdentity]) -> "Exposure":
        """Replace each short hash with the one of `identities` that has it, if any."""
        by_hash = {identity.pixel_hash[:SHORT_HASH_LENGTH]: identity for identity in identities}
        resolved = tuple(by_hash[short_hash] for short_hash in self.short_hashes if short_hash in by_hash)
        remaining = tuple(short_hash for short_hash in self.short_hashes if short_hash not in by_hash)
        return Exposure(self.fields + resolved, remaining, self.has_unknown_fields)

    def find_leaks(self, identities: Mapping[str, FieldIdentity], annotated: Collection[str] = ()) -> dict[str, Leak]:
        """The reason for each of `identities`, by field name, that must not be scored.

        The slide of a copy also counts as a training slide, even if it was renamed. That applies only to the fields in
        `annotated`, since different fields without cells can have matching fingerprints.
        """
        exposure = self.resolve_hashes(identities.values())
        is_copy = find_copies(list(identities.values()), exposure.fields)
        copies = {name for name, matches in zip(identities, is_copy, strict=True) if matches}
        exposed = [*exposure.fields, *(identities[name] for name in copies.intersection(annotated))]
        slides = {slide for identity in exposed for slide in identity.slides}
        leaks: dict[str, Leak] = {}
        for name, identity in identities.items():
            if name in copies:
                leaks[name] = "copy"
            elif slides.intersection(identity.slides):
                leaks[name] = "slide"
            elif not exposure.is_complete:
                leaks[name] = "unverified"
        return leaks
