"""A loopback server that implements Kaggle's API for the real client, with fault injection."""

import base64
import json
import select
import shutil
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlparse

from riva_kit.data.sipakmed import KAGGLE_DATASET
from riva_kit.kaggle.settings import COMPETITION_SLUGS

USER, KEY, TOKEN = "tester", "secret-key-123", "secret-token-456"
DOCKER_IMAGE = "gcr.io/kaggle-private-byod/python@sha256:0123"
HUNG_RESULT = ("RUNNING", "", "")  # the result of a kernel that neither ends nor is stopped by its timeout
PAGE_SIZE = 3  # whatever size the client requests


class ApiError(Exception):
    def __init__(self, status, message):
        self.response = status, {"error": {"code": status, "message": message}}


@dataclass
class KernelRun:
    request: dict
    output: Path
    thread: threading.Thread | None = None
    polls: int = 0
    state: str = "QUEUED"
    result: tuple = ("ERROR", "The test's executor crashed.", "")  # state, failure message, log


@dataclass
class Dataset:
    private: bool = True
    versions: list = field(default_factory=list)
    processing: int = 0  # the number of polls before the newest version becomes the current one
    state: str = "READY"

    @property
    def current_version(self):
        return len(self.versions) - bool(self.processing)


class KaggleServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, directory, execute):
        """`execute(request, inputs, output)` runs a kernel and returns its state, failure message and log."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.directory, self.execute = f"http://127.0.0.1:{self.server_port}", directory, execute
        self.score = lambda content: "0.123"
        self.competitions = {slug: {"userHasEntered": True} for slug in COMPETITION_SLUGS.values()}
        self.data = directory  # what every competition mounts
        self.datasets = {KAGGLE_DATASET: Dataset(False, [directory])}
        self.kernels, self.blobs, self.submissions = defaultdict(list), [], []
        self.quota = {"totalTimeAllowed": "108000s"}
        self.versionless, self.titles_taken, self.deleted = set(), set(), defaultdict(list)
        self.other_gpu_sessions = 0  # Each ends after it has caused one push to be rejected.
        self.tokens, self.refresh_token, self.expired_status = {TOKEN}, "secret-refresh-789", 403
        self.daily_limit, self.max_active_kernels = 5, 0
        self.client_timed_out = False
        self.calls, self.faults = Counter(), defaultdict(list)

    def inject_faults(self, method, *faults):
        """Each next call gets one of `faults`: a (status, body), "drop", "lose" (executed, then dropped) or "hang"."""
        self.faults[method] += faults

    def count_pushes(self):
        counts = {slug: len(runs) + len(self.deleted[slug]) for slug, runs in self.kernels.items()}
        return {slug.partition("/")[2]: count for slug, count in counts.items() if count}

    def count_versions(self):
        return {
            name.partition("/")[2]: len(dataset.versions) for name, dataset in self.datasets.items() if USER in name
        }

    @staticmethod
    def _paginate(items, body, key):
        start = int(body.get("pageToken") or 0)
        next_page = {"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(items) else {}
        return {key: items[start : start + PAGE_SIZE], **next_page}

    def IntrospectToken(self, body):
        return {"active": True, "username": USER} if body["token"] == TOKEN else {"active": False}

    def GenerateAccessToken(self, body):
        if body["refreshToken"] != self.refresh_token:
            raise ApiError(401, "Unauthenticated")
        self.tokens.add(token := f"secret-token-{self.calls['GenerateAccessToken']}")
        return {"token": token, "expiresIn": 12 * 3600}

    def GetAcceleratorQuotaStatistics(self, body):
        return {"quotaRefreshTime": "2027-01-09T00:00:00Z", "gpuQuota": self.quota}

    def GetCompetition(self, body):
        if body["competitionName"] not in self.competitions:
            raise ApiError(403, "Permission 'competitions.get' was denied")
        return self.competitions[body["competitionName"]]

    def DownloadDataFiles(self, body):
        archive = shutil.make_archive(self.directory / "archive", "zip", self.data)
        return 302, f"{self.url}/files{quote(archive)}"

    def SaveKernel(self, body):
        active = sum(run.state in ("QUEUED", "RUNNING") for runs in self.kernels.values() for run in runs)
        self.max_active_kernels = max(self.max_active_kernels, active + 1)
        if len(body["text"].encode()) > 1_000_000 or len(body["newTitle"]) > 50:
            raise ApiError(400, "The kernel's source or title is too long.")
        if body["slug"] in self.versionless:
            return {"error": "Notebook not found"}
        if body["slug"] in self.titles_taken:
            raise ApiError(409, "The requested title is already in use by a notebook. Please choose another title.")
        if active + self.other_gpu_sessions >= 2:
            self.other_gpu_sessions = max(self.other_gpu_sessions - 1, 0)
            if not self.kernels[body["slug"]]:
                self.versionless.add(body["slug"])
            return {"error": "Maximum batch GPU session count of 2 reached."}
        requested = body.get("datasetDataSources", [])
        attached = {
            name: dataset for name in requested if (dataset := self.datasets.get(name)) and dataset.current_version
        }
        inputs = {name: dataset.versions[dataset.current_version - 1] for name, dataset in attached.items()}
        inputs |= dict.fromkeys(body["competitionDataSources"], self.data)
        runs = self.kernels[body["slug"]]
        runs.append(run := KernelRun(body, self.directory / "outputs" / str(self.calls["SaveKernel"])))
        run.output.mkdir(parents=True)
        run.thread = threading.Thread(target=lambda: setattr(run, "result", self.execute(body, inputs, run.output)))
        run.thread.start()
        return {
            "versionNumber": len(runs),
            "invalidDatasetSources": [name for name in requested if name not in attached],
        }

    def DeleteKernel(self, body):
        slug = f"{body['userName']}/{body['kernelSlug']}"
        self.versionless.discard(slug)
        self.deleted[slug] += self.kernels[slug]
        self.kernels[slug].clear()
        return {}

    def _find_run(self, body, versionless_status=404):
        runs = self.kernels[slug := f"{body['userName']}/{body['kernelSlug']}"]
        if slug in self.versionless:
            raise ApiError(versionless_status, "Not found" if versionless_status == 404 else "Internal error")
        if not runs:
            raise ApiError(403, "Permission 'kernels.get' was denied")
        return runs[int(body.get("versionLabel", "v0")[1:]) - 1], len(runs)

    def GetKernel(self, body):
        run, version = self._find_run(body, versionless_status=500)
        return {
            "metadata": {"currentVersionNumber": version, "dockerImage": DOCKER_IMAGE},
            "blob": {"source": run.request["text"]},
        }

    def GetKernelSessionStatus(self, body):
        run, _ = self._find_run(body)
        run.polls += 1
        run.thread.join(1)
        run.state = "RUNNING" if run.polls < 2 or run.thread.is_alive() else run.result[0]
        return {"status": run.state, "failureMessage": run.result[1] if run.state != "RUNNING" else ""}

    def ListKernelSessionOutput(self, body):
        run, _ = self._find_run(body)
        paths = sorted(path for path in run.output.rglob("*") if path.is_file())
        files = [{"fileName": str(p.relative_to(run.output)), "url": f"{self.url}/files{quote(str(p))}"} for p in paths]
        log = [{"stream_name": "stderr", "time": 1.0, "data": line} for line in run.result[2].splitlines(True)]
        return self._paginate(files, body, "files") | {"log": json.dumps(log)}

    def StartBlobUpload(self, body):
        self.blobs.append({"name": body.get("name") or body["fileName"]})
        return {"token": str(len(self.blobs) - 1), "createUrl": f"{self.url}/upload/{len(self.blobs) - 1}"}

    StartSubmissionUpload = StartBlobUpload

    def _find_dataset(self, body):
        name = f"{body['ownerSlug']}/{body['datasetSlug']}"
        if name not in self.datasets:
            raise ApiError(403, "Permission 'datasets.get' was denied")
        return self.datasets[name]

    def GetDataset(self, body):
        dataset = self._find_dataset(body)
        dataset.processing = max(dataset.processing - 1, 0)
        return {"isPrivate": dataset.private, "currentVersionNumber": dataset.current_version}

    def GetDatasetStatus(self, body):
        dataset = self._find_dataset(body)
        if not dataset.current_version:
            dataset.processing -= 1
            return {"status": "BLOBS_RECEIVED"}
        return {"status": dataset.state}  # ready even while a later version is processed, as users report

    def _add_version(self, dataset, files):
        dataset.versions.append(directory := self.directory / "datasets" / f"{id(dataset)}-{len(dataset.versions)}")
        directory.mkdir(parents=True)
        for blob in (self.blobs[int(file["token"])] for file in files):
            (directory / blob["name"]).write_bytes(blob["content"])
        dataset.processing = 4
        return {"status": "Ok"}

    def CreateDataset(self, body):
        name = f"{body['ownerSlug']}/{body['slug']}"
        if name in self.datasets:
            return {"status": "Error", "error": "The slug is in use."}
        return self._add_version(self.datasets.setdefault(name, Dataset(body.get("isPrivate", False))), body["files"])

    def CreateDatasetVersion(self, body):
        if not self._find_dataset(body).current_version:
            raise ApiError(403, "Permission 'datasets.update' was denied")
        return self._add_version(self._find_dataset(body), body["body"]["files"])

    def GetSubmissionLimits(self, body):
        return {"numToday": len(self.submissions), "numAllowedNow": max(self.daily_limit - len(self.submissions), 0)}

    def CreateSubmission(self, body):
        entry = {"ref": len(self.submissions) + 1, "date": "2027-01-02T10:00:00Z", "status": "PENDING"}
        entry |= {"description": body["submissionDescription"], "blob": int(body["blobFileTokens"])}
        self.submissions.append(entry | {"competition": body["competitionName"], "polls": 0})
        return {"message": "Submitted", "ref": entry["ref"]}

    def GetSubmission(self, body):
        entry = self.submissions[int(body["ref"]) - 1]
        entry["polls"] += 1
        if entry["polls"] == 1:
            raise ApiError(404, "Not found")
        if entry["polls"] == 3:
            try:
                entry |= {"publicScore": self.score(self.blobs[entry["blob"]]["content"]), "status": "COMPLETE"}
            except ValueError as error:
                entry |= {"errorDescription": str(error), "status": "ERROR"}
        return entry

    def ListSubmissions(self, body):
        entries = [entry for entry in self.submissions[::-1] if entry["competition"] == body["competitionName"]]
        return self._paginate(entries, body, "submissions")


def get_api_method(verb, path):
    path = urlparse(path).path
    if verb == "POST":
        return path.rpartition("/")[2]
    return "Upload" if verb == "PUT" else "Download" if path.startswith("/files") else "LogStream"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _dispatch(self, method, content):
        server = self.server
        if method == "Download":
            return 200, Path(unquote(self.path.removeprefix("/files"))).read_bytes()
        if method == "Upload":
            if not content and "Content-Range" in self.headers:
                return 308, b""  # A query for the upload's progress: no bytes.
            server.blobs[int(self.path.rpartition("/")[2])]["content"] = content
            return 200, b""
        authorization, key = self.headers["Authorization"] or "", base64.b64encode(f"{USER}:{KEY}".encode()).decode()
        accepted = (*(f"Bearer {token}" for token in server.tokens), f"Basic {key}")
        if method not in ("IntrospectToken", "GenerateAccessToken") and authorization not in accepted:
            if authorization.startswith("Bearer secret-token"):  # An expired token gets a missing kernel's error.
                raise ApiError(server.expired_status, "Permission 'kernels.get' was denied")
            raise ApiError(401, "Unauthenticated")
        if method == "LogStream":
            return 200, b'data: {"data": "epoch 1 of 100\\n"}\n\ndata: END_OF_LOG\n\n'
        result = getattr(server, method)(json.loads(content or "{}"))
        return result if isinstance(result, tuple) else (200, result)

    def _handle_request(self):
        method = get_api_method(self.command, self.path)
        content = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.calls[method] += 1
        fault = self.server.faults[method].pop(0) if self.server.faults[method] else None
        if fault == "hang":
            self.server.client_timed_out = bool(select.select([self.connection], [], [], 60)[0])
        try:
            response = self._dispatch(method, content) if fault in (None, "lose") else fault
        except ApiError as error:
            response = error.response
        if isinstance(fault, str):
            return
        status, body = response
        self.send_response(status)
        if status == 302:
            self.send_header("Location", body)
            body = b""
        is_json = isinstance(body, dict)
        kind = "application/json" if is_json else "text/event-stream" if method == "LogStream" else "application/zip"
        body = json.dumps(body).encode() if is_json else body
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = _handle_request
