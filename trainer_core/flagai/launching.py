"""Starts the ranks of a script that launches itself, as its flags say."""

import sys
from pathlib import Path

import torch

from trainer_core.errors import Problem, UserError
from trainer_core.flagai import args, ranks
from trainer_core.launch.forking import warm_up
from trainer_core.launch.hostfile import read_hosts, run_on_hosts
from trainer_core.launch.topology import Topology
from trainer_core.recipe.convert.flagai_flags import Flags
from trainer_core.recipe.convert.flagai_training import is_changed


def launch_script(flags: Flags) -> None:
    script = Path(flags.training_script if is_changed(flags, "training_script") else sys.argv[0])
    if not script.is_file():
        raise UserError(Problem(f"there is no file {script}; set it to __file__", "training_script"))
    is_this_one = Path(sys.argv[0]).resolve() == script.resolve()
    command = [str(script), *(sys.argv[1:] if is_this_one else args.command_line_of(flags))]
    if flags.num_nodes > 1:
        path = Path(flags.hostfile or "hostfile")
        hosts = read_hosts(path)
        if (listed := len(hosts)) != flags.num_nodes:
            raise UserError(Problem(f"is {flags.num_nodes}, and {path} lists {listed}; make them agree", "num_nodes"))
        first = flags.master_ip if is_changed(flags, "master_ip") else hosts[0][0].rpartition("@")[2]
        arguments = [f"--nproc={flags.num_gpus}", *command]
        status = run_on_hosts(path, arguments, f"{first}:{flags.master_port}", program=["trainer_core.flagai"])
    else:
        if not torch.cuda.is_available():
            warm_up(())
        status = ranks.run_on_this_node(command, Topology(nproc=flags.num_gpus))
    if status:
        raise SystemExit(status)
