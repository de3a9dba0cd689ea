from pathlib import Path

import pytest
from PIL import Image

from riva_kit.data import sipakmed
from riva_kit.data.check import load_data
from riva_kit.messages import UserError


@pytest.mark.parametrize(
    ("option", "is_stand_in", "directory", "kaggle_dataset"),
    [
        (None, False, None, sipakmed.KAGGLE_DATASET),
        ("stand-in", True, None, sipakmed.KAGGLE_DATASET),
        ("owner/slug", False, Path("owner/slug"), "owner/slug"),
    ],
)
def test_the_option_is_the_stand_in_a_directory_or_a_kaggle_dataset(option, is_stand_in, directory, kaggle_dataset):
    source = sipakmed.SipakmedSource(option)
    assert (source.is_stand_in, source.directory) == (is_stand_in, directory)
    assert source.get_kaggle_dataset() == kaggle_dataset


def test_a_local_path_is_not_a_kaggle_dataset():
    with pytest.raises(UserError, match="On Kaggle --sipakmed is a dataset"):
        sipakmed.SipakmedSource("/data/sipakmed").get_kaggle_dataset()


def test_uncropped_fields_are_read_with_one_box_per_nucleus(tmp_path):
    for grey_level, name in enumerate(sipakmed.CLASSES):
        directory = tmp_path / f"im_{name}" / f"im_{name}"
        (directory / "CROPPED").mkdir(parents=True)
        Image.new("L", (200, 150), grey_level).save(directory / "001.bmp")
        Image.new("L", (20, 15)).save(directory / "CROPPED/001_01.bmp")
        (directory / "001_nuc01.dat").write_text("10.5,20\r\n30.5,25\r\n20,60\r\n")
        (directory / "001_cyt01.dat").write_text("0,0\n199,149\n")
    fields = sipakmed.read_sipakmed(tmp_path)
    assert len(fields) == 5
    assert fields.cells.iloc[:, 1:].to_numpy().tolist() == [[20.5, 40, 20, 40, class_id] for class_id in range(5)]


def test_the_stand_in_keeps_every_field_and_cell(small_data, tmp_path):
    train = load_data(small_data).train
    stand_in = sipakmed.read_pretraining_fields(sipakmed.STAND_IN, None, train, tmp_path)
    assert len(stand_in) == len(train)
    assert sorted(stand_in.cells.iloc[:, 1:5].to_numpy().tolist()) == sorted(
        train.cells.iloc[:, 1:5].to_numpy().tolist()
    )


def test_missing_sipakmed_raises_an_error_with_the_download_command(small_data, tmp_path, riva):
    with pytest.raises(SystemExit, match="kaggle datasets download"):
        riva("train", small_data, "--recipe", "paper", "--size", "demo", "--out", tmp_path / "run")
    with pytest.raises(SystemExit, match="kaggle datasets download"):
        riva("dry-run", "--data", small_data, "--recipe", "paper", "--size", "demo", "--out", tmp_path / "dry")
    with pytest.raises(UserError, match="no directory im_Dyskeratotic"):
        sipakmed.read_sipakmed(small_data)
