"""Finding a kernel's inputs under Kaggle's current and older mount paths."""

import os
from collections.abc import Mapping
from pathlib import Path

from riva_kit.data.layout import walk_directories
from riva_kit.messages import UserError, format_list
from riva_kit.utils.files import compute_digest, compute_sha256

ROOT_VARIABLE = "RIVA_KAGGLE_ROOT"  # set by a dry run
DATASET_METADATA = "dataset-metadata.json"


def get_kaggle_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/kaggle"))


def get_mount_path(root: Path, source: str) -> Path:
    """Where Kaggle now mounts `source`, which is a competition's slug or a dataset's `owner/slug`."""
    return root / "input" / ("datasets" if "/" in source else "competitions") / source


def find_input(source: str) -> Path:
    """The directory at which `source` is mounted. Raises a UserError if it is not attached."""
    root, slug = get_kaggle_root(), source.rpartition("/")[2]
    input_directory = root / "input"
    for path in (get_mount_path(root, source), input_directory / source, input_directory / slug):
        if path.is_dir():
            return path
    directories = list(walk_directories(input_directory, 3))[1:] if input_directory.is_dir() else []
    for path in directories:
        if path.name == slug:
            return path
    listing = format_list(path.relative_to(input_directory) for path in directories) or "nothing"
    raise UserError(f"The input {source} is not attached (found {listing}). Add it with Add Input, and run again.")


def hash_dataset(directory: Path, known_hashes: Mapping[str, str] | None = None) -> str:
    """A hash of a dataset's files that is the same before its upload and once it is mounted.

    A file whose name is in `known_hashes` is not read.
    """
    files = (path for path in directory.iterdir() if path.is_file() and path.name != DATASET_METADATA)
    return compute_digest({path.name: (known_hashes or {}).get(path.name) or compute_sha256(path) for path in files})
