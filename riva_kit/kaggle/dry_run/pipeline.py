"""`riva dry-run`: running a recipe's built kernels on this machine."""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from riva_kit.data.boxes import IMAGE
from riva_kit.data.images import require_readable
from riva_kit.data.layout import Layout, list_images_recursively
from riva_kit.data.synthetic import draw_competition, draw_sipakmed
from riva_kit.data.tables import read_predictions
from riva_kit.kaggle.building.build import KERNEL_METADATA, build_kernel, build_kernels
from riva_kit.kaggle.building.source import read_pinned_requirements, render_script
from riva_kit.kaggle.dry_run.image import find_libraries, run_kernel_locally
from riva_kit.kaggle.settings import (
    RESUME_SUFFIX,
    SHARED_KERNEL,
    START_SUFFIX,
    SUBMISSION_FILENAME,
    UNSCORED_FILENAME,
    KernelSettings,
    get_model_output_directory,
)
from riva_kit.messages import UserError, deduplicate_messages, log_info
from riva_kit.recipes.schema import INFERENCE, Recipe
from riva_kit.runs.store.manifest import (
    PAUSED_FILE,
    RunManifest,
    copy_model,
    is_finished,
    list_fused_models,
    read_paused_manifest,
    read_run_manifest,
)
from riva_kit.runs.store.model_store import ModelStore
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.signature import StaleWorkPolicy
from riva_kit.runs.train.data_sources import DataSources, prepare_inputs
from riva_kit.runs.train.plan import plan_models
from riva_kit.runs.train.schedule import iterate_model_groups
from riva_kit.utils.files import read_json
from riva_kit.utils.output_directory import open_output_directory

# The subdirectories of a dry run's output.
KERNELS, OUTPUTS, DATASETS, SYNTHETIC, RUN = "kernels", "outputs", "datasets", "synthetic", "run"


def execute_dry_run(
    settings: KernelSettings,
    data_directory: Path | None,
    sipakmed_directory: Path | None,
    output_directory: Path,
    policy: StaleWorkPolicy = StaleWorkPolicy.ASK,
    kernel_python: Path | None = None,
) -> RunManifest:
    """Write submission.csv, report.html and run/ to `output_directory`, and return the run's manifest.

    Without `data_directory`, the fields are synthetic. The kernels run with the interpreter and the libraries of
    `kernel_python`, or else with those of this process.
    """
    recipe, names = settings.recipe, plan_models(settings.recipe)
    find_libraries(kernel_python, tuple(read_pinned_requirements()))  # Fail before any work if one is missing.
    with (
        deduplicate_messages(),
        open_output_directory(output_directory, "a dry run", lambda _: []) as output,
        output.create_staging_directory() as staging_directory,
        tempfile.TemporaryDirectory(prefix="riva-") as scratch_directory,
    ):
        if data_directory is None and sipakmed_directory is None and any(map(recipe.needs_sipakmed, names)):
            sipakmed_directory = draw_sipakmed(Path(scratch_directory))
        layout = Layout.from_directory(data_directory or draw_competition(staging_directory / SYNTHETIC))
        test_images = list_images_recursively(layout.find_test_directory(settings.test_folder))
        require_readable(test_images)
        # This also downloads the pretrained weights, which the kernels cannot do without a network.
        inputs = prepare_inputs(recipe, names, layout.root, sipakmed_directory, test_folder=settings.test_folder)

        store = ModelStore(output, OUTPUTS, recipe, inputs.data, inputs.sources, policy)
        submission_file = output_directory / SUBMISSION_FILENAME
        is_complete = submission_file in output.managed_files and submission_file.exists()
        fused_names = list_fused_models(output_directory / RUN) if is_complete else set()
        has_work = store.prepare_directories(names, replaceable=fused_names)
        if not has_work and fused_names == {*names}:
            _require_same_inference(settings, output_directory, test_images)
            log_info(f"{output_directory} is already finished, so no kernel runs.")
            return read_run_manifest(output_directory / RUN)

        build_kernels(settings, staging_directory / KERNELS)
        mounts = _list_initial_mounts(settings, layout.root, inputs.sources, staging_directory)
        runner = KernelRunner(settings, store, mounts, staging_directory, kernel_python)
        for group in iterate_model_groups(recipe, names, recipe.kaggle.devices, store.get_current_directory):
            runner.run_training(group)
        runner.run_inference()
        is_data_in_output = layout.root.resolve().is_relative_to(output_directory.resolve())
        output.install(staging_directory, keep=[layout.root] if is_data_in_output else [])
    return read_run_manifest(output_directory / RUN)


