import pytest

from riva_kit.messages import UserError
from riva_kit.recipes.loader import load_recipe
from riva_kit.recipes.schema import Extra, Folds, Fusion, Kaggle, PseudoLabels, Recipe
from riva_kit.runs.store.signature import compute_model_signature
from riva_kit.runs.train.plan import make_plan
from tests.support import write_recipe


def test_the_paper_recipe_has_the_published_settings():
    recipe = load_recipe("paper", "kaggle")
    assert [model.strategy for model in recipe.models.values()] == ["loss", "transfer", "sampling"]
    assert [recipe.get_weight(name) for name in recipe.models] == [0.108, 0.106, 0.114]
    assert (recipe.fusion.method, recipe.fusion.iou, recipe.fusion.floor) == ("wbf", 0.7, 0.001)
    settings = {(m.start, m.image_size, m.epochs, m.minutes, m.frozen_layers) for m in recipe.models.values()}
    assert settings == {("yolo11m.pt", 1024, 100, 180, 10)}


def test_every_member_of_best_has_folds_and_a_blend_that_cannot_be_scored_is_rejected(tmp_path):
    enabled = "[models.yolo-loss]\nenabled = true\n"
    recipe = load_recipe(str(write_recipe(tmp_path, enabled, "best")), "kaggle")
    assert recipe.models_with_folds == list(recipe.models) == ["yolo-loss", "centre", "probe", "classifier"]
    with pytest.raises(UserError, match="could not be scored"):
        make_plan(load_recipe(str(write_recipe(tmp_path, enabled + "by_folds = false", "best")), "kaggle"))


@pytest.mark.parametrize("section", [Recipe, Folds, Fusion, Kaggle, Extra, PseudoLabels])
def test_every_key_has_a_description(section):
    assert all(field.description for field in section.model_fields.values())


def test_minutes_are_divided_in_proportion():
    assert [model.minutes for model in load_recipe("paper", "cpu", minutes=45).models.values()] == [15, 15, 15]
    assert load_recipe("best", "cpu", minutes=6).minutes == pytest.approx(6)


def test_a_user_recipe_overrides_only_the_keys_that_it_sets(tmp_path):
    text = "[models]\nyolo-loss.batch = 2\nyolo-transfer.enabled = false\n[fusion]\nweights.yolo-loss = 1\niou = 0.6"
    custom, paper = load_recipe(str(write_recipe(tmp_path, text)), "cpu"), load_recipe("paper", "cpu")
    assert custom.fusion.weights == {"yolo-loss": 1, "yolo-sampling": 0.114}
    assert [
        compute_model_signature(custom, name) == compute_model_signature(paper, name) for name in custom.models
    ] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("text", "expected_models"),
    [
        ("[yolo]\nfrozen_layers = 5", ["yolo-transfer"]),
        ("[yolo]\npretrain_share = 0.5", ["yolo-transfer"]),
        ("[kinds.classifier]\nlearning_rate = 0.1", ["classifier"]),  # The probe takes no steps.
        ("[folds]\nparts = 3", ["centre", "probe", "classifier"]),
        ("[fusion]\nviews = 1\n[centre]\nleast_minutes = 3", []),
    ],
)
def test_a_setting_changes_only_the_models_that_use_it(tmp_path, text, expected_models):
    base = "paper" if "yolo" in text else "best"
    custom, original = load_recipe(str(write_recipe(tmp_path, text, base)), "kaggle"), load_recipe(base, "kaggle")
    assert [
        name
        for name in original.models
        if compute_model_signature(custom, name).key != compute_model_signature(original, name).key
    ] == expected_models


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_byte_order_mark_and_crlf_loads(tmp_path, encoding):
    (path := tmp_path / "r.toml").write_bytes('extends = "paper"\r\n[yolo]\r\nepochs = 3\r\n'.encode(encoding))
    assert load_recipe(str(path), "cpu").models["yolo-loss"].epochs == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[yolo]\nepocs = 3", "yolo.epocs is not a recipe key. Did you mean epochs?"),
        ("[fusoin]\niou = 0.5", "Did you mean fusion?"),
        ("[models.yolo-los]\nbatch = 3", "Did you mean yolo-loss?"),
        ("[fusion.weights]\nyolo_loss = 3", "Did you mean yolo-loss?"),
        ("[sizes.kagle.yolo]\nbatch = 3", "Did you mean kaggle?"),
        ("[sizes.kaggle.yolo]\nbach = 3", "Did you mean batch?"),
        ("[centre]\nwidht = 3", "Did you mean width?"),
        ("[yolo]\nbatch = 0", "models.yolo-loss.batch: Input should be greater than or equal to 1"),
        ("[models]\nyolo-loss = 3", "must be a table"),
        ('name = "My recipe"', "name: String should match"),
        ('[models.mine]\nkind = "detr"', "models.mine.kind must be one of centre, classifier, yolo"),
        ('[models.yolo-loss]\nkind = "centre"', "is a yolo model already"),
        ("[extra.lab]\nfoldr = 'a'", "extra.lab.foldr is not a recipe key. Did you mean folder?"),
        ("[sizes.demo.folds]\nxyz = 1", "sizes.demo.folds.xyz is not a recipe key. Valid keys: parts, cover."),
        ("[sizes.demo]\nname = 'a'", "sizes.demo.name is not a recipe key"),
        ("[sizes]\ndemo = 1", "sizes.demo must be a table"),
        ("[yolo]\nexplicit_keys = []", "yolo.explicit_keys is not a recipe key"),
        ("kinds = 1", "kinds must be a table"),
        ("[yolo\n", "not valid TOML"),
    ],
)
def test_an_invalid_recipe_raises_an_error_that_names_the_key(tmp_path, text, message):
    with pytest.raises(UserError) as error:
        load_recipe(str(write_recipe(tmp_path, text)), "cpu")
    assert message in str(error.value)


