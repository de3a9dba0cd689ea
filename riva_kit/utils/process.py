"""Process-wide settings for the kit's entry points: a command, a kernel or a training worker."""

import atexit
import gc
import logging
import multiprocessing
import sys
import threading

FULL_COLLECTION_THRESHOLD = 1000  # gc's threshold2, which defaults to 10


def configure_process() -> None:
    """Call this before torch is imported. The Python API does not, since these settings affect the caller's program."""
    # torch imports triton if it is installed, but the kit compiles nothing. The import takes half a second, and
    # triton's extension module prints its leaked objects at exit.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # It warns that triton is missing.
    # Importing torch and timm creates over half a million long-lived objects. Full collections of them take about a
    # second during the imports, and more at exit. The young generations, which free a step's cycles, are unaffected.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)
    # Under any start method but fork, a multiprocessing lock is a named semaphore, reported as leaked after Ctrl-C.
    if sys.platform == "linux":
        # Under forkserver, the default from Python 3.14, each loader worker would also get a copy of the field cache.
        multiprocessing.set_start_method("fork", force=True)
    else:
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())
