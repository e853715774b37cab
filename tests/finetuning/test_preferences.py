"""IPO, SimPO, ORPO and KTO: against TRL on fixed answers, and against plain loops across engines."""

import copy
import re
from collections import Counter

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetuning.support import ROWS, Job, held_out, log_probability, shown, task_for, task_of, write_rows
from tests.finetuning.test_engines import LORA, OTHER_TOUR, TOUR, starting_model
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, merged
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance import TaskConformance
from trainer_core.model.frozen import attach
from trainer_core.plugins.progress import Progress
from trainer_core.run.plan import Plan, make_plan, training_rows

MORE = pytest.mark.exhaustive
RATED = [{"prompt": row["prompt"], "completion": row["response"], "label": n % 3 > 0} for n, row in enumerate(ROWS)]
KTO = {"beta": 0.3, "group": 3, "undesirable_weight": 1.7}


class Preferring(Job):
    """`kind` is `kto`, or a loss of `dpo`."""

    def __init__(self, folder, kind, config=TINY, **changes):
        own = {"tasks": {"kto": KTO} if kind == "kto" else {"dpo": {"loss": kind, "beta": 0.3}}}
        super().__init__(folder, "kto" if kind == "kto" else "dpo", config, **merged(own, changes))
        self.loss_kind = kind
        if kind == "kto":
            write_rows(folder / "rows.jsonl", RATED)

    def steps(self):
        if self.task == "dpo":
            yield from super().steps()
            return
        task = task_of(self.values)
        plan = make_plan(task.recipe, datasets := task.datasets(), Plan(), Progress())
        row = training_rows(plan, datasets)
        for step in range(1, plan.steps + 1):
            yield [[ROWS[n] for n in numbers_in(task, row(number))] for number in plan.rows_of(step)]

    def loss(self, model, reference, rows):
        if self.task == "dpo":
            return torch.stack([self._pair_loss(model, reference, row) for row in rows]).mean()
        groups = rows if isinstance(rows[0], list) else [rows[::2], rows[1::2]]  # the six held-out ones

        def gain(asked, answered):
            texts = asked["prompt"], answered["response"]
            return log_probability(model, *texts) - log_probability(reference, *texts).detach()

        losses = []
        for group in groups:
            kl = max(0.0, sum(gain(row, group[at - 1]).item() for at, row in enumerate(group)) / len(group))
            for row in group:
                liking = torch.sigmoid(0.3 * (gain(row, row) - kl))
                losses.append(1 - liking if RATED[ROWS.index(row)]["label"] else 1.7 * liking)
        return torch.stack(losses).mean()

    def _pair_loss(self, model, reference, row):
        def mean(one, side):
            return log_probability(one, row["prompt"], row[side]) / (len(row[side]) + 1)

        def loss(better, worse):
            ahead, behind = mean(model, better), mean(model, worse)
            if self.loss_kind == "ipo":
                return (ahead - behind - (mean(reference, better) - mean(reference, worse)).detach() - 1 / 0.6) ** 2
            if self.loss_kind == "simpo":
                return -logsigmoid(0.3 * (ahead - behind) - 0.5)
            return -ahead - 0.3 * logsigmoid(ahead.exp().logit() - behind.exp().logit())

        return row["p_chosen"] * loss("chosen", "rejected") + (1 - row["p_chosen"]) * loss("rejected", "chosen")


def numbers_in(task, row):
    return [int(number) for number in re.findall(r"#(\d+)#", task.tokenizer.decode(task.show(row)["input_ids"]))]


def assert_same_gradients(ours, theirs):
    pairs = [(p.grad, theirs.get_parameter(name).grad) for name, p in ours.named_parameters() if p.requires_grad]
    assert max(own.abs().max() for own, _ in pairs) > 1e-2
    print(f"largest gap in a gradient: {max((own - other).abs().max() for own, other in pairs):.1e}")
    for own, other in pairs:
        torch.testing.assert_close(own, other, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["sigmoid", "ipo", "simpo", "orpo", "kto"])
