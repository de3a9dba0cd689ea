"""Output directories, output files and atomic writes."""

import errno
import itertools
import json
from pathlib import Path

import pytest

from riva_kit.messages import UserError
from riva_kit.utils.files import write_atomically, write_text
from riva_kit.utils.output_directory import LEDGER_FILE, open_output_directory
from riva_kit.utils.output_file import NUCLEI_FILE, record_output, require_replaceable

OLD_FILES = {"manifest.json": "old", "a/kept.txt": "same", "a/changed.txt": "old", "b/obsolete.txt": "old"}
NEW_FILES = {"manifest.json": "new", "a/kept.txt": "same", "a/changed.txt": "new", "c/added.txt": "new"}
USER_FILES = {"notes.txt": "user", "a/user.txt": "user", "b/user.txt": "user"}


def write_files(directory, files):
    for name, text in files.items():
        write_text(directory / name, text)


def read_visible_files(directory):
    paths = [*directory.glob("[!.]*"), *directory.glob("[!.]*/**/[!.]*")]
    return {str(path.relative_to(directory)): path.read_text() for path in paths if path.is_file()}


def install_files(directory, files, force=None):
    with (
        open_output_directory(directory, "a test", lambda _: [], force) as output,
        output.create_staging_directory() as staged,
    ):
        for name, text in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(text)
        output.install(staged)


class SimulatedKill(BaseException):
    pass


def test_an_install_that_is_killed_at_any_step_is_completed_by_the_next(tmp_path, monkeypatch):
    def inject_kill(step, call_counter, method):
        def wrapper(*arguments, **options):
            if next(call_counter) >= step:
                raise SimulatedKill
            return method(*arguments, **options)

        return wrapper

    for step in itertools.count():
        install_files(directory := tmp_path / str(step), OLD_FILES)
        write_files(directory, USER_FILES)
        with monkeypatch.context() as patch:
            call_counter = itertools.count()
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, inject_kill(step, call_counter, getattr(Path, name)))
            try:
                install_files(directory, NEW_FILES)
                break
            except SimulatedKill:
                pass
        if marker := read_visible_files(directory).get(
            "manifest.json"
        ):  # A marker implies that its version is complete.
            assert read_visible_files(directory).items() >= {"old": OLD_FILES, "new": NEW_FILES}[marker].items()
        install_files(directory, NEW_FILES, force=False)  # No file counts as edited.
        assert read_visible_files(directory) == NEW_FILES | USER_FILES
    assert step > 10


def test_an_unmanaged_target_aborts_the_install_before_any_change(tmp_path):
    install_files(tmp_path, OLD_FILES)
    write_files(tmp_path, {"c/added.txt": "user"})
    with pytest.raises(UserError, match=r"added\.txt already exists"):
        install_files(tmp_path, NEW_FILES)
    assert read_visible_files(tmp_path) == OLD_FILES | {"c/added.txt": "user"}


@pytest.mark.parametrize("name", ["a/changed.txt", "a/kept.txt", "b/obsolete.txt"])
def test_an_edited_file_is_replaced_or_removed_only_with_force(tmp_path, name):
    install_files(tmp_path, OLD_FILES)
    write_files(tmp_path, {name: "edited"})
    with pytest.raises(UserError, match=f"edits to .*{name}"):
        install_files(tmp_path, NEW_FILES, force=False)
    assert read_visible_files(tmp_path) == OLD_FILES | {name: "edited"}
    install_files(tmp_path, NEW_FILES, force=True)
    assert read_visible_files(tmp_path) == NEW_FILES


def test_force_none_keeps_a_backup_of_each_edit(tmp_path):
    install_files(tmp_path, OLD_FILES)
    for text in ("first", "second"):
        write_files(tmp_path, {"a/changed.txt": text})
        install_files(tmp_path, NEW_FILES)
    assert read_visible_files(tmp_path) == NEW_FILES | {
        "a/changed.txt.edited-1": "first",
        "a/changed.txt.edited-2": "second",
    }


def test_the_kit_may_rewrite_a_claimed_file(tmp_path):
    install_files(tmp_path, OLD_FILES)
    with open_output_directory(tmp_path, "a test", lambda _: []) as output:
        output.claim([tmp_path / "a/changed.txt"])
        write_files(tmp_path, {"a/changed.txt": "a checkpoint"})
    install_files(tmp_path, NEW_FILES, force=False)
    assert read_visible_files(tmp_path) == NEW_FILES


def test_a_ledger_without_hashes_opens(tmp_path):
    write_files(tmp_path, OLD_FILES | {LEDGER_FILE: json.dumps({"holds": "a test", "files": [*OLD_FILES]})})
    install_files(tmp_path, NEW_FILES, force=False)
    assert read_visible_files(tmp_path) == NEW_FILES


def test_an_edited_output_file_is_replaced_only_with_force(tmp_path):
    write_text(path := tmp_path / "nuclei.csv", NUCLEI_FILE.header_pattern + "NILM\n")
    record_output(path)
    require_replaceable(path, NUCLEI_FILE, force=False)
    write_text(path, NUCLEI_FILE.header_pattern + "NILM,checked by\n")
    with pytest.raises(UserError, match="has changed since riva-kit wrote it"):
        require_replaceable(path, NUCLEI_FILE, force=False)
    require_replaceable(path, NUCLEI_FILE, force=True)


def test_a_ledger_entry_outside_the_directory_is_rejected(tmp_path):
    write_files(tmp_path, {"user.txt": "user", f"out/{LEDGER_FILE}": '{"holds": "a test", "files": ["../user.txt"]}'})
    with pytest.raises(UserError, match="is outside it"):
        install_files(tmp_path / "out", NEW_FILES)
    assert (tmp_path / "user.txt").exists()


def test_an_open_output_directory_is_locked(tmp_path):
    with (
        open_output_directory(tmp_path, "a test", lambda _: []),
        pytest.raises(UserError, match="Another riva command"),
    ):
        install_files(tmp_path, NEW_FILES)


def test_concurrent_atomic_writes_use_separate_temporary_files(tmp_path):
    with write_atomically(path := tmp_path / "out.csv") as first:
        first.write_text("first")
        write_text(path, "second")
        assert path.read_text() == "second"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


def test_a_failed_write_names_the_file_and_the_cause(tmp_path):
    with (
        pytest.raises(UserError, match=r"Could not write .*out\.csv: No space left"),
        write_atomically(tmp_path / "out.csv"),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
