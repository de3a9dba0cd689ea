import pytest
import timm

from riva_kit.kaggle.building.timm_models import require_timm_models
from riva_kit.messages import UserError
from riva_kit.recipes.loader import load_recipe


def check_backbone(backbone):
    require_timm_models(load_recipe("best", "kaggle", settings=[f"centre.backbone={backbone}"]))


@pytest.mark.parametrize("name", ["best", "paper"])
@pytest.mark.parametrize("size", ["kaggle", "cpu", "demo"])
def test_built_in_recipes_are_accepted(name, size):
    assert require_timm_models(load_recipe(name, size)) is None


@pytest.mark.parametrize("module", ["cspnext", "tinynext", "convmixer"])  # convmixer has feature maps from timm 1.1
def test_architecture_of_a_later_timm_is_rejected(module):
    if not (architectures := timm.list_models(module=module)):
        pytest.skip("needs timm 1.1")
    with pytest.raises(UserError, match=f"centre: Kaggle's timm 1.0.29 cannot build {architectures[0]}"):
        check_backbone(architectures[0])


def test_weights_of_a_later_timm_are_rejected(monkeypatch):
    registry = timm.models._registry._model_pretrained_cfgs
    monkeypatch.setitem(registry, "resnet18.future_in1k", registry["resnet18.a1_in1k"])
    with pytest.raises(UserError, match=r"as in timm/resnet18\.future_in1k"):
        check_backbone("resnet18.future_in1k")
