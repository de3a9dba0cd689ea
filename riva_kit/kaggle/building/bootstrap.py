"""The top of every built kernel. It runs before riva_kit can be imported, so it uses the standard library alone."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PIP_ATTEMPTS = 4
PIP_BACKOFF_SECONDS = 15


def create_kit_directory(settings: dict[str, object], packages: list[str]) -> Path:
    """Create the directory for the settings and the embedded modules."""
    os.environ["RIVA_KERNEL_STARTED"] = str(time.time())
    kit_directory = Path(tempfile.mkdtemp(prefix="riva-kit-"))
    for package in packages:
        (kit_directory / package).mkdir(parents=True, exist_ok=True)
    (kit_directory / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    return kit_directory


def write_module(kit_directory: Path, file: str, source: str) -> None:
    (kit_directory / file).write_text(source, encoding="utf-8")


def install_packages(kit_directory: Path, pins: list[str]) -> None:
    """With --no-deps and --target, pip cannot change the image's torch or numpy."""
    options = ["--quiet", "--no-deps", "--upgrade", "--timeout", "30", "--retries", "2", f"--target={kit_directory}"]
    for attempt in range(PIP_ATTEMPTS):
        time.sleep(attempt * PIP_BACKOFF_SECONDS)
        if subprocess.run([sys.executable, "-m", "pip", "install", *options, *pins]).returncode == 0:
            return
    sys.exit(f"error: Could not install {' '.join(pins)}. Turn Internet on; it needs a verified phone.")


def is_installed(pin: str) -> bool:
    name, _, version = pin.partition("==")
    return any(distribution.version == version for distribution in importlib.metadata.distributions(name=name))


def activate_kit(kit_directory: Path, pins: list[str]) -> None:
    """Install what this image lacks, and make the modules importable as they are now, edits included."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "riva_kit"]:
        del sys.modules[name]
    sys.path.insert(0, str(kit_directory))
    # Cached bytecode would hide an edit made within one second.
    for cache in list(kit_directory.glob("riva_kit/**/__pycache__")):
        shutil.rmtree(cache)
    if missing_pins := [pin for pin in pins if not is_installed(pin)]:
        install_packages(kit_directory, missing_pins)
    importlib.invalidate_caches()
