"""Building kernels, what they do when they run, and the dry run's copy of Kaggle."""

import builtins
import contextlib
import inspect
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import nbformat
import pytest
import torch

from riva_kit.cli import main
from riva_kit.data.images import list_images
from riva_kit.data.submission import validate_submission
from riva_kit.kaggle.building import bootstrap
from riva_kit.kaggle.building.build import build_kernel, build_kernels
from riva_kit.kaggle.building.source import SCRIPT_SETUP, read_pinned_requirements, render_script
from riva_kit.kaggle.dry_run import image
from riva_kit.kaggle.dry_run import pipeline as dry_run
from riva_kit.kaggle.dry_run.image import run_kernel_locally
from riva_kit.kaggle.kernel import inference, mounts
from riva_kit.kaggle.kernel.mounts import hash_dataset
from riva_kit.kaggle.settings import COMPETITION_SLUGS, make_settings, resolve_competition
from riva_kit.messages import UserError, log_note
from riva_kit.recipes.loader import load_recipe
from riva_kit.runs import networks
from riva_kit.runs.finalize import held_out
from riva_kit.runs.predict import Predictor
from riva_kit.runs.store import manifest as manifests
from riva_kit.runs.store.manifest import read_model_manifest, read_run_manifest
from riva_kit.utils.files import read_json, write_text
from tests.kaggle.executors import run_in_process
from tests.runs.stub_models import install_stub_models
from tests.support import IMAGES, ROOT, write_recipe


def run_script(source, inputs, tmp_path, python=None):
    """The exit code and the log of `source` as a dry run's kernel."""
    with (tmp_path / "log").open("w") as log:
        exit_code = run_kernel_locally(source, inputs, tmp_path / "working", log, python)
    return exit_code, (tmp_path / "log").read_text()


def get_demo_mounts(settings, demo):
    weights = {settings.get_dataset_slug(name): demo / "datasets" / name for name in settings.recipe.models}
    return weights | {settings.competition: demo / "synthetic"}


@pytest.fixture
def in_process_kernels(monkeypatch):
    """A dry run starts no process for its kernels. `best_demo` and `paper_demo` cover those processes."""
    monkeypatch.setattr(dry_run, "run_kernel_locally", run_in_process)


@pytest.mark.parametrize("demo", ["paper_demo", "best_demo"])
def test_the_demo_learns(request, demo):
    directory = request.getfixturevalue(demo)
    manifest = read_run_manifest(directory / "run")
    assert manifest.synthetic
    assert min(score.map50 for score in manifest.scores.values()) >= 0.2
    assert {"paper_demo": 0.35, "best_demo": 0.65}[demo] < manifest.scores["ensemble"].map50_95 < 0.9
    test_images = list_images(directory / "synthetic" / IMAGES / "test")
    assert len(validate_submission(directory / "submission.csv", test_images)) > 50


@pytest.mark.parametrize("recipe", ["paper", "best"])
@pytest.mark.parametrize("smoke", [False, True])
def test_built_kernels_are_private_small_and_well_named(tmp_path, recipe, smoke):
    settings = make_settings(load_recipe(recipe, "kaggle", smoke=smoke), "someone", "track-b")
    for directory in build_kernels(settings, tmp_path):
        metadata = read_json(directory / "kernel-metadata.json")
        assert [metadata[key] for key in ("is_private", "enable_gpu", "enable_internet")] == [True] * 3
        assert metadata["id"] == f"someone/{metadata['title']}"
        assert ("smoke" in metadata["id"]) == smoke
        assert (COMPETITION_SLUGS["track-b"] in metadata["competition_sources"]) == (directory.name == "inference")
        assert (directory / metadata["code_file"]).stat().st_size < 1_000_000
    datasets = [read_json(path)["id"] for path in tmp_path.glob("datasets/*/dataset-metadata.json")]
    assert sorted(datasets) == sorted(metadata["dataset_sources"])
    assert max(len(name.partition("/")[2]) for name in datasets) <= 50


def test_notebooks_are_valid_and_user_input_is_escaped(tmp_path):
    text = '\'"\n"""; import os #\\'
    settings = make_settings(load_recipe("paper", "kaggle"), "someone", test_folder=text)
    notebook = nbformat.read(build_kernel(settings, "yolo-loss", tmp_path, notebook=True) / "kernel.ipynb", 4)
    nbformat.validate(notebook)
    introduction, editable, setup, *_ = (cell.source for cell in notebook.cells)
    assert "trains `yolo-loss`" in introduction
    assert "yolo-transfer" not in editable
    exec(editable.replace("PUBLISH = False", "PUBLISH = True") + "\n" + setup.rpartition("KIT =")[0], variables := {})
    assert (variables["SETTINGS"]["test_folder"], variables["SETTINGS"]["publish"]) == (text, True)
    assert notebook.metadata.kernelspec.name == "python3"
    with pytest.raises(UserError, match="not a Kaggle username"):
        make_settings(settings.recipe, "me/../other")


