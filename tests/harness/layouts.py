"""Every way that the built-in backends lay a model out, as `(env, options)`."""

LAYOUTS = {
    "ddp": ("pytorch", {}),
    "fsdp": ("pytorch", {"strategy": "fsdp"}),
    "hybrid": ("pytorch", {"strategy": "fsdp", "shard_within": 2}),
    "tp": ("pytorch", {"tensor_parallel": 2}),
    "ddp+tp": ("pytorch", {"tensor_parallel": 2}),
    "fsdp+tp": ("pytorch", {"strategy": "fsdp", "tensor_parallel": 2}),
}
# By default DeepSpeed would keep models as small as the tests' whole, and in one bucket.
_SMALL = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 10_000)
_SMALL |= {"stage3_max_reuse_distance": 10_000, "stage3_param_persistence_threshold": 40}
for env, stages in {"bmtrain": (2, 3), "deepspeed": (1, 2, 3)}.items():
    for stage in stages:
        more = {"config": {"zero_optimization": _SMALL}} if env == "deepspeed" else {}
        LAYOUTS[f"{env}{stage}"] = (env, {"zero_stage": stage, **more})
        LAYOUTS[f"{env}{stage}-offload"] = (env, {"zero_stage": stage, "offload": True, **more})
CUT_ROWS = {
    "cp": ("pytorch", {"context_parallel": 2}),
    "fsdp+cp": ("pytorch", {"strategy": "fsdp", "context_parallel": 2}),
    "tp+cp": ("pytorch", {"tensor_parallel": 2, "context_parallel": 2}),
    "cp4": ("pytorch", {"context_parallel": 4}),
}
BY_EXPERT = {
    "ep": ("pytorch", {"strategy": "fsdp", "expert_parallel": 2}),
    "ep4": ("pytorch", {"strategy": "fsdp", "expert_parallel": 4}),
    "hybrid+ep": ("pytorch", {"strategy": "fsdp", "expert_parallel": 2, "shard_within": 2}),
    "tp+ep": ("pytorch", {"strategy": "fsdp", "expert_parallel": 2, "tensor_parallel": 2}),
    "tp+cp+ep": ("pytorch", {"strategy": "fsdp", "expert_parallel": 4, "tensor_parallel": 2, "context_parallel": 2}),
}


def layout_keys(name):
    """The recipe keys that choose a layout."""
    env, options = (LAYOUTS | CUT_ROWS | BY_EXPERT)[name]
    return {"env": env, "backends": {env: options}}
