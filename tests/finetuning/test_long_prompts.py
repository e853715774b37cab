"""A prompt that is cut keeps its form, and a row of megabytes is never tokenised whole."""

import random
from pathlib import Path

import mistral_common
import pytest
from transformers import AutoTokenizer

from tests.finetuning.support import TINY_T5, shown, task_for
from tests.finetuning.test_gguf import tokenizer_in
from tests.finetuning.test_nothing_dropped import under
from tests.finetuning.test_real_templates import CALL
from trainer_core import UserError
from trainer_core.data.examples import fitting, huge

PLAIN = {"chat_template": "plain"}
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def said(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def written(*texts, system=None):
    """By the `plain` template, up to the next answer."""
    turns = [f"### Assistant\n{text}$\n" if n % 2 else f"### User\n{text}\n" for n, text in enumerate(texts)]
    return (f"### System\n{system}\n" if system else "") + "".join(turns) + "### Assistant\n"


@pytest.mark.parametrize(
    "task", ["sft", "dpo", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("kto", "reward"))]
)
def test_a_chat_loses_its_oldest_turns_and_then_the_start_of_its_texts(tmp_path, task):
    cases = [
        (said("one", "1", "two", "2", "q", system="hush"), written("two", "2", "q", system="hush")),
        (said(LETTERS, "1", LETTERS * 2, system="hush"), written((LETTERS * 2)[-31:], system="hush")),
        (said("why", system=LETTERS * 2), written("why", system=(LETTERS * 2)[-32:])),
    ]
    answers = {"chosen": "a", "rejected": "b"} if task in ("dpo", "reward") else {"response": "a", "label": True}
    task = task_for(tmp_path, [{"prompt": prompt} | answers for prompt, _ in cases], task, PLAIN, max_prompt_len=71)
    sides = ["[a$]\n", "[b$]\n"][: 1 + ("chosen" in answers)]
    assert "".join(shown(task)) == "".join(text + side for _, text in cases for side in sides)


def test_a_text_template_keeps_its_frame(tmp_path):
    row = {"prompt": LETTERS, "response": "a", "chosen": "a", "rejected": "b", "about": "xy"}
    data = {"prompt_template": "{about} Q: {prompt} A:", "max_prompt_len": 12}
    assert shown(task_for(tmp_path, [row], **data)) == ["xy Q: xyz A:[a$]"]
    assert shown(task_for(tmp_path, [row], "reward", {"config": TINY_T5}, **data))[0].startswith("xy Q: yz A:$[a$]")
    alpaca = {"instruction": LETTERS, "input": "in", "output": "a"}
    expected = "### Instruction:\nxyz\n\n### Input:\nin\n\n### Response:\n"
    assert shown(task_for(tmp_path, [alpaca], max_prompt_len=len(expected))) == [expected + "[a$]"]
    with pytest.raises(UserError, match="1 dropped since the template alone is over the prompt's limit"):
        task_for(tmp_path, [alpaca], max_prompt_len=20).datasets()


def test_a_call_goes_with_its_result(tmp_path):
    def called(result):
        return [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": result}]

    whole, short = (
        {"prompt": [*said("q"), *turns], "response": "a"} for turns in (called("x") + called("y"), called("y"))
    )
    assert shown(task_for(tmp_path, [whole], model=PLAIN, max_prompt_len=150)) == shown(
        task_for(tmp_path, [short], model=PLAIN)
    )


def test_each_turn_of_a_split_chat_and_a_chat_written_as_text_keep_their_markers(tmp_path):
    turns = [one | {"reasoning_content": "hm"} if n % 2 else one for n, one in enumerate(said("p", "1", LETTERS, "2"))]
    text = {"prompt": f"<|im_start|>user\n{LETTERS}<|im_end|>\n<|im_start|>assistant\n", "response": "3"}
    found = []
    for row in ({"messages": turns}, text):
        task = task_for(tmp_path, [row], model=under("qwen3"), max_prompt_len=22)
        valid = task.datasets().valid
        found += [task.tokenizer.decode(task.show(valid[n])["input_ids"]) for n in range(len(valid))]
    assert [one.partition("assistant\n")[0] for one in found] == [
        f"<|im_start|>user\n{kept}<|im_end|>\n<|im_start|>" for kept in ("p", "xyz", "xyz")
    ]


def test_a_mistral_chat_keeps_its_control_tokens(tmp_path):
    model = {"tokenizer": str(Path(mistral_common.__file__).parent / "data/mistral_instruct_tokenizer_240323.model.v3")}
    rows = [{"prompt": prompt, "response": "a"} for prompt in (said("one two " * 9, "1", "why"), said("why"))]
    task = task_for(tmp_path, rows, model=model, max_prompt_len=10)
    valid = task.datasets().valid
    assert task.show(valid[0]) == task.show(valid[1])


def test_huge_rows_give_the_same_tokens_without_being_tokenised_whole(tmp_path, monkeypatch):
    words = random.Random(0).choices(["the", "1234567", "é", "\n", "It's", " ", "plan;"], k=40_000)
    text, model = " ".join(words), {"tokenizer": tokenizer_in(tmp_path / "tokenizer", r"\p{N}{1,3}")}
    cases = {
        "sft": [
            {"messages": said("q", text)},
            {"messages": said(*["why", " ".join(words[:4000])] * 6)},
            {"prompt": "q", "response": text},
            {"text": text},
        ],
        "dpo": [{"prompt": "q", "chosen": text, "rejected": "b"}, {"prompt": text, "chosen": "a", "rejected": "b"}],
    }
    sizes, kind = [], type(AutoTokenizer.from_pretrained(model["tokenizer"]))
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **keys: sizes.append(len(text)) or call(self, text, **keys)
    )
    for name, rows in cases.items():
        found = []
        for beginning in (lambda example, *_: (example, 1.0), huge.beginning):  # first with every row tokenised whole
            sizes.clear()
            monkeypatch.setattr(fitting, "beginning", beginning)
            monkeypatch.setattr(fitting, "WINDOW", huge.WINDOW if beginning is huge.beginning else len(text) * 9)
            monkeypatch.setenv("ENVTRAINER_CACHE", str(tmp_path / f"cache-{len(found)}"))
            data = {"seq_len": 128, "too_long": "truncate", "prompt_template": "Q:{prompt}"}
            found.append(task_for(tmp_path, rows, name, model, **data).datasets().fingerprint)
        assert found[0] == found[1]
        assert max(sizes) < len(text) / 2
    sizes.clear()
    task = task_for(tmp_path, [{"prompt": said(text), "response": "a"}], model=model, max_prompt_len=64)
    ids = task.show(task.datasets().valid[0])["input_ids"]
    assert task.tokenizer.decode(ids).partition("<|im_end|>")[0].endswith(text[-20:])
    assert max(sizes) < len(text) / 2
