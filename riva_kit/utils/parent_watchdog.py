"""Terminating a child process when its parent exits, even after SIGKILL.

A dry run's kernel loads this file before riva_kit is importable, so it imports only the standard library.
"""

import os
import signal
import threading
import time

PARENT_PID_VARIABLE = "RIVA_PARENT_PID"


def get_child_environment() -> dict[str, str]:
    """Return the environment variable with which a child's `follow_parent` monitors this process."""
    return {PARENT_PID_VARIABLE: str(os.getpid())}


def _exit_after_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)


def follow_parent() -> None:
    """Start the watchdog thread. Call this first in a child that was started with `get_child_environment()`."""
    if parent_pid := os.environ.pop(PARENT_PID_VARIABLE, None):
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A background job ignores SIGINT.
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Only the parent prints a message after Ctrl-C.
        threading.Thread(target=_exit_after_parent, args=[int(parent_pid)], daemon=True).start()
