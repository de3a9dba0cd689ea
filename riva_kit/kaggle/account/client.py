"""A wrapper of the official Kaggle client that adds timeouts, retries only reads, and raises on every failure."""

import contextlib
import functools
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential
lazy from kaggle.api.kaggle_api_extended import KaggleApi
lazy from kagglesdk.competitions.types.competition_api_service import (
    ApiGetCompetitionRequest,
    ApiListSubmissionsRequest,
)
lazy from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest
lazy from kagglesdk.kaggle_creds import KaggleCredentials
lazy from kagglesdk.kaggle_env import get_access_token_from_env
lazy from kagglesdk.kaggle_object import EnumSerializer
lazy from kagglesdk.kernels.types.kernels_api_service import ApiDeleteKernelRequest, ApiGetKernelRequest

from riva_kit.messages import UserError

SOCKET_TIMEOUT_SECONDS = 120.0
POLL_SECONDS = 30.0
BACKOFF_SECONDS = 2.0
MAX_ATTEMPTS = 6
PAGE_SIZE = 200
COMPETITIONS_SERVICE = "competitions.competition_api_client"
DATASETS_SERVICE = "datasets.dataset_api_client"
KERNELS_SERVICE = "kernels.kernels_api_client"
REQUEST_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, ValueError)
SIGN_IN_HINT = (
    "Create a token at kaggle.com/settings/api and save it in ~/.kaggle/access_token, or run `kaggle auth login`."
)


class KaggleRejectedError(UserError):
    """Kaggle rejected the request, so it had no effect. `status` is the HTTP status code, or 0."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class KaggleTransientError(UserError):
    """The request got no definite response. A write may or may not have taken effect."""


@dataclass(frozen=True)
class PushResult:
    version: int
    invalid_sources: list[str]


@dataclass(frozen=True)
class Notebook:
    """The newest version of a notebook. One that was never saved has version 0."""

    version: int
    source: str = ""
    docker_image: str | None = None


@dataclass(frozen=True)
class KernelStatus:
    state: str
    failure_message: str = ""


def wait_for_next_poll() -> None:
    time.sleep(POLL_SECONDS)


@functools.cache
def _add_timeouts() -> None:
    """Patch HTTPAdapter, since the official client sets no timeout and does not expose its sessions."""
    send = HTTPAdapter.send

    def send_with_timeout(adapter: HTTPAdapter, request: Any, **options: Any) -> Any:
        options["timeout"] = options.get("timeout") or SOCKET_TIMEOUT_SECONDS
        return send(adapter, request, **options)

    HTTPAdapter.send = send_with_timeout  # type: ignore[method-assign, assignment]


@functools.cache
def _accept_unknown_enum_values() -> None:
    """The SDK raises KeyError for a response with an enum value that is newer than the SDK, such as a kernel state."""
    parse_known_value = EnumSerializer._from_str

    def parse_value(enum_type: type, name: str) -> Any:
        try:
            return parse_known_value(enum_type, name)
        except KeyError:
            member: Any = object.__new__(enum_type)
            member._name_ = member._value_ = name
            return member

    EnumSerializer._from_str = staticmethod(parse_value)


def _parse_error_message(response: requests.Response) -> str:
    try:
        body = response.json()
        return str(body.get("error", body)["message"])
    except ValueError, KeyError, TypeError, AttributeError:
        return f"HTTP {response.status_code} {response.reason}"


def _find_response(error: Exception) -> requests.Response | None:
    """The HTTP response behind `error`. The official client wraps a 401 or 403 in a ValueError about the slug."""
    causes = (error, error.__context__)
    return next((cause.response for cause in causes if isinstance(cause, requests.HTTPError)), None)


def _call_once[T](operation: str, call: Callable[[], T]) -> T:
    """Return `call()`, and translate its errors. `operation` describes it in their messages."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return call()
    except REQUEST_ERRORS as error:
        if (response := _find_response(error)) is None:
            cause = re.sub(r"[?][^ ]*", "", str(error))  # A URL's query string may hold a signature.
            raise KaggleTransientError(f"Kaggle did not finish {operation} ({cause}).") from None
        message, status = (
            f"Kaggle refused {operation}: {_parse_error_message(response).rstrip('.')}.",
            response.status_code,
        )
        if status == 429 or status >= 500:
            raise KaggleTransientError(message) from None
        raise KaggleRejectedError(f"{message} {SIGN_IN_HINT}" if status == 401 else message, status) from None


def _call_with_retries[T](call: Callable[[], T]) -> T:
    retrying = Retrying(
        retry=retry_if_exception_type(KaggleTransientError),
        wait=wait_exponential(BACKOFF_SECONDS),
        stop=stop_after_attempt(MAX_ATTEMPTS),
        reraise=True,
    )
    return retrying(call)


