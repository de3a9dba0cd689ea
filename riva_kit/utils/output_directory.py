"""An output directory, whose ledger lists the managed files: those that the kit wrote and may replace or remove.

The ledger also stores the hash of each file that `install` wrote, to detect later edits by the user.
"""

import filecmp
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from riva_kit.messages import UserError, format_list, log_note
from riva_kit.utils.files import (
    compute_sha256,
    is_within,
    link_or_copy,
    list_files_recursively,
    read_json,
    remove_partial_files,
    write_json,
)

LEDGER_FILE, LOCK_FILE, STAGING_DIRECTORY = ".riva-kit.json", ".riva-kit.lock", ".riva-kit.staging"
# Each of these indicates that its directory is complete, so it is written last and removed first.
COMPLETION_MARKERS = ("started.json", "manifest.json", "submission.csv")
UNHASHED_SUFFIXES = (".safetensors", ".npz")  # These files are large, and a run's manifest already verifies them.
HashFile = Callable[[Path], str]
ListFiles = Callable[[Path], list[Path]]


def resolve_listed_path(directory: Path, name: str) -> Path:
    """Return `directory / name` for a `name` from a manifest or ledger. Reject one that escapes `directory`."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"{directory} lists {name}, which is outside it. Restore the directory from a backup.")
    return directory / name


def _get_write_order(path: Path) -> tuple[bool, int]:
    return path.name in COMPLETION_MARKERS, -len(path.parts)


def _has_same_content(source: Path, target: Path) -> bool:
    return target.is_file() and (source.samefile(target) or filecmp.cmp(source, target, shallow=False))


@dataclass(eq=False)
class OutputDirectory:
    """A locked output directory. `open_output_directory` creates one, and describes the fields."""

    root: Path
    content_type: str
    managed_files: set[Path]
    force: bool | None
    hash_file: HashFile

    def __post_init__(self) -> None:
        self._hashes = self._read_hashes()  # A file has two valid hashes while it is being replaced.
        self._save_ledger()

    def claim(self, paths: list[Path]) -> None:
        """Add `paths` to the ledger before they are written. They get no hash, so rewriting them is not an edit."""
        self._require_replaceable(paths)
        self._protect_edited_files(paths)
        self.managed_files.update(paths)
        for path in paths:
            self._hashes.pop(path, None)
        self._save_ledger()

    def clear(self, directory: Path) -> None:
        """Remove the managed files under `directory`."""
        paths = {path for path in self.managed_files if path.is_relative_to(directory)}
        self._protect_edited_files(paths)
        self._remove_files(paths)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory for `install`. It is deleted on exit, so save expensive results elsewhere too."""
        directory = self.root / STAGING_DIRECTORY
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def install(self, staging_directory: Path, keep: Iterable[Path] = ()) -> None:
        """Replace the managed files with those of `staging_directory`, except under the directories in `keep`.

        After an interruption, `root` is complete or lacks its completion marker, and a second call completes it.
        """
        staged_files = list_files_recursively(staging_directory)
        sources = {self.root / path.relative_to(staging_directory): path for path in staged_files}
        changed = [target for target, source in sources.items() if not _has_same_content(source, target)]
        obsolete = self.managed_files - sources.keys()
        for directory in keep:
            obsolete = {path for path in obsolete if not is_within(path, directory)}
        self._require_replaceable(changed)
        self._protect_edited_files([*changed, *obsolete])

        self.managed_files.update(changed)
        hashed = (target for target in sources.keys() & self.managed_files if target.suffix not in UNHASHED_SUFFIXES)
        new_hashes = {target: [self.hash_file(sources[target])] for target in hashed}
        self._hashes |= {path: self._hashes[path] + new_hashes[path] for path in new_hashes.keys() & self._hashes}
        self._save_ledger()

        for marker in (target for target in changed if target.name in COMPLETION_MARKERS):
            marker.unlink(missing_ok=True)
        for target in sorted(changed, key=_get_write_order):
            link_or_copy(sources[target], target)
        for directory in {target.parent for target in sources}:
            remove_partial_files(directory)
        self._hashes |= new_hashes
        self._remove_files(obsolete)

    def _read_hashes(self) -> dict[Path, list[str]]:
        ledger = self.root / LEDGER_FILE
        if not ledger.exists():
            return {}
        if (hashes := read_json(ledger).get("hashes")) is not None:
            return {self.root / name: file_hashes for name, file_hashes in hashes.items()}
        # A ledger of riva-kit 0.4.0 has no hashes. `install` saved it last, so a newer file has been edited. That is
        # not true where `force` is None, because those commands also write files after they `claim` them.
        return {
            path: [self.hash_file(path)] if path.stat().st_mtime_ns <= ledger.stat().st_mtime_ns else []
            for path in self.managed_files
            if self.force is not None and path.is_file()
        }

    def _save_ledger(self) -> None:
        paths = dict(sorted((path.relative_to(self.root).as_posix(), path) for path in self.managed_files))
        hashes = {name: self._hashes[path] for name, path in paths.items() if path in self._hashes}
        write_json(self.root / LEDGER_FILE, {"holds": self.content_type, "files": [*paths], "hashes": hashes})

    def _require_replaceable(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self.managed_files and (path.exists() or path.is_symlink()):
                raise UserError(f"{path} already exists, and riva-kit did not write it. Move it, and run this again.")

    def _protect_edited_files(self, paths: Iterable[Path]) -> None:
        """Call this before `paths` are replaced or removed. `open_output_directory` describes the effect of `force`."""
        hashed = (path for path in paths if path in self._hashes and path.is_file() and not self.force)
        edited = sorted(path for path in hashed if self.hash_file(path) not in self._hashes[path])
        if edited and self.force is False:
            raise UserError(
                f"This would discard the edits to {format_list(edited)}. Choose another --out, or add --force to"
                " discard them."
            )
        for path in edited:
            backups = (path.with_name(f"{path.name}.edited-{number}") for number in itertools.count(1))
            backup = next(backup for backup in backups if not backup.exists())
            link_or_copy(path, backup)
            log_note(f"{path} was edited, so it is kept as {backup.name}")

    def _remove_files(self, paths: set[Path]) -> None:
        for path in sorted(paths, key=_get_write_order, reverse=True):
            path.unlink(missing_ok=True)
        directories = {self.root / parent for path in paths for parent in path.relative_to(self.root).parents[:-1]}
        for directory in sorted(directories, reverse=True):
            remove_partial_files(directory)
            with suppress(OSError):  # The directory is not empty.
                directory.rmdir()
        self.managed_files -= paths
        self._hashes = {path: self._hashes[path] for path in self._hashes.keys() - paths}
        self._save_ledger()


@contextmanager
def lock_directory(directory: Path, output_path: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively. The error for a concurrent command names `output_path`."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        message = f"Another riva command is writing {output_path}. Wait for it, or choose another --out."
        raise UserError(message) from None
    with lock:
        yield


def _list_managed_files(root: Path, content_type: str, list_recorded_files: ListFiles) -> set[Path]:
    fix = "Give --out a new or empty directory."
    if root.is_file():
        raise UserError(f"{root} is a file. {fix}")
    if (root / LEDGER_FILE).exists():
        ledger = read_json(root / LEDGER_FILE)
        if ledger["holds"] == content_type:
            return {resolve_listed_path(root, name) for name in ledger["files"]}
        if ledger["files"]:
            raise UserError(f"{root} holds {ledger['holds']}. {fix}")
    recorded_files = set(list_recorded_files(root))
    if not recorded_files and any(root.glob("[!.]*")):
        raise UserError(f"{root} holds other files. {fix}")
    return recorded_files


@contextmanager
def open_output_directory(
    root: Path,
    content_type: str,
    list_recorded_files: ListFiles,
    force: bool | None = None,
    hash_file: HashFile = compute_sha256,
) -> Iterator[OutputDirectory]:
    """Lock and open `root`, which must be new, empty, or an earlier output of the same `content_type`.

    Args:
        content_type: a noun phrase such as "a run". The ledger stores it under the key "holds".
        list_recorded_files: returns the managed files of a directory without a ledger (a kernel's, or of format 1).
        force: what happens to an edited file that is to be replaced or removed. True discards it, False raises
            UserError, and None keeps a backup, which suits commands that have already run for hours by then.
        hash_file: computes the hash by which edits are detected.
    """
    _list_managed_files(root, content_type, list_recorded_files)  # A rejected directory must not get a lock file.
    with lock_directory(root, root):
        managed_files = _list_managed_files(root, content_type, list_recorded_files)
        yield OutputDirectory(root, content_type, managed_files, force, hash_file)
