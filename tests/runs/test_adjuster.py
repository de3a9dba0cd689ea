import pytest

from riva_kit import UserError
from riva_kit.inference.appearance import Appearance, Estimate
from riva_kit.runs.adjuster import Adjuster
from riva_kit.runs.store.run import Run


def test_one_image_can_contradict_its_microns(tmp_path, monkeypatch):
    """A single image's estimate is often only 2 to 3 standard errors from a scale that is wrong by a factor of 2."""
    monkeypatch.setattr(Adjuster, "_training_microns", 0.5)
    monkeypatch.setattr(Appearance, "estimate_scale", lambda *_: Estimate(ratio=0.94, z_score=2.5))
    adjuster = Adjuster(Run(tmp_path))
    with pytest.raises(UserError, match=r"--scale 2 or --scale 0\.94"):
        adjuster.estimate_for_samples("a.png", 0.25, list)
    assert adjuster.estimate_for_samples("a.png", 0.4, list).scale == 1.25
