"""The ranks of a job, as one of them sees it."""

import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field, replace
from datetime import timedelta
from fractions import Fraction
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from trainer_core.errors import Problem, UserError
from trainer_core.parallel.messages import as_tensor, exchanged, from_tensor, reduced

T = TypeVar("T")
# Hangs are the watchdog's to end: it knows the recipe's limit, and shows the stacks.
NO_TIMEOUT = timedelta(days=7)
_UNIT, _DIGITS = 2**1074, 68  # 32 bits to a digit, from the smallest float to beyond the largest
_MODULUS = 2 ** (32 * _DIGITS)


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that torchrun would set. Set them before NCCL's or gloo's threads start."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return dict(zip(names, map(str, astuple(self)), strict=True))


@dataclass(frozen=True, kw_only=True)
class World:
    """The ranks of a job, as seen from one rank, with collective operations on small Python values.

    Every rank must call the same methods in the same order. They use a separate gloo group on the CPU. For tensors, use
    `torch.distributed`, whose default process group spans the same ranks.
    """

    rank: int
    """This process's rank in the job, counted from 0."""
    size: int
    """The number of ranks in the job."""
    local_rank: int
    """This process's rank on its node, counted from 0."""
    local_size: int
    """The number of ranks on this node."""
    device: torch.device
    """The device on which this rank computes."""
    store: dist.Store
    """The `torch.distributed` key-value store that all ranks share."""
    ranks_per_replica: int = 1
    """How many consecutive ranks work on the same rows. It is above 1 with tensor or context parallelism."""
    _group: Any = field(repr=False)

    @property
    def data_rank(self) -> int:
        """The data-parallel rank, which is the index of this rank's replica."""
        return self.rank // self.ranks_per_replica

    @property
    def data_size(self) -> int:
        """The number of data-parallel replicas."""
        return self.size // self.ranks_per_replica

    def sum(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum of `values` over all ranks, computed in float64."""
        return self._reduced(values, torch.add)

    def max(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise maximum of `values` over all ranks."""
        return self._reduced(values, torch.maximum)

    def sum_over_replicas(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum of `values` over the replicas, counting only the first rank of each."""
        return self.sum([0.0] * len(values) if self.rank % self.ranks_per_replica else values)

    def barrier(self) -> None:
        """Wait until every rank has called this method."""
        self.sum([0.0])

    def gather(self, value: Any) -> list[Any]:
        """Return the list of every rank's `value`, in rank order, on every rank. Values are sent as JSON."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        own = as_tensor(text.ljust(int(self.max([len(text)])[0])))
        rows = list(own.new_empty(self.size, len(own)))
        dist.all_gather(rows, own, group=self._group)
        return list(map(from_tensor, rows))

    def scatter(self, values: Sequence[Any] | None) -> Any:
        """Return this rank's item of the `values` that rank 0 passes, sent as JSON. Other ranks pass None."""
        texts = [json.dumps(value).encode() for value in values or ()]
        if self.size == 1:
            return json.loads(texts[0])
        own = torch.empty(int(self.max([max(map(len, texts), default=0)])[0]), dtype=torch.uint8)
        parts = [as_tensor(text.ljust(len(own))) for text in texts]
        dist.scatter(own, parts or None, src=0, group=self._group)
        return from_tensor(own)

    def _reduced(self, values: Sequence[float], combine: Callable[..., torch.Tensor]) -> list[float]:
        own = torch.tensor(values, dtype=torch.float64)
        return (reduced(own, combine, self._group) if self.size > 1 and len(own) else own).tolist()


def exact_sums(world: World, values: Sequence[Fraction]) -> list[Fraction]:
    """Adds each value up over the ranks in fixed point, where the order does not matter and any float is exact."""
    numbers = (round(value * _UNIT) % _MODULUS for value in values)
    digits = np.frombuffer(b"".join(number.to_bytes(4 * _DIGITS, "little") for number in numbers), "<u4")
    added = np.reshape(world.sum(digits.tolist()), (-1, _DIGITS)).tolist()  # float64 has room for 2^21 ranks' carries
    totals = (sum(int(digit) << 32 * place for place, digit in enumerate(row)) for row in added)
    return [Fraction((total + _MODULUS // 2) % _MODULUS - _MODULUS // 2, _UNIT) for total in totals]


def first_given(world: World, value: Any) -> Any:
    """Returns the value of the lowest rank that gives one other than None, as JSON. Every rank waits for all."""
    text = b"" if value is None else json.dumps(value).encode()
    # One number holds the rank and, below it, the length of that rank's text.
    from_the_end, length = divmod(
        int(world.max([(world.size - world.rank << 32) + len(text) if text else 0])[0]), 2**32
    )
    if not length:
        return None
    shared = as_tensor(text.ljust(length)[:length])
    if world.size > 1:
        dist.broadcast(shared, world.size - from_the_end, group=world._group)
    return from_tensor(shared)


def gather_unless_alike(world: World, value: Any) -> list[Any]:
    """Like `World.gather`, but if all ranks have the same value, it returns only that, and takes far less time."""
    text = json.dumps(value)
    digest = int(hashlib.sha256(text.encode()).hexdigest()[:13], 16)
    highest, lowest = world.max([digest, -digest])
    return [json.loads(text)] if highest == -lowest else world.gather(value)


def exchange(world: World, values: Mapping[int, Any]) -> dict[int, Any]:
    """Sends each value to its rank as JSON, and returns those that came, by their senders in order."""
    return exchanged(values, world._group)


def host_group(world: World) -> Any:
    return world._group


def from_first(world: World, fn: Callable[[], T]) -> T:
    """Run `fn` on rank 0. Every rank gets its result as JSON, or its UserError."""
    result, problems = None, []
    if world.rank == 0:
        try:
            result = fn()
        except UserError as error:
            problems = [asdict(problem) for problem in error.problems]
    shared: T
    shared, problems = first_given(world, None if world.rank else [result, problems])
    if problems:
        raise UserError(*(Problem(**problem) for problem in problems))
    return shared


def from_every_rank(value: Any) -> list[Any]:
    """Gather a picklable value from every rank, in a user's script that has no `World` yet."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def for_another_thread(world: World) -> World:
    return replace(world, _group=_host_group(world.size))


@contextmanager
def joined(info: RankInfo, store: dist.Store, device_type: str) -> Iterator[World]:
    device = torch.device("cpu")
    if device_type == "cuda":
        # A scheduler may show each rank its own GPU alone.
        device = torch.device("cuda", info.local_rank if torch.cuda.device_count() > 1 else 0)
        torch.cuda.set_device(device)
    ours = not dist.is_initialized()
    if ours:
        backend = "nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=info.rank, world_size=info.size, timeout=NO_TIMEOUT)
    try:
        world = World(**asdict(info), device=device, store=store, _group=_host_group(info.size))
        _check_own_gpu(world)
        # Engines and torch's meshes make groups with no way to name a timeout, and NCCL's would be ten minutes.
        with patch.multiple(dist.distributed_c10d, default_pg_timeout=NO_TIMEOUT, default_pg_nccl_timeout=NO_TIMEOUT):
            yield world
    finally:
        # With several ranks the process ends next, and closing a group that has lost a member can block.
        if ours and info.size == 1:
            dist.destroy_process_group()


def _check_own_gpu(world: World) -> None:
    """A rank that sees one GPU cannot tell alone whether a scheduler chose it, or the machine has no other."""
    if world.device.type != "cuda" or world.size == 1:
        return
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    devices = world.gather([host, str(torch.cuda.get_device_properties(world.device).uuid)])
    first_at: dict[tuple[str, str], int] = {}
    for rank, (host, gpu) in enumerate(devices):
        if (first := first_at.setdefault((host, gpu), rank)) != rank:
            raise UserError(
                f"ranks {first} and {rank} are on the same GPU of {host}; start one rank for each GPU, "
                "and check CUDA_VISIBLE_DEVICES"
            )


def _host_group(size: int) -> Any:
    return dist.new_group(backend="gloo", timeout=NO_TIMEOUT) if size > 1 else None
