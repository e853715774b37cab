"""Checks that an engine or a task behaves correctly: test kits for plugins, and `trainer verify`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_core.conformance.backend_kit import BackendConformance
    from trainer_core.conformance.task_kit import TaskConformance

__all__ = ["BackendConformance", "TaskConformance"]


def __getattr__(name: str) -> Any:
    # Lazy, since only the kits need pytest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.removesuffix('Conformance').lower()}_kit"), name)
