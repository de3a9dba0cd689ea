import io
import threading
from pathlib import Path

import pandas as pd
import pytest
from requests import Session

from riva_kit.cli import main
from riva_kit.data.sipakmed import KAGGLE_DATASET
from riva_kit.kaggle.account import client
from riva_kit.runs.store import source_code
from riva_kit.runs.store.manifest import read_run_manifest
from tests.kaggle import executors
from tests.kaggle.server import KEY, USER, ApiError, get_api_method
from tests.support import IMAGES, VAL_CSV, score_with_pycocotools, write_recipe

MODELS = ("yolo-loss", "yolo-transfer", "yolo-sampling")
ONE_PUSH_EACH = dict.fromkeys([f"riva-paper-{name}" for name in (*MODELS, "inference")], 1)
ONE_VERSION_EACH = dict.fromkeys([f"riva-paper-{name}-w" for name in MODELS], 1)
RUN = ("kaggle", "run", "--recipe", "single-device/recipe.toml")
# A run of one model sends a third of the requests, and suffices where concurrent kernels play no part.
ONE_MODEL_RUN = (*RUN, "--set", "yolo.enabled=false", "--set", "models.yolo-loss.enabled=true")
ONE_MODEL_PUSHES = {"riva-paper-yolo-loss": 1, "riva-paper-inference": 1}
ONE_MODEL_VERSIONS = {"riva-paper-yolo-loss-w": 1}


def write_single_device_recipe(directory, text):
    """The paper's recipe with one device per kernel, so that each model has a separate kernel."""
    return write_recipe(directory, f"{text}\n[kaggle]\ndevices = 1")


@pytest.fixture(autouse=True)
def default_recipe(tmp_path):
    (tmp_path / "single-device").mkdir()
    write_single_device_recipe(tmp_path / "single-device", "")


def test_real_kernels_produce_a_submission_whose_public_score_is_the_local_one(
    kaggle, data_copy, tmp_path, riva, monkeypatch
):
    for path in (data_copy / IMAGES / "test").iterdir():
        path.unlink()
    for path in (data_copy / IMAGES / "val").iterdir():  # test images whose labels the server knows
        (data_copy / IMAGES / "test" / path.name).write_bytes(path.read_bytes())
    kaggle.data, kaggle.execute = data_copy, executors.execute_in_process
    kaggle.score = lambda csv: (
        f"{score_with_pycocotools(pd.read_csv(io.BytesIO(csv)), pd.read_csv(data_copy / VAL_CSV))[0]:.4f}"
    )
    recipe = write_recipe(tmp_path, "[centre]\nsteps = 100\n[models]\nclassifier.enabled = false", "best")
    output = riva("kaggle", "run", "--recipe", recipe, "--size", "demo", "--submit")
    (run,) = Path("runs/kaggle-best").glob("results/*/run")
    local, public = read_run_manifest(run).scores["ensemble"].map50_95, kaggle.submissions[0]["publicScore"]
    assert float(public) == pytest.approx(local, abs=1e-3)
    assert local > 0.2
    assert f"public score {public}" in output
    assert Path("runs/kaggle-best/report.html").exists()
    assert "rows for 3 images" in riva("predict", run, data_copy, "--out", "again.csv")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_run_is_private_time_limited_and_idempotent(kaggle, capsys):
    for _ in range(2):
        main([*RUN, "--submit"])
    out, progress = capsys.readouterr()
    assert (kaggle.count_pushes(), kaggle.count_versions(), len(kaggle.submissions)) == (
        ONE_PUSH_EACH,
        ONE_VERSION_EACH,
        1,
    )
    assert kaggle.max_active_kernels == 2
    assert all(dataset.private for name, dataset in kaggle.datasets.items() if USER in name)
    for (run,) in filter(None, kaggle.kernels.values()):
        assert run.request["isPrivate"]
        assert 0 < run.request["sessionTimeoutSeconds"] <= 200 * 60
    assert out.count("public score 0.123") == 2
    for text in ("9.5 GPU hours are planned", "spends at most 0.0", "yolo-loss | epoch 1 of 100"):
        assert text in progress


@pytest.mark.parametrize(
    ("text", "options", "rerun_steps"),
    [
        ("[fusion]\niou = 0.6", [], ["inference"]),
        ("", ["--competition", "preliminary"], ["inference"]),
        ("[models.yolo-loss]\nepochs = 5", [], ["yolo-loss", "inference"]),
        ("", ["--train-competition", "preliminary"], [*MODELS, "inference"]),
    ],
)
def test_a_change_reruns_only_the_affected_steps(kaggle, tmp_path, riva, text, options, rerun_steps):
    riva(*RUN)
    riva(*RUN, "--recipe", write_single_device_recipe(tmp_path, text), *options)
    pushes = ONE_PUSH_EACH | {f"riva-paper-{name}": 2 for name in rerun_steps}
    assert kaggle.count_pushes() == pushes
    assert kaggle.count_versions() == {f"{name}-w": total for name, total in pushes.items() if "inference" not in name}
    riva(*RUN, "--train-competition", "track-a")  # Reverting needs no kernel.
    assert kaggle.count_pushes() == pushes


