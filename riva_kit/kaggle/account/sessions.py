"""Kernel sessions on Kaggle, each pushed exactly once, polled and fetched, and the notebooks that hold them."""

import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path

from riva_kit.kaggle.account.client import Client, KaggleRejectedError, KernelStatus, wait_for_next_poll
from riva_kit.kaggle.account.journal import Journal, Push
from riva_kit.kaggle.building.build import build_kernel
from riva_kit.kaggle.settings import OVERDUE_MINUTES, KernelSettings
from riva_kit.messages import UserError, log_info

ACTIVE_STATES = ("QUEUED", "RUNNING", "CANCEL_REQUESTED", "NEW_SCRIPT")
TERMINAL_STATES = ("COMPLETE", "ERROR", "CANCEL_ACKNOWLEDGED")
# Substrings of Kaggle's error messages.
BUSY, NO_VERSION, TITLE_TAKEN, TIMED_OUT = "GPU session count", "Notebook not found", "already in use", "duration"
MAX_UNCONFIRMED_PUSH_POLLS = 4
MAX_MISSING_POLLS = 10
MAX_UNKNOWN_STATE_POLLS = 40
MAX_CONFLICTS = 20  # rejections that may be temporary, such as for a dataset that is still being processed
MAX_DOWNLOAD_ATTEMPTS = 3
LOG_TAIL_LINES = 30


class KernelFailedError(UserError):
    def __init__(self, name: str, cause: str, is_retryable: bool) -> None:
        """`is_retryable` is true for a failure that may not recur, such as a crash or a hang."""
        super().__init__(f"{name} failed: {cause.rstrip('.')}.")
        self.cause, self.is_retryable = cause, is_retryable


class Notebooks:
    """Finds a notebook that accepts a push, and deletes those that this run created.

    Deleting a notebook is the only way to stop its kernel, and it removes every version with its output.
    """

    def __init__(self, client: Client, journal: Journal) -> None:
        self.client, self.journal, self.entries = client, journal, journal.entries

    def resolve_slug(self, base_slug: str) -> str:
        """The first of `base_slug`, `base_slug`-2 and so on that is not known to reject pushes."""
        candidates = (base_slug if number == 1 else f"{base_slug}-{number}" for number in itertools.count(1))
        return next(slug for slug in candidates if slug not in self.entries.unusable)

    def mark_unusable(self, slug: str, reason: str) -> None:
        log_info(f"{slug} cannot be pushed to ({reason}). It is left unchanged, and another slug is used.")
        self.entries.unusable.append(slug)
        self.entries.created_notebooks.pop(slug, None)
        self.journal.save()

    def handle_versionless(self, slug: str) -> None:
        """Delete or avoid a notebook without a version, to which Kaggle rejects every push.

        A rejected first push leaves one. So does the editor, until its user saves.
        """
        if self.entries.created_notebooks.get(slug) == []:
            self._delete_notebook(slug)
        else:
            self.mark_unusable(slug, "it has no version, and this run did not create it")

    def reserve_slug(self, base_slug: str) -> str:
        """The slug to push to. One that does not exist yet is recorded as created by this run."""
        while (notebook := self.client.get_notebook(slug := self.resolve_slug(base_slug))) and not notebook.version:
            self.handle_versionless(slug)
        if not notebook:
            self.entries.created_notebooks[slug] = []
        return slug

    def _delete_notebook(self, slug: str) -> None:
        self.client.delete_notebook(slug)
        del self.entries.created_notebooks[slug]
        for key, push in self.entries.pushes.items():
            if push.kernel == slug and push.version:  # That version is deleted, and the numbering restarts.
                self.entries.pushes[key] = Push(attempt=push.attempt + 1)
        self.journal.save()

    def _has_unfetched_output(self, slug: str) -> bool:
        references = [push.reference for push in self.journal.list_pushes(slug) if push.version]
        return any(status and status.state == "COMPLETE" for status in map(self.client.get_kernel_status, references))

    def stop_kernel(self, slug: str, discard_output: bool = False) -> None:
        """Stop a kernel by deleting its notebook. Raises a UserError if that could lose anything else."""
        hint = f"Stop it at kaggle.com/code/{slug}"
        if notebook := self.client.get_notebook(slug):
            pushed_versions = self.entries.created_notebooks.get(slug)
            if pushed_versions is None or {*pushed_versions} != {*range(1, notebook.version + 1)}:
                raise UserError(f"{slug} is not deleted, since this run did not create all of its versions. {hint}.")
            if not discard_output and self._has_unfetched_output(slug):
                raise UserError(
                    f"{slug} is not deleted, since an earlier version's output is not fetched yet. {hint},"
                    " or add --force to `riva kaggle stop` to discard that output."
                )
            self._delete_notebook(slug)


