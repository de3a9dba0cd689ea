"""The report's decision rule, thresholds and files. test_report_page.py tests the page in a browser."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from riva_kit.cli import main
from riva_kit.data.dataset import RIVA
from riva_kit.data.submission import write_submission
from riva_kit.evaluation.nuclei import NONE, group_into_nuclei, match_to_truth
from riva_kit.evaluation.thresholds import (
    DEFAULT_THRESHOLD,
    DecisionRule,
    PredictedFields,
    ScreeningMetrics,
    fit_threshold,
    fit_thresholds,
)
from riva_kit.report.analysis import analyse_errors
from riva_kit.report.content import Report
from riva_kit.report.images import MIN_FIELD_BYTES, Field, encode_images
from riva_kit.report.models import read_model_results
from riva_kit.runs.store.manifest import StoredScore, read_run_manifest
from riva_kit.runs.store.results import read_held_out_predictions
from riva_kit.runs.store.run import Run
from riva_kit.utils.output_file import NUCLEI_FILE, REPORT_FILE
from tests.support import make_boxes, make_cells, make_random_case

NILM, ASCUS, LSIL, HSIL, ASCH, SCC = map(RIVA.get_class_id, ["NILM", "ASCUS", "LSIL", "HSIL", "ASCH", "SCC"])
TRUTH = make_cells(
    ("a.png", 100, 100, NILM), ("a.png", 300, 100, HSIL), ("a.png", 300, 300, HSIL), ("b.png", 100, 100, NILM)
)
PREDICTIONS = make_boxes(
    ("a.png", 100, 100, 0.9, NILM),
    ("a.png", 100, 100, 0.05, HSIL),  # the same nucleus again
    ("a.png", 300, 100, 0.8, SCC),  # high-grade, but misclassified
    ("a.png", 100, 400, 0.7, NILM),  # a false positive
    ("b.png", 100, 100, 0.6, NILM),
)


def make_nucleus_rows(scores, x=50, image="a.png"):
    return [(image, x, 50, conf, class_id) for class_id, conf in scores.items()]


def build_cells(rows, rule, truth=None):
    return PredictedFields(RIVA, make_boxes(*rows), truth).build_cell_table(rule)


def test_flagged_nucleus_keeps_its_highest_scoring_class():
    rows = make_nucleus_rows({NILM: 0.83, ASCH: 0.0025, LSIL: 0.1005})
    (cell,) = build_cells(rows, DecisionRule(0.5, 0.002)).to_dict("records")
    assert (cell["class"], cell["conf"], cell["presence"], cell["abnormal"]) == (NILM, 0.83, 0.933, 0.103)
    assert cell["flagged"]


def test_flag_sums_abnormal_scores_and_marks_a_low_presence_nucleus():
    # These sum to exactly the threshold, despite floating-point error.
    split_rows = make_nucleus_rows({ASCUS: 0.1, LSIL: 0.1, HSIL: 0.1}, x=50)
    cells = build_cells(
        [*split_rows, *make_nucleus_rows({LSIL: 0.299}, x=200), *make_nucleus_rows({NILM: 0.5}, x=400)],
        DecisionRule(0.5, 0.3),
    )
    assert cells[["x", "flagged"]].to_numpy().tolist() == [[50, True], [400, False]]


def test_high_grade_score_counts_double_in_suspicion():
    rows = [
        *make_nucleus_rows({LSIL: 0.9}, x=50),
        *make_nucleus_rows({HSIL: 0.5}, x=200),
        *make_nucleus_rows({SCC: 0.4}, x=400),
    ]
    assert build_cells(rows, DecisionRule(0.3, 0.3))["x"].tolist() == [200, 50, 400]


def test_matching_is_greedy_by_presence_and_requires_iou_of_half():
    rows = make_boxes(
        ("a", 100, 100, 0.5, 0), ("a", 120, 100, 0.9, 0), ("a", 333, 100, 0.9, 0), ("a", 534, 100, 0.9, 0)
    )
    nuclei = group_into_nuclei(rows, RIVA).sort_values("x")
    truth = make_cells(("a", 100, 100, 0), ("a", 300, 100, 0), ("a", 500, 100, 0))
    assert match_to_truth(nuclei, truth).tolist() == [NONE, 0, 1, NONE]  # IoU is 67/133 at 33 px, and 66/134 at 34.


def test_missed_cell_keeps_scores_below_the_threshold():
    cells = build_cells(
        make_nucleus_rows({HSIL: 0.2}, x=55),
        DecisionRule(0.5, 0.3),
        make_cells(("a.png", 400, 50, NILM), ("a.png", 50, 50, HSIL)),
    )
    expected = [[50, NONE, HSIL, 0.2, False], [400, NONE, NILM, 0, False]]
    assert cells[["x", "class", "label", HSIL, "marked"]].to_numpy().tolist() == expected


def test_error_analysis_matches_manual_calculation():
    predicted = PredictedFields(RIVA, PREDICTIONS, TRUTH)
    cells = predicted.build_cell_table(DecisionRule(0.5, 0.05))
    analysis = analyse_errors(predicted, cells)
    counts = {pair: count for pair, count in np.ndenumerate(analysis.confusion) if count}
    assert counts == {(NILM, NILM): 2, (HSIL, SCC): 1, (HSIL, 8): 1, (8, NILM): 1}
    assert [(row.precision, row.recall) for row in analysis.classes] == [(2 / 3, 1), (None, 0)]
    # NILM's AP is (51 + 50 * 2/3) / 101. HSIL's is 0, and 51/101 once its one detected cell is classified correctly.
    assert analysis.map_losses == pytest.approx(
        {"localisation": 0, "classification": 51 / 202, "detection": (50 / 3 + 50) / 202}
    )
    assert ScreeningMetrics.from_cells(cells, 2) == ScreeningMetrics(2, 1, 2, 1, false_flag_count=1, field_count=2)


@pytest.mark.parametrize(("recall", "expected"), [(None, 0.7), (0.4, 0.9), (0.41, 0.7), (0.9, 0.2), (1, 0.2)])
def test_fit_threshold_matches_manual_calculation(recall, expected):
    # Of 50 cells, 20, 40 and 45 pass at 0.9, 0.7 and 0.2, among 20, 50 and 105 nuclei. F1 is 0.57, 0.8 and 0.58.
    groups = [(0.9, True, 20), (0.7, True, 20), (0.7, False, 10), (0.2, True, 5), (0.2, False, 50), (0.0, True, 5)]
    scores, is_positive, sizes = zip(*groups, strict=True)
    assert fit_threshold(np.repeat(scores, sizes), np.repeat(is_positive, sizes), 50, recall).value == expected


@pytest.mark.parametrize(("abnormal_count", "expected"), [(29, DEFAULT_THRESHOLD), (30, 0.8)])
def test_threshold_keeps_its_default_with_too_few_matches(abnormal_count, expected):
    truth = make_cells(*[(f"{index}.png", 50, 50, LSIL if index < abnormal_count else NILM) for index in range(100)])
    predicted = PredictedFields(RIVA, truth.assign(conf=0.8), truth)
    assert fit_thresholds(predicted, with_flags=True).rule == DecisionRule(0.8, expected)


def test_recall_changes_flags_but_not_classes():
    predicted = PredictedFields(RIVA, *make_random_case(0, fields=40))
    low_recall, high_recall = (fit_thresholds(predicted, True, recall) for recall in (0.2, 0.5))
    assert 0.2 <= low_recall.operating_points[0][1].sensitivity < 0.5 <= high_recall.operating_points[0][1].sensitivity
    before, after = (predicted.build_cell_table(fit.rule).query("marked") for fit in (low_recall, high_recall))
    assert len(before.merge(after, on=["image_filename", "x", "y", "class"])) == len(before)


def test_cell_order_does_not_depend_on_image_names():
    predictions, truth = make_random_case(1, fields=12)
    reversed_names = {name: f"{99 - index}_x.png" for index, name in enumerate(sorted({*predictions.image_filename}))}
    renamed = [table.assign(image_filename=table.image_filename.map(reversed_names)) for table in (predictions, truth)]
    first, second = (
        PredictedFields(RIVA, *tables).build_cell_table(DecisionRule(0.3, 0.3))
        for tables in ((predictions, truth), renamed)
    )
    pd.testing.assert_frame_equal(first.drop(columns="image_filename"), second.drop(columns="image_filename"))


def test_crop_priority_starts_with_visible_cells_then_gallery_heads(tmp_path):
    high_grade = [(f"one_{index}.png", 50, 50, HSIL) for index in range(200)]  # cells 0 to 199
    low_grade = [(f"two_{index}.png", 50, 50, LSIL) for index in range(12)]  # cells 200 to 211
    truth = make_cells(*high_grade, *low_grade, ("one_0.png", 400, 50, NILM))  # The last is missed.
    Image.new("RGB", (512, 512)).save(tmp_path / "any.png")
    images = dict.fromkeys(truth.image_filename, tmp_path / "any.png")
    report = Report("", PredictedFields(RIVA, truth[:-1].assign(conf=0.8), truth), images)
    expected = [*range(10), *range(200, 210), *range(10, 40), 212, 40]
    assert report.sort_cells_by_crop_priority().index.tolist()[: len(expected)] == expected


@pytest.mark.parametrize("budget", [20_000, 200_000, 700_000])
def test_images_fit_the_budget_in_priority_order(tmp_path, budget):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)).save(tmp_path / "noise.png")
    fields = [Field.from_file(str(index), tmp_path / "noise.png") for index in range(10)]
    cells = make_cells(*[(field.name, x, 200, 0) for field in fields for x in range(0, 400, 20)])[::-1]
    images = encode_images(fields, cells, 64, budget)
    used_bytes = sum(image.byte_count for image in [*images.fields.values(), *images.crops.values()])
    assert 0.7 * budget < used_bytes <= budget
    assert list(images.crops) == cells.index[: len(images.crops)].tolist() != []
    assert list(images.fields) == [field.name for field in fields[: len(images.fields)]]
    assert (len(images.fields) == 10) == (budget > 20 * MIN_FIELD_BYTES)


@pytest.fixture
def report_arguments(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.png", "b.png"):
        Image.new("RGB", (512, 512), "pink").save(tmp_path / "images" / name)
    write_submission(PREDICTIONS, tmp_path / "p.csv")
    TRUTH.to_csv(tmp_path / "t.csv", index=False)
    return [tmp_path / "p.csv", "--images", tmp_path / "images", "--out", tmp_path / "r.html"]


def test_nuclei_csv_has_the_expected_rows(report_arguments, tmp_path, riva):
    riva("report", *report_arguments, "--truth", tmp_path / "t.csv", "--nuclei", tmp_path / "n.csv")
    assert (tmp_path / "n.csv").read_text(encoding="utf-8-sig").splitlines() == [
        f"image_filename,x,y,width,height,conf,class_name,class,{','.join(RIVA.names)},presence,abnormal,flagged,label",
        "a.png,300.0,100.0,100.0,100.0,0.8,SCC,7,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.8,0.8,0.8,1,HSIL",
        "a.png,100.0,100.0,100.0,100.0,0.9,NILM,0,0.9,0.0,0.0,0.0,0.0,0.05,0.0,0.0,0.95,0.05,0,NILM",
        "a.png,100.0,400.0,100.0,100.0,0.7,NILM,0,0.7,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.7,0.0,0,",
        "b.png,100.0,100.0,100.0,100.0,0.6,NILM,0,0.6,0.0,0.0,0.0,0.0,0.0,0.0,0.0,0.6,0.0,0,NILM",
    ]


def test_nuclei_csv_escapes_spreadsheet_formulas(tmp_path, riva):
    names = ["=1+1_a.png", "@né_b.png", 'n,"é_c.png']
    (tmp_path / "images").mkdir()
    for name in names:
        Image.new("RGB", (512, 512)).save(tmp_path / "images" / name)
    write_submission(make_boxes(*[(name, 300, 300, 0.9, 0) for name in names]), tmp_path / "p.csv")
    outputs = ["--nuclei", tmp_path / "n.csv", "--out", tmp_path / "r.html"]
    for _ in range(2):  # Each output replaces a file of the same type.
        riva("report", tmp_path / "p.csv", "--images", tmp_path / "images", *outputs)
    assert (tmp_path / "n.csv").read_bytes().startswith(b"\xef\xbb\xbf")  # Excel then reads UTF-8.
    assert pd.read_csv(tmp_path / "n.csv").image_filename.tolist() == ["'=1+1_a.png", "'@né_b.png", 'n,"é_c.png']


def test_outputs_of_earlier_versions_are_recognised(tmp_path):
    head = '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<title>p.csv · riva-kit</title>'
    (tmp_path / "r.html").write_text("\n\n" + head, encoding="utf-8")
    (tmp_path / "n.csv").write_text("image_filename,x,y,width,height,conf,class_name,class,NILM,ENDO\n")
    assert REPORT_FILE.matches_file(tmp_path / "r.html")
    assert NUCLEI_FILE.matches_file(tmp_path / "n.csv")


def test_member_scored_on_other_fields_is_not_compared(best_demo):
    run = Run(best_demo / "run")
    manifest = read_run_manifest(run.root)
    manifest.scores["ensemble"].on = "out-of-fold, which also chose the epoch"
    manifest.scores["centre"].on = "out-of-fold"
    manifest.scores["classifier"] = StoredScore(map50_95=1.0, map50=1.0, on="val")
    del manifest.scores["probe"]
    models = read_model_results(run, manifest, read_held_out_predictions(run))
    assert (models.ensemble_gain.best_member, models.incomparable_members) == ("centre", ["classifier"])


def test_edited_csv_is_replaced_only_with_force(report_arguments, tmp_path, riva):
    riva("report", *report_arguments, "--nuclei", path := tmp_path / "n.csv")
    original = path.read_bytes()
    path.write_bytes(original.replace(b"SCC,7", b"HSIL,5"))
    with pytest.raises(SystemExit, match="has changed since"):
        riva("report", *report_arguments, "--nuclei", path)
    riva("report", *report_arguments, "--nuclei", path, "--force")
    assert path.read_bytes() == original


def test_input_is_never_overwritten(report_arguments, riva):
    with pytest.raises(SystemExit, match="would overwrite"):
        riva("report", *report_arguments, "--nuclei", report_arguments[0])


def test_unfittable_recall_is_rejected_or_logged(report_arguments, tmp_path, riva, capsys):
    with pytest.raises(SystemExit, match="--recall needs annotated fields"):
        riva("report", *report_arguments, "--recall", 0.9)
    main(["report", *map(str, report_arguments), "--recall", "0.9", "--truth", str(tmp_path / "t.csv")])
    assert "--recall is ignored: it needs 30 matched cells, and has 1" in capsys.readouterr().err