def test_a_smoke_run_has_separate_slugs(kaggle, riva):
    assert "mean nothing" in riva(*RUN, "--smoke")
    assert all("smoke" in slug for slug in [*kaggle.count_pushes(), *kaggle.count_versions()])
    riva(*RUN)
    assert kaggle.count_pushes().items() > ONE_PUSH_EACH.items()


def test_a_new_output_directory_recovers_the_pushed_kernels(kaggle, riva):
    riva(*RUN)
    riva(*RUN, "--out", "elsewhere")
    assert kaggle.count_pushes() == ONE_PUSH_EACH


class SimulatedKill(BaseException):
    pass


API_METHODS = [
    "GetKernel",
    "SaveKernel",
    "GetKernelSessionStatus",
    "ListKernelSessionOutput",
    "Download",
    "StartBlobUpload",
]
API_METHODS += [
    "Upload",
    "CreateDataset",
    "GetDatasetStatus",
    "StartSubmissionUpload",
    "CreateSubmission",
    "GetSubmission",
]
LATER_KILL_POINTS = [("SaveKernel", 3), ("SaveKernel", 4), ("Download", 17), ("CreateDataset", 3), ("Upload", 16)]


def kill_at_request(monkeypatch, method, call_number, arrives):
    send, matching_requests = Session.send, []

    def send_or_kill(session, request, **options):
        if (
            get_api_method(request.method, request.url) == method
            and threading.current_thread() is threading.main_thread()
        ):
            matching_requests.append(request)
            if len(matching_requests) == call_number:
                if arrives:
                    send(session, request, **options)
                raise SimulatedKill
        return send(session, request, **options)

    monkeypatch.setattr(Session, "send", send_or_kill)


def list_kill_points(points, default_methods):
    """Each point, before and after its request arrives. All are slow, except call 1 of `default_methods`."""
    return [
        pytest.param(
            method,
            call_number,
            arrives,
            marks=[] if call_number == 1 and method in default_methods else pytest.mark.slow,
        )
        for method, call_number in points
        for arrives in (False, True)
    ]


@pytest.mark.parametrize(
    ("method", "call_number", "arrives"),
    list_kill_points(
        [*((step, 1) for step in API_METHODS), *LATER_KILL_POINTS], ["SaveKernel", "CreateDataset", "CreateSubmission"]
    ),
)
def test_a_kill_at_any_request_duplicates_nothing(kaggle, riva, monkeypatch, method, call_number, arrives):
    kill_at_request(monkeypatch, method, call_number, arrives)
    with pytest.raises(SimulatedKill):
        riva(*RUN, "--submit")
    assert "public score 0.123" in riva(*RUN, "--submit")
    assert (kaggle.count_pushes(), kaggle.count_versions(), len(kaggle.submissions)) == (
        ONE_PUSH_EACH,
        ONE_VERSION_EACH,
        1,
    )


@pytest.mark.parametrize("fault", ["lose", "drop", "kill"])
def test_an_unconfirmed_dataset_version_is_created_once(kaggle, tmp_path, riva, monkeypatch, fault):
    riva(*ONE_MODEL_RUN)
    changed = [*ONE_MODEL_RUN, "--recipe", write_single_device_recipe(tmp_path, "[models.yolo-loss]\nepochs = 5")]
    if fault == "kill":
        kill_at_request(monkeypatch, "CreateDatasetVersion", 1, arrives=True)
        with pytest.raises(SimulatedKill):
            riva(*changed)
    else:
        kaggle.inject_faults("CreateDatasetVersion", fault)
    riva(*changed)
    assert kaggle.count_versions() == ONE_MODEL_VERSIONS | {"riva-paper-yolo-loss-w": 2}


