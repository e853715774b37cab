"""The optimisations give transformers' own answer, and the plan counts what a run really holds."""

import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tests.core.test_steps import FAMILIES
from tests.finetuning.support import ROWS, task_for
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core import RunError, UserError
from trainer_core.cli import main
from trainer_core.model.kernels import masks, output_layer
from trainer_core.model.kernels.chunk_scores import Scoring, Squash, by_fused_softmax, by_softmax
from trainer_core.model.kernels.chunked_loss import chunked_loss
from trainer_core.model.losses.next_token import next_token_loss, with_places

pytestmark = pytest.mark.usefixtures("as_in_a_run")

MORE_FAMILIES = {
    "cohere": FAMILIES["phi3"],
    "phi": FAMILIES["phi3"],
}  # a scale after the output layer, and a bias in it


def family_model(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(FAMILIES | MORE_FAMILIES)[family], initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config).eval()


def _gradients(model, loss):
    model.zero_grad()
    (loss * 0.01).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_fused_loss_over_packed_rows_equals_each_example_alone(monkeypatch, family):
    monkeypatch.setattr("trainer_core.model.kernels.chunked_loss.rows_in_chunk", lambda *_: 7)
    model, lengths = family_model(family), [[9, 1, 10], [20]]
    output_layer.study_output_layer(model)
    masks.study_masks(model)
    assert output_layer.is_fused(model) and masks.takes_spans(model) == (model.config._attn_implementation == "sdpa")
    ids, labels = torch.randint(0, 257, (2, 2, 20))
    labels[labels % 3 == 0] = -100
    positions = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in lengths])
    ours = next_token_loss(model, with_places({"labels": labels, "input_ids": ids, "position_ids": positions}))
    examples = zip(*(tensor.flatten().split([9, 1, 10, 20]) for tensor in (ids, labels)), strict=True)
    theirs = sum(functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in examples)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(_gradients(model, ours), _gradients(model, theirs))


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "granite", "qwen3"])
def test_long_rows_give_transformers_loss_and_gradient(family):
    model, (ids, labels) = family_model(family), torch.randint(0, 257, (2, 2, 600))
    masks.study_masks(model)
    with torch.profiler.profile() as profiler:
        ours = _gradients(model, loss := next_token_loss(model, with_places({"labels": labels, "input_ids": ids})))
    theirs = functional.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten(), reduction="sum")
    torch.testing.assert_close((loss, ours), (theirs, _gradients(model, theirs)))
    has_window = family == "mistral"
    assert any(event.name.endswith("causal_attention_gradients") for event in profiler.events()) != has_window


@pytest.mark.parametrize(
    ("spread", "level"), [(1, 0), (1, -110), (1, 95), (8, 0), (80, 0)], ids=["small", "low", "high", "wide", "extreme"]
)
@pytest.mark.parametrize("sure", [False, True])
def test_the_chunked_loss_is_exact_for_logits_of_any_size(spread, level, sure):
    torch.manual_seed(0)
    inputs = [torch.randn(50, 16) * spread / 4, torch.randn(300, 16), torch.randn(300) + level]
    exact = [tensor.requires_grad_().double() for tensor in inputs]
    logits = functional.linear(*exact)
    labels = logits.argmax(1) if sure else torch.randint(300, (50,))
    ours = chunked_loss(*inputs, labels, Scoring(Squash()))
    theirs = functional.cross_entropy(logits, labels, reduction="sum")
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for found, expected in zip(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, exact), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("softmax", [by_softmax, by_fused_softmax])
@pytest.mark.parametrize("squash", [Squash(), Squash(0.5, 3.0)])
def test_each_rows_loss_and_its_weighted_gradient(monkeypatch, squash, softmax):
    monkeypatch.setattr("trainer_core.model.kernels.chunked_loss.rows_in_chunk", lambda *_: 7)
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in ((50, 16), (300, 16), 300)]
    labels, shares, logits = torch.randint(300, (50,)), torch.randn(50) * 1e5, functional.linear(*inputs)
    logits = logits if squash.cap is None else 3.0 * torch.tanh(logits * 0.5 / 3.0)
    ours = chunked_loss(*inputs, labels, Scoring(squash, softmax), each=True)
    theirs = functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(ours, theirs)
    for found, expected in zip(*(torch.autograd.grad(one, inputs, shares) for one in (ours, theirs)), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


def test_a_patched_attention_still_gets_its_mask():
    model, (ids, labels) = family_model("llama"), torch.randint(0, 257, (2, 1, 20))
    seen, attention = [], model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, __, given: seen.append(given["attention_mask"]), with_kwargs=True)
    masks.study_masks(model)
    next_token_loss(
        model, with_places({"labels": labels, "input_ids": ids, "position_ids": torch.arange(20)[None] % 10})
    )
    assert seen[0][0, 0].equal(torch.block_diag(*torch.ones(2, 10, 10).tril()).bool())


def test_a_gpu_sees_few_widths_and_little_padding(tmp_path):
    task = task_for(tmp_path, ROWS, seq_len=4000)
    assert task.width_for(1001) == 1001
    task.device_type = "cuda"
    widths = {length: task.width_for(length) for length in range(1, 4001)}
    assert len(set(widths.values())) <= 48 and max(widths.values()) == 4000
    assert all(0 <= width - length < max(16, length / 8) for length, width in widths.items())


