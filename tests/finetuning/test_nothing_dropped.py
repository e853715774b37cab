"""What other trainers give a meaning in a row is honoured, refused by name, or counted at the start."""

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import Job, shown, task_for
from tests.finetuning.test_real_templates import CALL, FOLDER, SPECIAL, TOOLS
from tests.harness.runs import TINY
from trainer_core import UserError

PLAIN = {"chat_template": "plain"}
ASK, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CHAT = "### User\nq\n### Assistant\n"
PAIR = {"prompt": "q", "response": "a"}


def under(name):
    path = FOLDER / f"{name}.jinja"
    return {"chat_template": str(path), "add_tokens": sorted(set(SPECIAL.findall(path.read_text())))}


def trained_text(task):
    valid = task.datasets().valid
    rows = (task.show(valid[number]) for number in range(len(valid)))
    return [task.tokenizer.decode([label for label in row["labels"] if label >= 0]) for row in rows]


def test_rows_that_are_honoured(tmp_path):
    masked = [{"train": False}, {"training": "false"}, {"loss": 0}, {"masked": True}, {"loss_mask": 0}]
    cases = [
        *(({"messages": [ASK, ANSWER | off, ASK, ANSWER]}, f"{CHAT}a$\n{CHAT}[a$]\n") for off in masked),
        ({"messages": [ASK, ANSWER | {"content": [{"type": "text", "value": "hi"}]}]}, f"{CHAT}[hi$]\n"),
        ({"messages": [ASK | {"content": [{"type": "text", "content": "q"}]}, ANSWER]}, f"{CHAT}[a$]\n"),
        ({"messages": [ASK, ANSWER, ASK], "response": "b"}, f"{CHAT}[a$]\n{CHAT}[b$]\n"),
        ({"messages": [ASK, ANSWER], "functions": [{"name": "f"}]}, f'### Tools\n{{"name": "f"}}\n{CHAT}[a$]\n'),
        (PAIR | {"label": True, "weight": 1, "images": []}, f"{CHAT}[a$]\n"),
    ]
    off = [PAIR | {"label": False}, PAIR | {"label": "FALSE"}, PAIR | {"kto_tag": False}, PAIR | {"weight": 0}]
    task = task_for(tmp_path, [*(row for row, _ in cases), *off], model=PLAIN)
    assert shown(task) == [text for _, text in cases]
    assert "4 dropped as marked not to train on" in task.datasets().summary[1]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [ASK, ANSWER], "images": ["cat.png"]}, "`images`"),
        ({"messages": [ASK | {"audio": "a.wav"}, ANSWER]}, "`audio`"),
        ({"messages": [ASK, ANSWER], "documents": [{"text": "d"}]}, "`documents`"),
        ({"messages": [ASK | {"train": True}, ANSWER]}, "`train` asks to train"),
        ({"messages": [ASK, ANSWER | {"train_detail": [{"train": False}]}]}, "`train_detail`"),
        ({"messages": [ASK, ANSWER | {"content": [{"type": "text", "text": "a", "train": False}]}]}, "`train`"),
        ({"messages": [ASK, ANSWER | {"reasoning_content": "hm"}]}, "leaves out the reasoning"),
        ({"messages": [ASK, ANSWER | {"reasoning": "hm"}]}, "leaves out the reasoning"),
        (
            {"messages": [ASK, ANSWER | {"content": [{"type": "thinking", "thinking": "hm"}, {"text": "a"}]}]},
            "reasoning",
        ),
        (PAIR | {"input": "more"}, "`input`"),
        (PAIR | {"history": [["q", "a"]]}, "`history`"),
        (PAIR | {"tools": TOOLS}, "`tools`"),
        (PAIR | {"weight": 0.5}, "`weight`"),
        (PAIR | {"completion_mask": [0, 1]}, "`completion_mask`"),
    ],
)
def test_rows_that_are_refused_by_name(tmp_path, row, named):
    with pytest.raises(UserError, match=f"line 1: .*{named}"):
        task_for(tmp_path, [row], model=PLAIN).datasets()


def test_the_rest_is_counted_at_the_start(tmp_path):
    row = {"id": 7, "messages": [ASK | {"country": "NO", "name": "Kari"}, ANSWER, ASK]}
    summary = "\n".join(task_for(tmp_path, [row], model=PLAIN).datasets().summary)
    for part in ("not used: country in messages, id", "1 with messages after the last answer", "1 with a `name`"):
        assert part in summary


