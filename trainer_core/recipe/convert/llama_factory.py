"""A LLaMA-Factory config as a recipe."""

from pathlib import Path
from typing import Any

from trainer_core.errors import refuse
from trainer_core.recipe.convert import trainer_arguments as shared
from trainer_core.recipe.convert.draft import Draft
from trainer_core.recipe.convert.keys import Keys, Name
from trainer_core.recipe.convert.llama_factory_data import Names, data_keys
from trainer_core.recipe.convert.sharding import sharding
from trainer_core.recipe.values import Count, NonNegative, Positive

_TASKS = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_LACKING = shared.LACKING | {
    "GaLore": "use_galore",
    "APOLLO": "use_apollo",
    "BAdam": "use_badam",
    "Adam-mini": "use_adam_mini",
    "PiSSA": "pissa_init",
    "DFT loss": "use_dft_loss",
    "ASFT loss": "use_asft_loss",
    "EAFT loss": "use_eaft_loss",
    "variant of DPO's loss": "pref_ftx pref_bco_weight ld_alpha",
    "reference model other than the starting model": "ref_model ref_model_adapters",
    "LLaMA Pro": "use_llama_pro",
    "mixture of depths": "mixture_of_depths",
    "shifted attention": "shift_attn",
    "way to initialise a token from its description": "new_special_tokens_config",
    "such key, though model.config can do the same": "rope_scaling",
    "way to merge an adapter first, other than `trainer export --merge`": "create_new_adapter",
    "Megatron engine": "use_mca use_megatron_bridge use_hyper_parallel *_model_parallel_size",
    "KTransformers engine": "use_kt",
    "way to train without shuffling": "disable_shuffling",
    "way to split special tokens": "split_special_tokens",
    "such key, though a message with `weight: 0` carries no loss": "mask_history",
    "default system message, other than the chat template's": "default_system",
    "format for tools other than the chat template's": "tool_format",
}
_NO_KEY_NEEDED = shared.NO_KEY_NEEDED | {
    "it chooses kernels, and changes only speed or memory": "enable_liger_kernel use_unsloth* use_v1_kernels "
    "use_reentrant_gc",
    "rows are tokenised once, into ENVTRAINER_CACHE": "preprocessing_* overwrite_cache cache_dir tokenized_path "
    "streaming buffer_size data_shared_file_system",
    "`trainer report` draws the curves": "plot_loss",
    "a run in run_dir is continued; --fresh starts again": "overwrite_output_dir",
    "what trains always has fp32 master weights": "pure_bf16 upcast_*",
    "no dataset has media that it applies to": "image_* video_* audio_* media_dir "
    "freeze_vision_tower freeze_multi_modal_projector",
    "model.add_tokens grows the embeddings": "resize_vocab",
    "each validation source is always reported too": "eval_on_each_dataset",
    "see `trainer eval --generate`": "predict_with_generate do_predict compute_accuracy",
    "a run validates whenever it has validation data": "do_eval",
    shared.LAUNCH: "ray_* master_addr master_port resources_per_worker",
}


def from_llama_factory(values: dict[str, Any], ranks: int | None, file: Path) -> Draft:
    keys = Keys(values, file)
    if not keys.take("do_train", bool):
        keys.fault("do_train", "is not true, so this config trains nothing; see `trainer export` and `trainer eval`")
    if (stage := keys.take("stage", str, "sft")) not in _TASKS:
        keys.lacks("stage", f"task for {stage.upper()}", f"the stages that convert are {', '.join(_TASKS)}")
    if keys.take("use_muon", bool):
        keys.fault("use_muon", shared.MUON)
    refuse(keys.problems)
    keys.refuse(_LACKING)
    keys.draft.set("task", task := _TASKS[stage], "stage")
    if task == "dpo":
        keys.carry("pref_beta", Positive, "tasks.dpo.beta", 0.1)
        if (loss := keys.take("pref_loss", str, "sigmoid")) in ("ipo", "simpo", "orpo"):
            keys.draft.set("tasks.dpo.loss", loss, "pref_loss")
        elif loss != "sigmoid":
            keys.lacks("pref_loss", f"{loss} loss", "choose sigmoid, ipo, simpo or orpo")
        if loss == "simpo":
            keys.carry("simpo_gamma", NonNegative, "tasks.dpo.gamma", 0.5)
    elif task == "kto":
        keys.carry("pref_beta", Positive, "tasks.kto.beta", 0.1)
        keys.carry("kto_chosen_weight", Positive, "tasks.kto.desirable_weight", 1.0)
        keys.carry("kto_rejected_weight", Positive, "tasks.kto.undesirable_weight", 1.0)
    model = _model_keys(keys)
    _method_keys(keys, task)
    data_keys(keys, task, model)
    _training_keys(keys, ranks or keys.take("ray_num_workers", Count, 1))
    sharding(keys)
    _tracker_keys(keys)
    keys.finish(_NO_KEY_NEEDED)
    refuse(keys.problems)
    return keys.draft


def _model_keys(keys: Keys) -> str:
    draft, model = keys.draft, shared.base_model(keys, "model_name_or_path", "train_from_scratch")
    keys.carry("model_revision", Name, "model.revision")
    recomputes = not keys.take("disable_gradient_checkpointing", bool)
    recomputes |= keys.take("gradient_checkpointing", bool, False)
    draft.set("model.activation_checkpointing", recomputes, "on unless disable_gradient_checkpointing")
    if kernel := {"disabled": "eager", "fa3": "flash_attention_3"}.get(str(keys.peek("flash_attn"))):
        keys.take("flash_attn", str)
        draft.set("model.attention", kernel, "flash_attn")
    keys.drop("flash_attn", shared.FLASH)
    if coefficient := keys.take("moe_aux_loss_coef", NonNegative):
        if draft.get("task") not in ("pretrain", "sft"):
            keys.lacks("moe_aux_loss_coef", "balance loss in this stage")
        elif draft.get("model.path"):
            balance = {"output_router_logits": True, "router_aux_loss_coef": coefficient}
            draft.set("model.config", balance, "moe_aux_loss_coef")
        else:
            keys.lacks(
                "moe_aux_loss_coef", "such key for training from scratch", "remove it, and set train.balance_loss"
            )
    if added := [*keys.take("add_tokens", Names, []), *keys.take("add_special_tokens", Names, [])]:
        draft.set("model.add_tokens", added, "add_tokens and add_special_tokens; all become special tokens")
    return model


