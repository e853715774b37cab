"""DeepSpeed's config: what the recipe fixes, with the user's tuning keys on top."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer_core import api

if TYPE_CHECKING:
    from trainer_backends.deepspeed import DeepSpeedOptions

_KEY = "backends.deepspeed.config"
_ZERO = "zero_optimization"
_OFFLOAD = f"{_ZERO}.offload_optimizer.device"
# Keys that change speed, memory or logging only. Any other could silently change the losses.
_TUNING = {
    *("aio", "comms_logger", "dump_state", "flops_profiler", "memory_breakdown", "steps_per_print"),
    *("wall_clock_breakdown", "communication_data_type", "zero_allow_untested_optimizer"),
    *(f"{_ZERO}.{key}" for key in ("allgather_bucket_size", "allgather_partitions", "contiguous_gradients")),
    *(f"{_ZERO}.{key}" for key in ("overlap_comm", "reduce_bucket_size", "reduce_scatter", "round_robin_gradients")),
    *(f"{_ZERO}.{key}" for key in ("offload_optimizer", "offload_param", "sub_group_size", "memory_efficient_linear")),
    *(f"{_ZERO}.stage3_{key}" for key in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")),
    *(f"{_ZERO}.stage3_{key}" for key in ("param_persistence_threshold", "model_persistence_threshold")),
    f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
}
_SIZES = ("_bucket_size", "_max_live_parameters", "_max_reuse_distance", "_persistence_threshold")


def bucket_size(weights: int, ranks: int) -> int:
    """Return the size of a communication bucket, in elements.

    With DeepSpeed's defaults, a model of under a billion weights would fit in one bucket, so no stage would save
    memory. Below the minimum here, the latency of each collective costs more than the saved memory is worth.
    """
    return 2 * min(max(weights // (16 * ranks), 2_000_000), 50_000_000)


def zero_tuning(options: DeepSpeedOptions, weights: int, ranks: int, device: str) -> dict[str, Any]:
    """Return the keys of the ZeRO section that decide the size of its buffers, with the user's values on top."""
    bucket, given = bucket_size(weights, ranks), _users_keys(options)
    ours = {
        "overlap_comm": options.zero_stage == 2 and device == "cuda",
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_max_reuse_distance": bucket,
        "stage3_max_live_parameters": 4 * bucket,
        "stage3_param_persistence_threshold": 1e4,
    }
    return {key: given.get(f"{_ZERO}.{key}", value) for key, value in ours.items()}


def build_config(options: DeepSpeedOptions, spec: api.Spec, weights: int, world: api.World) -> dict[str, Any]:
    import torch

    tuning = zero_tuning(options, weights, world.size, world.device.type)
    flat = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.recipe.optimizer.clip_norm or 0.0,
        "fp16.enabled": spec.dtype == torch.float16,
        "fp16.loss_scale": spec.loss_scale.value,
        "bf16.enabled": spec.dtype == torch.bfloat16,
        "bf16.check_grad_overflow": True,
        "data_types.grad_accum_dtype": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        f"{_ZERO}.stage": options.zero_stage,
        **{f"{_ZERO}.{key}": value for key, value in tuning.items()},
        **({_OFFLOAD: "cpu", f"{_ZERO}.offload_optimizer.pin_memory": True} if options.offload else {}),
    }
    flat |= {key: value for key, value in _users_keys(options).items() if _is_tuning(key)}
    config: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        holder = config
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[leaf] = value
    return config


def config_problems(options: DeepSpeedOptions, spec: api.Spec, layout: api.Layout) -> Iterator[api.Problem]:
    given, fixed = _users_keys(options), _fixed_by_recipe(options, spec, layout)
    where = f" in {options.config}" if isinstance(options.config, str) else ""
    for key, value in given.items():
        fault = None
        if _is_idle(key, layout.precision):
            continue
        if key in fixed:
            allowed, recipe_key = fixed[key]
            if (value.lower() if isinstance(value, str) else value) not in allowed:
                fault = f"contradicts {recipe_key}; remove it, or change the recipe"
        elif not _is_tuning(key):
            fault = "is not a tuning key; remove it, and use the recipe's equivalent key"
        elif key.endswith(_SIZES) and not _is_size(value):
            fault = "is not a size; give a number of elements, such as 200000000"
        elif key == f"{_ZERO}.overlap_comm" and value and options.zero_stage != 2:
            fault = "needs zero_stage 2, because EnvTrainer controls gradient accumulation; remove it"
        elif key == f"{_ZERO}.offload_param.device" and value == "nvme":
            fault = "is not supported for weights; use cpu"
        elif key == f"{_ZERO}.offload_param.device" and value != "none" and options.zero_stage != 3:
            fault = "needs zero_stage 3; set that stage, or remove the key"
        if fault:
            yield api.Problem(f"{key}: {json.dumps(value)}{where} {fault}", _KEY)


