"""Failure modes that Kaggle's users report, and the kernel that several models share."""

import json
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from riva_kit.cli import main, submit_main
from riva_kit.data.images import list_images
from riva_kit.data.submission import validate_submission
from riva_kit.kaggle.account import cost, sessions
from riva_kit.kaggle.settings import make_settings
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs.train.schedule import schedule_tasks
from riva_kit.utils.files import read_json, write_text
from tests.kaggle import executors
from tests.kaggle.server import DOCKER_IMAGE, HUNG_RESULT, TOKEN, USER, ApiError, KernelRun
from tests.kaggle.test_flow import API_METHODS, SimulatedKill, kill_at_request, list_kill_points
from tests.support import IMAGES, QUICK_BEST, write_recipe

RUN = ("kaggle", "run", "--recipe", "paper")
SHARED = f"{USER}/riva-paper-shared"
ONE_PUSH_EACH = {"riva-paper-shared": 1, "riva-paper-inference": 1}


@pytest.fixture
def oauth_sign_in(kaggle, monkeypatch, tmp_path):
    """The 12-hour token that `kaggle auth login` stores."""
    for variable in ("KAGGLE_USERNAME", "KAGGLE_KEY"):
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    stored = {"refresh_token": kaggle.refresh_token, "access_token": TOKEN, "username": USER}
    (tmp_path / "home/.kaggle").mkdir(parents=True)
    expiry = {"access_token_expiration": (datetime.now(UTC) + timedelta(hours=1)).isoformat()}
    (tmp_path / "home/.kaggle/credentials.json").write_text(json.dumps(stored | expiry))


@pytest.fixture
def fast_forward_hangs(kaggle, monkeypatch):
    """Each poll of a hung kernel advances the clock by an hour."""

    def get_time():
        runs = (run for by_slug in (kaggle.kernels, kaggle.deleted) for runs in list(by_slug.values()) for run in runs)
        return time.time() + 3600 * sum(run.polls for run in runs if run.result == HUNG_RESULT)

    for module in (sessions, cost):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=get_time))


def queue_executors(kaggle, slug, *queued_executors):
    """The first runs of the kernel `slug` use `queued_executors`, and all other runs use the stub executor."""
    pending = list(queued_executors)
    kaggle.execute = lambda request, *rest: (
        pending.pop(0) if pending and request["slug"] == slug else executors.execute_stub
    )(request, *rest)


def execute_hang(*_):
    return HUNG_RESULT


def list_pushed_models(runs):
    return [
        settings.get_trained_models(name)
        for settings, name in (executors.parse_kernel_settings(run.request) for run in runs)
    ]


@pytest.mark.parametrize(("recipe", "planned", "limits"), [("paper", 5.0, 5.5), ("best", 7.0, 8.3)])
def test_the_plan_uses_both_gpus_and_the_stated_bound_covers_every_timeout(kaggle, capsys, recipe, planned, limits):
    settings = make_settings(load_recipe(recipe, "kaggle"), USER)
    main(["kaggle", "run", "--recipe", recipe])
    runs = [run for versions in kaggle.kernels.values() for run in versions]
    for name in {executors.parse_kernel_settings(run.request)[1] for run in runs} - {"inference"}:
        durations = dict(enumerate(settings.get_fold_durations(name)))
        assert len(schedule_tasks(durations, 2)) == 2
        assert sum(durations.values()) == pytest.approx(2 * 60 * settings.get_planned_minutes(name))
    progress = capsys.readouterr().err
    assert f"{planned:.1f} GPU hours are planned" in progress
    timeouts = [run.request["sessionTimeoutSeconds"] / 3600 + 5 / 60 for run in runs]
    assert sum(timeouts) == pytest.approx(limits, abs=0.05)
    assert f"spends at most {sum(timeouts) + max(timeouts):.1f}" in progress


def test_models_that_share_a_kernel_have_separate_datasets_and_can_be_retrained_separately(kaggle, tmp_path, riva):
    riva(*RUN)
    assert kaggle.count_pushes() == ONE_PUSH_EACH
    assert list(kaggle.count_versions().values()) == [1, 1, 1]
    riva(*RUN, "--recipe", write_recipe(tmp_path, "[yolo]\nfrozen_layers = 5"))
    assert kaggle.count_pushes() == ONE_PUSH_EACH | {"riva-paper-yolo-transfer": 1, "riva-paper-inference": 2}


def test_a_change_to_one_model_does_not_waste_the_shared_kernel_that_is_running(kaggle, tmp_path, riva, monkeypatch):
    kill_at_request(monkeypatch, "GetKernelSessionStatus", 1, arrives=False)
    with pytest.raises(SimulatedKill):
        riva(*RUN)
    riva(*RUN, "--recipe", write_recipe(tmp_path, "[yolo]\nfrozen_layers = 5"))
    riva(*RUN)
    assert kaggle.count_pushes() == ONE_PUSH_EACH | {"riva-paper-yolo-transfer": 1, "riva-paper-inference": 2}


