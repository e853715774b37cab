"""Keeps libraries from printing what does not concern the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import transformers


@contextmanager
def without_progress_bars() -> Iterator[None]:
    logs = transformers.utils.logging
    had_bars = logs.is_progress_bar_enabled()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logs.enable_progress_bar()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turns off transformers' warnings as well as its progress bars."""
    logs = transformers.utils.logging
    level = logs.get_verbosity()
    logs.set_verbosity_error()
    try:
        with without_progress_bars():
            yield
    finally:
        logs.set_verbosity(level)


def import_bitsandbytes(is_used: bool) -> None:
    """Call it before using peft, which imports bitsandbytes whenever that is installed, even for plain LoRA.

    A 4-bit run still sees problems with its GPU library, but nothing about a CPU kernel that we never call.
    """
    if not is_used and find_spec("bitsandbytes") is None:
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu" if is_used else "bitsandbytes")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        import_module("bitsandbytes")
    finally:
        logger.setLevel(level)
