"""The format that a model trains on is stored with it, used by what reads it, and inherited."""

import json
import shutil
import subprocess

import gguf
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.finetuning.support import END, Job, merged, shown, task_for, write_rows
from tests.finetuning.test_gguf import (
    CHATML,
    SHAPE,
    exported,
    free_port,
    llama_cpp,
    needs_llama_cpp,
    served,
    tokenizer_in,
)
from tests.finetuning.test_long_prompts import PLAIN, said, written
from tests.finetuning.test_nothing_dropped import trained_text, under
from tests.finetuning.test_recent_templates import tokenizer_with
from tests.grpo.support import REWARDS
from tests.harness.runs import hub_model
from trainer_core import Recipe, UserError, score_pairs
from trainer_core.cli import main
from trainer_core.export.gguf.modelfile import modelfile
from trainer_core.export.model_card import model_card
from trainer_core.jobs.chat import Conversation
from trainer_core.model.prompt_format import PromptFormat
from trainer_core.plugins.registry import Registry
from trainer_core.run.run_folder import RunFolder
from trainer_core.run.start import Start
from trainer_core.startup.defaults import with_defaults

PAIR, CHAT = {"prompt": "q", "response": "a"}, {"messages": said("q", "a")}
MOODY = "{% if calm %}Calm. {% endif %}" + CHATML
# Each recipe's keys, and the prompt that the message "why" then has.
FORMATS = {
    "bare": ({}, "why"),
    "text": ({"prompt_template": 'Q: "{prompt}"\nA: '}, 'Q: "why"\nA:'),
    "arguments": (
        {"prompt_template": "chat", "template_args": {"calm": True}},
        "Calm. <|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n",
    ),
}


@pytest.fixture(scope="module", params=FORMATS)
def trained(request, tmp_path_factory):
    """A run on a tokenizer that has a chat template, its GGUF export, and the prompt."""
    folder, (data, prompt) = tmp_path_factory.mktemp(request.param), FORMATS[request.param]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_in(folder / "tokenizer", "gpt2"))
    tokenizer = tokenizer.train_new_from_iterator(["so a a a why"] * 9, 380, show_progress=False)
    tokenizer.chat_template = MOODY
    tokenizer.save_pretrained(folder / "tokenizer")
    model = {"tokenizer": str(folder / "tokenizer")}
    job = Job(folder, "sft", SHAPE | {"eos_token_id": 0}, model=model, data=data | {"seq_len": 128}, train={"steps": 1})
    job.fit()
    return job, exported(job, "--format=gguf", "--no-check"), prompt


def test_our_readers_prompt_an_export_as_it_trained(trained, tmp_path):
    job, packed, prompt = trained
    moved = shutil.copytree(job.run / "model", tmp_path / "moved")
    tokenizer = AutoTokenizer.from_pretrained(moved)
    for source in (job.run, moved, job.run / "checkpoints/step-00000001"):
        assert Conversation(source, None, None, False).prompter.ids(said("why")) == tokenizer.encode(prompt)
    template = gguf.GGUFReader(packed / "model.gguf").fields["tokenizer.chat_template"].contents()
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    assert tokenizer.apply_chat_template(said("why"), **options) == prompt
    for_ollama = (packed / "Modelfile").read_text()
    assert all(json.dumps(part) in for_ollama for part in prompt.split("why"))
    assert ("im_start" in for_ollama) == ("im_start" in prompt)
    card = model_card(RunFolder(job.run).newest_manifest(), "name", "transformers", "fp32")
    assert ("with `calm=True`" if "Calm" in prompt else "as plain text with no chat template") in card


@needs_llama_cpp
def test_llama_cpp_prompts_it_so(trained):
    with llama_cpp(trained[1]) as ask:
        assert ask("apply-template", messages=said("why"))["prompt"] == trained[2]


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH")
def test_ollama_prompts_it_so(trained, tmp_path, monkeypatch):
    port, (_, packed, prompt) = free_port(), trained
    for name, value in {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}.items():
        monkeypatch.setenv(name, value)
    with served(["ollama", "serve"], port) as ask:
        ask("api/show", model="tuned")
        subprocess.run(["ollama", "create", "tuned", "-f", packed / "Modelfile"], check=True)
        chat = said("why") if "Calm" in prompt else said("how", "so", "why")
        for path, keys in (("api/chat", {"messages": chat}), ("api/generate", {"prompt": "why"})):
            reply = ask(path, model="tuned", stream=False, _debug_render_only=True, **keys)
            assert reply["_debug_info"]["rendered_template"] == prompt


