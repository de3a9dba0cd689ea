import shutil

import numpy as np
import pandas as pd
import pytest

from riva_kit.data.boxes import XYWH, count_classes, from_xyxy, to_xyxy
from riva_kit.data.check import audit_data, load_data, require_one_box_size
from riva_kit.data.dataset import DEFAULT_SLIDE_PATTERN, RIVA, Dataset, write_dataset
from riva_kit.data.fields import Fields, split_by_slide
from riva_kit.data.layout import SPLITS, Layout
from riva_kit.data.tables import read_cells
from riva_kit.evaluation.score_files import read_truth
from riva_kit.messages import UserError
from tests.support import IMAGES, TRAIN_CSV, VAL_CSV, make_random_case


@pytest.mark.parametrize("relative_path", [".", "..", "images", IMAGES, f"{IMAGES}/train", "annotations"])
def test_a_parent_or_child_directory_gives_the_same_data(small_data, relative_path):
    assert load_data((small_data / relative_path).resolve()).fingerprint == load_data(small_data).fingerprint


def test_a_layout_without_doubled_directories_gives_the_same_data(small_data, tmp_path):
    for name in ("images", "annotations"):
        shutil.copytree(small_data / name / name, tmp_path / name)
    assert load_data(tmp_path).fingerprint == load_data(small_data).fingerprint


def test_two_copies_of_the_data_are_rejected(small_data, data_copy):
    shutil.copytree(small_data, data_copy.parent / "other")
    with pytest.raises(UserError, match=r"more than one train\.csv"):
        load_data(data_copy.parent)


def test_the_sample_submission_or_a_pattern_selects_the_test_directory(data_copy):
    final_directory = data_copy / IMAGES / "test_final"
    final_directory.mkdir()
    shutil.copy(next((data_copy / IMAGES / "test").iterdir()), final_directory / "final_1.png")
    with pytest.raises(UserError, match="several test directories"):
        Layout.from_directory(data_copy).find_test_directory()
    assert Layout.from_directory(data_copy).find_test_directory("test").name == "test"
    (data_copy / "annotations/annotations/sample_submission.csv").write_text("id,image_filename\n0,final_1.png\n")
    assert Layout.from_directory(data_copy).find_test_directory() == final_directory


def test_the_audit_reports_every_invalid_file(data_copy, riva):
    missing, corrupt, *_ = sorted((data_copy / IMAGES / "train").iterdir())
    missing.unlink()
    corrupt.write_bytes(b"not an image")
    val = pd.read_csv(data_copy / VAL_CSV)
    val.loc[3, "x"] = 5000
    val.to_csv(data_copy / VAL_CSV, index=False)
    errors = "\n".join(audit_data(Layout.from_directory(data_copy)).errors)
    assert f"{missing.name} is not in" in errors
    assert f"{corrupt.name} is not a readable image" in errors
    assert "val.csv, row 5: the centre is outside" in errors
    with pytest.raises(SystemExit, match=r"errors above \(3\)"):
        riva("check", data_copy)
    with pytest.raises(SystemExit, match="lists all 3 problems"):
        riva("train", data_copy, "--size", "demo", "--out", data_copy.parent / "run")


def test_the_audit_prints_counts_and_notes(data_copy, riva):
    first = min((data_copy / IMAGES / "val").iterdir())
    shutil.copy(first, data_copy / IMAGES / "train" / f"{RIVA.get_slide(first.name)}_99.png")
    train = pd.read_csv(data_copy / TRAIN_CSV).query("class_name != 'SCC'")
    train.to_csv(data_copy / TRAIN_CSV, index=False)
    output = riva("check", data_copy)
    assert output.splitlines()[1].split()[:4] == ["train", "11", "6", str(len(train))]
    for note in (
        "the same image",
        "2 of 3 val fields repeat a train field",
        "with no cells",
        "has no SCC",
        "100 x 100",
    ):
        assert note in output
    assert len(load_data(data_copy).train) == 11


