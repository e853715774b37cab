"""The plugin API: all that a backend, task or observer needs, and all that the built-in backends use.

Importing it does not import torch. See docs/plugins.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer_core.errors import Problem, UserError
from trainer_core.interfaces.backend import Backend, Engine, Layout, Memory, ModelSize, ParameterGroup, Spec, Update
from trainer_core.interfaces.observer import Observer, Record, Result, Run
from trainer_core.interfaces.task import Batch, BatchSize, Datasets, Output, Stretch, Task
from trainer_core.plugins.hooks import API_VERSION, hookimpl
from trainer_core.recipe.options import Options

if TYPE_CHECKING:
    from trainer_core.launch.world import World
    from trainer_core.loop.clipping import clip_gradients
    from trainer_core.models.reference import reference_of
    from trainer_core.models.storage import Caller, materialize
    from trainer_core.state.shards import Shard, load_shards, shard_state
    from trainer_core.state.slices import Box, Flat, Slice
    from trainer_core.state.source import Source

__all__ = [
    "API_VERSION",
    "Backend",
    "Batch",
    "BatchSize",
    "Box",
    "Caller",
    "Datasets",
    "Engine",
    "Flat",
    "Layout",
    "Memory",
    "ModelSize",
    "Observer",
    "Options",
    "Output",
    "ParameterGroup",
    "Problem",
    "Record",
    "Result",
    "Run",
    "Shard",
    "Slice",
    "Source",
    "Spec",
    "Stretch",
    "Task",
    "Update",
    "UserError",
    "World",
    "clip_gradients",
    "hookimpl",
    "load_shards",
    "materialize",
    "reference_of",
    "shard_state",
]

_NEED_TORCH = {
    "launch.world": ("World",),
    "loop.clipping": ("clip_gradients",),
    "models.reference": ("reference_of",),
    "models.storage": ("Caller", "materialize"),
    "state.shards": ("Shard", "load_shards", "shard_state"),
    "state.slices": ("Box", "Flat", "Slice"),
    "state.source": ("Source",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NEED_TORCH.items():
        if name in names:
            return getattr(import_module(f"trainer_core.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
