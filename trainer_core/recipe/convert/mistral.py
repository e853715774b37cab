"""A mistral-finetune config as a recipe."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from trainer_core.errors import Problem, UserError, nearest
from trainer_core.recipe.convert.draft import Draft, percent
from trainer_core.recipe.convert.sources import with_unique_names
from trainer_core.recipe.explain import validated
from trainer_core.recipe.options import Options
from trainer_core.recipe.secrets import text_without_secrets
from trainer_core.recipe.values import Beta, Count, CountOrZero, NonNegative, Positive

Blank = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


class _Section(Options):
    model_config = ConfigDict(extra="allow", protected_namespaces=(), coerce_numbers_to_str=True)


class _Data(_Section):
    data: Blank = ""
    instruct_data: Blank = ""
    eval_instruct_data: Blank = ""


class _Optim(_Section):
    lr: Positive = 1e-4
    weight_decay: NonNegative = 0.1
    pct_start: Beta = 0.05


class _Lora(_Section):
    enable: bool = True
    rank: Count = 16
    dropout: Beta = 0.0
    scaling: Positive = 2.0


class _Wandb(_Section):
    project: Blank = ""
    run_name: Blank = ""
    offline: bool = False
    key: Blank = ""


class _MLflow(_Section):
    tracking_uri: Blank = ""
    experiment_name: Blank = ""


class Config(_Section):
    model_id_or_path: Blank = ""
    run_dir: Blank = ""
    data: _Data = Field(default_factory=_Data)
    optim: _Optim = Field(default_factory=_Optim)
    lora: _Lora = Field(default_factory=_Lora)
    wandb: _Wandb = Field(default_factory=_Wandb)
    mlflow: _MLflow = Field(default_factory=_MLflow)
    seq_len: Count = 2048
    batch_size: Count = 1
    num_microbatches: Count = 1
    max_steps: Count = 100
    seed: CountOrZero = 0
    max_norm: NonNegative = 1.0
    ckpt_freq: CountOrZero = 0
    no_ckpt: bool = False
    num_ckpt_keep: Count | None = 3
    save_adapters: bool = True
    ckpt_only_lora: bool = True
    eval_freq: CountOrZero = 0
    no_eval: bool = True
    log_freq: Count = 1
    checkpoint: bool = True


def from_mistral(values: dict[str, Any], ranks: int | None) -> Draft:
    config, draft, ranks = validated(Config, values), Draft(), ranks or 1
    draft.set("seed", config.seed)
    if config.run_dir:
        draft.set("run_dir", config.run_dir)
    _model_keys(config, draft)
    _data_keys(config, draft)
    sizes = f"batch_size {config.batch_size} x num_microbatches {config.num_microbatches} x ranks {ranks}; see --ranks"
    draft.set("train.steps", config.max_steps, "max_steps")
    draft.set("train.global_batch", config.batch_size * config.num_microbatches * ranks, sizes)
    draft.set("train.micro_batch", config.batch_size, "batch_size")
    draft.set("train.balance_loss", 0, "mistral-finetune has none")
    draft.set("train.balance_bias", 0, "mistral-finetune has none")
    draft.set("optimizer.lr", config.optim.lr)
    draft.set("optimizer.betas", [0.9, 0.95], "fixed in mistral-finetune")
    draft.set("optimizer.weight_decay", config.optim.weight_decay)
    draft.set("optimizer.clip_norm", config.max_norm, "max_norm")
    draft.set("schedule.name", "one_cycle")
    draft.set("schedule.warmup", percent(config.optim.pct_start), "optim.pct_start")
    draft.set("checkpoint.every", 0 if config.no_ckpt else config.ckpt_freq, "ckpt_freq; the last step is always saved")
    draft.set("checkpoint.keep", config.num_ckpt_keep or "all", "num_ckpt_keep")
    draft.set("log.every", config.log_freq, "log_freq")
    draft.set("backends.pytorch.strategy", "fsdp", "as in mistral-finetune")
    _tracker_keys(config, draft)
    for name in sorted(config.model_fields_set & {"save_adapters", "ckpt_only_lora"}):
        draft.dropped[name] = "model/ holds the adapter, and `trainer export --merge` writes the merged model"
    draft.dropped.update(_unknown_keys(config, ""))
    return draft


def _model_keys(config: Config, draft: Draft) -> None:
    if config.model_id_or_path:
        draft.set("model.path", config.model_id_or_path, "model_id_or_path")
    else:
        draft.ask("model.path", "the model's folder or hub name")
    draft.set("model.activation_checkpointing", config.checkpoint, "checkpoint")
    if (lora := config.lora).enable:
        draft.set("model.lora.rank", lora.rank)
        draft.set("model.lora.alpha", lora.scaling * lora.rank, f"lora.scaling {lora.scaling:g} x rank")
        draft.set("model.lora.dropout", lora.dropout)
        draft.set("model.lora.targets", "all-linear")
    else:
        draft.dropped |= {f"lora.{name}": "lora.enable is false" for name in sorted(lora.model_fields_set - {"enable"})}


def _data_keys(config: Config, draft: Draft) -> None:
    data = config.data
    texts, chats = _sources(data.data, "data.data"), _sources(data.instruct_data, "data.instruct_data")
    valid = [] if config.no_eval else _sources(data.eval_instruct_data, "data.eval_instruct_data")
    draft.set("task", "pretrain" if texts and not chats and not valid else "sft")
    if texts or chats:
        draft.set("data.train", _blend([*chats, *texts]), "data.instruct_data and data.data")
    else:
        draft.ask("data.train", "a .jsonl file or folder, or a list of {path, weight}")
    draft.set("data.seq_len", config.seq_len)
    if draft.get("task") == "pretrain":
        draft.set("data.bos", True, "as in mistral-finetune")
        draft.set("data.separate_documents", True, "as in mistral-finetune")
    else:
        draft.set("data.pack", True, "as in mistral-finetune")
        draft.set("data.too_long", "truncate", "where mistral-finetune carries the rest over into the next row")
        draft.set("data.template_args", {}, "mistral-finetune has none")
    if config.no_eval:
        given = {"eval_freq": config.eval_freq, "data.eval_instruct_data": data.eval_instruct_data}
        draft.dropped |= {name: "no_eval is true" for name, value in given.items() if value}
    else:
        draft.set("data.valid", _blend(valid) if valid else None, "data.eval_instruct_data; may stay empty")
        draft.set("eval.every", config.eval_freq, "eval_freq")
        draft.validate_on_every_row()


def _sources(text: str, key: str) -> list[tuple[str, float]]:
    sources = []
    for entry in filter(None, map(str.strip, text.split(","))):
        path, colon, weight = (part.strip() for part in entry.partition(":"))
        try:
            share = float(weight) if colon else 1.0
        except ValueError:
            share = math.nan
        if not path or not 0 <= share < math.inf:
            raise UserError(Problem(f"cannot read {entry!r}; write path or path:weight, with commas between", key))
        sources.append((path, share))
    return sources


def _blend(sources: list[tuple[str, float]]) -> Any:
    if len(sources) == 1:
        return sources[0][0]
    return with_unique_names([{"path": path, "weight": weight} for path, weight in sources])


def _tracker_keys(config: Config, draft: Draft) -> None:
    wandb, mlflow = config.wandb, config.mlflow
    if wandb.project:
        options = {"project": wandb.project, "run_name": wandb.run_name or None, "offline": wandb.offline}
        draft.set("observers.wandb", options, "wandb" if wandb.offline else "wandb; this uploads")
    else:
        draft.dropped |= {f"wandb.{name}": "wandb.project is empty" for name in sorted(wandb.model_fields_set)}
    if wandb.key:
        draft.dropped["wandb.key"] = "a key is never stored; run `wandb login`"
    if address := text_without_secrets(mlflow.tracking_uri):
        draft.set("observers.mlflow", {"tracking_uri": address, "project": mlflow.experiment_name or "envtrainer"})
        if address != mlflow.tracking_uri:
            draft.dropped["mlflow.tracking_uri's login"] = "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
    else:
        draft.dropped |= {f"mlflow.{name}": "mlflow.tracking_uri is empty" for name in sorted(mlflow.model_fields_set)}


def _unknown_keys(section: _Section, under: str) -> Iterator[tuple[str, str]]:
    known = type(section).model_fields
    for name, value in section:
        if isinstance(value, _Section):
            yield from _unknown_keys(value, f"{under}{name}.")
        elif name not in known:
            guess = nearest(name, known, cutoff=0.85)
            yield under + name, "a recipe has no such key" + (f"; did you mean {under}{guess}?" if guess else "")
