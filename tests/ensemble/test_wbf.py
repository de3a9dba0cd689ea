import numpy as np
import pandas as pd
import pytest
from ensemble_boxes import weighted_boxes_fusion

from riva_kit.data.boxes import XYWH, to_xyxy
from riva_kit.data.submission import validate_submission, write_submission
from riva_kit.ensemble.wbf import fuse_weighted_boxes
from tests.support import make_boxes, make_random_case

PAPER_WEIGHTS = [0.108, 0.106, 0.114]


def test_a_cluster_matches_a_manual_calculation():
    fused = fuse_weighted_boxes(
        [make_boxes(("a", 100, 100, 0.8, 2)), make_boxes(("a", 110, 100, 0.4, 2)), make_boxes()], [2, 1, 1]
    )
    # x = (1.6 * 100 + 0.4 * 110) / 2, and conf = (1.6 + 0.4) / 4.
    assert fused.iloc[:, 1:].to_numpy().tolist() == [pytest.approx([102, 100, 100, 100, 0.5, 2], abs=1e-4)]


@pytest.mark.parametrize(("height", "expected_row_count"), [(70, 1), (69.9, 2)])
@pytest.mark.parametrize("x", [3, 500.3, 1021])
def test_an_iou_of_exactly_the_threshold_fuses(x, height, expected_row_count):
    first = make_boxes(("a", x, 77, 0.9, 0))
    assert len(fuse_weighted_boxes([first, first.assign(height=height)], [1, 1])) == expected_row_count


def test_confidence_is_filtered_by_the_floor_and_capped_at_1():
    assert fuse_weighted_boxes(
        [make_boxes(("a", 0, 0, 0.001, 0), ("a", 500, 0, 0.0009, 0))], [1]
    ).x.tolist() == pytest.approx([0], abs=1e-4)
    assert fuse_weighted_boxes([make_boxes(*[("a", 50, 50, 1, 0)] * 2), make_boxes()], [3, 1]).conf.tolist() == [1]


@pytest.mark.parametrize("seed", range(5))
def test_fusion_matches_the_library_at_any_box_position(seed):
    rng = np.random.default_rng(seed)
    base = make_random_case(seed, fields=1)[0]
    tables = [
        base.assign(x=base.x + rng.normal(0, 6, len(base)), conf=rng.uniform(0.01, 0.9, len(base)))
        for _ in PAPER_WEIGHTS
    ]
    normalised = [(to_xyxy(table[XYWH].to_numpy()) + 500) / 2048 for table in tables]
    expected, conf, _ = weighted_boxes_fusion(
        normalised, [t.conf for t in tables], [t["class"] for t in tables], PAPER_WEIGHTS, 0.7
    )
    fused = fuse_weighted_boxes(tables, PAPER_WEIGHTS)
    np.testing.assert_allclose(to_xyxy(fused[XYWH].to_numpy()), expected * 2048 - 500, atol=1e-3)
    np.testing.assert_allclose(fused.conf, conf, atol=1e-6)


def test_the_command_keeps_overhanging_boxes_and_every_image(tmp_path, riva):
    write_submission(make_boxes(("a.png", 3.25, 1020.5, 0.5, 1), ("b.png", 9, 9, 1e-6, 0)), first := tmp_path / "1.csv")
    riva("fuse", first, first, "--method", "wbf", "--weights", "2,1", "--out", output_file := tmp_path / "out.csv")
    assert pd.read_csv(output_file).iloc[0, 1:].tolist() == ["a.png", 3.25, 1020.5, 100, 100, pytest.approx(0.5), 1]
    assert validate_submission(output_file).image_filename.tolist() == ["a.png", "b.png"]
    with pytest.raises(SystemExit, match="one positive weight for each of the 2 files"):
        riva("fuse", first, first, "--weights", "1", "--out", output_file)
    with pytest.raises(SystemExit, match="would overwrite"):
        riva("fuse", first, output_file, "--out", output_file)
