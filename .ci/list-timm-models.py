"""Print riva_kit/kaggle/building/timm_models.txt. Run it with the timm version of Kaggle's image installed."""

from functools import cache

import timm
import torch
from timm.models import get_deprecated_models, get_pretrained_cfg, model_entrypoint


@cache
def supports_feature_maps(module: str) -> bool:
    """timm implements `features_only` per module, so one architecture stands for all."""
    with torch.device("meta"):
        try:
            timm.create_model(timm.list_models(module=module)[0], features_only=True)
        except RuntimeError as error:
            return "features_only" not in str(error)
        except AttributeError:
            return False
    return True


tags = {
    architecture: []
    for architecture in timm.list_models()
    if supports_feature_maps(model_entrypoint(architecture).__module__.rpartition(".")[2])
}
for name in timm.list_models(pretrained=True):
    architecture, _, tag = name.partition(".")
    if architecture in tags and get_pretrained_cfg(name).hf_hub_id:
        tags[architecture].append(tag)
for alias, name in get_deprecated_models().items():
    if (architecture := name.partition(".")[0]) in tags:
        tags[alias] = tags[architecture]
print(timm.__version__)
for architecture in sorted(tags):
    print(architecture, *tags[architecture])
