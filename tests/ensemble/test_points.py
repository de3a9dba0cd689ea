import numpy as np
import pytest
from scipy.spatial.distance import cdist

from riva_kit.data.boxes import from_xyxy, to_xyxy
from riva_kit.data.nuclei import Nuclei, group_greedily
from riva_kit.ensemble.calibration import (
    Calibration,
    LabelledField,
    _compute_context,
    create_initial_calibration,
    fit_calibration,
)
from riva_kit.ensemble.matching import match_nuclei
from riva_kit.ensemble.members import Members, MemberScores, load_member_scores, save_member_scores
from riva_kit.ensemble.points import PointFusion, convert_to_rows
from riva_kit.models.yolo.engine.detector import decode_anchors, rebuild_centres

BOX_SIZE, FIELD_SIZE = (100, 100), np.array([1024, 768])


def make_nuclei(*rows):
    """Rows of x, y, score, class."""
    table = np.array(rows, float).reshape(-1, 4)
    return Nuclei(table[:, :2], np.eye(8)[table[:, 3].astype(int)] * table[:, 2:3])


def merge_nuclei(sources, weights, box_width):
    xy, scores, _ = match_nuclei(sources, weights, box_width)
    return Nuclei(xy, np.average(scores, 0, weights))


@pytest.mark.parametrize("seed", range(5))
def test_greedy_groups_match_a_naive_implementation(seed):
    rng = np.random.default_rng(seed)
    xy, strength = rng.uniform(0, 100, (80, 2)), rng.random(80)
    unassigned, expected = sorted(range(80), key=lambda point: -strength[point]), []
    while unassigned:
        expected.append(
            (unassigned[0], {point for point in unassigned if np.hypot(*(xy[point] - xy[unassigned[0]])) <= 12})
        )
        unassigned = [point for point in unassigned if point not in expected[-1][1]]
    assert [(strongest, {*members}) for strongest, members in group_greedily(xy, strength, 12)] == expected


@pytest.mark.parametrize("seed", range(5))
def test_centres_are_recovered_from_clipped_boxes(seed):
    centres = np.random.default_rng(seed).random((300, 2)) * FIELD_SIZE
    clipped = to_xyxy(np.column_stack([centres, np.tile(BOX_SIZE, (300, 1))])).clip(0, np.tile(FIELD_SIZE, 2))
    np.testing.assert_allclose(rebuild_centres(from_xyxy(clipped), FIELD_SIZE, BOX_SIZE), centres)


def test_anchors_vote_on_one_nucleus_with_a_score_per_class():
    anchors = make_nuclei((200, 200, 0.8, 1), (210, 200, 0.4, 2), (600, 600, 0.5, 3), (50, 700, 1e-4, 0))
    predicted = decode_anchors(np.column_stack([anchors.xy, np.full((4, 2), 90)]), anchors.scores, FIELD_SIZE, BOX_SIZE)
    np.testing.assert_allclose(predicted.xy, [[202, 200], [600, 600]])  # weights 0.64 and 0.16
    assert predicted.scores[0, :3].tolist() == [0, 0.8, 0.4]


def test_merging_matches_a_manual_calculation():
    merged = merge_nuclei(
        [make_nuclei((100, 100, 0.8, 0)), make_nuclei((108, 100, 0.8, 1), (400, 400, 0.4, 1))], [3, 1], 100
    )
    np.testing.assert_allclose(merged.xy, [[102, 100], [400, 400]])
    np.testing.assert_allclose(merged.scores[:, :2], [[0.6, 0.2], [0, 0.1]])


def test_two_close_cells_stay_apart():
    first, second = (
        make_nuclei((100, 100, 0.9, 4), (108, 100, 0.7, 4)),
        make_nuclei((109, 100, 0.7, 4), (101, 100, 0.9, 4)),
    )
    np.testing.assert_allclose(merge_nuclei([first, second], [1, 1], 100).xy, [[100.5, 100], [108.5, 100]])


@pytest.mark.parametrize("seed", range(10))
def test_merging_loses_no_score_and_ignores_the_order_of_sources(seed):
    rng = np.random.default_rng(seed)
    sources = [Nuclei(rng.uniform(0, 150, (n, 2)), rng.random((n, 8)) / 8) for n in rng.integers(0, 30, 3)]
    weights = rng.uniform(0.1, 1, 3)
    merged = merge_nuclei(sources, weights, 100)
    np.testing.assert_allclose(merged.scores.sum(0), np.average([s.scores.sum(0) for s in sources], 0, weights))
    np.testing.assert_allclose(merge_nuclei(sources[::-1], weights[::-1], 100).xy, merged.xy)
    assert len(merged) >= max(map(len, sources))


def test_rows_are_capped_per_class_and_track_b_has_one_per_nucleus():
    rng = np.random.default_rng(0)
    predicted = Nuclei(rng.random((150, 2)), rng.uniform(0.01, 0.1, (150, 8)) * [1, 1, 1, 1, 1, 1, 1, 0])
    rows = convert_to_rows("a", predicted, BOX_SIZE, 100)
    assert rows["class"].value_counts().to_dict() == dict.fromkeys(range(7), 100)
    assert rows[rows["class"] == 3].conf.min() == np.sort(predicted.scores[:, 3])[50]
    track_b = convert_to_rows("a", predicted, BOX_SIZE, 200, "b")
    assert set(track_b["class"]) == {0}
    np.testing.assert_allclose(track_b.conf, np.sort(predicted.scores.sum(1))[::-1])


