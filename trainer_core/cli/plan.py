"""`trainer plan`: estimates a run's time, memory and disk space without training."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from indexed_data.streams import say
from trainer_core.cli.arguments import add_recipe, env_override, load_recipe, parse_size
from trainer_core.cli.plan_advice import arguments_for, needs_of
from trainer_core.errors import Problem, RunError, UserError, choose_from, refuse
from trainer_core.files import counted, epochs_in_words, size_in_words
from trainer_core.startup.gpus import GPUS, Gpu, gpu_called

if TYPE_CHECKING:
    from trainer_core.estimate.absent_data import AbsentData
    from trainer_core.estimate.planner import Estimate, Planner
    from trainer_core.plugins.backend import Layout
    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.schema import Recipe
    from trainer_core.startup.course import Course, Stage

SUMMARY = "Check a recipe, and estimate its steps, hours, checkpoints and memory on each engine"
_GPUS_PER_NODE = 8
_USUAL_SHARE = 0.4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--env",
        metavar="NAME",
        help="the engine to plan for; the others are listed as alternatives (default: the recipe's `env`)",
    )
    parser.add_argument(
        "--nproc",
        type=int,
        metavar="N",
        help="the number of devices in the whole job (default: this machine's, or 1 with --gpu or --device-memory)",
    )
    parser.add_argument(
        "--gpu",
        metavar="MODEL",
        help="plan for this GPU model, such as H100, with eight in each node, and estimate the hours (default: "
        "this machine's devices)",
    )
    parser.add_argument(
        "--mfu",
        metavar="SHARE",
        help="the model FLOPs utilisation that the estimated hours assume, as in 40%% or 0.4 (default: 40%%)",
    )
    parser.add_argument(
        "--network",
        type=_gigabits,
        metavar="GBITS",
        help="the speed of a node's network in Gb/s, for all its GPUs together (default: that of NVIDIA's DGX with "
        "--gpu, which is 3200 for the H100)",
    )
    parser.add_argument(
        "--device-memory",
        metavar="SIZE",
        help="plan for GPUs with this much memory, such as 80G, with eight in each node (default: the memory of "
        "--gpu, or of this machine's devices)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def run(args: argparse.Namespace) -> int:
    from trainer_core.estimate.absent_data import AbsentData
    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.phases import heaviest
    from trainer_core.recipe.schema import located

    recipe = load_recipe(args, env_override(args))
    if args.nproc is not None and args.nproc < 1:
        raise UserError("--nproc must be 1 or more")
    gpu, share = None if args.gpu is None else _gpu_named(args.gpu), _share(args.mfu)
    capacity = parse_size(args.device_memory, "--device-memory", 1024) if args.device_memory else None
    capacity = capacity or (gpu.gibibytes * 2**30 if gpu else None)
    with located(recipe):
        registry = Registry(recipe.plugins)
        absent = AbsentData(recipe, registry)
        refuse(absent.mistyped())
        from trainer_core.estimate.planner import Planner, Speeds
        from trainer_core.estimate.savings import cheapest_saving
        from trainer_core.run.epochs import totals_of
        from trainer_core.run.start import Start
        from trainer_core.startup.course import Course
        from trainer_core.startup.defaults import with_defaults, with_enough_steps
        from trainer_core.startup.preflight import check_with_data
        from trainer_core.startup.summary import data_lines

        written, recipe = recipe, with_defaults(recipe, registry, Start())
        recipe = with_enough_steps(recipe, registry, Start(), absent.datasets(registry.task(recipe)), absent.datasets)
        layout = _layout(recipe, args.nproc) if capacity is None else _imagined_layout(recipe, args.nproc or 1, gpu)
        gpu = _gpu_here(layout) if capacity is None else gpu
        if args.mfu is not None and gpu is None:
            raise UserError("--mfu is a share of a GPU's peak FLOP/s; name the GPU, as in --gpu H100")
        if args.network is not None and not (gpu and args.network):
            raise UserError("--network needs a speed above 0 and a known GPU, as in --network 400 --gpu H100")
        speeds = None
        if gpu and layout.precision != "fp32":
            network = args.network * 1e9 / 8 / layout.ranks_per_node if args.network else gpu.between_nodes
            speeds = Speeds(gpu.flops * share, gpu.within_node, network)
        planner = Planner(heaviest(recipe), registry, layout, capacity, absent.datasets, speeds)
        task = registry.task(recipe) if recipe.phases else planner.setup.task
        course = Course(task, registry, Start(), open_data=absent.datasets)
        if not absent.paths:
            check_with_data(planner.setup, course.first.validation)
        stages = course.stages
        course = (None if absent.paths else _continued(written, registry)) or course
    own, best, plan = planner.as_written(), planner.recommended(), course.plan
    others = list(planner.variants(own.recompute_every, own.offloads_activations))
    saving = cheapest_saving(heaviest(recipe), planner, best)
    chosen, keys = (saving.estimate, saving.keys) if saving and not best else (best, {})
    arguments = [] if chosen is None or best == own else arguments_for(chosen, keys, recipe, registry)
    flops = _flops(stages, planner)
    gpu_hours = own.slowdown * flops / (speeds.flops * 3600) if speeds else None
    facts: dict[str, Any] = {
        "parameters": planner.parameters,
        "trained_parameters": planner.trained,
        "steps": plan.steps,
        "tokens": plan.tokens_before(plan.rows),
        "epochs": None if absent.stands_in else plan.epoch_at(plan.rows),
        "sources": [asdict(total) for total in totals_of(course.history, plan)[0]],
        "flops": flops,
        "gpu": gpu and gpu.name,
        "mfu": gpu_hours and share / own.slowdown,
        "traffic": asdict(own.traffic),
        "slowdown": own.slowdown,
        "hours": gpu_hours and gpu_hours / layout.ranks,
        "gpu_hours": gpu_hours,
        "checkpoint_bytes": planner.setup.checkpoint_bytes,
        "device_memory": planner.device_memory,
        "activations_guessed_because": planner.guessed_because,
        "absent_data": absent.paths,
    }
    if args.json:
        memory = {"memory": own.bytes, "layouts": [asdict(found) | {"fits": planner.fits(found)} for found in others]}
        advice = {"recommended": best and asdict(best), "saving": saving and asdict(saving), "arguments": arguments}
        say(json.dumps(facts | asdict(layout) | memory | {"host_memory": own.host_bytes} | advice, indent=2))
        return 0
    say("\n".join(_overview(facts, list(data_lines(course)), planner, layout)))
    say("\nEstimated memory on each device, with the recipe's micro-batch and activation checkpointing:")
    names = ["as written", *(f"{one.env} " + " ".join(f"{k}={v}" for k, v in one.options.items()) for one in others)]
    width = max(42, *map(len, names))
    for name, found in zip(names, (own, *others), strict=True):
        verdict = "fits" if planner.fits(found) else "too large"
        line = f"  {name.lower():{width}}{size_in_words(found.bytes):>11}  {verdict:11}micro_batch {found.micro_batch}"
        say(line + (f", {_hours(found, facts)} hours" if speeds and layout.ranks > 1 and planner.fits(found) else ""))
    for note in _notes(recipe, absent, planner):
        say(f"\nnote: {note}")
    if own.host_bytes:
        say(f"\nnote: each device's offloaded activations take {size_in_words(own.host_bytes)} of pinned host memory")
    if chosen is None:
        say("\nNothing fits, even with every key that saves memory. Add devices, or shorten data.seq_len.")
        return 0
    choice = f"{' '.join(arguments)} ({needs_of(chosen)})" if arguments else "the recipe as written"
    if chosen.idle:
        idle = counted(chosen.idle, "device")
        say(f"\nnote: {idle} would get no row in a step; raise train.global_batch, or use fewer")
    if saving and best:
        other = " ".join(arguments_for(saving.estimate, saving.keys, recipe, registry))
        say(f"\nnote: this also fits, with rounded moments and no update on the CPU: {other}")
    if keys:
        say(f"\nNo layout fits. It takes more devices, or {' and '.join(keys)}, which will change the trained model.")
    elif speeds and arguments:
        say(f"\nThe settings below would take {_hours(chosen, facts)} hours.")
    if absent.paths:
        say("\nA launch would be refused until the data is there:")
        for problem in absent.problems:
            say(f"  {problem}")
        say(f"Afterwards: {choice}")
    else:
        say(f"\nRecommended: {choice}")
    return 0


def _continued(recipe: Recipe, registry: Registry) -> Course | None:
    """Returns the course of the run that the recipe would resume, if any. Its history decides the steps."""
    from trainer_core.launch.job import Job
    from trainer_core.run.start import expected_start
    from trainer_core.startup.course import Course, recipe_in_force
    from trainer_core.startup.defaults import with_stored
    from trainer_core.startup.repeating import recipe_problems

    with suppress(UserError, RunError):  # a launch would say what is wrong with that run
        if (start := expected_start(Job(recipe=recipe))).launched:
            recipe = start.pinned(with_stored(recipe, registry, start))
            if not recipe_problems(recipe, (), registry, start) and not recipe_in_force(recipe, registry, start)[1]:
                course = Course(registry.task(recipe), registry, start)
                return course if course.stages else None
    return None


def _flops(stages: Sequence[Stage], planner: Planner) -> float:
    """Returns the FLOPs of the whole run, counted as they are for the `mfu` metric."""
    plan, per_token = stages[-1].plan, planner.setup.blueprint.flops_per_token
    ends = [*(plan.rows_of(stage.after + 1).start for stage in stages), plan.rows]
    tokens = [plan.tokens_before(stop) - plan.tokens_before(start) for start, stop in pairwise(ends)]
    each = (count * per_token(stage.task.recipe.data.seq_len) for count, stage in zip(tokens, stages, strict=True))
    return planner.fill * sum(each)


def _gpu_named(text: str) -> Gpu:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).lower()

    if (found := next((gpu for gpu in GPUS if plain(gpu.name) == plain(text)), None)) is None:
        advice = choose_from(text, [gpu.name.replace(" ", "-") for gpu in GPUS])
        raise UserError(f"--gpu: the peak FLOP/s of {text} is not known; {advice}")
    return found


def _gigabits(text: str) -> float:
    if found := re.fullmatch(r"(\d+\.?\d*) ?(G|Gb|Gb/s|Gbps)?", text):
        return float(found[1])
    raise argparse.ArgumentTypeError(f"{text} is not a number of gigabits a second; write it as 400 or 400G")


def _share(text: str | None) -> float:
    try:
        share = _USUAL_SHARE if text is None else float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 1e-6 <= share <= 1:
        raise UserError(f"--mfu {text} is not a share of the peak FLOP/s; write it as 40% or 0.4")
    return share


def _layout(recipe: Recipe, nproc: int | None) -> Layout:
    from trainer_core.launch.topology import Topology
    from trainer_core.plugins.backend import Layout
    from trainer_core.startup.devices import choose_layout

    here = choose_layout(recipe, Topology())
    ranks = nproc or here.ranks
    return Layout(here.device, here.precision, ranks, ranks if here.device == "cpu" else min(ranks, here.ranks))


def _imagined_layout(recipe: Recipe, ranks: int, gpu: Gpu | None) -> Layout:
    from trainer_core.plugins.backend import Layout

    precision: str = recipe.train.precision
    if gpu and not gpu.has_bf16 and precision == "bf16":
        raise UserError(Problem(f"a {gpu.name} has no bf16; use fp16", "train.precision"))
    if precision == "auto":
        precision = "fp16" if gpu and not gpu.has_bf16 else "bf16"
    return Layout("cuda", precision, ranks, min(ranks, _GPUS_PER_NODE))


def _gpu_here(layout: Layout) -> Gpu | None:
    import torch

    return gpu_called(torch.cuda.get_device_name(0)) if layout.device == "cuda" else None


def _overview(facts: dict[str, Any], data: Sequence[str], planner: Planner, layout: Layout) -> Iterator[str]:
    yield f"model       {planner.parameters:,} parameters, {planner.trained:,} of them trainable"
    for number, line in enumerate(data):
        yield f"{'' if number else 'data':12}{line}"
    epochs = "" if facts["epochs"] is None else f", {epochs_in_words(facts['epochs'])}"
    yield f"length      {counted(facts['steps'], 'step')}, up to {facts['tokens']:,} tokens{epochs}"
    yield f"checkpoint  {size_in_words(facts['checkpoint_bytes'])}"
    devices = f"{layout.ranks} {facts['gpu'] or layout.device} of {size_in_words(planner.device_memory)}"
    yield f"devices     {devices}, {layout.precision}"
    if facts["hours"] is not None:
        time = f"{_rounded(facts['hours'])} hours, or {_rounded(facts['gpu_hours'])} GPU-hours"
        time += f", at {facts['mfu'] * 100:.3g}% of the peak"
        if facts["slowdown"] > 1.05:
            cause = "as written, the links, idle GPUs or recomputed activations make a step"
            time += f"\n{'':12}{cause} {facts['slowdown']:.1f} times as long"
    else:
        time = "to estimate the hours, " + ("use bf16 or fp16" if facts["gpu"] else "name a GPU, as in --gpu H100")
    yield f"compute     {facts['flops']:.2e} FLOPs; {time}"
    if layout.device == "cuda" and layout.ranks > 1:
        within, between = (size_in_words(int(size)) for size in facts["traffic"].values())
        yield f"traffic     in a step, each GPU sends {within} within its node and {between} to others"


def _hours(found: Estimate, facts: dict[str, Any]) -> str:
    return _rounded(facts["hours"] * found.slowdown / facts["slowdown"])


def _rounded(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def _notes(recipe: Recipe, absent: AbsentData, planner: Planner) -> Iterator[str]:
    if recipe.phases:
        note = "memory is for the phase that needs most"
        has_own = any(phase.train.micro_batch for phase in recipe.phases)
        yield f"{note}. A phase's own micro_batch replaces train.micro_batch" if has_own else note
    if absent.paths:
        paths = ", ".join(f"{path} ({key})" for key, paths in absent.paths.items() for path in paths)
        unchecked = "the validation data."
        if absent.stands_in:
            unchecked = "the data's format, tokenizer and size, and so the epochs. Every row is taken to be full."
        yield f"there is nothing yet at {paths}.\nNot checked: {unchecked}"
    if planner.guessed_because:
        yield planner.guess_notice
