"""`riva predict` on a lab's images: another scale or stain, whole slides, and the formats other than CSV."""

import contextlib
import io
import itertools
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageFilter
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.spatial.distance import cdist

from riva_kit.cli import main
from riva_kit.data.boxes import XYWH
from riva_kit.data.check import load_data
from riva_kit.data.dataset import RIVA, TRACK_B_CLASS, CellClass, Dataset
from riva_kit.data.exporters import CocoIds, get_geojson_paths
from riva_kit.data.images import list_images, read_image
from riva_kit.data.submission import sort_and_round, validate_submission, write_submission
from riva_kit.data.synthetic import FIELD_SIZE
from riva_kit.data.tables import read_cells
from riva_kit.ensemble.members import MemberScores
from riva_kit.evaluation.metric import score
from riva_kit.inference.adjustment import Adjustment
from riva_kit.messages import UserError
from riva_kit.runs.adjuster import Adjuster, estimate_median_scale
from riva_kit.runs.predict import Predictor
from riva_kit.runs.store.run import Run
from tests.inference.pyramids import write_pyramid, write_z_stack
from tests.support import score_with_pycocotools


@pytest.fixture(scope="module")
def data(best_demo):
    return load_data(best_demo / "synthetic")


@pytest.fixture(scope="module")
def run(best_demo):
    return Run(best_demo / "run")


@pytest.fixture(scope="module")
def fields(data):
    return data.val.select(list(data.val.images)[:3])


@pytest.fixture
def predict(run, capsys):
    """Run the command, and return its stderr."""

    def run_predict(images, out, *options):
        capsys.readouterr()
        main([*map(str, ["predict", run.root, images, "--out", out, *options])])
        return capsys.readouterr().err

    return run_predict


@pytest.fixture
def training_microns(monkeypatch):
    """The run's fields have 0.5 microns per pixel."""
    read_dataset = Run.read_dataset
    monkeypatch.setattr(Run, "read_dataset", lambda run: replace(read_dataset(run), microns_per_pixel=0.5))


def write_variants(fields, directory, scale=1, stain=1):
    directory.mkdir()
    for name, path in fields.images.items():
        stained = (255 * (read_image(path) / 255) ** stain).round().astype(np.uint8)
        Image.fromarray(stained).resize([round(FIELD_SIZE * scale)] * 2).save(directory / name, compress_level=1)
    return directory


