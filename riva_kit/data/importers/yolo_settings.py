"""Finding the class names, the root and the splits that belong to a YOLO data set's label files."""

import json
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from riva_kit.data.importers.annotations import ensure_list
from riva_kit.data.names import split_path
from riva_kit.data.text import read_text
from riva_kit.messages import UserError, format_list, log_note

# In order of precedence. Roboflow writes _darknet.labels, and labelImg reads predefined_classes.txt.
CLASS_LIST_PATTERNS = ("notes.json", "classes.txt", "obj.names", "*.names", "*.labels", "*classes.txt", "labels.txt")
STANDARD_LIST_COUNT = 3  # A file that matches only a later pattern may belong to other data, as coco.names does.
YAML_SUFFIXES = (".yaml", ".yml")
STANDARD_STEMS = ("data", "dataset")
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class YoloSettings:
    """A YAML file or a list of class names."""

    path: Path
    names: dict[str, str]  # by class id
    values: dict[str, Any] = field(default_factory=dict)
    root: Path | None = None  # the directory that `path:` gives, if it exists
    splits: dict[Path, str] = field(default_factory=dict)  # by the label directory or label file that an entry gives

    def get_split(self, label_file: Path) -> str | None:
        return next((self.splits[path] for path in (label_file, *label_file.parents) if path in self.splits), None)


def _get_label_path(image_path: Path) -> Path:
    """Replace the last `images` in the path with `labels`, unless the labels are in the images' directory."""
    parts = list(image_path.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts) if Path(*parts).exists() else image_path


def _resolve_entry(entry: str, root: Path) -> list[Path]:
    """Return the label paths of a split's entry, which is a directory of images or a text file that lists them."""
    parts = split_path(entry)  # Its start may be another machine's directory, or Roboflow's spurious "../".
    suffix_paths = (root.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1)))
    for path in (root / entry, *suffix_paths):
        if path.is_file():
            lines = filter(None, map(str.strip, read_text(path).splitlines()))
            paths = [(path.parent / line).resolve().with_suffix(".txt") for line in lines]
        else:
            paths = [path.resolve()]
        if existing := [label_path for label_path in map(_get_label_path, paths) if label_path.exists()]:
            return existing
    return []


def _index_names(names: list[Any] | dict[Any, Any]) -> dict[str, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(key): str(name).strip() for key, name in pairs}


def read_yaml(path: Path) -> YoloSettings:
    try:
        values = yaml.load(read_text(path), yaml.BaseLoader)  # Every value stays a string, even the class "no".
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Correct it.") from error
    values = values if isinstance(values, dict) else {}
    stated_root = path.parent / str(values.get("path", ""))
    root = stated_root.resolve() if stated_root.is_dir() else None
    splits: dict[Path, str] = {}
    for split in SPLITS:
        for entry in ensure_list(values.get(split) or []):
            splits = dict.fromkeys(_resolve_entry(str(entry), root or path.parent), split) | splits
    names = values.get("names")
    return YoloSettings(path, _index_names(names) if isinstance(names, list | dict) else {}, values, root, splits)


def _match_class_list(path: Path) -> list[int]:
    return [index for index, pattern in enumerate(CLASS_LIST_PATTERNS) if fnmatch(path.name.lower(), pattern)]


def is_class_list(path: Path) -> bool:
    return bool(_match_class_list(path))


def _read_class_list(path: Path) -> YoloSettings | None:
    """Label Studio's notes.json has the true ids, whereas its classes.txt is sorted by name."""
    if path.suffix != ".json":
        return YoloSettings(path, _index_names(read_text(path).strip().splitlines()))
    try:
        categories = json.loads(read_text(path))["categories"]
        return YoloSettings(path, _index_names({category["id"]: category["name"] for category in categories}))
    except ValueError, LookupError, TypeError:
        return None  # It is not Label Studio's file.


def list_settings(directory: Path) -> list[YoloSettings]:
    """Return the directory's list of names and those of its YAML files that have names."""
    paths = [path for path in sorted(directory.glob("[!.]*")) if is_class_list(path) and path.is_file()]
    class_lists = sorted(filter(None, map(_read_class_list, paths)), key=lambda item: _match_class_list(item.path))
    candidates = [
        item for item in class_lists if _match_class_list(item.path) == _match_class_list(class_lists[0].path)
    ]
    for path in sorted(directory.glob("[!.]*.[yY]*[lL]")):
        if path.suffix.lower() in YAML_SUFFIXES and path.is_file():
            try:
                candidates.append(read_yaml(path))
            except UserError:
                if path.stem in STANDARD_STEMS:
                    raise
    return [settings for settings in candidates if settings.names]


def choose_settings(label_file: Path, class_ids: set[str], nearby: list[YoloSettings]) -> YoloSettings | None:
    """Return the settings of `label_file`, whose directory uses `class_ids`. `nearby` is sorted nearest first."""

    def is_definite_match(settings: YoloSettings) -> bool:
        """Match a standard list, a YAML file whose splits include `label_file`, or a data.yaml without splits."""
        is_standard = settings.path.stem in STANDARD_STEMS and bool(settings.values) and not settings.splits
        is_own_list = not settings.values and _match_class_list(settings.path)[0] < STANDARD_LIST_COUNT
        return is_own_list or is_standard or bool(settings.root and settings.get_split(label_file))

    def is_possible_match(settings: YoloSettings) -> bool:
        has_paths = settings.values.keys() & {*SPLITS}
        is_under_root = label_file.is_relative_to(settings.root or settings.path.parent)
        is_standard = settings.path.stem in STANDARD_STEMS and is_under_root
        return not has_paths or is_standard or bool(settings.get_split(label_file))

    candidates = [*filter(is_definite_match, nearby)] or [*filter(is_possible_match, nearby)]
    if not candidates:
        if nearby:
            ignored = format_list(settings.path for settings in nearby)
            log_note(f"the splits in {ignored} do not include {label_file.parent}. To use it, give it as ANNOTATIONS")
        return None
    nearest = candidates[0].path.parent
    candidates = [item for item in candidates if item.path.parent == nearest or item.get_split(label_file)]
    first, *others = [item for item in candidates if class_ids <= item.names.keys()] or candidates[:1]
    for other in others:
        if differing := sorted(key for key in class_ids if first.names[key] != other.names[key]):
            raise UserError(
                f"Class {differing[0]} is {first.names[differing[0]]} in {first.path}, but {other.names[differing[0]]}"
                f" in {other.path}. Give the right YAML file as ANNOTATIONS, or remove the wrong file."
            )
    return max([first, *others], key=lambda settings: len(settings.values))
