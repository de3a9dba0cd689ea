"""`riva kaggle run`: executing a recipe's plan on Kaggle. After an interruption, the same command resumes."""

import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from riva_kit.kaggle.account.client import Client, KaggleTransientError, wait_for_next_poll
from riva_kit.kaggle.account.cost import Budget, KernelCost
from riva_kit.kaggle.account.history import History
from riva_kit.kaggle.account.publishing import publish_dataset
from riva_kit.kaggle.account.sessions import KernelFailedError, Session
from riva_kit.kaggle.building.build import stage_start_weights, write_dataset_metadata
from riva_kit.kaggle.settings import (
    REPORT_FILENAME,
    RESUME_SUFFIX,
    SHARED_KERNEL,
    START_SUFFIX,
    SUBMISSION_FILENAME,
    WEIGHTS_SUFFIX,
    KernelSettings,
)
from riva_kit.messages import UserError, format_count, log_info
from riva_kit.recipes.schema import INFERENCE
from riva_kit.runs.store.manifest import read_manifest, read_paused_manifest
from riva_kit.runs.train.plan import Step, execute_plan, find_ready_steps, select_ready_steps
from riva_kit.runs.train.schedule import group_models
from riva_kit.utils.files import compute_digest, write_atomically
from riva_kit.utils.output_directory import OutputDirectory
from riva_kit.utils.output_file import REPORT_FILE, SUBMISSION_FILE, record_output, require_replaceable

MAX_CONCURRENT_KERNELS = 2
MAX_TRANSIENT_ERRORS = 20  # consecutive; a laptop has no network when it wakes from sleep
MAX_RETRIES = 2  # of one step, each after a failure with a new cause
PROGRESS_SECONDS = 600
RESULT_FILES = {SUBMISSION_FILENAME: SUBMISSION_FILE, REPORT_FILENAME: REPORT_FILE}


class KernelScheduler:
    """Assigns the plan's steps to kernel sessions."""

    def __init__(self, client: Client, history: History) -> None:
        self.client, self.history, self.journal, self.settings = client, history, history.journal, history.settings
        self.sessions: dict[str, Session] = {}

    def _get_session(self, names: Sequence[str], key: str | None = None) -> Session:
        jobs = {name: self.history.get_job(name) for name in names}
        key = key or (jobs[names[0]] if len(names) == 1 else f"{SHARED_KERNEL}-{compute_digest(jobs)}")
        if key not in self.sessions or self.sessions[key].jobs != jobs:
            resumed = {
                name: read_paused_manifest(checkpoints[-1], verify=False).seconds_left
                for name in names
                if (checkpoints := self.history.list_checkpoints(name))
            }
            settings = self.settings.model_copy(update={"shared": list(names), "resumed": resumed})
            kernel_name = names[0] if key == jobs[names[0]] else SHARED_KERNEL
            self.sessions[key] = Session(self.client, self.journal, settings, kernel_name, key, jobs)
        return self.sessions[key]

    def assign_sessions(self, steps: Sequence[Step]) -> list[Session]:
        """The sessions of `steps`, which are all ready. Those in flight come first, and then the longest."""
        if (names := [step.name for step in steps]) == [INFERENCE]:
            return [self._get_session(names)]
        names_by_key: dict[str | None, list[str]] = defaultdict(list)
        for name in names:
            names_by_key[self.journal.find_push_key(self.history.get_job(name))].append(name)
        recipe = self.settings.recipe
        groups = group_models(recipe, names_by_key.pop(None, []), recipe.kaggle.devices)
        in_flight = [self._get_session(group, key) for key, group in names_by_key.items()]
        return [
            *sorted(in_flight, key=lambda session: (not session.is_pushed, session.key)),
            *sorted(map(self._get_session, groups), key=lambda session: -session.timeout_seconds),
        ]

    def estimate_budget(self) -> Budget:
        """The cost of the sessions that the plan still needs if none fails."""
        plan, sessions = self.settings.make_plan(), []
        done_names = {name for name in self.settings.recipe.models if self.history.is_done(name)}
        while (ready := select_ready_steps(plan, done_names))[0].name != INFERENCE:
            sessions += self.assign_sessions(ready)
            done_names.update(step.name for step in ready)
        if sessions:  # The key of inference is unknown until all weights exist.
            sessions.append(Session(self.client, self.journal, self.settings, INFERENCE, INFERENCE, {}))
        elif not self.history.is_done(INFERENCE):
            sessions = self.assign_sessions(ready)
        return Budget([KernelCost.from_session(session) for session in sessions])


