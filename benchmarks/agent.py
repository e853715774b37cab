"""The shipped agent's held-out accuracy, with and without its tool's results: python -m benchmarks.agent [SEED ...]"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainer_core.run.records import read_records

RECIPES = Path(__file__).parents[1] / "recipes"


def trainer(folder: Path, *words: object) -> str:
    command = [sys.executable, "-m", "trainer_core", *map(str, words)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(seed: int, folder: Path) -> list[str]:
    started = time.perf_counter()
    for name in ("agent_warm_up", "agent"):
        trainer(folder, "launch", RECIPES / f"{name}.yaml", f"seed={seed}")
    minutes = (time.perf_counter() - started) / 60
    first, *_, last = (one["reward"] for one in read_records(folder / "runs/agent") if one["kind"] == "eval")
    source = (RECIPES / "lockers.py").read_text()
    (blank := folder / "blank.py").write_text(source.replace("return self._digits[box]", 'return "?"'))
    blanked = json.loads(trainer(folder, "eval", "runs/agent", "--json", f"tasks.grpo.environment={blank}:Locker"))
    return [str(seed), *(f"{one:.1%}" for one in (first, last, blanked["valid"]["reward"])), f"{minutes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[2023, 2, 3])
    print("| `seed` | After the warm-up | After GRPO | With blanked results | Minutes |\n" + "|---" * 5 + "|")
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(seed, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
