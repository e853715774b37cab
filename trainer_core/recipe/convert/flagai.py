"""A FlagAI config as a recipe."""

from pathlib import PurePath
from typing import Any

from trainer_core.errors import nearest
from trainer_core.recipe.convert.draft import Draft
from trainer_core.recipe.convert.flagai_flags import Flags
from trainer_core.recipe.convert.flagai_training import NOT_DEEPSPEED, training_keys
from trainer_core.recipe.explain import validated

_PROJECTIONS = {"wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj"}
_PROJECTIONS |= {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_NO_KEY_NEEDED = {
    "a checkpoint always holds the optimizer and the place in the data": "save_optim save_rng",
    "launching again continues the run in run_dir, and --from starts from another's": (
        "load_dir load_type load_optim load_rng resume_dataset"
    ),
    "ranks always read only their share of the weights, a few at a time": "bmt_pre_load bmt_async_load",
    "TensorBoard is always on": "tensorboard",
    "a key is never stored; run `wandb login`": "wandb_key",
    "`trainer launch` takes --nproc, --nnodes, --rendezvous and --hostfile": (
        "num_gpus num_nodes master_ip master_port hostfile training_script not_call_launch local_rank"
    ),
    "GPUs are used where there are any; see the key `device`": "pytorch_device",
    "see backends.pytorch.tensor_parallel": "model_parallel_size",
    "convert that file too": "yaml_config",
    "attention uses torch's fused kernels": "enable_flash_attn_models",
}


def from_flagai(config: dict[str, Any], ranks: int | None) -> Draft:
    flags = validated(Flags, config)
    ranks = ranks or flags.num_gpus * flags.num_nodes // flags.model_parallel_size or 1
    draft = training_keys(flags, ranks)
    draft.comments["train.global_batch"] += "; see --ranks"
    if "fp16" not in config:
        draft.set("train.precision", "auto", "the config leaves fp16 to its script")
    draft.set("train.balance_loss", 0, "FlagAI has none")
    draft.set("train.balance_bias", 0, "FlagAI has none")
    draft.validate_on_every_row()
    _model_keys(flags, draft)
    _data_keys(flags, draft)
    unused = {name: why for why, names in _NO_KEY_NEEDED.items() for name in names.split()}
    unused |= {name: "read by the script alone" for name in config if name.startswith(("enable_", "IGNORE_"))} | unused
    for name in ("dir", "file", "val_file") if flags.enable_sft_dataset_file else ():
        unused.pop(f"enable_sft_dataset_{name}", None)
    conditions = {
        "warm_up": (flags.warm_up_iters, "warm_up_iters wins"),
        "shuffle_dataset": (not flags.shuffle_dataset, "rows are always shuffled"),
        "experiment_name": (not flags.wandb, "run_dir names the run"),
        "model_name": (not flags.pre_load_dir, "model.path names the model"),
        "deepspeed_config": (not flags.reads_deepspeed_config, NOT_DEEPSPEED),
        **{name: (not flags.lora, "lora is off") for name in config if name.startswith("lora_")},
    }
    unused |= {name: why for name, (holds, why) in conditions.items() if holds}
    for name in flags.model_extra or ():
        guess = nearest(name, Flags.model_fields, cutoff=0.85)
        unused[name] = "not a FlagAI flag" + (f"; did you mean {guess}?" if guess else ", so read by the script alone")
    draft.dropped |= {name: unused[name] for name in config if name in unused}
    return draft


def _model_keys(flags: Flags, draft: Draft) -> None:
    if flags.pre_load_dir and "model_name" in flags.model_fields_set:
        draft.set("model.path", str(PurePath(flags.pre_load_dir, flags.model_name)), "pre_load_dir, model_name")
    else:
        within = f", such as one in {flags.pre_load_dir}" if flags.pre_load_dir else ""
        draft.ask("model.path", f"a transformers model's folder or hub name{within}")
    if flags.lora:
        draft.set("model.lora.rank", flags.lora_r, "lora_r")
        draft.set("model.lora.alpha", flags.lora_alpha, "lora_alpha")
        draft.set("model.lora.dropout", flags.lora_dropout, "lora_dropout")
        # FlagAI's scripts add a config's list to the default one.
        names = [*Flags.model_fields["lora_target_modules"].default, *flags.lora_target_modules]
        targets = list(dict.fromkeys(_PROJECTIONS.get(name, name) for name in names))
        draft.set("model.lora.targets", targets, "lora_target_modules and its default, by transformers' names")


def _data_keys(flags: Flags, draft: Draft) -> None:
    if flags.enable_sft_dataset_file:
        draft.set("task", "sft", "since there is an enable_sft_dataset_file")
        for key, flag in (("data.train", "enable_sft_dataset_file"), ("data.valid", "enable_sft_dataset_val_file")):
            if name := getattr(flags, flag):
                draft.set(key, str(PurePath(flags.enable_sft_dataset_dir or "", name)), f"{flag}; check the path")
        draft.set("data.pack", False, "one example to a row, as in FlagAI")
        draft.set("data.too_long", "truncate", "check: FlagAI's scripts truncate a long example")
    else:
        draft.set("task", "pretrain", "or sft, for chats and prompts")
        draft.ask("data.train", "the script's data_prefix, or raw text files")
        draft.set("data.split", "100", "check: the script's splits_string")
        draft.set("data.bos", None, "as the data was indexed, or as the tokenizer does")
    draft.set("data.seq_len", 1024, "check: the script sets it")
