"""Times each command as a whole process, beside an alternative or a smaller input, and prints the ratios.

python benchmarks/speed.py DATA PAPER_RUN BEST_RUN [--only SECTION ...]

The runs were trained on DATA's train fields and scored on its val fields, from which all inputs are made. BEST_RUN
is of CPU size.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import inputs
import riva_size
from timing import (
    ALTERNATIVES_SCRIPT,
    HEADER,
    RIVA,
    SCALE_FACTOR,
    Bench,
    CommandError,
    Row,
    format_growth_row,
    format_speed_row,
)

from riva_kit.data.boxes import IMAGE
from riva_kit.data.fields import Fields
from riva_kit.data.submission import write_submission
from riva_kit.data.tables import read_predictions, write_cells
from riva_kit.evaluation.metric import score
from riva_kit.messages import format_count
from riva_kit.recipes.schema import ENSEMBLE
from riva_kit.runs.store.manifest import MANIFEST_FILE, read_run_manifest
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import link_or_copy, read_json, write_json

TRAINING_MINUTES = 3
REPORT_FIELDS = 100
IMPORTED_FIELDS = 40
SLIDE_SIZES = (2304, 1536), (7680, 4608)


def _link_val_fields(bench: Bench, max_fields: int | None = None) -> tuple[Path, Fields]:
    """A directory with the first val fields, and those fields."""
    fields = bench.val.select(list(bench.val.images)[:max_fields][: bench.max_fields])
    directory = bench.work / f"{len(fields)}-fields"
    inputs.link_images(fields.images, directory)
    return directory, fields


def _format_scores(fields: Fields, kit: Path, other: Path) -> str:
    kit_map, other_map = (score(read_predictions(file), fields.cells).map50_95 for file in (kit, other))
    return f"{format_count(len(fields), 'field')}; mAP {kit_map:.4f} against {other_map:.4f}"


def _compare_quick_prediction(bench: Bench, work: str, run: Run, max_fields: int | None = None) -> Row:
    (directory, fields), files = (
        _link_val_fields(bench, max_fields),
        (bench.work / "quick.csv", bench.work / "whole.csv"),
    )
    kit = bench.time_command(*RIVA, "predict", run.root, directory, "--quick", "--out", files[0])
    full = bench.time_command(*RIVA, "predict", run.root, directory, "--out", files[1])
    return format_speed_row(work, "all folds and views", kit.seconds, full.seconds, _format_scores(fields, *files))


def time_quick(bench: Bench) -> Iterator[Row]:
    yield _compare_quick_prediction(bench, "`predict --quick`, CPU size", bench.best)


def time_kaggle(bench: Bench) -> Iterator[Row]:
    if bench.kaggle:
        yield _compare_quick_prediction(bench, "`predict --quick`, Kaggle size", bench.kaggle, 1)


def _export_ultralytics_checkpoints(run: Run, directory: Path) -> Path:
    """The settings for the plain script, which inherits from this process that Ultralytics' analytics are off."""
    import torch

    from riva_kit.models.yolo.engine.detector import restore_model
    from riva_kit.training.weights import load_weights

    recipe, checkpoints = run.read_recipe(), []
    for name in recipe.models:
        weights, _ = load_weights(run.get_model_directory(name) / "weights")
        checkpoints.append(str(directory / f"{name}.pt"))
        torch.save({"model": restore_model(weights), "train_args": {"task": "detect"}}, checkpoints[-1])
    settings = {"checkpoints": checkpoints, "weights": [recipe.get_weight(name) for name in recipe.models]}
    write_json(
        directory / "plain.json",
        settings | {"size": recipe.models[name].image_size, "threads": torch.get_num_threads()},
    )
    return directory / "plain.json"


def time_paper(bench: Bench) -> Iterator[Row]:
    (directory, fields), files = _link_val_fields(bench), (bench.work / "ours.csv", bench.work / "theirs.csv")
    kit = bench.time_command(*RIVA, "predict", bench.paper.root, directory, "--out", files[0])
    plain = bench.time_command(
        ALTERNATIVES_SCRIPT, "predict", files[1], directory, _export_ultralytics_checkpoints(bench.paper, bench.work)
    )
    against = "Ultralytics and ensemble-boxes"
    yield format_speed_row("`predict`, `paper`", against, kit.seconds, plain.seconds, _format_scores(fields, *files))


def time_train(bench: Bench) -> Iterator[Row]:
    options = "--size", "cpu", "--minutes", TRAINING_MINUTES, "--out", bench.work / "trained"
    seconds = bench.time_command(*RIVA, "train", bench.data, *options, tries=1).seconds
    on_val = read_run_manifest(bench.work / "trained").scores[ENSEMBLE].map50_95
    work, ratio = f"`train --minutes {TRAINING_MINUTES}`", f"{seconds / 60 / TRAINING_MINUTES:.2f}x the time"
    yield work, "its minutes", ratio, f"{seconds:.0f} against {60 * TRAINING_MINUTES}", f"mAP {on_val:.4f} on val"


def time_fuse(bench: Bench) -> Iterator[Row]:
    files, out = [bench.work / f"scattered{seed}.csv" for seed in range(3)], bench.work / "fused.csv"
    for seed, file in enumerate(files):
        inputs.scatter_predictions(inputs.select_test_cells(bench.val), inputs.ROWS, file, seed)
    kit, plain = (
        bench.time_command(*RIVA, "fuse", *files, "--out", out),
        bench.time_command(ALTERNATIVES_SCRIPT, "fuse", out, *files),
    )
    yield format_speed_row(
        "`fuse`, by points", "ensemble-boxes", kit.seconds, plain.seconds, f"3 files of {inputs.ROWS:,} rows"
    )


