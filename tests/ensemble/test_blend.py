import numpy as np
import pandas as pd
import pytest

from riva_kit.data.nuclei import Nuclei
from riva_kit.data.submission import add_placeholders, write_submission
from riva_kit.ensemble.blend import fit_calibration_curve, fuse_tables, select_fusion_method
from riva_kit.ensemble.matching import assign_nucleus_ids
from riva_kit.ensemble.points import convert_to_rows
from tests.support import make_boxes, make_random_case


def assign_ids_naively(xy, source_ids, strength, radius, partition_ids):
    unassigned, nucleus_ids = sorted(range(len(xy)), key=lambda point: -strength[point]), np.full(len(xy), -1)
    while unassigned:
        first, members = unassigned[0], {source_ids[unassigned[0]]: unassigned[0]}
        for distance, point in sorted((np.hypot(*(xy[point] - xy[first])), point) for point in unassigned):
            if distance <= radius and partition_ids[point] == partition_ids[first]:
                members.setdefault(source_ids[point], point)
        nucleus_ids[list(members.values())] = nucleus_ids.max() + 1
        unassigned = [point for point in unassigned if nucleus_ids[point] < 0]
    return nucleus_ids.tolist()


@pytest.mark.parametrize("seed", range(8))
def test_nucleus_ids_match_a_naive_implementation(seed):
    rng, point_count = np.random.default_rng(seed), seed * 25
    xy, strength = (
        rng.integers(60, size=(point_count, 2)).astype(float),
        rng.random(point_count).round(1),
    )  # with many ties
    case = xy, rng.integers(4, size=point_count), strength, 10, rng.integers(2, size=point_count)
    assert assign_nucleus_ids(*case).tolist() == assign_ids_naively(*case)


def test_point_fusion_matches_a_manual_calculation():
    first = make_boxes(("a", 100, 100, 0.8, 2), ("a", 100, 100, 0.2, 3), ("b", 100, 100, 0.4, 2))
    second = make_boxes(("a", 114, 100, 0.4, 2), ("a", 400, 100, 0.4, 2))
    # x = (3 * 0.8 * 100 + 0.4 * 114) / 2.8, and conf = 2.8 / 4.
    expected = make_boxes(
        ("a", 102, 100, 0.7, 2), ("b", 100, 100, 0.3, 2), ("a", 100, 100, 0.15, 3), ("a", 400, 100, 0.1, 2)
    )
    pd.testing.assert_frame_equal(fuse_tables("points", [first, second], [3, 1]).round(9), expected, check_dtype=False)


def make_crowded_table(track):
    """Return rows for crowded nuclei, of which two are 3 px apart, and an image with a placeholder."""
    rng = np.random.default_rng(0)
    xy = np.vstack([rng.uniform(0, 300, (60, 2)), [[500, 500], [503, 500]]])
    rows = convert_to_rows("a.png", Nuclei(xy, rng.random((62, 8)) ** 6 / 4), (100, 100), 100, track)
    return add_placeholders(rows, ["a.png", "empty.png"])


TABLES = {
    "track a": make_crowded_table("a"),
    "track b": make_crowded_table("b"),
    "one class a box, with tied scores": make_random_case(3)[0],
    "coincident rows": make_boxes(
        ("a", 9.0, 9.0, 0.2, 1), ("a", 9, 9, 0.9, 1), ("a", 9, 9, 0.9, 1), ("a", 300, 9, 0, 1)
    ),
    "only placeholders": add_placeholders(make_boxes(), ["a.png", "b.png"]),
    "placeholders of another size": add_placeholders(make_random_case(4)[0].assign(width=64, height=48), ["empty.png"]),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("weights", ["1,1", "0.3,2,1"])
def test_a_file_fused_with_itself_is_unchanged(tmp_path, riva, name, weights):
    write_submission(TABLES[name], file := tmp_path / "a.csv")
    riva(
        "fuse", *[file for _ in weights.split(",")], "--weights", weights, "--out", output_file := tmp_path / "out.csv"
    )
    assert output_file.read_text() == file.read_text()


def test_coincident_rows_are_matched_by_rank():
    table = TABLES["coincident rows"]
    assert fuse_tables("points", [table, table], [1, 1]).conf.tolist() == [0.9, 0.9, 0.2, 0]


def test_a_placeholder_is_dropped_where_another_file_has_a_box():
    empty, detections = (
        add_placeholders(make_boxes(), ["a", "b"]),
        add_placeholders(make_boxes(("a", 300, 300, 0.8, 1)), ["b"]),
    )
    assert fuse_tables("points", [empty, detections], [1, 1])[["image_filename", "conf"]].values.tolist() == [
        ["a", 0.4],
        ["b", 1e-8],
    ]


def test_the_default_method_depends_on_the_box_sizes():
    table = make_random_case(0)[0]
    varied = table.assign(width=np.random.default_rng(0).normal(100, 5, len(table)))
    assert select_fusion_method([table, table.assign(width=100.001), make_boxes()]) == "points"
    assert select_fusion_method([table, varied]) == select_fusion_method([table, table.assign(height=80)]) == "wbf"
    assert select_fusion_method([table, varied.assign(conf=table.conf / 1000)]) == "wbf"


@pytest.mark.parametrize("rescale", [lambda p: p, lambda p: p**3 / 100, lambda p: 0.9 + p / 10])
def test_a_curve_recovers_the_true_probabilities_on_any_scale_and_keeps_the_order(rescale):
    rng = np.random.default_rng(0)
    probability = np.sort(rng.random(20_000))
    curve = fit_calibration_curve(rescale(probability), (rng.random(len(probability)) < probability).astype(float))
    calibrated = curve.calibrate_table(pd.DataFrame({"conf": rescale(probability)})).conf
    assert np.abs(calibrated - probability).mean() < 0.02
    assert (np.diff(calibrated) > 0).all()
