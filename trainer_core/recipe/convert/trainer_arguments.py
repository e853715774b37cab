"""What Axolotl and LLaMA-Factory both leave to transformers' Trainer and to peft, with those libraries' defaults."""

import math
import re
from typing import Annotated

from pydantic import Field

from trainer_core.recipe.convert.draft import percent
from trainer_core.recipe.convert.keys import Keys, Name
from trainer_core.recipe.secrets import text_without_secrets
from trainer_core.recipe.values import Beta, Count, NonNegative, Positive

Share = Annotated[float, Field(ge=0, le=1)]
EIGHT_BITS = "the frozen weights are not quantised, and take twice the memory; model.quantize: nf4 takes less"
FLASH = "attention uses torch's flash kernels, also on packed rows; see model.attention"
SPEED = "it changes only speed or memory"
LAUNCH = "`trainer launch` takes --nproc, --nnodes and --hostfile"
NO_KEY_NEEDED = {
    SPEED: "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers "
    "ddp_* tf32 gradient_checkpointing_kwargs low_cpu_mem_usage torch_empty_cache_steps",
    "see train.compile": "torch_compile*",
    "see train.micro_batch": "auto_find_batch_size eval_batch_size per_device_eval_batch_size",
    "rows are always shuffled": "group_by_length",
    "an epoch's last rows train too": "dataloader_drop_last",
    "launching again continues the run in run_dir; Trainer's checkpoints are not read": "*resume_from_checkpoint*",
    "a checkpoint always holds the optimizer; see checkpoint.snapshot_every": "save_only_model",
    "weights are always safetensors": "save_safetensors",
    "columns that nothing reads are listed at the start": "remove_unused_columns",
    "a key is never stored": "*hub_token *_api_key *_secret *_webhook_url hf_use_auth_token",
    "nothing is uploaded while training": "hub_* push_to_hub push_dataset_to_hub",
    "there are observers for TensorBoard, W&B and MLflow": "*swanlab* *comet* *trackio* *otel*",
}
LACKING = {
    "noise on embeddings (NEFTune)": "neftune_noise_alpha noisy_embedding_alpha",
    "label smoothing": "label_smoothing_factor dpo_label_smoothing",
    "fp8 training": "fp8",
    "options for this optimizer": "optim_args optim_target_modules",
}
MUON = (
    "is not converted, since Muon's learning rates differ by trainer; convert with AdamW, and set optimizer.name: muon"
)
_ADAMW = re.compile(r"(paged_|ao_)?adamw(_(torch|hf|apex|bnb|fused|xla|npu|32bit|8bit|4bit|fp8))*")
_SHAPES = {"linear": "linear", "cosine": "cosine", "cosine_with_min_lr": "cosine"}
_SHAPES |= {"constant": "constant", "constant_with_warmup": "constant"}


def base_model(keys: Keys, key: str, fresh_key: str) -> str:
    name: str = keys.take(key, Name, "")
    if found := re.search(r"(?<![a-z])(gptq|awq|aqlm|nvfp4)(?![a-z])", name.rstrip("/").rpartition("/")[2].lower()):
        keys.lacks(
            key, f"training on {found[1].upper()} weights", "name the unquantised model, and train it with QLoRA"
        )
    if keys.take(fresh_key, bool):
        keys.draft.ask("model.config", f"to train from scratch ({fresh_key}), the keys of {name}'s config.json")
        keys.draft.set("model.tokenizer", name, key)
    elif name:
        keys.draft.set("model.path", name, key)
    else:
        keys.draft.ask("model.path", "the model's folder or hub name")
    if keys.take("trust_remote_code", bool):
        keys.draft.set("model.trust_remote_code", True, "trust_remote_code; this runs the model's own Python code")
    return name