def _replicate_run(bench: Bench, source: Run, fields: int) -> Run:
    """A copy of a run that held out `fields` fields: its val fields under several names each."""
    run = Run(Path(tempfile.mkdtemp(dir=bench.work)))
    shutil.copytree(
        source.root, run.root, copy_function=lambda *paths: link_or_copy(*map(Path, paths)), dirs_exist_ok=True
    )
    copies = inputs.repeat_fields(bench.val, fields)
    rows = inputs.repeat_rows(read_predictions(source.get_predictions_file(ENSEMBLE)), -(-fields // len(bench.val)))
    write_submission(rows[rows[IMAGE].isin(copies.images)], run.get_predictions_file(ENSEMBLE))
    write_cells(copies.cells, run.truth_file)
    write_json(run.root / MANIFEST_FILE, read_json(run.root / MANIFEST_FILE) | {"files": {}})
    return run


def time_report(bench: Bench) -> Iterator[Row]:
    (field_counts, note), seconds = _get_field_counts(REPORT_FIELDS), []
    for field_count in field_counts:
        run, images = _replicate_run(bench, bench.best, field_count), bench.work / f"reported{field_count}"
        inputs.link_images(inputs.repeat_fields(bench.val, field_count).images, images)
        options = "--truth", run.truth_file, "--images", images, "--out", bench.work / "report.html"
        seconds.append(
            bench.time_command(*RIVA, "report", run.get_predictions_file(ENSEMBLE), *options, tries=1).seconds
        )
    yield format_growth_row("`report`", *seconds, note)


def _get_field_counts(fields: int) -> tuple[tuple[int, int], str]:
    return (fields, SCALE_FACTOR * fields), f"{SCALE_FACTOR * fields} fields against {fields}"


def time_import(bench: Bench) -> Iterator[Row]:
    (sizes, note), seconds = _get_field_counts(IMPORTED_FIELDS), []
    for fields in sizes:
        inputs.write_coco(bench.val, fields, directory := bench.work / f"coco{fields}")
        arguments = directory / "cells.json", "--images", directory / "images", "--out", bench.work / "imported"
        seconds.append(bench.time_command(*RIVA, "import", *arguments).seconds)
    yield format_growth_row("`import`, COCO", *seconds, note)


def time_compare(bench: Bench) -> Iterator[Row]:
    (sizes, note), seconds = _get_field_counts(2 * len(bench.val)), []
    for fields in sizes:
        runs = [_replicate_run(bench, run, fields).root for run in (bench.paper, bench.best)]
        seconds.append(bench.time_command(*RIVA, "compare", *runs).seconds)
    yield format_growth_row("`compare`", *seconds, note)


def time_slide(bench: Bench) -> Iterator[Row]:
    timings = []
    for size in SLIDE_SIZES:
        inputs.write_slide(bench.val, size, path := bench.work / "slide.svs")  # A small .tif would be a field.
        timings.append(
            bench.time_command(*RIVA, "predict", bench.best.root, path, "--out", bench.work / "slide.csv", tries=1)
        )
    small, large = timings
    note = (
        "{:,} x {:,} px; ".format(*SLIDE_SIZES[1])
        + f"peak memory {large.gigabytes:.2f} GB against {small.gigabytes:.2f}"
    )
    yield format_growth_row("`predict`, a whole slide", small.seconds, large.seconds, note)


def time_interval(bench: Bench) -> Iterator[Row]:
    (sizes, note), seconds = _get_field_counts(2 * len(bench.val)), []
    for fields in sizes:
        run = _replicate_run(bench, bench.best, fields)
        arguments = *RIVA, "score", run.get_predictions_file(ENSEMBLE), run.truth_file
        seconds.append(bench.time_command(*arguments, "--interval").seconds)
    yield format_growth_row(
        "`score --interval`",
        *seconds,
        f"{note}; {seconds[1] / bench.time_command(*arguments).seconds:.1f}x a plain `score`",
    )


DEFAULT_SECTIONS = (
    *(time_quick, time_kaggle, time_paper, time_train, time_fuse, time_report),
    *(time_import, time_compare, time_slide, time_interval),
)
SECTIONS = {section.__name__.removeprefix("time_"): section for section in (*DEFAULT_SECTIONS, *riva_size.SECTIONS)}


def _parse_arguments() -> argparse.Namespace:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "paper", "best"):
        parser.add_argument(name, type=resolve_path)
    help_text = "the sections to run (default: all up to interval; the others need 2 GB of inputs)"
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=list(SECTIONS)[: len(DEFAULT_SECTIONS)], help=help_text
    )
    parser.add_argument("--fields", type=int, help="predict at most this many of the val fields")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which is steadier on a busy machine")
    parser.add_argument("--kaggle-run", type=resolve_path, help="a run of Kaggle size, for the section kaggle")
    return parser.parse_args()


def _print_row(cells: Row) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    args, failed = _parse_arguments(), []
    with tempfile.TemporaryDirectory() as work:
        runs, kaggle_run = (Run(args.paper), Run(args.best)), Run(args.kaggle_run) if args.kaggle_run else None
        bench = Bench(args.data, *runs, Path(work), args.fields, args.cpu_time, kaggle_run)
        _print_row(HEADER)
        print(f"{'|---' * len(HEADER)}|")
        for name in args.only:
            try:
                for cells in SECTIONS[name](bench):
                    _print_row(cells)
            except CommandError as error:  # The other sections still run.
                print(error, file=sys.stderr)
                failed.append(name)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
