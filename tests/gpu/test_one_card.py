"""4-bit experts, offloaded activations and 8-bit AdamW on a GPU."""

import pytest

from tests.core.test_adamw_8bit import EIGHT_BITS, WIDE, as_transformers_trains
from tests.core.test_exact import DROPPING, assert_a_tour_equals_one_rank
from tests.finetuning.support import Job, write_rows
from tests.finetuning.test_quantized_experts import adapted
from tests.gpu.test_exact import TOUR
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny
from tests.shadow.test_one_card import DENSE, OFFLOAD, QLORA, assert_offloading_changes_no_bit
from trainer_core import EnvTrainer, Recipe
from trainer_core.estimate import planner
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry

pytestmark = pytest.mark.gpu


def with_rows_of(length, folder, config, **keys):
    job = Job(folder, "sft", config, device="cuda", data={"seq_len": length, "split": "100"}, **keys)
    write_rows(folder / "rows.jsonl", [{"prompt": prompt, "response": "b" * (length - 2)} for prompt in "abcd"])
    return job


@pytest.mark.parametrize("on_experts", [False, True])
def test_four_bit_experts_equal_the_expanded_model(tmp_path, on_experts):
    pytest.importorskip("bitsandbytes")
    job = Job(tmp_path, "sft", FAMILIES["Qwen3 MoE"], device="cuda", train={"precision": "fp32"})
    model = adapted(job, on_experts)
    for number, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "ddp"), 1):
        found = job.fit(stop_at=2 * number, **layout_keys(layout))
    job.assert_equals_plain_loop(model, found)


@pytest.mark.parametrize("layout", ["ddp", "bmtrain3"])
def test_offloading_changes_no_bit(tmp_path, layout):
    """An exact run, since a GPU's attention otherwise differs from itself. A race between streams would show here."""
    train = {"steps": 4, "global_batch": 2, "micro_batch": 1, "precision": "bf16", "exact": True}
    job = with_rows_of(20_000, tmp_path, DROPPING | {"hidden_size": 512, "num_hidden_layers": 4}, train=train)
    assert_offloading_changes_no_bit(job, layout, lambda values: EnvTrainer(Recipe.load(values), nproc=1).fit())


def test_the_plan_of_long_offloaded_rows_is_within_a_tenth(tmp_path):
    pytest.importorskip("bitsandbytes")
    train = {"steps": 2, "global_batch": 1, "micro_batch": 1, "precision": "bf16", "compile": False}
    config = DENSE | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 16}
    job = with_rows_of(80_000, tmp_path, config, model=QLORA | OFFLOAD, train=train)
    plan = planner.Planner(Recipe.load(job.values), Registry(), Layout("cuda", "bf16", 1, 1)).as_written()
    measured = max(record["peak_memory"] for record in job.fit())
    assert plan.bytes - planner._OVERHEAD["cuda"] == pytest.approx(measured, rel=0.1)


def test_8_bit_adamw_follows_bitsandbytes_across_engines(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny = Tiny(tmp_path, WIDE, device="cuda", optimizer=EIGHT_BITS, train={"precision": "bf16"})
    for number, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "deepspeed2-offload", "ddp"), 1):
        found = tiny.fit(stop_at=4 * number, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(as_transformers_trains), found, "bf16")


def test_an_exact_run_with_8_bit_adamw(tmp_path):
    tiny = Tiny(tmp_path, WIDE, device="cuda", optimizer=EIGHT_BITS, train={"precision": "bf16"})
    assert_a_tour_equals_one_rank(tiny, TOUR, 3)
