"""Moves callbacks' state into a checkpoint and back. A tensor is stored by region, as the weights are."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer_core.errors import RunError
from trainer_core.model.weights.shards import Shard
from trainer_core.model.weights.slices import WEIGHT, Box, Shape, Slice
from trainer_core.parallel.world import World, gather_unless_alike
from trainer_core.plugins.callback import Callback, Trainer
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.reader import CheckpointReader


class SavedSlices:
    """Tensors that a callback saved as a list of slices, which `load_state_dict` receives in place of that list.

    Any part of a tensor can be read, however it was sharded when it was saved. The attribute `shapes` maps the name of
    each saved tensor to its full shape.
    """

    def __init__(self, manifest: Manifest, prefix: str) -> None:
        tensors = manifest.plugin_tensors_under(prefix)
        self._prefix, self._reader = prefix, CheckpointReader(replace(manifest, tensors=tensors))
        self.shapes: dict[str, Shape] = {name: tuple(kinds[WEIGHT]["shape"]) for name, kinds in tensors.items()}

    @torch.no_grad()
    def fill(self, slices: Iterable[Slice]) -> None:
        """Copies the saved values into each slice's tensor, in place.

        Pass the slices that this rank holds now. A slice whose name and full shape are not in `shapes` raises
        `RunError`.
        """
        slices = list(slices)
        self._reader.prefetch(replace(one, kind=WEIGHT) for one in slices if self.shapes.get(one.name) == one.shape)
        for part in slices:
            if self.shapes.get(part.name) != tuple(part.shape):
                raise RunError(
                    f"the checkpoint has no tensor {self._prefix}{part.name} of shape {list(part.shape)}. If that "
                    "weight has only now begun to train, fill just the slices whose names are in the state's `shapes`"
                )
            if part.region.numel:
                part.tensor.copy_(self._reader.read(part.name, WEIGHT, part.region).reshape(part.tensor.shape))

    def read(self, name: str) -> torch.Tensor:
        """Returns the full, unsharded tensor that was saved under `name`, on the CPU."""
        return self._reader.read(name, WEIGHT, Box.whole(self.shapes[name])).reshape(self.shapes[name]).clone()


@dataclass(frozen=True)
class PluginState:
    values: dict[str, dict[str, Any]]
    """The manifest's `plugin_state`."""
    slices: list[Slice]
    """This rank's slices, each named `owner/key/name`."""
    shapes: dict[str, Shape]
    """The full shapes of the tensors of all ranks."""

    def on_host(self) -> "PluginState":
        copies = [replace(part, tensor=part.tensor.detach().to("cpu", copy=True)) for part in self.slices]
        return replace(self, slices=copies)


def collect_state(callbacks: Mapping[str, Callback], world: World) -> PluginState:
    """Collects and checks the callbacks' state. Call it on every rank, with keys such as `callbacks.ema`."""
    values: dict[str, dict[str, Any]] = {}
    slices, faults = [], []
    for owner, callback in callbacks.items():
        if not isinstance(state := callback.state_dict(), Mapping):
            raise RunError(f"{owner}: state_dict() returns {state!r:.80}; return a dictionary")
        for key, value in state.items():
            entry, parts = _stored(value)
            if entry is None or not isinstance(key, str) or "/" in key:
                faults.append(
                    f"{owner}: state_dict()[{key!r}] cannot be saved unchanged. A key must be a string without a "
                    "slash, and a value a tensor, a list of slices, or JSON data (use lists, and strings as keys)"
                )
                continue
            faults += [f"{owner}: state_dict()[{key!r}] {fault}" for fault in _slice_faults(parts)]
            values.setdefault(owner, {})[key] = entry
            slices += [replace(part, name=f"{owner}/{key}/{part.name}", kind=WEIGHT) for part in parts]
    everyones = gather_unless_alike(world, [values, {part.name: part.shape for part in slices}, faults])
    for _, _, theirs in everyones:
        if theirs:
            raise RunError(theirs[0])
    shapes = {name: tuple(shape) for _, theirs, _ in everyones for name, shape in theirs.items()}
    return PluginState(_agreed([theirs for theirs, _, _ in everyones]), slices, shapes)


def _stored(value: Any) -> tuple[dict[str, Any] | None, Sequence[Slice]]:
    if isinstance(value, torch.Tensor):
        return {"type": "tensor"}, [Shard.whole("", value).slice_of(value)]
    if isinstance(value, list) and value and all(isinstance(part, Slice) for part in value):
        return {"type": "slices"}, value
    return ({"type": "json", "value": value} if _is_json(value) else None), []


def _slice_faults(parts: Sequence[Slice]) -> Iterator[str]:
    held = [part for part in parts if part.tensor.numel() or part.region.numel]
    if len({(part.name, part.region) for part in held}) < len(held) or len({part.kind for part in held}) > 1:
        yield "has two tensors under one name, or slices of two kinds. Give each tensor a name or a key of its own"
    for part in held:
        if part.tensor.numel() != part.region.numel:
            yield f"has {part.tensor.numel()} values for a region of {part.region.numel} in {part.name}; give one each"
        if part.tensor.is_complex():
            yield "is complex, which a checkpoint cannot hold; save torch.view_as_real of it"


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _agreed(everyones: Sequence[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Returns the values that all ranks share. It raises if they differ, since a checkpoint stores only one."""
    agreed: dict[str, dict[str, Any]] = {}
    keys = {(name, key) for theirs in everyones for name, entries in theirs.items() for key in entries}
    for owner, key in sorted(keys):
        entries = [theirs.get(owner, {}).get(key) for theirs in everyones]
        if {"type": "slices"} in entries:  # a rank may hold none of them
            entries = [one for one in entries if one != {"type": "json", "value": []}]
        if len({json.dumps(one, sort_keys=True) for one in entries}) > 1:
            raise RunError(
                f"{owner}: state_dict()[{key!r}] differs between the ranks, and a checkpoint holds one value. "
                "Combine the ranks' values with `trainer.world`, or save each rank's part as a slice"
            )
        agreed.setdefault(owner, {})[key] = entries[0]
    return agreed


def start_callbacks(callbacks: Mapping[str, Callback], trainer: Trainer, checkpoint: Manifest | None) -> None:
    for owner, callback in callbacks.items():
        callback.setup(trainer)
        if checkpoint and owner in checkpoint.plugin_state:
            callback.load_state_dict(_saved_state(checkpoint, owner))
        elif checkpoint and callback.state_dict():
            trainer.notice(
                f"the checkpoint has no state for {owner}, so that starts anew after step {trainer.progress.step}"
            )
    for owner in sorted(checkpoint.plugin_state.keys() - callbacks.keys()) if checkpoint else ():
        trainer.notice(f"the recipe no longer has {owner}, so the coming checkpoints will not hold its state")


def _saved_state(manifest: Manifest, owner: str) -> dict[str, Any]:
    state = {}
    for key, entry in manifest.plugin_state[owner].items():
        if entry["type"] == "json":
            state[key] = entry["value"]
        else:
            saved = SavedSlices(manifest, f"{owner}/{key}/")
            state[key] = saved if entry["type"] == "slices" else saved.read("")
    return state
