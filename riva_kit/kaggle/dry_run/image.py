"""Running one built kernel in a subprocess, against a local copy of Kaggle's directories and image."""

import ast
import csv
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from riva_kit.kaggle.kernel.mounts import ROOT_VARIABLE, get_mount_path
from riva_kit.messages import MESSAGE_DIRECTORY_VARIABLE, UserError
from riva_kit.utils import parent_watchdog

# The libraries of Kaggle's image that a kernel may import, along with their dependencies.
IMAGE = (
    *("torch", "torchvision", "timm", "huggingface-hub", "safetensors", "numpy", "pandas", "scipy", "numba", "polars"),
    *("pillow", "opencv-python-headless", "matplotlib", "pydantic", "requests", "jinja2", "tqdm", "filelock", "psutil"),
    *("tifffile", "transformers"),
)
INHERITED_VARIABLES = re.compile(
    rf"PATH|LANG|LC_\w+|TERM|LD_LIBRARY_PATH|(CUDA|OMP|GOMP|KMP|MKL|ONEDNN|OPENBLAS)_\w+|{MESSAGE_DIRECTORY_VARIABLE}"
)
MIN_PYTHON_VERSION = [3, 12]
QUERY_INTERPRETER = "import json, sys; print(json.dumps([sys.executable, sys.version_info[:3], sys.path[1:]]))"
SITE_CUSTOMIZE = "import dry_run_guard, parent_watchdog\n\nparent_watchdog.follow_parent()\n"


class Interpreter:
    """The Python installation that supplies a kernel's interpreter and libraries."""

    def __init__(self, python: Path | None) -> None:
        self.executable, self.version, self.search_path = sys.executable, list(sys.version_info[:3]), sys.path
        if python:
            try:
                output = subprocess.run([python, "-c", QUERY_INTERPRETER], input=b"", capture_output=True).stdout
                self.executable, self.version, self.search_path = json.loads(output)
            except OSError, ValueError:
                raise UserError(
                    f"--kernel-python {python} is not a Python interpreter, such as VENV/bin/python."
                ) from None
        self.markers = {
            "python_version": ".".join(map(str, self.version[:2])),
            "python_full_version": ".".join(map(str, self.version)),
        }
        if self.version < MIN_PYTHON_VERSION:
            raise UserError(f"--kernel-python {python} is Python {self.markers['python_version']}. Use 3.12 or later.")

    def get_distribution(self, requirement: Requirement) -> metadata.Distribution:
        distribution = next(iter(metadata.distributions(name=requirement.name, path=self.search_path)), None)
        if distribution is None or not requirement.specifier.contains(distribution.version, prereleases=True):
            raise UserError(f"A kernel needs {requirement}. Install it in the environment of {self.executable}.")
        return distribution

    def get_image_distributions(self) -> list[metadata.Distribution]:
        """The distributions of IMAGE, with their dependencies."""
        distributions: dict[tuple[str, str], metadata.Distribution] = {}
        pending = [(name, "") for name in IMAGE]
        while pending:
            name, extra = key = pending.pop()
            if key not in distributions:
                distributions[key] = self.get_distribution(Requirement(name))
                for dependency in map(Requirement, distributions[key].requires or []):
                    if dependency.marker is None or dependency.marker.evaluate(self.markers | {"extra": extra}):
                        pending += [(canonicalize_name(dependency.name), option) for option in ["", *dependency.extras]]
        return list(distributions.values())


@functools.cache
def find_libraries(python: Path | None, pins: tuple[str, ...]) -> tuple[Interpreter, dict[str, str]]:
    """The interpreter (this one for None), and the path of each site-packages entry of IMAGE and `pins` by name."""
    interpreter, entries = Interpreter(python), {}
    pinned = [interpreter.get_distribution(Requirement(pin)) for pin in pins]
    for distribution in [*interpreter.get_image_distributions(), *pinned]:
        # Distribution.files would stat every file, and torch alone has over 10,000.
        rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
        for name in {row[0].partition("/")[0] for row in rows if row} - {"", "..", "__pycache__"}:
            entries[name] = str(distribution.locate_file(name))
    return interpreter, entries


def _create_image(directory: Path, source: str, python: Path | None) -> None:
    """Create a virtual environment with the image's libraries and the kernel's INSTALLS, and no riva_kit."""
    installs = re.search(r"^INSTALLS = (.*)$", source, re.MULTILINE)
    interpreter, entries = find_libraries(python, tuple(ast.literal_eval(installs[1])) if installs else ())
    # In a new session it does not receive Ctrl-C, which would print a traceback.
    command = [interpreter.executable, "-m", "venv", "--without-pip", "--symlinks", str(directory)]
    subprocess.run(command, check=True, start_new_session=True)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    for name, path in entries.items():
        (site_packages / name).symlink_to(path)


def _write_startup_hooks(directory: Path) -> None:
    """`directory` goes on PYTHONPATH. In site-packages, a Linux distribution's sitecustomize would shadow this one."""
    directory.mkdir()
    shutil.copyfile(Path(__file__).with_name("guard.py"), directory / "dry_run_guard.py")
    shutil.copyfile(parent_watchdog.__file__, directory / "parent_watchdog.py")
    (directory / "sitecustomize.py").write_text(SITE_CUSTOMIZE, encoding="utf-8")


def _create_environment(home: Path) -> dict[str, str]:
    """A kernel's environment: no credentials, and the caches with this machine's pretrained weights."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    hub = Path(os.environ.get("HF_HOME", cache / "huggingface"), "hub")
    return {name: value for name, value in os.environ.items() if INHERITED_VARIABLES.fullmatch(name)} | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": os.environ.get("HF_HUB_CACHE", str(hub)),
        "TORCH_HOME": os.environ.get("TORCH_HOME", str(cache / "torch")),
    }


def run_kernel_locally(
    source: str,
    inputs: dict[str, Path],
    output_directory: Path,
    log: IO[str] | None = None,
    python: Path | None = None,
) -> int:
    """Run the script `source` with `inputs` mounted by their Kaggle slugs, and return its exit code.

    Its output goes to `log`, or else to stderr. `python` is the value of --kernel-python.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="riva-dry-run-") as scratch_directory:
        root, image_directory, hook_directory = (Path(scratch_directory, name) for name in ("kaggle", "image", "hooks"))
        (root / "src").mkdir(parents=True)
        (root / "src/script.py").write_text(source, encoding="utf-8")
        (root / "working").symlink_to(output_directory.resolve())
        for slug, directory in inputs.items():
            get_mount_path(root, slug).parent.mkdir(parents=True, exist_ok=True)
            get_mount_path(root, slug).symlink_to(directory.resolve())
        _create_image(image_directory, source, python)
        _write_startup_hooks(hook_directory)
        environment = _create_environment(Path(scratch_directory)) | parent_watchdog.get_child_environment()
        return subprocess.run(
            [image_directory / "bin/python", "-u", root / "src/script.py"],
            cwd=output_directory,
            env=environment | {ROOT_VARIABLE: str(root), "PYTHONPATH": str(hook_directory)},
            stdin=subprocess.DEVNULL,
            stdout=log or sys.__stderr__,
            stderr=subprocess.STDOUT,
        ).returncode
