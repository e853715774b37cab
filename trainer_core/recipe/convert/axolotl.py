"""An Axolotl config as a recipe."""

from pathlib import Path
from typing import Any, Literal

from trainer_core.errors import refuse
from trainer_core.recipe.convert import trainer_arguments as shared
from trainer_core.recipe.convert.axolotl_data import data_keys
from trainer_core.recipe.convert.draft import Draft, percent
from trainer_core.recipe.convert.images import axolotl_images
from trainer_core.recipe.convert.keys import Keys, Name, Section
from trainer_core.recipe.convert.sharding import sharding
from trainer_core.recipe.secrets import without_secrets
from trainer_core.recipe.values import Count, Positive, Texts

_LACKING = shared.LACKING | {
    "such key, though model.vision.processor can do the same": "processor_kwargs",
    "process reward model": "process_reward_model",
    "loss term that centres rewards": "center_rewards_coefficient",
    "variant of DPO's loss": "dpo_use_weighting dpo_norm_loss rpo_alpha dpo_loss_weights",
    "EAFT loss": "use_eaft",
    "distillation from stored logits, though `task: distill` runs a teacher": "kd_trainer",
    "diffusion loss": "diffusion",
    "quantisation-aware training": "qat use_onebitllms nvfp4_merge_aware",
    "training on GPTQ weights": "gptq",
    "ReLoRA": "relora relora_steps",
    "LISA": "lisa_n_layers",
    "variant of LoRA other than DoRA and rsLoRA": "peft lora_rank_pattern lora_alpha_pattern peft_layers_to_transform "
    "peft_layer_replication peft_trainable_token_indices lora_exclude_modules",
    "schedule that restarts": "jagged_restart_steps",
    "quadratic warm-up": "lr_quadratic_warmup",
    "cosine schedule that ends early": "cosine_constant_lr_ratio",
    "such key, though optimizer.groups does the same": "lr_groups embedding_lr embedding_lr_scale",
    "such change to the model": "use_pose s2_attention scaling_softmax shrink_embeddings fix_untrained_tokens "
    "added_tokens_overrides overrides_of_model_kwargs model_kwargs",
    "way to train without shuffling": "curriculum_sampling",
    "training on one shard of the data": "dataset_shard_num",
    "custom trainer class": "trainer_cls",
    "way to leave out repeated rows, other than data.transform": "dataset_exact_deduplication",
    "way to leave out short rows, other than data.transform": "min_sample_len",
}
_NO_KEY_NEEDED = shared.NO_KEY_NEEDED | {
    shared.FLASH: "flash_attention sdp_attention xformers_attention sage_attention flash_optimum sdpa_varlen",
    "it chooses kernels, and changes only speed or memory": "liger_* *_kernel use_*kernels use_*moe flash_attn_* "
    "*cross_entropy* tiled_mlp* experts_implementation flex_attn_* gemma4_hybrid_attn_impl llama4_linearized_experts",
    "layers stay on the device": "layer_offloading",
    "the engine loads and places the model": "experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu "
    "device_map max_memory gpu_memory_limit model_quantization_config* accelerator_config",
    "the base is not in four bits": "quantize_moe_experts",
    "it is read from the model's files": "tokenizer_type tokenizer_use_* tokenizer_legacy is_*_derived_model "
    "cls_model_config lora_fan_in_fan_out",
    "rows are tokenised once, into ENVTRAINER_CACHE": "dataset_prepared_path dataset_processes dataset_num_proc "
    "dataset_keep_in_memory streaming* skip_prepare_dataset",
    "rows are packed by EnvTrainer's own rule, and padded only as needed": "*sample_packing* pad_to_* *multipack*",
    "the chat template shows which token ends a turn": "eot_tokens",
    "rows are always shuffled": shared.NO_KEY_NEEDED["rows are always shuffled"] + " shuffle_*",
    "the embeddings keep their size": "resize_token_embeddings_to_32x",
    "a run stops for losses that are not finite; see train.max_bad_steps": "loss_watchdog_*",
    "TensorBoard is always on": "use_tensorboard",
    "keys that are not understood are listed here": "strict",
    shared.LAUNCH: "use_ray ray_* resources_per_worker ddp world_size local_rank",
    "experts are sharded like other weights": "expert_parallel_*",
}
_BY_HAND = {name: f"`tasks.dpo.loss: {name}`" for name in ("ipo", "simpo", "orpo")} | {"grpo": "`task: grpo`"}
_HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab", "lm_eval")
_PLAIN_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "ForSequenceClassification", "LMHeadModel")