def test_a_script_embeds_the_modules_that_it_uses_verbatim(tmp_path):
    settings = make_settings(load_recipe("best", "kaggle"), "someone")
    text = (build_kernel(settings, "centre", tmp_path) / "kernel.py").read_text()
    assert (ROOT / "riva_kit/training/augmentation.py").read_text() in text
    assert max(map(len, text.splitlines())) < 200
    embedded_files = re.findall(r"^MODULES\['riva_kit/(.*?)'", text, re.MULTILINE)
    assert {"utils/process.py", "models/centre/training.py"} <= {*embedded_files}
    assert not [
        file for file in embedded_files if re.match("cli|kaggle/account|models/yolo|report|runs/finalize", file)
    ]
    assert "models/classifier/training.py" not in embedded_files


RUN_NOTEBOOK = """
import sys, nbformat
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in nbformat.read(sys.argv[1], 4).cells[1:]:
    shell.run_cell(cell.source).raise_error()
"""


def test_an_edit_to_a_notebooks_settings_or_modules_takes_effect(small_data, tmp_path):
    settings = make_settings(load_recipe("best", "demo"), "someone")
    path = build_kernel(settings, "centre", tmp_path, notebook=True) / "kernel.ipynb"
    edits = {
        f"'steps': {settings.signatures['centre'].settings['steps']}": "'steps': 3",
        "details[EXPOSURE_KEY] =": "details['edited'] = True; details[EXPOSURE_KEY] =",
    }
    for old, new in edits.items():
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
    (tmp_path / "input").mkdir()
    (tmp_path / "input" / settings.competition).symlink_to(small_data)
    environment = os.environ | {mounts.ROOT_VARIABLE: str(tmp_path), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", RUN_NOTEBOOK, path], cwd=tmp_path, env=environment, check=True)
    assert read_json(tmp_path / "working/fold0.json").items() >= {"steps": 3, "edited": True}.items()
    assert read_model_manifest(tmp_path / "working").settings["steps"] == 3
    modules = list(tmp_path.glob("riva-kit-*/riva_kit/kaggle/**/*.py"))
    assert modules
    for module in modules:
        assert module.read_text() == (ROOT / "riva_kit" / str(module).partition("/riva_kit/")[2]).read_text()


def test_a_competition_is_resolved_by_short_name_or_slug():
    assert resolve_competition() == (COMPETITION_SLUGS["track-a"], "a")
    assert resolve_competition(track="b") == resolve_competition("track-b") == (COMPETITION_SLUGS["track-b"], "b")
    assert resolve_competition("another-one", "b") == ("another-one", "b")
    with pytest.raises(UserError, match="is a Track A competition"):
        resolve_competition("preliminary", "b")


@pytest.mark.parametrize("mount_path", ["datasets/me/weights", "me/weights", "weights", "notebooks/me/weights"])
def test_inputs_are_found_under_old_and_new_mounts(tmp_path, monkeypatch, mount_path):
    monkeypatch.setenv(mounts.ROOT_VARIABLE, str(tmp_path))
    (tmp_path / "input" / mount_path).mkdir(parents=True)
    assert mounts.find_input("me/weights") == tmp_path / "input" / mount_path


@pytest.mark.parametrize("failure_count", [2, 9])
def test_only_missing_pins_are_installed_without_dependencies_and_with_retries(monkeypatch, tmp_path, failure_count):
    calls = []

    def run_pip(command):
        calls.append(command)
        return subprocess.CompletedProcess([], len(calls) <= failure_count)

    monkeypatch.setattr(subprocess, "run", run_pip)
    monkeypatch.setattr(bootstrap, "sys", SimpleNamespace(**vars(sys) | {"path": [], "modules": {}}))
    monkeypatch.setattr(bootstrap, "PIP_BACKOFF_SECONDS", 0)
    with pytest.raises(SystemExit, match="Turn Internet on") if failure_count == 9 else contextlib.nullcontext():
        bootstrap.activate_kit(tmp_path, [*read_pinned_requirements(), "missing==1.0"])
    assert len(calls) == min(failure_count + 1, 4)
    assert [argument for argument in calls[0] if "==" in argument] == ["missing==1.0"]
    assert "--no-deps" in calls[0]


@pytest.mark.allow_hosts(["127.0.0.1"])
def test_a_dry_run_is_as_strict_as_kaggle(data_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_KEY", "secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            "import riva_kit": "ModuleNotFoundError",
            "import pycocotools": "ModuleNotFoundError",
            "import hotcoco": "ModuleNotFoundError",  # This kernel does not install it.
            "import pandas": None,
            "subprocess.run([sys.executable, '-c', write], check=True, capture_output=True)": "CalledProcessError",
            f"socket.socket().connect({server.getsockname()})": "OSError",
            "open(data + '/new.txt', 'w')": "PermissionError",
            "os.remove(data + '/SYNTHETIC.txt')": "PermissionError",
            "open(data + '/SYNTHETIC.txt')": None,
            "os.environ['KAGGLE_KEY']": "KeyError",
        }
        source = f"""
import json, os, socket, subprocess, sys
data, errors = os.environ["RIVA_KAGGLE_ROOT"] + "/input/competitions/riva", {{}}
write = "open(%r, 'w')" % (data + "/new.txt")  # in a child process
for attempt in {list(attempts)!r}:
    try:
        errors[attempt] = exec(attempt)
    except Exception as error:
        errors[attempt] = type(error).__name__
print(json.dumps(errors))
"""
        assert json.loads(run_script(source, {"riva": data_copy}, tmp_path)[1]) == attempts


def test_a_kernel_runs_with_the_interpreter_and_the_libraries_of_kernel_python(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site_packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    for name in ("numpy", "unlisted"):
        write_text(site_packages / f"{name}.py", "VERSION = '0.1'")
        write_text(site_packages / f"{name}-0.1.dist-info/METADATA", f"Name: {name}\nVersion: 0.1\n")
        write_text(site_packages / f"{name}-0.1.dist-info/RECORD", f"{name}.py,,\n")
    python = tmp_path / "venv/bin/python"
    with pytest.raises(UserError, match=r"A kernel needs \w+\. Install it in the environment of .*venv/bin/python"):
        image.find_libraries(python, ())
    with pytest.raises(UserError, match=r"A kernel needs numpy==0\.2"):
        image.find_libraries(python, ("numpy==0.2",))
    with pytest.raises(UserError, match="is not a Python interpreter"):
        image.find_libraries(tmp_path / "venv", ())
    monkeypatch.setattr(image, "IMAGE", ["numpy"])
    exit_code, log = run_script("import numpy; print(numpy.VERSION); import unlisted", {}, tmp_path, python)
    assert exit_code == 1
    first_line, *_, last_line = log.splitlines()
    assert (first_line, last_line) == ("0.1", "ModuleNotFoundError: No module named 'unlisted'")


def test_a_spawned_child_imports_the_kit_and_does_not_run_the_kernel_again(tmp_path):
    entry_point = """
import multiprocessing, sys

def run_training_kernel(name):
    print("train", name, "torch" in sys.modules, sys.modules["triton"])
    child = multiprocessing.get_context("spawn").Process(target=run_child)
    child.start()
    child.join()

def run_child():
    print("child")
"""
    source = render_script(make_settings(load_recipe("best", "demo"), "someone"), "centre")
    replacement = f"MODULES['riva_kit/kaggle/kernel/training.py'] = {entry_point!r}\n"
    source = source.replace(SCRIPT_SETUP, replacement + SCRIPT_SETUP)
    assert run_script(source, {}, tmp_path) == (0, "train centre False None\nchild\n")


@pytest.mark.parametrize(("size", "message"), [("kaggle", "has no GPU"), ("demo", "is not attached")])
def test_a_kernel_fails_immediately_without_its_gpu_or_input(tmp_path, monkeypatch, size, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    source = render_script(make_settings(load_recipe("paper", size), "someone"), "yolo-loss")
    assert re.fullmatch(f"error: .*{message}.*", run_in_process(source, {}, tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("minutes", "is stale: it was trained with other settings (minutes was 2.0"),
        ("contents", "stale, partial or altered"),
    ],
)
def test_inference_refuses_other_weights(best_demo, tmp_path, change, message):
    settings = make_settings(load_recipe("best", "demo", 8 if change == "minutes" else None), "someone")
    update = {"contents": {settings.get_dataset_slug("probe"): "0"}} if change == "contents" else {}
    source = render_script(settings.model_copy(update=update), "inference")
    assert message in run_in_process(source, get_demo_mounts(settings, best_demo), tmp_path)


def test_inference_refuses_altered_weights_under_an_unchanged_manifest(best_demo, tmp_path):
    settings = make_settings(load_recipe("best", "demo"), "someone")
    inputs = get_demo_mounts(settings, best_demo)
    dataset = settings.get_dataset_slug("centre")
    settings = settings.model_copy(update={"contents": {dataset: hash_dataset(inputs[dataset])}})
    inputs[dataset] = shutil.copytree(inputs[dataset], tmp_path / "altered")
    (tmp_path / "altered/fold0.safetensors").write_bytes(b"altered")
    error = run_in_process(render_script(settings, "inference"), inputs, tmp_path / "working")
    assert "fold0.safetensors does not match the manifest's hash" in error


def test_a_dry_run_mounts_local_start_weights_and_uses_the_stand_in(small_data, tmp_path, riva, in_process_kernels):
    from riva_kit.models.yolo.engine.start import load_start_model

    torch.save({"model": load_start_model(load_recipe("paper", "demo").models["yolo-loss"], 80)}, tmp_path / "coco.pt")
    text = '[yolo]\nenabled = false\n[models.yolo-transfer]\nenabled = true\nstart = "coco.pt"\nepochs = 1'
    options = ["--recipe", write_recipe(tmp_path, text), "--size", "demo", "--sipakmed", "stand-in"]
    options += ["--out", tmp_path / "out"]
    printed = riva("dry-run", "--data", small_data, *options)
    assert "stood in for SIPaKMeD" in printed
    assert read_run_manifest(tmp_path / "out/run").pretrained_on == {"yolo-transfer": "stand-in"}
    assert str(tmp_path) not in (tmp_path / "out/kernels/yolo-transfer/kernel.py").read_text()
    assert riva("dry-run", "--data", small_data, *options) == printed
    with pytest.raises(SystemExit, match="holds a finished dry run of other settings"):
        riva("dry-run", "--data", small_data, *options, "--track", "b")


def test_a_kernel_that_exceeds_kernel_hours_is_resumed_by_the_next(small_data, tmp_path, monkeypatch, capsys):
    def run_with_note(*arguments, **options):
        log_note("logged by every kernel")
        return run_in_process(*arguments, **options)

    install_stub_models(monkeypatch)
    monkeypatch.setattr(dry_run, "run_kernel_locally", run_with_note)
    text = "[centre]\nsteps = 2\n[classifier]\nenabled = false\n[fusion]\nviews = 1\n[kaggle]\nkernel_hours = 1e-6"
    options = ["--recipe", write_recipe(tmp_path, text, "best"), "--size", "demo", "--out", tmp_path / "o"]
    main(list(map(str, ["dry-run", "--data", small_data, *options])))
    output = "".join(capsys.readouterr())
    assert output.count("== kernel") >= 3
    assert [output.count(text) for text in ("logged by every kernel", "riva-kit=", "scored on")] == [1, 1, 1]
    assert read_json(tmp_path / "o/run/models/centre/fold0.json")["steps"] == 2
    metadata = read_json(tmp_path / "o/kernels/centre/kernel-metadata.json")
    assert metadata["dataset_sources"] == [f"{metadata['id']}-r"]


def test_a_kernel_with_an_empty_output_resumes_from_the_mounted_checkpoint(small_data, tmp_path):
    text = "[centre]\nsteps = 3\n[classifier]\nenabled = false\n[kaggle]\nkernel_hours = 1e-6"
    settings = make_settings(load_recipe(str(write_recipe(tmp_path, text, "best")), "demo"), "someone")
    inputs = {settings.competition: small_data}
    for step_count, resumed in enumerate([{}, {"centre": None}], 1):
        kernel_directory = build_kernel(
            settings.model_copy(update={"resumed": resumed}), "centre", tmp_path / "kernel_directory"
        )
        (session_directory := tmp_path / str(step_count)).mkdir()
        assert run_in_process((kernel_directory / "kernel.py").read_text(), inputs, session_directory / "working") == 0
        assert torch.load(session_directory / "working/fold0.resume")["step"] == step_count
        inputs[settings.get_dataset_slug("centre", "r")] = session_directory / "working"


def test_building_replaces_only_built_kernels(tmp_path, riva):
    command = ["kaggle", "build", "--owner", "someone", "--out", tmp_path]
    for options in ([], [], ["--notebook"], ["--notebook"]):
        riva(*command, *options)
    (tmp_path / "centre/kernel.py").write_text("edited")
    with pytest.raises(SystemExit, match="is not a built kernel"):
        riva(*command)
    assert (tmp_path / "centre/kernel.py").read_text() == "edited"


@pytest.fixture
def inference_inputs(small_data, build_once):
    """Settings, and the mounts of a detector with two folds that has trained for two steps on `small_data`."""
    overrides = ["centre.steps=2", "folds.parts=2", "folds.cover=all", "fusion.views=1"]
    overrides += ["classifier.enabled=false", "probe.enabled=false"]
    settings = make_settings(load_recipe("best", "demo", settings=overrides), "someone")
    inputs = {settings.competition: small_data}

    def train_centre(directory):
        assert run_in_process(render_script(settings, "centre"), inputs, directory) == 0

    inputs[settings.get_dataset_slug("centre")] = build_once("kernel weights", train_centre)
    return settings, inputs


def test_inference_hashes_and_loads_each_weights_file_once(inference_inputs, tmp_path, monkeypatch, capsys):
    settings, inputs = inference_inputs
    dataset, calls = settings.get_dataset_slug("centre"), Counter()
    settings = settings.model_copy(update={"contents": {dataset: hash_dataset(inputs[dataset])}})
    for module, name in ((manifests, "compute_sha256"), (mounts, "compute_sha256"), (networks, "load_weights")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, call=function: calls.update([path.name]) or call(path))
    assert run_in_process(render_script(settings, "inference"), inputs, tmp_path) == 0
    assert [calls[name] for name in ("fold0.safetensors", "fold1.safetensors", "fold0", "fold1")] == [1, 1, 1, 1]
    assert (tmp_path / "report.html").exists()
    log = capsys.readouterr().err  # Outside a dry run, the log has the versions and the scores.
    assert "torch=" in log
    assert "scored on" in log
    assert "too old" not in log


@pytest.mark.parametrize(
    ("function", "expected_cause"), [("write_run_report", None), ("finalize_run", "ValueError: a bug")]
)
def test_inference_always_leaves_a_valid_submission(best_demo, tmp_path, monkeypatch, function, expected_cause):
    def raise_error(*_, **__):
        raise ValueError("a bug")

    monkeypatch.setattr(inference, function, raise_error)
    settings = make_settings(load_recipe("best", "demo", settings=["fusion.views=1", "fusion.crop_views=1"]), "someone")
    inputs = get_demo_mounts(settings, best_demo)
    assert run_in_process(render_script(settings, "inference"), inputs, tmp_path) == 0
    images = list_images(best_demo / "synthetic" / IMAGES / "test")
    rows, unscored_file = validate_submission(tmp_path / "submission.csv", images), tmp_path / "unscored.txt"
    assert (rows.conf > 0.3).sum() > 50
    if expected_cause:
        assert expected_cause in unscored_file.read_text()
    else:
        assert not unscored_file.exists()
        assert rows.conf.sum() == pytest.approx(Predictor(tmp_path / "run").predict(images).conf.sum(), rel=1e-4)


def test_inference_that_exceeds_its_timeout_names_the_setting(inference_inputs, small_data, tmp_path, monkeypatch):
    settings, inputs = inference_inputs
    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)  # As a script, it would end this process.
    monkeypatch.setattr(inference, "DEADLINE_FRACTION", 0)
    monkeypatch.setattr(held_out, "predict_held_out", lambda *_: threading.Event().wait(600))
    assert run_in_process(render_script(settings, "inference"), inputs, tmp_path) == 0
    assert "timed out. Raise kaggle.inference_minutes" in (tmp_path / "unscored.txt").read_text()
    assert len(validate_submission(tmp_path / "submission.csv", list_images(small_data / IMAGES / "test")))


# The definitions are copied, since importing their module would load torch.
DEADLINE_DEFINITIONS = (inference.DeadlineExceeded, inference._raise_deadline_exceeded, inference.run_with_deadline)
HANGING_CELL = f"""
import builtins, functools, os, signal, threading, time
from collections.abc import Callable
from riva_kit.utils.timing import get_active_seconds
POLL_SECONDS = 0.01
{"".join(map(inspect.getsource, DEADLINE_DEFINITIONS))}
run_with_deadline(lambda: time.sleep(600), 0, "timeout", functools.partial(print, flush=True))
"""
RUN_CELLS = f"""
from IPython.core.interactiveshell import InteractiveShell
for cell in ({HANGING_CELL!r}, "print('next cell')"):
    InteractiveShell.instance().run_cell(cell).raise_error()
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [(HANGING_CELL + "print('not reached')", "timeout\n"), (RUN_CELLS, "timeout\nnext cell\n")],
    ids=["script", "notebook"],
)
def test_a_hang_ends_a_script_without_an_error_and_leaves_a_notebook_alive(source, expected):
    process = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout == expected
