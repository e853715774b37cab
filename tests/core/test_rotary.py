"""Rotary frequencies that follow the length: every example gets what transformers gives it alone."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.finetuning.support import ROWS, Job, write_rows
from tests.harness.families import FAMILIES, tiny_model
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY
from trainer_core import UserError, api
from trainer_core.evaluate.likelihood import likelihoods
from trainer_core.generate.sequences import Sequences

MORE = pytest.mark.exhaustive
SWITCH = 20
_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
_LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": SWITCH, **_FACTORS}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
_SIZES = TINY | {"initializer_range": 0.1, "max_position_embeddings": 64}
LONGROPE = _SIZES | {"model_type": "phi3", "original_max_position_embeddings": SWITCH, "rope_parameters": _LONG}
_BY_LAYER = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": _LONG}
_SCALED = _LONG | {"short_mscale": 1.0, "long_mscale": 1.5}
CONFIGS = {
    "longrope": LONGROPE,
    "dynamic": _SIZES | {"max_position_embeddings": SWITCH, "rope_parameters": _DYNAMIC},
    "by layer": FAMILIES["Gemma 3"]["text_config"]
    | _SIZES
    | {"model_type": "gemma3_text", "rope_parameters": _BY_LAYER},
    "PhiMoE": _SIZES | {"model_type": "phimoe", "num_local_experts": 4, "rope_parameters": _SCALED},
}
LENGTHS = (33, SWITCH, 5, SWITCH + 1, 26)


def model_and_rows(kind):
    torch.manual_seed(0)
    return tiny_model(CONFIGS[kind]).eval(), [torch.randint(1, 256, (length,)) for length in LENGTHS]


def logits_alone(unused, ids):
    """From a copy, since `dynamic` remembers its longest batch."""
    with torch.no_grad():
        return copy.deepcopy(unused)(ids[None], use_cache=False).logits[0]


def _loss_alone(unused, ids):
    return torch.nn.functional.cross_entropy(logits_alone(unused, ids)[:-1], ids[1:], reduction="sum").item()


def _batch(rows):
    labels = [torch.cat([ids[1:], torch.tensor([api.NO_LABEL])]) for ids in rows]
    padded = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": padded(rows, True), "labels": padded(labels, True, api.NO_LABEL)}


@pytest.mark.parametrize("kind", CONFIGS)
def test_padded_rows_and_benchmarks(kind):
    model, rows = model_and_rows(kind)
    expected = [_loss_alone(model, ids) for ids in rows]
    chances = [logits_alone(model, ids)[-1].log_softmax(-1)[7].item() for ids in rows]
    with torch.no_grad():
        for first in (0, 1):  # the second batch is narrower
            for told in ({"lengths": torch.tensor(LENGTHS[first:])}, {}):
                found = api.row_losses(model, api.with_places(_batch(rows[first:]) | told))
                assert found.tolist() == pytest.approx(expected[first:], abs=1e-4)
        found = likelihoods(lambda fn: fn(model), [(ids.tolist(), [[7]]) for ids in rows], torch.device("cpu"))
    assert [row[0][0] for row in found] == pytest.approx(chances, abs=1e-5)


@pytest.mark.parametrize("kind", ["longrope", "dynamic", "by layer"])
def test_packed_rows(kind):
    model, rows = model_and_rows(kind)
    expected = sum(_loss_alone(model, ids) for ids in rows)
    each = [_batch([ids]) | {"position_ids": torch.arange(len(ids))[None]} for ids in rows]
    batch = api.with_places({key: torch.cat([one[key] for one in each], 1) for key in each[0]})
    assert api.next_token_loss(model, batch).item() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("kind", ["longrope", "by layer", "PhiMoE"])
def test_generation_in_a_batch_and_past_the_switch(kind):
    model, _ = model_and_rows(kind)
    unused, rows = copy.deepcopy(model), [torch.randint(1, 256, (length,)) for length in (30, SWITCH - 2, 5)]
    batch = Sequences([ids.tolist() for ids in rows], torch.device("cpu"))
    for step in range(6):
        with torch.no_grad():
            logits = batch.next_logits(model)
        expected = torch.stack([logits_alone(unused, ids)[-1] for ids in rows])
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
        if not step:  # as GRPO's sampler does
            batch.spread(torch.arange(3), 6)
        batch.append(tokens := logits.argmax(-1))
        rows = [torch.cat([ids, token[None]]) for ids, token in zip(rows, tokens, strict=True)]


@pytest.mark.parametrize(
    ("task", "pack", "tour"),
    [
        ("sft", False, [("ddp", 1)]),
        ("dpo", None, [("cp", 2), ("ddp", 1)]),
        pytest.param("sft", False, [("bmtrain3", 2), ("deepspeed3", 2), ("tp", 2), ("fsdp", 3)], marks=MORE),
        pytest.param("sft", True, [("fsdp+cp", 2), ("ddp", 1)], marks=MORE),
    ],
)
def test_a_run_equals_a_loop_over_single_examples(tmp_path, task, pack, tour):
    data = {} if pack is None else {"pack": pack}
    job = Job(tmp_path, task, LONGROPE, train={"steps": 4}, data=data, model={"activation_checkpointing": True})
    for step, (layout, ranks) in enumerate(tour, 1):
        found = job.fit(ranks, stop_at=step if step < len(tour) else None, **layout_keys(layout))
    job.assert_equals_plain_loop(AutoModelForCausalLM.from_pretrained(job.start), found)


def test_a_reward_models_hidden_states():
    model, rows = model_and_rows("longrope")
    hidden = api.hidden_states(model, _batch(rows) | {"lengths": torch.tensor(LENGTHS)})
    for row, ids in zip(hidden, rows, strict=True):
        torch.testing.assert_close(row[: len(ids)], model.model(ids[None]).last_hidden_state[0], atol=1e-5, rtol=0)


@MORE
@pytest.mark.parametrize("task", ["reward", "distill", "kto"])
def test_the_micro_batch_changes_no_other_task(tmp_path, task):
    job = Job(tmp_path, task, LONGROPE, train={"steps": 2})
    if task == "distill":
        torch.manual_seed(1)
        tiny_model(LONGROPE).save_pretrained(tmp_path / "teacher")
        job.values["tasks"] = {"distill": {"teacher": str(tmp_path / "teacher")}}
        job.values["data"]["pack"] = False
    if task == "kto":
        rows = [
            {"prompt": row["prompt"], "response": row["response"], "label": n % 2 == 0} for n, row in enumerate(ROWS)
        ]
        write_rows(tmp_path / "rows.jsonl", rows)
    alone, together = (job.fit(train={"micro_batch": n}, run_dir=str(tmp_path / str(n))) for n in (1, 5))
    for name in ("loss", "grad_norm"):
        assert [one[name] for one in together] == pytest.approx([one[name] for one in alone], rel=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TINY | {"model_type": "doge", "is_moe": True, "num_experts": 16}, "model.config.is_moe: .*other rows"),
        (
            {"model_type": "xlnet", "vocab_size": 257, "d_model": 32, "n_head": 4, "n_layer": 1, "d_inner": 32},
            "model: .*padding included",
        ),
    ],
)
def test_a_model_whose_rows_cannot_be_kept_apart_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        Job(tmp_path, "sft", config, data={"pack": False}).fit()
