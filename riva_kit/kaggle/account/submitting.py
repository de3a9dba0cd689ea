"""Uploading a submission exactly once, and waiting for its score."""

import filecmp
import re
from pathlib import Path
from typing import Any

from riva_kit.kaggle.account.client import Client, KaggleTransientError, wait_for_next_poll
from riva_kit.kaggle.account.doctor import check_entry, check_submissions_open, require_passed
from riva_kit.kaggle.settings import SUBMISSION_FILENAME, UNSCORED_FILENAME
from riva_kit.messages import UserError, log_info
from riva_kit.recipes.schema import ENSEMBLE
from riva_kit.runs.store.manifest import RunManifest, is_finished, read_run_manifest
from riva_kit.utils.files import compute_sha256

MAX_UNCONFIRMED_SUBMISSION_POLLS = 4
MAX_SCORING_POLLS = 60
# A description ends in the file's hash and its validation score, so that any machine can recognise a submission.
TAG_PATTERN = re.compile(r"\s*\[riva (?P<hash>[0-9a-f]{12})(?: val (?P<score>[\d.]+))?\]$")


def _find_submissions(client: Client, slug: str, file_hash: str) -> list[Any]:
    """The submissions whose tag has `file_hash`, oldest first."""
    submissions = [
        submission
        for submission in client.list_submissions(slug)
        if (tag := TAG_PATTERN.search(submission.description or "")) and tag["hash"] == file_hash
    ]
    return sorted(submissions, key=lambda submission: submission.ref)


def _wait_for_score(client: Client, submission_id: int) -> str:
    """Returns a line with the submission's scores."""
    for _ in range(MAX_SCORING_POLLS):
        submission = client.get_submission(submission_id)  # A new one is briefly missing.
        if submission and submission.status.name == "ERROR":
            raise UserError(f"Kaggle could not score submission {submission_id}: {submission.error_description}")
        if submission and submission.status.name == "COMPLETE":
            private = f", private score {submission.private_score}" if submission.private_score else ""
            return f"Submission {submission_id}: public score {submission.public_score or 'hidden'}{private}"
        wait_for_next_poll()
    raise UserError(f"Submission {submission_id} arrived but has no score yet. The same command waits for it again.")


def _upload_file(client: Client, file: Path, description: str, slug: str, file_hash: str, previous_count: int) -> int:
    """Returns the new submission's id. The file has been submitted `previous_count` times before."""
    try:
        return client.create_submission(file, description, slug)
    except KaggleTransientError as error:
        log_info(f"{error} Checking whether it arrived.")
        for _ in range(MAX_UNCONFIRMED_SUBMISSION_POLLS):
            wait_for_next_poll()
            if new_submissions := _find_submissions(client, slug, file_hash)[previous_count:]:
                return new_submissions[-1].ref
        raise UserError(f"{error} Kaggle lists no new submission, so it is safe to run this again.") from error


def submit_once(
    client: Client,
    file: Path,
    message: str,
    slug: str,
    manifest: RunManifest | None,
    force: bool = False,
    exist_ok: bool = False,
) -> str:
    """Submit the validated `file` of the run with `manifest` to the competition `slug`. Returns its scores as a line.

    If Kaggle already has the file, `force` submits it again, and `exist_ok` returns its scores instead of raising.
    """
    competition = client.get_competition(slug)
    require_passed([check_entry(slug, competition)])
    file_hash = compute_sha256(file)[:12]
    previous = _find_submissions(client, slug, file_hash)
    is_pending = bool(previous) and previous[-1].status.name == "PENDING"
    if is_pending or (previous and not force):
        scores = _wait_for_score(client, previous[-1].ref)
        if exist_ok or is_pending:
            return scores
        raise UserError(f"{file} was already submitted. {scores}. Add --force to spend another submission on it.")
    if (finding := check_submissions_open(client, slug, competition)).fix:
        raise UserError(f"{finding.text} {finding.fix} {file} is ready and was not submitted.")
    score = manifest.scores.get(ENSEMBLE) if manifest else None  # A run that trained on every field has none.
    description = f"{message} [riva {file_hash}{f' val {score.map50_95:.4f}' if score else ''}]"
    submission_id = _upload_file(client, file, description, slug, file_hash, len(previous))
    log_info(f"Submission {submission_id} is being scored.")
    return _wait_for_score(client, submission_id)


def _find_kernel_outputs(file: Path) -> list[Path]:
    """The output directories, of a dry run or a Kaggle run, whose submission.csv has the content of `file`."""
    candidates = (directory / SUBMISSION_FILENAME for directory in [file.parent, *file.parent.glob("results/*")])
    return [path.parent for path in candidates if path.is_file() and filecmp.cmp(file, path, shallow=False)]


def submit_file(file: Path, message: str, slug: str, run: Path | None, force: bool) -> str:
    """Call `submit_once`, unless `file` is a fallback CSV or synthetic. `run` defaults to the run next to `file`."""
    outputs = _find_kernel_outputs(file)
    markers = [directory / UNSCORED_FILENAME for directory in outputs if (directory / UNSCORED_FILENAME).exists()]
    runs = [directory / "run" for directory in outputs if directory / UNSCORED_FILENAME not in markers]
    source_run = next(filter(is_finished, runs), None)
    if markers and not source_run and not force:
        raise UserError(
            f"{file} is the fallback CSV of an inference kernel that did not finish; {markers[0]} has the cause."
            " Run inference again, or add --force to spend a submission on it."
        )
    run = run or source_run
    manifest = read_run_manifest(run, verify=False) if run else None
    if manifest and manifest.synthetic and not force:
        raise UserError(f"{file} comes from the synthetic demo and would waste a submission. Train on the real data.")
    return submit_once(Client(), file, message, slug, manifest, force)
