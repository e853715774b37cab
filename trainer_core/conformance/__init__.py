"""Proving that an engine gives plain PyTorch's answer: the kit for backends' test suites, and `trainer verify`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_core.conformance.kit import BackendConformance

__all__ = ["BackendConformance"]


def __getattr__(name: str) -> Any:
    # Lazy, since only the kit needs pytest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainer_core.conformance.kit import BackendConformance

    return BackendConformance
