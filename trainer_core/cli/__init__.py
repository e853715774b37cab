"""The `trainer` command. Importing it is cheap: each command imports what it needs when it runs."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from indexed_data.errors import DataError
from indexed_data.prefix import refuse_address
from indexed_data.streams import settle_streams, tell
from trainer_core.errors import RunError, UserError, choose_from
from trainer_core.recipe.flags import Parser
from trainer_core.recipe.foreign_keys import advice_for

# Each is a module here with SUMMARY, add_arguments(parser) and run(args) -> exit status.
COMMANDS = (
    "launch",
    "sweep",
    "index",
    "merge",
    "inspect",
    "batch",
    "replay",
    "eval",
    "export",
    "chat",
    "plan",
    "verify",
    "report",
    "convert",
    "new",
    "schema",
    "cache",
    "doctor",
)
_MEAN_LAUNCH = ("train", "run", "fit", "finetune", "pretrain", "resume")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        if not getattr(args, "writes_to_urls", False):
            refuse_address(getattr(args, "output", None) or "")
        return int(args.run(args))
    except (UserError, DataError, RunError) as error:
        tell(f"error: {error}")
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        if not settle_streams():
            raise
        return 128 + signal.SIGPIPE
    finally:
        settle_streams()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="trainer", description="Train language models from one recipe.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run, words=argv[1:])
    if argv and argv[0] in COMMANDS:
        return _parse_command(commands.choices[argv[0]], argv[1:])
    if argv and not argv[0].startswith("-"):
        fix = "use `trainer launch RECIPE`" if argv[0] in _MEAN_LAUNCH else choose_from(argv[0], COMMANDS)
        raise UserError(f"{argv[0]} is not a command; {fix}")
    return parser.parse_args(argv or ["--help"])


def _parse_command(command: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    args, unknown = command.parse_known_intermixed_args(words)
    if not unknown:
        return args
    message = f"unrecognized arguments: {' '.join(unknown)}"
    # Other trainers take their settings as flags, such as --learning_rate 1e-4.
    name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
    if hasattr(args, "overrides") and (advice := advice_for("", name)):
        message += f". Recipe keys are written KEY=VALUE, and for {name}, {advice}"
    elif hasattr(args, "overrides"):
        message += ". Recipe keys are written KEY=VALUE, as in optimizer.lr=1e-4"
    if name == "resume":
        message = "there is no --resume, because launching the same recipe again resumes its run"
    command.error(message)
