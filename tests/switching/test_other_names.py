"""Other trainers' names for recipe keys and for datasets are refused with ours."""

from pathlib import Path

import pytest

from tests.harness.runs import ROOT
from trainer_core import Recipe
from trainer_core.cli import main
from trainer_core.jobs.trainer import known_keys
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.explain import dotted_keys
from trainer_core.recipe.foreign_keys import EQUIVALENTS

SFT, PRETRAIN = (str(ROOT / "recipes" / f"{name}.yaml") for name in ("mistral_finetune", "llama_pretrain"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(list(words)) == 2
        return capsys.readouterr().err

    return run


def test_every_key_that_is_pointed_to_exists():
    registry, keys = Registry(), set(dotted_keys(Recipe))
    for kind in ("tasks", "backends"):
        for name in registry.names(kind):
            keys.update(dotted_keys(registry.find(kind, name, kind).Options, f"{kind}.{name}"))
    assert {one.ours for one in EQUIVALENTS} - {None} <= keys
    names = [name for one in EQUIVALENTS for name in one.theirs.split()]
    assert len(names) == len(set(names))
    words = {word.strip(".,;:") for one in EQUIVALENTS for word in one.difference.split()}
    assert {word for word in words if "." in word and word.partition(".")[0] in Recipe.model_fields} <= keys


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.max_length=512", "data.max_length: unknown key; use data.seq_len\n"),
        ("cutoff_len=512", "use data.seq_len\n"),
        ("model.max_seq_length=512", "use data.seq_len\n"),
        ("train.learning_rate=1e-4", "use optimizer.lr\n"),
        ("train.max_steps=9", "use train.steps\n"),
        ("train.batch_size=4", "use train.global_batch (the batch size of one step over all devices"),
        ("gradient_accumulation_steps=4", "use train.global_batch (set it to the batch size per device, times"),
        ("schedule.warmup_ratio=0.03", "write 0.03 as 3%"),
        ("model.lora.r=8", "use model.lora.rank\n"),
        ("eval.steps=8", "use eval.every\n"),
        ("tasks.sft.packing=true", "use data.pack\n"),
        ("tasks.num_generations=4", "use tasks.grpo.group\n"),
        ("phases=[{after: 1, data: {max_length: 8}}]", "use data.seq_len\n"),
        ("resume_from_checkpoint=true", "remove it, because launching a recipe again resumes its run"),
        ("training_args.learning_rate=1", "(inside it, learning_rate is optimizer.lr)"),
        ("optimizer=adamw_torch", "did you mean optimizer.name?"),
        ("train.lr=1e-4", "train.lr: unknown key; did you mean optimizer.lr?"),
        ("tasks.sft.lr=1e-4", "did you mean optimizer.lr?"),
        ("data.fields={Question: prompt}", "your column second, as in prompt: Question"),
        ("global_batch=4", "did you mean train.global_batch?"),
    ],
)
def test_a_key_points_to_ours(override, message, refusal):
    assert message in refusal("launch", SFT, override)


def test_a_key_in_a_file_or_a_flag_points_to_ours(refusal, capsys):
    Path("mine.yaml").write_text(f"extends: {SFT}\nbase_model: x\ntrain:\n  num_train_epochs: 2\n")
    said = refusal("launch", "mine.yaml")
    assert "mine.yaml:2: base_model: unknown key; use model.path" in said
    assert "mine.yaml:4: train.num_train_epochs: unknown key; use train.epochs" in said
    with pytest.raises(SystemExit):
        main(["launch", SFT, "--learning-rate", "1e-4"])
    assert "for learning_rate, use optimizer.lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tool", "text"),
    [("Axolotl", "base_model: x\nsequence_len: 8\n"), ("LLaMA-Factory", "model_name_or_path: x\nstage: sft\n")],
)
def test_a_whole_config_points_to_convert(tool, text, refusal):
    Path("my config.yml").write_text(text)
    said = refusal("launch", "my config.yml")
    assert f"a config for {tool}" in said and "trainer convert 'my config.yml' > 'my config_recipe.yaml'" in said


@pytest.mark.parametrize(
    "override",
    [
        "data.train=openai/gsm8k",
        "data.valid=openai/gsm8k",
        "data.train=[{path: openai/gsm8k}]",
        "phases=[{after: 1, data: {train: openai/gsm8k}}]",
        "data.train=https://huggingface.co/datasets/openai/gsm8k/viewer/main",
        "data.train=hf://datasets/openai/gsm8k",
    ],
)
def test_a_hub_name_points_to_hf(override, refusal):
    assert "as in hf:openai/gsm8k:train" in refusal("launch", SFT, "data.split=100", override)
    assert "as in hf:openai/gsm8k:train" in refusal("launch", PRETRAIN, "data.split=100", override)


def test_other_forms_of_a_hub_name(refusal):
    assert "as in hf:openai/gsm8k:train" in refusal("plan", SFT, "data.train=https://hf.co/datasets/openai/gsm8k")
    assert "write hf:openai/gsm8k:main:train." in refusal("launch", SFT, "data.train=openai/gsm8k:main:train")
    assert "as in hf:openai/gsm8k:train" in refusal("index", "openai/gsm8k", "--output", "x", "--tokenizer", "bytes")


@pytest.mark.parametrize("path", ["mine/rows", "data/web", "other/rows.jsonl", "./other/rows", "a/b/c"])
def test_a_missing_local_path_is_not_taken_for_a_hub_name(path, refusal):
    Path("mine").mkdir()
    assert "is not a file" in (said := refusal("launch", SFT, f"data.train={path}")) and "hub" not in said.split()


def test_an_unknown_option_of_a_task_is_reported_once(refusal):
    assert refusal("launch", SFT, "task=dpo", "tasks.dpo.loss_type=ipo").count("tasks.dpo.loss_type") == 1


def test_other_trainers_ways_to_start_and_resume_point_to_ours(capsys):
    assert main(["train", "recipe.yaml"]) == 2
    with pytest.raises(SystemExit):
        main(["launch", "recipe.yaml", "--resume"])
    shown = capsys.readouterr().err
    assert "use `trainer launch RECIPE`" in shown and "launching the same recipe again resumes" in shown


def test_allow_change_takes_a_list_with_commas():
    assert known_keys(["data.seq_len,optimizer.lr", "seed"]) == ("data.seq_len", "optimizer.lr", "seed")