@pytest.mark.parametrize(
    ("method", "count", "arrives"),
    list_kill_points([(method, 1) for method in [*API_METHODS[:5], "DeleteKernel"]], ["DeleteKernel"]),
)
def test_a_kill_around_a_rejected_shared_push_duplicates_nothing(kaggle, riva, monkeypatch, method, count, arrives):
    kaggle.other_gpu_sessions = 2
    kill_at_request(monkeypatch, method, count, arrives)
    with pytest.raises(SimulatedKill):
        riva(*RUN)
    riva(*RUN)
    assert (kaggle.count_pushes(), kaggle.versionless) == (ONE_PUSH_EACH, set())


def test_a_rejected_first_push_leaves_its_slug_usable(kaggle, riva):
    kaggle.other_gpu_sessions = 4
    riva(*RUN)
    assert (kaggle.count_pushes(), kaggle.versionless, kaggle.calls["DeleteKernel"]) == (ONE_PUSH_EACH, set(), 3)


@pytest.mark.parametrize("conflict", ["versionless", "titles_taken"])
def test_a_users_conflicting_notebook_is_left_unchanged(kaggle, riva, conflict):
    getattr(kaggle, conflict).add(SHARED)
    riva(*RUN)
    assert kaggle.count_pushes() == {"riva-paper-shared-2": 1, "riva-paper-inference": 1}
    assert not kaggle.calls["DeleteKernel"]
    assert "riva-paper-shared-2: complete" in riva("kaggle", "status", "--recipe", "paper")


def test_a_permanent_conflict_stops_the_run(kaggle, riva):
    kaggle.inject_faults("SaveKernel", *[ApiError(409, "Something conflicts").response] * 50)
    with pytest.raises(SystemExit, match="Something conflicts"):
        riva(*RUN)


@pytest.mark.parametrize("status", [401, 403])
def test_an_expired_token_is_renewed_and_no_kernel_is_treated_as_missing(kaggle, oauth_sign_in, riva, status):
    kaggle.expired_status = status
    queue_executors(kaggle, SHARED, lambda *arguments: kaggle.tokens.clear() or executors.execute_stub(*arguments))
    riva(*RUN)
    assert (kaggle.count_pushes(), kaggle.calls["GenerateAccessToken"]) == (ONE_PUSH_EACH, 1)
    assert not [p for p in Path("runs").rglob("*") if p.is_file() and b"secret-" in p.read_bytes()]


def test_a_sign_in_that_cannot_be_renewed_stops_the_run_and_keeps_the_kernel(kaggle, oauth_sign_in, riva):
    refresh_token, kaggle.refresh_token = kaggle.refresh_token, "revoked"
    queue_executors(kaggle, SHARED, lambda *arguments: kaggle.tokens.clear() or executors.execute_stub(*arguments))
    with pytest.raises(SystemExit, match=r"kaggle auth login.*keep running"):
        riva(*RUN)
    kaggle.refresh_token = refresh_token
    riva(*RUN)
    assert kaggle.count_pushes() == ONE_PUSH_EACH


def test_a_hung_kernel_is_stopped_and_pushed_again(kaggle, fast_forward_hangs, riva):
    queue_executors(kaggle, SHARED, execute_hang)
    riva(*RUN)
    assert (len(kaggle.deleted[SHARED]), len(kaggle.kernels[SHARED])) == (1, 1)


def test_retries_never_exceed_the_bound(kaggle, fast_forward_hangs, riva):
    queue_executors(kaggle, SHARED, execute_hang, execute_hang)
    with pytest.raises(SystemExit, match="it hung"):
        riva(*RUN)
    assert (len(kaggle.deleted[SHARED]), len(kaggle.kernels[SHARED])) == (2, 0)


def test_a_kernel_that_never_finishes_its_models_is_not_continued_beyond_the_bound(kaggle, riva, monkeypatch):
    hours = iter(range(0, 10**6, 3600))
    monkeypatch.setattr(cost, "time", SimpleNamespace(time=lambda: next(hours)))
    kaggle.execute = lambda *arguments: executors.execute_stub(*arguments, paused_models=["yolo-loss"])
    with pytest.raises(SystemExit, match=r"could exceed the 10\.4 hours"):
        riva(*RUN)


