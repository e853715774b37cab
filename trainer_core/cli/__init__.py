"""The `trainer` command. Importing it is cheap: each command imports what it needs when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

# Each is a module here with SUMMARY, add_arguments(parser) and run(args) -> exit status.
COMMANDS = ("index",)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="trainer", description="Train language models from one recipe.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return int(args.run(args))