class Session:
    """One run of the kernel `name`, which executes `jobs` (by step).

    `key` identifies the push in the journal. It is also written into the kernel's source, as part of `stamp`, so that
    a push whose response was lost can be recognised on Kaggle.
    """

    def __init__(
        self, client: Client, journal: Journal, settings: KernelSettings, name: str, key: str, jobs: dict[str, str]
    ) -> None:
        self.client, self.journal, self.notebooks = client, journal, Notebooks(client, journal)
        self.settings, self.name, self.key, self.jobs = settings, name, key, jobs
        self.logged_state = ""
        self.missing_polls = self.unknown_state_polls = self.conflict_count = self.streamed_line_count = 0
        self.log_thread: threading.Thread | None = None

    @property
    def push(self) -> Push:
        return self.journal.entries.pushes.setdefault(self.key, Push())

    @property
    def stamp(self) -> str:
        return f"{self.key}-attempt-{self.push.attempt}."

    @property
    def is_pushed(self) -> bool:
        return self.push.version is not None

    @property
    def slug(self) -> str:
        return self.push.kernel or self.notebooks.resolve_slug(self.settings.get_kernel_slug(self.name))

    @property
    def reference(self) -> str:
        return f"{self.slug}/{self.push.version}" if self.push.version else self.slug

    @property
    def timeout_seconds(self) -> int:
        return round(self.settings.get_timeout_minutes(self.name) * 60)

    def _record_push(self, version: int) -> None:
        self.push.kernel, self.push.jobs, self.push.version = self.slug, dict(self.jobs), version
        if self.slug in self.journal.entries.created_notebooks:
            self.journal.entries.created_notebooks[self.slug].append(version)
        self.journal.save()

    def _recover_push(self) -> bool:
        """Record the notebook's newest version as this push if it has `stamp`, and return whether it has."""
        for poll_index in range(MAX_UNCONFIRMED_PUSH_POLLS if self.push.sent else 1):
            if poll_index:
                wait_for_next_poll()
            notebook = self.client.get_notebook(self.slug)
            if notebook and self.stamp in notebook.source:
                self._record_push(notebook.version)
                return True
        return False

    def _handle_rejection(self, error: KaggleRejectedError) -> None:
        """Return if the push can be retried, and raise `error` otherwise."""
        slug, self.push.sent, self.push.kernel = self.slug, False, None
        self.journal.save()
        if BUSY not in str(error):
            self.conflict_count += 1
            if self.conflict_count > MAX_CONFLICTS or not (error.status == 409 or NO_VERSION in str(error)):
                raise error
        if TITLE_TAKEN in str(error):
            self.notebooks.mark_unusable(slug, "its title is taken")
        elif NO_VERSION in str(error):
            self.notebooks.handle_versionless(slug)
        else:
            self._log_state("WAITING", f"waiting, since {error}")

    def ensure_pushed(self, prepare_inputs: Callable[[], KernelSettings], build_directory: Path) -> bool:
        """Push the kernel unless it is already pushed. Returns False if Kaggle cannot accept it yet."""
        if self.is_pushed or self._recover_push():
            return True
        settings = prepare_inputs().model_copy(update={"stamp": self.stamp})
        slug = self.notebooks.reserve_slug(self.settings.get_kernel_slug(self.name))
        build_kernel(settings, self.name, build_directory, slug=slug)
        self.push.kernel, self.push.jobs, self.push.sent = slug, dict(self.jobs), True
        self.journal.save()
        try:
            result = self.client.push_kernel(build_directory, self.timeout_seconds)
        except KaggleRejectedError as error:
            self._handle_rejection(error)
            return False
        self._record_push(result.version)
        if result.invalid_sources:  # Kaggle still starts the kernel, which exits within a minute.
            sources = ", ".join(result.invalid_sources)
            raise self.record_failure(f"Kaggle could not attach {sources}. Check it with `riva kaggle doctor`")
        return True

    def record_failure(self, cause: str, is_retryable: bool = False) -> KernelFailedError:
        """Record that the jobs must be pushed again, and return the error to raise."""
        self.journal.entries.pushes[self.key] = Push(attempt=self.push.attempt + self.is_pushed)
        self.journal.save()
        self.logged_state, self.missing_polls, self.streamed_line_count = "", 0, 0
        return KernelFailedError(self.name, cause, is_retryable)

    def _log_state(self, state: str, text: str) -> None:
        if state != self.logged_state:
            self.logged_state = state
            log_info(f"{self.name}: {text}")

    def _stream_log(self, reference: str) -> None:
        for line_number, line in enumerate(self.client.stream_kernel_log(reference), 1):
            if line_number > self.streamed_line_count:  # A reopened stream restarts from the first line.
                self.streamed_line_count = line_number
                log_info(f"{self.name} | {line}")

    def _monitor_running_kernel(self) -> None:
        """Stream its log, and stop it after its deadline, since Kaggle does not always enforce the timeout."""
        if self.push.deadline is None:
            self.push.deadline = time.time() + self.timeout_seconds + 60 * OVERDUE_MINUTES
            self.push.kernel = self.slug
            self.journal.save()
        if time.time() > self.push.deadline:
            log_info(f"{self.name} has hung: it is still running after its timeout.")
            self.notebooks.stop_kernel(self.slug)
            raise self.record_failure("it hung, and its notebook was deleted to stop it", is_retryable=True)
        if not (self.log_thread and self.log_thread.is_alive()):
            self.log_thread = threading.Thread(target=self._stream_log, args=[self.reference], daemon=True)
            self.log_thread.start()

    def _diagnose_failure(self, status: KernelStatus) -> KernelFailedError:
        lines = self.client.read_kernel_log(self.reference).strip().splitlines()
        for line in lines[-LOG_TAIL_LINES:]:
            log_info(f"{self.name} | {line}")
        last_error = next((line for line in reversed(lines) if line.startswith("error: ") or "Error: " in line), "")
        # A UserError would recur, and a cancellation without a message is the user's.
        is_crash = status.state == "ERROR" and not last_error.startswith("error: ")
        cause = f"{last_error} {status.failure_message}".removeprefix("error: ").strip()
        is_retryable = is_crash or TIMED_OUT in status.failure_message
        return self.record_failure(cause or f"its state is {status.state}", is_retryable)

    def poll_completion(self) -> bool:
        """Whether the kernel has completed. If it failed, log the end of its log and raise KernelFailedError."""
        if (status := self.client.get_kernel_status(self.reference)) is None:
            self.missing_polls += 1
            if self.missing_polls > MAX_MISSING_POLLS:
                raise self.record_failure(f"Kaggle no longer has {self.reference}")
            return False
        state, self.missing_polls = status.state, 0
        self._log_state(state, f"{state.lower()} (kaggle.com/code/{self.slug})")
        if state == "RUNNING":
            self._monitor_running_kernel()
        if state in ACTIVE_STATES or state == "COMPLETE":
            self.unknown_state_polls = 0
            return state == "COMPLETE"
        if state in TERMINAL_STATES or status.failure_message:
            raise self._diagnose_failure(status)
        # The kernel may be running or may hold output, so it is neither deleted nor pushed again.
        self.unknown_state_polls += 1
        if self.unknown_state_polls > MAX_UNKNOWN_STATE_POLLS:
            raise UserError(
                f"{self.reference} stays in the state {state}, which this riva-kit does not know. See"
                f" kaggle.com/code/{self.slug}. The same command waits again; `riva kaggle stop` deletes the kernel."
            )
        return False

    def fetch_output(self, directory: Path, verify_output: Callable[[], None], file_pattern: str | None = None) -> None:
        """Download the output until `verify_output` raises no UserError. A repeated download costs no GPU time."""
        for attempt in range(1, MAX_DOWNLOAD_ATTEMPTS + 1):
            self.client.download_kernel_output(self.reference, directory, file_pattern)
            try:
                return verify_output()
            except UserError as error:
                if attempt == MAX_DOWNLOAD_ATTEMPTS:
                    raise self.record_failure(f"its output is incomplete ({error})") from error
                wait_for_next_poll()

    def record_fetch(self) -> None:
        """A shared kernel's push stays in the journal while it holds the output of a job that is not in `jobs`."""
        self.push.jobs = {name: job for name, job in self.push.jobs.items() if name not in self.jobs}
        if not self.push.jobs:
            del self.journal.entries.pushes[self.key]
        self.journal.save()
