"""A run's validation rows stay the same, and never train."""

import json
import re

import numpy as np
import pytest

from indexed_data import IndexedDataset, recognising
from indexed_data.idx_format import write_index
from tests.finetuning.support import task_for, write_rows
from tests.harness.runs import records
from trainer_core.cli import main

BOTH = pytest.mark.parametrize("task", ["pretrain", "sft"])
ALL = set(range(48, 88))


@BOTH
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_later_split_does_not_free_them(life_of, task, by_hand):
    life = life_of(task, train={"steps": 24})
    life.values["phases"] = [] if by_hand else [{"after": 2, "data": {"split": "100"}}]
    first = life.launch("--stop-at", 2)
    rest = life.launch(allow=["data.split"], data={"split": "100"}) if by_hand else life.launch()
    assert rest.validated == first.validated and len(first.validated) >= 7
    assert len(trained := (first.trained + rest.trained).keys()) == 32 and not trained & first.validated


@BOTH
def test_a_small_annealing_corpus_needs_no_validation_part_and_trains_whole(life_of, task):
    life = life_of(task)
    did = life.launch(phases=[{"after": 6, "data": {"train": life.file("annealing", [100, 103])}}])
    assert {100, 103} <= did.trained.keys() and did.validated <= ALL


@pytest.mark.parametrize("order", [("rows", "more"), ("more", "rows")])
def test_a_corpus_that_grows_by_a_merge(life_of, order):
    life = life_of(train={"steps": 40})
    life.file("more", range(88, 120))
    for name in order:
        assert (
            main(["index", f"{life.folder}/{name}.jsonl", f"--output={life.folder}/{name}", "--tokenizer=bytes"]) == 0
        )
    first = life.launch("--stop-at", 2, data={"train": f"{life.folder}/rows"})
    assert main(["merge", *(f"{life.folder}/{name}" for name in order), f"--output={life.folder}/all"]) == 0
    (life.folder / "rows.bin").unlink()
    grown = {"data": {"train": f"{life.folder}/all"}}
    rest = life.launch("--stop-at", 20, allow=["data.train"], **grown)
    trained = rest.trained + life.launch(**grown).trained
    assert trained.keys() == set(range(48, 120)) - set(range(80, 88)) and rest.validated == first.validated
    assert len({record["data"] for record in records(life.run, "eval")}) == 1