def test_images_like_the_training_fields_give_the_same_rows_as_the_predictor(run, fields, predict, tmp_path):
    stderr = predict(directory := write_variants(fields, tmp_path / "in"), tmp_path / "p.csv")
    write_submission(Predictor(run.root).predict(list_images(directory)), tmp_path / "expected.csv")
    assert (tmp_path / "p.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()
    assert "note" not in stderr


@pytest.mark.parametrize(("scale", "stain", "options"), [(0.5, 1, []), (2, 2, []), (1.5, 1, ["--scale", 1.5])])
def test_cells_are_detected_in_native_pixels(run, fields, predict, tmp_path, scale, stain, options):
    stderr = predict(write_variants(fields, tmp_path / "in", scale, stain), tmp_path / "p.csv", *options)
    rows = validate_submission(tmp_path / "p.csv")
    assert score(rows, fields.cells.assign(**fields.cells[XYWH] * scale)).map50 > 0.8
    assert rows["width"].median() == pytest.approx(100 * scale, rel=0.1)
    assert "cell size in 3 images" in stderr
    assert ("stain's density" in stderr) == (stain != 1)
    if scale < 1:
        python_rows = Predictor(run.root).predict(str(tmp_path / "in"))
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv").drop(columns="id"), python_rows)


def test_an_array_is_adjusted_like_its_file(run, fields, tmp_path):
    path, predictor = min(write_variants(fields, tmp_path / "in", 2).iterdir()), Predictor(run.root)
    rows = predictor.field(path.name, read_image(path))
    pd.testing.assert_frame_equal(sort_and_round(rows), predictor.predict(path))
    assert rows["width"].median() == pytest.approx(200, rel=0.15)
    assert predictor.predict(path, adjustments={path: Adjustment()})["width"].median() == 100


@pytest.mark.parametrize("is_cropped", [False, True])
def test_images_of_another_scale_are_adjusted_separately(run, data, tmp_path, is_cropped):
    """With `is_cropped`, all files have the same dimensions, as two objectives on one camera give."""
    paths = list(data.val.images.values())
    for index in range(3):
        mosaic = Image.fromarray(np.hstack([read_image(path) for path in paths[2 * index : 2 * index + 2]]))
        mosaic.save(tmp_path / f"native{index}.bmp")
        mosaic.resize((4 * FIELD_SIZE, 2 * FIELD_SIZE)).crop(
            (0, 0, 2 * FIELD_SIZE, FIELD_SIZE) if is_cropped else None
        ).save(tmp_path / f"{index}.bmp")
    adjustments = Adjuster(run).estimate_for_files(list_images(tmp_path).values())
    scales = [adjustments[path].scale for path in sorted(adjustments)]
    assert scales == [*[pytest.approx(2, rel=0.15)] * 3, 1, 1, 1]


def test_images_of_another_stain_are_adjusted_separately(run, fields, tmp_path):
    pale_paths = [*write_variants(fields, tmp_path / "in", stain=0.45).iterdir()]
    adjustments = Adjuster(run).estimate_for_files([*pale_paths, *fields.images.values()])
    assert [adjustments[path].stain for path in pale_paths] == [pytest.approx(0.45, rel=0.15)] * 3
    assert {adjustments[path] for path in fields.images.values()} == {Adjustment()}


@pytest.mark.parametrize(("scale", "microns", "recorded_scale"), [(2, 0.5, 1), (1, 0.25, 2), (1, 1.0, 0.5)])
def test_microns_that_the_pixels_contradict_need_a_scale(
    fields, predict, tmp_path, training_microns, scale, microns, recorded_scale
):
    (write_variants(fields, tmp_path / "in", scale) / "dataset.toml").write_text(f"microns_per_pixel = {microns}")
    with pytest.raises(SystemExit, match=f"--scale {recorded_scale} or --scale") as error:
        predict(tmp_path / "in", tmp_path / "p.csv")
    assert float(str(error.value).split()[-1].rstrip(".")) == pytest.approx(scale, rel=0.12)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_explicit_scale_overrides_microns_which_override_the_estimate(run, fields, tmp_path, training_microns):
    paths = list_images(directory := write_variants(fields, tmp_path / "in", 2, 2)).values()
    assert estimate_median_scale(run, paths) == pytest.approx(2, rel=0.1)
    assert estimate_median_scale(run, paths, 0.3) == 1.667
    assert estimate_median_scale(run, fields.images.values(), 0.51) == 1
    (directory / "dataset.toml").write_text("microns_per_pixel = 0.25")
    assert {*Adjuster(run, stain=1).estimate_for_files(paths).values()} == {Adjustment(2, 1)}
    assert {*Adjuster(run, scale=1, stain=1).estimate_for_files(paths).values()} == {Adjustment(1, 1)}


def test_a_run_without_an_estimator_changes_nothing_and_names_the_fixes(run, fields, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Run, "appearance_file", tmp_path / "none.json")
    assert estimate_median_scale(run, list_images(write_variants(fields, tmp_path / "in", 2)).values()) == 1
    stderr = capsys.readouterr().err
    assert "--scale" in stderr
    assert "riva refit" in stderr


def read_geojson_centres(geojson):
    features = json.loads(geojson.read_text())["features"]
    return np.array([np.mean(feature["geometry"]["coordinates"][0][:4], 0) for feature in features]), features


def test_an_interrupted_slide_resumes_and_has_each_cell_once(fields, predict, tmp_path, monkeypatch, training_microns):
    canvas, cells = Image.new("RGB", (2600, 1500), (237, 237, 237)), []
    for (_, path, field_cells), corner in zip(fields, [(130, 150), (642, 150), (2050, 950)], strict=True):
        canvas.paste(Image.open(path), corner)
        cells += [2 * (field_cells[["x", "y"]].to_numpy() + corner)]
    slide = write_pyramid(tmp_path / "s.svs", np.array(canvas.resize((5200, 3000))), microns=0.25)
    call_counter, run_networks = itertools.count(), Predictor.run_networks

    def interrupt_once(*arguments):
        if next(call_counter) == 3:
            raise KeyboardInterrupt
        return run_networks(*arguments)

    monkeypatch.setattr(Predictor, "run_networks", interrupt_once)
    with pytest.raises(SystemExit, match="130"):
        predict(slide, tmp_path / "cells.geojson", "--quick")
    cached_count = len([*tmp_path.glob(".*.riva-progress/*.npz")])  # Other threads may have finished their tiles.
    assert cached_count >= 3
    stderr = predict(slide, tmp_path / "cells.geojson", "--quick")
    tile_count = next(call_counter) - 1  # No tile is predicted twice.
    assert f"{tile_count} foreground tiles of 45" in stderr
    assert f"resuming: {tile_count - cached_count} tiles" in stderr
    assert tile_count < 25
    match_counts = (cdist(np.vstack(cells), read_geojson_centres(tmp_path / "cells.geojson")[0]) < 30).sum(1)
    assert match_counts.max() == 1
    assert match_counts.mean() > 0.95
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cells.geojson", "s.svs"]


def test_every_image_is_in_a_csv_even_without_detections(fields, predict, tmp_path):
    directory = write_variants(fields.select(list(fields.images)[:1]), tmp_path / "in")
    for name in ("A.svs", "z.svs"):
        write_pyramid(directory / name, np.full((600, 600, 3), 240, np.uint8))
    predict(directory, tmp_path / "p.csv")
    rows = validate_submission(tmp_path / "p.csv", list_images(directory))
    assert list(rows["image_filename"].unique()) == sorted(list_images(directory))


def test_an_export_that_was_corrected_imports_again(fields, predict, riva, tmp_path):
    predict(directory := write_variants(fields, tmp_path / "in"), export := tmp_path / "cells.geojson")
    xy, features = read_geojson_centres(export)
    assert len(features) == pytest.approx(len(fields.cells), rel=0.1)
    assert {feature["properties"]["objectType"] for feature in features} == {"detection"}
    features[1]["properties"]["classification"] = {"name": "SCC", "color": [200, 0, 0]}
    export.write_text(json.dumps({"type": "FeatureCollection", "features": features[1:]}))
    riva("import", export, "--images", directory, "--out", tmp_path / "data")
    cells = pd.concat(read_cells(path) for split in ("train", "val") for path in tmp_path.rglob(f"{split}.csv"))
    distances = cdist(xy[1:], cells[["x", "y"]])
    assert len(cells) == len(features) - 1
    assert distances.min(1).max() < 0.02
    names = [RIVA.names[class_id] for class_id in cells["class"].iloc[distances.argmin(1)]]
    assert names == [feature["properties"]["classification"]["name"] for feature in features[1:]]
    with pytest.raises(SystemExit, match="is not GeoJSON written by riva-kit"):
        predict(directory, export)


def test_a_crowded_field_keeps_more_cells_than_the_metric_counts(run, predict, tmp_path, monkeypatch):
    xy = 20.0 + 40 * np.array(list(np.ndindex(12, 12)))
    confident_scores = MemberScores(
        xy, dict.fromkeys(run.read_recipe().models, np.tile([0.993, *[0.001] * 7], (len(xy), 1)))
    )
    monkeypatch.setattr(Predictor, "run_networks", lambda *_: confident_scores)
    Image.new("RGB", (FIELD_SIZE, FIELD_SIZE)).save(tmp_path / "a.png")
    for options, name in (([], "NILM"), (["--track", "b"], "CELL")):
        predict(tmp_path / "a.png", tmp_path / "a.geojson", *options)
        classes = [
            feature["properties"]["classification"]["name"]
            for feature in read_geojson_centres(tmp_path / "a.geojson")[1]
        ]
        assert classes == [name] * 144
    predict(tmp_path / "a.png", tmp_path / "a.csv")
    predict(tmp_path / "a.png", tmp_path / "a.json")
    rows = validate_submission(tmp_path / "a.csv", {"a.png": tmp_path / "a.png"})
    assert (rows["class"] == 0).sum() == 144
    assert rows[rows["conf"] < 0.01]["class"].value_counts().max() == 100
    assert len(json.loads((tmp_path / "a.json").read_text())) == len(rows)


@pytest.fixture
def stub_one_cell(run, monkeypatch):
    """Replace the networks' output with one confident NILM cell at 100, 60 in every image that is not black."""
    scores = MemberScores(
        np.array([[100.0, 60]]), dict.fromkeys(run.read_recipe().models, np.array([[0.993, *[0.001] * 7]]))
    )
    empty = MemberScores(np.empty((0, 2)), dict.fromkeys(run.read_recipe().models, np.empty((0, 8))))
    monkeypatch.setattr(Predictor, "run_networks", lambda _, image, *__: scores if image.any() else empty)


def write_blank_images(directory, *names, color="white"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (300, 200), color).save(directory / name)
    return directory


def test_predict_accepts_files_lists_directories_and_dicts(run, stub_one_cell, tmp_path):
    write_blank_images(tmp_path, "p1/a.png", "p1/b.png", "p2/a.png")
    predictor = Predictor(str(run.root))
    for images, expected in [
        (str(tmp_path / "p1/a.png"), ["a.png"]),
        (tmp_path / "p1", ["a.png", "b.png"]),
        (str(tmp_path), ["p1/a.png", "p1/b.png", "p2/a.png"]),
        ([str(tmp_path / "p1/b.png"), tmp_path / "p2"], ["a.png", "b.png"]),
        (tmp_path.glob("*/a.png"), ["p1/a.png", "p2/a.png"]),
        ({"x": str(tmp_path / "p1/a.png")}, ["x"]),
    ]:
        assert list(predictor.predict(images)["image_filename"].unique()) == expected
    for arguments, message in [([[]], "is empty"), ([tmp_path / "no.png"], "no.png"), ([tmp_path, "c"], "track is")]:
        with pytest.raises(UserError, match=message):
            predictor.predict(*arguments)


@pytest.mark.parametrize(("out", "directory"), [("cells", "cells"), ("cells.geojson", "cells-by-image")])
def test_each_image_gets_a_geojson_that_qupath_can_parse(stub_one_cell, predict, tmp_path, out, directory):
    write_blank_images(tmp_path / "in", "a.png", "b.jpg")
    predict(write_blank_images(tmp_path / "in", "empty.png", color="black"), tmp_path / out)
    features = {path.name: read_geojson_centres(path)[1] for path in (tmp_path / directory).iterdir()}
    assert {name: len(image_features) for name, image_features in features.items()} == {
        "a.geojson": 1,
        "b.geojson": 1,
        "empty.geojson": 0,
    }
    (feature,) = features["b.geojson"]
    assert feature["geometry"] == {
        "type": "Polygon",
        "coordinates": [[[50, 10], [150, 10], [150, 110], [50, 110], [50, 10]]],
    }
    # PathClassTypeAdapter needs both keys, and MeasurementListTypeAdapter casts every value to Double.
    properties = feature["properties"]
    assert properties["classification"].keys() == {"name", "color"}
    assert [type(channel) for channel in properties["classification"]["color"]] == [int] * 3
    assert {type(value) for value in properties["measurements"].values()} == {float}
    assert properties["metadata"] == {"image_filename": "b.jpg"}
    predict(tmp_path / "in", tmp_path / out)
    (edited := tmp_path / directory / "b.geojson").write_text(edited.read_text().replace("NILM", "HSIL"))
    with pytest.raises(SystemExit, match="not replaced"):
        predict(tmp_path / "in", tmp_path / out)


def test_geojson_of_a_z_stack_names_the_sharpest_plane(fields, stub_one_cell, predict, tmp_path):
    sharp = Image.open(min(fields.images.values()))
    blurred = np.array(sharp.filter(ImageFilter.GaussianBlur(4)))
    slide = write_z_stack(tmp_path / "s.svs", [blurred, np.array(sharp), blurred])
    predict(slide, tmp_path / "s.geojson", "--scale", 1, "--stain", 1)
    assert [feature["geometry"]["plane"]["z"] for feature in read_geojson_centres(tmp_path / "s.geojson")[1]] == [1]


def test_images_with_one_stem_get_separate_geojson_files():
    assert get_geojson_paths(["a.png", "A.jpg"], Path()) == {
        "a.png": Path("a.png.geojson"),
        "A.jpg": Path("A.jpg.geojson"),
    }


def test_geojson_of_a_rotated_jpeg_is_in_the_stored_frame(stub_one_cell, predict, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # The stored left edge is the upright top, and the stored bottom its left.
    Image.new("RGB", (300, 220), "white").save(tmp_path / "a.jpg", exif=exif)
    predict(tmp_path / "a.jpg", tmp_path / "a.geojson")
    assert read_geojson_centres(tmp_path / "a.geojson")[0].tolist() == [[60, 120]]


@pytest.mark.parametrize(
    ("names", "source", "options"),
    [
        (["a b.png"], "a b.png", []),
        (["p1/a.png", "p2/a.png"], "", ["--track", "b"]),
        (["train/a.png", "test/a.png", "test_final/a.png"], "", ["--test-folder", "test_final"]),
        (["s.svs"], "", ["--scale", 1, "--quick"]),
    ],
)
def test_the_suggested_next_command_works(stub_one_cell, predict, riva, tmp_path, names, source, options):
    write_blank_images(images := tmp_path / "my images", *(name for name in names if name.endswith(".png")))
    if "s.svs" in names:
        images.mkdir()
        write_pyramid(images / "s.svs", np.full((600, 600, 3), 240, np.uint8))
    words = shlex.split(re.search("Next: .*`(.*)`", predict(images / source, tmp_path / "p.csv", *options))[1])
    riva(*words[1:])
    assert Path(words[-1]).stat().st_size


def match_categories(tmp_path, categories, used_ids=(), dataset=RIVA):
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [{"category_id": key} for key in used_ids],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content))
    return CocoIds.from_annotations(tmp_path / "coco.json", ["a.png"], dataset).categories


