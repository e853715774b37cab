"""Three nodes with private folders and caches, which share only a bucket, are killed and started again.

chaos   20 kills at random, and a store that stops for two minutes. The result must be an undisturbed run's.
kept    a kill every minute; the share of the time that became kept steps.
saves   how long a save holds training up, in a folder and in the bucket.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import s3fs
import yaml

from tests.harness.store import running_store
from trainer_core import EnvTrainer
from trainer_core.conformance.reference import bits_of
from trainer_core.run.records import read_records
from trainer_core.train.saver import Saver

RECIPE = Path(__file__).parents[1] / "recipes/llama_pretrain.yaml"
URL = "s3://runs/elastic"
# As on a GPU, a step leaves the host idle, and three nodes fit on few cores.
PLUGIN = """
import os, time
from trainer_core import hookimpl

@hookimpl
def trainer_before_update():
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
"""


class Nodes:
    def __init__(self, scratch: Path, recipe: Path, pace: float) -> None:
        self._scratch, self._recipe, self._pace, self._started = scratch, recipe, pace, 0
        self.running = [self._start() for _ in range(3)]

    def _start(self) -> subprocess.Popen:
        self._started += 1
        (home := self._scratch / f"node{self._started}").mkdir()
        own = {"ENVTRAINER_CACHE": str(home / "cache"), "STEP_SECONDS": str(self._pace), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "trainer_core", "launch", self._recipe, "--nnodes=1:3", f"run_dir={URL}"]
        with (home / "output.txt").open("w") as log:
            node = subprocess.Popen(
                command, cwd=home, env=os.environ | own, stdout=log, stderr=log, start_new_session=True
            )
        node.home = home
        return node

    def replace(self, place: int) -> None:
        os.killpg((dead := self.running.pop(place)).pid, signal.SIGKILL)
        dead.wait()
        self.running.append(self._start())

    def check(self) -> None:
        for node in self.running:
            if node.poll():
                sys.exit(f"a node gave up:\n{(node.home / 'output.txt').read_text()[-3000:]}")

    def close(self) -> None:
        for node in (node for node in self.running if node.poll() is None):
            os.killpg(node.pid, signal.SIGKILL)


def is_uploading(node: subprocess.Popen) -> bool:
    return any((node.home / "cache/stores").glob("process-*/*/s3/runs/elastic/checkpoints/.partial-*"))


def write_recipe(scratch: Path, steps: int, every: int | str) -> Path:
    (scratch / "pace.py").write_text(PLUGIN)
    keys = {"extends": str(RECIPE), "plugins": [str(scratch / "pace.py")], "checkpoint": {"every": every}}
    keys |= {"train": {"steps": steps, "exact": True, "global_batch": 6, "micro_batch": 1, "precision": "fp32"}}
    keys |= {"model": {"config": {"hidden_size": 32, "intermediate_size": 64}}}
    keys |= {"data": {"train": "s3://runs/corpus", "seq_len": 32}, "eval": {"max_samples": 6}}
    keys |= {} if every == "auto" else {"log": {"every": 1}}  # a fingerprint for each step, to compare
    (scratch / "recipe.yaml").write_text(yaml.safe_dump(keys))
    return scratch / "recipe.yaml"


def state(files: s3fs.S3FileSystem) -> dict:
    return json.loads(files.cat(f"{URL}/run.json")) if files.exists(f"{URL}/run.json") else {"launches": []}


def wait_for(condition, nodes: Nodes, most: float = 600) -> bool:
    deadline = time.monotonic() + most
    while not (met := condition()) and time.monotonic() < deadline:
        nodes.check()
        time.sleep(0.02 if most < 60 else 0.5)
    return met


def chaos(scratch: Path, files: s3fs.S3FileSystem, store: subprocess.Popen, args: argparse.Namespace) -> None:
    recipe, luck = write_recipe(scratch, args.steps, 3), random.Random(0)
    nodes, firsts, uploading = Nodes(scratch, recipe, args.pace), 0, 0
    try:
        wait_for(lambda: state(files).get("saved"), nodes)
        for kill in range(args.kills):
            wait_for(lambda: False, nodes, luck.uniform(0.3, 1.7) * args.gap)
            if kill == args.kills // 2:
                store.send_signal(signal.SIGSTOP)
                wait_for(lambda: False, nodes, 120)
                store.send_signal(signal.SIGCONT)
            if state(files)["finished"]:
                sys.exit(f"the run finished after {kill} kills; raise --steps")
            victim = nodes.running[place := luck.randrange(3)]
            uploading += kill % 2 and wait_for(lambda victim=victim: is_uploading(victim), nodes, 3)
            firsts += place == 0  # the oldest node leads
            nodes.replace(place)
        statuses = [node.wait() for node in nodes.running]
    finally:
        nodes.close()
    files.get(f"{URL}/", str(scratch / "run"), recursive=True)
    EnvTrainer(
        {
            "extends": str(recipe),
            "run_dir": str(scratch / "alone"),
            "checkpoint": {"every": 0},
            "observers": {"console": False},
        }
    ).fit()
    ours, alone = (list(read_records(scratch / name)) for name in ("run", "alone"))
    trained = [[record for record in one if record["kind"] == "train"] for one in (ours, alone)]
    same = bits_of(trained[0]) == bits_of(trained[1]) and [one["loss"] for one in ours] == [
        one["loss"] for one in alone
    ]
    weights = {(scratch / name / "model/model.safetensors").read_bytes() for name in ("run", "alone")}
    print(
        f"{args.kills} kills, {firsts} of the first node, {uploading} in a save; {len(state(files)['launches'])} teams"
    )
    print(f"exit statuses {statuses}; the same {len(ours)} records: {same}; the same weights: {len(weights) == 1}")
    sys.exit(not same or len(weights) > 1 or any(statuses))


def kept(scratch: Path, files: s3fs.S3FileSystem, store: subprocess.Popen, args: argparse.Namespace) -> None:
    def saved() -> tuple[float, float]:
        newest = max(files.glob(f"{URL}/checkpoints/*/manifest.json"))
        return files.info(newest)["LastModified"].timestamp(), json.loads(files.cat(newest))["progress"]["seconds"]

    nodes = Nodes(scratch, write_recipe(scratch, 10**5, "auto"), args.pace)
    try:
        wait_for(lambda: state(files).get("saved"), nodes)
        began, before = saved()
        for kill in range(args.kills):
            nodes.replace(kill % 3)
            wait_for(lambda: False, nodes, 60)
        ended, after = saved()
    finally:
        nodes.close()
    print(f"{args.kills} kills in {ended - began:.0f} s: {(after - before) / (ended - began):.1%} became kept steps")


def saves(scratch: Path, files: s3fs.S3FileSystem, store: subprocess.Popen, args: argparse.Namespace) -> None:
    save, stalls = Saver.save, {True: [], False: []}

    def timed(saver: Saver, progress: object) -> None:
        began = time.perf_counter()
        save(saver, progress)
        stalls[saver.folder.is_shared].append(time.perf_counter() - began)

    Saver.save, os.environ["STEP_SECONDS"] = timed, str(args.pace)
    keys = {"extends": str(write_recipe(scratch, 36, 4)), "observers": {"console": False}}
    keys["model"] = {"config": {"hidden_size": 256, "intermediate_size": 704}}
    for turn in range(2):
        for run_dir in (scratch / f"local{turn}", f"{URL}{turn}"):
            EnvTrainer(keys | {"run_dir": str(run_dir)}).fit()
    local, stored = median(stalls[True]), median(stalls[False])
    print(f"median of {len(stalls[True])} saves: {local * 1e3:.1f} ms to a folder, {stored * 1e3:.1f} ms to the bucket")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=("chaos", "kept", "saves"))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=700, help="chaos: the run's length")
    parser.add_argument("--gap", type=float, default=15, help="chaos: mean seconds between kills")
    parser.add_argument("--pace", type=float, default=0.5, help="seconds that each step waits")
    args = parser.parse_args()
    with running_store() as (store, variables), tempfile.TemporaryDirectory() as scratch:
        os.environ.update(variables | {"ENVTRAINER_CACHE": f"{scratch}/cache"})
        corpus = f"{Path(os.__file__).parent}/[ab]*.py"
        subprocess.run(
            [sys.executable, "-m", "trainer_core", "index", corpus, "--output=s3://runs/corpus", "--tokenizer=bytes"],
            check=True,
        )
        trial = {"chaos": chaos, "kept": kept, "saves": saves}[args.trial]
        trial(Path(scratch), s3fs.S3FileSystem(use_listings_cache=False), store, args)


if __name__ == "__main__":
    main()
