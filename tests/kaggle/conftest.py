import os
import tempfile
import threading

import pytest
from kagglesdk import kaggle_env

from riva_kit.kaggle.account import client
from tests.kaggle import executors
from tests.kaggle.server import KEY, USER, KaggleServer


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    """The loopback server, with the real client signed in to it."""
    server = KaggleServer(tmp_path / "server", executors.execute_stub)
    server.directory.mkdir()
    for environment in kaggle_env._env_to_endpoint:
        monkeypatch.setitem(kaggle_env._env_to_endpoint, environment, server.url)
    monkeypatch.setenv("KAGGLE_USERNAME", USER)
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")  # Each request then skips its search for proxies.
    monkeypatch.setattr(client, "POLL_SECONDS", 0)
    monkeypatch.setattr(client, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(server.directory))  # where the client records unfinished uploads
    monkeypatch.setattr(os, "fsync", lambda _: None)  # The journal is saved about 50 times in a run.
    monkeypatch.chdir(tmp_path)
    existing_threads = set(threading.enumerate())
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    for thread in set(threading.enumerate()) - existing_threads:
        if "_stream_log" in thread.name:
            thread.join(5)
    server.shutdown()
    server.server_close()
