"""A step means the same everywhere: real pretraining runs against a plain loop."""

import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness.layouts import layout_keys
from tests.harness.runs import FAULTS, TINY, Tiny, hub_model, records, shared_file
from trainer_core import Recipe, RunError, UserError
from trainer_core.cli import main
from trainer_core.data.batches import share_of
from trainer_core.plugins.registry import Registry
from trainer_core.run.schedule import Schedule

EXHAUSTIVE = pytest.mark.exhaustive


def _pretraining_cases():
    for layout, ranks in (("ddp", 1), ("ddp", 2), ("bmtrain3", 2)):
        for precision in ("fp32", "fp16"):
            for tied in (False, True):
                marks = [] if tied == (precision == "fp32") else [EXHAUSTIVE]
                yield pytest.param(layout, ranks, precision, tied, marks=marks)


@pytest.mark.parametrize(("layout", "ranks", "precision", "tied"), list(_pretraining_cases()))
def test_pretraining_equals_a_plain_loop(tmp_path, layout, ranks, precision, tied):
    tiny = Tiny(tmp_path, TINY | {"tie_word_embeddings": tied})
    found = tiny.fit(ranks, train={"precision": precision}, **layout_keys(layout))
    plain = tiny.plain()
    tiny.assert_equals(plain, found, precision)
    assert not any(record["skipped"] for record in found)
    assert (found[-1]["tokens"], found[-1]["label_tokens"]) == (20 * 7 * 16,) * 2
    model = tiny.finished_model()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    # Five rows divide among neither the ranks nor the micro-batches.
    ids = torch.stack([torch.tensor(tiny.rows(1)[row]["input_ids"]) for row in range(5)])
    (valid,) = records(tiny.run, "eval")
    assert valid["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5 if precision == "fp32" else 5e-3)
    assert valid["perplexity"] == pytest.approx(math.exp(valid["loss"]))


_SIZES = {key: TINY[key] for key in TINY if key != "model_type"}
_NO_GROUPS = {key: _SIZES[key] for key in _SIZES if key not in ("num_key_value_heads", "intermediate_size")}
FAMILIES = {
    "llama": _SIZES | {"attention_bias": True, "mlp_bias": True},
    "mistral": _SIZES | {"sliding_window": 5},
    "gpt2": _NO_GROUPS | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gemma2": _SIZES | {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 0.5},
    "qwen3": _SIZES | {"head_dim": 8},
    "granite": _SIZES | {"logits_scaling": 4.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "gpt_neox": _NO_GROUPS | {"intermediate_size": 48},
    "phi3": _SIZES,
    "mixtral": _SIZES | {"num_local_experts": 4},
}
_QUICK = {("gpt2", "bmtrain3"), ("gemma2", "deepspeed3"), ("qwen3", "tp"), ("gpt_neox", "fsdp"), ("granite", "ddp")}


def _family_cases():
    for family in FAMILIES:
        for layout in ("ddp", "fsdp", "tp", "bmtrain3", "deepspeed2", "deepspeed3"):
            if (family, layout) != ("gpt2", "tp"):
                yield pytest.param(family, layout, marks=[] if (family, layout) in _QUICK else [EXHAUSTIVE])


@pytest.mark.parametrize(("family", "layout"), list(_family_cases()))
def test_other_families_with_recomputed_activations(tmp_path, family, layout):
    tiny = Tiny(tmp_path, {"model_type": family, **FAMILIES[family]}, train={"global_batch": 3, "balance_loss": 0})
    found = tiny.fit(2, model={"activation_checkpointing": True}, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(), found)


def test_a_model_that_cannot_be_split_is_refused(tmp_path):
    tiny = Tiny(tmp_path, {"model_type": "gpt2", **FAMILIES["gpt2"]})
    with pytest.raises(UserError, match=r"tensor_parallel: .*plan.*the nearest that works is 1"):
        tiny.fit(2, **layout_keys("tp"))
    assert not tiny.run.exists()


def _decayed(kind, **settings):
    """`kind` with decoupled decay, written out."""

    def make(model):
        optimizer = kind(model.parameters(), 2e-3, **settings)

        def decay(*_):
            for parameter in (p for p in model.parameters() if p.ndim > 1):
                parameter.data *= 1 - 0.1 * optimizer.param_groups[0]["lr"]

        optimizer.register_step_pre_hook(decay)
        return optimizer

    return make


def _adafactor(model):
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0} for p in model.parameters()]
    return torch.optim.Adafactor(groups, 2e-3)


