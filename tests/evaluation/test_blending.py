import re

import numpy as np
import pandas as pd
import pytest

from riva_kit.data.dataset import RIVA
from riva_kit.data.submission import sort_and_round, write_submission
from riva_kit.evaluation import blending
from riva_kit.messages import UserError
from tests.support import make_boxes, make_cells, score_with_pycocotools


def make_truth(prefix, seed, slide_count=6):
    rng = np.random.default_rng(seed)
    centres = [(x, y) for x in range(100, 1000, 150) for y in range(100, 1000, 200)]
    names = [f"{prefix}{field // 2}_{field}.png" for field in range(2 * slide_count)]
    return make_cells(*((name, x, y, rng.integers(3)) for name in names for x, y in centres))


def simulate_predictions(truth, seed, signal=1.0):
    """Return a row for each class of each cell, with position and class noise that depends on `seed`."""
    rng = np.random.default_rng(seed)
    odds = np.exp(1.5 * (signal * np.eye(3)[truth["class"]] + rng.normal(size=(len(truth), 3))))
    xy, scores = truth[["x", "y"]].to_numpy() + rng.normal(0, 3, (len(truth), 2)), odds / odds.sum(1, keepdims=True)
    rows = [
        (name, *xy[index], scores[index, class_id], class_id)
        for index, name in enumerate(truth.image_filename)
        for class_id in range(3)
    ]
    return sort_and_round(make_boxes(*rows))


VAL, TEST = make_truth("val", 0), make_truth("test", 1)


@pytest.fixture
def run_fuse(tmp_path, riva):
    """Run `riva fuse --val` on `models`, which map a truth to predictions. Returns its stdout and its rows."""

    def run(*models, truth=VAL, options=()):
        files = {split: [tmp_path / f"{split}{index}.csv" for index in range(len(models))] for split in ("test", "val")}
        for predict, test, val in zip(models, *files.values(), strict=True):
            write_submission(predict(TEST), test)
            write_submission(predict(truth), val)
        truth.to_csv(truth_path := tmp_path / "truth.csv", index=False)
        out = tmp_path / "out.csv"
        text = riva("fuse", *files["test"], "--val", *files["val"], "--truth", truth_path, *options, "--out", out)
        return text, pd.read_csv(out)

    return run


def predict_first(truth):
    return simulate_predictions(truth, 10)


def predict_second(truth):
    return simulate_predictions(truth, 11)


def parse_gain(text):
    return float(re.search(r"Gain over .*: (\S+),", text)[1])


@pytest.mark.parametrize("method", ["points", "wbf"])
def test_reported_gain_holds_on_new_fields_for_differently_scaled_files(run_fuse, method):
    text, rows = run_fuse(
        predict_first, lambda truth: predict_second(truth).eval("conf = conf ** 2 / 500"), options=["--method", method]
    )
    gain = score_with_pycocotools(rows, TEST)[0] - max(
        score_with_pycocotools(predict(TEST), TEST)[0] for predict in (predict_first, predict_second)
    )
    assert gain > 0.1
    assert parse_gain(text) == pytest.approx(gain, abs=0.04)
    assert f"{score_with_pycocotools(predict_first(VAL), VAL)[0]:.4f}" in text
    assert "12 fields, in 5 folds of whole slides" in text


UNINFORMATIVE_MODELS = {
    "random classes": lambda truth: simulate_predictions(truth, 12, signal=0),
    "shifted boxes": lambda truth: predict_second(truth).eval("x = x + 60"),
    "constant confidence": lambda truth: simulate_predictions(truth, 12).assign(conf=1.0),
    "only placeholders": lambda truth: truth.drop_duplicates("image_filename").assign(conf=1e-8, **{"class": 0}),
}


