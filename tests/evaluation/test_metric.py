import json

import numpy as np
import pandas as pd
import pytest

from riva_kit.data.dataset import RIVA
from riva_kit.data.submission import write_submission
from riva_kit.evaluation.bootstrap import compute_resampled_map
from riva_kit.evaluation.metric import score
from tests.support import make_boxes, make_cells, make_random_case, score_with_pycocotools


@pytest.mark.parametrize("seed", range(8))
def test_score_matches_pycocotools(seed):
    predictions, truth = make_random_case(
        seed, false_alarms=130 if seed % 2 else 10
    )  # past the cap of 100, and within it
    truth = truth[truth.image_filename != "slide0_0.png"]  # a field with no cells
    result, (map50_95, map50, per_class) = score(predictions, truth), score_with_pycocotools(predictions, truth)
    assert [result.map50_95, result.map50, *result.per_class.values()] == pytest.approx(
        [map50_95, map50, *per_class], abs=1e-9
    )


def test_score_of_a_shifted_box_and_of_no_boxes():
    truth = make_cells(("a", 100, 100, 0))
    assert score(make_boxes(("a", 110, 100, 0.5, 0)), truth).map50_95 == pytest.approx(0.7)  # IoU 90/110 passes 7 of 10
    assert score(make_boxes(), truth).map50_95 == 0


@pytest.mark.parametrize("false_alarms", [5, 130])  # within the cap of 100 boxes, and past it
@pytest.mark.parametrize("draw", [(1, 1, 1), (2, 0, 1), (0, 3, 0), (5, 2, 3)])
def test_resampled_map_matches_pycocotools_on_repeated_slides(draw, false_alarms):
    predictions, truth = make_random_case(1, false_alarms=false_alarms)
    rng = np.random.default_rng(0)
    predictions = predictions.assign(conf=rng.random(len(predictions)), width=rng.uniform(70, 190, len(predictions)))
    truth.loc[0, "class"] = 7  # a class that only the first slide has
    slides = pd.Index(["slide0", "slide1", "slide2"])

    def repeat_slides(table):
        by_slide = [table[table.image_filename.map(RIVA.get_slide) == slide] for slide in slides]
        return pd.concat(
            rows.assign(image_filename=rows.image_filename + str(repeat))
            for rows, count in zip(by_slide, draw, strict=True)
            for repeat in range(count)
        )

    expected = score_with_pycocotools(repeat_slides(predictions), repeat_slides(truth))[0]
    slide_indices = pd.Series({name: slides.get_loc(RIVA.get_slide(name)) for name in truth.image_filename})
    assert compute_resampled_map(predictions, truth, slide_indices, np.array([draw])) == pytest.approx(
        [expected], abs=1e-9
    )


def test_score_command_compares_two_files(tmp_path, riva):
    predictions, truth = make_random_case(0, fields=12)
    truth.to_csv(truth_path := tmp_path / "truth.csv", index=False)
    write_submission(predictions, baseline_path := tmp_path / "baseline_path.csv")
    write_submission(truth.assign(conf=1.0), perfect_path := tmp_path / "perfect_path.csv")
    result = json.loads(riva("score", baseline_path, truth_path, "--json", "--against", perfect_path))
    assert result["map50_95"] == pytest.approx(score_with_pycocotools(pd.read_csv(baseline_path), truth)[0], abs=1e-9)
    assert result["interval"][0] < result["map50_95"] < result["interval"][1]
    assert result["against"]["interval"] == pytest.approx([bound - 1 for bound in result["interval"]])
    assert [*result["against"]] == ["map50_95", "difference", "interval", "share_better"]
    assert [*json.loads(riva("score", baseline_path, truth_path, "--json"))] == ["map50_95", "map50", "per_class"]
    assert "+0.0000 to +0.0000" in riva("score", baseline_path, truth_path, "--against", baseline_path)
    write_submission(make_boxes(("other.png", 1, 1, 1, 0)), baseline_path)
    with pytest.raises(SystemExit, match="shares no image"):
        riva("score", baseline_path, truth_path)
