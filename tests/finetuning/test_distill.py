"""Distillation: against TRL's divergence, and against a plain loop on whole logits across engines."""

import copy
import json
import shutil

import pytest
import torch
from safetensors import safe_open
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import ROWS, Job, held_out, ids_of, task_of, write_rows
from tests.finetuning.test_engines import LORA, OTHER_TOUR, TOUR, starting_model
from tests.finetuning.test_preferences import assert_exact_anywhere, assert_same_gradients
from tests.harness.families import FAMILIES, class_for
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, TOLERANCES, merged, records
from trainer_core import EnvTrainer, Recipe, UserError, api
from trainer_core.cli import main
from trainer_core.conformance import TaskConformance
from trainer_core.estimate.planner import Planner
from trainer_core.model.frozen import attach
from trainer_core.model.kernels import chunked_loss
from trainer_core.model.kernels.output_layer import is_fused, study_output_layer
from trainer_core.model.losses import distillation
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.startup.setup import Setup

MORE = pytest.mark.exhaustive
SIZES = {"hidden_size": 48, "num_hidden_layers": 3, "head_dim": 12, "initializer_range": 0.2}
TEACHER = TINY | SIZES | {"model_type": "qwen3", "vocab_size": 272, "tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 24, "n_layer": 1, "n_head": 3, "initializer_range": 0.2}


def random_model(config, seed):
    torch.manual_seed(seed)
    return class_for(config).from_config(AutoConfig.for_model(**copy.deepcopy(config))).eval()


class Distilling(Job):
    def __init__(self, folder, teacher=TEACHER, config=TINY, **changes):
        own = {"tasks": {"distill": {"teacher": str(folder / "teacher"), "temperature": 2.0, "kl_weight": 0.7}}}
        super().__init__(folder, "distill", config, **merged(own, changes))
        self.teacher, self.task = random_model(teacher, 1), "sft"  # whose rows it has
        self.teacher.save_pretrained(folder / "teacher")
        load_tokenizer("bytes").save(folder / "teacher")

    def terms(self, model, rows):
        """The next-token loss and the KL for each token, from whole logits, one example at a time."""
        plain, kl = [], []
        for row in rows:
            ids, first = ids_of(row["prompt"] + row["response"]), len(row["prompt"])
            own, taught = (one(ids).logits[0, first - 1 : -1] for one in (model, self.teacher))
            plain.append(functional.cross_entropy(own, ids[0, first:], reduction="none"))
            sides = [torch.distributions.Categorical(logits=one / 2) for one in (taught[:, :257].detach(), own)]
            is_reverse = self.values["tasks"]["distill"].get("kl") == "reverse"
            kl.append(torch.distributions.kl_divergence(*sides[:: -1 if is_reverse else 1]))
        return torch.cat(plain).mean(), torch.cat(kl).mean()

    def assert_equals_plain_loop(self, model, found, precision="fp32"):
        (loss_gap, norm_gap), trained = TOLERANCES[precision], [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, 2e-3, (0.9, 0.95), weight_decay=0)

        def check(record, rows):
            plain, kl = self.terms(model, rows)
            expected = {"loss": plain, "kl": kl, "distill_loss": 0.3 * plain + 0.7 * 4 * kl}
            for name, value in expected.items():
                assert record[name] == pytest.approx(value.item(), abs=loss_gap, rel=0), (name, record)
            return expected["distill_loss"]

        for record, rows in zip(found, self.steps(), strict=True):
            check(record, rows).backward()
            assert record["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, 1).item(), rel=norm_gap)
            optimizer.step()
            optimizer.zero_grad()
        check(records(self.run, "eval")[-1], held_out(ROWS))


def some_batch():
    ids = torch.randint(257, (3, 20), generator=torch.Generator().manual_seed(0))
    labels = ids.roll(-1, 1)
    labels[:, :4] = labels[1, 15:] = api.NO_LABEL
    return api.with_places({"input_ids": ids, "labels": labels})


@pytest.mark.parametrize(
    ("family", "reverse", "temperature", "fused"),
    [
        ("llama", False, 1.0, (True, True)),
        ("llama", True, 2.0, (True, False)),
        ("gemma2", False, 2.0, (True, True)),
        ("phi", True, 0.7, (True, True)),
        ("cohere", False, 1.0, (True, True)),
        ("gemma2", True, 1.0, (False, True)),
    ],
)
def test_the_loss_and_its_gradient_equal_trls(monkeypatch, family, reverse, temperature, fused):
    """With capped, biased and scaled logits, in several chunks of several tiles."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    divergence = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    monkeypatch.setattr(chunked_loss, "rows_in_chunk", lambda *_: 16)
    monkeypatch.setitem(distillation._IN_TILE, "cpu", 5 * 257)
    config = TINY | {"model_type": family, "initializer_range": 0.2, "head_dim": 8, "final_logit_softcapping": 3.0}
    config |= {"logit_scale": 0.5}
    student, teacher, batch = random_model(config, 0), random_model(config | SIZES, 1), some_batch()
    for model, wanted in zip((student, teacher), fused, strict=True):
        if model.lm_head.bias is not None:
            torch.nn.init.normal_(model.lm_head.bias)
        if wanted:
            study_output_layer(model)
        assert is_fused(model) is wanted
    plain = copy.deepcopy(student)
    logits, taught = plain(batch["input_ids"]).logits, teacher(batch["input_ids"]).logits.detach()
    kl = divergence(logits, taught, batch["labels"], beta=int(reverse), temperature=temperature)
    expected = 0.25 * functional.cross_entropy(logits.mT, batch["labels"]) + 0.75 * temperature**2 * kl

    attach(student, "teacher", teacher)
    found, count = api.distillation_loss(student, batch, temperature, 0.75, reverse), len(batch["labelled"])
    assert (found.kl / count).item() == pytest.approx(kl.item(), abs=1e-5, rel=0)
    assert (found.mixed / count).item() == pytest.approx(expected.item(), abs=1e-5, rel=0)
    (found.mixed / count + expected).backward()
    assert_same_gradients(student, plain)


def test_no_logits_are_whole(monkeypatch):
    monkeypatch.setattr(chunked_loss, "rows_in_chunk", lambda *_: 8)
    student, teacher = random_model(TINY, 0), random_model(TEACHER, 1)
    study_output_layer(student), study_output_layer(teacher), attach(student, "teacher", teacher)
    with torch.profiler.profile(record_shapes=True) as profile:
        api.distillation_loss(student, some_batch()).mixed.backward()
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if len(shape) > 1}
    rows = {torch.Size(shape[:-1]).numel() for shape in shapes if shape[-1] in (257, 272)} - {32, 48}  # the weights
    assert max(rows) == 8


@pytest.mark.parametrize("reverse", [False, True])
def test_ids_that_only_the_student_has_are_pushed_down(reverse):
    student, teacher = random_model(TINY | {"vocab_size": 300}, 0), random_model(TEACHER, 1)
    student.lm_head.bias = torch.nn.Parameter(torch.zeros(300))
    attach(student, "teacher", teacher)
    api.distillation_loss(student, some_batch(), reverse=reverse).mixed.backward()
    assert student.lm_head.bias.grad.isfinite().all() and student.lm_head.bias.grad[272:].min() > 0


@pytest.mark.parametrize(
    ("teacher", "section", "kl", "tour", "precision"),
    [
        (TEACHER, {}, "forward", TOUR, "fp32"),
        pytest.param(GPT2, LORA, "reverse", ("ddp",), "fp32", marks=MORE),
        pytest.param(TEACHER, LORA, "reverse", OTHER_TOUR, "fp32", marks=MORE),
        pytest.param(TEACHER, {}, "forward", ("cp", "tp", "fsdp+cp"), "fp32", marks=MORE),
        pytest.param(TEACHER, LORA, "forward", (*TOUR, "fsdp"), "bf16", marks=MORE),
        pytest.param(TEACHER, {}, "reverse", (*TOUR, "fsdp"), "fp16", marks=MORE),
        pytest.param(FAMILIES["Mixtral"], {}, "forward", (*TOUR, "fsdp"), "fp32", marks=MORE),
        pytest.param(FAMILIES["Gemma 3"], LORA, "forward", TOUR, "fp32", marks=MORE),
    ],
)
def test_a_run_equals_a_plain_loop(tmp_path, teacher, section, kl, tour, precision):
    train = {"steps": 4, "precision": precision, "loss_scale": 64}
    job = Distilling(tmp_path, teacher, model=section, tasks={"distill": {"kl": kl}}, train=train)
    model = starting_model(job, section)
    for number, layout in enumerate(tour, 1):
        found = job.fit(min(len(tour), 2), stop_at=4 * number // len(tour), **layout_keys(layout))
    job.assert_equals_plain_loop(model, found, precision)
    stored = [key for file in job.run.rglob("*.safetensors") for key in safe_open(file, "pt").keys()]  # noqa: SIM118
    assert stored and not [key for key in stored if "frozen" in key or "layers.2" in key]


def on_text(folder, **changes):
    documents = write_rows(folder / "text.jsonl", [{"text": row["response"] * 9} for row in ROWS])
    return Distilling(folder, **merged({"data": {"train": documents, "seq_len": 16}, "train": {"steps": 2}}, changes))


@pytest.mark.parametrize("data", [pytest.param({}, marks=MORE), {"separate_documents": True}])
def test_the_logged_loss_is_an_ordinary_runs(tmp_path, data):
    experts = {"config": FAMILIES["Mixtral"], "train": {"z_loss": 0.1, "balance_loss": 0.1}}
    job = on_text(tmp_path, data=data, eval={"at_start": True}, **experts, tasks={"distill": {"kl_weight": 1e-9}})
    own, alone = job.fit(), job.fit(task="pretrain", run_dir=str(tmp_path / "alone"))
    for key in ("loss", "grad_norm", "z_loss", "balance_loss"):
        assert [record[key] for record in own] == pytest.approx([record[key] for record in alone], rel=1e-5)
    job.fit(tasks={"distill": {"kl_weight": 1}}, run_dir=str(tmp_path / "taught"))
    taught, plain = (records(tmp_path / name, "eval")[0] for name in ("taught", "alone"))
    assert taught["perplexity"] == pytest.approx(plain["perplexity"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "changes", "kind"),
    [
        ("a.txt", "some words", {}, api.CorpusTask),
        ("a.jsonl", '{"text": "a", "url": "b"}', {}, api.CorpusTask),
        ("a.jsonl", '{"body": "a"}', {"data": {"fields": {"text": "body"}}}, api.CorpusTask),
        ("a.jsonl", '{"text": "a"}', {"tasks": {"distill": {"rows": "sft"}}}, api.ExampleTask),
        ("a.jsonl", '{"text": "a", "messages": []}', {}, api.ExampleTask),
        ("a.csv", "question,answer\na,b", {}, api.ExampleTask),
    ],
)
def test_the_rows_are_told_by_the_data(tmp_path, name, text, changes, kind):
    (tmp_path / name).write_text(text + "\n")
    values = {"task": "distill", "model": {"config": TINY, "tokenizer": "bytes"}, "train": {"steps": 1}}
    values |= {"data": {"train": str(tmp_path / name)}, "tasks": {"distill": {"teacher": "a/b"}}}
    assert isinstance(task_of(merged(values, changes)), kind)


@pytest.mark.exhaustive
def test_a_resume_takes_a_moved_teacher_and_refuses_another(tmp_path, capsys):
    job = Distilling(tmp_path, train={"steps": 3})
    job.fit(stop_at=1)
    assert "teacher  Qwen3ForCausalLM" in capsys.readouterr().out
    shutil.copytree(tmp_path / "teacher", tmp_path / "moved")
    random_model(TEACHER, 2).save_pretrained(tmp_path / "teacher")
    with pytest.raises(UserError, match=r"tasks\.distill\.teacher: these weights are not those of the teacher"):
        job.fit()
    moved = {"tasks": {"distill": {"teacher": str(tmp_path / "moved")}}}
    job.assert_equals_plain_loop(starting_model(job, {}), job.fit(allow_change=["tasks.distill.teacher"], **moved))
    shutil.rmtree(tmp_path / "moved")
    assert main(["export", str(job.run), "--output", str(tmp_path / "out")]) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.hidden_size == 32


PACKING_LATER = {"data": {"pack": False}, "phases": [{"after": 2, "data": {"pack": True}}]}


def swap_two_tokens(folder):
    described = json.loads((folder / "tokenizer.json").read_bytes())
    ids = described["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(described))


def drop_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("teacher", "damage", "changes", "message"),
    [
        (TEACHER, shutil.rmtree, {}, "tasks.distill.teacher: there is no folder"),
        (
            TEACHER,
            swap_two_tokens,
            {},
            "teacher: its tokenizer is not the student's: the id 97 is 'b' for the teacher and 'a'",
        ),
        (TEACHER, None, {"model": {"add_tokens": ["<new>"]}}, "it has 257 tokens, not 258"),
        (TEACHER, drop_tokenizer, {}, "teacher: it has 272 ids and the student 257"),
        (TEACHER, lambda folder: (folder / "model.safetensors").unlink(), {}, "teacher: cannot read the weights"),
        (TEACHER | {"max_position_embeddings": 32}, None, {}, "data.seq_len: 64 is more than the teacher's 32"),
        (FAMILIES["LFM2"], None, {}, "data.pack: the teacher, a lfm2, is not known to keep"),
        (FAMILIES["LFM2"], None, PACKING_LATER, "phases.0.data.pack: the teacher"),
        (TEACHER, None, {"model": {"freeze": ["layers.2"]}}, "layers.2 matches no parameter"),
        (GPT2, None, layout_keys("tp"), "in the teacher, transformers has no tensor-parallel plan"),
        (GPT2, None, layout_keys("cp"), "in the teacher, 2 does not divide the model's 3 attention heads"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, teacher, damage, changes, message):
    job = Distilling(tmp_path, teacher)
    if damage:
        damage(tmp_path / "teacher")
    with pytest.raises(UserError, match=message):
        EnvTrainer(Recipe.load(merged(job.values, changes)), nproc=2).fit()


def test_a_plan_counts_the_teacher_and_needs_no_weights_of_it(tmp_path):
    job, layout = Distilling(tmp_path, TEACHER | {"intermediate_size": 20000}), Layout("cpu", "fp32", 1, 1)
    (tmp_path / "teacher" / "model.safetensors").unlink()
    taught, alone = (
        Planner(Recipe.load(job.values | {"task": name}), Registry(), layout) for name in ("distill", "sft")
    )
    assert taught.guessed_because is None
    assert taught.as_written().bytes - alone.as_written().bytes > 4 * job.teacher.num_parameters()
    blocks = Setup(Recipe.load(job.values), Registry(), layout, continued=True).spec.blocks
    frozen = [name for name in blocks if "frozen" in name]
    assert frozen == [f"frozen_companions.teacher.model.layers.{n}" for n in range(3)]


def test_the_kit(tmp_path):
    type("Kit", (TaskConformance,), {"recipe": Distilling(tmp_path).values})().test_the_loss_is_a_sum(tmp_path / "a")


@MORE
def test_any_micro_batch_and_ranks(tmp_path):
    kit = type("Kit", (TaskConformance,), {"recipe": on_text(tmp_path).values})()
    kit.test_any_micro_batch_and_ranks_give_the_same_run(tmp_path / "b", 3, 1)


@MORE
def test_an_exact_run_has_the_same_bits_anywhere(tmp_path):
    assert_exact_anywhere(
        Distilling(tmp_path, train={"steps": 4, "exact": True, "precision": "bf16"}, log={"every": 1})
    )