def from_axolotl(values: dict[str, Any], ranks: int | None, file: Path) -> Draft:
    keys = Keys(values, file)
    keys.refuse(_LACKING)
    task = _task(keys)
    model = _model_keys(keys)
    axolotl_images(keys, task)
    _adapter_keys(keys, task)
    _token_keys(keys)
    data_keys(keys, task, model)
    _training_keys(keys, ranks)
    sharding(keys)
    _tracker_keys(keys)
    keys.finish(_NO_KEY_NEEDED)
    refuse(keys.problems)
    return keys.draft


def _task(keys: Keys) -> str:
    for plugin in keys.take("plugins", Texts, []):
        if plugin.startswith(tuple(f"axolotl.integrations.{name}." for name in _HARMLESS_PLUGINS)):
            keys.note("plugins", "these change speed, memory or reports, and not what is learned")
        else:
            keys.lacks("plugins", f"counterpart of {plugin}")
    if (method := keys.take("rl", str)) in _BY_HAND:
        keys.fault("rl", f"{method} is not converted; write a recipe with {_BY_HAND[method]}")
        refuse(keys.problems)  # its datasets would each be refused too
    elif method not in (None, "dpo", "kto"):
        keys.lacks("rl", f"task for {method.upper()}", "only dpo and kto can be converted")
        refuse(keys.problems)
    task, origin = "sft", ""
    if method:
        task, origin = method, "rl"
        trl = keys.inner("trl")
        keys.draft.set(f"tasks.{task}.beta", 0.1, "TRL's default")
        for holder, name in ((keys, "dpo_beta"), (keys, "rl_beta"), (trl, "beta")):  # the last one wins
            holder.carry(name, Positive, f"tasks.{task}.beta")
        trl.finish()
        if task == "kto":
            for name in ("desirable_weight", "undesirable_weight"):
                keys.carry(f"kto_{name}", Positive, f"tasks.kto.{name}", 1.0)
        elif (losses := keys.take("dpo_loss_type", Texts, ["sigmoid"])) == ["ipo"]:
            keys.draft.set("tasks.dpo.loss", "ipo", "dpo_loss_type")
        elif losses != ["sigmoid"]:
            keys.lacks("dpo_loss_type", f"{' or '.join(losses)} loss")
    elif keys.take("reward_model", bool):
        task, origin = "reward", "reward_model"
        if keys.take("num_labels", int, 1) != 1:
            keys.lacks("num_labels", "reward model with several scores")
    elif keys.peek("pretraining_dataset"):
        task, origin = "pretrain", "pretraining_dataset"
    keys.draft.set("task", task, origin)
    return task


def _model_keys(keys: Keys) -> str:
    draft, model = keys.draft, shared.base_model(keys, "base_model", "reinit_weights")
    if keys.take("base_model_config", Name, model) != model:
        keys.lacks("base_model_config", "config from another folder", "give its changes as overrides_of_model_config")
    for key in ("model_type", "type_of_model"):
        if not (kind := keys.take(key, str, _PLAIN_CLASSES[0])).endswith(_PLAIN_CLASSES):
            keys.lacks(key, f"task for {kind}")
    keys.carry("tokenizer_config", Name, "model.tokenizer")
    for key in ("revision_of_model", "model_revision"):
        keys.carry(key, Name, "model.revision")
    for key in ("overrides_of_model_config", "model_config"):
        if changes := keys.take(key, Section):
            if draft.get("model.path"):
                draft.set("model.config", without_secrets(changes), key)
            else:
                keys.note(key, "write these into model.config")
    recomputes = keys.take("gradient_checkpointing", bool | Literal["offload", "offload_disk", "unsloth"], False)
    draft.set("model.activation_checkpointing", bool(recomputes), "gradient_checkpointing, or its default")
    if keys.take("activation_offloading", bool | str) or isinstance(recomputes, str):
        draft.set("model.offload_activations", True, "activation_offloading or gradient_checkpointing")
    for name in ("eager", "flex"):
        if keys.take(f"{name}_attention", bool):
            draft.set("model.attention", "eager" if name == "eager" else "flex_attention", f"{name}_attention")
    if keys.peek("attn_implementation") in ("eager", "flex_attention", "flash_attention_3"):
        keys.carry("attn_implementation", str, "model.attention")
    keys.drop("attn_implementation", shared.FLASH)
    if trained := keys.take("unfrozen_parameters", Texts):
        draft.ask("model.freeze", f"patterns for all but unfrozen_parameters: {', '.join(trained)}")
    return model


