"""The runs are assembled from tables, so no model trains."""

import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from PIL import Image

import riva_kit
from riva_kit.data.dataset import RIVA, CellClass, write_dataset
from riva_kit.data.submission import write_submission
from riva_kit.data.tables import write_cells
from riva_kit.evaluation.metric import score
from riva_kit.recipes.loader import load_recipe
from riva_kit.report.models import read_model_results
from riva_kit.report.plots import _get_panel_columns
from riva_kit.runs.store.manifest import ModelManifest, RunManifest, StoredScore, read_run_manifest
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import read_json, write_json
from tests.support import make_random_case, score_with_pycocotools

PREDICTIONS, TRUTH = make_random_case(0, fields=12, false_alarms=3)
PERFECT = TRUTH.assign(conf=0.9)
LOG_ENTRY = {"stage": "training", "step": 1, "loss": 3.0, "learning_rate": 0.1}


def make_run(root, predictions=PREDICTIONS, truth=TRUTH, dataset=RIVA, version=2, history=(), **centre_settings):
    """Without `predictions`, it is a run that trained on every field."""
    run, recipe = Run(root), load_recipe("best", "cpu").model_dump(mode="json")
    recipe["models"]["centre"] |= centre_settings
    write_json(run.recipe_file, recipe)
    for name in recipe["models"]:
        details = {"steps": 600, "seconds": 120, "box_size": [100, 100]}
        details |= {"history": history, "usage": {"steps_per_second": 6.25}} if version == 2 else {}
        write_json(run.get_model_directory(name) / "fold0.json", details)
        (run.get_model_directory(name) / "fold0.safetensors").write_bytes(bytes(500_000))
        manifest = ModelManifest(format=version, folds=["fold0"], seconds=120, data="0123456789")
        manifest.write(run.get_model_directory(name), [])
    if version == 2:
        write_dataset(replace(dataset, box_size=(100, 100)), run.dataset_file)
    scores = {}
    if predictions is not None:
        write_submission(predictions, run.get_predictions_file("ensemble"))
        write_cells(truth, run.truth_file)
        scores["ensemble"] = StoredScore(**asdict(score(predictions, truth)), on="val")
    RunManifest(format=version, recipe="best", scores=scores).write(root, [run.recipe_file])
    return root


def get_row(text, name):
    return re.split(r"  +", re.search(rf"^  {re.escape(name)}  +(.*)", text, re.MULTILINE)[1])


def select_slides(table, slides):
    return table[table.image_filename.str.match(f"slide[{slides}]")]


def test_runs_are_compared_on_the_fields_that_all_held_out(tmp_path, riva):
    old = make_run(
        tmp_path / "old", select_slides(PREDICTIONS, "0-3"), version=1
    )  # Its truth has other fields' cells too.
    make_run(tmp_path / "dry/run", select_slides(PERFECT, "1-5"), select_slides(TRUTH, "1-5"), scale=0.8)
    text = riva("compare", old, tmp_path / "dry")
    assert get_row(text, "centre.scale") == [f"{read_json(old / 'recipe.json')['models']['centre']['scale']}", "0.8"]
    assert "centre.batch" not in text
    assert (get_row(text, "total minutes"), get_row(text, "total MB")) == (["6", "6"], ["1.5", "1.5"])
    assert (get_row(text, "centre: steps"), get_row(text, "centre: steps per second")) == (
        ["600", "600"],
        ["5", "6.25"],
    )

    expected = score_with_pycocotools(select_slides(PREDICTIONS, "1-3"), select_slides(TRUTH, "1-3"))[0]
    assert "On 6 fields that all held out" in text
    assert get_row(text, "mAP50-95") == [f"{expected:.4f}", "1.0000"]
    low, high = map(float, get_row(text, "95% interval")[0].split(" to "))
    assert f"{1 - expected:+.4f}, 95% interval {1 - high:+.4f} to {1 - low:+.4f}; better in 100%" in text


def test_the_api_returns_the_compared_values(tmp_path):
    base, perfect = str(make_run(tmp_path / "a")), str(make_run(tmp_path / "b", PERFECT, scale=0.8))
    comparison = riva_kit.compare([base, Path(perfect)])
    expected = score_with_pycocotools(PREDICTIONS, TRUTH)[0]
    assert comparison.settings[perfect] == {"centre.scale": "0.8"}
    assert comparison.costs[base]["total minutes"] == 6
    assert comparison.scores[base].map50_95 == pytest.approx(expected)
    assert {name: gain.value for name, gain in comparison.gains.items()} == {perfect: pytest.approx(1 - expected)}
    assert get_row(repr(comparison), "mAP50-95") == [f"{expected:.4f}", "1.0000"]


