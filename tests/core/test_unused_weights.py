"""A weight that only some rows use, and so at times only some ranks, trains as in one process."""

import copy

import pytest
import torch
from torch import nn

from tests.harness.layouts import layout_keys
from tests.harness.runs import records
from trainer_core import EnvTrainer


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden, side):
        return hidden + (self.left if side else self.right)(hidden).tanh()


class Model(nn.Module):
    def __init__(self, gains):
        super().__init__()
        self.layers = nn.ModuleList(Branching() for _ in range(3))
        self.gains = nn.ParameterList(torch.rand(8) for _ in range(gains))

    def forward(self, row):
        side = int(row.sum() > 0)
        for layer in self.layers:
            row = layer(row, side)
        return (row * self.gains[side % len(self.gains)]).square().mean()


@pytest.mark.parametrize(
    "layout",
    [
        "fsdp",
        "deepspeed2",
        "deepspeed3",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("ddp", "bmtrain3", "deepspeed1")),
    ],
)
def test_ranks_that_use_different_weights(tmp_path, layout):
    torch.manual_seed(0)
    # Outside its blocks, DeepSpeed's stage 3 needs every rank to read the same weights, and says so.
    model, rows = Model(gains=1 if layout == "deepspeed3" else 2), torch.randn(20, 8)
    assert any((pair.sum(1) > 0).sum() == 2 for pair in rows.split(4))
    plain, expected = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-2, (0.9, 0.95), weight_decay=0)
    for batch in rows.split(4):
        loss = sum(plain(row[None]) for row in batch) / 4
        for parameter in plain.parameters():
            parameter.grad = torch.zeros_like(parameter)
        loss.backward()
        expected += [loss.item(), nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()]
        optimizer.step()
    recipe = {
        **layout_keys(layout),
        **{"run_dir": str(tmp_path), "device": "cpu", "tasks": {"python": {"shuffle": False}}},
        "train": {"steps": 5, "global_batch": 4, "micro_batch": 1, "hang_timeout": "1m"},
        "optimizer": {"lr": 1e-2, "weight_decay": 0},
        "schedule": {"name": "constant", "warmup": 0},
    }
    EnvTrainer(recipe, model=model, train_data=list(rows), weight=len, nproc=2).fit()
    found = [record[key] for record in records(tmp_path) for key in ("loss", "grad_norm")]
    assert found == pytest.approx(expected, rel=1e-5)
