import numpy as np
import pytest
from scipy.spatial.distance import cdist

from riva_kit.data.nuclei import Nuclei
from riva_kit.inference.ensemble import Ensemble, FoldModel
from tests.support import GEOMETRY


class DotDetector:
    """Detects white pixels, with independent position noise of up to `error` in each call."""

    def __init__(self, error):
        self.error = error
        self.rng = np.random.default_rng(0)

    def detect(self, image):
        xy = np.argwhere(image[..., 0])[:, ::-1] + 0.5
        return Nuclei(xy + self.rng.uniform(-self.error, self.error, xy.shape), np.full((len(xy), 8), 0.1))

    def boxes(self, image, floor):
        xy = self.detect(image).xy
        return np.hstack([xy, np.tile([100, 100, 0.5, 3], (len(xy), 1))])


@pytest.mark.parametrize(
    ("size", "view_count", "error"), [((300, 500), 8, 0), ((1700, 1300), 1, 3), ((100, 2100), 2, 3)]
)
def test_no_cell_is_lost_or_duplicated_by_views_or_at_seams(size, view_count, error):
    image = np.zeros((*size, 3), np.uint8)
    image[3::29, 5::31] = 255
    dots = np.argwhere(image[..., 0])[:, ::-1] + 0.5
    output = FoldModel(DotDetector(error), GEOMETRY, view_count).detect(image)
    assert len(output) == len(dots)
    assert cdist(dots, output.xy, "chebyshev").min(1).max() <= error + 1e-9
    np.testing.assert_allclose(output.scores, 0.1)


def test_boxes_are_stitched_without_loss_or_duplicates():
    image = np.zeros((1300, 1700, 3), np.uint8)
    image[3::59, 5::61] = 255
    dots = np.argwhere(image[..., 0])[:, ::-1] + 0.5
    boxes = FoldModel(DotDetector(3), GEOMETRY, 1).detect_boxes(image, 0)
    assert len(boxes) == len(dots)
    assert cdist(dots, boxes[:, :2], "chebyshev").min(1).max() <= 3
    assert (boxes[:, 2:] == [100, 100, 0.5, 3]).all()


def test_an_undertrained_detector_is_limited_to_its_top_nuclei():
    class DenseGridModel:
        def detect(self, image):
            xy = np.stack(np.meshgrid(*[np.arange(0.0, 512, 4)] * 2), -1).reshape(-1, 2)
            return Nuclei(xy, np.linspace(0.05, 0.1, len(xy))[:, None].repeat(8, 1))

        def classify(self, image, xy, views):
            return np.full((len(xy), 8), 1 / 8)

    folds = [FoldModel(DenseGridModel(), GEOMETRY, 1)]
    output = Ensemble({"centre": folds}, {"probe": folds}, {"centre": 1}).predict_member_scores(np.zeros((512, 512, 3)))
    classified = output.by_member["probe"].any(1)
    assert (len(output.xy), classified.sum()) == (2000, 400)
    assert output.by_member["centre"][classified].min() >= output.by_member["centre"][~classified].max()


def test_adaptive_views_are_allocated_to_nuclei_that_may_be_abnormal():
    class FixedDetector:
        def detect(self, image):
            scores = np.zeros((4, 8))
            scores[:, :2] = [[0.5, 0.4], [0.7, 0.1], [0.6, 0.01], [0.04, 0.035]]  # The last has a low presence.
            return Nuclei(np.arange(4)[:, None] * [100.0, 0.0], scores)

    class ViewCountClassifier:
        def classify(self, image, xy, views):
            return np.full((len(xy), 8), views)

    classifier_folds = [FoldModel(ViewCountClassifier(), GEOMETRY, 4)]
    members = (
        {"centre": [FoldModel(FixedDetector(), GEOMETRY, 1)]},
        {"probe": classifier_folds, "classifier": classifier_folds},
        {"centre": 1},
    )

    def get_view_counts(adaptive, normal=(0, 1)):
        output = Ensemble(*members, ("probe",), adaptive, normal).predict_member_scores(np.zeros((512, 512, 3)))
        return [output.by_member[name][:, 0].tolist() for name in ("probe", "classifier")]

    assert get_view_counts(adaptive=True) == [[4, 4, 4, 0], [4, 1, 0, 0]]
    assert (
        get_view_counts(adaptive=True, normal=[1])
        == get_view_counts(adaptive=True, normal=[])
        == [[4, 4, 4, 0], [4, 4, 4, 0]]
    )
    assert get_view_counts(adaptive=False) == [[4, 4, 4, 0], [4, 4, 4, 0]]
