"""The stored work of a Kaggle run: which of it each step reuses, and where a kernel's output is stored.

Each output directory is named by its work's id, so a changed recipe deletes nothing and reverting it needs no kernel.
"""

from pathlib import Path

from riva_kit.data.dataset import read_nearest_dataset
from riva_kit.data.submission import validate_submission
from riva_kit.kaggle.account.journal import Journal, Work
from riva_kit.kaggle.account.sessions import KernelFailedError, Session
from riva_kit.kaggle.settings import SUBMISSION_FILENAME, UNSCORED_FILENAME, KernelSettings, get_model_output_directory
from riva_kit.messages import UserError, log_info
from riva_kit.recipes.schema import INFERENCE
from riva_kit.runs.store.manifest import (
    MANIFEST_FILE,
    PAUSED_FILE,
    ModelManifest,
    PausedManifest,
    copy_model,
    is_finished,
    read_manifest,
    read_model_manifest,
    read_paused_manifest,
)
from riva_kit.runs.store.migrations import recover_journal_work
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.signature import Changes, Signature, StaleWorkPolicy
from riva_kit.runs.store.source_code import hash_prediction_code
from riva_kit.utils.files import compute_digest, compute_sha256, link_or_copy

INFERENCE_MODULE = "riva_kit.kaggle.kernel.inference"
NON_WEIGHTS_PATTERN = r"^(?!.*\.safetensors$)"


