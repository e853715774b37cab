"""Nothing of the whole process changes under another thread: modules, the environment, the random generators."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny, records
from trainer_core import EnvTrainer

# It notes each variable that our code adds or removes while the process group's threads run.
AUDITOR = """
import json, os, sys, torch.distributed as dist, trainer_core
changes = []

def audit(event, arguments):
    if event in ("os.putenv", "os.unsetenv") and dist.is_initialized():
        frame = sys._getframe(1)
        while frame.f_code.co_filename.startswith("<"):
            frame = frame.f_back
        if "trainer_core/" in frame.f_code.co_filename or "trainer_backends/" in frame.f_code.co_filename:
            changes.append(os.fsdecode(arguments[0]))

sys.addaudithook(audit)

@trainer_core.hookimpl
def trainer_run_finished(run):
    (run.folder / "changes.json").write_text(json.dumps(changes))
"""


def test_bmtrain_is_imported_while_another_import_lands():
    """benchmarks/starts.py leaves the moment to a real thread. Here it comes whenever a certain name is read."""
    code = """
import sys, torch

class Name(str):
    def partition(self, separator):
        sys.modules[f"late_{len(sys.modules)}"] = sys
        return super().partition(separator)

sys.modules[Name("early")] = sys
import trainer_backends.bmtrain.library
assert any(name.startswith("late_") for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.exhaustive
def test_no_variable_changes_while_the_ranks_threads_run(tmp_path):
    (tmp_path / "auditor.py").write_text(AUDITOR)
    tiny = Tiny(tmp_path, plugins=[str(tmp_path / "auditor.py")], train={"steps": 1}, observers={"mlflow": {}})
    code = f"""
from trainer_core import EnvTrainer, Recipe
for env in ("bmtrain", "deepspeed"):
    EnvTrainer(Recipe.load({tiny.file()!r}, [f"env={{env}}"])).fit(fresh=True)
"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW")}
    subprocess.run([sys.executable, "-c", code], check=True, env=variables)
    assert json.loads((tiny.run / "changes.json").read_text()) == []


class Augmented:
    def __len__(self):
        return 40

    def __getitem__(self, number):
        return torch.randn(8) + random.random() + np.random.rand()


def train_on_random_rows(folder, stops, dropout, nproc=1):
    recipe = {"run_dir": str(folder), "device": "cpu", "train": {"steps": 8, "global_batch": 4, "micro_batch": 2}}
    parts = {"train_data": Augmented(), "loss": lambda model, batch: model(batch).square().mean(), "weight": len}
    for stop in stops:
        torch.manual_seed(0)
        start = nn.Sequential(nn.Linear(8, 64), nn.Dropout(dropout), nn.Linear(64, 1))
        EnvTrainer(recipe, model=start, nproc=nproc, **parts).fit(stop_at=stop)
    return [record["loss"] for record in records(folder)]


def test_rows_that_draw_random_numbers_resume_exactly_beside_dropout(tmp_path):
    assert train_on_random_rows(tmp_path / "a", [3, None], 0.5) == train_on_random_rows(tmp_path / "b", [None], 0.5)


def test_rows_that_draw_random_numbers_are_the_same_on_two_ranks(tmp_path):
    alone, shared = (train_on_random_rows(tmp_path / str(ranks), [None], 0.0, ranks) for ranks in (1, 2))
    assert shared == pytest.approx(alone, rel=1e-5) and len(set(alone)) == 8


@pytest.mark.parametrize("layout", ["tp", "deepspeed2"])
def test_an_engines_own_groups_leave_hangs_to_the_watchdog(tmp_path, layout):
    (tmp_path / "timeouts.py").write_text(
        "import torch, trainer_core\n@trainer_core.hookimpl\ndef trainer_run_started(run):\n"
        "    groups = torch.distributed.distributed_c10d._world.pg_map\n"
        "    found = [group._get_backend(torch.device('cpu')).options._timeout.days for group in groups]\n"
        "    (run.folder / 'days').write_text(str(found))\n"
    )
    tiny = Tiny(tmp_path, plugins=[str(tmp_path / "timeouts.py")], train={"steps": 1})
    tiny.fit(2, **layout_keys(layout))
    days = json.loads((tiny.run / "days").read_text())
    assert len(days) > 3 and set(days) == {7}


def test_fewer_cores_than_ranks_is_warned_of(tmp_path, capfd):
    (tmp_path / "bind.py").write_text(
        "import os, trainer_core, torch.distributed as dist\n@trainer_core.hookimpl\ndef trainer_model_built():\n"
        "    if dist.is_initialized():\n        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    )
    Tiny(tmp_path, plugins=[str(tmp_path / "bind.py")], train={"steps": 1}).fit(2)
    assert "2 ranks share 1 core on" in "".join(capfd.readouterr())
