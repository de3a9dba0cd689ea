"""The manifests of model and run directories. A manifest is written last, and lists each file with its hash."""

import platform
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from riva_kit import __version__
from riva_kit.data.sipakmed import STAND_IN, STAND_IN_CAVEAT
from riva_kit.messages import UserError, format_count, format_list
from riva_kit.training import SHARED_WEIGHTS_FILE
from riva_kit.utils.files import compute_sha256, link_or_copy, read_json, write_json
from riva_kit.utils.output_directory import resolve_listed_path

FORMAT = 4
MANIFEST_FILE = "manifest.json"
STARTED_FILE = "started.json"  # replaces the manifest while a model trains
PAUSED_FILE = "paused.json"  # the manifest of the checkpoints of a kernel that timed out or had a failed fold
LIBRARIES = ("torch", "ultralytics", "ultralytics-opencv-headless", "timm", "ensemble-boxes", "numpy", "pandas")
LEAK_REASONS = {  # by data.leaks.Leak
    "copy": "that the run has trained on, under any name or encoding",
    "slide": "on a slide that the run has trained on",
    "unverified": "that cannot be checked against weights from riva-kit 0.4.0 or earlier",
}
REFIT_HINT = "`riva refit RUN --data DATA --out NEW`, with the data that RUN trained on,"


class SignatureRecord(BaseModel):
    """The stored part of a `Signature`, which documents these fields."""

    key: str = ""
    settings: dict[str, Any] | None = None
    code: dict[str, str] | None = None
    data: str | None = None
    more_data: str | None = None


class ModelRecord(SignatureRecord):
    """The content of STARTED_FILE, and the part that a model's manifest shares with it."""

    model: str = ""
    folds: list[str] = []


class Manifest(BaseModel):
    """The fields of every manifest."""

    filename: ClassVar[str] = MANIFEST_FILE
    format: int = FORMAT
    versions: dict[str, str] = {}  # by library
    files: dict[str, str] = {}  # SHA-256 by relative path

    def write(self, directory: Path, files: Iterable[Path]) -> None:
        """Set `versions` and the hashes of `files`, then write the manifest into `directory`."""
        self.versions = get_library_versions()
        self.files = {path.relative_to(directory).as_posix(): compute_sha256(path) for path in sorted(files)}
        details = self.model_dump(exclude={*Manifest.model_fields})
        stored = {"format": self.format, **details, "versions": self.versions, "files": self.files}
        write_json(directory / self.filename, stored)


class ModelManifest(Manifest, ModelRecord):
    synthetic: bool = False  # whether the training fields were synthetic
    pretrained_on: str | None = None
    seconds: float = 0  # of all folds


class PausedManifest(Manifest, SignatureRecord):
    filename: ClassVar[str] = PAUSED_FILE
    seconds_left: list[float] | None = None  # per unfinished fold
    failure: str | None = None  # None if the kernel only timed out


class StoredScore(BaseModel):
    map50_95: float
    map50: float
    per_class: dict[str, float] = {}
    on: str  # describes the scored fields, such as "val"


class RunManifest(Manifest):
    recipe: str = ""
    size: str = ""
    smoke: bool = False
    synthetic: bool = False
    pretrained_on: dict[str, str] = {}  # by model
    scores: dict[str, StoredScore] = {}  # by model, and of the ensemble
    leaks: dict[str, str] | None = None  # the reason for each unscored held-out field; None if no leak check ran
    has_slides: bool = True
    # After --from: "field_count" and the mAP50-95 "before" and "after"; empty if the runs have no comparable fields.
    baseline: dict[str, int | float] | None = None


def get_library_versions() -> dict[str, str]:
    installed = {name: package.version for name in LIBRARIES for package in metadata.distributions(name=name)}
    return {"riva-kit": __version__, "python": platform.python_version(), **installed}


def is_finished(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file()


def _get_manifest_type(name: str, keys: Collection[str]) -> type[Manifest]:
    if name == PAUSED_FILE:
        return PausedManifest
    return RunManifest if "scores" in keys else ModelManifest


def parse_record[R: BaseModel](record_type: type[R], stored: object, path: Path) -> R:
    try:
        return record_type.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"{path} is damaged ({key}: {first['msg']}). Restore it from a copy.") from error


def read_manifest(directory: Path, verify: bool = True, name: str = MANIFEST_FILE) -> Manifest:
    """Read the manifest `name` of a run or a model. With `verify`, check the hash of each file that it lists."""
    if not (directory / name).is_file():
        raise UserError(f"{directory} has no {name}, so it is unfinished or not a run. Run its training again.")
    stored = read_json(directory / name)
    if (version := stored.get("format") if isinstance(stored, dict) else None) not in range(1, FORMAT + 1):
        raise UserError(f"{directory} has format {version}; this riva-kit reads up to {FORMAT}. Upgrade it.")
    manifest = parse_record(_get_manifest_type(name, stored), stored, directory / name)
    for file, expected_hash in manifest.files.items() if verify else []:
        if not (path := resolve_listed_path(directory, file)).is_file():
            raise UserError(f"{path} is missing. Restore it, or train again.")
        if compute_sha256(path) != expected_hash:
            raise UserError(f"{path} does not match the manifest's hash. Restore it, or train again.")
    return manifest


def read_run_manifest(directory: Path, verify: bool = True) -> RunManifest:
    if not isinstance(manifest := read_manifest(directory, verify), RunManifest):
        raise UserError(f"{directory} holds a single model, and is not a run. Give the directory that has models/.")
    return manifest


def read_model_manifest(directory: Path, verify: bool = True) -> ModelManifest:
    if not isinstance(manifest := read_manifest(directory, verify), ModelManifest):
        raise UserError(f"{directory} holds a run, and is not a model's directory. Give one from its models/.")
    return manifest


