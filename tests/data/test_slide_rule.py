"""Slide inference from paths, and the split of an import. The expected slides are literals, not computed."""

import hashlib
import itertools
import os
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from riva_kit.cli import main
from riva_kit.data.check import load_data
from riva_kit.data.dataset import DEFAULT_SLIDE_PATTERN, RIVA, Dataset, read_dataset
from riva_kit.data.slides import find_split
from riva_kit.evaluation.thresholds import PredictedFields
from riva_kit.report.content import Report
from riva_kit.utils.files import read_json, write_json
from riva_kit.utils.output_directory import LEDGER_FILE
from tests.support import ROOT, make_boxes, make_command_line, read_contents


def make_hash(*values):
    return hashlib.md5(repr(values).encode()).hexdigest()


def infer_slides(names, dataset=RIVA):
    return [*map(dataset.for_images(names).get_slide, names)]


NAME_FORMATS = {
    "Roboflow": "{stem}_png.rf.{hash}.jpg",
    "Roboflow, exported twice": "{stem}_png.rf.{hash}_jpg.rf.{hash}.jpg",
    "Roboflow after Label Studio": "{hash:.8}-{stem}_jpg.rf.{hash}.jpg",
    "Label Studio": "{hash:.8}-{stem}.png",
    "Label Studio's YOLO export": "{hash:.8}__{stem}.png",
    "UUID prefix": "{hash:.8}-0a1b-4c2d-8e3f-0123456789ab_{stem}.png",
    "hash suffix": "{stem}_{hash}.png",
    "SAHI": "{stem}_{x}_{y}_{right}_{bottom}.png",
    "SAHI with an index": "{stem}_{index}_{x}_{y}_{right}_{bottom}.png",
    "position and size": "{stem}_{x}_{y}_300_300.png",
    "position": "{stem}_{x}_{y}.png",
    "position, then Roboflow": "{stem}_{x}_{y}_png.rf.{hash}.jpg",
    "grid indexes": "{stem}_{row}_{column}.png",
    "QuPath": "{stem} [d=1.5,x={x},y={y},w=300,h=300].tif",
    "QuPath with a suffix": "{stem}.svs [x={x},y={y},w=300,h=300].tif",
    "axes": "{stem}_x{x}_y{y}.png",
    "axes without a separator": "{stem}-x{x}y{y}.png",
    "rows and columns": "{stem}_row{row}_col{column}.png",
    "DOTA": "{stem}__300__{x}___{y}.jpg",
    "tile indexes": "{stem}_tile_{row}_{column}.png",
}
SOURCE_SLIDES = [
    {"P1_1": "P1", "P1_2": "P1", "P2_1": "P2"},
    {"LSIL_45_3": "LSIL_45", "LSIL_45_4": "LSIL_45", "LSIL_46_3": "LSIL_46"},
    {"P1": "P1", "P2": "P2"},
    {"slide_1": "slide_1", "slide_2": "slide_2"},
    {"IMG_1": "IMG_1", "IMG_2": "IMG_2", "DSC_1": "DSC_1"},
]


@pytest.mark.parametrize("source_slides", SOURCE_SLIDES, ids="+".join)
@pytest.mark.parametrize("name_format", NAME_FORMATS.values(), ids=NAME_FORMATS)
def test_tool_prefixes_and_suffixes_are_not_part_of_the_slide(name_format, source_slides):
    expected = {}
    for (index, stem), row, column in itertools.product(enumerate(source_slides), range(2), range(2)):
        x, y = 100 * column, 100 * row
        values = {"x": x, "y": y, "right": x + 300, "bottom": y + 300, "row": row, "column": column, "index": index}
        expected[name_format.format(stem=stem, hash=make_hash(stem, x, y), **values)] = source_slides[stem]
    assert infer_slides([*expected]) == [*expected.values()]


