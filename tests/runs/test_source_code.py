"""Which source files the code hashes cover, and which edits change them."""

import pytest

from riva_kit.recipes.loader import load_recipe
from riva_kit.recipes.schema import Extra
from riva_kit.runs.store import source_code
from riva_kit.runs.store.source_code import find_imported_files, hash_prediction_code, hash_training_code

DATA_SOURCE_FILES = {"runs/train/data_sources.py", "runs/train/training_fields.py"}
CONFIG_SOURCE = 'class Config:\n    """Docstring."""\n    steps: int = Field(default=5, description="Text.")\n'


@pytest.fixture(scope="module")
def recipe():
    return load_recipe("best", "demo", settings=['pseudo_labels.models=["centre"]'])


def test_a_stale_module_name_is_an_error(recipe):
    with pytest.raises(ModuleNotFoundError, match=r"riva_kit\.moved"):
        hash_prediction_code(recipe, "riva_kit.moved")
    assert not find_imported_files(["numpy", "custom_kind"])


@pytest.mark.parametrize("constant", ["PARSER_MODULES", "DATA_SOURCE_MODULES", "FOLD_MODULE", "PARTITION_MODULE"])
def test_a_stale_constant_is_an_error(recipe, monkeypatch, constant):
    monkeypatch.setattr(source_code, constant, ("riva_kit.moved",) if constant.endswith("S") else "riva_kit.moved")
    with pytest.raises(ModuleNotFoundError, match=r"riva_kit\.moved"):
        hash_training_code(recipe, "centre-2")


def test_the_training_hash_covers_the_data_sources_that_a_model_uses_but_not_their_imports(recipe):
    files = hash_training_code(recipe, "centre").keys()
    assert {file for file in files if file.startswith("runs/")} == {"runs/store/partitions.py"}
    assert hash_training_code(recipe, "centre-2").keys() == files | DATA_SOURCE_FILES
    with_extra = recipe.model_copy(update={"extra": {"public": Extra(folder="public")}})
    assert hash_training_code(with_extra, "centre").keys() == files | DATA_SOURCE_FILES


@pytest.mark.parametrize(
    ("old", "new", "is_change"),
    [("Docstring", "Other", False), ("Text", "Other", False), ("\n", "  # comment\n", False), ("=5", "=6", True)],
)
def test_only_an_edit_that_can_affect_a_result_changes_a_hash(tmp_path, old, new, is_change):
    (before := tmp_path / "before.py").write_text(CONFIG_SOURCE)
    (after := tmp_path / "after.py").write_text(CONFIG_SOURCE.replace(old, new))
    assert (source_code._hash_file(str(before)) != source_code._hash_file(str(after))) == is_change
