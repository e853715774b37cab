"""What other trainers call our recipe keys: Trainer, TRL, peft, Axolotl, LLaMA-Factory, Megatron and their like."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Equivalent(NamedTuple):
    theirs: str
    """Names separated by spaces. `SECTION.NAME` applies only in that section, and `.NAME` only at the top."""
    ours: str | None
    """Our key, or None if nothing needs to be set."""
    difference: str = ""


_PER_DEVICE = "train.micro_batch is how many examples one device takes in a forward pass"
_WHOLE_BATCH = "the batch size of one step over all devices"

EQUIVALENTS = [
    # The model
    Equivalent(
        "base_model model_name model_name_or_path pretrained_model_name_or_path model_id model_id_or_path model_path "
        "model.name",
        "model.path",
    ),
    Equivalent("model_revision revision_of_model", "model.revision"),
    Equivalent(
        "tokenizer_name tokenizer_name_or_path tokenizer_path tokenizer_config tokenizer_model", "model.tokenizer"
    ),
    Equivalent("template chat_template_path chat_template_jinja", "model.chat_template", "by default the model's own"),
    Equivalent(
        "attn_implementation flash_attention flash_attn use_flash_attn",
        "model.attention",
        "which takes a name such as flash_attention_2",
    ),
    Equivalent(
        "gradient_checkpointing use_gradient_checkpointing recompute_activations checkpoint_activations",
        "model.activation_checkpointing",
    ),
    Equivalent(
        "load_in_4bit quantization_bit quantization_config bnb_4bit_quant_type qlora",
        "model.quantize",
        "set it to nf4, together with model.lora",
    ),
    Equivalent("load_in_8bit", "model.quantize", "which only has 4 bits: set it to nf4, together with model.lora"),
    Equivalent(
        "use_peft use_lora peft peft_config lora_config finetuning_type",
        "model.lora",
        "write `lora: {}` under model for the default adapters",
    ),
    Equivalent(
        "model.adapter .adapter",
        "model.lora",
        "write `lora: {}` under model, or name a trained adapter in model.lora.adapter",
    ),
    Equivalent("r lora_r lora_rank", "model.lora.rank"),
    Equivalent("lora_alpha", "model.lora.alpha"),
    Equivalent("lora_dropout", "model.lora.dropout"),
    Equivalent("target_modules lora_target lora_target_modules", "model.lora.targets"),
    Equivalent("lora_target_linear", "model.lora.targets", "whose default, all-linear, adapts every linear layer"),
    Equivalent("modules_to_save lora_modules_to_save additional_target", "model.lora.train_in_full"),
    Equivalent("use_rslora peft_use_rslora", "model.lora.rslora"),
    Equivalent("use_dora peft_use_dora", "model.lora.dora"),
    Equivalent("adapter_name_or_path lora_model_dir", "model.lora.adapter"),
    Equivalent("stage rl", "task"),
    # The data
    Equivalent(
        "dataset datasets dataset_name dataset_path train_dataset train_file train_data train_data_path data_path "
        "data_files pretraining_dataset data.path data.name",
        "data.train",
        "which takes a file, a folder, hf:NAME:SPLIT or a list of {path, weight}",
    ),
    Equivalent(
        "eval_dataset test_datasets validation_file valid_data valid_data_path data.val data.validation data.eval",
        "data.valid",
    ),
    Equivalent(
        "val_set_size val_size test_size validation_split_percentage",
        "data.split",
        'which takes shares: "90,10" holds out 10%',
    ),
    Equivalent(
        "max_length max_len max_seq_length max_seq_len seq_length sequence_len sequence_length cutoff_len "
        "block_size model_max_length context_length",
        "data.seq_len",
    ),
    Equivalent("max_prompt_length max_source_length", "data.max_prompt_len"),
    Equivalent("max_target_length", "data.max_answer_len"),
    Equivalent("packing sample_packing neat_packing", "data.pack"),
    Equivalent("train_on_inputs", "data.train_on_prompt"),
    Equivalent(
        "completion_only_loss assistant_only_loss",
        "data.train_on_prompt",
        "which means the opposite: by default only the answers count toward the loss",
    ),
    Equivalent(
        "dataset_text_field text_field text_column columns",
        "data.fields",
        "as in {text: content} or {prompt: question, response: answer}",
    ),
    Equivalent("formatting_func", "data.transform", "which names a function as file.py:function"),
    Equivalent("max_train_samples data.max_samples .max_samples", "data.max_rows"),
    Equivalent("chat_template_kwargs", "data.template_args"),
    # The length and the batch
    Equivalent("num_train_epochs num_epochs max_epochs n_epochs", "train.epochs"),
    Equivalent("max_steps num_steps train_steps train_iters max_iters num_training_steps", "train.steps"),
    Equivalent("batch_size train_batch_size", "train.global_batch", f"{_WHOLE_BATCH}; {_PER_DEVICE}"),
    Equivalent("global_batch_size", "train.global_batch"),
    Equivalent(
        "per_device_train_batch_size micro_batch_size train_micro_batch_size_per_gpu per_device_batch_size",
        "train.micro_batch",
        f"which only changes speed and memory; also set train.global_batch, {_WHOLE_BATCH}",
    ),
    Equivalent(
        "gradient_accumulation_steps gradient_accumulation grad_accum_steps accumulate_grad_batches",
        "train.global_batch",
        "set it to the batch size per device, times the accumulation steps, times the number of devices",
    ),
    Equivalent(
        "per_device_eval_batch_size eval_batch_size eval.batch_size", "train.micro_batch", "which validation uses too"
    ),
    Equivalent("bf16 fp16 mixed_precision dtype torch_dtype", "train.precision", "which takes bf16, fp16 or fp32"),
    Equivalent("torch_compile", "train.compile"),
    # The optimizer and the schedule
    Equivalent("learning_rate max_lr", "optimizer.lr"),
    Equivalent("optim optimizer.type", "optimizer.name", "which takes a name such as adamw"),
    Equivalent(
        "adam_beta1 adam_beta2 optimizer.beta optimizer.beta1 optimizer.beta2",
        "optimizer.betas",
        "which takes both, as in [0.9, 0.999]",
    ),
    Equivalent("adam_epsilon adam_eps", "optimizer.eps"),
    Equivalent("max_grad_norm clip_grad grad_clip gradient_clipping gradient_clip_val max_norm", "optimizer.clip_norm"),
    Equivalent("lr_scheduler lr_scheduler_type lr_decay_style scheduler schedule.type", "schedule.name"),
    Equivalent("warmup_steps num_warmup_steps lr_warmup_iters", "schedule.warmup"),
    Equivalent("warmup_ratio lr_warmup_fraction", "schedule.warmup", "which takes a percentage: write 0.03 as 3%"),
    Equivalent("min_lr_ratio cosine_min_lr_ratio", "schedule.min_lr", "which takes a percentage: write 0.1 as 10%"),
    # Validation, checkpoints and logs
    Equivalent("output_dir out_dir save_dir", "run_dir"),
    Equivalent("eval_steps eval_interval eval_freq eval_every eval.steps eval.interval", "eval.every"),
    Equivalent(
        "eval_strategy evaluation_strategy evals_per_epoch", "eval.every", "which takes steps (500) or epochs (1 epoch)"
    ),
    Equivalent("eval_on_start", "eval.at_start"),
    Equivalent("max_eval_samples", "eval.max_samples"),
    Equivalent("early_stopping_patience", "eval.patience"),
    Equivalent("predict_with_generate", "eval.generate"),
    Equivalent("generation_max_length eval.generate.max_length", "eval.generate.max_new_tokens"),
    Equivalent(
        "save_steps save_interval save_every ckpt_freq checkpoint.steps checkpoint.interval", "checkpoint.every"
    ),
    Equivalent("save_strategy saves_per_epoch", "checkpoint.every", "which takes steps (500) or epochs (1 epoch)"),
    Equivalent("save_total_limit", "checkpoint.keep"),
    Equivalent("load_best_model_at_end", "checkpoint.ship", "set it to best"),
    Equivalent("logging_steps log_interval log_freq log_every log.steps log.interval", "log.every"),
    Equivalent("report_to wandb_project use_wandb", "observers", "as in observers: {wandb: true}"),
    # Engines
    Equivalent("deepspeed deepspeed_config", "backends.deepspeed.config", "used with --env deepspeed"),
    Equivalent("fsdp fsdp_config", "backends.pytorch.strategy", "set it to fsdp"),
    Equivalent("tensor_parallel_size tensor_model_parallel_size", "backends.pytorch.tensor_parallel"),
    Equivalent("context_parallel_size", "backends.pytorch.context_parallel"),
    # Preferences and rewards
    Equivalent("beta pref_beta rl_beta dpo_beta", "tasks.dpo.beta", "or tasks.kto.beta, or tasks.grpo.beta"),
    Equivalent("loss_type pref_loss", "tasks.dpo.loss"),
    Equivalent("tasks.grpo.loss_type", "tasks.grpo.loss"),
    Equivalent("simpo_gamma", "tasks.dpo.gamma"),
    Equivalent("num_generations", "tasks.grpo.group"),
    Equivalent(
        "max_completion_length", "tasks.grpo.max_new_tokens", "or data.max_answer_len for answers that are in the data"
    ),
    Equivalent(
        "reward_funcs reward_weights", "tasks.grpo.rewards", "as in [{source: rewards.py:correct, weight: 0.5}]"
    ),
    Equivalent("mask_truncated_completions", "tasks.grpo.mask_cut_off"),
    Equivalent("teacher_model teacher_model_name_or_path", "tasks.distill.teacher"),
    # Those that are not keys here
    Equivalent("resume_from_checkpoint auto_resume_from_checkpoints", None, "launching a recipe again resumes its run"),
    Equivalent("overwrite_output_dir", None, "`trainer launch --fresh` starts a run again"),
    Equivalent("do_train do_eval", None, "a run always trains, and validates if it has data.valid or data.split"),
    Equivalent("push_to_hub hub_model_id", None, "`trainer export RUN_DIR --push REPO` uploads a model"),
]

_BY_NAME = {name: one for one in EQUIVALENTS for name in one.theirs.split()}
_AXOLOTL = {"base_model", "sequence_len", "pretraining_dataset"}
_LLAMA_FACTORY = {"stage", "finetuning_type", "cutoff_len", "template", "dataset_dir", "lora_target"}


def equivalent_of(section: str, name: str) -> Equivalent | None:
    return _BY_NAME.get(f"{section}.{name}") or _BY_NAME.get(name)


def advice_for(section: str, name: str) -> str | None:
    """Says what to write in place of another trainer's key. `section` is empty at the top of a recipe."""
    if (found := equivalent_of(section, name)) is None:
        return None
    if found.ours is None:
        return f"remove it, because {found.difference}"
    return f"use {found.ours}" + (f" ({found.difference})" if found.difference else "")


def fine_tuner_of(config: Mapping[str, Any]) -> str | None:
    """Returns `Axolotl` or `LLaMA-Factory` if a config has that trainer's keys."""
    if config.keys() & _AXOLOTL:
        return "Axolotl"
    return "LLaMA-Factory" if "model_name_or_path" in config and config.keys() & _LLAMA_FACTORY else None
