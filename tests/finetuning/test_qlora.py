"""A 4-bit base, against peft with bitsandbytes."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from tests.finetuning.support import ROWS, Job, held_out, ids_of, write_rows
from tests.harness.layouts import LAYOUTS, layout_keys
from tests.harness.runs import TINY, TOLERANCES, records
from trainer_core import UserError, score_pairs
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of

WIDE = TINY | {"hidden_size": 64, "intermediate_size": 192, "initializer_range": 0.1}
QLORA = {"quantize": "nf4", "lora": {"rank": 4}}
TOUR = [("bmtrain3", 2), ("deepspeed3", 3), ("fsdp", 3), ("ddp", 2)]


WEIGHS = """
import os
from pathlib import Path
from trainer_core.train.saver import Saver

def save(self, progress, save=Saver.save):
    held = sum(part.tensor.nbytes for part in self._engine.weights() if "base_layer" in part.name)
    Path(__file__).with_name(f"held-{self._world.rank}").write_text(str(held))
    save(self, progress)

if "RANK" in os.environ:
    Saver.save = save
"""


def in_four_bits(job):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(job.start, quantization_config=settings, device_map="cpu").train()


@pytest.mark.parametrize(
    ("task", "precision"),
    [
        ("sft", "fp32"),
        *(pytest.param(*one, marks=pytest.mark.exhaustive) for one in (("sft", "bf16"), ("dpo", "fp32"))),
    ],
)
def test_a_run_across_engines_equals_peft_with_bitsandbytes(tmp_path, task, precision, capsys):
    job = Job(tmp_path, task, WIDE, model=QLORA, train={"precision": precision})
    torch.manual_seed(1)
    model = peft.get_peft_model(in_four_bits(job), peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    model.save_pretrained(tmp_path / "adapter")
    job.values["model"]["lora"] = {"adapter": str(tmp_path / "adapter")}
    for number, (layout, ranks) in enumerate(TOUR, 1):
        found = job.fit(ranks, stop_at=2 * number, **layout_keys(layout))
    job.assert_equals_plain_loop(model, found, precision)
    if precision == "fp32":
        capsys.readouterr()
        assert main(["export", str(job.run), "--merge", "--output", str(tmp_path / "merged")]) == 0
        assert "quantised base, which differs by 9." in capsys.readouterr().out
        merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), ids_of("#3# why so")
        torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_every_other_stage_holds_the_same_four_bits(tmp_path):
    job = Job(tmp_path, "sft", WIDE, model=QLORA, train={"precision": "fp16", "steps": 10})
    alone = [record["loss"] for record in job.fit(run_dir=str(tmp_path / "alone"))]
    others = [
        layout for layout in LAYOUTS if layout not in dict(TOUR) and "tensor_parallel" not in str(LAYOUTS[layout])
    ]
    for step, layout in enumerate(others, 1):
        found = [record["loss"] for record in job.fit(2, stop_at=step, **layout_keys(layout))]
    assert found == pytest.approx(alone[: len(others)], abs=TOLERANCES["fp16"][0])


def test_it_is_exact_on_one_two_and_three_ranks_with_blocks_that_end_short(tmp_path):
    odd = TINY | {"hidden_size": 36, "num_attention_heads": 2, "intermediate_size": 51, "attention_bias": True}
    job = Job(tmp_path, "sft", odd, model=QLORA, train={"exact": True, "precision": "fp16", "steps": 4})
    job.fit(2, stop_at=2, env="bmtrain")
    assert bits_of(job.fit(3, **layout_keys("fsdp"))) == bits_of(job.fit(run_dir=str(tmp_path / "alone")))
    assert main(["eval", str(job.run), "--generate", "--max-new-tokens=2"]) == 0


@pytest.mark.exhaustive
def test_a_reward_adapter_scores_as_it_trained(tmp_path):
    job = Job(tmp_path, "reward", WIDE, model=QLORA, train={"steps": 2})
    job.fit()
    chosen = [first for first, _ in score_pairs(job.run / "model", held_out(ROWS))]
    assert sum(chosen) / 6 == pytest.approx(records(job.run, "eval")[-1]["chosen_reward"], abs=1e-5)


def test_the_layers_take_under_a_third_of_bf16(tmp_path):
    from trainer_core import EnvTrainer, Recipe, hookimpl

    held = {}

    class Weighs:
        @hookimpl
        def trainer_before_backward(self, model):
            held.update({name: p.nbytes for name, p in model.named_parameters() if "base_layer" in name})

    job = Job(tmp_path, "sft", WIDE, model=QLORA, train={"steps": 1, "precision": "bf16"})
    EnvTrainer(Recipe.load(job.values), plugins=[Weighs()]).fit()
    weights = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 192)
    assert sum(held.values()) == weights * 4.5 / 8 < 2 * weights / 3


@pytest.mark.parametrize(
    "layout", ["fsdp", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("bmtrain3", "deepspeed3"))]
)
def test_sharding_divides_the_four_bit_layers(tmp_path, layout):
    (tmp_path / "weighs.py").write_text(WEIGHS)
    job = Job(tmp_path, "sft", WIDE, model=QLORA, train={"steps": 1}, plugins=[str(tmp_path / "weighs.py")])
    job.fit(2, **layout_keys(layout))
    held = [int((tmp_path / f"held-{rank}").read_text()) for rank in (0, 1)]
    assert held == pytest.approx([(2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 192) * 4.5 / 8] * 2, rel=0.02)


@pytest.mark.exhaustive
def test_the_plan_puts_a_7b_in_8_gib(tmp_path, capsys):
    job, config = (
        Job(tmp_path, "sft", model={"quantize": "nf4", "lora": {}, "activation_checkpointing": True}),
        LlamaConfig(),
    )
    config.save_pretrained(job.start)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    # Every tensor is the same hole in a sparse file.
    header = {
        name: {"dtype": "BF16", "shape": one.shape, "data_offsets": [0, 2 * one.numel()]}
        for name, one in weights.items()
    }
    with (job.start / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(2**29)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b" * 2000}] * 10)
    (tmp_path / "recipe.yaml").write_text(json.dumps(job.values))
    capsys.readouterr()
    assert (
        main(
            [
                "plan",
                str(tmp_path / "recipe.yaml"),
                "data.seq_len=1024",
                "data.too_long=truncate",
                "train.micro_batch=1",
                "--device-memory=8G",
                "--json",
            ]
        )
        == 0
    )
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] > 6.7e9 and 6.4e9 * 4.5 / 8 < plan["memory"] == plan["recommended"]["bytes"] < 8e9


@pytest.mark.parametrize(
    ("changes", "message"),
    [(layout_keys("tp"), "model.quantize: tensor_parallel"), ({"model": {"lora": None}}, "add model.lora")],
)
def test_what_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Job(tmp_path, "sft", WIDE, model=QLORA).fit(2, **changes)
