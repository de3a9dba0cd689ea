"""Which fields a printed score covers. Each case is a complete command, whose one detector takes one step."""

import re
import shutil

import pandas as pd
import pytest
from PIL import Image

from riva_kit.cli import main
from riva_kit.data.check import load_data
from riva_kit.data.submission import write_submission
from riva_kit.data.synthetic import draw_competition
from riva_kit.report import build as report
from riva_kit.runs.finalize import held_out
from riva_kit.runs.finalize.fit import fit_fusion
from riva_kit.runs.predict import Predictor
from riva_kit.runs.store.manifest import MANIFEST_FILE, read_run_manifest
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import compute_sha256, read_json, write_json
from tests.support import IMAGES, TRAIN_CSV, VAL_CSV, score_with_pycocotools, write_recipe

TABLES = {"train": TRAIN_CSV, "val": VAL_CSV}
VAL_FIELDS = {"SYNTHETIC_val0_0.png", "SYNTHETIC_val0_1.png", "SYNTHETIC_val1_2.png"}
ONE_STEP = """
[centre]
steps = 1
[models.classifier]
enabled = false
[models.probe]
enabled = false
[fusion]
views = 1
max_rows = 5
"""


def run_training(data, output_directory, *options, recipe_text=""):
    recipe = write_recipe(output_directory.parent, ONE_STEP + recipe_text, "best")
    main([*map(str, ["train", data, "--recipe", recipe, "--size", "demo", *options, "--out", output_directory])])
    return Run(output_directory)


def get_scored_fields(run):
    return {*pd.read_csv(run.truth_file).image_filename} if read_run_manifest(run.root).scores else set()


def add_field(source, name, data, split, new_name, scale=1):
    """Add the field `name` of the data directory `source` to `data`. The suffix of `new_name` gives its encoding."""
    image = Image.open(next(source.rglob(name)))
    image.resize((round(512 * scale),) * 2).save(data / IMAGES / split / new_name)
    cells = pd.concat(pd.read_csv(source / table) for table in TABLES.values()).query("image_filename == @name")
    cells = cells.assign(image_filename=new_name, x=cells.x * scale, y=cells.y * scale)
    pd.concat([pd.read_csv(data / TABLES[split]), cells]).to_csv(data / TABLES[split], index=False)


def rename_fields(data, rename):
    for split, table in TABLES.items():
        cells = pd.read_csv(data / table)
        cells.assign(image_filename=cells.image_filename.map(rename)).to_csv(data / table, index=False)
        for path in list((data / IMAGES / split).iterdir()):
            path.rename(path.with_name(rename(path.name)))


def downgrade_run(source, root, version):
    """A copy of the run `source` with the record of its training fields that format `version` had."""
    run = Run(shutil.copytree(source.root, root))
    details = read_json(details_file := run.get_model_directory("centre") / "fold0.json")
    hashes = [identity["pixel_hash"][:12] for identity in details.pop("exposure")["fields"]]
    write_json(details_file, details | ({"trained_on": hashes, "seen_before": []} if version == 3 else {}))
    write_json(run.held_out_file, {key: read_json(run.held_out_file)[key] for key in ("groups", "views", "code")})
    for directory in (run.get_model_directory("centre"), root):
        manifest = read_json(directory / MANIFEST_FILE)
        manifest.pop("leaks", None)
        files = {name: compute_sha256(directory / name) for name in manifest["files"]}
        write_json(directory / MANIFEST_FILE, manifest | {"format": version, "files": files})
    return run


