import multiprocessing
import subprocess
import sys
import threading

from tqdm import tqdm

from riva_kit.utils.process import configure_process
from tests.support import ROOT


def test_an_interrupted_process_with_a_progress_bar_leaks_no_semaphore():
    script = (
        "from riva_kit.utils.process import configure_process; configure_process();"
        "import os, signal; from riva_kit.utils.progress import create_progress_bar;"
        "progress = create_progress_bar('test', 1);"
        "signal.signal(signal.SIGINT, signal.SIG_DFL); os.kill(os.getpid(), signal.SIGINT)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (-2, "")


def test_on_linux_a_loader_forks_by_default(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    multiprocessing.set_start_method("spawn", force=True)
    configure_process()
    assert multiprocessing.get_start_method() == "fork"


def test_without_fork_progress_bars_use_a_thread_lock(monkeypatch):
    monkeypatch.setattr(tqdm, "_lock", tqdm.get_lock())
    monkeypatch.setattr(sys, "platform", "darwin")
    configure_process()
    assert isinstance(tqdm.get_lock(), type(threading.RLock()))