@pytest.mark.parametrize(
    "names",
    [
        [
            f"{label}_{slide}_{field}.png"
            for label in ("LSIL", "HSIL_LSIL")
            for slide in (2, 145)
            for field in (1, 2, 9)
        ],
        [f"{label}_{slide}_{field}.png" for label in ("NILM", "SCC") for slide in (0, 1) for field in (0, 1)],
        [f"ASCUS_{slide}_patch{field:02}.png" for slide in (1, 2) for field in (1, 2)],
        [f"CRIC_{number // 4}_{number + 1}.jpg" for number in range(400)],
        ["CRIC_1_5.jpg", "CRIC_99_400.jpg"],
        [f"{date}-smear_{field}.png" for date in (20240101, 20240202) for field in (1, 2)],
        [f"smear_2024_05_{day}_10_45_{second}.png" for day in (11, 12) for second in (33, 59)],
    ],
    ids=["RIVA", "RIVA from 0", "RIVA's test", "CRIC", "sparse CRIC", "date prefix", "timestamp"],
)
def test_other_names_keep_the_slide_before_their_last_underscore(names):
    assert infer_slides(names) == [name.rpartition("_")[0] for name in names]
    assert RIVA.for_training(names, []) == Dataset(slide_pattern=DEFAULT_SLIDE_PATTERN)


def test_training_infers_slides_unless_a_pattern_is_stated():
    names = [f"P{slide}_{field}_png.rf.{make_hash(slide, field)}.jpg" for slide in (1, 2, 3) for field in (1, 2)]
    inferred = RIVA.for_training(names[:4], names[4:])
    assert [*map(inferred.get_slide, names)] == ["P1", "P1", "P2", "P2", "P3", "P3"]
    stored = Dataset(slide_pattern=DEFAULT_SLIDE_PATTERN)  # as in every import and run of 0.4.0
    assert stored.for_training(names[:4], names[4:]) == stored


def test_a_report_groups_fields_by_their_patients_directories(tmp_path):
    paths = {f"IMG_{number}.png": tmp_path / patient / f"IMG_{number}.png" for number, patient in enumerate("aab")}
    for path in paths.values():
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (64, 64)).save(path)
    review = Report("", PredictedFields(RIVA, make_boxes(*[(name, 30, 30, 0.9, 5) for name in paths]), None), paths)
    assert {slide.name: slide.fields for slide in review.slides} == {
        "a": ["IMG_0.png", "IMG_1.png"],
        "b": ["IMG_2.png"],
    }


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("Valid/images", "val"),
        ("annotations/instances_val2017.json", "val"),
        ("obj_train_data", "train"),
        ("images\\test_final", "test"),
        ("Test smear", None),
        ("valerie", None),
    ],
)
def test_find_split(path, expected):
    assert find_split(path) == expected


@pytest.fixture
def import_images(tmp_path):
    """Import images with one cell each into tmp_path/out. Returns each split's file names."""

    def run_import(paths, *options, label="NILM"):
        for path in paths:
            (tmp_path / "smears" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (64, 64), f"#{make_hash(path):.6}").save(tmp_path / "smears" / path)
        pd.DataFrame({"file": paths, "x": 30, "y": 30, "label": label}).to_csv(tmp_path / "cells.csv", index=False)
        arguments = [tmp_path / "cells.csv", "--images", tmp_path / "smears", "--out", tmp_path / "out", *options]
        main(["import", *map(str, arguments)])
        return {
            split.name: sorted(path.name for path in split.iterdir()) for split in (tmp_path / "out/images").iterdir()
        }

    return run_import


def list_paths(**slides):
    return [f"{split}/{slide}_{field}.png" for split, names in slides.items() for slide in names for field in (1, 2)]


def get_slides(splits):
    return {split: "".join(sorted({name[0] for name in names})) for split, names in splits.items()}


def test_an_import_keeps_augmented_copies_and_their_slide_together(import_images, tmp_path):
    stems = ["P1_1", "P1_1", "P1_2", "P2_1", "P2_2", "P3_1", "P3_2"]
    splits = import_images([f"train/{stem}_png.rf.{make_hash(index)}.jpg" for index, stem in enumerate(stems)])
    get_slide = load_data(tmp_path / "out").dataset.get_slide
    assert sorted(slide for names in splits.values() for slide in {*map(get_slide, names)}) == ["P1", "P2", "P3"]


@pytest.mark.parametrize(
    ("name_format", "expected"),
    [
        ("P7_{}.png", ["P7"] * 5),
        ("P7_{}00_0_600_300.png", ["P7"] * 5),
        ("IMG_{}.png", [f"IMG_{n}.png" for n in range(5)]),
    ],
)
def test_a_single_slide_is_recorded_and_still_split(import_images, tmp_path, name_format, expected):
    names = [*map(name_format.format, range(5))]
    assert len(import_images(names)["val"]) == 1
    assert [*map(read_dataset(tmp_path / "out").get_slide, names)] == expected


