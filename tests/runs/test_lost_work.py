"""Interruptions, --force and code changes repeat no completed work, and modify none of the user's files."""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch

from riva_kit.cli import main
from riva_kit.models.centre import CentreConfig
from riva_kit.models.classifier import ClassifierConfig
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs.store import source_code
from riva_kit.runs.store.manifest import is_finished, read_manifest, read_run_manifest
from riva_kit.runs.store.signature import compute_model_signature
from riva_kit.training import loop
from riva_kit.utils.files import compute_sha256, read_json
from tests.runs.stub_models import install_stub_models
from tests.support import QUICK_BEST, ROOT, make_command_line, read_contents, write_recipe

MODELS = ("centre", "probe", "classifier")
USER_FILES = ["notes.txt", "models/my.pt", "models/centre/my.json", "predictions/mine.csv", "kernels/mine/kernel.py"]
USER_FILES += ["run/models/centre/my.pt", "outputs/probe/log.txt", "datasets/mine.csv", "synthetic/mine.txt"]


@pytest.fixture(scope="module")
def options(small_data, tmp_path_factory):
    recipe = ["--recipe", write_recipe(tmp_path_factory.mktemp("recipe"), QUICK_BEST, "best"), "--size", "demo"]
    return {"train": ["train", small_data, *recipe], "dry-run": ["dry-run", "--data", small_data, *recipe]}


@pytest.fixture(scope="module")
def get_finished_output(options, tmp_path_factory):
    """Returns a function that builds a command's output once, for tests to copy. By default its models are stubs."""
    root = tmp_path_factory.mktemp("get_finished_output")

    def build_output(command, use_stubs=True):
        if not (out := root / f"{command}-{use_stubs}").exists():
            with pytest.MonkeyPatch.context() as monkeypatch:
                if use_stubs:
                    install_stub_models(monkeypatch)
                main([*map(str, options[command]), "--out", str(out)])
        return out

    return build_output


@pytest.fixture(autouse=True)
def stub_models(request, monkeypatch):
    """Only the end-to-end tests, which start processes, train real networks."""
    if not request.node.get_closest_marker("slow"):
        install_stub_models(monkeypatch)


def write_user_files(out):
    for name in USER_FILES:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(name)


def has_user_files(out):
    return all((out / name).read_text() == name for name in USER_FILES)


