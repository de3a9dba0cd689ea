import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from riva_kit.messages import UserError
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs.train.plan import make_plan
from riva_kit.training import clock, loop
from riva_kit.training.clock import Clock, Paused
from riva_kit.utils import timing
from tests.runs.stub_models import train_stub


def load_model_config(recipe, name, **updates):
    return load_recipe(recipe, "demo").models[name].model_copy(update=updates)


def test_active_seconds_exclude_time_in_which_the_process_is_suspended():
    now, threads = SimpleNamespace(wall=0.0, cpu=0.0), []

    def sleep(seconds):
        if now.wall > 0.95:
            raise InterruptedError
        now.wall += seconds

    def create_thread(target, daemon):
        return SimpleNamespace(start=lambda: threads.append(target))

    stopwatch_module = {}  # a separate copy of the module, since the process's stopwatch keeps running
    exec(Path(timing.__file__).read_text(), stopwatch_module)
    stopwatch_module["time"] = SimpleNamespace(monotonic=lambda: now.wall, process_time=lambda: now.cpu, sleep=sleep)
    stopwatch_module["threading"] = SimpleNamespace(Lock=threading.Lock, Thread=create_thread)
    get_active_seconds = stopwatch_module["get_active_seconds"]
    assert get_active_seconds() == 0
    with pytest.raises(InterruptedError):
        threads[0]()  # The heartbeat runs through a second of waiting for a GPU or a disk, which counts.
    assert get_active_seconds() == pytest.approx(1)
    now.wall += 3600  # SIGSTOP: no heartbeat and no CPU time
    assert get_active_seconds() == pytest.approx(1.5)
    now.wall, now.cpu = now.wall + 10, now.cpu + 10  # a long call that holds the GIL
    assert get_active_seconds() == pytest.approx(11.5)


@pytest.fixture
def simulate_suspension(monkeypatch):
    """Each read_clock of `Clock.elapsed` advances every clock except the CPU time by an hour."""
    hours, elapsed = [0], Clock.elapsed.fget

    def read_elapsed_after_suspension(training_clock):
        hours[0] += 1
        return elapsed(training_clock)

    def add_suspended_hours(read_clock):
        return lambda: read_clock() + 3600 * hours[0]

    clocks = SimpleNamespace(
        **vars(time) | {"monotonic": add_suspended_hours(time.monotonic), "time": add_suspended_hours(time.time)}
    )
    monkeypatch.setattr(timing, "time", clocks)
    monkeypatch.setattr(clock, "time", clocks)
    monkeypatch.setattr(Clock, "elapsed", property(read_elapsed_after_suspension))


@pytest.mark.usefixtures("simulate_suspension")
def test_training_continues_after_a_suspension_longer_than_its_budget(make_job):
    classifier = load_model_config("best", "classifier", steps=5, min_steps=1, probe_crops=320, min_probe_crops=1)
    details = classifier.train(make_job(fields=2)).details
    assert (details["probe_crops"], details["steps"]) == (320, 5)
    yolo = load_model_config("paper", "yolo-loss", epochs=3, min_epochs=1, image_size=64)
    assert yolo.train(make_job(fields=2)).details["epochs"] == 3


@pytest.mark.usefixtures("simulate_suspension")
def test_the_kaggle_session_limit_uses_the_wall_clock(make_job):
    with pytest.raises(Paused):
        train_stub(load_model_config("best", "centre"), make_job(pause_timestamp=time.time() + 1800))


@pytest.fixture
def learning_rates(monkeypatch):
    """The learning rate of each training step. A step takes one second on a fake clock that starts at 0."""
    rates = []
    monkeypatch.setattr(clock, "get_active_seconds", lambda: len(rates))
    monkeypatch.setattr(loop, "_step_optimizer", lambda _, optimizer, __: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


@pytest.mark.parametrize(("seconds", "expected_steps"), [(999, 200), (130, 130), (100, 100), (20, 100)])
def test_the_loop_stops_at_the_time_budget_but_not_before_min_steps(
    make_job, learning_rates, capsys, seconds, expected_steps
):
    config = load_model_config("best", "centre", steps=200, min_steps=100)
    assert train_stub(config, make_job(seconds, start_time=0)).details["steps"] == expected_steps
    assert max(learning_rates) == config.learning_rate
    assert learning_rates[-1] < max(learning_rates) / 50
    message = f"test: the time budget expired after {seconds} steps, which is below the minimum,"
    message += " so training continues to 100"
    overtime_lines = [line for line in capsys.readouterr().err.splitlines() if "budget expired" in line]
    assert overtime_lines == [message] * (seconds < 100)


def test_training_past_the_budget_has_the_learning_rates_of_a_complete_schedule(make_job, learning_rates):
    train_stub(load_model_config("best", "centre", steps=60, min_steps=1), make_job(1e9, start_time=0))
    expected = learning_rates.copy()
    learning_rates.clear()
    config = load_model_config("best", "centre", steps=200, min_steps=60)
    with pytest.raises(Paused):
        train_stub(config, make_job(10, start_time=0, pause_elapsed=25))
    assert train_stub(config, make_job(10, start_time=0)).details["steps"] == 60
    assert learning_rates == expected


def test_the_centre_detector_takes_min_steps_from_its_recipe_except_in_a_smoke_run(make_job, learning_rates):
    config = load_model_config("best", "centre", min_steps=12, batch=1, input_size=64)
    assert config.train(make_job(1, fields=1, start_time=0)).details["steps"] == 12
    job = replace(make_job(1, fields=1, start_time=12), smoke=True)
    job.checkpoint.path.unlink()
    assert config.train(job).details["steps"] == 10


@pytest.mark.parametrize("name", ["best", "paper"])
@pytest.mark.parametrize("size", ["kaggle", "cpu", "demo"])
def test_a_budget_that_is_too_short_is_rejected_with_the_minimum_budget(name, size):
    with pytest.raises(UserError, match="Give --minutes") as error:
        make_plan(load_recipe(name, size, 0.01))
    min_minutes = float(str(error.value).partition("--minutes ")[2].split()[0])
    assert make_plan(load_recipe(name, size, min_minutes))
    with pytest.raises(UserError, match="usable weights"):
        make_plan(load_recipe(name, size, min_minutes - 0.1))
