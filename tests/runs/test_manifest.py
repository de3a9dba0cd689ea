"""The typed manifests store what earlier releases stored, and report invalid content as a UserError."""

import pytest

from riva_kit.messages import UserError
from riva_kit.runs.store.manifest import ModelManifest, RunManifest, read_manifest, read_run_manifest
from riva_kit.utils.files import read_json, write_json
from tests.stored_runs import FIXTURES


def test_every_stored_key_and_value_is_kept():
    paths = list(FIXTURES.rglob("manifest.json"))
    assert len(paths) > 10
    for path in paths:
        manifest = read_manifest(path.parent, verify=False)
        assert isinstance(manifest, RunManifest if path.parent.name == "run" else ModelManifest)
        assert manifest.model_dump(exclude_unset=True) == read_json(path)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"format": 4, "scores": {"ensemble": {"map50": 1}}}, r"is damaged \(scores\.ensemble\.map50_95"),
        ({"format": 4, "model": "centre"}, "holds a single model"),
        ([], "has format None"),
    ],
)
def test_an_invalid_run_manifest_gives_a_one_line_error(tmp_path, stored, message):
    write_json(tmp_path / "manifest.json", stored)
    with pytest.raises(UserError, match=message):
        read_run_manifest(tmp_path)