class KaggleExecutor:
    """The `Executor` that runs each step in a Kaggle kernel."""

    def __init__(self, scheduler: KernelScheduler, budget: Budget, output: OutputDirectory) -> None:
        self.scheduler, self.budget, self.output = scheduler, budget, output
        self.history, self.settings = scheduler.history, scheduler.settings
        self.plan = self.settings.make_plan()
        self.failure_causes: dict[str, list[str]] = defaultdict(list)  # by step
        self.transient_error_count = 0
        self.start_time = self.last_progress_time = time.time()

    def _publish_input(self, name: str, suffix: str, directory: Path) -> dict[str, str]:
        """Returns the dataset's content hash by its slug."""
        slug = self.settings.get_dataset_slug(name, suffix)
        dataset_directory = write_dataset_metadata(self.settings, name, directory, suffix)
        return {slug: publish_dataset(self.scheduler.client, self.scheduler.journal, slug, dataset_directory)}

    def _prepare_inputs(self, session: Session) -> KernelSettings:
        """Publish the datasets that a kernel reads. Returns its settings, with the hashes that it must verify."""
        content_hashes: dict[str, str] = {}
        for name in session.settings.get_loaded_models(session.name):
            read_manifest(self.history.get_directory(name))
            content_hashes |= self._publish_input(name, WEIGHTS_SUFFIX, self.history.get_directory(name))
        for name in session.settings.get_trained_models(session.name):
            if name in self.settings.starts:
                start_directory = stage_start_weights(self.settings, name, self.output.root / "starts" / name)
                content_hashes |= self._publish_input(name, START_SUFFIX, start_directory)
            if name in session.settings.resumed:
                content_hashes |= self._publish_input(name, RESUME_SUFFIX, self.history.list_checkpoints(name)[-1])
        self.budget.charge_push(session)
        return session.settings.model_copy(update={"contents": content_hashes})

    def _poll_session(self, session: Session) -> None:
        """Fetch a kernel's output if it has ended. After a crash or a hang with a new cause, it is pushed again."""
        stamp = session.stamp
        try:
            if not session.poll_completion():
                return
            with self.output.create_staging_directory() as staging_directory:
                self.history.collect_output(session, staging_directory)
        except KernelFailedError as error:
            step_causes = [self.failure_causes[name] for name in session.jobs]
            is_exhausted = any(error.cause in causes or len(causes) >= MAX_RETRIES for causes in step_causes)
            if is_exhausted or not error.is_retryable:
                raise
            for causes in step_causes:
                causes.append(error.cause)
            log_info(f"{error} Retrying.")
        self.budget.refund_unused_time(stamp)

    def _push_ready_kernels(self) -> None:
        if ready := find_ready_steps(self.plan, self):
            for session in self.scheduler.assign_sessions(ready)[:MAX_CONCURRENT_KERNELS]:
                build_directory = self.output.root / "kernels" / session.name
                if not session.ensure_pushed(partial(self._prepare_inputs, session), build_directory):
                    return

    def is_done(self, step: Step) -> bool:
        return self.history.is_done(step.name)

    def advance(self, ready: Sequence[Step]) -> None:
        """Fetch the kernels that have ended, push those that are ready, and wait for one poll interval."""
        try:
            for session in self.scheduler.assign_sessions(ready):
                if session.is_pushed:
                    self._poll_session(session)
            self._push_ready_kernels()
            self.transient_error_count = 0
        except KernelFailedError as error:
            raise UserError(f"{error} The same command runs it again and keeps the other work.") from error
        except KaggleTransientError as error:
            self.transient_error_count += 1
            if self.transient_error_count > MAX_TRANSIENT_ERRORS:
                raise UserError(f"{error} Kernels keep running, and the same command resumes them.") from error
            log_info(f"{error} Retrying shortly.")
        if pending_names := [step.name for step in find_ready_steps(self.plan, self)]:
            if time.time() - self.last_progress_time > PROGRESS_SECONDS:
                self.last_progress_time = time.time()
                elapsed = format_count((self.last_progress_time - self.start_time) // 60, "minute")
                log_info(f"{elapsed} elapsed; waiting for {', '.join(pending_names)}")
            wait_for_next_poll()

    def run_plan(self) -> Path:
        """Returns the directory with the submission, the report and the run. The first two are copied to `output`."""
        for name, file_kind in RESULT_FILES.items():
            require_replaceable(self.output.root / name, file_kind)
        execute_plan(self.plan, self)
        result_directory = self.history.get_directory(INFERENCE)
        for name, file_kind in RESULT_FILES.items():
            require_replaceable(target := self.output.root / name, file_kind)  # again, since hours have passed
            if (result_directory / name).exists():
                with write_atomically(target) as temporary_path:
                    shutil.copyfile(result_directory / name, temporary_path)
                record_output(target)
            elif target.exists():
                target.unlink()  # It would pass for this result's. It is an unedited copy of a file under results/.
        return result_directory
