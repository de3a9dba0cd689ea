"""Finding the kit's modules that training or prediction imports, and hashing them to detect changes."""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path

from riva_kit.recipes.schema import Recipe
from riva_kit.utils.files import compute_digest

PACKAGE_DIRECTORY = Path(__file__).parents[2]
# These only locate and parse files, whose content the data's fingerprint covers. They are not hashed.
PARSER_MODULES = ("riva_kit.data.dataset", "riva_kit.data.layout", "riva_kit.data.tables", "riva_kit.data.text")
FOLD_MODULE = "riva_kit.data.fields"
HELD_OUT_MODULE = "riva_kit.inference.ensemble"
# These select a model's training fields. They are hashed without their imports, which include most of the package.
PARTITION_MODULE = "riva_kit.runs.store.partitions"
DATA_SOURCE_MODULES = ("riva_kit.runs.train.data_sources", "riva_kit.runs.train.training_fields")
CodeHashes = dict[str, str]  # by file, such as training/augmentation.py


def _find_file(module: str) -> str | None:
    """The path of `module` relative to PACKAGE_DIRECTORY, or None if it is not a submodule of the kit."""
    package, _, submodule = module.partition(".")
    stem = submodule.replace(".", "/")
    candidates = (f"{stem}.py", f"{stem}/__init__.py") if package == PACKAGE_DIRECTORY.name and stem else ()
    return next((file for file in candidates if (PACKAGE_DIRECTORY / file).is_file()), None)


def _resolve_files(modules: Iterable[str]) -> list[str]:
    """The files of the kit's modules among `modules`. A stale name raises, since its code would go unhashed."""
    files = {module: _find_file(module) for module in modules if module.startswith(f"{PACKAGE_DIRECTORY.name}.")}
    if stale_modules := [module for module, file in files.items() if file is None]:
        raise ModuleNotFoundError(f"No module named {stale_modules[0]!r} in {PACKAGE_DIRECTORY}. Update that name.")
    return [file for file in files.values() if file]


@cache
def _parse_file(file: str) -> ast.Module:
    """The syntax tree without docstrings and `Field` descriptions, which, like comments, cannot change a result."""
    tree = ast.parse((PACKAGE_DIRECTORY / file).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "Field":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "description"]
    return tree


def _walk_imports(node: ast.AST, package: str, skipped_functions: Collection[str]) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from [module, *(f"{module}.{alias.name}" for alias in node.names)]
    elif not (isinstance(node, ast.expr) or (isinstance(node, ast.FunctionDef) and node.name in skipped_functions)):
        for child in ast.iter_child_nodes(node):
            yield from _walk_imports(child, package, skipped_functions)


@cache
def _list_imported_files(file: str, skipped_functions: frozenset[str]) -> list[str]:
    package = ".".join([PACKAGE_DIRECTORY.name, *file.split("/")[:-1]])
    return list(filter(None, map(_find_file, _walk_imports(_parse_file(file), package, skipped_functions))))


@cache
def _hash_file(file: str) -> str:
    return compute_digest(ast.unparse(_parse_file(file)))


def find_imported_files(
    modules: Iterable[str], skipped_functions: Collection[str] = (), is_included: Callable[[str], bool] = bool
) -> set[str]:
    """The kit's files that `modules` are or transitively import, relative to PACKAGE_DIRECTORY.

    Imports inside `skipped_functions` are ignored, and so are the files that fail `is_included`, with their imports.
    Raises ModuleNotFoundError if one of `modules` names a submodule that the kit lacks.
    """
    files: set[str] = set()
    pending = _resolve_files(modules)
    while pending:
        if is_included(file := pending.pop()) and file not in files:
            files.add(file)
            pending += _list_imported_files(file, frozenset(skipped_functions))
    return files


def _hash_with_imports(modules: Iterable[str], skipped_functions: Collection[str]) -> CodeHashes:
    parser_files = _resolve_files(PARSER_MODULES)

    def affects_results(file: str) -> bool:
        """The top-level modules and utils/ only log, measure time and write files."""
        return "/" in file and not file.startswith("utils/") and file not in parser_files

    return {file: _hash_file(file) for file in sorted(find_imported_files(modules, skipped_functions, affects_results))}


def hash_training_code(recipe: Recipe, name: str) -> CodeHashes:
    """Hash the kind of the model `name`, its imports outside `load`, and the code that selects its training fields."""
    config = recipe.models[name]
    hashes = _hash_with_imports([type(config).__module__, *([FOLD_MODULE] if config.has_folds else [])], ["load"])
    selectors = [PARTITION_MODULE, *(DATA_SOURCE_MODULES if recipe.extra or recipe.get_teachers(name) else ())]
    hashes |= {file: _hash_file(file) for file in _resolve_files(selectors)}
    return hashes | {library: metadata.version(library) for library in config.libraries}


def hash_prediction_code(recipe: Recipe, entry_module: str) -> CodeHashes:
    """Hash `entry_module`, the recipe's kinds, and their imports outside `train` and `download`."""
    modules = [entry_module, *(type(config).__module__ for config in recipe.models.values())]
    return _hash_with_imports(modules, ["train", "download"])


def hash_held_out_code(recipe: Recipe) -> CodeHashes:
    """Hash the code that makes a run's saved predictions, which precede the fusion."""
    return hash_prediction_code(recipe, HELD_OUT_MODULE)


def find_changed_files(before: CodeHashes, after: CodeHashes) -> list[str]:
    return sorted(file for file in before.keys() | after.keys() if before.get(file) != after.get(file))
