"""The Python API. The commands of the same names call these functions, and the keyword arguments are their options.

Only `train` and `predict` import torch. Invalid input raises `UserError`.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

lazy import pandas as pd
lazy import torch

from riva_kit.messages import UserError, format_count, log_info, log_note
lazy from riva_kit.data.boxes import IMAGE
lazy from riva_kit.data.dataset import Dataset, read_dataset, read_nearest_dataset
lazy from riva_kit.data.exporters import get_geojson_paths
lazy from riva_kit.data.fields import Fields
lazy from riva_kit.data.images import is_image
lazy from riva_kit.data.layout import find_images, find_sample_submission
lazy from riva_kit.data.names import match_names
lazy from riva_kit.data.scans import is_slide
lazy from riva_kit.data.sipakmed import SipakmedSource
lazy from riva_kit.data.submission import read_column_order, write_submission
lazy from riva_kit.data.tables import write_table
lazy from riva_kit.data.tracks import Track
lazy from riva_kit.ensemble.blend import FusionMethod
lazy from riva_kit.evaluation.blending import BlendResult, fuse_files
lazy from riva_kit.evaluation.score_files import ScoreResult, read_truth, score_files
lazy from riva_kit.inference.adjustment import parse_ratio
lazy from riva_kit.recipes.loader import load_recipe
lazy from riva_kit.recipes.schema import Recipe, Size
lazy from riva_kit.report.build import write_file_report
lazy from riva_kit.runs.compare import RunComparison, compare_runs
lazy from riva_kit.runs.predict import Predictor, resolve_images
lazy from riva_kit.runs.predict_to_file import OutputSpec, create_nucleus_selector, predict_to_file
lazy from riva_kit.runs.store.exposure import find_run_leaks
lazy from riva_kit.runs.store.manifest import (
    RunManifest,
    describe_leaks,
    format_score_table,
    list_caveats,
    require_outside_runs,
)
lazy from riva_kit.runs.store.run import Run
lazy from riva_kit.runs.store.signature import StaleWorkPolicy
lazy from riva_kit.runs.train.fine_tuning import BaseRun
lazy from riva_kit.runs.train.pipeline import train_run
lazy from riva_kit.utils import output_file
lazy from riva_kit.utils.arguments import parse_optional_path, parse_path, parse_positive
lazy from riva_kit.utils.timing import get_active_seconds

DEFAULT_RECIPE = "best"
type StrPath = str | os.PathLike[str]
type TableInput = StrPath | pd.DataFrame | Prediction | BlendResult
type Settings = str | Iterable[str] | Mapping[str, object]


@dataclass(frozen=True, repr=False)
class TrainResult(os.PathLike[str]):
    """The result of `train`. It prints as the score table, and is accepted wherever a run's path is."""

    directory: Path
    manifest: RunManifest | None  # None while the run has a classifier but no detector

    @property
    def scores(self) -> dict[str, float]:
        """The mAP50-95 on held-out fields of each model and of "ensemble". Empty if no field was held out."""
        return {name: score.map50_95 for name, score in self.manifest.scores.items()} if self.manifest else {}

    @property
    def caveats(self) -> list[str]:
        """The limitations of `scores`, such as synthetic data or excluded fields."""
        return list_caveats(self.manifest) if self.manifest else []

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return format_score_table(self.manifest) if self.manifest else f"{self.directory} has no detector yet."


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """The result of `predict`. `score`, `fuse` and `write_report` accept it in place of a CSV."""

    run_directory: Path
    images: dict[str, Path]  # by `image_filename`
    track: str
    record_count: int  # of rows, or of cells in GeoJSON
    output_path: Path | None
    geojson_paths: dict[str, Path]  # by `image_filename`; empty unless the output is GeoJSON
    _boxes: pd.DataFrame | None

    @property
    def boxes(self) -> pd.DataFrame:
        """The rows of a submission. Track A has a row for each plausible class of a nucleus."""
        if self._boxes is None:
            raise UserError("This prediction was made with keep_boxes=False. Read its output file instead.")
        return self._boxes

    @cached_property
    def nuclei(self) -> pd.DataFrame:
        """One row for each detected nucleus, by the report's thresholds, which are fitted on the held-out fields.

        `class`, `class_name` and `conf` are those of the most likely class, and `conf_NAME` is each class's score.
        `presence` sums all classes and `abnormal` the abnormal ones. `flagged` thresholds `abnormal`.
        """
        run = Run(self.run_directory)
        dataset = Track(self.track).convert_dataset(run.read_dataset())
        nuclei = create_nucleus_selector(run, dataset)(self.boxes)
        class_names = dict(enumerate(dataset.names))
        nuclei = nuclei.rename(columns={class_id: f"conf_{name}" for class_id, name in class_names.items()})
        nuclei.insert(nuclei.columns.get_loc("class") + 1, "class_name", nuclei["class"].map(class_names))
        return nuclei.reset_index(drop=True)

    def __repr__(self) -> str:
        records = format_count(self.record_count, "cell" if self.geojson_paths else "row")
        label = self.output_path or "Prediction"
        return f"{label}: {records} for {format_count(len(self.images), 'image')}"