def read_paused_manifest(directory: Path, verify: bool = True) -> PausedManifest:
    manifest = read_manifest(directory, verify, PAUSED_FILE)
    assert isinstance(manifest, PausedManifest)
    return manifest


def write_started_record(directory: Path, model: str, folds: list[str], signature: SignatureRecord) -> None:
    write_json(directory / STARTED_FILE, ModelRecord(model=model, folds=folds, **signature.model_dump()).model_dump())


def has_json_keys(path: Path, keys: set[str]) -> bool:
    """Whether `path` is a JSON object with all of `keys`, which distinguishes the kit's files from a user's."""
    stored = read_json(path) if path.is_file() else None
    return isinstance(stored, dict) and stored.keys() >= keys


def find_manifest(directory: Path) -> Manifest | None:
    """The unverified manifest of `directory`, or None if it has none that the kit wrote."""
    is_kit_written = has_json_keys(directory / MANIFEST_FILE, {*Manifest.model_fields})
    return read_manifest(directory, verify=False) if is_kit_written else None


def read_record(directory: Path) -> ModelRecord | None:
    """The record of the finished or unfinished model in `directory`, or None if it has none that the kit wrote."""
    if isinstance(manifest := find_manifest(directory), ModelManifest):
        return manifest
    path = directory / STARTED_FILE
    return parse_record(ModelRecord, read_json(path), path) if has_json_keys(path, {"key", "data"}) else None


def list_weights_files(directory: Path, folds: Collection[str]) -> list[Path]:
    """The files of a finished model, whether or not they exist yet."""
    names = [f"{fold}{suffix}" for fold in folds for suffix in (".safetensors", ".json")]
    return [*(resolve_listed_path(directory, name) for name in names), directory / SHARED_WEIGHTS_FILE]


def list_fold_files(directory: Path, folds: Collection[str]) -> list[Path]:
    """The weights files and the checkpoints, whether or not they exist yet."""
    checkpoints = [resolve_listed_path(directory, f"{fold}.resume") for fold in folds]
    return [*list_weights_files(directory, folds), *checkpoints]


def list_fused_models(run_directory: Path) -> set[str]:
    """The names of a finished run's models. The set is empty if the run is unfinished."""
    files = manifest.files if (manifest := find_manifest(run_directory)) else {}
    return {path.parent.name for path in map(Path, files) if path.name == MANIFEST_FILE}


def copy_model(source: Path, target: Path, manifest: str = MANIFEST_FILE, verify: bool = True) -> None:
    """Copy the file `manifest` and the files that it lists. With `verify`, their hashes are checked first."""
    for name in [*read_manifest(source, verify, manifest).files, manifest]:
        link_or_copy(source / name, target / name)


def require_outside_runs(output: Path) -> None:
    """Raise a UserError if `output` is a manifest or a file that one lists, since replacing it would corrupt a run."""
    for directory in output.resolve().parents[:3] if output.exists() else []:
        manifest = find_manifest(directory)
        if manifest and output.resolve().relative_to(directory).as_posix() in [MANIFEST_FILE, *manifest.files]:
            raise UserError(f"Writing {output} would overwrite part of {directory}. Choose another name.")


def describe_leaks(leaks: Mapping[str, str]) -> list[str]:
    """A sentence for each reason in `leaks`, which maps a field's name to the reason why it is not scored."""
    sentences = [
        f"Not scored: {format_count(len(names), 'field')} {description} ({format_list(names, 3)})."
        for reason, description in LEAK_REASONS.items()
        if (names := [name for name in leaks if leaks[name] == reason])
    ]
    fix = [f"{REFIT_HINT} records the training fields of such a run."] if "unverified" in leaks.values() else []
    return [*sentences, *fix]


def _describe_baseline(baseline: Mapping[str, float] | None) -> list[str]:
    if baseline is None:
        return []
    if not baseline:
        return ["The run of --from has no score on these fields: it has other classes, or they fitted a part of it."]
    return [
        f"On the same {format_count(baseline['field_count'], 'field')}, the run of --from scores"
        f" {baseline['before']:.4f} and this run {baseline['after']:.4f} (mAP50-95)."
    ]


def list_caveats(manifest: RunManifest) -> list[str]:
    """The sentences that must accompany a run's scores."""
    is_scored, leaks = bool(manifest.scores), manifest.leaks
    conditions = {
        "The models have trained on every labelled field, so there is no score.": not is_scored and not leaks,
        "There is no score, which needs labelled fields of a slide that the run has not seen.": not is_scored and leaks,
        f"These scores predate the leak check. {REFIT_HINT} applies it.": is_scored and leaks is None,
        "The names give no slides, so a scored field may share its slide with a training field.": is_scored
        and not manifest.has_slides,
        "The fields are synthetic: these scores say nothing about real smears.": manifest.synthetic,
        "A smoke run trains for a few steps: these scores mean nothing.": manifest.smoke,
        STAND_IN_CAVEAT: STAND_IN in manifest.pretrained_on.values(),
    }
    return [*describe_leaks(leaks or {}), *(caveat for caveat, applies in conditions.items() if applies)]


def format_score_table(manifest: RunManifest) -> str:
    """A row for each model and for the ensemble, followed by the baseline and the caveats."""
    rows = [f"{name:<17} {row.map50_95:.4f}    {row.map50:.4f}  {row.on}" for name, row in manifest.scores.items()]
    header = [f"{'model':<17} mAP50-95  mAP50   scored on"] if rows else []
    return "\n".join([*header, *rows, *_describe_baseline(manifest.baseline), *list_caveats(manifest)])
