"""A chat with reasoning and a tool call, under every template that TRL ships. transformers alone plays the server."""

import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetuning.support import Job, merged, task_of, write_rows
from tests.harness.runs import TINY
from trainer_core import UserError

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<\|[\w/:-]+\|?>|<[\w/]+\|>|<\uff5c[^<>]+\uff5c>|</?(?:think|s|\w+_of_\w+|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its name."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Looks up.", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "sky", "arguments": {"city": "Oslo"}}}
MUST_TRAIN = {
    "qwen3": (True, True),
    "gptoss": (True, True),
    "llama3_1": (False, True),
    "deepseek_r1_distill": (True, False),
}
BY_PARTS = ("idefics3", "llava_next")
MUST_TRAIN_TOO = {
    **{name: (True, True) for name in TEMPLATES if name.startswith("glm")},
    **dict.fromkeys(("qwen3_vl", "gemma4"), (False, True)),
    **dict.fromkeys(("gemma3", *BY_PARTS), (False, False)),
}


def in_parts(messages):
    return [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]


def chat(reasons, calls):
    messages = [{"role": "user", "content": "Colour?"}]
    if calls:
        messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]} | {"reasoning_content": "Look."})
        messages.append({"role": "tool", "tool_call_id": "abcdefghi", "content": "clear"})
    messages.append({"role": "assistant", "content": "Blue.", "reasoning_content": "No cloud."})
    kept = [{key: value for key, value in one.items() if reasons or key != "reasoning_content"} for one in messages]
    return {"messages": kept} | ({"tools": TOOLS} if calls else {})


def turns_of(row, tokenizer, by_parts=False):
    """Each prompt as a server writes it, and the parts that must follow, in order."""
    today = re.compile(r"""strftime_now\(["'](.*?)["']\)""")
    template = today.sub(lambda found: repr(date(2025, 1, 1).strftime(found[1])), tokenizer.chat_template)
    keys = ("reasoning_content", "thinking", "reasoning")
    messages = [one | dict.fromkeys(keys, one[keys[0]]) if keys[0] in one else one for one in row["messages"]]
    messages = in_parts(messages) if by_parts else messages
    for number, turn in enumerate(messages):
        if turn["role"] == "assistant":
            options = {"tools": row.get("tools"), "chat_template": template, "tokenize": False}
            prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True, **options)
            parts = [turn.get("reasoning_content", ""), *(["sky", "Oslo"] if "tool_calls" in turn else ["Blue."])]
            yield prompt, ".*".join(map(re.escape, parts))


def values_for(job, name, row):
    source = (FOLDER / f"{name}.jinja").read_text()
    model = {"chat_template": str(FOLDER / f"{name}.jinja"), "add_tokens": sorted(set(SPECIAL.findall(source)))}
    data = {"train": write_rows(job.folder / "rows.jsonl", [row]), "split": "100", "seq_len": 4096, "pack": False}
    return merged(job.values, {"model": model, "data": data})


@pytest.fixture
def job(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 4096}
    return Job(tmp_path, "sft", TINY | sizes, optimizer={"lr": 8e-3}, schedule={"name": "cosine", "warmup": 5})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "qwen3")) for name in TEMPLATES]
)
def test_the_export_writes_the_answer_and_stops_or_the_row_is_refused(job, name):
    must_train = MUST_TRAIN | MUST_TRAIN_TOO
    row = chat(*must_train.get(name, (True, True)))
    job.values = values_for(job, name, row)
    try:
        examples = task_of(job.values).datasets().rows_in(1)
    except UserError as refusal:
        assert name not in must_train
        assert re.search("template.*(model.chat_template|data.template_args|Change the chat)", str(refusal), re.S)
        return
    job.fit(train={"steps": 120, "global_batch": examples}, observers={"console": False})
    model, tokenizer = (kind.from_pretrained(job.run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for prompt, parts in turns_of(row, tokenizer, name in BY_PARTS):
        ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=250, do_sample=False)[0, ids.shape[1] :]
        assert len(written) < 250
        assert re.search(parts, tokenizer.decode(written), re.S), tokenizer.decode(written)


@pytest.mark.parametrize(("name", "lost"), [("llama3_1", "the reasoning"), ("deepseek_r1_distill", "tool")])
def test_what_a_template_cannot_write_is_named(job, name, lost):
    with pytest.raises(UserError, match=f"line 1: the chat template .*{lost}"):
        task_of(values_for(job, name, chat(True, True))).datasets()
