"""The commands that fuse, score, compare, validate and report on saved predictions. None of them runs a model."""

from pathlib import Path
from typing import Any
lazy import json

from riva_kit.cli.arguments import (
    SHARED_OPTIONS,
    Arguments,
    CommandGroup,
    format_options,
    format_submit_command,
    get_options,
    parse_fraction,
    parse_positive,
)
from riva_kit.messages import format_command, format_count
lazy from riva_kit import api
lazy from riva_kit.data.boxes import IMAGE
lazy from riva_kit.data.dataset import find_nearest_dataset_file
lazy from riva_kit.data.layout import find_images
lazy from riva_kit.data.submission import validate_submission
lazy from riva_kit.evaluation.blending import format_blend
lazy from riva_kit.recipes.schema import ENSEMBLE

VALIDATE_OPTIONS = ("--track", "--images", "--test-folder", "--dataset")


def _parse_weights(text: str) -> list[float]:
    return [parse_positive(weight) for weight in text.split(",")]


def _format_dataset_option(args: Arguments, *inputs: Path | None) -> list[str]:
    """Return the option that gives a suggested command the dataset.toml that this command read."""
    return format_options({"dataset": args.dataset or find_nearest_dataset_file(*filter(None, inputs))})


def _find_data_directory(truth_path: Path) -> Path | None:
    """Return the data directory in which `truth_path` is the annotation file of a split, if there is one."""
    directory = truth_path.parent
    while directory.name == "annotations":
        directory = directory.parent
    is_split = directory != truth_path.parent and truth_path.stem in ("train", "val")
    return directory if is_split and (directory / "images").is_dir() else None


def _run_fuse(args: Arguments) -> str:
    result = api.fuse(
        args.files,
        args.out,
        method=args.method,
        weights=args.weights,
        val=args.val,
        truth=args.truth,
        dataset=args.dataset,
        force=args.force,
    )
    if result.validation:
        print(format_blend(result))
    print(f"{args.out}: {format_count(len(result.boxes), 'row')} for {format_count(result.image_count, 'image')}")
    options = _format_dataset_option(args, *args.files, *(args.val or []), args.truth)
    return f"check it with `{format_command('riva', 'validate', args.out, *options)}`."


def _run_score(args: Arguments) -> str:
    result = api.score(
        args.predictions,
        args.truth,
        track=args.track,
        dataset=args.dataset,
        interval=args.interval,
        against=args.against,
    )
    print(json.dumps(result.to_dict()) if args.json else result)
    options = [*format_options({"track": args.track}), *_format_dataset_option(args, args.truth, args.predictions)]
    if data_directory := _find_data_directory(args.truth):
        options = ["--truth", args.truth, "--images", str(data_directory), *options, "--out", "report.html"]
        return f"inspect the errors with `{format_command('riva', 'report', args.predictions, *options)}`."
    return f"check the file's format with `{format_command('riva', 'validate', args.predictions, *options)}`."


def _run_compare(args: Arguments) -> str:
    print(comparison := api.compare(args.runs))
    if not comparison.gains:  # Fitting a blend has the same requirements as a paired comparison.
        return "train the runs on the same data with the same folds, so that their scores can be compared."
    runs = [comparison.runs[name] for name in comparison.scores]
    val_paths = [run.get_predictions_file(ENSEMBLE) for run in runs]
    submission_paths = [directory / "submission.csv" for directory in args.runs]
    has_submissions = len(runs) == len(args.runs) and all(path.is_file() for path in submission_paths)
    options: list[str | Path] = ["--val", *val_paths, "--truth", runs[0].truth_file, "--out", "blend.csv"]
    command = format_command("riva", "fuse", *(submission_paths if has_submissions else val_paths), *options)
    return f"measure the gain of blending the runs with `{command}`."


def validate_file(args: Arguments, track: str) -> str:
    """Validate `args.file`, and return a summary of what was checked."""
    images = find_images(args.images, args.test_folder) if args.images else None
    dataset = api.resolve_dataset(args.dataset, min(images.values()) if images else None, args.file)
    boxes = validate_submission(args.file, images, track, dataset)
    counts = f"{format_count(len(boxes), 'row')} for {format_count(boxes[IMAGE].nunique(), 'image')}"
    coverage = "They are exactly the test images." if images else "Coverage was not checked: give --images DIR."
    return f"{args.file} is valid: {counts}. {coverage}"