def lora_targets(keys: Keys, key: str, names: list[str]) -> None:
    if whole := [name for name in names if name.rpartition(".")[2] in ("embed_tokens", "lm_head")]:
        keys.lacks(key, f"adapter on {whole[0]}", "train that module in full, or leave it out")
    experts = "; in a mixture of experts, this includes the fused experts too" if names == ["all-linear"] else ""
    keys.draft.set("model.lora.targets", names, key + experts)


def starting_adapter(keys: Keys, key: str, name: str) -> None:
    keys.draft.set("model.lora.adapter", name, key)
    if not keys.draft.get("model.quantize"):
        keys.draft.set("model.quantize", None, "the config decides this, and not the adapter")


def balance(keys: Keys) -> None:
    """Trainer adds the routers' loss only under `output_router_logits`. We always add it in pretraining."""
    draft = keys.draft
    pretrains = draft.get("task") == "pretrain" or (draft.get("task") == "sft" and "path" not in draft.values["model"])
    changes = draft.get("model.config") or {}
    inner = changes.get("text_config")
    if pretrains and not (inner if isinstance(inner, dict) else changes).get("output_router_logits"):
        draft.set("train.balance_loss", 0, "for experts; remove it if the model's config sets output_router_logits")
    if pretrains:
        draft.set("train.balance_bias", 0, "for experts; transformers never moves a router's bias")


def lora_dropout(keys: Keys, is_off: bool) -> None:
    if is_off:
        keys.drop("lora_dropout", "it has no effect there, since the trainer for this task turns all dropout off")
    else:
        keys.carry("lora_dropout", Beta, "model.lora.dropout")


