"""Templates whose turns end with the next role's token, and those of vision-language models."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import Job, shown, task_for, write_rows
from tests.finetuning.test_chat_templates import example_in
from tests.finetuning.test_nothing_dropped import ANSWER, ASK, trained_text, under
from tests.finetuning.test_real_templates import FOLDER, TEMPLATES, chat, in_parts
from trainer_core import UserError, score_pairs
from trainer_core.data.examples.markers import TransformersMarker
from trainer_core.model.tokenizer import files_of

GLM = [name for name in TEMPLATES if name.startswith("glm") and f"{name}_training" in TEMPLATES]
TWO_TURNS = {"messages": [{"role": "system", "content": "s"}, ASK, ANSWER, ASK, ANSWER | {"content": "b"}]}
BY_PARTS = "{% for m in messages %}{{ m.content[0].text }}{{ eos_token }}{% endfor %}"


def tokenizer_with(name):
    tokenizer = AutoTokenizer.from_pretrained(files_of(load_tokenizer("bytes")), split_special_tokens=False)
    tokenizer.add_tokens(under(name)["add_tokens"], special_tokens=True)
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    return tokenizer


def marked_by(tokenizer, row):
    [marked] = TransformersMarker(tokenizer).served(example_in(row), set())
    return marked


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != "glm4moe")) for n in GLM])
def test_glms_tokens_and_masks_are_those_of_trls_rewritten_template(name):
    tokenizer, rewritten = tokenizer_with(name), (FOLDER / f"{name}_training.jinja").read_text()
    ends_in_a_call = chat(True, True) | {"messages": chat(True, True)["messages"][:2]}
    for row in (TWO_TURNS, chat(True, True), ends_in_a_call):
        theirs = tokenizer.apply_chat_template(
            row["messages"], row.get("tools"), chat_template=rewritten, return_assistant_tokens_mask=True
        )
        marked = marked_by(tokenizer, row)
        assert marked.ids.tolist() == theirs["input_ids"]
        assert marked.in_answer.tolist() == theirs["assistant_masks"]


def test_a_turn_that_is_split_off_keeps_its_stop(tmp_path):
    thinking = [ASK, ANSWER | {"reasoning_content": "one"}, ASK, ANSWER | {"reasoning_content": "two"}]
    task = task_for(tmp_path, [{"messages": thinking}], model=under("glm4moe"))
    assert trained_text(task) == [f"\n<think>{word}</think>\na<|user|>" for word in ("one", "two")]
    assert task.tokenizer.decode(task.stop_tokens()) == "<|user|>"


@pytest.mark.parametrize("between", [{"role": "system", "content": "s"}, ANSWER | {"weight": 0}])
def test_a_turn_that_no_stop_follows_is_refused(tmp_path, between):
    with pytest.raises(UserError, match=f"line 1: .*`{between['role']}`, which follows message 2"):
        task_for(tmp_path, [{"messages": [ASK, ANSWER, between, ASK, ANSWER]}], model=under("glm4moe")).datasets()


@pytest.mark.exhaustive
def test_ids_end_the_models_turns_with_the_templates_token(tmp_path):
    ids = tokenizer_with("gemma3").apply_chat_template([ASK, ANSWER])["input_ids"]
    task = task_for(tmp_path, [{"input_ids": ids}], model=under("gemma3"))
    assert task.tokenizer.decode(task.stop_tokens()) == "<end_of_turn>"


@pytest.mark.exhaustive
def test_a_reward_model_scores_a_chat_as_transformers_writes_it(tmp_path):
    job = Job(tmp_path, "reward", model=under("glm4moe"), train={"steps": 1})
    pair = {"prompt": [ASK], "chosen": "a", "rejected": "b"}
    write_rows(tmp_path / "rows.jsonl", [pair] * 10)
    job.fit()
    folder = job.run / "model"
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template([ASK, ANSWER])["input_ids"]
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits.item()
    assert score_pairs(folder, [pair])[0][0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen3_vl", "{}<|im_end|>"),
        ("gemma3", "{}<end_of_turn>"),
        ("gemma4", "{}<turn|>"),
        ("idefics3", " {}<end_of_utterance>"),
        ("smolvlm", " {}<end_of_utterance>"),
        ("llava_next", " {}</s>"),
    ],
)
def test_text_under_a_vision_language_template(name, answer):
    tokenizer = tokenizer_with(name)
    marked = marked_by(tokenizer, TWO_TURNS)
    # Gemma 4's takes both forms, and adds a space to a system message in parts.
    messages = TWO_TURNS["messages"] if name == "gemma4" else in_parts(TWO_TURNS["messages"])
    assert marked.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(marked.ids[marked.in_answer]) == answer.format("a") + answer.format("b")


@pytest.mark.exhaustive
def test_a_processors_template_is_found(tmp_path):
    job = Job(tmp_path, "sft", model={"tokenizer": None}, train={"steps": 1})
    load_tokenizer("bytes").save(job.start)
    (file := job.start / "chat_template.json").write_text(json.dumps({"chat_template": BY_PARTS}))
    chats = write_rows(tmp_path / "rows.jsonl", [{"messages": [ASK, ANSWER]}] * 10)
    job.fit()
    assert AutoTokenizer.from_pretrained(job.run / "model").chat_template == BY_PARTS
    own = {"tokenizer": str(job.start)}
    for model in (own, {"chat_template": str(job.start)}, {"chat_template": str(file)}):
        assert shown(task_for(tmp_path, chats, model=model))[0] == "q$[a$]"
    file.write_text("[]")
    with pytest.raises(UserError, match=r"chat_template\.json is not JSON of the form"):
        task_for(tmp_path, chats, model=own).datasets()