@pytest.fixture(scope="module", autouse=True)
def skip_appearance_fit():
    """Fitting the scale and stain estimators is most of a one-step training, and is irrelevant here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(held_out, "save_appearance", lambda run, *_: write_json(run.appearance_file, {}))
        yield


@pytest.fixture
def reports(monkeypatch):
    """The data of each report, without the cost of rendering it."""
    rendered = []
    monkeypatch.setattr(report, "render_page", lambda report_data: rendered.append(report_data) or "")
    monkeypatch.setattr(report, "read_model_results", lambda *_: None)
    return rendered


@pytest.fixture(scope="module")
def base_run(small_data, tmp_path_factory):
    return run_training(small_data, tmp_path_factory.mktemp("base_run") / "run")


@pytest.fixture(scope="module")
def trained_field(small_data, base_run):
    return min(load_data(small_data).train.images.keys() - {*base_run.read_held_out().groups["fold0"]})


@pytest.fixture(scope="module")
def lab(small_data, trained_field, tmp_path_factory):
    """New data whose val also has a resized JPEG of a training field of `base_run`, and two fields of its slide."""
    data = draw_competition(tmp_path_factory.mktemp("lab"), {"train": 4, "val": 3, "test": 1}, seed=3)
    rename_fields(data, lambda name: name.replace("SYNTHETIC", "lab"))
    add_field(small_data, trained_field, data, "val", "lab_val1_copy.jpg", scale=0.75)
    rename_fields(data, lambda name: trained_field.replace(".png", "b.png") if name == "lab_val0_1.png" else name)
    return data


def test_val_fields_that_repeat_or_share_a_slide_with_train_are_not_scored(
    small_data, data_copy, base_run, tmp_path, capsys
):
    fitted_field = base_run.read_held_out().groups["fold0"][0]
    add_field(small_data, "SYNTHETIC_train0_0.png", data_copy, "val", "other_1.jpg", scale=0.5)
    rename_fields(data_copy, lambda name: fitted_field.replace(".png", "b.png") if "val1" in name else name)
    run = run_training(data_copy, tmp_path / "run")
    assert get_scored_fields(run) == VAL_FIELDS - {"SYNTHETIC_val1_2.png"}
    printed = capsys.readouterr().out
    assert re.search(r"Not scored: 1 field that .* \(other_1\.jpg\)\.\nNot scored: 1 field on a slide", printed)
    main(["refit", str(run.root), "--out", str(tmp_path / "refit")])
    assert capsys.readouterr().out == printed


def test_a_copy_in_another_fold_is_not_scored_out_of_fold(small_data, data_copy, tmp_path):
    for index in range(4):
        add_field(small_data, "SYNTHETIC_train0_0.png", data_copy, "train", f"other{index}_1.jpg")
    run = run_training(data_copy, tmp_path / "run", recipe_text='[folds]\nparts = 2\ncover = "all"\n')
    expected = {name for name in load_data(small_data).train.images if "train0" not in name} | VAL_FIELDS
    assert get_scored_fields(run) == expected


@pytest.mark.parametrize(("prefix", "is_scored"), [("LSIL_45", False), ("IMG", True)])
def test_one_slide_has_no_score_but_a_cameras_prefix_is_no_slide(
    data_copy, tmp_path, capsys, reports, prefix, is_scored
):
    rename_fields(data_copy, lambda name: f"{prefix}_{name.replace('_', '')}")
    run = run_training(data_copy, tmp_path / "run")
    assert len(get_scored_fields(run)) == (3 if is_scored else 0)
    assert ("names give no slides" if is_scored else "Not scored: 3 fields on a slide") in capsys.readouterr().out
    assert run.read_held_out().groups["fold0"]  # The fusion is fitted either way.
    if not is_scored:
        report.write_run_report(run, load_data(data_copy), tmp_path / "report.html")
        assert reports[0].predicted.truth is None and "There is no score" in " ".join(reports[0].notes)


def test_a_jpeg_of_a_val_field_in_extra_data_does_not_train(small_data, tmp_path):
    extra = draw_competition(tmp_path / "extra", {"train": 2, "val": 1, "test": 1}, seed=4)
    rename_fields(extra, lambda name: name.replace("SYNTHETIC", "extra"))
    add_field(small_data, "SYNTHETIC_val0_0.png", extra, "val", "extra_val0_9.jpg", scale=0.5)
    run = run_training(small_data, tmp_path / "run", recipe_text='[extra.more]\nfolder = "extra"\n')
    trained = read_json(run.get_model_directory("centre") / "fold0.json")["exposure"]["fields"]
    assert [field["slides"] for field in trained if "extra" in field["slides"][0]] == [["extra_train0"]] * 2
    assert get_scored_fields(run) == VAL_FIELDS


def test_fine_tuning_is_not_scored_on_what_any_earlier_run_trained_on(base_run, lab, tmp_path):
    first = run_training(lab, tmp_path / "first", "--from", base_run.root)
    assert get_scored_fields(first) == {"lab_val0_0.png"}
    assert sorted(first.read_held_out().leaks.values()) == ["copy", "slide", "slide"]
    assert get_scored_fields(run_training(lab, tmp_path / "second", "--from", first.root)) == {"lab_val0_0.png"}


@pytest.mark.parametrize("version", [2, 3])
def test_an_old_base_run_gives_a_score_once_its_fields_are_known(small_data, base_run, lab, tmp_path, capsys, version):
    old = downgrade_run(base_run, tmp_path / "old", version)
    assert get_scored_fields(same := run_training(small_data, tmp_path / "same", "--from", old.root)) == VAL_FIELDS
    assert same.baseline_file.read_text() == base_run.get_predictions_file("ensemble").read_text()
    assert not get_scored_fields(run_training(lab, tmp_path / "unknown", "--from", old.root))
    assert re.search("4 fields that cannot be checked.*\n`riva refit RUN --data", capsys.readouterr().out)
    main(["refit", str(old.root), "--data", str(small_data), "--out", str(tmp_path / "renewed")])
    assert get_scored_fields(run_training(lab, tmp_path / "new", "--from", tmp_path / "renewed")) == {"lab_val0_0.png"}


def test_the_base_runs_score_is_printed_beside_the_new_one(base_run, lab, tmp_path, riva, monkeypatch):
    truth = pd.read_csv(lab / VAL_CSV).drop(columns="class_name")
    shifted = truth.assign(x=truth.x + 10, conf=0.5)  # An IoU of 90/110 passes 7 of the 10 thresholds.
    monkeypatch.setattr(Predictor, "predict", lambda _, images, scale: shifted[shifted.image_filename.isin(images)])
    run = run_training(lab, tmp_path / "run", "--from", base_run.root)
    after = score_with_pycocotools(pd.read_csv(run.get_predictions_file("ensemble")), pd.read_csv(run.truth_file))[0]
    expected = f"On the same 1 field, the run of --from scores 0.7000 and this run {after:.4f}"
    assert expected in riva("refit", run.root, "--out", tmp_path / "refit")


def test_a_report_scores_only_fields_that_the_run_has_not_seen(small_data, base_run, lab, tmp_path, riva, reports):
    def run_report(run, data):
        write_submission(pd.read_csv(data / VAL_CSV).assign(conf=0.9), file := tmp_path / "perfect.csv")
        options = ["--truth", data / VAL_CSV, "--images", data, "--run", run.root, "--force"]
        riva("report", file, *options, "--out", tmp_path / "report.html")
        return " ".join(reports[-1].notes), reports[-1].predicted

    notes, predicted = run_report(base_run, lab)
    assert "Not scored: 2 fields on a slide" in notes
    assert {*predicted.truth.image_filename} == {*predicted.fields} == {"lab_val0_0.png"}
    assert {*run_report(downgrade_run(base_run, tmp_path / "old", 3), small_data)[1].truth.image_filename} == VAL_FIELDS
    notes, predicted = run_report(run_training(small_data, tmp_path / "final", "--final"), small_data)
    assert "Not scored: 3 fields that the run has trained on" in notes
    assert predicted.truth is None and {*predicted.fields} == VAL_FIELDS


def test_fitting_again_in_place_rewrites_the_predictions(base_run, tmp_path):
    run, recipe = Run(shutil.copytree(base_run.root, tmp_path / "run")), base_run.read_recipe()
    fit_fusion(run, recipe.model_copy(update={"fusion": recipe.fusion.model_copy(update={"max_rows": 1})}))
    for scored_run, expected in ((base_run, 5), (run, 1)):
        rows = pd.read_csv(scored_run.get_predictions_file("ensemble"))
        assert rows.value_counts(["image_filename", "class"]).max() == expected