def test_a_hung_notebook_that_the_run_did_not_create_is_not_deleted(kaggle, fast_forward_hangs, riva):
    riva(*RUN)
    queue_executors(kaggle, SHARED, execute_hang)
    with pytest.raises(SystemExit, match=r"did not create all of its versions\. Stop it at .*riva-paper-shared"):
        riva(*RUN, "--minutes", 100, "--out", "another")
    assert not kaggle.calls["DeleteKernel"]


def test_a_crashed_fold_is_resumed_without_the_finished_models(kaggle, riva):
    queue_executors(
        kaggle,
        SHARED,
        lambda *arguments: executors.execute_stub(*arguments, ["yolo-loss", "yolo-sampling"], "It crashed."),
    )
    riva(*RUN)
    first, second = kaggle.kernels[SHARED]
    assert list_pushed_models([second]) == [["yolo-loss", "yolo-sampling"]]
    assert (first.request["sessionTimeoutSeconds"], second.request["sessionTimeoutSeconds"]) == (290 * 60, 30 * 60)
    assert second.request["datasetDataSources"] == [f"{USER}/riva-paper-yolo-{name}-r" for name in ("loss", "sampling")]


def test_a_fold_that_crashes_twice_with_the_same_cause_stops_the_run(kaggle, riva):
    kaggle.execute = lambda *arguments: executors.execute_stub(*arguments, ["yolo-loss"], "The loss is not finite.")
    with pytest.raises(SystemExit, match="yolo-loss failed: The loss is not finite"):
        riva(*RUN)
    assert kaggle.count_pushes() == {"riva-paper-shared": 1, "riva-paper-yolo-loss": 1}


def test_a_new_version_waits_until_the_first_is_processed(kaggle, tmp_path, riva, monkeypatch):
    kill_at_request(monkeypatch, "CreateDataset", 1, arrives=True)
    with pytest.raises(SimulatedKill):
        riva(*RUN)
    kaggle.datasets[f"{USER}/riva-paper-yolo-loss-w"].processing = 30
    riva(*RUN, "--recipe", write_recipe(tmp_path, "[models.yolo-loss]\nepochs = 5"))
    assert kaggle.count_versions()["riva-paper-yolo-loss-w"] == 2


def test_stop_deletes_a_running_kernel_but_no_unfetched_output_unless_forced(kaggle, riva, monkeypatch):
    stop = ("kaggle", "stop", "--recipe", "paper")
    with pytest.raises(SystemExit, match="holds no Kaggle run"):
        riva(*stop)
    for minutes, executor in ((100, executors.execute_stub), (200, execute_hang)):
        queue_executors(kaggle, SHARED, executor)
        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
            kill_at_request(patch, "GetKernelSessionStatus", 1, arrives=True)
            riva(*RUN, "--minutes", minutes)
    with pytest.raises(SystemExit, match="output is not fetched yet"):
        riva(*stop)
    assert not kaggle.calls["DeleteKernel"]
    assert "riva-paper-shared is stopped" in riva(*stop, "--force")
    assert "None of this run's kernels is running" in riva(*stop)
    assert "is valid" in riva(*RUN, "--minutes", 200)


def test_a_smoke_run_forecasts_the_real_run_and_suggests_its_docker_image(kaggle, capsys):
    main([*RUN, "--smoke"])
    output, progress = capsys.readouterr()
    (row,) = (line.split() for line in output.splitlines() if line.startswith("yolo-loss"))
    assert row == ["yolo-loss", "2", "11.0", "9.0", "20000", "66.7"]  # 180 minutes would give 21,600 steps.
    assert f"--docker-image {DOCKER_IMAGE}" in progress
    main([*RUN, "--docker-image", DOCKER_IMAGE])
    assert kaggle.kernels[SHARED][0].request["dockerImage"] == DOCKER_IMAGE


def test_a_fallback_csv_is_kept_but_is_not_a_result_and_is_not_submitted(kaggle, riva):
    def execute_with_timeout(request, inputs, output):
        result = executors.execute_stub(request, inputs, output)
        (output / "run/manifest.json").unlink()
        (output / "unscored.txt").write_text("The time ran out.")
        return result

    queue_executors(kaggle, f"{USER}/riva-paper-inference", execute_with_timeout)
    with pytest.raises(SystemExit, match="inference failed: The time ran out"):
        riva(*RUN, "--submit")
    assert not Path("runs/kaggle-paper/submission.csv").exists()
    (fallback,) = Path("runs/kaggle-paper").glob("results/*.fallback/submission.csv")
    with pytest.raises(SystemExit, match="is the fallback CSV"):
        submit_main([str(fallback)])
    assert (kaggle.count_pushes(), kaggle.submissions) == (ONE_PUSH_EACH, [])

    submit_main([str(fallback), "--force"])
    assert " val " not in kaggle.submissions[0]["description"]
    assert "is valid" in riva(*RUN)
    assert kaggle.count_pushes() == ONE_PUSH_EACH | {"riva-paper-inference": 2}


