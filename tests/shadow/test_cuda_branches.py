"""Every task and engine through its CUDA branches, on two ranks that each hold a stand-in for a GPU."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from tests.core import test_callbacks as averaging
from tests.core.test_optimizers import MIXED, plain_mixed
from tests.finetuning import test_classify as classifying
from tests.finetuning.test_engines import JOBS, assert_export_equals, made, starting_model
from tests.finetuning.test_seq2seq import T5, Seq2Seq
from tests.gpu.test_preferences_and_teachers import job_for
from tests.grpo import test_sampling as sampling
from tests.grpo.support import Grpo, assert_same_run
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny, merged, records
from tests.harness.shadow.ranks import Ranks
from tests.images.support import Seeing
from tests.switching import test_own_objects as own

TOURS = {"pytorch": ("ddp", "fsdp"), "bmtrain": ("bmtrain3", "bmtrain2"), "deepspeed": ("deepspeed3", "deepspeed2")}
SHORT = {"steps": 2, "global_batch": 5}


@pytest.fixture(scope="session")
def ranks():
    yield (pair := Ranks(2))
    pair.close()


def travel(ranks, job, tour, waits=1):
    """Stops and resumes on each layout in turn. Returns the steps' logs."""
    logs, steps = [], job.values["train"]["steps"]
    for number, layout in enumerate(tour, 1):
        logs += ranks.fit(merged(job.values, layout_keys(layout)), stop_at=steps * number // len(tour))
    assert len(logs) == steps
    for log in logs:
        assert log.own_waits.total() <= waits, f"more than one wait in a step: {dict(log.own_waits)}"
        assert job.values["train"]["precision"] == "fp32" or not log.fp32_products, "a GPU would multiply slowly"
    return logs


def pretraining(folder, precision, steps=2, config=TINY, **changes):
    train = SHORT | {"precision": precision, "steps": steps}
    return Tiny(folder, config | {"tie_word_embeddings": True}, device="cuda", train=train, **changes)


@pytest.mark.parametrize(
    ("tour", "precision"),
    [
        (("ddp", "fsdp", "tp", "bmtrain3", "deepspeed1", "deepspeed3"), "fp32"),
        (("fsdp", "bmtrain3", "bmtrain3", "deepspeed2", "deepspeed3", "ddp"), "fp16"),
        (("tp", "bmtrain3-offload", "bmtrain2", "deepspeed1", "fsdp", "ddp"), "bf16"),
    ],
)
def test_pretraining(ranks, tmp_path, tour, precision):
    tiny = pretraining(tmp_path, precision, 6)
    travel(ranks, tiny, tour)
    tiny.assert_equals(tiny.plain(), records(tiny.run), precision)


def test_experts_multiply_in_half_precision_under_autocast(ranks, tmp_path):
    tiny = pretraining(tmp_path, "bf16", config=TINY | {"model_type": "mixtral", "num_local_experts": 4})
    logs = travel(ranks, tiny, ["ddp"])
    assert all(log.kernels["_grouped_mm"] for log in logs)
    tiny.assert_equals(tiny.plain(), records(tiny.run), "bf16")


def test_expert_parallelism_waits_once_in_each_layer(ranks, tmp_path):
    tiny = pretraining(tmp_path, "bf16", config=TINY | {"model_type": "mixtral", "num_local_experts": 4})
    logs = travel(ranks, tiny, ["ep"], waits=1 + 2 * 2)  # layers and micro-batches
    assert all(log.kernels["_grouped_mm"] for log in logs)
    tiny.assert_equals(tiny.plain(), records(tiny.run), "bf16")


@pytest.mark.parametrize(
    "family",
    ["SmolVLM", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("Qwen3-VL", "Gemma 4"))],
)
def test_images(ranks, tmp_path, family):
    """Gemma 3's masks need vmap, which the stand-in lacks. Qwen and Gemma 4 wait, since they index by a mask."""
    keys = {"model": {"vision": {"train": True}}, "eval": {"generate": {"max_new_tokens": 3}}}
    precision = "fp32" if family == "Gemma 4" else "bf16"  # whose tower pools in fp32, which `travel` would object to
    job = Seeing(tmp_path, family, device="cuda", train={"steps": 2, "precision": precision}, **keys)
    travel(ranks, job, ("ddp", "deepspeed3"), 1 if family == "SmolVLM" else math.inf)
    job.assert_equals_plain_loop(job.model(), records(job.run), precision)