def test_set_overrides_every_size_and_parses_numbers_lists_and_unquoted_strings():
    settings = ["centre.scale=0.8", "probe.layers = [1, 2]", "models.probe.backbone=resnet50.a1_in1k", "folds.parts=3"]
    recipe = load_recipe("best", "kaggle", settings=settings)
    assert (recipe.models["centre"].scale, recipe.models["probe"].layers, recipe.folds.parts) == (0.8, [1, 2], 3)
    assert recipe.models["probe"].backbone == "resnet50.a1_in1k" != recipe.models["classifier"].backbone


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("centre.scal=1", "--set models.centre.scal is not a recipe key. Did you mean scale"),
        ("center.scale=1", "Did you mean centre"),
        ("centre.scale", "KEY=VALUE"),
        ("kinds.probe.seed=1", "--set kinds.probe is not a recipe key"),
        ("kinds.yolo.epocs=1", "--set kinds.yolo.epocs is not a recipe key. Did you mean epochs"),
        ("centre=1", "must be a table"),
        ("extra=1", "must be a table"),
        ("centre.scale=big", "centre.scale"),
        ("pseudo_labels.models=['yolo-loss']", "takes centre, probe, classifier"),
    ],
)
def test_an_invalid_setting_raises_an_error_that_names_the_key(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe("best", "cpu", settings=[setting])


def test_adaptive_views_give_a_rescorer_one_view():
    adaptive, fixed = (load_recipe("best", size) for size in ("cpu", "kaggle"))
    assert [adaptive.get_view_count(name) for name in ("centre", "probe", "classifier")] == [2, 1, 2]
    assert [fixed.get_view_count(name) for name in ("centre", "probe", "classifier")] == [8, 4, 4]


SECOND_MODELS = """
[models.fine]
kind = "centre"
[models.yolo]
kind = "yolo"
strategy = "loss"
enabled = true
[models.yolo-loss]
enabled = true
"""


def list_models_with_seed(recipe, seed):
    return {name for name, model in recipe.models.items() if model.seed == seed}


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("classifier", {"classifier"}),
        ("centre", {"centre"}),
        ("yolo", {"yolo"}),
        ("kinds.classifier", {"classifier", "probe"}),
        ("kinds.centre", {"centre", "fine"}),
        ("kinds.yolo", {"yolo", "yolo-loss"}),
    ],
)
def test_set_with_a_model_name_changes_only_that_model(tmp_path, prefix, expected):
    path, settings = str(write_recipe(tmp_path, SECOND_MODELS, "best")), [f"{prefix}.seed=77"]
    assert list_models_with_seed(load_recipe(path, "cpu", settings=settings), 77) == expected
    stored_recipe = load_recipe(path, "cpu")  # as with --from
    assert list_models_with_seed(load_recipe(stored_recipe, "cpu", settings=settings), 77) == expected


def test_set_with_a_kind_that_names_no_model_changes_every_model_of_the_kind():
    recipe = load_recipe("paper", "cpu", settings=["yolo.seed=77"])
    assert list_models_with_seed(recipe, 77) == {"yolo-loss", "yolo-transfer", "yolo-sampling"}


@pytest.mark.parametrize(
    ("table", "expected", "is_ambiguous"),
    [
        ("classifier", {"classifier", "probe"}, True),
        ("sizes.cpu.classifier", {"classifier", "probe"}, True),
        ("kinds.classifier", {"classifier", "probe"}, False),
        ("sizes.cpu.kinds.classifier", {"classifier", "probe"}, False),
        ("models.classifier", {"classifier"}, False),
        ("centre", {"centre"}, False),
    ],
)
def test_a_kind_table_in_a_file_applies_to_the_kind_and_logs_an_ambiguous_name(
    tmp_path, capsys, table, expected, is_ambiguous
):
    recipe = load_recipe(str(write_recipe(tmp_path, f"[{table}]\nseed = 77", "best")), "cpu")
    assert list_models_with_seed(recipe, 77) == expected
    assert ("[classifier] also sets probe" in capsys.readouterr().err) == is_ambiguous


@pytest.mark.parametrize("name", ["best", "paper"])
def test_every_limit_of_the_demo_size_is_also_its_minimum(name):
    for model in load_recipe(name, "demo").models.values():
        limits = {"steps", "epochs", "probe_crops"} & type(model).model_fields.keys()
        assert limits
        assert all(getattr(model, key) == getattr(model, f"min_{key}") for key in limits)
