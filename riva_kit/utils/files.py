"""Atomic writes, directory listings and hashes."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from riva_kit.messages import UserError

PARTIAL_SUFFIX = ".riva-partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a unique temporary path, which replaces `path` if the block succeeds and is deleted otherwise."""
    partial_path = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial_path
        with partial_path.open("rb") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}. Any previous version is kept.") from error
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of a killed `write_atomically`. The caller must have locked `directory`."""
    for partial_path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        partial_path.unlink()


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, or else copy it. Links are safe because the kit never edits a file in place."""
    with write_atomically(target) as partial_path:
        try:
            os.link(source.resolve(), partial_path)
        except OSError:
            shutil.copyfile(source, partial_path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a backup.") from error


def list_files_recursively(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def is_within(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or a descendant of it, after resolving symbolic links."""
    return path.resolve().is_relative_to(directory.resolve())


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(value: object) -> str:
    """Return a 16-digit hash of a JSON-serializable value. It does not depend on the order of dictionary keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
