"""Every command ends with one next step. Here each suggested command runs exactly as it is printed."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from riva_kit import api
from riva_kit.cli import main
from tests.runs.stub_models import install_stub_models
from tests.support import IMAGES, TRAIN_CSV, VAL_CSV, write_recipe

SMALL_RECIPE = """
[models]
probe.enabled = false
classifier.enabled = false
[centre]
pretrained = false
steps = 2
"""


@pytest.fixture
def follow_next_steps(tmp_path, monkeypatch, capsys):
    """Run a command and then each suggested one, up to a step that needs Kaggle or a person. Returns their names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "DEFAULT_RECIPE", str(write_recipe(tmp_path, SMALL_RECIPE, "best")))

    def follow_steps(*words):
        capsys.readouterr()
        main([*map(str, words)])
        lines = capsys.readouterr().err.splitlines()
        assert [line for line in lines if line.startswith("Next: ")] == lines[-1:]
        suggestions = re.findall(r"`(.+?)`", lines[-1])
        assert len(suggestions) <= 1
        if not suggestions:
            return [words[0]]
        program, *next_words = shlex.split(suggestions[0])
        if program in ("python", sys.executable):
            assert Path(next_words[0]).is_file()
            return [words[0], Path(next_words[0]).name]
        return [words[0], *follow_steps(*next_words)]

    return follow_steps


def test_an_import_leads_to_a_report(small_data, follow_next_steps, monkeypatch):
    install_stub_models(monkeypatch)
    steps = follow_next_steps(
        "import", small_data / TRAIN_CSV, "--images", small_data / IMAGES / "train", "--out", "my data"
    )
    assert steps == ["import", "train", "predict", "report"]
    assert Path("val-predictions-report.html").is_file()


def test_a_check_leads_to_a_submission(small_data, follow_next_steps, monkeypatch):
    install_stub_models(monkeypatch)
    assert follow_next_steps("check", small_data)[:3] == ["check", "train", "predict"]
    assert Path("submission.csv").is_file()


def test_a_refit_leads_to_a_validated_blend(best_demo, follow_next_steps):
    steps = follow_next_steps("refit", best_demo / "run", "--set", "fusion.max_rows=50", "--out", "refitted")
    assert steps == ["refit", "compare", "fuse", "validate", "submit.py"]


def test_a_score_leads_to_a_report(best_demo, follow_next_steps):
    shutil.copy(best_demo / "run/predictions/ensemble.csv", "val.csv")
    assert follow_next_steps("score", "val.csv", best_demo / "synthetic" / VAL_CSV) == ["score", "report"]
