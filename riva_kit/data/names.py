"""Normalising image names, and matching the names in a table to known images."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

from riva_kit.messages import UserError, format_list

PathParts = tuple[str, ...]


def clean_name(name: str) -> str:
    """Strip `name` and normalise it to NFC, since macOS and spreadsheets encode accents differently."""
    return unicodedata.normalize("NFC", name.strip())


def split_path(name: str) -> PathParts:
    """The directory names and the file name of a Windows or POSIX path."""
    return tuple(part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")) or (name,)


def strip_directories(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to its file name. If two file names are equal, all keep their directories."""
    file_names = {name: split_path(name)[-1] for name in names}
    is_unique = len({*file_names.values()}) == len(file_names)
    return file_names if is_unique else {name: "/".join(split_path(name)) for name in file_names}


def match_names(
    label: object, names: Iterable[str], known_names: Iterable[str], split: Callable[[str], PathParts] = split_path
) -> dict[str, str]:
    """Map each of `names` to the one of `known_names` that equals it except for leading directories, if any.

    Raises UserError for an ambiguous match. `label` identifies the source of `names` in that message.
    """
    by_path, by_suffix = defaultdict(list), defaultdict(list)
    for name in known_names:
        by_path[parts := split(name)].append(name)
        for start in range(len(parts)):
            by_suffix[parts[start:]].append(name)
    names_by_match: dict[str, str] = {}
    for name in names:
        parts = split(name)
        shorter_matches = (by_path[parts[start:]] for start in range(1, len(parts)) if parts[start:] in by_path)
        matches = by_path.get(parts) or by_suffix.get(parts) or next(shorter_matches, [])
        if len(matches) > 1:
            raise UserError(
                f"{label} has {name}, which could be {format_list(matches)}. Write its directory and suffix too."
            )
        if matches and (other := names_by_match.setdefault(matches[0], name)) != name:
            raise UserError(f"{label} has {other} and {name}, and either could be {matches[0]}. Spell the names alike.")
    return {name: match for match, name in names_by_match.items()}
