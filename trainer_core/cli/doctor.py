"""`trainer doctor`: reports what works on this machine, and how to fix what does not."""

import argparse
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from indexed_data.streams import say
from trainer_core.errors import RunError, UserError, how_to_install
from trainer_core.files import size_in_words

SUMMARY = "Check this machine's devices, engines and disks, and say how to get what is missing"
_GIB = 2**30
_TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


class Finding(NamedTuple):
    verdict: str
    """One of `ok`, `low`, `missing` (for an optional package) or `FAILED`."""
    subject: str
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    failed = False
    for check in (_libraries, _devices, _disk_space, _trackers, _engines):
        for verdict, subject, text in check():
            say(f"{verdict:8}{subject:15}{text}", flush=True)
            failed |= verdict == "FAILED"
    return int(failed)


def _libraries() -> Iterator[Finding]:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("envtrainer", "torch", "transformers"))
    yield Finding("ok", "python", f"{platform.python_version()}, {versions}")
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        # Most often, BMTrain's dependencies have replaced torch's NCCL.
        fix = how_to_install(f"torch=={metadata.version('torch').split('+')[0]}", "--force-reinstall")
        raise RunError(f"torch cannot be imported ({error}); {fix}") from None


def _devices() -> Iterator[Finding]:
    import psutil
    import torch

    from trainer_core.startup.devices import gpu_count
    from trainer_core.startup.gpu_faults import are_gpus_hidden, gpu_fault

    yield Finding("ok", "cpu", f"{os.cpu_count()} cores, {size_in_words(psutil.virtual_memory().available)} free")
    if fault := gpu_fault():
        yield Finding("FAILED", "gpu", fault)
        return
    for number in range(gpu_count()):
        gpu = torch.cuda.get_device_properties(number)
        yield Finding("ok", f"gpu {number}", f"{gpu.name}, {size_in_words(gpu.total_memory)}")
    if not gpu_count():
        found = "hidden by CUDA_VISIBLE_DEVICES" if are_gpus_hidden() else "none"
        yield Finding("ok", "gpu", f"{found}; runs use the CPU")


def _disk_space() -> Iterator[Finding]:
    from indexed_data.cache import default_cache_dir

    places = [
        ("disk", Path.cwd(), 10 * _GIB, "set run_dir to a folder on a larger disk"),
        ("cache", default_cache_dir(), 10 * _GIB, "run: export ENVTRAINER_CACHE=FOLDER_ON_A_LARGER_DISK"),
        ("shared memory", Path("/dev/shm"), _GIB, "several GPUs need more; start a container with --shm-size=8g"),
    ]
    for subject, path, enough, fix in places:
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        free = shutil.disk_usage(existing).free
        if not os.access(existing, os.W_OK):
            yield Finding("low", subject, f"{existing} is read-only; {fix}")
        else:
            text = f"{size_in_words(free)} free in {existing}"
            yield Finding("ok", subject, text) if free >= enough else Finding("low", subject, f"{text}; {fix}")


def _trackers() -> Iterator[Finding]:
    from trainer_core.observers.tracker import missing_client

    for name in ("wandb", "mlflow"):
        yield Finding("ok", name, "installed") if find_spec(name) else Finding("missing", name, missing_client(name))


def _engines() -> Iterator[Finding]:
    from trainer_core.plugins.registry import Registry

    registry = Registry()
    yield from (Finding("FAILED", "plugin", line) for line in registry.broken)
    quiet = {name: name == "metrics" for name in registry.names("observers")}
    for name in registry.names("backends"):
        try:
            missing = registry.find("backends", name, "env").missing()
            yield Finding("missing", name, missing) if missing else Finding("ok", name, _try_engine(name, quiet))
        except (UserError, RunError) as error:
            yield Finding("FAILED", name, str(error))


def _try_engine(env: str, observers: dict[str, bool]) -> str:
    from trainer_core.jobs.trainer import EnvTrainer
    from trainer_core.recipe.schema import Recipe
    from trainer_core.run.records import read_records
    from trainer_core.startup.devices import gpu_count
    from trainer_core.startup.gpu_faults import gpu_fault

    gpus = 0 if gpu_fault() else gpu_count()
    ranks, device = (1 if gpus == 1 else 2), "GPU" if gpus else "CPU"
    with tempfile.TemporaryDirectory(prefix="trainer-doctor-") as scratch:
        recipe = {
            "task": "pretrain",
            "env": env,
            "device": "cuda" if gpus else "cpu",
            "run_dir": scratch,
            "model": {"tokenizer": "bytes", "config": _TINY | {"num_attention_heads": 2}},
            "data": {"train": "${PYTHON_STDLIB}/this.py", "seq_len": 32},
            "train": {"steps": 3, "global_batch": 4, "precision": "fp32", "hang_timeout": "3m"},
            "optimizer": {"lr": 1e-2},
            "observers": observers,
        }
        if not EnvTrainer(Recipe.load(recipe), nproc=ranks).fit().finished:
            raise KeyboardInterrupt  # only a signal stops it early
        first, *_, last = (record["loss"] for record in read_records(Path(scratch)))
    if last is None or last >= first:
        raise RunError(f"it ran, but the loss went from {first} to {last}; run: trainer verify RECIPE --env {env}")
    return f"3 steps on {ranks} {device} {'ranks' if ranks > 1 else 'rank'}, loss {first:.4f} to {last:.4f}"