@pytest.mark.exhaustive
def test_a_classifier_and_an_encoder_decoder(ranks, tmp_path):
    keys = {"device": "cuda", "train": {"steps": 2, "precision": "bf16"}}
    values = classifying.values_for(tmp_path, **keys)
    travel(ranks, SimpleNamespace(values=values), ("ddp", "bmtrain3"))
    model = classifying.Classifier.from_pretrained(classifying.starting_model(values, tmp_path))
    classifying.assert_equals_plain_loop(values, "single_label", model, records(tmp_path / "run"), "bf16")
    (tmp_path / "t5").mkdir()
    job = Seq2Seq(tmp_path / "t5", T5, eval={"generate": {"max_new_tokens": 3}}, **keys)
    travel(ranks, job, ("ddp", "fsdp"))
    job.assert_equals_plain_loop(job.kind.from_pretrained(job.start), records(job.run), "bf16")


def test_a_routers_bias_adds_no_wait(ranks, tmp_path):
    travel(ranks, tiny := pretraining(tmp_path, "bf16", config=FAMILIES["GLM-4.5"] | {"num_hidden_layers": 2}), ["ddp"])
    assert all(one.any() for name, one in tiny.finished_model().named_buffers() if "e_score" in name)


def test_a_moving_average_adds_no_wait(ranks, tmp_path):
    tiny = pretraining(tmp_path, "fp32", 3, callbacks=averaging.EMA)
    travel(ranks, tiny, ("fsdp", "bmtrain3-offload", "deepspeed3"))
    found, (_, expected) = averaging.exported_average(tiny.run), averaging.plain_average(tiny)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-5, rtol=0)


def test_an_exact_run(ranks, tmp_path):
    """It also waits for the largest gradient element, and for a logged step's fingerprint."""
    tiny = pretraining(tmp_path, "bf16", 4)
    tiny.values["train"]["exact"] = True
    travel(ranks, tiny, ("ddp", "bmtrain3", "fsdp", "bmtrain2-offload"), waits=3)
    tiny.assert_equals(tiny.plain(), records(tiny.run), "bf16")


@pytest.mark.parametrize(
    ("tour", "waits"),
    [
        (("fsdp", "bmtrain3", "deepspeed2"), 1),
        # Offloaded, each piece's copy to or from the host is a wait.
        pytest.param(("bmtrain3-offload", "deepspeed3-offload", "ddp"), math.inf, marks=pytest.mark.exhaustive),
    ],
)
def test_optimizers_that_need_whole_tensors(ranks, tmp_path, tour, waits):
    tiny = pretraining(tmp_path, "fp32", 3, optimizer=MIXED)
    travel(ranks, tiny, tour, waits)
    tiny.assert_equals(tiny.plain(plain_mixed), records(tiny.run))


def test_offload(ranks, tmp_path):
    tiny = pretraining(tmp_path, "fp32", 6)
    travel(ranks, tiny, ("bmtrain3-offload", "deepspeed2-offload", "deepspeed3-offload"))
    tiny.assert_equals(tiny.plain(), records(tiny.run))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["orpo", "kto", "distill"])
def test_preferences_and_teachers(ranks, tmp_path, kind):
    job = job_for(tmp_path, kind, device="cuda", train={"steps": 4, "precision": "bf16"})
    travel(ranks, job, ("ddp", "bmtrain3", "deepspeed3", "fsdp"))
    job.assert_equals_plain_loop(starting_model(job, {}), records(job.run), "bf16")


def _fine_tuning_cases():
    """`make test` has each task and each kind of model on one engine, and each engine twice."""
    once = {"sft": "deepspeed", "sft-lora": "bmtrain", "reward": "bmtrain", "reward-t5": "pytorch"}
    once |= {"dpo": "pytorch", "dpo-lora": "deepspeed"}
    for name in JOBS:
        for engine in TOURS:
            yield pytest.param(name, engine, marks=[] if once.get(name) == engine else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("name", "engine"), list(_fine_tuning_cases()))
def test_fine_tuning(ranks, tmp_path, name, engine):
    precision = "fp32" if name in ("reward", "reward-t5", "dpo-lora") else "bf16"
    job, model = made(tmp_path, name, device="cuda", train=SHORT | {"precision": precision})
    logs = travel(ranks, job, TOURS[engine])
    job.assert_equals_plain_loop(model, records(job.run), precision)
    if precision == "fp32":
        assert_export_equals(job, name, model)
    if "t5" not in name:
        assert not [place for log in logs for place in log.library_waits if "transformers" in place]