def with_its_defaults(values):
    registry = Registry()
    return registry.task(with_defaults(Recipe.load(values), registry, Start()))


def first_text(task):
    return task.tokenizer.decode(task.show(task.datasets().valid[0])["input_ids"])


def test_the_next_run_inherits_it(trained, tmp_path):
    job, _, prompt = trained
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "why", "chosen": "so", "rejected": "no"}])
    values = {"task": "dpo", "model": {"path": str(job.run / "model")}, "train": {"steps": 1}}
    values["data"] = {"train": path, "valid": path, "seq_len": 128}
    assert first_text(with_its_defaults(values)).startswith(prompt + (" so" if "A:" in prompt else "so"))
    assert first_text(with_its_defaults(merged(values, {"data": {"prompt_template": None}}))).startswith("whyso")
    grpo = {"task": "grpo", "tasks": {"grpo": {"rewards": f"{REWARDS}:vowels", "max_new_tokens": 8}}}
    write_rows(tmp_path / "rows.jsonl", [{"question": "why", "answer": 1}])
    task = with_its_defaults(values | grpo)
    assert first_text(task) == prompt
    write_rows(tmp_path / "rows.jsonl", [PAIR, CHAT])
    assert "<|im_start|>user\nq" in first_text(with_its_defaults(values | {"task": "sft"}))


def test_an_adapter_hands_on_alpacas_headings(tmp_path):
    job = Job(tmp_path, "sft", model={"lora": {}}, data={"seq_len": 128}, train={"steps": 1})
    write_rows(tmp_path / "rows.jsonl", [{"instruction": "q", "output": "a"}] * 10)
    job.fit()
    path = write_rows(tmp_path / "next.jsonl", [PAIR, {"instruction": "q", "input": "i", "output": "a"}])
    changes = {"model": {"lora": {"adapter": str(job.run / "model")}}, "data": {"valid": path, "split": "100"}}
    assert shown(with_its_defaults(merged(job.values, changes))) == [
        f"### Instruction:\nq\n\n{given}### Response:\n[a$]" for given in ("", "### Input:\ni\n\n")
    ]
    (job.run / "model/prompt_format.json").write_text("[]")
    with pytest.raises(UserError, match=r"cannot read .*prompt_format\.json"):
        with_its_defaults(merged(job.values, changes))


def test_beside_chats_prompts_become_chats(tmp_path):
    chat, pairs, chats = written("q") + "[a$]\n", write_rows(tmp_path / "a", [PAIR]), write_rows(tmp_path / "b", [CHAT])
    assert shown(task_for(tmp_path, [PAIR, CHAT, {"text": "so"}], model=PLAIN)) == [chat, chat, "s[o$]"]
    assert shown(task_for(tmp_path, pairs, model=PLAIN, train=chats)) == [chat]
    blend = task_for(tmp_path, pairs, model=PLAIN, train=[{"path": pairs}, {"path": chats}])
    assert shown(blend) == [chat] and "a: its prompts become chats" in "".join(blend.datasets().summary)
    assert "### Tools" in shown(task_for(tmp_path, [PAIR | {"tools": [{"name": "f"}]}, CHAT], model=PLAIN))[0]
    assert shown(task_for(tmp_path, [PAIR, CHAT], model=PLAIN, prompt_template="Q{prompt}")) == ["Qq[a$]", chat]


def test_an_argument_of_every_row_is_part_of_the_format(tmp_path):
    rows = [CHAT | {"chat_template_kwargs": {"calm": True, "number": number}} for number in range(2)]
    task = task_for(tmp_path, rows, model=PLAIN, template_args={"calm": False, "brief": 1})
    assert task.prompt_format().template_args == {"calm": True, "brief": 1}


@pytest.mark.parametrize(
    ("prompt", "data", "text"),
    [(said("q"), {}, written("why") + "{}$\n"), ("q", {"prompt_template": "Q: {prompt} A:"}, "Q: why A:{}$")],
)
def test_a_reward_model_reads_text_and_chats_in_its_own_format(tmp_path, prompt, data, text):
    job = Job(tmp_path, "reward", model=PLAIN, data=data | {"max_prompt_len": 40}, train={"steps": 1})
    answers = {"chosen": "a", "rejected": "b"}
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} | answers] * 10)
    job.fit()
    model = AutoModelForSequenceClassification.from_pretrained(job.run / "model")
    ids = ([END if one == "$" else ord(one) for one in text.format(answer)] for answer in "ab")
    expected = [model(torch.tensor([one])).logits.item() for one in ids]
    for scores in score_pairs(job.run / "model", [{"prompt": asked} | answers for asked in ("why", said("why"))]):
        assert scores == pytest.approx(expected, abs=1e-6)


