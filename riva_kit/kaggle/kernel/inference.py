"""The kernel that fuses the trained models and predicts the test images.

It first writes a fallback submission, marked by unscored.txt, and replaces that with the real one. After that first
step, neither an error nor the timeout can leave it without a valid CSV.
"""

import builtins
import os
import signal
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from riva_kit.data.check import load_data
from riva_kit.data.dataset import write_dataset
from riva_kit.data.images import require_readable
from riva_kit.data.layout import Layout, list_images_recursively
from riva_kit.data.submission import read_column_order, validate_submission, write_submission
from riva_kit.kaggle.kernel.mounts import find_input
from riva_kit.kaggle.kernel.startup import find_mounted_weights, kernel_context
from riva_kit.kaggle.settings import REPORT_FILENAME, SUBMISSION_FILENAME, UNSCORED_FILENAME
from riva_kit.messages import UserError, is_deduplicating_messages, log_info, log_note
from riva_kit.recipes.schema import INFERENCE
from riva_kit.report.build import write_run_report
from riva_kit.runs.finalize.fit import copy_models, finalize_run
from riva_kit.runs.networks import load_networks
from riva_kit.runs.predict import FusedModels, Predictor, create_unfitted_predictor
from riva_kit.runs.store.manifest import format_score_table
from riva_kit.runs.store.run import Run
from riva_kit.utils.files import write_atomically, write_text
from riva_kit.utils.timing import get_active_seconds

POLL_SECONDS = 1.0
DEADLINE_FRACTION = 0.9  # of the kernel's timeout; Kaggle may drop the output of a kernel that it has to stop
FALLBACK_MESSAGE = "submission.csv is a fallback from one fold of each model, with one view and no fitted fusion."


def run_inference_kernel() -> None:
    """Write submission.csv, the report and the complete run directory to the kernel's output."""
    start_time = get_active_seconds()
    with kernel_context(INFERENCE) as (settings, output_directory):
        run, recipe = Run(output_directory / "run"), settings.recipe
        test_layout = Layout.from_directory(find_input(settings.competition))
        images = list_images_recursively(test_layout.find_test_directory(settings.test_folder))
        columns = read_column_order(test_layout.sample_submission)
        require_readable(images)
        # find_mounted_weights verifies the hashes, so the copy and the load do not.
        copy_models({name: find_mounted_weights(settings, name) for name in recipe.models}, run, verify=False)
        data = load_data(find_input(settings.train_competition))

        def save_submission(predictor: FusedModels, ratio: float | None = None) -> None:
            with write_atomically(output_directory / SUBMISSION_FILENAME) as path:
                write_submission(predictor.predict(images, settings.track, scale=ratio, stain=ratio), path, columns)
                validate_submission(path, images, settings.track, data.dataset)

        write_text(output_directory / UNSCORED_FILENAME, f"{FALLBACK_MESSAGE}\n")
        write_dataset(data.dataset, run.dataset_file)
        networks = load_networks(run, recipe, verify=False)
        # The run cannot estimate scale or stain until the held-out fields are predicted.
        save_submission(create_unfitted_predictor(run, recipe, data.dataset, networks), ratio=1.0)

        def finalize_and_predict() -> None:
            manifest = finalize_run(run, recipe, data, networks=networks)
            if not is_deduplicating_messages():  # A dry run prints the table as its result.
                log_info(format_score_table(manifest))
            save_submission(Predictor(run.root, networks=networks))
            (output_directory / UNSCORED_FILENAME).unlink()
            write_run_report(run, data, output_directory / REPORT_FILENAME)

        minutes = settings.get_timeout_minutes(INFERENCE)
        deadline = start_time + DEADLINE_FRACTION * 60 * minutes
        timeout_message = f"Inference timed out. Raise kaggle.inference_minutes ({minutes:g}), or lower fusion.views."
        run_with_deadline(finalize_and_predict, deadline, timeout_message, partial(_report_failure, output_directory))


def _report_failure(output_directory: Path, cause: str) -> None:
    if (unscored_file := output_directory / UNSCORED_FILENAME).exists():
        message = f"{cause.rstrip('.')}. {FALLBACK_MESSAGE}"
        write_text(unscored_file, f"{message}\n")
        log_info(f"error: {message}")
    else:
        log_note(f"submission.csv is complete, but there is no report. {cause}")


class DeadlineExceeded(BaseException):
    """Not an Exception, so that no library's error handling catches it."""


def _raise_deadline_exceeded(*_: object) -> None:
    raise DeadlineExceeded


def run_with_deadline(
    task: Callable[[], None], deadline: float, timeout_message: str, on_failure: Callable[[str], None]
) -> None:
    """Call `task`. If it raises or passes `deadline`, a get_active_seconds() value, call `on_failure(cause)` instead.

    At the deadline a script exits, which also ends a blocked native call. A notebook's process must stay alive, so
    there a signal interrupts `task` instead.
    """
    is_done, in_notebook = threading.Event(), hasattr(builtins, "__IPYTHON__")

    def watch_deadline() -> None:
        while get_active_seconds() <= deadline:
            if is_done.wait(POLL_SECONDS):
                return
        if in_notebook:
            signal.pthread_kill(task_thread, signal.SIGALRM)
        else:
            on_failure(timeout_message)
            os._exit(0)

    task_thread, watchdog = threading.get_ident(), threading.Thread(target=watch_deadline, daemon=True)
    previous_handler = signal.signal(signal.SIGALRM, _raise_deadline_exceeded) if in_notebook else None
    try:
        try:
            watchdog.start()
            task()
        finally:
            is_done.set()
            watchdog.join()
    except DeadlineExceeded:
        on_failure(timeout_message)
    except UserError as error:
        on_failure(str(error))
    except Exception as error:
        traceback.print_exc()
        on_failure(f"{type(error).__name__}: {error}")
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGALRM, previous_handler)
