"""Times the real start, steps and saves of rank 0. What the other ranks would send it is made up from their layout."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple
from functools import cache
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.scale.jobs import PER_NODE, Layout
from trainer_backends.pytorch import engine as engines
from trainer_core import api
from trainer_core.launch.job import Job
from trainer_core.launch.signals import StopFlag
from trainer_core.model.weights import drawing, source
from trainer_core.model.weights.slices import places_by_size
from trainer_core.parallel import world as worlds
from trainer_core.plugins.registry import Registry
from trainer_core.run.checkpoints import copies, division
from trainer_core.run.checkpoints.pieces import file_of, region_to_json
from trainer_core.run.start import Start
from trainer_core.startup.defaults import with_defaults
from trainer_core.train import rank as ranks
from trainer_core.train import saver

STEPS, SAVES = 6, 3
MESSAGE_SECONDS = 1e-4
"""What each message that the training thread waits for is taken to cost."""


class Clock:
    """Leaves out the time that is spent on making up the other ranks, or in the engine."""

    def __init__(self) -> None:
        self._left_out, self.messages = 0.0, 0

    def now(self) -> float:
        return time.perf_counter() - self._left_out + self.messages * MESSAGE_SECONDS

    def stopped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began, before = time.perf_counter(), self._left_out
            try:
                return function(*args, **kwargs)
            finally:
                self._left_out = before + time.perf_counter() - began

        return call

    def timed(self, function: Callable[..., Any], found: list[float]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = self.now()
            result = function(*args)
            found.append(self.now() - began)
            return result

        return call


class Others:
    """The other ranks. They have rank 0's numbers, and the slices that their places in the mesh give them."""

    def __init__(self, layout: Layout, clock: Clock) -> None:
        self._layout, self._clock, self._sent = layout, clock, torch.empty(0)
        self.shapes: Mapping[str, tuple[int, ...]] = {}
        self._offers: list[Any] = []
        self._turns = cycle([self._offered, self._replied, self._described])

    def isend(self, tensor: torch.Tensor, *_: Any) -> Any:
        self._sent = tensor
        return self

    def wait(self) -> None:
        pass

    def recv(self, tensor: torch.Tensor, *_: Any) -> None:
        self._clock.messages += 1
        tensor.copy_(self._sent if tensor.dtype == torch.float64 else 0.01)

    def _arriving(self, make: Callable[[], Mapping[int, Any]]) -> dict[int, Any]:
        texts = self._clock.stopped(lambda: {rank: json.dumps(value) for rank, value in make().items()})()
        self._clock.messages += 2 * self._layout.ranks
        return {rank: json.loads(text) for rank, text in texts.items()}

    @cache  # noqa: B019
    def _boxes(self, shape: tuple[int, ...], of_experts: bool) -> list[api.Box]:
        ways, span = self._layout.expert_parallel if of_experts else 1, self._layout.span
        sizes = shape[0] // ways, *shape[1:]
        dimension = engines.Sharded._dimension(None, sizes, span // ways)
        own = [api.Box((rank % ways * sizes[0], *[0] * len(shape[1:])), sizes) for rank in range(span)]
        parts = [engines._part_of(box, dimension, rank // ways, span // ways) for rank, box in enumerate(own)]
        return parts * (self._layout.ranks // span)

    def _of(self, name: str) -> list[api.Box]:
        return self._boxes(self.shapes[name], ".experts." in name)

    def requests(self, _: Any, own: Mapping[int, Any]) -> dict[int, Any]:
        def make() -> dict[int, Any]:
            boxes = {name: self._of(name) for name, _ in own.get(0, ())}
            each = range(self._layout.ranks)
            return {at: [(name, astuple(box[at])) for name, box in boxes.items() if box[at].numel] for at in each}

        return self._arriving(make)

    def dividing(self, _: Any, own: Mapping[int, Any]) -> dict[int, Any]:
        turn = next(self._turns)
        return self._arriving(lambda: turn(own))

    def _everyones(self, offers: list[Any]) -> dict[int, Any]:
        boxes = [self._of(key.rsplit(":", 2)[0]) if shape else None for _, key, shape, *_ in offers]
        return {
            rank: [
                (*one[:4], region_to_json(box[rank])) if box else one for one, box in zip(offers, boxes, strict=True)
            ]
            for rank in range(self._layout.ranks)
        }

    def _offered(self, own: Mapping[int, Any]) -> dict[int, Any]:
        self._offers = list(own.items())
        return self._everyones(own[0])

    def _replied(self, _: Any) -> dict[int, Any]:
        places, replies, self._tensors = places_by_size(self.shapes), {}, {}
        for coordinator, offers in self._offers:
            shapes = {name: self.shapes[name] for name in (key.rsplit(":", 2)[0] for _, key, *_ in offers)}
            tensors, _, theirs = division.coordinate(self._everyones(offers), shapes, places, False, [])
            replies[coordinator], self._tensors[coordinator] = theirs[0], tensors
        return replies

    def _described(self, _: Any) -> dict[int, Any]:
        return self._tensors

    def checksums(self, _: Any, own: Mapping[int, Any]) -> dict[int, Any]:
        return self._arriving(lambda: dict.fromkeys(range(self._layout.ranks), own.get(0, {})))

    def files(self, _: Any, own: Mapping[int, Any]) -> dict[int, Any]:
        entry = next(iter(own[0].values()))
        return self._arriving(lambda: {rank: {file_of(rank): entry} for rank in range(1, self._layout.ranks)} | {**own})


class NoArithmetic(api.CorpusTask):
    """Pretraining's data, with a loss that does not run the model."""

    def loss(self, model: Any, batch: Any) -> api.Output:
        return api.Output(torch.ones(()))


@api.hookimpl
def trainer_register_tasks() -> dict[str, type[api.Task]]:
    return {"no_arithmetic": NoArithmetic}


def host_costs(layout: Layout) -> dict[str, float]:
    torch.set_num_threads(1)
    world, clock = layout.world(), Clock()
    others, drawn, steps, saves, copied, first = Others(layout, clock), [], [], [], [], []
    fill_drawn, copy = clock.timed(drawing.fill_drawn, drawn), saver.host_copy

    def fill(slices: Any, shapes: Any, *more: Any) -> None:
        others.shapes = shapes
        fill_drawn(slices, shapes, *more)

    patches = [
        patch.multiple(dist, isend=others.isend, recv=others.recv),
        patch.multiple(worlds, _host_group=lambda _: dist.group.WORLD),
        patch.multiple(source, fill_drawn=fill),
        patch.multiple(drawing, exchange=others.requests),
        patch.multiple(division, exchange=others.dividing),
        patch.multiple(copies, exchange=others.checksums),
        patch.multiple(saver, exchange=others.files, host_copy=clock.stopped(lambda one: timed_copy(one))),
        patch.multiple(ranks, check_disk_space=lambda *_: None),
        patch.multiple(engines.Sharded, accumulate=lambda engine, loss_of, last: loss_of(engine._model)),
        patch.multiple(engines._TorchEngine, step=clock.stopped(engines._TorchEngine.step)),
    ]

    def timed_copy(tensor: torch.Tensor) -> torch.Tensor:
        began, result = time.perf_counter(), copy(tensor)
        copied.append(time.perf_counter() - began)
        return result

    for one in patches:
        one.start()
    with tempfile.TemporaryDirectory() as folder:
        keys = {"task": "no_arithmetic", "plugins": [__name__], "run_dir": folder, "observers": {"console": False}}
        recipe = with_defaults(recipe := layout.recipe(**keys), Registry(recipe.plugins), Start())
        devices = api.Layout("cpu", "bf16", layout.ranks, PER_NODE)
        with ranks.ready_to_train(Job(recipe=recipe), devices, world, StopFlag()) as rank:
            loop, trainer = rank.loop, rank.loop.trainer

            def step() -> None:
                done = loop.step()
                for callback in loop.callbacks:
                    callback.between_steps(trainer, done)

            for callback in loop.callbacks:
                callback.on_start(trainer)
            clock.timed(step, first)()
            for _ in range(STEPS):
                clock.timed(step, steps)()
            for _ in range(SAVES):
                step()
                with patch.object(saver.threading.Thread, "start"):  # so that the clock sees the training thread alone
                    clock.timed(rank.saver.save, saves)(trainer.progress)
                rank.saver._thread.start()
                rank.saver.wait()
            manifest = rank.folder.checkpoint(trainer.progress.step) / "manifest.json"
            return {
                "fresh weights (s)": sum(drawn),
                "the first step's overhead (s)": first[0],
                "a later step's (ms)": 1e3 * statistics.median(steps),
                "a save's copy (s)": sum(copied) / SAVES,
                "its other time (s)": statistics.median(saves),
                "the manifest (MB)": manifest.size() / 1e6,
            }