@BOTH
def test_other_data_a_blend_and_a_branch_keep_them(life_of, task, capsys):
    life = life_of(task, train={"steps": 30, "global_batch": 4})
    held_out = life.launch("--stop-at", 2).validated
    other = life.file("other", [*range(100, 110), *held_out])
    did = life.launch("--stop-at", 12, allow=["data"], data={"train": other, "seq_len": 9})
    assert did.trained.keys() == set(range(100, 110)) and did.validated == held_out
    blend = {"train": [{"path": other}, {"path": life.values["data"]["train"]}], "split": "50,50"}
    did = life.launch("--from", life.run, run_dir=str(life.folder / "branch"), data=blend)
    assert not did.trained.keys() & held_out and did.validated == held_out
    capsys.readouterr()
    assert main(["eval", str(life.run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["loss"] == records(life.run, "eval")[-1]["loss"]


@BOTH
def test_the_test_split_stays_held_out_too(life_of, task):
    life = life_of(task, train={"steps": 24}, data={"split": "60,20,20"})
    did = life.launch(phases=[{"after": 1, "data": {"split": "100"}}])
    assert len(did.trained) == 24


@BOTH
def test_rows_that_are_gone_are_refused_until_others_are_named(life_of, task, capsys):
    life = life_of(task)
    other = {"data": {"train": life.file("other", range(90, 126))}}
    life.launch("--stop-at", 2)
    life.launch("--stop-at", 4, allow=["data.train"], **other)
    (life.folder / "rows.jsonl").unlink()
    assert main(["eval", str(life.run)]) == 2
    life.launch(allow=["data.train"], status=2, **other)
    assert "--allow-change data.valid" in capsys.readouterr().err
    did = life.launch(allow=["data.valid"], **other)
    assert min(did.validated) >= 90 and not did.validated & did.trained.keys()


@BOTH
def test_a_phase_on_the_validation_file_is_refused(life_of, task, capsys):
    life = life_of(task, data={"split": "100"})
    valid = life.file("valid", range(100, 110))
    life.launch(data={"valid": valid}, phases=[{"after": 4, "data": {"train": valid}}], status=2)
    assert "phases.0.data.train: every " in capsys.readouterr().err


@pytest.mark.parametrize("in_place", [False, True])
def test_other_validation_rows_begin_the_best_and_the_patience_anew(life_of, in_place, capsys):
    life = life_of("sft", data={"split": "100"}, eval={"every": 1, "patience": 3}, checkpoint={"ship": "best"})
    life.values["data"]["train"] = life.file("easy", [48] * 20)
    life.launch("--stop-at", 6, data={"valid": life.file("valid", [48])})
    other = {"data": {"valid": life.file("valid" if in_place else "other", [100])}}
    life.launch(status=2, **other)
    capsys.readouterr()
    losses = {one["step"]: one["loss"] for one in life.launch(allow=["data.valid"], **other).of("valid")}
    best = min(losses, key=losses.get)
    assert f"model of step {best} " in capsys.readouterr().out and max(losses) == min(best + 3, 12)


@BOTH
def test_they_do_not_depend_on_the_seed_and_a_sweep_ranks_on_them(life_of, task, capsys):
    life = life_of(task, train={"steps": 2}, eval={"max_samples": 2})
    assert main(["sweep", life.recipe(), "seed=1,2,3"]) == 0
    runs = sorted(life.folder.glob("run*/seed=*"))
    assert len(runs) == 3 and len({records(run, "eval")[0]["data"] for run in runs}) == 1
    assert "Lowest validation loss" in capsys.readouterr().out


def test_a_sweep_over_phases_is_ranked_only_on_the_same_rows(life_of, capsys):
    life = life_of(train={"steps": 2})
    other = life.file("other", range(100, 120))
    for key, verdict in (("train", "Lowest validation loss"), ("valid", "Not ranked")):
        phases = f"phases=[],[{{after: 1, data: {{{key}: {other}, split: 100}}}}]"
        assert main(["sweep", life.recipe(), phases, f"run_dir={life.folder}/{key}"]) == 0
        assert verdict in capsys.readouterr().out


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    ("task", "key"), [("pretrain", "bos"), ("pretrain", "fields"), ("sft", "transform"), ("sft", "fields")]
)
def test_rows_that_are_read_in_another_way_stay_held_out(life_of, task, key, by_hand):
    life = life_of(task, train={"steps": 24}, data={"seq_len": 10})
    write_rows(life.folder / "rows.jsonl", [life.row(n) | {"other": chr(n) * 2} for n in sorted(ALL)])
    (life.folder / "t.py").write_text("def f(row):\n    return {**row, 'prompt': row['prompt'] * 3}\n")
    values = {
        "bos": True,
        "transform": f"{life.folder}/t.py:f",
        "fields": {"text" if task == "pretrain" else "prompt": "other"},
    }
    change = {key: values[key]}
    life.values["phases"] = [] if by_hand else [{"after": 2, "data": change}]
    first = life.launch("--stop-at", 2)
    rest = life.launch(allow=["data"], data=change) if by_hand else life.launch()
    trained = (first.trained + rest.trained).keys()
    assert len(trained) == 32 and not trained & (first.validated | rest.validated)


@BOTH
def test_rows_that_were_gone_do_not_train_when_they_return(life_of, task, capsys):
    life = life_of(task, train={"steps": 30, "global_batch": 4})
    held_out = life.launch("--stop-at", 2).validated | (set(range(80, 88)) if task == "pretrain" else set())
    life.file("rows", sorted(ALL - held_out))
    life.launch("--stop-at", 4, allow=["data.train"])
    assert "may have trained on" in capsys.readouterr().out
    life.file("rows", sorted(ALL))
    assert not life.launch(allow=["data.train"]).trained.keys() & held_out


def test_a_change_that_a_phase_overrides_is_named(life_of, capsys):
    life = life_of(phases=[{"after": 2, "train": {"global_batch": 3}}])
    life.launch("--stop-at", 4)
    life.launch(allow=["train.global_batch"], train={"global_batch": 5})
    assert "phases.0.train.global_batch overrides it" in capsys.readouterr().out


def prompts_in(task, rows):
    return [task.tokenizer.decode(task.show(rows[number])["input_ids"]).split("|")[0] for number in range(len(rows))]


@pytest.mark.parametrize("kind", ["sft", "dpo", "kto"])
def test_a_sorted_file_is_split_by_prompt_whatever_its_order(tmp_path, kind):
    def row(topic, number, answer):
        rated = {"completion": answer, "label": answer == "a"}
        own = {"sft": {"response": answer}, "dpo": {"chosen": answer, "rejected": "z"}, "kto": rated}[kind]
        return {"prompt": f"{topic}{number}|", **own}

    rows, found = [row(topic, n, answer) for answer in "abc" for topic in "xy" for n in range(50)], []
    for order in (rows, rows[::-1]):
        task = task_for(tmp_path, order, kind, valid=None, split="80,20", pack=False)
        datasets = task.datasets()
        valid, train = prompts_in(task, datasets.valid), prompts_in(task, datasets.train(datasets.rows_in(1), 0))
        assert {prompt[0] for prompt in valid[:10]} == {"x", "y"} and not set(valid) & set(train)
        assert "240 train, 60 valid" in datasets.summary[0]
        found.append(valid)
    assert found[0] == found[1]


def test_one_instruction_for_all_rows_or_one_row_repeated_can_still_be_split(tmp_path):
    for rows in (
        [{"prompt": "A poem|", "response": str(n)} for n in range(20)],
        [{"prompt": "a|", "response": "b"}] * 20,
    ):
        assert "18 train, 2 valid" in task_for(tmp_path, rows, valid=None, split="90,10").datasets().summary[0]


def test_rows_that_equal_a_validation_row_are_left_out_and_counted(tmp_path):
    rows = [{"id": n, "prompt": f"q{n}|", "response": "a"} for n in range(10)]
    (valid := tmp_path / "valid.csv").write_text("question,answer\nq3|,a\nq4|,a\nq5|,another\n")
    task = task_for(tmp_path, [*rows, rows[3]], valid=str(valid), pack=False)
    datasets = task.datasets()
    assert sorted(prompts_in(task, datasets.train(8, 0))) == [f"q{n}" for n in (0, 1, 2, 5, 6, 7, 8, 9)]
    assert "3 of its rows are left out of training" in "\n".join(datasets.summary)
    same = write_rows(tmp_path / "same.jsonl", rows[::-1])
    assert task_for(tmp_path, rows, valid=same, pack=False).datasets().rows_in(1) == 10


def test_a_mended_validation_row_stays_held_out(life_of):
    life = life_of("sft", train={"steps": 24})
    held_out = (first := life.launch("--stop-at", 2)).validated
    write_rows(life.folder / "rows.jsonl", [life.row(n) | ({"response": chr(n)} if n % 2 else {}) for n in sorted(ALL)])
    did = life.launch(allow=["data.train"])
    assert did.validated == held_out and (first.trained + did.trained).keys() == ALL - held_out


@BOTH
def test_a_finished_runs_data_is_still_checked(life_of, task, capsys):
    life = life_of(task, train={"steps": 2}, data={"split": "100"})
    life.values["data"]["valid"] = life.file("valid", range(100, 110))
    life.launch()
    for name, numbers, key in (("valid", range(100, 111), "data.valid"), ("rows", range(48, 80), "data.train")):
        life.file(name, numbers)
        life.launch(status=2)
        assert re.search(f"{key}: .*has finished", capsys.readouterr().err)


def indexed(path, documents, dtype="<u2"):
    np.concatenate(documents).astype(dtype).tofile(path.with_suffix(".bin"))
    with path.with_suffix(".idx").open("wb") as file:
        write_index(file, [np.array(list(map(len, documents)))], np.dtype(dtype))
    return IndexedDataset(path)


@pytest.mark.parametrize("has_one_length", [False, True])
@pytest.mark.parametrize("limits", [{}, {"_LARGE": 0}, {"_MOST_SINGLES": 10, "_BLOCKS": 7}])
def test_documents_are_found_again_among_others(tmp_path, monkeypatch, has_one_length, limits):
    for name, value in (limits | {"_CHUNK": 64}).items():
        monkeypatch.setattr(recognising, name, value)
    random = np.random.RandomState(0)
    documents = [random.randint(0, 999, 20 if has_one_length else random.randint(1, 300)) for _ in range(400)]
    marks = recognising.marks_of(indexed(tmp_path / "first", documents[:200]), range(120, 200))
    grown = indexed(tmp_path / "grown", [*documents[200:350], *documents[:200], *documents[120:200]], "<i4")
    copies, numbers = recognising.find_marked(grown, marks, 80)
    assert copies.tolist() == list(range(270, 430))
    assert [grown[number].tolist() for number in numbers] == [one.tolist() for one in documents[120:200]]
