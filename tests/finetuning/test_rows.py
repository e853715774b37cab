"""From a user's rows to examples: layouts, limits, sources and bad input."""

import subprocess
import sys

import pytest

from tests.finetuning.support import ROWS, shown, task_for, write_rows
from trainer_core import UserError
from trainer_core.data.examples import store

PLAIN = {"chat_template": "plain"}
ASK, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CHAT = "### User\nq\n### Assistant\n"


@pytest.mark.parametrize(
    ("row", "data", "expected"),
    [
        ({"prompt": "q ", "response": "a"}, {}, "q [a$]"),
        ({"Question": "q ", "Answer": 12}, {}, "q [12$]"),
        ({"x": {"y": "q"}, "z": "a", "answer": "no"}, {"fields": {"prompt": "x.y", "response": "z"}}, "q[a$]"),
        ({"prompt": "q", "completion": "a", "n": 3}, {"prompt_template": '{"{n}"} {prompt}:'}, '{"3"} q:[a$]'),
        ({"instruction": "q", "input": "", "output": "a"}, {}, "### Instruction:\nq\n\n### Response:\n[a$]"),
        ({"prompt": "q", "response": "a", "My Tag": 3}, {"prompt_template": "{my_tag} {prompt}{a b}"}, "3 q{a b}[a$]"),
        ({"instruction": "q", "input": "i", "output": "a"}, {"prompt_template": "{prompt}="}, "q\n\ni=[a$]"),
        ({"text": "abc"}, {}, "a[bc$]"),
    ],
)
def test_plain_layouts(tmp_path, row, data, expected):
    assert shown(task_for(tmp_path, [row], **data)) == [expected]


