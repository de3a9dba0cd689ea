"""Training folds and models in parallel on several devices."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from riva_kit.data.check import load_data
from riva_kit.kaggle.dry_run import pipeline as dry_run
from riva_kit.kaggle.smoke import format_forecast
from riva_kit.messages import UserError
from riva_kit.models.centre import CentreConfig
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs import networks
from riva_kit.runs.store.manifest import read_model_manifest
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.signature import compute_model_signature
from riva_kit.runs.train import workers
from riva_kit.runs.train.data_sources import TrainingInputs
from riva_kit.runs.train.folds import ModelTraining, train_models
from riva_kit.runs.train.schedule import TimeSlice, compute_makespan, iterate_model_groups, schedule_tasks
from riva_kit.training import clock, loop
from riva_kit.training.weights import Weights, deduplicate_fold_tensors, load_weights, save_weights, to_half_precision
from riva_kit.utils.files import read_json, write_json
from tests.kaggle.executors import run_in_process
from tests.runs.stub_models import install_stub_models
from tests.support import GEOMETRY, QUICK_BEST, write_recipe

MODELS = ("centre", "probe", "classifier")
TWO_DEVICES = [torch.device("cpu")] * 2


def test_three_equal_models_fill_two_devices():
    assert schedule_tasks({"a": 180, "b": 180, "c": 180}, 2) == [
        [TimeSlice("a"), TimeSlice("b")],
        [TimeSlice("b", 90), TimeSlice("c")],
    ]
    assert [len(queue) for queue in schedule_tasks(dict.fromkeys("abcd", 0.1), 2)] == [2, 2]


@pytest.mark.parametrize("seed", range(30))
def test_a_schedule_does_all_the_work_in_time_and_never_runs_a_task_twice_at_once(seed):
    rng = np.random.default_rng(seed)
    durations, device_count = dict(enumerate(rng.uniform(10, 100, rng.integers(1, 9)))), rng.integers(1, 5)
    queues, makespan = schedule_tasks(durations, device_count), compute_makespan(durations.values(), device_count)
    first_slices = {
        time_slice.task: time_slice.seconds for queue in queues for time_slice in queue if time_slice.seconds
    }
    assert len(queues) <= device_count
    assert sorted(time_slice.task for queue in queues for time_slice in queue if not time_slice.seconds) == list(
        durations
    )
    for queue in queues:
        now = 0
        for time_slice in queue:
            assert time_slice.seconds or now >= first_slices.get(time_slice.task, 0) - 0.06 * makespan
            now += time_slice.seconds or durations[time_slice.task] - first_slices.get(time_slice.task, 0)
        assert now <= 1.2 * makespan


def test_groups_follow_their_dependencies_and_a_paused_model_is_repeated(tmp_path):
    recipe = load_recipe("best", "demo", settings=['pseudo_labels.models=["centre"]'])
    groups = iterate_model_groups(recipe, ["centre-2", *MODELS], 2, tmp_path.joinpath)
    for expected, finished_names in [(MODELS, MODELS[:2]), (MODELS[2:], MODELS[2:]), (("centre-2",), ["centre-2"])]:
        assert next(groups) == expected
        for name in finished_names:
            write_json(tmp_path / name / "manifest.json", {})
    assert not list(groups)


def create_trainings(recipe, small, tmp_path):
    inputs = TrainingInputs(recipe, load_data(small))
    return [
        ModelTraining.from_inputs(inputs, name, compute_model_signature(recipe, name), tmp_path.joinpath)
        for name in recipe.models
    ]


@pytest.fixture
def in_process_workers(monkeypatch):
    """A worker runs to completion in this process as soon as it is started. A step takes one second on a fake clock."""
    steps, thread_count = [], torch.get_num_threads()

    def run_worker(command, stdin, env):
        steps.clear()
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stdin))
        exit_code = 0
        try:
            workers.run_worker()
        except SystemExit as error:
            exit_code = error.code
        return SimpleNamespace(returncode=exit_code, poll=lambda: exit_code)

    install_stub_models(monkeypatch)
    monkeypatch.setattr(clock, "get_active_seconds", lambda: len(steps))
    monkeypatch.setattr(loop, "_step_optimizer", lambda *_: steps.append(1))
    monkeypatch.setattr(workers, "subprocess", SimpleNamespace(Popen=run_worker))
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("in_process_workers")
def test_the_middle_model_starts_on_one_device_and_ends_on_the_other(small_data, tmp_path, capsys):
    settings = [f"models.{name}.{key}" for name in MODELS for key in ("minutes=0.5", "min_steps=1", "steps=1000")]
    train_models(create_trainings(load_recipe("best", "demo", settings=settings), small_data, tmp_path), TWO_DEVICES, 0)
    log = capsys.readouterr().err
    assert [log.count(f"{name}: resuming") for name in MODELS] == [0, 1, 0]
    histories = [read_json(tmp_path / name / "fold0.json")["history"] for name in MODELS]
    steps = [[entry["step"] for entry in history] for history in histories]
    assert steps == [list(range(1, len(steps[0]) + 1))] * 3


@pytest.mark.usefixtures("in_process_workers")
def test_a_dry_run_trains_models_without_folds_in_one_shared_kernel(small_data, tmp_path, riva, monkeypatch):
    output_names = []

    def run_training_only(source, inputs, output_directory, python):
        if output_directory.name != "working":
            raise UserError("The next kernel is not the shared one")
        output_names.extend(path.name for path in output_directory.iterdir())
        return run_in_process(source, inputs, output_directory)

    monkeypatch.setattr(dry_run, "run_kernel_locally", run_training_only)
    options = ["--recipe", write_recipe(tmp_path, QUICK_BEST + "[kaggle]\ndevices = 2", "best"), "--size", "demo"]
    with pytest.raises(SystemExit, match="not the shared one"):
        riva("dry-run", "--data", small_data, *options, "--out", tmp_path / "out")
    assert sorted(output_names) == sorted(MODELS)
    assert [read_model_manifest(tmp_path / "out/outputs" / name).model for name in MODELS] == list(MODELS)


@pytest.fixture
def centre_on_four_folds(small_data, tmp_path):
    def create(steps):
        text = f"[centre]\nsteps = {steps}\nminutes = 60\n[classifier]\nenabled = false\n"
        text += '[folds]\nparts = 4\ncover = "all"'
        return create_trainings(load_recipe(str(write_recipe(tmp_path, text, "best")), "demo"), small_data, tmp_path)

    return create


KILL_FOLD0 = """
import os, sys, time
from riva_kit.runs.train.folds import FoldTraining
from riva_kit.training import loop
assert sys.modules["triton"] is None