def make_labelled_field(rng):
    """The detector's classes are random, and so are one classifier's. The other classifier is accurate."""
    xy, classes = rng.uniform(0, 3000, (40, 2)), rng.integers(8, size=40)
    accurate = 0.5 * np.eye(8)[classes] + 0.5 * rng.dirichlet(np.ones(8), 40)
    detector, random = 0.5 * rng.dirichlet(np.ones(8), 40), rng.dirichlet(np.ones(8), 40)
    return LabelledField(
        MemberScores(xy, {"centre": detector, "accurate": accurate, "random": random}), xy[:30], classes[:30]
    )


def test_calibration_learns_which_classifier_is_accurate():
    rng = np.random.default_rng(0)
    members = Members({"centre": 1}, {"accurate": 1, "random": 1}, {})
    calibration = fit_calibration([make_labelled_field(rng) for _ in range(300)], members, 8, 100)
    test_field = make_labelled_field(rng)
    predicted = PointFusion(members, calibration, BOX_SIZE, 100).fuse(test_field.predicted)
    assert calibration.classes[1] > 10 * abs(calibration.classes[2])
    assert (predicted.scores[:30].argmax(1) == test_field.true_classes).mean() > 0.95
    np.testing.assert_allclose(predicted.presence, 0.75, atol=0.03)  # 30 of 40 nuclei are cells


def test_a_small_holdout_of_one_class_barely_moves_the_class_weights():
    rng, members = np.random.default_rng(0), Members({"centre": 1}, {"accurate": 1, "random": 1}, {})
    field = make_labelled_field(rng)
    fitted = fit_calibration([LabelledField(field.predicted, field.true_xy, np.arange(30) // 29)], members, 8, 100)
    np.testing.assert_allclose(fitted.classes, create_initial_calibration(members, 8).classes, atol=0.03)


def test_context_is_the_distance_weighted_mean_of_the_other_nuclei():
    rng = np.random.default_rng(0)
    xy, presence, classes = rng.uniform(0, 3000, (1200, 2)), rng.random(1200), rng.dirichlet(np.ones(8), 1200)
    distances = np.linalg.norm(xy[:, None] - xy, axis=2) / 150
    total = (np.exp(-2 * distances**2) * (distances > 0) * (distances <= 2) * presence**2) @ classes + 0.05 * classes
    np.testing.assert_allclose(_compute_context(xy, presence, classes, 150), total / total.sum(1, keepdims=True))


def test_a_model_without_folds_keeps_its_fixed_weight():
    field = MemberScores(np.zeros((1, 2)), {"centre": 0.8 * np.eye(8)[:1], "yolo": 0.4 * np.eye(8)[1:2]})
    members = Members({"centre": 3}, {}, {"yolo": 1})
    identity = Calibration(presence=[1, 0], classes=[1, *[0] * 10])
    np.testing.assert_allclose(
        PointFusion(members, identity, BOX_SIZE, 100).fuse(field).scores[0, :2],
        [0.6, 0.1],
        atol=1e-3,
    )


def test_member_scores_round_trip_through_a_file(tmp_path):
    fields = [make_labelled_field(np.random.default_rng(0)).predicted]
    fields.insert(0, MemberScores(np.empty((0, 2)), dict.fromkeys(fields[0].by_member, np.empty((0, 8)))))
    save_member_scores(tmp_path / "e.npz", {"val": fields})
    empty, full = load_member_scores(tmp_path / "e.npz")["val"]
    assert len(empty.xy) == 0
    np.testing.assert_array_equal(full.by_member["accurate"], fields[1].by_member["accurate"])


def test_a_detector_that_is_always_wrong_gets_zero_weight():
    rng, members = np.random.default_rng(0), Members({"good": 1, "bad": 1}, {}, {})

    def make_field():
        """Both detect 40 nuclei, of which 30 are cells. `bad` has inverted presence and noisy positions."""
        xy, classes, is_cell = rng.uniform(0, 9000, (40, 2)), rng.integers(8, size=40), np.arange(40) < 30
        good = np.where(is_cell, 0.7, 0.4)[:, None] * (0.5 * np.eye(8)[classes] + 0.5 * rng.dirichlet(np.ones(8), 40))
        bad = np.where(is_cell, 0.3, 0.9)[:, None] * (0.5 * np.eye(8)[(classes + 1) % 8] + 0.5 / 8)
        sources = [Nuclei(xy, good), Nuclei(xy + rng.uniform(-9, 9, (40, 2)), bad)]
        mean_xy, scores, offsets = match_nuclei(sources, [1, 1], 100)
        by_member, by_offset = (dict(zip(members.detectors, arrays, strict=True)) for arrays in (scores, offsets))
        return LabelledField(MemberScores(mean_xy, by_member, by_offset), xy[:30], classes[:30])

    calibration = fit_calibration([make_field() for _ in range(200)], members, 8, 100)
    assert (calibration.presence[1], calibration.classes[1]) == (0, 0)
    assert calibration.position == pytest.approx([1, 0], abs=0.01)
    predicted = PointFusion(members, calibration, BOX_SIZE, 100).fuse((test_field := make_field()).predicted)
    assert cdist(test_field.true_xy, predicted.xy).min(1).max() < 0.2


def test_a_rescorer_shifts_the_odds_of_a_cell_and_skipped_nuclei_fall_back_to_the_detector():
    members = Members({"centre": 1}, {"probe": 1}, {}, ("probe",))
    by_member = {
        "centre": np.eye(8)[[0, 0, 0]] * [[0.5], [0.5], [0.2]],
        "probe": np.eye(8)[[0, 0, 0]] * [[0.9], [0.1], [0]],
    }
    fusion = PointFusion(members, create_initial_calibration(members, 8), BOX_SIZE, 100)
    odds = np.array([9**0.4, 9**-0.4, 0.25**1.4])
    predicted = fusion.fuse(MemberScores(np.arange(3)[:, None] * [200.0, 0.0], by_member))
    np.testing.assert_allclose(predicted.presence, odds / (1 + odds))
