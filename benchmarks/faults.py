"""Kills one run at seeded moments, and compares it with an untouched one: python -m benchmarks.faults [KILLS] [--exact]

With --exact, each launch takes a random engine and number of ranks.
It is also a plugin of that run, which slows pruning enough for a kill to land in it.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing import forkserver, get_context
from pathlib import Path
from types import SimpleNamespace

import psutil

from trainer_core import EnvTrainer, Recipe, hookimpl
from trainer_core.launch.forking import warm_up
from trainer_core.run.checkpoints import retention
from trainer_core.run.records import read_records

VICTIMS = ["launcher", "one rank", "all"]
LAYOUTS = [
    *(["env=pytorch", f"backends.pytorch.strategy={strategy}"] for strategy in ("ddp", "fsdp")),
    *([f"backends.bmtrain.{option}"] for option in ("zero_stage=2", "zero_stage=3", "offload=true")),
]
SLOW_IMPORTS = [
    "torch.distributed.fsdp",
    "trainer_core.train.rank",
    "transformers.models.llama.modeling_llama",
    "trainer_backends.bmtrain.engine",
]


@hookimpl
def trainer_run_started(run) -> None:
    def slowly(path: Path, **options: bool) -> None:
        (run.folder.parent / "pruning").touch()
        for file in path.glob("*.safetensors"):
            file.unlink()
            time.sleep(0.03)
        shutil.rmtree(path, **options)

    retention.shutil = SimpleNamespace(rmtree=slowly)


def launch(recipe: Recipe, nproc: int) -> None:
    # This launcher is a fork, and shares its parent's warm template, or each start would take ten seconds.
    forkserver._forkserver.ensure_running = lambda: None
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    errors = os.open(Path(recipe.run_dir).with_name("errors.txt"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(errors, 2)
    EnvTrainer(recipe, nproc=nproc).fit()


def live_ranks() -> list[psutil.Process]:
    return psutil.Process(forkserver._forkserver._forkserver_pid).children()


def kill_once(recipe: Recipe, nproc: int, phase: str, victim: str, chance: random.Random) -> None:
    run = Path(recipe.run_dir)
    launcher = get_context("fork").Process(target=launch, args=(recipe, nproc))
    launches, pruning = (run / "run.json"), run.with_name("pruning")
    before = launches.read_text().count('"time"') if launches.exists() else 0
    pruning.unlink(missing_ok=True)
    launcher.start()

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if not launcher.is_alive():
                raise SystemExit(f"The launch ended by itself:\n{run.with_name('errors.txt').read_text()}")
            time.sleep(0.002)

    if phase == "starting":
        wait_for(lambda: victim == "launcher" or len(live_ranks()) == nproc)
    else:
        wait_for(lambda: launches.exists() and launches.read_text().count('"time"') > before)
    if phase == "saving":
        wait_for(lambda: any(run.glob("checkpoints/.partial-step*")))
    elif phase == "pruning":
        wait_for(pruning.exists)
    time.sleep(chance.uniform(0, {"starting": 0.5, "stepping": 0.5, "saving": 0.02, "pruning": 0.05}[phase]))
    ranks, one = live_ranks(), chance.randrange(nproc)
    for process in {"launcher": [launcher], "one rank": ranks[one : one + 1], "all": [launcher, *ranks]}[victim]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.join()
    deadline = time.monotonic() + 20
    while live_ranks():
        assert time.monotonic() < deadline, "a rank outlived its launcher"
        time.sleep(0.01)


def main(kills: int, exact: bool) -> None:
    warm_up(SLOW_IMPORTS)
    for module in SLOW_IMPORTS:
        import_module(module)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "attention_dropout": 0.1}
    overrides = [f"model.config.{key}={value}" for key, value in sizes.items()]
    overrides += ["env=bmtrain", "device=cpu", "data.seq_len=16", "train.global_batch=5", "train.steps=100000"]
    overrides += ["checkpoint={every: 2, keep: 2}", "eval.every=0", "log.every=1", "train.loss_scale_window=20"]
    overrides += ["train.exact=true", "train.micro_batch=2"] * exact
    shipped, chance, done = Path(__file__).parents[1] / "recipes/llama_pretrain.yaml", random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as folder:
        run, untouched = Path(folder, "killed"), Path(folder, "untouched")
        for _ in range(kills):
            moment, victim = chance.choice(["starting", "stepping", "saving", "pruning"]), chance.choice(VICTIMS)
            layout, nproc = (chance.choice(LAYOUTS), chance.randint(1, 4)) if exact else ([], 2)
            recipe = Recipe.load(shipped, [*overrides, *layout, f"run_dir={run}", f"plugins={__file__}"])
            kill_once(recipe, nproc, moment, victim := victim if nproc > 1 else "launcher", chance)
            done.update([moment, victim, *[f"{nproc} ranks", recipe.env] * exact])
        end = max(record["step"] for record in read_records(run)) + 5
        EnvTrainer(Recipe.load(run / "recipe.yaml", ["observers.console=false"]), nproc=2).fit(stop_at=end)
        quiet = [f"run_dir={untouched}", "observers.console=false", "checkpoint.every=0"]
        EnvTrainer(Recipe.load(shipped, [*overrides, *quiet]), nproc=2).fit(stop_at=end)
        found, expected = (
            [(r["step"], r["loss"], r["grad_norm"], r.get("fingerprint")) for r in read_records(f)]
            for f in (run, untouched)
        )
        damaged = len(list(run.glob("checkpoints/damaged/*")))
    print(f"{kills} kills ({', '.join(f'{what} {count}' for what, count in sorted(done.items()))}) over {end} steps")
    print(f"Losses and gradient norms equal to the bit: {found == expected}. Damaged checkpoints: {damaged}.")
    sys.exit(found != expected or damaged)


if __name__ == "__main__":
    main(next((int(word) for word in sys.argv if word.isdigit()), 100), "--exact" in sys.argv)