def test_a_column_that_the_recipe_uses_is_the_users_own(tmp_path):
    (file := tmp_path / "f.py").write_text("def f(row):\n    return {**row, 'response': str(row['label'])}\n")
    row = PAIR | {"label": False}
    assert shown(task_for(tmp_path, [row], transform=f"{file}:f")) == ["q[False$]"]
    assert shown(task_for(tmp_path, [row | {"image": "i"}], prompt_template="{label} {image} {prompt}")) == [
        "False i q[a$]"
    ]
    assert shown(task_for(tmp_path, [row | {"label": "false"}], fields={"response": "label"})) == ["q[false$]"]


def test_reasoning_that_deepseeks_template_drops_trains(tmp_path):
    rows = [{"messages": [ASK, ANSWER | {"content": "<think>\nAdd.\n</think>\n\n4"}]}]
    [text] = trained_text(task_for(tmp_path, rows, model=under("deepseek_r1_distill")))
    assert text.startswith("Add.\n</think>\n\n4<")


def test_earlier_turns_keep_their_reasoning_and_their_stop_token(tmp_path):
    thinking = [ASK, ANSWER | {"reasoning_content": "one"}, ASK, ANSWER | {"reasoning_content": "two"}]
    found = trained_text(task_for(tmp_path, [{"messages": thinking}], model=under("qwen3")))
    assert found == [f"<think>\n{word}\n</think>\n\na<|im_end|>" for word in ("one", "two")]
    found = trained_text(task_for(tmp_path, [{"messages": [ASK, ANSWER] * 2}], model=under("gptoss")))
    assert found == ["<|channel|>final<|message|>a<|return|>"] * 2


def test_parallel_calls_that_a_template_drops_are_refused(tmp_path):
    row = {"messages": [ASK, ANSWER | {"content": "", "tool_calls": [CALL, CALL]}], "tools": TOOLS}
    with pytest.raises(UserError, match="leaves out a tool call of message 2"):
        task_for(tmp_path, [row], model=under("gptoss")).datasets()


def test_template_arguments_come_from_the_recipe_and_the_row(tmp_path):
    (file := tmp_path / "t.jinja").write_text(
        "{{ mood }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    rows = [{"messages": [ASK, ANSWER]}, {"messages": [ASK, ANSWER], "chat_template_kwargs": {"mood": "own "}}]
    task = task_for(tmp_path, rows, model={"chat_template": str(file)}, template_args={"mood": "all "})
    assert shown(task) == ["all q$[a$]", "own q$[a$]"]


def test_text_with_its_own_start_and_end_tokens_has_one_of_each(tmp_path):
    load_tokenizer("bytes").save(tmp_path / "t")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "t", split_special_tokens=False)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(tmp_path / "t")
    task = task_for(tmp_path, [{"text": "<s>Hello</s>"}, {"text": "Hello"}], model={"tokenizer": str(tmp_path / "t")})
    valid = task.datasets().valid
    assert [task.show(valid[number])["input_ids"] for number in (0, 1)] == [tokenizer("Hello</s>").input_ids] * 2


def test_parquet_rows_are_the_same_as_in_jsonl(tmp_path):
    calls = [{"name": "lamp", "arguments": {"on": True}}, {"name": "heat", "arguments": {"degrees": 20}}]
    tools = [[{"name": call["name"], "parameters": dict.fromkeys(call["arguments"], "any")}] for call in calls]
    rows = [
        {"messages": [ASK, {"role": "assistant", "tool_calls": [{"function": call}]}], "tools": own}
        for call, own in zip(calls, tools, strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert shown(task_for(tmp_path, tmp_path / "rows.parquet", model=PLAIN)) == shown(
        task_for(tmp_path, rows, model=PLAIN)
    )


def test_texts_that_share_their_start_need_no_prompt(tmp_path):
    rows = [{"chosen": "H: q A: yes", "rejected": "H: q A: yeah"}, {"chosen": "Say it", "rejected": "Say it twice"}]
    assert shown(task_for(tmp_path, rows, "dpo")) == ["H: q A:[ yes$]H: q A:[ yeah$]", "Say[ it$]Say[ it twice$]"]


def test_an_expert_model_is_told_what_does_not_train(tmp_path, capsys):
    experts = TINY | {"model_type": "mixtral", "num_local_experts": 2, "router_aux_loss_coef": 0.02}
    Job(tmp_path, "sft", experts, model={"lora": {"targets": ["self_attn"]}}, train={"steps": 1}).fit()
    output = capsys.readouterr().out
    assert "note: no expert is adapted" in output
