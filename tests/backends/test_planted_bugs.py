"""A backend that is wrong fails the conformance kit. Each bug is in tests/backends/planted.py."""

import pytest

from tests.harness.runs import ROOT
from trainer_core.conformance.case import TrainingCase
from trainer_core.conformance.engine_checks import CLIP_VALUE, broken_promises

UPDATE = "weights() changes as with torch's AdamW"
SKIPPING = "a step is skipped if, and only if"
NORM = "grad_norm is that of this step's whole gradient"
GRADIENTS = "step_after shows the averaged gradient"
MASTERS = "weights() gives fp32 masters"
START = "weights() starts with the loaded fp32 values"
# Most are tried in bf16, whose tolerances are the widest.
BUGS = {
    "ignores-group-rates": ("bf16", UPDATE),
    "ignores-group-decay": ("bf16", UPDATE),
    "decays-norms-in-half": ("bf16", UPDATE),
    "ignores-betas": ("bf16", UPDATE),
    "ignores-eps": ("bf16", UPDATE),
    "ignores-clip-value": ("bf16", UPDATE),
    "clips-small-gradients-up": ("bf16", UPDATE),
    "zero-rate": ("bf16", UPDATE),
    "reads-the-ceiling-once": ("fp32", SKIPPING),
    "scaled-norm-against-ceiling": ("fp16", SKIPPING),
    "keeps-a-spikes-gradient": ("bf16", NORM),
    "hides-a-spikes-norm": ("fp32", NORM),
    "counts-spikes-as-steps": ("bf16", "state() has torch's step"),
    "shows-local-gradients": ("bf16", GRADIENTS),
    "shows-unscaled-gradients": ("fp16", GRADIENTS),
    "loads-through-bf16": ("bf16", START),
    "rounds-masters-to-fp16": ("fp16", MASTERS),
    "stale-weights": ("bf16", UPDATE),
    "weights-are-the-half-copies": ("fp16", MASTERS),
    "weights-lack-the-embeddings": ("fp32", START),
    "weights-communicates": ("fp32", "weights() does not communicate"),
    "weights-change-regions": ("fp32", "weights() gives the same regions"),
    "gathers-stale-weights": ("bf16", "evaluate_gathered sees the newest weights"),
    "gathers-nothing": ("fp32", "a forward pass in evaluate_gathered needs no other replica"),
    "denies-that-it-is-sharded": ("fp32", "a forward pass in evaluate needs no other replica"),
}
QUICK = [
    "ignores-group-rates",
    "ignores-group-decay",
    "ignores-betas",
    "ignores-clip-value",
    "zero-rate",
    "keeps-a-spikes-gradient",
    "counts-spikes-as-steps",
    "shows-local-gradients",
    "loads-through-bf16",
    "gathers-stale-weights",
]


def planted(folder, precision, *bugs):
    backend = {"env": "planted", "plugins": [str(ROOT / "tests/backends/planted.py")], "device": "cpu"}
    backend["backends"] = {"planted": {"bugs": list(bugs)}}
    return TrainingCase(folder=folder, backend=backend, precision=precision, clip_value=CLIP_VALUE)


@pytest.mark.parametrize(
    "bugs",
    [QUICK, pytest.param([bug for bug in BUGS if bug not in QUICK], marks=pytest.mark.exhaustive)],
    ids=["ten", "the rest"],
)
def test_the_kit_names_each_planted_bug_and_passes_the_backend_without_it(tmp_path, bugs):
    sound = [planted(tmp_path, precision) for precision in sorted({BUGS[bug][0] for bug in bugs})]
    found = broken_promises([*sound, *(planted(tmp_path, BUGS[bug][0], bug) for bug in bugs)], ranks=2)
    assert found[: len(sound)] == [[]] * len(sound)
    broken = dict(zip(bugs, found[len(sound) :], strict=True))
    assert {bug: lines for bug, lines in broken.items() if not any(BUGS[bug][1] in line for line in lines)} == {}
