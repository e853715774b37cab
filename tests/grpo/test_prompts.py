"""Rows as prompts."""

import pytest
from transformers import AutoTokenizer

from tests.finetuning.support import shown, task_for, task_of
from tests.finetuning.test_nothing_dropped import under
from tests.grpo.support import PROMPTS, REWARDS, Grpo
from tests.harness.runs import hub_model, merged
from trainer_core import UserError

ASK, TOLD = {"role": "user", "content": "why"}, {"role": "assistant", "content": "so"}


def opened(folder, rows, **changes):
    job = Grpo(folder, rows=rows, grpo={"rewards": f"{REWARDS}:vowels"}, model={"chat_template": "plain"})
    task = task_of(
        merged(job.values, merged({"data": {"split": "100", "valid": job.values["data"]["train"]}}, changes))
    )
    datasets = task.datasets()
    return [task.prompt_of(datasets.valid[number]) for number in range(len(datasets.valid))], datasets


def test_each_layout_gives_a_prompt_and_all_its_columns(tmp_path):
    rows = [
        {"question": "why", "answer": 4, "tests": [{"in": 1}], "weight": 0.3, "label": False},
        {"prompt": [ASK], "system": "hush"},
        {"messages": [ASK, TOLD, ASK, TOLD]},
        {"prompt": "a" * 30 + "b" * 52},
    ]
    prompts, datasets = opened(tmp_path, rows, data={"too_long": "truncate", "prompt_template": "{prompt}"})
    assert ["".join("$" if one == 256 else chr(one) for one in prompt.ids) for prompt in prompts] == [
        "why",
        "### System\nhush\n### User\nwhy\n### Assistant\n",
        "### User\nwhy\n### Assistant\n",
        "b" * 52,
    ]
    assert [one.given for one in prompts[:3]] == ["why", [{"role": "system", "content": "hush"}, ASK], [ASK, TOLD, ASK]]
    assert [prompt.columns for prompt in prompts] == rows
    assert prompts[2].place.endswith("prompts.jsonl, line 3") and prompts[0].solution == "4"
    assert "2 truncated, 1 without the last answer" in "".join(datasets.summary)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"text": "so"}, "needs `prompt`"), ({"prompt": " "}, "empty"), ({"prompt": "a", "image": "a.png"}, "only text")],
)
def test_a_row_without_a_prompt_is_refused_by_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        opened(tmp_path, [PROMPTS[0], row])


def texts_of(prompts):
    return ["".join("$" if one == 256 else chr(one) for one in prompt.ids) for prompt in prompts]


def test_a_long_prompt_keeps_its_markers_and_its_frame(tmp_path):
    rows, data = [{"prompt": [ASK | {"content": "a" * 50 + "b" * 15}], "system": "s"}], {"too_long": "truncate"}
    assert texts_of(opened(tmp_path, rows, data=data)[0]) == [f"### System\ns\n### User\n{'b' * 15}\n### Assistant\n"]
    [prompt], _ = opened(tmp_path, [{"prompt": "a" * 60}], data=data | {"prompt_template": "Q: {prompt} A:"})
    assert (texts_of([prompt]), prompt.unframed) == ([f"Q: {'a' * 46} A:"], "a" * 60)


def test_a_prefill_is_continued_and_a_finished_answer_is_not(tmp_path):
    thinking = TOLD | {"content": "<think>\n"}
    cases = [
        ({"prompt": [ASK, TOLD]}, "so"),
        ({"messages": [ASK, TOLD | {"prefix": True}]}, "so"),
        ({"messages": [ASK, thinking]}, "<think>\n"),
        ({"messages": [ASK, TOLD]}, ""),
        ({"prompt": [ASK, TOLD], "answer": "so"}, ""),
        ({"prompt": [ASK, TOLD | {"prefix": False}]}, ""),
    ]
    prompts, _ = opened(tmp_path, [row for row, _ in cases])
    assert texts_of(prompts) == [f"### User\nwhy\n### Assistant\n{prefill}" for _, prefill in cases]
    assert prompts[0].given == [ASK, TOLD]
    finished, _ = opened(tmp_path, [cases[3][0]], data={"fields": {"prompt": "messages"}})
    assert texts_of(finished) == ["### User\nwhy\n### Assistant\n"]


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_r1_distill",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("qwen3", "llama3_1", "glm4moe")),
    ],
)
def test_a_prefill_is_written_as_trl_writes_it(tmp_path, name):
    from trl.data_utils import apply_chat_template

    rows = [{"prompt": [ASK, TOLD | {"content": text}]} for text in ("It is ", "<think>\nHm")]
    prompts, _ = opened(tmp_path, rows, model=under(name), data={"seq_len": 512})
    task_for(tmp_path, rows, model=under(name)).tokenizer.save(tmp_path / "tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    found = [tokenizer.decode(prompt.ids) for prompt in prompts]
    assert found[0] == apply_chat_template(rows[0], tokenizer)["prompt"]
    assert found[1].endswith("<think>\nHm") and found[1].count("think>") == 1


def test_an_answer_continues_a_prefill_which_carries_no_loss(tmp_path):
    row, start = (
        {"prompt": [ASK, TOLD], "response": " a", "chosen": " a", "rejected": " b"},
        "### User\nwhy\n### Assistant\nso",
    )
    assert shown(task_for(tmp_path, [row], "sft", {"chat_template": "plain"})) == [f"{start}[ a$]\n"]
    assert shown(task_for(tmp_path, [row], "dpo", {"chat_template": "plain"})) == [f"{start}[ a$]\n{start}[ b$]\n"]


def test_the_fingerprint_follows_the_columns_and_not_the_files_place(tmp_path):
    found = []
    for name, answer in (("a", 1), ("b", 1), ("c", 2)):
        (tmp_path / name).mkdir()
        found.append(opened(tmp_path / name, [{"prompt": "why", "answer": answer}])[1].fingerprint)
    assert found[0] == found[1] != found[2]


@pytest.mark.exhaustive
def test_a_chat_is_what_transformers_would_prompt_with(tmp_path):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = {"path": name, "tokenizer": None, "chat_template": None}
    [prompt], _ = opened(tmp_path, [{"prompt": "why"}], model=model, data={"prompt_template": "chat"})
    assert (
        prompt.ids
        == AutoTokenizer.from_pretrained(name).apply_chat_template([ASK], add_generation_prompt=True).input_ids
    )
