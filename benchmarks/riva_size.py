"""The sections of speed.py that need data of RIVA's size, and of ten times that. They run only when named."""

import contextlib
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import inputs
import pandas as pd
from timing import ALTERNATIVES_SCRIPT, RIVA, ROOT, SCALE_FACTOR, Bench, Row, format_growth_row, format_speed_row

from riva_kit.data.check import load_data
from riva_kit.data.tables import read_cells, read_predictions
from riva_kit.ensemble.members import load_member_scores, save_member_scores
from riva_kit.evaluation import metric
from riva_kit.runs.store.manifest import MANIFEST_FILE
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import read_json, write_json


def _prepare_data(bench: Bench) -> tuple[Path, Path]:
    """The two data directories. Each also holds predictions.csv, for its test fields."""
    normal, tenfold = bench.work / "usual", bench.work / "tenfold"
    if not normal.exists():
        inputs.write_data(bench.val, normal)
        inputs.repeat_data(normal, tenfold, SCALE_FACTOR)
        for data_directory, times in ((normal, 1), (tenfold, SCALE_FACTOR)):
            truth = read_cells(data_directory / "annotations/test.csv")
            inputs.scatter_predictions(truth, inputs.ROWS * times, data_directory / "predictions.csv", seed=0)
    return normal, tenfold


def time_loaders(bench: Bench) -> Iterator[Row]:
    from loaders import measure_rates

    with contextlib.redirect_stdout(sys.stderr):  # Ultralytics' caching bar
        (_, stock), *others = measure_rates(load_data(_prepare_data(bench)[0]))
    for name, rate in others:
        yield f"Loader: {name}", "Ultralytics' loader", f"{rate / stock:.1f}x as fast", "", ""


def time_score(bench: Bench) -> Iterator[Row]:
    for data_directory in _prepare_data(bench):
        files = data_directory / "predictions.csv", data_directory / "annotations/test.csv"
        kit, coco = (
            bench.time_command(*RIVA, "score", *files, "--json"),
            bench.time_command(ALTERNATIVES_SCRIPT, "score", *files),
        )
        assert abs(json.loads(" ".join(kit.output_words))["map50_95"] - float(coco.output_words[-2])) < 1e-6
        tables, started = (read_predictions(files[0]), read_cells(files[1])), time.perf_counter()
        metric.score(*tables)
        seconds, note = time.perf_counter() - started, f"{len(tables[0]):,} rows"
        yield format_speed_row("`score`", "pycocotools", kit.seconds, coco.seconds, note)
        yield format_speed_row("The metric alone", "pycocotools", seconds, float(coco.output_words[-1]), note)


def _copy_run_for_data(data: Path, source: Run, directory: Path) -> Run:
    """A run that takes its weights to be from the benchmark's data."""
    run, recipe = Run(Path(shutil.copytree(source.root, directory))), source.read_recipe()
    fingerprint = load_data(data).fingerprint
    for model in recipe.models:
        write_json(
            run.get_model_directory(model) / MANIFEST_FILE,
            read_json(run.get_model_directory(model) / MANIFEST_FILE) | {"data": fingerprint},
        )
    # Its saved predictions are marked as made with other settings, so that `refit` must run the models again.
    stale = recipe.fusion.model_copy(update={"floor": 0.5, "views": 1 + (recipe.fusion.views == 1)})
    write_json(run.recipe_file, recipe.model_copy(update={"fusion": stale}).model_dump())
    write_json(run.root / MANIFEST_FILE, read_json(run.root / MANIFEST_FILE) | {"files": {}})
    return run


def _replicate_held_out(source: Run) -> Run:
    run = Run(Path(shutil.copytree(source.root, f"{source.root}-tenfold")))
    fields = read_json(run.held_out_file)
    groups = {g: [f"copy{c}{n}" for c in range(SCALE_FACTOR) for n in names] for g, names in fields["groups"].items()}
    write_json(run.held_out_file, fields | {"groups": groups})
    for path in (run.held_out_cells_file, *run.predictions_directory.glob("models/*.csv")):
        inputs.repeat_rows(pd.read_csv(path), SCALE_FACTOR).to_csv(path, index=False)
    if run.member_scores_file.exists():
        saved = load_member_scores(run.member_scores_file)
        save_member_scores(run.member_scores_file, {group: scores * SCALE_FACTOR for group, scores in saved.items()})
    write_json(run.root / MANIFEST_FILE, read_json(run.root / MANIFEST_FILE) | {"files": {}})
    return run


def time_refit(bench: Bench) -> Iterator[Row]:
    data = _prepare_data(bench)[0]
    for name, source in (("paper", bench.paper), ("best", bench.best)):
        stale, rerun = _copy_run_for_data(data, source, bench.work / name), Run(bench.work / f"{name}-rerun")
        full_refit = bench.time_command(
            *RIVA, "refit", stale.root, "--recipe", name, "--data", data, "--out", rerun.root
        )
        kit = [
            bench.time_command(*RIVA, "refit", run.root, "--out", f"{run.root}-refitted").seconds
            for run in (rerun, _replicate_held_out(rerun))
        ]
        yield format_speed_row(f"`refit`, `{name}`", "rerunning the models", kit[0], full_refit.seconds)
        yield format_growth_row(f"`refit`, `{name}`", *kit)


def time_checks(bench: Bench) -> Iterator[Row]:
    def list_commands(data_directory: Path) -> dict[str, tuple]:
        return {
            "`check`": (*RIVA, "check", data_directory),
            "`validate`": (*RIVA, "validate", data_directory / "predictions.csv"),
            "`submit.py --dry-run`": (ROOT / "submit.py", data_directory / "predictions.csv", "--dry-run"),
        }

    for name in list_commands(bench.work):
        yield format_growth_row(
            name,
            *(
                bench.time_command(*list_commands(data_directory)[name]).seconds
                for data_directory in _prepare_data(bench)
            ),
        )


SECTIONS = time_loaders, time_score, time_refit, time_checks