def _create_api() -> Any:
    """An authenticated instance of the official client."""
    _add_timeouts()
    _accept_unknown_enum_values()
    for name in ("VERBOSE", "VERBOSE_OUTPUT"):  # They make the client print its Authorization header.
        os.environ.pop(name, None)
    with contextlib.redirect_stdout(io.StringIO()):  # Importing KaggleApi signs in, and prints help if that fails.

        class Api(KaggleApi):
            def with_retry[T](self, func: T, *_: object, **__: object) -> T:
                return func  # The base method duplicates a dataset version whose response was lost.

        api = Api()
        with contextlib.suppress(SystemExit):
            api.authenticate()
    token, source = get_access_token_from_env()
    if token and api.config_values.get("token") != token:  # It would be sent even if kaggle.json is valid.
        raise KaggleRejectedError(f"The Kaggle token in {source} has expired or is invalid. Remove or replace it.")
    if not api.config_values.get("auth_method"):
        raise KaggleRejectedError(f"No Kaggle credentials were found, or kaggle.json is not valid JSON. {SIGN_IN_HINT}")
    return api


class Client:
    """A signed-in account. A `get_` method returns None for a resource that is missing or private."""

    def __init__(self) -> None:
        self.api = _call_with_retries(lambda: _call_once("signing in", _create_api))
        self.username: str = self.api.config_values["username"]

    def _find_sign_in_error(self) -> KaggleRejectedError | None:
        """Test the credentials by reading the quota, which every signed-in user may do."""
        try:
            _call_once("the sign-in", self.api.quota_view)
        except KaggleRejectedError as error:
            return error
        return None

    def _renew_sign_in(self) -> None:
        """A token from `kaggle auth login` lasts 12 hours, and the official client renews it 30 minutes too late."""
        with contextlib.suppress(KaggleRejectedError), self.api.build_kaggle_client_with_params(self.api.args) as sdk:
            if credentials := KaggleCredentials.load(sdk):
                _call_once("a new token", credentials.refresh_access_token)
        self.api.config_values = _call_once("signing in", _create_api).config_values
        if error := self._find_sign_in_error():
            cause = str(error).removesuffix(SIGN_IN_HINT).strip()
            raise UserError(f"{cause} {SIGN_IN_HINT} Kernels keep running, and the same command resumes them.")

    def _call_signed_in[T](self, operation: str, call: Callable[[], T]) -> T:
        """Call again after renewing an expired token, which gets the same status code as a missing resource."""
        try:
            return _call_once(operation, call)
        except KaggleRejectedError as error:
            if error.status not in (401, 403) or not self._find_sign_in_error():
                raise
        self._renew_sign_in()
        return _call_once(operation, call)

    def _read_with_retries[T](self, operation: str, call: Callable[[], T]) -> T:
        return _call_with_retries(lambda: self._call_signed_in(operation, call))

    def _read_optional[T](self, resource: str, call: Callable[[], T]) -> T | None:
        """Kaggle responds with 403 both for a private resource and for a missing one."""
        try:
            return self._read_with_retries(f"reading {resource}", call)
        except KaggleRejectedError as error:
            if error.status in (403, 404):
                return None
            raise

    def _bind_rpc(self, service: str, method: str, request: Any, **fields: object) -> Callable[[], Any]:
        """A function that sends `request` with `fields`, for a method that only the lower-level SDK has."""
        for name, value in fields.items():
            setattr(request, name, value)

        def send_request() -> Any:
            with self.api.build_kaggle_client() as sdk:
                return functools.reduce(getattr, [*service.split("."), method], sdk)(request)

        return send_request

    def get_gpu_quota(self) -> tuple[float, str]:
        """The hours that are neither used nor reserved, and the time of the quota's next refresh."""
        response = self._read_with_retries("reading the quota", self.api.quota_view)
        names = ("total_time_allowed", "time_used", "time_reserved")
        durations = (getattr(response.gpu_quota, name, None) for name in names)
        total, used, reserved = (duration.total_seconds() / 3600 if duration else 0.0 for duration in durations)
        refresh_time = response.quota_refresh_time
        return total - used - reserved, f"{refresh_time:%A %d %B %H:%M} UTC" if refresh_time else "Saturday"

    def get_competition(self, slug: str) -> Any | None:
        call = self._bind_rpc(
            COMPETITIONS_SERVICE, "get_competition", ApiGetCompetitionRequest(), competition_name=slug
        )
        return self._read_optional(slug, call)

    def download_competition(self, slug: str, directory: Path) -> None:
        call = functools.partial(self.api.competition_download_files, slug, str(directory), quiet=False, unzip=True)
        self._read_with_retries(f"downloading {slug}", call)

    def count_submissions_left(self, slug: str) -> int:
        call = functools.partial(self.api.competition_get_submission_limits, slug)
        return self._read_with_retries("reading the limit", call).num_allowed_now

    def list_submissions(self, slug: str) -> list[Any]:
        """All pages. The official client's method returns only the first."""
        submissions: list[Any] = []
        fields: dict[str, object] = {"competition_name": slug, "page_size": PAGE_SIZE}
        while True:
            call = self._bind_rpc(COMPETITIONS_SERVICE, "list_submissions", ApiListSubmissionsRequest(), **fields)
            page = self._read_with_retries("listing submissions", call)
            submissions += page.submissions or []
            if not page.next_page_token:
                return submissions
            fields["page_token"] = page.next_page_token

    def get_submission(self, submission_id: int) -> Any | None:
        return self._read_optional("the submission", lambda: self.api.get_submission(submission_id))

    def create_submission(self, file: Path, message: str, slug: str) -> int:
        """Returns the submission's id."""
        call = functools.partial(self.api.competition_submit, str(file), message, slug, quiet=True)
        if not (response := self._call_signed_in("the submission", call)).ref:
            raise KaggleRejectedError(f"Nothing was submitted: {response.message}")
        return response.ref

    def push_kernel(self, directory: Path, timeout_seconds: int) -> PushResult:
        call = functools.partial(self.api.kernels_push, str(directory), timeout=str(timeout_seconds))
        if (response := self._call_signed_in("the kernel", call)).error:
            raise KaggleRejectedError(f"Kaggle refused the kernel: {response.error}")
        if not response.version_number:
            raise KaggleTransientError("Kaggle returned no version number for the pushed kernel.")
        kinds = ("dataset", "competition", "kernel", "model")
        invalid_sources = [source for kind in kinds for source in getattr(response, f"invalid_{kind}_sources") or []]
        return PushResult(response.version_number, invalid_sources)

    def _has_no_version(self, slug: str) -> bool:
        """The status of such a notebook gets 404, whereas that of a missing notebook gets 403."""
        try:
            self.api.kernels_status(slug)
        except (requests.HTTPError, ValueError) as error:
            return (response := _find_response(error)) is not None and response.status_code == 404
        return False

    def get_notebook(self, slug: str) -> Notebook | None:
        owner, name = slug.split("/")
        call = self._bind_rpc(KERNELS_SERVICE, "get_kernel", ApiGetKernelRequest(), user_name=owner, kernel_slug=name)

        def read_notebook() -> Notebook:
            try:
                response = call()
            except requests.HTTPError as error:
                if error.response is not None and error.response.status_code == 500 and self._has_no_version(slug):
                    return Notebook(0)
                raise
            metadata = response.metadata
            return Notebook(metadata.current_version_number, response.blob.source, metadata.docker_image)

        return self._read_optional(slug, read_notebook)

    def delete_notebook(self, slug: str) -> None:
        (owner, name), request = slug.split("/"), ApiDeleteKernelRequest()
        call = self._bind_rpc(KERNELS_SERVICE, "delete_kernel", request, user_name=owner, kernel_slug=name)
        if message := self._call_signed_in(f"deleting {slug}", call).error_message:
            raise KaggleRejectedError(f"Kaggle refused to delete {slug}: {message}")

    def get_kernel_status(self, reference: str) -> KernelStatus | None:
        """`reference` is a kernel's slug, optionally followed by /VERSION."""
        response = self._read_optional(reference, lambda: self.api.kernels_status(reference))
        return response and KernelStatus(response.status.name, response.failure_message or "")

    def download_kernel_output(self, reference: str, directory: Path, file_pattern: str | None = None) -> None:
        self._read_with_retries(
            f"fetching the output of {reference}",
            lambda: self.api.kernels_output(reference, str(directory), file_pattern, force=True, page_size=PAGE_SIZE),
        )

    def read_kernel_log(self, reference: str) -> str:
        text = self._read_optional(f"the log of {reference}", lambda: self.api.kernels_logs(reference)) or ""
        try:
            return "".join(entry.get("data", "") for entry in json.loads(text))
        except ValueError:
            return text

    def stream_kernel_log(self, reference: str) -> Iterator[str]:
        """The lines of a running kernel's log, on a best-effort basis: an error only ends the stream."""
        with contextlib.suppress(*REQUEST_ERRORS):
            for event in self.api.kernels_logs_stream(reference):
                yield from str(event.get("data", "")).splitlines()

    def get_dataset(self, slug: str) -> Any | None:
        (owner, name), request = slug.split("/"), ApiGetDatasetRequest()
        call = self._bind_rpc(DATASETS_SERVICE, "get_dataset", request, owner_slug=owner, dataset_slug=name)
        return self._read_optional(slug, call)

    def get_dataset_state(self, slug: str) -> str | None:
        return self._read_optional(slug, lambda: self.api.dataset_status(slug))

    def upload_dataset(self, directory: Path, version_notes: str, exists: bool) -> None:
        """`directory` must be flat, since the official client silently skips subdirectories."""
        if exists:
            call = functools.partial(self.api.dataset_create_version, str(directory), version_notes)
        else:
            call = functools.partial(self.api.dataset_create_new, str(directory), public=False)
        response = self._call_signed_in("the dataset", call)
        if response.error or str(response.status).lower() != "ok":
            raise KaggleRejectedError(f"Kaggle refused the dataset: {response.error or response.status}")