@pytest.mark.parametrize(
    ("method", "faults"),
    [
        ("SaveKernel", ["lose"]),
        ("SaveKernel", ["drop"]),
        ("SaveKernel", [ApiError(429, "Slow down").response]),
        ("SaveKernel", [ApiError(409, "A dataset is not ready").response]),
        ("SaveKernel", [(200, {})]),
        ("SaveKernel", [(200, {"error": "Maximum batch GPU session count of 2 reached."})] * 30),
        ("GetKernelSessionStatus", [(200, {"status": "MIGRATING"})] * 3),
        ("GetDatasetStatus", [(200, {"status": "SCANNING"})]),
        ("GetSubmission", [(200, {"status": "RESCORING"})]),
        ("GetKernelSessionStatus", ["drop"] * 20),
        ("GetKernelSessionStatus", [ApiError(403, "Denied").response]),
        ("GetAcceleratorQuotaStatistics", [(503, b"<html>"), ApiError(429, "Slow down").response]),
        ("ListKernelSessionOutput", [(200, {})]),
        ("Download", [ApiError(429, "Slow down").response]),
        ("Download", [(200, b"damaged")]),
        ("Upload", [(503, b"")]),
        ("Upload", [(500, b"")]),
        ("GetDataset", [None, ApiError(500, "Oops").response]),
        ("CreateDataset", ["lose"]),
        ("CreateSubmission", ["lose"]),
        ("LogStream", ["drop"] * 9),
    ],
)
def test_transient_faults_duplicate_nothing(kaggle, riva, method, faults):
    kaggle.inject_faults(method, *faults)
    assert "public score 0.123" in riva(*ONE_MODEL_RUN, "--submit")
    assert (kaggle.count_pushes(), kaggle.count_versions(), len(kaggle.submissions)) == (
        ONE_MODEL_PUSHES,
        ONE_MODEL_VERSIONS,
        1,
    )
    assert not kaggle.faults[method] or method == "LogStream"  # The log stream is opened only as often as needed.


def test_a_hung_request_times_out_and_duplicates_nothing(kaggle, riva, monkeypatch):
    kaggle.inject_faults("GetKernelSessionStatus", "hang")
    send = Session.send

    def send_with_short_timeout(session, request, **options):
        will_hang = kaggle.faults[get_api_method(request.method, request.url)]
        monkeypatch.setattr(client, "SOCKET_TIMEOUT_SECONDS", 0.1 if will_hang else 120)
        return send(session, request, **options)

    monkeypatch.setattr(Session, "send", send_with_short_timeout)
    assert "public score 0.123" in riva(*ONE_MODEL_RUN, "--submit")
    assert (kaggle.count_pushes(), kaggle.count_versions(), len(kaggle.submissions)) == (
        ONE_MODEL_PUSHES,
        ONE_MODEL_VERSIONS,
        1,
    )
    assert kaggle.client_timed_out


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("SaveKernel", (200, {"error": "Maximum weekly GPU quota of 30.00 hours reached."}), "weekly GPU quota"),
        ("SaveKernel", ApiError(400, "The title is taken").response, "The title is taken"),
        ("CreateDataset", (200, {"status": "Error", "error": "Storage is full"}), "Storage is full"),
    ],
)
def test_a_rejected_request_stops_the_run_with_kaggles_message(kaggle, riva, method, fault, message):
    kaggle.inject_faults(method, fault)
    with pytest.raises(SystemExit, match=message):
        riva(*ONE_MODEL_RUN)
    assert not Path("runs/kaggle-paper/submission.csv").exists()
    riva(*ONE_MODEL_RUN)
    assert (kaggle.count_pushes(), kaggle.count_versions()) == (ONE_MODEL_PUSHES, ONE_MODEL_VERSIONS)


@pytest.mark.parametrize(
    ("result", "message", "attempt_count"),
    [
        (("ERROR", "", "last step\nerror: This kernel has no GPU.\n"), "yolo-loss failed: This kernel has no GPU", 1),
        (("ERROR", "", "Traceback\ntorch.OutOfMemoryError: CUDA out of memory\n"), "CUDA out of memory", 2),
        (("CANCEL_ACKNOWLEDGED", "It exceeded the maximum duration.", "last step\n"), "maximum duration", 2),
        (("CANCEL_ACKNOWLEDGED", "", "last step\n"), "its state is CANCEL_ACKNOWLEDGED", 1),  # by the user
        (("EVICTED", "The host was lost.", "last step\n"), "The host was lost", 1),  # a state that the SDK lacks
        (("COMPLETE", "", ""), "its output is incomplete", 1),
    ],
)
def test_a_failed_kernel_reports_its_cause_and_only_it_runs_again(kaggle, riva, capsys, result, message, attempt_count):
    kaggle.execute = lambda request, *rest: (
        result if "loss" in request["slug"] else executors.execute_stub(request, *rest)
    )
    with pytest.raises(SystemExit, match=message):
        riva(*RUN)
    log_lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("yolo-loss | ")]
    expected_lines = [f"yolo-loss | {line}" for line in result[2].splitlines()] * attempt_count
    assert [line for line in log_lines if "epoch 1 of 100" not in line] == expected_lines  # without the live stream
    kaggle.execute = executors.execute_stub
    riva(*RUN)
    assert kaggle.count_pushes() == ONE_PUSH_EACH | {"riva-paper-yolo-loss": attempt_count + 1}


