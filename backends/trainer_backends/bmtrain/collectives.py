"""A replacement for `bmtrain.nccl` that uses torch's process group: gloo on a CPU, and NCCL on GPUs."""
# The names are BMTrain's.

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "prod": dist.ReduceOp.PRODUCT,
}
# torch has renamed these two.
_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_groups: list[list[tuple[dist.Work | None, Callable[[], object]]]] = []
Reduce = Callable[[torch.Tensor, torch.Tensor], Callable[[], object]]
_in_place_of_sum: list[Reduce] = []


@dataclass(frozen=True)
class NCCLCommunicator:
    size: int
    rank: int


def getUniqueId() -> bytes:
    return b"torch"


def commInitRank(unique_id: bytes, world_size: int, rank: int) -> NCCLCommunicator:
    if world_size != dist.get_world_size():
        raise NotImplementedError("BMTrain's own pipeline and tensor parallelism are not supported")
    return NCCLCommunicator(world_size, rank)


def commCount(comm: NCCLCommunicator) -> int:
    return comm.size


def commRank(comm: NCCLCommunicator) -> int:
    return comm.rank


def allReduce(src: Any, dst: Any, op: str, comm: NCCLCommunicator) -> None:
    dist.all_reduce(_tensor(dst).copy_(_tensor(src)), _OPERATIONS[op])


def broadcast(src: Any, dst: Any, root: int, comm: NCCLCommunicator) -> None:
    dist.broadcast(_tensor(dst).copy_(_tensor(src)), root)


def allGather(src: Any, dst: Any, comm: NCCLCommunicator) -> None:
    _finish(_gather(_tensor(dst), _tensor(src), async_op=True))


def reduceScatter(src: Any, dst: Any, op: str, comm: NCCLCommunicator) -> None:
    whole, own = _tensor(src), _tensor(dst)
    if _in_place_of_sum:
        _finish(None, _in_place_of_sum[-1](whole, own))
    elif whole.is_cpu and op == "sum":  # gloo would reduce the full tensor on every rank
        parts = whole.new_empty(comm.size, len(own))
        _finish(dist.all_to_all_single(parts.view(-1), whole, async_op=True), lambda: torch.sum(parts, 0, out=own))
    else:
        _finish(_scatter(own, whole, _OPERATIONS[op], async_op=True))


@contextmanager
def reducing_by(start: Reduce) -> Iterator[None]:
    """Replace reduce-scatter with `start`, which takes its two tensors and returns a function that finishes it."""
    _in_place_of_sum.append(start)
    try:
        yield
    finally:
        _in_place_of_sum.pop()


def send(src: Any, peer: int, comm: NCCLCommunicator) -> None:
    dist.send(_tensor(src), peer)


def recv(dst: Any, peer: int, comm: NCCLCommunicator) -> None:
    dist.recv(_tensor(dst), peer)


def groupStart() -> None:
    _groups.append([])


def groupEnd() -> None:
    for work, then in _groups.pop():
        if work is not None:
            work.wait()
        then()


def _finish(work: Any, then: Callable[[], object] = lambda: None) -> None:
    """Wait for `work`, or defer that to `groupEnd` so that the collectives of a block's buffers overlap."""
    if alone := not _groups:
        groupStart()
    _groups[-1].append((work, then))
    if alone:
        groupEnd()


def _tensor(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=storage.dtype, device=storage.device).set_(storage)
