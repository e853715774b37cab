"""Trainer's `deepspeed` and `fsdp` keys as an engine and its options."""

import re
from pathlib import PurePath
from typing import Any

from trainer_core.recipe.convert.keys import Keys, Section


def sharding(keys: Keys) -> None:
    if given := keys.take("deepspeed", str | Section):
        _deepspeed(keys, given)
    switch, given = keys.take("fsdp", str | bool | list[str]), keys.take("fsdp_config", str | Section, {})
    if not (switch or given):
        return
    if isinstance(given, str):
        keys.note("fsdp_config", "the file is not read; see backends.pytorch")
        given = {}
    options = keys.inner("fsdp_config", {key.removeprefix("fsdp_"): value for key, value in given.items()})
    strategy = f"{switch} {options.take('sharding_strategy', str)}".lower()
    keys.draft.set("backends.pytorch.strategy", "ddp" if "no_shard" in strategy else "fsdp", "fsdp or fsdp_config")
    if "hybrid" in strategy:
        keys.draft.set("backends.pytorch.shard_within", "node", "hybrid_shard")
    if options.take("activation_checkpointing", bool):
        keys.draft.set("model.activation_checkpointing", True, "fsdp_config.activation_checkpointing")
    if options.take("offload_params", bool) or "offload" in strategy:
        options.note("offload_params", "fsdp keeps its shards on the device; the deepspeed and bmtrain engines offload")
    options.finish({"the engine shards, loads and saves block by block": "*"})
    keys.drop("fsdp_*", "the engine shards, loads and saves block by block")


def _deepspeed(keys: Keys, given: str | Section) -> None:
    draft, origin = keys.draft, "deepspeed"
    if isinstance(given, str):
        name = PurePath(given).name
        if (file := keys.find(given)) is None:
            draft.set("env", "deepspeed", origin)
            stage = re.search(r"(?:zero|z)_?([123])", name)
            hint = f"; by its name, {stage[1]}" if stage else ""
            draft.ask("backends.deepspeed.zero_stage", f"the stage in {given}, which is not here{hint}")
            return
        if (content := keys.read_json("deepspeed", file)) is None:
            return
        given, origin = content, name
    config = keys.inner("deepspeed", {key: value for key, value in given.items() if not _is_automatic(value)})
    config.refuse({"schedule from DeepSpeed's config": "scheduler"})
    own = config.inner("optimizer")
    if own.take("type", str, "adamw").lower() != "adamw" or not _is_automatic(own.take("params", Section, {})):
        config.lacks("optimizer", "optimizer from DeepSpeed's config", "remove it, and give Trainer's keys")
    zero = config.inner("zero_optimization")
    if stage := zero.take("stage", int, 0):
        draft.set("env", "deepspeed", "deepspeed")
        draft.set("backends.deepspeed.zero_stage", stage, origin)
        if _offloads(zero, "offload_optimizer"):
            draft.set("backends.deepspeed.offload", True, "offload_optimizer")
        if _offloads(zero, "offload_param"):
            on_host = {"zero_optimization": {"offload_param": {"device": "cpu"}}}
            draft.set("backends.deepspeed.config", on_host, "offload_param")
    else:
        draft.set("backends.pytorch.strategy", "ddp", f"{origin} shards nothing")
    tuning = {"the engine chooses; see backends.deepspeed.config": "*"}
    zero.finish(tuning)
    config.finish({"see train.precision and train.loss_scale": "fp16 bf16"} | tuning)


def _offloads(zero: Keys, key: str) -> bool:
    device = zero.take(key, Section, {}).get("device", "none")
    if device == "nvme":
        zero.note(key, "it goes to host memory in place of NVMe; see backends.deepspeed.config")
    return bool(device != "none")


def _is_automatic(value: Any) -> bool:
    """`auto` leaves a value to Trainer's own key."""
    return all(map(_is_automatic, value.values())) if isinstance(value, dict) else bool(value == "auto")