def _run_validate(args: Arguments) -> str:
    print(validate_file(args, args.track or "a"))
    return f"upload it with `{format_submit_command(args.file, get_options(args, *VALIDATE_OPTIONS))}`."


def _run_report(args: Arguments) -> str:
    path = api.write_report(
        args.predictions,
        args.images,
        args.out,
        truth=args.truth,
        run=args.run,
        recall=args.recall,
        nuclei=args.nuclei,
        track=args.track,
        dataset=args.dataset,
        force=args.force,
    )
    print(path)
    return f"open {path} in a browser."


def add_commands(commands: CommandGroup) -> None:
    track_option: dict[str, Any] = SHARED_OPTIONS["--track"] | {
        "help": "the track (default: b if the file has only class 0)"
    }

    example = "riva fuse a.csv b.csv --val a-val.csv b-val.csv --truth val.csv --out fused.csv"
    parser = commands.add_command("fuse", _run_fuse, "blend submissions, with given or fitted weights", example)
    parser.add_path("files", "FILE", "submissions for the same images", nargs="+")
    help_text = "the fusion method (default: points if all boxes have one size)"
    parser.add_argument("--method", choices=["points", "wbf"], help=help_text)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--weights", type=_parse_weights, metavar="W1,W2", help="one weight per file (default: equal)")
    help_text = "each FILE's predictions for labelled fields, in order, to fit its calibration and weight"
    group.add_argument("--val", type=Path, nargs="+", metavar="CSV", help=help_text)
    parser.add_path("--truth", "CSV", "the annotations of the fields in --val")
    parser.add_shared_options("--dataset")
    parser.add_flag("--force", "replace --out even if it is not a submission")
    parser.add_path("--out", "CSV", "the submission to write", required=True)

    example = "riva score val-predictions.csv val.csv --interval"
    parser = commands.add_command("score", _run_score, "compute the COCO mAP of predictions", example)
    parser.add_path("predictions", "PREDICTIONS", "a CSV in the submission format")
    parser.add_path("truth", "TRUTH", "the annotations of the same images")
    parser.add_argument("--track", **track_option)
    parser.add_shared_options("--dataset")
    parser.add_flag("--json", "print JSON")
    parser.add_flag("--interval", "add a 95%% bootstrap interval over slides")
    parser.add_path("--against", "OTHER", "add a paired comparison with other predictions")

    example = "riva compare runs/base runs/mine"
    parser = commands.add_command("compare", _run_compare, "compare runs by recipe, cost and score", example)
    parser.add_path("runs", "RUN", "finished runs or dry runs; the first is the baseline", nargs="+")

    example = "riva validate submission.csv --images data/riva"
    parser = commands.add_command("validate", _run_validate, "check a submission file", example)
    parser.add_path("file", "FILE", "the submission")
    parser.add_shared_options(*VALIDATE_OPTIONS)

    example = "riva report submission.csv --images data/riva --run runs/mine --out report.html"
    parser = commands.add_command("report", _run_report, "write an HTML report with a gallery of cells", example)
    parser.add_path("predictions", "PREDICTIONS", "a CSV in the submission format")
    parser.add_argument("--images", required=True, **SHARED_OPTIONS["--images"])
    parser.add_path("--truth", "CSV", "annotations, for scores and error analysis")
    parser.add_path("--run", "RUN", "the run, for its scores, curves and thresholds")
    parser.add_argument(
        "--recall", type=parse_fraction, help="the fraction of abnormal cells to flag (default: best F1)"
    )
    parser.add_path("--nuclei", "CSV", "also write one row per detected nucleus")
    parser.add_argument("--track", **track_option)
    parser.add_shared_options("--dataset")
    parser.add_flag("--force", "replace --out and --nuclei even if they are other files")
    parser.add_path("--out", "HTML", "the report to write", required=True)
