"""Whole commands in turns, from start to saved model, against Trainer: python -m benchmarks.commands [--steps N]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.speed import llama, pretraining, spread

CONTENDERS = {"ours": ["trainer_core", "launch"], "Trainer": ["benchmarks.peers", "Trainer"]}


def measure(module: list[str], steps: int) -> tuple[float, int]:
    """Returns the command's seconds, and the peak resident bytes of its largest process."""
    recipe = pretraining(llama(256, 4, 50257, tie_word_embeddings=True), 4, 1024, steps=steps)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "recipe.yaml")).write_text(yaml.safe_dump(recipe | {"run_dir": f"{folder}/run"}))
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *module, file], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(module)} failed")
        return time.perf_counter() - started, usage.ru_maxrss << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [{name: measure(module, args.steps) for name, module in CONTENDERS.items()} for _ in range(args.rounds)]
    for name in CONTENDERS:
        seconds, peaks = zip(*(found[name] for found in rounds), strict=True)
        print(f"{name}: {spread(seconds, '.1f')} s, {spread([peak / 2**30 for peak in peaks], '.2f')} GiB")
    print("Speed-up:", spread([found["Trainer"][0] / found["ours"][0] for found in rounds], ".2f"))
    print("Share of the memory:", spread([found["ours"][1] / found["Trainer"][1] for found in rounds], ".2f"))


if __name__ == "__main__":
    main()