def train_or_die(fold, device, train=FoldTraining.train, **options):
    if fold.name != "fold0":
        return train(fold, device, **options)
    while not (fold.model.directory / "fold2.resume").exists():
        time.sleep(0.1)
    os.kill(os.getpid(), 9)

FoldTraining.train, loop.CHECKPOINT_SECONDS = train_or_die, 1
run_worker()
"""


@pytest.mark.slow
def test_when_a_fold_dies_the_others_stop_early_with_their_checkpoints(centre_on_four_folds, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "WORKER_SCRIPT", workers.WORKER_SCRIPT.removesuffix("; run_worker()") + KILL_FOLD0)
    monkeypatch.setattr(CentreConfig, "train", None)  # so nothing trains in this process
    with pytest.raises(UserError, match="centre fold0 failed: it exited with code -9"):
        train_models(centre_on_four_folds(100_000), TWO_DEVICES, 0)
    assert [path.name for path in (tmp_path / "centre").glob("fold*")] == ["fold2.resume"]


def test_a_fold_that_hangs_is_stopped(centre_on_four_folds, monkeypatch):
    monkeypatch.setattr(workers, "WORKER_SCRIPT", "import time; time.sleep(600)")
    monkeypatch.setattr(workers, "HANG_TIMEOUT_SECONDS", -1799)
    with pytest.raises(UserError, match="killed after a timeout"):
        train_models(centre_on_four_folds(1), TWO_DEVICES, 0)


def test_a_fold_past_its_time_is_not_stopped_while_it_saves_checkpoints(centre_on_four_folds, tmp_path, monkeypatch):
    fold, now = centre_on_four_folds(1)[0].list_unfinished_folds(TWO_DEVICES)[0], [0]
    (checkpoint := tmp_path / "centre/fold0.resume").parent.mkdir()
    monkeypatch.setattr(workers, "get_active_seconds", lambda: now[0])
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        worker = workers.Worker(fold, process, tmp_path / "error", deadline=600)
        for now[0] in (400, 800, 1200):
            checkpoint.touch()
            os.utime(checkpoint, (now[0], now[0]))
            assert not worker.has_exited()
        now[0] += workers.HANG_TIMEOUT_SECONDS + 1
        assert worker.has_exited()


def test_shared_tensors_are_stored_once_and_large_matrices_in_half_precision(tmp_path):
    frozen, stems = torch.randn(200, 200), [tmp_path / f"fold{index}" for index in range(3)]
    states = [{"frozen": frozen, "tuned": torch.randn(200, 200), "bias": torch.randn(9)} for _ in stems]
    states[1]["huge"] = torch.full((200, 200), 1e6)
    for stem, state in zip(stems, states, strict=True):
        save_weights(stem, Weights(to_half_precision(state)), GEOMETRY, 0)
    for _ in range(2):
        deduplicate_fold_tensors(stems)
    assert [*load_file(tmp_path / "shared.safetensors")] == ["frozen"]
    assert sum(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < (4 * 2 + 4) * 200 * 200 + 2000
    for stem, state in zip(stems, states, strict=True):
        loaded = load_weights(stem)[0].state
        torch.testing.assert_close(loaded, state, rtol=1e-3, atol=1e-4)
        assert torch.equal(loaded["bias"], state["bias"])


def test_a_smoke_run_trains_on_all_fields_and_forecasts_the_full_run(small_data, tmp_path, riva, monkeypatch):
    install_stub_models(monkeypatch)
    monkeypatch.setattr(dry_run, "run_kernel_locally", run_in_process)
    text = QUICK_BEST.replace("steps = 4", "steps = 9\nminutes = 40") + "[models.classifier]\nenabled = false"
    options = ["--recipe", write_recipe(tmp_path, text, "best"), "--size", "demo", "--smoke"]
    printed = riva("dry-run", "--data", small_data, *options, "--out", tmp_path / "out")
    assert format_forecast(Run(tmp_path / "out/run")) in printed
    rate, gpu, ram, steps, epochs = [line for line in printed.splitlines() if line.startswith("centre")][-1].split()[1:]
    data, run = load_data(small_data), Run(tmp_path / "out/run")
    cell_count = len(data.train.exclude(data.train.select(run.read_held_out().groups["fold0"])).cells)
    assert (float(rate) > 0, gpu, 0.2 < float(ram) < 8, steps) == (True, "-", True, "9")
    assert float(epochs) == pytest.approx(9 * 8 / cell_count, abs=0.06)


def test_folds_are_distributed_over_the_devices(small_data, tmp_path, riva, monkeypatch):
    install_stub_models(monkeypatch)
    text = '[centre]\nsteps = 1\n[classifier]\nenabled = false\n[folds]\nparts = 4\ncover = "all"'
    riva(
        "train",
        small_data,
        "--recipe",
        write_recipe(tmp_path, text, "best"),
        "--size",
        "demo",
        "--out",
        tmp_path / "run",
    )
    run = Run(tmp_path / "run")
    recipe = run.read_recipe()
    assert read_model_manifest(run.get_model_directory("centre")).folds == ["fold0", "fold1", "fold2", "fold3"]
    monkeypatch.setattr(networks, "list_devices", lambda: [torch.device("cpu", index) for index in range(2)])
    folds = networks.load_networks(run, recipe)["centre"].values()
    assert [fold.model.device.index for fold in folds] == [0, 1, 0, 1]
