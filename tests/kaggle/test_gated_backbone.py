"""Transferring a backbone from a loopback mock of Hugging Face, through this machine, to a kernel."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from riva_kit.cli import main
from riva_kit.models._registry import get_kind
from riva_kit.training.weights import load_weights
from riva_kit.utils.files import read_json
from tests.kaggle import executors
from tests.models.checkpoints import MEAN, write_timm_checkpoint, write_transformers_checkpoint
from tests.support import write_recipe

TOKEN = "hf_aLocalSecret"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `directory` as the gated repository lab/gated."""

    directory = Path()

    def do_HEAD(self):
        repository, _, name = self.path.partition("/resolve/main/")
        file, headers = self.directory / name, {"X-Repo-Commit": "0" * 40}
        if repository != "/lab/gated":
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not file.is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, headers["ETag"] = 200, hashlib.sha256(file.read_bytes()).hexdigest()
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The directory that the mock serves."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    monkeypatch.setattr(HubHandler, "directory", tmp_path / "hub")
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield HubHandler.directory
    server.shutdown()
    server.server_close()


def create_options(directory, backbone):
    text = f'[centre]\nbackbone = "{backbone}"\nsteps = 1\nlearning_rate = 1e-9\n[fusion]\nviews = 1\n'
    return ["--recipe", str(write_recipe(directory, f"{text}[classifier]\nenabled = false", "best")), "--size", "demo"]


def execute_training_only(request, inputs, output):
    is_inference = executors.parse_kernel_settings(request)[1] == "inference"
    return (executors.execute_stub if is_inference else executors.execute_in_subprocess)(request, inputs, output)


def find_files_containing(text, *directories):
    files = (path for directory in directories for path in Path(directory).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def test_a_gated_model_reaches_the_kernel_and_the_token_does_not(
    hub, kaggle, small_data, tmp_path, monkeypatch, capsys
):
    model = write_transformers_checkpoint(hub, "vit")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    kaggle.data, kaggle.execute = small_data, execute_training_only
    main(["kaggle", "run", *create_options(tmp_path, "hf-hub:lab/gated")])
    assert kaggle.datasets["tester/riva-best-centre-s"].private
    assert not find_files_containing(TOKEN, tmp_path)
    assert TOKEN not in str(capsys.readouterr()) + str(
        [run.request for runs in kaggle.kernels.values() for run in runs]
    )

    (run,) = Path("runs/kaggle-best").glob("results/*/run")
    shutil.rmtree(tmp_path / "hub-cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    config = get_kind("centre").model_validate(read_json(run / "recipe.json")["models"]["centre"])
    network = config.load(*load_weights(run / "models/centre/fold0"), torch.device("cpu")).network
    torch.testing.assert_close(network.backbone.model.embeddings.cls_token, model.embeddings.cls_token)
    assert network.normalise.mean.tolist() == pytest.approx(MEAN)


@pytest.mark.parametrize(
    ("backbone", "message"), [("lab/gated", "lab/gated is gated. Ask for access"), ("lab/gone", "neither a local")]
)
@pytest.mark.parametrize("command", ["doctor", "run"])
def test_without_access_nothing_reaches_kaggle(hub, kaggle, tmp_path, command, backbone, message):
    with pytest.raises(SystemExit, match=message):
        main(["kaggle", command, *create_options(tmp_path, backbone)])
    assert not kaggle.calls


def test_a_local_checkpoint_is_uploaded_once_and_without_its_paths(kaggle, tmp_path):
    write_timm_checkpoint(tmp_path / "secret-project")
    options = create_options(tmp_path, "secret-project")
    main(["kaggle", "run", *options])
    main(["kaggle", "run", *options, "--set", "centre.seed=5"])
    assert (kaggle.count_pushes()["riva-best-centre"], kaggle.count_versions()["riva-best-centre-s"]) == (2, 1)
    assert find_files_containing("secret-project", tmp_path / "secret-project")
    assert not find_files_containing("secret-project", kaggle.directory)
    assert "secret-project" not in str([run.request for runs in kaggle.kernels.values() for run in runs])
