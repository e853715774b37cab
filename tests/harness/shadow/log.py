"""What the stand-in has seen, and which line of which program did it."""

import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

_LIBRARIES = (sysconfig.get_path("purelib"), *torch.__path__, str(Path(__file__).parents[3] / ".offline-kit"))
_PLUMBING = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent), "<", sysconfig.get_path("stdlib"))


@dataclass
class Log:
    own_waits: Counter = field(default_factory=Counter)
    library_waits: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    collectives: Counter = field(default_factory=Counter)
    """By operation and type."""
    kernels: Counter = field(default_factory=Counter)
    fp32_products: Counter = field(default_factory=Counter)
    """The large ones, by place."""


log = Log()
drains = 0
"""How often the host has waited for all that the device was given."""


def take():
    """What has been seen since the last call."""
    seen = Log(**vars(log))
    vars(log).update(vars(Log()))
    return seen


def note_wait(drained=True):
    global drains
    drains += drained
    place = _caller()
    (log.library_waits if place.startswith(_LIBRARIES) else log.own_waits)[place] += 1


def note_fault(what):
    log.faults[f"{what} at {_caller()}"] += 1


def note_fp32_product():
    log.fp32_products[_caller()] += 1


def _caller():
    frame = sys._getframe()
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        if frame.f_code.co_name == "_engine_run_backward" and not _is_making_a_gradient():
            break  # DDP's own work, for which no line of Python answers
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_making_a_gradient():
    return type(torch._C._current_autograd_node()).__name__ not in ("NoneType", "AccumulateGrad")


def _is_plumbing(file):
    return file.startswith(_PLUMBING[:3]) or (file.startswith(_PLUMBING) and not file.startswith(_LIBRARIES))
