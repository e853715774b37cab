"""`trainer launch`: train, or resume a run."""

import argparse
import gc
from pathlib import Path

from trainer_core.cli.arguments import add_engine, add_recipe, env_override, load_recipe
from trainer_core.errors import UserError

SUMMARY = "Train from a recipe, or resume its run if it has already started"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add_engine(parser)
    parser.add_argument(
        "--stop-at",
        type=int,
        metavar="STEP",
        help="save and stop after this step, without changing the schedule (default: train to the end)",
    )
    parser.add_argument(
        "--stop-after",
        metavar="DURATION",
        help="save and stop after this much time, as in 3h50m (default: no time limit)",
    )
    parser.add_argument(
        "--fresh", action="store_true", help="rename the existing run folder to NAME.old, and start again from step 1"
    )
    parser.add_argument(
        "--from",
        dest="start_from",
        metavar="CHECKPOINT",
        help="start a new run from this checkpoint, or roll back to it if it is one of this run's own",
    )
    parser.add_argument(
        "--allow-change",
        action="append",
        default=[],
        metavar="KEY",
        help="resume although this recipe key has changed since the run was saved; separate several keys with commas",
    )
    nodes = parser.add_argument_group("several machines")
    nodes.add_argument(
        "--nnodes",
        metavar="N|MIN:MAX",
        help="the number of machines in the job; a range makes the job elastic (default: 1)",
    )
    nodes.add_argument(
        "--node-rank", type=int, metavar="RANK", help="this machine's number in the job, counting from 0 (default: 0)"
    )
    nodes.add_argument(
        "--rendezvous",
        metavar="HOST:PORT",
        help="node 0's address and a free port, which a fixed --nnodes above 1 requires. In an elastic job, the "
        "address that this node advertises (default: detected)",
    )
    nodes.add_argument(
        "--hostfile", type=Path, metavar="FILE", help="start a node over ssh on each host that this file lists"
    )
    nodes.add_argument(
        "--min-nodes",
        type=int,
        metavar="N",
        help="with --hostfile, make the job elastic, and keep training while at least N hosts are up (default: "
        "every host is needed)",
    )
    nodes.add_argument(
        "--max-restarts",
        type=int,
        default=0,
        metavar="N",
        help="restart from the newest checkpoint up to N times after a rank or node dies (default: 0)",
    )
    nodes.add_argument("--follow-stdin", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    gc.set_threshold(100_000)  # with the default, garbage collection during imports takes a fifth of the start-up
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
