"""Run directories of every earlier format predict, refit and grow as their own release did."""

import json

import pandas as pd
import pytest

from riva_kit.runs.store.manifest import read_run_manifest
from riva_kit.utils.files import compute_sha256
from tests.stored_runs import FIXTURES, draw_data, remove_final_files, restore_run

FIXTURE_NAMES = ["format-1-paper", "format-1-best", "format-2-best", "format-3-best"]
DEMO_KEYS = {"backbone", "start", "input_size", "image_size", "layers", "width", "scale", "batch", "learning_rate"}
DEMO_KEYS |= {"nominal_batch", "frozen_layers"}
OLD_PROBE = ["--set", "probe.lookalike_share=0", "--set", "probe.grade_smoothing=0"]  # the changelog's step


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return draw_data(tmp_path_factory.mktemp("data"))


def assert_same_predictions(path, expected_path):
    """The order of rows with nearly equal confidences depends on the CPU, so rows are matched by their values."""
    actual, expected = (pd.read_csv(file).drop(columns="id") for file in (path, expected_path))
    pairs = expected.reset_index().merge(actual, on=["image_filename", "class"], suffixes=("", "_actual"))
    for column in ("x", "y", "width", "height", "conf"):
        pairs = pairs[(pairs[column] - pairs[f"{column}_actual"]).abs() <= 2e-3]
    assert len(expected) > 20
    assert len(actual) == pytest.approx(len(expected), rel=0.02)
    assert pairs["index"].nunique() >= 0.98 * len(expected)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_an_old_run_predicts_refits_and_reports(data, tmp_path, riva, name):
    run = restore_run(name, tmp_path / "run")
    manifest = read_run_manifest(run)
    assert name.startswith(f"format-{manifest.format}-")
    assert manifest.scores["ensemble"].map50 > 0

    riva("refit", run, "--out", tmp_path / "refitted")
    assert read_run_manifest(tmp_path / "refitted").scores == manifest.scores
    for directory in (run, tmp_path / "refitted"):
        riva("predict", directory, data, "--out", tmp_path / "new.csv")
        assert_same_predictions(tmp_path / "new.csv", FIXTURES / name / "expected-test.csv")
    riva("report", tmp_path / "new.csv", "--images", data, "--run", run, "--out", tmp_path / "report.html")
    assert f"{manifest.scores['ensemble'].map50_95:.3f}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_an_old_run_that_was_killed_is_finished_with_its_weights(data, tmp_path, riva, name):
    run = restore_run(name, tmp_path / "run")
    weights = {path: compute_sha256(path) for path in run.rglob("*.safetensors")}
    models = json.loads((run / "recipe.json").read_bytes())["models"]
    remove_final_files(run)
    train = ["train", data, "--recipe", FIXTURES / name / "recipe.toml", "--size", "demo", "--out", run]
    train += [  # The demo size has other networks now.
        f"--set=models.{model}.{key}={json.dumps(settings[key])}"
        for model, settings in models.items()
        for key in DEMO_KEYS & settings.keys()
    ]
    train += OLD_PROBE if name in ("format-1-best", "format-2-best") else []
    with pytest.raises(SystemExit, match=r"trained by other code: .*\. Add --keep"):
        riva(*train)
    riva(*train, "--keep")
    assert {path: compute_sha256(path) for path in weights} == weights
    assert_same_predictions(run / "predictions/ensemble.csv", FIXTURES / name / "expected-val.csv")