def test_a_kernel_in_an_unknown_state_is_neither_deleted_nor_pushed_again(kaggle, riva):
    queue_executors(kaggle, SHARED, lambda *_: ("HIBERNATING", "", ""))
    with pytest.raises(SystemExit, match="stays in the state HIBERNATING"):
        riva(*RUN)
    assert "riva-paper-shared: hibernating" in riva("kaggle", "status", "--recipe", "paper")
    assert (kaggle.count_pushes(), kaggle.calls["DeleteKernel"]) == ({"riva-paper-shared": 1}, 0)
    assert "riva-paper-shared is stopped" in riva("kaggle", "stop", "--recipe", "paper")


def run_with_faults(kaggle, data, recipe, size):
    """Run real kernels with two devices each, and inject every kind of fault. Returns each kernel's log."""
    line = "        torch.set_num_threads(self.thread_count)\n"  # in FoldTraining.train
    crash = f"{line}        assert self.name != 'fold3', 'a crash'\n"

    def execute_with_crash(request, *rest):
        assert line in request["text"]
        kaggle.tokens.clear()
        return executors.execute_in_subprocess(request | {"text": request["text"].replace(line, crash)}, *rest)

    faulty_executors = {f"{USER}/riva-best-centre": [execute_with_crash, execute_hang]}
    kaggle.data, kaggle.other_gpu_sessions = data, 2
    kaggle.execute = lambda request, *rest: (
        faulty_executors.get(request["slug"]) or [executors.execute_in_subprocess]
    ).pop(0)(request, *rest)
    main(["kaggle", "run", "--recipe", str(recipe), "--size", size])
    validate_submission(Path("runs/kaggle-best/submission.csv"), list_images(data / IMAGES / "test"))
    slug = f"{USER}/riva-best-centre"
    assert kaggle.other_gpu_sessions < 2  # One of them has caused a rejected push.
    assert (len(kaggle.deleted[slug]), kaggle.calls["GenerateAccessToken"]) == (2, 1)
    return [run.result[2] for run in [*kaggle.deleted[slug], *kaggle.kernels[slug]]]


@pytest.mark.slow
@pytest.mark.usefixtures("oauth_sign_in", "fast_forward_hangs")
def test_a_run_survives_a_rejected_push_a_crash_an_expired_token_and_a_hang(kaggle, small_data, tmp_path):
    text = (
        QUICK_BEST.replace("steps = 2", "enabled = false") + '[folds]\nparts = 4\ncover = "all"\n[kaggle]\ndevices = 2'
    )
    crashed, _, last = run_with_faults(kaggle, small_data, write_recipe(tmp_path, text, "best"), "demo")
    assert "centre fold3 failed: AssertionError: a crash" in crashed
    assert "centre fold2: training" in crashed  # It came before fold3 on that device.
    assert "centre fold2" not in last
    assert "centre fold3: training" in last
    assert all(f"{crashed}{last}".count(f"centre fold{number}: training") == 1 for number in range(4))


@pytest.mark.parametrize(
    ("release", "message"), [("0.2.0", r"0\.2\.0 or earlier"), ("0.3.0", "other code: .*"), ("0.4.0", "other code: .*")]
)
def test_a_run_of_an_earlier_release_keeps_its_fetched_weights_and_its_running_kernel(
    kaggle, tmp_path, riva, release, message
):
    """Each fixture maps paths to the text that this release wrote, with placeholders for weights.

    In out/, yolo-loss is fetched and yolo-sampling has failed. yolo-transfer is running, and leaves kernel-output/.
    """
    for path, text in read_json(Path(__file__).with_name("fixtures") / f"run-{release}.json").items():
        write_text(tmp_path / path, text)
    (finished_thread := threading.Thread()).start()
    for name, state in {"yolo-loss": "COMPLETE", "yolo-transfer": "COMPLETE", "yolo-sampling": "ERROR"}.items():
        run = KernelRun({"text": ""}, tmp_path / "kernel-output", finished_thread, 1, state, (state, "", ""))
        kaggle.kernels[f"{USER}/riva-paper-{name}"].append(run)
    command = [*RUN, "--out", "out"]
    with pytest.raises(SystemExit, match=rf"{message}\. Add --keep"):
        riva(*command)
    with pytest.raises(SystemExit, match=r"other settings or data: .* Add --retrain"):  # as if the recipe were new
        riva(*command, "--minutes", 100)
    assert "is valid" in riva(*command, "--keep")
    counts = {"yolo-loss": 1, "yolo-transfer": 1, "yolo-sampling": 2, "inference": 1}
    assert kaggle.count_pushes() == {f"riva-paper-{name}": count for name, count in counts.items()}
