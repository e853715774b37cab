"""The parser of every command line. argparse's own keeps only the last value of a repeated flag."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    """A flag that names no `action` is refused when it is repeated with another value, and so is `--x --no-x`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _StoreOnce)
        self.register("action", argparse.BooleanOptionalAction, _SwitchOnce)


class _StoreOnce(argparse.Action):
    # The namespace alone cannot tell a default from a value that was typed.
    _stored_in: argparse.Namespace | None = None

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if flag and self._stored_in is namespace and getattr(namespace, self.dest) != values:
            raise argparse.ArgumentError(self, "takes one value, and was given twice with different ones; keep one")
        self._stored_in = namespace
        setattr(namespace, self.dest, values)


class _SwitchOnce(_StoreOnce, argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        super().__call__(parser, namespace, not str(flag).startswith("--no-"), flag)