@pytest.mark.parametrize(("precision", "head"), [("bf16", 256), ("fp32", 8)])
def test_packed_rows_under_a_sliding_window(ranks, tmp_path, monkeypatch, precision, head):
    config = TINY | {"model_type": "mistral", "sliding_window": 5, "initializer_range": 0.1, "head_dim": head}
    monkeypatch.setitem(JOBS, "windowed", ("sft", config, {}))
    job, model = made(tmp_path, "windowed", device="cuda", train=SHORT | {"precision": precision})
    kernels = travel(ranks, job, ["fsdp"])[0].kernels
    job.assert_equals_plain_loop(model, records(job.run), precision)
    if precision == "bf16":
        assert kernels["_varlen_attn"] == 2 * 2  # layers and micro-batches
        assert not [name for name in kernels if "scaled_dot_product" in name or "tril" in name]


def test_tensor_parallelism_makes_megatrons_four_all_reduces_a_layer(ranks, tmp_path):
    tiny = pretraining(tmp_path, "bf16", 1)
    (log,) = travel(ranks, tiny, ["tp"])
    assert log.collectives == {("allreduce_", "torch.bfloat16"): 4 * 2 * 3}  # layers and micro-batches


@pytest.mark.parametrize("env", TOURS)
def test_own_objects(ranks, tmp_path, env):
    rows, plain = own.make_rows(13), own.make_model()
    expected = own.train_plainly(plain, own.make_optimizer("adamw", plain), rows)
    keys = merged(own.recipe(tmp_path, env=env, device="cuda"), {"train": {"precision": "fp32"}})
    model = own.make_model()
    objects = {"model": model, "optimizer": own.make_optimizer("adamw", model), "train_data": rows, "valid_data": rows}
    logs = ranks.fit(keys, loss=own.loss, collate=own.collate, metrics={"median": own.median_logit}, **objects)
    assert [record["loss"] for record in records(tmp_path)] == pytest.approx([loss for loss, _ in expected], abs=1e-5)
    assert all(sum(n for place, n in log.own_waits.items() if "/tests/" not in place) <= 1 for log in logs)


def test_a_checkpoint_is_evaluated_and_answers(ranks, tmp_path):
    def evaluate():
        from contextlib import redirect_stdout
        from io import StringIO

        from tests.harness.shadow import log, runtime
        from trainer_core.cli import main

        with runtime.on_the_stand_in(), redirect_stdout(StringIO()) as printed:
            status = main(["eval", str(job.run), "--json", "--generate", "--max-new-tokens=2"])
        return status, printed.getvalue(), list(log.take().faults)

    job, _ = made(tmp_path, "sft", device="cuda", train=SHORT | {"precision": "fp32"})
    ranks.fit(job.values)
    status, printed, faults = ranks.call(evaluate)[0]
    assert (status, faults) == (0, [])
    scores = json.loads(printed)["valid"]
    assert scores["loss"] == pytest.approx(records(job.run, "eval")[-1]["loss"], abs=1e-5) and "exact_match" in scores


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["fsdp", "bmtrain3", "deepspeed3"])
def test_benchmarks(ranks, tmp_path, layout):
    from tests.core import test_benchmarks as benchmarks  # which skips without lm-eval

    tasks = benchmarks.write_tasks(tmp_path / "tasks")
    tiny = benchmarks.scored_run(tmp_path, tasks, device="cuda", **layout_keys(layout))
    ranks.fit(merged(tiny.values, {"train": SHORT | {"precision": "fp32"}}))
    benchmarks.assert_same(records(tiny.run, "benchmark")[-1], benchmarks.lm_evals_own(tasks, tiny.run / "model"))


@pytest.mark.exhaustive
def test_answers_during_training(ranks, tmp_path):
    generate = {"max_new_tokens": 3, "batch_size": 2}
    job, _ = made(tmp_path, "sft", device="cuda", train=SHORT | {"steps": 4}, eval={"every": 1, "generate": generate})
    for step, layout in enumerate(("ddp", "fsdp", "bmtrain3", "deepspeed3"), 1):
        ranks.fit(merged(job.values, layout_keys(layout)), stop_at=step)
    assert [record["exact_match"] for record in records(job.run, "eval")] == [0] * 4


