"""Extra data, pseudo-labels, --final and --from: what each fold trains on, and what it is scored on."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from riva_kit.cli import main
from riva_kit.data.check import load_data
from riva_kit.data.images import read_image
from riva_kit.data.synthetic import draw_competition
from riva_kit.kaggle.dry_run import pipeline as dry_run
from riva_kit.models.centre import CentreConfig
from riva_kit.runs.store.run import Run
from riva_kit.runs.train import training_fields
from riva_kit.training.weights import load_weights
from riva_kit.utils.files import read_json
from tests.kaggle.executors import run_in_process
from tests.runs.test_scored_fields import skip_appearance_fit  # noqa: F401
from tests.support import IMAGES, QUICK_BEST, TRAIN_CSV, VAL_CSV, write_recipe

CENTRE_ONLY = QUICK_BEST + "[models.classifier]\nenabled = false\n[models.probe]\nenabled = false\n"
CUSTOM_CLASSES = "".join(f'[[classes]]\nname = "{name}"\n' for name in ("fine", "odd"))


@pytest.fixture
def jobs(monkeypatch):
    """The job of each training of a centre detector."""
    recorded_jobs, train = [], CentreConfig.train

    def record_job(config, job):
        pixels = {name: read_image(path) for name, path in job.train.images.items()}
        recorded_jobs.append(SimpleNamespace(**vars(job), pixels=pixels))
        return train(config, job)

    monkeypatch.setattr(CentreConfig, "train", record_job)
    return recorded_jobs


@pytest.fixture
def train(riva, tmp_path):
    def run_training(data, text="", *options):
        recipe = write_recipe(tmp_path, CENTRE_ONLY + text, "best")
        return riva("train", data, "--recipe", recipe, "--size", "demo", *options, "--out", tmp_path / "run")

    return run_training


@pytest.fixture
def lab(tmp_path):
    """Other fields, on other slides, with two custom classes."""
    directory = draw_competition(tmp_path / "lab", {"train": 6, "val": 2, "test": 1}, seed=5)
    for image in list(directory.rglob("*.png")):
        image.rename(image.with_name(f"lab{image.name}"))
    for table in (directory / TRAIN_CSV, directory / VAL_CSV):
        cells = pd.read_csv(table).drop(columns="class_name")
        cells = cells.assign(image_filename="lab" + cells.image_filename, **{"class": cells["class"] % 2})
        cells.to_csv(table, index=False)
    (directory / "dataset.toml").write_text(CUSTOM_CLASSES)
    return directory


@pytest.fixture
def base_run(small_data, build_once, tmp_path):
    recipe = write_recipe(tmp_path, QUICK_BEST + "[models.probe]\nenabled = false\n", "best")
    command = ["train", str(small_data), "--recipe", str(recipe), "--size", "demo", "--out"]
    return build_once("base run with a classifier", lambda directory: main([*command, str(directory)]))


EXTRA = '[extra.lab]\nfolder = "lab"\nscale = 2\nclasses = { fine = "NILM", odd = "HSIL" }\n'


def test_extra_fields_train_in_the_datas_classes_and_scale_and_are_never_scored(small_data, lab, train, jobs, tmp_path):
    train(small_data, EXTRA)
    extra, (job,) = load_data(lab), jobs
    expected = pd.concat([extra.train.cells, extra.val.cells])
    added = job.train.cells[job.train.cells.image_filename.str.startswith("lab:")]
    np.testing.assert_allclose(added[["x", "y"]], expected[["x", "y"]] / 2)
    assert added["class"].tolist() == expected["class"].map({0: 0, 1: 5}).tolist()
    assert job.pixels[added.image_filename.iloc[0]].shape == (256, 256, 3)
    held_out = {name for names in Run(tmp_path / "run").read_held_out().groups.values() for name in names}
    assert held_out and not any("lab" in name for name in held_out)

    with pytest.raises(SystemExit, match=r"extra\.lab\.scale was 2\.0 and is now 1\.0"):
        train(small_data, EXTRA, "--set", "extra.lab.scale=1")
    pd.read_csv(lab / VAL_CSV)[1:].to_csv(lab / VAL_CSV, index=False)
    with pytest.raises(SystemExit, match="the extra data"):
        train(small_data, EXTRA)


@pytest.mark.parametrize(
    ("classes", "message"), [('{ fine = "NILM" }', "has cells of odd"), ('{ od = "NILM" }', "names od, but")]
)
def test_an_extra_class_must_map_to_a_known_class(small_data, lab, train, classes, message):
    with pytest.raises(SystemExit, match=message):
        train(small_data, f'[extra.lab]\nfolder = "lab"\nclasses = {classes}\n')


def test_copies_of_held_out_fields_do_not_train_under_any_name(small_data, data_copy, train, jobs, tmp_path):
    cells = pd.read_csv(data_copy / VAL_CSV)
    cells.assign(image_filename="other" + cells.image_filename).to_csv(data_copy / VAL_CSV, index=False)
    for image in list((data_copy / IMAGES / "val").iterdir()):
        image.rename(image.with_name(f"other{image.name}"))
    train(small_data, '[extra.same]\nfolder = "data"\n')
    main_names = [name for name in jobs[0].train.images if ":" not in name]
    assert sorted(jobs[0].train.images) == sorted([*main_names, *(f"same:{name}" for name in main_names)])


def test_a_folds_pseudo_labels_come_from_that_folds_models_alone(small_data, train, jobs, monkeypatch, tmp_path):
    teachers, create = [], training_fields.create_pseudo_labels
    monkeypatch.setattr(
        training_fields, "create_pseudo_labels", lambda *arguments: teachers.append(arguments[1]) or create(*arguments)
    )
    text = '[folds]\nparts = 2\ncover = "all"\n[pseudo_labels]\nmodels = ["centre"]\nmin_presence = 0.012\n'
    assert "centre-2" in train(small_data, text)
    for fold, (first, second, fold_teachers) in enumerate(zip(jobs[:2], jobs[2:], teachers, strict=True)):
        stored = load_weights(tmp_path / f"run/models/centre/fold{fold}")[0].state["head.weight"]
        assert list(fold_teachers) == ["centre"] and list(fold_teachers["centre"]) == [f"fold{fold}"]
        assert torch.equal(fold_teachers["centre"][f"fold{fold}"].model.network.head.weight, stored)
        assert torch.equal(second.start.state["head.weight"], stored)
        added = second.train.exclude(first.train)
        assert {path.parent.name for path in added.images.values()} == {"test"} and len(added.cells)


def test_the_kernels_read_extra_data_and_label_the_test_images(small_data, lab, riva, tmp_path, jobs, monkeypatch):
    recipe = write_recipe(tmp_path, CENTRE_ONLY + EXTRA + '[pseudo_labels]\nmodels = ["centre"]\n', "best")
    build = ["kaggle", "build", "--recipe", recipe, "--owner", "me", "--train-competition", "preliminary"]
    with pytest.raises(SystemExit, match="Upload it as a private Kaggle dataset"):
        riva(*build, "--out", tmp_path / "build")
    riva(*build, "--set", "extra.lab.dataset=me/lab", "--out", tmp_path / "build")
    names = ("centre", "centre-2", "inference")
    first, second, last = (read_json(tmp_path / "build" / name / "kernel-metadata.json") for name in names)
    assert first["dataset_sources"] == ["me/lab"] and "me/lab" not in last["dataset_sources"]
    assert second["dataset_sources"] == ["me/riva-best-centre-w", "me/lab"]
    assert (len(first["competition_sources"]), len(second["competition_sources"])) == (1, 2)
    assert str(tmp_path) not in (tmp_path / "build/centre/kernel.py").read_text()

    # Only the second round loads the first round's weights, and so embeds the code for that.
    detector_module = "MODULES['riva_kit/models/centre/detector.py']"
    sources = [(tmp_path / "build" / name / "kernel.py").read_text() for name in names]
    assert [detector_module in source for source in sources] == [False, True, True]

    monkeypatch.setattr(dry_run, "run_kernel_locally", run_in_process)
    command = ["dry-run", "--data", small_data, "--size", "demo", "--recipe", recipe, "--out", tmp_path / "dry"]
    assert "centre-2" in riva(*command)
    prefixes = [{name.partition(":")[0] for name in job.train.images if ":" in name} for job in jobs]
    assert prefixes == [{"lab"}, {"lab", "pseudo_labels"}]
    assert "centre-2" in riva(*command)  # It would fail if the kernels' hashes differed from this process's.


def test_a_final_run_trains_on_all_fields_and_has_no_score(small_data, train, jobs, riva, tmp_path):
    printed, data = train(small_data, "", "--final"), load_data(small_data)
    assert jobs[0].train.images.keys() == data.train.images.keys() | data.val.images.keys()
    assert "no score" in printed and "mAP" not in printed
    assert train(small_data, "", "--final") == printed and len(jobs) == 1
    with pytest.raises(SystemExit, match="--final was True"):
        train(small_data)
    riva("refit", tmp_path / "run", "--set", "fusion.max_rows=1", "--out", tmp_path / "refit")
    riva("predict", tmp_path / "refit", small_data, "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").value_counts(["image_filename", "class"]).max() == 1


def test_fine_tuning_starts_from_the_runs_weights_also_for_other_classes(base_run, lab, riva, tmp_path):
    tiny_rates = ["--set", "centre.learning_rate=1e-9", "--set", "classifier.learning_rate=1e-9"]
    assert "ensemble" in riva("train", lab, "--from", base_run, *tiny_rates, "--out", tmp_path / "run")
    for model in ("centre", "classifier"):
        before, after = (
            load_weights(run / "models" / model / "fold0")[0].state for run in (base_run, tmp_path / "run")
        )
        convolutions = [name for name in before if name.startswith("backbone") and before[name].dim() == 4]
        assert convolutions and len(before["head.bias"]) - len(after["head.bias"]) == 8 - 2
        torch.testing.assert_close([after[name] for name in convolutions], [before[name] for name in convolutions])


def test_fine_tuning_resizes_cells_to_the_size_of_the_base_run(base_run, small_data, riva, tmp_path):
    riva("train", small_data, "--from", base_run, "--scale", 2, "--out", tmp_path / "run")
    before, after = (Run(run).read_recipe().models for run in (base_run, tmp_path / "run"))
    assert after["centre"].scale == before["centre"].scale / 2
    assert after["classifier"].crop == before["classifier"].crop * 2


def test_fields_that_the_base_run_trained_on_are_not_scored(base_run, data_copy, riva, tmp_path):
    held_out = read_json(base_run / "predictions/fields.json")["groups"]["fold0"]
    cells, val = pd.read_csv(data_copy / TRAIN_CSV), pd.read_csv(data_copy / VAL_CSV)
    moved = cells[cells.image_filename == min({*cells.image_filename} - {*held_out})]
    cells.drop(moved.index).to_csv(data_copy / TRAIN_CSV, index=False)
    pd.concat([val, moved]).to_csv(data_copy / VAL_CSV, index=False)
    shutil.move(data_copy / IMAGES / "train" / moved.image_filename.iloc[0], data_copy / IMAGES / "val")
    riva("train", data_copy, "--from", base_run, "--model", "centre", "--out", tmp_path / "run")
    assert {*Run(tmp_path / "run").read_held_out().groups["val"]} == {*val.image_filename}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "paper"], "no yolo model named yolo-loss"),
        (["--set", "centre.width=8"], "another network"),
        (["--set", "centre.backbone=resnet18"], "another backbone"),
    ],
)
def test_a_model_never_silently_trains_from_scratch(base_run, small_data, riva, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        riva("train", small_data, "--from", base_run, *options, "--out", tmp_path / "run")


def test_a_run_records_each_loss_term_with_the_rate_and_the_speed(base_run):
    history = read_json(base_run / "models/centre/fold0.json")["history"]
    assert [entry["step"] for entry in history] == [1, 2, 3, 4]
    for entry in history:
        assert list(entry["terms"]) == ["heat", "offset", "class"] and entry["steps_per_second"] > 0
        assert entry["loss"] == pytest.approx(sum(entry["terms"].values())) and entry["learning_rate"] > 0
