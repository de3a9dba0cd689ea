import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist

from riva_kit.data.boxes import concat_boxes
from riva_kit.data.images import list_images, read_image
from riva_kit.data.submission import sort_and_round
from riva_kit.data.synthetic import FIELD_SIZE, draw_field
from riva_kit.data.tables import read_cells, read_predictions
from riva_kit.evaluation.metric import score
from riva_kit.inference import parallel
from riva_kit.models.centre.detector import CentreDetector
from riva_kit.runs.predict import Predictor
from riva_kit.runs.store.manifest import read_run_manifest
from tests.support import IMAGES, VAL_CSV


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(
    ("core_count", "field_count", "max_pixels", "expected_threads"),
    [(2, 5, 999, 1), (6, 5, 999, 2), (8, 5, 999, 2), (8, 1, 999, 8), (4, 5, 1, 4)],
)
def test_fields_run_concurrently_unless_they_are_large(
    tmp_path, monkeypatch, set_thread_count, core_count, field_count, max_pixels, expected_threads
):
    for index in range(field_count):
        Image.new("L", (3, 3), index).save(tmp_path / f"{index}.png")
    set_thread_count(core_count)
    monkeypatch.setattr(parallel, "MAX_CONCURRENT_PIXELS", max_pixels)
    results = parallel.predict_in_parallel(
        lambda name, rgb: (name, rgb.max(), torch.get_num_threads()), list_images(tmp_path), ""
    )
    assert results == [(f"{index}.png", index, expected_threads) for index in range(field_count)]
    assert torch.get_num_threads() == core_count


def test_concurrent_and_sequential_predictions_are_equal_for_mixed_shapes(paper_demo, tmp_path, set_thread_count):
    pixels = read_image(min((paper_demo / "synthetic" / IMAGES / "val").iterdir()))
    wide = np.hstack([pixels, pixels])
    for index in range(6):
        Image.fromarray(wide.swapaxes(0, 1) if index % 2 else wide).save(tmp_path / f"{index}.bmp")
    predictor, images = Predictor(paper_demo / "run"), list_images(tmp_path)
    fusion = predictor.recipe.fusion.model_copy(update={"method": "points", "views": 1})
    predictor.recipe = predictor.recipe.model_copy(update={"fusion": fusion})
    set_thread_count(1)
    sequential = sort_and_round(
        concat_boxes(predictor.field(name, read_image(path), scale=1, stain=1) for name, path in images.items())
    )
    set_thread_count(4)
    pd.testing.assert_frame_equal(predictor.predict(images, scale=1, stain=1), sequential, check_exact=True)


def test_a_tiled_image_keeps_each_cell_once(best_demo):
    rng, fields_per_side = np.random.default_rng(5), 6
    image, cells = Image.new("RGB", (fields_per_side * FIELD_SIZE, fields_per_side * FIELD_SIZE)), []
    for left, top in FIELD_SIZE * np.array(list(np.ndindex(fields_per_side, fields_per_side))):
        field, field_cells = draw_field(rng)
        image.paste(field, (left, top))
        cells += [(x + left, y + top) for x, y, _ in field_cells]
    rows = Predictor(best_demo / "run", quick=True).field("large", np.array(image), "b", scale=1, stain=1)
    match_counts = (cdist(cells, rows[rows.conf > 0.1][["x", "y"]]) < 15).sum(1)
    assert len(cells) > 300  # far more than one field's 100 rows
    assert (match_counts == 1).mean() > 0.97
    assert match_counts.max() == 1


@pytest.fixture
def images(best_demo, tmp_path):
    return shutil.copytree(best_demo / "synthetic" / IMAGES / "test", tmp_path / "images")


@pytest.fixture
def predicted_checksums(monkeypatch):
    """The pixel sum of each image that the networks have processed."""
    checksums, run_networks = [], Predictor.run_networks
    monkeypatch.setattr(
        Predictor,
        "run_networks",
        lambda self, rgb, *args: checksums.append(rgb.sum()) or run_networks(self, rgb, *args),
    )
    return checksums


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-2000])


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (truncate_file, "SYNTHETIC_test3_7.png is not a readable image"),
        (
            lambda path: Image.open(path).save(jpeg := path.with_name("z.jpg")) or truncate_file(jpeg),
            "z.jpg is not a read",
        ),
        (lambda path: path.rename(path.with_name(os.fsdecode(b"z\xe9.png"))), "is not UTF-8"),
        (lambda path: shutil.copy(path, path.with_name(f" {path.name}")), "the same name in a CSV"),
    ],
)
def test_an_invalid_file_is_rejected_before_any_is_predicted(
    best_demo, images, tmp_path, riva, predicted_checksums, inject_fault, message
):
    inject_fault(max(images.iterdir()))
    with pytest.raises(SystemExit, match=message):
        riva("predict", best_demo / "run", images, "--out", tmp_path / "p.csv")
    assert not predicted_checksums


def test_an_interrupted_prediction_resumes(
    best_demo, images, tmp_path, riva, predicted_checksums, monkeypatch, set_thread_count
):
    command = ["predict", best_demo / "run", images, "--quick", "--out", tmp_path / "p.csv"]
    run_networks = Predictor.run_networks

    def interrupt_after_five(*arguments):
        if len(predicted_checksums) == 5:
            raise KeyboardInterrupt
        return run_networks(*arguments)

    set_thread_count(1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Predictor, "run_networks", interrupt_after_five)
        riva(*command)
    shutil.copy(max(images.iterdir()), min(images.iterdir()))  # A cached image has changed.
    riva(*command)
    checksums = [read_image(path).sum() for path in list_images(images).values()]
    assert predicted_checksums[5:] == [checksums[0], *checksums[5:]]
    expected = Predictor(best_demo / "run", quick=True).predict(list_images(images))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv").drop(columns="id"), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "p.csv"]


def test_quick_uses_one_view_and_scores_nearly_as_high(best_demo, tmp_path, riva, monkeypatch):
    views, detect_each, data = [], CentreDetector.detect_each, best_demo / "synthetic"
    monkeypatch.setattr(
        CentreDetector, "detect_each", lambda self, rgb: views.append(len(rgb)) or detect_each(self, rgb)
    )
    riva("predict", best_demo / "run", data / IMAGES / "val", "--quick", "--out", tmp_path / "p.csv")
    assert views == [1] * len(list_images(data / IMAGES / "val"))
    quick = score(read_predictions(tmp_path / "p.csv"), read_cells(data / VAL_CSV)).map50_95
    assert quick > 0.9 * read_run_manifest(best_demo / "run").scores["ensemble"].map50_95


def test_only_a_submission_is_replaced_without_force(best_demo, data_copy, tmp_path, riva):
    (data_copy / "annotations/annotations/sample_submission.csv").unlink()
    command, labels = ["predict", best_demo / "run", data_copy, "--out"], (data_copy / VAL_CSV).read_bytes()
    with pytest.raises(SystemExit, match="is not a submission"):
        riva(*command, data_copy / VAL_CSV)
    assert (data_copy / VAL_CSV).read_bytes() == labels
    (notes := tmp_path / "notes.csv").write_text("mine")
    riva(*command, notes, "--force")
    assert "2 images" in riva(*command, notes)
    other_run = shutil.copytree(best_demo / "run", tmp_path / "other")
    (link := tmp_path / "link.csv").symlink_to(min((data_copy / IMAGES / "test").iterdir()))
    for protected in (other_run / "predictions/ensemble.csv", link):
        with pytest.raises(SystemExit, match="would overwrite"):
            riva(*command, protected, "--force")