def test_losses_and_gradients_equal_trls(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from tests.finetuning.test_trl import datasets, random_model, trl

    pairs = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in ROWS[:6]]
    rows = RATED[:6] if kind == "kto" else pairs
    job = Preferring(tmp_path, kind, data={"split": "100", "valid": write_rows(tmp_path / "six.jsonl", rows)})
    task = task_of(merged(job.values, {"tasks": {"kto": {"group": 6}}}))
    task.tokenizer.save(tmp_path / "tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer", split_special_tokens=False, pad_token="<pad>")
    tokenizer.bos_token = tokenizer.eos_token
    common = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    common["eval_dataset"] = common["train_dataset"]  # which it does not shuffle
    settings = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": [], "beta": 0.3}
    settings |= {"gradient_checkpointing": False, "per_device_train_batch_size": 6}
    model, reference = (random_model(AutoModelForCausalLM, seed) for seed in (1, 0))
    copies = copy.deepcopy([model, reference])
    if kind == "kto":
        theirs = trl.KTOTrainer(*copies, args=trl.KTOConfig(**settings, undesirable_weight=1.7), **common)
    elif kind in ("sigmoid", "ipo"):
        theirs = trl.DPOTrainer(*copies, args=trl.DPOConfig(**settings, loss_type=[kind]), **common)
    elif kind == "simpo":
        from trl.experimental.cpo import CPOConfig, CPOTrainer

        theirs = CPOTrainer(copies[0], args=CPOConfig(**settings, loss_type=kind, cpo_alpha=0.0), **common)
    else:
        from trl.experimental.orpo import ORPOConfig, ORPOTrainer

        theirs = ORPOTrainer(copies[0], args=ORPOConfig(**settings), **common)
    examples = list(theirs.eval_dataset)
    if kind in ("simpo", "orpo"):  # these two add a start token that the tokenizer does not
        examples = [{key: one[1:] if isinstance(one, list) else one for key, one in row.items()} for row in examples]
    inputs = theirs.data_collator(examples)
    if kind == "orpo":  # its next-token term is a mean over the micro-batch; ours is each pair's, over the answer
        chosen, rejected = theirs.concatenated_forward(theirs.model, inputs)[:2]
        expected = (-chosen - theirs.odds_ratio_loss(chosen, rejected)[0]).mean()
    else:
        expected = theirs.compute_loss(theirs.model, inputs)

    if task.needs_reference:
        attach(model, "reference", reference)
    valid = task.datasets().valid
    batch = task.collate([valid[number] for number in range(len(valid))])
    output = task.loss(model, batch)
    ours = output.loss / task.measure(batch).weight
    print(f"{kind}: ours {ours:.8f}, TRL's {expected:.8f}")
    assert ours.item() == pytest.approx(expected.item(), abs=1e-5, rel=0)
    assert kind != "kto" or output.metrics["kl"] > 0.1
    (ours + expected).backward()
    assert_same_gradients(model, theirs.model)