PLANTS = {
    "hidden.cpu()": "more than one wait",
    "hidden.sum().item()": "more than one wait",
    "hidden + hidden.to('cpu', non_blocking=True)": "both the host and the device",
    "torch.distributed.all_reduce(torch.ones(1))": "host tensor over the devices' group",
}


@pytest.mark.parametrize(("line", "complaint"), PLANTS.items())
def test_a_planted_fault_is_found(ranks, tmp_path, line, complaint):
    plugin = tmp_path / f"plant_{list(PLANTS).index(line)}.py"
    plugin.write_text(
        f"import torch, trainer_core\ndef plant(module, inputs, hidden):\n    {line}\n"
        "@trainer_core.hookimpl\ndef trainer_model_built(model):\n    model.model.norm.register_forward_hook(plant)\n"
    )
    with pytest.raises(AssertionError, match=rf"{complaint}.*{plugin.name}:3"):
        travel(ranks, pretraining(tmp_path, "fp32", 1, plugins=[str(plugin)]), ["ddp"])


def test_two_ranks_on_one_gpu_are_refused(ranks, tmp_path):
    def fit_on_the_same_gpu():
        from tests.harness.shadow import runtime
        from trainer_core import EnvTrainer, UserError

        own_gpu, runtime.card.uuid = runtime.card.uuid, "the same"
        with runtime.on_the_stand_in(), pytest.raises(UserError) as refusal:
            EnvTrainer(values).fit()
        runtime.card.uuid = own_gpu
        return str(refusal.value)

    values = pretraining(tmp_path, "fp32").values
    assert all("ranks 0 and 1 are on the same GPU" in message for message in ranks.call(fit_on_the_same_gpu))


@pytest.mark.parametrize("gather", ["auto", pytest.param(False, marks=pytest.mark.exhaustive)])
def test_grpo(ranks, tmp_path, gather):
    """It waits for each token."""
    job = Grpo(tmp_path, grpo={"beta": 0.1, "gather": gather}, train={"precision": "fp32"}, optimizer={"name": "sgd"})
    expected = job.fit(run_dir=str(tmp_path / "cpu"))
    job.values["device"] = "cuda"
    travel(ranks, job, ("ddp", "fsdp", "bmtrain3", "deepspeed3"), waits=80)
    assert_same_run(records(job.run), expected)


def test_grpo_with_cuda_graphs(ranks, tmp_path):
    job = Grpo(tmp_path, grpo={"answers_at_once": 8}, train={"precision": "fp32"}, optimizer={"name": "sgd"})
    expected = job.fit(run_dir=str(tmp_path / "cpu"))
    job.values = merged(job.values, {"device": "cuda", "train": {"cuda_graphs": True}})
    logs = travel(ranks, job, ("ddp", "fsdp", "bmtrain3", "deepspeed3"), waits=200)
    assert_same_run(records(job.run), expected)
    assert all(0 < log.kernels["graph capture"] < log.kernels["graph replay"] for log in logs)


@pytest.mark.parametrize(
    "family", [name if name == "Llama 3" else pytest.param(name, marks=pytest.mark.exhaustive) for name in FAMILIES]
)
def test_replayed_graphs_decode_as_a_loop_with_no_cache(ranks, family):
    def decoded():
        from tests.harness.shadow import log, runtime

        with runtime.on_the_stand_in():
            found = sampling.decoded_with_graphs(model.cuda(), requests)
        return found, log.take()

    model, requests, expected = sampling.long_requests(family)
    found, log = ranks.call(decoded)[0]
    assert found == expected and not log.faults
    assert family != "Llama 3" or 2 < log.kernels["graph capture"] < log.kernels["graph replay"] / 2


def test_a_step_that_cannot_be_captured_names_the_key(ranks, tmp_path):
    (plugin := tmp_path / "waiting.py").write_text(
        "import trainer_core\ndef wait(module, inputs, hidden):\n    hidden.sum().item()\n"
        "@trainer_core.hookimpl\ndef trainer_model_built(model):\n    model.model.norm.register_forward_hook(wait)\n"
    )
    job = Grpo(tmp_path, device="cuda", train={"cuda_graphs": True}, plugins=[str(plugin)])
    with pytest.raises(AssertionError, match=r"train.cuda_graphs: .* cannot be captured .* set it to false"):
        ranks.fit(job.values)
