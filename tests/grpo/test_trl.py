"""Our losses, gradients and logged values against those of TRL's GRPOTrainer, on the answers that our run sampled."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, TrainerCallback

from tests.grpo import rewards
from tests.grpo.support import PROMPTS, STOPS, Grpo
from tests.harness.runs import TINY
from trainer_core.cli import main
from trainer_core.tasks.grpo import task

MORE = pytest.mark.exhaustive
NAMES = {"group": "num_generations", "loss": "loss_type", "mask_cut_off": "mask_truncated_completions"}
LOGGED = {
    **{name: name for name in ("reward", "reward_std")},
    **{"reward/vowels": "rewards/vowels/mean", "reward/low_ids": "rewards/low_ids/mean"},
    **{"flat_groups": "frac_reward_zero_std", "answer_length": "completions/mean_length"},
    "cut_off": "completions/clipped_ratio",
}
CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PROMPTS]
CAPPED = TINY | {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None}


def replayed(job, steps, rows, options):
    """TRL's logs and gradients, when it is given these answers in place of its own."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, gradients = AutoTokenizer.from_pretrained(job.run / "model"), []
    tokenizer.pad_token = tokenizer.eos_token
    ordered = [{"limit": None} | rows[number] for step in steps for number in step]

    class Given(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            own = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            groups = steps[self.state.global_step].values()
            assert [list(ids) for ids in prompt_ids] == [prompt for prompt, answers in groups for _ in answers]
            return [ids for _, answers in groups for ids in answers], *own[1:]

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    settings = {"per_device_train_batch_size": 12, "shuffle_dataset": False}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "logging_steps": 1, "save_strategy": "no"}
    settings |= {"num_generations": 4, "max_completion_length": 12, "reward_weights": [1, 0.5], "max_steps": len(steps)}
    config = GRPOConfig(str(job.folder / "trl"), **settings, **{NAMES.get(k, k): v for k, v in options.items()})
    functions, data = [rewards.vowels, rewards.low_ids], Dataset.from_list(ordered)
    trainer = Given(job.model(), functions, config, data, processing_class=tokenizer, callbacks=[Keep()])
    trainer.eos_token_ids = STOPS
    trainer.train()
    return trainer.state.log_history[:-1], gradients


@pytest.mark.parametrize(
    ("options", "rows", "config"),
    [
        ({}, PROMPTS, TINY),
        ({"beta": 0.3, "temperature": 0.7, "loss": "grpo"}, CHATS, TINY),
        pytest.param({"loss": "dr_grpo", "scale_rewards": "none"}, PROMPTS, TINY, marks=MORE),
        pytest.param({"mask_cut_off": True, "scale_rewards": "batch", "beta": 0.1}, PROMPTS, TINY, marks=MORE),
        pytest.param({"mask_cut_off": True, "loss": "grpo", "temperature": 1.5}, PROMPTS, CAPPED, marks=MORE),
    ],
)
def test_each_steps_loss_and_gradient_are_trls(tmp_path, monkeypatch, options, rows, config):
    steps, answered = [], task.Grpo._answered

    def noting(self, prompts, turn):
        groups, logged = answered(self, prompts, turn)
        pairs = zip(prompts, groups, strict=True)
        steps.append({p.columns["number"]: (p.ids, [one.sample.ids for one in group]) for p, group in pairs})
        return groups, logged

    monkeypatch.setattr(task.Grpo, "_answered", noting)
    monkeypatch.setattr(task.Grpo, "_text", lambda self, sample: self.text_of(sample.ids))  # TRL keeps our odd stops
    keys = {"optimizer": {"name": "sgd", "lr": 0.1, "clip_norm": None}, "model": {"chat_template": "plain"}}
    job = Grpo(tmp_path, config, rows, options, train={"steps": 3}, data={"split": "100"}, **keys)
    weights = [load_file(job.start / "model.safetensors")]
    for step in (1, 2, 3):
        found = job.fit(stop_at=step)
        weights.append(exported(job, step))
    logs, gradients = replayed(job, steps, rows, options)
    assert len({len(ids) for _, answers in steps[0].values() for ids in answers}) > 3
    for ours, theirs, before, after, expected in zip(found, logs, weights, weights[1:], gradients, strict=False):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        same = LOGGED | {"kl": "kl"} if "beta" in options else LOGGED
        for name, theirs_name in (same if "mask_cut_off" in options else same | {"entropy": "entropy"}).items():
            assert ours[name] == pytest.approx(theirs[theirs_name], abs=1e-5), name
        largest = max(one.abs().max().item() for one in expected.values())
        assert largest > 1e-3
        gap = min(1e-5, largest / 1000)  # unscaled advantages give small gradients
        for name, gradient in expected.items():
            torch.testing.assert_close((before[name] - after[name]) / 0.1, gradient, atol=gap, rtol=0)
    assert len(logs) == len(gradients) == 3


def exported(job, step):
    folder = job.folder / f"step-{step}"
    assert main(["export", str(job.run), "--output", str(folder), "--no-check"]) == 0
    return load_file(folder / "model.safetensors")
