"""Three nodes with their own network namespaces and caches, which share only a bucket in MinIO. Run it as root.

chaos   20 kills, freezes, partitions and a store that stops, with 2% of requests failing. The bits must not change.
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
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import s3fs
import yaml

from tests.harness.forked import Forked
from tests.harness.proxy import CUT_REPLY, DROP, LOSE_REPLY, Proxy
from tests.harness.store import in_a_closed_network, running_minio
from trainer_core import EnvTrainer
from trainer_core.conformance.reference import bits_of
from trainer_core.launch.forking import warm_up
from trainer_core.run.records import read_records
from trainer_core.train.saver import Saver

RECIPE = Path(__file__).parents[1] / "recipes/llama_pretrain.yaml"
URL = "s3://runs/elastic"
STORE = "10.88.0.254"
FAILURES = [(500, "InternalError"), (503, "SlowDown"), (403, "ExpiredToken"), DROP, LOSE_REPLY, CUT_REPLY]
SILENCES = ("freeze", "cut from all", "cut from the nodes", "cut from the store")
# As on a GPU, a step leaves the host idle, and three nodes fit on few cores.
PLUGIN = """
import os, time
from trainer_core import hookimpl

@hookimpl
def trainer_before_update():
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
"""


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


class Nodes:
    """`running` has the oldest first. Nodes are forked from a process that has done the imports, to spare the cores."""

    def __init__(self, scratch: Path, recipe: Path, pace: float) -> None:
        self._scratch, self._recipe, self._pace, self._started = scratch, recipe, pace, 0
        warm_up(["tests.harness.warm"])
        for host in (1, 2, 3):
            ip(f"netns add {(name := f'elastic{os.getpid()}-{host}')}")
            ip(f"link add port{host} up master switch type veth peer name wire netns {name}")
            for step in (f"address add 10.88.0.{host}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {step}")
        self.running = [self._start(host) for host in (1, 2, 3)]

    def _start(self, host: int) -> Forked:
        self._started += 1
        (home := self._scratch / f"node{self._started}").mkdir()
        (home / "output.txt").touch()
        own = {"ENVTRAINER_CACHE": str(home / "cache"), "STEP_SECONDS": str(self._pace)}
        words, network = ["launch", str(self._recipe), "--nnodes=1:3", f"run_dir={URL}"], f"elastic{os.getpid()}-{host}"
        node = Forked(words, home / "output.txt", os.environ | own, home, network)
        node.home, node.host, node.network = home, host, network
        return node

    def replace(self, place: int) -> None:
        os.killpg((dead := self.running.pop(place)).pid, signal.SIGKILL)
        dead.wait()
        self.running.append(self._start(dead.host))

    @contextmanager
    def silenced(self, node: Forked, how: str) -> Iterator[None]:
        """Packets go to a hardware address that nothing has, so they vanish as they do when a switch fails."""
        others = [f"10.88.0.{other.host}" for other in self.running if other is not node]
        lost = dict(zip(SILENCES, ([], [*others, STORE], others, [STORE]), strict=True))[how]
        for address in lost:
            ip(f"-n {node.network} neighbour replace {address} lladdr 02:00:00:00:00:99 dev wire nud permanent")
        if how == "freeze":
            os.killpg(node.pid, signal.SIGSTOP)
        yield
        os.killpg(node.pid, signal.SIGCONT)
        for address in lost:
            ip(f"-n {node.network} neighbour delete {address} dev wire")

    def check(self) -> None:
        for node in self.running:
            if node.poll() is not None:
                sys.exit(f"a node gave up:\n{(node.home / 'output.txt').read_text()[-3000:]}")

    def close(self) -> None:
        for node in self.running:
            if node.poll() is None:
                os.killpg(node.pid, signal.SIGKILL)
            ip(f"netns delete {node.network}")


def is_uploading(node: Forked) -> bool:
    return any((node.home / "cache/stores").glob("process-*/*/rank-*"))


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


def silence_cost(files: s3fs.S3FileSystem, nodes: Nodes, how: str, leads: bool) -> float:
    """Returns the seconds from a node's falling silent until the others have saved a checkpoint without it."""

    def has_saved_with(ranks: int) -> bool:
        found = state(files)
        return found["launches"][-1]["ranks"] == ranks and found["saved_at"] > found["launches"][-1]["time"] > began

    began = time.time()  # the team from before the last kill does not count
    assert wait_for(lambda: has_saved_with(3), nodes, 120), "the three nodes did not come together"
    team = list(json.loads(files.cat(f"{URL}/.nodes/team"))["members"].values())
    victim = next(node for node in nodes.running if team[0 if leads else -1]["host"] == f"10.88.0.{node.host}")
    began = time.time()
    with nodes.silenced(victim, how):
        assert wait_for(lambda: has_saved_with(2), nodes, 120), f"the job did not go on after a {how}"
        return time.time() - began