def test_the_intervals_are_paired_and_torch_is_not_imported(tmp_path):
    runs = [make_run(tmp_path / name) for name in "ab"]
    words = [sys.executable, "-X", "importtime", "-m", "riva_kit", "compare", *runs]
    process = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "The recipes and the data are the same." in process.stdout
    assert "+0.0000, 95% interval +0.0000 to +0.0000" in process.stdout
    assert "torch" not in re.findall(r"\| +(\w+)", process.stderr)


def test_views_that_an_old_run_lowered_are_named_as_the_difference(tmp_path, riva):
    runs = [make_run(tmp_path / name, None) for name in "ab"]
    views = {name: {"fold0": 2} for name in ("centre", "probe", "classifier")} | {"centre": {"fold0": 1}}
    write_json(Run(runs[1]).held_out_file, {"groups": {}, "views": views})
    assert get_row(riva("compare", *runs), "centre.views used") == ["2", "1"]


INCOMPARABLE = {
    "no field was held out by all": {"predictions": select_slides(PREDICTIONS, "3-5")},
    "different labels for slide0_0.png": {"truth": TRUTH[1:]},
    "different classes": {"dataset": replace(RIVA, classes=tuple(CellClass(name) for name in "ABCDEFGH"))},
    "fewer than two of the runs have held-out fields": {"predictions": None},
}


@pytest.mark.parametrize("reason", INCOMPARABLE)
def test_incomparable_scores_are_omitted_with_the_reason(tmp_path, riva, reason):
    runs = make_run(tmp_path / "a", select_slides(PREDICTIONS, "0-2")), make_run(tmp_path / "b", **INCOMPARABLE[reason])
    text = riva("compare", *runs)
    assert re.search(f"The scores are not compared: .*{reason}", text)
    assert "interval" not in text
    assert get_row(text, "total minutes") == ["6", "6"]


def test_a_run_without_a_score_leaves_the_others_compared(tmp_path, riva):
    one_field = PERFECT[PERFECT.image_filename == "slide0_0.png"]
    text = riva(
        "compare", make_run(tmp_path / "a", None), make_run(tmp_path / "b"), make_run(tmp_path / "c", one_field)
    )
    assert get_row(text, "mAP50-95")[1:] == ["1.0000"]
    assert "There is no interval" in text


def test_anything_but_two_or_more_distinct_runs_is_rejected(tmp_path, riva):
    run = make_run(tmp_path / "a")
    for other_runs, message in [
        ([], "two or more"),
        ([run], "each of them once"),
        ([tmp_path], "unfinished or not a run"),
        ([run / "models/centre"], "is not a run"),
    ]:
        with pytest.raises(SystemExit, match=message):
            riva("compare", run, *other_runs)


@pytest.mark.parametrize(
    ("recorded", "panels"),
    [
        ({}, {"Loss": 3, "Learning rate": 0.1}),
        (
            {"terms": {"heat": 2.0, "$offset": 1.0}, "steps_per_second": 7.0},
            {"Loss": 3, "heat term": 2, "$offset term": 1, "Learning rate": 0.1, "Steps a second": 7},
        ),
    ],
)
def test_the_report_draws_the_terms_that_a_run_recorded_even_without_a_score(tmp_path, riva, recorded, panels):
    root = make_run(tmp_path / "run", None, history=[LOG_ENTRY, LOG_ENTRY | {"step": 2} | recorded])
    history = read_model_results(Run(root), read_run_manifest(root), None).histories["centre"]
    assert {label.replace("\n", " "): value for label, value in _get_panel_columns(history).iloc[1].items()} == panels
    write_submission(PREDICTIONS[PREDICTIONS.image_filename == "slide0_0.png"], file := tmp_path / "p.csv")
    Image.new("RGB", (64, 64)).save(tmp_path / "slide0_0.png")
    riva("report", file, "--images", tmp_path, "--run", root, "--out", page := tmp_path / "r.html")
    assert "Loss and learning rate of centre" in page.read_text()
    assert "they have no scores" in page.read_text()