def _token_keys(keys: Keys) -> None:
    draft, special = keys.draft, keys.inner("special_tokens")
    roles = {role: special.take(role, Name) for role in ("bos_token", "eos_token", "pad_token", "unk_token")}
    roles = {role: token for role, token in roles.items() if token}
    if roles:
        draft.set("model.special_tokens", roles, "special_tokens")
    added = [*keys.take("tokens", Texts, []), *special.take("additional_special_tokens", Texts, [])]
    if {"embed_tokens", "lm_head"} <= set(draft.get("model.lora.train_in_full") or ()):
        added += roles.values()  # under an adapter, only then may they be new
    if added:
        draft.set("model.add_tokens", list(dict.fromkeys(added)), "tokens and special_tokens; all become special")
    special.finish()


def _adapter_keys(keys: Keys, task: str) -> None:
    draft, kind = keys.draft, keys.take("adapter", str)
    four_bits = keys.take("load_in_4bit", bool)
    if keys.take("load_in_8bit", bool):
        keys.note("load_in_8bit", shared.EIGHT_BITS)
    if kind not in ("lora", "qlora"):
        if kind:
            keys.lacks("adapter", f"{kind} adapter", "choose lora or qlora")
        if four_bits:
            keys.fault("load_in_4bit", "quantised weights cannot train; add `adapter: qlora`, or remove it")
        keys.drop("lora_* peft_* loraplus_*", "there is no adapter")
        return
    if kind == "qlora" and not four_bits:
        keys.fault("adapter", "qlora needs `load_in_4bit: true`")
    if four_bits:
        draft.set("model.quantize", "nf4", "load_in_4bit; its scales are not quantised again")
        draft.set("model.quantize_experts", keys.take("quantize_moe_experts", bool, False), "quantize_moe_experts")
        options = keys.inner("bnb_config_kwargs")
        if (form := options.take("bnb_4bit_quant_type", str, "nf4")) != "nf4":
            options.lacks("bnb_4bit_quant_type", f"{form} weights", "choose nf4")
        options.finish({"the scales stay in fp32": "bnb_4bit_use_double_quant"})
    if keys.take("peft_init_lora_weights", bool | str, True) is not True:
        keys.lacks("peft_init_lora_weights", "LoRA initialisation other than peft's default")
    if adapter := keys.take("lora_model_dir", Name):
        shared.starting_adapter(keys, "lora_model_dir", adapter)
        if task in ("dpo", "kto"):
            draft.comments["model.lora.adapter"] += "; check: the reference model has it too"
        keys.drop("lora_r lora_alpha lora_target_* peft_use_*", "the adapter in lora_model_dir sets it")
    else:
        for key, number, ours in (("lora_r", Count, "model.lora.rank"), ("lora_alpha", Positive, "model.lora.alpha")):
            if keys.carry(key, number, ours) is None:
                draft.ask(ours, f"the config has no {key}")
        _targets(keys)
        keys.carry("peft_use_dora", bool, "model.lora.dora")
        keys.carry("peft_use_rslora", bool, "model.lora.rslora")
    shared.lora_dropout(keys, is_off=task in ("dpo", "kto", "reward"))
    keys.carry("lora_modules_to_save", Texts, "model.lora.train_in_full")


def _targets(keys: Keys) -> None:
    modules, experts = keys.take("lora_target_modules", str | Texts, []), keys.take("lora_target_parameters", Texts, [])
    origin = "lora_target_modules" if modules or not experts else "lora_target_parameters"
    if keys.take("lora_target_linear", bool):
        listed = [modules] if isinstance(modules, str) else modules
        others = [name for name in listed if name.endswith(("embed_tokens", "lm_head"))]
        shared.lora_targets(keys, origin if others else "lora_target_linear", ["all-linear", *others, *experts])
    elif isinstance(modules, str) and modules != "all-linear":
        what = f"name patterns, as in [q_proj, v_proj], for the regular expression {' and '.join([modules, *experts])}"
        keys.draft.ask("model.lora.targets", what)
    elif modules or experts:
        shared.lora_targets(keys, origin, [*([modules] if isinstance(modules, str) else modules), *experts])
    else:
        keys.draft.set("model.lora.targets", ["q_proj", "v_proj"], "check: peft's default for Llama and similar models")


