"""The write-ahead journal of a Kaggle run. It is saved before and after each request that spends quota."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_serializer

from riva_kit.messages import UserError
from riva_kit.runs.store.manifest import SignatureRecord, has_json_keys, parse_record
from riva_kit.utils.files import read_json, write_json

JOURNAL_FILE = "journal.json"
FORMAT = 2


class Push(BaseModel):
    attempt: int = 0  # the number of reported failures
    sent: bool = False
    version: int | None = None
    kernel: str | None = None  # the slug
    jobs: dict[str, str] = {}  # by step, the jobs whose output is not fetched yet
    deadline: float | None = None  # the time.time() after which a running kernel counts as hung

    @property
    def is_in_flight(self) -> bool:
        """Whether Kaggle has received it, or may have."""
        return self.sent or self.version is not None

    @property
    def reference(self) -> str:
        """The slug, with /VERSION once that is known."""
        return f"{self.kernel}/{self.version}" if self.version else str(self.kernel)


class Upload(BaseModel):
    content: str  # the hash of the dataset's files
    version: int  # the number that it has, or will have once Kaggle has processed it
    accepted: bool = False


class Work(BaseModel):
    """One step of the plan under one signature."""

    id: str  # names its directory and its jobs
    record: SignatureRecord
    kept_for: list[str] = []  # the hashes of later code versions for which the user chose --keep

    @field_serializer("record")
    def _dump_record(self, record: SignatureRecord) -> dict[str, Any]:
        return record.model_dump(exclude_unset=True)


class Entries(BaseModel):
    format: int = FORMAT
    train_competition: str | None = None
    options: dict[str, Any] = {}  # the command-line options that identified the latest run, by argparse name
    work: dict[str, list[Work]] = {}  # by step, with the most recently used last
    pushes: dict[str, Push] = {}  # by job, or by a hash of the jobs that share a kernel
    # By slug, the versions that this run pushed to each notebook that it created.
    created_notebooks: dict[str, list[int]] = Field(default={}, alias="made")
    unusable: list[str] = []  # the slugs of notebooks that the kit did not create and that reject every push
    uploads: dict[str, Upload] = {}  # by dataset slug


def list_journal_files(directory: Path) -> list[Path]:
    """The journal, if `directory` has one that the kit wrote."""
    return [directory / JOURNAL_FILE] if has_json_keys(directory / JOURNAL_FILE, {"format", "pushes"}) else []


class Journal:
    def __init__(self, directory: Path) -> None:
        self.path = directory / JOURNAL_FILE
        stored = read_json(self.path) if list_journal_files(directory) else {}
        if stored.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise UserError(f"{self.path} was written by a newer riva-kit. Upgrade this one.")
        self.entries = parse_record(Entries, stored | {"format": FORMAT}, self.path)

    def find_push_key(self, job: str) -> str | None:
        """The key of the in-flight push that runs `job`."""
        pushes = self.entries.pushes.items()
        return next((key for key, push in pushes if push.is_in_flight and job in (key, *push.jobs.values())), None)

    def list_pushes(self, slug: str) -> list[Push]:
        return [push for push in self.entries.pushes.values() if push.kernel == slug]

    def save(self) -> None:
        write_json(self.path, self.entries.model_dump(by_alias=True))
