"""Editing a file keeps the record of which examples have been seen, and the totals cover every phase."""

import json
import re
from collections import Counter

import pytest

from tests.finetuning.support import write_rows
from trainer_core.cli import main

ONE_EPOCH = {"train": {"steps": None, "epochs": 1, "global_batch": 1}, "data": {"split": "100"}}
ALL = range(48, 88)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", ["rows", "renamed"])
def test_bad_rows_that_are_mended_train_once_and_so_do_the_others(life_of, monkeypatch, name, pack):
    life = life_of("sft", **ONE_EPOCH)
    life.values["data"] |= {"skip_bad": True, "pack": pack, "seq_len": 16}
    write_rows(life.folder / "rows.jsonl", [{"prompt": "?"} if n in (50, 60, 70) else life.row(n) for n in ALL])
    first = life.launch("--stop-at", 9)
    monkeypatch.setenv("ENVTRAINER_CACHE", str(life.folder / "another machine's cache"))
    mended = {"data": {"train": life.file(name, ALL)}}
    second = life.launch("--stop-at", 12, allow=["data.train"], **mended)
    assert first.trained + second.trained + life.launch(**mended).trained == Counter(ALL)


def test_rows_are_added_removed_reordered_and_repeated(life_of):
    life = life_of("sft", **ONE_EPOCH)
    life.values["train"]["epochs"] = 2
    life.file("rows", [*ALL, 48, 48])
    first = life.launch("--stop-at", 42 + 20)
    now = [*range(100, 105), *reversed(range(48, 80)), 48, 48]
    life.file("rows", now)
    trained = first.trained + life.launch(allow=["data.train"]).trained
    # New rows join the epoch that is under way.
    assert {n: trained[n] for n in now} == {n: 6 if n == 48 else 2 if n < 100 else 1 for n in now}


def test_a_new_template_or_length_keeps_the_record(life_of):
    life = life_of("sft", **ONE_EPOCH)
    life.values["data"] |= {"pack": True, "seq_len": 24}
    first = life.launch("--stop-at", 5)
    rest = life.launch(allow=["data"], data={"prompt_template": "!{prompt}", "seq_len": 40})
    assert first.trained + rest.trained - Counter({ord("!"): 99}) == Counter(ALL)


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_each_sources_epochs_are_shown_over_all_phases(life_of, task, capsys):
    life = life_of(task, train={"steps": 30, "global_batch": 4}, data={"split": "100", "seq_len": 8})
    rows, small = life.file("rows", range(48, 128, 4)), life.file("small", [51, 55, 59, 63])
    phase = {"train": [{"path": rows, "weight": 1}, {"path": small, "weight": 1}]}
    recipe = life.recipe(phases=[{"after": 10, "data": phase}, {"after": 20, "data": {"train": small}}])
    assert main(["plan", recipe]) == 0
    shown = [capsys.readouterr().out]
    life.values["phases"] = [{"after": 10, "data": phase}, {"after": 20, "data": {"train": small}}]
    for words in (["--stop-at", 25], []):
        life.launch(*words)
        shown.append(capsys.readouterr().out)
    read = Counter()
    for step in range(1, 31):
        assert main(["batch", recipe, "--step", str(step), "--json"]) == 0
        for row in json.loads(capsys.readouterr().out)["rows"]:
            read[row["corpus"]] += len(row["input_ids"]) - (task == "pretrain")
    for text in shown:
        table = re.findall(r"(\w+\.jsonl) +[\d.]+% +(\d+) +([\d.]+)$", text, re.M)
        assert {name: float(epochs) for name, _, epochs in table} == pytest.approx(
            {name: read[name] / int(tokens) for name, tokens, _ in table}, rel=0.02
        )
        assert len(table) == 2


@pytest.mark.parametrize("which", ["unseen", "all", "replaced"])
def test_mended_rows_train_even_if_no_unseen_row_is_left_as_it_was(life_of, which):
    life = life_of("sft", **ONE_EPOCH)
    seen = set() if which == "all" else life.launch("--stop-at", 30).trained.keys()
    life.launch("--stop-at", 30)
    new = range(90, 120) if which == "replaced" else sorted(set(ALL) - seen)
    write_rows(life.folder / "rows.jsonl", [*map(life.row, seen), *(life.row(n) | {"response": chr(n)} for n in new)])
    life.launch("--stop-at", 30, allow=["data.train"])
    assert life.launch().trained == Counter(new)


@pytest.mark.parametrize(("first", "then"), [("pretrain", "sft"), ("sft", "pretrain")])
def test_a_branch_into_another_task_counts_its_own_epochs(life_of, first, then):
    parent = life_of(first)
    parent.launch(run_dir=str(parent.folder / "parent"))
    life = life_of(then, **ONE_EPOCH)
    assert len(life.launch("--from", life.folder / "parent", "--stop-at", 15).of("step")) == 3
    assert len(life.launch().trained) > 30


def test_a_plan_shows_the_history_and_a_replay_refuses_edited_data(life_of, capsys):
    life = life_of("sft", train={"exact": True})
    life.launch("--stop-at", 4)
    life.file("rows", range(48, 90))
    life.launch("--stop-at", 6, allow=["data.train"])
    assert main(["replay", str(life.run), "--step", "3"]) == 2
    life.launch("--stop-at", 8, allow=["data.train"], data={"train": life.file("other", range(100, 120))})
    shown = re.findall(r"\w+\.jsonl +[\d.]+% .*", capsys.readouterr().out)
    assert main(["plan", str(life.run / "recipe.yaml")]) == 0
    assert len(shown) == 2 and re.findall(r"\w+\.jsonl +[\d.]+% .*", capsys.readouterr().out) == shown


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_changed_data_is_shown_beside_a_changed_key(life_of, capsys, task):
    life = life_of(task, train={"steps": 3})
    life.launch("--stop-at", 1)
    life.launch("--stop-at", 2, allow=["seed"], seed=7)
    life.file("rows", range(48, 98))
    life.launch(allow=["data", "optimizer.lr"], seed=7, optimizer={"lr": 0.5})
    capsys.readouterr()
    assert main(["inspect", str(life.run)]) == 0
    shown = capsys.readouterr().out
    assert "change after step 1: seed=7\n" in shown
    assert "change after step 2: optimizer.lr=0.5, the training data changed" in shown
    assert main(["report", str(life.run), "--output", str(page := life.folder / "report.html")]) == 0
    assert "the training data changed" in page.read_text()
