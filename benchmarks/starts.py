"""BMTrain launches in a row, beside a thread that keeps importing, with every core busy: python -m benchmarks.starts"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import threading
from itertools import count
from pathlib import Path
from types import ModuleType

from trainer_core import EnvTrainer, Recipe, RunError, hookimpl
from trainer_core.launch.forking import warm_up

ROOT = Path(__file__).parents[1]
SHORT = ["env=bmtrain", "train.steps=2", "train.global_batch=2", "eval.max_samples=1", "train.precision=fp32"]


def keep_importing() -> None:
    for number in count():
        sys.modules[f"passing_{number}"] = ModuleType("passing")
        if number % 1000 == 0:
            sys.modules.pop("colorsys", None)
            importlib.import_module("colorsys")
            for name in [name for name in sys.modules.copy() if name.startswith("passing_")]:
                sys.modules.pop(name, None)


class InEachRank:
    @hookimpl
    def trainer_model_built(self) -> None:
        import torch.distributed as dist

        if dist.is_initialized():
            sys.setswitchinterval(1e-5)
            threading.Thread(target=keep_importing, daemon=True).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100)
    launches, failures = parser.parse_args().launches, 0
    warm_up(["torchmetrics", "transformers.models.llama.modeling_llama"])  # BMTrain is imported anew by each rank
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        for _ in range(launches):
            with tempfile.TemporaryDirectory() as folder:
                quiet = [f"run_dir={folder}/run", "observers={console: false, tensorboard: false}"]
                recipe = Recipe.load(ROOT / "recipes/llama_pretrain.yaml", [*SHORT, *quiet])
                try:
                    failures += not EnvTrainer(recipe, nproc=2, plugins=[InEachRank()]).fit().finished
                except RunError as error:
                    failures += 1
                    print(str(error).splitlines()[-1], flush=True)
    finally:
        for process in spinning:
            process.kill()
    print(f"{launches - failures} of {launches} launches finished")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
