"""Each task, a user's own objects and the commands around a run, on one GPU."""

import json
import warnings

import pytest
import torch

from tests.finetuning import test_answers as answering
from tests.finetuning.support import Job
from tests.finetuning.test_engines import JOBS, made
from tests.finetuning.test_on_policy import on_policy
from tests.finetuning.test_qlora import QLORA, WIDE
from tests.finetuning.test_shipping import chat
from tests.grpo.support import Grpo, assert_same_run, without_times
from tests.grpo.test_episodes import calling
from tests.grpo.test_sampling import decoded_with_graphs, long_requests
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, TOLERANCES, Tiny, records
from tests.switching import test_own_objects as own
from trainer_core import EnvTrainer
from trainer_core.cli import main

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("env", ["pytorch", "bmtrain", "deepspeed"])
def test_pretraining_equals_a_plain_loop(tmp_path, env, precision):
    tiny = Tiny(tmp_path, TINY | {"tie_word_embeddings": True}, device="cuda", env=env, train={"precision": precision})
    tiny.assert_equals(tiny.plain(), tiny.fit(), precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", JOBS)
def test_a_run_across_engines_equals_a_plain_loop(tmp_path, name, precision):
    job, model = made(tmp_path, name, device="cuda", train={"precision": precision})
    for number, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "ddp"), 1):
        found = job.fit(stop_at=2 * number, **layout_keys(layout))
    job.assert_equals_plain_loop(model, found, precision)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_compiled_fine_tuning_on_packed_rows(tmp_path, name):
    job, model = made(tmp_path, name, device="cuda", train={"precision": "bf16", "compile": True})
    job.assert_equals_plain_loop(model, job.fit(), "bf16")


@pytest.mark.parametrize("env", ["pytorch", "bmtrain", "deepspeed"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_own_objects_train_as_in_a_plain_loop(tmp_path, env, home):
    rows, plain, model = own.make_rows(13), own.make_model(), own.make_model().to(home)
    expected = own.train_plainly(plain, own.make_optimizer("adamw", plain), rows)
    keys = own.recipe(tmp_path, env=env, device="cuda")
    keys["train"]["precision"] = "fp32"
    objects = {"train_data": rows, "valid_data": rows, "collate": own.collate, "metrics": {"median": own.median_logit}}
    EnvTrainer(keys, nproc=1, model=model, loss=own.loss, optimizer=own.make_optimizer("adamw", model), **objects).fit()
    assert [record["loss"] for record in records(tmp_path)] == pytest.approx([loss for loss, _ in expected], abs=1e-5)
    assert model.gain.device.type == home
    torch.testing.assert_close(model.cpu().state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


def test_a_checkpoint_is_evaluated_and_answers(tmp_path, capsys):
    job, _ = made(tmp_path, "sft", device="cuda")
    job.fit()
    capsys.readouterr()
    assert main(["eval", str(job.run), "--nproc=1", "--json", "--generate", "--max-new-tokens=4"]) == 0
    scores = json.loads(capsys.readouterr().out)["valid"]
    assert scores["loss"] == pytest.approx(records(job.run, "eval")[-1]["loss"], abs=1e-5) and "exact_match" in scores


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "bmtrain3", "deepspeed3"])
def test_answers_during_training_are_transformers(tmp_path, layout, precision):
    job = answering.job_for(tmp_path, device="cuda", train={"steps": 60, "precision": precision}, **layout_keys(layout))
    job.fit()
    answering.assert_are_transformers(answering.answers_of(job.run, 60), job.run / "model")


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "bmtrain3", "deepspeed3"])
def test_benchmark_scores_are_lm_evals(tmp_path, layout):
    from tests.core import test_benchmarks as benchmarks  # which skips without lm-eval

    tasks = benchmarks.write_tasks(tmp_path / "tasks")
    tiny = benchmarks.scored_run(tmp_path, tasks, device="cuda", **layout_keys(layout))
    tiny.fit(train={"precision": "fp32"})
    benchmarks.assert_same(records(tiny.run, "benchmark")[-1], benchmarks.lm_evals_own(tasks, tiny.run / "model"))
    tiny.fit(train={"precision": "bf16"}, run_dir=str(tmp_path / "half"))
    found, expected = (records(run, "benchmark")[-1]["bits_per_byte/texts"] for run in (tmp_path / "half", tiny.run))
    assert found == pytest.approx(expected, rel=0.05)


def test_a_model_chats(tmp_path, monkeypatch, capsys):
    job = answering.job_for(tmp_path, device="cuda", train={"steps": 60})
    job.fit()
    assert chat(monkeypatch, capsys, "#1# why B\n", job.run) == "yes\n"
    assert chat(monkeypatch, capsys, "#1# why B\n", job.run / "checkpoints", "--temperature=0.01") == "yes\n"


