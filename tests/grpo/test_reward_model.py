"""A reward model is sharded by the engine, and scores as transformers does."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from indexed_data.tokenizer.byte_level import ByteTokenizer
from tests.grpo.support import Grpo
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, records
from trainer_core import Recipe, RunError, UserError
from trainer_core.cli import main
from trainer_core.estimate.planner import Planner
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry

MORE = pytest.mark.exhaustive
JUDGE = TINY | {"initializer_range": 0.2, "num_hidden_layers": 3}
DEBERTA = {"model_type": "deberta-v2", "vocab_size": 257, "hidden_size": 24, "pooler_hidden_size": 24}
DEBERTA |= {"num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 32, "initializer_range": 0.2}
DEBERTA |= {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}


def saved_judge(folder, config=JUDGE, seed=1):
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(**config, num_labels=1)).eval()
    model.save_pretrained(folder)
    ByteTokenizer().save(folder)
    return model


def assert_scored_by(judge, answers):
    expected = [judge(torch.tensor([[*(one["prompt"] + one["answer"]).encode()]])).logits.item() for one in answers]
    assert answers and [one["reward"] for one in answers] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("config", "tour"),
    [
        (JUDGE, ("bmtrain3", "deepspeed3", "fsdp")),
        pytest.param(JUDGE, ("tp", "fsdp+cp", "bmtrain2"), marks=MORE),
        pytest.param(DEBERTA, ("deepspeed3", "bmtrain3", "tp"), marks=MORE),
    ],
)
def test_each_rank_holds_a_part_and_the_scores_are_transformers(tmp_path, config, tour):
    """Of three prompts one rank has two. The one held-out prompt leaves a rank with nothing to score."""
    judge = saved_judge(tmp_path / "judge", config)
    options = {"rewards": str(tmp_path / "judge"), "beta": 0.1}
    job = Grpo(tmp_path, grpo=options, train={"steps": 3}, data={"split": "90,10"}, log={"every": 1})
    job.values |= {"task": "counting", "tasks": {"counting": job.values["tasks"]["grpo"]}}
    job.values |= {"plugins": [str(Path(__file__).with_name("held_parts.py"))]}
    for step, layout in enumerate(tour, 1):
        job.fit(2, stop_at=step, **layout_keys(layout))
        held, whole = [int((tmp_path / f"run-held-{rank}").read_text()) for rank in (0, 1)], judge.num_parameters()
        if layout != "tp":
            assert sum(held) == whole and max(held) < 0.7 * whole
        else:  # which splits the layers alone, and has no plan for DeBERTa
            assert held == [whole] * 2 if config is DEBERTA else max(held) < 0.8 * whole
    assert {one["split"] for one in job.answers()} == {"train", "valid, sampled"}
    assert_scored_by(judge, job.answers())


def test_other_weights_in_its_folder_are_refused_and_another_folder_is_a_change(tmp_path, capsys):
    job = Grpo(tmp_path, grpo={"rewards": str(tmp_path / "judge")}, train={"steps": 3}, log={"every": 1})
    saved_judge(tmp_path / "judge")
    job.fit(stop_at=1)
    retrained = saved_judge(tmp_path / "judge", seed=2)
    with pytest.raises(UserError, match=r"tasks\.grpo\.rewards: the weights in .*judge have changed"):
        job.fit()
    job.fit(stop_at=2, allow_change=["tasks.grpo.rewards"])
    assert_scored_by(retrained, [one for one in job.answers() if one["step"] == 2])
    other = saved_judge(tmp_path / "other" / "judge", seed=3)
    job.fit(allow_change=["tasks.grpo.rewards"], tasks={"grpo": {"rewards": str(tmp_path / "other" / "judge")}})
    assert_scored_by(other, [one for one in job.answers() if one["step"] == 3])
    assert "now holds other weights" not in capsys.readouterr().out
    assert main(["eval", str(job.run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["reward"] == records(job.run, "eval")[-1]["reward"]


@MORE
def test_a_row_that_one_rank_cannot_read_stops_every_rank(tmp_path):
    saved_judge(tmp_path / "judge")
    rows = [{"prompt": [{"role": "user", "content": "why"}]}]
    job = Grpo(tmp_path, rows=rows, grpo={"rewards": str(tmp_path / "judge")}, model={"chat_template": "plain"})
    with pytest.raises(RunError, match=r"cannot read it \(it has no chat template\)"):
        job.fit(2, data={"split": "100"}, train={"global_batch": 3}, **layout_keys("fsdp"))


def test_a_plan_divides_it_among_the_ranks_and_reads_no_weights(tmp_path):
    judge = saved_judge(tmp_path / "judge", JUDGE | {"num_hidden_layers": 40, "intermediate_size": 1000})
    (tmp_path / "judge" / "model.safetensors").unlink()

    def planned(**options):
        recipe = Recipe.load(Grpo(tmp_path, grpo=options, **layout_keys("fsdp")).values)
        return Planner(recipe, Registry(), Layout("cpu", "fp32", 4, 4)).as_written().bytes

    added, whole = planned(rewards=str(tmp_path / "judge")) - planned(), 4 * judge.num_parameters()
    assert whole / 4 <= added < whole / 3  # a quarter, and the two layers that are gathered
