"""Choosing the device, the precision and the number of ranks."""

from dataclasses import replace

import torch

from trainer_core.errors import Problem, UserError
from trainer_core.launch.topology import Topology
from trainer_core.plugins.backend import Layout
from trainer_core.recipe.schema import Recipe
from trainer_core.startup.gpu_faults import gpu_fault

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def gpu_count() -> int:
    """Refuses GPUs that torch cannot use, since the work would otherwise go to the CPU unnoticed."""
    if fault := gpu_fault():
        on_cpu = "To use the CPU, set device=cpu in a recipe, or CUDA_VISIBLE_DEVICES= (empty) for any command."
        raise UserError(Problem(f"{fault}\n{on_cpu}", "device"))
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_layout(recipe: Recipe, topology: Topology) -> Layout:
    """Assumes that the nodes are alike; the ranks count themselves once they have met."""
    gpus = 0 if recipe.device == "cpu" else gpu_count()
    if recipe.device == "cuda" and not gpus:
        raise UserError(Problem("torch finds no GPU here; check the driver, or set device=cpu", "device"))
    if (given := topology.given_rank) is not None:
        ranks, per_node = int(given["WORLD_SIZE"]), int(given["LOCAL_WORLD_SIZE"])
    else:
        per_node = topology.nproc or gpus or 1
        ranks = per_node * topology.nnodes
    bound_by_scheduler = given is not None and gpus == 1
    if 0 < gpus < per_node and not bound_by_scheduler:
        raise UserError(f"{per_node} ranks need as many GPUs, and this machine has {gpus}; use --nproc {gpus}")
    has_bf16 = not gpus or bool(torch.version.hip) or torch.cuda.get_device_capability(0)[0] >= 8
    precision: str = recipe.train.precision
    if precision == "auto":
        precision = "fp32" if not gpus else "bf16" if has_bf16 else "fp16"
    if precision == "bf16" and not has_bf16:
        raise UserError(Problem(f"a {torch.cuda.get_device_name(0)} has no bf16; use fp16", "train.precision"))
    return Layout("cuda" if gpus else "cpu", precision, ranks, per_node)


def layout_for(recipe: Recipe, layout: Layout) -> Layout:
    """Returns the layout with this recipe's precision, since repeated steps keep their original precision."""
    return layout if recipe.train.precision == "auto" else replace(layout, precision=recipe.train.precision)
