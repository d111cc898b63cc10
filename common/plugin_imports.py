"""Finding the local modules, as opposed to installed libraries, that a user's file imports."""

import ast
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

_loaded: set[Path] = set()


def imported_modules(file: Path) -> dict[str, Path]:
    """Return the local modules that a file imports, directly or not, without running any code."""
    found: dict[str, Path] = {}
    pending, folders = [("", file)], [*sys.path, str(file.parent)]
    while pending:
        package, path = pending.pop()
        for wanted in _imports(path, package):
            for name, source in _sources(wanted, folders):
                if name not in found:
                    found[name] = source
                    is_package = source.name == "__init__.py"
                    pending.append((name if is_package else name.rpartition(".")[0], source))
    return found


def unload_conflicting_modules(file: Path) -> None:
    """Unload the modules that another folder's file imported under names that this file uses."""
    modules = imported_modules(file)
    for name, source in modules.items():
        present = Path(getattr(sys.modules.get(name), "__file__", None) or source)
        if present != source and present in _loaded:
            del sys.modules[name]
    _loaded.update(modules.values())


def is_library(module: str, paths: list[str]) -> bool:
    """Return whether the module at those paths is part of Python or is an installed package."""
    if module.partition(".")[0] in ("fedpace", *sys.stdlib_module_names):
        return True
    return any({"site-packages", "dist-packages"} & set(Path(path).parts) for path in paths)


def _imports(path: Path, package: str) -> Iterator[str]:
    try:
        nodes = _import_statements(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        # Loading the file says what is wrong with it.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [base, node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@lru_cache(maxsize=256)
def _import_statements(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    nodes = ast.walk(ast.parse(source))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _sources(dotted: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name and source file of a local module and of each package that contains it."""
    parts = dotted.split(".")
    for depth, part in enumerate(parts, start=1):
        if not (spec := PathFinder.find_spec(part, folders)):
            return
        folders = list(spec.submodule_search_locations or [])
        if is_library(dotted, [spec.origin or "", *folders]):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield ".".join(parts[:depth]), Path(spec.origin)
