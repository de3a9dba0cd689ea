"""Files from the Hugging Face Hub. Each is downloaded once, and then read from the cache."""

import errno
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from riva_kit.messages import UserError, log_info

SIGN_IN_ADVICE = "sign in with `hf auth login` or set HF_TOKEN"
MAX_TIMEOUT_SECONDS = 86_400  # A timeout above 2**31 milliseconds raises OverflowError in the socket layer.


def _limit_timeouts() -> None:
    """The client reads these from the environment, and they override the `etag_timeout` argument."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT_SECONDS))


def _get_advice_for_status(status: int, repository: str, use_token: bool) -> str:
    if status not in (401, 403):
        return "Try again later." if status == 429 or status >= 500 else "Check the name."
    if not use_token:
        return f'It, or a proxy, denies anonymous access. Set backbone = "{repository}", and {SIGN_IN_ADVICE}.'
    if status == 401:
        return f"Your token is missing, invalid or expired. Create a new one, and {SIGN_IN_ADVICE}."
    return (
        "It, or a proxy, denies you access. Check that your token may read this repository; a fine-grained token"
        " needs the permission for gated repositories."
    )


def _describe_failure(error: BaseException, repository: str, use_token: bool) -> str:
    prefix = f"Could not download {repository}"
    match error:
        case GatedRepoError():
            as_repository = "" if use_token else f', set backbone = "{repository}"'
            return (
                f"{repository} is gated. Ask for access at huggingface.co/{repository}{as_repository},"
                f" and {SIGN_IN_ADVICE}."
            )
        case RepositoryNotFoundError():
            return (
                f"{repository} is neither a local checkpoint nor a Hugging Face repository that you can access."
                f" Check the name; for a private one, {SIGN_IN_ADVICE}."
            )
        case RevisionNotFoundError():
            return f"{repository} has no such revision. Check the part after the @."
        case HfHubHTTPError():
            status = error.response.status_code
            advice = _get_advice_for_status(status, repository, use_token)
            return f"{prefix}: Hugging Face returned HTTP {status}. {advice}"
        case OfflineModeIsEnabled():
            return f"{prefix}: HF_HUB_OFFLINE is set, and the cache lacks it. Unset that variable."
        case LocalEntryNotFoundError() if error.__cause__:  # The client wraps most failures of its HEAD request.
            return _describe_failure(error.__cause__, repository, use_token)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return f"{prefix} into {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HOME to another directory."
    return f"{prefix} ({type(error).__name__}). Check the name and the internet connection."


def fetch_hub_file(repository: str, filename: str, use_token: bool = True) -> Path | None:
    """Return the local path of `filename` in `repository` (OWNER/NAME[@REVISION]), or None if it has no such file.

    With `use_token`, the Hub client reads the user's token itself, so the kit never handles it.
    """
    repository, _, revision = repository.partition("@")
    try:
        cached = try_to_load_from_cache(repository, filename, revision=revision or None)
        if cached is not None:
            return None if cached is _CACHED_NO_EXIST else Path(cached)
        log_info(f"fetching {filename} of {repository}")
        _limit_timeouts()
        return Path(
            hf_hub_download(repository, filename, revision=revision or None, token=None if use_token else False)
        )
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The Hub client and its HTTP library have no common exception class.
        # The error's text can quote a request's headers, including the token.
        raise UserError(_describe_failure(error, repository, use_token)) from None