def first_loss_scale(options: DeepSpeedOptions) -> float | None:
    power = _users_keys(options).get("fp16.initial_scale_power")
    return 2.0**power if isinstance(power, int) and 0 <= power <= 32 else None


def unused_keys(options: DeepSpeedOptions) -> list[str]:
    given = _users_keys(options)
    return ["fp16.hysteresis"] if given.get("fp16.hysteresis", 1) != 1 else []


def _is_idle(key: str, precision: str) -> bool:
    """Whether `key` is ignored, because it configures an unused precision or the loss scale's hysteresis."""
    section, _, name = key.partition(".")
    return section in ("fp16", "bf16") and name != "enabled" and (section != precision or name == "hysteresis")


def _fixed_by_recipe(options: DeepSpeedOptions, spec: api.Spec, layout: api.Layout) -> dict[str, tuple[list[Any], str]]:
    """For each key, the values that agree with the recipe, and the recipe's key."""
    train, optimizer = spec.recipe.train, spec.recipe.optimizer
    devices = (["cpu", "nvme"] if options.zero_stage == 3 else ["cpu"]) if options.offload else ["none"]
    accumulation = -(-train.global_batch // (layout.ranks * train.rows_at_once))
    kinds = ["adam", "adamw"] if optimizer.name in ("adam", "adamw") else [optimizer.name]
    return {
        "train_batch_size": ([train.global_batch], "train.global_batch"),
        "train_micro_batch_size_per_gpu": ([train.micro_batch], "train.micro_batch"),
        "gradient_accumulation_steps": ([accumulation], "train.global_batch and train.micro_batch"),
        "gradient_clipping": ([optimizer.clip_norm or 0], "optimizer.clip_norm"),
        "fp16.enabled": ([layout.precision == "fp16"], "train.precision"),
        "bf16.enabled": ([layout.precision == "bf16"], "train.precision"),
        "fp16.loss_scale": ([0], "the dynamic scale that starts at train.loss_scale"),
        "fp16.initial_scale_power": ([int(spec.loss_scale.value).bit_length() - 1], "train.loss_scale"),
        "fp16.loss_scale_window": ([train.loss_scale_window], "train.loss_scale_window"),
        "fp16.auto_cast": ([False], "the task, which casts its own inputs"),
        "fp16.consecutive_hysteresis": ([False], "the scale that halves at each overflow"),
        "fp16.min_loss_scale": ([1], "the lowest loss scale, 1"),
        "optimizer.type": (kinds, "optimizer.name"),
        "optimizer.params.lr": ([optimizer.lr], "optimizer.lr"),
        "optimizer.params.betas": ([list(optimizer.betas)], "optimizer.betas"),
        "optimizer.params.eps": ([optimizer.eps], "optimizer.eps"),
        "optimizer.params.weight_decay": ([optimizer.weight_decay], "optimizer.weight_decay"),
        "scheduler.type": ([], "the recipe's schedule"),
        f"{_ZERO}.stage": ([options.zero_stage], "backends.deepspeed.zero_stage"),
        _OFFLOAD: (devices, "backends.deepspeed.offload (NVMe needs zero_stage 3 too)"),
    }


def _is_size(value: Any) -> bool:
    try:
        return float(value) >= 0 and float(value).is_integer()
    except (TypeError, ValueError):
        return False


def _is_tuning(key: str) -> bool:
    return any(key == known or key.startswith(f"{known}.") for known in _TUNING)


def _users_keys(options: DeepSpeedOptions) -> dict[str, Any]:
    """Return the user's config by dotted key, without `auto` values, which leave a key to the recipe."""
    found: Any = options.config or {}
    if isinstance(found, str):
        try:
            found = json.loads(Path(found).expanduser().read_bytes())
        except OSError as error:
            raise api.UserError(api.Problem(f"cannot read {found}: {error.strerror}; check the path", _KEY)) from None
        except (ValueError, RecursionError) as error:
            raise api.UserError(api.Problem(f"{found} is not valid JSON: {error}; fix the file", _KEY)) from None
    if not isinstance(found, dict):
        raise api.UserError(api.Problem(f"{options.config} should hold one JSON object", _KEY))
    return {key: value for key, value in _flattened(found) if value not in ("auto", None)}


def _flattened(section: Mapping[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{under}{key}.")
        else:
            yield under + key, value