def test_coco_categories_are_matched_by_meaning(tmp_path):
    long_names = {
        7: "Negative for intraepithelial lesion",
        0: "cell",
        3: "High-grade squamous intraepithelial lesion (HSIL)",
        5: "ASC-US",
        2: "Squamous cell carcinoma",
    }
    assert match_categories(tmp_path, long_names) == [7, 8, 9, 5, 10, 3, 11, 2]
    assert match_categories(tmp_path, {0: "NILM", 4: "nilm"}, [4])[0] == 4
    assert match_categories(tmp_path, {9: "nucleus"}, dataset=Dataset((CellClass(TRACK_B_CLASS),))) == [9]
    with pytest.raises(UserError, match="several categories for HSIL"):
        match_categories(tmp_path, {1: "HSIL", 2: "HGSIL"})
    with pytest.raises(UserError, match="None of the categories"):
        match_categories(tmp_path, {1: "cat", 2: "dog"})


def test_coco_results_score_in_pycocotools_as_the_csv_does(run, fields, predict, tmp_path):
    ids = {name: 70 - index for index, name in enumerate(fields.images)}
    annotations = [
        {"id": index, "image_id": ids[name], "category_id": 20 - class_id, "bbox": [x - 50, y - 50, 100, 100]}
        | {"area": 1e4, "iscrowd": 0}
        for index, (name, x, y, class_id) in enumerate(fields.cells[["image_filename", "x", "y", "class"]].values, 1)
    ]
    images = [{"id": image_id, "file_name": f"smears/{name}"} for name, image_id in ids.items()]
    categories = [{"id": 20 - class_id, "name": name.lower()} for class_id, name in enumerate(RIVA.names)]
    truth = tmp_path / "truth.json"
    truth.write_text(json.dumps({"info": {}, "images": images, "categories": categories, "annotations": annotations}))
    predict(directory := write_variants(fields, tmp_path / "in"), tmp_path / "p.json", "--coco-ids", truth)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco := COCO(truth), coco.loadRes(str(tmp_path / "p.json")), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    expected = score_with_pycocotools(Predictor(run.root).predict(list_images(directory)), fields.cells)[0]
    assert evaluation.stats[0] == pytest.approx(expected)
    assert expected > 0.5
    shutil.copy(min(directory.iterdir()), directory / "other.png")
    with pytest.raises(SystemExit, match=r"does not list other\.png"):
        predict(directory, tmp_path / "p.json", "--coco-ids", truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "p.txt"], "has no supported format"),
        (["--out", "p.csv", "--scale", 40], "--scale is a ratio"),
        (["--out", "p.csv", "--coco-ids", "t.json"], "is for COCO results"),
    ],
)
def test_invalid_options_are_rejected_before_any_work(riva, options, message):
    with pytest.raises(SystemExit, match=message):
        riva("predict", "no run", "no images", *options)
