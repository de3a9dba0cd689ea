"""Turning kernels/ and datasets_meta/ into directories that `kaggle kernels push` accepts."""

from pathlib import Path

from riva_kit.kaggle.building.source import PROJECT_DIRECTORY, get_template_directory, render_notebook, render_script
from riva_kit.kaggle.kernel.mounts import DATASET_METADATA
from riva_kit.kaggle.settings import START_FILENAME, START_SUFFIX, WEIGHTS_SUFFIX, KernelSettings
from riva_kit.messages import UserError
from riva_kit.utils.files import read_json, write_json, write_text
from riva_kit.utils.output_file import KAGGLE_METADATA_FILE, KERNEL_FILE, require_replaceable

MAX_SOURCE_BYTES = 1_000_000
KERNEL_METADATA = "kernel-metadata.json"


def _identify_slug(slug: str) -> dict[str, str]:
    """The metadata keys that name a kernel or a dataset. Kaggle derives the slug from the title."""
    return {"id": slug, "title": slug.partition("/")[2]}


def build_kernel(
    settings: KernelSettings, kernel_name: str, directory: Path, notebook: bool = False, slug: str | None = None
) -> Path:
    """Write one kernel's code and metadata into `directory`, and return that. `slug` overrides a script's slug."""
    source = render_notebook(settings, kernel_name) if notebook else render_script(settings, kernel_name)
    if len(source.encode()) >= MAX_SOURCE_BYTES:
        raise UserError(f"The {kernel_name} kernel is over Kaggle's 1 MB. Make the modules that it uses smaller.")
    metadata = read_json(get_template_directory(kernel_name) / KERNEL_METADATA)
    metadata |= _identify_slug(slug or settings.get_kernel_slug(kernel_name))
    metadata["competition_sources"] = settings.get_competition_sources(kernel_name)
    metadata["dataset_sources"] = settings.get_dataset_sources(kernel_name)
    if settings.recipe.size != "kaggle":
        metadata["enable_gpu"] = False
        del metadata["machine_shape"]
    if settings.docker_image:
        metadata["docker_image"] = settings.docker_image
    if notebook:  # A kernel's type is fixed once it exists, so the notebook has a separate slug.
        metadata |= {"code_file": "kernel.ipynb", "kernel_type": "notebook"}
        metadata |= _identify_slug(f"{settings.get_kernel_slug(kernel_name)}-nb")
    require_replaceable(directory / metadata["code_file"], KERNEL_FILE)
    require_replaceable(directory / KERNEL_METADATA, KAGGLE_METADATA_FILE)
    write_text(directory / metadata["code_file"], source)
    write_json(directory / KERNEL_METADATA, metadata)
    return directory


def write_dataset_metadata(
    settings: KernelSettings, model_name: str, directory: Path, suffix: str = WEIGHTS_SUFFIX
) -> Path:
    """Write the metadata of the model's dataset with this slug `suffix` into `directory`, and return that."""
    metadata = read_json(PROJECT_DIRECTORY / "datasets_meta/weights" / DATASET_METADATA)
    kind_summary = (settings.recipe.models[model_name].__doc__ or "").partition("\n")[0]
    metadata["description"] = f"{kind_summary} {metadata['description']}".strip()
    require_replaceable(directory / DATASET_METADATA, KAGGLE_METADATA_FILE)
    write_json(directory / DATASET_METADATA, metadata | _identify_slug(settings.get_dataset_slug(model_name, suffix)))
    return directory


def stage_start_weights(settings: KernelSettings, model_name: str, directory: Path) -> Path:
    """Make `directory` a dataset with the model's starting weights, and return it."""
    write_dataset_metadata(settings, model_name, directory, START_SUFFIX)
    settings.recipe.models[model_name].write_start_weights(directory / START_FILENAME)
    return directory


def build_kernels(settings: KernelSettings, output_directory: Path, notebook: bool = False) -> list[Path]:
    """Write KERNEL/ for each kernel and datasets/MODEL/ for each weights dataset. Returns the kernels' directories."""
    if output_directory.resolve() in (PROJECT_DIRECTORY / "kernels", PROJECT_DIRECTORY / "datasets_meta"):
        raise UserError(f"{output_directory} holds the kernels' sources. Choose another --out, such as build.")
    for name in settings.recipe.models:
        write_dataset_metadata(settings, name, output_directory / "datasets" / name)
    for name in settings.starts:
        stage_start_weights(settings, name, output_directory / "datasets" / f"{name}.start")
    return [build_kernel(settings, name, output_directory / name, notebook) for name in settings.kernel_names]
