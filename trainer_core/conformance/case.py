"""One case of the kit: a tiny Llama trained by a backend, and by plain PyTorch beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from trainer_core.conformance import sample_task
from trainer_core.conformance.reference import (
    ChainedOptimizer,
    ReferenceMuon,
    ReferenceStep,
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

_LR, _DECAY, _CLIP = 2e-3, 0.1, 0.5


def require(holds: object, broken: str) -> None:
    if not holds:
        raise AssertionError(f"Broken promise: {broken}")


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
    model: Any = field(init=False)

    def __post_init__(self) -> None:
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
        self.model = LlamaForCausalLM(config)
        self.model.save_pretrained(self.folder / "start")

    def launch(self, ranks: int, stop_at: int | None = None, run: str = "run") -> list[Record]:
        """The run's training records so far."""
        train = {"steps": self.steps, "global_batch": self.global_batch, "micro_batch": self.micro_batch}
        overflow_rows = [step * self.global_batch - 1 for step in self.overflow_steps]
        recipe = {
            **self.backend,
            "plugins": [*self.backend["plugins"], sample_task.__name__],
            "task": "conformance-sample",
            "tasks": {"conformance-sample": {"overflow_rows": overflow_rows}},
            "run_dir": str(self.folder / run),
            "model": {"path": str(self.folder / "start"), "freeze": list(self.frozen)},
            "data": {"train": "made up", "seq_len": sample_task.LENGTH},
            "train": train
            | {"exact": self.exact, "precision": self.precision, "loss_scale_window": 7, "hang_timeout": "2m"},
            "optimizer": {"lr": _LR, "weight_decay": _DECAY, "clip_norm": _CLIP}
            | ({"name": "muon"} if self.muon else {}),
            "schedule": {"name": "constant", "warmup": 3},
            "eval": {"every": 8, "at_start": True},
            "observers": {"console": False, "tensorboard": False},
        }
        EnvTrainer(Recipe.load(recipe), nproc=ranks).fit(stop_at=stop_at)
        return [record for record in read_records(self.folder / run) if record["kind"] == "train"]

    def assert_matches_reference(self, records: Sequence[Record], what: str) -> None:
        """Train `self.model` plainly, and compare the finished run with it."""
        skipped = [record["step"] for record in records if record["skipped"]]
        require(
            skipped == list(self.overflow_steps),
            f"a step is skipped on every rank if, and only if, its gradient is not finite ({what}): "
            f"skipped {skipped}, overflowed {list(self.overflow_steps)}",
        )
        expected, optimizer = self._train_reference()
        gaps, allowed = largest_gaps(records, expected), TOLERANCES[self.precision]
        require(
            gaps.grad_norm <= allowed.grad_norm,
            f"the gradient norm is that of the whole global batch ({what}): off by {gaps.grad_norm:.1e} of it",
        )
        require(gaps.loss <= allowed.loss, f"the losses are plain PyTorch's ({what}): off by {gaps.loss:.1e}")
        valid = [record for record in read_records(self.folder / "run") if record["kind"] == "eval"][-1]["loss"]
        gap = abs(valid - self._loss(sample_task.VALID_ROWS).item())
        require(gap <= allowed.loss, f"evaluation sees the newest weights ({what}): its loss is off by {gap:.1e}")
        self._assert_state(optimizer, what)

    def stored(self, run: str = "run") -> dict[tuple[str, str], torch.Tensor]:
        """The last checkpoint's tensors, by name and kind."""
        manifest = Manifest.read(RunFolder(self.folder / run).checkpoint(self.steps))
        reader = CheckpointReader(manifest)
        return {
            (name, kind): reader.read(name, kind, Box.whole(entry["shape"])).reshape(entry["shape"])
            for name, kinds in manifest.tensors.items()
            for kind, entry in kinds.items()
        }

    def _loss(self, rows: Sequence[int]) -> torch.Tensor:
        batch = sample_task.make_batch(rows)
        return functional.cross_entropy(self.model(batch["input_ids"]).logits.flatten(0, 1), batch["labels"].flatten())

    def _train_reference(self) -> tuple[list[ReferenceStep], torch.optim.Optimizer]:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in self.frozen))
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        hidden = [p for p in self.model.model.layers.parameters() if self.muon and p.requires_grad and p.ndim == 2]
        groups = [
            {"params": [p], "weight_decay": _DECAY if p.ndim > 1 else 0.0} for p in trained if p not in set(hidden)
        ]
        adam, expected = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
        optimizer = ChainedOptimizer(adam, ReferenceMuon(hidden, weight_decay=_DECAY)) if hidden else adam
        for step in range(1, self.steps + 1):
            for group in optimizer.param_groups:
                group["lr"] = _LR * min(1, step / 3)
            loss = self._loss(range((step - 1) * self.global_batch, step * self.global_batch))
            expected.append(reference_step(optimizer, [loss], _CLIP, apply=step not in self.overflow_steps))
        return expected, optimizer

    def _assert_state(self, optimizer: torch.optim.Optimizer, what: str) -> None:
        stored, share = self.stored(), 1e-3 if self.precision == "fp32" else 0.2
        for name, parameter in self.model.named_parameters():
            expected = {"weight": parameter.detach(), **optimizer.state.get(parameter, {})}
            kinds = sorted(kind for stored_name, kind in stored if stored_name == name)
            require(kinds == sorted(expected), f"state has torch's kinds ({what}): {name} has {kinds}")
            for kind, value in expected.items():
                gap = ((stored[name, kind].float() - value).norm() / value.norm()).item()
                require(gap <= share, f"state is unscaled and in place ({what}): {name}'s {kind} is off by {gap:.1e}")
            in_full = stored[name, "weight"].dtype == torch.float32
            require(in_full or not parameter.requires_grad, f"weights that train have fp32 masters: {name} has none")
        if self.precision == "fp32":
            ids = sample_task.make_batch(sample_task.VALID_ROWS)["input_ids"]
            exported = LlamaForCausalLM.from_pretrained(self.folder / "run" / "model")
            gap = (exported(ids).logits - self.model(ids).logits).abs().max().item()
            require(gap <= 1e-3, f"the finished model is plain PyTorch's ({what}): its logits are off by {gap:.1e}")