def start_command(*arguments):
    return subprocess.Popen(
        make_command_line(*arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Tests run in the background inherit SIG_IGN.
    )


def read_until(process, pattern):
    log = ""
    for line in process.stdout:
        log += line
        if re.search(pattern, line):
            break
    return log


def kill_parent_only(process):
    """Send SIGKILL, and assert that no child outlives it. The process may have ended already."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    remaining_output = process.communicate(timeout=300)[0]  # The pipe stays open for as long as a child lives.
    assert not [c for c in psutil.wait_procs(children, 5)[1] if c.status() != psutil.STATUS_ZOMBIE]
    return remaining_output


def hash_finished_weights(directory):
    hashes = {}
    for path in directory.glob("*/fold0.json"):
        with suppress(FileNotFoundError):  # A running command may just have installed its replacement.
            hashes[path.parent.name] = compute_sha256(path.with_suffix(".safetensors"))
    return hashes


@pytest.mark.slow
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("command", ["train", "dry-run"])
def test_the_same_command_finishes_after_kills_at_random_times(options, get_finished_output, tmp_path, command, force):
    """The time of a kill depends on the machine's speed, so the assertions hold at any moment, even the end."""
    rng, out = random.Random(f"{command}{force}"), tmp_path / "out"
    subdirectory, run = ("models", out) if command == "train" else ("outputs", out / "run")
    if force:
        shutil.copytree(get_finished_output(command, use_stubs=False), out)
        write_user_files(out)
        before = read_manifest(run)
    work = out / ".replacement" / subdirectory if force else out / subdirectory
    steps = ["models.centre.steps=30", "models.classifier.steps=60", "models.probe.seed=9"]  # each below min_steps
    arguments = [*options[command], *(f"--set={setting}" for setting in steps), "--out", out]
    trained = {}  # the weights of each model that any attempt completed
    is_old_result = force
    for attempt, name in enumerate([rng.choice(MODELS[:2]), "classifier", "classifier", None]):
        previously_trained = {*trained}
        # Once its result is installed, --force would ask for another training.
        with start_command(*arguments, *["--force"] * is_old_result) as process:
            log = read_until(process, f"^{name}(: training|: resuming| is already)")
            if name:
                trained = hash_finished_weights(work) | trained
                time.sleep(rng.uniform(0, 0.5))
                log += kill_parent_only(process)
        assert not {*re.findall(r"^(\w+): (?:training|resuming)", log, re.MULTILINE)} & previously_trained, log
        assert "Traceback" not in log
        assert process.returncode in (0, -signal.SIGKILL), log
        if attempt == 0 and not force:
            write_user_files(out)
        trained = hash_finished_weights(work) | trained
        if is_old_result and not (is_old_result := is_finished(run) and read_manifest(run) == before):
            # The old result stays complete until the last model of the new one is trained.
            assert "classifier" in trained or read_json(run / "models/classifier/fold0.json")["steps"] == 60
    assert "ensemble" in log
    assert process.returncode == 0, log
    assert trained.keys() >= {"centre", "probe"}
    assert {name: compute_sha256(run / f"models/{name}/fold0.safetensors") for name in trained} == trained
    assert [read_json(run / f"models/{name}/fold0.json")["steps"] for name in ("centre", "classifier")] == [30, 60]
    assert has_user_files(out)
    assert not [path for path in out.rglob("*") if path.name.endswith(("partial", ".resume", "staging", "replacement"))]


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize("command", ["train", "dry-run"])
def test_a_directory_of_user_files_is_left_unchanged(options, tmp_path, riva, command, force):
    write_user_files(tmp_path)
    before = read_contents(tmp_path)
    with pytest.raises(SystemExit, match="holds other files") as error:
        riva(*options[command], "--out", tmp_path, *force)
    assert "--force" not in str(error.value)
    assert read_contents(tmp_path) == before


def test_a_run_without_its_ledger_is_recognised_by_its_manifests(options, get_finished_output, tmp_path, riva):
    out = shutil.copytree(get_finished_output("train"), tmp_path / "out", ignore=shutil.ignore_patterns(".*"))
    backup = shutil.copytree(out / "models/probe", out / "models/probe-backup")
    write_user_files(out)
    smaller = write_recipe(tmp_path, QUICK_BEST + "[models.probe]\nenabled = false", "best")
    riva(*options["train"], "--recipe", smaller, "--out", out, "--force")
    assert has_user_files(out)
    assert read_manifest(backup)
    assert not (out / "models/probe").exists()


@pytest.fixture
def trainings(monkeypatch, stub_models):
    """The jobs that train in this process, in order. That of `interrupted_label` stops after its first checkpoint."""

    class Trainings(list):
        interrupted_label = None

    jobs, step = Trainings(), loop._step_optimizer
    for config in (CentreConfig, ClassifierConfig):
        monkeypatch.setattr(
            config,
            "train",
            lambda config_instance, job, train=config.train: jobs.append(job) or train(config_instance, job),
        )

    def step_or_interrupt(*arguments):
        if jobs and jobs[-1].label == jobs.interrupted_label and jobs[-1].checkpoint.path.exists():
            jobs.interrupted_label = None
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_step_optimizer", step_or_interrupt)
    return jobs


def interrupt_training(name, trainings, riva, *arguments):
    trainings.interrupted_label = name
    with pytest.raises(SystemExit, match="130"):
        riva(*arguments)
    checkpoint = trainings[-1].checkpoint.path
    trainings.clear()
    return checkpoint


def test_forcing_one_model_keeps_the_work_on_the_others(options, tmp_path, riva, trainings):
    train = [*options["train"], "--out", tmp_path / "run"]
    checkpoint = interrupt_training("classifier", trainings, riva, *train)
    saved = read_contents(tmp_path / "run/models")
    for _ in range(2):
        riva(*train, "--model", "probe", "--force")
    assert [job.label for job in trainings] == ["probe"]  # The first time, no finished run held it.
    assert checkpoint.exists()
    assert (
        read_contents(tmp_path / "run/models").items()
        >= {p: b for p, b in saved.items() if "probe" not in p.parts}.items()
    )
    assert "classifier" in riva(*train)
    assert [job.label for job in trainings] == ["probe", "classifier"]


def test_an_interrupted_replacement_resumes_without_force(options, get_finished_output, tmp_path, riva, trainings):
    out = shutil.copytree(get_finished_output("train"), tmp_path / "run")
    train = [*options["train"], "--minutes", 8, "--out", out]
    interrupt_training("classifier", trainings, riva, *train, "--force")
    riva(*train)
    assert [job.label for job in trainings] == ["classifier"]
    assert read_json(out / "models/classifier/fold0.json")["is_resumed"]
    assert read_json(out / "recipe.json")["models"]["centre"]["minutes"] == 4


def test_only_changed_models_are_retrained_and_only_with_retrain(
    options, get_finished_output, tmp_path, riva, trainings
):
    out = shutil.copytree(get_finished_output("train"), tmp_path / "run")
    trainings.clear()
    train = [*options["train"], "--recipe", write_recipe(tmp_path, QUICK_BEST + "[models.probe]\ncrop = 2", "best")]
    for flags in ([], ["--keep"]):
        with pytest.raises(SystemExit, match=r"crop was 1\.2 and is now 2\.0\. Add --retrain"):
            riva(*train, "--out", out, *flags)
    riva(*train, "--out", out, "--retrain")
    assert [job.label for job in trainings] == ["probe"]


def test_min_steps_is_a_setting_unless_the_stored_record_lacks_it():
    before, after = (
        compute_model_signature(load_recipe("best", "cpu", settings=[f"centre.min_steps={steps}"]), "centre")
        for steps in (5, 9)
    )
    record = before.to_record()
    assert after.find_changes(record).settings == ["min_steps was 5 and is now 9"]
    del record.settings["min_steps"]
    assert not after.find_changes(record)


@pytest.fixture
def append_source(tmp_path, monkeypatch):
    """`append_source(file, text)` edits a copy of the kit, from which the code hashes are computed."""
    package = shutil.copytree(ROOT / "riva_kit", tmp_path / "riva_kit", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(source_code, "PACKAGE_DIRECTORY", package)
    for name in ("_parse_file", "_list_imported_files", "_hash_file"):  # The other tests keep their caches.
        monkeypatch.setattr(source_code, name, cache(getattr(source_code, name).__wrapped__))

    def append_text(file, text):
        (package / file).write_text(f"{(package / file).read_text()}{text}\n")
        for function in (source_code._parse_file, source_code._list_imported_files, source_code._hash_file):
            function.cache_clear()

    return append_text


def test_a_code_change_is_named_and_a_comment_is_ignored(options, get_finished_output, tmp_path, riva, append_source):
    train = [*options["train"], "--out", shutil.copytree(get_finished_output("train"), tmp_path / "run")]
    append_source("training/augmentation.py", "# A comment.")
    append_source("ensemble/calibration.py", "CONSTANT = 1")
    assert "ensemble" in (scores := riva(*train))
    append_source("models/centre/detector.py", "CONSTANT = 1")
    with pytest.raises(SystemExit, match=r"scored in another way: models/centre/detector\.py has changed\."):
        riva(*train)
    assert riva(*train, "--keep") == scores
    append_source("training/augmentation.py", "CONSTANT = 1")
    with pytest.raises(SystemExit, match=r"training/augmentation\.py has changed\. Add --keep"):
        riva(*train)


def test_after_a_kill_at_the_very_end_the_rerun_prints_the_scores_and_cleans_up(
    options, get_finished_output, tmp_path, riva, trainings, monkeypatch
):
    def unlink_or_interrupt(path, unlink=Path.unlink, **arguments):
        if ".replacement" in path.parts and path.suffix == ".safetensors" and path.exists():
            raise KeyboardInterrupt
        unlink(path, **arguments)

    out = shutil.copytree(get_finished_output("train"), tmp_path / "run")
    train, expected_files = [*options["train"], "--out", out], read_contents(out).keys()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_or_interrupt)
        with pytest.raises(SystemExit, match="130"):
            riva(*train, "--force")
    shutil.copytree(out / "predictions", out / ".riva-kit.staging")  # Ctrl-C removes this directory; SIGKILL does not.
    manifest = read_run_manifest(out)
    trainings.clear()
    monkeypatch.setattr(CentreConfig, "load", None)
    assert f"{manifest.scores['ensemble'].map50_95:.4f}" in riva(*train)
    assert (trainings, read_manifest(out)) == ([], manifest)
    assert {*read_contents(out)} == {*expected_files}


def test_a_finished_run_is_fused_again_only_with_retrain(options, get_finished_output, tmp_path, riva, trainings):
    out = shutil.copytree(get_finished_output("train"), tmp_path / "run")
    train = [*options["train"], "--set", "fusion.views=2", "--out", out]
    for flags in ([], ["--keep"]):
        with pytest.raises(SystemExit, match=r"views was 1 and is now 2\. Add --retrain"):
            riva(*train, *flags)
    trainings.clear()
    riva(*train, "--retrain")
    assert read_json(out / "predictions/fields.json")["views"]["centre"] == {"fold0": 2}
    (out / "fusion.json").unlink()
    with pytest.raises(SystemExit, match=r"fusion\.json is missing.*--retrain"):
        riva(*train)
    riva(*train, "--retrain")
    assert read_manifest(out)
    assert not trainings


def test_a_damaged_checkpoint_gives_a_one_line_error(options, tmp_path, riva, trainings):
    train = [*options["train"], "--out", tmp_path / "run"]
    checkpoint = interrupt_training("classifier", trainings, riva, *train)
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(SystemExit, match=r"fold0\.resume is damaged\. Delete it"):
        riva(*train)
    checkpoint.unlink()
    riva(*train)
    assert {job.label for job in trainings} == {"classifier"}


@pytest.mark.parametrize("checkpoint_seconds", [0, 999], ids=["a checkpoint", "the weights"])
def test_the_last_checkpoint_survives_a_full_disk(options, tmp_path, riva, trainings, monkeypatch, checkpoint_seconds):
    train = [*options["train"], "--model", "centre", "--out", tmp_path / "run"]
    checkpoint = interrupt_training("centre", trainings, riva, *train)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", checkpoint_seconds)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"Could not write .*fold0\.\w+: File too large"):
            riva(*train)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(checkpoint)["step"] == 1
    assert "ensemble" in riva(*train)


@pytest.mark.slow
def test_ctrl_c_prints_one_line_and_the_same_dry_run_resumes_in_its_directory(options, tmp_path, monkeypatch, riva):
    monkeypatch.chdir(tmp_path)
    with start_command(*options["dry-run"]) as process:
        read_until(process, "^probe: training")
        os.killpg(process.pid, signal.SIGINT)
        remaining_output = process.communicate()[0]
    assert (process.returncode, remaining_output) == (130, "Interrupted. Run the same command to resume.\n")
    (weights,) = tmp_path.glob("runs/*/outputs/centre/fold0.safetensors")
    before = weights.stat()
    assert "runs/dry-run-best/submission.csv is valid" in riva(*options["dry-run"])
    assert weights.stat().st_mtime_ns == before.st_mtime_ns