def test_an_answer_without_reasoning_trains_after_the_tag_that_its_prompt_opens(tmp_path):
    task = task_for(tmp_path, [CHAT], model=under("deepseek_r1_distill"))
    prompt = tokenizer_with("deepseek_r1_distill").apply_chat_template(
        said("q"), tokenize=False, add_generation_prompt=True
    )
    [answer] = trained_text(task)
    assert prompt.endswith("<think>\n") and answer.startswith("\n</think>\n\na<")
    assert first_text(task) == prompt + answer


def test_a_modelfile_keeps_the_markers_of_an_irregular_chat_template(tmp_path):
    tokenizer, notices = AutoTokenizer.from_pretrained(tokenizer_in(tmp_path, "gpt2")), []
    tokenizer.chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    assert json.dumps("<|im_start|>user\n") in modelfile("a.gguf", tokenizer, PromptFormat(), notices.append)
    tokenizer.chat_template = "{{ messages | length }}" + CHATML
    assert json.dumps("1<|im_start|>user\n") in modelfile("a.gguf", tokenizer, PromptFormat(), notices.append)
    assert len(notices) == 1 and "keeps no earlier turns" in notices[0]


def test_a_last_space_that_a_server_leaves_out_is_learnt_before_a_number_too(tmp_path):
    model = {"tokenizer": hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ("*.json", "*.txt"))}
    rows = [{"prompt": "q", "response": answer} for answer in ("46", "so")]
    task = task_for(tmp_path, rows, model=model, prompt_template="{prompt}\nAnswer: ")
    assert trained_text(task) == [" 46<|im_end|>", " so<|im_end|>"]


def test_a_converted_alpaca_format_is_the_one_that_is_stored(tmp_path):
    rows = [{"instruction": "Add.", "input": given, "output": "3"} for given in ("", "1 2")]
    task = task_for(tmp_path, rows, transform="${SHIPPED_RECIPES}/prompts.py:alpaca", prompt_template="{prompt}")
    assert task.prompt_format().around("Add.") + "[3$]" == shown(task)[0]
    assert shown(task)[0].startswith("Below is an instruction that describes a task. Write")


@pytest.mark.parametrize("how", ["phase", "phase first", "by hand", "another task"])
def test_one_run_keeps_one_format_whatever_data_follows(tmp_path, capsys, how):
    chats, bare = (write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in (("chats", CHAT), ("bare", PAIR)))
    first, later = (bare, chats) if how == "phase first" else (chats, bare)
    job = Job(tmp_path, "sft", model=PLAIN, data={"train": first, "split": "100"}, train={"steps": 2})
    if how.startswith("phase"):
        job.fit(phases=[{"after": 1, "data": {"train": later}}])
    elif how == "by hand":
        job.fit(stop_at=1)
        job.fit(data={"train": later}, allow_change=["data.train"])
    else:
        job.fit(run_dir=str(tmp_path / "parent"), train={"steps": 1})
        pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}] * 5)
        keys = {"task": "dpo", "tasks": {"dpo": {"loss": "simpo"}}, "train": {"steps": None, "epochs": 1}}
        assert len(job.fit(start_from=tmp_path / "parent", data={"train": pairs}, **keys)) == 1
    assert json.loads((job.run / "model/prompt_format.json").read_text())["prompt_template"] == "chat"
    for step in "12":
        capsys.readouterr()
        assert main(["batch", str(job.run / "recipe.yaml"), "--step", step]) == 0
        assert "### User" in capsys.readouterr().out


def test_a_prompt_for_grpo_keeps_a_last_space_of_its_own(tmp_path):
    model = {"tokenizer": hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ("*.json", "*.txt"))}
    values = task_for(tmp_path, [{"prompt": "It is ", "response": "8"}], model=model).recipe.model_dump(
        exclude_unset=True
    )
    task = with_its_defaults(values | {"task": "grpo", "tasks": {"grpo": {"rewards": f"{REWARDS}:vowels"}}})
    assert first_text(task) == "It is "
