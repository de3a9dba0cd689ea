"""Inference of slides and splits from image paths."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from itertools import filterfalse, pairwise, takewhile
from pathlib import PurePath
from statistics import median

from riva_kit.data.names import split_path

IsClassName = Callable[[str], bool]

MIN_TILE_PIXELS = 64  # Smaller numbers in a name are indexes, dates or times.
_SPLIT_NAME = re.compile(
    r"(?:(?:obj|instances|person_keypoints|annotations|labels|images)[ _-])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
    r"(?:[ _-]?(?:20\d\d|final|set|data|images|labels|annotations))?(?:\.(?:json|geojson|csv|tsv|txt|xml))?",
    re.IGNORECASE,
)
_LAYOUT_DIRECTORIES = {"images", "jpegimages", "labels", "annotations"}
_DIAGNOSIS_DIRECTORIES = {"normal", "abnormal", "negative", "positive", "benign", "malignant"}
# A part of the slide whose directory contains it, as in P1/area2.
_REGION_DIRECTORY = re.compile(
    r"(?:area|region|roi|field|fov|scan|section|tiles?|patches|crops)[\W_]*\d*", re.IGNORECASE
)
# What cameras and scripts put before a counter, as in IMG_0012.jpg. It names no slide.
GENERIC_PREFIX = re.compile(
    r"([\W_]*(img|im|image|dsc[nf]?|pxl|pic|picture|photo|frame|snap|capture|scan|field|fov|roi|tile|patch|crop|cell"
    r"|train|val|valid|test)s?)+[\W_]*",
    re.IGNORECASE,
)

_HASH = r"(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{16,})"
_TIMESTAMP = r"1\d{12}"  # Unix time in milliseconds
_SHORT_HASH = r"[0-9a-f]{8,15}"  # Label Studio's has 8 digits.
_UPLOAD_PREFIX = re.compile(rf"(?:{_HASH}[_-]+|{_SHORT_HASH}(?:-|__))(?=.)|{_SHORT_HASH}_(?=.+_)")
_SHORT_HASH_SUFFIX = re.compile(rf"(.+_.+)[._-]({_SHORT_HASH})")
_COORDINATE = r"(?:[xywhrc]|row|col)[=_-]?\d+"
_TOOL_SUFFIXES = (
    r"[._-]rf[._-][0-9a-z]{16,}",  # Roboflow's hash,
    r"[._-](?:png|jpe?g|tiff?|bmp|webp|svs|ndpi|ome)",  # and the original suffix that precedes it
    rf"[._-]{_HASH}",
    r"[_-](?:aug(?:mented)?|[hv]?flip(?:ped)?(?:[_-]?(?:[hv]|lr|ud))?|rot(?:ated?)?)[_-]?\d*",
    r"[ _]?[\[(](?:[a-z]=)?[\d.]+(?:, ?(?:[a-z]=)?[\d.]+)+[\])]",  # QuPath's " [x=0,y=0,w=512,h=512]"
    # "_x0_y512", "_r1c2", optionally with a downsample, a plane or a level
    rf"[ _-]+(?:d[=-]?\d+[ ,_-]*)?{_COORDINATE}(?:[ ,_-]*{_COORDINATE})+(?:[ ,_-]*(?:z|level)[=_-]?\d+)?",
    r"_tile_\d+_level\d+(?:[_-]\d+){4}",  # histolab
    r"__[\d.]+__\d+___\d+",  # the DOTA and Ultralytics splitters
    r"[ _-](?:tile|patch|crop)[_-]?\d+[_-]\d+|[ -](?:tile|patch|crop)[_-]?\d+",
)
_TOOL_SUFFIX = re.compile(rf"(?<=.)(?:{'|'.join(_TOOL_SUFFIXES)})$", re.IGNORECASE)
_TILE_BOX = re.compile(r"(.+)_(\d+)[_-](\d+)[_-](\d+)[_-](\d+)")  # a corner, and the far corner or the size
_TILE_POSITION = re.compile(r"(.*[^_-])[_-]+(\d{1,6})[_x-](\d{1,6})")


def find_split(path: str) -> str | None:
    """The split (train, val or test) that a part of `path` names, such as `valid` or `instances_val2017.json`."""
    matches = (_SPLIT_NAME.fullmatch(part) for part in reversed(split_path(path)))
    return next((match.lastgroup for match in matches if match), None)


def infer_slides_from_directories(paths: Mapping[str, PurePath], is_class_name: IsClassName) -> dict[str, str]:
    """Each image's slide if there is a directory for each slide, or else {}. Splits and classes are not slides."""

    @cache
    def is_slide_name(part: str) -> bool:
        is_reserved = part.lower() in _LAYOUT_DIRECTORIES | _DIAGNOSIS_DIRECTORIES
        return not (is_reserved or find_split(part) or is_class_name(part))

    slides = {name: tuple(filter(is_slide_name, path.parent.parts)) for name, path in paths.items()}
    if len(distinct_slides := {*slides.values()}) < 2:
        return {}
    common_length = len([*takewhile(lambda level: len({*level}) == 1, zip(*distinct_slides, strict=False))])

    def join_parts(outer: str = ".", *inner: str) -> str:
        return "/".join([outer, *filterfalse(_REGION_DIRECTORY.fullmatch, inner)])

    return {name: join_parts(*parts[common_length:]) for name, parts in slides.items()}


