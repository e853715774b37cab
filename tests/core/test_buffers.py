"""The number of ranks does not change a model that has buffers."""

import copy

import pytest
import torch
from torch import nn

from tests.harness.layouts import layout_keys
from tests.harness.runs import merged, records
from trainer_core import EnvTrainer, UserError

ROWS = list(zip(*torch.randn(18, 2, 2, 5, generator=torch.Generator().manual_seed(0)).cumsum(0).unbind(1), strict=True))


class Normalised(nn.Module):
    def __init__(self, last=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv1d(2, 2, 1, bias=False), nn.BatchNorm1d(2, momentum=momentum), nn.Tanh())
            for momentum in (0.1, None)
        )
        self.last = last or nn.Identity()

    def forward(self, inputs, targets):
        for layer in self.layers:
            inputs = layer(inputs)
        return (self.last(inputs) - targets).square().mean()


class Remembers(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs):
        self.seen.data += inputs.detach().mean() if self.rows else 1
        return inputs


def fit(folder, model, nproc, /, rows=6, **changes):
    train = {"steps": 3, "global_batch": rows, "micro_batch": rows, "precision": "fp32", "hang_timeout": "2m"}
    values = {"run_dir": str(folder), "device": "cpu", "train": train, "tasks": {"python": {"shuffle": False}}}
    values |= {"schedule": {"name": "constant", "warmup": 0}, "optimizer": {"clip_norm": None}}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    EnvTrainer(merged(values, changes), nproc=nproc, model=model, optimizer=optimizer, train_data=ROWS).fit()
    return records(folder)


def assert_equals_a_plain_loop(model, start, found, rows):
    optimizer = torch.optim.SGD(start.parameters(), 0.1)
    for step, record in enumerate(found):
        (loss := start(*torch.utils.data.default_collate(ROWS[step * rows : (step + 1) * rows]))).backward()
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), start.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "ranks", "rows"),
    [
        ("ddp", 2, 5),
        *(pytest.param(one, 3, 2, marks=pytest.mark.exhaustive) for one in ("ddp", "fsdp", "bmtrain3", "deepspeed3")),
    ],
)
def test_batch_norm_takes_the_rows_of_all_ranks(tmp_path, layout, ranks, rows):
    """The ranks have unequal shares, or one has no row. A buffer that all change alike is no obstacle."""
    start = copy.deepcopy(model := Normalised(Remembers(rows=False)))
    assert_equals_a_plain_loop(model, start, fit(tmp_path, model, ranks, rows, **layout_keys(layout)), rows)


@pytest.mark.parametrize(
    ("ranks", "changes", "message"),
    [
        (2, {"train": {"micro_batch": 3}}, "train.micro_batch: the batch norm layers.0.1 .*set it to 6"),
        (1, {"model": {"activation_checkpointing": True}}, "model.activation_checkpointing: .*statistics twice"),
    ],
)
def test_batch_norm_that_would_follow_the_layout_is_refused(tmp_path, ranks, changes, message):
    with pytest.raises(UserError, match=message):
        fit(tmp_path, Normalised(), ranks, **changes)


def test_another_buffer_that_follows_the_rows_is_refused_at_the_first_step(tmp_path):
    with pytest.raises(UserError, match=r"its buffer last.seen .*train on one rank"):
        fit(tmp_path, Normalised(Remembers(rows=True)), 2)
    assert len(records(tmp_path)) == 1
