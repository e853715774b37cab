"""Converts FlagAI's training flags to recipe keys, for `trainer convert` and the layer that runs FlagAI scripts."""

import json
import math
from pathlib import Path

from trainer_core.errors import Problem, UserError
from trainer_core.recipe.convert.draft import Draft, percent
from trainer_core.recipe.convert.flagai_flags import Flags

_ENGINES = {"pytorchDDP": "pytorch", "deepspeed+mpu": "deepspeed"}
NOT_DEEPSPEED = "env_type is not deepspeed"


def training_keys(flags: Flags, ranks: int) -> Draft:
    """Convert everything except the task, the model and the data."""
    draft, accumulation = Draft(), flags.gradient_accumulation_steps

    def steps(key: str, flag: str) -> None:
        count = getattr(flags, flag)
        draft.set(
            key, -(-count // accumulation), f"{flag} {count}" + (f" / {accumulation}" if accumulation > 1 else "")
        )

    draft.set("env", _ENGINES.get(flags.env_type, flags.env_type), "env_type")
    draft.set("seed", flags.seed)
    if flags.save_dir:
        draft.set("run_dir", flags.save_dir, "save_dir")
    sizes = f"batch_size {flags.batch_size} x gradient_accumulation_steps {accumulation} x ranks {ranks}"
    draft.set("train.epochs", flags.epochs)
    draft.set("train.global_batch", flags.batch_size * accumulation * ranks, sizes)
    draft.set("train.micro_batch", flags.batch_size, "batch_size")
    draft.set("train.precision", "fp16" if flags.fp16 else "fp32", "fp16")
    draft.set("train.loss_scale", 2 ** max(0, round(math.log2(flags.bmt_loss_scale))), "bmt_loss_scale; for fp16")
    draft.set("train.loss_scale_window", flags.bmt_loss_scale_steps, "bmt_loss_scale_steps")
    if draft.values["train"]["loss_scale"] != flags.bmt_loss_scale:
        draft.dropped["bmt_loss_scale"] = "the nearest power of two is used"
    if flags.skip_iters:
        draft.set("train.skip_steps", list(range(1, -(-flags.skip_iters // accumulation) + 1)), "skip_iters")
    draft.set("optimizer.lr", flags.lr)
    draft.set("optimizer.betas", [flags.adam_beta1, flags.adam_beta2], "adam_beta1, adam_beta2")
    draft.set("optimizer.eps", flags.eps)
    draft.set("optimizer.weight_decay", flags.weight_decay)
    draft.set("optimizer.clip_norm", flags.clip_grad, "clip_grad")
    if flags.warm_up or flags.warm_up_iters:
        draft.set("schedule.name", flags.bmt_lr_decay_style, "bmt_lr_decay_style")
        draft.set("schedule.min_lr", "10%" if flags.bmt_lr_decay_style == "cosine" else 0)
    else:
        draft.set("schedule.name", "constant", "FlagAI has no schedule without a warm-up")
    if flags.warm_up_iters:
        steps("schedule.warmup", "warm_up_iters")
    else:
        draft.set("schedule.warmup", percent(flags.warm_up), "warm_up")
    steps("eval.every", "eval_interval")
    draft.skip_validation_at_start()
    steps("checkpoint.every", "save_interval")
    draft.set("checkpoint.keep", "all", "as FlagAI does; a number keeps only the newest")
    steps("log.every", "log_interval")
    if flags.checkpoint_activations or flags.deepspeed_activation_checkpointing:
        draft.set("model.activation_checkpointing", True, "checkpoint_activations")
    if flags.wandb:
        draft.set("observers.wandb", {"project": flags.experiment_name, "offline": False}, "wandb; this uploads")
    draft.set("backends.bmtrain.offload", flags.bmt_cpu_offload and flags.fp16, "bmt_cpu_offload, which is for fp16")
    _deepspeed_keys(flags, draft)
    _note_what_is_not_honoured(flags, draft)
    return draft


def _deepspeed_keys(flags: Flags, draft: Draft) -> None:
    if not flags.reads_deepspeed_config or flags.deepspeed_config is None:
        return
    try:
        zero = json.loads(Path(flags.deepspeed_config).read_bytes()).get("zero_optimization", {})
        stage, offload = zero.get("stage", 2), zero.get("offload_optimizer", {}).get("device", "none") != "none"
    except FileNotFoundError:
        draft.dropped["deepspeed_config"] = f"there is no {flags.deepspeed_config}, so ZeRO stage 2 is used"
        return
    except (OSError, ValueError, AttributeError) as error:
        message = f"cannot read {flags.deepspeed_config} ({error}); name a DeepSpeed JSON file"
        raise UserError(Problem(message, "deepspeed_config")) from None
    options = {"zero_stage": stage, "offload": offload, "config": flags.deepspeed_config}
    draft.set("backends.deepspeed", options, "deepspeed_config")


def _note_what_is_not_honoured(flags: Flags, draft: Draft) -> None:
    reasons = {
        "warmup_start_lr": "the warm-up starts from 0",
        "num_checkpoints": "activations are recomputed one layer at a time",
        "already_fp16": "the engine casts the model, and keeps fp32 master weights",
        "tensorboard_dir": "TensorBoard's files are in the run folder, under tensorboard/",
        "wandb_dir": "its files are in the run folder, under wandb/",
    }
    if not flags.reads_deepspeed_config:
        reasons["deepspeed_config"] = NOT_DEEPSPEED
    draft.dropped |= {name: why for name, why in reasons.items() if is_changed(flags, name)}


def is_changed(flags: Flags, name: str) -> bool:
    return bool(getattr(flags, name) != Flags.model_fields[name].default)
