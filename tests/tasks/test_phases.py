"""Phases against the same changes made by hand at stops."""

import json

import pytest

from tests.finetuning.support import Job
from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny, records
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of

STEADY = {"schedule": {"name": "constant", "warmup": 0}}


def blend(tiny):
    (tiny.folder / "letters.jsonl").write_text("".join(json.dumps({"text": f"<{n}> " * 9}) + "\n" for n in range(60)))
    return [
        {"path": tiny.values["data"]["train"], "weight": 1},
        {"path": str(tiny.folder / "letters.jsonl"), "weight": 3},
    ]


def test_phases_are_the_same_changes_made_by_hand(tmp_path, capsys):
    tiny = Tiny(tmp_path, train={"steps": 10, "exact": True}, eval={"every": 2})
    longer = {"train": blend(tiny), "seq_len": 24}
    hand = {"run_dir": str(tmp_path / "by-hand"), "allow_change": ["train.global_batch", "data"]}
    tiny.fit(stop_at=3, **hand)
    tiny.fit(stop_at=7, train={"global_batch": 10}, **hand)
    expected = tiny.fit(train={"global_batch": 10}, data=longer, **hand)

    tiny.values["phases"] = [{"after": 3, "train": {"global_batch": 10}}, {"after": "70%", "data": longer}]
    tiny.fit(stop_at=2)
    assert (
        "after step 7: 10 sequences of 24 tokens per step, with a new value for data.train" in capsys.readouterr().out
    )
    tiny.fit(2, stop_at=7, env="bmtrain")
    tiny.fit(stop_at=8)
    found = tiny.fit()
    assert bits_of(found) == bits_of(expected)
    assert [record["tokens"] for record in found] == [record["tokens"] for record in expected]
    sets = [
        [record["data"] for record in records(run, "eval") if record["split"] == "valid"]
        for run in (tiny.run, hand["run_dir"])
    ]
    assert len(set(sets[0])) == 1 and sets[0] == sets[1]
    assert main(["replay", str(tiny.run), "--step=9"]) == 0

    texts = {name: (tmp_path / f"{name}.jsonl").read_text().splitlines() for name in ("corpus", "letters")}
    for step, length in {2: 16, 9: 24}.items():
        capsys.readouterr()
        assert main(["batch", tiny.file(), f"--step={step}", "--json"]) == 0
        for row in json.loads(capsys.readouterr().out)["rows"]:
            pieces = row["text"].removesuffix("<|endoftext|>").split("<|endoftext|>")
            assert len(row["input_ids"]) == length + 1
            for piece, number in zip(pieces, row["documents"], strict=True):
                assert piece in texts[row["corpus"].removesuffix(".jsonl")][number]


def test_a_share_of_tokens_and_new_validation_data(tmp_path):
    tiny = Tiny(tmp_path, train={"steps": None, "tokens": 16 * 40, "global_batch": 2}, eval={"every": 4})
    other = {"valid": blend(tiny)[1]["path"], "split": "100"}
    found = tiny.fit(phases=[{"after": "20%", "train": {"global_batch": 8}, "data": other}])
    assert [record["tokens"] // 16 for record in found] == [2, 4, 6, 8, 16, 24, 32, 40]
    assert [record["lr"] for record in found[3:]] == pytest.approx([2e-3, 1.5e-3, 1e-3, 5e-4, 0])
    assert len({record["data"] for record in records(tiny.run, "eval")}) == 2 and tiny.result.best_step == 8


def test_fine_tuning_has_phases_too(tmp_path):
    job = Job(tmp_path, "sft", train={"steps": 5})
    hand = {"run_dir": str(tmp_path / "by-hand"), "allow_change": ["data.seq_len"]}
    job.fit(stop_at=2, **hand)
    expected = [record["loss"] for record in job.fit(data={"seq_len": 128}, **hand)]
    found = job.fit(2, phases=[{"after": "1 epoch", "data": {"seq_len": 128}}], **layout_keys("deepspeed2"))
    assert [record["loss"] for record in found] == pytest.approx(expected, abs=1e-5, rel=0)


def test_a_phase_that_could_not_begin_is_refused_before_the_run(tmp_path):
    tiny = Tiny(tmp_path)
    for phases, message in [
        ([{"after": 20}], r"phases\.0\.after: comes when the run's 20 steps are over"),
        ([{"after": 9}, {"after": "25%"}], r"phases\.1\.after: is step 5, and must come after step 9"),
        ([{"after": 9, "data": {"train": "absent"}}], r"phases\.0\.data\.train: "),
        ([{"after": 9, "data": {"seq_len": 10**6}}], r"phases\.0\.data\.seq_len: .* positions"),
        ([{"after": 9, "data": {"seqlen": 8}}], r"phases\.0\.data\.seqlen: .*did you mean"),
        ([{"after": 9, "optimizer": {"lr": 1}}], r"phases\.0\.optimizer: "),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.fit(phases=phases)
    assert not tiny.run.exists()
