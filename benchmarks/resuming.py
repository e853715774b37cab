"""Resumes a 2 GB checkpoint from MinIO, with each connection limited to 90 MB/s and 50 ms of delay. Run it as root.

With --against, the peer is the same resume by another checkout of EnvTrainer.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import s3fs
import yaml

from tests.harness.proxy import Proxy
from tests.harness.store import in_a_closed_network, running_minio

ROOT, URL = Path(__file__).parents[1], "s3://runs/resuming"
PLUGIN = """
import os, time
from trainer_core import hookimpl

@hookimpl
def trainer_run_started(run):
    if run.start_step:
        print(time.time(), flush=True)
        os._exit(0)
"""


def write_recipe(scratch: Path) -> Path:
    (scratch / "stop.py").write_text(PLUGIN)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 13}
    keys = {"extends": str(ROOT / "recipes/llama_pretrain.yaml"), "plugins": [str(scratch / "stop.py")]}
    keys |= {"model": {"config": sizes | {"num_attention_heads": 16, "num_key_value_heads": 16}}}
    keys |= {"data": {"train": f"{Path(os.__file__).parent}/a*.py", "seq_len": 8}, "observers": {"console": False}}
    keys |= {"train": {"global_batch": 1, "micro_batch": 1, "compile": False}, "eval": {"at_start": False}}
    (scratch / "recipe.yaml").write_text(yaml.safe_dump(keys))
    return scratch / "recipe.yaml"


def launch(tree: Path, *words: object) -> str:
    variables = os.environ | {"PYTHONPATH": f"{tree}:{tree}/backends"}
    command = [sys.executable, "-m", "trainer_core", "launch", *map(str, words)]
    return subprocess.run(command, cwd=tree, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    args = parser.parse_args()
    in_a_closed_network()
    with tempfile.TemporaryDirectory() as scratch, running_minio(f"{scratch}/minio") as (_, variables):
        os.environ.update(variables | {"ENVTRAINER_CACHE": f"{scratch}/cache"})
        files, proxy = s3fs.S3FileSystem(use_listings_cache=False), Proxy(variables["AWS_ENDPOINT_URL"])
        # The peer writes it, since it may not read a newer checkpoint.
        launch(args.against or ROOT, recipe := write_recipe(Path(scratch)), f"run_dir={URL}", "--stop-at=1")
        (weights,) = files.glob(f"{URL}/checkpoints/*/rank-*")
        size, opened = files.size(weights), []
        os.environ["AWS_ENDPOINT_URL"], proxy.delay, proxy.bytes_per_second = proxy.url, 0.05, 90e6
        proxy.fault = lambda request: opened.append(time.time()) if weights in request.path else None
        print(f"the checkpoint has {size / 1e9:.2f} GB")
        for tree in filter(None, (ROOT, args.against)):
            files.rm_file(f"{URL}/.lease")
            proxy.log.clear()
            opened.clear()
            os.sync()
            began = time.time()
            ready = float(launch(tree, recipe, f"run_dir={URL}").split()[-1])
            read = sum(request.received for request in proxy.log if weights in request.path) / size
            print(
                f"{tree}: {ready - opened[0]:.1f} s from the first byte to the first step, "
                f"{ready - began:.1f} s for the whole command; each byte read {read:.2f} times"
            )


if __name__ == "__main__":
    main()
