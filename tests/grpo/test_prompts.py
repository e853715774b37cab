"""Rows as prompts."""

import pytest
from transformers import AutoTokenizer

from tests.finetuning.support import task_of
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
    prompts, datasets = opened(tmp_path, rows, data={"too_long": "truncate"})
    assert ["".join("$" if one == 256 else chr(one) for one in prompt.ids) for prompt in prompts] == [
        "why",
        "### System\nhush\n### User\nwhy\n### Assistant\n",
        "### User\nwhy\n### Assistant\nso$\n### User\nwhy\n### Assistant\n"[-52:],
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
