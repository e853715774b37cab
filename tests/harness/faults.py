"""A plugin that makes a run go wrong, as the JSON in the variable TEST_FAULT says."""

import json
import os
import signal
import time
from pathlib import Path

import torch

from trainer_core import hookimpl


@hookimpl
def trainer_model_built(model, recipe):
    """`{"rank": R, "passes": [N, ...], "do": ACTION}` acts in those forward passes of this launch, counted from 1."""
    fault, count = json.loads(os.environ.get("TEST_FAULT", "{}")), iter(range(1, 10**9))
    mark = Path(recipe.run_dir).with_name("fault-happened")

    def act(module, inputs, output):
        time.sleep(fault.get("pause", 0))
        if next(count) not in fault.get("passes", ()) or int(os.environ.get("RANK", 0)) != fault.get("rank", 0):
            return
        if fault.get("once") and mark.exists():
            return
        mark.touch()
        match fault["do"]:
            case "raise":
                raise ValueError("a fault made by the test")
            case "hang":
                hang_in_a_named_place()
            case "nan":
                output.logits = output.logits * float("nan")
            case "overflow":
                output.logits.register_hook(lambda gradient: gradient * 1e30 * 1e30)
            case "flip":
                model.model.norm.weight.register_hook(flip_an_exponent_bit_once())
            case name:
                os.kill(os.getpid(), signal.Signals[name])

    model.register_forward_hook(act)


def hang_in_a_named_place():
    time.sleep(1000)


def flip_an_exponent_bit_once():
    flips = iter([1 << 23])

    def flip(gradient):
        gradient = gradient.clone()
        gradient.view(torch.int32)[3] ^= next(flips, 0)
        return gradient

    return flip
