"""Failed downloads, from the real client and a loopback mock of the Hub."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from riva_kit.messages import UserError
from riva_kit.models._backbones.hub import fetch_hub_file

TOKEN = "hf_testToken"


class HubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.send_response(self.server.status)
        for header in ({"X-Repo-Commit": "0" * 40, "ETag": "abc", "Content-Length": 2} | self.server.headers).items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.status, server.headers, url = 200, {}, f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("status", "headers", "use_token", "expected"),
    [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, True, "HTTP 401.*invalid or expired"),
        (401, {}, True, "hf auth login"),
        (403, {}, True, "HTTP 403.*your token may read"),
        (403, {}, False, "HTTP 403.*anonymous access"),
        (403, {"X-Error-Code": "GatedRepo"}, True, "is gated"),
        (404, {"X-Error-Code": "RevisionNotFound"}, True, "no such revision"),
    ],
)
def test_http_error_message_names_the_cause(hub, status, headers, use_token, expected):
    hub.status, hub.headers = status, headers
    with pytest.raises(UserError, match=expected) as error:
        fetch_hub_file("lab/model", "config.json", use_token)
    assert "internet" not in str(error.value)
    assert TOKEN not in str(error.value)


def test_offline_error_names_the_variable():
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        fetch_hub_file("lab/model", "config.json")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("seconds", [1_500_000_000, 10**12])
def test_very_large_timeout_still_downloads(monkeypatch, name, seconds):
    monkeypatch.setattr(constants, name, seconds)
    assert fetch_hub_file("lab/model", "config.json").read_text() == "{}"