def test_a_sources_three_splits_are_kept(import_images, tmp_path):
    splits = import_images(list_paths(train="ab", valid="cde", test="f"))
    assert get_slides(splits) == {"train": "ab", "val": "cde", "test": "f"}
    assert pd.read_csv(tmp_path / "out/annotations/test.csv").image_filename.tolist() == ["f_1.png", "f_2.png"]


def test_a_missing_val_split_is_taken_from_train(import_images):
    slides = get_slides(import_images(list_paths(train="abcde", test="f")))
    assert (len(slides["train"]), len(slides["val"]), slides["test"]) == (4, 1, "f")


def test_only_a_slide_that_spans_the_sources_splits_moves(import_images, capsys):
    splits = import_images([*list_paths(train="abc", valid="de", test="f"), "valid/a_3.png", "test/b_3.png"])
    assert get_slides(splits) == {"train": "abc", "val": "de", "test": "f"}
    assert capsys.readouterr().err.count("the source's split divides 2 slides (a, b)") == 1


def test_a_test_split_is_used_if_training_has_too_few_slides_without_it(import_images):
    assert sorted(get_slides(import_images(list_paths(train="a", test="b"))).values()) == ["a", "b"]


@pytest.mark.parametrize("path_format", ["{slide}_{field}.png", "{slide}/IMG_{field}.png"])
def test_added_slides_do_not_change_the_split_of_earlier_slides(import_images, path_format):
    def import_slides(slides):
        paths = [path_format.format(slide=slide, field=field) for slide in slides for field in (1, 2)]
        return get_slides(import_images(paths))

    before, after = import_slides("vwxyz"), import_slides("abcdefghijvwxyz")
    assert all({*before[split]} < {*after[split]} for split in ("train", "val"))
    assert len(after["val"]) == 3


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("has_hashes", [True, False], ids=["ledger", "ledger of 0.4.0"])
@pytest.mark.parametrize(("name", "old", "new"), [("annotations/train.csv", "30", "31"), ("dataset.toml", "100", "64")])
def test_a_correction_is_replaced_only_with_force(import_images, tmp_path, name, old, new, has_hashes):
    output_directory, paths = tmp_path / "out", list_paths(smears="abc")
    import_images(paths)
    original = (output_directory / name).read_bytes()
    replace_text(output_directory / name, old, new)
    if not has_hashes:
        write_json(
            output_directory / LEDGER_FILE,
            {key: read_json(output_directory / LEDGER_FILE)[key] for key in ("holds", "files")},
        )
        os.utime(output_directory / name, ns=(0, (output_directory / LEDGER_FILE).stat().st_mtime_ns + 10**9))
    edited = read_contents(output_directory / "annotations"), (output_directory / "dataset.toml").read_bytes()
    for _ in range(2):
        with pytest.raises(SystemExit, match=rf"edits to \S+{Path(name).name}\. .* --force"):
            import_images(paths)
    assert (read_contents(output_directory / "annotations"), (output_directory / "dataset.toml").read_bytes()) == edited
    import_images(paths, "--force")
    assert (output_directory / name).read_bytes() == original


def test_an_edited_grade_is_kept_without_force(import_images, tmp_path):
    import_images(list_paths(smears="abc"), label="lesion")
    replace_text(tmp_path / "out/dataset.toml", '"normal"', '"high"')
    import_images(list_paths(smears="abcd"), "--box-size", 40, label="lesion")
    dataset = read_dataset(tmp_path / "out")
    assert (dataset.classes[0].grade, dataset.box_size) == ("high", (40, 40))


def test_an_accented_class_is_imported_in_an_ascii_locale(import_images, tmp_path):
    import_images(list_paths(smears="ab"), label="c\u00e9lula")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = ["import", tmp_path / "cells.csv", "--images", tmp_path / "smears", "--out", tmp_path / "ascii"]
    result = subprocess.run(make_command_line(*arguments), cwd=ROOT, env=environment, capture_output=True, check=True)
    assert rb"c\xe9lula" in result.stdout
    assert load_data(tmp_path / "ascii").dataset.names == ["c\u00e9lula"]


def test_an_imported_formula_stays_text_and_reads_back(import_images, tmp_path):
    import_images(["=a_1.png", "=b_1.png"], label="=1+1")
    row = pd.read_csv(tmp_path / "out/annotations/train.csv").iloc[0]
    assert (row.image_filename[:2], row.class_name) == ("'=", "'=1+1")
    data = load_data(tmp_path / "out")
    assert (data.dataset.names, [*data.train.cells.image_filename]) == (["=1+1"], [*data.train.images])
