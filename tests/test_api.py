import inspect
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import riva_kit
from riva_kit import UserError, api
from riva_kit.data.images import list_images
from riva_kit.data.submission import write_submission
from riva_kit.data.tables import read_cells, read_predictions, write_cells
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.source_code import find_imported_files
from tests.runs.stub_models import install_stub_models
from tests.support import IMAGES, ROOT, VAL_CSV, make_random_case, score_with_pycocotools

PREDICTIONS, TRUTH = make_random_case(0, false_alarms=3)
FUNCTION_NAMES = ["train", "predict", "score", "fuse", "compare", "write_report"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_submission(PREDICTIONS, Path("p.csv"))
    write_cells(TRUTH, Path("t.csv"))


def test_the_import_loads_no_library_and_scoring_and_fusing_do_not_load_torch():
    code = """
import sys, riva_kit
assert "pandas" not in sys.modules and "train" in dir(riva_kit) and not hasattr(riva_kit, "missing")
from riva_kit import *
score("p.csv", "t.csv"), fuse(["p.csv", "p.csv"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_kernels_do_not_embed_the_api():
    assert "api.py" not in find_imported_files(["riva_kit.kaggle.kernel.training", "riva_kit.kaggle.kernel.inference"])


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_each_docstring_has_every_argument_the_result_and_an_example(name):
    function = getattr(riva_kit, name)
    assert re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE) == [
        *inspect.signature(function).parameters
    ]
    assert "Returns:" in function.__doc__
    assert f"riva_kit.{name}(" in function.__doc__.partition("Example:")[2]


def test_the_documented_example_runs(best_demo):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    Path("runs").mkdir()
    Path("runs/demo").symlink_to(best_demo)
    exec(example, variables := {})
    assert variables["result"].map50 > 0.3
    assert Path("report.html").is_file()
    pd.testing.assert_frame_equal(variables["prediction"].boxes, pd.read_csv("val.csv").drop(columns="id"))


def test_training_counts_its_minutes_from_the_call(monkeypatch):
    calls = []
    monkeypatch.setattr(api, "get_active_seconds", lambda: 7200.0)
    monkeypatch.setattr(api, "train_run", lambda *arguments: calls.append(arguments))
    result = riva_kit.train("data", "run", size="cpu", minutes=6, models="probe")
    ((_, recipe, _, model_names, _, _, start_time, _),) = calls
    assert (recipe.minutes, model_names, start_time) == (pytest.approx(6), ["probe"], 7200)
    assert (result.scores, repr(result)) == ({}, "run has no detector yet.")


def test_a_training_result_is_accepted_as_a_run(small_data, monkeypatch):
    install_stub_models(monkeypatch)
    settings = {"models": {"probe.enabled": False, "classifier.enabled": False}, "centre.steps": 2, "name": "stub"}
    result = riva_kit.train(str(small_data), "run", size="demo", settings=settings)
    recipe = Run(result.directory).read_recipe()
    assert (recipe.name, [*recipe.models], recipe.models["centre"].model_dump()["steps"]) == ("stub", ["centre"], 2)
    assert f"{result.scores['ensemble']:.4f}" in repr(result)
    assert any("synthetic" in caveat for caveat in result.caveats)
    prediction = riva_kit.predict(result, small_data)
    assert prediction.images == list_images(small_data / IMAGES / "test")
    assert repr(prediction) == f"Prediction: {len(prediction.boxes)} rows for 2 images"
    with pytest.raises(UserError, match="steps was 2 and is now 3"):
        riva_kit.train(small_data, "run", size="demo", settings=settings | {"centre.steps": 3})


@pytest.mark.parametrize("track", ["a", "b"])
def test_a_prediction_has_one_row_for_each_nucleus(best_demo, track):
    path = min((best_demo / "synthetic" / IMAGES / "val").iterdir())
    prediction = riva_kit.predict(best_demo / "run", [str(path)], "cells.geojson", track=track, quick=True)
    cells = read_cells(best_demo / "synthetic" / VAL_CSV)
    nuclei, cells = prediction.nuclei, cells[cells["image_filename"] == path.name]
    match_counts = (cdist(cells[["x", "y"]], nuclei[["x", "y"]]) < 15).sum(1)
    assert match_counts.max() == 1
    assert match_counts.mean() > 0.8
    assert len(nuclei) == prediction.record_count
    assert all(row[f"conf_{row['class_name']}"] == row["conf"] for row in nuclei.to_dict("records"))
    assert riva_kit.score(prediction, cells).map50 > 0.3
    assert {*riva_kit.fuse([prediction, prediction.boxes]).boxes["image_filename"]} == {path.name}


def test_files_and_tables_give_the_same_score():
    expected = score_with_pycocotools(PREDICTIONS, TRUTH)[0]
    assert riva_kit.score("p.csv", Path("t.csv")).map50_95 == pytest.approx(expected, abs=1e-4)
    result = riva_kit.score(PREDICTIONS, TRUTH, against=TRUTH.assign(conf=0.5))
    assert (result.map50_95, result.against.map50_95) == pytest.approx((expected, 1))
    assert f"{expected:.4f}" in repr(result)


def test_fuse_takes_files_and_tables_and_protects_its_output():
    result = riva_kit.fuse(["p.csv", PREDICTIONS], "fused.csv", weights=(2, 1))
    assert [*map(str, result.paths)] == ["p.csv", "predictions[1]"]
    assert len(read_predictions(Path("fused.csv"))) == len(result.boxes)
    assert f"{len(result.boxes)} rows" in repr(result)
    with Path("fused.csv").open("a") as file:
        file.write("\n")
    for out, message in [("fused.csv", "has changed since"), ("t.csv", "is not a submission"), ("p.csv", "overwrite")]:
        with pytest.raises(UserError, match=message):
            riva_kit.fuse(["p.csv", PREDICTIONS], out)
    riva_kit.fuse(["p.csv", PREDICTIONS], "fused.csv", force=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: riva_kit.train("data", "run", keep=True, force=True), "keep and force are mutually exclusive"),
        (lambda: riva_kit.train("data", "run", minutes=0), "minutes is 0"),
        (lambda: riva_kit.train("data", "run", scale=2), "Add --from RUN"),
        (lambda: riva_kit.train("data", "run", size="huge"), "size is 'huge'"),
        (lambda: riva_kit.predict("run", "a.png", track="c"), "track is 'c'"),
        (lambda: riva_kit.score(PREDICTIONS.drop(columns="conf"), TRUTH), "^predictions lacks the column conf"),
        (lambda: riva_kit.fuse(["p.csv", "p.csv"], method="mean"), "mean"),
        (lambda: riva_kit.fuse(["p.csv", "p.csv"], weights=[1, -1]), "positive"),
        (lambda: riva_kit.compare("run"), "two or more"),
        (lambda: riva_kit.write_report("p.csv", ".", "r.html", recall=90), "recall is 90"),
        (lambda: riva_kit.write_report(PREDICTIONS, ".", "t.csv"), "is not a riva-kit report"),
    ],
)
def test_invalid_arguments_raise_a_user_error(call, message):
    with pytest.raises(UserError, match=message):
        call()
