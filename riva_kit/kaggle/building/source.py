"""A kernel's source: its settings, the kit's modules that it uses as plain source, and its entry script."""

import pprint
from pathlib import Path, PurePosixPath
from typing import Any

from riva_kit.kaggle.settings import START_FILENAME, KernelSettings
from riva_kit.recipes.schema import INFERENCE
from riva_kit.runs.store.source_code import PACKAGE_DIRECTORY, find_imported_files

# A wheel has the project's top-level files inside the package; a checkout has them beside it.
_WHEEL_PROJECT = PACKAGE_DIRECTORY / "project"
PROJECT_DIRECTORY = _WHEEL_PROJECT if _WHEEL_PROJECT.is_dir() else PACKAGE_DIRECTORY.parent
HEADER = "# Built by `riva kaggle build`. These are this kernel's settings, which docs/recipes.md explains."
ASSET_SUFFIXES = (".html", ".css", ".js")
CREATE_STATEMENT = "KIT = create_kit_directory(SETTINGS, PACKAGES)"
ACTIVATE_STATEMENT = "activate_kit(KIT, INSTALLS)"
SCRIPT_SETUP = f"""\
if __name__ == "__main__":  # A spawn or forkserver child process imports this file again.
    {CREATE_STATEMENT}
    for file, source in MODULES.items():
        write_module(KIT, file, source)
    {ACTIVATE_STATEMENT}"""


def render_script(settings: KernelSettings, kernel_name: str) -> str:
    """The text of kernel.py."""
    modules = collect_modules(settings, kernel_name)
    assignments = [f"MODULES[{file!r}] = {_format_literal(source)}" for file, source in modules.items()]
    cells = _render_settings_cells(settings, kernel_name, modules)
    return "\n\n".join([*cells, "MODULES = {}", *assignments, SCRIPT_SETUP, _read_entry_script(kernel_name)])


def render_notebook(settings: KernelSettings, kernel_name: str) -> str:
    """The text of kernel.ipynb."""
    import nbformat  # slow to import, and only notebooks need it

    modules = collect_modules(settings, kernel_name)
    editable_cell, setup_cell = _render_settings_cells(settings, kernel_name, modules)
    sources = [
        editable_cell,
        f"{setup_cell}\n{CREATE_STATEMENT}",
        *(f"%%writefile {{KIT}}/{file}\n{source}" for file, source in modules.items()),
        f"{ACTIVATE_STATEMENT}\n\n{_read_entry_script(kernel_name)}",
    ]
    cells = [nbformat.v4.new_markdown_cell(_render_introduction(settings, kernel_name), id="introduction")]
    cells += [nbformat.v4.new_code_cell(source, id=f"cell-{index}") for index, source in enumerate(sources)]
    # Without a kernelspec, a pushed notebook fails immediately.
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    return nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata=metadata))


def get_template_directory(kernel_name: str) -> Path:
    """Every model, of whatever kind, has the same entry script and metadata."""
    return PROJECT_DIRECTORY / "kernels" / (INFERENCE if kernel_name == INFERENCE else "training")