def _training_keys(keys: Keys, ranks: int | None) -> None:
    draft = keys.draft
    shards, copies = keys.take("dp_shard_size", Count, 1), keys.take("dp_replicate_size", Count, 1)
    splitting = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree")
    sharing_rows = 1
    for key in splitting:
        if (size := keys.take(key, Count, 1)) > 1:
            sharing_rows *= size
            keys.note(key, "each rank processes whole sequences here; the global batch size is unchanged")
    ranks = ranks or keys.take("ray_num_workers", Count) or shards * copies * sharing_rows
    if shards > 1:
        draft.set("backends.pytorch.strategy", "fsdp", "dp_shard_size")
        if copies > 1:
            draft.set("backends.pytorch.shard_within", shards, "dp_shard_size, with dp_replicate_size")
    if keys.peek("batch_size") and not keys.peek("gradient_accumulation_steps"):
        keys.fault("batch_size", "give gradient_accumulation_steps in its place, as Axolotl advises")
    keys.drop("batch_size", "micro_batch_size and gradient_accumulation_steps give the batch")
    epochs = shared.length_and_batch(keys, "num_epochs", 1, "micro_batch_size", 1, max(ranks // sharing_rows, 1))
    _precision(keys)
    shared.optimizer(keys, "optimizer", None)
    shared.balance(keys)
    steps = draft.get("train.steps")
    if steps:
        shared.schedule(keys, "lr_scheduler", "cosine", min(int(0.03 * steps), 100), "Axolotl's default")
    else:
        shared.schedule(keys, "lr_scheduler", "cosine", "3%", "Axolotl's default; write 100 for over 3,333 steps")
    if draft.get("schedule.warmup") == 1:
        draft.set("schedule.warmup", 2, "Axolotl raises a warm-up of one step to two")
    if draft.get("schedule.name") == "cosine" and (floor := keys.take("cosine_min_lr_ratio", shared.Share)):
        draft.set("schedule.min_lr", percent(floor), "cosine_min_lr_ratio")
    shared.seed_and_logging(keys, log_every=min(max(steps // 200, 1), 10) if steps else 10)
    shared.saving(keys, "epoch", 4, epochs)
    shared.validation(keys, "early_stopping_patience", None, epochs)
    if draft.get("eval.every"):
        draft.set("eval.at_start", True, "as in Axolotl")
    if draft.get("eval.patience"):
        draft.set("checkpoint.ship", "best", "as in Axolotl, with early_stopping_patience")


def _precision(keys: Keys) -> None:
    bf16, fp16 = keys.take("bf16", bool | Literal["auto"], "auto"), keys.take("fp16", bool)
    asked = {  # in order of precedence
        "fp32": keys.take("float32", bool),
        "bf16": keys.take("bfloat16", bool) or bf16 is True,
        "auto": bf16 == "auto" and not fp16,
        "fp16": keys.take("float16", bool) or fp16,
    }
    keys.draft.set("train.precision", next((name for name, on in asked.items() if on), "fp32"), "bf16 and fp16")


def _tracker_keys(keys: Keys) -> None:
    if keys.take("use_wandb", bool) or keys.peek("wandb_project"):
        names = {"project": "wandb_project", "run_name": "wandb_name", "entity": "wandb_entity"}
        offline = keys.take("wandb_mode", str, "online") != "online"
        shared.wandb(keys, {ours: keys.take(key, Name) for ours, key in names.items()}, offline, "wandb_project")
    else:
        keys.drop("wandb_*", "wandb_project is empty")
    if keys.take("use_mlflow", bool) or keys.peek("mlflow_experiment_name"):
        names = {"project": "experiment_name", "run_name": "run_name", "tracking_uri": "tracking_uri"}
        shared.mlflow(keys, {ours: keys.take(f"mlflow_{key}", Name) for ours, key in names.items()}, "mlflow_*")
    else:
        keys.drop("mlflow_*", "mlflow_experiment_name is empty")
