"""On-policy distillation, against TRL's DistillationTrainer on the answers that our run sampled."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig, TrainerCallback

from tests.finetuning.support import write_rows
from tests.finetuning.test_distill import TEACHER, Distilling
from tests.grpo.support import PROMPTS, STOPS, without_times
from tests.grpo.test_trl import exported
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, records
from trainer_core import UserError
from trainer_core.tasks import distill


def on_policy(folder, options=None, **changes):
    job = Distilling(folder, TEACHER | {"vocab_size": 257}, TINY | {"initializer_range": 0.2}, **changes)
    GenerationConfig(eos_token_id=STOPS).save_pretrained(job.start)
    own = {"teacher": str(folder / "teacher"), "on_policy": True, "max_new_tokens": 12}
    job.values["tasks"]["distill"] = own | (options or {})
    return job


@pytest.fixture
def written(monkeypatch):
    """Each training step's prompts and answers, as ids."""
    steps, answered = {}, distill._OnPolicy._answered

    def noting(self, prompts, turn):
        rollout = answered(self, prompts, turn)
        sides = [row[0].sequences[0] for row in rollout.rows]
        own = [(one.ids[: one.prompt_length].tolist(), one.ids[one.prompt_length :].tolist()) for one in sides]
        steps[turn.step if turn.split == "train" else turn.split] = own
        return rollout

    monkeypatch.setattr(distill._OnPolicy, "_answered", noting)
    return steps


@pytest.mark.parametrize("direction", [None, pytest.param("forward", marks=pytest.mark.exhaustive)])
def test_the_loss_and_gradient_are_trls(tmp_path, written, direction):
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    keys = {"train": {"steps": 1}, "optimizer": {"name": "sgd", "lr": 0.1, "clip_norm": None}}
    keys["data"] = {"train": write_rows(tmp_path / "prompts.jsonl", PROMPTS), "split": "100"}
    job = on_policy(tmp_path, {"kl": direction} if direction else {}, **keys)
    [ours], before, after = job.fit(), load_file(job.start / "model.safetensors"), exported(job, 1)
    answers, gradients = {bytes(prompt).decode(): answer for prompt, answer in written[1]}, {}
    tokenizer = AutoTokenizer.from_pretrained(job.run / "model")
    tokenizer.pad_token = tokenizer.eos_token

    class Given(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return [answers[bytes(ids).decode()] for ids in prompt_ids]

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    settings = {"per_device_train_batch_size": 5, "max_steps": 1, "max_grad_norm": 0.0, "beta": float(not direction)}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "logging_steps": 1, "save_strategy": "no"}
    config, rows = DistillationConfig(str(tmp_path / "trl"), **settings), Dataset.from_dict({"prompt": [*answers]})
    student = job.kind.from_pretrained(job.start)
    trainer = Given(student, job.teacher, config, rows, processing_class=tokenizer, callbacks=[Keep()])
    trainer.train()
    assert len({*map(len, answers.values())}) > 2
    assert ours["loss"] == ours["kl"] == pytest.approx(trainer.state.log_history[0]["loss"], abs=1e-5)
    for name, gradient in gradients.items():
        torch.testing.assert_close((before[name] - after[name]) / 0.1, gradient, atol=1e-5, rtol=0)
    assert len(gradients) == len(before)


def reverse_kl(student, teacher, pairs):
    each = []
    for prompt, answer in pairs:
        logits = (one(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for one in (student, teacher))
        each.append(torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=one) for one in logits)))
    return torch.cat(each).mean().item()


def test_validation_is_on_the_students_answers(tmp_path, written):
    job = on_policy(tmp_path, train={"steps": 2}, eval={"max_samples": 3})
    job.fit()
    expected = reverse_kl(job.kind.from_pretrained(job.run / "model"), job.teacher, written["valid"])
    assert len(written["valid"]) == 3 and records(job.run, "eval")[-1]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_share_of_the_steps_leaves_the_others_as_they_were(tmp_path, written):
    job = on_policy(tmp_path, {"on_policy": 0.5}, train={"steps": 4})
    off = {"distill": {"on_policy": False, "max_new_tokens": 256}}
    expected = job.fit(run_dir=str(tmp_path / "off"), tasks=off)[0]
    job.fit(stop_at=1)
    exported(job, 1)
    first, second, *_ = job.fit()
    assert sorted(written) == [2, 4] and all(bytes(prompt).startswith(b"#") for prompt, _ in written[2])
    assert (first["loss"], first["next_token_loss"]) == pytest.approx((expected["distill_loss"], expected["loss"]))
    student = job.kind.from_pretrained(tmp_path / "step-1")
    assert second["loss"] == pytest.approx(reverse_kl(student, job.teacher, written[2]), abs=1e-5)


@pytest.mark.parametrize("share", [True, pytest.param(0.5, marks=pytest.mark.exhaustive)])
def test_an_exact_run_moves_between_engines(tmp_path, share):
    job = on_policy(tmp_path, {"on_policy": share, "answers_at_once": 2}, train={"steps": 3, "exact": True})
    expected = job.fit(run_dir=str(tmp_path / "alone"))
    job.fit(stop_at=1)
    assert without_times(job.fit(2, **layout_keys("bmtrain3"))) == without_times(expected)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"rows": "pretrain"}, {}, "documents have no prompt"),
        ({"on_policy": 0.5}, {"data": {"train": __file__}}, "documents have no prompt"),
        ({"kl_weight": 0.3}, {}, "kl_weight: has no effect"),
        ({"on_policy": False}, {}, "max_new_tokens: has no effect"),
        ({"on_policy": 0.5}, {"data": {"train_on_prompt": True}}, "no prompt to answer"),
        ({"on_policy": 0.5}, {"train": {"spikes": True}}, "cannot tell a spike"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, changes, message):
    with pytest.raises(UserError, match=message):
        on_policy(tmp_path, options, **changes).fit()
