import os
import shutil
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from riva_kit.utils.process import configure_process

# Before anything reads them: a home of our own, no credentials, no proxy and no downloads.
HOME = os.environ["HOME"] = tempfile.mkdtemp(prefix="riva-home-")
for variable in list(os.environ):
    if variable.startswith(("KAGGLE_", "XDG_", "HF_", "TORCH_HOME")) or variable.lower().endswith("_proxy"):
        del os.environ[variable]
os.environ["HF_HUB_OFFLINE"] = "1"
# Every CPU then computes in fp32, so that results can be compared exactly. The tests of bf16 turn it on themselves.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist already runs a process on each core.
configure_process()

LOOPBACK_FIXTURES = {"kaggle", "hub"}  # A test that uses one of these servers may connect to the loopback address.


def pytest_addoption(parser):
    parser.addoption(
        "--fixture-cache", type=Path, help="keep the trained fixtures in this directory for later sessions"
    )


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if LOOPBACK_FIXTURES & {*item.fixturenames}:
            item.add_marker(pytest.mark.allow_hosts(["127.0.0.1"]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that a test needs, so a skipped test is a failure there."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def fail_on_blocked_socket(recwarn):
    """pytest-socket warns as well as raises, so a connection attempt fails the test even if its error is caught."""
    yield
    assert not [warning for warning in recwarn if "A test tried to use socket" in str(warning.message)]


@pytest.fixture(scope="session")
def build_once(request, tmp_path_factory):
    """`build_once(name, build)` calls `build(path)` in one xdist worker, and returns that read-only path to all."""
    root = tmp_path_factory.getbasetemp()
    root = request.config.getoption("--fixture-cache") or (
        root.parent if hasattr(request.config, "workerinput") else root
    )

    def get_path(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get_path


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """A few synthetic fields in the competition's layout. Tests that change them take `data_copy`."""
    from riva_kit.data.synthetic import draw_competition

    return draw_competition(tmp_path_factory.mktemp("small") / "data", {"train": 10, "val": 3, "test": 2})


@pytest.fixture
def data_copy(small_data, tmp_path):
    return shutil.copytree(small_data, tmp_path / "data")


@pytest.fixture
def make_job(small_data, tmp_path):
    """Jobs on the small data that share one checkpoint file."""
    import torch

    from riva_kit.data.check import load_data
    from riva_kit.training.clock import Clock
    from riva_kit.training.job import Checkpoint, Job
    from riva_kit.training.log import TrainingLog
    from tests.support import GEOMETRY

    data = load_data(small_data)

    def make(seconds=600, fields=None, **clock_settings):
        train, clock = data.train.select(list(data.train.images)[:fields]), Clock(seconds, **clock_settings)
        log, scratch, cpu = TrainingLog(clock), Path(tempfile.mkdtemp(dir=tmp_path)), torch.device("cpu")
        checkpoint = Checkpoint(tmp_path / "weights.resume", log)
        return Job("test", train, data.val, data.dataset, GEOMETRY, clock, log, checkpoint, cpu, 1, scratch)

    return make


@pytest.fixture
def editable_kit(tmp_path):
    """A copy of the kit that a test may edit. `tests.support.run_kit` runs it."""
    from tests.support import ROOT

    for name in ("riva_kit", "kernels", "datasets_meta"):
        shutil.copytree(ROOT / name, tmp_path / "kit" / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "requirements.txt", tmp_path / "kit")
    return tmp_path / "kit"


def _run_demo(build_once, recipe):
    from riva_kit.cli import main

    return build_once(f"{recipe} dry run", lambda out: main(["dry-run", "--recipe", recipe, "--out", str(out)]))


@pytest.fixture(scope="session")
def paper_demo(build_once):
    return _run_demo(build_once, "paper")


@pytest.fixture(scope="session")
def best_demo(build_once):
    return _run_demo(build_once, "best")


@pytest.fixture(scope="session", autouse=True)
def prebuild_demo(request):
    """The first two xdist workers build one demo each, so that neither waits for the other's."""
    name = {"gw0": "best_demo", "gw1": "paper_demo"}.get(os.environ.get("PYTEST_XDIST_WORKER"))
    if any(name in item.fixturenames for item in request.session.items):
        request.getfixturevalue(name)


@pytest.fixture
def riva(capsys):
    """Run a command, and return its stdout."""
    from riva_kit.cli import main

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run
