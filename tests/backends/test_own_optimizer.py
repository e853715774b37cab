import pytest
import torch

from tests.harness.runs import Tiny

PLUGIN = """
import torch, trainer_core
from trainer_core.tasks.pretrain import Pretrain

class WithSGD(Pretrain):
    def make_optimizer(self, groups):
        return torch.optim.SGD([group | {"weight_decay": 0.0} for group in groups], momentum=0.9)

@trainer_core.hookimpl
def trainer_register_tasks():
    return {"with-sgd": WithSGD}
"""


@pytest.mark.parametrize("env", ["bmtrain", "deepspeed"])
def test_a_tasks_optimizer_is_used_in_half_precision(tmp_path, env):
    (tmp_path / "with_sgd.py").write_text(PLUGIN)
    keys = {"task": "with-sgd", "plugins": [str(tmp_path / "with_sgd.py")], "env": env}
    tiny = Tiny(tmp_path, train={"precision": "bf16", "steps": 8}, **keys)
    tiny.assert_equals(tiny.plain(lambda model: torch.optim.SGD(model.parameters(), 2e-3, 0.9)), tiny.fit(2), "bf16")