@dataclass
class KernelRunner:
    """Models train in their directories of `store`. All other output goes to `staging_directory`."""

    settings: KernelSettings
    store: ModelStore
    mounts: dict[str, Path]  # by Kaggle slug
    staging_directory: Path
    python: Path | None

    def run_training(self, names: Sequence[str]) -> None:
        """Run one kernel for the models in `names`. It may pause, and leave some of them unfinished."""
        directories = {name: self.store.get_current_directory(name) for name in names}
        paused_names = [name for name in names if (directories[name] / PAUSED_FILE).exists()]
        settings = self.settings.model_copy(update={"shared": list(names), "resumed": dict.fromkeys(paused_names)})
        kernel_name = names[0] if len(names) == 1 else SHARED_KERNEL
        self._publish_weights(settings.get_loaded_models(kernel_name))
        with tempfile.TemporaryDirectory(prefix="riva-") as scratch_directory:
            for name in paused_names:  # As on Kaggle, the next kernel gets the saved work as a dataset.
                copy_model(directories[name], dataset_directory := Path(scratch_directory, "saved", name), PAUSED_FILE)
                self.mounts[settings.get_dataset_slug(name, RESUME_SUFFIX)] = dataset_directory
            output_directory = directories[names[0]]
            if kernel_name == SHARED_KERNEL:
                (output_directory := Path(scratch_directory, "working")).mkdir()
                for name, directory in directories.items():
                    get_model_output_directory(name, SHARED_KERNEL, output_directory).symlink_to(directory.resolve())
            self._run_kernel(settings, kernel_name, output_directory)
        for directory in itertools.filterfalse(is_finished, directories.values()):
            if failure := read_paused_manifest(directory, verify=False).failure:
                raise UserError(f"{failure} Run the same command to resume.")

    def run_inference(self) -> None:
        self._publish_weights(self.settings.recipe.models)
        self._run_kernel(self.settings, INFERENCE, self.staging_directory)
        if (self.staging_directory / UNSCORED_FILENAME).exists():
            raise UserError("The inference kernel left only its fallback submission; the cause is above.")

    def _publish_weights(self, names: Iterable[str]) -> None:
        for name in names:
            for subdirectory in (OUTPUTS, DATASETS):
                copy_model(self.store.get_current_directory(name), self.staging_directory / subdirectory / name)
            self.mounts[self.settings.get_dataset_slug(name)] = self.staging_directory / DATASETS / name

    def _run_kernel(self, settings: KernelSettings, kernel_name: str, output_directory: Path) -> None:
        """Only the sources in the kernel's metadata are mounted."""
        kernel_directory = build_kernel(settings, kernel_name, self.staging_directory / KERNELS / kernel_name)
        metadata = read_json(kernel_directory / KERNEL_METADATA)
        source = (kernel_directory / metadata["code_file"]).read_text(encoding="utf-8")
        mounts = {slug: self.mounts[slug] for slug in [*metadata["competition_sources"], *metadata["dataset_sources"]]}
        log_info(f"== kernel {metadata['title']}")
        if run_kernel_locally(source, mounts, output_directory, python=self.python):
            raise UserError(f"The kernel {metadata['title']} failed; the cause is above. Finished work is kept.")


def _list_initial_mounts(
    settings: KernelSettings, data_directory: Path, sources: DataSources, staging_directory: Path
) -> dict[str, Path]:
    """The inputs that Kaggle would have before any kernel runs, by their slugs."""
    mounts = dict.fromkeys([settings.competition, settings.train_competition], data_directory)
    for name in settings.starts:
        mounts[settings.get_dataset_slug(name, START_SUFFIX)] = staging_directory / KERNELS / DATASETS / f"{name}.start"
    for name in settings.recipe.models:
        for source in settings.recipe.get_sources(name).values():
            mounts[str(source.dataset)] = Path(str(source.folder))
    return mounts | ({settings.sipakmed: sources.sipakmed_directory} if sources.sipakmed_directory else {})


def _require_same_inference(settings: KernelSettings, output_directory: Path, test_images: dict[str, Path]) -> None:
    """Raise unless the finished dry run had these settings, this code and test images of these names."""
    kernel_file = output_directory / KERNELS / INFERENCE / "kernel.py"
    stored_source = kernel_file.read_text(encoding="utf-8") if kernel_file.is_file() else None
    submission = read_predictions(output_directory / SUBMISSION_FILENAME, Run(output_directory / RUN).read_dataset())
    if stored_source != render_script(settings, INFERENCE) or {*submission[IMAGE]} != test_images.keys():
        raise UserError(
            f"{output_directory} holds a finished dry run of other settings, code or test images. Choose another --out,"
            " or add --force to replace it."
        )


def add_placeholder_datasets(recipe: Recipe) -> Recipe:
    """Give each of the recipe's local directories a slug to mount it by, whether or not it is on Kaggle yet."""
    return recipe.update_sources(lambda section, _: {"dataset": f"dry-run/{section.replace('.', '-')}"})


def get_default_directory(recipe: Recipe) -> Path:
    """The first of runs/dry-run-RECIPE, -2, -3 and so on that is unfinished, so that an interrupted one resumes."""
    name = f"dry-run-{recipe.name}"
    directories = (Path("runs", name if index == 1 else f"{name}-{index}") for index in itertools.count(1))
    return next(directory for directory in directories if not (directory / SUBMISSION_FILENAME).exists())