def _strip_tool_suffixes(stem: str) -> str:
    while match := _TOOL_SUFFIX.search(stem):
        stem = stem[: match.start()]
    return stem


def _strip_upload_prefixes(stems: Iterable[str]) -> dict[str, str]:
    """Prefixes that are all decimal are dates or accession numbers, and stay, unless they are timestamps."""
    matches = {stem: match for stem in stems if (match := _UPLOAD_PREFIX.match(stem))}
    is_random = any(re.search(f"[a-f]|^{_TIMESTAMP}", match[0]) for match in matches.values())
    # A prefix that "_" ends is a pseudonymous slide id if several images share it.
    prefixes = [match[0] for match in matches.values() if re.fullmatch(f"{_SHORT_HASH}_", match[0])]
    is_shared = len({*prefixes}) < len(prefixes)
    return {stem: stem[match.end() :] for stem, match in matches.items()} if is_random and not is_shared else {}


def _strip_short_hashes(stems: Iterable[str]) -> dict[str, str]:
    """`P1_2_e92c142c`. In `P1_e92c142c`, the hash names the field, and stays."""
    matches = [*filter(None, map(_SHORT_HASH_SUFFIX.fullmatch, stems))]
    is_random = any(re.search("[a-f]", match[2]) for match in matches)
    return {match[0]: match[1] for match in matches} if is_random else {}


def _strip_tile_boxes(stems: Iterable[str]) -> dict[str, str]:
    """SAHI's `NAME_0_0_512_512`, and its `NAME_INDEX_0_0_512_512`, in which INDEX numbers the source images."""
    matches = [*filter(None, map(_TILE_BOX.fullmatch, stems))]
    sides = [min(int(match[4]), int(match[5])) for match in matches]
    # In LSIL_45_3_512_512, a field's name precedes a position.
    has_field_indexes = all(0 < int(match[3]) < MIN_TILE_PIXELS for match in matches)
    if has_field_indexes or min(sides) == 0 or median(sides) < MIN_TILE_PIXELS:
        return {}
    sources = {match[0]: match[1] for match in matches}
    indexed = [re.fullmatch(r"(.+)_(\d+)", source) for source in {*sources.values()}]
    has_index = all(len({match[group] for match in indexed if match}) == len(indexed) for group in (1, 2))
    return {stem: source.rpartition("_")[0] for stem, source in sources.items()} if has_index else sources


def _strip_tile_positions(stems: Iterable[str], is_generic: Callable[[str], bool]) -> dict[str, str]:
    """`NAME_X_Y` looks like RIVA's `LSIL_45_3`, so it is a tile only if the numbers form a grid or are scattered."""
    matches = [*filter(None, map(_TILE_POSITION.fullmatch, stems))]
    grids = defaultdict(set)
    for match in matches:
        grids[match[1]].add((int(match[2]), int(match[3])))
    strides = [
        [end - start for grid in grids.values() for start, end in pairwise(sorted({tile[axis] for tile in grid}))]
        for axis in (0, 1)
    ]
    values_repeat = all(len({match[group] for match in matches}) < len(matches) for group in (2, 3))
    is_in_pixels = values_repeat and min((median(axis) for axis in strides if axis), default=0) >= MIN_TILE_PIXELS
    has_sources = len(grids) > 1 and not any(map(is_generic, grids))
    is_in_indexes = has_sources and all((0, 0) in grid for grid in grids.values())
    # Crops around cells lie on no grid, so that nearly each has its own X and its own Y.
    is_scattered = (
        has_sources
        and sum(map(len, strides)) > len(matches)
        and median(min(position) for grid in grids.values() for position in grid) >= MIN_TILE_PIXELS
    )
    return {match[0]: match[1] for match in matches} if is_in_pixels or is_in_indexes or is_scattered else {}


def _find_source_images(paths: Mapping[str, PurePath], is_generic: Callable[[str], bool]) -> dict[str, str]:
    """Each image's stem before tools added to it. Augmented copies and tiles of one image get the same."""
    stems = {name: _strip_tool_suffixes(path.stem) for name, path in paths.items()}
    strip_positions = partial(_strip_tile_positions, is_generic=is_generic)
    for strip in (_strip_upload_prefixes, _strip_short_hashes, _strip_tile_boxes, strip_positions):
        stripped = strip({*stems.values()})
        stems = {name: _strip_tool_suffixes(stripped.get(stem, stem)) for name, stem in stems.items()}
    return stems


def infer_slides_from_names(names: Iterable[str], pattern: str, is_class_name: IsClassName) -> dict[str, str]:
    """Each image's slide: group 1 of `pattern` in the name of its source image.

    If that gives one slide, or only generic prefixes and class names, then source images that have several tiles or
    copies are the slides. The result is {} if the names give no slide.
    """

    def is_generic(slide: str) -> bool:
        return bool(GENERIC_PREFIX.fullmatch(slide)) or is_class_name(slide)

    paths = {name: PurePath(split_path(name)[-1]) for name in names}
    stems = _find_source_images(paths, is_generic)
    sources = {name: name if stem == paths[name].stem else stem for name, stem in stems.items()}
    matches = {name: re.search(pattern, stem + paths[name].suffix) for name, stem in stems.items() if pattern}
    slides = {name: match[1] if match else sources[name] for name, match in matches.items()}
    is_informative = not all(map(is_generic, {*slides.values()}))
    if (len({*slides.values()}) < 2 or not is_informative) and 1 < len({*sources.values()}) < len(sources):
        return sources
    return slides if is_informative else {}
