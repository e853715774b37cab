"""`trainer verify`: checks that the engines agree on the user's own recipe."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.streams import say
from trainer_core.cli.arguments import add_recipe, is_override, load_recipe
from trainer_core.errors import UserError
from trainer_core.files import size_in_words

if TYPE_CHECKING:
    from trainer_core.conformance.verify import Verdict
    from trainer_core.jobs.tolerances import Tolerance

SUMMARY = "Run a few steps on each engine, and compare them with plain PyTorch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--env",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="the engines to check (default: all that are installed)",
    )
    parser.add_argument(
        "--nproc",
        type=int,
        metavar="N",
        help="the number of ranks to start (default: one for each GPU of this machine, or 2 on a CPU)",
    )
    parser.add_argument(
        "--steps", type=int, default=6, metavar="N", help="the number of steps to train on each engine (default: 6)"
    )
    parser.add_argument(
        "--layers",
        type=int,
        metavar="N",
        help="use only the model's first N layers (default: as many as fit in memory)",
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.schema import located

    if any(number is not None and number < 1 for number in (args.nproc, args.steps, args.layers)):
        raise UserError("--nproc, --steps and --layers must be 1 or more")
    recipe = load_recipe(args, [word for word in args.env if is_override(word)])
    named = [word for word in args.env if not is_override(word)]
    with located(recipe), tempfile.TemporaryDirectory(prefix="trainer-verify-") as scratch:
        registry = Registry(recipe.plugins)
        registry.check(recipe)
        for name in named:
            registry.backend(recipe, name)
        from trainer_core.conformance.verify import Verification

        check = Verification(recipe, Path(scratch), args.steps, args.nproc, args.layers)
        layout, allowed = check.layout, check.tolerance
        cut = ", using the first {} of {} layers".format(*check.cut) if check.cut else ""
        say(f"{args.steps} steps in {layout.precision} on {layout.ranks} {layout.device} ranks, dropout off{cut}.")
        say(f"Largest differences from one fp32 process (allowed: {allowed.loss:.0e} and {allowed.grad_norm:.0e}):\n")
        say(f"{'engine':18}{'loss':>9}{'grad norm':>11}{'tokens/s':>11}{'peak memory':>13}  result")
        verdicts = []
        for name in named or registry.names("backends"):
            verdicts.append(check.try_engine(name))
            say(_row(verdicts[-1], allowed), flush=True)
    if any(
        verdict.failure or verdict.same_bits is False or (verdict.gaps and not _agrees(verdict.gaps, allowed))
        for verdict in verdicts
    ):
        return 1
    refused = [verdict for verdict in verdicts if verdict.refusal]
    return 2 if refused and (named or len(refused) == len(verdicts)) else 0


def _agrees(gaps: Tolerance, allowed: Tolerance) -> bool:
    return gaps.loss <= allowed.loss and gaps.grad_norm <= allowed.grad_norm


def _row(verdict: Verdict, allowed: Tolerance) -> str:
    if (gaps := verdict.gaps) is None:
        return f"{verdict.env:18}" + (
            f"FAILED: {verdict.failure}" if verdict.failure else f"not run: {verdict.refusal}"
        )
    figures = f"{gaps.loss:9.1e}{gaps.grad_norm:11.1e}{verdict.tokens_per_s:11,.0f}"
    result = "agrees" if _agrees(gaps, allowed) else "DIFFERS"
    result += {None: "", True: ", bit-identical to one rank", False: ", but the BITS DIFFER from one rank's"}[
        verdict.same_bits
    ]
    return f"{verdict.env:18}{figures}{size_in_words(verdict.peak_memory):>13}  {result}"
