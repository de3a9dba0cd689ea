"""The elapsed time of this process, excluding intervals in which it was stopped or the system was suspended."""

import functools
import threading
import time

HEARTBEAT_SECONDS = 0.1
MAX_GAP_SECONDS = 0.5


class _Stopwatch:
    """A thread samples the clock. A gap between samples counts up to MAX_GAP_SECONDS plus its CPU time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last_wall, self.last_cpu = time.monotonic(), time.process_time()
        self.total_seconds = self.last_cpu  # So far the process has only imported its libraries.
        threading.Thread(target=self._run_heartbeat, daemon=True).start()

    def _run_heartbeat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.read()

    def read(self) -> float:
        with self.lock:
            wall, cpu = time.monotonic(), time.process_time()
            self.total_seconds += min(wall - self.last_wall, MAX_GAP_SECONDS + cpu - self.last_cpu)
            self.last_wall, self.last_cpu = wall, cpu
            return self.total_seconds


_stopwatch = functools.cache(_Stopwatch)


def get_active_seconds() -> float:
    """Return the seconds since this process started, minus those in which it was stopped or suspended."""
    return _stopwatch().read()
