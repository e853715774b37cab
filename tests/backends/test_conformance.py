"""The built-in backends pass the kit that third parties get. `make test` runs the whole kit on one layout of each
engine, and each other layout in one precision."""

import pytest

from tests.harness.layouts import LAYOUTS
from tests.harness.runs import ROOT
from trainer_core.conformance import BackendConformance
from trainer_core.conformance.case import TrainingCase

WHOLE_KIT = ("ddp", "bmtrain3", "deepspeed2")

for name, (env, options) in LAYOUTS.items():
    if name not in ("hybrid", "ddp+tp"):  # these need four ranks
        keys = {"env": env, "options": options}
        marks = [] if name in WHOLE_KIT else [pytest.mark.exhaustive]
        globals()[f"Test_{name}"] = type(name, (BackendConformance,), keys | {"pytestmark": marks})
        on_gpu = {"device": "cuda", "pytestmark": [pytest.mark.gpu]}
        globals()[f"TestOnGpu_{name}"] = type(name, (BackendConformance,), keys | on_gpu)


@pytest.mark.exhaustive
class TestExample(BackendConformance):
    env = "zero-redundancy"
    plugins = [str(ROOT / "backends/example/envtrainer_zero_redundancy.py")]


def test_the_example_backend(tmp_path):
    backend = {"env": TestExample.env, "backends": {}, "plugins": TestExample.plugins, "device": "cpu"}
    case = TrainingCase(folder=tmp_path, backend=backend, precision="fp32", global_batch=7, micro_batch=2, steps=6)
    case.assert_matches_reference(case.launch(2), TestExample.env)


def _cases():
    for number, name in enumerate(LAYOUTS):
        for turn, precision in enumerate(("bf16", "fp32", "fp16")):
            quick = () if name not in WHOLE_KIT and number % 3 == turn else pytest.mark.exhaustive
            yield pytest.param(name, precision, 3, 7, 2, 20, marks=quick)
            yield pytest.param(name, precision, 3, 2, 2, 6, marks=pytest.mark.exhaustive)
            yield pytest.param(name, precision, 2, 127, 1, 2, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("layout", "precision", "replicas", "rows", "micro_batch", "steps"), list(_cases()))
def test_uneven_batches(tmp_path, layout, precision, replicas, rows, micro_batch, steps):
    env, options = LAYOUTS[layout]
    ranks = {"tp": 2, "fsdp+tp": 4, "ddp+tp": 4, "hybrid": 4}.get(layout, replicas)
    backend = {"env": env, "backends": {env: options}, "plugins": [], "device": "cpu"}
    settings = {"global_batch": rows, "micro_batch": micro_batch, "steps": steps, "overflow_steps": [2] * (steps > 2)}
    settings |= {"tied": precision != "fp16", "frozen": ["layers.0.mlp"] if precision == "bf16" else []}
    case = TrainingCase(folder=tmp_path, backend=backend, precision=precision, **settings)
    case.assert_matches_reference(case.launch(ranks), layout)