def test_the_doctor_trains_on_every_engine(capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("GPU rank") == 3


def test_verify_finds_that_the_engines_agree(tmp_path, capsys):
    assert main(["verify", Tiny(tmp_path, device="cuda").file()]) == 0
    assert capsys.readouterr().out.count("agrees") == 3


def test_running_out_of_memory_names_the_keys(tmp_path, capsys):
    source = "import torch, trainer_core\n@trainer_core.hookimpl\ndef trainer_run_started():\n"
    (tmp_path / "greedy.py").write_text(source + "    torch.empty(2**40, device='cuda')\n")
    assert main(["launch", Tiny(tmp_path, device="cuda", plugins=[str(tmp_path / "greedy.py")]).file()]) == 1
    assert "lower train.micro_batch" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sft", "reward", "dpo"])
def test_the_host_waits_once_a_step(tmp_path, name):
    def waits(steps):
        job, _ = made(tmp_path / str(steps), name, device="cuda", train={"precision": "bf16", "steps": steps})
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                job.fit()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    waits(1)  # which also loads the libraries
    assert waits(7) - waits(2) == 5


def test_bmtrains_native_kernels_agree_with_ours():
    from trainer_backends.bmtrain import kernels, library

    if library.extension_fault:
        pytest.skip(f"the extension does not load: {library.extension_fault}")
    assert kernels.choose_kernels(torch.device("cuda")) == "native extension"


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "bmtrain3", "deepspeed3"])
def test_a_four_bit_base_trains_as_on_a_cpu(tmp_path, layout):
    pytest.importorskip("bitsandbytes")
    job = Job(tmp_path, "sft", WIDE, model=QLORA)
    on_cpu = [record["loss"] for record in job.fit(run_dir=str(tmp_path / "cpu"))]
    found = job.fit(device="cuda", train={"precision": "bf16"}, **layout_keys(layout))
    assert [record["loss"] for record in found] == pytest.approx(on_cpu, abs=3e-2)


@pytest.mark.parametrize("lora", [None, {"rank": 8}])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_in_bf16_as_on_a_cpu(tmp_path, family, lora):
    job = Job(tmp_path, "sft", FAMILIES[family], model={"lora": lora}, train={"steps": 3})
    expected = [record["loss"] for record in job.fit(run_dir=str(tmp_path / "cpu"))]
    found = [record["loss"] for record in job.fit(device="cuda", train={"precision": "bf16"})]
    assert found == pytest.approx(expected, abs=TOLERANCES["bf16"][0])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_grpo_across_engines_samples_as_on_a_cpu(tmp_path, precision):
    """Half precision draws other answers, so only its first step's entropy is compared."""
    job = Grpo(tmp_path, grpo={"beta": 0.1}, optimizer={"name": "sgd"})
    expected = job.fit(run_dir=str(tmp_path / "cpu"))
    for step, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "ddp"), 1):
        found = job.fit(stop_at=step, device="cuda", train={"precision": precision}, **layout_keys(layout))
    assert found[0]["entropy"] == pytest.approx(expected[0]["entropy"], abs=0.2)
    assert all(record["grad_norm"] > 0 and not record["skipped"] for record in found)
    if precision == "fp32":
        assert_same_run(found, expected)


def test_grpo_with_cuda_graphs_samples_as_on_a_cpu(tmp_path):
    job = Grpo(tmp_path, grpo={"answers_at_once": 8}, train={"precision": "fp32"}, optimizer={"name": "sgd"})
    expected = job.fit(run_dir=str(tmp_path / "cpu"))
    for step, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "ddp"), 1):
        found = job.fit(stop_at=step, device="cuda", train={"cuda_graphs": True}, **layout_keys(layout))
    assert_same_run(found, expected)


@pytest.mark.parametrize("family", ["Llama 3", "Qwen3", "Phi-3, Phi-4"])
def test_replayed_graphs_decode_as_a_loop_with_no_cache(family):
    model, requests, expected = long_requests(family)
    assert decoded_with_graphs(model.cuda(), requests) == expected


def test_an_exact_grpo_run_has_the_same_bits_on_two_engines(tmp_path):
    job = Grpo(tmp_path, device="cuda", train={"exact": True, "precision": "bf16"})
    other = job.fit(run_dir=str(tmp_path / "other"), **layout_keys("bmtrain3"))
    assert without_times(job.fit()) == without_times(other)


def test_episodes_have_the_same_bits_on_two_engines(tmp_path):
    job, keys = calling(tmp_path, "last_words", device="cuda"), {"train": {"precision": "bf16"}}
    other = job.fit(run_dir=str(tmp_path / "other"), **keys, **layout_keys("bmtrain3"))
    assert without_times(job.fit(**keys)) == without_times(other)


def test_on_policy_distillation_samples_as_on_a_cpu(tmp_path):
    job = on_policy(tmp_path, train={"steps": 3, "precision": "fp32"}, optimizer={"name": "sgd"})
    expected = [record["loss"] for record in job.fit(run_dir=str(tmp_path / "cpu"))]
    assert [record["loss"] for record in job.fit(device="cuda")] == pytest.approx(expected, abs=1e-5)