def _to_list(items: object) -> list[Any]:
    """Wrap a single path, name, table or prediction in a list. None gives an empty list."""
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | pd.DataFrame) else [items]


def _require_writable(path: Path, kind: output_file.FileKind, force: bool, inputs: Iterable[Path | None]) -> None:
    """Reject `path` if it is an input or part of a run, or, without `force`, anything but an unedited `kind`."""
    if path.exists():
        require_outside_runs(path)
        output_file.require_replaceable(path, kind, force, filter(None, inputs))


def _list_source_paths(*sources: TableInput | None) -> list[Path]:
    """The path of each file, and the run directory of each prediction, among `sources`."""
    paths = (source.run_directory if isinstance(source, Prediction) else source for source in sources)
    return [parse_path("path", path) for path in paths if isinstance(path, str | os.PathLike)]


def resolve_dataset(dataset: StrPath | None, *sources: TableInput | None) -> Dataset:
    """Read the dataset.toml at `dataset`, or else the nearest one to `sources`. The default is RIVA's description."""
    path = parse_optional_path("dataset", dataset)
    return read_dataset(path) if path else read_nearest_dataset(*_list_source_paths(*sources))


@dataclass(frozen=True)
class _TableFiles:
    """Gives in-memory tables a temporary CSV, so that they get the same validation as files."""

    directory: Path

    def to_file(self, source: TableInput, label: str) -> Path:
        if isinstance(source, str | os.PathLike):
            return parse_path(label, source)
        table = source.boxes if isinstance(source, Prediction | BlendResult) else source
        if not isinstance(table, pd.DataFrame):
            raise UserError(f"{label} has the type {type(source).__name__}. Give a CSV's path or a DataFrame.")
        write_table(table, self.directory / label)
        return self.directory / label

    def to_optional_file(self, source: TableInput | None, label: str) -> Path | None:
        return None if source is None else self.to_file(source, label)

    def to_files(self, sources: Sequence[TableInput], label: str) -> list[Path]:
        return [self.to_file(source, f"{label}[{index}]") for index, source in enumerate(sources)]

    def strip_directory(self, text: object) -> str:
        return str(text).replace(f"{self.directory}{os.sep}", "")


@contextmanager
def _open_table_files() -> Iterator[_TableFiles]:
    with TemporaryDirectory(prefix="riva-tables-") as directory:
        files = _TableFiles(Path(directory))
        try:
            yield files
        except UserError as error:
            error.args = (files.strip_directory(error),)
            raise


def _format_settings(settings: Settings, prefix: str = "") -> list[str]:
    """Convert `settings` to the KEY=VALUE strings of --set. JSON's scalars and lists are valid TOML."""
    if not isinstance(settings, Mapping):
        return [*map(str, _to_list(settings))]
    assignments = []
    for key, value in settings.items():
        if isinstance(value, Mapping):
            assignments += _format_settings(value, f"{prefix}{key}.")
        else:
            value = value.tolist() if hasattr(value, "tolist") else value  # a numpy scalar or array
            assignments.append(f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=str)}")
    return assignments


