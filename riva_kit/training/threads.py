"""Limiting torch's threads to the CPUs that other processes leave free.

OpenMP's threads spin while they wait for each other, so one preempted thread stalls every operator. A passive wait
policy is no remedy: it slows an idle machine by about 30%, and gains little on a busy one.
"""

import math
import os
import time
from typing import Self

import psutil
import torch

SAMPLE_SECONDS = 1.0
IGNORED_LOAD = 0.3  # in CPUs. A busy process that shares a CPU with one of our threads gets at least 0.5.


def _list_usable_cpu_times() -> list[float]:
    """Return the seconds that all processes have used on each CPU that this process may run on."""
    times = [cpu.user + cpu.nice + cpu.system for cpu in psutil.cpu_times(percpu=True)]
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    return [seconds for index, seconds in enumerate(times) if index in affinity] or times


class ThreadLimiter:
    """Call `update` after each training step. Leaving the context restores the thread count."""

    def __init__(self) -> None:
        self.max_thread_count = torch.get_num_threads()
        self.sample_time, self.other_seconds = time.monotonic(), sum(_list_usable_cpu_times()) - time.process_time()

    def update(self) -> None:
        if (elapsed := time.monotonic() - self.sample_time) < SAMPLE_SECONDS:
            return
        cpu_times = _list_usable_cpu_times()
        other_seconds = sum(cpu_times) - time.process_time()
        busy_cpu_count = math.ceil((other_seconds - self.other_seconds) / elapsed - IGNORED_LOAD)
        self.sample_time, self.other_seconds = self.sample_time + elapsed, other_seconds
        torch.set_num_threads(max(1, min(self.max_thread_count, len(cpu_times) - busy_cpu_count)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        torch.set_num_threads(self.max_thread_count)
