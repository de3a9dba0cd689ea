import base64
import os
import re
from pathlib import Path

import pytest

from riva_kit.cli import main, submit_main
from riva_kit.data.check import load_data
from riva_kit.data.sipakmed import KAGGLE_DATASET
from riva_kit.data.submission import write_submission
from riva_kit.kaggle.settings import COMPETITION_SLUGS, make_settings
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs.store.manifest import RunManifest, read_model_manifest
from tests.kaggle.server import KEY, TOKEN, USER, ApiError
from tests.support import make_boxes

COMPETITION = COMPETITION_SLUGS["track-a"]


@pytest.fixture
def submit(kaggle, capsys):
    write_submission(make_boxes(("a.png", 300, 300, 0.5, 1)), Path("s.csv"))

    def run_submit(*options, file="s.csv"):
        submit_main([str(file), "-m", "my message", *options])
        return capsys.readouterr().out

    return run_submit


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda server: os.environ.pop("KAGGLE_KEY"), "No Kaggle credentials"),
        (lambda server: os.environ.update(KAGGLE_KEY="wrong"), "Unauthenticated. Create a token"),
        (lambda server: server.competitions[COMPETITION].clear(), "Accept the rules at"),
        (lambda server: server.competitions.clear(), "Check the slug"),
        (
            lambda server: server.quota.update(timeUsed="86400s", timeReserved="3600.5s"),
            "5.0 GPU hours are left.*Saturday 09",
        ),
        (lambda server: server.quota.clear(), "0.0 GPU hours are left"),
        (lambda server: server.datasets.pop(KAGGLE_DATASET), "--sipakmed OWNER/SLUG"),
    ],
)
@pytest.mark.parametrize("command", ["doctor", "run"])
def test_no_kernel_is_pushed_if_an_account_check_fails(kaggle, riva, command, inject_fault, message):
    inject_fault(kaggle)
    with pytest.raises(SystemExit, match=message):
        riva("kaggle", command, "--recipe", "paper")
    assert not kaggle.calls["SaveKernel"]


@pytest.mark.parametrize("command", ["doctor", "run"])
def test_an_architecture_that_kaggles_timm_lacks_is_refused_before_any_request(kaggle, riva, command):
    with pytest.raises(SystemExit, match="cannot build cspnext_tiny"):
        riva("kaggle", command, "--size", "demo", "--set", "centre.backbone=cspnext_tiny")
    assert not kaggle.calls


def test_a_token_works_unless_it_has_expired_and_is_never_printed(kaggle, capsys, monkeypatch):
    monkeypatch.setenv("VERBOSE", "1")
    main(["kaggle", "doctor", "--recipe", "paper"])  # with the legacy key
    monkeypatch.setenv("KAGGLE_API_TOKEN", TOKEN)
    main(["kaggle", "doctor", "--recipe", "paper"])
    output = "".join(capsys.readouterr())
    assert output.count(f"Signed in as {USER}") == 2
    assert TOKEN not in output
    assert KEY not in output
    assert base64.b64encode(f"{USER}:{KEY}".encode()).decode() not in output
    monkeypatch.setenv("KAGGLE_API_TOKEN", "expired")
    with pytest.raises(SystemExit, match="token in KAGGLE_API_TOKEN has expired"):
        main(["kaggle", "doctor", "--recipe", "paper"])


def test_closed_submissions_block_only_submitting(kaggle, riva):
    kaggle.competitions[COMPETITION]["submissionsDisabled"] = True
    assert f"note {COMPETITION} takes no more submissions" in riva("kaggle", "doctor", "--recipe", "paper")
    with pytest.raises(SystemExit, match="takes no more submissions"):
        riva("kaggle", "run", "--recipe", "paper", "--submit")
    assert Path("runs/kaggle-paper/submission.csv").exists()
    assert not kaggle.calls["StartSubmissionUpload"]


def test_status_lists_public_and_local_scores(kaggle, riva, submit):
    riva("kaggle", "run", "--recipe", "paper")
    submit(file="runs/kaggle-paper/submission.csv")
    output = riva("kaggle", "status", "--recipe", "paper")
    assert "30.0 GPU hours" in output
    assert "riva-paper-inference: complete" in output
    assert output.splitlines()[-1].split()[2:] == ["0.123", "0.2500", "my", "message"]
    assert "riva-best-centre: not pushed" in riva("kaggle", "status")


