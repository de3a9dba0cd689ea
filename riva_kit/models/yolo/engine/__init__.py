"""All of the kit's use of Ultralytics.

Ultralytics reads these environment variables on its first import, so no module outside this package may import it.
"""

import atexit
import os
import shutil
import tempfile

import torch

_settings_directory = tempfile.mkdtemp(prefix="riva-ultralytics-")
atexit.register(shutil.rmtree, _settings_directory, ignore_errors=True)
os.environ.update(
    YOLO_CONFIG_DIR=_settings_directory,  # The user's settings and API key are neither read nor changed.
    YOLO_OFFLINE="1",  # no analytics, DNS probes or version checks
    YOLO_AUTOINSTALL="0",
    YOLO_VERBOSE="0",
    ULTRALYTICS_SAFE_LOAD="1",
)
os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # Ultralytics would set it to 1.

from ultralytics.utils import SETTINGS  # noqa: E402

SETTINGS.update({key: False for key, value in SETTINGS.items() if value is True})  # every logger and integration
