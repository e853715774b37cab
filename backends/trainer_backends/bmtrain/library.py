"""Imports the real bmtrain package with its CUDA calls routed through `host`. No other module is touched."""

import ast
import sys
import warnings
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import CodeType, ModuleType
from typing import Any

from trainer_backends.bmtrain import collectives, host

_HOST = "_envtrainer_host"


def _from_host(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_HOST, ast.Load()), name, ast.Load())


class _Reroute(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return _from_host("device") if node.value == "cuda" else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if ast.unparse(node) == "torch.cuda":
            return _from_host("cuda")
        self.generic_visit(node)
        return ast.Call(_from_host("is_cuda"), [node.value], []) if node.attr == "is_cuda" else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        self.generic_visit(node)
        for keyword in node.keywords:
            if keyword.arg == "pin_memory":
                keyword.value = ast.BoolOp(ast.And(), [keyword.value, _from_host("pin_memory")])
        if method in ("cuda", "record_stream") and isinstance(node.func, ast.Attribute):
            function = _from_host("to_cuda" if method == "cuda" else method)
            return ast.Call(function, [node.func.value, *node.args], node.keywords)
        return node


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # From the source each time: the rerouted code must never reach the package's own bytecode cache.
        tree = _Reroute().visit(ast.parse(self.get_data(self.path), self.path))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, _HOST, host)
        super().exec_module(module)


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname.partition(".")[0] == "bmtrain" else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(fullname, spec.loader.path)
        return spec


def _extension() -> tuple[ModuleType, str | None]:
    """Return the native extension, or an empty module and the reason why the extension cannot be loaded."""
    package = PathFinder.find_spec("bmtrain")
    spec = PathFinder.find_spec("bmtrain.C", package.submodule_search_locations) if package else None
    if spec is None or not isinstance(spec.loader, ExtensionFileLoader):
        return ModuleType("bmtrain.C"), "it is built for another Python"
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        return ModuleType("bmtrain.C"), str(error)
    return module, None


for _name in sys.modules.copy():  # another thread may be importing
    if _name.partition(".")[0] == "bmtrain":
        del sys.modules[_name]
warnings.filterwarnings("ignore", "TypedStorage is deprecated")
sys.modules["bmtrain.C"], extension_fault = _extension()
sys.modules["bmtrain.nccl"] = collectives
sys.meta_path.insert(0, _Finder())
bmt: Any = import_module("bmtrain")