@pytest.mark.parametrize(
    ("keys", "make", "layout"),
    [
        ({"name": "sgd", "args": {"momentum": 0.9}}, _decayed(torch.optim.SGD, momentum=0.9), "bmtrain2"),
        ({"name": "torch.optim.RMSprop", "clip_value": 1e-3}, _decayed(torch.optim.RMSprop), "deepspeed2"),
        ({"name": "adam", "clip_value": 1e-3}, _decayed(torch.optim.Adam, betas=(0.9, 0.95)), "ddp"),
        ({"name": "adafactor"}, _adafactor, "ddp"),
    ],
)
def test_optimizers_by_name_across_a_resume(tmp_path, keys, make, layout):
    tiny = Tiny(tmp_path, optimizer=keys, train={"steps": 10})
    tiny.fit(1 if layout == "ddp" else 2, stop_at=5, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(make, clip_value=keys.get("clip_value")), tiny.fit())


def test_frozen_weights_and_rates_by_pattern(tmp_path):
    def make(model):
        model.model.layers[0].requires_grad_(False)
        groups = [
            {"params": [p], "lr": 2e-4, "weight_decay": 0.5}
            if "norm" in name
            else {"params": [p], "weight_decay": 0.1, "lr": 1e-2 if "embed" in name else 2e-3}
            for name, p in model.named_parameters()
            if p.requires_grad
        ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95))

    rules = [{"match": "*norm*", "lr": "10%", "weight_decay": 0.5}, {"match": "embed_tokens", "lr": 1e-2}]
    tiny = Tiny(tmp_path, model={"freeze": ["layers.0"]}, optimizer={"groups": rules})
    tiny.assert_equals(tiny.plain(make), tiny.fit())


@pytest.mark.parametrize("layout", ["ddp", "bmtrain3"])
def test_an_overflow_on_one_rank_is_skipped_on_all(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("TEST_FAULT", '{"rank": 1, "passes": [5], "do": "overflow"}')
    tiny = Tiny(tmp_path, plugins=[FAULTS], train={"steps": 10, "precision": "fp16", "loss_scale_window": 5})
    found = tiny.fit(2, **layout_keys(layout))
    assert [record["step"] for record in found if record["skipped"]] == [3]
    assert [record["loss_scale"] for record in found] == [1024] * 3 + [512] * 5 + [1024] * 2
    assert found[2]["grad_norm"] is None
    tiny.assert_equals(tiny.plain(skip=[3]), found, "fp16")


def test_a_run_that_only_overflows_stops_with_advice(tmp_path):
    with pytest.raises(RunError, match=r"all 3 steps were skipped.*lower train.loss_scale"):
        Tiny(tmp_path).fit(train={"steps": 3, "precision": "fp16", "loss_scale": 2**40})


def test_bad_steps_in_a_row_stop_the_run_and_can_be_skipped(tmp_path, monkeypatch):
    tiny = Tiny(tmp_path, plugins=[FAULTS], train={"steps": 12, "micro_batch": 7, "max_bad_steps": 3})
    monkeypatch.setenv("TEST_FAULT", '{"passes": [6, 7, 8], "do": "nan"}')
    with pytest.raises(RunError, match=r"not finite in steps 6 to 8.*trainer batch \S+ --step 6"):
        tiny.fit()
    assert [record["loss"] for record in records(tiny.run)][5:] == [None] * 3
    monkeypatch.delenv("TEST_FAULT")
    found = tiny.fit(train={"skip_steps": [6, 7, 8]}, allow_change=["train.skip_steps"])
    tiny.assert_equals(tiny.plain(skip=[6, 7, 8]), found)


def test_a_length_in_epochs_trains_on_its_short_last_batch(tmp_path):
    tiny = Tiny(tmp_path, data={"split": "80,10,10"}, train={"steps": None, "epochs": 1, "global_batch": 32})
    found = tiny.fit()
    tiny.values["train"]["steps"] = 1
    count = len(tiny.rows())
    assert count % 32 and found[-1]["tokens"] == count * 16
    assert len(found) == math.ceil(count / 32)
    tiny.values["train"]["steps"] = len(found)
    rows = tiny.rows()
    assert found[-1]["epoch"] == pytest.approx(1, abs=0.01)
    assert [record["split"] for record in records(tiny.run, "eval")] == ["valid", "test"]
    tiny.fit(run_dir=str(tmp_path / "before"), train={"steps": None}, stop_at=len(found) - 1)
    assert main(["export", str(tmp_path / "before"), "--output", str(tmp_path / "model")]) == 0
    ids = torch.stack([torch.tensor(rows[row]["input_ids"]) for row in range(count // 32 * 32, count)])
    expected = tiny.finished_model(tmp_path / "model")(ids, labels=ids).loss.item()
    assert found[-1]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_length_in_tokens_rounds_up_to_whole_steps(tmp_path):
    found = Tiny(tmp_path).fit(train={"steps": None, "tokens": 2 * 7 * 16 + 1}, log={"every": 2})
    assert [record["step"] for record in found] == [2, 3]


def _rates(total, **section):
    keys = {"task": "pretrain", "model": {"path": "m"}, "data": {"train": "d"}, "train": {"steps": total}}
    schedule = Schedule(Recipe.load(keys | {"optimizer": {"lr": 1.0}, "schedule": section}), total, 4.0)
    return [schedule.rate(step) for step in range(1, total + 1)]


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"name": "constant", "warmup": "1 epoch"}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"name": "linear", "warmup": 2, "min_lr": 0.2}, [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"name": "cosine", "warmup": "50%", "min_lr": "20%"}, [1 / 3, 2 / 3, 1, 0.8, 0.4, 0.2]),
        ({"name": "wsd", "warmup": 0, "decay": 2, "min_lr": 0}, [1, 1, 1, 1, 0.5, 0]),
    ],
)
def test_schedules(section, expected):
    assert _rates(6, **section) == pytest.approx(expected)


