"""Each "Next:" line keeps the options that identify the run, and works as printed."""

import re
import shlex
from pathlib import Path

import pytest

from riva_kit.cli import main, submit_main
from riva_kit.data.submission import write_submission
from riva_kit.kaggle.settings import COMPETITION_SLUGS
from tests.kaggle.server import DOCKER_IMAGE
from tests.support import make_boxes

OPTIONS = ["--recipe", "paper", "--set", "fusion.iou=0.6", "--set", "yolo.seed=3", "--minutes", "100"]
OPTIONS += ["--competition", "preliminary", "--out", "my run; $HOME"]


@pytest.fixture
def get_next_step(kaggle, capsys):
    """Run a command line, and return the command line that it suggests."""

    def run_command(*words):
        capsys.readouterr()
        main(words[1:]) if words[0] == "riva" else submit_main(words[2:])
        return shlex.split(re.fullmatch(r"Next: .*`(.*)`.*", capsys.readouterr().err.splitlines()[-1])[1])

    return run_command


def test_next_steps_lead_from_doctor_to_status(kaggle, get_next_step):
    smoke_run = get_next_step("riva", "kaggle", "doctor", *OPTIONS)
    assert smoke_run == ["riva", "kaggle", "run", *OPTIONS, "--smoke"]
    real_run = get_next_step(*smoke_run)
    assert real_run == ["riva", "kaggle", "run", *OPTIONS, "--docker-image", DOCKER_IMAGE]
    status = get_next_step(*get_next_step(*real_run))
    assert status == ["riva", "kaggle", "status", *OPTIONS]
    assert sorted(get_next_step(*status)) == sorted(real_run)
    assert list(kaggle.count_pushes().values()) == [1, 1, 1, 1]
    assert [submission["competition"] for submission in kaggle.submissions] == [COMPETITION_SLUGS["preliminary"]]


def test_stop_and_status_suggest_the_same_smoke_run(kaggle, get_next_step):
    smoke_run = ["riva", "kaggle", "run", *OPTIONS, "--smoke"]
    assert sorted(get_next_step("riva", "kaggle", "status", *OPTIONS, "--smoke")) == sorted(smoke_run)  # no journal
    get_next_step(*smoke_run)
    for subcommand in ("stop", "status"):
        for options in ([*OPTIONS, "--smoke"], OPTIONS[-2:]):
            suggested = get_next_step("riva", "kaggle", subcommand, *options)
            assert sorted(suggested) == sorted(smoke_run)
    get_next_step(*suggested)
    assert kaggle.count_pushes() == {"riva-smoke-paper-shared": 1, "riva-smoke-paper-inference": 1}


def test_submit_keeps_its_message_and_competition(kaggle, get_next_step):
    write_submission(make_boxes(("a.png", 300, 300, 0.5, 0)), Path("my file.csv"))
    upload = get_next_step("python", "submit.py", "my file.csv", "--message=-it's", "--track", "b", "--dry-run")
    assert get_next_step(*upload) == ["riva", "kaggle", "status", "--track", "b"]
    (submission,) = kaggle.submissions
    assert (submission["competition"], submission["description"].split()[0]) == (COMPETITION_SLUGS["track-b"], "-it's")
