"""`trainer chat`: talk to a trained model. Only the answers go to stdout."""

from __future__ import annotations

import argparse
import io
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.streams import say, tell
from trainer_core.cli.arguments import add_which
from trainer_core.errors import UserError
from trainer_core.stores import store_path

if TYPE_CHECKING:
    from trainer_core.jobs.chat import Conversation

SUMMARY = "Chat with a run's model, a checkpoint or an exported model, sending each line of input as one message"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        metavar="RUN_DIR|CHECKPOINT|FOLDER",
        help="a run folder, a checkpoint, or a folder with an exported model or adapter",
    )
    add_which(parser)
    parser.add_argument(
        "--system",
        metavar="TEXT",
        help="a system message to start the chat with, which needs a chat template (default: none)",
    )
    parser.add_argument(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="an image to show with the chat's first message. Repeat it for several (default: none)",
    )
    parser.add_argument(
        "--prompt-template",
        metavar="TEXT",
        help="`chat` for the model's chat template, or text with {prompt} where the message goes (default: the "
        "format that the model was trained with)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        default=1024,
        metavar="N",
        help="the most tokens to generate for one answer (default: 1024)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="the sampling temperature (default: 0, which is greedy decoding)",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="allow the Python code in an exported folder to run"
    )


def run(args: argparse.Namespace) -> int:
    if args.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more")
    if not 0 <= args.temperature < math.inf:
        raise UserError("--temperature must be 0 or more")
    if not (source := store_path(args.source)).exists():
        raise UserError(f"there is no {source}; name a run folder, a checkpoint or an exported folder")

    from trainer_core.jobs.chat import Conversation

    template = args.prompt_template and args.prompt_template.replace("\\n", "\n")
    conversation = Conversation(args.source, template, args.system, args.trust_remote_code, args.which, args.image)
    template, is_live = conversation.prompter.template, sys.stdin.isatty()
    how = "its chat template" if template == "chat" else f"{template!r}, one message at a time"
    step = "" if conversation.step is None else f", the model of step {conversation.step},"
    keys = " Type /reset to start a new chat, or Ctrl-D to quit." if is_live else ""
    tell(f"Talking to {conversation.source}{step} through {how}.{keys}")
    for message in filter(str.strip, _messages(is_live)):
        try:
            _answer(conversation, message, args)
        except (KeyboardInterrupt, UserError) as error:
            if not is_live:
                raise
            tell(f"error: {error}" if isinstance(error, UserError) else "")
    return 0


def _messages(is_live: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if not (is_live and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # it gives `input` editing and history
    with suppress(EOFError):
        while True:
            yield input("> ")
    say()


def _answer(conversation: Conversation, message: str, args: argparse.Namespace) -> None:
    if message.strip() == "/reset":
        return conversation.forget()
    for piece in conversation.reply(message, args.max_new_tokens, args.temperature):
        say(piece, end="", flush=True)
    say(flush=True)
    if not conversation.stopped:
        tell("note: the model did not stop; the answer ends at --max-new-tokens, or at the model's context length")