def resolve_recipe(
    source: StrPath | Recipe | None,
    settings: Settings,
    size: Size | None,
    minutes: float | None,
    sipakmed: SipakmedSource,
    *,
    smoke: bool = False,
    final: bool = False,
) -> Recipe:
    """Load a recipe and log its summary. `size` defaults to "kaggle" if there is a GPU, and to "cpu" otherwise."""
    source = source if isinstance(source, Recipe) else os.fspath(source or DEFAULT_RECIPE)
    size = size or ("kaggle" if torch.cuda.is_available() else "cpu")
    recipe = load_recipe(source, size, minutes, sipakmed.is_stand_in, smoke, _format_settings(settings), final)
    is_capped = all(model.work_limit for model in recipe.models.values())
    duration = "" if is_capped else f"; {format_count(recipe.minutes, 'minute')}"
    log_info(f"recipe {recipe.name}, size {recipe.size}: {', '.join(recipe.models)}{duration}")
    return recipe


def select_policy(keep: bool, retrain: bool, force: bool = False) -> StaleWorkPolicy:
    """Return the policy for stored work that the mutually exclusive flags select."""
    names = [name for name, is_set in {"keep": keep, "retrain": retrain, "force": force}.items() if is_set]
    if len(names) > 1:
        raise UserError(f"{' and '.join(names)} are mutually exclusive. Set only one of them.")
    return StaleWorkPolicy(names[0]) if names else StaleWorkPolicy.ASK


def train(
    data: StrPath,
    out: StrPath,
    *,
    recipe: StrPath | None = None,
    settings: Settings = (),
    size: Size | None = None,
    minutes: float | None = None,
    models: str | Iterable[str] = (),
    final: bool = False,
    sipakmed: StrPath | None = None,
    from_run: StrPath | None = None,
    scale: float | None = None,
    keep: bool = False,
    retrain: bool = False,
    force: bool = False,
) -> TrainResult:
    """Train a recipe's models and fit their fusion. The same call resumes an interrupted run.

    Args:
        data: The directory with annotations/ and images/.
        out: The run directory. A finished run that is up to date is not trained again.
        recipe: "best", "paper" or a TOML file. The default is "best", or the recipe of `from_run`.
        settings: Overrides of recipe keys, as a dict or as the KEY=VALUE strings of --set.
        size: "kaggle", "cpu" or "demo". The default depends on the hardware, or is that of `from_run`.
        minutes: The time budget of all models together, counted from this call.
        models: Train only these models of the recipe.
        final: Train on train and val together, which leaves no fields to score on.
        sipakmed: SIPaKMeD's directory, or "stand-in", for a recipe that pretrains on it.
        from_run: A finished run to fine-tune.
        scale: The cell size in `data` divided by that of `from_run`. It is estimated by default.
        keep: Use the weights in `out` although the code that trained them has changed.
        retrain: Retrain the models in `out` whose settings, data or code have changed.
        force: Retrain the models of a finished run.

    Returns:
        A `TrainResult` with `directory`, `scores` and `caveats`.

    Example:
        >>> run = riva_kit.train("data/riva", "runs/mine", minutes=30, settings={"centre.scale": 0.8})
        >>> run.scores["ensemble"]
    """
    start_time = get_active_seconds()
    policy = select_policy(keep, retrain, force)
    if size not in (None, *get_args(Size)):
        raise UserError(f"size is {size!r}. Give one of {', '.join(get_args(Size))}.")
    data, out, from_run = parse_path("data", data), parse_path("out", out), parse_optional_path("from_run", from_run)
    recipe, sipakmed = parse_optional_path("recipe", recipe), parse_optional_path("sipakmed", sipakmed)
    minutes, scale = parse_positive("minutes", minutes), parse_positive("scale", scale)
    if scale and not from_run:
        raise UserError("--scale is relative to the run that is fine-tuned. Add --from RUN, or omit --scale.")
    base_run = BaseRun.from_directory(from_run, scale) if from_run else None
    source = recipe or (base_run.recipe if base_run else None)
    size = size or (base_run.recipe.size if base_run else None)
    pretraining = SipakmedSource(os.fspath(sipakmed) if sipakmed else None)
    resolved_recipe = resolve_recipe(source, settings, size, minutes, pretraining, final=final)
    manifest = train_run(
        data, resolved_recipe, out, _to_list(models), pretraining.directory, policy, start_time, base_run
    )
    return TrainResult(out, manifest)


