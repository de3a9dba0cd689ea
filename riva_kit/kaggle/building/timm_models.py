"""Checking a recipe's backbones against the timm of Kaggle's image, which can be older than the local one.

timm_models.txt is an allowlist, so it also rejects what any later release of timm adds. Its first line is the version.
Each other line is an architecture that gives feature maps, followed by the tags of its pretrained weights.
`.ci/list-timm-models.py` generates it.
"""

from importlib import resources

from riva_kit.messages import UserError
from riva_kit.recipes.schema import Recipe


def read_timm_models() -> tuple[str, dict[str, list[str]]]:
    """The version of Kaggle's timm, and the pretrained tags of each of its architectures."""
    version, *lines = resources.files(__package__).joinpath("timm_models.txt").read_text(encoding="utf-8").splitlines()
    return version, {architecture: tags for architecture, *tags in map(str.split, lines)}


def require_timm_models(recipe: Recipe) -> None:
    """Raise a UserError for a backbone that a kernel could not build or download."""
    version, tags_by_architecture = read_timm_models()
    for name, config in recipe.models.items():
        if not (timm_name := config.get_timm_name()):
            continue
        architecture, _, tag = timm_name.partition(".")
        if (tags := tags_by_architecture.get(architecture)) is None:
            raise UserError(
                f"{name}: Kaggle's timm {version} cannot build {architecture} as a backbone."
                " Choose another backbone, or train on your own machine with `riva train`."
            )
        kernel_downloads = getattr(config, "pretrained", False) and not config.uploads_start_weights
        if (tag and tag not in tags) or (kernel_downloads and not tags):
            raise UserError(
                f"{name}: Kaggle's timm {version} does not know the weights {timm_name}. Give their repository as the"
                f" backbone, as in timm/{architecture}.{tag or 'TAG'}, and the kit uploads them as a private dataset."
            )