def test_chat_layouts(tmp_path):
    call = '{"name": "f", "arguments": {"x": 1}}'
    said = [("human", "q"), ("function_call", call), ("observation", "r"), ("gpt", "a")]
    cases = [
        ({"messages": [ASK, ANSWER, ASK]}, f"{CHAT}[a$]\n"),
        ({"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER | {"weight": 1}]}, f"{CHAT}a$\n{CHAT}[a$]\n"),
        ({"instruction": "q", "output": "a"}, f"{CHAT}[a$]\n"),
        ({"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]}, f"{CHAT}a$\n{CHAT}[a$]\n"),
        (
            {"interactions": [{"role": "user", "text": "q"}, ANSWER] * 2, "system_prompt": "s", "only_last": True},
            f"### System\ns\n{CHAT}a$\n{CHAT}[a$]\n",
        ),
        (
            {"conversations": [{"from": who, "value": text} for who, text in said], "tools": '[{"name": "f"}]'},
            f'### Tools\n{{"name": "f"}}\n{CHAT}[<call>{call}</call>$]\n### Tool\nr\n### Assistant\n[a$]\n',
        ),
    ]
    assert shown(task_for(tmp_path, [row for row, _ in cases], model=PLAIN)) == [text for _, text in cases]


def test_pair_layouts(tmp_path):
    other = ANSWER | {"content": "b"}
    rows = [
        {"prompt": [ASK], "chosen": "a", "rejected": other},
        {"context": "q", "chosen": [ANSWER], "rejected": [other]},
        {"prompt": "q", "chosen": [ASK, ANSWER], "rejected": [ASK, other]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"},
    ]
    assert shown(task_for(tmp_path, rows, "dpo", PLAIN)) == [f"{CHAT}[a$]\n{CHAT}[b$]\n"] * 4


@pytest.mark.parametrize(
    ("data", "expected", "counted"),
    [
        ({"seq_len": 6, "too_long": "truncate"}, ["ab[c$]", "ab[cdef]"], "1 dropped with no label left, 1 truncated"),
        ({"seq_len": 6, "too_long": "drop"}, ["ab[c$]"], "2 dropped as too long"),
        ({"max_prompt_len": 3, "max_answer_len": 2}, ["ab[c$]", "ab[cd]", "efg[h$]"], "2 truncated"),
    ],
)
def test_long_examples_are_cut_or_dropped_and_counted(tmp_path, data, expected, counted):
    rows = [{"prompt": p, "response": r} for p, r in (("ab", "c"), ("ab", "cdefgh"), ("abcdefg", "h"))]
    task = task_for(tmp_path, rows, **data)
    assert shown(task) == expected
    assert (
        f"rows.jsonl: {len(expected)} example{'s' if len(expected) > 1 else ''}, {counted}" in task.datasets().summary
    )


def test_a_pair_that_truncation_makes_identical_is_dropped(tmp_path):
    rows = [{"prompt": "q", "chosen": chosen, "rejected": "aaab"} for chosen in ("aaaa", "b")]
    task = task_for(tmp_path, rows, "reward", seq_len=4, too_long="truncate")
    assert shown(task) == ["q[b$]q[aaa]"]
    assert "rows.jsonl: 1 pair, 1 dropped with identical answers, 1 truncated" in task.datasets().summary


def test_long_text_is_predicted_once_in_pieces(tmp_path):
    assert shown(task_for(tmp_path, [{"text": "abcdefg"}], seq_len=4)) == ["a[bcd]", "d[efg]", "g[$]"]


def test_every_bad_row_is_named_and_can_be_skipped(tmp_path):
    bad = [{"promt": "q"}, {"messages": [ASK]}, {"messages": [{"role": "usr"}]}, {"prompt": "q", "response": ""}]
    path = write_rows(tmp_path / "rows.jsonl", [ROWS[0], *bad, bad[0]])
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write("{broken\n")
    with pytest.raises(UserError) as caught:
        task_for(tmp_path, path, valid=None).datasets()
    for part in ("6 of the rows", "line 2, line 6: a row needs", "'promt'", "line 3: the chat has no assistant"):
        assert part in str(caught.value)
    for part in ("line 4: message 1 of `messages` has the role", "line 5: `response` is empty", "line 7", "skip_bad"):
        assert part in str(caught.value)
    task = task_for(tmp_path, path, skip_bad=True)
    assert len(shown(task)) == 1
    assert "bad rows left out: 6" in task.datasets().summary[1]


@pytest.mark.parametrize(
    ("task", "rows", "data", "message"),
    [
        ("sft", [{"messages": [ASK, ANSWER]}], {}, "no chat template. Set model.chat_template"),
        ("sft", ROWS, {"fields": {"response": "chosn"}}, "no field 'chosn'"),
        ("sft", ROWS, {"fields": {"respons": "chosen"}}, "did you mean response"),
        ("sft", [ROWS[0] | {"My Tag": 1}], {"prompt_template": "{My Tag}{prompt}"}, "Write it as {my_tag}"),
        ("dpo", [ROWS[0] | {"Ticket #": 1}], {"prompt_template": "{Ticket #}{prompt}"}, "Rename the column"),
        ("sft", [ROWS[0] | {"\u95ee": 1}], {"prompt_template": "{\u95ee}{prompt}"}, "Rename the column"),
        ("sft", ROWS, {"prompt_template": "{promt}"}, "`promt`, for data.prompt_template"),
        ("sft", [{"question": "q", "context": "c", "answer": "a"}], {}, "both `question` and `context`"),
        ("sft", ROWS, {"seq_len": 2, "too_long": "truncate"}, "gives no example, 30 dropped"),
        ("sft", ROWS[:2], {"valid": None, "split": "99,1"}, "the valid split gets no example"),
        ("sft", ROWS, {"transform": "nowhere.py:f"}, "there is no file nowhere.py"),
        ("sft", ROWS, {"train": "hf:name"}, "hf:NAME:SPLIT"),
        ("dpo", [{"prompt": "q", "chosen": "a", "rejected": "b", "P Chosen": 80}], {}, "line 1: `p_chosen` is 80"),
        ("pretrain", ROWS, {"max_prompt_len": 9}, "does not use it"),
    ],
)
def test_bad_input(tmp_path, task, rows, data, message):
    with pytest.raises(UserError, match=message):
        task_for(tmp_path, rows, task, **data).datasets()


def test_a_recipe_error_needs_no_torch(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "{task: dpo, model: {path: a/b, lora: {}}, data: {train: no.json}, train: {steps: 1}}"
    )
    code = "import sys; from trainer_core.cli import main; print(main(['launch', 'r.yaml']), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "False"], done.stderr
    assert "no.json" in done.stderr


def test_a_transform_changes_and_drops_rows_and_the_cache_follows_it(tmp_path):
    rows, file = [{"n": n} for n in range(3)], tmp_path / "change.py"
    for word in "ab":
        file.write_text(f"def f(row):\n    return {{'prompt': row['n'], 'response': '{word}'}} if row['n'] else None\n")
        task = task_for(tmp_path, rows, transform=f"{file}:f")
        assert shown(task) == [f"1[{word}$]", f"2[{word}$]"]
    assert "1 dropped by data.transform" in task.datasets().summary[1]
    with pytest.raises(UserError, match=r"line 2: data\.transform raised KeyError"):
        task_for(tmp_path, [{"n": 1}, {}], transform=f"{file}:f").datasets()


def test_tables_and_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    rows = [{"prompt": f"q{n}", "response": "a,b"} for n in range(3)]
    (tmp_path / "rows.csv").write_text("prompt,response\n" + "".join(f'q{n},"a,b"\n' for n in range(3)))
    table = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "repo" / "main.parquet")
    card = "---\nconfigs:\n- config_name: main\n  data_files: [{split: test, path: main.parquet}]\n---\n"
    (tmp_path / "repo" / "README.md").write_text(card)
    files = [tmp_path / name for name in ("rows.csv", "saved/train", "repo/main.parquet")]
    for path in (*files, f"hf:{tmp_path}/saved:train", f"hf:{tmp_path}/repo:main:test[:3]"):
        assert shown(task_for(tmp_path, path)) == [f"q{n}[a,b$]" for n in range(3)]
    with pytest.raises(UserError, match="holds several splits"):
        task_for(tmp_path, tmp_path / "saved")
    with pytest.raises(UserError, match=r"Cannot load.*subset and split"):
        task_for(tmp_path, f"hf:{tmp_path}/repo:main:dev").datasets()


def test_workers_give_what_one_process_gives_and_only_once(tmp_path, monkeypatch):
    alone = task_for(tmp_path, ROWS).datasets().fingerprint
    for name, value in {"_BATCH_ROWS": 4, "_BATCHES_BEFORE_WORKERS": 1, "usable_cores": lambda: 2}.items():
        monkeypatch.setattr(store, name, value)
    monkeypatch.setenv("ENVTRAINER_CACHE", str(tmp_path / "cache"))
    assert task_for(tmp_path, ROWS).datasets().fingerprint == alone
    monkeypatch.delattr(store, "_encoded")
    assert task_for(tmp_path, ROWS).datasets().fingerprint == alone