def read_pinned_requirements() -> list[str]:
    """The requirements that Kaggle's image lacks."""
    lines = (PROJECT_DIRECTORY / "requirements.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if "==" in line and not line.startswith("#")]


def collect_modules(settings: KernelSettings, kernel_name: str) -> dict[str, str]:
    """The source of each file that the kernel uses, by its path. Of a model that it does not run, only the config."""
    entry_module = f"riva_kit.kaggle.kernel.{get_template_directory(kernel_name).name}"
    files = find_imported_files(["riva_kit.utils.process", entry_module])
    trained, loaded = settings.get_trained_models(kernel_name), settings.get_loaded_models(kernel_name)
    for name, config in settings.recipe.models.items():
        unused_methods = set() if name in trained else {"train", "download"}
        if name not in loaded:
            unused_methods.add("load")
        if name not in trained and name not in loaded:
            unused_methods |= {"check", "build_untrained_network", "write_start_weights"}
        files |= find_imported_files([type(config).__module__], unused_methods)
    packages = {parent for file in files for parent in PurePosixPath(file).parents}
    files |= {str(package / "__init__.py") for package in packages}
    files |= {asset for package in packages - {PurePosixPath()} for asset in _list_assets(PACKAGE_DIRECTORY / package)}
    return {
        f"{PACKAGE_DIRECTORY.name}/{file}": (PACKAGE_DIRECTORY / file).read_text(encoding="utf-8")
        for file in sorted(files)
    }


def _list_assets(package_directory: Path) -> list[str]:
    """The package's templates, styles and scripts, excluding those of its subpackages."""
    return [
        str(path.relative_to(PACKAGE_DIRECTORY))
        for path in package_directory.rglob("*")
        if path.suffix in ASSET_SUFFIXES
        and next(parent for parent in path.parents if (parent / "__init__.py").exists()) == package_directory
    ]


def _format_assignment(variable: str, value: object) -> str:
    return f"{variable} = {pprint.pformat(value, width=116, sort_dicts=False)}"


def _format_literal(source: str) -> str:
    """A Python string literal for `source`: a raw one where possible, so that it stays readable."""
    quotes = "'" * 3
    return f"r{quotes}{source}{quotes}" if quotes not in source and source.endswith("\n") else repr(source)


def _render_settings_cells(settings: KernelSettings, kernel_name: str, modules: dict[str, str]) -> tuple[str, str]:
    """A cell with the settings that a user may edit, and one with the other settings and the bootstrap code."""
    embedded: dict[str, Any] = settings.model_dump(mode="json", exclude={"publish"})
    # Local paths are removed, so that they never reach Kaggle.
    recipe = embedded["recipe"] = settings.recipe.update_sources(lambda *_: {"folder": None}).model_dump(mode="json")
    for name in settings.starts:
        recipe["models"][name][settings.recipe.models[name].start_key] = START_FILENAME
    editable_models = settings.get_trained_models(kernel_name) or list(settings.recipe.models)
    used_models = {*editable_models, *settings.get_loaded_models(kernel_name)}
    embedded["signatures"] = {name: value for name, value in embedded["signatures"].items() if name in used_models}

    editable = [
        HEADER,
        _format_assignment("MODELS", {name: recipe["models"][name] for name in editable_models}),
        _format_assignment("FOLDS", recipe.pop("folds")),
    ]
    recipe["models"] |= dict.fromkeys(editable_models)  # MODELS fills these in.
    setup = [
        _format_assignment("INSTALLS", read_pinned_requirements()).replace("\n", ""),
        _format_assignment("SETTINGS", embedded),
        'SETTINGS["recipe"]["models"] |= MODELS',
        'SETTINGS["recipe"]["folds"] = FOLDS',
    ]
    if kernel_name == INFERENCE:
        editable.append(_format_assignment("FUSION", settings.recipe.fusion.model_dump()))
        setup.append('SETTINGS["recipe"]["fusion"] = FUSION')
    else:
        editable.append("PUBLISH = False  # True: this kernel publishes its weights as a private dataset when it ends.")
        setup.append('SETTINGS["publish"] = PUBLISH')
    packages = sorted({str(PurePosixPath(file).parent) for file in modules})
    bootstrap = Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")
    setup += ["", bootstrap, "", _format_assignment("PACKAGES", packages)]
    return "\n".join(editable), "\n".join(setup)


def _read_entry_script(kernel_name: str) -> str:
    template = (get_template_directory(kernel_name) / "kernel.py").read_text(encoding="utf-8")
    return template.replace('"KERNEL"', f'"{kernel_name}"')


def _render_introduction(settings: KernelSettings, kernel_name: str) -> str:
    model_names = settings.get_trained_models(kernel_name)
    inputs = [*settings.get_competition_sources(kernel_name), *settings.get_dataset_sources(kernel_name)]
    action = f"trains {', '.join(f'`{name}`' for name in model_names)}" if model_names else "writes `submission.csv`"
    sentences = [
        f"# riva-kit: {kernel_name}\n\nThis notebook {action} for the recipe `{settings.recipe.name}`.",
        f"Add the inputs {', '.join(f'`{source}`' for source in inputs)}.",
        "Choose the accelerator GPU T4 x2, turn Internet on, and run all cells.\n",
        "The first cell holds the settings. Each `%%writefile` cell is one module of the kit, and the last runs them.",
        "An edit to any cell takes effect. `MODELS` and `FOLDS` must be the same in training and in inference.",
    ]
    return "\n".join(sentences)
