import json
import shutil
import unicodedata
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image

from riva_kit.data.agreement import align_image_names
from riva_kit.data.check import load_data
from riva_kit.data.dataset import RIVA, CellClass, Dataset, find_bethesda_class, read_dataset, write_dataset
from riva_kit.data.layout import find_images, find_sample_submission, list_images_recursively
from riva_kit.data.submission import write_submission
from riva_kit.data.tables import read_cells, read_predictions
from riva_kit.evaluation.metric import score
from riva_kit.messages import UserError
from riva_kit.runs.store.manifest import read_run_manifest
from tests.support import IMAGES, QUICK_BEST, TRAIN_CSV, VAL_CSV, make_boxes, write_recipe


def test_riva_class_ids_and_slides():
    assert RIVA.names == ["NILM", "ENDO", "INFL", "ASCUS", "LSIL", "HSIL", "ASCH", "SCC"]
    assert (RIVA.get_grade_class_ids("low"), RIVA.get_grade_class_ids("high")) == ([3, 4], [5, 6, 7])
    assert [*map(RIVA.get_slide, ["HSIL_LSIL_2_6.png", "a.png", "_1.png"])] == ["HSIL_LSIL_2", "a.png", "_1.png"]


def test_dataset_toml_round_trips(tmp_path):
    dataset = Dataset((CellClass('é "x" \\ {0} 😀', "a\nb", "high"), CellClass("b")), (64.0, 48.5), r"^(\d+)-", 0.25)
    dataset = replace(dataset, slides={'a "é".png': "b.c"})
    write_dataset(dataset, tmp_path / "dataset.toml")
    assert read_dataset(tmp_path) == dataset


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("box = 3", "box: unknown key"),
        ('classes = [{ name = "a", grade = "bad" }]', "classes.0.grade"),
        ('classes = [{ name = "a-b" }, { name = "AB" }]', "a unique name"),
        ("classes = []", "classes must not be empty"),
        ("box_size = [0, 5]", "positive"),
        ("box_size = [nan, 5]", "finite"),
        ('slide_pattern = "("', "not a regular expression"),
        ('slide_pattern = "a"', "needs a capture group"),
        ("microns_per_pixel = 0", "positive"),
        ("[", "not valid TOML"),
    ],
)
def test_an_invalid_dataset_toml_is_rejected(tmp_path, text, message):
    (tmp_path / "dataset.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path)


def rename_fields(data, format_name):
    indices = iter(range(1000))
    for split, csv_name in (("train", TRAIN_CSV), ("val", VAL_CSV)):
        names = {path.name: format_name(next(indices)) for path in sorted((data / IMAGES / split).iterdir())}
        for old, new in names.items():
            (data / IMAGES / split / old).rename(data / IMAGES / split / new)
        pd.read_csv(data / csv_name).replace(names).to_csv(data / csv_name, index=False)


@pytest.mark.parametrize("class_count", [3, 11])
def test_custom_classes_propagate_to_every_command(data_copy, tmp_path, riva, class_count):
    names = [f"type {index}" for index in range(class_count)]
    (data_copy / "dataset.toml").write_text("".join(f'[[classes]]\nname = "{name}"\n' for name in names))
    for csv_name in (TRAIN_CSV, VAL_CSV):
        cells = pd.read_csv(data_copy / csv_name)
        ids = cells.index % class_count
        cells.assign(**{"class": ids, "class_name": [names[i] for i in ids]}).to_csv(data_copy / csv_name, index=False)
    assert names[-1] in riva("check", data_copy)
    recipe_text = QUICK_BEST + "[models.yolo-transfer]\nenabled = true\nepochs = 1\nimage_size = 64"
    options = ["--recipe", write_recipe(tmp_path, recipe_text, "best"), "--size", "demo", "--sipakmed", "stand-in"]
    riva("train", data_copy, *options, "--out", run := tmp_path / "run")
    assert list(read_run_manifest(run).scores["ensemble"].per_class) == names

    val_directory, predictions_path = data_copy / IMAGES / "val", tmp_path / "p.csv"
    riva("predict", run, val_directory, "--out", predictions_path)
    assert set(pd.read_csv(predictions_path)["class"]) == set(range(class_count))
    assert "is valid" in riva("validate", predictions_path, "--images", val_directory)
    assert list(json.loads(riva("score", predictions_path, data_copy / VAL_CSV, "--json"))["per_class"]) == names
    assert (
        list(score(read_predictions(predictions_path, read_dataset(run)), read_cells(data_copy / VAL_CSV)).per_class)
        == names
    )
    riva("fuse", predictions_path, predictions_path, "--dataset", run, "--out", tmp_path / "fused.csv")
    riva(
        "report",
        predictions_path,
        "--images",
        val_directory,
        "--truth",
        data_copy / VAL_CSV,
        "--run",
        run,
        "--out",
        tmp_path / "r.html",
    )
    assert names[-1] in (tmp_path / "r.html").read_text()


def test_names_that_give_no_slides_make_each_field_a_group(data_copy, tmp_path, riva):
    rename_fields(data_copy, lambda index: f"img_{index:03}.png")
    recipe = write_recipe(tmp_path, QUICK_BEST + '[folds]\nparts = 4\ncover = "all"', "best")
    riva("train", data_copy, "--recipe", recipe, "--size", "demo", "--model", "centre", "--out", tmp_path / "run")
    truth = pd.read_csv(data_copy / TRAIN_CSV)
    x = truth.x.where(truth.image_filename < "img_005", -500)  # The predictions on the other half are misplaced.
    truth.assign(x=x, conf=0.5).to_csv(tmp_path / "half.csv", index=False)
    result = json.loads(riva("score", tmp_path / "half.csv", data_copy / TRAIN_CSV, "--interval", "--json"))
    assert result["interval_over"] == "fields"
    assert result["interval"][0] + 0.1 < result["map50_95"] < result["interval"][1] - 0.1


def test_slide_pattern_sets_the_slides_and_changes_the_fingerprint(data_copy):
    rename_fields(data_copy, lambda index: f"{index % 3}-{index}.png")
    before = load_data(data_copy)
    (data_copy / "dataset.toml").write_text("slide_pattern = '^(\\d+)-'")
    data = load_data(data_copy)
    assert {*map(data.dataset.get_slide, data.train.images)} == {"0", "1", "2"}
    assert data.fingerprint != before.fingerprint  # The folds differ, so stored weights are stale.


def write_blank_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / name)