def test_download_extracts_the_competition_data(kaggle, small_data, riva):
    kaggle.data = small_data
    directory = Path(riva("kaggle", "download", "--competition", "preliminary").strip())
    assert load_data(directory).fingerprint == load_data(small_data).fingerprint
    with pytest.raises(SystemExit, match="not empty"):
        riva("kaggle", "download", "--out", directory)


def test_the_official_client_pushes_built_kernels(kaggle, riva):
    from kaggle.api.kaggle_api_extended import KaggleApi

    (api := KaggleApi()).authenticate()
    kaggle.execute = lambda *_: ("COMPLETE", "", "")
    for options in ([], ["--notebook"]):
        directory = riva("kaggle", "build", "--owner", USER, "--out", f"built{len(options)}", *options).splitlines()[0]
        assert api.kernels_push(directory).version_number == 1
    assert [runs[0].request["kernelType"] for runs in kaggle.kernels.values()] == ["script", "notebook"]


def test_a_dry_run_and_an_invalid_file_reach_no_server(kaggle, submit):
    assert "Nothing was sent" in submit("--dry-run")
    with pytest.raises(SystemExit, match="Track B has only 0"):
        submit("--competition", "track-b")
    assert not kaggle.calls


def test_a_duplicate_submission_on_any_page_is_rejected_unless_forced(kaggle, submit):
    assert "public score 0.123" in submit()
    for conf in (0.1, 0.2, 0.3):
        write_submission(make_boxes(("a.png", 300, 300, conf, 1)), Path("other.csv"))
        submit(file="other.csv")
    with pytest.raises(SystemExit, match=r"already submitted\. Submission 1: public score 0\.123"):
        submit()
    assert "Submission 5" in submit("--force")
    with pytest.raises(SystemExit, match="No submissions are left today"):
        submit("--force")
    assert len(kaggle.submissions) == 5


def test_the_synthetic_demo_is_not_submitted(kaggle, submit, best_demo):
    with pytest.raises(SystemExit, match="synthetic demo"):
        submit(file=best_demo / "submission.csv")


def test_a_final_run_is_submitted_without_a_validation_score(kaggle, submit):
    RunManifest().write(Path("final"), [])
    assert "public score 0.123" in submit("--run", "final")
    assert re.fullmatch(r"my message \[riva [0-9a-f]{12}\]", kaggle.submissions[0]["description"])


def reject_submission(content):
    raise ValueError("Evaluation exception: wrong column")


@pytest.mark.parametrize(
    ("inject_fault", "message", "submission_count"),
    [
        (lambda server: server.inject_faults("Upload", (500, b"")), "Nothing was submitted", 0),
        (
            lambda server: server.inject_faults("CreateSubmission", ApiError(400, "Name it submission.csv").response),
            "Name it submission",
            0,
        ),
        (lambda server: server.inject_faults("CreateSubmission", "drop"), "safe to run this again", 0),
        (lambda server: server.competitions[COMPETITION].update(isKernelsSubmissionsOnly=True), "notebooks only", 0),
        (lambda server: server.competitions[COMPETITION].clear(), "Accept the rules", 0),
        (
            lambda server: setattr(server, "score", reject_submission),
            "could not score submission 1: Evaluation exception: wrong column",
            1,
        ),
    ],
)
def test_a_failed_submission_exits_with_its_cause(kaggle, submit, inject_fault, message, submission_count):
    inject_fault(kaggle)
    with pytest.raises(SystemExit, match=message):
        submit()
    assert len(kaggle.submissions) == submission_count


def test_a_notebook_publishes_its_weights_privately_through_kagglehub(kaggle, best_demo):
    from riva_kit.kaggle.kernel.training import publish_weights

    publish_weights(make_settings(load_recipe("best", "demo"), USER), "centre", best_demo / "outputs/centre")
    dataset = kaggle.datasets[f"{USER}/riva-best-centre-w"]
    assert dataset.private
    assert read_model_manifest(dataset.versions[0]).model == "centre"
