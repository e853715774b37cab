"""Each family that reads images, against a plain transformers loop with its own processor."""

import io
import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.finetuning.support import round_to_nf4
from tests.harness.layouts import layout_keys
from tests.images.support import SEEING, Seeing, answer_of, asked, images_of_row, said, with_frozen_tower
from trainer_core.cli import main

TOUR = [("fsdp", 2), ("bmtrain3", 2), ("deepspeed3", 2), ("ddp", 1)]
GENERATE = {"generate": {"max_new_tokens": 6, "batch_size": 3}}
# In `make test`, each of the four families takes one of the two ways.
ALWAYS = {("SmolVLM", True), ("Qwen3-VL", True), ("Gemma 3", False), ("Gemma 4, large", False)}


def toured(job, tour=TOUR):
    for step, (layout, ranks) in enumerate(tour, 1):
        recomputing = {"activation_checkpointing": step == 2}
        found = job.fit(ranks, stop_at=step if step < len(tour) else None, model=recomputing, **layout_keys(layout))
    return found


def answers_of(job):
    lines = (job.run / "answers.jsonl").read_text().splitlines()
    return [one for one in map(json.loads, lines) if one["step"] == job.values["train"]["steps"]]


def assert_same_logits(job, first, second):
    inputs = job.inputs(asked(3) + said(answer_of(3)))
    torch.testing.assert_close(first(**inputs).logits, second(**inputs).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "trains_tower"),
    [
        pytest.param(family, trains, marks=() if (family, trains) in ALWAYS else pytest.mark.exhaustive)
        for family in SEEING
        for trains in (False, True)
    ],
)
def test_packed_and_mixed_rows_on_each_engine_in_turn(tmp_path, family, trains_tower, capsys, monkeypatch):
    job = Seeing(tmp_path, family, model={"vision": {"train": trains_tower}}, eval=GENERATE)
    rows = [[bool(images_of_row(number)) for number in row] for step in job.steps() for row in step]
    assert not all(map(any, rows)), "a rank must have a micro-batch with no image"
    if family != "Qwen3.5":  # which is not packed
        assert any(any(row[1:]) for row in rows) and any(len(set(row)) == 2 for row in rows), rows
    found, model = toured(job), job.model() if trains_tower else with_frozen_tower(job.model())
    job.assert_equals_plain_loop(model, found)
    exported = job.model(job.run / "model")
    assert_same_logits(job, exported, model)
    before, after = (load_file(folder / "model.safetensors") for folder in (job.start, job.run / "model"))
    tower = [name for name in before if "vis" in name]
    assert tower and all(torch.equal(before[name], after[name]) for name in tower) != trains_tower

    answers = answers_of(job)
    assert [one["answer"] for one in answers] == [job.greedy(exported, number, 6) for number in range(30, 37)]
    assert answers[3]["images"] == [str(tmp_path / "33.png"), str(tmp_path / "134.png")]
    assert answers[3]["prompt"].count("<image>") == 2 and "images" not in answers[1]
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("#30#\n"))
    assert main(["chat", str(job.run), "--image", str(tmp_path / "30.png"), "--max-new-tokens", "6"]) == 0
    assert capsys.readouterr().out == answers[0]["answer"] + "\n"
    assert main(["export", str(job.run), "--output", str(tmp_path / "exported")]) == 0
    assert "logits after an image" in "".join(capsys.readouterr())


@pytest.mark.parametrize("family", ["Gemma 3", pytest.param("Gemma 4, large", marks=pytest.mark.exhaustive)])
def test_an_images_tokens_see_each_other_in_a_packed_row_under_transformers_own_masks(tmp_path, family):
    job = Seeing(tmp_path, family, model={"attention": "eager"}, train={"steps": 2, "micro_batch": 4})
    job.assert_equals_plain_loop(with_frozen_tower(job.model()), job.fit())


@pytest.mark.parametrize(
    ("family", "quantize", "trains_tower"),
    [
        ("Qwen3-VL", "nf4", False),
        *(
            pytest.param(family, None, True, marks=pytest.mark.exhaustive)
            for family in ("SmolVLM", "Gemma 3", "Gemma 4")
        ),
    ],
)
def test_preferences_with_adapters(tmp_path, family, quantize, trains_tower):
    model = {"lora": {"rank": 2}, "quantize": quantize, "vision": {"train": trains_tower}}
    job = Seeing(tmp_path, family, "dpo", model=model, train={"micro_batch": 2})
    job.fit(run_dir=str(tmp_path / "fresh"), train={"steps": 1}, optimizer={"lr": 1e-30})

    def by_peft(folder):
        base = job.model()
        for layer in base.get_decoder().modules() if quantize else ():
            if isinstance(layer, torch.nn.Linear):
                round_to_nf4(layer.weight.data)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)

    plain = by_peft(tmp_path / "fresh/model")
    assert any("vis" in name for name, one in plain.named_parameters() if one.requires_grad) == trains_tower
    job.assert_equals_plain_loop(plain, toured(job, [("deepspeed3", 2), ("bmtrain3", 2), ("ddp", 1)]))
    assert_same_logits(job, by_peft(job.run / "model"), plain)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL", "Gemma 3", "Gemma 4"])
def test_a_reference_with_a_tower_of_its_own(tmp_path, family):
    job = Seeing(tmp_path, family, "dpo", model={"vision": {"train": True}})
    job.assert_equals_plain_loop(job.model(), toured(job))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL", "Gemma 3"])
@pytest.mark.parametrize(
    ("layout", "precision"),
    [("tp", "fp32"), ("ddp", "bf16"), ("fsdp", "bf16"), ("bmtrain2", "bf16"), ("deepspeed2", "bf16")],
)
def test_other_layouts_and_precisions(tmp_path, family, layout, precision):
    job = Seeing(tmp_path, family, model={"vision": {"train": True}}, train={"precision": precision}, eval=GENERATE)
    job.assert_equals_plain_loop(job.model(), job.fit(2, **layout_keys(layout)), precision)


def test_an_exact_run_has_the_same_bits_on_other_engines(tmp_path):
    job = Seeing(tmp_path, "Qwen3-VL", model={"vision": {"train": True}}, train={"exact": True})
    job.fit(run_dir=str(tmp_path / "alone"))
    toured(job, [("fsdp", 2), ("bmtrain3", 2)])
    assert len({(folder / "model/model.safetensors").read_bytes() for folder in (job.run, tmp_path / "alone")}) == 1