class History:
    """The work under `root`. Each method's `name` is that of a step: a model, or INFERENCE."""

    def __init__(self, journal: Journal, settings: KernelSettings, root: Path, policy: StaleWorkPolicy) -> None:
        self.journal, self.settings, self.root, self.policy = journal, settings, root, policy
        self.selected_work: dict[str, Work] = {}

    def get_work(self, name: str) -> Work:
        """The work that the step uses. Inference has one only once every model has weights."""
        if name not in self.selected_work:
            work = self.selected_work[name] = self._select_work(name)
            others = [other for other in self.journal.entries.work.get(name, []) if other.id != work.id]
            self.journal.entries.work[name] = [*others, work]
        return self.selected_work[name]

    def get_directory(self, name: str, work: Work | None = None) -> Path:
        """The directory for the step's fetched output. `work` defaults to the selected one, here and below."""
        return self.root / ("results" if name == INFERENCE else "weights") / (work or self.get_work(name)).id

    def list_checkpoints(self, name: str, work: Work | None = None) -> list[Path]:
        """The outputs of the model's kernels that timed out or had a failed fold, oldest first."""
        return sorted(self.root.glob(f"weights/{(work or self.get_work(name)).id}.leg*"))

    def get_job(self, name: str, work: Work | None = None) -> str:
        """The name of the next kernel run that the step needs."""
        work = work or self.get_work(name)
        return work.id if name == INFERENCE else f"{work.id}-{len(self.list_checkpoints(name, work))}"

    def is_done(self, name: str) -> bool:
        return self.get_directory(name).exists() if name == INFERENCE else is_finished(self.get_directory(name))

    def _has_used_gpu_time(self, name: str, work: Work) -> bool:
        is_running = self.journal.find_push_key(self.get_job(name, work)) is not None
        return is_running or self.get_directory(name, work).exists() or bool(self.list_checkpoints(name, work))

    def _compute_inference_signature(self) -> Signature:
        settings, recipe = self.settings, self.settings.recipe
        values = {f"fusion.{key}": value for key, value in recipe.fusion.model_dump().items()}
        values |= {"--competition": settings.competition, "--track": settings.track}
        values |= {"--test-folder": settings.test_folder, "kaggle.inference_minutes": recipe.kaggle.inference_minutes}
        for model in recipe.models:
            values[f"the hash of {model}"] = compute_sha256(self.get_directory(model) / MANIFEST_FILE)[:12]
        return Signature(settings=values, code=hash_prediction_code(recipe, INFERENCE_MODULE))

    def _compute_model_signature(self, name: str) -> Signature:
        """The model's signature, with the names of its inputs in place of their unavailable fingerprints."""
        settings, recipe = self.settings, self.settings.recipe
        sipakmed = settings.sipakmed if recipe.needs_sipakmed(name) else None
        inputs = {"the training competition": settings.train_competition, "--sipakmed": sipakmed}
        inputs |= {f"the weights of {other}": self.get_work(other).id for other in recipe.get_dependencies(name)}
        inputs |= {f"{section}.dataset": source.dataset for section, source in recipe.get_sources(name).items()}
        if settings.needs_test_images(name):
            inputs |= {"--competition": settings.competition, "--test-folder": settings.test_folder}
        signature = settings.signatures[name]
        return signature.model_copy(update={"settings": signature.settings | inputs})

    def _list_candidates(self, name: str, signature: Signature) -> list[Work]:
        """The step's work that has used GPU time, most recently used first."""
        listed = self.journal.entries.work.get(name, [])
        recovered = {} if name == INFERENCE else recover_journal_work(self.journal.entries.pushes, name, signature)
        listed_ids = {work.id for work in listed}
        unlisted = [Work(id=key, record=record) for key, record in recovered.items() if key not in listed_ids]
        return [work for work in reversed([*unlisted, *listed]) if self._has_used_gpu_time(name, work)]

    def _find_changes(self, signature: Signature, work: Work) -> Changes:
        """The changes since `work`, without those of the code that an earlier --keep accepted."""
        changes = signature.find_changes(work.record)
        was_kept = compute_digest(signature.code) in work.kept_for and not self.policy.allows_replacement
        return Changes(changes.settings, []) if was_kept else changes

    def _select_work(self, name: str) -> Work:
        signature = self._compute_inference_signature() if name == INFERENCE else self._compute_model_signature(name)
        new_work = Work(
            id=f"{name}-{compute_digest([signature.settings, signature.code])}", record=signature.to_record()
        )
        candidates = [(work, self._find_changes(signature, work)) for work in self._list_candidates(name, signature)]
        if not candidates:
            return new_work
        work, changes = min(candidates, key=lambda pair: (bool(pair[1].settings), bool(pair[1].code)))
        if not changes:
            return work
        # The earlier output is never overwritten, so only a change of a model's code needs the user's decision.
        if name != INFERENCE and changes.code and not self.policy.should_replace(changes, changes.format_error(name)):
            work.kept_for.append(compute_digest(signature.code))
            return work
        log_info(f"{name} runs again: {changes}. Its earlier output is kept, so reverting the change needs no kernel.")
        return new_work

    def collect_output(self, session: Session, staging_directory: Path) -> None:
        """Fetch, verify and store the output of a completed kernel. Raises KernelFailedError if it is partial."""
        if session.name == INFERENCE:
            self._collect_result(session, staging_directory / "output")
            session.record_fetch()
            return
        failure = self._collect_models(session, staging_directory)
        session.record_fetch()
        if failure:
            raise KernelFailedError(session.name, failure, is_retryable=True)

    def _collect_models(self, session: Session, staging_directory: Path) -> str | None:
        """Store each model's weights or checkpoints. Returns the failure that stopped the kernel, if any."""
        output, verified_copy = staging_directory / "output", staging_directory / "verified"
        directories = {name: get_model_output_directory(name, session.name, output) for name in session.jobs}
        manifests: dict[str, ModelManifest | PausedManifest] = {}

        def verify_models() -> None:
            for name, directory in directories.items():
                is_paused = (directory / PAUSED_FILE).exists()
                manifests[name] = read_paused_manifest(directory) if is_paused else read_model_manifest(directory)
                if session.settings.signatures[name].find_changes(manifests[name]).settings:
                    raise UserError(f"{name} was trained with other settings")

        session.fetch_output(output, verify_models)
        failure = None
        for name, manifest in manifests.items():
            target, message = self.get_directory(name), "weights fetched"
            if isinstance(manifest, PausedManifest):
                target = target.with_suffix(f".leg{len(self.list_checkpoints(name)):03}")
                failure, message = failure or manifest.failure, "its finished folds and checkpoints are fetched"
            copy_model(directories[name], verified_copy, manifest.filename, verify=False)
            target.parent.mkdir(exist_ok=True)
            verified_copy.replace(target)
            log_info(f"{name}: {message}")
        return failure

    def _collect_result(self, session: Session, output: Path) -> None:
        """Store the inference kernel's output, with the local copies of the weights."""
        run, models, target = Run(output / "run"), session.settings.recipe.models, self.get_directory(INFERENCE)

        def verify_result() -> None:
            if not (output / UNSCORED_FILENAME).exists():
                read_manifest(run.root)
            dataset = read_nearest_dataset(run.dataset_file)
            validate_submission(output / SUBMISSION_FILENAME, track=session.settings.track, dataset=dataset)
            for name in models:
                directories = (run.get_model_directory(name), self.get_directory(name))
                used, expected = (read_manifest(directory, verify=False) for directory in directories)
                if used != expected:
                    raise UserError(f"it used other weights for {name}")

        session.fetch_output(output, verify_result, NON_WEIGHTS_PATTERN)
        if (output / UNSCORED_FILENAME).exists():
            for name in (UNSCORED_FILENAME, SUBMISSION_FILENAME):
                link_or_copy(output / name, target.with_suffix(".fallback") / name)
            fallback = target.with_suffix(".fallback") / SUBMISSION_FILENAME
            log_info(f"The kernel wrote only a fallback CSV. It is kept as {fallback}, and is not submitted.")
            raise session.record_failure((output / UNSCORED_FILENAME).read_text(encoding="utf-8").strip())
        for name in models:
            copy_model(self.get_directory(name), run.get_model_directory(name))
        target.parent.mkdir(exist_ok=True)
        output.replace(target)