def _method_keys(keys: Keys, task: str) -> None:
    draft, method = keys.draft, keys.take("finetuning_type", str, "lora")
    if method == "lora":
        _lora_keys(keys, task)
        _quantization_keys(keys)
        return
    if method == "freeze":
        count = keys.take("freeze_trainable_layers", int, 2)
        modules, extra = keys.take("freeze_trainable_modules", Names, ["all"]), keys.take("freeze_extra_modules", Names)
        trained = f"{', '.join(modules)} of the {'last' if count > 0 else 'first'} {abs(count)} layers"
        trained += f", and {', '.join(extra)}" if extra else ""
        draft.ask("model.freeze", f"patterns, as in [embed_tokens, layers.0], that leave only {trained}")
    elif method != "full":
        keys.lacks("finetuning_type", f"{method.upper()} method", "choose lora, full or freeze")
        return
    for key in ("quantization_bit", "adapter_name_or_path"):
        if keys.take(key, Any):
            keys.fault(key, "needs `finetuning_type: lora`")
    keys.drop("lora_* loraplus_* use_dora use_rslora additional_target", f"finetuning_type is {method}")


def _lora_keys(keys: Keys, task: str) -> None:
    if adapters := keys.take("adapter_name_or_path", Names):
        merge = "merge first, and name the result in model_name_or_path"
        if len(adapters) > 1:
            keys.lacks("adapter_name_or_path", "way to start from several adapters", merge)
        elif task in ("dpo", "kto"):
            keys.lacks("adapter_name_or_path", f"{task.upper()} reference that leaves out the starting adapter", merge)
        keys.refuse({"adapter in a subfolder": "adapter_folder"})
        shared.starting_adapter(keys, "adapter_name_or_path", adapters[0])
        keys.drop("lora_rank lora_alpha lora_target use_dora use_rslora", "the adapter sets it")
    else:
        rank = keys.carry("lora_rank", Count, "model.lora.rank", 8)
        keys.carry("lora_alpha", Positive, "model.lora.alpha", 2 * rank)
        targets = keys.take("lora_target", Names, ["all"])
        shared.lora_targets(keys, "lora_target", ["all-linear"] if targets == ["all"] else targets)
        keys.carry("use_dora", bool, "model.lora.dora")
        keys.carry("use_rslora", bool, "model.lora.rslora")
    shared.lora_dropout(keys, is_off=task in ("dpo", "kto"))
    keys.carry("additional_target", Names, "model.lora.train_in_full")


def _quantization_keys(keys: Keys) -> None:
    if not (bits := keys.take("quantization_bit", int)):
        keys.drop("quantization_* double_quantization", "there is no quantization_bit")
    elif (method := keys.take("quantization_method", str, "bnb")) not in ("bnb", "bitsandbytes"):
        keys.lacks("quantization_method", f"{method} weights", "choose bnb")
    elif bits == 8:
        keys.note("quantization_bit", shared.EIGHT_BITS)
    elif (form := keys.take("quantization_type", str, "nf4")) != "nf4" or bits != 4:
        keys.lacks("quantization_type" if bits == 4 else "quantization_bit", f"{bits}-bit {form}", "choose 4-bit nf4")
    else:
        keys.draft.set("model.quantize", "nf4", "quantization_bit; its scales are not quantised again")
        keys.draft.set("model.quantize_experts", False, "bitsandbytes quantises only linear layers")
        if keys.take("double_quantization", bool):
            keys.note("double_quantization", "the scales stay in fp32, at 0.4 bits more for each weight")


def _training_keys(keys: Keys, ranks: int) -> None:
    epochs = shared.length_and_batch(keys, "num_train_epochs", 3, "per_device_train_batch_size", 8, ranks)
    asked = {"fp16": keys.take("fp16", bool), "bf16": keys.take("bf16", bool) or keys.peek("pure_bf16")}
    keys.draft.set("train.precision", next((name for name, on in asked.items() if on), "fp32"), "bf16 and fp16")
    shared.optimizer(keys, "optim", 5e-5)
    shared.schedule(keys, "lr_scheduler_type", "linear", 0, "Trainer's default")
    shared.balance(keys)
    shared.seed_and_logging(keys, log_every=500)
    shared.saving(keys, "steps", "all", epochs)
    shared.validation(keys, "early_stopping_steps", "no", epochs)


def _tracker_keys(keys: Keys) -> None:
    trackers = set(keys.take("report_to", Names, [])) - {"none", "tensorboard"}
    name = keys.take("run_name", Name) if trackers & {"wandb", "mlflow"} else None
    if "wandb" in trackers:
        shared.wandb(keys, {"project": "llamafactory", "run_name": name}, False, "report_to")
    if "mlflow" in trackers:
        shared.mlflow(keys, {"run_name": name}, "report_to")
    if others := trackers - {"wandb", "mlflow"}:
        keys.note("report_to", f"{', '.join(sorted(others))}: there are observers for TensorBoard, W&B and MLflow")
    keys.drop("run_name", "run_dir names the run")