@pytest.mark.parametrize(("total", "share"), [(20, 30), (50, 3), (37, 10)])
def test_one_cycle_gives_torchs_rates(total, share):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total, pct_start=share / 100, cycle_momentum=False)
    for rate in _rates(total, name="one_cycle", warmup=f"{share}%"):
        assert rate == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_any_batch_is_shared_out_once_and_in_step():
    generator = random.Random(0)
    for _ in range(300):
        rows, replicas, most = (generator.randint(1, top) for top in (70, 9, 9))
        shares = [share_of(range(5, 5 + rows), replica, replicas, most) for replica in range(replicas)]
        assert [row for share in shares for part in share for row in part] == list(range(5, 5 + rows))
        assert len({len(share) for share in shares}) == 1
        assert max(len(part) for share in shares for part in share) <= most


@EXHAUSTIVE
def test_published_weights_give_transformers_first_loss_on_bmtrain(tmp_path):
    name, text = hub_model("HuggingFaceTB/SmolLM2-135M"), shared_file("data/wikitext2_valid.txt")
    tiny = Tiny(tmp_path, train={"steps": 3, "global_batch": 2}, schedule={"warmup": 0}, optimizer={"lr": 1e-4})
    data = {"train": str(text), "split": "100", "seq_len": 64}
    found = tiny.fit(2, env="bmtrain", model={"path": name, "tokenizer": None}, data=data)
    recipe = tiny.recipe(model={"path": name, "tokenizer": None}, data=data)
    rows = Registry().task(recipe).datasets().train(6, 2023)
    ids = torch.stack([torch.tensor(rows[row]["input_ids"]) for row in range(2)])
    assert AutoTokenizer.from_pretrained(name).decode(ids[0, 2:-2]) in text.read_text()
    logits = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits[:, :-1]
    # Over 49,152 logits, torch's fp32 softmax is itself off by 1.4e-5 on a processor with AVX2 alone.
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), ids[:, 1:].flatten()).item()
    print(f"first loss {found[0]['loss']}, and transformers' {expected}")
    assert len(found) == 3 and found[0]["loss"] == pytest.approx(expected, abs=1e-5)
