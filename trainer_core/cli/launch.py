"""`trainer launch`: train, or continue a run."""

import argparse
import gc
from pathlib import Path

from trainer_core.cli.arguments import add_recipe, env_override, load_recipe
from trainer_core.errors import UserError

SUMMARY = "Train from a recipe, or continue its run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--env", metavar="NAME", help="the engine: pytorch, bmtrain, deepspeed or a plugin's")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks on this machine (default: its GPUs, or 1)")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="finish this step, save and stop")
    parser.add_argument("--stop-after", metavar="3h50m", help="save and stop after this long")
    parser.add_argument("--fresh", action="store_true", help="move the earlier run aside and start again")
    parser.add_argument(
        "--from", dest="start_from", metavar="CHECKPOINT", help="branch from a checkpoint, or go back to it"
    )
    parser.add_argument(
        "--allow-change", action="append", default=[], metavar="KEY", help="continue although this key has changed"
    )
    nodes = parser.add_argument_group("several machines")
    nodes.add_argument("--nnodes", metavar="N|MIN:MAX", help="machines in the job; a range makes it elastic")
    nodes.add_argument("--node-rank", type=int, metavar="R", help="this machine's number, from 0")
    nodes.add_argument(
        "--rendezvous", metavar="HOST:PORT", help="node 0's address and a free port; if elastic, this node's"
    )
    nodes.add_argument("--hostfile", type=Path, metavar="FILE", help="start a node on each listed host, over ssh")
    nodes.add_argument("--min-nodes", type=int, metavar="N", help="with --hostfile: go on while this many hosts live")
    nodes.add_argument("--max-restarts", type=int, default=0, metavar="N", help="continue after a rank or node dies")
    nodes.add_argument("--follow-stdin", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    gc.set_threshold(100_000)  # by default, a fifth of the start goes on searching new imports for garbage
    from trainer_core.jobs.trainer import EnvTrainer
    from trainer_core.launch import hostfile

    recipe = load_recipe(args, env_override(args))
    if args.follow_stdin:
        hostfile.follow_stdin()
    elif args.hostfile:
        if args.nnodes is not None or args.node_rank is not None:
            raise UserError("--hostfile numbers the nodes itself; leave out --nnodes and --node-rank")
        for host, slots in hostfile.read_hosts(args.hostfile):
            if args.nproc is not None and slots not in (None, args.nproc):
                raise UserError(f"--nproc is {args.nproc}, and {args.hostfile} gives {host} {slots} slots; keep one")
        return hostfile.run_on_hosts(args.hostfile, args.words, args.rendezvous, least=args.min_nodes)
    elif args.min_nodes is not None:
        raise UserError("--min-nodes goes with --hostfile; otherwise write --nnodes MIN:MAX")
    trainer = EnvTrainer(
        recipe,
        nproc=args.nproc,
        nnodes="1" if args.nnodes is None else args.nnodes,
        node_rank=args.node_rank or 0,
        rendezvous=args.rendezvous,
        max_restarts=args.max_restarts,
    )
    result = trainer.fit(
        stop_at=args.stop_at,
        stop_after=args.stop_after,
        fresh=args.fresh,
        start_from=args.start_from,
        allow_change=args.allow_change,
    )
    return 128 + result.signal if result.signal else 0