def _get_output_kind(path: Path) -> output_file.FileKind:
    kind = {
        ".csv": output_file.SUBMISSION_FILE,
        ".json": output_file.COCO_RESULTS_FILE,
        ".geojson": output_file.GEOJSON_FILE,
        "": output_file.GEOJSON_FILE,
    }.get(path.suffix.lower())
    if not kind or (not path.suffix and (path.is_file() or path.name in ("", ".."))):
        raise UserError(
            f"--out {path} has no supported format. Use .csv, .geojson (for QuPath), .json (COCO results), or a"
            " directory for one GeoJSON file per image."
        )
    return kind


def _plan_geojson_paths(path: Path, images: dict[str, Path]) -> dict[str, Path]:
    """QuPath puts all objects of a file on the open image, so each image gets a file. Empty for other formats."""
    if path.suffix.lower() == ".geojson":
        directory = path.with_name(f"{path.stem}-by-image")
        return dict.fromkeys(images, path) if len(images) == 1 else get_geojson_paths(images, directory)
    return {} if path.suffix else get_geojson_paths(images, path)


def predict(
    run: StrPath,
    images: StrPath | Iterable[StrPath] | Mapping[str, StrPath],
    out: StrPath | None = None,
    *,
    track: str = "a",
    test_folder: str | None = None,
    scale: float | None = None,
    stain: float | None = None,
    quick: bool = False,
    coco_ids: StrPath | None = None,
    force: bool = False,
    keep_boxes: bool = True,
) -> Prediction:
    """Detect and classify cells with a finished run. With `out`, the same call resumes an interrupted prediction.

    Args:
        run: The run directory, or the result of `train`.
        images: An image, a whole slide, a directory, a list of those, or a dict from `image_filename` to file.
            A competition's download stands for its test images.
        out: A submission (.csv), COCO results (.json), or cells for QuPath (.geojson, or a directory).
        track: "a" classifies each cell, and "b" only detects it.
        test_folder: The name of the test images' directory, in a download that has several.
        scale: The cell size in `images` divided by that in the training fields. It is estimated by default.
        stain: The same ratio for the stain's density.
        quick: Use one fold of each model and one view.
        coco_ids: COCO annotations whose image and category ids a .json `out` uses.
        force: Replace `out` even if riva-kit did not write it.
        keep_boxes: If False, the rows only stream to `out`, which saves memory on whole slides.

    Returns:
        A `Prediction` with `boxes`, the rows of a submission, and `nuclei`, one row for each nucleus.

    Example:
        >>> prediction = riva_kit.predict("runs/mine", ["a.jpg", "b.jpg"])
        >>> prediction.nuclei["class_name"].value_counts()
    """
    run, track = parse_path("run", run), Track(track)
    output_path, coco_path = parse_optional_path("out", out), parse_optional_path("coco_ids", coco_ids)
    kind = _get_output_kind(output_path) if output_path else None
    scale, stain = parse_ratio("scale", scale), parse_ratio("stain", stain)
    if coco_path and kind is not output_file.COCO_RESULTS_FILE:
        raise UserError("--coco-ids is for COCO results. Give --out the suffix .json.")
    if isinstance(images, str | os.PathLike):
        source = parse_path("images", images)
        files, sample_path = find_images(source, test_folder), find_sample_submission(source)
    else:
        files, sample_path = resolve_images(images), None

    geojson_paths = _plan_geojson_paths(output_path, files) if output_path else {}
    if output_path and kind:
        for path in geojson_paths.values():
            _require_writable(path, kind, force, [])
        if output_path.suffix:
            _require_writable(output_path, kind, force, [*files.values(), sample_path, coco_path])
        output = OutputSpec(output_path, read_column_order(sample_path), coco_path, geojson_paths)
        predictor = Predictor(run, quick)
        record_count, boxes = predict_to_file(predictor, files, output, track, scale, stain, keep_boxes)
    else:
        boxes = Predictor(run, quick).predict(files, track, scale=scale, stain=stain)
        record_count = len(boxes)
    if quick:
        log_note("the run's score is that of all its folds and views. With --quick, expect a slightly lower one.")
    return Prediction(run.absolute(), files, track, record_count, output_path, geojson_paths, boxes)


