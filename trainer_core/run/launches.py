"""Statistics of a run's launches: the nodes that joined and left, its goodput, and how often to save."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from trainer_core.files import counted

_LEAST_HOPE = 3600.0
_LEAST_COST = 0.02


def node_events(launches: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    for before, after in pairwise(launches):
        was, now = before.get("nodes", {}), after.get("nodes", {})
        left = counted(len(now), "node")
        for kind, verb, nodes, others in (("lost", "was lost", was, now), ("arrived", "arrived", now, was)):
            for node in nodes.keys() - others.keys() if was and now else ():
                text = f"node {nodes[node]} {verb}, and the run resumed from step {after['step']:,} with {left}"
                yield {"kind": kind, "step": after["step"], "time": after["time"], "node": nodes[node], "text": text}


def kept_share(state: Mapping[str, Any], kept_seconds: float) -> float | None:
    """Returns the goodput: the share of the time from the first launch to the newest checkpoint spent on kept steps."""
    if not (state["launches"] and state.get("saved_at") and kept_seconds):
        return None
    return float(min(kept_seconds / max(state["saved_at"] - state["launches"][0]["time"], 1e-9), 1))


def best_interval(launches: Sequence[Mapping[str, Any]], cost: float) -> float:
    """Returns the seconds between checkpoints by Young's formula, if a save costs `cost` seconds.

    Before the first failure, the mean time between failures is taken to be the run's age, and at least an hour.
    """
    elapsed = time.time() - launches[0]["time"]
    failures = sum(not launch.get("stopped") for launch in launches[:-1])
    return math.sqrt(2 * max(cost, _LEAST_COST) * (elapsed / failures if failures else max(elapsed, _LEAST_HOPE)))