def length_and_batch(keys: Keys, epochs_key: str, epochs: float, micro_key: str, micro: int, ranks: int) -> float:
    """Returns the config's number of epochs, even if max_steps wins."""
    if (steps := keys.take("max_steps", int, 0)) > 0:
        keys.draft.set("train.steps", steps, "max_steps")
        if keys.peek(epochs_key) is not None:
            keys.note(epochs_key, "max_steps wins")
        epochs = keys.take(epochs_key, NonNegative) or epochs
    else:
        epochs = keys.carry(epochs_key, Positive, "train.epochs", epochs)
    micro, times = keys.take(micro_key, Count, micro), keys.take("gradient_accumulation_steps", Count, 1)
    sizes = f"{micro_key} {micro} x gradient_accumulation_steps {times} x ranks {ranks}; see --ranks"
    batch = micro * times * ranks
    if keys.draft.get("task") == "kto":
        group = max(micro, 2)
        keys.draft.set("tasks.kto.group", group, f"{micro_key}, or 2; check: the KL is estimated within each group")
        batch, micro, sizes = -(-batch // group), 1, f"in groups; {sizes}"
    keys.draft.set("train.global_batch", batch, sizes)
    keys.draft.set("train.micro_batch", micro, micro_key)
    return epochs


def optimizer(keys: Keys, key: str, default_lr: float | None) -> None:
    draft, name = keys.draft, keys.take(key, str, "adamw_torch")
    if name == "sgd":
        draft.set("optimizer.name", "sgd", key)
    elif name == "muon":
        keys.fault(key, MUON)
    elif not _ADAMW.fullmatch(name):
        keys.lacks(key, f"optimizer that works as {name} does", "choose adamw_torch")
    elif re.search(r"[48]bit|fp8", name):
        draft.set("optimizer.name", "adamw_8bit", key)
        if "4bit" in name:
            keys.note(key, f"AdamW's state has 8 bits, so it takes more memory than {name}")
        elif "paged" in name:
            keys.note(key, "the 8-bit state is not paged, and stays on the device")
    elif "paged" in name:
        keys.note(key, f"AdamW's state is fp32 and stays on the device, so it takes more memory than {name}")
    if (lr := keys.carry("learning_rate", Positive, "optimizer.lr", default_lr)) is None:
        draft.ask("optimizer.lr", "the config has no learning_rate")
    if name != "sgd":
        betas = [keys.take("adam_beta1", Beta, 0.9), keys.take("adam_beta2", Beta, 0.999)]
        draft.set("optimizer.betas", betas, "adam_beta1 and adam_beta2, or their defaults")
        keys.carry("adam_epsilon", Positive, "optimizer.eps")
    keys.carry("weight_decay", NonNegative, "optimizer.weight_decay", 0.0)
    keys.carry("max_grad_norm", NonNegative, "optimizer.clip_norm", 1.0)
    if draft.get("model.lora") and lr and (ratio := keys.take("loraplus_lr_ratio", Positive)):
        draft.set("optimizer.groups", [{"match": "lora_B", "lr": percent(ratio)}], "loraplus_lr_ratio")


def schedule(keys: Keys, key: str, default: str, default_warmup: int | str, why: str) -> None:
    draft, name = keys.draft, keys.take(key, str, default)
    if name not in _SHAPES:
        keys.lacks(key, f"schedule that works as {name} does", f"choose from {', '.join(_SHAPES)}")
        return
    draft.set("schedule.name", _SHAPES[name], f"{key}, or its default")
    if name == "constant":
        draft.set("schedule.warmup", 0, "Trainer's constant schedule has none")
        keys.drop("warmup_steps warmup_ratio", "Trainer's constant schedule has no warm-up")
    elif (steps := keys.take("warmup_steps", NonNegative)) or (steps == 0 and not keys.peek("warmup_ratio")):
        draft.set("schedule.warmup", percent(steps) if 0 < steps < 1 else int(steps), "warmup_steps")
        keys.drop("warmup_ratio", "warmup_steps wins")
    elif (ratio := keys.take("warmup_ratio", Share)) is not None:
        draft.set("schedule.warmup", percent(ratio), "warmup_ratio")
    else:
        draft.set("schedule.warmup", default_warmup, why)
    if _SHAPES[name] != "constant":
        draft.set("schedule.min_lr", 0, "Trainer's schedules end at zero")
    more = keys.inner("lr_scheduler_kwargs")
    if name == "cosine_with_min_lr":
        more.carry("min_lr", NonNegative, "schedule.min_lr")
        if (rate := more.take("min_lr_rate", Share)) is not None:
            draft.set("schedule.min_lr", percent(rate), "min_lr_rate")
    more.refuse({"such option of a schedule": "*"})


def held_out(keys: Keys, key: str, how: str) -> None:
    if keys.draft.get("data.valid") is not None:
        keys.drop(key, "there is validation data")
    elif (size := keys.take(key, NonNegative, 0)) >= 1:
        keys.draft.ask("data.split", f'shares, as in "95,5", that hold out about {size:g} rows ({key})')
    elif size:
        keys.draft.set("data.split", f"{percent(1 - size)[:-1]},{percent(size)[:-1]}", f"{key}; {how}")


def validation(keys: Keys, patience_key: str, default_strategy: str | None, epochs: float) -> None:
    """Without a `default_strategy`, a period alone turns validation on."""
    draft = keys.draft
    if not {"valid", "split"} & draft.values["data"].keys():
        names = "eval_steps eval_strategy evaluation_strategy evals_per_epoch eval_on_start load_best_model_at_end"
        keys.drop(f"{names} {patience_key} metric_for_best_model", "there is no validation data")
        return
    draft.validate_on_every_row()
    strategy = keys.take("eval_strategy", str | bool, keys.take("evaluation_strategy", str | bool, default_strategy))
    if times := keys.take("evals_per_epoch", NonNegative):
        draft.set("eval.every", _part_of_epoch(keys, times, epochs), "evals_per_epoch")
        keys.drop("eval_steps", "evals_per_epoch wins")
    elif strategy in ("no", False):
        draft.set("eval.every", 0, "eval_strategy, or its default; the last step is always validated")
        keys.drop("eval_steps", "it has no effect without `eval_strategy: steps`")
    elif strategy == "epoch":
        draft.set("eval.every", "1 epoch", "eval_strategy")
        keys.drop("eval_steps", "eval_strategy is epoch")
    elif steps := keys.take("eval_steps", NonNegative):
        draft.set("eval.every", _period(keys, steps), "eval_steps")
    elif strategy == "steps":
        draft.set("eval.every", draft.get("log.every"), "Trainer validates as often as it logs")
    else:
        draft.set("eval.every", 0, "the config sets no interval")
    keys.carry("eval_on_start", bool, "eval.at_start")
    patience = keys.carry(patience_key, Count, "eval.patience")
    if best := keys.take("load_best_model_at_end", bool):
        draft.set("checkpoint.ship", "best", "load_best_model_at_end")
    if (patience or best) and keys.take("metric_for_best_model", str, "loss") not in ("loss", "eval_loss"):
        keys.lacks("metric_for_best_model", "metric for the best step other than the validation loss")


def seed_and_logging(keys: Keys, log_every: int) -> None:
    keys.carry("seed", int, "seed", 42)
    keys.carry("output_dir", Name, "run_dir")
    origin, every = keys.origin("logging_steps"), keys.take("logging_steps", NonNegative, log_every)
    keys.draft.set("log.every", _steps(keys, every) or 1, origin)


def saving(keys: Keys, default_strategy: str, keep: int | str, epochs: float) -> None:
    draft = keys.draft
    strategy = keys.take("save_strategy", str | bool, "steps" if keys.peek("save_steps") else default_strategy)
    if times := keys.take("saves_per_epoch", NonNegative):
        draft.set("checkpoint.every", _part_of_epoch(keys, times, epochs), "saves_per_epoch")
    elif strategy == "steps":
        origin, steps = keys.origin("save_steps"), keys.take("save_steps", NonNegative, 500)
        draft.set("checkpoint.every", _period(keys, steps) if steps else 0, origin)
    elif strategy == "epoch":
        draft.set("checkpoint.every", "1 epoch", "save_strategy, or its default")
    elif strategy in ("no", False, "best"):
        draft.set("checkpoint.every", 0, "save_strategy; the last step is always saved")
        if strategy == "best":
            draft.set("checkpoint.keep_best", True, "save_strategy")
    else:
        keys.fault("save_strategy", "should be no, steps, epoch or best")
    keys.drop("save_steps", "save_strategy or saves_per_epoch wins")
    keys.carry("save_total_limit", Count, "checkpoint.keep", keep)


def wandb(keys: Keys, options: dict[str, str | None], offline: bool, origin: str) -> None:
    given = {name: value for name, value in options.items() if value}
    keys.draft.set("observers.wandb", given | {"offline": offline}, origin if offline else f"{origin}; this uploads")


def mlflow(keys: Keys, options: dict[str, str | None], origin: str) -> None:
    given = {name: text_without_secrets(value) for name, value in options.items() if value}
    keys.draft.set("observers.mlflow", given or True, origin)
    if given.get("tracking_uri") != options.get("tracking_uri"):
        keys.note("mlflow_tracking_uri's login", "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD")


def _steps(keys: Keys, period: float) -> int | None:
    """Below 1, Trainer takes a period for a share of the run. None if the run's length is not in steps."""
    if period >= 1:
        return int(period)
    return math.ceil(period * total) if (total := keys.draft.get("train.steps")) else None


def _period(keys: Keys, steps: float) -> int | str:
    return _steps(keys, steps) or _epochs(steps * keys.draft.get("train.epochs"))


def _part_of_epoch(keys: Keys, times: float, epochs: float) -> int | str:
    """Axolotl takes it for a share of the run, so under max_steps an epoch is max_steps / num_epochs."""
    if total := keys.draft.get("train.steps"):
        return math.ceil(total / (times * epochs))
    return _epochs(1 / times)


def _epochs(count: float) -> str:
    return "1 epoch" if count == 1 else f"{count:.6f}".rstrip("0").rstrip(".") + " epochs"
