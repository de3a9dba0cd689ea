"""Uploading a directory as the newest version of a private dataset, exactly once."""

from pathlib import Path

from riva_kit.kaggle.account.client import Client, KaggleRejectedError, wait_for_next_poll
from riva_kit.kaggle.account.journal import Journal, Upload
from riva_kit.kaggle.kernel.mounts import hash_dataset
from riva_kit.messages import UserError, log_info

MAX_UNCONFIRMED_UPLOAD_POLLS = 10
MAX_PROCESSING_POLLS = 120
FAILED_STATES = ("failed", "deleted")


def _get_version(client: Client, slug: str) -> int | None:
    """The dataset's current version, or None if it does not exist. Raises a UserError if it is public."""
    dataset = client.get_dataset(slug)
    if dataset and not dataset.is_private:
        raise UserError(f"{slug} is public, and the data's licence forbids that. Make it private on kaggle.com.")
    return dataset and dataset.current_version_number


def _confirm_upload(client: Client, slug: str, upload: Upload) -> bool:
    """Poll for a version whose response was lost, and return whether Kaggle received it."""
    log_info(f"{slug}: checking whether the interrupted upload arrived")
    for _ in range(MAX_UNCONFIRMED_UPLOAD_POLLS):
        version = _get_version(client, slug)
        if version is not None and max(version, 1) >= upload.version:
            return True
        wait_for_next_poll()
    return False


def _wait_while_processing(client: Client, slug: str) -> None:
    """Kaggle rejects a new version until it has processed the previous one."""
    for _ in range(MAX_PROCESSING_POLLS):
        if client.get_dataset_state(slug) in (None, "ready", *FAILED_STATES):
            return
        wait_for_next_poll()


def _upload_version(client: Client, journal: Journal, slug: str, directory: Path, content_hash: str) -> Upload:
    _wait_while_processing(client, slug)
    version = _get_version(client, slug)
    upload = journal.entries.uploads[slug] = Upload(content=content_hash, version=(version or 0) + 1)
    journal.save()
    log_info(f"{slug}: uploading version {upload.version}")
    try:
        client.upload_dataset(directory, content_hash, exists=version is not None)
    except KaggleRejectedError:
        del journal.entries.uploads[slug]
        journal.save()
        raise
    return upload


def publish_dataset(client: Client, journal: Journal, slug: str, directory: Path) -> str:
    """Return the content hash of `directory` once a kernel that names the dataset `slug` would mount that content."""
    content_hash, upload = hash_dataset(directory), journal.entries.uploads.get(slug)
    # An unconfirmed upload is resolved even if it is obsolete, since it determines the next version number.
    if upload and not upload.accepted and not _confirm_upload(client, slug, upload):
        upload = None
    if upload is None or upload.content != content_hash or (_get_version(client, slug) or 0) > upload.version:
        upload = _upload_version(client, journal, slug, directory, content_hash)
    upload.accepted = True
    journal.save()
    for _ in range(MAX_PROCESSING_POLLS):
        # The state can be "ready" while the previous version is still the current one.
        state = client.get_dataset_state(slug)
        if state == "ready" and (_get_version(client, slug) or 0) >= upload.version:
            return content_hash
        if state in FAILED_STATES:
            break
        wait_for_next_poll()
    del journal.entries.uploads[slug]
    journal.save()
    raise UserError(f"{slug} did not become ready (it is {state or 'missing'}). Run again to upload it again.")
