"""`trainer sweep` runs what `trainer launch` would, once for each point."""

import pytest

from tests.harness.runs import Tiny, records
from trainer_core.cli import main
from trainer_core.jobs.sweep import Sweep
from trainer_core.launch.topology import Topology

SHORT = {"train": {"steps": 6, "max_bad_steps": 2}, "observers": {"tensorboard": False}}
INTERRUPTING = """
import os, pathlib, signal, trainer_core

@trainer_core.hookimpl
def trainer_step_finished(record):
    if record["step"] == 3 and record["lr"] > 1e-3 and not (mark := pathlib.Path(__file__ + ".done")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path, **SHORT)


def test_a_sweep_stops_goes_on_and_survives_a_point_that_diverges(tiny, capsys):
    (tiny.folder / "interrupting.py").write_text(INTERRUPTING)
    command = ["sweep", tiny.file(plugins=[str(tiny.folder / "interrupting.py")]), "optimizer.lr=1e-4,1e-2,1e30,1e-3"]
    folder = tiny.folder / "run-sweep"
    assert main(command) == 128 + 15
    assert [len(records(point)) for point in sorted(folder.glob("optimizer*"))] == [3, 6]
    assert "not started" in capsys.readouterr().out

    assert main(command) == 0
    table = [line.split() for line in capsys.readouterr().out.rpartition("valid loss  status\n")[2].splitlines()[:4]]
    assert [(row[0], row[-1]) for row in table] == [
        *((lr, "finished") for lr in ("1e-2", "1e-3", "1e-4")),
        ("1e30", "diverged"),
    ]
    alone = tiny.fit(optimizer={"lr": 1e-2})
    assert [record["loss"] for record in records(folder / "optimizer.lr=1e-2")] == [record["loss"] for record in alone]
    assert table[0][3] == f"{records(tiny.run, 'eval')[-1]['loss']:.4f}"
    assert all(f"optimizer.lr={row[0]}" in (folder / "report.html").read_text() for row in table)

    launches = [file.read_text() for file in sorted(folder.glob("*/run.json"))]
    assert main(command) == 0
    assert [file.read_text() for file in sorted(folder.glob("*/run.json"))] == launches
    assert main([*command, "optimizer.weight_decay=0"]) == 2
    assert "--allow-change optimizer.weight_decay" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimizer.name=adamw,sdg", "seed=1,2"], "(with optimizer.name=sdg)"),
        (["optimizer.lr=1e-3,-1", "seed=1,2"], "(with optimizer.lr=-1)"),
        (["optimizer.rl=1,2"], "error: command line: optimizer.rl: unknown key"),
        (["optimizer.lr=1e-3,0.001"], "are the same run"),
        (["optimizer.lr=1e-3,"], "has an empty value"),
        (["optimizer.lr=1e-3"], "nothing to sweep"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["run_dir=a,b"], "cannot be swept"),
        ([f"{key}={','.join(map(str, range(1, 41)))}" for key in ("seed", "train.steps")], "1,600 points"),
    ],
)
def test_a_bad_point_is_found_before_the_first_starts(tiny, capsys, words, message):
    assert main(["sweep", tiny.file(), *words]) == 2
    assert message in capsys.readouterr().err
    assert not (tiny.folder / "run-sweep").exists()


def test_values_hold_commas_within_brackets_and_quotes_and_folders_stay_inside(tiny):
    words = ["optimizer.betas=[0.9, 0.95],[0.8,0.9]", 'data.split="90,10"', "data.train=../a/b,.._a_b"]
    sweep = Sweep(tiny.file(), words, Topology())
    assert [point.job.recipe.optimizer.betas for point in sweep.points[::2]] == [(0.9, 0.95), (0.8, 0.9)]
    folders = {point.job.folder for point in sweep.points}
    assert len(folders) == 4
    assert {folder.parent.path for folder in folders} == {tiny.folder / "run-sweep"}
    assert {point.job.folder for point in Sweep(tiny.file(), words[::-1], Topology()).points} == folders
