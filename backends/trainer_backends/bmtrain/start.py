"""Starts BMTrain on a process group that is already initialised.

Its `init_distributed` is not called: that changes the environment, the cores, the threads, cuDNN and the random
generators of the whole process, under NCCL's threads and the user's.
"""

from trainer_backends.bmtrain import collectives, host
from trainer_backends.bmtrain.kernels import choose_kernels
from trainer_backends.bmtrain.library import bmt
from trainer_core import api


def start(world: api.World) -> str:
    """Fill in BMTrain's global config, and return a description of the kernels in use."""
    host.use(world.device.type)
    config, everyone = bmt.config, collectives.NCCLCommunicator(world.size, world.rank)
    config.update(rank=world.rank, world_size=world.size, local_size=world.local_size)
    config.update(local_rank=world.local_rank if world.device.index is None else world.device.index)
    config.update(pipe_size=1, pipe_enabled=False, tp_size=1, save_param_to_cpu=True, comm=everyone, zero_comm=everyone)
    config.update({f"{name}_stream": host.cuda.Stream(priority=-1) for name in ("load", "tp_comm", "pp_comm")})
    config.update(calc_stream=host.cuda.current_stream(), barrier_stream=host.cuda.Stream())
    config.update(load_event=host.cuda.Event(), topology=bmt.init.topology(config))
    config.update({f"{group}_rank": config["topology"].get_group_rank(group) for group in ("zero", "tp", "tp_zero")})
    config["initialized"] = True
    return choose_kernels(world.device)
