"""The jobs that are played: Llama 2 7B's sizes and Qwen3-30B-A3B's, in bf16, with FSDP over at most 256 ranks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PER_NODE = 8
_7B = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
_7B |= {"num_hidden_layers": 32, "num_attention_heads": 32}
_30B = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768}
_30B |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_30B |= {"num_experts": 128, "num_experts_per_tok": 8}


@dataclass(frozen=True)
class Layout:
    model: str
    ranks: int
    expert_parallel: int

    def __str__(self) -> str:
        return f"{self.model} on {self.ranks} ranks, expert_parallel {self.expert_parallel}"

    @property
    def span(self) -> int:
        return min(self.ranks, 256)

    def recipe(self, **keys: Any) -> Any:
        """Each rank has one row of 4,096 tokens in a step."""
        from trainer_core import Recipe

        options = {"strategy": "fsdp", "shard_within": self.span, "expert_parallel": self.expert_parallel}
        config = {"7B": _7B, "30B": _30B}[self.model] | {"max_position_embeddings": 4096}
        train = {"steps": 100, "global_batch": self.ranks, "micro_batch": 1, "precision": "bf16", "compile": False}
        values = {"task": "pretrain", "device": "cpu", "model": {"config": config, "tokenizer": "bytes"}}
        values |= {"data": {"train": f"{Path(os.__file__).parent}/[a-t]*.py", "split": "100", "seq_len": 4096}}
        return Recipe.load(values | {"train": train, "backends": {"pytorch": options}} | keys)

    def world(self) -> Any:
        import torch
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        from trainer_core.api import World

        dist.init_process_group("fake", store=(store := FakeStore()), rank=0, world_size=self.ranks)
        place: dict[str, Any] = {"rank": 0, "size": self.ranks, "local_rank": 0, "local_size": PER_NODE}
        return World(**place, device=torch.device("cpu"), store=store, _group=dist.group.WORLD)
