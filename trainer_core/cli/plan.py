"""`trainer plan`: what a run will take, before any rent is paid."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from indexed_data.streams import say
from trainer_core.cli.arguments import add_recipe, load_recipe, parse_size
from trainer_core.errors import UserError
from trainer_core.files import size_in_words

if TYPE_CHECKING:
    from trainer_core.plugins.backend import Layout
    from trainer_core.recipe.schema import Recipe
    from trainer_core.startup.planner import Estimate

SUMMARY = "Check a recipe, and estimate its steps, checkpoints and memory on each engine"
_GPUS_PER_NODE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--env", metavar="NAME", help="the engine to plan for first")
    parser.add_argument("--nproc", type=int, metavar="N", help="devices in the whole job (default: this machine's)")
    parser.add_argument("--device-memory", metavar="80G", help="plan for GPUs of this size, eight to a node")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.schema import located

    recipe = load_recipe(args, [f"env={args.env}"] if args.env else [])
    if args.nproc is not None and args.nproc < 1:
        raise UserError("--nproc must be 1 or more")
    room = parse_size(args.device_memory, "--device-memory", 1024) if args.device_memory else None
    with located(recipe):
        registry = Registry(recipe.plugins)
        registry.check(recipe)
        from trainer_core.startup.planner import Planner

        layout = _layout(recipe, args.nproc, imagined=room is not None)
        planner = Planner(recipe, registry, layout, room)
    own, best, plan = planner.as_written(), planner.recommended(), planner.plan
    others = list(planner.variants(own.recompute_every))
    facts: dict[str, Any] = {
        "parameters": planner.parameters,
        "trained_parameters": planner.trained,
        "steps": plan.steps,
        "tokens": plan.rows * recipe.data.seq_len,
        "epochs": plan.epoch_at(plan.rows),
        "checkpoint_bytes": planner.setup.checkpoint_bytes,
        "device_memory": planner.device_memory,
        "activations_guessed_because": planner.guessed_because,
    }
    if args.json:
        memory = {"memory": own.bytes, "layouts": [asdict(found) | {"fits": planner.fits(found)} for found in others]}
        say(json.dumps(facts | asdict(layout) | memory | {"recommended": best and asdict(best)}, indent=2))
        return 0
    say(f"model       {planner.parameters:,} parameters, of which {planner.trained:,} train")
    for number, line in enumerate(planner.datasets.summary):
        say(f"{'' if number else 'data':12}{line}")
    say(f"length      {plan.steps:,} steps, up to {facts['tokens']:,} tokens, {facts['epochs']:.3g} epochs")
    say(f"checkpoint  {size_in_words(facts['checkpoint_bytes'])}")
    devices = f"{layout.ranks} {layout.device} of {size_in_words(planner.device_memory)}"
    say(f"devices     {devices}, {layout.precision}\n\nEstimated memory on each device:")
    for found in (own, *others):
        name = (
            "as written" if found is own else f"{found.env} " + " ".join(f"{k}={v}" for k, v in found.options.items())
        )
        verdict = "fits" if planner.fits(found) else "too large"
        say(f"  {name.lower():42}{size_in_words(found.bytes):>11}  {verdict:11}micro_batch {found.micro_batch}")
    if planner.guessed_because:
        say(f"\nnote: {planner.guess_notice}")
    if best is None:
        say("\nNothing fits. Add devices, shorten data.seq_len, or train with model.lora.")
    else:
        say(f"\nRecommended: {'the recipe as written' if best == own else _arguments(best)}")
    return 0


def _layout(recipe: Recipe, nproc: int | None, imagined: bool) -> Layout:
    from trainer_core.plugins.backend import Layout
    from trainer_core.processes.topology import Topology
    from trainer_core.startup.devices import choose_layout

    if not imagined:
        here = choose_layout(recipe, Topology())
        ranks = nproc or here.ranks
        return Layout(here.device, here.precision, ranks, ranks if here.device == "cpu" else min(ranks, here.ranks))
    precision = "bf16" if recipe.train.precision == "auto" else recipe.train.precision
    return Layout("cuda", precision, nproc or 1, min(nproc or 1, _GPUS_PER_NODE))


def _arguments(found: Estimate) -> str:
    words = [f"--env {found.env}", *(f"backends.{found.env}.{key}={value}" for key, value in found.options.items())]
    words += [f"train.micro_batch={found.micro_batch}", f"model.activation_checkpointing={bool(found.recompute_every)}"]
    return f"{' '.join(words).lower()} ({size_in_words(found.bytes)})"
