"""Files that are syntactically valid but would give a wrong score."""

import pandas as pd
import pytest

from riva_kit.data.boxes import XYWH
from riva_kit.data.submission import write_submission
from riva_kit.evaluation.metric import score
from riva_kit.messages import UserError
from tests.support import VAL_CSV, make_cells, make_random_case, score_with_pycocotools

PREDICTIONS, TRUTH = make_random_case(0)


def rename_images(table, pattern, replacement):
    return table.assign(image_filename=table.image_filename.str.replace(pattern, replacement, regex=True))


INVALID_PREDICTIONS = [
    (PREDICTIONS.assign(**PREDICTIONS[XYWH] / 1024), "look normalised"),
    (PREDICTIONS.assign(width=PREDICTIONS.x + 100, height=PREDICTIONS.y + 100), "look like a far corner"),
    (rename_images(PREDICTIONS, r"([024])\.png", r"\1.PNG"), r"slide0_0\.PNG where .* has slide0_0\.png"),
    (rename_images(PREDICTIONS, r"([024])\.png", r"\1"), "Spell the names alike"),
    (rename_images(PREDICTIONS, "slide", "other"), "shares no image"),
]


@pytest.mark.parametrize(("invalid", "message"), INVALID_PREDICTIONS)
def test_invalid_predictions_are_rejected_with_the_cause(tmp_path, riva, invalid, message):
    write_submission(invalid, invalid_path := tmp_path / "invalid_path.csv")
    write_submission(PREDICTIONS, valid_path := tmp_path / "valid_path.csv")
    TRUTH.to_csv(truth := tmp_path / "truth.csv", index=False)
    for command in (
        ["score", invalid_path, truth],
        ["score", valid_path, truth, "--against", invalid_path],
        ["fuse", invalid_path, valid_path, "--out", tmp_path / "fused.csv"],
        ["report", invalid_path, "--truth", truth, "--images", tmp_path, "--out", tmp_path / "report.html"],
    ):
        with pytest.raises(SystemExit, match=message):
            riva(*command)
    with pytest.raises(UserError, match=message):
        score(invalid, TRUTH)


@pytest.mark.parametrize("prefix", ["val/", r"C:\\smears\\val\\"])
def test_directory_prefixes_do_not_change_results(small_data, tmp_path, riva, monkeypatch, prefix):
    monkeypatch.setattr("riva_kit.report.build.render_page", lambda _: "")
    truth = pd.read_csv(small_data / VAL_CSV)
    predictions = truth.assign(conf=0.9, x=truth.x + 5)
    results = []
    for index, (predictions_prefix, truth_prefix) in enumerate([("", ""), (prefix, ""), ("", prefix)]):
        write_submission(rename_images(predictions, "^", predictions_prefix), file := tmp_path / f"{index}.csv")
        rename_images(truth, "^", truth_prefix).to_csv(truth_file := tmp_path / "truth.csv", index=False)
        nuclei, fused = tmp_path / "nuclei.csv", tmp_path / "fused.csv"
        outputs = ["--nuclei", nuclei, "--force", "--out", tmp_path / "r.html"]
        riva("report", file, "--truth", truth_file, "--images", small_data, *outputs)
        riva("fuse", tmp_path / "0.csv", file, "--out", fused)
        results.append((riva("score", file, truth_file), nuclei.read_text(), fused.read_text()))
    assert "mAP50-95  0.9000" in results[0][0]  # A shift of 5 px leaves an IoU of 0.905.
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("conf", [0.5, 1.0])
def test_predictions_are_rejected_as_truth(tmp_path, riva, conf):
    write_submission(PREDICTIONS.assign(conf=conf), file := tmp_path / "p.csv")
    with pytest.raises(SystemExit, match="holds predictions"):
        riva("score", file, file)
    with pytest.raises(UserError, match="holds predictions"):
        score(PREDICTIONS, PREDICTIONS)


def test_interval_requires_two_fields(tmp_path, riva):
    (truth := make_cells(("a.png", 300, 300, 0))).to_csv(tmp_path / "truth.csv", index=False)
    write_submission(truth.assign(conf=0.5), tmp_path / "p.csv")
    with pytest.raises(SystemExit, match="at least two fields"):
        riva("score", tmp_path / "p.csv", tmp_path / "truth.csv", "--interval")


def test_single_class_file_is_scored_as_track_b(tmp_path, riva):
    write_submission(perfect := TRUTH.assign(conf=0.9, **{"class": 0}), file := tmp_path / "b.csv")
    write_submission(PREDICTIONS, track_a := tmp_path / "a.csv")
    TRUTH.to_csv(truth := tmp_path / "truth.csv", index=False)
    assert "mAP50-95  1.0000" in riva("score", file, truth)
    assert score(perfect, TRUTH).per_class == {"CELL": pytest.approx(1)}
    expected = score_with_pycocotools(perfect, TRUTH)[0]
    assert f"mAP50-95  {expected:.4f}" in riva("score", file, truth, "--track", "a")
    assert score(perfect, TRUTH, "a").map50_95 == pytest.approx(expected)
    with pytest.raises(SystemExit, match="Give --track"):
        riva("score", track_a, truth, "--against", file)


@pytest.mark.parametrize(("field_count", "message"), [(2, "covers the 2 predicted fields, of 6"), (5, "as missed")])
def test_subset_is_scored_alone_and_a_skipped_field_counts_as_missed(tmp_path, riva, capsys, field_count, message):
    names = TRUTH.image_filename.unique()[:field_count]
    predictions, subset = (table[table.image_filename.isin(names)] for table in (PREDICTIONS, TRUTH))
    expected = score_with_pycocotools(predictions, subset if field_count == 2 else TRUTH)[0]
    assert score(predictions, TRUTH).map50_95 == pytest.approx(expected)
    assert message in capsys.readouterr().err
    write_submission(predictions, file := tmp_path / "p.csv")
    TRUTH.to_csv(truth := tmp_path / "truth.csv", index=False)
    assert f"mAP50-95  {expected:.4f}" in riva("score", file, truth)
