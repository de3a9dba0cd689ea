"""Timing a command as a whole process."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from riva_kit.data.check import load_data
from riva_kit.data.fields import Fields
from riva_kit.runs.store.run import Run

ROOT = Path(__file__).resolve().parents[1]
RIVA = ("-m", "riva_kit")
ALTERNATIVES_SCRIPT = ROOT / "benchmarks/alternatives.py"
SCALE_FACTOR = 10
MAX_REPEATED_SECONDS = 8
# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
MEASUREMENT_SCRIPT = """import resource, subprocess, sys, time
started = time.perf_counter()
process = subprocess.run([sys.executable, *sys.argv[1:]])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss)
sys.exit(process.returncode)"""
Row = tuple[str, str, str, str, str]
HEADER: Row = ("Work", "Against", "Ratio", "Seconds", "Notes")


class CommandError(Exception):
    """A timed command failed."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    gigabytes: float
    output_words: list[str]


def format_speed_row(work: str, against: str, kit_seconds: float, other_seconds: float, note: str = "") -> Row:
    return (
        work,
        against,
        f"{other_seconds / kit_seconds:.1f}x as fast",
        f"{kit_seconds:.3g} against {other_seconds:.3g}",
        note,
    )


def format_growth_row(work: str, small_seconds: float, large_seconds: float, note: str = "") -> Row:
    return (
        work,
        "a tenth of the input",
        f"{large_seconds / small_seconds:.1f}x the time",
        f"{large_seconds:.3g} against {small_seconds:.3g}",
        note,
    )


@dataclass
class Bench:
    """What every section is given. All paths are absolute, and `work` is a temporary directory."""

    data: Path
    paper: Run
    best: Run
    work: Path
    max_fields: int | None = None  # the most fields that a network predicts
    by_cpu_time: bool = False
    kaggle: Run | None = None

    @cached_property
    def val(self) -> Fields:
        return load_data(self.data).val

    def _clear_output(self, command: list[str]) -> None:
        """Remove the --out of an earlier try, which could otherwise be resumed."""
        out = Path(command[command.index("--out") + 1]) if "--out" in command else None
        if out and out.exists():
            assert out.is_relative_to(self.work)
            (shutil.rmtree if out.is_dir() else os.remove)(out)

    def time_command(self, *arguments: object, tries: int = 3) -> Timing:
        """Run Python with `arguments` in the checkout. A fast command counts with the best of `tries` runs."""
        command = [str(argument) for argument in arguments]
        self._clear_output(command)
        # An installed kit has its bytecode cached.
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
        process = subprocess.run(
            [sys.executable, "-c", MEASUREMENT_SCRIPT, *command],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise CommandError(f"{' '.join(command)}\n{process.stderr}")
        *output, wall, cpu, memory = process.stdout.split()
        gigabytes = int(memory) / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        result = Timing(float(cpu if self.by_cpu_time else wall), gigabytes, output)
        print(f"{result.seconds:.2f} s, {result.gigabytes:.2f} GB:", *command, file=sys.stderr)
        if tries > 1 and result.seconds < MAX_REPEATED_SECONDS:
            return min(result, self.time_command(*command, tries=tries - 1), key=lambda each: each.seconds)
        return result
