"""`trainer new recipe`: the starters, and `--model` and `--data`."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
import transformers
import yaml

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import write_rows
from tests.harness.runs import ROOT, TINY, hub_model, records
from trainer_core import Recipe
from trainer_core.cli import main
from trainer_core.cli.new_recipe import STARTERS
from trainer_core.plugins.registry import Registry

CHATS = str(ROOT / "recipes/data/chats.jsonl")
SHIPPED = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml") if path.stem not in STARTERS)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**TINY)).save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    shutil.copy(ROOT / "trainer_core/model/plain_chat.jinja", folder / "chat_template.jinja")
    return str(folder)


@pytest.mark.parametrize("name", STARTERS)
def test_a_starter_fits_the_schema_with_its_optional_keys_too(name):
    assert main(["new", "recipe", name]) == 0
    text, recipe = Path(f"{name}.yaml").read_text(), Recipe.load(f"{name}.yaml")
    Registry().check(recipe)
    assert recipe.data.split == "90,10" and "lr" not in recipe.optimizer.model_fields_set
    jsonschema.validate(yaml.safe_load(text), json.loads(Path("recipe.schema.json").read_text()))
    assert all(map(json.loads, rows := re.findall(r"#   (\{.*)", text))) and rows
    # `valid` is offered in place of `split`.
    Path("all.yaml").write_text(re.sub(r"(?m)^( *)# (?!valid:)([a-z_]+: )", r"\1\2", text))
    fuller = Recipe.load("all.yaml")
    Registry().task(fuller)
    assert "lr" in fuller.optimizer.model_fields_set


@pytest.mark.parametrize(
    "name",
    [name if name in ("lora", "grpo") else pytest.param(name, marks=pytest.mark.exhaustive) for name in STARTERS],
)
def test_a_starter_trains_on_its_sample_data(name, chat_model, capsys):
    own = ["--data", CHATS] if name == "pretrain" else []  # indexing the standard library takes seconds
    assert main(["new", "recipe", name, "--model", chat_model, *own]) == 0
    look, launch = (shlex.split(line, comments=True)[1:] for line in capsys.readouterr().out.splitlines()[-2:])
    extra = {
        "distill": [f"tasks.distill.teacher={chat_model}"],
        "pretrain": ["data.format=text", "data.text_unit=line"],
    }.get(name, [])
    assert main([*look, *extra]) == main([*launch, *extra, "--stop-at", "1", "observers.tensorboard=false"]) == 0
    assert [record["step"] for record in records(f"runs/{name}", "eval")] == [0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", STARTERS)
def test_a_starter_learns_as_it_is(name):
    assert main(["new", "recipe", name]) == 0
    for model in re.findall(r"(?m)^ +\w+: ((?:HuggingFaceTB|distilbert)/\S+)", Path(f"{name}.yaml").read_text()):
        hub_model(model)
    assert main(["launch", f"{name}.yaml"]) == 0
    first, *_, last = records(f"runs/{name}", "eval")
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_takes_a_model_and_data_as_it_would_overrides(name):
    assert main(["new", "recipe", name, "--model", "some/model", "--data", CHATS]) == 0
    overrides = ["model.path=some/model", f"data.train={CHATS}", "model.chat_template=null"]
    if Recipe.load(file := ROOT / "recipes" / f"{name}.yaml").data.valid:
        overrides += ["data.valid=null", "data.split=90,10"]
    assert Recipe.load(f"{name}.yaml").model_dump() == Recipe.load(file, overrides).model_dump()


@pytest.mark.parametrize(
    "typed", ["a: b #c", "1e-4", "010", "null", 'it\'s "x"', "*é🙂\\", "a\ntask: dpo", "[x]", " x"]
)
def test_what_the_user_typed_stays_one_value(typed):
    shutil.copy(CHATS, typed)
    assert main(["new", "recipe", "sft", "--data", typed]) == 0
    recipe = Recipe.load("sft.yaml")
    assert (recipe.task, recipe.data.train) == ("sft", typed)


def test_a_new_model_takes_the_tokenizer_of_indexed_data(chat_model):
    rows = write_rows(Path("text.jsonl"), [{"text": "abc"}])
    assert main(["index", rows, "--output", "corpus", "--tokenizer", chat_model, "--workers", "1"]) == 0
    assert main(["new", "recipe", "pretrain", "--data", "corpus"]) == 0
    assert Recipe.load("pretrain.yaml").model.tokenizer == chat_model


def test_one_text_file_is_split_into_paragraphs_for_validation():
    Path("book.txt").write_text("".join(f"Paragraph {number}. " * 20 + "\n\n" for number in range(20)))
    assert main(["new", "recipe", "pretrain", "--data", "book.txt"]) == 0
    assert len(Registry().task(Recipe.load("pretrain.yaml")).datasets().valid) > 0


def test_the_reward_function_grades_text_and_chats_and_is_never_overwritten(capsys):
    assert main(["new", "recipe", "grpo", "--data", CHATS]) == 0
    assert Recipe.load("grpo.yaml").tasks["grpo"]["max_new_tokens"] == 256
    exec(Path("rewards.py").read_text(), found := {})
    answers = ["9.", "3 + 1,197 = 1,200", [{"role": "assistant", "content": "Lima."}], "90", ""]
    assert found["correct"](answers, answer=[9, "so #### 1200", "lima", "9", "9"]) == [1, 1, 1, 0, 0]
    Path("grpo.yaml").unlink()
    Path("rewards.py").write_text("mine")
    assert main(["new", "recipe", "grpo"]) == 0
    assert Path("rewards.py").read_text() == "mine" and "rewards.py was already here" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("recipe", r"Starters:\n  pretrain +Pretrain a language model.*\n  qlora +Fine.*\n  t5_reward +A T5"),
        ("recipe lroa", r"did you mean q?lora\?.*Complete examples"),
        ("recipe sft --data openai/gsm8k", "--data: .*hf:openai/gsm8k:train"),
        ("recipe pretrain --data openai/gsm8k", "--data: .*as in hf:openai/gsm8k:train"),
        ("recipe grpo --data nowhere.jsonl", "--data: nowhere.jsonl is not a file"),
        ("recipe sft --model ./nowhere", "--model: there is no folder nowhere"),
        ("recipe sft --model=", "--model: is empty"),
        ("backend mine --model x", "are for `trainer new recipe`"),
        ("task mine --data x", "are for `trainer new recipe`"),
        ("task", "give the task a name"),
    ],
)
def test_mistakes_are_explained_and_nothing_is_written(words, message, capsys):
    assert main(["new", *words.split()]) == 2
    assert re.search(message, capsys.readouterr().err, re.DOTALL) and not list(Path().iterdir())