def _find_unscored_fields(prediction: Prediction, truth: pd.DataFrame, dataset: Dataset) -> set[str]:
    """Log and return the fields that `prediction` lacks or that fail its run's leak check, spelled as in `truth`."""
    truth_names = {*truth[IMAGE].unique()}
    spellings = match_names("predictions", prediction.images, truth_names)
    images = {spellings.get(name, name): path for name, path in prediction.images.items()}
    fields = Fields(images, truth).select(name for name, path in images.items() if not is_slide(path))
    leaks = find_run_leaks(Run(prediction.run_directory), fields, dataset)
    for sentence in describe_leaks(leaks):
        log_info(sentence)
    if unpredicted := sorted(truth_names - images.keys()):
        log_info(f"Not scored: {format_count(len(unpredicted), 'field')} of the truth without a prediction.")
    return {*leaks, *unpredicted}


def score(
    predictions: TableInput,
    truth: StrPath | pd.DataFrame,
    *,
    track: str | None = None,
    dataset: StrPath | None = None,
    interval: bool = False,
    against: TableInput | None = None,
) -> ScoreResult:
    """Compute the COCO mAP of predictions against annotations.

    Args:
        predictions: A submission CSV, a DataFrame with its columns, or the result of `predict` or `fuse`. A result of
            `predict` is scored only on its images that pass the run's leak check.
        truth: The annotations of the same images, as a CSV or a DataFrame.
        track: "a" or "b". The default is "b" if `predictions` has only class 0.
        dataset: A dataset.toml or its directory. The default is the nearest one to the inputs, or else RIVA's classes.
        interval: Add a 95% bootstrap interval over slides.
        against: Other predictions, for a paired comparison.

    Returns:
        A `ScoreResult` with `map50_95`, `map50`, `per_class`, `interval` and `against`.

    Example:
        >>> riva_kit.score("val-predictions.csv", "val.csv", interval=True).map50_95
    """
    track = track or (predictions.track if isinstance(predictions, Prediction) else None)
    with _open_table_files() as files:
        path, truth_path = files.to_file(predictions, "predictions"), files.to_file(truth, "truth")
        against_path = files.to_optional_file(against, "against")
        description, excluded_fields = resolve_dataset(dataset, truth, predictions), set[str]()
        for source in (predictions, against):
            if isinstance(source, Prediction):
                excluded_fields |= _find_unscored_fields(source, read_truth(truth_path, description), description)
        return score_files(path, truth_path, description, track, interval, against_path, excluded_fields)