def chaos(scratch: Path, files: s3fs.S3FileSystem, store: subprocess.Popen, args: argparse.Namespace) -> None:
    recipe, luck, firsts, uploading = write_recipe(scratch, 10**4, 3), random.Random(0), 0, 0
    args.proxy.fault = lambda _: luck.choice(FAILURES) if luck.random() < 0.02 else None
    silences = [(how, leads) for how in SILENCES for leads in (True, False)]
    with closing(Nodes(scratch, recipe, args.pace)) as nodes:
        wait_for(lambda: state(files).get("saved"), nodes)
        for kill in range(args.kills):
            wait_for(lambda: False, nodes, luck.uniform(0.3, 1.7) * args.gap)
            if kill == args.kills // 2:
                store.send_signal(signal.SIGSTOP)
                wait_for(lambda: False, nodes, args.outage)
                store.send_signal(signal.SIGCONT)
            victim = nodes.running[place := luck.randrange(3)]
            uploading += kill % 2 and wait_for(lambda victim=victim: is_uploading(victim), nodes, 3)
            firsts += place == 0
            nodes.replace(place)
            if silences and kill % 2:
                how, leads = silences.pop(0)
                cost = silence_cost(files, nodes, how, leads)
                print(
                    f"{how}, {'the leader' if leads else 'another node'}: {cost:.1f} s to the next checkpoint",
                    flush=True,
                )
        began = time.time()
        wait_for(lambda: (last := state(files)["launches"][-1])["ranks"] == 3 and last["time"] > began, nodes)
        for node in nodes.running:
            node.terminate()
        statuses = [node.wait() for node in nodes.running]
    ours = [record for record in read_records(URL) if record["kind"] == "train"]
    quiet = {"run_dir": str(scratch / "alone"), "checkpoint": {"every": 0}, "observers": {"console": False}}
    EnvTrainer({"extends": str(recipe), **quiet}).fit(stop_at=ours[-1]["step"])
    same = bits_of(ours) == bits_of([one for one in read_records(scratch / "alone") if one["kind"] == "train"])
    teams = len(state(files)["launches"])
    print(f"{args.kills} kills, {firsts} of the oldest node, {uploading} in a save; {teams} teams")
    print(f"{len(args.proxy.log):,} requests; exit statuses {statuses}; the same bits in {len(ours)} steps: {same}")
    sys.exit(not same or set(statuses) != {128 + signal.SIGTERM})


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
        stalls[saver.folder.path.is_local].append(time.perf_counter() - began)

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
    parser.add_argument("--outage", type=float, default=60, help="chaos: seconds for which the store stops")
    parser.add_argument("--folder", type=Path, help="an empty folder in which the nodes' output is to stay")
    parser.add_argument("--gap", type=float, default=6, help="chaos: mean seconds between kills")
    parser.add_argument("--pace", type=float, default=0.5, help="seconds that each step waits")
    args = parser.parse_args()
    in_a_closed_network()
    ip("link add switch up type bridge")
    ip(f"address add {STORE}/24 dev switch")
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch, running_minio(f"{scratch}/minio") as (store, variables):
        args.proxy, direct = Proxy(variables["AWS_ENDPOINT_URL"], STORE), variables["AWS_ENDPOINT_URL"]
        os.environ.update(variables | {"AWS_ENDPOINT_URL": args.proxy.url, "ENVTRAINER_CACHE": f"{scratch}/cache"})
        corpus = f"{Path(os.__file__).parent}/[ab]*.py"
        subprocess.run(
            [sys.executable, "-m", "trainer_core", "index", corpus, "--output=s3://runs/corpus", "--tokenizer=bytes"],
            check=True,
        )
        trial = {"chaos": chaos, "kept": kept, "saves": saves}[args.trial]
        trial(
            args.folder or Path(scratch), s3fs.S3FileSystem(use_listings_cache=False, endpoint_url=direct), store, args
        )


if __name__ == "__main__":
    main()