@pytest.mark.parametrize("directory_name", ["smears", "images"])
@pytest.mark.parametrize("names", [["top.png", "a/1.png", "a/b/c/d/e/2.png"], ["contest/1.png", "b/2.png"]])
def test_images_in_subdirectories_are_found(tmp_path, directory_name, names):
    write_blank_images(tmp_path / directory_name, *names)
    assert sorted(find_images(tmp_path / directory_name).values()) == sorted(
        tmp_path / directory_name / name for name in names
    )


def test_names_that_differ_only_in_unicode_form_are_rejected(tmp_path):
    write_blank_images(tmp_path, "né.png", unicodedata.normalize("NFD", "né.png"))
    with pytest.raises(UserError, match="the same name in a CSV"):
        find_images(tmp_path)


def test_a_top_level_image_does_not_hide_the_test_images_of_a_download(data_copy):
    shutil.copy(min((data_copy / IMAGES / "val").iterdir()), data_copy / "preview.png")
    with pytest.raises(UserError, match=r"beside it preview\.png"):
        find_images(data_copy)
    assert len(find_images(data_copy, "test")) == 2


def test_one_image_can_be_predicted(small_data):
    path = min((small_data / IMAGES / "test").iterdir())
    assert (find_images(path), find_sample_submission(path)) == ({path.name: path}, None)


def test_equal_file_names_are_qualified_by_their_slide_directories(tmp_path, riva):
    write_blank_images(tmp_path / "smears", *(names := ["a/IMG_1.png", "a/IMG_2.png", "b/IMG_1.png"]))
    assert list(find_images(tmp_path / "smears")) == names
    assert [*map(RIVA.for_images(names).get_slide, names)] == ["a", "a", "b"]
    boxes = make_boxes(*[(name, 4, 4, 0.9, 0) for name in names])
    write_submission(boxes, predictions := tmp_path / "p.csv")
    boxes.drop(columns="conf").to_csv(truth := tmp_path / "t.csv")
    assert "exactly the test images" in riva("validate", predictions, "--images", tmp_path / "smears")
    result = json.loads(riva("score", predictions, truth, "--interval", "--json"))
    assert (result["map50_95"], result["interval_over"]) == (1, "slides")
    nuclei = tmp_path / "nuclei.csv"
    riva("report", predictions, "--images", tmp_path / "smears", "--nuclei", nuclei, "--out", tmp_path / "r.html")
    assert sorted(pd.read_csv(nuclei)["image_filename"]) == names


@pytest.mark.parametrize(
    ("paths", "slides"),
    [
        (["a/IMG_1.png", "a/IMG_2.png", "b/IMG_3.png"], ["a", "a", "b"]),
        (["train/p_1.png", "train/q_1.png", "val/r_1.png"], ["p", "q", "r"]),
        (["NILM/p_1.png", "NILM/q_1.png", "ASC-US/r_1.png"], ["p", "q", "r"]),
    ],
)
def test_unique_names_are_not_qualified_and_splits_and_classes_are_not_slides(tmp_path, paths, slides):
    images = {path.rpartition("/")[2]: tmp_path / path for path in paths}
    write_blank_images(tmp_path, *paths)
    assert list_images_recursively(tmp_path) == images
    assert [*map(RIVA.for_files(images).get_slide, images)] == slides


@pytest.mark.parametrize(
    ("table_names", "known_names", "expected"),
    [
        (["C:\\smears\\a\\1.png", "b/1.png"], ["a/1.png", "b/1.png"], ["a/1.png", "b/1.png"]),
        (["1.png"], ["images/val/1.png", "images/val/11.png"], ["images/val/1.png"]),
        (["b/1.png"], ["a/1.png"], ["b/1.png"]),
        (["a/1.png", "b/1.png"], ["a/1.png"], ["a/1.png", "b/1.png"]),
    ],
)
def test_name_matching_ignores_leading_directories(table_names, known_names, expected):
    table = make_boxes(*[(name, 4, 4, 0.9, 0) for name in table_names])
    assert align_image_names("p.csv", table, known_names).image_filename.tolist() == expected


@pytest.mark.parametrize(
    ("table_names", "known_names"), [(["1.png"], ["a/1.png", "b/1.png"]), (["a/1.png", "b/1.png"], ["1.png"])]
)
def test_an_ambiguous_image_name_is_rejected(table_names, known_names):
    with pytest.raises(UserError, match="could be"):
        align_image_names("p.csv", make_boxes(*[(name, 4, 4, 0.9, 0) for name in table_names]), known_names)


def test_bethesda_aliases_are_recognised():
    spellings = [
        "Negative for intraepithelial lesion",
        "asc-us",
        "ASC\u2011H",
        "Low grade SIL (LSIL)",
        "LSIL (HSIL)",
        "AGC",
    ]
    assert [*map(find_bethesda_class, spellings)] == ["NILM", "ASCUS", "ASCH", "LSIL", None, None]