def test_an_input_that_kaggle_could_not_attach_is_a_failure(kaggle, riva):
    del kaggle.datasets[KAGGLE_DATASET]
    kaggle.inject_faults("GetDataset", (200, {}))
    with pytest.raises(SystemExit, match=f"could not attach {KAGGLE_DATASET}"):
        riva(*RUN)


def test_weights_never_go_into_a_public_or_failed_dataset(kaggle, tmp_path, riva):
    riva(*ONE_MODEL_RUN)
    dataset = kaggle.datasets[f"{USER}/riva-paper-yolo-loss-w"]
    changed = [*ONE_MODEL_RUN, "--recipe", write_single_device_recipe(tmp_path, "[models.yolo-loss]\nepochs = 5")]
    dataset.private = False
    with pytest.raises(SystemExit, match="is public"):
        riva(*changed)
    assert len(dataset.versions) == 1
    dataset.private, dataset.state = True, "FAILED"
    with pytest.raises(SystemExit, match="it is failed"):
        riva(*changed)
    assert kaggle.count_pushes()["riva-paper-inference"] == 1


def test_training_that_exceeds_a_kernels_time_resumes_in_the_next(kaggle, riva):
    runs = kaggle.kernels[f"{USER}/riva-paper-yolo-loss"]
    kaggle.execute = lambda request, *rest: executors.execute_stub(
        request, *rest, ["yolo-loss"] if len(runs) < 3 else []
    )
    riva(*ONE_MODEL_RUN)
    checkpoints = [f"{USER}/riva-paper-yolo-loss-r"]
    assert [run.request.get("datasetDataSources", []) for run in runs] == [[], checkpoints, checkpoints]
    assert kaggle.count_versions()["riva-paper-yolo-loss-r"] == 2


@pytest.fixture
def change_code_hash(monkeypatch):
    """`change_code_hash(file)` changes the hash of one of the kit's files, as an edit or an upgrade does."""
    hash_file, changed_files = source_code._hash_file, []
    monkeypatch.setattr(source_code, "_hash_file", lambda file: hash_file(file) + "+" * changed_files.count(file))
    return changed_files.append


def test_changed_training_code_requires_keep_or_retrain(kaggle, riva, change_code_hash):
    riva(*RUN)
    change_code_hash("models/yolo/export.py")
    with pytest.raises(SystemExit, match=r"models/yolo/export\.py has changed\. Add --keep .* or --retrain"):
        riva(*RUN)
    riva(*RUN, "--keep")
    riva(*RUN)  # The journal records --keep.
    assert kaggle.count_pushes() == ONE_PUSH_EACH
    for _ in range(2):
        riva(*RUN, "--retrain")
    assert kaggle.count_pushes() == dict.fromkeys(ONE_PUSH_EACH, 2)


def test_changed_fusion_code_is_named_and_reruns_only_inference(kaggle, change_code_hash, capsys):
    main(ONE_MODEL_RUN)
    change_code_hash("ensemble/wbf.py")
    main(ONE_MODEL_RUN)
    assert kaggle.count_pushes() == ONE_MODEL_PUSHES | {"riva-paper-inference": 2}
    assert "inference runs again: ensemble/wbf.py has changed" in capsys.readouterr().err


def test_a_changed_setting_is_named_and_reruns_only_the_model_that_uses_it(kaggle, tmp_path, capsys):
    main(RUN)
    main([*RUN, "--recipe", str(write_single_device_recipe(tmp_path, "[yolo]\nfrozen_layers = 5"))])
    assert kaggle.count_pushes() == ONE_PUSH_EACH | {"riva-paper-yolo-transfer": 2, "riva-paper-inference": 2}
    assert "yolo-transfer runs again: frozen_layers was 10 and is now 5" in capsys.readouterr().err


def test_a_code_change_after_a_failed_kernel_requires_no_flag(kaggle, riva, change_code_hash):
    kaggle.execute = lambda *_: ("ERROR", "", "error: a bug\n")
    with pytest.raises(SystemExit, match="a bug"):
        riva(*ONE_MODEL_RUN)
    change_code_hash("models/yolo/export.py")
    kaggle.execute = executors.execute_stub
    assert "is valid" in riva(*ONE_MODEL_RUN)


def test_a_users_file_in_the_output_directory_is_not_replaced(kaggle, riva):
    riva(*ONE_MODEL_RUN)
    Path("runs/kaggle-paper/report.html").write_text("a user's page")
    with pytest.raises(SystemExit, match="is not a riva-kit report"):
        riva(*ONE_MODEL_RUN, "--competition", "preliminary")
    assert kaggle.count_pushes() == ONE_MODEL_PUSHES
    Path("diary").mkdir()
    Path("diary/journal.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds other files"):
        riva(*ONE_MODEL_RUN, "--out", "diary")
