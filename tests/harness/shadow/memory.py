"""Counts the bytes that are alive on the stand-in. A real kernel's own workspace is not among them."""

import weakref

import pytest
import torch

from tests.harness.shadow.tensors import Operators, _storage, tensors_in


class Counting(Operators):
    def __init__(self):
        super().__init__()
        self.peak, self._most, self._alive = 0, 0, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            for storage in map(_storage, tensors_in(result)):
                if getattr(storage, "on_stand_in", False) and (key := storage._cdata) not in self._alive:
                    self._alive[key] = weakref.ref(storage, lambda _, key=key: self._alive.pop(key))
                    self._most += storage.nbytes()
        if self._most > self.peak:  # it is an upper bound, so that few operators need the whole sum
            self._most = self.held()
            self.peak = max(self.peak, self._most)
        return result

    def held(self):
        return sum(storage.nbytes() for one in list(self._alive.values()) if (storage := one()) is not None)


def peak_of_steps(recipe):
    """Trains in this process, which must hold a stand-in, and returns the most bytes that it held during a step."""
    from tests.harness.shadow import runtime
    from trainer_core import EnvTrainer
    from trainer_core.train.loop import Loop

    peaks, step = [], Loop.step

    def counted_step(*args):
        counting.peak = 0
        taken = step(*args)
        peaks.append(counting.peak)
        return taken

    Loop.step = counted_step
    try:
        with runtime.on_the_stand_in(Counting) as counting:
            EnvTrainer(recipe).fit()
    finally:
        Loop.step = step
    return max(peaks)


def scale_down(tile, patch=None):
    """Shrinks the amounts that are worked on at once, to suit a small model. Without `patch`, it is for good."""
    from trainer_core.model import offloading, tiles
    from trainer_core.model.kernels import chunked_loss
    from trainer_core.optim import adamw_8bit

    patch = patch or pytest.MonkeyPatch()
    patch.setattr(tiles, "TILE", tile)
    patch.setattr(offloading, "_PIECE_BYTES", tile * 96)
    patch.setitem(chunked_loss._LOGITS_AT_ONCE, "cuda", 1)
    patch.setitem(adamw_8bit._AT_ONCE, "cuda", 1 << 16)
