"""GRPO on each engine and on several ranks, and stopped and continued."""

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.finetuning.test_qlora import QLORA, WIDE
from tests.grpo.support import REWARDS, Grpo, assert_same_run, with_lengths_by_last_byte, without_times
from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny, merged, records, wait_until
from trainer_core.cli import main

MORE = pytest.mark.exhaustive
# The longer prompt goes to rank 0, and has the short answers.
UNEVEN = [{"prompt": "stop at once!", "limit": 100}, {"prompt": "go on", "limit": 100}]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("uneven"), {"max_new_tokens": 70, "beta": 0.1}
    data = {"split": "100", "seq_len": 96, "valid": str(folder / "prompts.jsonl")}
    keys = {"train": {"steps": 3, "global_batch": 2}, "eval": {"every": 2, "max_samples": 1}}
    job = Grpo(folder, rows=UNEVEN, grpo=options, data=data, optimizer={"name": "sgd"}, **keys)
    with_lengths_by_last_byte(job)
    found = job.fit()
    assert [(record["answer_length"], record["cut_off"]) for record in found] == [(35.5, 0.5)] * 3
    return job, found


@pytest.mark.parametrize(
    ("layout", "gather"),
    [
        *[("deepspeed3", True), ("deepspeed3", False), ("fsdp", "auto")],
        *(pytest.param(name, gather, marks=MORE) for name in ("bmtrain2", "bmtrain3") for gather in (True, False)),
        *(pytest.param(name, False, marks=MORE) for name in ("fsdp", "fsdp+tp", "fsdp+cp")),
        *(pytest.param(name, True, marks=MORE) for name in ("ddp", "tp", "cp", "deepspeed2", "deepspeed3-offload")),
    ],
)
def test_one_rank_may_write_far_longer_than_the_other(uneven, tmp_path, layout, gather):
    job, expected = uneven
    keys = {"run_dir": str(tmp_path), "tasks": {"grpo": {"gather": gather}}, **layout_keys(layout)}
    assert_same_run(job.fit(4 if "+" in layout else 2, **keys), expected)
    assert [one["reward"] for one in records(tmp_path, "eval")] == [one["reward"] for one in records(job.run, "eval")]


@MORE
@pytest.mark.parametrize("layout", ["fsdp", "bmtrain3", "deepspeed3"])
def test_gathering_once_takes_fewer_collectives_than_tokens(uneven, tmp_path, layout):
    def gathers(gather):
        folder = tmp_path / str(gather)
        keys = {"run_dir": str(folder), "tasks": {"grpo": {"gather": gather}}, "log": {"profile_steps": [2]}}
        uneven[0].fit(2, stop_at=2, **keys, **layout_keys(layout))
        return (folder / "logs/trace-step-2-rank-0.json").read_text().count('"name": "gloo:')

    assert gathers(True) < 70 * 2 < gathers(False)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=MORE)])
def test_an_exact_run_that_is_killed_and_moved_has_the_same_bits(tmp_path, precision):
    rewards = [f"{REWARDS}:vowels", f"{REWARDS}:noisy"]
    train = {"steps": 60, "exact": True, "global_batch": 5, "precision": precision}
    options = {"rewards": rewards, "answers_at_once": 8, "beta": 0.1}
    job = Grpo(tmp_path, grpo=options, train=train, checkpoint={"every": 2}, eval={"every": 3})
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(merged(job.values, layout_keys("fsdp"))))
    process = Tiny.start(job, "--nproc=2")
    try:
        wait_until(lambda: Tiny.last_step(job) >= 5 or process.poll() is not None, "step 5", 240)
    finally:
        process.kill()
        process.wait()
    last = Tiny.last_step(job) + 2
    assert 7 <= last < 58, process.output()
    wait_until(lambda: not has_processes(job.run), "the ranks to end")
    job.fit(3, stop_at=last, tasks={"grpo": {"gather": False}}, **layout_keys("bmtrain3"))
    moved = job.fit(1, stop_at=last + 1, **layout_keys("bmtrain2"))
    untouched = job.fit(stop_at=last + 1, run_dir=str(tmp_path / "untouched"))
    assert without_times(moved) == without_times(untouched)
    assert len({record["fingerprint"] for record in moved}) == last + 1
    assert records(job.run, "eval") == records(tmp_path / "untouched", "eval")
    assert job.answers() == job.answers(tmp_path / "untouched")
    assert main(["replay", str(job.run), f"--step={last}", "--nproc=1"]) == 0


def has_processes(folder):
    return any(str(folder.parent) in " ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"]))


def test_a_resume_repeats_an_ordinary_run(tmp_path):
    job = Grpo(tmp_path, model={"lora": {"rank": 2, "dropout": 0.1}}, grpo={"beta": 0.1})
    job.fit(stop_at=2)
    assert without_times(job.fit()) == without_times(job.fit(run_dir=str(tmp_path / "untouched")))


@MORE
@pytest.mark.parametrize("layout", ["fsdp", "bmtrain3", "deepspeed3"])
@pytest.mark.parametrize("section", [{"lora": {"rank": 2}}, QLORA], ids=["lora", "qlora"])
def test_adapters_train_as_on_one_rank(tmp_path, section, layout):
    job = Grpo(tmp_path, WIDE, grpo={"beta": 0.1}, model=section | {"activation_checkpointing": True})
    expected = job.fit()
    assert_same_run(job.fit(2, run_dir=str(tmp_path / "two"), **layout_keys(layout)), expected)
    assert expected[0]["kl"] == 0 < expected[-1]["kl"]
    adapters = [load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("run", "two")]
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)