def test_a_model_that_does_more_to_its_logits_keeps_its_own_output_layer():
    model = family_model("llama")

    class Masking(type(model)):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits[..., 5] = -1e4
            return output

    model.__class__ = Masking
    output_layer.study_output_layer(model)
    assert not output_layer.is_fused(model)


COMPILED = [("ddp", False), ("fsdp", True), ("deepspeed2", False), ("tp", False), ("bmtrain2", True)]
COMPILED += [(layout, recompute) for layout in ("bmtrain3", "deepspeed3") for recompute in (False, True)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("layout", "recompute"), COMPILED)
def test_compiled_blocks_equal_a_plain_loop(tmp_path, capfd, layout, recompute):
    keys = {
        "model": {"activation_checkpointing": recompute},
        "data": {"seq_len": 520 if layout in ("ddp", "fsdp") else 16},
    }
    tiny = Tiny(tmp_path, train={"compile": True, "hang_timeout": "20m"}, **keys)
    tiny.values["data"]["split"] = "70,30"
    tiny.assert_equals(tiny.plain(), tiny.fit(2, **layout_keys(layout)))
    assert "compiled" in capfd.readouterr().out


def test_a_compiled_run_equals_a_plain_loop(tmp_path, capsys):
    """With batches of one shape and no validation, so that the compiler makes a single pair of graphs."""
    train = {"compile": True, "global_batch": 4, "micro_batch": 4}
    tiny = Tiny(tmp_path, train=train, data={"split": "100"})
    graphs = counters["stats"]["unique_graphs"]
    found, plain = tiny.fit(), tiny.plain()
    assert "compiled" in capsys.readouterr().out and counters["stats"]["unique_graphs"] > graphs
    assert [record["loss"] for record in found] == pytest.approx(plain.losses, abs=1e-5, rel=0)
    assert [record["grad_norm"] for record in found] == pytest.approx(plain.norms, rel=1e-4)


def test_compiling_with_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    tiny = Tiny(tmp_path, train={"steps": 100, "global_batch": 2})
    monkeypatch.setattr("trainer_core.startup.setup.is_worthwhile", lambda *_: True)
    with pytest.raises(UserError, match=r"train.compile: compiling needs g\+\+"):
        tiny.fit(train={"compile": True})
    assert len(tiny.fit(stop_at=1)) == 1


@pytest.mark.parametrize("fault", ["no headers", "the compiler fails"])
def test_auto_goes_on_where_compiling_cannot(tmp_path, monkeypatch, capsys, fault):
    def fail(*_, **__):
        raise OSError("fatal error: omp.h: No such file")

    if fault == "no headers":
        monkeypatch.setattr(
            "trainer_core.model.kernels.compiling.sysconfig", SimpleNamespace(get_path=lambda _: tmp_path)
        )
    else:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail))
    monkeypatch.setattr("trainer_core.startup.setup.is_worthwhile", lambda *_: True)
    tiny, cause = Tiny(tmp_path, train={"steps": 6}), "Python.h" if fault == "no headers" else "omp.h"
    with pytest.raises(UserError if fault == "no headers" else RunError, match=rf"train.compile: .*{cause}"):
        tiny.fit(train={"compile": True})
    tiny.assert_equals(tiny.plain(), tiny.fit())
    assert len(re.findall(rf"not compiled.*{cause}", "".join(capsys.readouterr()))) == 1


def test_every_second_block_recomputed_and_an_automatic_micro_batch(tmp_path):
    tiny = Tiny(tmp_path, model={"activation_checkpointing": 2}, train={"micro_batch": "auto"})
    tiny.assert_equals(tiny.plain(), tiny.fit(log={"profile_steps": [2]}))
    assert "micro_batch: 7" in (tiny.run / "recipe.yaml").read_text()
    trace = json.loads((tiny.run / "logs/trace-step-2-rank-0.json").read_text())
    assert sum(event["name"] == "aten::silu" for event in trace["traceEvents"]) == 3  # two blocks, and one again


def test_running_out_of_memory_names_the_keys(tmp_path, capsys):
    source = "import torch, trainer_core\n@trainer_core.hookimpl\ndef trainer_run_started():\n    torch.empty(2**50)\n"
    (tmp_path / "greedy.py").write_text(source)
    assert main(["launch", Tiny(tmp_path, plugins=[str(tmp_path / "greedy.py")]).file()]) == 1
    assert "lower train.micro_batch" in capsys.readouterr().err


def test_a_plan_for_devices_that_are_not_here(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    config = TINY | sizes | {"num_attention_heads": 32, "num_key_value_heads": 32}
    tiny = Tiny(tmp_path, model={"path": None, "config": config}, data={"seq_len": 2048, "split": "100"})
    capsys.readouterr()
    assert main(["plan", tiny.file(), "train.global_batch=64", "--nproc=8", "--device-memory=80G", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["parameters"], plan["tokens"]) == (6_738_415_616, 20 * 64 * 2048)  # Llama 2 7B
    assert plan["checkpoint_bytes"] == pytest.approx(12 * plan["parameters"], rel=0.01)
    assert plan["memory"] > 16 * plan["parameters"] and plan["recommended"]["options"]["strategy"] == "fsdp"
    assert not tiny.run.exists()
