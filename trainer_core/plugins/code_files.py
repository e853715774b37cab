"""Finds a user's Python file and the local modules that it imports, without running any of them."""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from indexed_data.digests import digest_of

_KNOWN_BY_VERSION = ("trainer_core", "trainer_backends", "indexed_data", "transformers", "torch")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_installed(file: Path) -> bool:
    return file.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def is_known_by_version(module: str) -> bool:
    """Whether a module's version identifies its code. It is then not the user's code, even if it runs from a clone."""
    package = module.partition(".")[0]
    return package in _KNOWN_BY_VERSION or package in sys.stdlib_module_names


def local_module(name: str) -> Path | None:
    """The file of a module that is not an installed package's."""
    if not name or is_known_by_version(name):
        return None
    found = _find(name.split("."), Path.cwd())
    return found[-1] if found and not is_installed(found[-1]) else None


class CodeFiles:
    """A Python file and the modules that it imports, at any depth and also inside functions, except installed
    packages."""

    def __init__(self, file: Path) -> None:
        self.file = file.resolve()
        self.modules: dict[str, Path] = {}
        """The local modules that are imported by an absolute name. A namespace package maps to its folder."""
        self.libraries: set[Path] = set()
        """The first file of each installed package that is imported."""
        self.strings: set[str] = set()
        """Every string literal in the code."""
        self._sources: dict[Path, str] = {}
        # An installed plugin's own package is followed too.
        packages = [folder for folder in self.file.parents if (folder / "__init__.py").is_file()]
        self._package = packages[-1] if packages else None
        self._waiting = [(self.file, "")]
        while self._waiting:
            self._read(*self._waiting.pop())

    @property
    def digest(self) -> str:
        """A digest of the code, which does not depend on the files' location, comments or formatting."""
        return digest_of(sorted((path.name, source) for path, source in self._sources.items()))

    def _read(self, file: Path, name: str) -> None:
        if file in self._sources or not file.is_file():
            return
        self._sources[file] = ""
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # whoever runs the file reports that
            return
        self._sources[file] = ast.unparse(tree)
        nodes = list(ast.walk(tree))
        self.strings |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        package = name.split(".") if file.name == "__init__.py" else name.split(".")[:-1]
        for level, imported in _imports(nodes):
            if not level:
                self._follow_absolute(imported)
            elif name and level <= len(package):
                self._follow_absolute([*package[: len(package) - level + 1], *imported])
            elif level <= len(file.parents):
                self._waiting += [(path, "") for path in _along(imported, [file.parents[level - 1]])]

    def _follow_absolute(self, parts: Sequence[str]) -> None:
        if not parts or is_known_by_version(parts[0]):
            return
        for count, path in enumerate(_find(parts, self.file.parent), 1):
            if is_installed(path) and not (self._package and path.is_relative_to(self._package)):
                self.libraries.add(path)
                return
            name = ".".join(parts[:count])
            self.modules[name] = path
            self._waiting.append((path, name))


def _imports(nodes: Sequence[ast.AST]) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of leading dots and the parts of each imported name that may be a module."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", getattr(node.func, "id", None))
            if called in ("import_module", "__import__"):
                yield 0, [part for part in str(node.args[0].value).split(".") if part]


def _find(parts: Sequence[str], beside: Path) -> list[Path]:
    folders = [*(Path(entry).absolute() for entry in sys.path), beside, Path.cwd()]
    return list(_along(parts, folders)) or list(_along(parts, _by_import_hook(parts[0])))


def _along(parts: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that Python would import for `a`, `a.b` and so on, for as long as those are modules."""
    for part in parts:
        places = [folder / part for folder in folders]
        files = (file for place in places for file in (place / "__init__.py", place.with_name(f"{part}.py")))
        file = next((file for file in files if file.is_file()), None)
        if file is None:
            folders = [place for place in places if place.is_dir()]
        else:
            folders = [file.parent] if file.name == "__init__.py" else []
        if file is None and not folders:
            return
        yield (file or folders[0]).resolve()


def _by_import_hook(package: str) -> list[Path]:
    """The folder that holds a package which `pip install -e` has made importable."""
    with suppress(ImportError, ValueError):
        spec = None if package == "__main__" else find_spec(package)
        if spec and spec.origin and spec.origin.endswith(".py"):
            return [Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]]
    return []
