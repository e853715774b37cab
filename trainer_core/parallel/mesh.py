"""The named axes along which a job's ranks divide its work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """How a job's ranks are divided among data, context, tensor and expert parallelism.

    The same ranks have three views, each with named axes. The last axis of a view joins neighbouring ranks.

    - `rows` has the axes `data`, `context` and `tensor`, and says which ranks work on the same rows.
    - `weights` has `copy`, `shard` and `tensor`, and says which hold parts of one copy of the weights.
    - `experts` has `copy`, `shard` and `expert`, and says the same of the experts' weights.
    """

    ranks: int
    """The number of ranks in the job."""
    span: int = 1
    """How many neighbouring ranks hold one copy of the model between them."""
    context: int = 1
    """How many ranks divide each row's positions."""
    tensor: int = 1
    """How many ranks divide each layer's matrices."""
    expert: int = 1
    """How many ranks divide each layer's experts."""

    def axes(self, view: str) -> dict[str, int]:
        """Returns the size of each axis of a view, in order."""
        if view == "rows":
            return {"data": self.ranks // (self.context * self.tensor), "context": self.context, "tensor": self.tensor}
        name, inner = {"weights": ("tensor", self.tensor), "experts": ("expert", self.expert)}[view]
        return {"copy": self.ranks // self.span, "shard": self.span // inner, name: inner}

    def device_mesh(self, view: str, device_type: str) -> Any:
        """Creates a view as a torch `DeviceMesh`, with its process groups. Every rank must call it together.

        An axis of size 1 is left out, except for `shard`, because it would take a process group for each rank.
        """
        from torch.distributed.device_mesh import init_device_mesh

        axes = {name: size for name, size in self.axes(view).items() if size > 1 or name == "shard"}
        return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