@pytest.mark.parametrize("name", UNINFORMATIVE_MODELS)
def test_uninformative_file_does_not_lower_the_score(run_fuse, name):
    _, rows = run_fuse(UNINFORMATIVE_MODELS[name], predict_first)
    assert score_with_pycocotools(rows, TEST)[0] >= score_with_pycocotools(predict_first(TEST), TEST)[0] - 1e-4


def test_blend_without_gain_returns_the_best_file(run_fuse, tmp_path):
    text, _ = run_fuse(predict_first, predict_first)
    assert parse_gain(text) == 0
    assert "written as they are" in text
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "test0.csv").read_text()


def test_no_slide_is_predicted_by_a_blend_fitted_on_it(monkeypatch):
    fitted_on, predicted = [], []
    fit, fuse = blending.fit_blend, blending.Blend.fuse

    def get_slides(*tables):
        return {*pd.concat(tables).image_filename.map(RIVA.get_slide)}

    def record_fit(tables, truth, method):
        fitted_on.append(get_slides(truth, *tables))
        return fit(tables, truth, method)

    def record_fuse(blend, tables):
        predicted.append(get_slides(*tables))
        return fuse(blend, tables)

    monkeypatch.setattr(blending, "fit_blend", record_fit)
    monkeypatch.setattr(blending.Blend, "fuse", record_fuse)
    blending.cross_validate_blend([predict_first(VAL), predict_second(VAL)], VAL, RIVA, "points")
    assert sorted(slide for fold in predicted for slide in fold) == sorted(get_slides(VAL))
    assert not any(train & held_out for train, held_out in zip(fitted_on, predicted, strict=False))


def test_track_b_files_are_scored_as_one_class(run_fuse):
    def make_detector(seed):
        return lambda truth: simulate_predictions(truth, seed).query("`class` == 0")

    text, _ = run_fuse(make_detector(1), make_detector(2))
    assert f"{score_with_pycocotools(make_detector(1)(VAL), VAL.assign(**{'class': 0}))[0]:.4f}" in text


def test_only_fields_common_to_all_files_are_scored(run_fuse):
    text, _ = run_fuse(
        predict_first, lambda truth: predict_second(truth).query("not image_filename.str.startswith('val0')")
    )
    assert "Scored on 10 fields" in text


def test_invalid_arguments_are_rejected_with_the_cause(run_fuse, riva, tmp_path):
    with pytest.raises(SystemExit, match="at least two fields"):
        run_fuse(predict_first, predict_second, truth=VAL.query("image_filename == 'val0_0.png'"))
    a, b, val, truth = (tmp_path / f"{name}.csv" for name in ("test0", "test1", "val0", "truth"))
    for options, message in [
        (["--val", val, "--truth", truth], "--val with 2 files"),
        (["--val", val, val], "give --truth"),
        (["--truth", truth], "--val with 2 files"),
        (["--val", a, b, "--truth", truth], "shares no image"),
        (["--val", val, val, "--truth", val], "holds predictions"),
    ]:
        with pytest.raises(SystemExit, match=message):
            riva("fuse", a, b, *options, "--out", tmp_path / "out.csv")
    with pytest.raises(SystemExit, match="would overwrite"):
        riva("fuse", a, b, "--val", val, val, "--truth", truth, "--out", val)


def test_fuse_files_returns_a_typed_result_and_validates_its_arguments(tmp_path):
    write_submission(predict_first(VAL), path := tmp_path / "a.csv")
    result = blending.fuse_files([path, path], RIVA, weights=[2, 1])
    assert (result.validation, blending.format_blend(result)) == (None, "")
    assert str(result) == "1080 rows for 12 images, fused by points with weights 2, 1"
    for paths, options, message in [
        ([], {}, "no file to fuse"),
        ([path], {"method": "mean"}, "method is 'mean'"),
        ([path], {"weights": []}, "one positive weight"),
        ([path], {"weights": [1], "val_paths": [path], "truth_path": path}, "conflicts with --weights"),
    ]:
        with pytest.raises(UserError, match=message):
            blending.fuse_files(paths, RIVA, **options)
