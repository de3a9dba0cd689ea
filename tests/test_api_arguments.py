from pathlib import Path

import numpy as np
import pytest

import riva_kit
from riva_kit import UserError
from riva_kit.data.images import list_images, read_image
from riva_kit.data.tables import read_cells
from riva_kit.runs.predict import Predictor
from tests.support import IMAGES, VAL_CSV, make_random_case

PREDICTIONS, TRUTH = make_random_case(0, false_alarms=3)
IMAGE_ARRAY = np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: riva_kit.train(TRUTH, "run"), "data has the type DataFrame"),
        (lambda: riva_kit.train("data", "run", minutes="3"), "minutes is '3'"),
        (lambda: riva_kit.predict(None, "a.png"), "run has the type NoneType"),
        (lambda: riva_kit.predict("run", [IMAGE_ARRAY]), "an item of images has the type ndarray"),
        (lambda: riva_kit.predict("run", {}), "is empty"),
        (lambda: riva_kit.predict("run", "a.png", scale="2"), "not '2'"),
        (lambda: riva_kit.score(PREDICTIONS.to_numpy(), TRUTH), "predictions has the type ndarray"),
        (lambda: riva_kit.fuse(PREDICTIONS, PREDICTIONS), "out has the type DataFrame"),
        (lambda: riva_kit.compare(["run", 3]), "a run has the type int"),
        (lambda: riva_kit.write_report(PREDICTIONS, ["a.png"], "report.html"), "images has the type list"),
    ],
)
def test_a_wrong_type_raises_a_user_error(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_a_blend_is_written_to_the_home_directory_and_scored(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    blend = riva_kit.fuse([PREDICTIONS, PREDICTIONS], "~/blend.csv", method="points", weights=np.array([1, 2]))
    assert riva_kit.score(blend, TRUTH).map50_95 == pytest.approx(riva_kit.score("blend.csv", TRUTH).map50_95, abs=1e-3)
    assert not Path("~").exists()


def test_a_track_b_table_is_not_fused_as_the_first_class():
    with pytest.raises(UserError, match=r"^predictions\[1\] has only class 0"):
        riva_kit.fuse([PREDICTIONS, PREDICTIONS.assign(**{"class": 0})])


def test_a_predictor_takes_a_numpy_scale_and_only_rgb_arrays(best_demo):
    predictor, path = (
        Predictor(best_demo / "run", quick=True),
        min((best_demo / "synthetic" / IMAGES / "val").iterdir()),
    )
    rows = predictor.predict(path, scale=np.float32(1), stain=np.int64(1))
    assert len(rows) == len(predictor.field("a", read_image(path), scale=1, stain=1))
    for image in (IMAGE_ARRAY / 255, IMAGE_ARRAY[..., 0], IMAGE_ARRAY.transpose(2, 0, 1)):
        with pytest.raises(UserError, match="Give uint8 RGB"):
            predictor.field("a", image)


def test_a_prediction_is_scored_only_on_its_unseen_fields(best_demo, capsys):
    data, run = best_demo / "synthetic", best_demo / "run"
    train_path = min(list_images(data / IMAGES / "train").values())
    val_paths = sorted(list_images(data / IMAGES / "val").values())[:4]
    truth = read_cells(data / VAL_CSV)
    truth = truth[truth["image_filename"].isin([path.name for path in val_paths])]
    # The first name has a training field's pixels, and the last field is not predicted.
    images = {path.name: path for path in val_paths[:3]} | {val_paths[0].name: train_path}
    prediction = riva_kit.predict(run, images, quick=True)
    result = riva_kit.score(prediction, truth)
    # val_paths[1] shares its slide with the copy.
    tables = (table[table["image_filename"] == val_paths[2].name] for table in (prediction.boxes, truth))
    assert result.map50_95 == riva_kit.score(*tables).map50_95 > 0.3
    assert capsys.readouterr().err.count("Not scored: 1 field") == 3
    with pytest.raises(UserError, match="No annotated field is left"):
        riva_kit.score(prediction, truth[truth["image_filename"] == val_paths[0].name])
