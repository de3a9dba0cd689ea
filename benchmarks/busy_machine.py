"""Training speed alone and beside one busy process, with the kit's thread limit and with a constant thread count.

    python benchmarks/busy_machine.py

It trains `best`'s CPU-size detector on synthetic fields, on two cores where the system can pin a process. Run it on an
idle machine.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from riva_kit.utils.process import configure_process

WARM_UP_SECONDS, MEASURED_SECONDS = 3, 14
CORE_COUNT = 2


@contextmanager
def run_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_steps_per_second(data, seconds: float, scratch: Path) -> float:
    import torch

    from riva_kit.recipes.loader import load_recipe
    from riva_kit.training.clock import Clock
    from riva_kit.training.job import Checkpoint, Job
    from riva_kit.training.log import TrainingLog
    from riva_kit.training.weights import Geometry

    class DiscardedCheckpoint(Checkpoint):
        """So short a budget would otherwise be spent on saving ten checkpoints."""

        def save(self, state) -> None:
            pass

    config = load_recipe("best", "cpu", settings=["centre.pretrained=false", "centre.min_steps=3"]).models["centre"]
    geometry, log = Geometry(len(data.dataset.classes), (100.0, 100.0), 512), TrainingLog(Clock(seconds))
    checkpoint, device = DiscardedCheckpoint(scratch / "unused", log), torch.device("cpu")
    config.train(
        Job("centre", data.train, data.val, data.dataset, geometry, log.clock, log, checkpoint, device, 2, scratch)
    )
    return log.stage.steps_per_second


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])
    configure_process()
    from riva_kit.data.check import load_data
    from riva_kit.data.synthetic import draw_competition

    variants = {"Constant": patch("riva_kit.training.threads.ThreadLimiter.update"), "The kit's": nullcontext()}
    with tempfile.TemporaryDirectory() as scratch:
        data = load_data(draw_competition(Path(scratch, "data"), {"train": 4, "val": 2}))
        measure_steps_per_second(data, WARM_UP_SECONDS, Path(scratch))
        print("| Thread count | Idle, steps/s | Busy, steps/s | Busy, of idle |\n|---|---|---|---|")
        for name, variant in variants.items():
            with variant:
                idle = measure_steps_per_second(data, MEASURED_SECONDS, Path(scratch))
                with run_busy_process():
                    busy = measure_steps_per_second(data, MEASURED_SECONDS, Path(scratch))
            print(f"| {name} | {idle:.2f} | {busy:.2f} | {busy / idle:.0%} |", flush=True)


if __name__ == "__main__":
    main()