@pytest.mark.parametrize("slides", [("P1", "P2"), ("P1", "P1")], ids=["two slides", "one slide"])
@pytest.mark.parametrize("is_imported", [False, True])
def test_the_tiles_of_a_single_train_slide_count_as_one_slide(data_copy, slides, is_imported):
    slides_by_name = {}
    for row, (split, csv_name, slide) in enumerate(zip(SPLITS, (TRAIN_CSV, VAL_CSV), slides, strict=True)):
        new_names = {}
        for column, path in enumerate(sorted((data_copy / IMAGES / split).iterdir())):
            x, y = 400 * column, 400 * row
            new_names[path.name] = path.rename(path.with_name(f"{slide}_{x}_{y}_{x + 512}_{y + 512}.png")).name
        pd.read_csv(data_copy / csv_name).replace(new_names).to_csv(data_copy / csv_name, index=False)
        slides_by_name |= dict.fromkeys(new_names.values(), slide)
    if is_imported:
        write_dataset(Dataset(slide_pattern=DEFAULT_SLIDE_PATTERN, slides=slides_by_name), data_copy / "dataset.toml")
    summary = audit_data(Layout.from_directory(data_copy)).format_summary()
    assert [line.split()[:3] for line in summary.splitlines()[1:3]] == [["train", "10", "1"], ["val", "3", "1"]]
    assert ("3 of 3 val fields repeat a train field or share its slide" in summary) == (slides[0] == slides[1])


@pytest.mark.parametrize("seed", range(5))
def test_folds_partition_the_fields_by_slide(seed):
    truth = make_random_case(seed, fields=40)[1]
    fields = Fields(dict.fromkeys([*truth.image_filename, "empty_1.png"]), truth)
    folds = split_by_slide(fields, 4, RIVA)
    assert sorted(name for fold in folds for name in fold.images) == sorted(fields.images)
    assert sum(len({*map(RIVA.get_slide, fold.images)}) for fold in folds) == len({*map(RIVA.get_slide, fields.images)})
    fractions = np.array([count_classes(fold.cells["class"], 6) for fold in folds]) / count_classes(truth["class"], 6)
    assert fractions.min() > 0.1


def transform_annotations(data, transform):
    for csv_name in (TRAIN_CSV, VAL_CSV):
        transform(pd.read_csv(data / csv_name)).to_csv(data / csv_name, index=False)


def test_varying_box_sizes_are_rejected_until_box_size_is_set(data_copy, small_data, riva):
    transform_annotations(data_copy, lambda cells: cells.assign(width=70 + cells.index % 3 * 30))
    assert "the boxes vary in size" in riva("check", data_copy)
    with pytest.raises(UserError, match="vary in size") as error_info:
        require_one_box_size(load_data(data_copy))
    # A run's box size is that of its predictions, and leaves the truth as it is.
    assert read_truth(data_copy / VAL_CSV, Dataset(box_size=(100, 100)))["width"].nunique() == 3
    (data_copy / "dataset.toml").write_text(str(error_info.value).split("`")[1])
    require_one_box_size(fixed := load_data(data_copy))
    expected = read_cells(small_data / VAL_CSV)
    pd.testing.assert_frame_equal(fixed.val.cells, expected)
    pd.testing.assert_frame_equal(read_truth(data_copy / VAL_CSV, RIVA), expected)


def test_clipped_and_rounded_boxes_have_one_size(data_copy, riva):
    def clip_and_round(cells):
        xyxy = to_xyxy(cells[XYWH].to_numpy() * [1, 1, 2.005, 2.005]).clip(0, 512).round()
        return cells.assign(**dict(zip(XYWH, from_xyxy(xyxy).T, strict=True)))

    transform_annotations(data_copy, clip_and_round)
    assert (load_data(data_copy).train.cells["width"] < 190).mean() > 0.1
    require_one_box_size(load_data(data_copy))
    assert "vary" not in riva("check", data_copy)


def test_the_audit_reports_near_duplicate_annotations(data_copy, riva):
    assert "very near another" not in riva("check", data_copy)
    transform_annotations(data_copy, lambda cells: pd.concat([cells, cells[:2].assign(x=cells.x[:2] - 5)]))
    assert "train.csv has 4 cells very near another, in row 2, 3" in riva("check", data_copy)