def fuse(
    predictions: Iterable[TableInput],
    out: StrPath | None = None,
    *,
    method: FusionMethod | None = None,
    weights: Sequence[float] | None = None,
    val: Iterable[TableInput] | None = None,
    truth: StrPath | pd.DataFrame | None = None,
    dataset: StrPath | None = None,
    force: bool = False,
) -> BlendResult:
    """Blend several predictions for the same images, with given or fitted weights.

    Args:
        predictions: Submission CSVs, DataFrames, or results of `predict`.
        out: The submission CSV to write.
        method: "points" or "wbf". The default is "points" if all boxes have one size.
        weights: One positive weight for each of `predictions`. The default is equal weights.
        val: Each source's predictions for labelled fields, in the same order, to calibrate it and fit its weight.
        truth: The annotations of the fields in `val`.
        dataset: As in `score`.
        force: Replace `out` even if it is not an unedited submission.

    Returns:
        A `BlendResult` with `boxes`, `method`, `weights` and, with `val`, the cross-validated `validation`.

    Example:
        >>> riva_kit.fuse(["a.csv", "b.csv"], "fused.csv", val=["a-val.csv", "b-val.csv"], truth="val.csv")
    """
    sources, val_sources = _to_list(predictions), _to_list(val)
    out = parse_optional_path("out", out)
    if weights is not None:
        weights = [parse_positive("a weight", weight) or 0 for weight in _to_list(weights)]
    with _open_table_files() as files:
        paths, val_paths = files.to_files(sources, "predictions"), files.to_files(val_sources, "val")
        truth_path = files.to_optional_file(truth, "truth")
        if out:
            _require_writable(out, output_file.SUBMISSION_FILE, force, [*paths, *val_paths, truth_path])
        description = resolve_dataset(dataset, *sources, *val_sources, truth)
        result = fuse_files(paths, description, method, weights, val_paths or None, truth_path)
    if out:
        write_submission(result.boxes, out)
        output_file.record_output(out)
    return replace(result, paths=[Path(files.strip_directory(path)) for path in paths])


def compare(runs: Iterable[StrPath]) -> RunComparison:
    """Compare runs by recipe, training cost, and score on the fields that all of them held out.

    Args:
        runs: Two or more directories of runs or dry runs, or results of `train`. The first is the baseline.

    Returns:
        A `RunComparison` with `settings`, `costs`, `scores` and `gains`, each by run. It prints as tables.

    Example:
        >>> riva_kit.compare(["runs/base", "runs/mine"]).gains["runs/mine"].interval
    """
    return compare_runs([parse_path("a run", run) for run in _to_list(runs)])


def write_report(
    predictions: TableInput,
    images: StrPath,
    out: StrPath,
    *,
    truth: StrPath | pd.DataFrame | None = None,
    run: StrPath | None = None,
    recall: float | None = None,
    nuclei: StrPath | None = None,
    track: str | None = None,
    dataset: StrPath | None = None,
    force: bool = False,
) -> Path:
    """Write a self-contained HTML report with a gallery of cells.

    Args:
        predictions: A submission CSV, a DataFrame, or the result of `predict`, which also supplies `run` and `track`.
        images: The predicted image or directory, or the download that contains it.
        out: The HTML file to write.
        truth: Annotations, for the scores and the error analysis.
        run: The run, for its models' scores and curves, and for thresholds fitted on its held-out fields.
        recall: The fraction of abnormal cells to flag. The default maximises F1.
        nuclei: A CSV to write, with one row for each detected nucleus.
        track: As in `score`.
        dataset: As in `score`.
        force: Replace `out` and `nuclei` even if they are files of another kind.

    Returns:
        The path of the report.

    Example:
        >>> riva_kit.write_report("submission.csv", "data/riva", "report.html", run="runs/mine")
    """
    if isinstance(predictions, Prediction):
        run, track = run or predictions.run_directory, track or predictions.track
    report_path, images_path = parse_path("out", out), parse_path("images", images)
    run, nuclei_path = parse_optional_path("run", run), parse_optional_path("nuclei", nuclei)
    recall = parse_positive("recall", recall, maximum=1)
    if nuclei_path and nuclei_path.resolve() == report_path.resolve():
        raise UserError(f"--nuclei and --out are the same file, {report_path}. Give them different paths.")
    outputs = {report_path: output_file.REPORT_FILE} | ({nuclei_path: output_file.NUCLEI_FILE} if nuclei_path else {})
    with _open_table_files() as files:
        table_path, truth_path = files.to_file(predictions, "predictions"), files.to_optional_file(truth, "truth")
        for path, kind in outputs.items():
            _require_writable(path, kind, force, [table_path, truth_path, images_path if is_image(path) else None])
        description = resolve_dataset(dataset, run, truth, predictions, images)
        write_file_report(
            table_path, images_path, report_path, description, truth_path, run, nuclei_path, recall, track
        )
    for path in outputs:
        output_file.record_output(path)
    return report_path
