"""A single output file. Without --force it replaces only an unedited file of its kind. It never replaces an input."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from riva_kit.messages import UserError
from riva_kit.utils.files import compute_digest, compute_sha256, is_within, write_text

HEADER_BYTE_COUNT = 4096


@dataclass(frozen=True)
class FileKind:
    description: str
    header_pattern: str  # a regular expression that matches the start of such a file

    def matches_file(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.read(HEADER_BYTE_COUNT).decode("utf-8-sig", "replace")
        return re.match(self.header_pattern, header) is not None


_SUBMISSION_COLUMN = "(id|image_filename|x|y|width|height|conf|class)"
SUBMISSION_FILE = FileKind("a submission", rf"({_SUBMISSION_COLUMN},){{7}}{_SUBMISSION_COLUMN}\r?\n")
# QuPath drops the "generator" key when it saves, so a file that was corrected there does not match.
GEOJSON_FILE = FileKind("GeoJSON written by riva-kit", r'\{"type": "FeatureCollection", "generator": "riva-kit"')
COCO_RESULTS_FILE = FileKind("COCO results written by riva-kit", r'\[\n(\{"image_id": .*"category_name": |\])')
NUCLEI_FILE = FileKind("a table of nuclei", "image_filename,x,y,width,height,conf,class_name,class,")
REPORT_FILE = FileKind("a riva-kit report", r"(?s)\s*<!doctype html>.*· riva-kit</title>")
KERNEL_FILE = FileKind("a built kernel", r"(?s).*# Built by `riva kaggle build`")
KAGGLE_METADATA_FILE = FileKind("riva-kit's metadata", r'\{\s*"id": "(?!OWNER/)[\w-]+/riva-')


def _get_hash_path(path: Path) -> Path:
    """Return the file that stores the hash of output `path`. It is in the user's cache, to avoid a sidecar file."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_directory / "riva-kit" / "outputs" / compute_digest(str(path.resolve()))


def record_output(path: Path) -> None:
    """Call this after writing `path`, so that `require_replaceable` can detect later edits."""
    with suppress(OSError, UserError):  # A read-only home directory must not fail a finished command.
        write_text(_get_hash_path(path), compute_sha256(path))


def _is_edited(path: Path) -> bool:
    hash_path = _get_hash_path(path)
    return hash_path.is_file() and hash_path.read_text() != compute_sha256(path)


def require_replaceable(path: Path, kind: FileKind, force: bool | None = None, inputs: Iterable[Path] = ()) -> None:
    """Raise UserError unless a file of `kind` may be written at `path`. `force` is None if there is no --force."""
    if not path.exists():
        return
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Give the path of a file to write.")
    for source in inputs:
        if is_within(path, source) or (source.exists() and path.samefile(source)):
            raise UserError(f"Writing {path} would overwrite part of the input {source}. Choose another name.")
    if force or not path.stat().st_size:
        return
    fix = "Move it, or choose another --out" if force is None else "Choose another name, or add --force"
    if not kind.matches_file(path):
        raise UserError(f"{path} exists and is not {kind.description}, so it is not replaced. {fix}.")
    if _is_edited(path):
        raise UserError(f"{path} has changed since riva-kit wrote it, so it is not replaced. {fix}.")
