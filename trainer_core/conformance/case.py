"""One case of the kit: a tiny Llama trained by a backend, and by plain PyTorch beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from trainer_core.conformance import sample_task
from trainer_core.conformance.reference import (
    ChainedOptimizer,
    ReferenceMuon,
    largest_gaps,
    reference_step,
)
from trainer_core.jobs.tolerances import TOLERANCES
from trainer_core.jobs.trainer import EnvTrainer
from trainer_core.model.weights.slices import Box
from trainer_core.plugins.observer import Record
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.reader import CheckpointReader
from trainer_core.run.records import read_records
from trainer_core.run.run_folder import RunFolder

# No value is a default, and each has an effect that half precision's rounding cannot hide.
LR, CLIP_NORM = 2e-3, 0.5
_BETAS, _EPS, _DECAY = (0.6, 0.8), 1e-3, 1.0
_SLOW_GROUP, _SLOW_SHARE = "layers.1.self_attn", 0.25
_DECAYED_GROUP, _GROUP_DECAY = "layers.1.mlp", 10.0


def require(holds: object, broken: str) -> None:
    if not holds:
        raise AssertionError(f"Broken promise: {broken}")


def mean_loss(model: nn.Module, rows: Sequence[int], device: torch.device | str = "cpu") -> torch.Tensor:
    batch = sample_task.make_batch(rows)
    logits = model(input_ids=batch["input_ids"].to(device), use_cache=False).logits.float()
    return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten().to(device))


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


@dataclass(kw_only=True)
class TrainingCase:
    folder: Path
    backend: Mapping[str, Any]
    """The recipe keys that choose the backend."""
    precision: str = "fp32"
    steps: int = 20
    global_batch: int = 7
    micro_batch: int = 2
    tied: bool = False
    frozen: Sequence[str] = ()
    dropout: float = 0.0
    exact: bool = False
    muon: bool = False
    overflow_steps: Sequence[int] = ()
    clip_value: float | None = None

    def __post_init__(self) -> None:
        self._new_model().save_pretrained(self.folder / "start")

    def recipe(self, run: str = "run") -> Recipe:
        train = {"steps": self.steps, "global_batch": self.global_batch, "micro_batch": self.micro_batch}
        train |= {"exact": self.exact, "loss_scale_window": 7}
        overflow_rows = [step * self.global_batch - 1 for step in self.overflow_steps]
        values = {
            **self.backend,
            "plugins": [*self.backend["plugins"], sample_task.__name__],
            "task": "conformance-sample",
            "tasks": {"conformance-sample": {"overflow_rows": overflow_rows}},
            "run_dir": str(self.folder / run),
            "model": {"path": str(self.folder / "start"), "freeze": list(self.frozen)},
            "data": {"train": "made up", "seq_len": sample_task.LENGTH},
            "train": {**train, "precision": self.precision, "hang_timeout": "2m"},
            "optimizer": {
                "name": "muon" if self.muon else "adamw",
                "lr": LR,
                "betas": _BETAS,
                "eps": _EPS,
                "weight_decay": _DECAY,
                "clip_norm": CLIP_NORM,
                "clip_value": self.clip_value,
                "groups": [
                    {"match": _SLOW_GROUP, "lr": LR * _SLOW_SHARE},
                    {"match": _DECAYED_GROUP, "weight_decay": _GROUP_DECAY},
                ],
            },
            "schedule": {"name": "constant", "warmup": 3},
            "eval": {"every": 8, "at_start": True},
            "observers": {"console": False, "tensorboard": False},
        }
        return Recipe.load(values)

    def launch(self, ranks: int, stop_at: int | None = None, run: str = "run") -> list[Record]:
        """Launch or resume the run, and return all its training records so far."""
        EnvTrainer(self.recipe(run), nproc=ranks).fit(stop_at=stop_at)
        return [record for record in read_records(self.folder / run) if record["kind"] == "train"]

    def reference(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        """The starting model and the recipe's optimizer, in plain PyTorch."""
        model, adam_groups, muon_groups = self._new_model(), list[dict[str, Any]](), list[dict[str, Any]]()
        for name, parameter in model.named_parameters():
            if any(part in name for part in self.frozen):
                parameter.requires_grad_(False)
                continue
            group = {"params": [parameter], "lr_scale": _SLOW_SHARE if _SLOW_GROUP in name else 1.0}
            if _DECAYED_GROUP in name:
                group["weight_decay"] = _GROUP_DECAY
            else:
                group["weight_decay"] = _DECAY if parameter.ndim > 1 else 0.0
            is_for_muon = self.muon and ".layers." in name and parameter.ndim == 2
            (muon_groups if is_for_muon else adam_groups).append(group)
        adam = torch.optim.AdamW(adam_groups, betas=_BETAS, eps=_EPS)
        return model, ChainedOptimizer(adam, ReferenceMuon(muon_groups)) if self.muon else adam

    def assert_matches_reference(self, records: Sequence[Record], what: str) -> None:
        """Train the reference, and compare the finished run with it."""
        skipped = [record["step"] for record in records if record["skipped"]]
        require(
            skipped == list(self.overflow_steps),
            f"a step is skipped on every rank if, and only if, its gradient is not finite ({what}): "
            f"skipped {skipped}, overflowed {list(self.overflow_steps)}",
        )
        (model, optimizer), expected = self.reference(), []
        for step in range(1, self.steps + 1):
            set_rate(optimizer, LR * min(1, step / 3))
            loss = mean_loss(model, range((step - 1) * self.global_batch, step * self.global_batch))
            applies = step not in self.overflow_steps
            expected.append(reference_step(optimizer, [loss], CLIP_NORM, self.clip_value, applies))
        gaps, allowed = largest_gaps(records, expected), TOLERANCES[self.precision]
        require(
            gaps.grad_norm <= allowed.grad_norm,
            f"the gradient norm is that of the whole global batch ({what}): its relative error is {gaps.grad_norm:.1e}",
        )
        require(gaps.loss <= allowed.loss, f"the losses are plain PyTorch's ({what}): off by {gaps.loss:.1e}")
        valid = [record for record in read_records(self.folder / "run") if record["kind"] == "eval"][-1]["loss"]
        gap = abs(valid - mean_loss(model, sample_task.VALID_ROWS).item())
        require(gap <= allowed.loss, f"evaluation sees the newest weights ({what}): its loss is off by {gap:.1e}")
        self._assert_state(model, optimizer, what)

    def stored(self, run: str = "run") -> dict[tuple[str, str], torch.Tensor]:
        """The last checkpoint's tensors, by name and kind."""
        manifest = Manifest.read(RunFolder(self.folder / run).checkpoint(self.steps))
        reader = CheckpointReader(manifest)
        return {
            (name, kind): reader.read(name, kind, Box.whole(entry["shape"])).reshape(entry["shape"])
            for name, kinds in manifest.tensors.items()
            for kind, entry in kinds.items()
        }

    @property
    def tensor_tolerance(self) -> float:
        """How far a tensor may be from the reference's, relative to the norm of the reference's."""
        return 1e-3 if self.precision == "fp32" else 0.2

    def _new_model(self) -> Any:
        config = LlamaConfig(
            vocab_size=sample_task.VOCABULARY,
            hidden_size=32,
            intermediate_size=52,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=self.tied,
            attention_dropout=self.dropout,
            initializer_range=0.1,
        )
        torch.manual_seed(0)
        return LlamaForCausalLM(config)

    def _assert_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, what: str) -> None:
        stored, share = self.stored(), self.tensor_tolerance
        for name, parameter in model.named_parameters():
            expected = {"weight": parameter.detach(), **optimizer.state.get(parameter, {})}
            kinds = sorted(kind for stored_name, kind in stored if stored_name == name)
            require(kinds == sorted(expected), f"the saved state uses torch's names ({what}): {name} has {kinds}")
            for kind, value in expected.items():
                gap = ((stored[name, kind].float() - value).norm() / value.norm()).item()
                require(gap <= share, f"state is unscaled and in place ({what}): {name}'s {kind} is off by {gap:.1e}")
            in_full = stored[name, "weight"].dtype == torch.float32
            require(in_full or not parameter.requires_grad, f"weights that train have fp32 masters: {name} has none")
        if self.precision == "fp32":
            ids = sample_task.make_batch(sample_task.VALID_ROWS)["input_ids"]
            exported = LlamaForCausalLM.from_pretrained(self.folder / "run" / "model")
            gap = (exported(ids).logits - model(ids).logits).abs().max().item()
            require(gap <= 1e-3, f"the finished model is plain PyTorch's ({what}): its logits are off by {gap:.1e}")