@pytest.mark.parametrize(
    ("kind", "section", "tour", "precision"),
    [
        *((kind, {}, ("ddp",), "fp32") for kind in ("ipo", "simpo", "orpo", "kto")),
        pytest.param("kto", {}, TOUR, "fp32", marks=MORE),
        pytest.param("kto", LORA, (*TOUR, "fsdp"), "bf16", marks=MORE),
        pytest.param("kto", {}, ("ddp", "cp", "deepspeed3", "bmtrain3"), "bf16", marks=MORE),
        pytest.param("kto", LORA, OTHER_TOUR, "fp32", marks=MORE),
        pytest.param("ipo", LORA, ("bmtrain3", "deepspeed3", "cp"), "fp32", marks=MORE),
        pytest.param("simpo", LORA, ("bmtrain3", "deepspeed3", "tp"), "fp32", marks=MORE),
        pytest.param("orpo", {}, ("bmtrain3", "deepspeed3", "cp"), "fp32", marks=MORE),
    ],
)
def test_a_run_equals_a_plain_loop(tmp_path, kind, section, tour, precision):
    config = TINY | {"attention_dropout": 0.0 if "cp" in tour else 0.5}  # which must be off
    job = Preferring(tmp_path, kind, config, model=section, train={"steps": 4, "precision": precision})
    for number, layout in enumerate(tour, 1):
        found = job.fit(min(len(tour), 2), stop_at=4 * number // len(tour), **layout_keys(layout))
    job.assert_equals_plain_loop(starting_model(job, section).eval(), found, precision)


@pytest.mark.parametrize("kind", ["ipo", "simpo", "orpo", "kto"])
def test_the_kit(tmp_path, kind):
    kit = type("Kit", (TaskConformance,), {"recipe": Preferring(tmp_path, kind).values})()
    kit.test_the_loss_is_a_sum(tmp_path / "a")


@MORE
@pytest.mark.parametrize("kind", ["ipo", "simpo", "orpo", "kto"])
def test_any_micro_batch_and_ranks(tmp_path, kind):
    kit = type("Kit", (TaskConformance,), {"recipe": Preferring(tmp_path, kind).values})()
    kit.test_any_micro_batch_and_ranks_give_the_same_run(tmp_path / "b", 3, 1)


def assert_exact_anywhere(job):
    whole = job.fit(run_dir=str(job.folder / "whole"))
    job.fit(2, stop_at=2, **layout_keys("bmtrain3"))
    moved = job.fit(3, **layout_keys("fsdp"))
    for key in ("loss", "grad_norm", "fingerprint"):
        assert [record[key] for record in moved] == [record[key] for record in whole]


@MORE
@pytest.mark.parametrize(("kind", "section"), [("kto", {}), ("orpo", {"lora": {"dropout": 0.1}})])
def test_an_exact_run_has_the_same_bits_anywhere(tmp_path, kind, section):
    assert_exact_anywhere(
        Preferring(tmp_path, kind, model=section, train={"steps": 4, "exact": True}, log={"every": 1})
    )


def test_only_two_losses_hold_a_reference(tmp_path):
    for kind, held in {"sigmoid": True, "ipo": True, "simpo": False, "orpo": False}.items():
        assert task_of(Preferring(tmp_path / kind, kind).values).needs_reference is held
    with pytest.raises(UserError, match=r"tasks\.dpo\.gamma: is the margin of simpo"):
        task_of(Preferring(tmp_path, "ipo", tasks={"dpo": {"gamma": 1}}).values)


def test_orpo_stays_finite_on_an_answer_that_is_certain(tmp_path, monkeypatch):
    task, losses = task_of(Preferring(tmp_path, "orpo").values), torch.tensor([0.0, 3.0], requires_grad=True)
    monkeypatch.setattr("trainer_core.api.row_losses", lambda *_: losses.double(), raising=False)
    loss = task.loss(None, {"labels": torch.ones(2, 3), "p_chosen": torch.ones(1)}).loss
    loss.backward()
    assert loss.isfinite() and losses.grad.isfinite().all()


def test_each_layout_of_a_rated_row(tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "qars", strict=True)]
    rows = [
        {"prompt": "q ", "completion": "a", "label": False},
        {"instruction": "q", "output": "a", "kto_tag": "True"},
        {"messages": turns, "label": 0},
        {"prompt": turns[:3], "completion": turns[3:], "label": "1"},
        {"prompt": "q ", "completion": "left out", "label": True, "train": False},
    ]
    task = task_for(tmp_path, rows, "kto", {"chat_template": "plain"})
    assert re.findall(r"\[(.*?)\]", shown(task)[0]) == ["a$", "a$", "s$", "s$"]
    assert task.show(task.datasets().valid[0])["desirable"] == [False, True, False, True]
    assert [task.tokenizer.decode(one.expected) for one in task.questions("valid", 9)] == ["a", "s"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "completion": "a", "label": 0.5}, "line 1: `label` is '0.5'. Give true or false"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "line 1: a row needs a `label`"),
        ({"text": "words", "label": True}, "line 1: a row needs `prompt` and `completion`"),
    ],
)
def test_a_bad_rated_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        task_for(tmp_path, [row], "kto").datasets()


def test_a_changed_run_goes_on_with_unseen_examples(tmp_path, capsys):
    job = Preferring(tmp_path, "kto", train={"steps": 2, "global_batch": 2})
    job.fit()
    assert "24 train, 6 valid" in (out := capsys.readouterr().out) and "6.0 examples per step" in out
    job.fit(train={"steps": 4})
    capsys.readouterr()
    for step in range(1, 5):
        assert main(["batch", str(job.run / "recipe.yaml"), f"--step={step}"]) == 0
    assert Counter(map(int, re.findall(r"#(\d+)#", out := capsys.readouterr().out))) == {
        number: 1 for number, row in enumerate(ROWS) if row not in held_out(ROWS)
    }
    assert out.count("undesirable") == sum(not row["label"] for row in RATED if row not in held_out(RATED))
