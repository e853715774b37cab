"""Hooks inside a step see whole tensors on every layout, and a run leaves the process as it found it."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.harness.layouts import LAYOUTS, layout_keys
from tests.harness.runs import ROOT, Tiny
from trainer_core import EnvTrainer, UserError, hookimpl

WATCHER = str(ROOT / "tests" / "harness" / "watcher.py")
USUAL = [("ddp", "fp32"), ("fsdp+tp", "fp32"), ("bmtrain3", "fp16"), ("deepspeed1", "fp32"), ("deepspeed3", "fp16")]
OTHERS = [(layout, precision) for layout in LAYOUTS for precision in ("fp32", "fp16")]


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path, train={"steps": 2}, plugins=[WATCHER], observers={"tensorboard": False})


@pytest.mark.parametrize(
    ("layout", "precision"),
    [*USUAL, *(pytest.param(*one, marks=pytest.mark.exhaustive) for one in OTHERS if one not in USUAL)],
)
def test_statistics_are_those_of_the_whole_tensors(tiny, layout, precision):
    ranks = 4 if "+" in layout or layout == "hybrid" else 2 if layout == "tp" else 3
    first, second = tiny.fit(ranks, **layout_keys(layout), train={"precision": precision})
    model = AutoModelForCausalLM.from_pretrained(tiny.folder / "start")
    ids = torch.stack([torch.tensor(tiny.rows()[row]["input_ids"]) for row in range(7)])
    model(ids, labels=ids).loss.backward()
    for name, weight in model.named_parameters():
        for kind, tensor in {"weight": weight.detach().double(), "gradient": weight.grad.double()}.items():
            expected = {
                "count": tensor.numel(),
                "norm": tensor.norm(),
                "mean": tensor.mean(),
                "std": tensor.std(correction=0),
            }
            gap = (1e-4 if precision == "fp32" or kind == "weight" else 1e-2) * tensor.abs().max().item()
            for key, value in (expected | {"min": tensor.min(), "max": tensor.max()}).items():
                assert first[f"{kind}/{name}/{key}"] == pytest.approx(float(value), abs=gap, rel=gap), (kind, name, key)
    norms = [value for key, value in second.items() if key.startswith("gradient/") and key.endswith("/norm")]
    assert torch.tensor(norms).norm().item() == pytest.approx(second["grad_norm"], rel=1e-3)


def test_a_returned_sum_is_trained_on_and_not_logged(tiny, monkeypatch):
    [plain] = tiny.fit(stop_at=1)
    monkeypatch.setenv("TEST_PENALTY", "2")
    [added] = tiny.fit(stop_at=1, fresh=True)
    assert (added["loss"], added["grad_norm"]) == (plain["loss"], pytest.approx(3 * plain["grad_norm"]))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda tensors: tensors.weight("lm_head.weights"), r"did you mean lm_head\.weight"),
        (lambda tensors: tensors.gradient("lm_head.weight"), "ask in trainer_before_update"),
    ],
)
def test_what_cannot_be_read_is_refused(tiny, ask, message):
    class Plugin:
        @hookimpl
        def trainer_before_backward(self, tensors):
            ask(tensors)

    with pytest.raises(UserError, match=message):
        EnvTrainer(tiny.recipe(), plugins=[Plugin()]).fit()


PROGRAM = """
import sys, torch, transformers
import torch.distributed.fsdp, transformers.models.llama.modeling_llama as llama
from transformers import AttentionInterface, AttentionMaskInterface
from trainer_core import EnvTrainer, Recipe

def everything():
    owners = [torch, torch.nn.functional, torch.cuda, torch.distributed, torch.Tensor, torch.nn.Module, torch.nn.Linear]
    owners += [llama, *(value for value in vars(llama).values() if isinstance(value, type))]
    found = {(owner.__name__, key): value for owner in owners for key, value in vars(owner).items() if callable(value)}
    found |= {(kind, key): kind()[key] for kind in (AttentionInterface, AttentionMaskInterface) for key in kind()}
    return found | {"threads": torch.get_num_threads(), "modes": torch._C._len_torch_dispatch_stack()}

before = everything()
for env in ("pytorch", "bmtrain", "deepspeed"):
    EnvTrainer(Recipe.load(sys.argv[1], [f"env={env}", "observers.console=false"])).fit(fresh=True)
    after = everything()
    print("changed", env, [key for key, value in before.items() if after.get(key) != value], file=sys.stderr)
"""


def test_no_patch_outlives_a_run(tiny):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tiny.file()], capture_output=True, text=True)
    found = [line for line in done.stderr.splitlines() if line.startswith("changed")]
    assert found == [f"changed {env} []" for env in ("pytorch", "bmtrain", "deepspeed")], done.stderr
