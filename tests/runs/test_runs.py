"""Finished runs: their scores, refitting them, and extending them."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

from riva_kit.data.check import load_data
from riva_kit.data.dataset import RIVA
from riva_kit.data.submission import validate_submission
from riva_kit.ensemble.calibration import create_initial_calibration
from riva_kit.models.centre import CentreConfig
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs import networks
from riva_kit.runs.finalize import fit
from riva_kit.runs.predict import Predictor
from riva_kit.runs.store.manifest import FORMAT, read_run_manifest
from riva_kit.runs.store.partitions import split_folds
from riva_kit.runs.store.run import Run
from riva_kit.utils import timing
from riva_kit.utils.files import compute_sha256, read_json, write_json
from tests.runs.stub_models import install_stub_models
from tests.support import IMAGES, QUICK_BEST, VAL_CSV, score_with_pycocotools, write_recipe


@pytest.fixture(params=["paper_demo", "best_demo"])
def demo(request):
    return request.getfixturevalue(request.param)


def test_renaming_the_images_changes_no_prediction(demo, tmp_path, riva):
    (tmp_path / "renamed").mkdir()
    (tmp_path / "original").mkdir()
    originals = sorted((demo / "synthetic" / IMAGES / "test").iterdir())[:3]
    names = {f"SCC_{9 - index} é.PNG": path for index, path in enumerate(originals)}
    for name, path in names.items():
        shutil.copy(path, tmp_path / "renamed" / name)
        shutil.copy(path, tmp_path / "original")
    riva("predict", demo / "run", tmp_path / "renamed", "--out", tmp_path / "p.csv")
    renamed = pd.read_csv(tmp_path / "p.csv").replace({name: path.name for name, path in names.items()})
    renamed = renamed.sort_values("image_filename", kind="stable", ignore_index=True)
    riva("predict", demo / "run", tmp_path / "original", "--out", tmp_path / "original.csv")
    original = pd.read_csv(tmp_path / "original.csv")
    pd.testing.assert_frame_equal(renamed.drop(columns="id"), original.drop(columns="id"), check_exact=True)


def test_the_printed_score_is_that_of_the_runs_predictions(demo, tmp_path, riva):
    riva("predict", demo / "run", demo / "synthetic" / IMAGES / "val", "--out", tmp_path / "p.csv")
    expected = score_with_pycocotools(pd.read_csv(tmp_path / "p.csv"), pd.read_csv(demo / "synthetic" / VAL_CSV))[0]
    assert read_run_manifest(demo / "run").scores["ensemble"].map50_95 == pytest.approx(expected, abs=1e-3)


def test_scoring_the_saved_predictions_reproduces_the_printed_score(demo, riva):
    directory = demo / "run/predictions"
    truth = pd.read_csv(directory / "truth.csv")
    assert set(truth.image_filename) == set(pd.read_csv(demo / "synthetic" / VAL_CSV).image_filename)
    for name, printed in read_run_manifest(demo / "run").scores.items():
        scored = json.loads(
            riva("score", Run(demo / "run").get_predictions_file(name), directory / "truth.csv", "--json")
        )
        assert scored["map50_95"] == pytest.approx(printed.map50_95, abs=1e-9)


def test_track_b_comes_from_the_same_run(demo, tmp_path, riva):
    riva("predict", demo / "run", demo / "synthetic" / IMAGES / "val", "--track", "b", "--out", tmp_path / "b.csv")
    assert not validate_submission(tmp_path / "b.csv", track="b").duplicated(["image_filename", "x", "y"]).any()
    score = json.loads(riva("score", tmp_path / "b.csv", demo / "synthetic" / VAL_CSV, "--track", "b", "--json"))
    assert score["map50"] > 0.8


def test_refitting_runs_no_network(demo, tmp_path, riva, monkeypatch):
    monkeypatch.delattr(networks, "load_weights")
    riva("refit", demo / "run", "--out", tmp_path / "again")
    assert read_run_manifest(tmp_path / "again").scores == read_run_manifest(demo / "run").scores


def test_the_papers_weights_decode_as_points_without_retraining(paper_demo, tmp_path, riva):
    command = ["refit", paper_demo / "run", "--method=points", "--set=fusion.views=1", "--out", tmp_path / "points"]
    with pytest.raises(SystemExit, match="Add --data"):
        riva(*command)
    riva(*command, "--data", paper_demo / "synthetic")
    before, after = (
        read_run_manifest(run).scores["ensemble"].map50_95 for run in (paper_demo / "run", tmp_path / "points")
    )
    assert after > before
    assert set(pd.read_csv(tmp_path / "points/predictions/ensemble.csv").width) == {100}


def test_other_detector_weights_are_scored_as_they_will_be_predicted(small_data, tmp_path, riva, monkeypatch):
    install_stub_models(monkeypatch)
    text = QUICK_BEST + '[models]\nsecond = { kind = "centre", seed = 5 }\nprobe.enabled = false\n'
    text += "classifier.enabled = false"
    riva(
        "train", small_data, "--recipe", write_recipe(tmp_path, text, "best"), "--size", "demo", "--out", tmp_path / "a"
    )
    command = ["refit", tmp_path / "a", "--set", "fusion.weights.second=50", "--out", tmp_path / "b"]
    with pytest.raises(SystemExit, match="balance between detectors needs new predictions"):
        riva(*command)
    riva(*command, "--data", small_data)
    riva("predict", tmp_path / "b", small_data / IMAGES / "val", "--out", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == (tmp_path / "b/predictions/ensemble.csv").read_text()
    assert (tmp_path / "p.csv").read_text() != (tmp_path / "a/predictions/ensemble.csv").read_text()


def test_views_come_from_the_recipe_on_a_slow_machine_and_stored_views_are_kept(
    small_data, tmp_path, riva, monkeypatch
):
    def get_views(name):
        return Predictor(tmp_path / name).ensemble.detectors["centre"][0].views

    install_stub_models(monkeypatch)
    minutes = itertools.count(0, 60)
    monkeypatch.setattr(timing, "_stopwatch", lambda: SimpleNamespace(read=lambda: next(minutes)))
    run = Run(tmp_path / "run")
    riva("train", small_data, "--size", "demo", "--model", "centre", "--set", "centre.steps=2", "--out", run.root)
    assert get_views("run") == 4
    # Release 0.4.0 stored fewer views than the recipe's when it was short of time.
    write_json(run.held_out_file, read_json(run.held_out_file) | {"views": {"centre": {"fold0": 2}}})
    manifest = read_json(run.root / "manifest.json")
    manifest["files"]["predictions/fields.json"] = compute_sha256(run.held_out_file)
    write_json(run.root / "manifest.json", manifest)
    riva("refit", run.root, "--out", tmp_path / "again")
    assert [get_views("run"), get_views("again")] == [2, 2]


def test_altered_weights_and_newer_formats_are_refused(best_demo, tmp_path, riva):
    run = shutil.copytree(best_demo / "run", tmp_path / "run")
    command = ["predict", run, best_demo / "synthetic", "--out", tmp_path / "p.csv"]
    with pytest.raises(SystemExit, match="would overwrite"):
        riva(*command[:-1], run / "manifest.json")
    with (run / "models/probe/fold0.safetensors").open("ab") as weights:
        weights.write(b"0")
    with pytest.raises(SystemExit, match="does not match the manifest's hash"):
        riva(*command)
    (run / "manifest.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(SystemExit, match="Upgrade"):
        riva(*command)


def test_a_run_grows_model_by_model_and_is_never_lost(small_data, tmp_path, riva, monkeypatch):
    install_stub_models(monkeypatch)
    run = tmp_path / "run"
    train = [
        "train",
        small_data,
        "--recipe",
        write_recipe(tmp_path, QUICK_BEST, "best"),
        "--size",
        "demo",
        "--out",
        run,
    ]
    assert "probe" not in riva(*train, "--model", "centre")
    weights_hash = compute_sha256(run / "models/centre/fold0.safetensors")
    assert "probe" in (scores := riva(*train))
    assert compute_sha256(run / "models/centre/fold0.safetensors") == weights_hash
    finished = read_run_manifest(run)
    assert riva(*train) == scores
    with monkeypatch.context() as patch:
        patch.setattr(CentreConfig, "train", None)
        with pytest.raises(TypeError):
            riva(*train, "--force", "--minutes", 3)
    assert read_run_manifest(run) == finished
    riva(*train, "--force", "--minutes", 2)
    assert read_run_manifest(run) != finished
    with pytest.raises(SystemExit, match="from another recipe"):
        riva(*train, "--recipe", "paper", "--sipakmed", "stand-in")
    with pytest.raises(SystemExit, match="holds other files"):
        riva(*train[:-1], small_data)


def test_no_fold_is_scored_by_what_it_fitted(small_data, tmp_path, riva, monkeypatch):
    """Each calibration is biased towards a different class, so a field's rows show which one scored it."""
    text = '[folds]\nparts = 3\ncover = "all"\n[models.yolo-loss]\nenabled = true\nepochs = 1\nimage_size = 64'
    recipe_file, fitted_fields = write_recipe(tmp_path, QUICK_BEST + text, "best"), []

    def fit_biased_calibration(fields, members, class_count, _):
        calibration = create_initial_calibration(members, class_count)
        calibration.classes[len(fitted_fields) - class_count] = 100
        fitted_fields.append([field.true_xy.tolist() for field in fields])
        return calibration

    install_stub_models(monkeypatch)
    monkeypatch.setattr(fit, "fit_calibration", fit_biased_calibration)
    riva("train", small_data, "--recipe", recipe_file, "--size", "demo", "--out", tmp_path / "run")
    run, data = Run(tmp_path / "run"), load_data(small_data)
    rows = pd.read_csv(run.get_predictions_file("ensemble"))
    for partition in split_folds(load_recipe(str(recipe_file), "demo"), data).values():
        assert not {*map(RIVA.get_slide, partition.train.images)} & {*map(RIVA.get_slide, partition.held_out.images)}
        for name, _, cells in partition.held_out:
            (calibration_index,) = set(rows[rows.image_filename == name]["class"])
            assert cells[["x", "y"]].to_numpy().tolist() not in fitted_fields[calibration_index]
            assert len(fitted_fields[calibration_index]) == len(partition.train)
    assert len(fitted_fields[0]) == 13  # The submitted calibration is fitted on every fold.
    scores = read_run_manifest(run.root).scores
    assert {score.on for score in scores.values()} == {"out-of-fold"}
    assert "yolo-loss" in Predictor(run.root).fusion.members.fitted
    riva("predict", run.root, small_data, "--out", tmp_path / "p.csv")
    assert validate_submission(tmp_path / "p.csv").image_filename.nunique() == 2


def test_at_cpu_size_val_is_only_scored(small_data):
    data = load_data(small_data)
    (partition,) = split_folds(load_recipe("best", "demo"), data).values()
    assert partition.train.images.keys() | partition.held_out.images.keys() == data.train.images.keys()
    (partition,) = split_folds(load_recipe("best", "cpu"), data).values()  # more folds than there are slides
    assert partition.train.images.keys() | partition.held_out.images.keys() == data.train.images.keys()
    assert len({*map(RIVA.get_slide, partition.held_out.images)}) == 1
